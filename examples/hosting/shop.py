"""The server that every recipe in this folder hosts."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from simple_mcp import Context, SimpleMCP, ToolError

STOCK = 100_000


@asynccontextmanager
async def open_shop() -> AsyncIterator[dict[str, int]]:
    print("The shop is open", file=sys.stderr)
    yield {"tea": 3, "coffee": 4}
    await asyncio.sleep(0.5)  # Stands for closing a pool of connections.
    print("The shop is closed", file=sys.stderr)


server = SimpleMCP("shop", lifespan=open_shop)


@server.tool
def price(ctx: Context, item: str) -> str:
    """Look up the price of tea or coffee."""
    if item not in ctx.lifespan:
        raise ToolError("The shop sells tea and coffee")
    return f"{ctx.lifespan[item]} euros"


@server.tool
async def labels(count: int) -> AsyncIterator[str]:
    """Print a label for each parcel, until the stock runs out."""
    for number in range(count):
        if number == STOCK:
            raise ToolError("Out of labels")
        yield f"parcel {number}\n"


@server.tool
async def restock() -> None:
    """Tell every listener that the tools have changed."""
    await server.notify_tools_changed()
