"""What only Redis can show: its connections, its outages, and publishers that serve nothing."""

import asyncio
import contextvars
import gc
import os
import signal
import subprocess
import sys
import weakref

import pytest
from support.listeners import (
    BY_NAME,
    FORMS,
    RESOURCES,
    TOOLS,
    bearer,
    eventually,
    heard,
    listen_request,
    listening,
    nodes,
    rest_of,
)
from support.messages import ERAS, HANDSHAKE, connect, events_in, text_of

from simple_mcp import Context, Limits, SimpleMCP
from simple_mcp.bus import BusError, Mailbox, RedisBus
from simple_mcp.testing import Client

NOTE = "note://a"
PUBLISHER = """
import asyncio
from simple_mcp import SimpleMCP

server = SimpleMCP()
asyncio.run(server.notify_tools_changed())
asyncio.run(server.notify_resource_updated("note://a"))
"""
ABANDONED_LOOPS = """
import asyncio, sys
from simple_mcp.bus import Mailbox, RedisBus

async def echo(number):
    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        await bus.publish("a", {"n": number})
        print((await anext(mailbox))["n"])

bus = RedisBus(sys.argv[1])
for number in range(2):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(echo(number))
    loop.close()
"""


def make_server(bus):
    server = SimpleMCP(bus=bus)
    server.resource(NOTE)(lambda: "a")
    server.tool(lambda: "plain", name="plain")

    @server.tool
    async def logs(ctx: Context):
        await ctx.info("hello")
        return "logged"

    @server.tool
    async def asks(ctx: Context):
        return (await ctx.elicit("Sure?")).action

    return server


async def test_a_script_that_serves_nothing_reaches_both_eras_and_exits_cleanly(redis):
    async with (
        nodes(make_server(redis.url)) as [url],
        connect(url) as modern,
        connect(url, HANDSHAKE) as older,
        listening(modern, NOTE) as one,
        listening(older, NOTE) as two,
    ):
        command = [sys.executable, "-X", "dev", "-W", "error", "-c", PUBLISHER]
        env = {**os.environ, "SIMPLE_MCP_BUS": redis.url}
        run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
        assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
        assert await heard(one, 2) == await heard(two, 2) == [TOOLS, NOTE]


async def test_one_connection_is_subscribed_to_just_the_channels_in_use(redis, admin, caplog):
    bus = RedisBus(redis.url)

    async def hold(channel, ready):
        async with bus.subscribe(Mailbox(1), "all", channel):
            await ready.wait()
            await asyncio.Future()

    async def unsubscribed():
        return len(admin.pubsub_channels()) == 1

    ready = asyncio.Barrier(51)
    holders = [asyncio.create_task(hold(str(number), ready)) for number in range(50)]
    await ready.wait()
    (subscriber,) = admin.client_list("pubsub")
    assert int(subscriber["sub"]) == 2 * 51 + 1  # Each with that of its tickets, and its own.
    for holder in holders:
        holder.cancel()
    await eventually(unsubscribed)
    async with bus.subscribe(Mailbox(1), "again"):
        assert [client["id"] for client in admin.client_list("pubsub")] == [subscriber["id"]]
    assert caplog.records == []


async def test_prefixes_and_databases_are_apart(redis):
    bus = RedisBus(redis.url)
    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        await RedisBus(redis.url, prefix="other").publish("a", {"from": "prefix"})
        await RedisBus(f"{redis.url}/1").publish("a", {"from": "database"})
        await RedisBus(f"{redis.url}/0").publish("a", {"from": "same"})
        assert await anext(mailbox) == {"from": "same"}


async def test_redis_stops_and_comes_back(redis):
    server = make_server(redis.url)
    async with (
        nodes(server) as [url],
        connect(url) as modern,
        connect(url, HANDSHAKE, capabilities=FORMS) as older,
    ):
        async with listening(modern, NOTE) as one, listening(older, NOTE) as two:
            redis.stop()
            (ending,) = await rest_of(one)
            assert "bus" in ending["error"]["message"]
            assert await rest_of(two) == []

        for peer in (modern, older):
            assert text_of(await peer.call("plain")) == "plain"
            assert text_of(await peer.call("logs")) == "logged"
        with pytest.raises(BusError):
            await server.notify_tools_changed()
        assert (await modern.post(listen_request(modern))).status_code == 503
        for refused in (
            older.message("resources/subscribe", {"uri": NOTE}),
            older.message("tools/call", {"name": "asks"}),
        ):
            assert (await older.post(refused)).status_code == 503
        async with older.get() as response:
            assert response.status_code == 200
            assert b"retry: " in await response.aread()

        redis.start()
        async with (
            listening(modern, NOTE) as one,
            listening(older, headers={"Last-Event-ID": "any"}) as two,
        ):
            assert await heard(two, 3) == [TOOLS, RESOURCES, NOTE]
            await server.notify_resource_updated(NOTE)
            assert await heard(one) == await heard(two) == [NOTE]


