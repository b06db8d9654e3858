"""Ordinary hints and return values that are easy to get subtly wrong."""

import asyncio
import io
import os
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import pydantic
import pytest
from mcp import types as sdk
from support.messages import text_of
from support.tools import client_for

from simple_mcp import (
    Context,
    HttpTransport,
    Image,
    SimpleMCP,
    Text,
    Tool,
    ToolResult,
)
from simple_mcp.testing import Client


async def outcome(fn, **arguments):
    async with client_for(fn) as client:
        return await client.call_tool("tool", arguments)


async def entry(fn):
    async with client_for(fn) as client:
        return (await client.list_tools())[0]


def taking(hint):
    def tool(value):
        return repr(value)

    tool.__annotations__ = {"value": hint}
    return tool


def returning(hint, value):
    def tool():
        return value

    tool.__annotations__ = {"return": hint}
    return tool


class Public(pydantic.BaseModel):
    name: str


class Private(Public):
    password: str


@dataclass
class Shown:
    name: str


@dataclass
class Stored(Shown):
    password: str


@dataclass
class Holder:
    user: Public


class Named(TypedDict):
    name: str


@pydantic.dataclasses.dataclass
class Excluding:
    name: str
    password: str = pydantic.Field(exclude=True)


MODEL = Private(name="ann", password="hunter2")


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Annotated[Public, "the user"], MODEL),
        (Annotated[list[Public], pydantic.Field(description="users")], [MODEL]),
        (tuple[Public, int], (MODEL, 1)),
        (Holder, Holder(MODEL)),
        (Public, {"name": "ann", "password": "hunter2"}),
        (Shown, Stored("ann", "hunter2")),
        (list[Shown], [Shown("bob"), Stored("ann", "hunter2")]),
        (dict[str, Shown | None], {"a": Stored("ann", "hunter2"), "b": None}),
        (Named, {"name": "ann", "password": "hunter2"}),
        (Any, Excluding("ann", "hunter2")),
        (dict[str, Any], {"users": [Excluding("ann", "hunter2")]}),
    ],
)
async def test_a_field_that_the_type_hides_is_not_sent(hint, value):
    result = await outcome(returning(hint, value))
    assert "isError" not in result
    assert "ann" in text_of(result)
    assert "hunter2" not in str(result)


class Leaf(msgspec.Struct, tag=True):
    word: str


class And(msgspec.Struct, tag=True):
    parts: "list[Filter]"


class Or(msgspec.Struct, tag=True):
    parts: "list[Filter]"


class Xor(msgspec.Struct, tag=True):
    parts: "list[Filter]"


class Near(msgspec.Struct, tag=True):
    parts: "list[Filter]"


class Not(msgspec.Struct, tag=True):
    part: "Filter"


Filter = Leaf | And | Or | Xor | Near | Not


async def test_types_that_all_mention_each_other_have_a_small_schema():
    assert len(str(await entry(taking(Filter)))) < 10_000
    inner = {"type": "Or", "parts": [{"type": "Leaf", "word": "a"}]}
    value = {"type": "And", "parts": [{"type": "Not", "part": inner}]}
    expected = And([Not(Or([Leaf("a")]))])
    assert text_of(await outcome(taking(Filter), value=value)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (Annotated[str, msgspec.Meta(pattern=r"^\w+$")], "José", "José"),
        (Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")], "東京-1", "東京-1"),
        (Annotated[str, pydantic.Field(pattern=r"^\p{L}+$")], "José", "José"),
        (Annotated[float, pydantic.Field(multiple_of=0.01)], 19.99, 19.99),
        (int | Literal["all"], "5", 5),
        (int | Literal["all"], "all", "all"),
        (Literal["7"] | float, "7", "7"),
    ],
)
async def test_a_valid_argument_is_accepted(hint, sent, received):
    assert text_of(await outcome(taking(hint), value=sent)) == repr(received)


