"""uvicorn's HTTP protocol, with the small writes of one turn of the loop joined.

uvicorn writes a response's head and body apart. Each write is a packet that wakes the reader,
so joining them saves about a fifth of what a small call costs.
"""

import asyncio
from functools import cache
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Anything larger goes out at once, so that the transport's own backpressure sees it.
JOINED_SIZE = 64 * 1024
PASSED_ON = [
    name for name in dir(asyncio.Transport) if not name.startswith(("_", "close", "write"))
]


class JoiningProtocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        joining: Any = JoiningTransport(transport, self.loop)
        super().connection_made(joining)


class JoiningTransport:
    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._pending = b""
        # The connections of this loop that have written in this turn.
        self._due = _due_on(loop)
        # Not `__getattr__`, which would slow the look-up of every other attribute.
        for name in PASSED_ON:
            setattr(self, name, getattr(transport, name))

    def write(self, data: bytes) -> None:
        if not self._pending:
            if not self._due:
                self._loop.call_soon(self._flush_all)
            self._due.append(self)
        self._pending += data
        if len(self._pending) > JOINED_SIZE:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush_all(self) -> None:
        while self._due:
            self._due.pop()._flush()

    def _flush(self) -> None:
        data, self._pending = self._pending, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)


@cache
def _due_on(loop: asyncio.AbstractEventLoop) -> list[JoiningTransport]:
    return []
