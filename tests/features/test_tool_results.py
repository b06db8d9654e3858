"""What a tool returns, as the result that a client reads."""

import asyncio
import base64
import enum
import io
import json
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import pydantic
import pytest
from mcp import types as sdk
from support.messages import ERAS, text_of
from support.tools import INTERNAL, client_for, entry_of, error_of, result_of, returning

from simple_mcp import (
    Audio,
    Blob,
    Image,
    Limits,
    MCPError,
    Resource,
    SimpleMCP,
    Text,
    ToolError,
    ToolResult,
)
from simple_mcp.testing import Client

PNG, JPEG = b"\x89PNG....", b"\xff\xd8\xff...."
OBJECT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def text(value):
    return {"type": "text", "text": value}


def media(kind, data, mime_type):
    return {"type": kind, "data": base64.b64encode(data).decode(), "mimeType": mime_type}


def resource(uri="file:///result", mime_type="application/octet-stream", **contents):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": mime_type, **contents}}


@dataclass
class Point:
    x: int


class PointDict(TypedDict):
    x: int


class PointStruct(msgspec.Struct):
    x: int


class PointModel(pydantic.BaseModel):
    x: int


class Colour(enum.Enum):
    RED = "red"


class Anything(pydantic.BaseModel):
    value: Any


class Reading(pydantic.BaseModel):
    value: float


class Secret:
    def __repr__(self):
        return "hunter2"


class Name(str):
    def __str__(self):
        return "not the content"


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize(
    ("value", "blocks"),
    [
        ("hi", [text("hi")]),
        ("", [text("")]),
        (Name("hi"), [text("hi")]),
        (Text("hi"), [text("hi")]),
        (None, []),
        (Path("a/b.txt"), [text(str(Path("a/b.txt")))]),
        (b"hi", [resource(blob="aGk=")]),
        (bytearray(b"hi"), [resource(blob="aGk=")]),
        (Blob(b"hi", "application/pdf"), [resource(mime_type="application/pdf", blob="aGk=")]),
        (Blob(PNG, "image/png"), [media("image", PNG, "image/png")]),
        (Blob(b"hi", "image/png", uri="a://b"), [resource("a://b", "image/png", blob="aGk=")]),
        (Text("hi", uri="a://b"), [resource("a://b", "text/plain", text="hi")]),
        (Image(JPEG), [media("image", JPEG, "image/jpeg")]),
        (Image(Blob(b"?"), "image/avif"), [media("image", b"?", "image/avif")]),
        (Audio(b"OggS"), [media("audio", b"OggS", "audio/ogg")]),
        (
            ["hi", Image(PNG), Point(1), text("raw")],
            [text("hi"), media("image", PNG, "image/png"), text('{"x":1}'), text("raw")],
        ),
        ([text("raw"), "hi"], [text("raw"), text("hi")]),
        (
            Resource("a://b", lambda: "", name="b"),
            [{"type": "resource_link", "uri": "a://b", "name": "b"}],
        ),
    ],
)
async def test_content_becomes_blocks(value, blocks, version):
    assert await result_of(returning(value), version=version) == {"content": blocks}


@pytest.mark.parametrize(
    ("name", "mode", "block"),
    [
        ("a b.csv", "rb", resource("file:///a%20b.csv", "text/csv", blob="aGk=")),
        ("a.csv", "r", resource("file:///a.csv", "text/csv", text="hi")),
        ("a.csv.gz", "rb", resource("file:///a.csv.gz", blob="aGk=")),
        ("a.png", "rb", media("image", b"hi", "image/png")),
    ],
)
async def test_an_open_file_is_sent_without_its_directory_and_closed(tmp_path, name, mode, block):
    (tmp_path / name).write_bytes(b"hi")
    with (tmp_path / name).open(mode) as file:
        assert await result_of(lambda: file) == {"content": [block]}
        assert file.closed


async def test_files_in_memory_keep_their_kind():
    assert await result_of(lambda: io.BytesIO(b"hi")) == {"content": [resource(blob="aGk=")]}
    block = resource(mime_type="text/plain", text="hi")
    assert await result_of(lambda: io.StringIO("hi")) == {"content": [block]}


