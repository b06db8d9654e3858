"""Each revision sees the fields and content types that it knows, and no others."""

import pytest
from support.messages import MODERN, REVISIONS

from simple_mcp import Audio, Prompt, Resource, SimpleMCP, Tool
from simple_mcp.testing import Client

MARCH, JUNE, NOVEMBER = "2025-03-26", "2025-06-18", "2025-11-25"
NOTES = {"audience": ["user"], "lastModified": "2026-01-01T00:00:00Z"}
# The user's own data is never filtered, whatever its keys.
META = {"title": "mine", "icons": 1}
OPTIONS = {"title": "Title", "icons": [{"src": "data:,", "mime_type": "image/png"}], "meta": META}
CONTENTS = {"uri": "x://a", "text": "a", "_meta": META}
LINKED = Resource("x://a", lambda: {"contents": [CONTENTS]}, name="a", annotations=NOTES, **OPTIONS)


def blocks():
    return [
        {"type": "text", "text": "a", "annotations": NOTES, "_meta": META},
        {"type": "resource", "resource": CONTENTS},
        Audio(b"fLaC"),
        LINKED,
    ]


def data(title: str = "") -> dict[str, str]:
    return {"title": title}


SERVER = SimpleMCP(
    tools=[Tool(data, annotations={"title": "Hint", "read_only_hint": True}, **OPTIONS), blocks],
    resources=[LINKED, Resource("x://{b}", lambda b: b, name="b", annotations=NOTES, **OPTIONS)],
    prompts=[Prompt(blocks, annotations=NOTES, **OPTIONS)],
)


@pytest.fixture(params=REVISIONS)
def version(request):
    return request.param


@pytest.fixture
def since(version):
    return lambda first, **fields: fields if version >= first else {}


@pytest.fixture
def shared(since):
    icons = [{"src": "data:,", "mimeType": "image/png"}]
    return since(JUNE, title="Title", _meta=META) | since(NOVEMBER, icons=icons)


@pytest.fixture
def notes(since):
    return {"annotations": {"audience": ["user"]} | since(JUNE, lastModified=NOTES["lastModified"])}


async def test_list_entries(version, since, shared, notes):
    async with Client(SERVER, protocol_version=version) as client:
        tool = (await client.list_tools())[0]
        assert await client.list_resources() == [{"name": "a", "uri": "x://a"} | shared | notes]
        template = {"name": "b", "uriTemplate": "x://{b}"}
        assert await client.list_templates() == [template | shared | notes]
        assert await client.list_prompts() == [{"name": "blocks", "arguments": []} | shared]
    assert "title" in tool.pop("inputSchema")["properties"]
    assert bool(tool.pop("outputSchema", None)) == (version >= JUNE)
    hints = since(MARCH, annotations={"title": "Hint", "readOnlyHint": True})
    assert tool == {"name": "data"} | shared | hints


async def test_content(version, since, shared, notes):
    contents = {"uri": "x://a", "text": "a"} | since(JUNE, _meta=META)
    audio = {"type": "audio", "data": "ZkxhQw==", "mimeType": "audio/flac"}
    as_file = {"uri": "file:///audio", "mimeType": "audio/flac", "blob": "ZkxhQw=="}
    link = {"type": "resource_link", "name": "a", "uri": "x://a"} | shared | notes
    expected = [
        {"type": "text", "text": "a"} | notes | since(JUNE, _meta=META),
        {"type": "resource", "resource": contents},
        audio if version >= MARCH else {"type": "resource", "resource": as_file},
        link if version >= JUNE else {"type": "text", "text": "x://a"},
    ]
    async with Client(SERVER, protocol_version=version) as client:
        assert (await client.call_tool("blocks"))["content"] == expected
        messages = (await client.get_prompt("blocks"))["messages"]
        assert [message["content"] for message in messages] == expected
        assert (await client.read_resource("x://a"))["contents"] == [contents]


async def test_the_fields_of_results(version, since):
    modern = since(MODERN, resultType=1, _meta=1).keys()
    cached = modern | since(MODERN, ttlMs=1, cacheScope=1).keys()
    structured = since(JUNE, structuredContent=1).keys()
    async with Client(SERVER, protocol_version=version) as client:
        assert (await client.call_tool("data")).keys() == {"content"} | structured | modern
        assert (await client.get_prompt("blocks")).keys() == {"messages"} | modern
        assert (await client.read_resource("x://a")).keys() == {"contents"} | cached
        assert (await client.request("prompts/list")).keys() == {"prompts"} | cached


async def test_capabilities(version, since):
    method = "server/discover" if version == MODERN else "initialize"
    async with Client(SERVER, protocol_version=version) as client:
        result = await client.request(method, {"protocolVersion": version})
    always = {"tools", "resources", "prompts", "logging"}
    assert result["capabilities"].keys() == always | since(MARCH, completions=1).keys()
