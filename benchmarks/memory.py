"""What large results, idle listeners, sessions and callers cost in memory."""

import asyncio
import itertools
import re
import time
import zlib
from functools import cache, partial

import msgspec
import pybase64
import redis
import uvloop

from simple_mcp import SimpleMCP
from tests.support import messages

from .clients import TOOL_CHANGES, connect, expect, next_message, repeat, result_of
from .compare import EXTRA_MEBIBYTES
from .drivers import http, stdio
from .issuer import bearer, jwt_options
from .processes import MIB, OURS, PATIENCE_SECONDS, launch, redis_server, sample_file
from .report import Table, number, verdict
from .workloads import echo

PAYLOAD_START = re.compile(rb'"(?:data|blob)":"')
# A slow reader first stalls, and then reads at a fraction of what the server can send.
STALL_SECONDS, SLOW_BYTES_A_SECOND = 2, 150 * MIB
LISTENER_KIBIBYTES = 40
FLAT_MEBIBYTES = 2


@cache
def base64_checksum(path):
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(3 * MIB):
            checksum = zlib.crc32(pybase64.b64encode(block), checksum)
    return checksum


def payload_checksum(pieces):
    """Of the base64 in a reply too large to hold. The rest must parse, as a success."""
    head = b""
    for piece in pieces:
        head += piece
        if start := PAYLOAD_START.search(head):
            break
    else:
        return result_of(msgspec.json.decode(head))
    checksum, tail = 0, b""
    for piece in itertools.chain([head[start.end() :]], pieces):
        payload, quote, rest = piece.partition(b'"')
        checksum = zlib.crc32(payload, checksum)
        if quote:
            tail = quote + rest + b"".join(pieces)
            break
    result_of(msgspec.json.decode(head[: start.end()] + tail))
    return checksum


def slowly(pieces, stall):
    due = time.perf_counter() + stall
    for piece in pieces:
        due += len(piece) / SLOW_BYTES_A_SECOND
        time.sleep(max(0, due - time.perf_counter()))
        yield piece


def large_result(interface, mebibytes, smoke, *, slow=False, resource=False):
    mebibytes = 4 if smoke else mebibytes
    path = sample_file(mebibytes)
    checksum = base64_checksum(path)
    message = messages.call("image", {"path": str(path)})
    if resource:
        message = messages.request("resources/read", {"uri": "bench://file"})
    setup = {"define": ["echo", "image", "file"], "file": str(path)}
    with launch(OURS, interface, setup) as server:
        caller = http.Caller(server, echo()) if interface == "http" else stdio.Caller(server)
        b"".join(caller.pieces(echo().message()))
        idle, start = server.memory(), time.perf_counter()
        pieces = caller.pieces(message)
        if slow:
            pieces = slowly(pieces, 0.1 if smoke else STALL_SECONDS)
        expect(payload_checksum(pieces), checksum)
        rate, extra = mebibytes / (time.perf_counter() - start), server.memory("VmHWM") - idle
    figure = f"{number(extra)} MiB extra for {mebibytes:,} MiB, read at {number(rate)} MiB/s"
    return figure, f"{EXTRA_MEBIBYTES} MiB", extra <= EXTRA_MEBIBYTES


def many_rows(interface, tool, smoke):
    count = 10_000 if smoke else 10_000_000
    with launch(OURS, interface, {"define": ["echo", tool]}) as server:
        caller = http.Caller(server, echo()) if interface == "http" else stdio.Caller(server)
        b"".join(caller.pieces(echo().message()))
        idle, start, records, tail = server.memory(), time.perf_counter(), 0, b""
        for piece in caller.pieces(messages.call(tool, {"count": count})):
            records, tail = records + piece.count(b"]"), (tail + piece[-4096:])[-4096:]
        rate, extra = count / (time.perf_counter() - start), server.memory("VmHWM") - idle
    # Each row has one list. So has each that the text shows, and three more end the result.
    expect((records, f"has {count} rows".encode() in tail), (count + 5 + 3, True))
    figure = f"{number(extra)} MiB extra for {count:,} rows, read at {number(rate)}/s"
    return figure, f"{EXTRA_MEBIBYTES} MiB", extra <= EXTRA_MEBIBYTES


