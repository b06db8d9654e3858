"""`Rows`: a JSON array whose items are read as it is sent."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from contextlib import aclosing
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from .encoding import HoldsStreams, dumps
from .errors import ToolError
from .foreign import rows_of
from .sources import CHUNK_SIZE, Source
from .streams import Blob, Stream, String

T = TypeVar("T", covariant=True)

# A batch grows to about `CHUNK_SIZE`, unless it would keep other calls waiting for longer.
BATCH_SECONDS = 0.001
FIRST_BATCH, LARGEST_BATCH = 32, 1024


class StreamInRow(ToolError):
    """A list could hold it."""


class Batch(NamedTuple):
    length: int
    # A JSON array, which is never empty.
    json: bytes


class Rows(Generic[T], Stream):
    """A lazy JSON array. Iterating it gives each row as plain data."""

    # The type at its place in a result sets this. It takes rows and the index of the first, and
    # gives them as JSON, checked and pruned, or raises ToolError.
    write: Callable[[list[Any], int], bytes] | None = None

    def __init__(self, source: Iterable[T] | AsyncIterable[T] | Source) -> None:
        iterable = isinstance(source, (Iterable, AsyncIterable, Source))
        if not iterable or isinstance(source, (str, bytes, Mapping, String)):
            raise TypeError(f"Rows takes an iterable of rows, not {type(source).__name__}")
        is_ready = isinstance(source, (list, tuple, Source))
        self.source = source if is_ready else Source(rows_of(source), may_be_file=False)
        self._resize(FIRST_BATCH)

    async def __aiter__(self) -> AsyncGenerator[Any, None]:
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                for row in msgspec.json.decode(batch.json):
                    yield row

    async def read(self) -> list[Any]:
        return [row async for row in self]

    async def batches(self) -> AsyncGenerator[Batch, None]:
        start, source = 0, self.source
        lists = source.batches() if isinstance(source, Source) else self._slices()
        async with aclosing(lists):
            async for rows in lists:
                began = perf_counter()
                encoded = self._encode(rows, start)
                load = max(len(encoded) / CHUNK_SIZE, (perf_counter() - began) / BATCH_SECONDS)
                self._resize(min(int(len(rows) / load) + 1, LARGEST_BATCH))
                start += len(rows)
                yield Batch(len(rows), encoded)

    async def raw(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                yield b"%d %b\n" % batch

    def from_raw(self, source: Source) -> Stream:
        return SpooledRows(source)

    @property
    def is_checked(self) -> bool:
        return self.write is not None

    def _encode(self, rows: list[Any], start: int) -> bytes:
        try:
            return self.write(rows, start) if self.write else dumps(rows)
        except HoldsStreams:
            raise StreamInRow("Cannot send a stream inside one of the rows of Rows") from None

    def _resize(self, length: int) -> None:
        self._batch_length = length
        if isinstance(self.source, Source):
            self.source.item_size = CHUNK_SIZE // length

    async def _slices(self) -> AsyncGenerator[list[Any], None]:
        start = 0
        while rows := list(self.source[start : start + self._batch_length]):
            yield rows
            start += len(rows)
            await asyncio.sleep(0)  # Nothing else here gives other calls a turn.


class GuessedRows(Rows[Any]):
    """Only their first item has said that they are no text."""

    def _encode(self, rows: list[Any], start: int) -> bytes:
        if any(issubclass(kind, (str, bytes)) for kind in set(map(type, rows))):
            raise ToolError("Cannot mix text and rows: annotate the items, or wrap them in Rows")
        return super()._encode(rows, start)


class SpooledRows(Rows[Any]):
    """What `raw` gave, from a file."""

    is_checked = True

    async def batches(self) -> AsyncGenerator[Batch, None]:
        unended: list[bytes] = []
        async with aclosing(Blob(self.source).raw()) as pieces:
            async for piece in pieces:
                *ends, rest = piece.split(b"\n")
                for end in ends:
                    length, _, json = b"".join([*unended, end]).partition(b" ")
                    unended.clear()
                    yield Batch(int(length), json)
                unended.append(rest)
