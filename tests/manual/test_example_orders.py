"""On a real PostgreSQL, tenants get only their own rows, and every connection comes back."""

import asyncio
import os
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cache

import asyncpg
import psycopg
import pytest
from support.callers import bearer
from support.command import EXAMPLES
from support.lines import soon
from support.messages import ERAS, HANDSHAKE, call, connect, text_of
from support.postgres import running_postgres
from support.servers import launch, serve
from support.shop import FORMS, POOL_SIZE, RECEIPTS, TIMEOUT, Shop
from support.sockets import dial, post
from support.tools import result_of

from simple_mcp import Depends, Rows

TENANTS = ["acme", "globex"]
ACME, GLOBEX = (bearer(f"{tenant}-key") for tenant in TENANTS)
STATES = "SELECT pid, state FROM pg_stat_activity WHERE application_name = %s"

each_form = pytest.mark.parametrize("form", FORMS)
each_pool = pytest.mark.parametrize("sync", [False, True], ids=["async", "sync"])
each_result = pytest.mark.parametrize("streams", [False, True], ids=["whole", "stream"])


@cache
def orders_of(tenant):
    numbers = range(1 + TENANTS.index(tenant), 400_001, 2)
    return [{"id": n, "cents": n * 37 % 10_000} for n in numbers]


def owner_of(result):
    """The tenant whose orders these are, all 200,000 and no other."""
    assert not result.get("isError"), result["content"][-1]
    rows = result["structuredContent"]["result"]
    return next((tenant for tenant in TENANTS if rows == orders_of(tenant)), None)


@pytest.fixture(scope="module")
def database():
    with running_postgres(EXAMPLES / "orders.sql") as address:
        with psycopg.connect(address) as db:
            db.execute(RECEIPTS)
        yield address


@pytest.fixture
def admin(database):
    with psycopg.connect(database, autocommit=True) as db:
        db.execute("TRUNCATE receipts")
        yield db


@contextmanager
def locked(admin):
    admin.execute("SELECT pg_advisory_lock(1)")
    try:
        yield
    finally:
        admin.execute("SELECT pg_advisory_unlock(1)")


@pytest.fixture
def open_shop(database, admin, monkeypatch):
    """At the end of the block, the pool has the very connections that it began with, all idle."""
    name = os.urandom(8).hex()
    monkeypatch.setenv("DATABASE_URL", f"{database}?application_name={name}")

    @asynccontextmanager
    async def open_shop(form, sync=False):
        shop = Shop(form, sync=sync)
        async with shop.app.lifespan(), serve(shop.app, lifespan="off") as shop.url:
            backends = dict(admin.execute(STATES, [name]))
            assert list(backends.values()) == ["idle"] * POOL_SIZE
            yield shop
            await shop.await_connections()
            assert dict(admin.execute(STATES, [name])) == backends
            assert admin.execute("SELECT * FROM receipts").fetchall() == []

    return open_shop


async def test_the_example_serves_each_tenant_its_own_orders(database):
    with launch(EXAMPLES / "orders.py", env={"PORT": "0", "DATABASE_URL": database}) as server:
        async with (
            connect(server.url, headers=ACME) as acme,
            connect(server.url, HANDSHAKE, headers=GLOBEX) as globex,
        ):
            results = await asyncio.gather(acme.call("export_orders"), globex.call("export_orders"))
            assert list(map(owner_of, results)) == TENANTS
            assert (await acme.post(call("export_orders"), bearer("other-key"))).status_code == 401
    assert "Traceback" not in "".join(server.log)


async def test_asyncpg_rows_and_its_cursor_are_sent_as_objects(database):
    async def connection():
        db = await asyncpg.connect(database)
        async with db.transaction():
            yield db
        await db.close()

    async def tool(db=Depends(connection)):
        query = "SELECT id, cents FROM orders WHERE id % 2 = 1 ORDER BY id LIMIT 300"
        return {"first": await db.fetchrow(query), "all": Rows(db.cursor(query))}

    expected = {"first": orders_of("acme")[0], "all": orders_of("acme")[:300]}
    assert (await result_of(tool))["structuredContent"] == expected


def test_the_example_passes_mypy():
    subprocess.run([sys.executable, "-m", "mypy", "--strict", EXAMPLES / "orders.py"], check=True)


@each_form
async def test_two_tenants_export_at_once_and_each_gets_exactly_its_own_rows(open_shop, form):
    async def export(headers, version):
        async with connect(shop.url, version, headers=headers) as peer:
            return owner_of(await peer.call("export_orders"))

    async with open_shop(form) as shop:
        for version in ERAS * 10:
            assert await asyncio.gather(export(ACME, version), export(GLOBEX, version)) == TENANTS


@each_form
@each_pool
async def test_a_disconnect_rolls_back(open_shop, admin, form, sync):
    async with open_shop(form, sync) as shop:
        with locked(admin):
            async with AsyncExitStack() as callers:
                for _ in range(POOL_SIZE):
                    request = post(shop.url, call("endless"), ACME)
                    await callers.enter_async_context(dial(shop.url, request))
                    await soon(shop.waiting.acquire())
            if not sync:  # Its query is cancelled too, and so waits for no lock.
                await shop.await_connections()


@each_form
@each_pool
@each_result
async def test_a_time_out_is_an_error_and_rolls_back(open_shop, admin, form, sync, streams):
    async with open_shop(form, sync) as shop, connect(shop.url, headers=ACME) as peer:
        with locked(admin):
            calls = [peer.call("late", {"streams": streams}) for _ in range(POOL_SIZE)]
            for result in await asyncio.gather(*calls):
                assert result["isError"]
                assert f"limit of {TIMEOUT} s" in result["content"][-1]["text"]
            if sync:  # Their threads still use them.
                assert shop.pool.get_stats()["pool_available"] == 0
            else:
                await shop.await_connections()


@each_form
@each_pool
@each_result
async def test_a_failed_commit_is_an_error(open_shop, caplog, form, sync, streams):
    async with open_shop(form, sync) as shop, connect(shop.url, headers=ACME) as peer:
        calls = [peer.call("clash", {"streams": streams}) for _ in range(POOL_SIZE)]
        for result in await asyncio.gather(*calls):
            assert result["isError"]
            # All its rows had gone by then, unless they were spooled.
            has_begun = "structuredContent" in result or text_of(result).startswith("id")
            assert has_begun == (streams and form != "call_next")
    logged = [record.exc_info[0] for record in caplog.records if record.name == "simple_mcp"]
    assert logged == [psycopg.errors.UniqueViolation] * POOL_SIZE
