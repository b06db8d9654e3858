"""One HTTP response, as an outlet. Its status waits for the first output."""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Iterator, MutableMapping, Sequence
from contextvars import Context
from typing import Any

from ..features.calls import QUEUED, REPLYING, Call
from ..wire.errors import MCPError
from ..wire.limits import Limits
from ..wire.messages import JSON
from ..wire.sources import CHUNK_SIZE
from .origins import HeaderList
from .outlet import Outlet

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

STREAMING_HEADERS = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]
# Some hosts raise if an app sends no response at all, even to a client that has left.
CLIENT_CLOSED = 499
# A server takes this much without waiting for the reader, so those writes need no deadline.
BUFFERED_SIZE = 60 * 1024
# A server buffers whatever one `send` gives it. This is a chunk in base64, and a little more.
SEND_SIZE = CHUNK_SIZE * 4 // 3 + BUFFERED_SIZE
WATCH_AFTER_SECONDS = 0.05


class Body(enum.Enum):
    OPEN = enum.auto()
    # All of it has been queued.
    COMPLETE = enum.auto()
    # It must not end as if all were well: its only frame is cut off, or its reader has gone.
    BROKEN = enum.auto()


OPEN, COMPLETE, BROKEN = Body


class Exchange(Outlet, kw_only=True):
    limits: Limits
    watchlist: "Watchlist"
    scope: Scope
    receive: Receive
    send: Send
    # The host's. A server starts the next request from within `send`, with whatever is set then.
    variables: Context
    error_headers: Callable[["Exchange", MCPError], HeaderList]
    extra_headers: Sequence[tuple[bytes, bytes]] = ()
    hold: int = 0
    # Whether the body carries many replies, so that none of them ends it or sets its status.
    many: bool = False
    status: int = 200
    body: Body = OPEN
    # How much has been queued, and how much of that the host has. None until it has the head.
    written: int = 0
    _sent: int | None = None
    _queue: list[bytes] = []
    _sender: asyncio.Task[None] | None = None
    _watcher: asyncio.Task[None] | None = None
    _pulse: asyncio.TimerHandle | None = None

    def write(self, data: bytes, *, last: bool = False) -> None:
        if self.body is OPEN:
            self._queue.append(data)
            self.written += len(data)
            self.alternative = None
            if last and not self.many:
                self.body = COMPLETE
            else:
                self.congested = self.written - (self._sent or 0) > BUFFERED_SIZE
            if self._watcher:
                self.flush()

    def break_off(self, call: Call) -> None:
        super().break_off(call)
        # A host aborts a response only as the app returns, which a cancelled call may put off.
        if not (self.codec.framed or call.refusal):
            self.body = BROKEN

    def flush(self) -> None:
        if self._sender is None and self._queue:
            self._sender = self.loop.create_task(self._send_queue(), context=self.variables.copy())

    async def drain(self) -> None:
        self.flush()
        if self._sender:
            await asyncio.shield(self._sender)

    async def notify(self, call: Call | None, message: JSON, **options: Any) -> bool:
        return self.body is OPEN and await super().notify(call, message, **options)

    async def refuse(self, call: Call, error: MCPError | None) -> None:
        if error and not (self.written or self.many):
            self.set_status(error.status, error)
        await super().refuse(call, error)

    def set_status(self, status: int, error: MCPError) -> None:
        self.status = status
        self.extra_headers = [*self.extra_headers, *self.error_headers(self, error)]

    def close(self) -> None:
        """On the handshake era, a client that leaves doesn't cancel a running handler."""
        super().close()
        if self.body is OPEN:
            self.body, self.status = BROKEN, CLIENT_CLOSED
        for call in list(self.calls.values()):
            if call.peer.revision.modern or call.stage in (QUEUED, REPLYING):
                call.cancel()

    def watch(self, body_read: asyncio.Event | None = None) -> None:
        """Look out for a disconnect, and keep the line alive. A quick call never needs this."""
        watching = self._await_disconnect(body_read)
        self._watcher = self.loop.create_task(watching, context=self.variables.copy())
        self._pulse = self.loop.call_later(self.limits.keep_alive, self._send_keep_alive)
        self.flush()

    def stop_watching(self) -> None:
        self.watchlist.discard(self)
        if self._watcher and self._pulse:
            self._watcher.cancel()
            self._pulse.cancel()

    async def finish(self) -> None:
        """End the response, whatever has been sent."""
        if self.body is OPEN:
            self.body = COMPLETE
            self._queue.append(b"")
        if self._sender:
            await self._sender
        if self._queue or self._sent is None:
            await self._send_queue()

    async def _send_queue(self) -> None:
        queue = self._queue
        try:
            if self._sent is None:
                self._sent = 0
                await self.send(self._head())
            while queue:
                data = b"".join(queue)
                queue.clear()
                for piece in _pieces(data) if len(data) > SEND_SIZE else (data,):
                    sent = self._sent = self._sent + len(piece)
                    more = sent < self.written or self.body is not COMPLETE or bool(queue)
                    event = {"type": "http.response.body", "body": piece, "more_body": more}
                    if sent <= BUFFERED_SIZE:
                        await self.send(event)
                    else:
                        async with asyncio.timeout(self.limits.stalled_write):
                            await self.send(event)
        except (OSError, RuntimeError):  # The reader has stalled, or the host says that it left.
            queue.clear()
            self.close()
        self._sender, self.congested = None, False

    def _head(self) -> JSON:
        status, headers = self.status, list(self.extra_headers)
        if self.peer and self.peer.session and not self.session:
            headers.append((b"mcp-session-id", self.peer.session.id.encode()))
        if self.written or self.body is OPEN:
            headers.append((b"content-type", self.codec.media_type.encode()))
        else:
            status, self.body = 202 if status == 200 else status, COMPLETE
            self._queue.append(b"")
        if self.body is not COMPLETE:
            headers += STREAMING_HEADERS
        elif status != 204:
            headers.append((b"content-length", b"%d" % self.written))
        return {"type": "http.response.start", "status": status, "headers": headers}

    async def _await_disconnect(self, body_read: asyncio.Event | None) -> None:
        if body_read:
            await body_read.wait()
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.close()

    def _send_keep_alive(self) -> None:
        self._pulse = self.loop.call_later(self.limits.keep_alive, self._send_keep_alive)
        if not (self._holder or self._sender):
            if self.alternative and any(call.may_speak for call in self.calls.values()):
                self.codec = self.alternative
            self.write(self.codec.keep_alive)


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + SEND_SIZE] for start in range(0, len(data), SEND_SIZE))


class Watchlist(set[Exchange]):
    """One loop's exchanges that have no watcher yet. Most end before their shared timer fires."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._timer: asyncio.TimerHandle | None = None

    def watch_soon(self, exchange: Exchange) -> None:
        self.add(exchange)
        if self._timer is None:
            self._timer = self.loop.call_later(WATCH_AFTER_SECONDS, self._sweep, context=Context())

    def _sweep(self) -> None:
        self._timer = None
        while self:
            self.pop().watch()
