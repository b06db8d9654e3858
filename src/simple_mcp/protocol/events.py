"""`server.events`: where notifications arrive in this process, and who listens for them."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager

from ..bus.hub import CHANGES, SETTINGS, Hub
from ..features.context import Context
from ..wire.calls import Link, User
from ..wire.errors import INVALID_REQUEST, MCPError, disclose, over, unavailable
from ..wire.messages import JSON
from . import sessions
from .cancellation import RETRY_SECONDS
from .lifespan import Lifespan
from .subscriptions import CanRead, Subscription


class Events:
    def __init__(
        self, hub: Hub, lifespan: Lifespan, can_read: CanRead, changes: Callable[[], list[str]]
    ) -> None:
        self._hub = hub
        self._lifespan = lifespan
        self._can_read = can_read
        self._changes = changes
        self._by_session: dict[str, list[Subscription]] = {}
        self._open: set[Subscription] = set()

    async def emit(self, channel: str, message: JSON) -> None:
        """Hand a message to this process's listeners, as your subscriber does on every node."""
        self._hub.bus.deliver(channel, message)
        await asyncio.sleep(0)  # Listeners get a turn within a burst.

    @asynccontextmanager
    async def listen(
        self, session_id: str, *, user: User | None = None, resumed: bool = False
    ) -> AsyncIterator[AsyncIterator[JSON]]:
        """All that a session's GET stream would send. Raises `MCPError`, with a status.

        A `resumed` stream starts with the change notifications that it may have missed.
        """
        link = Link(user=user)
        async with self.session_stream(link, session_id, resumed) as subscription:
            yield subscription

    @asynccontextmanager
    async def session_stream(
        self, link: Link, session_id: str, resumed: bool
    ) -> AsyncIterator[Subscription]:
        peer = sessions.resume(session_id, link.user)
        if peer is None:
            raise MCPError(INVALID_REQUEST, "Listening needs the Mcp-Session-Id from initialize")
        await self._lifespan.enter()
        ctx = self._listening_context(link)
        ctx.peer = peer
        channels = (session_id, SETTINGS + session_id)
        async with self.subscribe(ctx, self._changes(), {}, *channels) as subscription:
            subscription.take_stored(await self._hub.bus.load(session_id, self._hub.limits))
            if resumed:
                subscription.assume_missed()
            siblings = subscription.siblings = self._by_session.setdefault(session_id, [])
            siblings.append(subscription)
            renewal = asyncio.create_task(self._renew(session_id, subscription))
            try:
                yield subscription
            finally:
                renewal.cancel()
                siblings.remove(subscription)
                subscription.siblings = [subscription]
                if not siblings:
                    del self._by_session[session_id]

    @asynccontextmanager
    async def subscribe(
        self, ctx: Context, methods: Collection[str], settings: dict[str, str], *channels: str
    ) -> AsyncIterator[Subscription]:
        """A listen stream. It ends with its link, its token, its age, or the server."""
        limits, loop = self._hub.limits, asyncio.get_running_loop()
        if len(self._open) >= limits.listeners:
            raise unavailable(f"Listeners are {over('listeners', limits.listeners)}")
        subscription = Subscription(ctx, methods, settings, self._can_read)
        end = subscription.mailbox.close
        async with AsyncExitStack() as stack:
            self._open.add(subscription)
            stack.callback(self._open.discard, subscription)
            stack.enter_context(ctx.link.park(end))
            if limits.listen_age:
                stack.callback(loop.call_later(limits.listen_age, end).cancel)
            if ctx.user and ctx.user.expires_at is not None:
                stack.callback(loop.call_later(ctx.user.expires_at - time.time(), end).cancel)
            if self._hub.closing is loop:
                end()
            listening = self._hub.bus.subscribe(subscription.mailbox, CHANGES, *channels)
            await stack.enter_async_context(listening)
            yield subscription

    async def follow(self, link: Link) -> None:
        """Send changes to a connection's handshake client, for as long as this runs."""
        assert link.settings is not None
        ctx, interrupted = self._listening_context(link), False

        def can_read(ctx: Context, uri: str) -> Awaitable[object]:
            ctx.peer = link.peer or ctx.peer  # `initialize` comes after this has begun.
            return self._can_read(ctx, uri)

        while True:
            subscription = Subscription(ctx, self._changes(), link.settings, can_read)
            if interrupted:
                subscription.assume_missed()
            try:
                async with self._hub.bus.subscribe(subscription.mailbox, CHANGES):
                    async for message in subscription:
                        if link.peer:
                            await link.notify(None, message)
            except Exception as error:
                disclose(error, ctx.method, from_tool=False)
                interrupted = True
                await asyncio.sleep(RETRY_SECONDS)

    def set_closing(self, closing: bool) -> None:
        """At shutdown, end every listen stream in good order, and any that comes later."""
        self._hub.closing = None
        if closing:
            for subscription in list(self._open):
                subscription.mailbox.close()
            self._hub.begin_closing()

    def _listening_context(self, link: Link) -> Context:
        """What access rules see of a listener that is no request."""
        ctx = Context(None, link, method="resources/subscribe", hub=self._hub)
        ctx.lifespan, ctx.task = self._lifespan.value, asyncio.current_task()
        return ctx

    async def _renew(self, session_id: str, subscription: Subscription) -> None:
        try:
            while True:
                await asyncio.sleep(self._hub.limits.session_age / 3)
                await self._hub.bus.load(session_id, self._hub.limits)
        except MCPError as error:
            subscription.mailbox.close(error)
