"""Nodes of release 0.1.0, from git's history, on one Redis with today's."""

import asyncio
import contextlib
import importlib
import sys

import pytest
from support.listeners import FORMS, TOOLS, accept, at, heard, listening, response_to
from support.messages import HANDSHAKE, connect, events_in, text_of
from support.release import unpack
from support.servers import serve

import simple_mcp
from simple_mcp import Limits, MCPError
from simple_mcp.bus import Mailbox, RedisBus

NOTE = "note://a"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The package as it was released, under another name."""
    directory = tmp_path_factory.mktemp("released")
    unpack(directory / "released_mcp", "src/simple_mcp")
    sys.path.append(str(directory))
    yield importlib.import_module("released_mcp")
    sys.path.remove(str(directory))


@contextlib.asynccontextmanager
async def node(package, url):
    server = package.SimpleMCP(bus=url)
    server.resource(NOTE)(lambda: "a")

    @server.tool
    async def asks(ctx: package.Context):
        schema = {"type": "object", "properties": {"value": {"type": "string"}}}
        return (await ctx.elicit("Value?", schema)).data["value"]

    async with serve(package.HttpTransport(server, path="/mcp")) as address:
        yield server, f"{address}/mcp"


@pytest.mark.parametrize("step", [1, -1], ids=["old to new", "new to old"])
async def test_a_session_spans_both_releases(released, redis, step):
    one, other = [released, simple_mcp][::step]
    async with (
        node(one, redis.url) as (sender, there),
        node(other, redis.url) as (_, here),
        connect(there, HANDSHAKE, capabilities=FORMS) as peer,
    ):
        await peer.request("resources/subscribe", {"uri": NOTE})
        async with listening(at(peer, here)) as messages:
            await sender.notify_resource_updated(NOTE)
            await peer.request("resources/unsubscribe", {"uri": NOTE})
            await sender.notify_resource_updated(NOTE)
            await sender.notify_tools_changed()
            assert await heard(messages, 2) == [NOTE, TOOLS]
        for value in ("short", "long" * 100_000):
            async with at(peer, here).stream(peer.message("tools/call", {"name": "asks"})) as reply:
                messages = events_in(reply)
                await peer.post(response_to(await anext(messages), result=accept(value)))
                assert text_of((await anext(messages))["result"]) == value


async def test_both_releases_hear_a_burst_on_one_channel_once(released, redis):
    old, new = released.bus.RedisBus(redis.url), RedisBus(redis.url)
    sent = [{"n": number, "text": "x" * 1000 * number} for number in range(60)]
    async with (
        old.subscribe(released.bus.Mailbox(99), "a") as one,
        new.subscribe(Mailbox(99), "a") as two,
        asyncio.timeout(20),
    ):
        for message in sent:
            await new.publish("a", message)
        assert [await anext(one) for _ in sent] == [await anext(two) for _ in sent] == sent


async def test_both_releases_count_one_store(released, redis):
    old, new, limits = released.bus.RedisBus(redis.url), RedisBus(redis.url), Limits(sessions=4)
    for session in "abc":
        await new.save_for("alice", session, "level", "info", limits)
    assert await old.load("a", limits) == {"level": "info"}
    await old.save("a", "level", None, limits)
    await new.save_for("alice", "d", "level", "info", limits)
    await old.save("e", "level", "info", limits)
    with pytest.raises(MCPError, match=r"Limits\.sessions"):
        await new.save_for("bob", "f", "level", "info", limits)
    with pytest.raises(released.MCPError, match=r"Limits\.sessions"):
        await old.save("f", "level", "info", limits)
