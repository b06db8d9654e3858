"""Completion of the arguments of prompts and templates."""

import enum
import itertools
import threading
from typing import Annotated, Literal

import pytest
from support.messages import REVISIONS

from simple_mcp import Context, MCPError, Prompt, Resource, SimpleMCP
from simple_mcp.testing import Client

PROMPT = {"type": "ref/prompt", "name": "paint"}
TEMPLATE = {"type": "ref/resource", "uri": "paint://{colour}{?finish,coats,note}"}


class Colour(enum.Enum):
    GREEN = "Green"
    GREY = "grey"
    RED = "red"


def paint(
    colour: Colour,
    finish: Annotated[Literal["gloss", "matt"] | None, "The surface."] = None,
    coats: Literal[1, 2, 10] = 1,
    note: str = "",
):
    return colour.name


@pytest.fixture
def server():
    return SimpleMCP(prompts=[Prompt(paint)], resources=[Resource(TEMPLATE["uri"], paint)])


async def complete(server, name, value="", ref=PROMPT, version=REVISIONS[0], **params):
    params |= {"ref": ref, "argument": {"name": name, "value": value}}
    async with Client(server, protocol_version=version) as client:
        return (await client.request("completion/complete", params))["completion"]


@pytest.mark.parametrize("ref", [PROMPT, TEMPLATE])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("colour", "gR", ["Green", "grey"]),
        ("colour", "x", []),
        ("finish", "", ["gloss", "matt"]),
        ("coats", "1", ["1", "10"]),
        ("note", "", []),
        ("unknown", "", []),
    ],
)
async def test_literals_and_enums_complete_by_themselves(server, ref, name, value, expected):
    completion = await complete(server, name, value, ref)
    assert completion == {"values": expected, "total": len(expected), "hasMore": False}


@pytest.mark.parametrize("version", REVISIONS)
async def test_a_function_gets_what_it_names(server, version):
    @server.completion
    async def suggest(ctx: Context, value, argument, arguments, ref):
        return (ctx.method, value, argument, arguments["colour"], ref, Colour.RED, 7)

    context = {"arguments": {"colour": "grey"}}
    completion = await complete(server, "note", "a", version=version, context=context)
    assert completion["values"] == ["completion/complete", "a", "note", "grey", "paint", "red", "7"]


@pytest.mark.parametrize("winner", ["both", "ref", "argument", "any", "red"])
async def test_the_most_specific_function_with_an_answer_decides(server, winner):
    order = ["both", "ref", "argument", "any", "red"]

    def answering(name):
        return lambda: [name] if order.index(name) >= order.index(winner) else None

    server.completion(answering("any"))
    server.completion(argument="colour")(answering("argument"))
    server.completion(ref="paint")(answering("ref"))
    server.completion(ref="paint", argument="colour")(answering("both"))
    server.completion(ref=TEMPLATE["uri"], argument="colour")(lambda: ["another's"])
    assert (await complete(server, "colour", "r"))["values"] == [winner]


async def endless():
    for number in itertools.count():
        yield number


async def too_many():
    return list(range(101))


@pytest.mark.parametrize("fn", [endless, too_many, lambda: itertools.count()])
async def test_at_most_a_hundred_values_are_sent(server, fn):
    server.completion(fn)
    assert await complete(server, "note") == {"values": [*map(str, range(100))], "hasMore": True}


async def test_exactly_a_hundred_are_all_there_is(server):
    @server.completion
    async def hundred():
        for number in range(100):
            yield number

    completion = await complete(server, "note")
    assert (completion["total"], completion["hasMore"]) == (100, False)


async def test_a_generator_is_closed_on_the_thread_that_ran_it(server):
    threads = []

    @server.completion
    def rows():
        threads.append(threading.current_thread())
        try:
            yield from itertools.count()
        finally:
            threads.append(threading.current_thread())

    await complete(server, "note")
    assert threads[0] is threads[1] is not threading.current_thread()


async def test_a_string_is_not_taken_for_its_letters(server, caplog):
    server.completion(lambda: "word")
    with pytest.raises(MCPError, match="Internal error"):
        await complete(server, "note")
    assert "in a list" in caplog.text


@pytest.mark.parametrize(
    "ref",
    [
        None,
        {"type": "ref/prompt"},
        {"type": "ref/prompt", "name": "other"},
        {"type": "ref/resource", "uri": "other://{a}"},
        {"type": "ref/tool", "uri": TEMPLATE["uri"]},
    ],
)
async def test_a_bad_reference_is_invalid_params(server, ref):
    with pytest.raises(MCPError) as raised:
        await complete(server, "colour", ref=ref)
    assert raised.value.code == -32602


def test_a_mistake_shows_at_registration(server):
    with pytest.raises(TypeError, match="not prefix"):
        server.completion(lambda prefix: [])
    server.completion(endless)
    with pytest.raises(ValueError, match="already"):
        server.completion(too_many)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_completion_may_give_any_async_iterable(server, is_async):
    class Cursor:
        async def __aiter__(self):
            yield "teal"

    async def later():
        return Cursor()

    server.completion(later if is_async else lambda: Cursor())
    assert (await complete(server, "note"))["values"] == ["teal"]
