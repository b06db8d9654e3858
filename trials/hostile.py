"""Each hostile load hits a default server, alone and then all together, beside a good caller."""

import asyncio
import contextlib
import itertools
import os
import resource
import sys
import time
from asyncio.subprocess import PIPE
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.clients import TOOL_CHANGES, HttpClient, expect, next_message, result_of
from benchmarks.processes import MIB, OURS, PATIENCE_SECONDS, Failure, launch
from benchmarks.report import Table, number, verdict
from benchmarks.workloads import ACCEPT
from tests.support.messages import HANDSHAKE, text_of

from .loads import LOADS

# So many new connections take most of a core by themselves.
TOGETHER = [name for name in LOADS if name != "more_connections_than_fit"]
NAMES = [*LOADS, "together"]
MOST_MEBIBYTES, LONGEST_WAIT = 1024, 1
# Past the goal, so that a miss shows as a figure. It also counts the threads' unused stacks.
MEMORY_CAP = 2048 * MIB
SETTLE_SECONDS = 20
SETUP = {"module": "trials.server", "define": ["echo", "plain_echo", "confirm", "page"], "auth": 1}
SURROUNDINGS = {
    "silent_connections": {"descriptors": 1024},
    "unread_tracebacks": {"unread_stderr": True},
    "together": {"unread_stderr": True},
}
COUNTED = ["Descriptors", "Threads", "Slots"]
OUTPUT = Table(
    "Hostile loads",
    *("Load", "Its outcomes", "Peak memory", "Good calls", "Lost", "Worst wait", *COUNTED),
    *("Processor time", "Wait for a core", "Goal"),
)


async def echo(client):
    expect(await client.call("echo", text="hello"), "hello")


async def echo_on_a_thread(client):
    expect(await client.call("plain_echo", text="x" * 20_000), "x" * 20_000)


async def listen(client):
    (await client.listen(TOOL_CHANGES)).close()


async def initialize(client):
    await client.initialize()


async def store(client):
    await client.result(client.message("logging/setLevel", {"level": "info"}, version=HANDSHAKE))


async def answer(client):
    async with client.post(client.tool_call("confirm", {"text": "?"}, version=HANDSHAKE)) as stream:
        question = await next_message(stream)
        if "method" not in question:
            result_of(question)
        reply = {"jsonrpc": "2.0", "id": question["id"], "result": ACCEPT}
        async with client.http.post(
            client.server.url, json=reply, headers=client.session
        ) as response:
            expect(response.status, 202)
        expect(text_of(result_of(await next_message(stream))), "accept")


VISITS = [[initialize, store], [echo], [echo_on_a_thread], [listen], [initialize, answer]]


@contextlib.asynccontextmanager
async def good_caller(server, **options):
    connector = aiohttp.TCPConnector(limit=0, **options)
    headers = {"Authorization": "Bearer good"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as http:
        yield HttpClient(server, http)


async def behave(server, seconds):
    """Twenty visits a second, on kept and on new connections. Gives the waits and the losses."""
    waits, losses = [], []

    async def perform(acts, client):
        for act in acts:
            start = time.perf_counter()
            try:
                await asyncio.wait_for(act(client), PATIENCE_SECONDS)
            except (Failure, OSError, aiohttp.ClientError) as error:
                losses.append(f"{act.__name__}: {error!r}")
            waits.append(time.perf_counter() - start)

    async with good_caller(server) as kept, good_caller(server, force_close=True) as new:
        turns = zip(itertools.cycle(VISITS), itertools.cycle([kept, new]))
        async with asyncio.TaskGroup() as group:
            for acts, client in itertools.islice(turns, round(seconds * 20)):
                group.create_task(perform(acts, client.on(client.http)))
                await asyncio.sleep(0.05)
    return waits, losses


@contextlib.asynccontextmanager
async def under(names, port, seconds, outcomes):
    """Each load is a process, with descriptors of its own."""
    loads = []
    try:
        for name in names:
            command = [sys.executable, "-m", "trials.loads", name, str(port), str(seconds)]
            loads.append(await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE))
        for load in loads:
            expect(await load.stdout.readline(), b"ready\n")
        for load in loads:
            load.stdin.close()
        yield
        for name, load in zip(names, loads, strict=True):
            outcomes.append((await load.stdout.read()).decode().strip())
            if await load.wait() or not outcomes[-1]:
                raise Failure(f"The load {name} did not run")
    finally:
        for load in loads:
            if load.returncode is None:
                load.kill()


async def counts(server):
    async with good_caller(server, force_close=True) as client:
        slots = int(await client.call("slots"))
    await asyncio.sleep(0.2)
    return server.count("fd"), server.count("task"), slots


async def settled(server, before):
    """Hung calls are let go first. Idle threads take five seconds to exit."""
    async with good_caller(server) as client:
        await client.call("release")
    deadline = time.perf_counter() + SETTLE_SECONDS
    while (after := await counts(server)) != before and time.perf_counter() < deadline:
        pass
    return after


def processor_times(server):
    """The seconds that it has run, and those that its event loop has waited for a core."""
    folder = Path(f"/proc/{server.process.pid}")
    ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:15]
    waited = (folder / "schedstat").read_text().split()[1]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(waited) / 1e9


async def try_out(name, seconds):
    names, outcomes = TOGETHER if name == "together" else [name], []
    with launch(OURS, "http", SETUP | SURROUNDINGS.get(name, {})) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        before = await counts(server)  # From here on, its token is known.
        start = processor_times(server)
        async with under(names, server.port, seconds, outcomes):
            waits, losses = await behave(server, seconds)
        used, denied = (end - one for one, end in zip(start, processor_times(server), strict=True))
        after, peak = await settled(server, before), server.memory("VmHWM")
    met = peak < MOST_MEBIBYTES and not losses and max(waits) < LONGEST_WAIT and after == before
    OUTPUT.row(
        *(name, outcomes[0] if len(outcomes) == 1 else "", f"{number(peak)} MiB"),
        *(len(waits), len(losses), f"{number(max(waits) * 1000)} ms"),
        *(f"{first} → {last}" for first, last in zip(before, after, strict=True)),
        *(f"{used:.1f} s", f"{denied:.1f} s", verdict(met)),
    )
    if not met:
        raise Failure("; ".join(["The goal was missed", *sorted(set(losses))[:5]]))


def run(name, options):
    uvloop.run(try_out(name, options.seconds or (1 if options.smoke else 10)))
