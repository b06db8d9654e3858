"""`Transport.stream`: concurrency, backpressure, limits, and who closes a stream."""

import asyncio
import gc
import io
import itertools
from contextlib import aclosing

import pytest
from support.lines import cancelled, soon, stream_line
from support.messages import PREFIX, call, initialize, request, text_of
from support.workbench import build

from simple_mcp import Blob, Context, Limits, MCPError, SimpleMCP, ToolError, Transport, User


async def replies_to(server, requests, **options):
    return [reply async for reply in Transport(server).stream(requests, **options)]


async def settled(count):
    """The value of `count()` once the loop has nothing more to add to it."""
    before = None
    while before != (before := count()):
        for _ in range(50):
            await asyncio.sleep(0)
    return before


async def test_a_list_in_gives_replies_out_and_then_ends():
    replies = await replies_to(build(), [call("echo", {"text": str(n)}, id=n) for n in range(500)])
    assert {reply["id"]: text_of(reply["result"]) for reply in replies} == {
        n: str(n) for n in range(500)
    }


async def test_the_user_reaches_the_handler():
    def whoami(ctx: Context):
        return ctx.user.subject

    [reply] = await replies_to(SimpleMCP(tools=[whoami]), [call("whoami")], user=User("tenant"))
    assert text_of(reply["result"]) == "tenant"


async def test_no_more_than_the_limit_run_at_once():
    running, counts = set(), []

    async def work(ctx: Context):
        running.add(ctx.request_id)
        await asyncio.sleep(0)
        counts.append(len(running))
        running.remove(ctx.request_id)

    server = SimpleMCP(tools=[work], limits=Limits(calls_per_connection=3))
    assert len(await replies_to(server, [call("work", id=n) for n in range(20)])) == 20
    assert max(counts) == 3


async def test_a_consumer_that_stops_reading_stops_the_intake():
    taken = []
    requests = (taken.append(n) or call("echo", id=n) for n in itertools.count())
    async with aclosing(Transport(build(calls_per_connection=4)).stream(requests)) as replies:
        await anext(replies)
        paused_at = await soon(settled(taken.__len__))
        assert paused_at < 50
        for _ in range(100):
            await anext(replies)
        assert len(taken) > paused_at


async def test_a_consumer_that_stops_reading_stops_a_talkative_handler():
    said = []

    async def chatter(ctx: Context):
        for step in range(10_000):
            said.append(await ctx.report_progress(step))

    requests = [call("chatter", meta={"progressToken": 1})]
    async with aclosing(Transport(SimpleMCP(tools=[chatter])).stream(requests)) as replies:
        await anext(replies)
        assert await settled(said.__len__) < 50


async def test_at_the_limit_a_cancellation_still_gets_in():
    server = build(calls_per_connection=2)
    waits = [call("wait", {"name": name}, id=name) for name in "abc"]

    async def requests():
        for message in [*waits, call("echo", id="last")]:
            yield message
        await server.marks["b started"].wait()
        for name in "cab":
            yield cancelled(name)

    assert [reply["id"] for reply in await soon(replies_to(server, requests()))] == ["last"]
    assert server.marks["a cancelled"].is_set()
    assert not server.marks["c started"].is_set()


async def test_closing_the_stream_cancels_calls_in_flight():
    server = build()
    requests = [call("wait", {"name": "x"}), call("wait", {"name": "x started"}, id=2)]
    async with aclosing(Transport(server).stream(requests)) as replies:
        assert (await anext(replies))["id"] == 2
    assert server.marks["x cancelled"].is_set()


async def test_a_failure_of_the_input_reaches_the_consumer():
    def requests():
        yield call("wait", {"name": "x"})
        raise OSError("the input broke")

    with pytest.raises(OSError, match="the input broke"):
        await replies_to(build(), requests())


async def test_a_handler_that_swallows_its_cancellation_gets_no_reply():
    started = asyncio.Event()

    async def shrug():
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "too late"

    async def requests():
        yield call("shrug")
        await started.wait()
        yield cancelled(1)

    assert await soon(replies_to(SimpleMCP(tools=[shrug]), requests())) == []


async def test_an_error_for_the_client_gets_out_of_a_task_group():
    async def refuse():
        raise ToolError("no such report")

    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    [reply] = await replies_to(SimpleMCP(tools=[grouped]), [call("grouped")])
    assert text_of(reply["result"]) == "no such report"


async def test_a_cancellation_that_is_not_the_calls_own_is_a_failure():
    async def awaits_a_cancelled_task():
        task = asyncio.create_task(asyncio.Event().wait())
        task.cancel()
        await task

    server = SimpleMCP(tools=[awaits_a_cancelled_task])
    [reply] = await replies_to(server, [call("awaits_a_cancelled_task")])
    assert reply["result"]["isError"] is True


