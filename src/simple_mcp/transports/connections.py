"""One loop's HTTP connections: the slow and the heavy are closed, and idle ones give way."""

import asyncio
import gc
import itertools
import socket
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

from ..wire.errors import over
from ..wire.limits import Limits
from ..wire.logs import warn
from ..wire.threads import spawn

SWEEP_SECONDS = 0.5
LONG_TURN_SECONDS = 0.001
# So many connections put one more young collection between two full ones.
CONNECTIONS_PER_SPACE = 20
# Descriptors that are left for files, the bus and the user's own connections.
SPARE_DESCRIPTORS = 256
# A connection that was served this recently outranks one that has yet to send a request.
RECENT_SECONDS = 5


class Connections:
    def __init__(self, loop: asyncio.AbstractEventLoop, limits: Limits) -> None:
        self.loop = loop
        # The transports that have been written to in this turn of the loop.
        self.unflushed: list[Any] = []
        self._limits = limits
        self._bound = most_connections(limits)
        # Each connection, with what it held when it was last counted.
        self._weights: dict[Any, int] = {}
        self._buffered, self._recount_at = 0, limits.buffer_size
        self._accepting: set[asyncio.Task[Any]] = set()
        self._spacing = 0
        self._sweep(loop.time())

    def admit(self, connection: Any) -> None:
        if len(self._weights) >= self._bound:
            warn("Connections are %s: idle ones give way", over("connections", self._bound))
            # Several at once, since to find them takes a look at all.
            waiting = sorted((one for one in self._weights if one.gives_way), key=_rank)
            quiet = (one for one in waiting if not one.has_unread_request())
            for stalest in itertools.islice(quiet, self._bound // 32 + 1):
                stalest.abort()
        if len(self._weights) < self._bound:
            self._weights[connection] = 0
        else:
            connection.turn_away(503, f"Connections are {over('connections', self._bound)}")

    def accept_more(self, listener: socket.socket, protocol: Any, since: float) -> None:
        """uvloop accepts one in each turn, so while turns are long its backlog would only grow."""
        if time.perf_counter() - since < LONG_TURN_SECONDS or listener.getblocking():
            return
        room = self._bound - len(self._weights)
        with suppress(OSError):
            while len(self._accepting) < room:
                task = spawn(self.loop.connect_accepted_socket(protocol, listener.accept()[0]))
                self._accepting.add(task)
                task.add_done_callback(self._accepting.discard)

    def forget(self, connection: Any) -> None:
        self._buffered -= self._weights.pop(connection, 0)

    def count(self, connection: Any) -> None:
        """After a read that may have left much with it. Nothing says when the app takes that."""
        self._reweigh(connection)
        if self._buffered > self._recount_at:
            bound, weights = self._limits.buffer_size, self._weights
            for one in (holders := [one for one in weights if weights[one]]):
                self._reweigh(one)
            for heaviest in sorted(holders, key=weights.__getitem__, reverse=True):
                if self._buffered > bound:
                    warn("What connections hold is %s", over("buffer_size", bound))
                    heaviest.abort()
            self._recount_at = max(bound, self._buffered + bound // 8)

    def _reweigh(self, connection: Any) -> None:
        weight = connection.weigh()
        self._buffered += weight - self._weights.get(connection, 0)
        self._weights[connection] = weight

    def _sweep(self, last_sweep: float) -> None:
        now = self.loop.time()
        self.loop.call_later(SWEEP_SECONDS, self._sweep, now)
        self._space_out_collections()
        for connection in list(self._weights):
            if connection.is_busy:
                connection.due = now + connection.patience
            # Not `now`: if code has just blocked the loop, we have yet to read what came.
            elif connection.is_idle:
                if connection.due - connection.patience + self._limits.idle_time < last_sweep:
                    connection.transport.close()
            elif connection.due < last_sweep:
                warn("A request's arrival was %s", over("arrival_time", connection.patience))
                connection.abort()

    def _space_out_collections(self) -> None:
        """A full collection visits every connection's objects: with thousands, little else runs."""
        young, middle, old = gc.get_threshold()
        earlier, self._spacing = self._spacing, len(self._weights) // CONNECTIONS_PER_SPACE
        gc.set_threshold(young, middle, old + self._spacing - earlier)


connections_of = cache(Connections)


def _rank(connection: Any) -> float:
    return float(connection.due + RECENT_SECONDS * connection.is_idle)


def most_connections(limits: Limits) -> int:
    """`Limits.connections`, or fewer if the system won't give us the descriptors."""
    if sys.platform == "win32":
        return limits.connections
    import resource

    kind = resource.RLIMIT_NOFILE
    soft, hard = (sys.maxsize if one < 0 else one for one in resource.getrlimit(kind))
    wanted = min(limits.connections + SPARE_DESCRIPTORS, hard)
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it says.
            resource.setrlimit(kind, (wanted, resource.getrlimit(kind)[1]))
            soft = wanted
    return min(limits.connections, max(soft - SPARE_DESCRIPTORS, soft // 2))
