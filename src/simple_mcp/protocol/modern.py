"""The edge of the modern era, where each request describes its own peer."""

from collections.abc import Awaitable, Callable

from ..features.context import Context
from ..wire.calls import Peer
from ..wire.errors import INVALID_PARAMS, MCPError
from ..wire.messages import JSON, META_PREFIX, field, log_level
from ..wire.revisions import HANDSHAKE_REVISIONS, MODERN_REVISIONS, unsupported
from . import mirrors
from .request_state import RequestStates

VERSION = META_PREFIX + "protocolVersion"
CAPABILITIES = META_PREFIX + "clientCapabilities"
LOG_LEVEL = META_PREFIX + "logLevel"
SERVER_INFO = META_PREFIX + "serverInfo"
VERSION_HEADER = b"mcp-protocol-version"
MODERN_HEADERS = {version.encode() for version in MODERN_REVISIONS}
HANDSHAKE_HEADERS = {version.encode() for version in HANDSHAKE_REVISIONS}

# One run of a request's handler. None if it ended with questions.
Run = Callable[[Context], Awaitable[JSON | None]]


class ModernEdge:
    def __init__(self, run: Run, states: RequestStates, server_info: JSON) -> None:
        self._run = run
        self._states = states
        self._meta = {SERVER_INFO: server_info}

    @staticmethod
    def claims(ctx: Context) -> bool:
        if VERSION in ctx.meta or CAPABILITIES in ctx.meta:
            return True
        return bool(ctx.link.headers and ctx.link.headers.get(VERSION_HEADER) in MODERN_HEADERS)

    def describe(self, ctx: Context) -> None:
        meta, headers = ctx.meta, ctx.link.headers
        version, capabilities = meta.get(VERSION), meta.get(CAPABILITIES)
        if type(version) is not str or type(capabilities) is not dict:
            cause = f"Invalid params: _meta needs {VERSION} and {CAPABILITIES}"
            raise MCPError(INVALID_PARAMS, cause, status=400)
        if headers is not None and (stated := headers.get(VERSION_HEADER)) != version.encode():
            # Some clients send a handshake version with a modern body.
            excused = stated in HANDSHAKE_HEADERS or (stated is None and not ctx.link.must_mirror)
            if not excused:
                raise mirrors.mismatch("MCP-Protocol-Version", headers)
        if (revision := MODERN_REVISIONS.get(version)) is None:
            raise unsupported(version)
        ctx.peer = Peer(revision, capabilities)
        if headers is not None:
            mirrors.check_request(ctx, headers)
        if LOG_LEVEL in meta and meta[LOG_LEVEL] is not None:
            ctx.level = log_level(meta[LOG_LEVEL])

    async def answer(self, ctx: Context) -> JSON:
        if "inputResponses" in ctx.params or "requestState" in ctx.params:
            self._take_answers(ctx)
        result = await self._run(ctx)
        if result is not None:
            return self.finish(result)
        questions = ctx.open_questions()
        state = self._states.seal(ctx, questions)
        result = {"inputRequests": questions.pending, "requestState": state}
        return self.finish(result) | {"resultType": "input_required"}

    def finish(self, result: JSON) -> JSON:
        result["resultType"] = "complete"
        result["_meta"] = {**self._meta, **result["_meta"]} if "_meta" in result else self._meta
        return result

    def _take_answers(self, ctx: Context) -> None:
        questions = ctx.open_questions()
        questions.offered = field(ctx.params, "inputResponses", dict, {})
        if (state := ctx.params.get("requestState")) is not None:
            self._states.restore(ctx, state, questions)
