"""One HTTP response: its status waits for the first output, which also picks its codec."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ..codecs import Codec
from ..wire.calls import Call
from ..wire.encoding import Flow
from ..wire.errors import MCPError
from ..wire.limits import Limits
from ..wire.messages import JSON
from ..wire.sources import CHUNK_SIZE
from .negotiation import Offer
from .origins import HeaderList
from .writer import Writer

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

STREAMING_HEADERS = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]
# Some hosts raise if an app sends no response at all, even to a client that has left.
CLIENT_CLOSED = 499


class Exchange(Writer):
    headers: dict[bytes, bytes]
    offer: Offer
    # Chosen by the first output.
    codec: Codec | None = None
    # Whether the body carries many replies, so that none of them ends it or sets its status.
    many = False
    started = ended = gone = False
    # Its only frame is cut off, so it must not end as if all were well.
    _broken = False

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        limits: Limits,
        error_headers: Callable[[Scope, MCPError], HeaderList],
    ) -> None:
        super().__init__(limits)
        self.headers = _header_dict(scope["headers"])
        self._scope = scope
        self._receive = receive
        self.extra_headers: HeaderList = []
        self._send = send
        self._error_headers = error_headers
        self._tasks: list[asyncio.Task[None]] = []

    async def read(self) -> tuple[bytes, bool]:
        """The next piece of the request's body, and whether more follows."""
        event = await self._receive()
        if event["type"] == "http.disconnect":
            self.hang_up()
        return event.get("body", b""), event.get("more_body", False)

    async def notify(self, call: Call | None, message: JSON, *, asked: bool = True) -> bool:
        if self.codec is None and asked and not (call and call.flowing):
            self.codec = self.offer.stream
        if self.codec is None or not self.codec.framed or self.ended or self.gone:
            return False
        return await self.send_aside(self.codec, call, message)

    async def reply(self, call: Call, message: JSON | list[JSON]) -> None:
        if self.gone or self._broken:
            return
        codec = self.codec or self.offer.result
        body = codec.encode(message)
        if self.codec is None and isinstance(body, Flow):
            await body.ready()  # Its source may yet speak first, and so start a stream.
            if self.codec is not None:
                codec = self.codec
                body = codec.encode(message)
        self.codec = codec
        await self.send_reply(codec, call, body)

    async def break_frame(self, codec: Codec) -> None:
        self._broken = not codec.framed
        await super().break_frame(codec)

    async def write(self, data: bytes, call: Call | None = None) -> None:
        last = call is not None and not self.many
        if not self.started:
            await self._start(call.failure if call and last else None, len(data) if last else None)
        if last and len(data) <= CHUNK_SIZE:
            self.ended = True
            await self._send({"type": "http.response.body", "body": data})
            return
        # A server buffers whatever one `send` gives it. A shared frame must go whole, though.
        step = CHUNK_SIZE if last else max(len(data), 1)
        for start in range(0, len(data), step):
            await self._send_part(data[start : start + step])
        if last:
            await self.finish()

    async def respond(self, status: int, headers: HeaderList, body: bytes = b"") -> None:
        """A whole response that is not a call's."""
        self.started = self.ended = True
        length = [] if status == 204 else [(b"content-length", b"%d" % len(body))]
        headers = [*headers, *length, *self.extra_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def finish(self) -> None:
        """End the response, whatever has been sent."""
        if not self.started:
            await self.respond(CLIENT_CLOSED if self.gone else 202, [])
        elif not (self.ended or self._broken):
            self.ended = True
            await self._send_part(b"", more=False)

    def watch(self, body_read: asyncio.Event | None = None) -> None:
        """Look out for a disconnect, and keep the line alive. A quick call never needs this."""
        self._tasks = [asyncio.create_task(self._await_disconnect(body_read))]
        self._tasks.append(asyncio.create_task(self._pulse()))

    def stop_watching(self) -> None:
        for task in self._tasks:
            task.cancel()

    def hang_up(self) -> None:
        """The client has gone. On the handshake era that doesn't cancel a handler."""
        self.gone = True
        self.end_input()
        for call in list(self.calls):
            if call.peer.revision.modern or call.replying:
                call.cancel()

    async def _start(self, failure: MCPError | None, length: int | None) -> None:
        assert self.codec is not None
        self.started = True
        headers = [(b"content-type", self.codec.media_type.encode()), *self.extra_headers]
        headers += STREAMING_HEADERS if length is None else [(b"content-length", b"%d" % length)]
        if failure:
            headers += self._error_headers(self._scope, failure)
        elif self.peer and self.peer.session_id:
            headers.append((b"mcp-session-id", self.peer.session_id.encode()))
        status = failure.status if failure else 200
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _send_part(self, data: bytes, *, more: bool = True) -> None:
        if self._broken:
            return
        try:
            async with asyncio.timeout(self.limits.stalled_write):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError:  # The reader has stalled, or the server says so of a disconnect.
            self._broken = True
            self.hang_up()

    async def _await_disconnect(self, body_read: asyncio.Event | None) -> None:
        if body_read:
            await body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.ended:
            self.hang_up()

    async def _pulse(self) -> None:
        while not (self.gone or self.ended or self._broken):
            await asyncio.sleep(self.limits.keep_alive)
            if self.line.locked() or self.ended or self._broken:
                continue
            if self.codec is None:
                may_speak = any(call.may_speak for call in self.calls)
                self.codec = (self.offer.stream if may_speak else None) or self.offer.result
            async with self.line:
                await self.write(self.codec.keep_alive)


def _header_dict(pairs: Any) -> dict[bytes, bytes]:
    """Repeated headers are joined, so that no check passes on one of two values."""
    headers = dict(pairs)
    if len(headers) != len(pairs):
        values: dict[bytes, list[bytes]] = {}
        for name, value in pairs:
            values.setdefault(name, []).append(value)
        return {name: b", ".join(repeated) for name, repeated in values.items()}
    return headers
