"""The old HTTP+SSE transport: a connection on one node, which POSTs reach from any other."""

import asyncio
import contextlib
import json
import re
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

import httpx
import pytest
from fastapi import FastAPI
from redis.asyncio import Redis
from support import workbench
from support.callers import browse
from support.lines import cancelled, soon
from support.listeners import FORMS, TOOLS, accept, bearer, heard, listening, nodes, response_to
from support.messages import connect, text_of
from support.old_sse import STREAM, connected
from support.programs import ROOT
from support.servers import launch, serve
from support.workbench import MIB

from simple_mcp import BearerAuth, Context, HttpTransport, Limits, SimpleMCP, User


@dataclass(frozen=True)
class Bearer(User):
    token: str = ""


def verify(token):
    """A token is `secret/SUBJECT/SCOPE/SECONDS`, of which the last two may be left out."""
    _, subject, scope, seconds = [*token.split("/"), "", ""][:4]
    expiry = time.time() + float(seconds) if seconds else None
    return Bearer(subject, scope, {"scope": scope}, expiry, token)


AUTH = BearerAuth(verify)
ADA = bearer("secret/ada")


def build(limits=None, **options):
    server = SimpleMCP(limits=Limits(**limits or {}), **options)
    server.marks = defaultdict(asyncio.Event)
    workbench.add_calls(server, server.marks)
    workbench.add_streams(server, server.marks)

    @server.tool
    async def whoami(ctx: Context) -> str:
        return json.dumps([ctx.user.subject, ctx.user.scopes, ctx.user.claims])

    @server.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Where to?", str)).data

    @server.tool
    async def measure(data: str | list[int]) -> str:
        return str(len(data))

    server.tool(name="erase", scopes=["write"])(whoami)
    server.resource("file://payroll", scopes=["payroll"])(whoami)
    return server


@contextlib.asynccontextmanager
async def node(server, **options):
    async with nodes(server, legacy_sse=True, **options) as (url,):
        yield url


@contextlib.asynccontextmanager
async def connection_to(server, headers=None, **options):
    async with node(server, **options) as url, connected(url, headers=headers) as connection:
        yield connection


def refusal_of(response):
    return response.status_code, response.json()["error"]["message"]


def in_process(app, connection):
    """Its POSTs skip the network, so that very many can arrive in one turn of the loop."""
    connection.http = browse(app)
    return connection.http


async def test_it_is_off_unless_asked_for():
    async with browse(HttpTransport(build(), path="/mcp")) as http:
        assert (await http.get("/sse", headers=STREAM)).status_code == 404
        assert (await http.get("/mcp/sse", headers=STREAM)).status_code == 400


async def test_the_newer_transport_is_served_beside_it():
    server = build()
    async with (
        node(server) as url,
        connect(url, "2025-11-25") as peer,
        listening(peer) as messages,
        connected(url) as connection,
    ):
        assert text_of(await peer.call("echo")) == await connection.call("echo") == "hi"
        await server.notify_tools_changed()
        assert await heard(messages) == [(await connection.receive())["method"]] == [TOOLS]


@pytest.mark.parametrize("between", ["redis", "hook"])
async def test_everything_crosses_nodes(between, request):
    async def publish(channel, message):
        for server in servers:
            await server.events.emit(channel, json.loads(json.dumps(message)))

    joined = {"notify": publish} if between == "hook" else {}
    joined = joined or {"bus": request.getfixturevalue("redis").url}
    servers = holder, other = build(**joined), build(**joined)
    async with (
        nodes(*servers, legacy_sse=True) as urls,
        connected(urls[0], posts_to=urls[1], capabilities=FORMS) as connection,
    ):
        assert await connection.call("echo", text='é漢😀\u2028"\n') == 'é漢😀\u2028"\n'

        await connection.send(connection.tool_call("talk", {"progressToken": 1}))
        spoken = [(await connection.receive()).get("method", "").split("/")[-1] for _ in range(4)]
        assert spoken == ["progress", "message", "progress", ""]

        await connection.send(connection.tool_call("ask"))
        await connection.send(response_to(await connection.receive(), result=accept("Oslo")))
        assert text_of((await connection.receive())["result"]) == "Oslo"

        waiting = await connection.send(connection.tool_call("wait", name="it"))
        await soon(holder.marks["it started"].wait())
        await connection.send(cancelled(waiting["id"]))
        await soon(holder.marks["it cancelled"].wait())

        await other.notify_tools_changed()
        assert (await connection.receive())["method"] == TOOLS


