"""Resources: what a function may return, what a client gets, and what a big one costs."""

import base64
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.messages import ERAS, HANDSHAKE, MODERN, REVISIONS, connect
from support.servers import launch, serve

from simple_mcp import (
    Blob,
    HttpTransport,
    Image,
    Limits,
    MCPError,
    Resource,
    SimpleMCP,
    Text,
    Tool,
)
from simple_mcp.testing import Client

URI = "docs://one"
MIB = 1024 * 1024


@dataclass
class Point:
    x: int


def text(value, mime_type="text/plain", uri=URI):
    return {"uri": uri, "mimeType": mime_type, "text": value}


def blob(value, mime_type="application/octet-stream", uri=URI):
    return {"uri": uri, "mimeType": mime_type, "blob": base64.b64encode(value).decode()}


def yields_text():
    yield from ("a", "é", "\n")


async def yields_bytes():
    yield b"\0"
    yield b"\xff\xfe"


async def read(fn, version=MODERN, **options):
    server = SimpleMCP(resources=[Resource(URI, fn, **options)])
    async with Client(server, protocol_version=version) as client:
        return await client.read_resource(URI)


CONVERSIONS = {
    "str": (lambda: "hello", [text("hello")]),
    "empty str": (lambda: "", [text("")]),
    "long str": (lambda: "é" * MIB, [text("é" * MIB)]),
    "bytes": (lambda: b"\0\xff", [blob(b"\0\xff")]),
    "empty bytes": (lambda: b"", [blob(b"")]),
    "text generator": (yields_text, [text("aé\n")]),
    "bytes generator": (yields_bytes, [blob(b"\0\xff\xfe")]),
    "Text": (lambda: Text(iter([b"\xc3", b"\xa9"]), "text/csv"), [text("é", "text/csv")]),
    "open file": (lambda: io.BytesIO(b"abc"), [blob(b"abc")]),
    "Image": (lambda: Image(b"GIF89a"), [blob(b"GIF89a", "image/gif")]),
    "Path": (lambda: Path("secret.txt"), [text("secret.txt")]),
    "dict": (lambda: {"a": 1}, [text('{"a":1}', "application/json")]),
    "dataclass": (lambda: Point(1), [text('{"x":1}', "application/json")]),
    "zero": (lambda: 0, [text("0", "application/json")]),
    "empty list": (lambda: [], [text("[]", "application/json")]),
    "list of data": (lambda: ["a", 1], [text('["a",1]', "application/json")]),
    "several": (
        lambda: [Text("a", uri="docs://a"), Blob(b"b", uri="docs://b"), "c"],
        [text("a", uri="docs://a"), blob(b"b", uri="docs://b"), text("c")],
    ),
    "embedded": (lambda: {"type": "resource", "resource": text("a")}, [text("a")]),
    "wire shape": (lambda: {"contents": [text(Text(iter("ab")))]}, [text("ab")]),
    "like wire shape": (lambda: {"contents": [1]}, [text('{"contents":[1]}', "application/json")]),
}


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize("case", CONVERSIONS)
async def test_a_value_becomes_contents(case, version):
    fn, expected = CONVERSIONS[case]
    assert (await read(fn, version))["contents"] == expected


@pytest.mark.parametrize("value", ["a", b"a", {"a": 1}])
async def test_the_declared_media_type_is_sent(value):
    result = await read(lambda: value, mime_type="text/x-mine")
    assert result["contents"][0]["mimeType"] == "text/x-mine"


async def test_a_file_gives_its_media_type_and_not_its_place(tmp_path):
    (tmp_path / "table.csv").write_text("a,b")
    result = await read(lambda: Text(tmp_path / "table.csv"))
    assert result["contents"] == [text("a,b", "text/csv")]


@pytest.mark.parametrize(
    ("value", "named"), [(object(), "type object"), (Resource(URI, lambda: ""), "resource link")]
)
async def test_what_cannot_be_sent_is_named(value, named):
    with pytest.raises(MCPError, match=named):
        await read(lambda: value)


async def test_an_exception_is_logged_and_not_disclosed(caplog):
    def broken():
        raise OSError("the password is swordfish")

    with pytest.raises(MCPError) as raised:
        await read(broken)
    assert (raised.value.code, raised.value.message) == (-32603, "Internal error")
    assert "swordfish" in caplog.text


@pytest.mark.parametrize("version", REVISIONS)
@pytest.mark.parametrize("uri", [URI, "docs://unknown"])
async def test_a_missing_resource_has_the_code_of_its_revision(uri, version):
    server = SimpleMCP(resources=[Resource(URI, lambda: None)])
    async with Client(server, protocol_version=version) as client:
        with pytest.raises(MCPError) as raised:
            await client.read_resource(uri)
    assert raised.value.code == (-32602 if version == MODERN else -32002)
    assert raised.value.data == {"uri": uri}