async def test_an_error_whose_data_cannot_be_sent_still_gets_a_reply():
    async def odd():
        raise MCPError(-32001, "over quota", object())

    [reply] = await replies_to(SimpleMCP(tools=[odd]), [call("odd")])
    assert reply["error"] == {"code": -32603, "message": "Cannot send a value of type object"}


@pytest.mark.parametrize("level", ["loud", 3, []])
async def test_an_unknown_log_level_is_refused(level):
    [reply] = await replies_to(build(), [call("echo", meta={PREFIX + "logLevel": level})])
    assert reply["error"]["code"] == -32602


class Files:
    """A server whose tool returns an open file."""

    def __init__(self):
        self.opened = []
        self.transport = Transport(SimpleMCP(tools=[self.fetch]))

    async def fetch(self):
        self.opened.append(io.BytesIO(b"content"))
        return Blob(self.opened[-1])


def blob_in(reply):
    return reply["result"]["content"][0]["resource"]["blob"]


async def test_a_stream_that_was_handed_over_outlives_the_loop_and_the_others_are_closed():
    files = Files()
    async with aclosing(files.transport.stream([call("fetch", id=n) for n in range(3)])) as replies:
        first = await anext(replies)
    assert [file.closed for file in files.opened] == [False, True, True]
    assert await blob_in(first).read() == b"content"
    assert files.opened[0].closed


async def test_a_stream_that_the_consumer_drops_is_closed():
    server = build()

    @server.tool
    async def lines():
        try:
            while True:
                yield "line\n" * 1000
        finally:
            server.marks["closed"].set()

    assert len(await replies_to(server, [call("lines")])) == 1
    gc.collect()
    await soon(server.marks["closed"].wait())


async def test_past_the_limit_of_the_process_calls_are_refused_on_any_connection():
    server = build(calls=20)
    holders = [call("wait", {"name": "x"}, id=n) for n in range(20)]
    holding = asyncio.create_task(replies_to(server, holders))
    await server.marks["x started"].wait()
    [refusal] = await replies_to(server, [call("echo")])
    assert "over the limit of 20 (Limits.calls)" in refusal["error"]["message"]
    server.marks["x"].set()
    assert all("result" in reply for reply in await holding)
    assert "result" in (await replies_to(server, [call("echo")]))[0]


async def test_a_batch_over_its_limit_runs_nothing():
    server = build(batch_size=2)
    batch = [call("mark", {"name": "ran"}, id=n, version=None) for n in range(3)]
    _, refusal = await replies_to(server, [initialize("2025-03-26"), batch])
    assert "Limits.batch_size" in refusal["error"]["message"]
    assert not server.marks["ran"].is_set()
    _, replies = await replies_to(server, [initialize("2025-03-26"), batch[:2]])
    assert [reply["id"] for reply in replies] == [0, 1]


async def test_a_cancelled_member_leaves_the_rest_of_its_batch():
    server = build()

    async def requests():
        yield initialize("2025-03-26")
        yield [call("wait", {"name": "x"}, version=None), request("ping", id=2, version=None)]
        await server.marks["x started"].wait()
        yield cancelled(1)
        yield [cancelled(9)]

    _, replies = await soon(replies_to(server, requests()))
    assert replies == [{"jsonrpc": "2.0", "id": 2, "result": {}}]


async def test_a_result_over_its_limit_is_a_tool_error():
    async with stream_line(result_size=500) as line:
        result = await line.call("echo", text="x" * 500)
        assert result["isError"]
        assert "Limits.result_size" in text_of(result)
        assert "Limits.result_size" in (await line.request("tools/list"))["error"]["message"]


@pytest.mark.parametrize("bound", [0, -1, float("nan")])
def test_a_limit_must_be_above_zero(bound):
    with pytest.raises(ValueError, match=r"Limits\.keep_alive"):
        Limits(keep_alive=bound)


async def test_an_id_that_is_written_as_a_float_is_served_if_it_is_whole():
    whole, fraction = [call("echo", {"text": "hi"}, id=id) for id in (1.0, 1.5)]
    (reply,) = await replies_to(build(), [whole])
    assert (reply["id"], text_of(reply["result"])) == (1, "hi")
    (reply,) = await replies_to(build(), [fraction])
    assert reply["error"]["code"] == -32600


async def test_past_the_queue_a_call_is_refused_and_the_rest_are_served():
    server = build(calls_per_connection=2, queued_calls=10)
    requests = [call("wait", {"name": "x"}, id=n) for n in range(13)]
    replies = Transport(server).stream(requests)
    refusal = await soon(anext(replies))
    assert (refusal["id"], "Limits.queued_calls" in refusal["error"]["message"]) == (12, True)
    server.marks["x"].set()
    assert sorted([reply["id"] async for reply in replies if "result" in reply]) == [*range(12)]
