"""The one road out of a node, through the notify hook or the bus, and what it can promise."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable

from ..wire.errors import INTERNAL_ERROR, BusError, MCPError
from ..wire.limits import Limits
from ..wire.messages import JSON
from .interface import Bus
from .memory import MemoryBus
from .redis import RedisBus

Hook = Callable[[str, JSON], Awaitable[object] | None]

BUS_VARIABLE = "SIMPLE_MCP_BUS"
# The command sets this for its workers: their shared key, and the sign that there are several.
WORKER_VARIABLE = "SIMPLE_MCP_WORKER_KEY"

# No session id starts with "!". The digit is the version of the messages on these channels.
CHANGES = "!1/changes"
CANCELLATIONS = "!1/cancellations"
ANSWERS = "!1/answers/"
SETTINGS = "!1/settings/"

SHUTTING_DOWN = "The server is shutting down"


class Hub:
    def __init__(self, bus: Bus | str | None, hook: Hook | None, limits: Limits) -> None:
        bus = bus or os.environ.get(BUS_VARIABLE) or MemoryBus()
        self.bus = RedisBus(bus) if isinstance(bus, str) else bus
        self.limits = limits
        self._hook = hook
        self._alone = not (self.bus.shared or hook)
        # Other workers serve the same clients, and nothing connects us to them.
        self.cut_off = self._alone and WORKER_VARIABLE in os.environ
        # Whether every node that serves these clients sees the same store.
        self.stores = self.bus.shared or not (hook or self.cut_off)
        # The event loop that is shutting down, and so takes no more requests.
        self.closing: asyncio.AbstractEventLoop | None = None

    def begin_closing(self) -> None:
        self.closing = asyncio.get_running_loop()
        if self._alone:  # No other node can pass on the answers that calls are waiting for.
            self.bus.drop_listeners(SHUTTING_DOWN)

    def require_answers(self) -> None:
        """Refuse a question whose answer, a request of its own, could never get here."""
        self.require_road("a question to a handshake client")
        if self._alone and self.closing is asyncio.get_running_loop():
            raise BusError(SHUTTING_DOWN)

    def require_road(self, purpose: str) -> None:
        if self.cut_off:
            raise MCPError(INTERNAL_ERROR, f"With several workers, {purpose} needs --bus")

    async def publish(self, channel: str, message: JSON) -> None:
        sent = (self._hook or self.bus.publish)(channel, message)
        if inspect.isawaitable(sent):
            await sent
