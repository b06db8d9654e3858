"""HTTP requests that last: keep-alives, disconnects, stalled readers, and bodies of many calls."""

import asyncio
import json
import logging
import socket

import pytest
from support.lines import cancelled, command, http_peer, line_of, soon, with_progress
from support.messages import BOTH, ERAS, HANDSHAKE, MODERN, call, connect, messages_in, text_of
from support.servers import launch, serve
from support.sockets import chunk, dial, head, post, read_chunk
from support.workbench import MIB, build, rows

from simple_mcp import Context, HttpTransport, SimpleMCP

JSON, SSE, NDJSON = "application/json", "text/event-stream", "application/x-ndjson"
DUPLEX = {"Content-Type": NDJSON, "Accept": NDJSON, "Transfer-Encoding": "chunked"}


def endless(version=MODERN):
    return call("flow", {"name": "x", "size": 1, "ending": "never"}, version=version)


@pytest.mark.parametrize(
    ("message", "accept", "media_type", "filler"),
    [
        (call("wait", {"name": "x"}), BOTH, JSON, b" "),
        (call("talk_later", {"gate": "x"}), BOTH, JSON, b" "),
        (with_progress("wait", {"name": "x"}), BOTH, JSON, b" "),
        (with_progress("talk_later", {"gate": "x"}), BOTH, SSE, b": keep-alive\n\n"),
        (with_progress("talk_later", {"gate": "x"}), JSON, JSON, b" "),
        (call("wait", {"name": "x"}), SSE, SSE, b": keep-alive\n\n"),
        (call("wait", {"name": "x"}), NDJSON, NDJSON, b"\n"),
    ],
    ids=["silent", "no token", "no context", "may speak", "json only", "sse only", "ndjson"],
)
async def test_a_silent_call_is_kept_alive(message, accept, media_type, filler):
    async with (
        http_peer(keep_alive=0.01) as peer,
        peer.stream(message, {"Accept": accept}) as reply,
    ):
        body = b""
        async for data in reply.aiter_bytes():
            body += data
            if body.startswith(filler * 2):
                peer.marks["x"].set()
    assert (reply.headers["content-type"], reply.headers["x-accel-buffering"]) == (media_type, "no")
    last = body.strip().split(b"\n")[-1].removeprefix(b"data: ")
    assert text_of(json.loads(last)["result"]) == "x"
    assert (b"notifications/progress" in body) == ((media_type, accept) == (SSE, BOTH))


async def test_no_keep_alive_lands_inside_a_result():
    async with http_peer(keep_alive=0.01) as peer:
        message = call("flow", {"name": "x", "size": 1})
        async with peer.stream(message) as response:
            await peer.call("nap", {"seconds": 0.15})
            peer.marks["x"].set()
            await response.aread()
    assert text_of(response.json()["result"]) == "az"


class Host:
    """Stands around the app as middleware does, and tells when a request has left it."""

    def __init__(self, **limits):
        self.server = build(**limits)
        self.app = HttpTransport(self.server)
        self.marks = self.server.marks

    async def __call__(self, scope, receive, send):
        self.marks["entered"].set()
        await self.app(scope, receive, send)
        await asyncio.sleep(0)  # A cancellation that the app left behind would strike here.
        self.marks["left"].set()

    async def check_recovery(self, url, tasks_before):
        await soon(self.marks["left"].wait())
        while asyncio.all_tasks() - tasks_before:
            await soon(asyncio.wait(asyncio.all_tasks() - tasks_before))
        async with connect(url) as peer:
            assert text_of(await peer.call("echo")) == "hi"


@pytest.fixture
async def hosted():
    host = Host(stalled_write=0.5)
    async with serve(host, lifespan="off") as url:
        yield host, url


@pytest.mark.parametrize("content_type", [JSON, NDJSON])
async def test_a_disconnect_during_upload_runs_nothing(hosted, content_type, caplog):
    (host, url), tasks = hosted, asyncio.all_tasks()
    body = json.dumps(call("mark", {"name": "ran"}, version=None)).encode()
    headers = {"Content-Type": content_type, "Accept": BOTH, "Content-Length": len(body) + 1}
    async with dial(url, head(url, headers) + body):
        await soon(host.marks["entered"].wait())
    await host.check_recovery(url, tasks)
    assert not host.marks["ran"].is_set()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_a_disconnect_cancels_a_modern_handler(hosted):
    (host, url), tasks = hosted, asyncio.all_tasks()
    async with dial(url, post(url, call("wait", {"name": "x"}))):
        await soon(host.marks["x started"].wait())
    await host.check_recovery(url, tasks)
    assert host.marks["x cancelled"].is_set()


async def test_a_disconnect_lets_a_handshake_handler_finish(hosted):
    (host, url), tasks = hosted, asyncio.all_tasks()
    # The modern call beside it shows when the server has seen the disconnect.
    calls = [call("wait", {"name": "x"}, version=HANDSHAKE), call("wait", {"name": "y"}, id=2)]
    async with dial(url, head(url, DUPLEX) + chunk(b"".join(map(line_of, calls)))):
        await soon(host.marks["y started"].wait())
    await soon(host.marks["y cancelled"].wait())
    host.marks["x"].set()
    await host.check_recovery(url, tasks)
    assert host.marks["x finished"].is_set()


async def test_a_disconnect_drops_the_calls_that_have_not_started():
    host = Host(calls_per_connection=1)
    calls = [call("wait", {"name": name}, id=name) for name in "xyz"]
    async with serve(host, lifespan="off") as url:
        body = chunk(b"".join(map(line_of, calls))) + chunk(b"")
        async with dial(url, head(url, DUPLEX) + body):
            await soon(host.marks["x started"].wait())
        await soon(host.marks["left"].wait())
    assert not host.marks["y started"].is_set()


