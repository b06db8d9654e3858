"""Daemon threads for blocking code.

The pool grows with need, so that a stalled job starves no other, and never delays an exit.
`Limits.calls` bounds it, where calls are admitted.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

IDLE_SECONDS = 5

_alive: set["Worker"] = set()
_idle: list["Worker"] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_alive.clear)


class Worker(threading.Thread):
    """A thread that is out of the pool while anyone holds it. One job pays off one hold."""

    def __init__(self) -> None:
        super().__init__(name="simple-mcp", daemon=True)
        self.holds = 0
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def submit(self, context: contextvars.Context, job: Callable[..., None], *args: Any) -> None:
        self._jobs.put(partial(context.run, job, *args))

    def run(self) -> None:
        while True:
            try:
                self.run_next(IDLE_SECONDS)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # Not idle: someone holds it.
                    _idle.remove(self)
                    _alive.discard(self)
                    return

    def run_next(self, timeout: float | None) -> None:
        self._jobs.get(timeout=timeout)()
        self.holds -= 1
        if not self.holds:
            _idle.append(self)


def hold_any() -> Worker:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = Worker()
        worker.start()
        _alive.add(worker)
    worker.holds += 1
    return worker


def hold_current() -> Worker | None:
    """Keep this thread, if it is one of ours, for a later job that must run on it."""
    worker = threading.current_thread()
    # An event loop that a job runs on it would wait for the later job forever.
    if not isinstance(worker, Worker) or asyncio._get_running_loop():
        return None
    worker.holds += 1
    return worker


def wait_for(future: concurrent.futures.Future[T]) -> T:
    """Block until it is done. A worker goes on with its jobs, which may be what it waits for."""
    if worker := hold_current():
        woken: list[object] = []
        future.add_done_callback(partial(worker.submit, contextvars.Context(), woken.append))
        while not woken:
            worker.run_next(None)
    return future.result()


def busy() -> int:
    return len(_alive) - len(_idle)


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Schedule `callback` from any thread. A closed loop has nobody left to tell."""
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        return


async def run(function: Callable[..., T], *args: Any) -> T:
    """Call `function` on a thread. If the wait is cancelled, the thread finishes alone."""
    outcome: asyncio.Future[tuple[T, BaseException | None]]
    outcome = asyncio.get_running_loop().create_future()
    hold_any().submit(contextvars.copy_context(), _report, outcome, function, args)
    value, error = await outcome
    if error is not None:
        raise error
    return value


def _report(outcome: asyncio.Future[Any], function: Callable[..., Any], args: Any) -> None:
    # The error travels as a value, since a future refuses StopIteration.
    value, error = None, None
    try:
        value = function(*args)
    except BaseException as raised:
        error = raised
    call_on(outcome.get_loop(), settle, outcome, (value, error))


def settle(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)
