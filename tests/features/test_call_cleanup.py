"""What a call leaves behind when it fails, is stuck, or shares a stream with another."""

import asyncio
import gc
import os
import re
import sys
import weakref

import pytest
from support.lines import cancelled, line_of, soon, stdio_line
from support.listeners import FORMS, eventually
from support.messages import ERAS, HANDSHAKE, call, connect, initialize, text_of
from support.programs import ROOT
from support.servers import serve
from support.tools import INTERNAL, client_for, error_of
from support.workbench import build

from simple_mcp import (
    Context,
    Depends,
    HttpTransport,
    Limits,
    SimpleMCP,
    Text,
    ToolError,
    Transport,
)
from simple_mcp.testing import Client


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


@pytest.mark.parametrize("tool", ["wait", "stuck"])
async def test_cancellations_and_the_end_of_input_are_heard_behind_many_stuck_calls(tool):
    arguments = {"name": "x" * 1000} if tool == "wait" else {}
    async with stdio_line(shutdown_grace=600) as line:
        calls = [call(tool, arguments, id=n, meta={"pad": "x" * 1000}) for n in range(400)]
        await line.send(b"".join(map(line_of, [*calls, *map(cancelled, range(400))])))
        assert text_of(await line.call("echo")) == "hi"
        line.process.stdin.close()
        assert await line.ending() == (0, b"", "")


async def test_past_the_queue_a_call_is_refused_and_the_rest_are_served():
    server = build(calls_per_connection=2, queued_calls=10)
    requests = [call("wait", {"name": "x"}, id=n) for n in range(13)]
    replies = Transport(server).stream(requests)
    refusal = await soon(anext(replies))
    assert (refusal["id"], "Limits.queued_calls" in refusal["error"]["message"]) == (12, True)
    server.marks["x"].set()
    assert sorted([reply["id"] async for reply in replies if "result" in reply]) == [*range(12)]


@pytest.mark.parametrize("opened", [False, True])
async def test_a_file_that_is_truncated_while_it_streams_is_an_error(tmp_path, opened):
    (path := tmp_path / "log").write_text("a" * 5_000_000)
    async with (
        client_for(lambda: Text(path.open() if opened else path)) as client,
        client.stream("tools/call", {"name": "tool"}) as result,
    ):
        with pytest.raises(ToolError, match="shrank"):
            async for _ in result["content"][0]["text"]:
                os.truncate(path, 1000)


async def test_of_two_calls_that_return_one_stream_only_the_second_fails():
    shared = Text(iter(["a" * 400_000] * 10))
    async with (
        client_for(lambda: shared) as client,
        client.stream("tools/call", {"name": "tool"}) as first,
    ):
        pieces = aiter(first["content"][0]["text"])
        head = await anext(pieces)
        assert text_of(await client.call_tool("tool")) == INTERNAL
        assert head + "".join([piece async for piece in pieces]) == "a" * 4_000_000


async def test_a_lazy_stream_may_draw_on_another_after_it_is_handed_over():
    async def shout():
        quiet = Text(iter("abc"))
        return Text(piece.upper() async for piece in quiet)

    [reply] = [one async for one in Transport(SimpleMCP(tools=[shout])).stream([call("shout")])]
    assert await reply["result"]["content"][0]["text"].read() == "ABC"


async def test_the_manuals_child_process_ends_with_its_call():
    page = (ROOT / "docs" / "streaming.md").read_text()
    recipe = "@server.tool\n" + re.search(r"async def build_log.*?\n\n\n", page, re.S)[0]
    endless = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    server = SimpleMCP()
    names = {"server": server, "asyncio": asyncio, "sys": sys, "PIPE": -1, "ToolError": ToolError}
    recipe = "from collections.abc import AsyncIterator\n" + recipe
    exec(recipe.replace("print('compiling'); raise SystemExit(3)", endless), names)
    async with (
        Client(server) as client,
        client.stream("tools/call", {"name": "build_log"}) as result,
    ):
        pid = int(await anext(aiter(result["content"][0]["resource"]["blob"])))
        os.kill(pid, 0)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("version", ERAS)
async def test_an_unknown_log_level_is_always_the_authors_error(version, caplog):
    async def tool(ctx: Context):
        await ctx.log("warn", "careful")

    request = call("tool", version=version)
    [reply] = [one async for one in Transport(SimpleMCP(tools=[tool])).stream([request])]
    assert text_of(reply["result"]) == await error_of(tool, version=version) == INTERNAL
    assert "not 'warn'" in caplog.text


@pytest.mark.parametrize("version", ERAS)
async def test_no_log_follows_the_reply(version):
    kept = []
    async with client_for(
        lambda ctx=Depends(lambda ctx: ctx): kept.append(ctx), version=version
    ) as c:
        await c.call_tool("tool")
        await kept[0].error("too late")
        await c.list_tools()
    assert c.notifications == []


async def test_a_question_that_times_out_is_withdrawn():
    async def ask(ctx: Context):
        await ctx.elicit("Sure?")

    async def requests():
        yield initialize(capabilities=FORMS)
        yield call("ask", version=HANDSHAKE)
        await asyncio.Future()

    server = SimpleMCP(tools=[ask], limits=Limits(question_timeout=0.01))
    replies = Transport(server).stream(requests())
    _, question, withdrawal, reply = [await soon(anext(replies)) for _ in range(4)]
    await replies.aclose()
    assert withdrawal["method"] == "notifications/cancelled"
    assert withdrawal["params"]["requestId"] == question["id"]
    assert "Limits.question_timeout" in text_of(reply["result"])
