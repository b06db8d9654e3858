"""Writing a result to stdout or a file, as it streams."""

import base64
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import click

from ..features.content import block_of
from ..wire.messages import JSON
from ..wire.streams import Blob, Text, utf8
from .terminal import inert


@contextmanager
def destination(path: Path | None, stdout: int) -> Iterator[BinaryIO]:
    """A file appears whole or not at all, and an older one stays until then."""
    if path is None or (path.exists() and not path.is_file()):
        with open(path or os.dup(stdout), "wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def parts_of(result: JSON) -> list[Text | Blob]:
    blocks = result.get("content") or result.get("contents") or []
    if not blocks and "structuredContent" in result:
        blocks = [block_of(result["structuredContent"])]
    return [_part(block.get("resource", block)) for block in blocks]


def _part(fields: JSON) -> Text | Blob:
    binary = fields.get("data", fields.get("blob"))
    content: Any = fields.get("text", fields.get("uri")) if binary is None else binary
    if isinstance(content, (Text, Blob)):
        return content
    return Text(content) if binary is None else Blob(base64.b64decode(content))


async def write_parts(parts: list[Text | Blob], file: BinaryIO) -> None:
    """A newline separates parts. Only a terminal gets one at the end, and no binary data."""
    terminal = file.isatty()
    for position, part in enumerate(parts):
        file.write(b"\n" if position else b"")
        if terminal and isinstance(part, Blob):
            raise click.ClickException("The result is binary: use --output FILE, or a pipe")
        async for piece in part:
            file.write(
                piece if isinstance(piece, bytes) else utf8(inert(piece) if terminal else piece)
            )
            file.flush()
    file.write(b"\n" if terminal and parts else b"")
