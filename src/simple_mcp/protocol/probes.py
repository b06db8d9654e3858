"""What middleware sets on a `Context`, for a listener that no request stands behind."""

from typing import Any, Protocol

from ..features.calls import Call, Link, Method, Recipient
from ..features.context import context_of
from ..wire.errors import MCPError
from ..wire.messages import JSON
from ..wire.users import User


class Serving(Protocol):
    def admit(self, decoded: Any, link: Link, recipient: Recipient, user: User | None) -> Call: ...

    async def serve(self, call: Call) -> None: ...


async def attributes_for(dispatcher: Serving, listening: Call, uri: str) -> JSON | None:
    """Middleware sees the subscription again, but nothing is stored. None if it refuses."""
    loop, user = listening.link.loop, listening.user
    link = Probe(loop=loop, headers=listening.link.headers, peer=listening.peer)
    request = {"jsonrpc": "2.0", "id": 0, "method": listening.method, "params": {"uri": uri}}
    link.edge = link
    await loop.create_task(dispatcher.serve(dispatcher.admit(request, link, link, user)))
    link.edge = None
    return link.attributes


class Probe(Link, kw_only=True):
    """Both the link and the edge of that request, whose answer goes nowhere."""

    attributes: JSON | None = None

    def describe(self, call: Call) -> None:
        assert self.peer
        call.peer, call.route = self.peer, Method(self._handle, listens=True)

    async def _handle(self, call: Call) -> JSON:
        self.attributes = vars(context_of(call))
        return {}

    def finish(self, call: Call, result: JSON) -> JSON:
        return result

    async def ask(self, call: Call, pending: dict[str, JSON]) -> JSON:
        raise NotImplementedError  # Only a tool, a resource or a prompt can ask.

    async def notify(self, call: Call | None, message: JSON, *, asked: bool = True) -> bool:
        return True

    async def drain(self) -> None:
        """Nothing is sent."""

    async def reply(self, call: Call, message: Any) -> None:
        await call.close(call.scope)
        call.answered = True

    async def refuse(self, call: Call, error: MCPError | None) -> None:
        call.answered = True
