"""`Depends`, middleware that yields, time-outs and `Context`, as an author meets them."""

import asyncio
import sqlite3
import tempfile
import threading
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
from support.lines import soon
from support.messages import ERAS, text_of
from support.tools import client_for, entry_of, error_of, result_of

from simple_mcp import Context, Depends, InputRequired, Limits, MCPError, SimpleMCP, Text, ToolError
from simple_mcp.testing import Client

steps = []


@pytest.fixture(autouse=True)
def no_steps():
    steps.clear()


def generator():
    steps.append("open")
    yield "value"
    steps.append("close")


async def async_generator():
    for value in generator():
        yield value


class Manager:
    def __enter__(self):
        steps.append("open")
        return "value"

    def __exit__(self, *why):
        steps.append("close")


class AsyncManager:
    async def __aenter__(self):
        return Manager().__enter__()

    async def __aexit__(self, *why):
        Manager().__exit__()


def promised() -> AbstractContextManager[str]:
    return Manager()


async def awaited():
    return contextmanager(generator)()


class CallableObject:
    def __call__(self):
        yield from generator()


SCOPES = [
    generator,
    async_generator,
    contextmanager(generator),
    asynccontextmanager(async_generator),
    Manager,
    AsyncManager,
    promised,
    awaited,
    lambda: asynccontextmanager(async_generator)(),
    partial(generator),
    CallableObject(),
]


@pytest.mark.parametrize("fn", SCOPES)
async def test_every_kind_of_scope_is_open_around_the_handler(fn):
    def tool(given: Annotated[str, Depends(fn)]):
        steps.append(given)

    assert await result_of(tool) == {"content": []}
    assert steps == ["open", "value", "close"]


async def test_a_value_that_could_be_entered_or_awaited_is_given_as_it_is():
    class Pool(Manager):
        def __await__(self):
            raise AssertionError

    shared = Pool()

    async def tool(pool=Depends(lambda: shared)):
        return str(pool is shared)

    assert (text_of(await result_of(tool)), steps) == ("True", [])


@pytest.mark.parametrize("options", [{}, {"input_schema": {"type": "object"}}])
async def test_no_caller_sees_or_sets_a_dependency(options):
    def tool(tenant: "NotImported" = Depends(lambda: "acme"), **extras: str):  # noqa: F821
        return tenant

    assert "tenant" not in str(await entry_of(tool, **options))
    assert text_of(await result_of(tool, {"other": "a"}, **options)) == "acme"
    assert "tenant" in await error_of(tool, {"tenant": "globex"}, **options)


async def test_resources_prompts_and_completions_take_dependencies():
    server, Value = SimpleMCP(), Annotated[str, Depends(generator)]

    @server.resource("x://{name}")
    @server.prompt
    def both(name: str, given: Value):
        return name + given

    @server.completion
    def complete(given: Value):
        return [given]

    ref = {"ref": {"type": "ref/prompt", "name": "both"}, "argument": {"name": "name"}}
    async with Client(server) as client:
        assert (await client.read_resource("x://a"))["contents"][0]["text"] == "avalue"
        assert "avalue" in str(await client.get_prompt("both", {"name": "a"}))
        assert [one["name"] for one in (await client.list_prompts())[0]["arguments"]] == ["name"]
        assert (await client.request("completion/complete", ref))["completion"]["values"] == [
            "value"
        ]
    assert steps == ["open", "close"] * 3


async def test_it_runs_once_for_all_that_ask_for_it_and_not_for_bad_arguments():
    def derived(ctx, given=Depends(generator)):
        return f"{ctx.method} {given}"

    async def middleware(context, given=Depends(generator)):
        yield

    async def around(ctx, call_next):
        return await call_next(ctx)

    def tool(count: int, first=Depends(generator), second=Depends(derived)):
        return f"{first} {second}"

    async with Client(SimpleMCP(tools=[tool], middleware=[middleware, around])) as client:
        assert text_of(await client.call_tool("tool", {"count": 1})) == "value tools/call value"
    assert "count" in await error_of(tool)
    assert steps == ["open", "close"]


