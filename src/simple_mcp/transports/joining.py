"""uvicorn's HTTP protocol, with the small writes of one turn of the loop joined.

uvicorn writes a response's head and body apart. Each write is a packet that wakes the reader,
and those two cost more than a whole call does.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Anything larger goes out at once, so that the transport's own backpressure sees it.
JOINED_SIZE = 64 * 1024


class JoiningProtocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        joining: Any = JoiningTransport(transport, self.loop)
        super().connection_made(joining)


class JoiningTransport:
    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._pending: list[bytes] = []
        self._size = 0
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pending:
            self._loop.call_soon(self._flush)
        self._pending.append(data)
        self._size += len(data)
        if self._size > JOINED_SIZE:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._pending and not self.is_closing():
            self._transport.write(b"".join(self._pending))
        self._pending, self._size = [], 0
