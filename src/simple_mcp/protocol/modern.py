"""The edge of the modern era, where each request describes its own peer."""

from ..features import mirrored_headers
from ..features.calls import Call, Peer
from ..wire.errors import INVALID_PARAMS, MCPError
from ..wire.messages import JSON, META_PREFIX, field, log_level
from ..wire.revisions import HANDSHAKE_REVISIONS, MODERN_REVISIONS, unsupported
from .request_state import RequestStates

VERSION = META_PREFIX + "protocolVersion"
CAPABILITIES = META_PREFIX + "clientCapabilities"
CLIENT_INFO = META_PREFIX + "clientInfo"
LOG_LEVEL = META_PREFIX + "logLevel"
SERVER_INFO = META_PREFIX + "serverInfo"
VERSION_HEADER = b"mcp-protocol-version"
MODERN_HEADERS = {version.encode() for version in MODERN_REVISIONS}
HANDSHAKE_HEADERS = {version.encode() for version in HANDSHAKE_REVISIONS}


class ModernEdge:
    def __init__(self, states: RequestStates, server_info: JSON) -> None:
        self._states = states
        # The rest, such as icons, may be large, and is for `server/discover` alone.
        self._meta = {SERVER_INFO: {key: server_info[key] for key in ("name", "version")}}

    @staticmethod
    def claims(call: Call) -> bool:
        if VERSION in call.meta or CAPABILITIES in call.meta:
            return True
        return call.link.headers.get(VERSION_HEADER) in MODERN_HEADERS

    def describe(self, call: Call) -> None:
        meta, link = call.meta, call.link
        version, capabilities = meta.get(VERSION), meta.get(CAPABILITIES)
        if type(version) is not str or type(capabilities) is not dict:
            cause = f"Invalid params: _meta needs {VERSION} and {CAPABILITIES}"
            raise MCPError(INVALID_PARAMS, cause, status=400)
        stated = link.headers.get(VERSION_HEADER)
        # Some clients send a handshake version with a modern body.
        excused = stated in HANDSHAKE_HEADERS if stated is not None else not link.must_mirror
        if not excused and stated != version.encode():
            raise mirrored_headers.mismatch("MCP-Protocol-Version", link.headers)
        if (revision := MODERN_REVISIONS.get(version)) is None:
            raise unsupported(version)
        call.peer = Peer(revision, capabilities, None, meta.get(CLIENT_INFO))
        if link.headers:
            _check_mirrors(call)
        if LOG_LEVEL in meta and meta[LOG_LEVEL] is not None:
            call.log_level = log_level(meta[LOG_LEVEL])
        if "inputResponses" in call.params or "requestState" in call.params:
            questions = call.open_questions()
            questions.offered = field(call.params, "inputResponses", dict, {})
            if (state := call.params.get("requestState")) is not None:
                self._states.restore(call, state, questions)

    def finish(self, call: Call, result: JSON) -> JSON:
        result.setdefault("resultType", "complete")
        result["_meta"] = {**self._meta, **result["_meta"]} if "_meta" in result else self._meta
        return result

    async def ask(self, call: Call, pending: dict[str, JSON]) -> JSON:
        result = {"inputRequests": pending, "requestState": self._states.seal(call, pending)}
        return self.finish(call, result) | {"resultType": "input_required"}


def _check_mirrors(call: Call) -> None:
    link = call.link
    header = link.headers.get(b"mcp-method")
    if header != call.method.encode() and (header is not None or link.must_mirror):
        raise mirrored_headers.mismatch("Mcp-Method", link.headers)
    if call.route and call.route.named_by:
        stated = link.headers.get(b"mcp-name", b"").decode("latin-1")
        name = call.params.get(call.route.named_by)
        if not (stated and stated == name and stated.isascii() and "=?" not in stated):
            mirrored_headers.check(link, "Mcp-Name", name)
