"""No publisher, and no huge message, costs a node's other listeners their connection to Redis."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time

import pytest
from support.listeners import FORMS, accept, at, eventually, nodes, response_to, rest_of
from support.messages import HANDSHAKE, connect, events_in, text_of

from simple_mcp import Context, SimpleMCP
from simple_mcp.bus import BusError, Mailbox, RedisBus

MIB = 1024 * 1024


@pytest.fixture(autouse=True)
def small_buffers(admin):
    """An eighth of the default, so that less data shows the same."""
    admin.config_set("client-output-buffer-limit", "pubsub 4mb 0 0")


@contextlib.asynccontextmanager
async def busy_node(url, channels, count):
    """A node whose every turn is slow. It hears `count` messages, and then one for a bystander."""
    ready = concurrent.futures.Future()

    async def hog():
        while True:
            time.sleep(0.005)
            await asyncio.sleep(0)

    async def listen():
        bus = RedisBus(url)
        async with (
            asyncio.timeout(60),
            bus.subscribe(
                Mailbox(count, lambda _, message: {"n": message["n"]}), *channels
            ) as loud,
            bus.subscribe(Mailbox(1), "bystander") as quiet,
        ):
            hogging = asyncio.create_task(hog())
            ready.set_result(None)
            assert await anext(quiet) == {"still": "here"}
            hogging.cancel()
            return [(await anext(loud))["n"] for _ in range(count)]

    heard, listening = [], asyncio.create_task(asyncio.to_thread(asyncio.run, listen()))
    await asyncio.wrap_future(ready)
    bus = RedisBus(url)
    yield bus, heard
    await bus.publish("bystander", {"still": "here"})
    heard += await listening


@pytest.mark.parametrize(("count", "size"), [(1, 8 * MIB), (12, MIB), (500, 30_000)])
async def test_a_flood_goes_at_the_pace_of_a_busy_node(redis, admin, count, size):
    async with busy_node(redis.url, ["loud"], count) as (bus, heard):
        for number in range(count):
            await bus.publish("loud", {"n": number, "text": "x" * size})
    assert heard == list(range(count))
    assert admin.keys("*handover*") == []


@pytest.mark.parametrize("channels", [["loud"], [str(number) for number in range(100)]])
async def test_and_so_does_one_that_is_published_all_at_once(redis, channels):
    text = "x" * 200_000
    async with busy_node(redis.url, channels, 100) as (bus, heard):
        await asyncio.gather(
            *(bus.publish(channels[n % len(channels)], {"n": n, "text": text}) for n in range(100))
        )
    assert sorted(heard) == list(range(100))


async def test_a_large_message_for_nobody_is_not_kept(redis, admin):
    await RedisBus(redis.url).publish("a", {"text": "x" * MIB})
    assert admin.keys("*handover*") == []


async def test_a_node_that_stalls_loses_only_the_listener_whose_message_expired(redis, admin):
    ready, resume = concurrent.futures.Future(), threading.Event()

    async def stall():
        bus = RedisBus(redis.url)
        async with bus.subscribe(Mailbox(9), "a") as loud, bus.subscribe(Mailbox(9), "b") as quiet:
            ready.set_result(None)
            resume.wait(20)
            with pytest.raises(BusError, match="lost"):
                await rest_of(loud)
            await bus.publish("b", {"n": 2})
            return [await anext(quiet), await anext(quiet)]

    stalling = asyncio.create_task(asyncio.to_thread(asyncio.run, stall()))
    await asyncio.wrap_future(ready)
    bus = RedisBus(redis.url)
    publishing = asyncio.create_task(bus.publish("a", {"text": "x" * 100_000}))
    await eventually(lambda: asyncio.to_thread(admin.keys, "*handover*"))
    await bus.publish("b", {"n": 1})
    assert not publishing.done()
    (key,) = admin.keys("*handover*")
    assert admin.ttl(key) > 0
    admin.pexpire(key, 1)
    await publishing
    resume.set()
    assert await stalling == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("channel", ["a", "!1/tickets/a"])
@pytest.mark.parametrize("junk", [b"\xff", b"x", b"9" * 400], ids=["binary", "text", "huge"])
async def test_a_malformed_message_ends_only_its_own_listeners(redis, admin, channel, junk):
    bus = RedisBus(redis.url)
    async with bus.subscribe(Mailbox(9), "a") as one, bus.subscribe(Mailbox(9), "b") as two:
        admin.publish(bus.prefix + channel, junk)
        with pytest.raises(BusError):
            await rest_of(one)
        await bus.publish("b", {"n": 1})
        assert await anext(two) == {"n": 1}


async def test_a_huge_answer_fails_no_other_sessions_question(redis):
    async def asks(ctx: Context):
        schema = {"type": "object", "properties": {"value": {"type": "string"}}}
        return str(len((await ctx.elicit("Value?", schema)).data["value"]))

    servers = [SimpleMCP(bus=redis.url, tools=[asks]) for _ in range(2)]
    async with nodes(*servers) as [asking, other], contextlib.AsyncExitStack() as stack:
        calls = []
        for size in (8_000_000, 1):
            peer = await stack.enter_async_context(connect(asking, HANDSHAKE, capabilities=FORMS))
            call = peer.stream(peer.message("tools/call", {"name": "asks"}))
            messages = events_in(await stack.enter_async_context(call))
            calls.append((size, peer, messages, await anext(messages)))
        for size, peer, messages, question in calls:
            await at(peer, other).post(response_to(question, result=accept("x" * size)))
            assert text_of((await anext(messages))["result"]) == str(size)
