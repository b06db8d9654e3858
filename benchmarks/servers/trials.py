"""The tools with which the soak and the trial of limits put simple-mcp under strain."""

import asyncio
import gc
import sys

from simple_mcp import Context, ToolError


async def census() -> str:
    gc.collect()
    return f"{len(asyncio.all_tasks())} {sys.getallocatedblocks()}"


async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done"


def blocks(count: int, fail: bool = False):
    for _ in range(count):
        yield "x" * 65536
    if fail:
        raise RuntimeError("failing on purpose")


async def async_blocks(count: int, fail: bool = False):
    for block in blocks(count, fail):
        yield block


async def mutter(ctx: Context) -> str:
    await ctx.debug("muttered")
    return "done"


async def carry(size: int, ctx: Context) -> str:
    ctx.state["load"] = "x" * size
    return (await ctx.elicit("Go on?")).action


async def survey(count: int, ctx: Context) -> str:
    questions = [ctx.elicit(f"Question {number}?") for number in range(count)]
    return str(len(await asyncio.gather(*questions)))


async def interview(count: int, ctx: Context) -> str:
    return str(len([await ctx.elicit(f"Question {number}?") for number in range(count)]))


def define_trials(server):
    running = set()

    async def crowd(ctx: Context) -> str:
        """How many of these calls ran at once."""
        running.add(ctx)
        await asyncio.sleep(0.2)
        size = len(running)
        running.remove(ctx)
        return str(size)

    async def fall_behind(count: int, ctx: Context) -> str:
        """Listen, but read nothing until all the changes are out."""
        async with server.events.listen(ctx.session_id) as messages:
            for _ in range(count):
                await server.notify_tools_changed()
            for _ in range(count):
                if await anext(messages, None) is None:
                    raise ToolError("The stream ended in silence")
        return "done"

    streams = (blocks, async_blocks)
    questions = (carry, survey, interview)
    for tool in (census, wait, mutter, crowd, fall_behind, *streams, *questions):
        server.tool(tool)
