"""Where progress and logs go: the request's own stream, the notify hook, and the GET stream."""

import asyncio
import json
import os
import re
import subprocess
import sys

import pytest
from support.listeners import FORMS, TOOLS, accept, at, heard, listening, nodes, response_to
from support.messages import (
    ERAS,
    HANDSHAKE,
    PREFIX,
    call,
    connect,
    events_in,
    initialize,
    messages_in,
    text_of,
)
from support.tools import INTERNAL, client_for, error_of

from simple_mcp import Context, Depends, MCPError, SimpleMCP, Transport, User
from simple_mcp.testing import Client

JSON_ONLY = {"Accept": "application/json"}
LEVELS = ["debug", "info", "warning", "error"]


def make_server(**options):
    server = SimpleMCP(**options)
    server.resource("note://a")(lambda: "a")

    @server.tool
    async def logs(ctx: Context):
        for level in LEVELS:
            await getattr(ctx, level)(level)
        return "logged"

    @server.tool
    def steps(ctx: Context):
        for step in (1, 1, 0.5, float("nan"), float("inf"), 2):
            ctx.wait(ctx.report_progress(step, float("inf") if step == 2 else 2, "working"))

    @server.tool
    async def asks(ctx: Context):
        return (await ctx.elicit("Name?", str)).data

    return server


def params_in(response):
    return [message["params"] for message in messages_in(response)[:-1]]


@pytest.mark.parametrize("version", [*ERAS, "2024-11-05"])
async def test_progress_only_grows_and_only_goes_to_who_asked(version):
    async with nodes(make_server()) as [url], connect(url, version) as peer:
        asked = await peer.post(call("steps", version=version, meta={"progressToken": 0}))
        unasked = await peer.post(call("steps", version=version))
    common = {"progressToken": 0} | ({} if version == "2024-11-05" else {"message": "working"})
    assert params_in(asked) == [common | {"progress": 1, "total": 2}, common | {"progress": 2}]
    assert unasked.headers["content-type"] == "application/json"


@pytest.mark.parametrize(
    ("level", "expected"), [(None, []), ("warning", LEVELS[2:]), ("debug", LEVELS)]
)
async def test_a_modern_request_gets_the_logs_it_asks_for(level, expected):
    async with nodes(make_server()) as [url], connect(url) as peer:
        response = await peer.post(call("logs", meta=level and {PREFIX + "logLevel": level}))
    assert params_in(response) == [{"level": one, "data": one} for one in expected]


async def test_a_session_with_no_level_gets_info_on_its_get_stream_and_then_sets_one():
    async with nodes(make_server()) as [url], connect(url, HANDSHAKE) as peer:
        async with listening(peer) as messages:
            assert params_in(await peer.post(call("logs", version=HANDSHAKE))) == []
            assert await heard(messages, 3) == LEVELS[1:]
        assert (await peer.request("logging/setLevel", {"level": "loud"}))["error"][
            "code"
        ] == -32602
        await peer.request("logging/setLevel", {"level": "error"})
        response = await peer.post(call("logs", version=HANDSHAKE))
    assert params_in(response) == [{"level": "error", "data": "error"}]


async def test_a_connection_keeps_its_level():
    async with Client(make_server(), protocol_version=HANDSHAKE) as client:
        await client.call_tool("logs")
        await client.request("logging/setLevel", {"level": "error"})
        await client.call_tool("logs")
    assert [one["params"]["data"] for one in client.notifications] == [*LEVELS[1:], "error"]


@pytest.mark.parametrize("is_async", [True, False])
async def test_the_hook_gets_what_no_stream_carries_under_the_session_id(is_async):
    published = []

    def hook(channel, message):
        published.append((channel, message["params"]["progress"]))
        return asyncio.sleep(0) if is_async else None

    async with nodes(make_server(notify=hook)) as [url]:
        for era in ERAS:
            async with connect(url, era) as peer:
                message = call("steps", version=era, meta={"progressToken": 1})
                assert len(params_in(await peer.post(message))) == 2
                assert params_in(await peer.post(message, JSON_ONLY)) == []
    session_id = peer.http.headers["Mcp-Session-Id"]
    assert published == [(session_id, 1), (session_id, 2)]