async def open_modern_listener(client):
    return await client.listen(TOOL_CHANGES)


async def open_session_listener(client):
    await client.initialize()
    headers = {"Accept": "text/event-stream", **client.session}
    return await client.http.get(client.server.url, headers=headers, raise_for_status=True)


async def idle_listeners(open_listener, smoke):
    count, listeners = 50 if smoke else 5000, []
    with redis_server() as bus, redis.Redis.from_url(bus) as store:
        async with connect("http", {"define": ["echo"], "bus": bus}) as client:
            # The first one pays for imports and for the connection to Redis.
            listeners.append(await open_listener(client))
            before = client.server.memory()
            for _ in range(count):
                listeners.append(await open_listener(client))
            await asyncio.sleep(0.5)  # A call gets its watchers only once it has lasted a while.
            each = (client.server.memory() - before) * 1024 / count
            subscribers = len(store.client_list(_type="pubsub"))
            publisher = SimpleMCP(bus=bus)
            await publisher.notify_prompts_changed()  # It connects. No listener wants this one.
            hearing = asyncio.gather(*map(next_message, listeners))
            await asyncio.sleep(0)
            start = time.perf_counter()
            await publisher.notify_tools_changed()
            heard = await asyncio.wait_for(hearing, PATIENCE_SECONDS)
            elapsed = time.perf_counter() - start
    expect({message["method"] for message in heard}, {"notifications/tools/list_changed"})
    figure = (
        f"{number(each)} KiB each for {count:,}; subscriber connections: {subscribers}; "
        f"one change was read by all in {number(elapsed * 1000)} ms"
    )
    met = each <= LISTENER_KIBIBYTES and subscribers == 1
    return figure, f"{LISTENER_KIBIBYTES} KiB, one connection", met


async def growth(client, action, count, unit, warm_up):
    """The warm-up must be long enough to fill the caches, which are bounded."""
    await repeat(warm_up, lambda number: action(count + number))
    before = client.server.memory()
    await repeat(count, action)
    grown = client.server.memory() - before
    figure = f"{grown:+.2f} MiB over {count:,} {unit}, after a warm-up of {warm_up:,}"
    return figure, f"flat (within {FLAT_MEBIBYTES} MiB)", grown <= FLAT_MEBIBYTES


async def many_sessions(smoke):
    count = 100 if smoke else 100_000
    async with connect("http", {"define": ["echo"]}) as client:
        return await growth(client, lambda _: client.initialize(), count, "calls", count // 50)


async def many_callers(smoke):
    count = 100 if smoke else 10_000
    setup = {"tools": 10, "guarded": True, "jwt": jwt_options()}
    async with connect("http", setup) as client:

        async def visit(number):
            subject = f"caller-{number}"
            search = client.tool_call("tool_0", {"query": subject})
            result = await client.result(search, headers=bearer(subject))
            expect(messages.text_of(result), subject)

        # The server remembers whose the last 16,384 tokens were.
        return await growth(client, visit, count, "callers", count * 4)


def on_loop(measure, *arguments):
    return lambda smoke: uvloop.run(measure(*arguments, smoke))


MEASURES = {
    **{
        f"{kind}-{interface}-{reader}": partial(
            large_result, interface, size, slow=reader == "slow", resource=kind == "resource"
        )
        for kind, size in (("file", 256), ("huge-file", 2560), ("resource", 256))
        for interface in ("http", "stdio")
        for reader in ("fast", "slow")
    },
    **{
        f"{kind}-rows-{interface}": partial(many_rows, interface, tool)
        for kind, tool in (("sync", "export"), ("async", "async_export"))
        for interface in ("http", "stdio")
    },
    "listeners-modern": on_loop(idle_listeners, open_modern_listener),
    "listeners-handshake": on_loop(idle_listeners, open_session_listener),
    "initialize": on_loop(many_sessions),
    "callers": on_loop(many_callers),
}


def run(options):
    output = Table("Memory", "Workload", "Measured", "Goal")
    for name, measure in options.select(MEASURES).items():
        figure, goal, met = measure(options.smoke)
        output.row(name, figure, f"{goal}: {verdict(met)}")
