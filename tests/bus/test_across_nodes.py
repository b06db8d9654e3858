"""Two nodes on Redis, with authentication: what crosses between them, and for whom."""

import asyncio
import os

import pytest
from support.clusters import running_redis
from support.listeners import (
    BY_NAME,
    FORMS,
    PROMPTS,
    TOOLS,
    accept,
    at,
    bearer,
    heard,
    listening,
    nodes,
    response_to,
)
from support.messages import ERAS, HANDSHAKE, call, connect, events_in, text_of

from simple_mcp import Context, SimpleMCP
from simple_mcp.bus import RedisBus

ALICE, BOB = bearer("alice"), bearer("bob")


@pytest.fixture(scope="module")
def redis():
    with running_redis() as redis:
        yield redis


@pytest.fixture
def servers(redis):
    prefix = os.urandom(4).hex()
    return [make_server(RedisBus(redis.url, prefix=prefix)) for _ in range(2)]


@pytest.fixture
async def urls(servers):
    async with nodes(*servers, auth=BY_NAME) as urls:
        yield urls


def make_server(bus):
    server = SimpleMCP(bus=bus, secret="shared")
    server.resource("note://{name}")(lambda name: name)
    server.prompt(lambda: "hello", name="hello")

    @server.tool
    async def logs(ctx: Context):
        await asyncio.gather(ctx.info("one"), ctx.info("two"), ctx.error("three"))

    @server.tool
    async def asks(ctx: Context):
        ctx.state["asked"] = ctx.user.subject
        return (await ctx.elicit("Name?", str, key="name")).data

    return server


@pytest.mark.parametrize("era", ERAS)
async def test_to_reaches_one_subject_only(servers, urls, era):
    async with (
        connect(urls[0], era, headers=ALICE) as alice,
        connect(urls[0], era, headers=BOB) as bob,
        listening(alice, "note://a") as hers,
        listening(bob, "note://a") as his,
    ):
        await servers[1].notify_tools_changed(to="alice")
        await servers[1].notify_resource_updated("note://a", to="bob")
        await servers[1].notify_tools_changed(to="")
        await servers[1].notify_prompts_changed()
        first = await anext(hers)
        assert (first["method"], "alice" in str(first)) == (TOOLS, False)
        assert await heard(hers) == [PROMPTS]
        assert await heard(his, 2) == ["note://a", PROMPTS]


async def test_a_session_id_serves_its_own_subject_only(urls):
    async with (
        connect(urls[0], HANDSHAKE, capabilities=FORMS, headers=ALICE) as peer,
        peer.stream(call("asks", version=HANDSHAKE)) as response,
    ):
        elsewhere, messages = at(peer, urls[1]), events_in(response)
        question = await anext(messages)
        for message in (
            peer.message("ping"),
            peer.message("resources/subscribe", {"uri": "note://a"}),
            response_to(question, result=accept("bob")),
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
        ):
            assert (await elsewhere.post(message, BOB)).status_code == 404
        async with elsewhere.get(BOB) as stream:
            assert stream.status_code == 404
        await elsewhere.post(response_to(question, result=accept("alice")))
        assert text_of((await anext(messages))["result"]) == "alice"


async def test_a_request_state_serves_its_own_subject_only(urls):
    async with connect(urls[0], capabilities=FORMS, headers=ALICE) as peer:
        state = (await peer.call("asks"))["requestState"]
        params = {"name": "asks", "requestState": state, "inputResponses": {"name": accept("a")}}
        elsewhere, message = at(peer, urls[1]), peer.message("tools/call", params)
        assert (await elsewhere.post(message, BOB)).json()["error"]["code"] == -32602
        assert text_of((await elsewhere.post(message)).json()["result"]) == "a"


async def test_subscriptions_follow_a_session_from_node_to_node(servers, urls):
    async with connect(urls[0], HANDSHAKE, headers=ALICE) as peer:
        async with listening(at(peer, urls[1])) as messages:
            await peer.request("resources/subscribe", {"uri": "note://a"})
            await servers[0].notify_resource_updated("note://a")
            assert await heard(messages) == ["note://a"]
        async with listening(peer) as messages:
            await servers[1].notify_resource_updated("note://a")
            assert await heard(messages) == ["note://a"]


async def test_a_log_level_holds_on_every_node_even_for_logs_at_once(urls):
    async with connect(urls[0], HANDSHAKE, headers=ALICE) as peer, listening(peer) as messages:
        await peer.request("logging/setLevel", {"level": "error"})
        for _ in range(2):
            await at(peer, urls[1]).post(
                call("logs", version=HANDSHAKE), {"Accept": "application/json"}
            )
        assert await heard(messages, 2) == ["three", "three"]
