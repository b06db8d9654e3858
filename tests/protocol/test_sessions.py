"""Session ids that describe themselves, and what a handler learns of its caller."""

import json

import pytest
from support.listeners import at, nodes
from support.messages import HANDSHAKE, REVISIONS, connect, text_of

from simple_mcp import Context, SimpleMCP

EVERYTHING = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}, "context": {}},
    "roots": {},
}


def whoami(ctx: Context):
    headers = {"probe": ctx.headers.get("X-Probe"), "all": len(ctx.headers) == len([*ctx.headers])}
    return json.dumps([ctx.protocol_version, ctx.client_capabilities, ctx.session_id, headers])


async def described(peer):
    return json.loads(text_of(await peer.call("whoami")))


@pytest.mark.parametrize(
    ("version", "declared", "kept"),
    [
        (HANDSHAKE, EVERYTHING | {"experimental": {"a": {}}}, EVERYTHING),
        (HANDSHAKE, {"elicitation": {}, "roots": True}, {"elicitation": {"form": {}}}),
        (HANDSHAKE, {"elicitation": {"url": {}}}, {"elicitation": {"url": {}}}),
        ("2025-06-18", {"elicitation": {"form": {}, "url": {}}}, {"elicitation": {"form": {}}}),
        ("2025-03-26", {"elicitation": {}, "sampling": {}}, {"sampling": {}}),
        ("2024-11-05", {}, {}),
    ],
)
async def test_a_node_that_never_saw_initialize_knows_the_client(version, declared, kept):
    async with (
        nodes(SimpleMCP(), SimpleMCP(tools=[whoami])) as [here, there],
        connect(here, version, capabilities=declared, headers={"x-probe": "1"}) as peer,
    ):
        del peer.http.headers["MCP-Protocol-Version"]
        session_id, headers = peer.http.headers["Mcp-Session-Id"], {"probe": "1", "all": True}
        assert await described(at(peer, there)) == [version, kept, session_id, headers]


@pytest.mark.parametrize(
    "session_id", ["", "abc", "!1/changes", "1" * 200, f"1.2026-07-28.00.{'0' * 32}.{'0' * 32}"]
)
async def test_a_malformed_id_counts_as_none(session_id):
    async with nodes(SimpleMCP(tools=[whoami])) as [url], connect(url, HANDSHAKE) as peer:
        peer.http.headers["Mcp-Session-Id"] = session_id
        assert (await described(peer))[:3] == [HANDSHAKE, {}, None]


async def test_an_unknown_version_header_is_refused():
    async with nodes(SimpleMCP()) as [url], connect(url, HANDSHAKE) as peer:
        response = await peer.post(peer.message("ping"), {"MCP-Protocol-Version": "1999-01-01"})
    assert response.status_code == 400
    assert response.json()["error"]["data"]["supported"] == REVISIONS