async def test_a_generator_is_one_block():
    async def words():
        yield "h"
        yield "i"

    def octets():
        yield from (b"h", b"i")

    assert await result_of(words) == {"content": [text("hi")]}
    assert await result_of(octets) == {"content": [resource(blob="aGk=")]}
    sound = await result_of(octets, mime_type="audio/wav")
    assert sound == {"content": [media("audio", b"hi", "audio/wav")]}
    assert await result_of(lambda: (chunk for chunk in "")) == {"content": [text("")]}


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("hint", "value", "data"),
    [
        (Point, Point(1), {"x": 1}),
        (PointDict, {"x": 1}, {"x": 1}),
        (PointStruct, PointStruct(1), {"x": 1}),
        (PointModel, PointModel(x=1), {"x": 1}),
        (dict[str, int], MappingProxyType({"x": 1}), {"x": 1}),
        (dict[int, Path], {1: Path("a")}, {"1": "a"}),
        (dict[str, date | None], {"a": date.min, "b": None}, {"a": "0001-01-01", "b": None}),
        (dict, {"content": "no blocks"}, {"content": "no blocks"}),
        (int, 0, {"result": 0}),
        (float, 1.5, {"result": 1.5}),
        (bool, False, {"result": False}),
        (Colour, Colour.RED, {"result": "red"}),
        (list[int], [], {"result": []}),
        (list[str], ["a"], {"result": ["a"]}),
        (tuple[int, None], (1, None), {"result": [1, None]}),
        (Sequence[Point], [Point(1)], {"result": [{"x": 1}]}),
        (list[PointModel], [PointModel(x=1)], {"result": [{"x": 1}]}),
    ],
)
async def test_data_is_structured_with_a_text_copy(hint, value, data, declared):
    fn = returning(value, hint if declared else ...)
    result = await result_of(fn)
    assert result["structuredContent"] == data
    assert json.loads(text_of(result)) == data
    assert ("outputSchema" in await entry_of(fn)) == declared


@pytest.mark.parametrize(
    ("hint", "value", "data"),
    [
        (Point | None, None, {"result": None}),
        (Point | PointDict, Point(1), {"result": {"x": 1}}),
        (int | str, "a", {"result": "a"}),
        (Literal["a"], "a", {"result": "a"}),
        (dict[str, Any], {}, {}),
        (dict[str, Any], {"content": [text("a")]}, {"content": [text("a")]}),
    ],
)
async def test_a_declared_type_always_gives_data(hint, value, data):
    assert (await result_of(returning(value, hint)))["structuredContent"] == data


@pytest.mark.parametrize(
    "hint",
    [str, str | None, None, Any, bytes, Path, Text, Image, ToolResult, Iterable[str], list[Image]],
)
async def test_a_type_that_may_be_content_has_no_output_schema(hint):
    assert "outputSchema" not in await entry_of(returning(None, hint))


async def test_the_output_schema_describes_what_is_really_sent():
    class Account(pydantic.BaseModel):
        user_name: str = pydantic.Field(serialization_alias="userName")
        token: str = pydantic.Field(exclude=True)
        note: str | None = None

        @pydantic.computed_field
        def initial(self) -> str:
            return self.user_name[0]

    fn = returning(Account(user_name="root", token="secret"), Account)
    data = {"userName": "root", "note": None, "initial": "r"}
    assert (await result_of(fn))["structuredContent"] == data
    assert list((await entry_of(fn))["outputSchema"]["properties"]) == list(data)


async def test_a_model_is_written_with_its_own_settings():
    class Packet(pydantic.BaseModel, ser_json_bytes="hex"):
        body: bytes
        extra: Any

    result = await result_of(returning(Packet(body=b"\xff", extra=b"\xfe")))
    assert result["structuredContent"] == {"body": "ff", "extra": "fe"}