async def test_a_failing_hook_fails_a_publish_but_no_call(caplog):
    async def hook(channel, message):
        raise ConnectionError("down")

    server = make_server(notify=hook)
    async with nodes(server) as [url], connect(url, HANDSHAKE) as peer:
        assert text_of(await peer.call("logs")) == "logged"
    assert "could not be published" in caplog.text
    with pytest.raises(ConnectionError):
        await server.notify_tools_changed()


async def test_the_hook_carries_answers_between_nodes_but_is_no_store():
    async def hook(channel, message):
        for server in servers:
            await server.events.emit(channel, message)

    servers = [make_server(notify=hook), make_server(notify=hook)]
    async with (
        nodes(*servers) as [here, there],
        connect(here, HANDSHAKE, capabilities=FORMS) as peer,
    ):
        async with peer.stream(call("asks", version=HANDSHAKE)) as response:
            messages = events_in(response)
            await at(peer, there).post(response_to(await anext(messages), result=accept("a")))
            assert text_of((await anext(messages))["result"]) == "a"
        refusal = await peer.request("resources/subscribe", {"uri": "note://a"})
        assert "bus=" in refusal["error"]["message"]
        hello = await peer.request("initialize", {"protocolVersion": HANDSHAKE})
        assert hello["result"]["capabilities"]["resources"]["subscribe"] is False


async def test_one_message_goes_to_one_of_a_sessions_streams():
    server = make_server()
    async with nodes(server) as [url], connect(url, HANDSHAKE) as peer:
        session_id = peer.http.headers["Mcp-Session-Id"]
    async with server.events.listen(session_id) as older:
        async with server.events.listen(session_id) as newer:
            await server.events.emit(session_id, {"method": "first"})
            await server.notify_tools_changed()
            assert await heard(newer, 2) == ["first", TOOLS]
        await server.events.emit(session_id, {"method": "second"})
        assert await heard(older) == ["second"]


async def test_listening_takes_only_the_callers_own_session_id():
    server = make_server()
    async with nodes(server) as [url], connect(url, HANDSHAKE) as peer:
        session_id = peer.http.headers["Mcp-Session-Id"]
    for given, user, status in [(session_id, User("bob"), 404), ("!1/changes", None, 400)]:
        with pytest.raises(MCPError) as caught:
            async with server.events.listen(given, user=user):
                pass
        assert caught.value.status == status


@pytest.mark.parametrize("suffix", ["", "/sse"])
async def test_the_get_stream_opens_with_an_id_and_numbers_its_events(suffix):
    server = make_server()
    async with nodes(server) as [url], connect(url, HANDSHAKE) as peer:
        async with at(peer, url + suffix).get() as response:
            await server.notify_tools_changed()
            lines = response.aiter_lines()
            text = "\n".join([await anext(lines) for _ in range(6)])
        assert re.fullmatch(r"id: (\w+)-0\ndata: \n\nid: \1-1\n(event: .*\n)?data: \{.*\n?", text)
        del peer.http.headers["Mcp-Session-Id"]
        async with at(peer, url + suffix).get() as response:
            assert response.status_code == 400


BUSY_SERVER = """
import sys
from simple_mcp import Context, SimpleMCP

async def busy(ctx: Context):
    await ctx.report_progress(1)
    for message in sys.argv[2:]:
        await ctx.report_progress(2, message=message)
        await ctx.info("Crunching")
    open(sys.argv[1]).close()  # Blocks the loop until the client has heard.

SimpleMCP(tools=[busy]).run()
"""


@pytest.mark.posix
@pytest.mark.parametrize("words", [[], ["Loaded"]])
def test_progress_leaves_before_a_busy_tool_goes_on(tmp_path, words):
    os.mkfifo(gate := tmp_path / "gate")
    lines = [initialize(), call("busy", meta={"progressToken": 1}, version=HANDSHAKE)]
    command = [sys.executable, "-c", BUSY_SERVER, gate, *words]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            server.stdin.write(b"".join(json.dumps(line).encode() + b"\n" for line in lines))
            server.stdin.flush()
            heard = [json.loads(server.stdout.readline()) for _ in range(4 if words else 2)]
        finally:
            gate.open("w").close()
    assert heard[1]["method"] == "notifications/progress"
    if words:
        assert heard[2]["params"]["message"] == "Loaded"
        assert heard[3]["params"]["data"] == "Crunching"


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
