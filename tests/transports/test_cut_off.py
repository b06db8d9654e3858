"""Streamed results that trickle, fail or are cancelled, on the stdio line and over HTTP."""

import json

import httpx
import pytest
from support.lines import LINES, cancelled, http_peer, soon, stdio_line, with_progress
from support.messages import ERAS, HANDSHAKE, MODERN, PREFIX, call, messages_in, request, text_of
from support.workbench import MIB

from simple_mcp import Context, Text

LARGE = 2 * MIB
LOGGED = {"progressToken": "p", PREFIX + "logLevel": "info"}


def flow(size, ending="well", **options):
    return call("flow", {"name": "x", "size": size, "ending": ending}, **options)


def release():
    return call("mark", {"name": "x"}, id="release")


async def take_the_line(line, message):
    """Send a request whose result is large, and give the first bytes of it."""
    await line.send(message)
    return await soon(line.process.stdout.readexactly(MIB))


async def test_a_slow_trickle_delays_nobody_and_its_progress_flows():
    async with stdio_line() as line:
        await line.send(flow(MIB // 2, meta=LOGGED))
        await line.call("wait", name="x started")
        assert text_of(await line.call("echo")) == "hi"
        await line.send(release())
        *before, reply = [await line.receive() for _ in range(4)]
    methods = {message.get("method") for message in before}
    assert methods == {None, "notifications/progress", "notifications/message"}
    assert text_of(reply["result"]) == "a" * (MIB // 2) + "z"


async def test_nothing_lands_inside_a_result_that_holds_the_line():
    async with stdio_line() as line:
        start = await take_the_line(line, flow(LARGE, meta=LOGGED))
        await line.send(release())
        reply = json.loads(start + await line.raw_line())
        line.process.stdin.close()
        _, rest, _ = await line.ending()
    assert text_of(reply["result"]) == "a" * LARGE + "z"
    # The source's log could only have followed its reply, where the specification allows none.
    assert [json.loads(line).get("id") for line in rest.splitlines()] == ["release"]


async def test_a_cancellation_breaks_the_frame_and_frees_the_line():
    async with stdio_line() as line:
        start = await take_the_line(line, flow(LARGE))
        await line.send(cancelled(1))
        with pytest.raises(json.JSONDecodeError):
            json.loads(start + await line.raw_line())
        assert text_of(await line.call("wait", name="x closed")) == "x closed"


async def test_a_cancellation_before_the_line_is_taken_leaves_no_trace():
    async with stdio_line() as line:
        await line.send(flow(1000))
        await line.call("wait", name="x started")
        await line.send(cancelled(1))
        await line.call("wait", name="x closed")
        line.process.stdin.close()
        assert await line.ending() == (0, b"", "")


async def test_a_failure_while_the_result_is_held_is_an_ordinary_error():
    async with stdio_line() as line:
        await line.call("mark", name="x")
        result = await line.call("flow", name="x", size=1000, ending="fail")
        reply = await line.request("resources/read", {"uri": "flow://x/1000/fail"})
    assert (result["isError"], text_of(result)) == (True, "the disk broke")
    assert reply["error"]["message"] == "the disk broke"


async def test_a_tool_that_fails_on_the_line_ends_as_valid_json_that_says_so():
    async with stdio_line() as line:
        start = await take_the_line(line, flow(LARGE, "fail"))
        await line.send(release())
        reply = json.loads(start + await line.raw_line())
        line.check(flow(LARGE), reply)
    assert reply["result"]["isError"] is True
    assert reply["result"]["content"][-1] == {"type": "text", "text": "the disk broke"}


async def test_a_resource_that_fails_on_the_line_leaves_a_broken_frame_and_then_its_error():
    async with stdio_line() as line:
        start = await take_the_line(
            line, request("resources/read", {"uri": f"flow://x/{LARGE}/fail"})
        )
        await line.send(release())
        with pytest.raises(json.JSONDecodeError):
            json.loads(start + await line.raw_line())
        replies = {reply["id"]: reply for reply in [await line.receive(), await line.receive()]}
    assert replies[1]["error"]["message"] == "the disk broke"


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_source_that_cannot_be_opened_is_an_ordinary_error(transport):
    async with LINES[transport]() as line:
        result = await line.call("download", path="absent/private.bin")
    assert result["isError"] is True
    assert result["content"] == [{"type": "text", "text": "The tool failed with an internal error"}]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_batch_whose_stream_fails_still_answers_each_request(transport):
    async with LINES[transport]("2025-03-26") as line:
        batch = [line.tool_call("echo"), line.tool_call("download", path="absent.bin")]
        await line.send(batch)
        replies = await line.receive()
        for message, reply in zip(batch, replies, strict=True):
            line.check(message, reply)
    assert text_of(replies[0]["result"]) == "hi"
    assert replies[1]["result"]["isError"] is True


async def test_in_a_batch_only_the_result_over_the_limit_is_lost():
    async with stdio_line("2025-03-26", result_size=1000) as line:
        await line.send([line.tool_call("echo"), line.tool_call("echo", text="x" * 1000)])
        small, large = await line.receive()
    assert text_of(small["result"]) == "hi"
    assert "Limits.result_size" in text_of(large["result"])


async def read_released(peer, message, accept):
    """The body of a reply whose source goes on only once its beginning has arrived."""
    async with peer.stream(message, {"Accept": accept}) as response:
        assert response.status_code == 200
        assert response.headers["x-accel-buffering"] == "no"
        peer.marks["x"].set()
        return await response.aread()


FRAMED = ["text/event-stream", "application/x-ndjson"]


def frames_of(body):
    return [line.removeprefix(b"data: ") for line in body.split(b"\n") if b"{" in line[:7]]


@pytest.mark.parametrize("accept", ["application/json", *FRAMED])
@pytest.mark.parametrize("version", ERAS)
async def test_a_tool_that_fails_over_http_ends_as_valid_json_that_says_so(version, accept):
    async with http_peer(version) as peer:
        message = flow(10, "fail", version=version, meta={"progressToken": "p"})
        [frame] = frames_of(await read_released(peer, message, accept))
    result = json.loads(frame)["result"]
    assert (result["isError"], text_of(result)) == (True, "a" * 10 + "the disk broke")


FAILING_RESOURCE = request("resources/read", {"uri": "flow://x/10/fail"})


@pytest.mark.parametrize("accept", FRAMED)
async def test_a_resource_that_fails_on_a_stream_leaves_a_broken_frame_and_then_its_error(accept):
    async with http_peer() as peer:
        broken, error = frames_of(await read_released(peer, FAILING_RESOURCE, accept))
    with pytest.raises(json.JSONDecodeError):
        json.loads(broken)
    assert json.loads(error)["error"]["message"] == "the disk broke"


async def test_a_resource_that_fails_as_json_aborts_the_response():
    async with http_peer() as peer:
        with pytest.raises(httpx.RemoteProtocolError):
            await read_released(peer, FAILING_RESOURCE, "application/json")
        assert text_of(await peer.call("echo")) == "hi"


async def test_a_notification_inside_an_http_result_goes_to_the_session():
    async with http_peer(HANDSHAKE) as peer:
        message = with_progress("flow", {"name": "x", "size": 1}, version=HANDSHAKE)
        async with peer.server.events.listen(peer.http.headers["mcp-session-id"]) as heard:
            [frame] = frames_of(await read_released(peer, message, "text/event-stream"))
            methods = [(await soon(anext(aiter(heard))))["method"] for _ in range(2)]
    assert text_of(json.loads(frame)["result"]) == "az"
    assert methods == ["notifications/progress", "notifications/message"]


async def test_a_source_that_speaks_before_its_first_chunk_starts_a_stream():
    async with http_peer(MODERN) as peer:

        @peer.server.tool
        async def late(ctx: Context):
            async def source():
                await ctx.report_progress(1)
                yield "text"

            return Text(source())

        progress, reply = messages_in(await peer.post(with_progress("late")))
    assert (progress["params"]["progress"], text_of(reply["result"])) == (1, "text")
