"""The default bus, within one process."""

import asyncio
import time
from collections import OrderedDict

from ..wire.limits import Limits
from ..wire.messages import JSON
from .interface import Bus

# The one setting that is not a subscription.
LEVEL = "level"


class MemoryBus(Bus):
    shared = False

    def __init__(self) -> None:
        super().__init__()
        # Expiry and settings by session id, the first to expire first.
        self._sessions: OrderedDict[str, tuple[float, dict[str, str]]] = OrderedDict()

    async def publish(self, channel: str, message: JSON) -> None:
        self.deliver(channel, message)
        await asyncio.sleep(0)  # Or a loop of publishes would overflow a healthy listener.

    async def watch(self, channels: tuple[str, ...]) -> None:
        """Local delivery needs no set-up."""

    def unwatch(self, channel: str) -> None:
        """Nor any cleanup."""

    async def load(self, session_id: str, limits: Limits) -> dict[str, str]:
        settings = self._take(session_id)
        self._keep(session_id, settings, limits)
        return dict(settings)

    async def save(self, session_id: str, name: str, value: str | None, limits: Limits) -> None:
        settings = self._take(session_id)
        try:
            if value is not None and not settings and len(self._sessions) >= limits.sessions:
                raise self.full("sessions", limits)
            change_setting(settings, name, value, limits)
        finally:
            self._keep(session_id, settings, limits)

    def _take(self, session_id: str) -> dict[str, str]:
        now = time.monotonic()
        while self._sessions and next(iter(self._sessions.values()))[0] <= now:
            self._sessions.popitem(last=False)
        return self._sessions.pop(session_id, (now, {}))[1]

    def _keep(self, session_id: str, settings: dict[str, str], limits: Limits) -> None:
        if settings:
            self._sessions[session_id] = (time.monotonic() + limits.session_age, settings)


def change_setting(settings: dict[str, str], name: str, value: str | None, limits: Limits) -> None:
    if value is None:
        settings.pop(name, None)
        return
    subscriptions = len(settings) - (LEVEL in settings)
    if name != LEVEL and name not in settings and subscriptions >= limits.subscriptions:
        raise Bus.full("subscriptions", limits)
    settings[name] = value
