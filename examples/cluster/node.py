"""One node of the cluster: `python node.py PORT`. Nothing in it knows that there are others."""

import asyncio
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

from simple_mcp import Context, Limits, SimpleMCP

# SIMPLE_MCP_BUS and SIMPLE_MCP_SECRET join it to the others. Its notice may be short, since
# cluster.py checks its health many times a second.
server = SimpleMCP("cluster", limits=Limits(shutdown_notice=1))


@server.tool
async def count(ctx: Context, to: int = 3, pause: float = 0.1) -> str:
    """Count slowly, with progress."""
    await ctx.info(f"Counting to {to}")
    for number in range(1, to + 1):
        await ctx.report_progress(number, to)
        await asyncio.sleep(pause)
    return f"Counted to {to}"


@server.tool
async def book(ctx: Context) -> str:
    """Book a trip. Each answer may reach a different node."""
    city = await ctx.elicit("Where to?", str)
    if not city.accepted:
        return "Nothing booked"
    nights = await ctx.elicit(f"How many nights in {city.data}?", int)
    return f"{nights.data} nights in {city.data}" if nights.accepted else "Nothing booked"


@server.tool
def export(lines: int) -> Iterator[str]:
    """Stream numbered lines, of 32 characters each."""
    for number in range(lines):
        yield f"{number:31}\n"


@server.resource("clock://now")
def now() -> str:
    return datetime.now(UTC).isoformat()


@server.tool
async def tick() -> None:
    """Tell the clock's subscribers, on every node, to read it again."""
    await server.notify_resource_updated("clock://now")


if __name__ == "__main__":
    server.run("http", port=int(sys.argv[1]), legacy_sse=True)
