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
import uvloop

from benchmarks.clients import (
    TOOL_CHANGES,
    Refusal,
    expect,
    next_message,
    repeat,
    result_of,
)
from benchmarks.processes import MIB, PATIENCE_SECONDS, Failure
from benchmarks.report import Table, number
from benchmarks.workloads import ACCEPT, decode
from simple_mcp import Limits
from tests.support.messages import HANDSHAKE, call, text_of

from .clients import TASKS, declaring, reach
from .wire import HEALTH, dial, dialed, posted

NAMES = [field.name for field in dataclasses.fields(Limits)]
MEMORY_CAP = 300 * MIB
QUICK_SECONDS = 5
OUTPUT = Table(
    f"Limits, with the server's memory capped at {MEMORY_CAP // MIB} MiB",
    *("Field", "Through", "Bound", "Served", "Growth", "Its time", "Its memory"),
    *("Then", "Outcome", "Peak"),
)
# Ten times the amount may cost this many times as much. Less than these seconds or MiB is noise.
MOST_GROWTH, NOISE = 20, (0.01, 1)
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


async def input_size(client, size):
    """The calls wait for one moment, by which all have been sent."""
    count, moment = size // 2_010_000, time.time() + 3  # A string weighs double.
    text = "x" * 1_000_000

    async def wait(number):
        await asyncio.sleep(number / count)
        await client.call("wait_until", moment=moment, text=text)

    await repeat(count, wait, at_once=count)


async def queued_calls(client, count):
    arguments, count = {"moment": time.time() + 4}, count + Limits().calls_per_connection
    replies = [client.send(client.tool_call("wait_until", arguments)) for _ in range(count)]
    for [reply] in await asyncio.gather(*replies):
        result_of(reply)


