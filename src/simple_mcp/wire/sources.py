"""Reading a one-shot source of chunks: ahead by one batch, on one thread or task, closed once."""

import asyncio
import enum
import inspect
import io
import os
import stat
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from . import threads
from .errors import ToolError, decoding
from .logs import logger
from .scopes import open_scope

# A multiple of three, so that base64 carries nothing from one file chunk to the next.
CHUNK_SIZE = 384 * 1024
# What a chunk counts for beyond its length, so that tiny and empty ones fill a batch too.
CHUNK_OVERHEAD = 32
# How long a part-filled batch waits for more.
LINGER_SECONDS = 0.002


class Stage(enum.Enum):
    UNREAD = enum.auto()
    # Its first batch is being read ahead.
    PEEKED = enum.auto()
    # It has its one consumer.
    CLAIMED = enum.auto()
    # That consumer has had all of it.
    FINISHED = enum.auto()
    STOPPED = enum.auto()


class Stopped(RuntimeError):
    """What a consumer gets if its source is closed under it."""


class Source:
    """An open file or an iterable. An async one is read by a task, any other by a thread."""

    def __init__(self, origin: Any, *, may_be_file: bool = True) -> None:
        self.stage = Stage.UNREAD
        self.error: BaseException | None = None
        self.adopted = False
        # What the origin's code sees, if not the variables of whoever reads it first.
        self.variables: Context | None = None
        # What an item that is neither text nor bytes counts for. Its consumer knows better.
        self.item_size = CHUNK_SIZE // 32
        self._origin = origin
        self._is_file = may_be_file and hasattr(origin, "read")
        # Whether its strings are pieces of one text. Another iterator's may be items of a list.
        self.gives_chunks = self._is_file or isinstance(origin, (Generator, AsyncGenerator))
        self._chunks: list[Any] = []
        self._batches_taken = 0
        self._news = asyncio.Event()
        # Set by the reader once it has filled a batch, and resolved when that is taken.
        self._taken: asyncio.Future[None] | None = None
        # The one thing that the reader checks for each chunk: it is awaited, or told to stop.
        self._summoned = True
        self._reader: asyncio.Task[None] | None = None
        # The reader again, while it is inside an async origin and so can be interrupted.
        self._inside_origin: asyncio.Task[Any] | None = None
        self._thread = threads.Lease()
        self._callbacks: list[Callable[[Source], None]] = []
        if scope := open_scope():
            scope.adopt([self])
            # What plain code opened may work only on its thread, as sqlite3 does.
            if scope.lease and not isinstance(origin, io.IOBase):
                self._thread.hold = scope.lease.hold

    @property
    def flowing(self) -> bool:
        """It has given a chunk, and is not yet read to its end or stopped."""
        is_read = self.stage in (Stage.PEEKED, Stage.CLAIMED)
        return is_read and bool(self._chunks or self._batches_taken)

    @property
    def is_unclaimed(self) -> bool:
        return self.stage in (Stage.UNREAD, Stage.PEEKED)

    async def peek(self) -> list[Any]:
        """The first chunk, which stays in place, in a list that is empty if there is none."""
        self._advance(Stage.PEEKED)
        await self._wait_for_chunks()
        return self._chunks[:1]

    async def peek_content(self) -> list[Any]:
        """As `peek`, but past empty strings, which can't tell text from bytes."""
        while (first := await self.peek()) and type(first[0]) is str and not first[0]:
            self._take(1)
        return first

    async def batches(self) -> AsyncGenerator[list[Any], None]:
        """The chunks, in lists of about `CHUNK_SIZE`. Only the last of a list can be larger."""
        self._advance(Stage.CLAIMED)
        try:
            while await self._wait_for_chunks():
                if not (self._taken or self.closed.done()):
                    self._news.clear()
                    timer = self._loop.call_later(LINGER_SECONDS, self._news.set)
                    await self._news.wait()
                    timer.cancel()
                    await self._wait_for_chunks()
                self._batches_taken += 1
                yield self._take(len(self._chunks))
            self.stage = Stage.FINISHED
        finally:
            self.stop()

    def stop(self, reason: BaseException | None = None) -> asyncio.Future[None]:
        """Stop reading, and close the origin. A consumer gets `reason`, if that is an error."""
        if self.stage not in (Stage.FINISHED, Stage.STOPPED):
            self.stage, self._summoned = Stage.STOPPED, True
            if not isinstance(reason, Exception):
                reason = Stopped("The stream was closed before its end")
            self.error = self.error or reason
            self._take(len(self._chunks))
            self._news.set()
            if self._inside_origin:
                self._inside_origin.cancel()
        return self.closed

    @property
    def closed(self) -> asyncio.Task[None]:
        """Done once the origin is closed. To ask for it starts the reader."""
        if self._reader is None:
            self._loop = asyncio.get_running_loop()
            is_async = hasattr(self._origin, "__aiter__") or inspect.iscoroutinefunction(
                getattr(self._origin, "read", None)
            )
            read = self._read_async() if is_async else self._read_on_thread()
            self._reader = self._loop.create_task(read, context=self.variables or copy_context())
            self._reader.add_done_callback(self._on_closed)
        return self._reader

    def when_closed(self, callback: Callable[["Source"], None]) -> None:
        """Unlike `closed`, this doesn't start the reader."""
        if self._reader and self._reader.done():
            callback(self)
        else:
            self._callbacks.append(callback)

    def _advance(self, stage: Stage) -> None:
        if not self.is_unclaimed:
            raise RuntimeError("A stream over an open file or an iterable can be read only once")
        self.stage = stage

    async def _wait_for_chunks(self) -> bool:
        while not (self.closed.done() or self._chunks or self.error):
            self._news.clear()
            self._summoned = True
            if not self._chunks:  # A thread may have added one before it could see the flag.
                await self._news.wait()
        # Once a part has gone, so does all that came before a failure.
        has_more = self._chunks and self._batches_taken and self.stage is Stage.CLAIMED
        if self.error and not has_more:
            raise self.error
        return bool(self._chunks)

    def _take(self, count: int) -> list[Any]:
        batch = self._chunks[:count]
        del self._chunks[:count]  # A thread may have added more since.
        if self._taken and not self._chunks:
            threads.settle(self._taken, None)
            self._taken = None
        return batch

    async def _pause(self) -> None:
        if self._chunks and self.stage is not Stage.STOPPED:
            self._taken = self._loop.create_future()
            self._news.set()
            await self._taken
        else:
            await asyncio.sleep(0)

    async def _pause_outside(self, chunks: Any) -> None:
        try:
            await self._pause()
        except asyncio.CancelledError as cancellation:
            if self.stage is Stage.STOPPED or not hasattr(chunks, "athrow"):
                raise
            # It comes from the generator's own task group or deadline.
            with suppress(StopAsyncIteration):
                self._add(await chunks.athrow(cancellation))

    async def _read_on_thread(self) -> None:
        thread = self._thread
        if thread.hold and thread.hold.worker is threading.current_thread():
            thread.hold = None  # This loop runs inside a job there, and would wait for ever.
        # A job for each batch, so that sources which share a thread take turns on it.
        read_batch, variables = partial(next, self._read_blocking(), False), copy_context()
        while await thread.run(read_batch, variables, interruptible=True):
            await self._pause()

    def _read_blocking(self) -> Iterator[bool]:
        chunks = origin = self._origin
        try:
            if self.stage is not Stage.STOPPED:
                chunks = _file_chunks(origin) if self._is_file else iter(origin)
                add, room = self._chunks.append, CHUNK_SIZE
                for chunk in chunks:
                    if type(chunk) is str:
                        add(chunk)
                        room -= len(chunk) + CHUNK_OVERHEAD
                    else:
                        room -= self._add(chunk)
                    if room <= 0:
                        yield True
                        room = CHUNK_SIZE
                    if self._summoned and self._answer():
                        break
        except BaseException as error:
            self._origin_failed(error)
        for resource in _distinct(chunks, origin):
            self._close(resource, "close")
        del chunks, origin, resource  # An error's traceback keeps this frame.
        self._origin = None

    async def _read_async(self) -> None:
        chunks = origin = self._origin
        try:
            if self.stage is not Stage.STOPPED:
                self._inside_origin = self._reader
                chunks = _async_file_chunks(origin) if self._is_file else aiter(origin)
                add, room = self._chunks.append, CHUNK_SIZE
                async for chunk in chunks:
                    if type(chunk) is str:
                        add(chunk)
                        room -= len(chunk) + CHUNK_OVERHEAD
                    else:
                        room -= self._add(chunk)
                    if room <= 0:
                        await self._pause_outside(chunks)
                        room = CHUNK_SIZE
                    if self._summoned and self._answer():
                        break
        except BaseException as error:
            self._origin_failed(error)
        if self._inside_origin:
            self._inside_origin.uncancel()  # Or a task group there would cancel the cleanup.
            self._inside_origin = None
        for resource in _distinct(chunks, origin):
            closing = self._close(resource, "aclose" if hasattr(resource, "aclose") else "close")
            try:
                if inspect.isawaitable(closing):
                    await closing
            except BaseException as error:
                self._failed_to_close(error)
        del chunks, origin, resource  # An error's traceback keeps this frame.
        self._origin = None

    def _add(self, item: Any) -> int:
        if not issubclass(type(item), (str, bytes, bytearray, memoryview)):
            self._chunks.append(item)
            return self.item_size
        # The origin may reuse its buffer.
        chunk = item if isinstance(item, (str, bytes)) else bytes(item)
        self._chunks.append(chunk)
        return len(chunk) + CHUNK_OVERHEAD

    def _answer(self) -> bool:
        """Wake whoever waits for a chunk. True if they want no more."""
        self._summoned = False
        threads.call_on(self._loop, self._news.set)
        return self.stage is Stage.STOPPED

    def _close(self, resource: Any, method: str) -> Any:
        try:
            return getattr(resource, method)() if hasattr(resource, method) else None
        except BaseException as error:
            return self._failed_to_close(error)

    def _origin_failed(self, error: BaseException) -> None:
        self.error = self.error or error
        # Its frame may hold a cursor that keeps its connection locked, and so blocks the rollback.
        if error.__traceback__ and (origins := error.__traceback__.tb_next):
            with suppress(RuntimeError):  # It still runs: the error is shared with other code.
                origins.tb_frame.clear()

    def _failed_to_close(self, error: BaseException) -> None:
        if self.error:
            logger.error("A stream's source failed to close", exc_info=error)
        self.error = self.error or error

    def _on_closed(self, reader: asyncio.Task[None]) -> None:
        if reader.cancelled() or reader.exception():  # The loop is ending, or has no thread left.
            self.error = self.error or RuntimeError("The stream could not be read to its end")
        self._origin = self._thread.hold = self.variables = None
        self._news.set()
        while self._callbacks:
            self._callbacks.pop()(self)