async def test_the_first_commands_after_an_unnoticed_restart_work(redis):
    bus = RedisBus(redis.url)
    await asyncio.gather(*(bus.publish("a", {}) for _ in range(5)))
    await asyncio.to_thread(lambda: (redis.stop(), redis.start()))
    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        await asyncio.gather(*(bus.publish("a", {"n": 1}) for _ in range(5)))
        assert await anext(mailbox) == {"n": 1}


async def test_a_connection_is_told_what_it_may_have_missed(redis, admin):
    server, notifications = make_server(redis.url), asyncio.Queue()

    async def subscribed():
        return bool(admin.pubsub_channels("*changes"))

    options = {"protocol_version": HANDSHAKE, "on_notification": notifications.put_nowait}
    async with Client(server, **options) as client:
        await client.request("resources/subscribe", {"uri": NOTE})
        await eventually(subscribed)
        admin.client_kill_filter(_type="pubsub")
        messages = (await notifications.get() for _ in range(3))
        assert await heard(messages, 3) == [TOOLS, RESOURCES, NOTE]


async def test_a_redis_that_hangs_holds_up_no_plain_call_and_ends_listeners(redis):
    server = make_server(redis.url)
    async with nodes(server) as [url], connect(url) as modern, listening(modern) as messages:
        redis.process.send_signal(signal.SIGSTOP)
        try:
            publishing = asyncio.create_task(server.notify_tools_changed())
            # One after another, their deadlines would outlast this test's.
            queued = [asyncio.create_task(server.notify_tools_changed()) for _ in range(2000)]
            for era in ERAS:
                async with connect(url, era) as peer:
                    assert text_of(await peer.call("plain")) == "plain"
            assert not publishing.done()
            with pytest.raises(BusError):
                await publishing
            failures = await asyncio.gather(*queued, return_exceptions=True)
            assert {type(failure) for failure in failures} == {BusError}
            assert "bus" in (await rest_of(messages))[0]["error"]["message"]
        finally:
            redis.process.send_signal(signal.SIGCONT)


async def test_a_question_whose_answer_could_be_lost_fails(redis):
    async with (
        nodes(make_server(redis.url)) as [url],
        connect(url, HANDSHAKE, capabilities=FORMS) as peer,
        peer.stream(peer.message("tools/call", {"name": "asks"})) as response,
    ):
        messages = events_in(response)
        assert await heard(messages) == ["elicitation/create"]
        redis.stop()
        assert "bus" in (await anext(messages))["error"]["message"]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.asyncio.connection", None)
    with pytest.raises(ImportError, match="`redis` extra"):
        SimpleMCP(bus="redis://127.0.0.1:1")


async def test_a_quiet_subscriber_outlasts_its_pings(redis, admin):
    bus = RedisBus(redis.url)

    def pings():
        return admin.info("commandstats")["cmdstat_ping"]["calls"]

    async def pinged_again():
        return pings() > before

    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        before = pings()
        await eventually(pinged_again)
        await bus.publish("a", {"n": 1})
        assert await anext(mailbox) == {"n": 1}


async def test_a_listener_that_leaves_before_it_is_confirmed_harms_no_other(redis):
    bus = RedisBus(redis.url)
    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0), bus.subscribe(Mailbox(9), "b"):
                pass
        async with bus.subscribe(Mailbox(9), "c"):
            await bus.publish("a", {"n": 1})
        assert await anext(mailbox) == {"n": 1}


def test_a_loop_that_was_closed_with_its_tasks_pending_is_left_behind(redis):
    command = [sys.executable, "-c", ABANDONED_LOOPS, redis.url]
    run = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert run.stdout.split() == ["0", "1"], run.stderr


async def test_what_the_first_request_opens_keeps_none_of_its_variables(redis):
    class Upload:
        pass

    bus, variable = RedisBus(redis.url), contextvars.ContextVar("upload")

    async def request():
        variable.set(Upload())
        async with bus.subscribe(Mailbox(9), "a"):
            await bus.publish("a", {"text": "x" * 100_000})
            await bus.load("s", Limits())
        return weakref.ref(variable.get())

    upload = await asyncio.create_task(request())
    async with bus.subscribe(Mailbox(9), "b"):
        gc.collect()
        assert upload() is None


async def test_a_caller_has_one_share_of_the_stored_sessions_on_all_nodes(redis):
    async def set_level(url, subject):
        async with connect(url, HANDSHAKE, headers=bearer(subject)) as peer:
            return (
                await peer.post(peer.message("logging/setLevel", {"level": "info"}))
            ).status_code

    servers = [SimpleMCP(bus=redis.url, limits=Limits(sessions=4)) for _ in range(2)]
    async with nodes(*servers, auth=BY_NAME) as urls:
        assert [await set_level(url, "alice") for url in urls * 2] == [200, 200, 200, 503]
        assert await set_level(urls[0], "bob") == 200
