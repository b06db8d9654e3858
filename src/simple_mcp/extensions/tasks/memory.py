"""Tasks in this process. Their parts spill into a temporary file, which ends with it."""

import asyncio
import heapq
import sqlite3
import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from ... import Limits
from ...bus import Bus
from ..seam import Quota
from .records import CHANGES, RECORD, SLACK, Change, Entry


@dataclass
class Usage:
    subject: str | None
    expiry: float = 0
    sizes: dict[str, int] = field(default_factory=dict)


class MemoryStore:
    def __init__(self, bus: Bus, limits: Limits) -> None:
        self._bus = bus
        self._count, self._size = Quota(limits, "tasks"), Quota(limits, "tasks_size")
        self._tasks: dict[str, Usage] = {}
        self._expiries: list[tuple[float, str]] = []
        self._queue: deque[Entry] = deque()
        self._woken: asyncio.Event | None = None
        # With no name it is private, and holds in memory only what fits a small cache.
        self._parts = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._parts.execute("PRAGMA journal_mode = OFF")
        self._parts.execute("CREATE TABLE parts (task, name, data, PRIMARY KEY (task, name))")

    def __del__(self) -> None:
        self._parts.close()

    async def load(self, task_id: str, *parts: str) -> list[bytes | None]:
        self._expire()
        query = "SELECT data FROM parts WHERE task = ? AND name = ?"
        rows = (self._parts.execute(query, (task_id, part)).fetchone() for part in parts)
        return [row and row[0] for row in rows]

    async def apply(self, change: Change, old: bytes, parts: dict[str, bytes]) -> bool:
        if await self.load(change.id, RECORD) != [old or None]:
            return False
        usage = self._tasks.get(change.id) or Usage(change.subject)
        sizes = dict.fromkeys(change.dropped, 0) | {name: len(parts[name]) for name in parts}
        growth = sum(size - usage.sizes.get(name, 0) for name, size in sizes.items())
        self._charge(change.subject, growth, is_new=not old)
        self._tasks[change.id], usage.sizes = usage, usage.sizes | sizes
        if change.milliseconds_left is not None:
            usage.expiry = time.monotonic() + change.milliseconds_left / 1000
            heapq.heappush(self._expiries, (usage.expiry, change.id))
        dropped = [(change.id, name) for name in change.dropped]
        self._parts.executemany("DELETE FROM parts WHERE task = ? AND name = ?", dropped)
        written = [(change.id, *part) for part in parts.items()]
        self._parts.executemany("REPLACE INTO parts VALUES (?, ?, ?)", written)
        if change.queued:
            self._queue.append(Entry(str(change.queued), change.id, change.queued))
            self.wake()
        if change.announced:
            self._bus.deliver(CHANGES + change.id, {"id": change.id})
        return True

    async def take(self, count: int) -> list[Entry]:
        if not self._queue:
            self._woken = asyncio.Event()
            with suppress(TimeoutError):
                async with asyncio.timeout(60):
                    await self._woken.wait()
            self._expire()
        return [self._queue.popleft() for _ in range(min(count, len(self._queue)))]

    async def take_abandoned(self, lease: float) -> list[Entry]:
        """None: the worker and the store end together."""
        return []

    async def forget(self, entry: Entry) -> None:
        """A taken entry is kept nowhere."""

    def wake(self) -> None:
        if self._woken:
            self._woken.set()

    def _charge(self, subject: str | None, growth: int, *, is_new: bool) -> None:
        if not is_new and growth <= SLACK:
            return self._size.give_back(subject, -growth)
        with ExitStack() as undo:
            if is_new:
                self._count.take(subject)
                undo.callback(self._count.give_back, subject)
            self._size.take(subject, growth)
            undo.pop_all()

    def _expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= time.monotonic():
            expiry, task_id = heapq.heappop(self._expiries)
            if (usage := self._tasks.get(task_id)) and usage.expiry == expiry:
                del self._tasks[task_id]
                self._parts.execute("DELETE FROM parts WHERE task = ?", (task_id,))
                self._count.give_back(usage.subject)
                self._size.give_back(usage.subject, sum(usage.sizes.values()))