def _distinct(iterator: Any, origin: Any) -> list[Any]:
    return [origin] if iterator is origin else [iterator, origin]


def _file_chunks(file: Any) -> Iterator[str | bytes]:
    # A buffer's `read` would wait for a pipe to fill the chunk.
    read = file.read1 if isinstance(file, io.BufferedIOBase) else file.read
    if isinstance(file, io.TextIOBase) and not file.seekable():
        read = file.readline
    size = _size_on_disk(file)
    while True:
        with decoding():
            chunk = read(CHUNK_SIZE)
        if size and (earlier := size) > (size := _size_on_disk(file)):
            raise ToolError(f"The file shrank from {earlier} to {size} bytes while it was sent")
        if not chunk:
            return
        yield chunk


def _size_on_disk(file: Any) -> int:
    # Other classes may have no descriptor, or make one only when asked for it.
    if isinstance(file, (io.FileIO, io.BufferedIOBase, io.TextIOWrapper)):
        with suppress(OSError, AttributeError):
            status = os.fstat(file.fileno())
            return status.st_size if stat.S_ISREG(status.st_mode) else 0
    return 0


async def _async_file_chunks(file: Any) -> AsyncGenerator[str | bytes, None]:
    # An HTTP response has a `read` that takes no size, and is meant to be iterated.
    if not inspect.signature(file.read).parameters:
        async for chunk in file:
            yield chunk
        return
    while chunk := await file.read(CHUNK_SIZE):
        yield chunk
