"""The official client's whole OAuth flow, from the first 401 to a step up in scope."""

import asyncio

import httpx
import mcp
import pytest
from fastapi import FastAPI
from mcp.client.oauth import BrowserAuth
from support.callers import guarded
from support.issuer import running_issuer
from support.servers import free_port, serve

from simple_mcp import BearerAuth


async def visit(url):
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        (await browser.get(url)).raise_for_status()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("mounted", [False, True], ids=["standalone", "mounted"])
async def test_the_client_finds_its_way_from_the_401(mounted, mode):
    async with running_issuer() as issuer, asyncio.TaskGroup() as tabs:
        port = free_port()
        url = f"http://127.0.0.1:{port}/a/mcp"
        auth = BearerAuth.jwt(**issuer.options(url), scopes=["read"])
        app = transport = guarded(auth, path=None if mounted else "/a/mcp")
        if mounted:
            app = FastAPI()
            app.add_route("/a/mcp", transport)
            app.mount("/a/mcp", transport)

        async def open_url(address):
            tabs.create_task(visit(address))

        login = BrowserAuth("tests", open_url=open_url)
        async with serve(app, port), mcp.Client(url, auth=login, mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["whoami"]
            assert (await client.call_tool("whoami")).content[0].text == "caller read"
            assert "write" in (await client.call_tool("erase")).content[0].text
    assert issuer.granted == [{"read"}, {"read", "write"}]
