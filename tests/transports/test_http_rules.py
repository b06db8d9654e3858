"""What an HTTP request's method, headers and body decide about its response."""

import asyncio
import json

import httpx
import pytest
import pytest_asyncio
from support.lines import http_peer, line_of, soon, with_progress
from support.messages import (
    BOTH,
    HANDSHAKE,
    MODERN,
    PREFIX,
    call,
    headers_for,
    initialize,
    messages_in,
    request,
    text_of,
)
from support.servers import serve
from support.sockets import chunk, dial, head
from support.workbench import MIB

from simple_mcp import HttpTransport, SimpleMCP

pytestmark = pytest.mark.asyncio(loop_scope="module")

JSON, SSE, NDJSON = "application/json", "text/event-stream", "application/x-ndjson"
LIMIT = 2 * MIB


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def peer():
    async with http_peer(message_size=LIMIT, batch_size=3) as peer:
        del peer.http.headers["Accept"]
        yield peer


async def send(peer, message, changes, content=None):
    """Post with a standard client's headers, but for `changes`, where None removes one."""
    headers = {name: value for name, value in (headers_for(message) | changes).items() if value}
    content = json.dumps(message) if content is None else content
    return await peer.http.post(peer.url, content=content, headers=headers)


@pytest.mark.parametrize(
    ("accept", "quiet", "talking"),
    [
        (BOTH, JSON, SSE),
        ("text/event-stream,application/json", JSON, SSE),
        ("Application/JSON; charset=utf-8 , TEXT/Event-Stream", JSON, SSE),
        (SSE, SSE, SSE),
        ("text/*", SSE, SSE),
        (NDJSON, NDJSON, NDJSON),
        (f"{BOTH}, {NDJSON}", NDJSON, NDJSON),
        (f"{BOTH}, {NDJSON};q=0.5", JSON, SSE),
        (JSON, JSON, JSON),
        ("application/*", JSON, JSON),
        ("*/*", JSON, JSON),
        (None, JSON, JSON),
        ("text/html, */*;q=0.1", JSON, JSON),
        (f"{JSON};q=0.5, {SSE}", SSE, SSE),
        (f"{JSON}, {SSE};q=0.1", JSON, SSE),
        (f"{JSON}, {SSE}; q=0", JSON, JSON),
        (f"{JSON};q=0.000, {SSE};q=0.001", SSE, SSE),
        (f"{JSON};q=0, */*", SSE, SSE),
        (f"{JSON};q=nonsense", JSON, JSON),
        ("image/png, " * 50 + BOTH, JSON, SSE),
    ],
    ids=lambda value: str(value)[-50:],
)
async def test_accept_picks_the_encoder(peer, accept, quiet, talking):
    for message, expected in [(call("talk"), quiet), (with_progress("talk"), talking)]:
        response = await send(peer, message, {"Accept": accept})
        assert (response.status_code, response.headers["content-type"]) == (200, expected)
        assert '"text":"done"' in response.text
    assert ("notifications/progress" in response.text) == (talking != JSON)


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Accept", "text/html", 406),
        ("Accept", "*/*;q=0", 406),
        ("Accept", f"{JSON};q=0, {SSE};q=0, */*", 406),
        ("Content-Type", "text/plain", 415),
        ("Content-Type", "text/plain; type=application/json", 415),
        ("Content-Type", "application/x-www-form-urlencoded", 415),
        ("Content-Type", "multipart/form-data; boundary=x", 415),
        ("Content-Type", None, 415),
        ("Origin", "https://foreign.example", 403),
        ("Origin", "null", 403),
        ("Origin", "http://localhost.foreign.example", 403),
        ("Origin", "http://127.0.0.1.foreign.example:80", 403),
        ("Origin", "http://localhost@foreign.example", 403),
        ("Mcp-Method", None, 400),
        ("Mcp-Method", "tools/list", 400),
        ("MCP-Protocol-Version", None, 400),
        ("MCP-Protocol-Version", "2099-01-01", 400),
    ],
)
async def test_a_refused_request_runs_nothing(peer, header, value, status):
    response = await send(peer, call("mark", {"name": "refused"}), {header: value})
    assert response.status_code == status
    assert header in response.json()["error"]["message"]
    assert not peer.marks["refused"].is_set()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "mcp.public.example"},
        {"Origin": "http://localhost:6274"},
        {"Origin": "https://127.0.0.1"},
        {"Origin": "http://[::1]:3000"},
        {"Content-Type": "APPLICATION/JSON; Charset=UTF-8"},
        {"MCP-Protocol-Version": HANDSHAKE},
    ],
    ids=str,
)
async def test_what_is_served_by_default(peer, headers):
    response = await send(peer, call("echo"), headers)
    assert text_of(response.json()["result"]) == "hi"
    assert "access-control-allow-origin" not in response.headers


async def test_a_foreign_origin_is_refused_even_if_it_equals_the_host(peer):
    headers = {"Host": "foreign.example", "Origin": "http://foreign.example"}
    for method in ("POST", "GET", "OPTIONS"):
        assert (await peer.http.request(method, peer.url, headers=headers)).status_code == 403


