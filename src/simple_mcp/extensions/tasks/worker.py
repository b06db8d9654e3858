"""A node's work on the queue: taking tasks, recovering abandoned ones, and leaving politely."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from ... import SimpleMCP
from ...bus import BusError
from ..seam import on_shutdown_signal
from .attempts import RETRY_SECONDS, Attempt, log_unexpected
from .records import Records

# How long an exit waits for the last changes to be stored, and for scopes to close.
EXIT_SECONDS = 3


class Worker:
    def __init__(self, server: SimpleMCP, records: Records, concurrency: int, lease: float) -> None:
        self.server, self.records, self.lease = server, records, lease
        self.is_draining = False
        # It is cancelled when the tasks that still run must be given up.
        self.patience: asyncio.Future[None] = asyncio.Future()
        self._concurrency = concurrency
        self._attempts: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        taking, recovering = asyncio.create_task(self._take()), asyncio.create_task(self._recover())
        try:
            yield
        finally:
            self.drain()
            recovering.cancel()
            try:
                if self.server.bus.shared:  # Or nobody could read what is finished from now on.
                    await asyncio.wait([taking, self.patience], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.patience.cancel()
                await asyncio.wait([taking, recovering], timeout=EXIT_SECONDS)
                taking.cancel()

    def drain(self) -> None:
        self.is_draining = True
        self.records.store.wake()
        self.patience.get_loop().call_later(self.server.limits.shutdown_grace, self.patience.cancel)
        if self._attempts and self.server.bus.shared:
            # Not SIGTERM, which a supervisor and its own supervisor may each send.
            on_shutdown_signal(lambda number: number == signal.SIGINT and self.patience.cancel())

    async def _take(self) -> None:
        async with asyncio.TaskGroup() as group:
            while self._concurrency and not self.is_draining:
                if not (free := self._concurrency - len(self._attempts)):
                    await asyncio.wait(self._attempts, return_when=asyncio.FIRST_COMPLETED)
                    continue
                try:
                    for entry in await self.records.store.take(free):
                        attempt = group.create_task(_logged(Attempt(self, entry).run()))
                        attempt.add_done_callback(self._attempts.remove)
                        self._attempts.add(attempt)
                except BusError:
                    await asyncio.sleep(RETRY_SECONDS)

    async def _recover(self) -> None:
        heard = time.monotonic()
        while True:
            await asyncio.sleep(self.lease / 4)
            with suppress(BusError):
                entries = await self.records.store.take_abandoned(self.lease)
                before, heard = heard, time.monotonic()
                # After a gap, the silence may have been the store's. To take them has renewed them.
                for entry in entries if heard - before < self.lease / 2 else ():
                    await _logged(self.records.give_up(entry))


async def _logged(job: Awaitable[None]) -> None:
    """Its entry stays in the queue, for a node to recover."""
    try:
        await job
    except Exception as error:
        log_unexpected(error)
