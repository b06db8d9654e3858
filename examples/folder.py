"""Serves the files of a folder as resources: `FOLDER=~/notes python examples/folder.py`."""

import mimetypes
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import quote

from simple_mcp import Blob, Context, Resource, SimpleMCP, Text

ROOT = Path(os.environ.get("FOLDER", ".")).resolve()


def locate(path: str) -> Path | None:
    """The template has refused `..` already. Only the file system knows where a link leads."""
    real = Path(os.path.realpath(ROOT / path))
    return real if real.is_relative_to(ROOT) and os.path.isfile(real) else None


def names() -> Iterator[str]:
    paths = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*"))
    return filter(locate, paths)


def listing(ctx: Context) -> list[Resource]:
    if ctx.method != "resources/list":
        return []  # A read goes through the template, and needs no walk.
    return [
        Resource("files:///" + quote(os.fsencode(name)), partial(file, path=name), name=name)
        for name in names()
    ]


server = SimpleMCP("folder", resources=listing)


@server.resource("files:///{+path}")
def file(path: str) -> Text | Blob | None:
    """A file in the folder."""
    real = locate(path)
    if real is None:
        return None  # The client is told that there is no such resource.
    mime_type, compression = mimetypes.guess_type(real)
    is_text = mime_type and mime_type.startswith("text/") and not compression
    return Text(real) if is_text else Blob(real)


@server.completion(argument="path")
def suggest(value: str) -> Iterator[str]:
    return (name for name in names() if name.startswith(value))


if __name__ == "__main__":
    server.run()
