"""The lifespan: entered once, with no wiring, and left in good order."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest
from fastapi import FastAPI
from support.messages import call, connect, headers_for, text_of
from support.servers import launch, serve

from simple_mcp import Context, HttpTransport, SimpleMCP
from simple_mcp.testing import Client


@asynccontextmanager
async def recorded(events, failures=0):
    events.append("enter")
    await asyncio.sleep(0)
    if events.count("enter") <= failures:
        raise OSError("no database")
    task = asyncio.current_task()
    yield f"pool {events.count('enter')}"
    assert asyncio.current_task() is task  # Task groups and cancel scopes insist.
    events.append("leave")


async def pool(ctx: Context):
    return ctx.lifespan


def server_with(events, **options):
    return SimpleMCP(tools=[pool], lifespan=partial(recorded, events, **options))


async def post(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        message = call("pool")
        return (await http.post("http://host/", json=message, headers=headers_for(message))).json()


async def test_standalone_it_spans_start_up_to_shutdown():
    events = []
    async with serve(HttpTransport(server_with(events))) as url, connect(url) as peer:
        await peer.http.options(url)
        assert events == ["enter"]
        assert text_of(await peer.call("pool")) == "pool 1"
    assert events == ["enter", "leave"]


async def test_mounted_it_is_entered_once_by_the_first_calls():
    events, app = [], FastAPI()
    server = server_with(events)
    app.mount("/a", HttpTransport(server))
    app.mount("/b", HttpTransport(server))
    async with serve(app) as url, connect(f"{url}/a/") as a, connect(f"{url}/b/") as b:
        results = await asyncio.gather(*(peer.call("pool") for peer in [a, b] * 5))
    assert {text_of(result) for result in results} == {"pool 1"}
    assert events == ["enter"]


async def test_it_lasts_until_its_last_user_has_gone():
    events = []
    server = server_with(events)
    async with Client(server) as outer:
        async with Client(server):
            pass
        assert text_of(await outer.call_tool("pool")) == "pool 1"
    assert events == ["enter", "leave"]
    async with Client(server) as again:
        assert text_of(await again.call_tool("pool")) == "pool 2"


def test_each_new_event_loop_gets_its_own():
    events = []
    app = HttpTransport(server_with(events))
    assert [text_of(asyncio.run(post(app))["result"]) for _ in range(2)] == ["pool 1", "pool 2"]
    assert events == ["enter", "leave"] * 2


async def test_a_failure_on_first_use_is_tried_again(caplog):
    app = HttpTransport(server_with([], failures=1))
    assert (await post(app))["error"] == {"code": -32603, "message": "Internal error"}
    assert "no database" in caplog.text
    assert text_of((await post(app))["result"]) == "pool 2"


async def test_a_first_caller_that_leaves_does_not_take_it_along():
    entered, proceed, entries = asyncio.Event(), asyncio.Event(), []

    @asynccontextmanager
    async def slow():
        entries.append(entered.set())
        await proceed.wait()
        yield "ready"

    app = HttpTransport(SimpleMCP(tools=[pool], lifespan=slow))
    first = asyncio.create_task(post(app))
    await entered.wait()
    first.cancel()
    await asyncio.wait([first])
    proceed.set()
    assert text_of((await post(app))["result"]) == "ready"
    assert len(entries) == 1


async def test_it_gets_the_server_only_if_it_needs_an_argument():
    @asynccontextmanager
    async def needs(server):
        yield server.name

    @asynccontextmanager
    async def optional(address="default"):
        yield address

    for lifespan, expected in [(needs, "mine"), (optional, "default")]:
        async with Client(SimpleMCP("mine", tools=[pool], lifespan=lifespan)) as client:
            assert text_of(await client.call_tool("pool")) == expected


PROGRAM = """
import socket, sys
from contextlib import asynccontextmanager
from simple_mcp import Context, HttpTransport, SimpleMCP

@asynccontextmanager
async def lifespan():
    if "broken" in sys.argv:
        raise OSError("no database")
    yield "open"
    print("left", file=sys.stderr)

def pool(ctx: Context):
    return ctx.lifespan

server = SimpleMCP(tools=[pool], lifespan=lifespan)
if "mounted" in sys.argv:
    import fastapi, uvicorn
    app = fastapi.FastAPI()
    app.mount("/mcp", HttpTransport(server))
    uvicorn.run(app, port=0)
elif "http" in sys.argv:
    server.run("http", port=0)
else:
    server.run()
"""


def run(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.run(command, input=json.dumps(call("pool")), capture_output=True, text=True)


def test_on_stdio_it_is_left_at_the_end_of_input():
    finished = run()
    assert text_of(json.loads(finished.stdout)["result"]) == "open"
    assert (finished.returncode, finished.stderr) == (0, "left\n")


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_failure_at_start_up_stops_the_process(transport):
    finished = run(transport, "broken")
    assert finished.returncode != 0
    assert "no database" in finished.stderr


@pytest.mark.posix
@pytest.mark.parametrize(("how", "path"), [("http", ""), ("mounted", "/mcp/")])
async def test_sigterm_leaves_it(how, path):
    with launch("-c", PROGRAM, how) as server:
        async with connect(server.url + path) as peer:
            assert text_of(await peer.call("pool")) == "open"
    assert server.log.count("left\n") == 1