async def test_a_client_that_leaves_stops_its_calls_and_frees_its_place():
    server = build({"listeners": 1})
    async with node(server) as url, httpx.AsyncClient() as http:
        async with connected(url) as connection:
            await connection.send(connection.tool_call("wait", name="it"))
            await soon(server.marks["it started"].wait())
            status, cause = refusal_of(await http.get(url, headers=STREAM))
            assert status == 503 and "Limits.listeners" in cause
        await soon(server.marks["it cancelled"].wait())
        async with connected(url) as connection:
            assert await connection.call("echo") == "hi"


async def test_a_silent_stream_is_kept_alive():
    async with connection_to(build({"keep_alive": 0.2})) as connection:
        assert await connection.event() == b": keep-alive"


@pytest.mark.parametrize(
    ("prefix", "path"), [("", "/a%20b/sse"), ("", "/route"), ("/api", "/a%20b/")]
)
async def test_under_a_host_it_names_the_path_that_the_client_used(prefix, path):
    mcp, host = HttpTransport(build(), legacy_sse=True), FastAPI()
    host.mount("/a b", mcp)
    host.add_route("/route", mcp)
    async with (
        serve(host, root_path=prefix) as address,
        connected(address + path, strips=prefix) as connection,
    ):
        assert connection.path.partition("?")[0] == prefix + path
        assert await connection.call("echo") == "hi"


async def test_origin_host_and_token_are_checked_on_both_requests():
    options = {"auth": AUTH, "allowed_hosts": ["127.0.0.1"]}
    async with connection_to(build(), ADA, **options) as connection:
        for headers, status in [
            ({"Origin": "https://elsewhere.example"}, 403),
            ({"Host": "elsewhere.example"}, 403),
            ({"Authorization": ""}, 401),
        ]:
            opened = await connection.http.get(connection.response.url, headers=STREAM | headers)
            posted = await connection.post(connection.tool_call("echo"), headers)
            assert (opened.status_code, posted.status_code) == (status, status)
        assert await connection.call("echo", text="first") == "first"


async def test_an_id_belongs_to_one_subject():
    async with connection_to(build(), ADA, auth=AUTH) as connection:
        unknown, endpoint = (404, "Session not found"), connection.endpoint
        message = connection.tool_call("echo")
        assert refusal_of(await connection.post(message, bearer("secret/bob"))) == unknown
        for connection.endpoint in (endpoint[:-1], endpoint + "0", endpoint.split("=")[0] + "="):
            assert refusal_of(await connection.post(message)) == unknown
        connection.endpoint = endpoint
        assert await connection.call("echo", text="first") == "first"


async def test_each_call_has_the_user_of_its_own_post():
    server = build({"calls_per_connection": 1})
    async with connection_to(server, bearer("secret/ada/write"), auth=AUTH) as connection:
        await connection.send(connection.tool_call("wait", name="it"))
        for scope in ("one", "two"):  # Both wait for the slot.
            await connection.send(connection.tool_call("whoami"), bearer(f"secret/ada/{scope}"))
        server.marks["it"].set()
        _, *seen = [text_of((await connection.receive())["result"]) for _ in range(3)]
        assert seen == [json.dumps(["ada", [one], {"scope": one}]) for one in ("one", "two")]

        assert "error" in await connection.exchange(connection.tool_call("erase"), ADA)
        assert "write" in await connection.call("erase")


async def test_a_claim_that_the_bus_would_change_is_refused_by_name():
    teams = {"list": ["red"], "set": {"red"}}
    auth = BearerAuth(lambda token: User("ada", claims={"teams": teams[token]}))
    async with connection_to(build(), bearer("list"), auth=auth) as connection:
        response = await connection.post(connection.message("ping"), bearer("set"))
    assert (response.status_code, "claim 'teams' (set)" in response.text) == (500, True)


