"""The one contract that every bus keeps, in process and on each kind of Redis."""

import asyncio
import math
import os

import pytest
from support.clusters import running_redis
from support.listeners import eventually
from support.topologies import running_redis_cluster, running_sentinel

from simple_mcp import Limits, MCPError
from simple_mcp.bus import Bus, Mailbox, MemoryBus, RedisBus

LIMITS = Limits()


@pytest.fixture(scope="module")
def redis():
    with running_redis() as redis:
        yield redis


@pytest.fixture(scope="module")
def sentinel():
    with running_sentinel() as sentinel:
        yield sentinel


@pytest.fixture(scope="module")
def cluster():
    with running_redis_cluster() as cluster:
        yield cluster


@pytest.fixture(params=["memory", "redis", "sentinel", "cluster"])
def buses(request):
    """The bus as each of two nodes sees it."""
    if request.param == "memory":
        return [MemoryBus()] * 2
    url, prefix = request.getfixturevalue(request.param).url, os.urandom(4).hex()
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


async def test_large_and_small_messages_keep_their_order_across_channels(buses):
    here, there = buses
    sent = [{"n": number, "text": "x" * (number % 3) * 20_000} for number in range(120)]
    async with (
        here.subscribe(Mailbox(999), "a", "b") as one,
        there.subscribe(Mailbox(999), "a", "b") as two,
    ):
        for message in sent:
            await here.publish("ab"[message["n"] % 2], message)
        assert await take(one, 120) == await take(two, 120) == sent


async def test_more_commands_at_once_than_connections(buses):
    here, there = buses
    channels = [str(number) for number in range(300)]
    async with here.subscribe(Mailbox(999), *channels) as mailbox:
        await asyncio.gather(*(there.publish(name, {"n": name}) for name in channels))
        assert {message["n"] for message in await take(mailbox, 300)} == set(channels)


async def test_a_mailbox_hears_two_buses(buses):
    here, there = buses
    private, mailbox = MemoryBus(), Mailbox(9)
    async with here.subscribe(mailbox, "a"), private.subscribe(mailbox, "b"):
        await private.publish("b", {"n": 1})
        await there.publish("a", {"n": 2})
        assert await take(mailbox, 2) == [{"n": 1}, {"n": 2}]


async def fill(buses, subject, limits):
    """Store sessions on each node in turn. Give how many were taken, and the refusal."""
    for count in range(limits.sessions + 1):
        try:
            await buses[count % 2].save_for(subject, f"{subject} {count}", "level", "info", limits)
        except MCPError as refusal:
            return count, refusal.message
    raise AssertionError("nothing was refused")


async def test_no_subject_takes_every_stored_session(buses):
    limits = Limits(sessions=20)
    share = "This caller is over its share of the limit of 20 (Limits.sessions)"
    assert await fill(buses, "alice", limits) == (15, share)
    assert await fill(buses, "bob", limits) == (3, share)
    assert await fill(buses, "carol", limits) == (1, share)
    full = "The server is over the limit of 20 (Limits.sessions)"
    assert await fill(buses, "dave", limits) == (1, full)


async def test_callers_with_no_subject_have_no_share(buses):
    assert (await fill(buses, None, Limits(sessions=8)))[0] == 8


async def test_a_share_counts_sessions_and_follows_their_renewal_and_removal(buses):
    here, there = buses
    limits = Limits(sessions=4)
    assert (await fill(buses, "alice", limits))[0] == 3
    await here.save_for("alice", "alice 0", "uri a", "on", limits)
    await there.load("alice 1", limits)
    with pytest.raises(MCPError, match="its share"):
        await here.save_for("alice", "new", "level", "info", limits)
    await there.save_for("alice", "alice 2", "level", None, limits)
    await here.save_for("alice", "new", "level", "info", limits)
    assert await there.load("new", limits) == {"level": "info"}


async def test_expired_sessions_leave_their_subjects_share(buses):
    here, _ = buses
    for session in "abc":
        await here.save_for("alice", session, "level", "info", Limits(session_age=0.001))
    await asyncio.sleep(0.01)
    assert (await fill(buses, "alice", Limits(sessions=4)))[0] == 3


async def test_settings_in_memory_can_last_for_ever():
    bus, limits = MemoryBus(), Limits(session_age=math.inf)
    await bus.save("s", "level", "info", limits)
    assert await bus.load("s", limits) == {"level": "info"}


async def test_a_bus_with_only_the_five_abstract_methods_works():
    class Own(Bus):
        def __init__(self):
            super().__init__()
            self.saved = {}

        async def publish(self, channel, message):
            self.deliver(channel, message)

        async def load(self, session_id, limits):
            return self.saved.get(session_id, {})

        async def save(self, session_id, name, value, limits):
            if session_id not in self.saved and len(self.saved) >= limits.sessions:
                raise self.full("sessions", limits)
            self.saved.setdefault(session_id, {})[name] = value

        async def watch(self, channels):
            pass

        def unwatch(self, channel):
            pass

    bus, limits = Own(), Limits(sessions=4)
    count, refusal = await fill([bus, bus], "alice", limits)
    assert (count, await bus.load("alice 0", limits)) == (4, {"level": "info"})
    assert "Limits.sessions" in refusal


async def test_a_subclass_that_wraps_save_is_called_and_keeps_the_shares():
    class Shouting(MemoryBus):
        async def save(self, session_id, name, value, limits):
            await super().save(session_id, name, value.upper(), limits)

    bus, limits = Shouting(), Limits(sessions=4)
    assert (await fill([bus, bus], "alice", limits))[0] == 3
    assert await bus.load("alice 0", limits) == {"level": "INFO"}
