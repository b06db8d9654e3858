"""The soak's mix: good requests, which are checked, and the ways in which clients misbehave."""

import asyncio
import hashlib

from benchmarks.clients import TOOL_CHANGES, expect, next_message, result_of
from benchmarks.workloads import ACCEPT, decode, rows
from tests.support.messages import HANDSHAKE, MODERN, text_of

from .clients import TASKS, declaring, old_sse

SETUP = {
    "module": "trials.shop",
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


async def scoped(client, dice):
    """Through a mount, its middleware, and a sync or an async dependency."""
    text, tool = str(dice.random()), dice.choice(["shop_note", "shop_plain_note"])
    expect(await client.call(tool, dice.choice([MODERN, HANDSHAKE]), text=text), f"open {text}")


def export(client, dice, count, fail=False, **options):
    tool = dice.choice(["shop_export", "shop_async_export"])
    return client.tool_call(tool, {"count": count, "fail": fail}, **options)


async def streamed_rows(client, dice):
    count = dice.randrange(200)
    result = await client.result(export(client, dice, count))
    expect(result["structuredContent"]["result"], rows(count)["rows"])


async def failing_rows(client, dice):
    [reply] = await client.exchange(export(client, dice, dice.choice([0, 1, 100]), fail=True))
    expect(reply["result"]["isError"], True)


async def leave_in_rows(client, dice):
    async with client.post(export(client, dice, 10**9)) as response:
        await response.content.readany()
        response.close()


async def cancel_rows(client, dice):
    client.send(message := export(client, dice, 10**9))
    await asyncio.sleep(dice.random() / 200)
    client.cancel(message["id"])


async def start_task(client, tool, **arguments):
    return (await client.result(declaring(TASKS, client.tool_call(tool, arguments))))["taskId"]


async def about_task(client, verb, task_id, **params):
    message = client.message(f"tasks/{verb}", {"taskId": task_id, **params})
    return await client.result(declaring(TASKS, message))


async def follow_task(client, task_id, status):
    while (state := await about_task(client, "get", task_id))["status"] == "working":
        await asyncio.sleep(0.01)
    expect(state["status"], status)
    return state


async def task(client, dice):
    count = dice.choice([0, 3, 30, 3000])  # The last is stored in chunks.
    task_id = await start_task(client, "shop_export_later", count=count)
    result = (await follow_task(client, task_id, "completed"))["result"]
    expect(result["structuredContent"]["result"], rows(count)["rows"])


async def task_with_question(client, dice):
    task_id = await start_task(client, "confirm_later", text=str(dice.random()))
    await follow_task(client, task_id, "input_required")
    await about_task(client, "update", task_id, inputResponses={"confirm": ACCEPT})
    expect(text_of((await follow_task(client, task_id, "completed"))["result"]), "accept")


async def cancel_task(client, dice):
    task_id = await start_task(client, "wait_later", seconds=3600)
    await asyncio.sleep(dice.choice([0, 0.01]))
    await about_task(client, "cancel", task_id)
    await follow_task(client, task_id, "cancelled")


async def skill(client, dice):
    [entry] = (await client.result(client.message("skills/list")))["skills"]
    file = dice.choice(entry["resources"])
    result = await client.result(client.message("resources/read", {"uri": file["uri"]}))
    data = result["contents"][0]["text"].encode()
    expect(f"sha256:{hashlib.sha256(data).hexdigest()}", file["digest"])


async def old_transport(client, dice):
    text, count = str(dice.random()), dice.randrange(50)
    async with old_sse(client) as (send, stream):
        await send(client.tool_call("echo", {"text": text}, version=HANDSHAKE))
        expect(text_of(result_of(await next_message(stream))), text)
        await send(export(client, dice, count, version=HANDSHAKE))
        found = result_of(await next_message(stream))["structuredContent"]["result"]
        expect(found, rows(count)["rows"])
        if dice.random() < 0.5:  # To leave must cancel it.
            await send(client.tool_call("wait", {"seconds": 3600}, version=HANDSHAKE))


# How often each is picked, in about 10,000.
COMMON = {
    echo: 5600,
    scoped: 800,
    streamed_rows: 200,
    failing_rows: 30,
    task: 60,
    task_with_question: 30,
    cancel_task: 10,
    skill: 100,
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
        leave_in_rows: 5,
        old_transport: 80,
    },
    "stdio": COMMON
    | {
        slow_stdio_reader: 3,
        cancel_call: 100,
        cancel_stream: 5,
        cancel_rows: 5,
        cancel_listening: 50,
        handshake_question: 50,
    },
}
MIXES["redis"] = MIXES["http"]
