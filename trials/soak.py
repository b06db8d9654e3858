"""The soak: mixed traffic must get right answers and leave nothing behind."""

import asyncio
import random
import time

import aiohttp
import uvloop

from benchmarks.clients import repeat
from benchmarks.processes import PATIENCE_SECONDS, Failure
from benchmarks.report import Table, number
from simple_mcp.bus.addresses import CONNECTIONS

from .clients import TASKS, declaring, reach
from .traffic import MIXES, SETUP

REQUESTS = {"http": 400_000, "stdio": 500_000, "redis": 100_000}
# Idle threads of the pool exit after five seconds, and tasks expire as soon.
SETTLE_SECONDS = 6.5
# The allocator keeps some of what a burst took. A leak would show in the count of blocks too.
GROWTH_ALLOWED = {
    "memory (MiB)": 10,
    "descriptors": 0,
    "threads": 0,
    "tasks": 0,
    "Python blocks": 2000,
    "open scopes": 0,
    "slots": 0,
}
NAMES = list(MIXES)
OUTPUT = Table("Soak", "Through", "Requests", "Time", "MiB at start", *GROWTH_ALLOWED)
# The only errors that the mix should make the server log.
EXPECTED_IN_LOG = (
    "Serving http://",
    "Unexpected error in 'tools/call'",
    "Traceback (most recent call last):",
    "RuntimeError: failing on purpose",
    " ",
)


async def send_mix(client, mix, count, seed):
    dice = random.Random(seed)
    # Each kind comes once at least, however short the run.
    acts = [*mix, *dice.choices(list(mix), list(mix.values()), k=count - len(mix))]

    async def perform(position):
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await acts[position](client, dice)
        except Exception as error:
            raise Failure(f"{acts[position].__name__}, request {position}: {error!r}") from error

    await repeat(count, perform)


async def census(client):
    await asyncio.sleep(SETTLE_SECONDS)
    # The store forgets expired tasks when it is next asked for one.
    await client.exchange(declaring(TASKS, client.message("tasks/get", {"taskId": "0" * 32})))
    server, inside = client.server, map(int, (await client.call("census")).split())
    counts = server.memory(), server.count("fd"), server.count("task"), *inside
    return dict(zip(GROWTH_ALLOWED, counts, strict=True))


async def send_and_settle(client, interface, count, seed):
    if interface == "stdio":
        await send_mix(client, MIXES[interface], count, seed)
    else:
        # On connections of its own, which are all closed before the count.
        async with aiohttp.ClientSession() as http:
            await send_mix(client.on(http), MIXES[interface], count, seed)
    return await census(client)


async def soak(interface, count):
    async with reach(interface, SETUP) as client:
        await client.initialize()
        cold = client.server.memory()
        # The warm-up makes the late imports, fills the caches, and grows the allocator's arenas.
        before = await send_and_settle(client, interface, max(300, count // 2), seed=0)
        start = time.perf_counter()
        after = await send_and_settle(client, interface, count, seed=1)
        elapsed = time.perf_counter() - start - SETTLE_SECONDS
        log = client.server.log().splitlines()
    changes = [f"{number(before[name])} → {number(after[name])}" for name in GROWTH_ALLOWED]
    OUTPUT.row(interface, f"{count:,}", f"{elapsed:.0f} s", number(cold), *changes)
    # The pool of connections to Redis grows with the largest burst, and never shrinks.
    allowed = GROWTH_ALLOWED | ({"descriptors": CONNECTIONS} if interface == "redis" else {})
    grown = [name for name, room in allowed.items() if after[name] > before[name] + room]
    if grown:
        raise Failure(f"These grew: {', '.join(grown)}")
    if surprises := {line for line in log if line and not line.startswith(EXPECTED_IN_LOG)}:
        raise Failure(f"The server logged: {sorted(surprises)[:10]}")


def run(name, options):
    uvloop.run(soak(name, options.requests or (300 if options.smoke else REQUESTS[name])))
