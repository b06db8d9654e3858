"""The methods by which a client says what it wants to hear."""

from collections.abc import Callable

from ..bus.hub import SETTINGS, Hub
from ..bus.memory import LEVEL, change_setting
from ..features.context import Context
from ..features.resources import Resources, checked_uri, not_found
from ..wire.errors import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, MCPError, over
from ..wire.messages import JSON, META_PREFIX, field, log_level, notification
from .events import Events
from .subscriptions import SUBSCRIBED, list_changed

SUBSCRIPTION_ID = META_PREFIX + "subscriptionId"


class Listening:
    def __init__(
        self, hub: Hub, events: Events, resources: Resources, kinds: Callable[[], list[str]]
    ) -> None:
        self._hub = hub
        self._events = events
        self._resources = resources
        self._kinds = kinds

    async def listen(self, ctx: Context) -> JSON:
        wanted = field(ctx.params, "notifications", dict)
        kinds = [kind for kind in self._kinds() if wanted.get(f"{kind}ListChanged") is True]
        agreed: JSON = {f"{kind}ListChanged": True for kind in kinds}
        uris, bound = (
            field(wanted, "resourceSubscriptions", list, []),
            self._hub.limits.subscriptions,
        )
        if len(uris) > bound:
            raise MCPError(INVALID_PARAMS, f"Subscriptions are {over('subscriptions', bound)}")
        if uris:
            shelf = await self._resources.shelf_for(ctx)
            uris = [
                uri
                for uri in uris
                if await self._resources.locate(ctx, checked_uri(ctx, uri), shelf)
            ]
            agreed["resourceSubscriptions"] = uris
        tag: JSON = {"_meta": {SUBSCRIPTION_ID: ctx.request_id}}
        settings = {SUBSCRIBED + uri: "on" for uri in uris}
        methods = [list_changed(kind) for kind in kinds]
        async with self._events.subscribe(ctx, methods, settings) as subscription:
            params = {**tag, "notifications": agreed}
            acknowledgment = notification("notifications/subscriptions/acknowledged", params)
            if not await ctx.link.notify(ctx, acknowledgment):
                cause = "subscriptions/listen needs a stream: accept text/event-stream"
                raise MCPError(INVALID_REQUEST, cause, status=406)
            if ctx.link.settings is not None:  # On a connection, no stream closes to say so.
                params = {**tag, "requestId": ctx.request_id}
                ctx.afterword = notification("notifications/cancelled", params)
            async for message in subscription:
                await ctx.link.notify(ctx, {**message, "params": message.get("params", {}) | tag})
        return dict(tag)

    async def set_level(self, ctx: Context) -> JSON:
        return await self._remember(ctx, LEVEL, log_level(ctx.params.get("level")))

    async def subscribe(self, ctx: Context) -> JSON:
        uri = checked_uri(ctx, ctx.params.get("uri"))
        if not ctx.link.can_listen:
            raise MCPError(METHOD_NOT_FOUND, "This endpoint has no listen streams")
        if ctx.link.settings is None and not self._hub.stores:
            cause = "resources/subscribe needs a store that all nodes share: set bus= or --bus"
            raise MCPError(METHOD_NOT_FOUND, cause)
        if await self._resources.locate(ctx, uri) is None:
            raise not_found(ctx, uri)
        return await self._remember(ctx, SUBSCRIBED + uri, "on")

    async def unsubscribe(self, ctx: Context) -> JSON:
        return await self._remember(ctx, SUBSCRIBED + checked_uri(ctx, ctx.params.get("uri")), None)

    async def _remember(self, ctx: Context, name: str, value: str | None) -> JSON:
        """Keep what a handshake client set: on its connection, or else in the bus's store."""
        if ctx.link.settings is not None:
            change_setting(ctx.link.settings, name, value, self._hub.limits)
        elif ctx.session_id is None:
            cause = f"{ctx.method} needs the Mcp-Session-Id from initialize"
            raise MCPError(INVALID_REQUEST, cause)
        else:
            await self._hub.bus.save(ctx.session_id, name, value, self._hub.limits)
            if name != LEVEL:
                await self._hub.publish(SETTINGS + ctx.session_id, {"name": name, "value": value})
        return {}