async def test_a_subscription_is_guarded_by_the_newest_token():
    server = build()
    async with connection_to(server, bearer("secret/ada/payroll"), auth=AUTH) as connection:
        uri = {"uri": "file://payroll"}
        await connection.exchange(connection.message("resources/subscribe", uri))
        await server.notify_resource_updated(**uri)
        assert (await connection.receive())["params"] == uri

        await connection.exchange(connection.message("ping"), ADA)
        await server.notify_resource_updated(**uri)
        await server.notify_tools_changed()
        assert (await connection.receive())["method"] == TOOLS


async def test_the_stream_ends_with_its_token_unless_a_post_has_brought_a_newer():
    async with (
        node(build(), auth=AUTH) as url,
        connected(url, headers=bearer("secret/ada//0.4")) as renewed,
    ):
        await renewed.exchange(renewed.message("ping"), ADA)
        async with connected(url, headers=bearer("secret/ada//0.4")) as expiring:
            assert await expiring.receive() is None
        assert await renewed.call("echo") == "hi"


async def test_the_stream_ends_at_its_age():
    async with connection_to(build({"listen_age": 0.4})) as connection:
        assert await connection.receive() is None


async def test_workers_with_no_bus_refuse_the_stream(monkeypatch):
    monkeypatch.setenv("SIMPLE_MCP_WORKER_KEY", "00" * 32)
    async with browse(HttpTransport(build(), legacy_sse=True)) as http:
        status, cause = refusal_of(await http.get("/sse", headers=STREAM))
    assert status == 500 and "needs --bus" in cause


async def test_no_token_crosses_the_bus(redis):
    async with (
        Redis.from_url(redis.url) as admin,
        admin.monitor() as monitor,
        connection_to(build(bus=redis.url), ADA, auth=AUTH) as connection,
    ):
        assert "ada" in await connection.call("whoami")
        await admin.echo("the end")
        seen = ""
        while "the end" not in seen:
            seen += (await soon(monitor.next_command()))["command"]
    assert '"subject":"ada"' in seen and "secret" not in seen


async def test_a_bad_post_is_refused_and_the_connection_goes_on(redis):
    async with connection_to(build({"message_size": MIB}, bus=redis.url)) as connection:
        ping = json.dumps(connection.message("ping")).encode()
        for body, headers, status, cause in [
            (b"", {}, 400, "Parse error"),
            (b'{"id": 1, "method', {}, 400, "Parse error"),
            (b'"\xff"', {}, 400, "Parse error"),
            (b"[" * 500_000 + b"]" * 500_000, {}, 400, "nested too deeply"),
            (ping + b" " * MIB, {}, 413, "Limits.message_size"),
            (ping, {"Content-Type": "text/plain"}, 415, "application/json"),
            (
                ping + b"\n" + ping,
                {"Content-Type": "application/x-ndjson"},
                415,
                "application/json",
            ),
            (ping, {"Content-Encoding": "gzip"}, 415, "Content-Encoding"),
        ]:
            refused = refusal_of(await connection.post(body, headers))
            assert refused[0] == status and cause in refused[1]
        invalid = await connection.exchange({"id": "x"})
        assert invalid["error"]["code"] == -32600
        assert await connection.call("echo") == "hi"


