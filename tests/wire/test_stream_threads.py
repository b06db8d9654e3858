"""Plain functions and generators run on threads: which one, and who waits for whom."""

import asyncio
import contextlib
import contextvars
import io
import sqlite3
import threading

import pytest
from support.messages import call, text_of
from support.tools import client_for, result_of

from simple_mcp import Context, SimpleMCP, Text, Transport
from simple_mcp.testing import Client

ROWS = 50_000
QUERY = f"with n(i) as (select 0 union all select i + 1 from n limit {ROWS}) select i from n"
CSV = "".join(f"{number},{'.' * 20}\n" for number in range(ROWS))


def rows(connection, closed):
    with contextlib.closing(connection):
        try:
            for (number,) in connection.execute(QUERY):
                yield f"{number},{'.' * 20}\n"
        finally:
            closed(connection.execute("select 'usable'").fetchone()[0])


def exporters(closed):
    def generator():
        yield from rows(sqlite3.connect(":memory:"), closed)

    def returned():
        return rows(sqlite3.connect(":memory:"), closed)

    def wrapped():
        return Text(returned())

    return {"generator": generator, "returned": returned, "wrapped": wrapped}


@pytest.mark.parametrize("finish", [True, False])
@pytest.mark.parametrize("kind", ["generator", "returned", "wrapped"])
async def test_a_generator_stays_on_one_thread_to_its_cleanup(kind, finish):
    loop = asyncio.get_running_loop()
    closed = loop.create_future()
    fn = exporters(lambda word: loop.call_soon_threadsafe(closed.set_result, word))[kind]

    def other():
        return "other"

    async with Client(SimpleMCP(tools=[fn, other])) as client:
        async with client.stream("tools/call", {"name": kind}) as result:
            chunks = aiter(result["content"][0]["text"])
            received = await anext(chunks)
            await asyncio.gather(*(client.call_tool("other") for _ in range(4)))
            if finish:
                assert received + "".join([chunk async for chunk in chunks]) == CSV
        assert await asyncio.wait_for(closed, 10) == "usable"


async def test_two_streams_of_one_function_can_be_read_in_any_order():
    def tool():
        return [Text(rows(sqlite3.connect(":memory:"), str)) for _ in range(2)]

    async with client_for(tool) as client, client.stream("tools/call", {"name": "tool"}) as result:
        first, second = (block["text"] for block in result["content"])
        chunks = aiter(first)
        head = await anext(chunks)
        assert await asyncio.wait_for(second.read(), 10) == CSV
        assert head + "".join([chunk async for chunk in chunks]) == CSV


async def test_stalled_readers_starve_no_plain_function():
    def endless():
        while True:
            yield "a" * 100_000

    def quick():
        return "done"

    async with (
        Client(SimpleMCP(tools=[endless, quick])) as client,
        contextlib.AsyncExitStack() as stalled,
    ):
        for _ in range(64):
            await stalled.enter_async_context(client.stream("tools/call", {"name": "endless"}))
        assert text_of(await client.call_tool("quick")) == "done"


async def test_plain_functions_can_wait_for_each_other():
    barrier = threading.Barrier(50, timeout=30)

    def meet():
        return barrier.wait()

    requests = [call("meet", id=number) for number in range(barrier.parties)]
    replies = [reply async for reply in Transport(SimpleMCP(tools=[meet])).stream(requests)]
    places = sorted(reply["result"]["structuredContent"]["result"] for reply in replies)
    assert places == list(range(barrier.parties))


async def test_context_variables_reach_threads_and_last_through_a_generator():
    tenant = contextvars.ContextVar("tenant")

    async def middleware(ctx, call_next):
        tenant.set("a")
        return await call_next(ctx)

    def plain():
        return tenant.get()

    def steps():
        yield tenant.get()
        token = tenant.set("b")
        yield "." * 500_000
        yield tenant.get()
        tenant.reset(token)

    async with Client(SimpleMCP(tools=[plain, steps], middleware=[middleware])) as client:
        assert text_of(await client.call_tool("plain")) == "a"
        assert text_of(await client.call_tool("steps")).replace(".", "") == "ab"


async def test_what_a_cancelled_function_opens_afterwards_is_closed():
    loop = asyncio.get_running_loop()
    running, closed, cancelled = asyncio.Event(), asyncio.Event(), threading.Event()

    class File(io.BytesIO):
        def close(self):
            super().close()
            loop.call_soon_threadsafe(closed.set)

    file = File()

    def tool():
        loop.call_soon_threadsafe(running.set)
        cancelled.wait(30)
        return file

    async with client_for(tool) as client:
        calling = asyncio.create_task(client.call_tool("tool"))
        await running.wait()
        calling.cancel()
        await asyncio.wait([calling])
        await client.list_tools()
        cancelled.set()
        await asyncio.wait_for(closed.wait(), 10)


async def test_a_plain_function_can_send_a_file_while_it_runs():
    def tool(ctx: Context):
        ctx.wait(ctx.info(Text(io.StringIO("log"))))

    async with client_for(tool) as client:
        await asyncio.wait_for(client.call_tool("tool"), 10)
    assert client.notifications[0]["params"]["data"] == "log"


async def test_a_plain_function_can_run_a_server_of_its_own():
    def inner():
        yield "inner"

    def outer():
        return text_of(asyncio.run(result_of(inner)))

    assert text_of(await asyncio.wait_for(result_of(outer), 10)) == "inner"


async def test_a_plain_function_can_wait_for_its_own_stream():
    def tool(ctx: Context):
        return ctx.wait(Text(str(number) for number in range(3)).read())

    assert text_of(await asyncio.wait_for(result_of(tool), 10)) == "012"
