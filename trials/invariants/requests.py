"""What a client sends: bytes at the front door, headers, whole messages, and a token's claims."""

import asyncio
import contextlib
import json
import socket
from functools import cache

import uvicorn
from uvicorn.server import ServerState

from simple_mcp import AuthError, HttpTransport, Limits
from simple_mcp.protocol import sessions
from simple_mcp.transports.claims import check_claims
from simple_mcp.transports.front_door import FrontDoor
from simple_mcp.wire.revisions import HANDSHAKE_REVISIONS
from tests.support.messages import HANDSHAKE, PREFIX, call, headers_for, initialize, request
from tests.support.sockets import chunk

from .. import shop
from ..clients import TASKS
from .inputs import LOOP, mutated, some_bytes, some_json, split

LIMITS = Limits()
LISTENER = socket.socket()  # Never bound.


class Socketless(asyncio.Transport):
    def __init__(self, door):
        super().__init__()
        self.door, self.written, self.closing, self.paused = door, b"", False, False

    def write(self, data):
        self.written += data

    def is_closing(self):
        return self.closing

    def close(self):
        if not self.closing:
            self.closing = True
            LOOP.call_soon(self.door.connection_lost, None)

    abort = close

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


async def note_request(scope, receive, send):
    body = b""
    while (event := await receive())["type"] == "http.request":
        body += event.get("body", b"")
        if not event.get("more_body"):
            scope["state"]["seen"].append((scope["raw_path"], body))
            await send({"type": "http.response.start", "status": 200})
            return await send({"type": "http.response.body", "body": b"ok"})


CONFIG = uvicorn.Config(note_request, log_config=None, access_log=False, ws="none")


async def knock(pieces):
    """The path and the body of each request that reaches the app."""
    seen, state = [], ServerState()
    door = FrontDoor(LIMITS, LISTENER, config=CONFIG, server_state=state, app_state={"seen": seen})
    door.connection_made(transport := Socketless(door))
    for piece in filter(None, pieces):
        if transport.closing:
            break
        door.data_received(piece)
        for _ in range(3 + 2 * len(door.pipeline)):
            await asyncio.sleep(0)
        assert transport.closing or not transport.paused
    assert b"HTTP/1.1 500" not in transport.written
    transport.close()
    await asyncio.sleep(0)
    await asyncio.wait_for(asyncio.gather(*state.tasks), 5)
    assert not state.connections and door.weigh() < 2 * LIMITS.header_size
    return seen


def well_formed(source, path, body):
    upgrade = b"Connection: Upgrade\r\nUpgrade: h2c\r\n" * source.ConsumeBool()
    start = b"POST %b HTTP/1.1\r\nHost: a\r\n%b" % (path, upgrade)
    if source.ConsumeBool():
        return b"%bContent-Length: %d\r\n\r\n%b" % (start, len(body), body)
    chunks = b"".join(chunk(part) for part in (body[:3], body[3:]) if part)
    trailer = b"a: b\r\n" * source.ConsumeBool()
    return b"%bTransfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (start, chunks, trailer)


def front_door(source):
    """Good requests arrive whole however they are cut. No cut changes what later bytes mean."""
    sent = [(b"/%d" % one, some_bytes(source)) for one in range(source.ConsumeIntInRange(0, 3))]
    good = b"".join(well_formed(source, *one) for one in sent)
    step, pieces = source.ConsumeIntInRange(1, 255), split(source, good)
    in_steps = [good[at : at + step] for at in range(0, len(good), step)]
    assert LOOP.run_until_complete(knock(in_steps)) == sent
    # A bad request closes the connection, and so may cut those ahead of it short.
    whole, cut = (LOOP.run_until_complete(knock(one)) for one in ([b"".join(pieces)], pieces))
    assert whole[: len(cut)] == cut[: len(whole)] and cut[: len(sent)] == sent[: len(cut)]


