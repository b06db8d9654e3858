"""A request that is put aside, and later runs on any node as one more client of the pipeline."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal, Self

import msgspec

from ..codecs import JsonCodec, chunks_of
from ..features.calls import Call, Edge, Link, Peer
from ..features.context import Context, call_of
from ..features.forms import Choice, form_for
from ..features.questions import Roots, Sample, identity_of, malformed
from ..protocol.dispatch import Server
from ..wire import threads
from ..wire.encoding import dumps
from ..wire.errors import MCPError, Overtime, ToolError
from ..wire.limits import Limits
from ..wire.messages import JSON
from ..wire.quotas import Quota
from ..wire.revisions import REVISIONS
from ..wire.users import User, portable

REPLIES: JSON = {
    "elicitation/create": Choice,
    "sampling/createMessage": Sample,
    "roots/list": Roots,
}


class Deferred(msgspec.Struct):
    """All that a run needs, as data that msgspec can store. It has no token and no header."""

    method: str
    params: JSON
    user: User | None
    protocol_version: str
    capabilities: JSON
    client_info: Any
    # What its questions have settled so far.
    answers: JSON
    state: JSON
    version: Literal[1] = 1

    @classmethod
    def of(cls, ctx: Context) -> Self:
        call, user = call_of(ctx), ctx.user
        # As they were sent, since middleware will run again.
        params = msgspec.json.decode(call.as_sent or dumps(call.params))
        params = {name: params[name] for name in params.keys() - {"inputResponses", "requestState"}}
        questions = call.open_questions()
        return cls(
            call.method,
            params | {"_meta": call.meta | {"progressToken": 1}},
            user and portable(user),
            ctx.protocol_version,
            call.peer.capabilities,
            call.peer.info,
            questions.answers,
            questions.state,
        )

    def encode(self) -> bytes:
        return dumps(self)

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        return msgspec.json.decode(encoded, type=cls)

    @staticmethod
    def checked_answer(key: str, question: JSON, response: Any) -> JSON:
        """What to add to `answers`. Raises `MCPError` if `response` doesn't fit the question."""
        try:
            msgspec.convert(response, REPLIES[question["method"]])
            if schema := question["params"].get("requestedSchema"):
                form_for(schema).answer(response)
        except ValueError as error:
            raise malformed(error) from None
        return {identity_of(key, question): response}

    @asynccontextmanager
    async def run(
        self,
        server: Server,
        write: Callable[[bytes, bool], Awaitable[object]],
        on_progress: Callable[[JSON], object],
    ) -> AsyncIterator[asyncio.Future[JSON]]:
        """Run it once. `write` gets the result's JSON in pieces, and whether scopes commit next.

        The future gives the open questions by key, which are none after a result. It raises the
        call's `MCPError`, and is cancelled by a shutdown. To leave the block cancels the call.
        """
        dispatcher, loop = server.dispatcher, asyncio.get_running_loop()
        link = ResumedLink(
            loop=loop,
            deferred=self,
            modern=dispatcher.modern,
            write=write,
            on_progress=on_progress,
            outcome=loop.create_future(),
            quota=Quota(Limits(), "calls"),  # Whoever resumes calls bounds their number.
        )
        link.edge = link
        request = {"jsonrpc": "2.0", "id": 0, "method": self.method, "params": self.params}
        call = dispatcher.admit(msgspec.json.decode(dumps(request)), link, link, self.user)
        variables = dispatcher.lifespan.variables.copy()
        call.task = loop.create_task(dispatcher.serve(call), context=variables)
        try:
            yield link.outcome
        finally:
            call.cancel()
            await asyncio.wait([call.task])
            link.edge = None


def is_resumed(ctx: Context) -> bool:
    """Whether this is a later run of a request, as in a task's worker."""
    return isinstance(call_of(ctx).link, ResumedLink)


class ResumedLink(Link, kw_only=True):
    """Both the link and the edge of one run."""

    deferred: Deferred
    modern: Edge
    write: Callable[[bytes, bool], Awaitable[object]]
    on_progress: Callable[[JSON], object]
    outcome: asyncio.Future[JSON]
    _pending: JSON = {}

    def request_headers(self) -> dict[bytes, bytes]:
        raise ToolError("A task has no ctx.headers, since its request has ended: use ctx.user")

    def describe(self, call: Call) -> None:
        deferred, questions = self.deferred, call.open_questions()
        revision = REVISIONS[deferred.protocol_version]
        call.peer = Peer(revision, deferred.capabilities, None, deferred.client_info)
        questions.answers, questions.state = deferred.answers, deferred.state
        questions.on_malformed = lambda error: self.on_progress({"message": error.message})

    def finish(self, call: Call, result: JSON) -> JSON:
        return self.modern.finish(call, result)

    async def ask(self, call: Call, pending: dict[str, JSON]) -> JSON:
        self._pending = msgspec.json.decode(dumps(pending))
        return pending

    async def notify(self, call: Call | None, message: JSON, *, asked: bool = True) -> bool:
        if message["method"] == "notifications/progress":
            self.on_progress(message["params"])
        await self.drain()
        return True

    async def drain(self) -> None:
        await asyncio.sleep(0)  # Or a busy tool would keep its lease from being renewed.

    async def before_commit(self, call: Call) -> None:
        if call.timer:  # Its work is done, and a wait for the store is no time of its own.
            call.timer.cancel()
        await self.write(b"", True)

    async def reply(self, call: Call, message: Any) -> None:
        if not self._pending:
            size = 0
            async with aclosing(chunks_of(JsonCodec().encode(message["result"]))) as pieces:
                async for piece in pieces:
                    call.check_size(size := size + len(piece))
                    await self.write(piece, False)
            await call.commit(call.scope)
        call.answered = True
        threads.settle(self.outcome, self._pending)

    async def refuse(self, call: Call, error: MCPError | None) -> None:
        call.answered = True
        if error is None or (call.refusal and not isinstance(error, Overtime)):
            self.outcome.cancel()
        elif not self.outcome.done():
            sendable = call.error_reply(error).get("error")
            self.outcome.set_exception(MCPError(**sendable) if sendable else error)
