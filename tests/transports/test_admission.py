"""No subject takes all of a shared limit, what has been left gives way, and input is bounded."""

import asyncio
import contextlib
import json

import pytest
from support.lines import line_of, soon
from support.listeners import FORMS, LISTS, bearer, eventually, heard
from support.messages import ERAS, HANDSHAKE, call, events_in, request, text_of
from support.servers import serve
from support.sockets import chunk, dial, head, post, read_chunk
from support.strain import (
    MIB,
    allow_descriptors,
    ask_for,
    bounded,
    bounded_stdio,
    caller,
    crowd,
    linux_only,
    logged,
    memory,
    response_on,
    status_on,
)

from simple_mcp import HttpTransport, Limits, SimpleMCP
from simple_mcp.extensions import Tasks

GREEDY = bearer("greedy")
LISTEN = request("subscriptions/listen", {"notifications": LISTS})
DUPLEX = {
    "Content-Type": "application/x-ndjson",
    "Accept": "application/x-ndjson",
    "Transfer-Encoding": "chunked",
}


async def refusal_of(server, message, subject="greedy"):
    async with dial(server.url, post(server.url, message, bearer(subject))) as (reader, _):
        status, body = await response_on(reader)
    assert status == 503, body
    return json.loads(body)["error"]["message"]


async def leave_hanging(server, message, number, subject="greedy"):
    """Start the `number`th call that hangs, and leave it."""
    async with dial(server.url, post(server.url, message, bearer(subject))):
        await ask_for(server, "reached", "watcher", name="hung", count=number)


async def served_in_the_end(server, message, subject="good"):
    """It takes the server a moment to see that clients have left."""

    async def is_served():
        async with dial(server.url, post(server.url, message, bearer(subject))) as (reader, _):
            return (await status_on(reader))[0] == 200

    await eventually(is_served)


async def test_one_subject_leaves_calls_for_others():
    with bounded(auth=True, calls=8) as server:
        hang = call("hang", meta={"progressToken": 1})
        async with crowd(server.url, [post(server.url, hang, GREEDY)] * 6) as lines:
            assert {(await status_on(reader))[0] for reader, _ in lines} == {200}
            for _ in range(20):
                assert "its share of the limit of 8 (Limits.calls)" in await refusal_of(
                    server, call("echo")
                )
            assert await ask_for(server, "echo") == "hi"
            await logged(server, "Limits.calls")
        await served_in_the_end(server, call("echo"), "greedy")
    assert len(server.log) == 2


async def test_one_subject_leaves_listeners_for_others():
    with bounded(auth=True, listeners=8) as server:
        async with crowd(server.url, [post(server.url, LISTEN, GREEDY)] * 6) as lines:
            assert {(await status_on(reader))[0] for reader, _ in lines} == {200}
            assert "Limits.listeners" in await refusal_of(server, LISTEN)
            async with dial(server.url, post(server.url, LISTEN, bearer("good"))) as (reader, _):
                assert (await status_on(reader))[0] == 200
        await served_in_the_end(server, LISTEN, "greedy")


async def test_one_subject_leaves_questions_for_others():
    asking = call("ask", version=HANDSHAKE)
    with bounded(auth=True, questions=4) as server:
        async with (
            caller(server, "greedy", HANDSHAKE, capabilities=FORMS) as greedy,
            caller(server, "good", HANDSHAKE, capabilities=FORMS) as good,
        ):
            session = GREEDY | {"Mcp-Session-Id": greedy.http.headers["Mcp-Session-Id"]}
            async with crowd(server.url, [post(server.url, asking, session)] * 3) as lines:
                assert {(await status_on(reader))[0] for reader, _ in lines} == {200}
                assert "Limits.questions" in (await greedy.post(asking)).json()["error"]["message"]
                async with good.stream(asking) as response:
                    assert await heard(events_in(response)) == ["elicitation/create"]


async def test_one_subject_leaves_stored_sessions_for_others():
    async def store(subject):
        async with caller(server, subject, HANDSHAKE) as peer:
            return await peer.request("logging/setLevel", {"level": "debug"})

    with bounded(auth=True, sessions=4) as server:
        assert [(await store("greedy"))["result"] for _ in range(3)] == [{}] * 3
        assert "Limits.sessions" in (await store("greedy"))["error"]["message"]
        assert (await store("good"))["result"] == {}


