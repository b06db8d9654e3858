"""The pipeline: messages in, replies out, concurrently and with backpressure."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from contextvars import Context, copy_context
from typing import Any

from ..bus.hub import Session
from ..codecs import Codec, NdjsonCodec
from ..features.calls import Call, Link, Peer
from ..protocol.dispatch import Dispatcher, Server
from ..protocol.draining import drain
from ..wire.errors import MCPError
from ..wire.messages import JSON, Notification, Response
from ..wire.quotas import SMALL_INPUT, Reservation, weigh
from ..wire.revisions import LATEST_HANDSHAKE
from ..wire.threads import spawn
from ..wire.users import User
from .handover import Handover

# If no reply leaves for this long, the calls ahead may be waiting for what is behind them.
STUCK_SECONDS = 0.25
# Refusals leave more slowly than requests can come, and so must pause the intake too.
MOST_PASSING = 1024


class Pipeline:
    """Runs one link's requests, up to the limit. As many again may wait, and then intake pauses."""

    def __init__(self, dispatcher: Dispatcher, link: Link, codec: Codec | None = None) -> None:
        self._dispatcher = dispatcher
        self._link = link
        # The waits that the link has already are its own, and free no slot.
        self._slots = dispatcher.limits.calls_per_connection - len(link.waits)
        self._quotas = dispatcher.quotas
        self._decoder = (codec or NdjsonCodec()).decoder(dispatcher.limits.message_size)
        # The weight of the bytes that have not yet become messages, and what is held for them.
        self._undecoded = 0
        self._held: Reservation | None = None
        self._queue: deque[tuple[Call, Context]] = deque()
        # Those that hold a slot. Their tasks are kept alive here too.
        self._running: set[Call] = set()
        # Those of them that went past the queue: refusals, notifications and answers.
        self._passing: set[Call] = set()
        self._moved = asyncio.Event()
        self._stuck = False
        link.on_wait = self._start_queued

    def feed(self, data: bytes) -> MCPError | None:
        """Serve the messages that these bytes complete. Gives a refusal if they can't be held."""
        refusal = None
        self._undecoded += weigh(data) if self._undecoded or len(data) > SMALL_INPUT else len(data)
        if self._undecoded > SMALL_INPUT:
            try:
                self._held = self._held or self.reserve()
                self._held.resize(self._undecoded)
            except MCPError as error:
                refusal = error.with_traceback(None)
        if (messages := self._decoder.feed(data)) or self._decoder.is_empty:
            held, self._held, self._undecoded = self._held, None, 0
            for message in messages:
                self.submit(message, held, refusal)
        return refusal

    def end(self) -> None:
        held, self._held = self._held, None
        for message in self._decoder.end():
            self.submit(message, held)

    def reserve(self) -> Reservation:
        user = self._link.user
        return Reservation(self._quotas.input_size, user.subject if user else None)

    def submit(
        self, message: Any, held: Reservation | None = None, refusal: MCPError | None = None
    ) -> None:
        link = self._link
        call = self._dispatcher.admit(message, link, link, link.user)
        call.input = held
        call.watchers.append(self._release)
        # An answer or a cancellation never waits: it may be what frees a slot.
        must_wait = refusal or self._queue or not self._has_slot()
        if must_wait and not isinstance(call.message, (Notification, Response)):
            try:
                if refusal is None:
                    self._quotas.queued_calls.take(call.subject)
                    return self._queue.append((call, copy_context()))
            except MCPError as error:
                refusal = error.with_traceback(None)
            call.cancel(refusal)
        if must_wait:
            self._passing.add(call)
        self._running.add(call)
        call.task = link.loop.create_task(self._dispatcher.serve(call))
        return None

    @property
    def full(self) -> bool:
        taken = len(self._queue) + len(self._running) - len(self._link.waits)
        held = self._quotas.input_size
        return taken > (2 * self._slots if held.used < held.bound / 2 else 0)

    async def room(self) -> None:
        """Wait while it is full. If that is not the reader's doing, the intake must go on."""
        while self.full and not self._stuck:
            self._moved.clear()
            try:
                async with asyncio.timeout(STUCK_SECONDS):
                    await self._moved.wait()
            except TimeoutError:
                await self._link.drain()
                self._stuck = not self._moved.is_set()
        if self._stuck:
            await asyncio.sleep(0)
            await self._link.drain()
        while len(self._passing) > MOST_PASSING:
            self._moved.clear()
            await self._moved.wait()

    async def finish(self) -> None:
        """The input has ended. Wait for every reply."""
        self._link.end_input()
        await drain(self._link.calls.values(), self._link.loop.create_future())

    async def abort(self) -> None:
        """Stop every call, with no reply, and give each a moment to clean up."""
        self._link.close()
        await drain(self._link.calls.values())

    def _has_slot(self) -> bool:
        return len(self._running) - len(self._link.waits) < self._slots

    def _release(self, call: Call) -> None:
        self._running.discard(call)
        self._passing.discard(call)
        if call.answered and not call.refusal:
            self._stuck = False
        self._start_queued()

    def _start_queued(self) -> None:
        while self._queue and self._has_slot():
            call, variables = self._queue.popleft()
            self._quotas.queued_calls.give_back(call.subject)
            self._running.add(call)
            call.task = self._link.loop.create_task(self._dispatcher.serve(call), context=variables)
        self._moved.set()


class Transport:
    """A server as a function from requests to replies. The others add only I/O."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.dispatcher = server.dispatcher
        self.events = server.dispatcher.events

    async def stream(
        self, requests: Iterable[Any] | AsyncIterable[Any], *, user: User | None = None
    ) -> AsyncGenerator[JSON, None]:
        """Replies and notifications as plain dicts, as they are ready.

        A result may hold `Rows`, `Text` and `Blob`, which are then yours to read or close.
        """
        link = Handover(loop=asyncio.get_running_loop(), user=user)
        intake = asyncio.create_task(self._take_in(requests, link))
        intake.add_done_callback(lambda _: link.end())
        try:
            while (message := await link.next()) is not None:
                yield message
            await intake
        except BaseException:
            intake.cancel()
            await asyncio.wait([intake])
            await link.discard()
            raise

    @asynccontextmanager
    async def connection(self, link: Link, codec: Codec | None = None) -> AsyncIterator[Pipeline]:
        """A pipeline for a link that outlasts its requests, and so remembers its client."""
        followers: list[asyncio.Task[None]] = []

        def follow() -> None:
            if not followers:
                followers.append(spawn(self.events.follow(link)))

        link.session = Session.of_connection(self.dispatcher.limits)
        link.peer, link.on_initialize = Peer(LATEST_HANDSHAKE, {}, link.session), follow
        await self.dispatcher.lifespan.enter()
        pipeline = Pipeline(self.dispatcher, link, codec)
        try:
            yield pipeline
        finally:
            for follower in followers:
                follower.cancel()
            await pipeline.abort()

    async def _take_in(self, requests: Iterable[Any] | AsyncIterable[Any], link: Link) -> None:
        async with self.connection(link) as pipeline:
            if isinstance(requests, AsyncIterable):
                async for message in requests:
                    pipeline.submit(message)
                    await pipeline.room()
            else:
                for message in requests:
                    pipeline.submit(message)
                    await pipeline.room()
            await pipeline.finish()
