"""What `ctx.sample` sends is what its client can take."""

import pytest
from mcp import types
from support.messages import MODERN, text_of

from simple_mcp import Audio, Blob, Context, MCPError, Message, Resource, SimpleMCP, Text
from simple_mcp.testing import Client

USES = [{"type": "tool_use", "id": id, "name": "weather", "input": {}} for id in "ab"]
RESULT = {"type": "tool_result", "toolUseId": "a", "content": [{"type": "text", "text": "Sunny"}]}
ANSWER = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Yes"}}


async def sent(messages, version=MODERN, declared=None, **options):
    """The question's parameters, or else the tool's error."""
    asked = []

    async def tool(ctx: Context):
        await ctx.sample(messages, **options)

    def answer(question):
        asked.append(question["params"])
        return ANSWER

    client = Client(
        SimpleMCP(tools=[tool]),
        protocol_version=version,
        capabilities={"sampling": declared or {}},
        answers=answer,
    )
    async with client:
        result = await client.call_tool("tool")
    return asked[0] if asked else text_of(result)


@pytest.mark.parametrize("version", [MODERN, "2025-11-25"])
async def test_tool_blocks_are_kept_and_stay_in_one_message(version):
    turns = [Message("assistant", USES), Message("user", types.ToolResultContent(**RESULT))]
    first, second = (await sent(turns, version, {"tools": {}}))["messages"]
    assert first == {"role": "assistant", "content": USES}
    assert second["content"].items() >= RESULT.items()
    with pytest.raises(MCPError, match="did not declare"):
        await sent(turns, version)


@pytest.mark.parametrize(
    ("version", "declared", "is_sent"),
    [(MODERN, {}, False), (MODERN, {"context": {}}, True), ("2025-06-18", {}, True)],
)
async def test_context_is_asked_for_only_where_it_may_be(version, declared, is_sent):
    params = await sent("Hi", version, declared, include_context="thisServer")
    assert ("includeContext" in params) == is_sent


async def test_resources_become_text_or_are_refused():
    link = Resource("docs://a", lambda: "")
    messages = (await sent([Text("Notes", uri="docs://b"), link]))["messages"]
    assert [one["content"] for one in messages] == [
        {"type": "text", "text": "Notes"},
        {"type": "text", "text": "docs://a"},
    ]
    assert "can't be sent application/pdf" in await sent(Blob(b"%PDF", "application/pdf"))
    assert "can't be sent audio" in await sent(Audio(b"OggS"), "2024-11-05")
