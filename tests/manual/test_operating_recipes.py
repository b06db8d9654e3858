"""The recipes of docs/operating.md as they are written there, on two nodes."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.clusters import running_redis
from support.listeners import FORMS, accept, at, bearer, eventually
from support.manual import example_under
from support.messages import ERAS, call, connect, text_of
from support.servers import free_port, launch

from simple_mcp import Context, MCPError, SimpleMCP
from simple_mcp.testing import Client

IMPORTS = """
from starlette.applications import Starlette
from starlette.routing import Route
from simple_mcp import BearerAuth, HttpTransport, SimpleMCP, ToolError, ToolResult, User
"""
TOOLS = """
@server.tool
async def export(ctx: Context, ending: str = "ok", pause: float = 0):
    if ending == "asked":
        await ctx.elicit("Sure?")
    yield "a" * 2**17
    yield "b" * 2**17
    await asyncio.sleep(pause)
    if ending == "failed":
        raise ToolError("The disk broke")
    yield "z"

@server.tool
def decline():
    return ToolResult("No", is_error=True)

server.run("http", port=0, auth=BearerAuth(User), fallback=routes)
"""


def recipe(heading):
    return example_under("operating.md", heading)


@pytest.fixture(scope="module")
def urls():
    program = IMPORTS + recipe("A rate limit for each caller") + recipe("Metrics") + TOOLS
    with running_redis() as redis, contextlib.ExitStack() as stack:
        options = {"env": {"REDIS_URL": redis.url}}
        nodes = [stack.enter_context(launch("-c", program, **options)) for _ in range(2)]
        yield [node.url for node in nodes]
    assert "Traceback" not in "".join(nodes[0].log + nodes[1].log)


async def test_the_rate_limit_counts_each_caller_across_nodes(urls):
    async with connect(urls[0], headers=bearer("ada")) as ada:
        peers = [at(ada, url) for url in urls]
        responses = await asyncio.gather(*(one.post(call("absent")) for one in peers * 55))
        assert Counter(response.status_code == 429 for response in responses) == {
            False: 100,
            True: 10,
        }
        for peer in peers:
            refused = await peer.post(call("export"))
            assert refused.status_code == 429 and 0 < int(refused.headers["retry-after"]) <= 60
            assert refused.json()["error"]["message"] == "Over the limit of 100 per 1 minute"
            assert "result" in await peer.request("tools/list")
            assert (await peer.post(call("export"), bearer("bob"))).status_code == 200


async def test_with_redis_down_the_rate_limit_lets_no_tool_run(monkeypatch):
    monkeypatch.setenv("REDIS_URL", f"redis://127.0.0.1:{free_port()}")
    exec(recipe("A rate limit for each caller"), names := {})
    async with Client(SimpleMCP(middleware=[names["rate_limit"]])) as client:
        assert await client.list_tools() == []
        with pytest.raises(MCPError, match="Internal error"):
            await client.call_tool("any")


async def test_metrics_count_a_streams_duration_and_outcome(urls):
    async def samples():
        text = (await peer.http.get(urls[0].replace("/mcp", "/metrics"))).text
        return Counter(
            {
                (one.name.split("_")[-1], one.labels["tool"], one.labels["outcome"]): one.value
                for family in text_string_to_metric_families(text)
                for one in family.samples
                if one.name in ("mcp_tool_seconds_count", "mcp_tool_seconds_sum")
            }
        )

    async def has_seen_the_client_leave():
        return (await samples())["count", "export", "cancelled"]

    async with connect(urls[0], headers=bearer("eve"), capabilities=FORMS) as peer:
        before = await samples()
        assert text_of(await peer.call("export", {"pause": 0.1})).endswith("z")
        assert (await peer.call("export", {"pause": 0.1, "ending": "failed"}))["isError"]
        assert "inputRequests" in await peer.call("export", {"ending": "asked"})
        assert "error" in await peer.request("tools/call", {"name": "made up"})
        assert (await peer.call("decline"))["isError"]
        async with peer.stream(call("export", {"pause": 60})):
            pass
        await eventually(has_seen_the_client_leave)
        added = await samples() - before
    outcomes = [("export", outcome) for outcome in ("ok", "failed", "asked", "cancelled")]
    counts = {tuple(labels): value for (kind, *labels), value in added.items() if kind == "count"}
    assert counts == dict.fromkeys(outcomes, 1) | {("other", "failed"): 2}
    # Each paused after its first bytes had left.
    assert min(added["sum", "export", "ok"], added["sum", "export", "failed"]) > 0.09


@pytest.mark.parametrize("era", ERAS)
async def test_a_hosts_own_argument_is_dropped(era):
    async def greet(ctx: Context, name: str) -> str:
        return (
            f"{(await ctx.elicit('How?', str)).data} {name}{(await ctx.elicit('And?', str)).data}"
        )

    names = {"Context": Context, "AsyncIterator": AsyncIterator}
    exec(recipe("A host's own arguments"), names)
    server = SimpleMCP(tools=[greet], middleware=[names["drop_call_id"]])
    answers = [accept("Hi"), accept("!")]
    async with Client(server, protocol_version=era, answers=answers) as client:
        result = await client.call_tool("greet", {"name": "Ada", "toolCallId": "call_1"})
        assert text_of(result) == "Hi Ada!"
        assert "nmae" in text_of(await client.call_tool("greet", {"name": "Ada", "nmae": "Ada"}))
