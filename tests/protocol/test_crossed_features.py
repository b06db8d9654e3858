"""Where two features meet: batches and streams, questions and arguments, limits and ids."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Any

import httpx
import pytest
from support.messages import (
    ERAS,
    HANDSHAKE,
    MODERN,
    call,
    connect,
    events_in,
    initialize,
    messages_in,
    text_of,
)
from support.servers import serve

from simple_mcp import Context, HttpTransport, Limits, MCPError, Resource, SimpleMCP
from simple_mcp.codecs import NdjsonCodec
from simple_mcp.testing import Client

ACCEPT = {"action": "accept"}


@pytest.mark.parametrize("version", ERAS)
async def test_each_run_gets_the_arguments_as_they_were_sent(version):
    async def add_tenant(ctx, call_next):
        if ctx.method == "tools/call":
            ctx.params["arguments"]["order"]["ids"].append("tenant")
        return await call_next(ctx)

    async def ship(ctx: Context, order: dict[str, Any]):
        order["ids"].pop(0)
        await ctx.elicit("Ship?")
        return str(order["ids"])

    server = SimpleMCP(tools=[ship], middleware=[add_tenant])
    async with Client(server, protocol_version=version, answers=[ACCEPT]) as client:
        result = await client.call_tool("ship", {"order": {"ids": [1, 2]}})
    assert text_of(result) == "[2, 'tenant']"


async def test_a_refusal_is_never_taken_for_consent():
    async def wipe(ctx: Context):
        return "wiped" if await ctx.elicit("Wipe?") else "kept"

    async with Client(SimpleMCP(tools=[wipe]), answers=[{"action": "decline"}]) as client:
        assert (await client.call_tool("wipe"))["isError"]


async def test_an_oversized_answer_ends_the_wait_for_it():
    async def ask(ctx: Context):
        return (await ctx.elicit("Name?", str)).action

    server = SimpleMCP(tools=[ask], limits=Limits(message_size=1000))
    answers = [{"action": "accept", "content": {"value": "x" * 2000}}]
    async with Client(server, protocol_version=HANDSHAKE, answers=answers) as client:
        assert text_of(await asyncio.wait_for(client.call_tool("ask"), 10)) == "cancel"


@pytest.mark.parametrize("step", [1, 100, 10_000])
def test_an_oversized_line_is_refused_with_the_id_at_its_end(step):
    line = json.dumps({"method": "ping", "params": {"x": "y" * 3000}, "jsonrpc": "2.0", "id": 7})
    data, decoder = f"{line}\n[]\n".encode(), NdjsonCodec.decoder(1000)
    refusal, after = [
        message
        for at in range(0, len(data), step)
        for message in decoder.feed(data[at : at + step])
    ]
    assert (refusal.request_id, refusal.status, after) == (7, 413, [])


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


async def test_an_error_that_cannot_be_encoded_is_still_an_error():
    def fail():
        data = []
        data.append(data)
        raise MCPError(1, "No", data)

    async with Client(SimpleMCP(tools=[fail])) as client:
        with pytest.raises(MCPError, match="Internal error"):
            await asyncio.wait_for(client.call_tool("fail"), 10)


async def test_a_flood_of_lines_is_refused_before_all_are_read():
    async with serve(HttpTransport(SimpleMCP())) as address, httpx.AsyncClient() as http:
        headers = {"Content-Type": "application/x-ndjson"}
        response = await http.post(address, content=b"x\n" * 1_000_000, headers=headers)
    assert "batch_size" in response.json()["error"]["message"]


async def test_a_body_declared_too_large_is_refused_though_it_never_comes():
    async with serve(HttpTransport(SimpleMCP())) as address:
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(address).port)
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n")
        writer.write(b"Content-Length: 99999999\r\n\r\n")
        assert b" 413 " in await asyncio.wait_for(reader.readline(), 10)
        writer.close()


async def test_a_keep_alive_during_slow_middleware_leaves_room_for_a_listen_stream():
    opened = asyncio.Event()

    async def gate(ctx, call_next):
        await opened.wait()
        return await call_next(ctx)

    app = HttpTransport(SimpleMCP(middleware=[gate], limits=Limits(keep_alive=0.01)))
    async with (
        serve(app) as address,
        connect(address, MODERN) as peer,
        peer.stream(peer.message("subscriptions/listen", {"notifications": {}})) as reply,
    ):
        opened.set()
        first = await anext(events_in(reply))
    assert first["method"] == "notifications/subscriptions/acknowledged"


async def test_a_get_stream_that_said_nothing_still_ends_with_an_event_id():
    app = HttpTransport(SimpleMCP(limits=Limits(listen_age=0.01)))
    async with serve(app) as address, connect(address, "2025-06-18") as peer:
        response = await peer.http.get(address)
    assert messages_in(response) == []
    assert "\nid: " in response.text


async def test_a_list_function_that_raises_denies_an_update_and_nothing_more():
    working, heard = [True], asyncio.Queue()

    async def resources(ctx):
        assert working
        return [Resource("notes://one", lambda: "")]

    server = SimpleMCP(resources=resources)
    async with Client(
        server, protocol_version=HANDSHAKE, on_notification=heard.put_nowait
    ) as client:
        await client.request("resources/subscribe", {"uri": "notes://one"})
        working.clear()
        await server.notify_resource_updated("notes://one")
        await server.notify_resources_changed()
        assert (await heard.get())["method"] == "notifications/resources/list_changed"


BUSY_SERVER = """
import sys
from simple_mcp import Context, SimpleMCP

async def busy(ctx: Context):
    await ctx.report_progress(1)
    open(sys.argv[1]).close()  # Blocks the loop until the client has heard.

SimpleMCP(tools=[busy]).run()
"""


def test_progress_leaves_before_a_busy_tool_goes_on(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    lines = [initialize(), call("busy", meta={"progressToken": 1})]
    command = [sys.executable, "-c", BUSY_SERVER, gate]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            server.stdin.write(b"".join(json.dumps(line).encode() + b"\n" for line in lines))
            server.stdin.flush()
            heard = [json.loads(server.stdout.readline()) for _ in lines]
        finally:
            gate.open("w").close()
    assert heard[1]["method"] == "notifications/progress"
