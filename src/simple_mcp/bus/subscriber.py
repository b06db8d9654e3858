"""A process's one subscriber connection to Redis, which never hides a loss."""

import asyncio
import os
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec

from ..wire import threads
from ..wire.errors import BusError
from ..wire.logs import warn
from ..wire.messages import JSON
from .connections import TIMEOUT_SECONDS, Connections
from .handovers import TICKETS, Handovers
from .interface import Bus

PING_SECONDS = 5
LONGEST_TURN_SECONDS = 0.005

SUBSCRIBERS_ON_PRIMARY = """
redis.call('DEL', KEYS[1])
return redis.call('PUBSUB', 'NUMSUB', KEYS[1])[2]
"""


class Subscriber:
    """Stays subscribed to the channels with local listeners, until it breaks or is left behind."""

    def __init__(self, bus: Bus, connections: Connections, handovers: Handovers) -> None:
        self._ended = False
        self._bus = bus
        self._connections = connections
        self._handovers = handovers
        self._own_channel = f"!1/subscribers/{os.urandom(16).hex()}"
        self._updates: deque[tuple[tuple[str, ...], Future[bool]]] = deque()
        self._wake = asyncio.Event()
        self._heard = asyncio.Event()
        self._awaits_pong = False
        self._task = threads.spawn(self._run())

    @property
    def ended(self) -> bool:
        return self._ended or self._task.get_loop().is_closed()

    def update(self, channels: tuple[str, ...]) -> Future[bool]:
        """From any thread, match these channels to the listeners, and tell if Redis agreed."""
        agreed: Future[bool] = Future()
        agreed.set_running_or_notify_cancel()  # So that a waiter that leaves can't cancel it.
        self._updates.append((channels, agreed))
        threads.call_on(self._task.get_loop(), self._wake.set)
        return agreed

    async def _run(self) -> None:
        try:
            async with self._connections.client(None) as client, client.pubsub() as pubsub:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    # In a cluster, the first channel picks the node: that of our keys.
                    await pubsub.subscribe(self._connections.prefix + self._own_channel)
                if self._task.cancelling():  # On Python 3.11, asking a Sentinel can swallow it.
                    raise asyncio.CancelledError
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._read(pubsub, tasks))
                    tasks.create_task(self._write(pubsub))
        except BusError:
            return  # Its cause is in the log.
        finally:
            self._ended = True
            self._settle(len(self._updates), False)
            self._bus.drop_listeners()

    async def _write(self, pubsub: Any) -> None:
        prefix, loop = self._connections.prefix, asyncio.get_running_loop()
        check_at = loop.time()
        while True:
            self._wake.clear()
            updates = self._updates.copy()
            changed = {channel for channels, _ in updates for channel in channels}
            wanted = {channel for channel in changed if channel in self._bus.listeners}
            async with asyncio.timeout(PING_SECONDS):
                for send, names in (
                    (pubsub.subscribe, wanted),
                    (pubsub.unsubscribe, changed - wanted),
                ):
                    if names:
                        await send(*(prefix + of + name for name in names for of in ("", TICKETS)))
                # Redis answers in order, so the pong confirms those, and finds a half-open line.
                self._awaits_pong = True
                await pubsub.ping("confirm")
            while self._awaits_pong:  # It may be behind a burst, which shows a live line too.
                self._heard.clear()
                async with asyncio.timeout(PING_SECONDS):
                    await self._heard.wait()
            if loop.time() >= check_at:
                await self._require_primary()
                check_at = loop.time() + PING_SECONDS
            self._settle(len(updates), True)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(check_at):
                    await self._wake.wait()

    async def _require_primary(self) -> None:
        """A former primary answers every ping, whether or not it hears of the new one."""
        if not await self._connections.script(
            SUBSCRIBERS_ON_PRIMARY, [self._own_channel], seconds=PING_SECONDS
        ):
            raise ConnectionError("The subscriber's server is no longer the primary")

    def _settle(self, count: int, agreed: bool) -> None:
        for _ in range(count):
            self._updates.popleft()[1].set_result(agreed)

    async def _read(self, pubsub: Any, tasks: asyncio.TaskGroup) -> None:
        turn_ends = 0.0
        while True:
            event = await pubsub.get_message(timeout=None) or {"type": None}
            self._heard.set()
            if event["type"] == "pong":
                self._awaits_pong = False
            elif event["type"] == "message":
                name = event["channel"].decode().removeprefix(self._connections.prefix)
                if name.startswith(TICKETS):
                    channel, ticket = name.removeprefix(TICKETS), event["data"].decode("latin-1")
                    tasks.create_task(self._handovers.fetch(channel, ticket, self._hear))
                else:
                    self._hear(name, event["data"])
            # Listeners get turns within a burst. Ours are as long, to keep up on a busy loop.
            if (paused := time.perf_counter()) > turn_ends:
                await asyncio.sleep(0)
                now = time.perf_counter()
                turn_ends = now + min((now - paused) / 4, LONGEST_TURN_SECONDS)

    def _hear(self, channel: str, message: bytes) -> None:
        try:
            self._bus.deliver(channel, msgspec.json.decode(message, type=JSON))
        except Exception as error:
            warn("A message on the bus was lost or malformed: %s", type(error).__name__)
            for mailbox in tuple(self._bus.listeners.get(channel, ())):
                mailbox.close(BusError("A message on the bus was lost"))
