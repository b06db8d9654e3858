"""Each field of `Limits`, just below and far above its bound, with the server's memory capped.

A probe asks for some amount of what its field bounds, and raises `Refusal` if it doesn't get it.
"""

import asyncio
import dataclasses
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import msgspec

from simple_mcp import Limits
from tests.support.messages import HANDSHAKE, text_of

from .clients import TOOL_CHANGES, Refusal, connect, expect, next_message, repeat, result_of
from .processes import MIB, PATIENCE_SECONDS, Failure
from .report import number
from .workloads import ACCEPT, decode

FIELDS = [field.name for field in dataclasses.fields(Limits)]
MEMORY_CAP = 300 * MIB
QUICK_SECONDS = 5
TITLE = f"Limits, with the server's memory capped at {MEMORY_CAP // MIB} MiB"
COLUMNS = ["Field", "Through", "Bound", "Served", "Then", "Outcome", "Peak memory"]
# More than the rest of a request or a reply takes.
ENVELOPE = 400


class Held(Refusal):
    """The bound took effect, in a way that has no message."""


async def message_size(client, size):
    expect(await client.call("measure", text="x" * (size - ENVELOPE)), str(size - ENVELOPE))


async def batch_size(client, size):
    pings = [client.message("ping", version=None) for _ in range(size)]
    async with client.post_raw(msgspec.json.encode(pings)) as response:
        replies = await response.json()
    expect(len(replies if isinstance(replies, list) else result_of(replies)), size)


async def uri_length(client, length):
    uri = "bench://pages/".ljust(length, "x")
    result = await client.result(client.message("resources/read", {"uri": uri}))
    expect(result["contents"][0]["uri"], uri)


