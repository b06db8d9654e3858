"""A message in flight (`Call`), who sent it (`Peer`, `User`), and the way back (`Link`)."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from .errors import MCPError
from .messages import JSON, RequestId
from .revisions import LATEST_HANDSHAKE, Revision
from .sources import Source


@dataclass(frozen=True)
class User:
    """An authenticated caller. `expires_at` is in seconds since the epoch."""

    subject: str
    scopes: Collection[str] = ()
    claims: Mapping[str, Any] | None = None
    expires_at: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.subject, str) or not self.subject:
            raise ValueError("A user's subject must be a string, and not empty")
        # In a string, `in` would find "admin" within "not-admin".
        scopes = self.scopes.split() if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", tuple(scopes))


class Peer(msgspec.Struct, frozen=True):
    """All that is known of a client, wherever it came from: `_meta`, a session id or a line."""

    revision: Revision
    capabilities: JSON = {}
    session_id: str | None = None


STRANGER = Peer(LATEST_HANDSHAKE)


class Link(msgspec.Struct, eq=False, kw_only=True, dict=True):
    """What a transport gives the protocol: one connection, or one HTTP request."""

    user: User | None = None
    # Over HTTP only, with lower-case names.
    headers: dict[bytes, bytes] | None = None
    # False if the body may hold many messages, which one set of headers can't all mirror.
    must_mirror: bool = True
    # True if those messages were put in a list, not as a batch but for one JSON reply to answer.
    gathered: bool = False
    # What `initialize` said on this link.
    peer: Peer | None = None
    # What a handshake client set. Only a connection keeps it; over HTTP the bus does.
    settings: dict[str, str] | None = None
    # Given where it is known, since to look it up costs a system call.
    loop: asyncio.AbstractEventLoop | None = None
    can_listen: bool = True
    input_ended: bool = False
    calls: set["Call"] = set()
    parked: set[Callable[[], None]] = set()
    on_park: Callable[[], None] | None = None

    __repr__ = object.__repr__  # The headers hold a token.

    async def notify(self, call: "Call | None", message: JSON, *, asked: bool = True) -> bool:
        """Send a message ahead of the reply, or return False if there is no stream for it.

        One that the client has not `asked` for only joins a stream that is open anyway.
        """
        raise NotImplementedError

    def reply(self, call: "Call", message: JSON | list[JSON]) -> Awaitable[None]:
        """Send the reply. If this raises, the call is still owed an error."""
        raise NotImplementedError

    @contextmanager
    def park(self, end: Callable[[], None]) -> Iterator[None]:
        """While a call waits on the client it takes no slot, and `end` is called if that goes."""
        self.parked.add(end)
        if self.on_park:
            self.on_park()
        if self.input_ended:
            end()
        try:
            yield
        finally:
            self.parked.discard(end)

    def end_input(self) -> None:
        self.input_ended = True
        for end in list(self.parked):
            end()


class Call(msgspec.Struct, eq=False, dict=True):
    """One incoming message, which need not be valid, from its arrival to its reply."""

    message: Any
    link: Link
    request_id: RequestId | None = None
    method: str = ""
    params: JSON = {}
    expects_reply: bool = True
    peer: Peer = STRANGER
    task: asyncio.Task[Any] | None = None
    sources: list[Source] = []
    # The handler has returned, and the reply is on its way.
    replying: bool = False
    finished: bool = False
    cancelled: bool = False
    # The batch that it is a member of, which writes its reply.
    batch: "Call | None" = None
    # Why the message is no valid request.
    refusal: MCPError | None = None
    # What the client is told, if the call failed.
    failure: MCPError | None = None

    __repr__ = object.__repr__

    @property
    def flowing(self) -> bool:
        """Whether a stream of the result has given its first chunk."""
        return any(source.flowing for source in self.sources)

    @property
    def may_speak(self) -> bool:
        """Whether a notification or a question may still come before the result."""
        return False

    def is_stopping(self, error: BaseException) -> bool:
        """Whether `error` is this call's own cancellation, not that of something it awaited."""
        cancelling = self.task is not None and self.task.cancelling() > 0
        return cancelling and isinstance(error, asyncio.CancelledError)

    def cancel(self, failure: MCPError | None = None) -> None:
        """Stop the call. It gets no reply, unless there is a `failure` to report."""
        if not (self.cancelled or self.finished):
            self.cancelled, self.failure = True, failure
            if self.task:
                self.task.cancel()