@pytest.mark.parametrize("version", ERAS)
async def test_a_disconnect_during_a_reply_closes_its_source(hosted, version):
    (host, url), tasks = hosted, asyncio.all_tasks()
    host.marks["x"].set()
    async with dial(url, post(url, endless(version))) as (reader, _):
        await soon(reader.readexactly(MIB))
    await host.check_recovery(url, tasks)
    assert host.marks["x closed"].is_set()


@pytest.mark.parametrize(
    "message", [endless(), call("table", {"size": 8 * MIB})], ids=["streamed", "whole"]
)
async def test_a_stalled_reader_pauses_the_source_and_then_loses_its_call(hosted, message):
    (host, url), tasks = hosted, asyncio.all_tasks()
    host.marks["x"].set()
    async with dial(url, post(url, message)):
        await host.check_recovery(url, tasks)
    assert host.server.poured < 16 * MIB


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs TCP_USER_TIMEOUT")
async def test_run_drops_the_connection_of_a_stalled_reader():
    with launch(*command("http", stalled_write=0.3)) as server:
        async with connect(server.url) as peer:
            await peer.call("mark", {"name": "x"})
            async with dial(server.url, post(server.url, endless())) as (_, writer):
                await peer.call("wait", {"name": "x closed"})
                # Reading would end the stall. A write shows whether the server's socket is there.
                async with asyncio.timeout(30):
                    while not writer.is_closing():
                        writer.write(b"\r\n")
                        await asyncio.sleep(0.05)
            assert text_of(await peer.call("echo")) == "hi"


async def test_an_ndjson_body_is_served_as_it_arrives():
    async with http_peer(message_size=1000) as peer:
        first = line_of(call("wait", {"name": "x"}, id="slow")) + line_of(call("echo", id=1))
        async with dial(peer.url, head(peer.url, DUPLEX) + chunk(first)) as (reader, writer):

            async def reply_to(data):
                writer.write(chunk(data))
                return json.loads(await soon(read_chunk(reader)))

            assert b" 200 " in await soon(reader.readuntil(b"\r\n\r\n"))
            assert json.loads(await read_chunk(reader))["id"] == 1
            assert (await reply_to(b"{not json\n"))["error"]["code"] == -32700
            large = line_of(call("echo", {"text": "x" * 1000}, id=2))
            assert "Limits.message_size" in (await reply_to(large))["error"]["message"]
            assert (await reply_to(line_of(call("fail", {"how": "auth"}, id=3))))["id"] == 3
            export = await reply_to(line_of(call("export", {"count": 100})))
            assert text_of(export["result"]) == rows(100)
            writer.write(chunk(line_of(cancelled("slow"))))
            writer.write(chunk(b""))
            assert await soon(read_chunk(reader)) == b""
        assert peer.marks["x cancelled"].is_set()


@pytest.mark.parametrize("accept", [JSON, SSE])
@pytest.mark.parametrize(
    ("content_type", "frame"),
    [(NDJSON, "{}\r\n\r\n"), (SSE, ": note\nevent: message\ndata: {}\n\n")],
)
async def test_a_framed_body_of_many_calls(content_type, frame, accept):
    calls = [call("wait", {"name": "x"}), call("mark", {"name": "x"}, id=2), cancelled(9)]
    body = "".join(frame.format(json.dumps(message)) for message in calls).rstrip()
    headers = {"Content-Type": content_type, "Accept": accept}
    async with http_peer() as peer:
        response = await peer.http.post(peer.url, content=body, headers=headers)
        empty = await peer.http.post(peer.url, content=b"", headers=headers)
    replies = response.json() if accept == JSON else messages_in(response)
    assert {reply["id"]: text_of(reply["result"]) for reply in replies} == {1: "x", 2: ""}
    assert empty.status_code == 202


@pytest.mark.parametrize("accept", [JSON, NDJSON])
async def test_a_framed_body_allows_no_batch_that_its_revision_does_not(accept):
    headers = {"Content-Type": NDJSON, "Accept": accept}
    async with http_peer(HANDSHAKE) as peer:
        for batch in ([], [call("echo", version=HANDSHAKE)]):
            response = await peer.http.post(peer.url, content=line_of(batch), headers=headers)
            assert response.json()["error"]["code"] == -32600


async def test_past_the_limit_of_calls_the_status_is_503_however_many_listen():
    async with http_peer(HANDSHAKE, calls=20, keep_alive=0.01) as peer, peer.get():
        waits = [peer.call("wait", {"name": str(n)}, id=n) for n in range(20)]
        holding = asyncio.gather(*waits)
        for number in range(20):
            await soon(peer.marks[f"{number} started"].wait())
        response = await peer.post(call("echo"))
        for number in range(20):
            peer.marks[str(number)].set()
        await holding
    assert (response.status_code, response.headers.get("retry-after")) == (503, "1")
    assert "Limits.calls" in response.json()["error"]["message"]


async def test_a_whole_result_over_its_limit_is_a_tool_error():
    async with http_peer(result_size=1000) as peer:
        assert "Limits.result_size" in text_of(await peer.call("echo", {"text": "x" * 1000}))


async def test_a_stream_that_logs_inside_a_batch_goes_out_whole():
    async def export(ctx: Context):
        for step in range(20):
            yield "x" * 200_000
            await ctx.report_progress(step)

    app = HttpTransport(SimpleMCP(tools=[export]))
    async with serve(app) as address, connect(address, "2025-03-26") as peer:
        batch = [call("export", version=peer.version, meta={"progressToken": 1})]
        response = await peer.http.post(
            address, json=batch, headers={"Accept": "text/event-stream"}
        )
    [reply] = json.loads(response.text.rpartition("data: ")[2])
    assert len(text_of(reply["result"])) == 4_000_000