@pytest.mark.posix
async def test_one_subject_leaves_connections_for_others_when_descriptors_are_few():
    allow_descriptors(1000)
    with bounded(auth=True, descriptors=[200, 200]) as server:
        requests = [post(server.url, one, GREEDY) for one in (LISTEN, call("hang"))] * 100
        async with crowd(server.url, requests):
            assert await ask_for(server, "echo") == "hi"
            assert "lowered to fit Limits.connections" in await refusal_of(server, LISTEN)


@pytest.mark.parametrize("subjects", ["", "aaaaaabc"], ids=["anonymous", "subjects"])
@pytest.mark.parametrize("tool", ["hang", "hang_on_thread"])
async def test_hung_calls_whose_clients_have_left_give_way(tool, subjects):
    hanging = call(tool, version=HANDSHAKE, meta={"progressToken": 1})
    with bounded(auth=bool(subjects), calls=8) as server:
        async with crowd(server.url, [b""] * 8) as lines:
            for (reader, writer), subject in zip(lines, subjects or "a" * 8, strict=True):
                writer.write(post(server.url, hanging, bearer(subject)))
                await soon(reader.readuntil(b"progress"))
            assert "The server is over" in await refusal_of(server, call("echo"), "good")
        await served_in_the_end(server, call("echo"))
        await logged(server, "Limits.calls")


async def test_a_call_whose_client_has_left_runs_on_while_there_is_room():
    with bounded(calls=8) as server:
        await leave_hanging(server, call("hang", version=HANDSHAKE), 1)
        await ask_for(server, "work", seconds=0.2)
        assert await ask_for(server, "reached", name="ended", count=0) == "0"


async def test_threads_that_never_return_are_bounded_and_one_subject_cannot_have_all():
    hanging = call("hang_on_thread")
    with bounded(auth=True, calls=8) as server:
        for _ in range(4):
            async with crowd(server.url, [post(server.url, hanging, GREEDY)] * 6):
                await ask_for(server, "work", seconds=0.15)
            await ask_for(server, "work", seconds=0.05)
        assert 6 < int(await ask_for(server, "reached", name="hung")) <= 12
        assert await ask_for(server, "release") == ""
        await served_in_the_end(server, call("echo"), "greedy")


async def test_one_subject_leaves_input_for_others():
    large = call("hang", {"text": "x" * 100_000})
    with bounded(auth=True, input_size=MIB) as server:
        async with crowd(server.url, [post(server.url, large, GREEDY)] * 3):
            await ask_for(server, "reached", name="hung", count=3)
            assert "Limits.input_size" in await refusal_of(server, large)
            assert await ask_for(server, "echo", "greedy") == "hi"
            assert await ask_for(server, "measure", text="x" * 100_000) == "100000"


async def test_input_is_weighed_by_what_it_takes_once_decoded():
    with bounded(input_size=MIB) as server:
        assert await ask_for(server, "measure", text="x" * 60_000) == "60000"
        swelling = call("echo", meta={"pad": [{}] * 15_000})
        for _ in range(50):  # It is a sample, which no luck may get past.
            assert "Limits.input_size" in await refusal_of(server, swelling)


async def test_unfinished_bodies_count_until_their_clients_leave():
    large = call("measure", {"text": "x" * 200_000})
    with bounded(input_size=MIB) as server:
        async with crowd(server.url, [post(server.url, large)[:-1]] * 2):
            await ask_for(server, "work", seconds=0.1)
            assert "Limits.input_size" in await refusal_of(server, large)
        await served_in_the_end(server, large)


@pytest.mark.parametrize("tool", ["hang", "hang_on_thread"])
async def test_the_input_of_calls_that_were_left_gives_way(tool):
    hanging = call(tool, {"text": "x" * 200_000}, version=HANDSHAKE)
    with bounded(input_size=MIB) as server:
        for number in (1, 2):
            await leave_hanging(server, hanging, number)
        await served_in_the_end(server, call("measure", {"text": "x" * 200_000}))


@pytest.mark.parametrize("version", ERAS)
async def test_input_that_a_stuck_thread_keeps_stays_bounded(version):
    hanging = call("hang_on_thread", {"text": "x" * MIB}, version=version)
    with bounded(input_size=10 * MIB) as server:
        for _ in range(7):
            async with crowd(server.url, [post(server.url, hanging)] * 4):
                await ask_for(server, "work", seconds=0.1)
        assert 4 < int(await ask_for(server, "reached", name="hung")) <= 10


