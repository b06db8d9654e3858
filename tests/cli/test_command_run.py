"""`simple-mcp run`: stdio, HTTP, workers and reloading."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest
from support import old_sse
from support.command import WORKSHOP, serving, simple_mcp
from support.messages import HANDSHAKE, call, connect, events_in, text_of
from support.programs import program
from support.servers import free_port

ASKS = {"elicitation": {}}
# A connection for each request, so that any worker may take it.
ANY_WORKER = {"Connection": "close"}


def test_stdio_carries_only_the_protocol():
    done = simple_mcp("run", WORKSHOP, input=json.dumps(call("describe", {"count": 1})))
    assert done.returncode == 0
    assert text_of(json.loads(done.stdout)["result"]) == "[1, '', None, False]"


@pytest.mark.posix
async def test_http_serves_its_host_and_port_until_an_interrupt():
    port = free_port()
    with serving(WORKSHOP, "--host", "127.0.0.1", "--port", port) as server:
        assert server.url == f"http://127.0.0.1:{port}/mcp"
        async with connect(server.url) as peer:
            assert text_of(await peer.call("works")) == "done"
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
    assert "Traceback" not in "".join(server.log)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--port 0", "need --http"),
        ("--host 127.0.0.1", "need --http"),
        ("--workers 2", "need --http"),
        ("--reload", "need --http"),
        ("--http --reload --workers 2", "--reload runs one worker"),
        ("--http --workers 0", "Invalid value for '--workers'"),
        ("--http --port 65536", "Invalid value for '--port'"),
        ("--bus localhost", "--bus takes a redis://"),
    ],
)
def test_options_that_cannot_work_are_usage_errors(arguments, message):
    done = simple_mcp("run", WORKSHOP, *arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


def test_a_port_in_use_is_a_plain_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = simple_mcp("run", WORKSHOP, "--http", "--port", str(port))
    assert done.returncode == 1
    cause = "Address already in use" if os.name == "posix" else ""  # Windows has its own words.
    assert f"Error: Cannot serve on 127.0.0.1:{port}: {cause}" in done.stderr


FAILS_TO_START = """
from simple_mcp import SimpleMCP

def lifespan():
    raise RuntimeError("no database")

server = SimpleMCP(lifespan=lifespan)
"""


@pytest.mark.parametrize("arguments", ["", "--http --port 0", "--http --port 0 --workers 2"])
def test_a_server_that_fails_to_start_exits_with_an_error(tmp_path, arguments):
    (tmp_path / "app.py").write_text(FAILS_TO_START)
    done = simple_mcp("run", "app.py", *arguments.split(), cwd=tmp_path)
    assert "no database" in done.stderr
    assert done.returncode != 0


GUARDED = """
from simple_mcp import *

