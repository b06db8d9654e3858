"""What asyncio lacks on Windows: a port that processes share, and a look into pipes and reads."""

import asyncio
import select
import socket
import sys
from contextlib import suppress
from typing import Any

from ..wire import threads

assert sys.platform == "win32"  # Elsewhere, mypy reads no further.

POLL_SECONDS = 0.25


class SharingProactor(asyncio.IocpProactor):
    """Accepts on a thread, since a socket can join the completion port of only one process.

    The other loop, which uvicorn gives its workers, has no subprocesses and at most 512 sockets.
    """

    def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
        return threads.spawn(_accept(listener))


async def _accept(listener: socket.socket) -> Any:
    while True:
        if (await threads.run(select.select, [listener], [], [], POLL_SECONDS))[0]:
            # Another worker may be first, or the client may have left.
            with suppress(BlockingIOError, ConnectionError):
                return await threads.run(listener.accept)