def test_mistakes_are_named_at_registration():
    with pytest.raises(TypeError, match="only a Context and other Depends, not year"):
        Depends(lambda year: year)
    with pytest.raises(TypeError, match="Expected a function"):
        Depends(threading.Lock())
    with pytest.raises(TypeError, match="either yields, or takes"):
        SimpleMCP(middleware=[lambda ctx: None])
    with pytest.raises(ValueError, match="timeout"):
        SimpleMCP().tool(generator, timeout=0)


@pytest.mark.parametrize("shape", ["plain", "generator", "returned", "async"])
@pytest.mark.parametrize("middleware", [[], [lambda ctx, call_next: call_next(ctx)]])
async def test_sqlite_stays_on_one_thread(shape, middleware):
    def database():
        with closing(sqlite3.connect(":memory:")) as db:
            yield db
            steps.append(db.execute("select 'usable'").fetchone()[0])

    Database = Annotated[sqlite3.Connection, Depends(database)]
    query = "with n(i) as (select 1 union all select i + 1 from n limit 30000) select i from n"

    def generator(db: Database):
        for _ in db.execute(query):
            yield "x" * 20

    def plain(db: Database):
        return "".join(generator(db))

    def returned(db: Database):
        return Text(generator(db))

    async def awaiting(db: Database):
        return Text(generator(db))

    tool = {"plain": plain, "generator": generator, "returned": returned, "async": awaiting}[shape]
    async with Client(SimpleMCP(tools=[tool], middleware=middleware)) as client:
        results = await asyncio.gather(*(client.call_tool(tool.__name__) for _ in range(4)))
    assert {text_of(result) for result in results} == {"x" * 600_000}
    assert steps == ["usable"] * 4


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize("ending", ["raises", "swallows", "fails"])
async def test_an_open_question_rolls_every_scope_back(version, ending):
    async def transaction():
        try:
            yield
        except InputRequired:
            steps.append("rollback")
            raise
        steps.append("commit")

    async def watch(ctx, call_next):
        try:
            return await call_next(ctx)
        except InputRequired:
            steps.append("asked")
            return {"content": []}

    async def tool(ctx: Context, db=Depends(transaction)):
        try:
            return (await ctx.elicit("Sure?")).action
        except BaseException:
            if ending == "raises":
                raise
            return "too early" if ending == "swallows" else 1 / 0

    server = SimpleMCP(tools=[tool], middleware=[watch])
    async with Client(server, protocol_version=version, answers=[{"action": "accept"}]) as client:
        assert text_of(await client.call_tool("tool")) == "accept"
    assert steps == ["rollback", "asked", "commit"]


async def test_a_dependency_may_ask():
    async def confirmed(ctx: Context):
        return (await ctx.elicit("Sure?")).action

    def tool(action=Depends(confirmed)):
        return action

    async with Client(SimpleMCP(tools=[tool]), answers=[{"action": "decline"}]) as client:
        assert text_of(await client.call_tool("tool")) == "decline"


async def test_a_result_that_cannot_be_sent_is_not_committed():
    def tool(given=Depends(generator)):
        return "x" * 1000

    assert "Limits.result_size" in await error_of(tool, limits=Limits(result_size=999))
    assert steps == ["open"]


async def test_a_cancellation_does_not_interrupt_a_commit():
    committing, go_on = asyncio.Event(), asyncio.Event()

    async def transaction():
        yield
        committing.set()
        await go_on.wait()
        steps.append("committed")

    async with client_for(lambda db=Depends(transaction): "done") as client:
        calling = asyncio.create_task(client.call_tool("tool"))
        await committing.wait()
        calling.cancel()
        await client.list_tools()
        go_on.set()
    assert steps == ["committed"]


async def test_a_scope_may_set_a_deadline_of_its_own():
    async def deadline():
        try:
            async with asyncio.timeout(0.01):
                yield
        except TimeoutError:
            raise ToolError("Too slow") from None

    async def tool(limit=Depends(deadline)):
        yield "a"
        await asyncio.Future()

    assert await error_of(tool) == "Too slow"


