"""uvicorn's HTTP protocol as `server.run` uses it. No other file touches that one's internals."""

import asyncio
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from operator import attrgetter
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http import httptools_impl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol as Uvicorn

from ..wire.errors import over
from ..wire.limits import Limits
from ..wire.logs import warn
from .connections import Connections, connections_of

# All that we use of each class: its methods, and the attributes that its constructor sets.
INTERNALS = {
    "HttpToolsProtocol": "cycle flow headers loop parser pipeline transport on_body "
    "on_headers_complete on_message_complete on_response_complete shutdown _should_upgrade",
    "RequestResponseCycle": "body chunked_encoding disconnected expected_content_length "
    "message_event more_body response_complete response_started scope",
    "FlowControl": "read_paused write_paused resume_reading",
}
# Anything larger goes out at once, so that the transport's own backpressure sees it.
JOINED_SIZE = 64 * 1024
MOST_HEADERS, MOST_PIPELINED = 200, 128
# The memory of a request and of a header, beside their bytes.
REQUEST_SIZE, HEADER_SIZE = 2048, 100
# Each of these that arrives gives its request one more second, up to `Limits.arrival_time`.
SLOWEST_RATE = 512
# At shutdown, a request that has stalled on its way gets only a moment more.
LAST_ARRIVAL_SECONDS = 0.25


def check_internals() -> None:
    """Or a bound could lapse in silence, since uvicorn would no longer call what we override."""
    for owner, names in INTERNALS.items():
        found: Any = getattr(httptools_impl, owner, Exception)
        set_up = found.__init__.__code__.co_names if found is not Exception else ()
        if missing := set(names.split()) - {*dir(found), *set_up}:
            raise RuntimeError(
                f"uvicorn {uvicorn.__version__} lacks {owner}.{min(missing)}. Upgrade simple-mcp, "
                "install uvicorn 0.59, or serve HttpTransport(server) with a host of your own"
            )