server = SimpleMCP(tools=[Tool(lambda: "hello", name="greet")])
auth = BearerAuth(lambda token: User("ann") if token == "good" else None)
"""


@pytest.mark.parametrize(
    ("line", "target", "workers"),
    [
        ("app = HttpTransport(server, auth=auth)", "app.py", 1),
        ("app = HttpTransport(server, auth=auth)", "app:server", 2),
        ("routes = {'/mcp': HttpTransport(server, auth=auth)}", "app.py", 1),
        ("free, app = HttpTransport(server), HttpTransport(server, auth=auth)", "app.py:app", 1),
    ],
)
async def test_the_authentication_of_a_modules_own_transport_holds(tmp_path, line, target, workers):
    (tmp_path / "app.py").write_text(GUARDED + line)
    with serving(target, "--workers", workers, cwd=tmp_path) as server:
        async with connect(server.url) as peer:
            assert (await peer.post(call("greet"))).status_code == 401
        async with connect(server.url, headers={"Authorization": "Bearer good"}) as peer:
            assert text_of(await peer.call("greet")) == "hello"


@pytest.mark.parametrize("line", ["", "app = HttpTransport(server, legacy_sse=True)"])
async def test_sse_serves_the_old_transport(tmp_path, line):
    (tmp_path / "app.py").write_text(GUARDED + line)
    with serving("app.py", "--sse", "--no-auth", cwd=tmp_path) as server:
        async with old_sse.connected(server.url.replace("/mcp", "/sse")) as connection:
            assert await connection.call("greet") == "hello"


def test_sse_is_not_ignored_for_a_modules_own_transport(tmp_path):
    (tmp_path / "app.py").write_text(GUARDED + "app = HttpTransport(server, auth=auth)")
    done = simple_mcp("run", "app.py", "--sse", "--port", "0", cwd=tmp_path)
    assert done.returncode == 2 and "legacy_sse=True" in done.stderr


HEAD = "import simple_mcp\nserver = simple_mcp.SimpleMCP()\n"
MAIN = "\nif __name__ == '__main__':\n    server.run('http', **{'auth': auth})\n"
UNSEEN = {
    "the class": ("from simple_mcp import BearerAuth", "127.0.0.1", "uses BearerAuth"),
    "an instance": ("auth = simple_mcp.BearerAuth(print)", "127.0.0.1", "uses BearerAuth"),
    "neither": ("", "0.0.0.0", "beyond loopback"),
}


@pytest.mark.parametrize("names", UNSEEN)
def test_it_will_not_serve_where_authentication_could_be_lost(tmp_path, names):
    line, host, cause = UNSEEN[names]
    (tmp_path / "app.py").write_text(HEAD + line + MAIN)
    done = simple_mcp("run", "app.py", "--http", "--host", host, "--port", "0", cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr and "--no-auth" in done.stderr


@pytest.mark.parametrize("workers", [1, 2])
async def test_no_auth_serves_it_all_the_same(tmp_path, workers):
    (tmp_path / "app.py").write_text(GUARDED + MAIN)
    with serving("app.py", "--no-auth", "--workers", workers, cwd=tmp_path) as server:
        async with connect(server.url) as peer:
            assert text_of(await peer.call("greet")) == "hello"


def test_several_transports_need_a_choice(tmp_path):
    line = "free, app = HttpTransport(server), HttpTransport(server, auth=auth)"
    (tmp_path / "app.py").write_text(GUARDED + line)
    done = simple_mcp("run", "app.py", "--http", "--port", "0", cwd=tmp_path)
    assert done.returncode == 2
    assert "several transports: choose one" in done.stderr


async def both_workers(url):
    """Connections that stay open, one to each of two workers."""
    peers = {}
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(60):
        while len(peers) < 2:
            pair = [await stack.enter_async_context(connect(url, capabilities=ASKS)) for _ in "ab"]
            results = await asyncio.gather(*(peer.call("process") for peer in pair))
            peers |= zip(map(text_of, results), pair, strict=True)
        return stack.pop_all(), list(peers.values())


async def answer_in_turns(url):
    """Answer two questions, with each round on the other worker."""
    stack, (first, second) = await both_workers(url)
    async with stack:
        params = {"name": "two_questions"}
        for peer in (first, second, first):
            reply = await peer.request("tools/call", params)
            if "inputRequests" not in reply.get("result", {}):
                return reply
            answers = {key: {"action": "accept"} for key in reply["result"]["inputRequests"]}
            params |= {"inputResponses": answers, "requestState": reply["result"]["requestState"]}


@pytest.fixture(scope="module")
def unconnected():
    with serving(WORKSHOP, "--workers", 2) as server:
        yield server.url


async def test_workers_share_a_random_key(unconnected):
    assert text_of((await answer_in_turns(unconnected))["result"]) == "accept accept"


async def test_workers_with_no_bus_declare_no_notifications_and_refuse_to_publish(unconnected):
    async with connect(unconnected) as peer:
        declared = (await peer.request("server/discover"))["result"]["capabilities"]
        refusal = await peer.request("tools/call", {"name": "announce"})
    assert declared["resources"] == {"listChanged": False, "subscribe": False}
    assert "--bus" in refusal["error"]["message"]


async def test_workers_with_no_bus_refuse_a_handshake_question_at_once(unconnected):
    async with connect(unconnected, HANDSHAKE, capabilities=ASKS) as peer:
        refusal = await peer.request("tools/call", {"name": "two_questions"})
    assert "--bus" in refusal["error"]["message"]


@pytest.fixture(scope="module")
def connected(tmp_path_factory):
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as redis:
        try:
            assert any("Ready to accept" in line for line in redis.stdout)
            with serving(WORKSHOP, "--workers", 2, "--bus", f"redis://127.0.0.1:{port}") as server:
                yield server.url
        finally:
            redis.terminate()


async def test_workers_on_a_bus_hear_each_other(connected):
    stack, (listener, publisher) = await both_workers(connected)
    listen = listener.message("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    async with stack, listener.stream(listen) as response:
        events = events_in(response)
        await anext(events)
        await publisher.call("announce")
        assert (await anext(events))["method"] == "notifications/tools/list_changed"


async def test_workers_on_a_bus_ask_handshake_clients(connected):
    async with (
        connect(connected, HANDSHAKE, capabilities=ASKS, headers=ANY_WORKER) as peer,
        peer.stream(call("two_questions", version=HANDSHAKE)) as response,
    ):
        async for message in events_in(response):
            if "method" in message:
                answer = {"jsonrpc": "2.0", "id": message["id"], "result": {"action": "accept"}}
                await peer.post(answer)
    assert text_of(message["result"]) == "accept accept"


async def test_workers_on_a_bus_need_a_secret_to_carry_answers(connected):
    assert "SIMPLE_MCP_SECRET" in (await answer_in_turns(connected))["error"]["message"]


@pytest.mark.posix
@pytest.mark.parametrize("target", ["project/app.py", "project.app"])
async def test_reload_serves_the_changed_file(tmp_path, target):
    (tmp_path / "project").mkdir()
    source = tmp_path / "project" / "app.py"
    source.write_text(GUARDED)
    with serving(target, "--reload", "--no-auth", cwd=tmp_path) as server:
        async with connect(server.url, headers=ANY_WORKER) as peer, asyncio.timeout(60):
            assert text_of(await peer.call("greet")) == "hello"
            while True:
                # Again each time, since the watcher may not have had its first look yet.
                source.write_text(GUARDED.replace("hello", "good morning"))
                await asyncio.sleep(0.5)
                if text_of(await peer.call("greet")) == "good morning":
                    break
