"""Cancelling a call by its id: on its own connection, or for its session on any node."""

import asyncio
from collections.abc import Iterable

from ..bus import Mailbox
from ..bus.hub import CANCELLATIONS, Hub
from ..features.context import Context
from ..wire.calls import Call
from ..wire.errors import MCPError
from ..wire.messages import ID_TYPES, JSON

RETRY_SECONDS = 1
# Every node hears a cancellation, so huge ones could overrun all their bus connections.
LONGEST_ID = 256


class Cancellations:
    def __init__(self, hub: Hub, calls: set[Context]) -> None:
        self._hub = hub
        self._calls = calls
        self._listener: asyncio.Task[None] | None = None

    async def hear(self, ctx: Context) -> None:
        request_id = ctx.params.get("requestId")
        if type(request_id) not in ID_TYPES or _cancel(ctx.link.calls, request_id):
            return
        order = {"session": ctx.session_id, "requestId": request_id}
        if ctx.session_id and not self._cancel_here(order) and len(str(request_id)) <= LONGEST_ID:
            await self._hub.publish(CANCELLATIONS, order)

    def listen(self) -> None:
        """Start to hear other nodes, in the background: no call waits for the bus."""
        listener = self._listener
        if listener is None or listener.done() or listener.get_loop().is_closed():
            self._listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        while True:
            mailbox = Mailbox(self._hub.limits.backlog)
            try:
                async with self._hub.bus.subscribe(mailbox, CANCELLATIONS):
                    async for order in mailbox:
                        self._cancel_here(order)
            except MCPError:
                await asyncio.sleep(RETRY_SECONDS)

    def _cancel_here(self, order: JSON) -> bool:
        own = (call for call in self._calls if call.session_id == order["session"])
        return _cancel(own, order["requestId"])


def _cancel(calls: Iterable[Call], request_id: object) -> bool:
    found = [call for call in calls if call.request_id == request_id and call.expects_reply]
    for call in found:
        call.cancel()
    return bool(found)
