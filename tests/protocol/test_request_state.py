"""What a modern client carries between rounds: bound, expiring, sealed, and good on any node."""

import asyncio
import base64
import json
from hashlib import sha256

import pytest
from support.listeners import FORMS, accept
from support.messages import request, text_of

from simple_mcp import Context, Limits, SimpleMCP, Transport, User
from simple_mcp.bus import MemoryBus

ALICE = User("alice")


class SharedBus(MemoryBus):
    shared = True


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    monkeypatch.delenv("SIMPLE_MCP_SECRET", raising=False)


def make_server(**options):
    async def trip(ctx: Context, who: str = "me", when: str = "now"):
        city = await ctx.elicit("City?", str, key="city")
        return f"{city.data} {(await ctx.elicit('Hotel?', str, key='hotel')).data}"

    async def once(ctx: Context):
        return (await ctx.elicit("City?", str, key="city")).data

    return SimpleMCP(tools=[trip, once], prompts=[trip], **options)


async def send(server, state=None, answers=None, *, user=ALICE, method="tools/call", **params):
    """The result of one round, or its error."""
    params = {"name": "trip", **params}
    if state is not None:
        params["requestState"] = state
    if answers:
        params["inputResponses"] = {key: accept(value) for key, value in answers.items()}
    message = request(method, params, capabilities=FORMS)
    [reply] = [reply async for reply in Transport(server).stream([message], user=user)]
    return reply.get("result") or reply["error"]


async def first_state(server, **params):
    return (await send(server, **params))["requestState"]


async def sealed_state(server, **params):
    state = await first_state(server, **params)
    return (await send(server, state, {"city": "Reykjavik"}, **params))["requestState"]


async def finish(server, state, **params):
    return await send(server, state, {"hotel": "Borg"}, **params)


async def test_a_single_question_needs_no_key():
    here, there = make_server(bus=SharedBus()), make_server(bus=SharedBus())
    state = await first_state(here, name="once")
    assert text_of(await send(there, state, {"city": "Oslo"}, name="once")) == "Oslo"


async def test_a_shared_bus_with_no_secret_names_the_variable():
    error = await send(make_server(bus=SharedBus()), answers={"city": "Oslo"})
    assert error["code"] == -32603
    assert "SIMPLE_MCP_SECRET" in error["message"]


async def test_earlier_answers_cannot_be_read():
    state = await sealed_state(make_server())
    parts = [base64.urlsafe_b64decode(state.split(".")[3]), state.encode()]
    assert not any(b"Reykjavik" in part for part in parts)


async def test_secrets_rotate(monkeypatch):
    old, both, new = (make_server(secret=one) for one in ("old", [b"new", "old"], "new"))
    monkeypatch.setenv("SIMPLE_MCP_SECRET", "new, old")
    for opener in (both, make_server()):
        assert text_of(await finish(opener, await sealed_state(old))) == "Reykjavik Borg"
        assert text_of(await finish(new, await sealed_state(opener))) == "Reykjavik Borg"
    error = await finish(new, await sealed_state(old))
    assert error["code"] == -32602
    assert "SIMPLE_MCP_SECRET" in error["message"]


async def test_each_process_has_its_own_key_by_default():
    server = make_server()
    state = await sealed_state(server)
    assert text_of(await finish(server, state)) == "Reykjavik Borg"
    assert (await finish(make_server(), state))["code"] == -32602


@pytest.mark.parametrize("state_of", [first_state, sealed_state])
async def test_any_altered_character_is_refused(state_of):
    server = make_server()
    state = await state_of(server)
    for index, character in enumerate(state):
        altered = state[:index] + ("1" if character == "0" else "0") + state[index + 1 :]
        assert (await finish(server, altered))["code"] == -32602


@pytest.mark.parametrize("state", ["", "x", "1....", 7, {}, ["1"], "é" * 50], ids=repr)
async def test_a_bad_shape_is_refused(state):
    assert (await finish(make_server(), state))["code"] == -32602


@pytest.mark.parametrize("state_of", [first_state, sealed_state])
@pytest.mark.parametrize(
    "move",
    [
        {"arguments": {"who": "you"}},
        {"name": "once"},
        {"method": "prompts/get"},
        {"user": User("bob")},
        {"user": None},
    ],
    ids=str,
)
async def test_a_moved_state_is_refused(state_of, move):
    server = make_server()
    error = await finish(server, await state_of(server), **move)
    assert error["code"] == -32602
    assert "another request" in error["message"]


async def test_a_sealed_part_is_bound_to_its_request_by_the_key_as_well():
    def digest(*parts):
        return sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]

    server = make_server()
    head, sealed, _ = (await sealed_state(server)).rsplit(".", 2)
    binding = digest(head, "bob", "tools/call", "trip", None, {})
    error = await finish(server, f"{head}.{sealed}.{digest(binding, sealed)}", user=User("bob"))
    assert error == {"code": -32602, "message": "The requestState belongs to another request"}


async def test_the_order_of_arguments_does_not_matter():
    server = make_server()
    state = await sealed_state(server, arguments={"who": "a", "when": "b"})
    result = await finish(server, state, arguments={"when": "b", "who": "a"})
    assert text_of(result) == "Reykjavik Borg"


async def test_an_expired_state_is_refused():
    server = make_server(limits=Limits(question_timeout=0.001))
    state = (await send(server, answers={"city": "Oslo"}))["requestState"]
    await asyncio.sleep(0.01)
    assert await finish(server, state) == {
        "code": -32602,
        "message": "The requestState has expired",
    }


async def test_its_size_is_bounded_both_ways():
    server = make_server(limits=Limits(request_state_size=500))
    too_much = await send(server, answers={"city": "x" * 500})
    too_long = await finish(server, "1" * 501)
    assert (too_much["code"], too_long["code"]) == (-32603, -32602)
    assert all("Limits.request_state_size" in error["message"] for error in (too_much, too_long))


async def test_answers_with_no_state_are_matched_by_key():
    result = await send(make_server(), answers={"city": "Oslo", "hotel": "Borg", "spare": "x"})
    assert text_of(result) == "Oslo Borg"


async def test_an_answer_to_what_was_not_yet_asked_is_ignored():
    server = make_server()
    result = await send(server, await first_state(server), {"city": "Oslo", "hotel": "Borg"})
    assert (result["resultType"], list(result["inputRequests"])) == ("input_required", ["hotel"])


async def test_a_round_with_no_answer_asks_again():
    server = make_server()
    assert list((await send(server, await sealed_state(server)))["inputRequests"]) == ["hotel"]
