"""A server to put under strain: `python bounded_server.py stdio|http|serve|thread`, or `app`.

`BOUNDS` in the environment holds fields of `Limits`, and `auth` or `descriptors`, as JSON.
"""

import asyncio
import collections
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

from simple_mcp import BearerAuth, Context, HttpTransport, Limits, SimpleMCP, User

BOUNDS = json.loads(os.environ.get("BOUNDS", "{}"))
# A token is its own subject.
auth = BearerAuth(User) if BOUNDS.pop("auth", False) else None
if descriptors := BOUNDS.pop("descriptors", None):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, descriptors)

server = SimpleMCP("bounded", limits=Limits(**BOUNDS))
app = HttpTransport(server, path="/mcp", auth=auth)
counts = collections.Counter()
released = threading.Event()
children = []


@server.resource("page://{name}")
async def page(name: str):
    return name


@server.resource("guarded://{name}", when=lambda ctx: ctx.meta.get("member"))
async def guarded(name: str):
    return name


@server.tool
async def update(uri: str):
    await server.notify_resource_updated(uri)


@server.tool
async def echo(text: str = "hi"):
    return text


@server.tool
async def measure(text: str):
    return str(len(text))


@server.tool
async def header(name: str, ctx: Context):
    return ctx.headers.get(name, "none")


@server.tool
async def reached(name: str, count: int = 1):
    while counts[name] < count:
        await asyncio.sleep(0.005)
    return str(counts[name])


@server.tool
async def hang(ctx: Context, text: str = ""):
    await ctx.report_progress(1)
    counts["hung"] += 1
    try:
        while not released.is_set():
            await asyncio.sleep(0.1)
    finally:
        counts["ended"] += 1
    return "released"


@server.tool
def hang_on_thread(ctx: Context, text: str = ""):
    ctx.wait(ctx.report_progress(1))
    counts["hung"] += 1
    released.wait()
    return "released"


@server.tool
async def release():
    released.set()


@server.tool
async def wait_for(path: Path, ctx: Context):
    await ctx.report_progress(1)
    while not path.exists():
        await asyncio.sleep(0.01)
    return "finished"


@server.tool
async def work(seconds: float):
    await asyncio.sleep(seconds)
    return "done"


@server.tool
async def block_the_loop(seconds: float):
    counts["blocked"] += 1
    time.sleep(seconds)


@server.tool
async def flow(size: int):
    try:
        for _ in range(size // 1000):
            yield "x" * 1000
    finally:
        counts["ended"] += 1


@server.tool
async def ask(ctx: Context):
    return (await ctx.elicit("Sure?")).action


@server.tool
async def fail(size: int):
    raise RuntimeError("x" * size)


@server.tool
def pool(method: str):
    with multiprocessing.get_context(method).Pool(2) as workers:
        return str(sum(workers.map(abs, range(-3, 0))))


@server.tool
def end_a_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    child.terminate()
    child.join()
    return str(child.exitcode)


@server.tool
def log_in_a_child():
    if not (pid := os.fork()):
        logging.getLogger("simple_mcp").warning("from a child")
        os._exit(0)
    os.waitpid(pid, 0)


@server.tool
async def leave_a_child(how: str):
    """Gives the id of a process that outlives the server."""
    if how == "asyncio":
        children.append(await asyncio.create_subprocess_exec("sleep", "60"))
        return str(children[-1].pid)
    if how == "exec":
        return str(os.posix_spawnp("sleep", ["sleep", "60"], os.environ))
    if pid := os.fork():
        return str(pid)
    time.sleep(60)
    os._exit(0)


@server.tool
async def run_a_child():
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", "exit(7)")
    return str(await child.wait())


@server.tool
async def process_id():
    return str(os.getpid())


if __name__ == "__main__":
    if os.name == "posix":  # Unlike a kill, this lets coverage save what it has seen.
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    if sys.argv[1] == "stdio":
        server.run()
    elif sys.argv[1] == "thread":
        (thread := threading.Thread(target=lambda: server.run("http", port=0))).start()
        thread.join()
    elif sys.argv[1] == "serve":
        asyncio.run(server.serve("http", port=0, auth=auth))
    else:
        server.run("http", port=0, auth=auth)
