"""Middleware: one shape, around every method and on every transport."""

import json
import subprocess
import sys

import pytest
from support.messages import ERAS, HANDSHAKE, MODERN, call, connect, text_of
from support.servers import serve

from simple_mcp import (
    AuthError,
    Context,
    HttpTransport,
    MCPError,
    Resource,
    SimpleMCP,
    Text,
    ToolError,
    Transport,
)
from simple_mcp.testing import Client


def echo(text: str = ""):
    return text


def server_with(*middleware, tool=echo):
    resources = [Resource("x://a", echo)]
    return SimpleMCP(tools=[tool], prompts=[echo], resources=resources, middleware=middleware)


async def stamp(ctx, call_next):
    return await call_next(ctx) | {"_meta": {"stamp": ctx.method}}


METHODS = {
    "tools/list": {},
    "tools/call": {"name": "echo"},
    "resources/list": {},
    "resources/templates/list": {},
    "resources/read": {"uri": "x://a"},
    "prompts/list": {},
    "prompts/get": {"name": "echo"},
    "completion/complete": {
        "ref": {"type": "ref/prompt", "name": "echo"},
        "argument": {"name": "text", "value": ""},
    },
}
OF_THE_ERA = {
    MODERN: {"server/discover": {}},
    HANDSHAKE: {
        "ping": {},
        "logging/setLevel": {"level": "info"},
        "resources/subscribe": {"uri": "x://a"},
        "resources/unsubscribe": {"uri": "x://a"},
        "initialize": {"protocolVersion": HANDSHAKE},
    },
}


@pytest.mark.parametrize("version", ERAS)
async def test_it_wraps_every_method(version):
    server = server_with(stamp)
    async with (
        serve(HttpTransport(server)) as url,
        connect(url, version) as peer,
        Client(server, protocol_version=version) as client,
    ):
        for method, params in (METHODS | OF_THE_ERA[version]).items():
            assert (await peer.request(method, params))["result"]["_meta"]["stamp"] == method
            assert (await client.request(method, params))["_meta"]["stamp"] == method


async def test_it_wraps_a_bare_transport():
    replies = [reply async for reply in Transport(server_with(stamp)).stream([call("echo")])]
    assert replies[0]["result"]["_meta"]["stamp"] == "tools/call"


def test_it_wraps_stdio():
    program = """
from simple_mcp import SimpleMCP
async def answer(ctx, call_next):
    return {"seen": ctx.method}
SimpleMCP(middleware=[answer]).run()
"""
    line = json.dumps(call("echo"))
    output = subprocess.check_output([sys.executable, "-c", program], input=line, text=True)
    assert json.loads(output)["result"]["seen"] == "tools/call"


async def test_the_first_is_outermost_and_may_change_the_request_and_the_result():
    def layer(mark):
        async def middleware(ctx, call_next):
            ctx.params["arguments"]["text"] += mark
            result = await call_next(ctx)
            result["content"][0]["text"] += mark.upper()
            return result

        return middleware

    async with Client(server_with(layer("a"), layer("b"))) as client:
        assert text_of(await client.call_tool("echo", {"text": "-"})) == "-abBA"


async def test_a_change_to_a_list_stays_with_its_request():
    async def rename(ctx, call_next):
        result = await call_next(ctx)
        result["tools"][0]["name"] += "!"
        return result

    async with Client(server_with(rename)) as client:
        for _ in range(3):
            assert (await client.list_tools())[0]["name"] == "echo!"


async def test_a_result_that_it_keeps_is_not_changed_by_either_era():
    kept = {"content": []}

    async def cache(ctx, call_next):
        return kept

    async with Client(server_with(cache)) as client:
        assert (await client.call_tool("echo"))["resultType"] == "complete"
    assert kept == {"content": []}


async def test_it_sees_the_exception_of_a_tool_and_may_replace_it():
    def divide():
        return 1 / 0

    async def explain(ctx, call_next):
        try:
            return await call_next(ctx)
        except ZeroDivisionError:
            raise ToolError("Not by zero") from None

    async with Client(server_with(explain, tool=divide)) as client:
        result = await client.call_tool("divide")
    assert (result["isError"], text_of(result)) == (True, "Not by zero")


async def test_it_gets_a_stream_unread():
    def lines():
        yield from "ab"

    async def shout(ctx, call_next):
        result = await call_next(ctx)
        block = result["content"][0]
        block["text"] = Text(piece.upper() async for piece in block["text"])
        return result

    async with Client(server_with(shout, tool=lines)) as client:
        assert text_of(await client.call_tool("lines")) == "AB"


@pytest.mark.parametrize("version", ERAS)
async def test_it_runs_once_for_each_round_of_questions(version):
    runs = []

    async def confirm(ctx: Context):
        return (await ctx.elicit("Sure?")).action

    async def count(ctx, call_next):
        runs.append(ctx.method)
        return await call_next(ctx)

    server = server_with(count, tool=confirm)
    async with Client(server, protocol_version=version, answers=[{"action": "decline"}]) as client:
        assert text_of(await client.call_tool("confirm")) == "decline"
    assert runs.count("tools/call") == 2


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (MCPError(-31000, "Slow down", status=429), 429, -31000),
        (AuthError(), 401, -32600),
        (AuthError(scopes=["write"]), 403, -32600),
        (KeyError("swordfish"), 200, -32603),
    ],
)
async def test_it_may_refuse(error, status, code):
    async def refuse(ctx, call_next):
        raise error

    async with serve(HttpTransport(server_with(refuse))) as url, connect(url) as peer:
        response = await peer.post(call("echo"))
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert ("www-authenticate" in response.headers) == isinstance(error, AuthError)
    assert "swordfish" not in response.text


async def test_forgetting_to_return_is_explained(caplog):
    async def forgetful(ctx, call_next):
        await call_next(ctx)

    async with Client(server_with(forgetful)) as client:
        with pytest.raises(MCPError, match="Internal error"):
            await client.list_tools()
    assert "Middleware must return a result dict" in caplog.text
