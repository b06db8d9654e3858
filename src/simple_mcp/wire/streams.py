"""`Text` and `Blob`: JSON strings whose content is read as it is sent."""

import asyncio
import codecs
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import aclosing
from typing import IO, Any, ClassVar

from .sources import CHUNK_SIZE, Chunk, Source, close_all

Origin = (
    str
    | bytes
    | bytearray
    | memoryview
    | os.PathLike[str]
    | IO[Any]
    | Iterable[Chunk]
    | AsyncIterable[Chunk]
    | asyncio.StreamReader
    | Source
)

SURROGATE = re.compile("[\ud800-\udfff]")


class Stream:
    """Content from a source. A `str` is the content itself, and a `Path` names a file."""

    # Every subclass, since msgspec matches a type that it is to leave alone exactly.
    kinds: ClassVar[list[type]] = []

    def __init_subclass__(cls) -> None:
        Stream.kinds.append(cls)

    def __init__(
        self, source: Origin, mime_type: str | None = None, *, uri: str | None = None
    ) -> None:
        self.mime_type = mime_type
        self.uri = uri
        self.name = _file_name(source)
        self.source: str | bytes | memoryview | os.PathLike[str] | Source
        if isinstance(source, (bytearray, memoryview)):
            self.source = memoryview(source).cast("B")
        elif isinstance(source, (str, bytes, os.PathLike, Source)):
            self.source = source
        elif isinstance(source, (Iterable, AsyncIterable)) or hasattr(source, "read"):
            self.source = Source(source)
        else:
            raise TypeError(f"Cannot stream a value of type {type(source).__name__}")

    async def aclose(self) -> None:
        """Close the source without reading the rest."""
        if isinstance(self.source, Source):
            await close_all([self.source])

    async def raw(self) -> AsyncGenerator[bytes, None]:
        """The content as bytes, in pieces of about `CHUNK_SIZE`."""
        source = self.source
        if isinstance(source, os.PathLike):
            source = Source(_read_file(source))
        if isinstance(source, Source):
            batches: AsyncGenerator[list[Any], None] = source.batches()
        else:
            batches = _one_batch(source)
        async with aclosing(batches):
            async for batch in batches:
                last = batch[-1]
                batch[-1] = last[:CHUNK_SIZE]
                yield _join(batch)
                for start in range(CHUNK_SIZE, len(last), CHUNK_SIZE):
                    await asyncio.sleep(0)  # Nothing else here gives other calls a turn.
                    yield _join([last[start : start + CHUNK_SIZE]])


class Text(Stream):
    """A lazy JSON string. Bytes are read as UTF-8, with U+FFFD for what is not."""

    async def __aiter__(self) -> AsyncGenerator[str, None]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async with aclosing(self.raw()) as pieces:
            async for piece in pieces:
                yield decoder.decode(piece)
        if rest := decoder.decode(b"", final=True):
            yield rest

    async def read(self) -> str:
        return "".join([piece async for piece in self])


class Blob(Stream):
    """A lazy base64 string. Iterating it gives the bytes, not yet encoded."""

    def __aiter__(self) -> AsyncGenerator[bytes, None]:
        return self.raw()

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self])


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        return SURROGATE.sub("\ufffd", text).encode()


def _join(chunks: list[Any]) -> bytes:
    try:
        return utf8("".join(chunks))
    except TypeError:
        return b"".join([utf8(chunk) if isinstance(chunk, str) else chunk for chunk in chunks])


async def _one_batch(content: object) -> AsyncGenerator[list[Any], None]:
    yield [content]


def _read_file(path: os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK_SIZE):
            yield chunk


def _file_name(source: object) -> str | None:
    name = source if isinstance(source, os.PathLike) else getattr(source, "name", None)
    return os.path.basename(name) if isinstance(name, (str, os.PathLike)) else None
