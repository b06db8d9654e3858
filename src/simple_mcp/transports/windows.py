"""What asyncio lacks on Windows: a port that processes share, and a look into pipes and reads."""

import asyncio
import ctypes
import msvcrt
import select
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..wire import threads

assert sys.platform == "win32"  # Elsewhere, mypy reads no further.

POLL_SECONDS = 0.25
# From ntifs.h: FilePipeLocalInformation, its field NamedPipeState, and FILE_PIPE_CLOSING_STATE.
PIPE_INFORMATION, STATE, CLOSING = 24, 8, 4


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


async def watch_reader(descriptor: int, on_gone: Callable[[None], object]) -> None:
    """Nothing signals it, and an empty write to find out could pass for the end of the output."""
    pipe = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
    status, fields = (ctypes.c_void_p * 2)(), (ctypes.c_ulong * 10)()
    query = pipe, status, fields, ctypes.sizeof(fields), PIPE_INFORMATION
    # It waits for a write that is under way, and fails for what is no pipe.
    while await threads.run(ctypes.windll.ntdll.NtQueryInformationFile, *query) == 0:
        if fields[STATE] == CLOSING:
            on_gone(None)
            return
        await asyncio.sleep(POLL_SECONDS)


def has_read_ahead(transport: asyncio.Transport) -> bool:
    """Whether input has left the socket for the loop's buffer, where no peek finds it."""
    read: Any = getattr(transport, "_read_fut", None)
    return read is not None and (read.done() or not read._ov.pending)