async def test_input_is_counted_once_and_a_small_message_not_at_all():
    server = build({"input_size": 3 * MIB})
    async with connection_to(server) as connection:
        numbers = Random(1).choices([1, 10], k=55_000)  # Decoded, they weigh about 2 MiB.
        assert await connection.call("measure", data=numbers) == "55000"

        await connection.send(connection.tool_call("wait", name="n" * (MIB // 2)))
        refused = await connection.post(connection.tool_call("echo", text="n" * (MIB * 3 // 4)))
        assert refused.status_code == 503 and "Limits.input_size" in refused.text
        assert refused.headers["retry-after"] == "1"

    async with connection_to(build({"input_size": 1})) as connection:
        assert await connection.call("echo") == "hi"


@pytest.mark.parametrize("ending", ["never", "well"], ids=["unread", "held"])
async def test_calls_do_not_pile_up_behind_a_stream_that_has_the_line(ending):
    server = build({"calls_per_connection": 2, "queued_calls": 2})
    if ending == "never":
        server.marks["it"].set()
    async with connection_to(server) as connection:
        flowing = connection.tool_call("flow", name="it", size=2 * MIB, ending=ending)
        await connection.send(flowing)
        await soon(anext(connection.chunks))
        responses = [await connection.post(connection.message("ping")) for _ in range(6)]
        assert [response.status_code for response in responses] == [202] * 3 + [503] * 3
        assert "Limits.queued_calls" in responses[-1].text

        await connection.send(cancelled(flowing["id"]))
        await soon(server.marks["it closed"].wait())


@pytest.mark.parametrize("bus", ["memory", "redis"])
async def test_a_burst_of_posts_is_all_served(bus, request):
    url = request.getfixturevalue("redis").url if bus == "redis" else None
    app = HttpTransport(build({"backlog": 100}, bus=url), legacy_sse=True)
    async with serve(app) as url, connected(url) as connection, in_process(app, connection):
        messages = [connection.tool_call("echo") for _ in range(300)]
        assert set(await connection.burst(messages)) == {202}
        replies = [await connection.receive() for _ in messages]
    assert {one["id"] for one in replies if "result" in one} == {one["id"] for one in messages}


async def test_large_bodies_overrun_nobody_on_the_bus(redis, admin):
    # Redis now cuts off a subscriber to which it would send even one of them.
    admin.config_set("client-output-buffer-limit", "pubsub 1mb 0 0")
    holder, other = build(bus=redis.url), build(bus=redis.url)
    async with (
        nodes(holder, other, legacy_sse=True) as urls,
        connected(urls[0], posts_to=urls[1]) as bystander,
        connected(urls[0], posts_to=urls[1]) as connection,
    ):
        messages = [connection.tool_call("measure", data="x" * 7 * MIB) for _ in range(3)]
        uploading = asyncio.create_task(connection.burst(messages))
        while not uploading.done():
            assert await bystander.call("echo") == "hi"
        assert await uploading == [202] * 3
        for _ in messages:
            assert text_of((await connection.receive())["result"]) == str(7 * MIB)


async def test_with_the_bus_down_calls_finish_and_the_stream_ends(redis):
    server = build(bus=redis.url)
    async with connection_to(server) as connection:
        await connection.send(connection.tool_call("wait", name="it"))
        redis.stop()
        posted = await connection.post(connection.message("ping"))
        opened = await connection.http.get(connection.response.url, headers=STREAM)
        assert refusal_of(posted) == refusal_of(opened) == (503, "The bus is unavailable")
        server.marks["it"].set()
        assert text_of((await connection.receive())["result"]) == "it"
        assert await connection.receive() is None


async def test_a_lifespan_that_fails_is_logged_and_not_disclosed(caplog):
    @contextlib.asynccontextmanager
    async def broken():
        raise OSError("private detail")
        yield

    async with browse(HttpTransport(SimpleMCP(lifespan=broken), legacy_sse=True)) as http:
        assert refusal_of(await http.get("/sse", headers=STREAM)) == (500, "Internal error")
    assert "private detail" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_huge_result_takes_little_memory_however_slowly_it_is_read(tmp_path):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1]) * 1024

    async def download(size):
        with (path := tmp_path / "sparse.bin").open("wb") as file:
            file.truncate(size)
        await connection.send(connection.tool_call("download", path=str(path)))
        await asyncio.sleep(0.2)  # Long enough for the server to run far ahead.
        received, tail = 0, b""
        while tail != b"\n\n":
            data = await soon(anext(connection.chunks))
            received, tail = received + len(data), (tail + data[-2:])[-2:]
        assert 0 < received - size * 4 / 3 < 1000

    program = "from support.workbench import build; build().run('sse', port=0)"
    with launch("-c", program, cwd=ROOT / "tests") as server:
        status = Path(f"/proc/{server.process.pid}/status")
        async with connected(server.url.replace("/mcp", "/sse")) as connection:
            await download(1)
            before = peak()
            await download(128 * MIB)
            assert peak() - before <= 16 * MIB
