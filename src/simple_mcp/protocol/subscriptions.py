"""The methods by which a client says what it wants to hear."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, aclosing
from functools import partial

from ..bus.hub import SETTINGS
from ..bus.memory import LEVEL
from ..features.calls import Call, Peer
from ..features.resources import Resources, checked_uri, not_found
from ..wire.encoding import dumps
from ..wire.errors import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, MCPError, over
from ..wire.messages import JSON, META_PREFIX, field, log_level, notification
from ..wire.quotas import Reservation, weigh
from ..wire.threads import outwait
from .listeners import SUBSCRIBED, Events, Listener, subscribed_uris

SUBSCRIPTION_ID = META_PREFIX + "subscriptionId"
# A request up to this size stays whole, for access rules and middleware to read.
KEPT_SIZE = 16 * 1024


class Subscriptions:
    def __init__(
        self, events: Events, resources: Resources, kinds: Callable[[], list[str]]
    ) -> None:
        self._events = events
        self._resources = resources
        self._kinds = kinds
        # Each takes a request's filter. It yields the part that it agrees to, then notifications.
        self.feeds: list[Callable[[Call, JSON], AsyncGenerator[JSON, None]]] = []

    async def listen(self, call: Call) -> JSON:
        kinds, uris, agreed = await self._agree(call)
        tag: JSON = {"_meta": {SUBSCRIPTION_ID: call.request_id}}
        async with self._events.stream(call, kinds, uris) as listener, AsyncExitStack() as stack:
            feeds = [feed(call, call.params["notifications"]) for feed in self.feeds]
            ours = set(agreed)
            for feed in feeds:
                agreed |= await anext(await stack.enter_async_context(aclosing(feed)))
            if call.input and agreed.keys() == ours:  # A feed may keep all that it was shown.
                _keep_only_the_filter(call)
            params = {**tag, "notifications": agreed}
            acknowledgment = notification("notifications/subscriptions/acknowledged", params)
            if not await call.link.notify(call, acknowledgment):
                cause = "subscriptions/listen needs a stream: accept text/event-stream"
                raise MCPError(INVALID_REQUEST, cause, status=406)
            if call.link.session:  # On a connection, no stream closes to say so.
                params = {**tag, "requestId": call.request_id}
                call.trailer = notification("notifications/cancelled", params)
            send = partial(_send, call, tag, sending := asyncio.Lock())
            for feed in feeds:
                relay = asyncio.create_task(_relay_or_end(feed, send, listener))
                stack.push_async_callback(outwait, [relay])
                stack.callback(relay.cancel)
            async for message in listener:
                await send(message)
            await sending.acquire()  # A feed's streamed message must end before its relay does.
        return dict(tag)

    async def _agree(self, call: Call) -> tuple[list[str], list[str], JSON]:
        wanted, bound = field(call.params, "notifications", dict), call.quotas.limits.subscriptions
        kinds = [kind for kind in self._kinds() if wanted.get(f"{kind}ListChanged") is True]
        agreed: JSON = {f"{kind}ListChanged": True for kind in kinds}
        uris = field(wanted, "resourceSubscriptions", list, [])
        if len(uris) > bound:
            raise MCPError(INVALID_PARAMS, f"Subscriptions are {over('subscriptions', bound)}")
        if uris:
            _check_size(call, [checked_uri(call, uri) for uri in uris])
            shelf, locate = await self._resources.shelf_for(call), self._resources.locate
            uris = [uri for uri in uris if await locate(call, uri, shelf)]
            agreed["resourceSubscriptions"] = uris
        return kinds, uris, agreed

    async def set_level(self, call: Call) -> JSON:
        return await _remember(call, LEVEL, log_level(call.params.get("level")))

    async def subscribe(self, call: Call) -> JSON:
        uri = checked_uri(call, call.params.get("uri"))
        if not call.link.can_listen:
            raise MCPError(METHOD_NOT_FOUND, "This endpoint has no listen streams")
        if call.peer.session and not call.peer.session.hub.stores:
            cause = "resources/subscribe needs a store that all nodes share: set bus= or --bus"
            raise MCPError(METHOD_NOT_FOUND, cause)
        if await self._resources.locate(call, uri) is None:
            raise not_found(call, uri)
        stored = await call.peer.session.load() if call.peer.session else {}
        _check_size(call, {uri, *subscribed_uris(stored)})
        return await _remember(call, SUBSCRIBED + uri, "on")

    async def unsubscribe(self, call: Call) -> JSON:
        return await _remember(call, SUBSCRIBED + checked_uri(call, call.params.get("uri")), None)


async def _send(call: Call, tag: JSON, sending: asyncio.Lock, message: JSON) -> None:
    async with sending:
        await call.link.notify(call, {**message, "params": message.get("params", {}) | tag})


async def _relay_or_end(
    feed: AsyncIterator[JSON], send: Callable[[JSON], Awaitable[None]], ours: Listener
) -> None:
    try:
        async for message in feed:
            await send(message)
    except Exception as error:  # Its client must learn that it may miss something.
        ours.mailbox.close(ours.call.disclose(error))


def _check_size(call: Call, uris: Collection[str]) -> None:
    bound = call.quotas.limits.subscriptions_size
    if len(uris) > 1 and sum(map(len, uris)) > bound:
        raise MCPError(INVALID_PARAMS, f"The URIs are {over('subscriptions_size', bound)}")


def _keep_only_the_filter(call: Call) -> None:
    """Its weight so far may be that of all the messages that arrived with it."""
    weight = weigh(dumps(call.params))
    if weight > KEPT_SIZE:
        call.message, call.params, call.meta, call.as_sent = None, {}, {}, None
        call.peer, weight = Peer(call.peer.revision), 0
    call.input = Reservation(call.quotas.input_size, call.subject)
    call.input.resize(weight + len(str(call.request_id)))


async def _remember(call: Call, name: str, value: str | None) -> JSON:
    if (session := call.peer.session) is None:
        raise MCPError(INVALID_REQUEST, f"{call.method} needs the Mcp-Session-Id from initialize")
    await session.hub.bus.save_for(call.subject, session.id, name, value, session.hub.limits)
    if name != LEVEL:
        await session.hub.publish(SETTINGS + session.id, {"name": name, "value": value})
    return {}