async def spool_size(client, size):
    expect(len(await client.call("blocks", count=size // 65536)), size // 65536 * 65536)


async def subscriptions_size(client, size):
    for page in range(size // 1024):
        params = {"uri": f"bench://pages/{page}".ljust(1024, "x")}
        await client.result(client.message("resources/subscribe", params, version=HANDSHAKE))


async def call_time(client, seconds):
    expect(await client.call("wait", seconds=seconds), "done")


async def start_tasks(client, count, text):
    async def start(_):
        message = declaring(TASKS, client.tool_call("later", {"text": text}))
        expect((await client.result(message))["resultType"], "task")

    await repeat(count, start)


async def tasks(client, count):
    await start_tasks(client, count, "")


async def tasks_size(client, size):
    await start_tasks(client, size // 101_000, "x" * 100_000)


async def expect_200(line):
    await line.answered.wait()
    if not line.status:
        raise Held("the connection was closed")
    if line.status != 200:
        body = line.heard.partition(b"\r\n\r\n")[2]
        raise Refusal(decode(body)[0]["error"]["message"] if decode(body) else body.decode())


async def token_checks(client, count):
    async def check(number):
        request = posted(call("echo", {"text": ""}), f"slow-{number}")
        async with dialed(client.server.port, request) as line:
            await expect_200(line)

    await repeat(count, check, at_once=count)


async def header_size(client, size):
    request = HEALTH[:-2] + b"X: %b\r\n\r\n" % (b"x" * (size - len(HEALTH) - 5))
    async with dialed(client.server.port, request) as line:
        await expect_200(line)


async def stay_open(client, count, data):
    lines = [await dial(client.server.port, data) for _ in range(count)]
    await asyncio.sleep(0.5)
    closed = sum(line.closed.is_set() for line in lines)
    for line in lines:
        line.transport.abort()
    if closed:
        raise Held(f"{closed:,} of {count:,} connections were closed")


async def buffer_size(client, size):
    unread = b"POST /nowhere HTTP/1.1\r\nHost: a\r\nContent-Length: 60000\r\n\r\n" + b"x" * 60_000
    await stay_open(client, size // 62_500, unread)


async def connections(client, count):
    await stay_open(client, count - 1, b"")  # The client has one already.


async def arrival_time(client, seconds):
    async with dialed(client.server.port, HEALTH[:-1]) as line:
        await asyncio.sleep(seconds)
        await line.send(HEALTH[-1:])
        await expect_200(line)


async def idle_time(client, seconds):
    async with dialed(client.server.port, HEALTH) as line:
        await expect_200(line)
        await asyncio.sleep(seconds)
        if line.closed.is_set():
            raise Held("the connection was closed")


async def shutdown_notice(client, seconds):
    async with dialed(client.server.port, HEALTH) as line:
        await expect_200(line)
    client.server.process.terminate()
    await asyncio.sleep(seconds)
    try:
        async with dialed(client.server.port, posted(call("release"))) as line:
            await expect_200(line)
    except ConnectionRefusedError:
        raise Held("the port was closed") from None


class Trial(NamedTuple):
    probe: Callable
    interfaces: tuple = ("http", "stdio")
    # In the place of a default that is unlimited, or takes too long to reach.
    bound: float | None = None
    # How many times the bound is far above it.
    far: int = 100
    setup: dict = {}
    # How much of it one caller may have.
    share: float = 1
    # Its default is too small to show growth, which is so measured at ten times the default.
    raised: bool = False
    # The bound that is tried with Redis as the store.
    on_redis: int | None = None


def timed(probe, interface):
    return Trial(probe, (interface,), bound=1.0, far=4)


TRIALS = {
    trial.probe.__name__: trial
    for trial in [
        Trial(message_size, far=40),  # More than the cap.
        Trial(batch_size, ("http",), raised=True, setup={"limits": {"calls": 2000}}),
        Trial(uri_length, ("stdio",), raised=True),
        Trial(request_state_size, raised=True),
        Trial(result_size, bound=4 * MIB),
        Trial(calls_per_connection, ("stdio",), far=10),
        Trial(calls, ("http",), far=4),
        Trial(questions, ("stdio",), far=10, raised=True, setup={"limits": {"backlog": 8192}}),
        Trial(rounds, ("stdio",)),
        Trial(listeners, ("stdio",), far=10),
        Trial(subscriptions, raised=True, setup={"limits": {"subscriptions_size": MIB}}),
        Trial(backlog, ("http",), raised=True),
        Trial(sessions, ("http",), far=4, on_redis=2000),
        Trial(input_size, far=4),
        Trial(queued_calls, ("stdio",), far=8),
        Trial(spool_size, bound=64 * MIB, setup={"middleware": 1}),
        Trial(subscriptions_size, raised=True, setup={"limits": {"subscriptions": 4000}}),
        Trial(tasks, ("stdio",), far=3, setup={"tasks": True}, on_redis=5000),
        Trial(tasks_size, ("stdio",), far=3, setup={"tasks": True}, on_redis=64 * MIB),
        Trial(token_checks, ("http",), far=4, setup={"auth": True}, share=0.75),
        Trial(header_size, ("http",), far=10_000, raised=True),
        Trial(buffer_size, ("http",), far=5),
        Trial(connections, ("http",), far=4),
        timed(call_time, "stdio"),
        timed(arrival_time, "http"),
        timed(idle_time, "http"),
        timed(shutdown_notice, "http"),
        timed(stalled_write, "http"),
        timed(question_timeout, "stdio"),
        timed(shutdown_grace, "stdio"),
        timed(keep_alive, "http"),
        timed(session_age, "http"),
        timed(listen_age, "http"),
    ]
}
SMOKE_BOUNDS = dict.fromkeys(["calls", "listeners", "sessions", "queued_calls", "token_checks"], 20)
SMOKE_BOUNDS |= {"message_size": 65536, "connections": 200, "tasks": 20, "buffer_size": 4 * MIB}
SMOKE_BOUNDS |= {"tasks_size": 8 * MIB}


class Outcome(NamedTuple):
    refusal: Refusal | None
    # The processor time that the probe cost the server, and the MiB by which its peak rose.
    cost: tuple = (0, 0)
    peak: str = "–"


async def attempt(name, interface, bound, amount):
    """On a new server."""
    setup = {"module": "trials.server", "define": ["echo", "measure", "page"]}
    setup |= TRIALS[name].setup
    setup["limits"] = setup.get("limits", {}) | {name: bound}
    async with asyncio.timeout(PATIENCE_SECONDS), reach(interface, setup) as client:
        server, refusal = client.server, None
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        if "auth" in setup:
            client.http.headers["Authorization"] = "Bearer good"
        await client.initialize()
        start, low = float(await client.call("processor_time")), server.memory("VmHWM")
        try:
            await TRIALS[name].probe(client, amount)
        except Refusal as error:
            refusal = error
        if name.startswith("shutdown"):  # It is exiting.
            return Outcome(refusal)
        end, peak = float(await client.call("processor_time")), server.memory("VmHWM")
        return Outcome(refusal, (end - start, peak - low), f"{number(peak)} MiB")


async def served(name, interface, bound, amount):
    outcome = await attempt(name, interface, bound, amount)
    if outcome.refusal:
        raise Failure(f"{amount} was refused over {interface}: {outcome.refusal}")
    return outcome.cost


async def growth(name, interface, bound, amount):
    """What a tenth of the amount costs, and then all of it."""
    tenth, whole = [await served(name, interface, bound, one) for one in (amount // 10, amount)]
    for small, large, noise in zip(tenth, whole, NOISE, strict=True):
        if large > MOST_GROWTH * max(small, noise):
            raise Failure(f"Over {interface}, the cost grows from {tenth} to {whole}")
    return (
        f"{amount // 10:,} → {amount:,}",
        f"{tenth[0] * 1000:.0f} → {whole[0] * 1000:.0f} ms",
        f"{tenth[1]:.0f} → {whole[1]:.0f} MiB",
    )


async def try_out(name, smoke):
    trial = TRIALS[name]
    bounds = dict.fromkeys(trial.interfaces, trial.bound or getattr(Limits(), name))
    bounds |= {"redis": trial.on_redis} if trial.on_redis else {}
    for interface, usual in bounds.items():
        bound = (smoke and SMOKE_BOUNDS.get(name)) or usual
        if isinstance(bound, float):  # A time needs a margin that a size or a count does not.
            below, costs = bound * 0.7, ("", "", "")
            await served(name, interface, bound, below)
        else:
            below = int(bound * trial.share) - 1
            if trial.raised:
                await served(name, interface, bound, below)
            times = 10 if trial.raised else 1
            costs = await growth(name, interface, bound * times, below * times)
        refusal, _, peak = await attempt(name, interface, bound, above := bound * trial.far)
        if not refusal:
            raise Failure(f"{above} was served over {interface}")
        if not isinstance(refusal, Held) and f"Limits.{name}" not in str(refusal):
            raise Failure(f"The refusal over {interface} does not name the field: {refusal}")
        if refusal.seconds > QUICK_SECONDS:
            raise Failure(f"The refusal over {interface} took {refusal.seconds:.1f} s")
        OUTPUT.row(name, interface, f"{bound:,}", f"{below:,}", *costs, f"{above:,}", refusal, peak)


def run(name, options):
    try:
        uvloop.run(try_out(name, options.smoke))
    except aiohttp.ClientError as error:
        raise Failure(repr(error)) from error