@pytest.mark.parametrize(("hint", "value"), [(Decimal, 0), (set[int], [1, 1])])
async def test_what_the_output_schema_forbids_is_an_error(hint, value):
    assert "output schema" in text_of(await outcome(returning(hint, value)))


@pytest.mark.parametrize(
    "section",
    ["Args:\n    path: Where.", ":param path: Where.", "Parameters\n----------\npath\n    Where."],
)
async def test_only_the_parameters_leave_the_description(section):
    def tool(path: str, limit: float = float("inf")): ...

    tool.__doc__ = f"Wipe.\n\n{section}\n\nNotes\n-----\nIt deletes everything."
    listed = await entry(tool)
    assert listed["description"].split() == [
        "Wipe.",
        "Notes",
        "-----",
        "It",
        "deletes",
        "everything.",
    ]
    assert listed["inputSchema"]["properties"]["path"]["description"].startswith("Where.")
    assert listed["inputSchema"]["properties"]["limit"] == {"type": "number"}


async def test_data_that_resembles_a_block_stays_whole():
    record = {"type": "text", "text": "hi", "author": "bob"}
    server = SimpleMCP()
    server.resource("notes://one")(lambda: record)
    async with Client(server) as client:
        [contents] = (await client.read_resource("notes://one"))["contents"]
    assert msgspec.json.decode(contents["text"]) == record
    for rows in ([record], [{"type": "image", "data": {"width": 1}}]):
        assert (await outcome(returning(Any, rows)))["structuredContent"] == {"result": rows}


async def test_an_open_file_inside_a_result_is_sent_and_closed():
    file = io.BytesIO(b"abc")
    result = await outcome(lambda: ToolResult(["here", file]))
    assert result["content"][1]["resource"]["blob"] == "YWJj"
    assert file.closed


async def test_an_empty_string_does_not_make_bytes_into_text():
    result = await outcome(lambda: iter(["", b"\xff"]))
    assert result["content"][0]["resource"]["blob"] == "/w=="


async def test_a_pipe_in_text_mode_flows_by_the_line():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        print("first", file=pipe, flush=True)
        async with (
            client_for(lambda: Text(open(reading))) as client,
            client.stream("tools/call", {"name": "tool"}) as result,
        ):
            chunks = aiter(result["content"][0]["text"])
            assert await asyncio.wait_for(anext(chunks), 10) == "first\n"
            pipe.close()
            await chunks.aclose()


async def test_a_plain_function_can_wait_for_its_own_stream():
    def tool(ctx: Context):
        return ctx.wait(Text(str(number) for number in range(3)).read())

    assert text_of(await asyncio.wait_for(outcome(tool), 10)) == "012"


async def test_an_image_in_a_buffer_is_recognized():
    result = await outcome(lambda: Image(io.BytesIO(b"\xff\xd8\xff\xe0")))
    assert result["content"][0]["mimeType"] == "image/jpeg"


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (sdk.GetPromptResult(messages=[]), "GetPromptResult"),
        (ToolResult(iter(["a"])), "wrap it in Rows, Text or Blob"),
    ],
)
async def test_what_would_be_misread_is_an_error_with_advice(value, advice):
    result = await outcome(returning(Any, value))
    assert result["isError"]
    assert advice in text_of(result)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Image("cat.png"), "Path"),
        (lambda: Tool(lambda ctx: 1, name="tool"), "simple_mcp.Context"),
        (lambda: Tool(taking(int), annotations="read only"), "annotations is a dict"),
        (lambda: Tool(taking(int), when=True), "when is a function"),
        (lambda: SimpleMCP(limits={"calls": 1}), "Limits"),
        (lambda: SimpleMCP().run(port=8000), "http"),
        (lambda: HttpTransport(SimpleMCP(), auth=lambda token: None), "BearerAuth"),
        (
            lambda: Tool(taking(Annotated[int, msgspec.Meta(gt=0), pydantic.AfterValidator(abs)])),
            "would ignore",
        ),
    ],
)
def test_a_mistake_is_caught_where_it_is_made(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake()