@pytest.mark.parametrize(
    ("uri", "named"), [(None, '"uri"'), (7, '"uri"'), ("docs://" + "a" * 20, "Limits.uri_length")]
)
async def test_a_bad_uri_is_invalid_params(uri, named):
    server = SimpleMCP(resources=[Resource(URI, lambda: "")], limits=Limits(uri_length=20))
    async with Client(server) as client:
        with pytest.raises(MCPError, match=named) as raised:
            await client.read_resource(uri)
    assert raised.value.code == -32602


async def test_a_tool_links_to_a_resource_and_embeds_one():
    readme = Resource(URI, lambda: "", name="readme", mime_type="text/markdown")
    both = Tool(lambda: [readme, Text("a", uri=URI)], name="both")
    template = Tool(lambda: Resource("docs://{name}", lambda name: ""), name="template")
    async with Client(SimpleMCP(tools=[both, template])) as client:
        assert (await client.call_tool("both"))["content"] == [
            {"type": "resource_link", "name": "readme", "uri": URI, "mimeType": "text/markdown"},
            {"type": "resource", "resource": text("a")},
        ]
        assert (await client.call_tool("template"))["isError"]


async def test_the_decorator_leaves_the_function_and_lists_it():
    server = SimpleMCP(resources=[Resource("docs://anonymous", lambda: "")])

    @server.resource("docs://{name}", mime_type="text/html")
    def page(name: str):
        """One page."""
        return name

    assert page("a") == "a"
    async with Client(server) as client:
        assert await client.list_resources() == [
            {"name": "docs://anonymous", "uri": "docs://anonymous"}
        ]
        assert await client.list_templates() == [
            {
                "name": "page",
                "description": "One page.",
                "uriTemplate": "docs://{name}",
                "mimeType": "text/html",
            }
        ]


@pytest.mark.parametrize(
    ("register", "error", "named"),
    [
        (lambda server: server.resource(yields_text), TypeError, "needs its URI"),
        (lambda server: server.resource("readme")(yields_text), ValueError, "scheme"),
        (lambda server: server.resource(URI)(yields_text), ValueError, "already"),
        (lambda server: server.resource("x://{a}")(yields_text), ValueError, "disagree on: a"),
        (lambda server: server.resource("x://a")(lambda b: b), ValueError, "disagree on: b"),
        (lambda server: SimpleMCP(resources=[yields_text]), TypeError, "Expected a Resource"),
    ],
)
def test_a_mistake_shows_at_registration(register, error, named):
    with pytest.raises(error, match=named):
        register(SimpleMCP(resources=[Resource(URI, lambda: "")]))


async def test_a_resource_that_fails_midway_never_looks_whole():
    def cut_off():
        yield "a" * 2 * MIB
        raise OSError

    app = HttpTransport(SimpleMCP(resources=[Resource(URI, cut_off)]))
    async with serve(app) as url, connect(url, HANDSHAKE) as peer:
        message = peer.message("resources/read", {"uri": URI})
        response = await peer.post(message, {"Accept": "text/event-stream"})
    first, second = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    with pytest.raises(json.JSONDecodeError):
        json.loads(first)
    assert json.loads(second)["error"]["code"] == -32603


async def test_a_read_does_no_more_work_among_ten_thousand():
    def content():
        return "a"

    async def calls_for_a_read(count):
        resources = [Resource(f"docs://{number}", content) for number in range(count)]
        async with Client(SimpleMCP(resources=resources)) as client:
            await client.read_resource("docs://0")
            events = []
            sys.setprofile(lambda frame, event, argument: events.append(event))
            try:
                await client.read_resource(f"docs://{count - 1}")
            finally:
                sys.setprofile(None)
        return len(events)

    assert await calls_for_a_read(10_000) < 2 * await calls_for_a_read(10)


FILE_SERVER = """
import sys
from pathlib import Path
from simple_mcp import Blob, SimpleMCP, Text

server = SimpleMCP()

@server.resource("files://{kind}/{name}")
def file(kind: str, name: str):
    return {"blob": Blob, "text": Text}[kind](Path(sys.argv[1], name))

server.run("http", port=0)
"""


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("kind", "growth"), [("blob", 4 / 3), ("text", len(r"\u0000"))])
async def test_256_mib_cost_at_most_16_mib(tmp_path, kind, growth):
    (tmp_path / "small").write_bytes(b"a")
    with (tmp_path / "big").open("wb") as sparse:
        sparse.truncate(256 * MIB)
    with launch("-c", FILE_SERVER, tmp_path) as server:
        async with connect(server.url) as peer:
            await peer.request("resources/read", {"uri": f"files://{kind}/small"})
            before, size, tail = peak_memory(server.process), 0, b""
            message = peer.message("resources/read", {"uri": f"files://{kind}/big"})
            async with peer.stream(message) as response:
                async for chunk in response.aiter_raw():
                    size, tail = size + len(chunk), (tail + chunk[-500:])[-500:]
            assert peak_memory(server.process) - before <= 16 * MIB
    assert 0 < size - 256 * MIB * growth < 1000
    assert b'"resultType":"complete"' in tail