REVISION = HANDSHAKE_REVISIONS[HANDSHAKE]
SESSION = sessions.new_id(REVISION, sessions.flags_of(REVISION, {}), None)
DECLARED = {"capabilities": {"elicitation": {"form": {}}, "extensions": {TASKS: {}}}}
ANSWERS = {"confirm": {"action": "accept", "content": {}}}
MESSAGES = [
    *(initialize(), request("server/discover"), request("tools/list", {"cursor": "1.1"})),
    *(call("shop_note", {"text": "a"}), call("shop_note", {"text": "a"}, version=HANDSHAKE)),
    request(
        "tools/call",
        {"name": "confirm_later", "arguments": {"text": "a"}, "inputResponses": ANSWERS},
        **DECLARED,
    ),
    *(
        request(f"tasks/{verb}", {"taskId": "0" * 32, "inputResponses": ANSWERS}, **DECLARED)
        for verb in ("get", "update", "cancel")
    ),
    *(
        request(method, {"uri": "skill://refunds/SKILL.md"})
        for method in ("skills/list", "skills/get", "resources/directory/read", "resources/read")
    ),
    request("resources/subscribe", {"uri": "skill://refunds/rates.csv"}, version=HANDSHAKE),
    request("logging/setLevel", {"level": "info"}, version=HANDSHAKE),
    request("subscriptions/listen", {"notifications": {"taskIds": ["0" * 32]}}, **DECLARED),
    request("completion/complete", {"ref": {"type": "ref/prompt", "name": "a"}, "argument": {}}),
    {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
]
KEYS = [
    *("id", "method", "params", "result", "error", "name", "uri", "cursor", "value", "_meta"),
    *("requestState", "inputResponses", "progressToken", "resourceSubscriptions", "taskIds"),
    *("extensions", "elicitation", "sampling", "form", "action", "content", "context", "arguments"),
    *(PREFIX + one for one in ("clientInfo", "logLevel", "tasks", "protocolVersion")),
    *("skill://refunds", "2025-03-26", "debug"),
]
HEADERS = [
    *("accept", "content-type", "content-length", "content-encoding", "origin", "host"),
    *("mcp-session-id", "mcp-protocol-version", "mcp-method", "mcp-name", "last-event-id"),
]


@cache
def app():
    return HttpTransport(shop.server, legacy_sse=True)


async def is_served(message, fields, method="POST", query=b""):
    """It is answered, and no fault of the client's is blamed on the server. A stream is left."""
    events, sent = [{"type": "http.request", "body": json.dumps(message).encode()}], []

    async def receive():
        return events.pop() if events else {"type": "http.disconnect"}

    async def send(event):
        sent.append(event)

    scope = {"type": "http", "method": method, "path": "/mcp", "query_string": query}
    await asyncio.wait_for(app()(scope | {"headers": fields}, receive, send), 8)
    body = b"".join(event.get("body", b"") for event in sent)
    # A store that the fuzzer has filled may say so.
    assert b"(Limits." in body or b"-32603," not in body, (message, body)
    assert not sent or sent[0]["status"] != 500, (message, body)


def fields_for(message):
    fields = headers_for(message) | {"Mcp-Session-Id": SESSION}
    return [(name.lower().encode(), value.encode()) for name, value in fields.items()]


def messages(source):
    """No JSON in any place of a request is an internal error."""
    message = original = source.PickValueInList(MESSAGES)
    for _ in range(source.ConsumeIntInRange(1, 3)):
        message = mutated(source, message, KEYS)
    try:
        fields = fields_for(message)
    except (AttributeError, KeyError):
        fields = fields_for(original)
    LOOP.run_until_complete(is_served(message, fields))


def headers(source):
    """Nor are any bytes in a header or in the query."""
    message, method = source.PickValueInList(MESSAGES), source.PickValueInList(["POST", "GET"])
    fields = dict(fields_for(message))
    for _ in range(source.ConsumeIntInRange(0, 3)):
        fields[source.PickValueInList(HEADERS).encode()] = some_bytes(source, 80)
    query = some_bytes(source, 80)
    LOOP.run_until_complete(is_served(message, list(fields.items()), method, query))


ISSUER, AUDIENCE = "https://issuer.example", "https://api.example"
CLAIMS = [
    *("iss", "aud", "typ", "token_use", "scope", "scp", "client_id", "azp", "nonce", "events"),
    *(ISSUER, AUDIENCE, "access", "id", "Refresh", "at+jwt", "logout+jwt"),
]


def claims(source):
    """What passes names our issuer and our audience, and is not typed as another kind of token."""
    header, found = {"typ": some_json(source, CLAIMS)}, {"iss": ISSUER, "aud": AUDIENCE}
    for _ in range(source.ConsumeIntInRange(0, 4)):
        found[source.PickValueInList(CLAIMS)] = some_json(source, CLAIMS)
    with contextlib.suppress(AuthError):
        check_claims(header, found, ISSUER, [AUDIENCE])
        assert found["iss"] == ISSUER and header["typ"] != "logout+jwt"
        assert found["aud"] == AUDIENCE or (type(found["aud"]) is list and AUDIENCE in found["aud"])
        is_typed = str(header["typ"]).lower().endswith("at+jwt")
        assert is_typed or found.get("token_use") not in ("id", "Refresh")
