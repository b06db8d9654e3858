"""The benchmarks' server, with the tools by which the trials put it under strain."""

import asyncio
import gc
import multiprocessing
import os
import resource
import threading
import time

from benchmarks.servers.bodies import SETUP
from benchmarks.servers.ours import server
from simple_mcp import BearerAuth, Context, ToolError, User
from simple_mcp.wire.quotas import Quota

running, collecting = set(), [0]
released, released_on_thread = asyncio.Event(), threading.Event()


def verify(token):
    """A token is its own subject. A bad or a slow one takes three seconds."""
    if token.startswith(("bad", "slow")):
        time.sleep(3)
    return None if token.startswith("bad") else User(token)


def slots_of(server):
    """What is taken of all shared limits, but for this call's own place."""
    quotas = [one for one in vars(server.dispatcher.quotas).values() if isinstance(one, Quota)]
    return sum(quota.used for quota in quotas) - 1


async def slots() -> str:
    return str(slots_of(server))


async def processor_time() -> str:
    """Without the garbage collector's, which comes in steps."""
    return str(time.process_time() - collecting[0])


def time_collection(phase, _):
    collecting[0] += time.thread_time() * (1 if phase == "stop" else -1)


async def hang(text: str = ""):
    await released.wait()


def hang_on_thread():
    released_on_thread.wait()


async def release():
    released.set()
    released_on_thread.set()


async def wait_until(moment: float, text: str = ""):
    await asyncio.sleep(moment - time.time())


def pool() -> str:
    with multiprocessing.get_context("fork").Pool(2) as workers:
        return str(sum(workers.map(abs, range(-3, 0))))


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


for tool in [
    *(slots, processor_time, hang, hang_on_thread, release, wait, wait_until, pool),
    *(mutter, crowd, fall_behind, blocks, async_blocks, carry, survey, interview),
]:
    server.tool(tool)
if SETUP.get("tasks"):
    server.tool(hang, name="later", task=True)

if __name__ == "__main__":
    if "limits" in SETUP:
        gc.callbacks.append(time_collection)
    # The memory cap counts all of a stack, which by default is 8 MiB that are never touched.
    threading.stack_size(128 * 1024)
    if descriptors := SETUP.get("descriptors"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    if SETUP.get("unread_stderr"):
        os.dup2(os.pipe()[1], 2)
    if "port" in SETUP:
        server.run("http", port=SETUP["port"], auth=BearerAuth(verify) if "auth" in SETUP else None)
    else:
        server.run()
