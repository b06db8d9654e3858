"""Scopes where they meet task groups, threads, other calls and the end of the process."""

import asyncio
import json
import threading

import anyio
import httpx
import pytest
import sqlalchemy
from sqlalchemy.orm import sessionmaker
from support import pooled_server
from support.lines import python_line, soon
from support.messages import HANDSHAKE, call, connect, headers_for, text_of
from support.servers import serve
from support.sockets import dial, post

from simple_mcp import Context, Depends, HttpTransport, SimpleMCP, Tool, ToolError
from simple_mcp.testing import Client


class Transaction:
    """A scope whose end takes a turn of the loop, and can be awaited."""

    def __init__(self):
        self.endings = asyncio.Queue()

    async def __call__(self, ctx: Context):
        ending = None
        try:
            yield
        except BaseException as error:
            ending = error
            raise
        finally:
            await asyncio.sleep(0)
            self.endings.put_nowait(ending)

    async def ending(self):
        return await soon(self.endings.get())


async def passing(ctx, call_next):
    return await call_next(ctx)


@pytest.mark.parametrize("middleware", [[], [passing]], ids=["", "call_next"])
async def test_a_stream_never_begins_for_a_handshake_client_that_has_left(middleware):
    transaction, began, left = Transaction(), asyncio.Event(), asyncio.Event()

    async def export(db=Depends(transaction)):
        began.set()
        await left.wait()
        while True:
            yield "x" * 1000

    transport = HttpTransport(SimpleMCP(tools=[export], middleware=middleware))

    async def app(scope, receive, send):
        async def noticing():
            if (event := await receive())["type"] == "http.disconnect":
                left.set()
            return event

        await transport(scope, noticing, send)

    async with serve(app) as url:
        async with dial(url, post(url, call("export", version=HANDSHAKE))):
            await began.wait()
        assert isinstance(await transaction.ending(), asyncio.CancelledError)


@pytest.mark.parametrize("make_group", [asyncio.TaskGroup, anyio.create_task_group])
@pytest.mark.parametrize(
    ("how", "seen"), [("ask", "InputRequired"), ("hang", "Overtime"), ("fail", "ToolError")]
)
async def test_a_task_group_in_one_scope_changes_nothing_for_the_next(
    make_group, how, seen, caplog
):
    transaction = Transaction()

    async def group():
        async with make_group():
            yield

    async def tool(ctx: Context, db=Depends(transaction), tasks=Depends(group)):
        if how == "fail":
            raise ToolError("No")
        await (ctx.elicit("Sure?") if how == "ask" else asyncio.Future())

    server = SimpleMCP(tools=[Tool(tool, timeout=0.1 if how == "hang" else 60)])
    async with Client(server, answers=[{"action": "accept"}]) as client:
        await client.call_tool("tool")
        assert type(await transaction.ending()).__name__ == seen
    assert not caplog.records


async def test_a_handled_failure_of_a_task_group_does_not_disguise_a_time_out():
    transaction = Transaction()

    async def mirror():
        await asyncio.sleep(0)
        raise OSError

    async def fetch(db=Depends(transaction)):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(mirror())
        except* OSError:
            pass
        await asyncio.Future()

    async with Client(SimpleMCP(tools=[Tool(fetch, timeout=0.1)])) as client:
        await client.call_tool("fetch")
        assert isinstance(await transaction.ending(), TimeoutError)


async def test_a_generator_hears_its_own_task_group_while_its_reader_is_behind():
    transaction, unread = Transaction(), asyncio.Event()

    async def watchdog():
        await unread.wait()
        raise ToolError("The upstream went away")

    async def export(db=Depends(transaction)):
        async with asyncio.TaskGroup() as group:
            group.create_task(watchdog())
            while True:
                yield "x" * 1_000_000  # Each fills a batch, so it only ever waits outside.

    async with (
        serve(HttpTransport(SimpleMCP(tools=[export]))) as url,
        connect(url) as peer,
        peer.stream(call("export")) as response,
    ):
        unread.set()
        result = json.loads(await response.aread())["result"]
    assert result["content"][-1]["text"] == "The upstream went away"


async def test_a_sync_scope_can_use_the_context_as_it_rolls_back():
    late, closed = threading.Event(), threading.Event()

    def connection(ctx: Context):
        try:
            yield
        finally:
            ctx.wait(ctx.debug("Giving the connection back"))
            closed.set()

    def slow(db=Depends(connection)):
        late.wait(10)

    async with Client(SimpleMCP(tools=[Tool(slow, timeout=0.05)])) as client:
        await client.call_tool("slow")
        late.set()
        assert await asyncio.to_thread(closed.wait, 10)


async def test_an_outer_scope_outlasts_a_call_next_that_middleware_has_left_running():
    events, began, given_up = [], threading.Event(), threading.Event()

    async def transaction(ctx):
        yield
        events.append("commit")

    async def impatient(ctx, call_next):
        ctx.task = asyncio.create_task(call_next(ctx))
        await asyncio.to_thread(began.wait, 10)
        asyncio.get_running_loop().call_soon(given_up.set)
        return {"content": [{"type": "text", "text": "Too slow"}]}

    def query():
        began.set()
        given_up.wait(10)
        events.append("returned")

    async with Client(SimpleMCP(tools=[query], middleware=[transaction, impatient])) as client:
        assert text_of(await client.call_tool("query")) == "Too slow"
    assert events == ["returned", "commit"]


def test_a_loop_that_ends_does_not_wait_for_a_plain_function():
    began, release, returned = threading.Event(), threading.Event(), threading.Event()

    def query():
        began.set()
        release.wait(10)
        returned.set()

    async def host():
        transport = httpx.ASGITransport(HttpTransport(SimpleMCP(tools=[query])))
        http = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        host.task = asyncio.create_task(
            http.post("/", json=call("query"), headers=headers_for(call("query")))
        )
        await asyncio.to_thread(began.wait, 10)

    asyncio.run(host())
    assert not returned.is_set()
    release.set()


async def test_a_library_factory_is_entered_and_a_shared_client_is_not():
    engine, sessions = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.QueuePool), []

    class Services:
        http = httpx.AsyncClient()

        def client(self):
            return self.http

    new_session, services = sessionmaker(engine), Services()

    def query(
        session=Depends(new_session),
        connection=Depends(engine.connect),
        own=Depends(httpx.AsyncClient),
        shared=Depends(services.client),
    ):
        sessions.extend([session, connection, own])  # So that no collector gives them back.
        session.execute(sqlalchemy.text("SELECT 1"))
        return engine.pool.checkedout()

    async with Client(SimpleMCP(tools=[query])) as client:
        assert (await client.call_tool("query"))["structuredContent"] == {"result": 2}
    assert (engine.pool.checkedout(), sessions[2].is_closed) == (0, True)
    assert not Services.http.is_closed
    engine.dispose()


async def test_progress_does_not_wait_for_a_stream_that_waits_for_its_connection():
    async with python_line(pooled_server.__file__) as line:
        await line.send(line.tool_call("export"))
        await line.process.stdout.readexactly(1000)
        await line.send(line.tool_call("update", meta={"progressToken": 1}))
        assert b'end"' in await line.raw_line()
        assert (await line.receive())["method"] == "notifications/progress"
        assert "result" in await line.receive()


async def test_the_end_of_input_waits_for_the_rollback_of_a_call_that_timed_out():
    async with python_line(pooled_server.__file__) as line:
        await line.call("hang")
        line.process.stdin.close()
        assert "rolled back" in (await line.ending())[2]
