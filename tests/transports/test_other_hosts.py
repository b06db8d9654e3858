"""Hosts that put a path in front of ours, or stop without a signal to the app."""

import asyncio
import re

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from support.lines import soon
from support.listeners import LISTS, bearer
from support.messages import call, connect, request, text_of
from support.servers import serve
from support.sockets import dial, post
from support.strain import SCRIPT, bounded, rest_on

from simple_mcp import BearerAuth, HttpTransport, SimpleMCP, User

LISTEN = request("subscriptions/listen", {"notifications": LISTS})
UVICORN = ["-m", "uvicorn", f"{SCRIPT.stem}:app", "--app-dir", SCRIPT.parent, "--port", 0]
RESOURCE = "https://public.example/api/mcp"


def echo():
    return "hi"


@pytest.mark.parametrize(
    ("place", "path"),
    [("root path", "/mcp"), ("mount", "/mcp"), ("mount", "/api/mcp"), ("bare route", None)],
)
async def test_the_endpoint_and_its_metadata_are_served_under_a_prefix(place, path):
    auth = BearerAuth(User, resource=RESOURCE, authorization_servers=["https://issuer.example"])
    app = HttpTransport(SimpleMCP(tools=[echo]), auth=auth, path=path)
    hosting = {
        "root path": lambda: serve(app, root_path="/api"),
        "mount": lambda: serve(Starlette(routes=[Mount("/api", app)])),
        "bare route": lambda: serve(Starlette(routes=[Route("/api/mcp", app)])),
    }
    async with hosting[place]() as address, httpx.AsyncClient(trust_env=False) as http:
        # With a root path, a proxy takes the prefix off.
        base = address if place == "root path" else f"{address}/api"
        async with connect(f"{base}/mcp", headers=bearer("ann")) as peer:
            assert text_of(await peer.call("echo")) == "hi"
        challenge = (await http.post(f"{base}/mcp")).headers["www-authenticate"]
        metadata = re.search(r'resource_metadata="https://public.example/api(.*?)"', challenge)[1]
        assert (await http.get(base + metadata)).json()["resource"] == RESOURCE
        assert (await http.post(f"{base}/other", headers=bearer("ann"))).status_code == 404


@pytest.mark.parametrize(
    ("options", "bounds", "orderly"),
    [([], {"listen_age": 0.5}, True), (["--timeout-graceful-shutdown", 0], {}, False)],
    ids=["listen_age", "timeout"],
)
async def test_uvicorn_exits_after_its_last_request_with_a_listener_open(options, bounds, orderly):
    with bounded(*UVICORN, "--limit-max-requests", 1, *options, **bounds) as server:
        url = f"{server.url}/mcp"
        async with dial(url, post(url, LISTEN)) as (reader, _), connect(url) as peer:
            await soon(reader.readuntil(b"acknowledged"))
            await peer.post(call("echo"))
            assert (b'"result"' in await rest_on(reader)) == orderly
            assert await asyncio.to_thread(server.process.wait, 20) == 0


@pytest.mark.posix
async def test_hypercorn_with_no_worker_process_ends_a_listener_in_good_order():
    pytest.importorskip("hypercorn")
    with bounded("-m", "hypercorn", f"{SCRIPT}:app", "-b", "127.0.0.1:0", "-w", 0) as server:
        url = f"{server.url}/mcp"
        async with dial(url, post(url, LISTEN)) as (reader, _):
            await soon(reader.readuntil(b"acknowledged"))
            server.process.terminate()
            assert b'"result"' in await rest_on(reader)
            assert await asyncio.to_thread(server.process.wait, 20) == 0
