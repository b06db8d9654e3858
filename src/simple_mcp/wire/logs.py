"""The library's own log, which a client can't flood, and which holds up no call."""

import logging
import queue
import threading
import time
from collections import Counter
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

logger = logging.getLogger("simple_mcp")

QUIET_SECONDS = 10
# How long a record is waited for, so that the log keeps its order while it can.
PATIENCE_SECONDS = 0.05
BACKLOG, TRACEBACK_SIZE = 1000, 32 * 1024

_quiet_until: dict[object, float] = {}
_left_out: Counter[object] = Counter()


def warn(message: str, *values: object, kind: object = None) -> None:
    """Log one warning of a kind in a while. The kind, by default `message`, is never a client's."""
    kind, now = kind or message, time.monotonic()
    if now < _quiet_until.get(kind, now):
        _left_out[kind] += 1
        return
    _quiet_until[kind] = now + QUIET_SECONDS
    more = _left_out.pop(kind, 0)
    logger.warning(message + (f" (and {more} more of this kind)" if more else ""), *values)


class Relay(threading.Thread):
    """Runs a logger's handlers, since a host may never read our stderr."""

    def __init__(self) -> None:
        super().__init__(name="simple-mcp log", daemon=True)
        self._records: queue.Queue[Any] = queue.Queue(BACKLOG)
        self._dropped = 0
        self.start()

    def submit(self, source: logging.Logger, record: logging.LogRecord) -> None:
        if not self.is_alive():  # In a forked child.
            return logging.Logger.callHandlers(source, record)
        behind = self._records.unfinished_tasks
        if behind and record.exc_info:  # Its frames would hold their locals while it waits.
            record.exc_text = logging.Formatter().formatException(record.exc_info)[:TRACEBACK_SIZE]
            record.exc_info = None
        try:
            self._records.put_nowait((copy_context(), source, record))
        except queue.Full:
            self._dropped += 1
        if not behind:
            self.catches_up(PATIENCE_SECONDS)

    def catches_up(self, seconds: float) -> bool:
        with (done := self._records.all_tasks_done):
            return done.wait_for(lambda: not self._records.unfinished_tasks, seconds)

    def run(self) -> None:
        while True:
            variables, source, record = self._records.get()
            with suppress(Exception):  # A handler's own fault must not end the log.
                variables.run(logging.Logger.callHandlers, source, record)
            del variables, record
            if self._dropped and self._records.empty():
                dropped, self._dropped = self._dropped, 0
                logger.warning("The log fell behind, and %d records were dropped", dropped)
            self._records.task_done()


@cache
def never_block_on_logs() -> Relay:
    relay = Relay()
    for source in map(logging.getLogger, (logger.name, "uvicorn.error", "asyncio")):
        # Not a filter, since the user's own filters, which may redact, must all come first.
        source.callHandlers = partial(relay.submit, source)  # type: ignore[method-assign]
    return relay
