"""Listeners: which changes each wants, which it may hear, and when it ends."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

from ..bus import Mailbox
from ..bus.hub import CHANGES, SETTINGS, Hub, Session
from ..features.calls import Call, Link, Peer
from ..features.templates import readable
from ..wire.errors import INVALID_REQUEST, MCPError, disclose
from ..wire.messages import JSON, notification
from ..wire.quotas import Quotas, Reservation
from ..wire.threads import spawn
from ..wire.users import User
from . import sessions
from .cancellation import RETRY_SECONDS
from .lifespan import Lifespans
from .probes import CanRead, Serving, probe

UPDATED = "notifications/resources/updated"
# What a subscription is called among a session's settings, ahead of its URI.
SUBSCRIBED = "uri "
# What one takes in memory beside its URI.
SETTING_SIZE = 100


def list_changed(kind: str) -> str:
    return f"notifications/{kind}/list_changed"


def subscribed_uris(settings: dict[str, str]) -> list[str]:
    return [name.removeprefix(SUBSCRIBED) for name in settings if name.startswith(SUBSCRIBED)]


def by_spelling(uris: Iterable[str]) -> dict[str, str | None]:
    """A client may have percent-encoded what the server announces as it is."""
    return {readable(uri): uri for uri in uris}


class Listener:
    """An async iterator of notifications. It raises `MCPError` if some may have been lost."""

    def __init__(self, call: Call, methods: Collection[str], can_read: CanRead) -> None:
        self.call = call
        self.mailbox = Mailbox(call.quotas.limits.backlog, self._wanted)
        # Each URI as the client spelled it. One that was removed stays, as None, while loading.
        self.uris: dict[str, str | None] = {}
        # All the listeners of its session in this process. Only the newest open one gets messages.
        self.siblings = [self]
        self._methods = methods
        self._can_read = can_read
        self._missed: list[JSON] = []
        self._loading = True

    def start(self, stored: Iterable[str], *, resumed: bool) -> None:
        """What arrived while the stored URIs were loading is newer than they are."""
        self.uris = {key: uri for key, uri in (by_spelling(stored) | self.uris).items() if uri}
        self._loading = False
        if resumed:  # It starts with every change that the gap could have hidden.
            self._missed = [notification(method) for method in self._methods]
            self._missed += [notification(UPDATED, {"uri": uri}) for uri in self.uris.values()]

    def _wanted(self, channel: str, message: JSON) -> JSON | None:
        # This runs as messages arrive, so a setting holds for exactly the changes after it.
        if channel.startswith(SETTINGS):
            uri = message["name"].removeprefix(SUBSCRIBED)
            self.uris[readable(uri)] = uri if message["value"] else None
            if not message["value"] and not self._loading:
                del self.uris[readable(uri)]
            return None
        newest = next((one for one in reversed(self.siblings) if not one.mailbox.closed), None)
        if newest is not self:
            return None
        if channel != CHANGES:
            return message
        method = message["method"]
        if "to" in message and message["to"] != self.call.subject:
            return None
        if method != UPDATED:
            return notification(method) if method in self._methods else None
        subscribed = self.uris and self.uris.get(readable(message["uri"]))
        return notification(method, {"uri": subscribed}) if subscribed else None

    def __aiter__(self) -> "Listener":
        return self

    async def __anext__(self) -> JSON:
        while True:
            message = self._missed.pop(0) if self._missed else await anext(self.mailbox)
            if message.get("method") != UPDATED or await self._may_hear(message["params"]["uri"]):
                return message

    async def _may_hear(self, uri: str) -> bool:
        """Asked for every update, since access can end while a subscription lasts."""
        self.call.user = self.call.link.user  # An SSE connection may have a newer token.
        try:
            return bool(await self._can_read(self.call, uri))
        except Exception as error:  # A rule that raises denies.
            disclose(error, self.call.method, from_tool=False)
            return False


class Events:
    """`server.events`: where notifications arrive in this process, and who listens for them."""

    # It sets this itself, since it is made later.
    dispatcher: Serving

    def __init__(
        self,
        hub: Hub,
        quotas: Quotas,
        lifespans: Lifespans,
        can_read: CanRead,
        kinds: Callable[[], list[str]],
    ) -> None:
        self._hub = hub
        self._quotas = quotas
        self._lifespans = lifespans
        self._can_read = can_read
        self._kinds = kinds
        self._by_session: dict[Session, list[Listener]] = {}
        # Each is called as the server begins to shut down.
        self.endings: set[Callable[[], None]] = set()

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
        link = Link(loop=asyncio.get_running_loop(), user=user)
        async with self.stream(
            await self.of_session(link, session_id), resumed=resumed
        ) as listener:
            yield listener

    async def of_session(self, link: Link, session_id: str) -> Call:
        peer = sessions.resume(session_id, link.user.subject if link.user else None, self._hub)
        if peer is None:
            raise MCPError(INVALID_REQUEST, "Listening needs the Mcp-Session-Id from initialize")
        await self._lifespans.enter()
        return self._as_call(link, peer)

    @asynccontextmanager
    async def stream(
        self,
        call: Call,
        kinds: list[str] | None = None,
        uris: Collection[str] = (),
        *,
        resumed: bool = False,
    ) -> AsyncIterator[Listener]:
        """A listener that is not a connection's own."""
        listener = self._listener(call, kinds)
        with self.lasting(call.link, listener.mailbox.close):
            async with self._subscribed(listener, uris, resumed):
                yield listener

    @contextmanager
    def lasting(self, link: Link, end: Callable[[], None]) -> Iterator[None]:
        """Count a stream as a listener. It ends with its link, its token, its age or the server."""
        subject, age = link.user.subject if link.user else None, self._hub.limits.listen_age
        self._quotas.listeners.take(subject)
        self.endings.add(end)
        last_moment = time.time() + (age or math.inf)
        timer: asyncio.TimerHandle | None = None

        def check() -> None:  # Again when the time is up, since the link may have a newer token.
            nonlocal timer
            expiry = link.user.expires_at if link.user else None
            left = min(last_moment, math.inf if expiry is None else expiry) - time.time()
            if left <= 0 or self._hub.closing is link.loop:
                end()
            elif left < math.inf:
                timer = link.loop.call_later(left, check)

        try:
            check()
            with link.awaiting_client(end):
                yield
        finally:
            if timer:
                timer.cancel()
            self.endings.discard(end)
            self._quotas.listeners.give_back(subject)

    async def follow(self, link: Link) -> None:
        """Send changes to a connection's handshake client, for as long as this runs."""
        assert link.peer
        call, resumed = self._as_call(link, link.peer), False
        while True:
            try:
                async with self._subscribed(listener := self._listener(call, None), (), resumed):
                    async for message in listener:
                        await link.notify(None, message)
            except Exception as error:
                disclose(error, call.method, from_tool=False)
                resumed = True
                await asyncio.sleep(RETRY_SECONDS)

    def end_streams(self) -> None:
        """At shutdown, end every stream in good order, and any that comes later."""
        for end in list(self.endings):
            end()
        self._hub.begin_closing()

    def _listener(self, call: Call, kinds: list[str] | None) -> Listener:
        methods = [list_changed(kind) for kind in (self._kinds() if kinds is None else kinds)]
        return Listener(call, methods, self._can_read if call.route else self._can_session_read)

    async def _can_session_read(self, call: Call, uri: str) -> bool:
        """Its listener has passed no middleware, whose work a rule may need before it agrees."""
        with suppress(Exception):
            if await self._can_read(call, uri):
                return True
        return await probe(self.dispatcher, call, uri, self._can_read)

    @asynccontextmanager
    async def _subscribed(
        self, listener: Listener, uris: Collection[str], resumed: bool
    ) -> AsyncIterator[None]:
        listener.uris |= by_spelling(uris)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._hub.bus.subscribe(listener.mailbox, CHANGES))
            if session := listener.call.peer.session:
                channels = (session.id, SETTINGS + session.id)
                await stack.enter_async_context(
                    session.hub.bus.subscribe(listener.mailbox, *channels)
                )
                uris = subscribed_uris(await session.load())
                stack.callback(spawn(_renew(session, listener)).cancel)
                listener.siblings = self._by_session.setdefault(session, [])
                listener.siblings.append(listener)
                stack.callback(self._leave, session, listener)
            held = Reservation(self._quotas.input_size, listener.call.subject)
            stack.callback(held.resize, 0)
            held.resize(sum(2 * len(uri) + SETTING_SIZE for uri in uris))
            listener.start(uris, resumed=resumed)
            yield

    def _leave(self, session: Session, listener: Listener) -> None:
        listener.siblings.remove(listener)
        if not listener.siblings:
            del self._by_session[session]

    def _as_call(self, link: Link, peer: Peer) -> Call:
        """What access rules see of a listener that is no request."""
        call = Call(link, link, self._quotas, link.user, method="resources/subscribe", peer=peer)
        call.lifespan = self._lifespans.own
        return call


async def _renew(session: Session, listener: Listener) -> None:
    try:
        while math.isfinite(age := session.hub.limits.session_age):
            await asyncio.sleep(age / 3)
            await session.load()
    except MCPError as error:
        listener.mailbox.close(error)
