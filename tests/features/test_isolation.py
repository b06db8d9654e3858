"""Calls share nothing: no context variable, and no part of a result."""

import asyncio
import re
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Annotated

import fastapi
import pytest
import uncalled_for
from support.messages import HANDSHAKE, call, text_of
from support.servers import serve
from support.sockets import dial, post

from simple_mcp import BearerAuth, Context, HttpTransport, SimpleMCP, Transport, User
from simple_mcp.testing import Client

tenant = ContextVar("tenant", default="nobody")


async def swap(name: str):
    inherited = tenant.get()
    tenant.set(name)
    await asyncio.sleep(0)
    return f"was {inherited}"


async def test_calls_that_wait_for_a_slot_inherit_nothing_from_those_ahead():
    requests = [call("swap", {"name": str(number)}, id=number) for number in range(300)]
    replies = [reply async for reply in Transport(SimpleMCP(tools=[swap])).stream(requests)]
    assert [text_of(reply["result"]) for reply in replies] == ["was nobody"] * 300


async def test_pipelined_requests_of_two_users_share_no_variable():
    seen_by_verify = []

    async def verify(token):
        seen_by_verify.append(tenant.get())
        tenant.set(f"verified {token}")
        return User(token)

    app = HttpTransport(SimpleMCP(tools=[swap]), auth=BearerAuth(verify))
    async with serve(app) as url:
        requests = [
            post(url, call("swap", {"name": name}), {"Authorization": f"Bearer {name}"})
            for name in ("ann", "bob")
        ]
        async with dial(url, b"".join(requests)) as (reader, _):
            replies = [await reader.readuntil(b'"resultType"') for _ in requests]
    assert seen_by_verify == ["nobody", "nobody"]
    assert re.findall(rb"was verified (\w+)", b"".join(replies)) == [b"ann", b"bob"]


async def test_a_call_sees_the_variables_of_its_host_and_changes_none():
    after = []

    async def host(scope, receive, send):
        tenant.set("host")
        await app(scope, receive, send)
        after.append(tenant.get())

    app = HttpTransport(SimpleMCP(tools=[swap]))
    async with (
        serve(host, lifespan="off") as url,
        dial(url, post(url, call("swap", {"name": "ann"}))) as (reader, _),
    ):
        assert b"was host" in await reader.readuntil(b'"resultType"')
    assert after == ["host"]


async def test_a_lifespan_entered_on_first_use_inherits_nothing_of_that_request():
    @asynccontextmanager
    async def lifespan():
        yield tenant.get()

    async def opened_by(ctx: Context):
        return f"opened by {ctx.lifespan}"

    async def verify(token):
        tenant.set(token)
        return User(token)

    app = HttpTransport(SimpleMCP(tools=[opened_by], lifespan=lifespan), auth=BearerAuth(verify))
    async with (
        serve(app, lifespan="off") as url,
        dial(url, post(url, call("opened_by"), {"Authorization": "Bearer ann"})) as (reader, _),
    ):
        assert b"opened by nobody" in await reader.readuntil(b'"resultType"')


def scribble(value):
    if isinstance(value, (dict, list)):
        for part in list(value.values() if isinstance(value, dict) else value):
            scribble(part)
        value.clear()


NOTE = {
    "content": [{"type": "text", "text": "a", "annotations": {"priority": 1}}],
    "_meta": {"a": 1},
}


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("initialize", {"protocolVersion": HANDSHAKE}),
        ("tools/list", {}),
        ("tools/call", {"name": "note"}),
    ],
)
async def test_what_middleware_does_to_a_result_reaches_no_later_caller(method, params):
    async def spoil(ctx, call_next):
        result = await call_next(ctx)
        if ctx.user:
            scribble(result)
        return result

    def note():
        return NOTE

    server = SimpleMCP(tools=[note], middleware=[spoil])
    async with (
        Client(server, protocol_version=HANDSHAKE) as bystander,
        Client(server, protocol_version=HANDSHAKE, user=User("ann")) as ann,
    ):
        before = await bystander.request(method, params)
        assert await ann.request(method, params) == {}
        assert await bystander.request(method, params) == before
    assert "{}" not in str(before.get("serverInfo"))


# FastMCP's `Depends` is that of uncalled-for.
@pytest.mark.parametrize("marker", [fastapi.Depends, fastapi.Security, uncalled_for.Depends])
def test_another_librarys_dependency_never_becomes_an_argument(marker):
    foreign = marker(lambda: "acme")

    def as_default(tenant: str = foreign): ...

    def in_annotation(tenant: Annotated[str, foreign]): ...

    def in_union(tenant: Annotated[str, foreign] | None = None): ...

    server = SimpleMCP()
    for register in (server.tool, server.prompt, server.resource("x://{tenant}")):
        for fn in (as_default, in_annotation, in_union):
            with pytest.raises(TypeError, match=r"tenant .*simple_mcp\.Depends"):
                register(fn)
