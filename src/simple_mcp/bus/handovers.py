"""Publishing that overruns no subscriber.

Redis cuts off a subscriber that falls 32 MiB behind, and all of a node's listeners share one. So a
large message, or one that ends a burst, is handed over: it waits under a key, the nodes hear only
a ticket for it, and its publisher waits until they have fetched it.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from ..wire.errors import BusError
from .connections import TIMEOUT_SECONDS, Connections

# Ahead of a channel's name, this names the channel of its tickets.
TICKETS = "!1/tickets/"
LARGE = 32 * 1024
# The bytes that a channel carries with no handover, within the time that one may wait.
BURST = 1024 * 1024
WAIT_SECONDS = 5
# A deadline is a second longer for this many bytes.
SLOWEST_RATE = 1024 * 1024
PUBLISHERS_PER_CHANNEL = 8

PUBLISH = f"""
local sent, handover = KEYS[1], KEYS[2]
local channel, tickets, message, ticket, lifetime = unpack(ARGV)
-- A replica would publish to nobody. It refuses this write, which a full primary takes.
redis.call('DEL', handover)
local size = #channel + #message
local total = redis.call('INCRBY', sent, size)
if total == size then redis.call('EXPIRE', sent, {WAIT_SECONDS}) end
if #message > {LARGE} or total > {BURST} then
  local counts = redis.call('PUBSUB', 'NUMSUB', channel, tickets)
  -- A node of release 0.1.0 takes no tickets.
  if counts[2] == counts[4] then
    if counts[4] == 0 then return 0 end
    redis.call('HSET', handover, 'message', message, 'readers', counts[4])
    redis.call('EXPIRE', handover, lifetime)
    return redis.call('PUBLISH', tickets, ticket)
  end
end
redis.call('PUBLISH', channel, message)
return 0
"""
CONFIRM = """
-- A full primary takes a script's writes if the first needs no memory.
redis.call('HDEL', KEYS[2], '')
if redis.call('HINCRBY', KEYS[2], 'readers', -1) <= 0 then redis.call('DEL', KEYS[1], KEYS[2]) end
"""


class Turns(asyncio.Semaphore):
    """Keeps one channel's publishers from taking every connection."""

    failures = 0


class Handovers:
    def __init__(self, connections: Connections, for_large: Connections) -> None:
        self._connections = connections
        self._for_large = for_large
        self._turns: WeakValueDictionary[object, Turns] = WeakValueDictionary()

    async def publish(self, channel: str, message: bytes) -> None:
        key = (asyncio.get_running_loop(), channel)
        turns = self._turns.setdefault(key, Turns(PUBLISHERS_PER_CHANNEL))
        failures = turns.failures
        async with turns:
            if turns.failures > failures:  # Or each in the queue would wait out a deadline.
                raise BusError
            try:
                await self._publish(channel, message)
            except BusError:
                turns.failures += 1
                raise

    async def _publish(self, channel: str, message: bytes) -> None:
        ticket, prefix = f"{len(message)}-{os.urandom(16).hex()}", self._connections.prefix
        keys, (connections, extra) = _keys(channel, ticket), self._route(len(message))
        arguments = (prefix + channel, prefix + TICKETS + channel, message, ticket)
        waiting = await connections.script(
            PUBLISH, keys, *arguments, WAIT_SECONDS + extra, seconds=TIMEOUT_SECONDS + extra
        )
        pause = 0.001
        while waiting:  # A blocking command would hold a connection.
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.1)
            waiting = await self._connections.run(lambda client: client.exists(prefix + keys[1]))

    async def fetch(self, channel: str, ticket: str, hear: Callable[[str, bytes], None]) -> None:
        """Have the ticket's message heard, or no bytes if it is lost. Then free its publisher."""
        keys = _keys(channel, ticket)
        size = ticket.partition("-")[0][:12]
        connections, extra = self._route(int(size) if size.isdecimal() else 0)
        key, message = connections.prefix + keys[1], None
        with suppress(BusError):
            message = await connections.run(
                lambda to: to.hget(key, "message"), WAIT_SECONDS + extra
            )
        hear(channel, message or b"")
        with suppress(BusError):
            await self._connections.script(CONFIRM, keys)

    def _route(self, size: int) -> tuple[Connections, int]:
        """A message's connections, so that small ones pass large ones, and its extra seconds."""
        return self._for_large if size > LARGE else self._connections, size // SLOWEST_RATE


def _keys(channel: str, ticket: str) -> list[str]:
    return [f"sent:{channel}", f"handover:{ticket}"]