class FrontDoor(Uvicorn):
    """Bounds what a connection may hold before the app sees it, and mends uvicorn's faults."""

    # With these too in its dict, every look-up there would leave the interpreter's fast path.
    __slots__ = (
        *("_ahead", "_all", "_fresh", "_limits", "_listener", "_options", "_overhead"),
        *("_unclaimed", "due", "patience"),
    )
    # None between two requests.
    headers: Any

    def __init__(self, limits: Limits, listener: socket.socket, **options: Any) -> None:
        super().__init__(**options)
        self._limits, self._listener, self._options = limits, listener, options
        self.patience = limits.arrival_time
        # When the request that is arriving runs out of time.
        self.due = self.loop.time() + self.patience
        # Bytes since the last read that ended a head or had some of a body.
        self._overhead = 0
        # Of that read and of the current one, the bytes that are of no body: maybe of a next head.
        self._unclaimed = self._fresh = 0
        # Those ahead of the newest request, which alone uvicorn knows, and the weight of each.
        self._ahead: deque[tuple[Any, int]] = deque()

    @property
    def is_idle(self) -> bool:
        return self.headers is None and self.cycle is not None and self.cycle.response_complete

    @property
    def is_busy(self) -> bool:
        """Whether it is the app's turn, and not the client's."""
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return False
        waits_for_body = cycle.more_body and not cycle.response_started
        return bool(self.pipeline) or self.flow.read_paused or not waits_for_body

    @property
    def gives_way(self) -> bool:
        """Also if its client asks for more, and has not read what it got before."""
        return not self.is_busy or (self.flow.write_paused and not self.cycle.response_started)

    def has_unread_request(self) -> bool:
        """It may seem silent only because the loop has yet to get to it."""
        if self.headers is None and not self.is_busy:
            if sys.platform == "win32":
                from .windows import has_read_ahead

                if has_read_ahead(self.transport._transport):  # type: ignore[attr-defined]
                    return True
            with suppress(OSError), self.transport.get_extra_info("socket").dup() as copy:
                copy.setblocking(False)
                return bool(copy.recv(1, socket.MSG_PEEK))
        return False

    def weigh(self) -> int:
        """About the memory that it holds."""
        arriving = 0 if self.headers is None else self._overhead + self._unclaimed
        ahead = sum(weight for cycle, weight in self._ahead if not cycle.response_complete)
        return arriving + ahead + (_weight(self.cycle) if self.cycle else 0)

    def connection_made(self, transport: Any) -> None:
        self._all = connections_of(self.loop, self._limits)
        joining: Any = JoiningTransport(transport, self._all)
        super().connection_made(joining)
        self._all.admit(self)
        another = partial(FrontDoor, self._limits, self._listener, **self._options)
        self.loop.call_soon(self._all.accept_more, self._listener, another, time.perf_counter())

    def connection_lost(self, error: Exception | None) -> None:
        self._let_go()
        super().connection_lost(error)

    def abort(self) -> None:
        self._let_go()  # Now, since every connection may read as much before this turn ends.
        self.transport.abort()

    def shutdown(self) -> None:
        self.patience = min(self.patience, LAST_ARRIVAL_SECONDS)
        self.due = min(self.due, self.loop.time() + self.patience)
        super().shutdown()

    def data_received(self, data: bytes | memoryview) -> None:
        size, due = len(data), self.loop.time() + self.patience
        self.due = due if self.headers is None else min(due, self.due + size / SLOWEST_RATE)
        self._overhead, self._fresh = self._overhead + size, size
        try:
            while True:
                try:
                    self.parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._without_upgrade() + data[upgrade.args[0] :]
            if self._overhead or size > REQUEST_SIZE or self.pipeline:
                self._check_head(self._overhead)
                self._unclaimed = self._unclaimed if self._overhead else self._fresh
                self._all.count(self)
        except (httptools.HttpParserError, OverflowError) as error:
            self._refuse(error.__context__ or error)

    def on_headers_complete(self) -> None:
        if self._overhead > self._limits.header_size or len(self.headers) > MOST_HEADERS:
            self._check_head(len(self.url) + sum(len(b": \r\n".join(one)) for one in self.headers))
        self._overhead, earlier = 0, self.cycle
        Uvicorn.on_headers_complete(self)
        self.headers = []  # Or its trailers would pass for headers.
        if self.cycle is earlier:
            return
        if self.pipeline:
            self._queue_behind(earlier)
        elif self._ahead:
            self._ahead.clear()
        if self.scope["http_version"] == "1.0":
            # It knows no chunks: the end of the connection ends the body.
            self.cycle.chunked_encoding, self.cycle.expected_content_length = False, AnyLength()

    def on_body(self, body: bytes) -> None:
        # Nothing slows a body that we discard, so in tiny chunks it could keep the loop to itself.
        if len(body) >= SLOWEST_RATE or not self.cycle.response_complete:
            self._overhead = 0
        self._fresh -= len(body)
        Uvicorn.on_body(self, body)

    def on_message_complete(self) -> None:
        self._overhead, self.headers = 0, None
        Uvicorn.on_message_complete(self)

    def on_response_complete(self) -> None:
        if self.pipeline:
            Uvicorn.on_response_complete(self)
        elif self.flow.read_paused:  # And no timer for each request: the sweep finds the idle.
            self.flow.resume_reading()

    def turn_away(self, status: int, cause: str) -> None:
        fields = f"connection: close\r\ncontent-type: text/plain\r\ncontent-length: {len(cause)}"
        fields += "\r\nretry-after: 1" if status == 503 else ""
        start = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
        self.transport.write(f"{start}\r\n{fields}\r\n\r\n{cause}".encode())
        self.transport.close()

    def _let_go(self) -> None:
        self._all.forget(self)
        for cycle in filter(None, [*(cycle for cycle, _ in self._ahead), self.cycle]):
            cycle.disconnected, cycle.body = True, bytearray()
            cycle.message_event.set()
        # These refer back to us, so that only the collector would free what they hold.
        self._ahead.clear()
        self.pipeline.clear()
        self.cycle = self.parser = None  # type: ignore[assignment]

    def _queue_behind(self, earlier: Any) -> None:
        if len(self.pipeline) > MOST_PIPELINED:
            raise OverflowError(f"More than {MOST_PIPELINED} requests are pipelined")
        self._ahead.append((earlier, _weight(earlier)))
        while self._ahead[0][0].response_complete:
            self._ahead.popleft()
        self.flow.resume_reading()  # Or a disconnect would go unseen.

    def _check_head(self, size: int) -> None:
        if size > self._limits.header_size:
            raise OverflowError(f"The headers are {over('header_size', self._limits.header_size)}")
        if len(self.headers or ()) > MOST_HEADERS:
            raise OverflowError(f"There are more than {MOST_HEADERS} headers")

    def _refuse(self, error: BaseException) -> None:
        cause = str(error) if isinstance(error, OverflowError) else "Invalid HTTP request"
        warn("Refused a connection: %s", cause, kind=cause)
        if self.headers:  # Now, since every connection may have as many by the end of this turn.
            self.headers.clear()
        # Never into the midst of another response.
        if self.pipeline or (self.is_busy and self.cycle.response_started):
            self.abort()
        else:
            self.turn_away(431 if isinstance(error, OverflowError) else 400, cause)

    def _should_upgrade(self) -> bool:
        return True  # Then uvicorn leaves the request alone, and we read it again.

    def _without_upgrade(self) -> bytes:
        """The head again, for a new parser: at `Upgrade`, this one stopped short of the body."""
        headers = list(self.scope["headers"])
        fields = [b"%b: %b\r\n" % one for one in headers if one[0] != b"upgrade"]
        if len(fields) == len(headers):
            raise httptools.HttpParserError("CONNECT")
        version = self.scope["http_version"].encode()
        start = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
        self.parser = httptools.HttpRequestParser(self)
        return b"".join([start, *fields, b"\r\n"])


def _weight(cycle: Any) -> int:
    scope = cycle.scope
    fields = sum(len(name) + len(value) + HEADER_SIZE for name, value in scope["headers"])
    target = 2 * (len(scope["raw_path"]) + len(scope["query_string"]))
    return REQUEST_SIZE + target + fields + len(cycle.body)


class AnyLength(int):
    """Passes uvicorn's checks of a body against its `Content-Length`."""

    def __lt__(self, other: int) -> bool:
        return False

    def __sub__(self, other: int) -> "AnyLength":
        return self


class JoiningTransport:
    """Joins the small writes of one turn of the loop.

    uvicorn writes a response's head and body apart. Each write is a packet that wakes the reader,
    so joining them saves about a fifth of what a small call costs.
    """

    def __init__(self, transport: asyncio.Transport, connections: Connections) -> None:
        self._transport = transport
        self._loop = connections.loop
        self._pending = b""
        self._unflushed = connections.unflushed

    def write(self, data: bytes) -> None:
        if not self._pending:
            if not self._unflushed:
                self._loop.call_soon(self._flush_all)
            self._unflushed.append(self)
        self._pending += data
        if len(self._pending) > JOINED_SIZE:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush_all(self) -> None:
        while self._unflushed:
            self._unflushed.pop()._flush()

    def _flush(self) -> None:
        data, self._pending = self._pending, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)


# Not `__getattr__`, which would slow the look-up of every other attribute.
for name in set(dir(asyncio.Transport)) - {*dir(JoiningTransport), "write_eof", "writelines"}:
    setattr(JoiningTransport, name, property(attrgetter(f"_transport.{name}")))
