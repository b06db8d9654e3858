"""The process's standard input and output, made private and asynchronous."""

import asyncio
import os
import stat
import sys
from collections.abc import Callable
from functools import cache

from ..wire import threads
from .processes import keep_from_children

READ_SIZE = 64 * 1024
# Past this much unsent output, writers wait.
HIGH_WATER = 256 * 1024


@cache
def claim_descriptors() -> tuple[int, int]:
    """Move the protocol to private descriptors, where `print` and children can't reach it."""
    private = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()  # Only now, so that what was printed before goes to stderr too.
    sys.stdout = sys.stderr
    keep_from_children(lambda: private)
    return private


def _is_own_pipe(descriptor: int, *others: int) -> bool:
    """Whether the event loop can watch it, and making it non-blocking touches nothing else."""
    status = os.fstat(descriptor)
    if os.name != "posix" or not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
        return False
    return not any(os.path.samestat(status, os.fstat(other)) for other in others)


class Pipes(asyncio.Protocol):
    """Pipes and sockets go through the event loop. Files, terminals and Windows use threads."""

    def __init__(self, on_reader_gone: Callable[[], object]) -> None:
        self._input, self._output = claim_descriptors()
        self._loop = asyncio.get_running_loop()
        self._on_reader_gone = on_reader_gone
        self._watchable = _is_own_pipe(self._input, self._output, 2)
        self._writer: asyncio.WriteTransport | None = None
        self._pending: list[bytes] = []
        self._pending_size = 0
        self.congested = False
        # Set while all that left `_pending` has reached the reader's side.
        self._clear = asyncio.Event()
        self._clear.set()
        self._thread_write: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._gone = False
        self._last_written = self._loop.time()
        self._unsent = 0

    @property
    def last_written(self) -> float:
        """When output was last seen to leave, also from within one long write."""
        unsent = self._writer.get_write_buffer_size() if self._writer and not self._gone else 0
        if unsent != self._unsent:
            self._unsent, self._last_written = unsent, self._loop.time()
        return self._last_written

    async def open(self) -> None:
        self._make_blocking()  # A parent may hand them over non-blocking, which a thread can't use.
        if _is_own_pipe(self._output, self._input, 2):
            file = os.fdopen(os.dup(self._output), "wb", 0)
            keep_from_children(lambda: () if file.closed else [file.fileno()])
            self._writer, _ = await self._loop.connect_write_pipe(lambda: self, file)
            self._writer.set_write_buffer_limits(0)
        if sys.platform == "win32":
            from .windows import watch_reader

            self._watching = threads.spawn(watch_reader(self._output, self.connection_lost))

    def close(self) -> None:
        self._gone = True
        self._clear.set()
        if self._writer:
            self._writer.close()
        if self._watching:
            self._watching.cancel()
        self._make_blocking()  # A shell may hand the same pipes to its next command.

    def _make_blocking(self) -> None:
        if os.name == "posix":
            os.set_blocking(self._input, True)
            os.set_blocking(self._output, True)

    async def read(self, take: Callable[[bytes], bool]) -> bool:
        """Give the input to `take` for as long as that returns True. False at its end."""
        if not self._watchable:
            while (data := await threads.run(self._read_some)) and take(data):
                pass
            return bool(data)
        outcome: asyncio.Future[bool] = self._loop.create_future()

        def on_readable() -> None:  # Not through a task, which would cost a turn of the loop.
            try:
                if not outcome.done() and not ((data := self._read_some()) and take(data)):
                    outcome.set_result(bool(data))
            except BlockingIOError:
                pass
            except Exception as error:
                outcome.set_exception(error)

        self._loop.add_reader(self._input, on_readable)
        try:
            return await outcome
        finally:
            self._loop.remove_reader(self._input)

    def _read_some(self) -> bytes:
        try:
            return os.read(self._input, READ_SIZE)
        except BlockingIOError:
            raise
        except OSError:  # A reset socket or a closed terminal is the end of input too.
            return b""

    def put(self, data: bytes, *, join: bool) -> bool:
        """Queue `data`, and tell if that is too much. With `join`, a turn's output is one write."""
        if join and not self._pending:
            self._loop.call_soon(self._flush)
        self._pending.append(data)
        self._pending_size += len(data)
        self.congested = self._pending_size > HIGH_WATER
        if not join:
            self._flush()
        return self.congested

    async def relief(self) -> None:
        """Wait while too much is queued."""
        while self.congested and not self._gone:
            await asyncio.sleep(0)
            await self._clear.wait()
            self._flush()

    async def drain(self) -> None:
        while (self._pending or not self._clear.is_set()) and not self._gone:
            await self._clear.wait()
            self._flush()

    def _flush(self) -> None:
        if not self._pending or not self._clear.is_set():
            return
        data, self._pending, self._pending_size = b"".join(self._pending), [], 0
        self.congested, self._last_written = False, self._loop.time()
        if self._gone:
            return
        if self._writer:
            self._writer.write(data)
        else:
            self.pause_writing()
            self._thread_write = self._loop.create_task(self._write_on_thread(data))

    async def _write_on_thread(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[await threads.run(os.write, self._output, rest[:HIGH_WATER]) :]
                self._last_written = self._loop.time()
        except OSError as error:
            self.connection_lost(error)
        self.resume_writing()

    def pause_writing(self) -> None:
        self._clear.clear()

    def resume_writing(self) -> None:
        self._clear.set()
        self._loop.call_soon(self._flush)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._gone:
            self._gone = True
            self._clear.set()
            self._on_reader_gone()
