"""What `server.run("http")` does with bytes before the app sees them."""

import asyncio
import contextlib
import gzip
import json
import signal
import subprocess
import sys

import pytest
from support.lines import line_of, soon
from support.listeners import bearer, eventually
from support.messages import call, headers_for, text_of
from support.programs import program
from support.sockets import chunk, dial, head, post, read_chunk
from support.strain import (
    MIB,
    SCRIPT,
    allow_descriptors,
    ask_for,
    bounded,
    caller,
    crowd,
    linux_only,
    logged,
    memory,
    response_on,
    rest_on,
    status_on,
)

START = b"POST /mcp HTTP/1.1\r\nHost: a\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
CHUNKED = {"Transfer-Encoding": "chunked"}
DUPLEX = {"Content-Type": "application/x-ndjson", "Accept": "application/x-ndjson"} | CHUNKED
GOOD = bearer("good")


@pytest.fixture(scope="module")
def server():
    with bounded(auth=True) as server:
        yield server


@pytest.fixture(scope="module")
def hasty():
    with bounded(auth=True, arrival_time=0.4, keep_alive=0.3) as server:
        yield server


def echo(server, text="hi", headers=None):
    return post(server.url, call("echo", {"text": text}), GOOD | (headers or {}))


async def text_on(reader):
    status, body = await response_on(reader)
    assert status == 200, body
    return text_of(json.loads(body)["result"])


