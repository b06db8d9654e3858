"""The soak's mix: good requests, which are checked, and the ways in which clients misbehave."""

import asyncio

from benchmarks.clients import TOOL_CHANGES, expect, result_of
from benchmarks.workloads import ACCEPT, decode, rows
from tests.support.messages import HANDSHAKE, MODERN, text_of

SETUP = {
    "module": "trials.server",
    "define": [
        *("echo", "plain_echo", "table", "steps", "confirm", "sync_chunks", "async_chunks"),
        *("page", "review"),
    ],
}
BLOCK = "x" * 65536
JUNK = [b"{not json", b"\xff\xfe", b"[" * 5000, b"7", b'{"jsonrpc":"1.0"}']


async def echo(client, dice):
    # No two texts are alike, so a reply that went to the wrong request shows.
    text = f'é漢🙂\u2028"\n{dice.random()}'
    tool, version = dice.choice(["echo", "echo", "plain_echo"]), dice.choice([MODERN, HANDSHAKE])
    expect(await client.call(tool, version, text=text), text)


async def typed(client, dice):
    count = dice.randrange(20)
    result = await client.result(client.tool_call("table", {"count": count}))
    expect(result["structuredContent"], rows(count))


async def read(client, dice):
    name = dice.getrandbits(64)
    result = await client.result(client.message("resources/read", {"uri": f"bench://pages/{name}"}))
    expect(result["contents"][0]["text"], f"Page {name}")


async def prompt(client, dice):
    topic = str(dice.random())
    params = {"name": "review", "arguments": {"topic": topic}}
    result = await client.result(client.message("prompts/get", params))
    expect(result["messages"][0]["content"]["text"], f"Review {topic}")


async def progress(client, dice):
    message = client.tool_call("steps", {"count": 3})
    message["params"]["_meta"]["progressToken"] = message["id"]
    *notifications, reply = await client.exchange(message)
    expect([one["params"]["progress"] for one in notifications], [1, 2, 3])
    expect(text_of(result_of(reply)), "done")


async def question(client, dice):
    arguments = {"text": str(dice.random())}
    asked = await client.result(client.tool_call("confirm", arguments))
    again = client.tool_call("confirm", arguments)
    again["params"] |= {
        "requestState": asked["requestState"],
        "inputResponses": {"confirm": ACCEPT},
    }
    expect(text_of(await client.result(again)), "accept")


async def stream(client, dice):
    tool, count = dice.choice(["sync_chunks", "async_chunks"]), dice.randrange(1, 200)
    expect(await client.call(tool, count=count), "chunk\n" * count)


def blocks(client, dice, count, fail=False):
    tool, version = dice.choice(["blocks", "async_blocks"]), dice.choice([MODERN, HANDSHAKE])
    return client.tool_call(tool, {"count": count, "fail": fail}, version=version)


async def failing_stream(client, dice):
    # Before anything is sent, soon after, and once it holds the stdio line.
    [reply] = await client.exchange(blocks(client, dice, dice.choice([0, 0, 1, 1, 20]), fail=True))
    expect(reply["result"]["isError"], True)


async def bad_input(client, dice):
    expect((await client.refuse(dice.choice(JUNK)))["error"]["code"] in (-32700, -32600), True)


async def bad_request(client, dice):
    [reply] = await client.exchange(client.tool_call("table", {"count": "many"}))
    expect(reply["result"]["isError"], True)
    [reply] = await client.exchange(client.message("no/such/method"))
    expect(reply["error"]["code"], -32601)


async def slow_http_reader(client, dice):
    message, body = blocks(client, dice, 100), bytearray()
    async with client.post(message) as response:
        await asyncio.sleep(0.1)
        async for piece in response.content.iter_any():
            body += piece
            await asyncio.sleep(0.001)
    expect(text_of(result_of(decode(bytes(body))[0])), BLOCK * 100)


async def leave_in_upload(client, dice):
    _, writer = await asyncio.open_connection("127.0.0.1", client.server.port)
    writer.write(b"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n")
    writer.write(b'Content-Length: 1000\r\n\r\n{"jsonrpc":')
    await asyncio.sleep(dice.random() / 100)
    writer.close()


async def leave_in_silence(client, dice):
    """If the handler is not cancelled, its task is still there at the end."""
    waiting = asyncio.create_task(client.call("wait", seconds=3600))
    await asyncio.sleep(dice.random() / 10)
    expect(waiting.cancel(), True)


async def leave_in_reply(client, dice):
    async with client.post(blocks(client, dice, 10**9)) as response:
        await response.content.readany()
        response.close()


async def leave_listening(client, dice):
    (await client.listen(TOOL_CHANGES)).close()


async def cancel_by_post(client, dice):
    message = client.tool_call("wait", {"seconds": 3600}, version=HANDSHAKE)
    waiting = asyncio.create_task(client.exchange(message))
    params = {"requestId": message["id"]}
    # It takes another connection, and so may overtake the call.
    while not (await asyncio.wait([waiting], timeout=0.02))[0]:
        cancellation = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
        expect(await client.exchange(cancellation), [])
    expect([reply for reply in waiting.result() if "result" in reply], [])


async def slow_stdio_reader(client, dice):
    reading = asyncio.create_task(client.result(blocks(client, dice, 40)))
    client.reader.pause_reading()
    await asyncio.sleep(0.02)
    client.reader.resume_reading()
    expect(text_of(await reading), BLOCK * 40)


async def cancel_call(client, dice):
    message = client.tool_call("wait", {"seconds": 3600}, version=dice.choice([MODERN, HANDSHAKE]))
    reply = client.send(message)
    await asyncio.sleep(dice.choice([0, 0.005]))
    expect(reply.done(), False)
    client.cancel(message["id"])


async def cancel_stream(client, dice):
    message = blocks(client, dice, 10**9)
    client.send(message)
    await asyncio.sleep(dice.random() / 200)
    client.cancel(message["id"])


async def cancel_listening(client, dice):
    client.cancel(await client.listen(TOOL_CHANGES))


async def handshake_question(client, dice):
    expect(await client.call("confirm", HANDSHAKE, text=str(dice.random())), "accept")


# How often each is picked, in about 10,000.
COMMON = {
    echo: 7000,
    typed: 600,
    read: 500,
    prompt: 500,
    progress: 300,
    question: 200,
    stream: 300,
    failing_stream: 50,
    bad_input: 200,
    bad_request: 100,
}
MIXES = {
    "http": COMMON
    | {
        slow_http_reader: 5,
        leave_in_upload: 40,
        leave_in_silence: 40,
        leave_in_reply: 10,
        leave_listening: 40,
        cancel_by_post: 40,
    },
    "stdio": COMMON
    | {
        slow_stdio_reader: 3,
        cancel_call: 100,
        cancel_stream: 5,
        cancel_listening: 50,
        handshake_question: 50,
    },
}
