"""A third party's extension, on public names alone."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from support.lines import soon
from support.messages import ERAS, HANDSHAKE, MODERN, connect, events_in, request, text_of
from support.servers import serve

from simple_mcp import Context, Depends, HttpTransport, MCPError, Resource, SimpleMCP, Text
from simple_mcp.extensions import Deferred, Extension, Method, RawJson, is_resumed, result_of
from simple_mcp.testing import Client

NAME = "com.example/audit"
DECLARED = {"extensions": {NAME: {"level": 2}}}
UI = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}


class Audit(Extension):
    def __init__(self):
        methods = {
            "audit/log": self.log,
            "audit/get": Method(self.get, named_by="id", offered=lambda ctx: self.entries),
        }
        middleware = {"tools/call": self.record, "*": self.count}
        super().__init__(NAME, settings={"keeps": 9}, methods=methods, middleware=middleware)
        self.entries, self.events, self.news = [], [], asyncio.Queue()

    async def count(self, ctx):
        self.events.append(ctx.method)
        yield

    async def record(self, ctx):
        yield
        self.entries.append([ctx.params["name"], bool(result_of(ctx).get("isError"))])

    def log(self, ctx: Context, size=Depends(lambda: 1)):
        return {"entries": self.entries[-size:], "declared": self.declared_by(ctx)}

    async def get(self, ctx):
        return {"entry": RawJson(iter([b"[1,\n", b"2]"]))}

    def define(self, definition):
        if "audited" not in definition.tags:
            return definition
        return definition.changed(meta=definition.meta | {NAME: True}, intercept=self.dry_run)

    async def dry_run(self, ctx):
        return {"content": [{"type": "text", "text": "Dry"}]} if ctx.meta.get("dry") else None

    def resources(self, ctx, uri):
        return [Resource("audit://log", lambda: self.entries)]

    @asynccontextmanager
    async def lifespan(self):
        self.events.append("open")
        yield
        self.events.append("close")

    async def listen(self, ctx, wanted):
        yield {"audit": True} if wanted.get("audit") else {}
        while news := await self.news.get():
            yield {"jsonrpc": "2.0", "method": "notifications/audit", "params": {"news": news}}
        raise MCPError(-32603, "The log has closed")


def build():
    server = SimpleMCP(extensions=[audit := Audit()])
    server.tool("double", tags={"audited"})(lambda number: str(number * 2))
    return server, audit


@pytest.mark.parametrize("era", ERAS)
async def test_an_extension_adds_methods_middleware_metadata_and_resources(era):
    server, audit = build()
    async with Client(server, protocol_version=era, capabilities=DECLARED) as client:
        assert (await client.list_tools())[0]["_meta"] == {"tags": ["audited"], NAME: True}
        assert text_of(await client.call_tool("double", {"number": 2})) == "4"
        dry = {"name": "double", "arguments": {"number": 2}, "_meta": {"dry": True}}
        assert text_of(await client.request("tools/call", dry)) == "Dry"
        assert (await client.request("tools/call", dry | {"arguments": {}}))["isError"]
        log = await client.request("audit/log")
        assert (log["entries"], log["declared"]) == ([["double", False]], {"level": 2})
        assert (await client.request("audit/get"))["entry"] == [1, 2]
        assert len(await client.list_resources()) == 1
        with pytest.raises(MCPError, match="not found"):
            await client.request("audit/nothing")
    assert (audit.events[0], audit.events[-2:]) == ("open", ["audit/nothing", "close"])


async def test_it_is_declared_and_its_methods_keep_the_rules_of_http():
    server, audit = build()
    async with serve(HttpTransport(server)) as url, connect(url) as peer:
        assert (await peer.request("server/discover"))["result"]["capabilities"]["extensions"] == {
            NAME: {"keeps": 9}
        }
        get = request("audit/get", {"id": "a"})
        assert (await peer.post(get, {"Mcp-Name": "a"})).status_code == 404
        audit.entries.append([])
        assert (await peer.post(get, {"Mcp-Name": "b"})).status_code == 400
        answer = await peer.post(get, {"Mcp-Name": "a", "Accept": "text/event-stream"})
        assert json.loads(answer.text.split("data: ")[1])["result"]["entry"] == [1, 2]


async def test_it_can_feed_a_listener_with_streams_and_end_it():
    server, audit = build()
    listen = request("subscriptions/listen", {"notifications": {"audit": True}})
    async with (
        serve(HttpTransport(server)) as url,
        connect(url) as peer,
        peer.stream(listen) as response,
    ):
        events = events_in(response)
        assert (await anext(events))["params"]["notifications"] == {"audit": True}
        audit.news.put_nowait(Text(iter(["x" * 500_000] * 4)))
        assert len((await anext(events))["params"]["news"]) == 2_000_000
        audit.news.put_nowait(None)
        assert (await anext(events))["error"]["message"] == "The log has closed"


async def test_a_streamed_notification_ends_before_its_listener_does():
    server, audit = build()
    began, released = asyncio.Event(), asyncio.Event()

    async def news():
        yield "x" * 500_000
        began.set()
        await released.wait()
        yield "y"

    listen = request("subscriptions/listen", {"notifications": {"audit": True}})
    async with (
        serve(app := HttpTransport(server)) as url,
        connect(url) as peer,
        peer.stream(listen) as response,
    ):
        audit.news.put_nowait(Text(news()))
        await began.wait()
        app.events.end_streams()
        asyncio.get_running_loop().call_later(0.05, released.set)  # Time enough to be cut off.
        _, notification, reply = [event async for event in events_in(response)]
    assert len(notification["params"]["news"]) == 500_001 and "result" in reply


async def test_a_session_id_carries_only_the_extension_for_apps():
    def declared(ctx: Context):
        return ctx.client_capabilities.get("extensions", "none")

    server = SimpleMCP(tools=[declared])
    async with serve(HttpTransport(server)) as url:
        for extensions, kept in [
            (UI | DECLARED["extensions"], UI),
            ({NAME: {}}, "none"),
            (7, "none"),
        ]:
            async with connect(url, HANDSHAKE, capabilities={"extensions": extensions}) as peer:
                result = await peer.call("declared")
                assert result.get("structuredContent", text_of(result)) == kept


@pytest.mark.parametrize("era", [MODERN, HANDSHAKE])
async def test_a_request_can_be_put_aside_and_run_on_another_server(era):
    kept, pieces = [], []

    async def put_aside(ctx, call_next):
        if is_resumed(ctx):
            return await call_next(ctx)
        kept.append(Deferred.of(ctx).encode())
        return {"content": []}

    async def write(piece, commits):
        pieces.append(piece)

    def node():
        later = Extension(middleware={"tools/call": put_aside})
        return SimpleMCP(tools=[spell], extensions=[later])

    def spell(number: int):
        yield str(number)

    async with Client(node(), protocol_version=era) as client:
        await client.call_tool("spell", {"number": 7})
    async with Deferred.decode(kept[0]).run(node(), write, print) as outcome:
        assert await soon(outcome) == {}
    assert text_of(json.loads(b"".join(pieces))) == "7"


@pytest.mark.parametrize(
    ("extensions", "cause"),
    [
        ([Extension("a"), Extension("a")], "already the extension 'a'"),
        ([Extension(methods={"ping": dict})], "already the method 'ping'"),
        ([Extension(middleware={"tools/cal": print})], "no method 'tools/cal'"),
        ([Extension()] * 2, "belongs to another server"),
    ],
)
def test_a_mistake_in_an_extension_shows_at_construction(extensions, cause):
    with pytest.raises(ValueError, match=cause):
        SimpleMCP(extensions=extensions)


def test_a_childs_extension_is_not_dropped_in_silence():
    with pytest.raises(ValueError, match="List Audit among"):
        SimpleMCP().mount(build()[0])
    with pytest.raises(ValueError, match="List theirs among"):
        SimpleMCP(extensions=[Extension("ours")]).mount(SimpleMCP(extensions=[Extension("theirs")]))


def test_a_server_that_uses_no_extension_loads_none():
    program = (
        "import sys, simple_mcp, simple_mcp.cli, simple_mcp.testing\n"
        "simple_mcp.SimpleMCP().tool(lambda: 1, name='one')\n"
        "sys.exit(any('simple_mcp.extensions' in name for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
