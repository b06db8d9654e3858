"""An ASGI app's life in its host: start-up, the shutdown signal, and the drain."""

import asyncio
import contextlib
import signal
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from ..protocol.dispatch import Dispatcher
from ..protocol.draining import drain, is_closed
from ..wire.errors import over
from ..wire.threads import spawn
from .exchange import Receive, Scope, Send, Watchlist
from .processes import hold_sigterm, on_shutdown_signal

App = Callable[[Scope, Receive, Send], Awaitable[None]]

# With no health check ever, and no call for this long after SIGTERM, nobody waits for a notice.
QUIET_SECONDS = 0.2


class Hosting:
    def __init__(self, dispatcher: Dispatcher, fallback: App | None) -> None:
        self.watchlist: Watchlist | None = None
        # Whether we run the server ourselves.
        self.stands_alone = False
        self._is_polled = False
        self._dispatcher = dispatcher
        self._fallback = fallback
        self._draining: asyncio.Task[None] | None = None
        self._pass_on_sigterm: Callable[[], object] | None = None

    @property
    def is_draining(self) -> bool:
        return self._dispatcher.hub.closing is asyncio.get_running_loop()

    def answer_health_check(self) -> tuple[int, str]:
        self._is_polled = True
        return (503, "draining") if self.is_draining else (200, "ok")

    def adopt_loop(self) -> Watchlist:
        self.watchlist = Watchlist(asyncio.get_running_loop())
        on_shutdown_signal(self._begin_shutdown)
        return self.watchlist

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.adopt_loop()
        async with self._dispatcher.lifespan.held():
            if self.stands_alone:
                self._pass_on_sigterm = hold_sigterm()
            yield
            self._dispatcher.events.end_streams()  # Some hosts give no other sign.
        self._dispatcher.hub.closing = None

    async def serve_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The fallback's own lifespan, if it has one, runs inside ours."""
        startup, phase = [await receive()], "startup"

        async def listen() -> Any:
            nonlocal phase
            if startup:
                return startup.pop()
            event, phase = await receive(), "shutdown"
            return event

        async def tell(event: Any) -> None:
            nonlocal phase
            if event["type"].endswith(".failed"):
                failures.append(RuntimeError(event.get("message")))
            elif event["type"] == "lifespan.startup.complete":
                phase = "serving"
                await send(event)

        failures: list[Exception] = []
        try:
            async with self.lifespan():
                if self._fallback:
                    with contextlib.suppress(Exception):  # In ASGI, that means it has no lifespan.
                        await self._fallback(scope, listen, tell)
                if failures:
                    raise failures[0]
                if phase == "startup":
                    await tell({"type": "lifespan.startup.complete"})
                if phase == "serving":
                    startup.clear()
                    await listen()
        except Exception:
            await send({"type": f"lifespan.{phase}.failed", "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})

    def _begin_shutdown(self, number: int) -> None:
        if not self.is_draining:
            self._dispatcher.events.end_streams()
            self._draining = spawn(self._drain(number))

    async def _drain(self, number: int) -> None:
        """A mounted app hears of no shutdown, and uvicorn ends without cancelling its tasks."""
        grace = self._dispatcher.limits.shutdown_grace
        cause = f"The server is exiting: its wait was {over('shutdown_grace', grace)}"
        patience = spawn(asyncio.sleep(grace, cause))
        if number == signal.SIGTERM and self._pass_on_sigterm:
            await self._give_notice(min(grace, self._dispatcher.limits.shutdown_notice))
            self._pass_on_sigterm()
        await drain(self._dispatcher.calls, patience, is_closed)
        patience.cancel()
        await self._dispatcher.lifespan.leave()

    async def _give_notice(self, seconds: float) -> None:
        """Serve on while `/healthz` says 503. If nobody polls it, only while calls run or come."""
        dispatcher, begun = self._dispatcher, None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._is_polled or dispatcher.calls or begun != dispatcher.begun:
                    begun = dispatcher.begun
                    await asyncio.sleep(QUIET_SECONDS)
