"""Tracing, with OpenTelemetry's own SDK."""

import asyncio
from contextlib import suppress

import pytest
from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind
from support.lines import soon
from support.messages import ERAS, HANDSHAKE, MODERN, connect, text_of
from support.servers import serve

from simple_mcp import Context, HttpTransport, MCPError, SimpleMCP, Tool, ToolError, ToolResult
from simple_mcp.extensions import Tasks, Tracing
from simple_mcp.testing import Client

YEAR = [{"action": "accept", "content": {"value": 2026}}]


def parent(trace_id=7):
    return {"traceparent": f"00-{trace_id:032x}-{9:016x}-01", "baggage": f"tenant={trace_id}"}


class Telemetry:
    """One node's."""

    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("tests").start_as_current_span

    def server(self, *tools, extensions=(), **options):
        return SimpleMCP(tools=tools, extensions=[Tracing(self.provider), *extensions], **options)

    @property
    def spans(self):
        spans = self.exporter.get_finished_spans()
        return [span for span in spans if span.name not in ("initialize", "tasks/get")]


@pytest.fixture
def telemetry(caplog):
    yield Telemetry()
    assert [one for one in caplog.get_records("call") if "opentelemetry" in one.name] == []


def call(client, name, meta=None):
    return client.request("tools/call", {"name": name, "_meta": parent() if meta is None else meta})


@pytest.mark.parametrize("era", ERAS)
async def test_a_span_continues_the_callers_trace_into_a_mounted_tool(telemetry, era):
    def add():
        with telemetry.span("arithmetic"):
            return baggage.get_baggage("tenant")

    (server := telemetry.server()).mount(SimpleMCP(tools=[add]), "math")
    async with serve(HttpTransport(server)) as url, connect(url, era) as peer:
        assert text_of(await peer.call("math_add", meta=parent())) == "7"
    inner, outer = telemetry.spans
    assert (outer.name, outer.kind) == ("tools/call math_add", SpanKind.SERVER)
    assert (outer.context.trace_id, outer.parent.span_id, outer.status.is_ok) == (7, 9, True)
    assert inner.parent.span_id == outer.context.span_id
    attributes = dict(outer.attributes)
    if era == HANDSHAKE:
        session = attributes.pop("mcp.session.id")
        assert session == telemetry.exporter.get_finished_spans()[0].attributes["mcp.session.id"]
        assert session not in peer.http.headers["Mcp-Session-Id"]
    assert attributes == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": era,
        "jsonrpc.request.id": "1",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "math_add",
    }


@pytest.mark.parametrize(
    "traceparent", ["nonsense", [7], "0" * 100_000], ids=["text", "list", "long"]
)
async def test_a_bad_parent_is_ignored(telemetry, traceparent):
    meta = {"traceparent": traceparent, "baggage": "a=" + "b" * 100_000}
    async with Client(telemetry.server(Tool(lambda: "", name="one"))) as client:
        await call(client, "one", meta | {"simple-mcp/trace-1": parent()})
    assert telemetry.spans[0].parent is None


async def test_a_hosts_span_is_the_parent_or_else_a_link(telemetry):
    async def host(scope, receive, send):
        with telemetry.span("POST"):
            await app(scope, receive, send)

    app = HttpTransport(telemetry.server())
    async with serve(host, lifespan="off") as url, connect(url) as peer:
        await peer.request("tools/list")
        await peer.request("tools/list", meta=parent())
    child, first, linked, second = telemetry.spans
    assert (child.parent, child.links) == (first.context, ())
    assert (linked.parent.span_id, linked.links[0].context) == (9, second.context)


async def test_a_span_lasts_through_its_stream_and_each_caller_has_its_own(telemetry):
    async def export():
        yield "." * 2_000_000
        await both.wait()
        with telemetry.span("last rows"):
            yield baggage.get_baggage("tenant")

    both = asyncio.Barrier(2)
    async with serve(HttpTransport(telemetry.server(export))) as url, connect(url) as peer:
        results = await asyncio.gather(*(peer.call("export", meta=parent(n)) for n in (1, 2)))
    assert [text_of(result)[-2:] for result in results] == [".1", ".2"]
    for trace_id in (1, 2):
        inner, outer = (span for span in telemetry.spans if span.context.trace_id == trace_id)
        assert (inner.name, inner.parent) == ("last rows", outer.context)
        assert inner.end_time <= outer.end_time
    assert not trace.get_current_span().get_span_context().is_valid


def fail(error):
    raise error


def midway():
    yield "." * 2_000_000
    raise ToolError("Midway")