async def request_state_size(client, size):
    arguments = {"size": size * 3 // 4 - ENVELOPE}  # The state travels as base64.
    asked = await client.result(client.tool_call("carry", arguments))
    again = client.tool_call("carry", arguments)
    again["params"]["inputResponses"] = dict.fromkeys(asked["inputRequests"], ACCEPT)
    again["params"]["requestState"] = asked["requestState"]
    expect(text_of(await client.result(again)), "accept")


async def result_size(client, size):
    count = (size - ENVELOPE) // 65536
    expect(len(await client.call("blocks", count=count)), count * 65536)


async def calls_per_connection(client, count):
    most = max(map(int, await asyncio.gather(*(client.call("crowd") for _ in range(count)))))
    if most > Limits().calls_per_connection:
        raise Failure(f"{most} calls ran at once")
    if most < count:
        raise Held(f"all were served, {most} at a time")


async def calls(client, count):
    await repeat(count, lambda _: client.call("wait", seconds=3), at_once=count)


async def questions(client, count):
    expect(await client.call("survey", HANDSHAKE, count=count), str(count))


async def rounds(client, count):
    expect(await client.call("interview", HANDSHAKE, count=count), str(count))


async def listeners(client, count):
    await repeat(count, lambda _: client.listen(TOOL_CHANGES))


async def subscriptions(client, count):
    uris = [f"bench://pages/{number}" for number in range(count)]
    await client.listen({"notifications": {"resourceSubscriptions": uris}})


async def backlog(client, count):
    expect(await client.call("fall_behind", HANDSHAKE, count=count), "done")


async def set_level(client):
    await client.result(client.message("logging/setLevel", {"level": "debug"}, version=HANDSHAKE))


async def sessions(client, count):
    async def open_session(_):
        visitor = client.on(client.http)
        await visitor.initialize()
        await set_level(visitor)

    await repeat(count, open_session)


async def stalled_write(client, seconds):
    async with client.post(client.tool_call("blocks", {"count": 1000})) as response:
        await asyncio.sleep(seconds)
        try:
            body = await response.read()
        except aiohttp.ClientError:
            raise Held("the reader was dropped") from None
    expect(len(text_of(result_of(decode(body)[0]))), 1000 * 65536)


async def question_timeout(client, seconds):
    client.answer_delay = seconds
    await rounds(client, 1)


async def shutdown_grace(client, seconds):
    start, reply = time.perf_counter(), client.send(client.tool_call("wait", {"seconds": seconds}))
    client.writer.close()
    result_of((await reply)[-1], time.perf_counter() - start)


async def keep_alive(client, seconds):
    async with client.post(client.tool_call("wait", {"seconds": seconds})) as response:
        body = await response.read()
    expect(text_of(result_of(decode(body)[0])), "done")
    if pulses := len(body) - len(body.lstrip()):
        raise Held(f"served, after {pulses} keep-alives")


async def session_age(client, seconds):
    await set_level(client)
    await asyncio.sleep(seconds)
    *logged, _ = await client.exchange(client.tool_call("mutter", version=HANDSHAKE))
    if not logged:
        raise Held("the session's log level was forgotten")


async def listen_age(client, seconds):
    response = await client.listen(TOOL_CHANGES)
    try:
        result_of(await asyncio.wait_for(next_message(response), seconds))
    except TimeoutError:
        return
    raise Held("the stream ended with its closing result")


class Trial(NamedTuple):
    probe: Callable
    interfaces: tuple = ("http", "stdio")
    # In the place of a default that is unlimited, or takes too long to reach.
    bound: float | None = None
    # How many times the bound is far above it.
    far: int = 100


def timed(probe, interface):
    return Trial(probe, (interface,), bound=1.0, far=4)


TRIALS = {
    trial.probe.__name__: trial
    for trial in [
        Trial(message_size, far=40),  # More than the cap.
        Trial(batch_size, ("http",)),
        Trial(uri_length, ("stdio",)),
        Trial(request_state_size),
        Trial(result_size, bound=4 * MIB),
        Trial(calls_per_connection, ("stdio",), far=10),
        Trial(calls, ("http",), far=4),
        Trial(questions, ("stdio",), far=10),
        Trial(rounds, ("stdio",)),
        Trial(listeners, ("stdio",), far=10),
        Trial(subscriptions),
        Trial(backlog, ("http",)),
        Trial(sessions, ("http",), far=4),
        timed(stalled_write, "http"),
        timed(question_timeout, "stdio"),
        timed(shutdown_grace, "stdio"),
        timed(keep_alive, "http"),
        timed(session_age, "http"),
        timed(listen_age, "http"),
    ]
}
SMOKE_BOUNDS = {"message_size": 65536, "calls": 20, "listeners": 20, "sessions": 20}


async def attempt(name, interface, bound, amount):
    """On a new server. Returns the refusal, if there was one, and the server's peak memory."""
    setup = {"define": ["echo", "measure", "page", "trials"], "limits": {name: bound}}
    async with asyncio.timeout(PATIENCE_SECONDS), connect(interface, setup) as client:
        server, refusal = client.server, None
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        await client.initialize()
        try:
            await TRIALS[name].probe(client, amount)
        except Refusal as error:
            refusal = error
        if name == "shutdown_grace":  # It is exiting.
            return refusal, "–"
        expect(await client.call("echo", text="still there"), "still there")
        return refusal, f"{number(server.memory('VmHWM'))} MiB"


async def try_out(name, output, smoke):
    trial = TRIALS[name]
    bound = (smoke and SMOKE_BOUNDS.get(name)) or trial.bound or getattr(Limits(), name)
    # A time needs a margin that a size or a count does not.
    below, above = (bound * 0.7 if isinstance(bound, float) else bound - 1), bound * trial.far
    for interface in trial.interfaces:
        refusal, _ = await attempt(name, interface, bound, below)
        if refusal:
            raise Failure(f"{below} was refused over {interface}: {refusal}")
        refusal, peak = await attempt(name, interface, bound, above)
        if not refusal:
            raise Failure(f"{above} was served over {interface}")
        if not isinstance(refusal, Held) and f"Limits.{name}" not in str(refusal):
            raise Failure(f"The refusal over {interface} does not name the field: {refusal}")
        if refusal.seconds > QUICK_SECONDS:
            raise Failure(f"The refusal over {interface} took {refusal.seconds:.1f} s")
        output.row(name, interface, f"{bound:,}", f"{below:,}", f"{above:,}", refusal, peak)
