"""Running as the whole process: its event loop, its memory and its exit."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from typing import Any

from ..wire.logs import never_block_on_logs
from ..wire.scopes import CLEANUP_SECONDS
from .stdio import StdioTransport

INTERRUPTED = 128 + signal.SIGINT
TERMINATED = 128 + signal.SIGTERM


def run(serving: Coroutine[Any, Any, int], *, interrupted: int = 0) -> None:
    """Serve on a new event loop, and exit with its code, or that of Ctrl+C, if that is not 0."""
    tune_memory()
    with asyncio.Runner(loop_factory=new_loop) as runner:
        try:
            code = runner.run(serving)
        except KeyboardInterrupt:
            code = interrupted
        except asyncio.CancelledError:
            code = TERMINATED
        # A task that won't be cancelled, a user's thread or a full stderr must not hold us up.
        if not never_block_on_logs().catches_up(CLEANUP_SECONDS) or code:
            deadline = threading.Timer(CLEANUP_SECONDS, os._exit, [code])
            deadline.daemon = True
            deadline.start()
    if code:
        sys.exit(code)


async def serve_stdio(transport: StdioTransport) -> int:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        if os.name == "posix" and threading.current_thread() is threading.main_thread():
            loop.add_signal_handler(signal.SIGTERM, transport.shut_down)
            stack.callback(loop.remove_signal_handler, signal.SIGTERM)
        return await transport.connect()


def tune_memory() -> None:
    # What has been imported stays for good, and each full collection would visit it all.
    gc.freeze()
    if gc.get_threshold()[0] == 700:  # The old default, at which a large result is visited often.
        gc.set_threshold(2000)  # The default of newer Pythons.
    # glibc would unmap each large buffer, only to fault it in again for the next. It keeps freed
    # blocks up to the size of the largest that it has seen freed: see M_MMAP_THRESHOLD in
    # mallopt(3). This block is never touched, and so takes no memory.
    bytes(16 * 1024 * 1024)


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        from .windows import SharingProactor

        return asyncio.ProactorEventLoop(SharingProactor())
    import uvloop

    return uvloop.new_event_loop()
