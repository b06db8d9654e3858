"""The one contract that every bus keeps, in process and on Redis."""

import asyncio
import os

import pytest
from support.clusters import running_redis
from support.listeners import eventually

from simple_mcp import Limits, MCPError
from simple_mcp.bus import Mailbox, MemoryBus, RedisBus

LIMITS = Limits()


@pytest.fixture(scope="module")
def redis():
    with running_redis() as redis:
        yield redis


@pytest.fixture(params=["memory", "redis"])
def buses(request):
    """The bus as each of two nodes sees it."""
    if request.param == "memory":
        return [MemoryBus()] * 2
    url, prefix = request.getfixturevalue("redis").url, os.urandom(4).hex()
    return [RedisBus(url, prefix=prefix) for _ in range(2)]


async def take(mailbox, count=1):
    async with asyncio.timeout(20):
        return [await anext(mailbox) for _ in range(count)]


async def test_every_listener_hears_its_channels_in_order(buses):
    here, there = buses
    sent = [{"n": number, "text": "é\u2028😀\0"} for number in range(20)]
    async with (
        here.subscribe(Mailbox(99), "a") as one,
        there.subscribe(Mailbox(99), "a", "b") as two,
    ):
        await here.publish("b", {"only": "b"})
        await here.publish("c", {"only": "c"})
        for message in sent:
            await there.publish("a", message)
        assert await take(one, 20) == sent
        assert await take(two, 21) == [{"only": "b"}, *sent]


async def test_a_subscription_holds_from_its_start_and_not_before(buses):
    here, there = buses
    for number in range(20):
        await there.publish(f"channel {number}", {"n": "early"})
        async with here.subscribe(Mailbox(9), f"channel {number}") as mailbox:
            await there.publish(f"channel {number}", {"n": number})
            assert await take(mailbox) == [{"n": number}]


async def test_one_listener_leaves_and_the_other_stays(buses):
    here, there = buses
    async with here.subscribe(Mailbox(9), "a") as staying:
        async with here.subscribe(Mailbox(9), "a") as leaving:
            pass
        await there.publish("a", {"n": 1})
        assert await take(staying) == [{"n": 1}]
    leaving.close()
    assert [message async for message in leaving] == []


async def test_a_listener_that_never_reads_is_dropped_and_delays_no_other(buses):
    here, there = buses
    async with here.subscribe(Mailbox(8), "a") as idle, here.subscribe(Mailbox(8), "a") as keen:
        reading = asyncio.create_task(take(keen, 200))
        for number in range(200):
            await there.publish("a", {"n": number})
        assert await reading == [{"n": number} for number in range(200)]
        with pytest.raises(MCPError, match=r"limit of 8 \(Limits.backlog\)"):
            await take(idle)


async def test_a_large_message_arrives_whole(buses):
    here, there = buses
    message = {"text": "é" * 1_000_000}
    async with here.subscribe(Mailbox(1), "a") as mailbox:
        await there.publish("a", message)
        assert await take(mailbox) == [message]


async def test_another_thread_can_publish_and_listen(buses):
    here, _ = buses

    async def elsewhere():
        async with here.subscribe(Mailbox(9), "a", "b") as mailbox:
            await here.publish("b", {"n": 0})
            await here.publish("a", {"n": 1})
            return await take(mailbox, 2)

    async with here.subscribe(Mailbox(9), "a") as mailbox:
        assert await asyncio.to_thread(asyncio.run, elsewhere()) == [{"n": 0}, {"n": 1}]
        assert await take(mailbox, 1) == [{"n": 1}]
        await here.publish("a", {"n": 2})
        assert await take(mailbox, 1) == [{"n": 2}]


async def test_a_thread_with_no_event_loop_can_deliver(buses):
    here, _ = buses
    async with here.subscribe(Mailbox(9), "a") as mailbox:
        await asyncio.to_thread(here.deliver, "a", {"n": 1})
        assert await take(mailbox) == [{"n": 1}]


def test_it_outlives_an_event_loop(buses):
    here, there = buses

    async def echo(number):
        async with here.subscribe(Mailbox(9), "a") as mailbox:
            await there.publish("a", {"n": number})
            return await take(mailbox)

    assert [asyncio.run(echo(number)) for number in (1, 2)] == [[{"n": 1}], [{"n": 2}]]


async def test_settings_are_kept_by_session(buses):
    here, there = buses
    await here.save("s", "level", "debug", LIMITS)
    await here.save("s", "level", "error", LIMITS)
    await here.save("s", "uri é", "on", LIMITS)
    assert await there.load("s", LIMITS) == {"level": "error", "uri é": "on"}
    assert await there.load("other", LIMITS) == {}
    await there.save("s", "uri é", None, LIMITS)
    await there.save("s", "never set", None, LIMITS)
    assert await here.load("s", LIMITS) == {"level": "error"}


async def test_a_full_store_refuses_and_never_evicts(buses):
    here, there = buses
    limits = Limits(sessions=2)
    for session in "ab":
        await here.save(session, "level", "info", limits)
    with pytest.raises(MCPError, match=r"Limits\.sessions"):
        await there.save("c", "level", "info", limits)
    await there.save("c", "level", None, limits)
    await there.save("a", "uri x", "on", limits)
    assert [len(await here.load(session, limits)) for session in "abc"] == [2, 1, 0]
    await here.save("b", "level", None, limits)
    await there.save("c", "level", "info", limits)
    assert await here.load("c", limits) == {"level": "info"}


async def test_subscriptions_are_bounded_and_the_level_is_not_one(buses):
    here, there = buses
    limits = Limits(subscriptions=2)
    for name in ("level", "uri a", "uri b", "uri b", "level"):
        await here.save("s", name, "on", limits)
    with pytest.raises(MCPError, match=r"Limits\.subscriptions"):
        await there.save("s", "uri c", "on", limits)
    assert (await here.load("s", limits)).keys() == {"level", "uri a", "uri b"}


async def test_an_entry_expires_and_frees_its_place_unless_it_is_read(buses):
    here, there = buses
    brief, lasting = Limits(sessions=2, session_age=0.5), Limits(sessions=2)
    await here.save("read", "level", "info", brief)
    await here.save("unread", "level", "info", brief)
    await there.load("read", lasting)

    async def has_room():
        try:
            await there.save("new", "level", "info", lasting)
        except MCPError:
            return False
        return True

    await eventually(has_room)
    await asyncio.sleep(0.01)  # Redis rounds its two clocks apart.
    assert await here.load("unread", lasting) == {}
    assert await here.load("read", lasting) == {"level": "info"}
