"""A check that runs inside the middleware, for a listener that no request stands behind."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ..features.calls import Call, Link, Method, Recipient
from ..wire.errors import MCPError
from ..wire.logs import warn
from ..wire.messages import JSON
from ..wire.users import User

CanRead = Callable[[Call, str], Awaitable[object]]


class Serving(Protocol):
    def admit(self, decoded: Any, link: Link, recipient: Recipient, user: User | None) -> Call: ...

    async def serve(self, call: Call) -> None: ...


async def probe(dispatcher: Serving, listening: Call, uri: str, can_read: CanRead) -> bool:
    """Middleware sees the subscription again, but nothing is stored and no client is answered."""
    loop, user = listening.link.loop, listening.user
    link = Probe(loop=loop, headers=listening.link.headers, peer=listening.peer, can_read=can_read)
    request = {"jsonrpc": "2.0", "id": 0, "method": listening.method, "params": {"uri": uri}}
    link.edge = link
    await loop.create_task(dispatcher.serve(dispatcher.admit(request, link, link, user)))
    link.edge = None
    return link.has_passed


class Probe(Link, kw_only=True):
    """Both the link and the edge of that request."""

    can_read: CanRead
    has_passed: bool = False

    def describe(self, call: Call) -> None:
        assert self.peer
        call.peer, call.route = self.peer, Method(self._handle)

    async def _handle(self, call: Call) -> JSON:
        self.has_passed = bool(await self.can_read(call, call.params["uri"]))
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
        call.answered, self.has_passed = True, False
        warn("An update was withheld, as its check was refused: %r", error and error.message)
