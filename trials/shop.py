"""The soak's server, which has one of each feature: scopes, rows, a mount, tasks and a skill."""

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.servers.bodies import SETUP, Row, each_row
from benchmarks.servers.ours import confirm, define
from simple_mcp import Context, Depends, SimpleMCP
from simple_mcp.extensions import Skills, Task

from .server import async_blocks, blocks, slots_of, wait

BRIEF = Task(ttl=5)
open_scopes = set()


def transaction():
    open_scopes.add(mark := object())
    try:
        yield "open"
    finally:
        open_scopes.remove(mark)


async def async_transaction():
    with contextmanager(transaction)() as state:
        yield state


async def middleware(ctx: Context):
    with contextmanager(transaction)():
        yield


shop = SimpleMCP("shop", middleware=[middleware])


@shop.tool
async def note(text: str, state: str = Depends(async_transaction)) -> str:
    return f"{state} {text}"


@shop.tool
def plain_note(text: str, state: str = Depends(transaction)) -> str:
    return f"{state} {text}"


@shop.tool
def export(count: int, fail: bool = False, state: str = Depends(transaction)) -> Iterator[Row]:
    yield from each_row(count)
    if fail:
        raise RuntimeError("failing on purpose")


@shop.tool
async def async_export(
    count: int, fail: bool = False, state: str = Depends(async_transaction)
) -> AsyncIterator[Row]:
    for row in export(count, fail):
        yield row


async def census() -> str:
    # Skills use asyncio's own pool, whose few threads stay: so each count finds all of them.
    await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.05) for _ in range(32)))
    gc.collect()
    counts = len(asyncio.all_tasks()), sys.getallocatedblocks(), len(open_scopes), slots_of(server)
    return " ".join(map(str, counts))


shop.tool(export, name="export_later", task=BRIEF)
skills = Skills(Path(__file__).with_name("skills"))
server = SimpleMCP("soak", bus=SETUP.get("bus"), extensions=[skills])
server.mount(shop, prefix="shop")
server.tool(confirm, name="confirm_later", task=BRIEF)
server.tool(wait, name="wait_later", task=BRIEF)
for tool in (census, wait, blocks, async_blocks):
    server.tool(tool)
for name in SETUP.get("define", ()):
    define(server, name, SETUP)

if __name__ == "__main__":
    server.run("http", port=SETUP["port"], legacy_sse=True) if "port" in SETUP else server.run()
