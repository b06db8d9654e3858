"""The edge of the handshake era: its peers, and its questions as requests to the client."""

import asyncio
import os
import re
from contextlib import AsyncExitStack, suppress

import msgspec

from ..bus import Mailbox
from ..bus.hub import ANSWERS, Hub, Session
from ..features.calls import Call, Peer
from ..features.questions import identity_of
from ..wire.encoding import dumps
from ..wire.errors import INTERNAL_ERROR, MCPError, ToolError, excerpt, over
from ..wire.messages import JSON, RequestId, field, notification
from ..wire.revisions import (
    HANDSHAKE_REVISIONS,
    LATEST_HANDSHAKE,
    REVISIONS,
    UNSTATED,
    Revision,
    unsupported,
)
from . import sessions
from .downgrades import downgrade
from .modern import VERSION_HEADER

QUESTION_ID = re.compile(r"[0-9a-f]{32}")


class HandshakeEdge:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def describe(self, call: Call) -> None:
        link = call.link
        if call.method == "initialize":
            wanted = field(call.params, "protocolVersion", str)
            revision = HANDSHAKE_REVISIONS.get(wanted, LATEST_HANDSHAKE)
            declared = field(call.params, "capabilities", dict, {})
            capabilities = sessions.capabilities_of(flags := sessions.flags_of(revision, declared))
            if link.session and isinstance(declared.get("extensions"), dict):
                capabilities["extensions"] = declared["extensions"]
            session = link.session or Session(
                sessions.new_id(revision, flags, call.subject), self._hub
            )
            link.peer = Peer(revision, capabilities, session, call.params.get("clientInfo"))
            if link.on_initialize:
                link.on_initialize()
        call.peer = link.peer or self._named_in_headers(call)

    def _named_in_headers(self, call: Call) -> Peer:
        revision = stated_revision(call.link.headers)
        session_id = call.link.headers.get(b"mcp-session-id", b"").decode("latin-1")
        return sessions.resume(session_id, call.subject, self._hub) or Peer(revision)

    def finish(self, call: Call, result: JSON) -> JSON:
        return downgrade(result, call.peer.revision) if call.peer.revision.unknown else result

    async def ask(self, call: Call, pending: dict[str, JSON]) -> None:
        questions, quota = call.open_questions(), call.quotas.questions
        questions.rounds += 1
        if questions.rounds > (bound := self._hub.limits.rounds):
            raise MCPError(INTERNAL_ERROR, f"The rounds of questions are {over('rounds', bound)}")
        assert call.peer.session  # Or it would have no capability.
        quota.take(call.subject, len(pending))
        try:
            questions.answers |= await _answers(call, call.peer.session, pending)
        finally:
            quota.give_back(call.subject, len(pending))
        # Through JSON, as on the modern era, so that `ctx.state` has one meaning.
        questions.state = msgspec.json.decode(dumps(questions.state))
        call.params = msgspec.json.decode(call.as_sent) if call.as_sent else call.params

    async def hear_answer(self, call: Call, question_id: RequestId | None, response: JSON) -> None:
        session = call.peer.session
        if session and isinstance(question_id, str) and QUESTION_ID.fullmatch(question_id):
            await session.hub.publish(_channel(session, question_id), response)


def stated_revision(headers: dict[bytes, bytes]) -> Revision:
    version = headers.get(VERSION_HEADER, b"").decode("latin-1") or UNSTATED.version
    if version not in REVISIONS:
        raise unsupported(version)
    return REVISIONS[version]


async def _answers(call: Call, session: Session, pending: dict[str, JSON]) -> JSON:
    session.hub.require_answers()
    timeout, answers = call.quotas.limits.question_timeout, {}
    late = ToolError(f"The wait for an answer is {over('question_timeout', timeout)}")
    unanswered = {os.urandom(16).hex(): key for key in pending}
    channels = [_channel(session, question_id) for question_id in unanswered]
    mailbox = Mailbox(call.quotas.limits.backlog)
    async with AsyncExitStack() as stack:
        stack.enter_context(call.link.awaiting_client(mailbox.close))
        await stack.enter_async_context(session.hub.bus.subscribe(mailbox, *channels))
        stack.callback(call.link.loop.call_later(timeout, mailbox.close, late).cancel)
        try:
            for question_id, key in unanswered.items():
                await _send(call, session, _request(question_id, pending[key]))
            async for response in mailbox:
                if key := unanswered.pop(response["id"], ""):
                    answers[identity_of(key, pending[key])] = _answer_in(response, pending[key])
                if not unanswered:
                    return answers
        except (ToolError, asyncio.CancelledError):
            await _withdraw(call, session, unanswered)
            raise
    raise ToolError("The client left before it answered")


def _request(question_id: str, question: JSON) -> JSON:
    request = {"jsonrpc": "2.0", "id": question_id, **question}
    if question["params"].get("mode") == "url":
        request["params"] = {**question["params"], "elicitationId": question_id}
    return request


async def _withdraw(call: Call, session: Session, question_ids: dict[str, str]) -> None:
    """Or the client would keep a dialog open, for an answer that nobody waits for."""
    with suppress(MCPError):
        for question_id in question_ids:
            params = {"requestId": question_id, "reason": "The answer is no longer awaited"}
            await _send(call, session, notification("notifications/cancelled", params))


async def _send(call: Call, session: Session, message: JSON) -> None:
    if not await call.link.notify(None if call.failure else call, message):
        await session.hub.publish(session.id, message)


def _channel(session: Session, question_id: str) -> str:
    """Only the session that was asked can reach it."""
    return f"{ANSWERS}{session.id}/{question_id}"


def _answer_in(response: JSON, question: JSON) -> object:
    if "error" not in response:
        return response["result"]
    if question["method"] == "elicitation/create":
        return {"action": "cancel"}
    error = response["error"]
    cause = error.get("message") if isinstance(error, dict) else error
    raise ToolError(f"The client refused {question['method']}: {excerpt(cause)}")
