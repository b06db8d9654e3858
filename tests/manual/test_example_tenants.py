"""The example whose tenants get their tools from SQLite, run as an HTTP server."""

import sqlite3
from contextlib import closing

from support.callers import bearer
from support.messages import HANDSHAKE, call, connect
from support.programs import ROOT
from support.servers import launch


async def names(peer):
    return [tool["name"] for tool in (await peer.request("tools/list"))["result"]["tools"]]


async def test_each_tenant_has_the_tools_of_its_own_rows(tmp_path):
    with launch(ROOT / "examples" / "tenants.py", env={"PORT": "0"}, cwd=tmp_path) as server:
        async with (
            connect(server.url, headers=bearer("acme-key")) as acme,
            connect(server.url, HANDSHAKE, headers=bearer("globex-key")) as globex,
        ):
            assert (await names(acme), await names(globex)) == (["items"], ["units"])
            items = await acme.call("items")
            assert items["structuredContent"] == {"result": ["anvil", "rocket"]}
            assert (await globex.call("units"))["structuredContent"] == {"result": [7]}
            assert (await acme.post(call("units"))).json()["error"]["code"] == -32602
            assert (await acme.call("items", {"sql": "SELECT ?"}))["isError"]
            assert (await acme.post(call("items"), bearer("other-key"))).status_code == 401

            with closing(sqlite3.connect(tmp_path / "tenants.db")) as database, database:
                database.execute("UPDATE tools SET tenant = 'acme'")
            assert (await names(acme), await names(globex)) == (["items", "units"], [])
            assert (await acme.call("units"))["structuredContent"] == {"result": [4]}
