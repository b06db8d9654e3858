"""A serving process among others: its signals, its forked children, and its supervisor."""

import asyncio
import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ..wire import threads

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# Each is given the signal's number.
_callbacks: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, set[Callable[[int], object]]]
_callbacks = weakref.WeakKeyDictionary()
_private: list[Callable[[], Iterable[int]]] = []
_forking = threading.local()


def on_shutdown_signal(callback: Callable[[int], object]) -> None:
    """Run `callback` on this loop at SIGTERM or SIGINT, and then the host's own handler.

    An ASGI server itself tells an app only after its streams have ended.
    """
    keep_from_children(tuple)
    if threading.current_thread() is not threading.main_thread():
        return
    _callbacks.setdefault(asyncio.get_running_loop(), set()).add(callback)
    for number in ENDING_SIGNALS:
        previous = signal.getsignal(number)
        # With no handler the signal ends the process, and nothing waits for our streams.
        if callable(previous) and not isinstance(previous, Chained):
            signal.signal(number, Chained(previous))


class Chained:
    # The host hears of the next signal only when `release` is called.
    holds = False

    def __init__(self, previous: Callable[[int, Any], object]) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: Any) -> None:
        for loop, callbacks in list(_callbacks.items()):
            for callback in tuple(callbacks):
                threads.call_on(loop, callback, number)
        if self.holds:
            self.holds = False
        else:
            self.previous(number, frame)


def hold_sigterm() -> Callable[[], object]:
    """Keep the first SIGTERM from the host. Gives what passes it on."""
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, Chained):
        return lambda: None
    handler.holds = True
    return partial(handler.previous, signal.SIGTERM, None)


def keep_from_children(descriptors: Callable[[], Iterable[int]]) -> None:
    """A forked child gets neither these nor our signal handling, through which it would end us."""
    if descriptors not in _private:
        _private.append(descriptors)
    _watch_forks()


def sockets_on(port: int) -> Iterator[int]:
    """The descriptors of a listening socket, and of all that it has accepted."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            # The family only says how long an address may be. What is no socket raises.
            view = socket.socket(socket.AF_INET6, socket.SOCK_STREAM, 0, descriptor)
            try:
                if view.getsockname()[1:2] == (port,):
                    yield descriptor
            finally:
                view.detach()


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_detach)


def _block() -> None:
    """A child may be terminated before it has had the time to detach."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _detach() -> None:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open(os.devnull, "rb+") as nothing:
            while _private:
                for descriptor in _private.pop()():
                    # Not closed, or its number would go to another file.
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    finally:
        _unblock()


def become_worker(port: int) -> None:
    """Drain and exit if the supervisor dies, as if it had said so, and pass its port to nobody."""
    import multiprocessing

    for descriptor in sockets_on(port) if os.name == "posix" else ():
        os.set_inheritable(descriptor, False)

    def watch(supervisor: Any) -> None:
        supervisor.join()
        signal.raise_signal(signal.SIGTERM)

    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=watch, args=[supervisor], daemon=True).start()
