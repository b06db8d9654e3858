"""HTTP by hand, for what a client library won't do: stall, hang up, or read as it writes."""

import asyncio
import contextlib
import json
import socket
from urllib.parse import urlsplit

from .messages import headers_for


def head(url, headers):
    target = urlsplit(url)
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {target.path or '/'} HTTP/1.1\r\nHost: {target.netloc}\r\n{fields}\r\n".encode()


def post(url, message, headers=None):
    body = json.dumps(message).encode()
    return head(url, headers_for(message) | {"Content-Length": len(body)} | (headers or {})) + body


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def read_chunk(reader):
    size = int(await reader.readline(), 16)
    return (await reader.readexactly(size + 2))[:-2]


@contextlib.asynccontextmanager
async def dial(url, data):
    """Connect with a small receive buffer and send `data`. Hangs up at the end of the block."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        client.connect(("127.0.0.1", urlsplit(url).port))
        reader, writer = await asyncio.open_connection(sock=client)
        writer.write(data)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
            await asyncio.sleep(0)
