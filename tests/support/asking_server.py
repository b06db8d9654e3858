"""Handlers of every shape that ask: `python asking_server.py` serves them on stdio."""

import asyncio

from simple_mcp import Context, SimpleMCP

server = SimpleMCP("asking")
SHAPES = []


def everywhere(fn):
    SHAPES.append(fn.__name__)
    server.resource(f"ask://{fn.__name__}")(fn)
    return server.prompt(server.tool(fn))


async def ask(ctx, message):
    return (await ctx.elicit(message, str)).data


@everywhere
async def awaiting(ctx: Context):
    return await ask(ctx, "a") + await ask(ctx, "b")


@everywhere
def plain(ctx: Context):
    return ctx.wait(ask(ctx, "a")) + ctx.wait(ask(ctx, "b"))


@everywhere
async def async_generator(ctx: Context):
    for answer in (await ask(ctx, "a"), await ask(ctx, "b")):
        yield answer


@everywhere
def plain_generator(ctx: Context):
    yield from (ctx.wait(ask(ctx, "a")), ctx.wait(ask(ctx, "b")))


@everywhere
async def gathered(ctx: Context):
    return "".join(await asyncio.gather(ask(ctx, "a"), ask(ctx, "b")))


@everywhere
async def gathered_with_exceptions(ctx: Context):
    answers = await asyncio.gather(ask(ctx, "a"), ask(ctx, "b"), return_exceptions=True)
    return "".join(map(str, answers))


@everywhere
async def task_group(ctx: Context):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ask(ctx, message)) for message in "ab"]
    return "".join(task.result() for task in tasks)


@everywhere
async def under_a_time_out(ctx: Context):
    async with asyncio.timeout(30):
        return await asyncio.wait_for(awaiting(ctx), 30)


@everywhere
async def catching(ctx: Context):
    try:
        return await awaiting(ctx)
    except Exception:
        return "swallowed"


@everywhere
def plain_catching(ctx: Context):
    try:
        return plain(ctx)
    except Exception:
        return "swallowed"


if __name__ == "__main__":
    server.run()