async def test_checking_a_result_runs_none_of_its_code():
    @dataclass
    class Total:
        count: Annotated[int, "How many."]
        runs: int = field(init=False, default=0)

        def __post_init__(self):
            made.append(self)

    made = []
    assert (await result_of(returning(Total(1), Total)))["structuredContent"]["count"] == 1
    assert len(made) == 1


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (returning(Point("1"), Point), {}),
        (returning({}, PointDict), {}),
        (returning(PointModel.model_construct(x="1"), PointModel), {}),
        (returning(None, int), {}),
        (returning("text", Point), {}),
        (returning(ToolResult("text"), Point), {}),
        (returning({"x": Text("1")}, PointDict), {}),
        (returning({"x": "1"}), {"output_schema": OBJECT}),
        (returning({}), {"output_schema": OBJECT}),
        (returning({"structuredContent": {"x": "1"}}), {"output_schema": OBJECT}),
    ],
)
async def test_a_result_that_breaks_its_schema_is_a_tool_error(fn, options):
    assert "doesn't match the output schema" in await error_of(fn, **options)


@pytest.mark.parametrize(
    ("fn", "result"),
    [
        (returning({}), {"content": []}),
        (returning({"content": [text("a")]}), {"content": [text("a")]}),
        (returning({"isError": True}), {"content": [], "isError": True}),
        (returning({"structuredContent": {}}), {"content": [], "structuredContent": {}}),
        (returning(ToolResult()), {"content": []}),
        (
            returning(ToolResult("a", Point(1))),
            {"content": [text("a")], "structuredContent": {"x": 1}},
        ),
        (returning(ToolResult(None, [1])), {"content": [], "structuredContent": {"result": [1]}}),
        (returning(ToolResult(None, 1), int), {"content": [], "structuredContent": {"result": 1}}),
        (
            returning(ToolResult("no", is_error=True), Point),
            {"content": [text("no")], "isError": True},
        ),
    ],
)
async def test_a_result_is_passed_through(fn, result):
    assert await result_of(fn) == result


async def test_a_result_keeps_its_meta():
    async with client_for(returning(ToolResult(meta={"a": 1}))) as client:
        assert (await client.call_tool("tool"))["_meta"]["a"] == 1


async def test_an_old_revision_gets_the_nearest_form():
    link = Resource("a://b", lambda: "", name="b")
    result = await result_of(returning([Audio(b"hi"), link]), version="2024-11-05")
    assert result == {
        "content": [resource("file:///audio", "audio/wav", blob="aGk="), text("a://b")]
    }
    for value in ("a", Text(iter("a"))):
        result = await result_of(returning({"x": value}), version="2025-03-26")
        assert result == {"content": [text('{"x":"a"}')]}


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "make",
    [
        lambda number: returning(number, float),
        lambda number: returning({"a": [None, (number,)]}),
        lambda number: returning({"a": number, "b": Text("")}),
        lambda number: returning(Reading(value=number)),
        lambda number: returning([Reading(value=number)], list[Reading]),
        lambda number: returning(Anything(value={"a": [number]})),
        lambda number: returning(Anything(value=number), Anything),
        lambda number: returning(ToolResult("a", {"a": number})),
        lambda number: returning(ToolResult([Image(PNG), {"a": number}])),
        lambda number: returning({"structuredContent": {"a": number}}),
    ],
)
async def test_a_number_that_json_lacks_is_a_tool_error(make, number):
    assert "JSON has no NaN or infinity" in await error_of(make(number))


@pytest.mark.parametrize(
    ("fn", "data"),
    [
        (returning({"a\udcff": ("b\ud800",)}), {"a\ufffd": ["b\ufffd"]}),
        (returning({"a": Path("\udcff")}, dict[str, Path]), {"a": "\ufffd"}),
        (returning(Anything(value="\udcff"), Anything), {"value": "\ufffd"}),
        (returning({"a": "\udcff", "b": Text(["\udcff"])}), {"a": "\ufffd", "b": "\ufffd"}),
    ],
)
async def test_a_lone_surrogate_in_data_is_replaced(fn, data):
    assert (await result_of(fn))["structuredContent"] == data