async def slow():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("fn", "kind", "code", "text"),
    [
        (lambda: ToolResult("No", is_error=True), "tool_error", None, ""),
        (lambda: fail(ToolError("No")), "tool_error", None, "No"),
        (lambda: 1 / 0, "tool_error", None, "ZeroDivisionError"),
        (lambda needed: 1, "tool_error", None, "Invalid arguments"),
        (midway, "tool_error", None, "Midway"),
        (slow, "tool_error", None, "The call took longer"),
        (lambda: fail(MCPError(-32050, "Busy")), "-32050", "-32050", "Busy"),
        (lambda: fail(MCPError(-32602, "Yours")), None, "-32602", ""),
    ],
)
async def test_a_failure_is_what_the_client_was_told(telemetry, fn, kind, code, text):
    tool = Tool(fn, name="job", timeout=0.01 if fn is slow else None)
    async with Client(telemetry.server(tool)) as client:
        try:
            assert (await call(client, "job"))["isError"] and code is None
        except MCPError as error:
            assert str(error.code) == code
    [span] = telemetry.spans
    assert span.attributes.get("error.type") == kind
    assert span.attributes.get("rpc.response.status_code") == code
    assert span.status.is_ok == (kind is None)
    assert (span.status.description or "").startswith(text)
    assert len(span.events) == (text == "ZeroDivisionError")


async def test_span_names_never_hold_the_clients_text(telemetry):
    server, long = telemetry.server(), "x" * 5000
    server.prompt("greet")(lambda: "Hello")
    server.resource("notes://{name}")(lambda name: 1 / 0)
    async with Client(server) as client:
        for method, params in [
            (long, {"name": long}),
            ("tools/call", {"name": long}),
            ("tools/call", {"name": [1]}),
            ("prompts/get", {"name": long}),
            ("prompts/get", {"name": "greet"}),
            ("resources/read", {"uri": f"notes://{long}"}),
        ]:
            with suppress(MCPError):
                await client.request(method, params)
    names = ["_OTHER", *["tools/call"] * 2, "prompts/get", "prompts/get greet", "resources/read"]
    assert [span.name for span in telemetry.spans] == names
    assert max(len(one) for span in telemetry.spans for one in span.attributes.values()) == 512
    read = telemetry.spans[-1].attributes
    assert (read["mcp.resource.uri"][:9], read["error.type"]) == ("notes://x", "-32603")


async def year(ctx: Context):
    return f"{(await ctx.elicit('Which year?', int)).data} {baggage.get_baggage('tenant')}"


@pytest.mark.parametrize("era", ERAS)
async def test_a_question_is_no_error(telemetry, era):
    async with Client(telemetry.server(year), protocol_version=era, answers=YEAR) as client:
        assert text_of(await call(client, "year")) == "2026 7"
    assert [[event.name for event in span.events] for span in telemetry.spans] == [
        ["InputRequired"],
        [],
    ]
    assert all(span.status.is_ok and span.parent.span_id == 9 for span in telemetry.spans)


async def test_nor_is_a_cancellation(telemetry):
    async def wait():
        begun.set()
        await slow()

    begun = asyncio.Event()
    async with Client(telemetry.server(wait)) as client:
        calling = asyncio.create_task(call(client, "wait"))
        await soon(begun.wait())
        calling.cancel()
        await asyncio.wait([calling])
    [span] = telemetry.spans
    assert (span.status.is_ok, span.events[0].name) == (True, "CancelledError")


@pytest.mark.parametrize("meta", [parent(), {}], ids=["traced", "untraced"])
async def test_a_trace_follows_a_task_to_its_worker_on_another_node(telemetry, redis, meta):
    def node(telemetry, concurrency):
        tasks = Tasks(concurrency=concurrency)
        return telemetry.server(Tool(year, task=True), extensions=[tasks], bus=redis.url)

    worker = Telemetry()
    async with (
        Client(node(telemetry, 0), protocol_version=MODERN) as client,
        Client(node(worker, 1)),
    ):
        named = {"taskId": (await call(client, "year", meta))["taskId"]}
        async with asyncio.timeout(20):
            while (task := await client.request("tasks/get", named))["status"] != "completed":
                if answers := dict.fromkeys(task.get("inputRequests", ()), YEAR[0]):
                    await client.request("tasks/update", named | {"inputResponses": answers})
                await asyncio.sleep(0.005)
    assert text_of(task["result"]) == f"2026 {7 if meta else None}"
    created = telemetry.spans[0]
    assert len(worker.spans) == 2
    for run in worker.spans:
        assert (run.name, run.kind, run.status.is_ok) == (created.name, SpanKind.CONSUMER, True)
        assert run.context.trace_id == created.context.trace_id
        assert run.parent.span_id == created.context.span_id