@linux_only
@pytest.mark.parametrize("place", ["params", "_meta", "capabilities", "notifications"])
async def test_a_listener_keeps_only_its_filter(place):
    def padded(number):
        listen = request("subscriptions/listen", {"notifications": dict(LISTS)}, id=number)
        params = listen["params"]
        capabilities = params["_meta"]["io.modelcontextprotocol/clientCapabilities"]
        (params | {"params": params, "capabilities": capabilities})[place]["pad"] = "x" * 3 * MIB
        return listen

    with bounded(input_size=10 * MIB) as server:
        async with crowd(server.url, [b""] * 12) as lines, bounded_stdio(input_size=10 * MIB) as io:
            for number, (reader, writer) in enumerate(lines):
                writer.write(post(server.url, listen := padded(number)))
                assert (await status_on(reader))[0] == 200
                await io.send(listen)
                assert "acknowledged" in (await io.receive())["method"]
                if number == 1:
                    before = memory(server.process), memory(io.process)
            assert memory(server.process) < before[0] + 15
            assert memory(io.process) < before[1] + 15


async def test_a_listener_that_an_extension_feeds_counts_in_full():
    server = SimpleMCP(extensions=[Tasks()], limits=Limits(input_size=MIB))
    wanted = {"notifications": {"taskIds": [], "pad": "x" * 300_000}}
    tasks = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    async with serve(HttpTransport(server)) as url:
        listen = post(url, request("subscriptions/listen", wanted, capabilities=tasks))
        async with dial(url, listen) as (first, _):
            await soon(first.readuntil(b"taskIds"))
            async with dial(url, listen) as (second, _):
                assert (await status_on(second))[0] == 503


async def test_a_small_listen_request_stays_whole_whatever_came_with_it():
    wanted = {"notifications": {"resourceSubscriptions": ["guarded://a"]}}
    listen = request("subscriptions/listen", wanted, meta={"member": True})
    async with bounded_stdio() as line:
        await line.send(line_of(call("measure", {"text": "x" * 20_000}, id=2)) + line_of(listen))
        for _ in range(2):
            await line.receive()
        await line.send(call("update", {"uri": "guarded://a"}, id=3))
        methods = {(await line.receive()).get("method") for _ in range(2)}
        assert methods == {None, "notifications/resources/updated"}