@pytest.mark.parametrize("size", [1, 300_000])
async def test_a_lone_surrogate_in_text_is_replaced(size):
    assert text_of(await result_of(returning("\udcff" * size))) == "\ufffd" * size


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (Secret(), "Secret"),
        ({"a": [Secret()]}, "Secret"),
        ([Image(PNG), Secret()], "Secret"),
        (Anything(value=Secret()), "Secret"),
        (ToolResult(meta={"a": Secret()}), "Secret"),
        ({"a": iter("a")}, "iterator"),
        (iter([Secret()]), "Secret"),
        ((chunk for chunk in ["a", None]), "NoneType"),
        ({(1, 2): 3}, "keys"),
        (ToolResult(meta={(1, 2): 3}), "tuple"),
    ],
)
async def test_what_cannot_be_sent_is_named_and_never_shown(value, name):
    message = await error_of(returning(value))
    assert name in message
    assert "hunter2" not in message


@pytest.mark.parametrize("error", [ValueError("hunter2"), SystemExit(3), asyncio.CancelledError()])
@pytest.mark.parametrize("kind", ["plain", "async", "generator", "async generator"])
async def test_an_unexpected_exception_is_logged_and_hidden(kind, error, caplog):
    def plain():
        raise error

    async def later():
        plain()

    def steps():
        yield plain()

    async def later_steps():
        yield plain()

    fn = {"plain": plain, "async": later, "generator": steps, "async generator": later_steps}[kind]
    async with client_for(fn) as client:
        for _ in range(2):
            result = await client.call_tool("tool")
            assert (result["content"], result["isError"]) == ([text(INTERNAL)], True)
    assert [record.exc_info[0] for record in caplog.records] == [type(error)] * 2


async def test_exit_and_stop_iteration_in_a_plain_function():
    assert await error_of(lambda: sys.exit()) == INTERNAL
    assert await error_of(lambda: next(iter(()))) == INTERNAL


async def test_errors_that_are_meant_for_the_client():
    def fail(code: int = 0):
        raise MCPError(code, "No", {"a": 1}) if code else ToolError("Try again")

    assert await error_of(fail) == "Try again"
    with pytest.raises(MCPError, match="No") as caught:
        await result_of(fail, {"code": 7})
    assert (caught.value.code, caught.value.data) == (7, {"a": 1})


@pytest.mark.parametrize("limit", [1000, 2_000_000])
@pytest.mark.parametrize("shape", [str, lambda value: {"a": value}, lambda value: Text([value])])
async def test_a_result_over_the_limit_is_a_tool_error(shape, limit):
    def repeat(size: int):
        return shape("a" * size)

    async with client_for(repeat, limits=Limits(result_size=limit)) as client:
        result = await client.call_tool("tool", {"size": limit})
        assert result["isError"] is True
        assert "Limits.result_size" in result["content"][-1]["text"]
        assert "isError" not in await client.call_tool("tool", {"size": 10})


async def test_a_string_among_declared_data_is_shown_as_it_is():
    result = await result_of(returning('a "b"', str | dict))
    assert result == {"content": [text('a "b"')], "structuredContent": {"result": 'a "b"'}}


async def test_the_data_of_an_error_is_an_object():
    result = await result_of(returning(ToolResult("no", [1], is_error=True), Point))
    assert result["structuredContent"] == {"result": [1]}


@pytest.mark.parametrize(
    ("value", "hint", "blocks"),
    [(Point(1), Point, ['{"x":1}']), ([1, "a"], list[int | str], ["1", "a"]), (None, int, [])],
)
async def test_structured_output_can_be_turned_off(value, hint, blocks):
    fn = returning(value, hint)
    assert "outputSchema" not in await entry_of(fn, structured_output=False)
    assert await result_of(fn, structured_output=False) == {"content": list(map(text, blocks))}


async def test_structured_output_can_be_demanded():
    result = await result_of(returning("a", str), structured_output=True)
    assert result == {"content": [text("a")], "structuredContent": {"result": "a"}}
    with pytest.raises(TypeError, match="structured_output"):
        await entry_of(returning("a"), structured_output=True)


