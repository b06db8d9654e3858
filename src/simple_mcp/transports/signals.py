"""Hearing of a shutdown under any ASGI server, which tells an app only after its streams end."""

import asyncio
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..wire import threads

_callbacks: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, set[Callable[[], object]]]
_callbacks = weakref.WeakKeyDictionary()


def on_shutdown_signal(callback: Callable[[], object]) -> None:
    """Run `callback` on this loop at SIGTERM or SIGINT, and then the host's own handler."""
    if threading.current_thread() is not threading.main_thread():
        return
    _callbacks.setdefault(asyncio.get_running_loop(), set()).add(callback)
    for number in (signal.SIGTERM, signal.SIGINT):
        previous = signal.getsignal(number)
        # With no handler the signal ends the process, and nothing waits for our streams.
        if callable(previous) and not isinstance(previous, Chained):
            signal.signal(number, Chained(previous))


class Chained:
    def __init__(self, previous: Callable[[int, Any], object]) -> None:
        self._previous = previous

    def __call__(self, number: int, frame: Any) -> None:
        for loop, callbacks in list(_callbacks.items()):
            for callback in tuple(callbacks):
                threads.call_on(loop, callback)
        self._previous(number, frame)
