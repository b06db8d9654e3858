"""Tasks on a Redis that is down, forgetful or full, guarded, or one of several."""

import asyncio
import json
import re
import signal

import pytest
from support.lines import soon
from support.listeners import accept, eventually
from support.messages import text_of
from support.programs import ROOT
from support.tasks import quick_to_leave, refusal, start, until, until_unknown
from support.topologies import running_redis_cluster, running_sentinel

from simple_mcp import Context, Limits, MCPError, SimpleMCP, User
from simple_mcp.extensions import Task, Tasks
from simple_mcp.testing import Client

KEYS = "simple-mcp:1:0:tasks:shop:"
MANUAL = (ROOT / "docs" / "nodes.md").read_text()
ACL = re.search(r"^ACL SETUSER mcp .*", MANUAL, re.M)[0]
CLUSTER_ACL = ACL.replace("simple-mcp", "{simple-mcp}") + " " + re.search(r"`(\+cl.*)`", MANUAL)[1]


class Shop:
    """Nodes whose tool writes half of its result, waits for `gate`, and writes the rest."""

    def __init__(self, bus):
        self.bus, self.gate, self.runs = bus, asyncio.Event(), asyncio.Queue()

    def client(self, user=None, *, ttl=3600, retries=0, **tasks):
        limits = Limits(shutdown_grace=0.01)
        server = SimpleMCP("shop", bus=self.bus, extensions=[Tasks(**tasks)], limits=limits)
        server.tool(self.job, task=Task(ttl=ttl, retries=retries))
        server.tool(lambda: "Hello", name="hello")
        return Client(server, user=user, answers=lambda question: accept(True))

    async def job(self, ctx: Context, size: int = 2, held: bool = False, asks: bool = False):
        if asks:
            await ctx.elicit("Go on?", bool)
        yield "x" * (size // 2)
        if held:
            self.runs.put_nowait(1)
            await ctx.report_progress(1)
            await self.gate.wait()
        yield "x" * (size // 2)

    async def held(self, client, **arguments):
        named = await start(client, held=True, **arguments)
        await soon(self.runs.get())
        await until(client, named, statusMessage="1")
        return named

    async def exercise(self, client):
        """Use all that tasks ask of Redis."""
        result = await client.call_tool("job", {"size": 600_000, "asks": True})
        assert len(text_of(result)) == 600_000
        await client.request("tasks/cancel", await self.held(client))
        async with self.client(concurrency=0) as other:
            assert text_of(await other.call_tool("job")) == "xx"


@pytest.fixture
def shop(redis, admin, monkeypatch):
    quick_to_leave(admin, monkeypatch)
    return Shop(redis.url)


async def answers(client, named):
    """Redis is back."""

    async def is_back():
        try:
            return await client.request("tasks/get", named)
        except MCPError as error:
            assert error.message == "The bus is unavailable"

    await eventually(is_back)


async def settled(admin):
    async def is_empty():
        return not admin.exists(KEYS + "queue") or not admin.xlen(KEYS + "queue")

    await eventually(is_empty)


async def test_an_outage_longer_than_the_lease_costs_a_running_task_nothing(shop, redis):
    async with shop.client(lease=1) as client, shop.client(lease=1, concurrency=0):
        named = await shop.held(client, size=1_200_000)
        redis.stop()
        for request in (
            start(client),
            *(client.request(f"tasks/{m}", named) for m in ("get", "cancel")),
        ):
            error = await refusal(request)
            assert (error.code, error.message) == (-32603, "The bus is unavailable")
        assert text_of(await client.call_tool("hello")) == "Hello"
        await asyncio.sleep(1.2)  # The length of the outage.
        redis.start()
        await answers(client, named)
        await asyncio.sleep(0.6)  # Each node has looked for abandoned tasks, twice.
        redis.stop()
        shop.gate.set()
        await asyncio.sleep(0.05)
        redis.start()
        await answers(client, named)
        task = await until(client, named, status="completed")
    assert len(text_of(task["result"])) == 1_200_000


async def test_a_node_starts_and_stops_while_redis_is_down(shop, redis):
    redis.stop()
    async with shop.client() as client:
        assert text_of(await client.call_tool("hello")) == "Hello"
        redis.start()
        await shop.held(client)
        redis.stop()


async def test_after_a_flush_tasks_are_unknown_and_stop_and_new_ones_run(shop, admin):
    async with shop.client(concurrency=1) as client:
        named = await shop.held(client)
        admin.flushall()
        await until_unknown(client, named)
        assert text_of(await soon(client.call_tool("job"))) == "xx"
        admin.flushall()  # This time under its read of the queue.
        assert text_of(await soon(client.call_tool("job"))) == "xx"


async def test_a_result_is_never_made_of_what_redis_has_forgotten(shop, admin):
    """As after a failover to a replica that was behind."""
    async with shop.client(lease=0.4) as client:
        named = await shop.held(client, size=2_000_000)
        key = f"{KEYS}task:{named['taskId']}"
        earlier = json.loads(admin.hget(key, "record"))
        admin.hset(key, "record", json.dumps(earlier | {"chunks": 1}))
        admin.hdel(key, *range(1, earlier["chunks"]))
        shop.gate.set()
        await until(client, named, status="failed")


async def test_an_entry_that_is_given_out_twice_does_not_run_twice(shop, admin):
    async with shop.client() as client:
        named = await shop.held(client)
        admin.xgroup_destroy(KEYS + "queue", "workers")
        await until(client, named, status="failed")
    assert shop.runs.empty()


async def test_a_full_redis_refuses_what_is_new_or_large_and_the_rest_ends_well(shop, admin):
    async with shop.client(lease=0.8, retries=1) as client:
        small, cancelled = await shop.held(client), await shop.held(client)
        large = await shop.held(client, size=400_000)
        admin.config_set("maxmemory", 1)
        assert "full (maxmemory)" in (await refusal(start(client))).message
        assert text_of(await client.call_tool("hello")) == "Hello"
        await client.request("tasks/cancel", cancelled)
        shop.gate.set()
        await until(client, small, status="completed")
        assert "full (maxmemory)" in (await until(client, large, status="failed"))["statusMessage"]
        admin.config_set("maxmemory", 0)
        assert text_of(await client.call_tool("job")) == "xx"
    assert shop.runs.empty()


async def test_the_counts_follow_what_is_stored_and_return_to_zero(shop, admin):
    def stored():
        keys = admin.keys(KEYS + "task:*")
        return len(keys), sum(admin.hstrlen(key, part) for key in keys for part in admin.hkeys(key))

    async with shop.client(User("ada"), ttl=0.5) as ada, shop.client(ttl=1.5) as anybody:
        await ada.call_tool("job", {"size": 600_000, "asks": True})
        await ada.request("tasks/cancel", last := await shop.held(ada, size=1_200_000))
        await start(anybody, asks=True)
        await until_unknown(ada, last)
        await anybody.call_tool("job")
        await settled(admin)
        usage = admin.hgetall(KEYS + "usage")
        assert (int(usage["count"]), int(usage["size"])) == stored()
        assert not [field for field in usage if "ada" in field.split()]
        assert admin.xpending(KEYS + "queue", "workers")["pending"] == 0

    async def is_clear():
        return not admin.keys("*")

    await eventually(is_clear)


async def test_a_short_task_changes_redis_three_times(shop, admin):
    async with shop.client() as client:
        for _ in range(10):
            await client.call_tool("job")
    assert 30 <= admin.info("commandstats")["cmdstat_eval"]["calls"] < 40  # A slow one renews too.


async def test_what_a_worker_cannot_read_does_not_stop_it(shop, admin, caplog):
    async with shop.client(concurrency=0) as client:
        newer = await start(client)
    admin.hset(f"{KEYS}task:{newer['taskId']}", "record", '{"version":2}')
    admin.xadd(KEYS + "queue", {"0" * 32: 1})
    async with shop.client() as client:
        assert text_of(await client.call_tool("job")) == "xx"
    assert "A task could not be worked on" in caplog.text


async def test_the_manuals_acl_is_enough(shop, admin):
    admin.execute_command(*ACL.split())
    shop.bus = shop.bus.replace("//", "//mcp:PASSWORD@") + "/1"
    async with shop.client(lease=0.4) as client:
        await shop.exercise(client)

        async def has_looked():
            return "cmdstat_xautoclaim" in admin.info("commandstats")

        await eventually(has_looked)
    assert [entry for entry in admin.acl_log() if "client" not in entry["object"]] == []


@pytest.mark.parametrize("command", ["xreadgroup", "xgroup"])
async def test_a_worker_that_may_not_read_the_queue_says_why_and_tries_on(
    shop, admin, caplog, command
):
    async def has_warned():
        return command in caplog.text

    admin.execute_command(*ACL.split(), f"-{command}")
    shop.bus = shop.bus.replace("//", "//mcp:PASSWORD@")
    async with shop.client() as client:
        named = await start(client)
        await eventually(has_warned)
        admin.execute_command("ACL", "SETUSER", "mcp", f"+{command}")
        await until(client, named, status="completed")


async def test_on_sentinel_a_running_task_outlasts_a_failover():
    with running_sentinel() as redis:
        async with (shop := Shop(redis.url)).client() as client:
            await shop.exercise(client)
            named = await shop.held(client, size=1_200_000)
            redis.primary.admin.set("replicated", 1)
            redis.replica.wait_until(lambda: redis.replica.admin.get("replicated"))
            redis.sentinel.admin.sentinel_failover("shop")
            redis.primary.stop(signal.SIGKILL)
            await answers(client, named)
            shop.gate.set()
            assert (
                len(text_of((await until(client, named, status="completed"))["result"]))
                == 1_200_000
            )
            assert text_of(await client.call_tool("job")) == "xx"


async def test_on_a_cluster_under_the_manuals_acl(caplog):
    with running_redis_cluster() as cluster:
        for server in cluster.servers:
            server.admin.execute_command(*CLUSTER_ACL.split())
        shop = Shop(f"redis+cluster://mcp:PASSWORD@{cluster.servers[0].host}")
        async with shop.client(lease=0.8) as client:
            await shop.exercise(client)
    assert not caplog.text
