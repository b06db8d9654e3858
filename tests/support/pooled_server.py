"""A stdio server whose tools share a pool of one connection."""

import asyncio

from simple_mcp import Context, Depends, SimpleMCP

server, pool, updating = SimpleMCP(), asyncio.Lock(), asyncio.Event()


async def connection():
    async with pool:
        updating.set()
        yield


async def slow_rollback():
    try:
        yield
    finally:
        await asyncio.sleep(2.5)  # Longer than an exit waits for what is not a scope.
        print("rolled back")


@server.tool
async def export():
    for _ in range(8):
        yield "x" * 500_000
    await updating.wait()
    async with pool:
        yield "end"


@server.tool
async def update(ctx: Context, db=Depends(connection)):
    await ctx.report_progress(1)


@server.tool(timeout=0.05)
async def hang(db=Depends(slow_rollback)):
    await asyncio.Future()


if __name__ == "__main__":
    server.run()