async def test_the_bytes_of_an_image_decide_its_type(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(JPEG)
    with path.open("rb") as file:
        images = [Image(path), Image(file), Image(JPEG, "image/png"), Blob(path)]
        images += [Image(path=str(path)), Image(data=JPEG, format="png")]
        result = await result_of(returning(images))
    assert result == {"content": [media("image", JPEG, "image/jpeg")] * 6}
    sound = await result_of(returning(Audio(data=b"?", format="MP3")))
    assert sound == {"content": [media("audio", b"?", "audio/mpeg")]}


async def test_an_empty_image_is_an_error(tmp_path):
    (tmp_path / "a.png").touch()
    unwound = io.BytesIO()
    unwound.write(PNG)
    for source in (b"", unwound, tmp_path / "a.png"):
        assert "Image is empty" in await error_of(partial(lambda source: Image(source), source))


@pytest.mark.parametrize("mime_type", ["image/svg+xml", "image/tiff"])
async def test_only_what_models_take_becomes_an_image_unasked(mime_type):
    result = await result_of(returning(Blob(b"hi", mime_type)))
    assert result == {"content": [resource(mime_type=mime_type, blob="aGk=")]}


@pytest.mark.parametrize("hint", [float | None, Annotated[float, msgspec.Meta(gt=0)] | None])
@pytest.mark.parametrize("number", [math.nan, math.inf])
async def test_a_nan_is_not_sent_as_the_null_that_its_type_allows(hint, number):
    fn = returning([None, number], list[hint])
    assert "NaN or infinity - at `$[1]`" in await error_of(fn)


async def test_a_result_is_checked_against_its_pattern():
    hint = dict[str, Annotated[str, msgspec.Meta(pattern=r"^\w+$")]]
    assert (await result_of(returning({"a": "é"}, hint)))["structuredContent"] == {"a": "é"}
    assert "`$.a`" in await error_of(returning({"a": "!"}, hint))


async def test_encoded_json_in_a_result_cannot_break_its_frame():
    result = await result_of(returning({"a": msgspec.Raw(b"[1,\n2]")}))
    assert result == {"content": [text('{"a":[1,2]}')], "structuredContent": {"a": [1, 2]}}


async def test_an_error_that_cannot_be_encoded_is_still_an_error():
    def fail():
        data = []
        data.append(data)
        raise MCPError(1, "No", data)

    async with Client(SimpleMCP(tools=[fail])) as client:
        with pytest.raises(MCPError, match="Internal error"):
            await asyncio.wait_for(client.call_tool("fail"), 10)


@pytest.mark.parametrize(("hint", "value"), [(Decimal, 0), (set[int], [1, 1])])
async def test_what_the_output_schema_forbids_is_an_error(hint, value):
    assert "output schema" in text_of(await result_of(returning(value, hint)))


async def test_data_that_resembles_a_block_stays_whole():
    record = {"type": "text", "text": "hi", "author": "bob"}
    server = SimpleMCP()
    server.resource("notes://one")(lambda: record)
    async with Client(server) as client:
        [contents] = (await client.read_resource("notes://one"))["contents"]
    assert msgspec.json.decode(contents["text"]) == record
    for rows in ([record], [{"type": "image", "data": {"width": 1}}]):
        assert (await result_of(returning(rows, Any)))["structuredContent"] == {"result": rows}


async def test_an_image_in_a_buffer_is_recognized():
    result = await result_of(lambda: Image(io.BytesIO(b"\xff\xd8\xff\xe0")))
    assert result["content"][0]["mimeType"] == "image/jpeg"


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (sdk.GetPromptResult(messages=[]), "GetPromptResult"),
        (ToolResult(iter(["a"])), "wrap it in Rows, Text or Blob"),
    ],
)
async def test_what_would_be_misread_is_an_error_with_advice(value, advice):
    result = await result_of(returning(value, Any))
    assert result["isError"]
    assert advice in text_of(result)
