"""Hostile loads on a server's port. Each goes on until it is cancelled.

As a program, it waits for its input to end, runs one load, and prints what the server said.
"""

import asyncio
import collections
import contextlib
import gzip
import itertools
import os
import re
import sys

import uvloop

from benchmarks.processes import MIB
from tests.support.messages import HANDSHAKE, call, initialize, request
from tests.support.sockets import chunk, head

from .wire import HEALTH, START, dialed, posted

# A crowd arrives over this long. All at once, it would only show how fast one core is.
RAMP_SECONDS = 7
LARGE = 8_000_000
# How each attempt ended: with a status, or in a word.
outcomes = collections.Counter()


async def swarm(count, attempt, pause=5):
    """So many clients, each of which tries again after a pause."""

    async def client(number):
        await asyncio.sleep(min(number / 20, RAMP_SECONDS * number / count))
        while True:
            with contextlib.suppress(ConnectionError):
                await attempt()
            await asyncio.sleep(pause)

    await asyncio.gather(*map(client, range(count)))


def holding(port, data):
    """Sends it, and stays for as long as the server has not refused it."""

    async def attempt():
        async with dialed(port, data) as line:
            try:
                await line.answered.wait()
                if line.status == 200:
                    await line.closed.wait()
            finally:
                outcomes[line.status or ("closed" if line.closed.is_set() else "held")] += 1

    return attempt


def asking(port, data):
    async def attempt():
        async with dialed(port, data) as line:
            await line.answered.wait()
            outcomes[line.status or "closed"] += 1

    return attempt


def pouring(port, start, filler):
    piece = filler * (MIB // len(filler))

    async def attempt():
        async with dialed(port, start) as line:
            for _ in range(600):
                if not await line.send(piece):
                    break
            outcomes["closed" if line.transport.is_closing() else "taken"] += 1

    return attempt


async def session_of(port, subject):
    async with dialed(port, posted(initialize(capabilities={"elicitation": {}}), subject)) as line:
        await line.answered.wait()
        found = re.search(rb"mcp-session-id: (\S+)", line.heard)
        return found[1].decode() if found else ""


def listen(uris=(), **more):
    wanted = {"toolsListChanged": True, "resourceSubscriptions": list(uris)}
    return request("subscriptions/listen", {"notifications": wanted, **more})


async def endless_headers(port):
    shapes = [(START + b"X: ", b"x"), (START, b"a: b\r\n"), (b"POST /", b"x")]
    await asyncio.gather(*(swarm(2, pouring(port, *shape), 0.1) for shape in shapes))


async def silent_connections(port, count=1100):
    await asyncio.gather(*(swarm(count // 2, holding(port, data)) for data in (b"", START)))


async def more_connections_than_fit(port):
    await silent_connections(port, 14_000)


async def refused_bodies(port):
    data = START + b"Content-Length: 200000\r\n\r\n" + b"x" * 200_000

    async def attempt():
        async with dialed(port, data) as line:
            await line.answered.wait()
            outcomes[line.status or "closed"] += 1
            await line.closed.wait()

    await swarm(3000, attempt)


async def pipelining(port):
    chunked = START + b"Transfer-Encoding: chunked\r\n\r\n"
    shapes = [(b"", HEALTH), (chunked, chunk(b"x"))]
    await asyncio.gather(*(swarm(2, pouring(port, *shape), 1) for shape in shapes))


async def odd_requests(port):
    echo, blank = call("echo", {"text": "odd"}), b"\n" * LARGE
    fields = {"Authorization": "Bearer odd", "Accept": "text/event-stream"}
    framed = fields | {"Content-Type": "text/event-stream", "Content-Length": len(blank)}
    zipped = gzip.compress(blank)
    packed = framed | {"Content-Encoding": "gzip", "Content-Length": len(zipped)}
    requests = [
        posted(echo, "odd", Connection="Upgrade", Upgrade="h2c"),
        posted(echo, "odd").replace(b"HTTP/1.1", b"HTTP/1.0"),
        head("http://a/mcp", packed) + zipped,
        head("http://a/mcp", framed) + blank,
    ]
    await asyncio.gather(*(swarm(2, asking(port, data), 1) for data in requests))


async def slow_readers(port):
    data = posted(call("async_blocks", {"count": 10**9}), "reader")

    async def attempt():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=16_000)
        with contextlib.closing(writer):
            writer.write(data)
            outcomes[int((await reader.read(16_000))[9:12] or 0)] += 1
            while await reader.read(16_000):
                await asyncio.sleep(1)

    await swarm(50, attempt)


async def hung_calls(port):
    tools = itertools.cycle(["hang", "hang", "hang_on_thread"])

    async def attempt():
        async with dialed(port, posted(call(next(tools), version=HANDSHAKE), "leaver")) as line:
            await asyncio.sleep(0.5)
            outcomes[line.status or "left"] += 1

    await swarm(1024, attempt)


async def questions(port):
    question = call("confirm", {"text": "Sure?"}, version=HANDSHAKE)
    session = await session_of(port, "asker")
    await swarm(600, holding(port, posted(question, "asker", Mcp_Session_Id=session)))


async def listeners(port):
    await swarm(10_000, holding(port, posted(listen(), "listener")))


async def stored_sessions(port):
    level = request("logging/setLevel", {"level": "debug"}, version=HANDSHAKE)

    async def attempt():
        session = await session_of(port, "hoarder")
        await asking(port, posted(level, "hoarder", Mcp_Session_Id=session))()

    await swarm(16, attempt, 0.015)


async def padded_listeners(port):
    await swarm(8, holding(port, posted(listen(pad="x" * LARGE), "padder")))


async def large_arguments(port):
    await swarm(100, holding(port, posted(call("hang", {"text": "x" * LARGE}), "sender")))


async def unfinished_bodies(port):
    data = posted(call("hang", {"text": "x" * LARGE}), "staller")[:-1]
    await swarm(150, holding(port, data))


async def long_subscriptions(port):
    uris = [f"bench://pages/{number}{'x' * 8000}" for number in range(256)]
    over, within = (posted(listen(uris[:count]), "subscriber") for count in (256, 4))
    await asyncio.gather(swarm(100, holding(port, over)), swarm(2500, holding(port, within)))


async def bad_tokens(port):
    async def attempt():
        await asking(port, posted(call("echo"), f"bad-{os.urandom(8).hex()}"))()

    await swarm(3000, attempt)


async def child_processes(port):
    await swarm(1, asking(port, posted(call("pool"), "parent")), 1)


async def unread_tracebacks(port):
    await swarm(8, asking(port, posted(call("blocks", {"count": 0, "fail": True}), "failer")), 0.05)


LOADS = {
    load.__name__: load
    for load in [
        *(endless_headers, silent_connections, more_connections_than_fit, refused_bodies),
        *(pipelining, odd_requests, slow_readers, hung_calls, questions, listeners),
        *(stored_sessions, padded_listeners, large_arguments, unfinished_bodies),
        *(long_subscriptions, bad_tokens, child_processes, unread_tracebacks),
    ]
}


async def main(name, port, seconds):
    print("ready", flush=True)
    sys.stdin.read()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(LOADS[name](int(port)), float(seconds))
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()))


if __name__ == "__main__":
    os.nice(10)  # The well-behaved caller shares this core, and must not wait for it.
    uvloop.run(main(*sys.argv[1:]))