async def pour(writer, piece, most):
    """How much was written before the server hung up."""
    sent = 0
    with contextlib.suppress(ConnectionError):
        while sent < most:
            writer.write(piece)
            await soon(writer.drain())
            sent += len(piece)
            await asyncio.sleep(0)
    return sent


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (START + b"X: ", b"x"),
        (START, b"a: b\r\n"),
        (b"POST /", b"x"),
        (b"", b"\r\n"),
        (START + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: ", b"x"),
        (START + b"Transfer-Encoding: chunked\r\n\r\n1;", b"x"),
        (START + b"Transfer-Encoding: chunked\r\n\r\n", chunk(b"x")),
        (b"", HEALTH),
    ],
    ids=["value", "headers", "url", "blank", "trailer", "extension", "tiny chunks", "requests"],
)
async def test_an_endless_head_with_no_token_is_cut_off_early(server, start, filler):
    async with dial(server.url, start) as (_, writer):
        assert await pour(writer, filler * (MIB // len(filler)), 600 * MIB) < 30 * MIB
    assert await ask_for(server, "echo") == "hi"


@pytest.mark.parametrize(
    ("headers", "status", "words"),
    [
        ({"X": "x" * 32_000}, 200, b"hi"),
        ({"X": "x" * 33_000}, 431, b"Limits.header_size"),
        ({f"X-{number}": "x" for number in range(190)}, 200, b"hi"),
        ({f"X-{number}": "x" for number in range(200)}, 431, b"200 headers"),
        ({"Not a name": "x"}, 400, b"Invalid HTTP"),
    ],
)
async def test_a_head_around_its_limits(server, headers, status, words):
    # With a body that is read along with the head, and must not count as a part of it.
    async with dial(server.url, echo(server, "hi" * 5000, headers)) as (reader, _):
        found, body = await response_on(reader)
    assert (found, words in body) == (status, True)


async def test_refusals_are_logged_once_in_a_while():
    with bounded() as server:
        for _ in range(20):
            async with dial(server.url, b"nonsense\r\n\r\n") as (reader, _):
                assert (await response_on(reader))[0] == 400
        async with dial(server.url, START + b"X: " + b"x" * 40_000) as (reader, _):
            await logged(server, "Limits.header_size")
    assert len(server.log) == 3


async def test_a_refusal_never_lands_inside_a_response(server):
    stream = post(server.url, call("flow", {"size": 10**12}), GOOD)
    async with dial(server.url, stream) as (reader, writer):
        await status_on(reader)
        writer.write(b"nonsense\r\n\r\n")
        assert b"HTTP/1.1" not in await rest_on(reader)


async def test_a_trailer_is_no_header(server):
    message = call("header", {"name": "X-Role"})
    start = head(server.url, headers_for(message) | GOOD | CHUNKED)
    async with dial(
        server.url, start + chunk(line_of(message)) + b"0\r\nX-Role: a\r\n\r\n"
    ) as line:
        assert await text_on(line[0]) == "none"


@pytest.mark.parametrize("step", [1, 100, MIB])
async def test_an_upgrade_is_declined_and_its_request_served(server, step):
    data = echo(server, "a", H2C) + echo(server, "b", H2C) + echo(server, "c")
    async with dial(server.url, b"") as (reader, writer):
        for start in range(0, len(data), step):
            writer.write(data[start : start + step])
            await asyncio.sleep(0)
        assert [await text_on(reader) for _ in range(3)] == ["a", "b", "c"]


def test_curl_with_http2(server):
    message = call("echo", {"text": "x" * 100_000})
    headers = [f"-H{name}: {value}" for name, value in (headers_for(message) | GOOD).items()]
    command = [program("curl"), "-s", "--noproxy", "*", "--http2", *headers, "-d@-", server.url]
    output = subprocess.check_output(command, input=line_of(message))
    assert text_of(json.loads(output)["result"]) == "x" * 100_000


async def test_connect_is_refused(server):
    async with dial(server.url, b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n") as (reader, _):
        assert (await response_on(reader))[0] == 400


async def test_a_compressed_body_is_415(server):
    async with caller(server, "good") as peer:
        headers = headers_for(message := call("echo")) | {"Content-Encoding": "gzip"}
        body = gzip.compress(line_of(message))
        assert (await peer.http.post(server.url, content=body, headers=headers)).status_code == 415
        assert (await peer.post(message, {"Content-Encoding": "Identity"})).status_code == 200


@pytest.mark.parametrize("size", [1000, 3_000_000])
async def test_http_1_0_gets_no_chunks(server, size):
    request = post(server.url, call("flow", {"size": size}), GOOD).replace(b"/1.1", b"/1.0")
    async with dial(server.url, request) as (reader, _):
        assert b"chunked" not in (await status_on(reader))[1]
        assert text_of(json.loads(await rest_on(reader))["result"]) == "x" * size


async def test_a_get_with_an_unknown_version_is_400(server):
    unknown = {"MCP-Protocol-Version": "1999-01-01"}
    async with caller(server, "good", "2025-11-25") as peer, peer.get(unknown) as response:
        assert response.status_code == 400


async def test_pipelined_requests_are_answered_in_order(server):
    texts = [str(number) * (1 + number % 3 * 20_000) for number in range(100)]
    async with dial(server.url, b"") as (reader, writer):
        for _ in range(2):
            writer.write(b"".join(echo(server, text) for text in texts))
            assert [await text_on(reader) for _ in texts] == texts


@pytest.mark.parametrize(
    "first", [call("flow", {"size": 10**12}), call("hang")], ids=["stream", "silent"]
)
async def test_a_disconnect_is_seen_behind_a_pipelined_request(first):
    with bounded(keep_alive=600) as server:
        async with dial(server.url, post(server.url, first)) as (_, writer):
            await ask_for(server, "work", seconds=0.2)  # By now the call is watched.
            writer.write(echo(server) * 2)
            await ask_for(server, "echo")
        assert await ask_for(server, "reached", name="ended") == "1"


async def test_a_request_that_stalls_on_its_way_is_closed(hasty):
    whole = echo(hasty, "x" * 2000)
    async with crowd(hasty.url, [b"", START, whole[:-1], whole + START]) as lines:
        assert await text_on(lines[-1][0]) == "x" * 2000
        assert [await rest_on(reader) for reader, _ in lines] == [b""] * 4
    await logged(hasty, "Limits.arrival_time")


async def test_a_trickle_earns_no_time(hasty):
    async with dial(hasty.url, START + b"X: ") as (reader, writer):
        closed = asyncio.create_task(rest_on(reader))
        while not (await asyncio.wait([closed], timeout=0.05))[0]:
            writer.write(b"x")
        assert closed.result() == b""


async def test_what_is_slow_but_ordinary_outlasts_the_time_for_arrival(hasty):
    """Each of these takes longer than that, and two sweeps more."""

    async def slow_line():
        data = post(hasty.url, call("measure", {"text": "x" * 7 * MIB}), GOOD)
        async with dial(hasty.url, b"") as (reader, writer):
            for start in range(0, len(data), MIB // 4):
                writer.write(data[start : start + MIB // 4])
                await asyncio.sleep(0.06)
            assert await text_on(reader) == str(7 * MIB)

    async def long_call():
        async with caller(hasty, "good") as peer:
            assert text_of(await peer.call("work", {"seconds": 1.6})) == "done"

    async def idle_connection(first, rest):
        async with dial(hasty.url, first) as (reader, writer):
            await response_on(reader)
            writer.write(rest)
            await asyncio.sleep(1.6)
            writer.write(echo(hasty))
            assert await text_on(reader) == "hi"

    async def quiet_framed_body():
        line = chunk(line_of(call("echo")))
        async with dial(hasty.url, head(hasty.url, DUPLEX | GOOD) + line) as (reader, writer):
            await status_on(reader)
            assert b"hi" in await read_chunk(reader)
            await asyncio.sleep(1.6)
            writer.write(line)
            while b"hi" not in await read_chunk(reader):
                pass

    refused = post(hasty.url, call("echo"))
    await asyncio.gather(
        slow_line(),
        long_call(),
        idle_connection(echo(hasty), b""),
        idle_connection(refused[:-5], refused[-5:]),
        quiet_framed_body(),
    )


async def test_a_client_is_not_late_because_the_loop_was_blocked(hasty):
    data = post(hasty.url, call("measure", {"text": "x" * 7 * MIB}), GOOD)
    blocking = post(hasty.url, call("block_the_loop", {"seconds": 1.2}), GOOD)
    async with dial(hasty.url, b"") as (reader, writer), dial(hasty.url, blocking) as other:
        await response_on(other[0])
        await asyncio.sleep(0.02)
        writer.write(data)
        assert await text_on(reader) == str(7 * MIB)


async def test_an_idle_connection_ends_at_its_time_even_after_an_early_reply():
    with bounded(auth=True, idle_time=0.1, arrival_time=600) as server:
        refused = post(server.url, call("echo"))
        async with crowd(server.url, [echo(server), refused[:-5]]) as lines:
            assert [(await response_on(reader))[0] for reader, _ in lines] == [200, 401]
            lines[1][1].write(refused[-5:])
            assert [await rest_on(reader) for reader, _ in lines] == [b"", b""]


@pytest.mark.posix
@pytest.mark.parametrize("loop", ["http", "serve"])
async def test_silent_connections_give_way_when_descriptors_run_out(loop):
    allow_descriptors(2000)
    with bounded(SCRIPT, loop, descriptors=[1024, 1024], arrival_time=600) as server:
        async with dial(server.url, echo(server)) as (reader, writer):
            assert await text_on(reader) == "hi"
            async with crowd(server.url, [b"", START] * 550) as lines:
                assert await ask_for(server, "echo") == "hi"
                assert await rest_on(lines[0][0]) == b""
                writer.write(echo(server))
                assert await text_on(reader) == "hi"
        await logged(server, "Limits.connections")


async def test_connections_are_accepted_many_at_a_time_while_the_loop_is_busy():
    allow_descriptors(1000)
    with bounded() as server:
        busy = post(server.url, call("block_the_loop", {"seconds": 0.01})) * 120
        async with dial(server.url, busy), crowd(server.url, [b""] * 200):
            assert int(await ask_for(server, "reached", name="blocked", count=0)) < 120


@pytest.mark.parametrize("loop", ["http", "serve"])
async def test_a_request_that_has_come_does_not_give_way_to_the_crowd_behind_it(loop):
    with bounded(SCRIPT, loop, connections=8) as server:
        blocking = post(server.url, call("block_the_loop", {"seconds": 0.3}))
        async with dial(server.url, blocking):
            await asyncio.sleep(0.1)
            async with crowd(server.url, [b"", echo(server), *[b""] * 30]) as lines:
                assert await text_on(lines[1][0]) == "hi"


@pytest.mark.posix
async def test_one_subjects_burst_does_not_turn_away_the_caller_behind_it():
    with bounded(auth=True, connections=64) as server:
        blocking = post(server.url, call("block_the_loop", {"seconds": 0.01}), GOOD)
        burst = [post(server.url, call("hang"), bearer("greedy"))] * 80
        async with dial(server.url, blocking * 100):  # Each turn of the loop is long.
            server.process.send_signal(signal.SIGSTOP)
            async with crowd(server.url, [*burst, post(server.url, call("echo"), GOOD)]) as lines:
                server.process.send_signal(signal.SIGCONT)
                assert await text_on(lines[-1][0]) == "hi"


@pytest.mark.posix
async def test_a_low_soft_limit_on_descriptors_is_raised():
    allow_descriptors(1000)
    with bounded(descriptors=[64, 1000]) as server:
        async with crowd(server.url, [post(server.url, call("hang"))] * 200):
            assert await ask_for(server, "reached", name="hung", count=200) == "200"


async def test_when_all_connections_are_busy_the_next_is_told_so():
    with bounded(connections=8) as server:
        bodies = [head(server.url, DUPLEX) + chunk(line_of(call("echo")))] * 3
        talking = [post(server.url, call("flow", {"size": 10**12}))] * 5
        async with crowd(server.url, bodies + talking) as lines:
            assert {(await status_on(reader))[0] for reader, _ in lines} == {200}
            async with dial(server.url, b"") as (reader, _):
                status, body = await response_on(reader)
        assert (status, b"Limits.connections" in body) == (503, True)


async def test_a_client_that_asks_on_and_reads_nothing_gives_way():
    async def is_served():
        with contextlib.suppress(ConnectionError):
            async with dial(server.url, echo(server)) as (reader, _):
                return (await status_on(reader))[0] == 200

    with bounded(connections=2) as server:
        greedy = echo(server, "x" * 15_000) * 100
        async with crowd(server.url, [greedy] * 2):
            await asyncio.sleep(0.3)  # Nothing shows that the buffers have filled.
            await eventually(is_served)


@linux_only
@pytest.mark.parametrize(
    "data",
    [
        START + b"Content-Length: 60000\r\n\r\n" + b"x" * 60_000,
        HEALTH + START + b"X: " + b"x" * 60_000,
        HEALTH + START + b"a:\r\n" * 15_000,
        START + b"X: " + b"x" * 32_000,
    ],
    ids=["refused body", "head behind a request", "headers behind a request", "long head"],
)
async def test_many_connections_with_no_token_hold_little_between_them(data):
    allow_descriptors(1000)
    with bounded(auth=True, buffer_size=MIB) as server:
        async with caller(server, "good") as peer:
            await peer.call("echo")
            before = memory(server.process)
            async with crowd(server.url, [data] * 600):
                assert await ask_for(server, "echo") == "hi"
                assert memory(server.process, "VmHWM") < before + 15


async def test_a_connection_is_not_closed_for_what_the_app_has_taken():
    with bounded(buffer_size=MIB) as server:
        async with crowd(server.url, [b""] * 40) as lines:
            for _ in range(2):
                for reader, writer in lines:
                    writer.write(post(server.url, call("measure", {"text": "x" * 60_000})))
                    assert await text_on(reader) == "60000"


async def test_a_slow_steady_reader_is_served():
    """It takes several times `stalled_write` to read what a kernel would buffer by default."""
    with bounded(stalled_write=1) as server:
        request = post(server.url, call("flow", {"size": 10**12}))
        async with dial(server.url, request) as (reader, _):
            for _ in range(25):
                await soon(reader.readexactly(100_000))
                await asyncio.sleep(0.1)
            assert await ask_for(server, "reached", name="ended", count=0) == "0"


@pytest.mark.posix
async def test_half_sent_requests_do_not_delay_sigterm():
    with bounded(arrival_time=600, shutdown_grace=600) as server:
        async with crowd(server.url, [b"", START, echo(server)[:-1]]):
            await ask_for(server, "echo")
            server.process.terminate()
            await asyncio.to_thread(server.process.wait, 20)


@pytest.mark.parametrize(
    "change",
    [
        "del impl.HttpToolsProtocol._should_upgrade",
        "del impl.RequestResponseCycle",
        "impl.FlowControl.__init__ = lambda self, transport: None",
    ],
)
def test_a_uvicorn_with_other_internals_is_refused_at_start_up(change):
    code = f"""
from uvicorn.protocols.http import httptools_impl as impl
from simple_mcp import SimpleMCP
{change}
SimpleMCP().run("http", port=0)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert "lacks" in done.stderr and "install uvicorn" in done.stderr
