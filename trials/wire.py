"""HTTP by hand, which costs so little that one process can strain a server."""

import asyncio
import contextlib
import socket
import struct

from tests.support.sockets import post

START = b"POST /mcp HTTP/1.1\r\nHost: a\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"


class Line(asyncio.Protocol):
    """A connection that keeps only the start of what it is sent."""

    def __init__(self):
        self.heard = b""
        self.answered, self.closed, self._writable = (asyncio.Event() for _ in range(3))
        self._writable.set()

    def connection_made(self, transport):
        self.transport = transport
        # Closed with a reset, it leaves no port waiting.
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def data_received(self, data):
        self.heard += data[: 2048 - len(self.heard)]
        self.answered.set()

    def connection_lost(self, error):
        for event in (self.answered, self.closed, self._writable):
            event.set()

    def pause_writing(self):
        self._writable.clear()

    def resume_writing(self):
        self._writable.set()

    @property
    def status(self):
        return int(self.heard[9:12] or 0)

    async def send(self, data):
        """A piece at a time, so that it is never copied whole. False if the server has hung up."""
        for start in range(0, len(data), 256 * 1024):
            if self.transport.is_closing():
                return False
            self.transport.write(memoryview(data)[start : start + 256 * 1024])
            await self._writable.wait()
        await asyncio.sleep(0)
        return not self.transport.is_closing()


async def dial(port, data=b""):
    _, line = await asyncio.get_running_loop().create_connection(Line, "127.0.0.1", port)
    await line.send(data)
    return line


@contextlib.asynccontextmanager
async def dialed(port, data=b""):
    line = await dial(port, data)
    try:
        yield line
    finally:
        line.transport.abort()


def posted(message, subject="nobody", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return post("http://a/mcp", message, {"Authorization": f"Bearer {subject}", **headers})
