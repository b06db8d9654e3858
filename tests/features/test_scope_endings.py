"""However and whenever a call ends, all that it opened closes once, in order, and nothing stays."""

import asyncio
import contextlib
import gc
import os
import random
import threading
import weakref

import pytest
from support import ledger
from support.lines import soon
from support.listeners import eventually
from support.messages import call, connect, text_of
from support.servers import serve
from support.ways import IN_PROCESS

from simple_mcp import Context, Depends, HttpTransport, SimpleMCP, ToolError, Transport
from simple_mcp.testing import Client
from simple_mcp.wire import threads

HANDLERS = ["awaiting", "plain", "async_generator", "generator"]
ENDINGS = ["success", "failure", "failed commit", "cancel", "time-out", "question"]
CALLS = 24


async def a_while(draw):
    """From no time at all, through a few turns of the loop, to some milliseconds."""
    for _ in range(draw.randrange(12)):
        await asyncio.sleep(0)
    if draw.random() < 0.6:
        await asyncio.sleep(draw.random() * 0.03)


async def one_call(way, draw, plan):
    """True if the client took it for a success."""
    ending, handler = plan["planned"], draw.choice(HANDLERS)
    name = f"timed_{handler}" if ending == "time-out" else handler
    calling = asyncio.create_task(
        way.request("tools/call", {"name": name, "_meta": {"plan": plan}})
    )
    try:
        if ending == "cancel":
            await a_while(draw)
            calling.cancel()
        await asyncio.wait([calling])
    finally:
        calling.cancel()
    result = {} if calling.cancelled() else calling.result().get("result", {})
    if "content" not in result or result.get("isError"):
        return False
    assert text_of(result) == ledger.CHUNK * plan["chunks"]
    return True


def plan_for(tag, draw):
    ending = draw.choice(ENDINGS)
    return {
        "tag": str(tag),
        "planned": ending,
        "chunks": draw.choice([1, 3, 15]),
        "ending": "fail" if ending == "failure" else None,
        "failing scope": draw.choice(["inner", "outer"]) if ending == "failed commit" else None,
        "asks": ending == "question",
    }


def check_page(page):
    """Each run opens outer and inner, closes its source at most once, and closes in reverse."""
    runs = " ".join(entry.partition(":")[0].replace(" ", "-") for entry in page)
    for run in runs.split("open-outer")[1:]:
        assert run.split() in (
            ["close-outer"],
            ["open-inner", "close-inner", "close-outer"],
            ["open-inner", "close-source", "close-inner", "close-outer"],
        ), page


def busy_threads():
    workers = [one for one in threading.enumerate() if isinstance(one, threads.Worker)]
    return set(workers) - set(threads._idle)


@pytest.mark.parametrize("way", IN_PROCESS)
@pytest.mark.parametrize("form", ledger.FORMS)
@pytest.mark.parametrize("shut_down", [False, True], ids=["", "shutdown"])
async def test_calls_that_end_at_random_points(way, form, shut_down):
    draw = random.Random(f"{way} {form} {shut_down} {os.environ.get('SEED', 0)}")
    server = ledger.build(form, timeout=draw.uniform(0.001, 0.03), calls=CALLS * 2)
    plans, busy_before = [plan_for(tag, draw) for tag in range(CALLS)], busy_threads()
    async with IN_PROCESS[way](server) as client:
        calls = [
            asyncio.create_task(one_call(client, random.Random(draw.random()), plan))
            for plan in plans
        ]
        await (a_while(draw) if shut_down else soon(asyncio.wait(calls)))
    for task in calls:
        task.cancel()
    outcomes = await asyncio.gather(*calls, return_exceptions=shut_down)

    async def nothing_is_left():
        quotas = server.dispatcher.quotas
        return not (quotas.calls.used or quotas.spool_size.used or busy_threads() - busy_before)

    await eventually(nothing_is_left)
    for plan, succeeded in zip(plans, outcomes, strict=True):
        page = server.ledger.pages[plan["tag"]]
        check_page(page)
        if succeeded is True:
            assert page[-2:] == ["close inner: ok", "close outer: ok"]
            assert plan["planned"] not in ("failure", "failed commit")
        elif not shut_down:
            assert plan["planned"] != "success", page
    holders = [call("entries", {"tag": "", "until": "go"}, id=n) for n in range(CALLS * 2 - 1)]
    async with contextlib.aclosing(
        Transport(server).stream([*holders, call("release", {"tag": ""}, id="last")])
    ) as replies:
        reply = await soon(anext(replies))
    assert (reply["id"], reply["result"]["content"]) == ("last", [])


class Heavy:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def passing(ctx, call_next):
    return await call_next(ctx)


@pytest.mark.parametrize("middleware", [[], [passing]], ids=["", "call_next"])
@pytest.mark.parametrize("error", [ToolError, KeyError])
@pytest.mark.parametrize("shape", ["awaiting", "plain", "async_generator", "generator"])
async def test_a_failed_call_frees_its_locals_at_once(
    no_collector, monkeypatch, shape, error, middleware
):
    monkeypatch.setattr("logging.Logger.isEnabledFor", lambda *_: False)  # pytest keeps records.
    alive = weakref.WeakSet()

    def scope():
        yield

    def plain(ctx: Context, scoped=Depends(scope)):
        alive.add(heavy := Heavy())
        ctx.params["kept"] = heavy
        try:
            raise OSError
        except OSError as cause:
            raise error("No") from cause

    async def awaiting(ctx: Context):
        plain(ctx)

    def generator(ctx: Context):
        yield "a" * 2_000_000
        plain(ctx)

    async def async_generator(ctx: Context, scoped=Depends(scope)):
        yield "a" * 2_000_000
        plain(ctx)

    server = SimpleMCP(tools=[awaiting, plain, generator, async_generator], middleware=middleware)
    async with serve(HttpTransport(server)) as url, connect(url) as peer, Client(server) as client:
        for _ in range(3):
            assert (await peer.call(shape))["isError"]
            assert (await client.call_tool(shape))["isError"]

        async def all_are_freed():  # A thread lets go of its job a moment after it has reported.
            return not alive

        await eventually(all_are_freed)
