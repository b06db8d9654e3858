"""A message in flight (`Call`), who sent it (`Peer`), and where it came from (`Link`).

A call has one life. It runs inside a scope, closes that, and only then is a success.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, Protocol

import msgspec

from ..bus.hub import Session
from ..wire.encoding import HoldsStreams, dumps, plain
from ..wire.errors import MCPError, Overtime, ToolError, disclose, over
from ..wire.flows import inline, places_of_streams
from ..wire.logs import logger
from ..wire.messages import JSON, RequestId, error_reply
from ..wire.quotas import Quota, Quotas, Reservation
from ..wire.revisions import LATEST_HANDSHAKE, Revision
from ..wire.scopes import Owned, Scope
from ..wire.spools import spool
from ..wire.streams import sources_of
from ..wire.threads import outwait, spawn
from ..wire.users import User
from .questions import InputRequired, Questions
from .sdks import from_sdk_error


class Stage(enum.Enum):
    # It waits for a slot.
    QUEUED = enum.auto()
    # In middleware, or in a method that has not yet reached the user's function.
    ROUTING = enum.auto()
    # In that function or its dependencies, which may ask the client.
    HANDLING = enum.auto()
    REPLYING = enum.auto()
    # Its scopes commit or roll back, which nothing may interrupt.
    CLOSING = enum.auto()
    ENDED = enum.auto()


QUEUED, ROUTING, HANDLING, REPLYING, CLOSING, ENDED = Stage


class Peer(msgspec.Struct, frozen=True):
    """All that is known of a client, from its `_meta`, its session id or its connection."""

    revision: Revision
    capabilities: JSON = {}
    session: Session | None = None
    # Its name and version, where the request carries them.
    info: Any = None


class Method(msgspec.Struct, frozen=True):
    handler: Callable[..., Awaitable[JSON]]
    eras: tuple[str, ...] = ("modern", "handshake")
    # Whether it exists for a modern request, as some do only with their capability.
    offered: Callable[..., object] | None = None
    # The parameter that `Mcp-Name` mirrors.
    named_by: str | None = None
    # It lasts as long as its client likes, and so counts as a listener and has no time limit.
    listens: bool = False
    # A `ToolError` is a result for the model to read, and not an error of the protocol.
    tool_errors: bool = False


class Edge(Protocol):
    """What differs between the eras."""

    def describe(self, call: "Call") -> None:
        """Learn who sent a request."""

    def finish(self, call: "Call", result: JSON) -> JSON:
        """A result in the form that its client knows."""

    async def ask(self, call: "Call", pending: dict[str, JSON]) -> JSON | None:
        """Give a result that holds the questions, or None once they are answered."""


class Recipient(Protocol):
    """Where a call's reply goes. Both methods mark the call as answered."""

    async def reply(self, call: "Call", message: Any) -> None:
        """Send a success, closing the scope before it is complete. Else an error is still owed."""

    async def refuse(self, call: "Call", error: MCPError | None) -> None:
        """End whatever has been sent, so that it is no success, and send `error` if given."""


class Link(msgspec.Struct, eq=False, kw_only=True, dict=True):
    """What a transport gives the protocol: one connection, or one HTTP request."""

    loop: asyncio.AbstractEventLoop
    user: User | None = None
    # With lower-case names.
    headers: dict[bytes, bytes] = {}
    # Only the headers of a request with one message can mirror it.
    must_mirror: bool = False
    can_listen: bool = True
    # One that serves a request which was put aside has its own edge, and its own bound.
    edge: Edge | None = None
    quota: Quota | None = None
    # A connection's own. An HTTP request names its session in a header.
    session: Session | None = None
    # What `initialize` said on this link.
    peer: Peer | None = None
    # Those that have not ended, by `Call.key`.
    calls: dict[object, "Call"] = {}
    # How to end each wait for the client.
    waits: set[Callable[[], None]] = set()
    on_wait: Callable[[], None] | None = None
    on_initialize: Callable[[], None] | None = None
    input_ended: bool = False
    closed: bool = False

    __repr__ = object.__repr__  # The headers hold a token.

    async def notify(self, call: "Call | None", message: JSON, *, asked: bool = True) -> bool:
        """Send a message ahead of the reply, or return False if there is no stream for it.

        One that the client has not `asked` for only joins a stream that is open anyway.
        """
        raise NotImplementedError

    async def reply(self, call: "Call", message: Any) -> None:
        raise NotImplementedError

    async def refuse(self, call: "Call", error: MCPError | None) -> None:
        raise NotImplementedError

    def request_headers(self) -> dict[bytes, bytes]:
        """For the user's code."""
        return self.headers

    def reads_streams(self, call: "Call") -> bool:
        """Whether the client takes a call's streams as they are, and needs no text about them."""
        return False

    async def before_commit(self, call: "Call") -> None:
        """Scopes are about to close as a success. This may yet stop the call."""

    async def drain(self) -> None:
        """Wait while the reader is behind."""
        raise NotImplementedError

    def close(self) -> None:
        """The client has gone: drop what is sent from now on, and end every wait for it."""
        self.closed = True
        self.end_input()

    @contextmanager
    def awaiting_client(self, end: Callable[[], None]) -> Iterator[None]:
        """While a call waits for the client it takes no slot, and `end` is called if that goes."""
        self.waits.add(end)
        if self.on_wait:
            self.on_wait()
        if self.input_ended:
            end()
        try:
            yield
        finally:
            self.waits.discard(end)

    def end_input(self) -> None:
        if not self.input_ended:
            self.input_ended = True
            for end in list(self.waits):
                end()


