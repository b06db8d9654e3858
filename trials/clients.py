"""What the trials need beyond the benchmarks' clients: Redis, tasks, and the old SSE transport."""

from contextlib import ExitStack, asynccontextmanager

from benchmarks.clients import connect, expect, next_message, result_of
from benchmarks.processes import redis_server
from tests.support.messages import PREFIX, initialize

TASKS = PREFIX + "tasks"


@asynccontextmanager
async def reach(interface, setup):
    """`connect`, with one more interface: "redis" is HTTP with a Redis of its own as the bus."""
    with ExitStack() as stack:
        if interface == "redis":
            interface, setup = "http", setup | {"bus": stack.enter_context(redis_server())}
        async with connect(interface, setup) as client:
            yield client


def declaring(extension, message):
    meta, key = message["params"]["_meta"], PREFIX + "clientCapabilities"
    meta[key] = meta[key] | {"extensions": {extension: {}}}
    return message


@asynccontextmanager
async def old_sse(client):
    """An initialized connection, as what sends a message on it and the stream of its replies."""
    root = client.server.url.removesuffix("/mcp")
    async with client.http.get(f"{root}/sse", headers={"Accept": "text/event-stream"}) as stream:
        path = (await stream.content.readuntil(b"\n\n")).split()[-1].decode()

        async def send(message):
            async with client.http.post(root + path, json=message) as response:
                expect(response.status, 202)

        await send(initialize())
        result_of(await next_message(stream))
        yield send, stream
        stream.close()