async def test_a_repeated_header_counts_whole(peer):
    message = call("echo")
    for extra, status in [(("Mcp-Name", "echo"), 400), (("Accept", "text/html"), 200)]:
        headers = [*headers_for(message).items(), extra]
        response = await peer.http.post(peer.url, content=json.dumps(message), headers=headers)
        assert response.status_code == status


@pytest.mark.parametrize("method", ["DELETE", "PUT", "PATCH", "HEAD"])
async def test_other_methods_get_405(peer, method):
    response = await peer.http.request(method, peer.url)
    assert (response.status_code, response.headers["allow"]) == (405, "GET, POST")


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (call("fail", {"how": "auth"}), 401),
        (call("fail", {"how": "scope"}), 403),
        (call("fail", {"how": "bug"}), 200),
        (call("absent"), 200),
        (request("tools/dance"), 404),
        (request("tools/dance", version=HANDSHAKE), 200),
        (request("initialize"), 404),
        ({"jsonrpc": "2.0", "id": 1}, 400),
    ],
    ids=lambda value: str(value)[-60:],
)
@pytest.mark.parametrize("accept", [BOTH, SSE])
async def test_the_status_waits_for_the_first_output(peer, message, status, accept):
    response = await send(peer, message, {"Accept": accept})
    assert response.status_code == status
    assert ("www-authenticate" in response.headers) == (status in (401, 403))
    assert messages_in(response)[0]["id"] == 1


async def test_the_modern_header_alone_makes_a_request_modern(peer):
    half = request("tools/list", version=None, meta={PREFIX + "protocolVersion": MODERN})
    for message in (request("tools/list", version=None), initialize(), half):
        response = await send(peer, message, {"MCP-Protocol-Version": MODERN})
        assert (response.status_code, response.json()["error"]["code"]) == (400, -32602)


@pytest.mark.parametrize("size", [1000, MIB])
async def test_a_whole_reply_has_a_length(peer, size):
    response = await peer.post(call("table", {"size": size}))
    assert int(response.headers["content-length"]) == len(response.content) > size
    assert len(response.json()["result"]["structuredContent"]["cells"]) == size // 1000


@pytest.mark.parametrize(
    "message",
    [
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"jsonrpc": "2.0", "id": 1, "result": {}},
        [{"jsonrpc": "2.0", "method": "notifications/initialized"}],
    ],
    ids=["notification", "response", "batch"],
)
async def test_what_expects_no_reply_gets_202(peer, message):
    response = await peer.http.post(peer.url, json=message)
    assert (response.status_code, response.content) == (202, b"")


async def test_an_untidy_body_is_served(peer):
    body = b"\xef\xbb\xbf" + json.dumps(call("echo"), indent=1).replace("\n", "\r\n\r\n").encode()
    assert text_of((await send(peer, call("echo"), {}, body)).json()["result"]) == "hi"


@pytest.mark.parametrize("body", [b"", b"{not json", b"\xff", b"{}{}", b"[" * 100_000], ids=len)
async def test_a_body_that_is_not_json_gets_400(peer, body):
    response = await send(peer, call("echo"), {}, body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, -32700)


async def test_the_size_limit_is_exact(peer):
    body = line_of(call("echo")).ljust(LIMIT)
    assert (await send(peer, call("echo"), {}, body)).status_code == 200
    response = await send(peer, call("echo"), {}, body + b" ")
    assert response.status_code == 413
    assert "Limits.message_size" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("framing", "start"),
    [
        ({"Content-Length": 2**40}, b"{"),
        ({"Transfer-Encoding": "chunked"}, chunk(b" " * (LIMIT + 1))),
    ],
    ids=["declared", "chunked"],
)
async def test_a_body_over_the_limit_is_refused_before_it_ends(peer, framing, start):
    data = head(peer.url, {"Content-Type": JSON} | framing) + start
    async with dial(peer.url, data) as (reader, _):
        assert b" 413 " in await soon(reader.readline())


async def test_a_batch_over_the_limit_gets_413(peer):
    pings = [request("ping", id=number, version=None) for number in range(4)]
    assert (await peer.http.post(peer.url, json=pings)).status_code == 413
    assert len((await peer.http.post(peer.url, json=pings[:3])).json()) == 3


async def test_a_log_that_nobody_asked_for_starts_no_stream_but_joins_one(peer):
    quiet = await peer.post(call("talk", version=HANDSHAKE))
    assert quiet.headers["content-type"] == JSON
    talking = await peer.post(with_progress("talk", version=HANDSHAKE))
    logs = [one for one in messages_in(talking) if one.get("method") == "notifications/message"]
    assert [log["params"]["data"] for log in logs] == ["careful"]


@pytest.mark.parametrize("version", [MODERN, HANDSHAKE])
async def test_overlapping_posts_with_one_id_keep_apart(peer, version):
    def talk(text):
        return peer.stream(with_progress("talk", {"text": text, "gate": version}, version=version))

    async with talk("one") as first, talk("two") as second:
        peer.marks[version].set()
        await asyncio.gather(first.aread(), second.aread())
    for response, text in [(first, "one"), (second, "two")]:
        progress, *_, reply = messages_in(response)
        assert (progress["params"]["message"], text_of(reply["result"])) == (text, text)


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