async def test_long_subscriptions_count_as_input():
    uris = [f"page://{number}{'x' * 4000}" for number in range(8)]
    listen = request("subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}})
    with bounded(input_size=MIB // 2) as server:
        async with crowd(server.url, [b""] * 10) as lines:
            statuses = []
            for reader, writer in lines:
                writer.write(post(server.url, listen))
                statuses.append((await status_on(reader))[0])
        assert (statuses[0], statuses[-1]) == (200, 503)
        await served_in_the_end(server, listen)


async def test_the_subscriptions_of_a_listener_have_a_size():
    async with bounded_stdio(subscriptions_size=100) as line:
        for names, words in [("abc", "Limits.subscriptions_size"), ("ab", "acknowledged")]:
            wanted = {"resourceSubscriptions": [f"page://{name * 43}" for name in names]}
            await line.send(line.message("subscriptions/listen", {"notifications": wanted}))
            assert words.encode() in await line.raw_line()


async def test_the_subscriptions_of_a_session_have_a_size():
    with bounded(subscriptions_size=100) as server:
        async with caller(server, "good", HANDSHAKE) as peer:
            replies = [
                await peer.request("resources/subscribe", {"uri": f"page://{name * 43}"})
                for name in "abbc"
            ]
    assert [reply.get("result") for reply in replies] == [{}, {}, {}, None]
    assert "Limits.subscriptions_size" in replies[-1]["error"]["message"]


async def test_on_stdio_a_message_that_cannot_be_held_is_refused_and_the_next_served():
    async with bounded_stdio(input_size=MIB) as line:
        await line.send(line.tool_call("hang", text="x" * 200_000))
        _, refusal = await line.exchange(line.tool_call("measure", text="x" * 400_000))
        assert "Limits.input_size" in refusal["error"]["message"]
        assert text_of(await line.call("measure", text="x" * 100_000)) == "100000"
        await line.send(line.tool_call("release"))


@linux_only
async def test_refusals_do_not_pile_up_behind_stuck_calls():
    async with bounded_stdio(calls_per_connection=1, queued_calls=9) as line:
        await line.call("echo")
        before = memory(line.process)
        await line.send(b"".join(line_of(call("hang", id=n, version=None)) for n in range(20_010)))
        for _ in range(20_000):
            assert b"Limits.queued_calls" in await line.process.stdout.readline()
        assert memory(line.process, "VmHWM") < before + 30
        line.process.kill()


@pytest.mark.parametrize("junk", [b"\n", b"x"], ids=["blank lines", "an endless line"])
async def test_what_a_decoder_discards_is_not_held_against_the_next_message(junk):
    async with bounded_stdio(input_size=MIB, message_size=100_000) as line:
        await line.send(junk * MIB + b"\n" + line_of(call("echo")))
        if junk == b"x":
            assert "Limits.message_size" in (await line.receive())["error"]["message"]
        assert text_of((await line.receive())["result"]) == "hi"


async def test_a_framed_body_that_cannot_be_held_ends_with_the_cause():
    with bounded(input_size=MIB) as server:
        start = head(server.url, DUPLEX) + chunk(line_of(call("echo")))
        async with dial(server.url, start) as (reader, writer):
            await status_on(reader)
            assert b"hi" in await read_chunk(reader)
            writer.write(chunk(b"x" * 600_000))
            assert b"Limits.input_size" in await soon(read_chunk(reader))
            assert await soon(read_chunk(reader)) == b""


async def test_the_calls_of_a_framed_body_end_when_the_host_cancels_it():
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    ended, app = asyncio.Event(), HttpTransport(SimpleMCP(tools=[hang]))
    async with contextlib.AsyncExitStack() as outlasting:
        async with serve(app, timeout_graceful_shutdown=0) as url:
            start = head(url, DUPLEX) + chunk(line_of(call("hang")))
            reader, _ = await outlasting.enter_async_context(dial(url, start))
            await status_on(reader)
        await soon(ended.wait())


@pytest.mark.parametrize("accept", ["text/event-stream", "application/json"])
async def test_a_request_behind_megabytes_of_blank_lines_is_served(accept):
    body = b"\n" * 7 * MIB + b"data: " + line_of(call("echo")) + b"\n"
    headers = {"Content-Type": "text/event-stream", "Accept": accept, "Content-Length": len(body)}
    with bounded() as server:
        async with dial(server.url, head(server.url, headers) + body) as (reader, _):
            assert await ask_for(server, "echo") == "hi"
            await soon(reader.readuntil(b'"hi"'))


@pytest.mark.parametrize("size", [500, 5000])
@pytest.mark.parametrize("how", ["declared", "chunked", "expected", "unsent"])
async def test_a_body_over_its_limit_is_413_with_its_id_if_that_came(how, size):
    message = call("echo", {"text": "x" * size}, id=7, version=None)
    with bounded(message_size=300) as server:
        chunked = {"Content-Type": "application/json", "Transfer-Encoding": "chunked"}
        declared = {"Content-Type": "application/json", "Content-Length": 9999}
        data = {
            "declared": post(server.url, message),
            "chunked": head(server.url, chunked) + chunk(line_of(message)),
            "expected": head(server.url, declared | {"Expect": "100-continue"}),
            "unsent": head(server.url, declared),
        }[how]
        async with dial(server.url, data) as (reader, _):
            status, refusal = await response_on(reader)
    assert (status, b"Limits.message_size" in refusal) == (413, True)
    assert json.loads(refusal).get("id") == (7 if how in ("declared", "chunked") else None)


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize("tool", ["hang", "hang_on_thread"])
async def test_by_default_one_subject_may_have_500_calls_in_flight(tool, version):
    allow_descriptors(2000)
    with bounded(auth=True) as server:
        calling = post(server.url, call(tool, version=version), bearer("good"))
        async with crowd(server.url, [calling] * 500) as lines:
            await ask_for(server, "reached", name="hung", count=500)
            await ask_for(server, "release")
            assert all([b"released" in (await response_on(reader))[1] for reader, _ in lines])


async def test_by_default_one_subject_may_have_5000_listeners():
    allow_descriptors(8000)
    listen = request(
        "subscriptions/listen", {"notifications": {"resourceSubscriptions": ["page://a"]}}
    )
    with bounded(auth=True) as server:
        async with contextlib.AsyncExitStack() as stack:
            lines, wave = [], [post(server.url, listen, bearer("good"))] * 500
            for _ in range(10):
                lines += await stack.enter_async_context(crowd(server.url, wave))
                assert {(await status_on(reader))[0] for reader, _ in lines[-500:]} == {200}
            await ask_for(server, "update", uri="page://a")
            for reader, _ in lines:
                await reader.readuntil(b"resources/updated")