class Call(msgspec.Struct, eq=False):
    """One incoming message, which need not be valid, from its arrival to its reply."""

    link: Link
    recipient: Recipient
    quotas: Quotas
    user: User | None
    # As `classify` gave it.
    message: Any = None
    request_id: RequestId | None = None
    method: str = ""
    params: JSON = {}
    meta: JSON = {}
    # Its id, unless it has none or a later call has taken that.
    key: object = None
    peer: Peer = Peer(LATEST_HANDSHAKE)
    edge: Edge | None = None
    route: Method | None = None
    # That of the outermost server.
    lifespan: Any = None
    # The tool, resource or prompt that it has reached.
    definition: Any = None
    # What is left to do with that definition, inside the middleware of mounted servers.
    step: Any = None
    # The `Context` that the user's code has been given, for each lifespan that it may see.
    views: dict[Any, Any] | None = None
    # As it left the outermost middleware.
    result: JSON | None = None
    # The parameters as they arrived, once the user's code could change `params`.
    as_sent: bytes | None = None
    # The memory that its message holds, if that is enough to count.
    input: Reservation | None = None
    questions: Questions | None = None
    reports: Any = None
    log_level: str | None = None
    # Its result's text waits until middleware has had the streams that it describes.
    owes_text: bool = False
    # A notification that follows the reply.
    trailer: JSON | None = None

    stage: Stage = QUEUED
    scope: Scope = msgspec.field(default_factory=Scope)
    task: asyncio.Task[Any] | None = None
    timer: asyncio.TimerHandle | None = None
    # Set once it can no longer succeed: what its scopes see.
    failure: BaseException | None = None
    # What sends the error of a cancelled call, which may itself take long to unwind.
    refusal: asyncio.Task[None] | None = None
    # The task's count of cancellations just after ours. A higher one is the host's doing.
    cancellations: int = 0
    # Its task again, from when we cancel that until its scopes close.
    interrupted: asyncio.Task[Any] | None = None
    answered: bool = False
    # Each is called when it has been answered but goes on, and when it has ended.
    watchers: list[Callable[["Call"], None]] = []

    __repr__ = object.__repr__

    @property
    def subject(self) -> str | None:
        return self.user.subject if self.user else None

    @property
    def may_speak(self) -> bool:
        """Whether a notification or a question may still come before the result."""
        if self.route and self.route.listens:
            return True
        if self.views is None or self.scope.flowing:
            return False
        may_ask = self.stage is not REPLYING and not self.peer.revision.modern
        asked_for = "progressToken" in self.meta or self.log_level
        return bool(asked_for or (may_ask and self.peer.capabilities.keys() - {"extensions"}))

    def keep_as_sent(self) -> None:
        """For a rerun, which only a client with a capability can cause."""
        if self.as_sent is None and self.peer.capabilities:
            self.as_sent = dumps(self.params)

    def open_questions(self) -> Questions:
        self.questions = self.questions or Questions()
        return self.questions

    def limit_time(self, seconds: float, limit: str) -> None:
        """Until this run's scope has closed. It replaces an earlier limit."""
        if self.timer:
            self.timer.cancel()
        late = Overtime(f"The call took longer than its limit of {seconds} s ({limit})")
        self.timer = self.link.loop.call_later(seconds, self.cancel, late)

    def cancel(self, error: MCPError | None = None) -> None:
        """Stop the call. It gets no reply, unless there is an `error` to report at once."""
        if self.failure or self.answered or self.stage is ENDED:
            return
        self.failure = error or asyncio.CancelledError()
        running = self.stage not in (QUEUED, CLOSING)
        if running and self.task and self.task is not asyncio.current_task():
            self.task.cancel()
            self.interrupted, self.cancellations = self.task, self.task.cancelling()
        self.refusal = spawn(self._refuse(error), self.link.loop)

    async def _refuse(self, error: MCPError | None) -> None:
        await self.recipient.refuse(self, error)
        for watcher in self.watchers:
            watcher(self)

    def is_hosts_cancellation(self, error: BaseException | None) -> bool:
        """Whether the task itself is being stopped, as when its event loop ends."""
        cancelling = self.task is not None and self.task.cancelling() > self.cancellations
        return cancelling and isinstance(error, asyncio.CancelledError)

    def verdict(self, error: BaseException | None = None) -> BaseException | None:
        """How a run has ended. Once it is cancelled or has asked, what it did no longer counts."""
        if error and (self.is_hosts_cancellation(error) or isinstance(error, KeyboardInterrupt)):
            return error
        if self.failure or not (self.questions and self.questions.pending):
            return self.failure or error
        return error if isinstance(error, InputRequired) else InputRequired()

    async def close(self, scope: Scope, error: BaseException | None = None) -> None:
        """Close a scope's sources and then its exits, innermost first. Raises if the run failed."""
        try:
            if scope.nested:
                await self._end_runs_left_behind(scope)
            if scope.sources:
                await scope.close_sources(error := self.verdict(error))
        except asyncio.CancelledError as cancellation:
            error = cancellation
        self.stage = CLOSING
        if self.interrupted and self.interrupted is asyncio.current_task():
            self.interrupted.uncancel()  # Or a task group in one scope would cancel the next.
            self.interrupted, self.cancellations = None, self.cancellations - 1
        # Only as the event loop ends is a thread given up on. It may be using what an exit frees.
        while scope.exits and not (scope.lease and scope.lease.hold and scope.lease.hold.abandoned):
            error = self.verdict(error)
            try:
                await scope.exits[-1](error and type(error), error, error and error.__traceback__)
            except BaseException as raised:
                if not _is_only(raised, error) and (error := self.verdict(raised)) is not raised:
                    logger.error("A scope failed to close", exc_info=raised)
            scope.exits.pop()
        scope.closed, scope.provided, self.stage = True, [], REPLYING
        if scope is self.scope:
            if scope.lease:
                scope.lease.hold = None
            if self.timer:
                self.timer.cancel()
        try:
            if error := self.verdict(error):
                raise error
        finally:
            del error  # Its traceback holds this frame.

    async def commit(self, scope: Scope) -> None:
        """Close a scope whose run has given its result, which is yet to be sent."""
        if scope.exits:
            await self.link.before_commit(self)
        await self.close(scope)

    async def _end_runs_left_behind(self, scope: Scope) -> None:
        """Middleware may have returned while a task of its own is still inside `call_next`."""
        tasks = list(scope.nested.values())
        for task in tasks:
            if self.stage is not CLOSING and not task.cancelling():
                task.cancel()
        await outwait(tasks)

    def require_reader(self) -> None:
        """A handshake call outlives its client, but a stream that nobody reads might never end."""
        if self.link.closed:
            self.cancel()
            raise asyncio.CancelledError

    async def detach(self, scope: Scope, value: Any, *, spooling: bool) -> tuple[Any, list[Owned]]:
        """Close `scope`. Gives a plain copy of `value`, and the sources that this leaves open."""
        value = plain(value)
        places = places_of_streams(value)
        scope.adopt(sources_of(place.stream for place in places))
        self.require_reader()
        for place in places if spooling else ():
            place.put(await spool(place.stream, self.quotas.spool_size, self.subject))
        read = sources_of(place.stream for place in places)
        # A lazy stream may draw on any other source of its run.
        kept = scope.release(read if spooling or not read else scope.sources)
        try:
            await self.commit(scope)
        except BaseException:
            for source in kept:
                source.stop()
            raise
        for source in kept:
            source.variables = copy_context()
        return value, kept

    async def hand_over(self, message: Any) -> tuple[Any, list[Owned]]:
        """A reply for a reader who may take for ever, and so must keep no scope open."""
        has_scopes = bool(self.scope.exits or self.timer)
        with suppress(HoldsStreams):
            self.check_size(len(encoded := dumps(message, inline)))
            if has_scopes:
                await self.close(self.scope)
            return msgspec.json.decode(encoded), []
        return await self.detach(self.scope, message, spooling=has_scopes)

    def check_size(self, size: int) -> None:
        limit = self.quotas.limits.result_size
        if limit is not None and size > limit:
            raise ToolError(f"The result is {over('result_size', limit)}")

    def disclose(self, error: BaseException) -> MCPError:
        """What the client may know of `error`."""
        in_tool = self.definition is not None and self.route is not None and self.route.tool_errors
        return disclose(from_sdk_error(error), self.method, from_tool=in_tool)

    def error_reply(self, error: MCPError) -> Any:
        if isinstance(error, ToolError) and self.edge and self.route and self.route.tool_errors:
            result = {"content": [{"type": "text", "text": error.message}], "isError": True}
            return self.result_reply(self.edge.finish(self, result))
        try:
            return msgspec.json.decode(dumps(error_reply(self.request_id, error)))
        except Exception as unsendable:
            return error_reply(self.request_id, disclose(unsendable, self.method, from_tool=False))

    def result_reply(self, result: JSON) -> JSON:
        return {"jsonrpc": "2.0", "id": self.request_id, "result": result}


def _is_only(raised: BaseException, error: BaseException | None) -> bool:
    """A task group wraps what passes through it."""
    if isinstance(raised, BaseExceptionGroup) and raised is not error:
        return all(_is_only(member, error) for member in raised.exceptions)
    return raised is error
