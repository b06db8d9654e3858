"""Sessions, request state, streams and notifications belong to one subject, on every node."""

import contextlib
import time
from types import SimpleNamespace

import pytest
from support.callers import bearer, whoami
from support.messages import ERAS, HANDSHAKE, MODERN, connect, events_in, text_of
from support.servers import serve

from simple_mcp import BearerAuth, Context, HttpTransport, MCPError, SimpleMCP, User
from simple_mcp.bus import MemoryBus

ASKS = {"elicitation": {}}
KINDS = ["tools", "resources", "prompts"]


async def verify(token):
    """A token is a subject, and after a dot whatever tells two of its tokens apart."""
    subject, _, kind = token.partition(".")
    return User(subject, expires_at=time.time() + 1 if kind == "brief" else None)


async def confirm(ctx: Context, carry: bool = False):
    if carry:
        ctx.state["mine"] = True
    return (await ctx.elicit("Sure?")).action


@pytest.fixture
async def nodes():
    definitions = {"tools": [whoami, confirm], "prompts": [whoami], "resources": lambda ctx: []}
    bus = MemoryBus()
    servers = [SimpleMCP(**definitions, bus=bus, secret="shared") for _ in range(2)]
    apps = [HttpTransport(server, auth=BearerAuth(verify)) for server in servers]
    async with serve(apps[0]) as first, serve(apps[1]) as second:
        yield SimpleNamespace(servers=servers, first=first, second=second)


@contextlib.asynccontextmanager
async def listening(url, version, token):
    async with connect(url, version, headers=bearer(token)) as peer:
        wanted = {f"{kind}ListChanged": True for kind in KINDS}
        listen = peer.message("subscriptions/listen", {"notifications": wanted})
        async with peer.stream(listen) if version == MODERN else peer.get() as response:
            events = events_in(response)
            if version == MODERN:
                await anext(events)
            yield events


async def test_each_request_on_one_connection_has_its_own_caller(nodes):
    sockets = set()
    async with connect(nodes.first) as peer:
        message = peer.message("tools/call", {"name": "whoami"})
        for token in "aba":
            response = await peer.post(message, bearer(token))
            assert text_of(response.json()["result"]) == token
            sockets.add(response.extensions["network_stream"].get_extra_info("client_addr"))
        assert (await peer.post(message)).status_code == 401
    assert len(sockets) == 1


async def test_a_session_id_is_useless_to_another_caller(nodes):
    async with connect(nodes.first, HANDSHAKE, headers=bearer("a")) as peer:
        messages = [
            peer.message("tools/call", {"name": "whoami"}),
            peer.message("logging/setLevel", {"level": "debug"}),
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
        ]
        for peer.url in (nodes.first, nodes.second):
            for message in messages:
                assert (await peer.post(message, bearer("b"))).status_code == 404
                assert (await peer.post(message, bearer("a.refreshed"))).is_success
            async with peer.get(bearer("b")) as response:
                assert response.status_code == 404
        with pytest.raises(MCPError, match="Session not found"):
            events = nodes.servers[1].events
            async with events.listen(peer.http.headers["mcp-session-id"], user=User("b")):
                pass


@pytest.mark.parametrize("carry", [False, True])
async def test_request_state_is_useless_to_another_caller(nodes, carry):
    async with connect(nodes.first, capabilities=ASKS, headers=bearer("a")) as peer:
        asked = await peer.call("confirm", {"carry": carry})
        params = {
            "name": "confirm",
            "arguments": {"carry": carry},
            "inputResponses": {key: {"action": "decline"} for key in asked["inputRequests"]},
            "requestState": asked["requestState"],
        }
        peer.url, message = nodes.second, peer.message("tools/call", params)
        assert (await peer.post(message, bearer("b"))).json()["error"]["code"] == -32602
        response = await peer.post(message, bearer("a.refreshed"))
        assert text_of(response.json()["result"]) == "decline"


async def test_only_the_caller_who_was_asked_can_answer(nodes):
    async with (
        connect(nodes.first, HANDSHAKE, capabilities=ASKS, headers=bearer("a")) as asked,
        connect(nodes.second, HANDSHAKE, capabilities=ASKS, headers=bearer("b")) as other,
        asked.stream(asked.message("tools/call", {"name": "confirm"})) as response,
    ):
        events = events_in(response)
        answer = {"jsonrpc": "2.0", "id": (await anext(events))["id"]}
        accept = answer | {"result": {"action": "accept", "content": {}}}
        borrowed = {"Mcp-Session-Id": asked.http.headers["mcp-session-id"]}
        await other.post(accept)
        assert (await other.post(accept, borrowed)).status_code == 404
        await other.post(answer | {"result": {"action": "decline"}}, borrowed | bearer("a"))
        assert text_of((await anext(events))["result"]) == "decline"


@pytest.mark.parametrize("version", ERAS)
async def test_a_change_for_one_tenant_reaches_only_its_listeners(nodes, version):
    async with (
        listening(nodes.first, version, "a") as near,
        listening(nodes.second, version, "a") as far,
        listening(nodes.second, version, "b") as other,
    ):
        await nodes.servers[0].notify_tools_changed(to="a")
        await nodes.servers[0].notify_resources_changed(to="a")
        await nodes.servers[0].notify_prompts_changed()
        for events, kinds in [(near, KINDS), (far, KINDS), (other, ["prompts"])]:
            for kind in kinds:
                assert (await anext(events))["method"] == f"notifications/{kind}/list_changed"


@pytest.mark.parametrize("version", ERAS)
async def test_a_stream_ends_when_its_token_expires(nodes, version):
    async with listening(nodes.first, version, "a.brief") as events:
        rest = [event async for event in events]
    assert ["result" in event for event in rest] == ([True] if version == MODERN else [])
