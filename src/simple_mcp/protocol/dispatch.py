"""The one path of every message: intake, era edge, middleware, method, reply, and its failure."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from ..features.calls import ENDED, ROUTING, Call, Edge, Link, Method, Recipient
from ..features.questions import InputRequired
from ..features.row_texts import with_text
from ..wire.errors import METHOD_NOT_FOUND, MCPError, excerpt, forget_frames
from ..wire.messages import (
    JSON,
    Notification,
    Request,
    Response,
    classify,
    error_reply,
    field,
    is_whole_float,
)
from ..wire.quotas import Quota
from ..wire.scopes import Scope, current_scope
from ..wire.users import User
from .batches import Batch
from .cancellation import Cancellations
from .handshake import HandshakeEdge
from .methods import Methods
from .middleware import Layer
from .modern import ModernEdge
from .request_state import RequestStates


def _not_found(call: Call) -> Awaitable[JSON]:
    # To a handshake client, 404 means that its session has ended.
    status = 404 if call.peer.revision.modern else 200
    raise MCPError(METHOD_NOT_FOUND, f"Method not found: {excerpt(call.method)}", status=status)


UNKNOWN = Method(_not_found)


class Dispatcher:
    def __init__(self, methods: Methods, around: Layer, states: RequestStates) -> None:
        self.hub = methods.hub
        self.quotas = methods.quotas
        self.limits = methods.hub.limits
        self.events = methods.events
        self.events.dispatcher = self
        self.lifespan = methods.lifespans
        # The requests that have begun and not ended, but for listeners, and what each counts in.
        self.calls: dict[Call, Quota] = {}
        self.begun = 0
        self.quotas.calls.reclaim = self.quotas.input_size.reclaim = self._give_way
        self._table = methods.table
        self._handle = around(_handle)
        self.modern = ModernEdge(states, methods.server_info)
        self._handshake = HandshakeEdge(self.hub)
        self._cancellations = Cancellations(self.hub, self.calls)

    def admit(self, decoded: Any, link: Link, recipient: Recipient, user: User | None) -> Call:
        """Take whatever a decoder gave. From here on it can be cancelled, and must be served."""
        try:
            request = msgspec.convert(decoded, Request)
        except msgspec.ValidationError as problem:
            if type(decoded) is dict and is_whole_float(decoded.get("id")):
                return self.admit(decoded | {"id": int(decoded["id"])}, link, recipient, user)
            message = classify(decoded, problem)
            call = (Batch if type(message) is list else Call)(link, recipient, self.quotas, user)
            call.message, call.key = message, object()
            call.request_id = message.request_id if isinstance(message, MCPError) else None
        else:
            id_, params = request.id, request.params or {}
            call = Call(link, recipient, self.quotas, user, request, id_, request.method, params)
            call.key = id_
            if earlier := link.calls.get(id_):
                earlier.key = object()
                link.calls[earlier.key] = earlier
        link.calls[call.key] = call
        return call

    async def serve(self, call: Call) -> None:
        """Handle a message to its end, in context variables of its own."""
        try:
            if not call.failure:
                call.task, call.stage = asyncio.current_task(call.link.loop), ROUTING
                current_scope.set(call.scope)
                if type(call.message) is Request:
                    await self._answer(call)
                else:
                    await self._serve_other(call)
        except BaseException as error:
            await self._fail(call, error)
        finally:
            try:
                if call.refusal or call.trailer or call.scope.sources:
                    await self._wind_up(call)
            finally:
                self._end(call)

    async def _answer(self, call: Call) -> None:
        edge = self._begin(call)
        if not self.lifespan.ready:
            await self.lifespan.enter()
        call.lifespan = self.lifespan.own
        handle, time_limit = self._handle, self.limits.call_time
        while True:
            try:
                if time_limit and call.route and not call.route.listens:
                    call.limit_time(time_limit, "Limits.call_time")
                result = call.result = await handle(call)
                if (call.failure or call.questions) and (verdict := call.verdict()):
                    raise verdict
                if call.owes_text:
                    result = await with_text(result, call.peer.revision)
                reply = {
                    "jsonrpc": "2.0",
                    "id": call.request_id,
                    "result": edge.finish(call, result),
                }
                return await call.recipient.reply(call, reply)
            except BaseException as error:
                if not (call.questions and isinstance(call.verdict(error), InputRequired)):
                    raise
                with suppress(InputRequired):
                    await call.close(call.scope, error)
                forget_frames(error)
            current_scope.set(scope := Scope())
            call.scope, call.timer = scope, None
            if asking := await edge.ask(call, call.questions.take_pending()):
                return await call.recipient.reply(call, call.result_reply(asking))

    def _begin(self, call: Call) -> Edge:
        """Learn who sent a request and what it wants, and count it in."""
        meta = call.params.get("_meta")
        call.meta = meta if type(meta) is dict else field(call.params, "_meta", dict, {})
        route = call.route = self._table.get(call.method, UNKNOWN)
        edge = call.link.edge or (self.modern if self.modern.claims(call) else self._handshake)
        call.edge = edge
        edge.describe(call)
        if not route.listens:
            self._count_in(call)
        if call.peer.session and call.peer.session.id:
            self._cancellations.listen()
        return edge

    def _count_in(self, call: Call) -> None:
        quota = call.link.quota or self.quotas.calls
        quota.take(call.user.subject if call.user else None)
        self.calls[call] = quota
        self.begun += 1

    def _give_way(self, quota: Quota, subject: str | None) -> bool:
        """Cancel one call whose client has left: the subject's own, or else the oldest."""
        quotas = self.quotas
        left = (call for call in self.calls if call.link.closed or call.refusal)
        for call in sorted(left, key=lambda call: call.subject != subject):
            if quota is quotas.input_size:
                if not (call.input and call.input.move_to(quotas.abandoned_input)):
                    continue
            elif self.calls[call] is quota and quotas.abandoned.try_take(call.subject):
                quota.give_back(call.subject)
                self.calls[call] = quotas.abandoned
            else:
                continue
            call.cancel()
            return True
        return False

    async def _serve_other(self, call: Call) -> None:
        message = call.message
        if not self.modern.claims(call):
            self._handshake.describe(call)
        if isinstance(call, Batch):
            self._count_in(call)
            await call.run(self, is_modern=self.modern.claims(call))
        elif isinstance(message, Notification):
            if message.method == "notifications/cancelled":
                await self._cancellations.hear(call, message.params.get("requestId"))
        elif isinstance(message, Response):
            await self._handshake.hear_answer(call, message.id, message.fields)
        else:  # It may have been an answer, for which a call waits.
            mistake = error_reply(call.request_id, message)
            await self._handshake.hear_answer(call, call.request_id, mistake)
            raise message

    async def _fail(self, call: Call, raised: BaseException) -> None:
        """The one place where an exception becomes a reply."""
        if isinstance(raised, GeneratorExit):
            raise raised
        try:
            await call.close(call.scope, raised)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or call.is_hosts_cancellation(error):
                call.cancel()
                raise
            if not (call.failure or call.answered):
                call.failure = call.disclose(error)
            forget_frames(error)
        forget_frames(raised)
        if not (call.refusal or call.answered):
            assert isinstance(call.failure, MCPError)
            await call.recipient.refuse(call, call.failure)

    async def _wind_up(self, call: Call) -> None:
        if call.refusal:
            await call.refusal
        if call.trailer and not isinstance(call.failure, asyncio.CancelledError):
            await call.link.notify(None, call.trailer)
        await call.scope.close_sources(None)

    def _end(self, call: Call) -> None:
        if quota := self.calls.pop(call, None):
            quota.give_back(call.user.subject if call.user else None)
        # Without these, the call's thread and arguments are freed at once.
        call.stage, call.scope.closed, call.input = ENDED, True, None
        call.views = call.reports = None
        if call.scope.lease:
            call.scope.lease.hold = None
        del call.link.calls[call.key]
        for watcher in call.watchers:
            watcher(call)


def _handle(call: Call) -> Awaitable[JSON]:
    route, revision = call.route or UNKNOWN, call.peer.revision
    # A handshake client may probe for what was not declared, and give up at an error.
    withheld = route.offered and revision.modern and not route.offered(call)
    return _not_found(call) if withheld or revision.era not in route.eras else route.handler(call)


class Server(Protocol):
    """All that a transport needs of a `SimpleMCP`."""

    @property
    def dispatcher(self) -> Dispatcher: ...
