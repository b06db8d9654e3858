"""One listener's subscription: which changes it wants, and which of them it may hear."""

from collections.abc import Awaitable, Callable, Collection

from ..bus import Mailbox
from ..bus.hub import CHANGES, SETTINGS
from ..features.context import Context
from ..wire.errors import disclose
from ..wire.messages import JSON, notification

UPDATED = "notifications/resources/updated"
# What a subscription is called among a session's settings, ahead of its URI.
SUBSCRIBED = "uri "

CanRead = Callable[[Context, str], Awaitable[object]]


def list_changed(kind: str) -> str:
    return f"notifications/{kind}/list_changed"


class Subscription:
    """An async iterator of notifications. It raises `MCPError` if some may have been lost."""

    def __init__(
        self, ctx: Context, methods: Collection[str], settings: dict[str, str], can_read: CanRead
    ) -> None:
        self.ctx = ctx
        self.settings = settings
        self.mailbox = Mailbox(ctx.hub.limits.backlog, self._sieve)
        # All the streams of its session in this process. Only the newest open one gets messages.
        self.siblings = [self]
        self._methods = methods
        self._can_read = can_read
        self._missed: list[JSON] = []
        self._loading = True

    def take_stored(self, stored: dict[str, str]) -> None:
        """Add the stored settings. What arrived while they were loading is newer."""
        self.settings = {name: value for name, value in (stored | self.settings).items() if value}
        self._loading = False

    def assume_missed(self) -> None:
        """Start with every change that a gap in listening could have hidden."""
        self._missed = [notification(method) for method in self._methods] + [
            notification(UPDATED, {"uri": name.removeprefix(SUBSCRIBED)})
            for name in self.settings
            if name.startswith(SUBSCRIBED)
        ]

    def _sieve(self, channel: str, message: JSON) -> JSON | None:
        # This runs as messages arrive, so a setting holds for exactly the changes after it.
        if channel.startswith(SETTINGS):
            self.settings[message["name"]] = message["value"]
            if not message["value"] and not self._loading:
                del self.settings[message["name"]]
            return None
        if (
            next((one for one in reversed(self.siblings) if not one.mailbox.closed), None)
            is not self
        ):
            return None
        if channel != CHANGES:
            return message
        user, method = self.ctx.user, message["method"]
        if "to" in message and (user is None or user.subject != message["to"]):
            return None
        if method != UPDATED:
            return notification(method) if method in self._methods else None
        wanted = self.settings.get(SUBSCRIBED + message["uri"])
        return notification(method, {"uri": message["uri"]}) if wanted else None

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> JSON:
        while True:
            message = self._missed.pop(0) if self._missed else await anext(self.mailbox)
            if message.get("method") != UPDATED or await self._may_hear(message["params"]["uri"]):
                return message

    async def _may_hear(self, uri: str) -> bool:
        """Asked for every update, since access can end while a subscription lasts."""
        try:
            return bool(await self._can_read(self.ctx, uri))
        except Exception as error:  # A rule that raises denies.
            disclose(error, self.ctx.method, from_tool=False)
            return False