async def test_call_time_covers_all_but_listeners_and_those_with_a_time_out_of_their_own():
    server, heard = SimpleMCP(limits=Limits(call_time=0.02)), asyncio.Queue()

    @server.tool(name="patient", timeout=30)
    @server.tool
    @server.prompt
    async def nap(seconds: float = 30):
        await asyncio.sleep(seconds)

    async with Client(server, on_notification=heard.put_nowait) as client:
        wanted = {"notifications": {"toolsListChanged": True}}
        listening = asyncio.create_task(client.request("subscriptions/listen", wanted))
        assert "0.02 s (Limits.call_time)" in text_of(await client.call_tool("nap"))
        with pytest.raises(MCPError, match=r"Limits\.call_time") as caught:
            await client.get_prompt("nap")
        assert caught.value.code == -32603
        assert not (await client.call_tool("patient", {"seconds": 0.05})).get("isError")
        assert not listening.done()
        listening.cancel()


async def test_a_spool_is_bounded_and_its_error_names_the_way_out():
    def export(chunks: int):
        yield from ["x" * 100_000] * chunks

    async def around(ctx, call_next):
        return await call_next(ctx)

    server = SimpleMCP(tools=[export], middleware=[around], limits=Limits(spool_size=2_000_000))
    async with Client(server) as client:
        for _ in range(2):
            assert len(text_of(await client.call_tool("export", {"chunks": 20}))) == 2_000_000
            refusal = text_of(await client.call_tool("export", {"chunks": 10**6}))
            assert "Limits.spool_size" in refusal and "Middleware that yields" in refusal


async def test_under_call_next_a_path_is_opened_before_its_folder_goes_and_needs_no_spool():
    def export(folder=Depends(tempfile.TemporaryDirectory)):
        Path(folder, "a").write_text("a" * 1000)
        return [Text(Path(folder, "a")), Text("b" * 500_000)]

    async def around(ctx, call_next):
        return await call_next(ctx)

    server = SimpleMCP(tools=[export], middleware=[around] * 2, limits=Limits(spool_size=1))
    async with Client(server) as client:
        assert text_of(await client.call_tool("export")) == "a" * 1000 + "b" * 500_000


async def test_middleware_may_call_next_again_after_a_stream_has_failed():
    def flaky(given=Depends(generator)):
        yield "a" * 2_000_000
        if steps.count("open") == 1:
            raise OSError

    async def retry(ctx, call_next):
        try:
            return await call_next(ctx)
        except OSError:
            return await asyncio.wait_for(call_next(ctx), 30)

    async with Client(SimpleMCP(tools=[flaky], middleware=[retry])) as client:
        assert text_of(await client.call_tool("flaky")) == "a" * 2_000_000
    assert steps == ["open", "open", "close"]


DOCUMENTED = """client_capabilities client_info debug elicit elicit_url error headers info lifespan
    list_roots log meta method params protocol_version report_progress request_id sample session_id
    state user wait warning"""


async def test_a_context_shows_only_its_documented_names_and_keeps_a_users_own():
    async def scribble(ctx):
        steps.extend(name for name in dir(ctx) if not name.startswith("_"))
        for name in ("task", "link", "cancelled", "scope", "sources", "peer", "tenant"):
            setattr(ctx, name, "mine")
        ctx.params = ctx.params | {"arguments": {"word": "changed"}}
        with pytest.raises(AttributeError):
            ctx.request_id = "other"
        yield

    def tool(ctx: Context[None], word: str):
        yield f"{ctx.tenant} {word}"

    async with Client(SimpleMCP(tools=[tool], middleware=[scribble])) as client:
        assert text_of(await soon(client.call_tool("tool"))) == "mine changed"
    assert steps == DOCUMENTED.split()


@pytest.mark.parametrize("times", [0, 2])
async def test_a_dependency_that_does_not_yield_once_is_named_and_fails_its_call(times, caplog):
    server, closed = SimpleMCP(), []

    async def stutter():
        try:
            for _ in range(times):
                yield
        finally:
            closed.append(True)

    @server.tool
    async def work(nothing=Depends(stutter)):
        return "done"

    async with Client(server) as client:
        assert (await client.request("tools/call", {"name": "work"}))["isError"]
    assert closed == [True]
    assert "stutter must yield once" in caplog.text
