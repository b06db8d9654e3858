"""The official Python and TypeScript clients, over stdio and HTTP, in both eras."""

import base64
import hashlib
import json
import random
import subprocess
import sys

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from support.lines import command
from support.messages import ERAS, MODERN
from support.programs import NODE_PROJECT, node_environment, program
from support.servers import launch
from support.workbench import MIB, rows

pytestmark = [
    pytest.mark.parametrize("version", ERAS),
    pytest.mark.parametrize("transport", ["stdio", "http"]),
]

LIMITS = {"message_size": 10_000}
DATA = random.Random(2).randbytes(3 * MIB + 1)


@pytest.fixture(scope="module")
def url():
    with launch(*command("http", **LIMITS)) as server:
        yield server.url


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data.bin").write_bytes(DATA)
    return str(tmp_path / "data.bin")


async def test_the_python_client(transport, version, url, path):
    stdio = StdioServerParameters(command=sys.executable, args=command("stdio", **LIMITS))
    mode = "auto" if version == MODERN else "legacy"
    heard = []

    async def on_progress(*progress):
        heard.append(progress)

    async with Client(stdio if transport == "stdio" else url, mode=mode) as client:
        assert client.protocol_version == version
        assert "export" in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"total": 5}
        await client.call_tool("talk", progress_callback=on_progress)
        export = await client.call_tool("export", {"count": 40_000})
        assert export.content[0].text == rows(40_000)
        download = await client.call_tool("download", {"path": path})
        assert base64.b64decode(download.content[0].resource.blob) == DATA
        assert (await client.call_tool("fail", {"how": "tool"})).is_error
        assert heard == [(1, 2, "done"), (2, 2, None)]

        with pytest.raises(MCPError, match=r"Limits\.message_size"):
            await client.call_tool("echo", {"text": "x" * 10_000}, read_timeout_seconds=30)
        assert (await client.call_tool("echo")).content[0].text == "hi"


async def test_the_python_client_outlives_an_error_with_no_id(transport, version, url):
    mode = "auto" if version == MODERN else "legacy"
    if transport == "http":
        async with (
            httpx2.AsyncClient(trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            http.headers["Origin"] = "https://foreign.example"
            with pytest.raises(MCPError):
                await client.call_tool("echo")
            del http.headers["Origin"]
            assert (await client.call_tool("echo")).content[0].text == "hi"
        return
    # The client sends no bad line of its own, so a shell puts one ahead of its first.
    arguments = ["-c", '(echo "{not json"; cat) | "$@"', "sh", sys.executable, *command("stdio")]
    async with Client(
        StdioServerParameters(command=program("sh"), args=arguments), mode=mode
    ) as client:
        assert (await client.call_tool("echo")).content[0].text == "hi"


def test_the_typescript_client(transport, version, url, path):
    target = [sys.executable, *command("stdio")] if transport == "stdio" else [url]
    arguments = ["node", NODE_PROJECT / "official-client.js", version, path, *target]
    seen = json.loads(subprocess.check_output(arguments, env=node_environment(), timeout=60))
    assert "export" in seen.pop("tools")
    assert "Expected `int | str`, got `float` - at `$.id`" in seen.pop("refusal")
    assert seen == {
        "version": version,
        "sum": {"total": 5},
        "progress": {"progress": 1, "total": 2, "message": "done"},
        "export": hashlib.sha256(rows(40_000).encode()).hexdigest(),
        "download": hashlib.sha256(DATA).hexdigest(),
        "failure": True,
        "errorsBefore": [],
        "after": "hi",
    }
