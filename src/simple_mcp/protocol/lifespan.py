"""Lifespans: each entered once, by whoever needs it first, and left in good order."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import Context, copy_context
from typing import Any

from ..wire import threads
from ..wire.scopes import current_scope

Opener = Callable[[], AbstractAsyncContextManager[Any]]


class Lifespan:
    """A task of its own holds it open, so it ends with its event loop at the latest."""

    def __init__(self, opener: Opener, on_close: Callable[[], None]) -> None:
        self.value: Any = None
        self.ready = False
        self._opener = opener
        self._on_close = on_close
        self._holder: asyncio.Task[None] | None = None

    async def enter(self, variables: Context) -> None:
        """Wait until it is open. If that fails, the next caller tries again."""
        while not self.ready:
            holder = self._holder
            if holder is None or holder.done() or holder.get_loop().is_closed():
                self._opened = asyncio.get_running_loop().create_future()
                self._leave = asyncio.Event()
                holder = self._holder = asyncio.create_task(self._hold(), context=variables.copy())
            opening = [] if self._leave.is_set() else [self._opened]
            await asyncio.wait([holder, *opening], return_when=asyncio.FIRST_COMPLETED)
            if holder.done():
                holder.result()

    async def leave(self) -> None:
        if self._holder and self.ready:
            self._close()
            self._leave.set()
            await self._holder

    async def _hold(self) -> None:
        current_scope.set(None)  # A tool may be what runs this server.
        async with self._opener() as self.value:
            self.ready = True
            threads.settle(self._opened, None)
            try:
                await self._leave.wait()
            except asyncio.CancelledError:
                pass  # The loop is ending. Cleanup after a bare `yield` must run even so.
            finally:
                self._close()

    def _close(self) -> None:
        self.ready = False
        self._on_close()


class Lifespans:
    """A server's own, then those of its mounted servers, and last those of its extensions."""

    def __init__(self) -> None:
        self.ready = True
        self.own: Lifespan | None = None
        self._of_servers: dict[object, Lifespan] = {}
        self._of_extensions: dict[object, Lifespan] = {}
        self._users = 0
        # Those of the start-up, never those of a request that happens to come first.
        self.variables = copy_context()

    def add(self, owner: object, opener: Opener, *, last: bool = False) -> Lifespan:
        """A server that is mounted twice has it once."""
        self._unready()
        known = self._of_extensions if last else self._of_servers
        return known.setdefault(owner, Lifespan(opener, self._unready))

    async def enter(self) -> None:
        while closed := [one for one in self._all() if not one.ready]:
            await closed[0].enter(self.variables)
        self.ready = True

    async def leave(self) -> None:
        """Close them, unless a transport that will do so itself still runs."""
        async with AsyncExitStack() as stack:
            for lifespan in () if self._users else self._all():
                stack.push_async_callback(lifespan.leave)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        self._users += 1
        self.variables = copy_context()
        try:
            await self.enter()
            yield
        finally:
            self._users -= 1
            await self.leave()

    def _all(self) -> list[Lifespan]:
        return [*self._of_servers.values(), *self._of_extensions.values()]

    def _unready(self) -> None:
        self.ready = False
