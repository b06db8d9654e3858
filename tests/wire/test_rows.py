"""`Rows`, and generators that yield records."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, TypedDict

import msgspec
import pandas
import pydantic
import pytest
from support.messages import MODERN, text_of
from support.tools import client_for, entry_of, error_of, result_of, returning
from support.ways import IN_PROCESS

from simple_mcp import (
    Context,
    Depends,
    Image,
    MCPError,
    Message,
    Rows,
    SimpleMCP,
    Text,
    Tool,
    ToolError,
    ToolResult,
)
from simple_mcp.testing import Client

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", MODERN]
MANY = 100_000  # Past 1 MiB.


@dataclass
class Order:
    id: int


class OrderModel(pydantic.BaseModel):
    id: int


@dataclass
class Page:
    orders: Rows[Order] | None


class PageDict(TypedDict):
    orders: list[OrderModel] | None


class PageStruct(msgspec.Struct, rename={"rows": "orders"}):
    rows: list[Order]


def orders(count):
    return [{"id": number} for number in range(count)]


def yielding(rows, hint=...):
    def tool():
        yield from rows

    tool.__annotations__ = {} if hint is ... else {"return": hint}
    return tool


async def passing(ctx, call_next):
    return await call_next(ctx)


PLACES = [
    (lambda rows: rows, Iterator[Order]),
    (lambda rows: rows, list[OrderModel]),
    (lambda rows: {"orders": rows}, dict[str, list[Order]]),
    (lambda rows: {"orders": rows}, dict[str, list[OrderModel]]),
    (lambda rows: {"orders": rows}, PageDict),
    (Page, Page),
    (PageStruct, PageStruct),
]


@pytest.mark.parametrize(("place", "hint"), PLACES)
@pytest.mark.parametrize("source", [list, iter], ids=["list", "iterator"])
@pytest.mark.parametrize(
    "rows",
    [[], [{"id": 1, "secret": 2}, Order(2)], orders(3000), [*orders(500), {"id": "x"}]],
    ids=["none", "pruned", "batches", "wrong"],
)
async def test_rows_within_a_mebibyte_give_the_result_of_a_list(place, hint, source, rows):
    expected = await result_of(returning(place(rows), hint))
    assert await result_of(returning(place(Rows(source(rows))), hint)) == expected
    assert "secret" not in json.dumps(expected)


@pytest.mark.parametrize("version", REVISIONS)
@pytest.mark.parametrize("hint", [..., Iterator[Order]])
async def test_a_generator_of_records_is_a_list_on_every_revision(version, hint):
    async with client_for(yielding(orders(100), hint), version=version) as client:
        result = await client.call_tool("tool")
    async with client_for(returning(orders(100), list[Order]), version=version) as client:
        assert result == await client.call_tool("tool")


@pytest.mark.parametrize("way", IN_PROCESS)
@pytest.mark.parametrize("middleware", [[], [passing]], ids=["", "call_next"])
async def test_many_rows_go_out_once_with_a_summary(way, middleware):
    def scope():
        yield

    async def export(db=Depends(scope)) -> AsyncIterator[Order]:
        for number in range(MANY):
            yield {"id": number, "secret": 1}

    async with IN_PROCESS[way](SimpleMCP(tools=[export], middleware=middleware)) as peer:
        result = (await peer.request("tools/call", {"name": "export"}))["result"]
    if "batch" in way:  # Its revision has no structured content.
        assert json.loads(text_of(result)) == {"result": orders(MANY)}
        return
    assert result["structuredContent"] == {"result": orders(MANY)}
    if way != "client.stream":
        said, shown = text_of(result).splitlines()
        assert json.loads(shown) == orders(5)
        assert said == (
            "structuredContent.result has 100000 rows. "
            "This text shows the first 5, and leaves out 99995, which are only there."
        )


async def test_the_summary_names_each_place_and_stays_short():
    wide = [{"text": "x" * 3000}] * 400
    result = await result_of(returning({"a": {"wide": Rows(wide)}, "b": [Rows(iter([1, 2]))]}))
    assert result["structuredContent"] == {"a": {"wide": wide}, "b": [[1, 2]]}
    said = text_of(result)
    assert "structuredContent.a.wide has 400 rows. This text shows the first 1, and" in said
    assert "structuredContent.b[0] has 2 rows. This text shows the first 2, and" in said
    assert len(said) < 4096


@pytest.mark.parametrize("version", [MODERN, "2025-03-26"])
async def test_a_bad_row_midway_ends_a_valid_result_that_names_it(version):
    tool = yielding([*orders(MANY * 2), {"id": None}], Iterator[Order])
    async with client_for(tool, version=version) as client:
        result = await client.call_tool("tool")
    assert result["isError"]
    assert "got `null` - at `$[200000].id`" in result["content"][-1]["text"]
    assert all(block["text"] for block in result["content"])
    if version == MODERN:
        sent = result["structuredContent"]["result"]
        assert sent and sent == orders(len(sent))


@pytest.mark.parametrize("count", [3, MANY])
async def test_middleware_sees_rows_and_the_text_follows_what_it_returns(count):
    async def redact(ctx, call_next):
        result = await call_next(ctx)
        rows = result["structuredContent"]["result"]
        assert isinstance(rows, Rows)
        result["structuredContent"]["result"] = Rows({"id": row["id"]} async for row in rows)
        return result

    rows = ({"id": number, "secret": 1} for number in range(count))
    server = SimpleMCP(tools=[Tool(yielding(rows))], middleware=[redact])
    async with Client(server) as client:
        result = await client.call_tool("tool")
    assert result["structuredContent"] == {"result": orders(count)}
    assert '{"id":2}' in text_of(result) and "secret" not in text_of(result)


async def test_middleware_may_put_a_list_or_a_text_of_its_own_in_their_place():
    async def change(ctx, call_next):
        result = await call_next(ctx)
        if ctx.params["arguments"]["own"]:
            return result | {"content": [{"type": "text", "text": "Mine"}]}
        return result | {
            "structuredContent": {"result": await result["structuredContent"]["result"].read()}
        }

    def tool(own: bool):
        yield 1

    async with Client(SimpleMCP(tools=[tool], middleware=[change])) as client:
        assert text_of(await client.call_tool("tool", {"own": False})) == '{"result":[1]}'
        assert text_of(await client.call_tool("tool", {"own": True})) == "Mine"


async def test_rows_beside_other_streams_or_in_a_given_result_get_no_text():
    mixed = await result_of(returning({"rows": Rows([1]), "note": Text(iter(["a"]))}))
    assert mixed == {"content": [], "structuredContent": {"rows": [1], "note": "a"}}
    given = await result_of(returning(ToolResult("Done", Rows(iter([1])))))
    assert (text_of(given), given["structuredContent"]) == ("Done", {"result": [1]})


async def test_a_cursor_stays_on_its_thread_inside_its_transaction():
    def connection():
        db = sqlite3.connect(":memory:")
        db.row_factory = sqlite3.Row
        yield db
        db.close()

    def tool(count: int, db=Depends(connection)):
        query = "WITH n(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM n LIMIT ?) SELECT id FROM n"
        return db.execute(query, [count])

    for count in (0, 5000):
        result = await result_of(tool, {"count": count})
        assert result["structuredContent"] == {"result": orders(count)}


async def test_frames_files_and_other_rows_are_sources(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    value = {
        "frame": Rows(pandas.DataFrame({"id": [0, 1]})),
        "file": Rows((tmp_path / "lines").open()),
        "rows": Rows(Rows(range(2))),
    }
    expected = {"frame": orders(2), "file": ["a\n", "b\n"], "rows": [0, 1]}
    assert (await result_of(returning(value)))["structuredContent"] == expected


async def test_rows_in_memory_can_be_shared_by_tools_of_different_types():
    shared = Rows([{"id": 1, "secret": 2}])
    typed, untyped = (
        Tool(returning(shared, list[Order]), name="a"),
        Tool(returning(shared), name="b"),
    )
    async with Client(SimpleMCP(tools=[typed, untyped])) as client:
        texts = [text_of(await client.call_tool(name)) for name in "aba"]
    assert ["secret" in text for text in texts] == [False, True, False]


async def test_rows_of_another_server_are_checked_again():
    client = client_for(yielding([{"id": 1, "secret": 2}]))
    async with client, client.stream("tools/call", {"name": "tool"}) as inner:
        outer = await result_of(returning(inner["structuredContent"]["result"], list[Order]))
    assert outer["structuredContent"] == {"result": [{"id": 1}]}


async def test_a_written_schema_and_the_servers_encoder_apply():
    numbers = {"type": "array", "items": {"$ref": "#/$defs/n"}}
    schema = {"type": "object", "properties": {"a": numbers}, "$defs": {"n": {"type": "integer"}}}
    said = await error_of(returning({"a": Rows([1, "x"])}), output_schema=schema)
    assert "`$.a[1]`" in said
    server = SimpleMCP(tools=[yielding([Fraction(1, 2)])], encode=float)
    async with Client(server) as client:
        assert (await client.call_tool("tool"))["structuredContent"] == {"result": [0.5]}


@pytest.mark.parametrize("hint", [int, set[int], Annotated[list[int], msgspec.Meta(max_length=9)]])
async def test_rows_stand_only_where_they_can_be_checked(hint):
    assert "output schema" in await error_of(returning(Rows([]), hint))


@pytest.mark.parametrize(
    "hint",
    [
        *(Iterator[Order], Iterable[Order], AsyncIterator[Order], Rows[Order]),
        *(Generator[Order, None, None], AsyncGenerator[Order, None]),
    ],
)
async def test_an_iterator_of_records_has_the_schema_of_their_list(hint):
    assert await entry_of(returning(None, hint)) == await entry_of(returning(None, list[Order]))


@pytest.mark.parametrize("hint", [Iterator[str], Iterable[str | bytes], Iterator[Any], Iterator])
async def test_chunks_have_no_schema_and_are_joined(hint):
    assert "outputSchema" not in await entry_of(returning(None, hint))
    assert await result_of(yielding("ab", hint)) == {"content": [{"type": "text", "text": "ab"}]}


@pytest.mark.parametrize("hint", [list[str], Iterator[str | int], Rows[str]])
async def test_the_annotation_can_make_rows_of_strings(hint):
    result = await result_of(yielding(["", "a"], hint))
    assert result["structuredContent"] == {"result": ["", "a"]}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: yielding([1, "a"]), "Cannot mix text and rows"),
        (lambda: yielding(["a", 1]), "records go in Rows"),
        (lambda: yielding([1], Iterator[str]), "records go in Rows"),
        (lambda: returning(map(str, [10, 20])), "in Text to join them, or in Rows"),
        (lambda: returning(iter([""]), Iterator[str]), "in Text to join them, or in Rows"),
        (lambda: yielding([Image(b"GIF89a")]), "Cannot yield Image"),
        (lambda: yielding([{"a": Text("a")}]), "stream inside one of the rows"),
        (lambda: yielding([1.0, float("nan")]), "no NaN or infinity - at `$[1]`"),
    ],
)
async def test_what_is_neither_text_nor_rows_is_an_error(make, cause):
    assert cause in await error_of(make())


@pytest.mark.parametrize("source", ["ab", b"ab", {"a": 1}, 7, Text("a")])
def test_rows_take_only_an_iterable_of_rows(source):
    with pytest.raises(TypeError, match="iterable of rows"):
        Rows(source)


async def test_a_resource_or_a_message_has_them_as_json():
    server = SimpleMCP()
    server.resource("orders://all")(yielding(orders(MANY)))
    server.prompt(name="message")(returning(Message("user", Rows([1]))))
    server.prompt(name="messages")(yielding([Message("user", "Hello")]))
    async with Client(server) as client:
        (contents,) = (await client.read_resource("orders://all"))["contents"]
        assert contents["mimeType"] == "application/json"
        assert json.loads(contents["text"]) == orders(MANY)
        assert (await client.get_prompt("message"))["messages"][0]["content"]["text"] == "[1]"
        with pytest.raises(MCPError, match="Rows are no messages"):
            await client.get_prompt("messages")


@pytest.mark.parametrize("version", [MODERN, "2025-11-25"])
async def test_a_generator_of_rows_may_ask_and_report_before_its_first(version):
    async def tool(ctx: Context) -> AsyncIterator[Order]:
        count = (await ctx.elicit("How many?", int)).data
        await ctx.report_progress(1)
        for number in range(count):
            yield Order(number)

    answers = [{"action": "accept", "content": {"value": MANY}}]
    async with Client(SimpleMCP(tools=[tool]), answers=answers, protocol_version=version) as client:
        assert (await client.call_tool("tool"))["structuredContent"] == {"result": orders(MANY)}
        assert len(client.notifications) == 1


@pytest.mark.parametrize("count", [3, MANY])
async def test_a_failed_commit_fails_the_rows(count):
    def transaction():
        yield
        raise ToolError("The commit failed")

    def tool(db=Depends(transaction)):
        yield from orders(count)

    result = await result_of(tool)
    assert (result["isError"], result["content"][-1]["text"]) == (True, "The commit failed")


@pytest.mark.parametrize("item", [123456, "12345,"])
async def test_all_that_was_yielded_before_a_late_failure_arrives(item):
    def tool():
        yield from [item] * 300_000
        raise ToolError("The source broke")

    result = await result_of(tool)
    assert (result["isError"], result["content"][-1]["text"]) == (True, "The source broke")
    if isinstance(item, str):
        assert result["content"][0]["text"].count(item) == 300_000
    else:
        assert len(result["structuredContent"]["result"]) == 300_000


@pytest.mark.parametrize(
    ("place", "hint"),
    [
        *PLACES[1:5],
        (lambda rows: {"a": {"b": pandas.DataFrame(rows).drop(columns="secret")}}, ...),
        (Page, Page),
        (lambda rows: rows, Annotated[list[Order], msgspec.Meta(max_length=MANY)]),
    ],
)
async def test_a_long_list_is_still_a_list_with_its_copy(place, hint):
    seen = []

    async def look(ctx, call_next):
        seen.append((result := await call_next(ctx))["structuredContent"])
        return result

    rows = [{"id": number, "secret": 1} for number in range(25_000)]
    server = SimpleMCP(tools=[returning(place(rows), hint)], middleware=[look])
    async with Client(server) as client:
        result = await client.call_tool("tool")
    assert json.loads(text_of(result)) == result["structuredContent"] == seen[0]
    assert json.dumps(orders(25_000)) in json.dumps(seen[0])


@dataclass(slots=True, frozen=True)
class Slotted:
    rows: Any


@pytest.mark.parametrize("place", [lambda rows: rows, Slotted], ids=["alone", "slots"])
@pytest.mark.parametrize("is_resource", [False, True])
async def test_other_calls_get_turns_while_a_long_list_is_written(place, is_resource):
    turns = []

    def encode(value):
        turns.append("row")
        asyncio.get_running_loop().call_soon(turns.append, "turn")
        return 0

    rows = [Fraction(1), *[0] * 25_000, Fraction(2)]
    server = SimpleMCP(tools=[returning(place(rows))], encode=encode)
    server.resource("a://b")(returning(place(rows)))
    async with Client(server) as client:
        await (client.read_resource("a://b") if is_resource else client.call_tool("tool"))
    assert "row" in turns[turns.index("turn") :]


async def test_a_long_list_is_not_written_again_to_find_its_bad_row():
    seen = []
    rows = [Fraction(1), *[0] * 25_000, float("nan")]
    server = SimpleMCP(tools=[returning(rows)], encode=lambda value: seen.append(value) or 0)
    async with Client(server) as client:
        assert "`$[25001]`" in text_of(await client.call_tool("tool"))
    assert seen == [1]


async def test_a_long_list_may_hold_a_stream():
    result = await result_of(returning([*[0] * 25_000, {"a": Text(iter("ab"))}]))
    assert result["structuredContent"]["result"][-2:] == [0, {"a": "ab"}]


@dataclass
class Noted:
    id: int
    note: str


class NotedPage(TypedDict):
    orders: list[Noted]


class PlainPage(TypedDict):
    orders: list[Order]


Masked = Annotated[str, pydantic.PlainSerializer(lambda text: "*", return_type=str)]
First = Annotated[list[int], pydantic.PlainSerializer(lambda items: items[:1])]


@pydantic.dataclasses.dataclass
class Report:
    orders: list[Masked]


def report(rows):
    made = Report([])
    made.orders = rows
    return made


def page(rows):
    return {"orders": rows}


NOTED = {"id": 1, "note": "kept"}


@pytest.mark.parametrize(
    ("place", "hint", "row", "sent"),
    [
        (lambda rows: rows, list[Order] | list[Noted], NOTED, [NOTED] * 25_000),
        (page, dict[str, list[OrderModel] | list[Noted]], NOTED, [NOTED] * 25_000),
        (page, PlainPage | NotedPage, NOTED, [NOTED] * 25_000),
        (report, Report, "secret", ["*"] * 25_000),
        (lambda rows: rows, First, 7, [7]),
    ],
    ids=["union", "inner union", "outer union", "model", "serializer"],
)
async def test_a_type_that_needs_the_whole_list_gets_it_or_refuses_rows(place, hint, row, sent):
    result = await result_of(returning(place([row] * 25_000), hint))
    data = result["structuredContent"].get("result", result["structuredContent"])
    assert (data["orders"] if isinstance(data, dict) else data) == sent
    assert "Rows" in await error_of(returning(place(Rows([row])), hint))


@pytest.mark.parametrize("form", [list, Rows])
async def test_pydantic_writes_its_rows_at_any_depth(form):
    tool = returning(page(form([Report(["secret"])] * 25_000)), dict[str, list[Report]])
    assert (await result_of(tool))["structuredContent"] == page([page(["*"])] * 25_000)


@pytest.mark.parametrize("hint", [list[Order] | Iterator[Order] | str, list[OrderModel] | None])
async def test_a_union_with_one_kind_of_list_takes_rows(hint):
    result = await result_of(returning(Rows([NOTED]), hint))
    assert result["structuredContent"] == {"result": [{"id": 1}]}


INTEGERS = {"items": {"type": "integer"}}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"properties": {"orders": INTEGERS}}]},
        {"patternProperties": {"^o": INTEGERS}},
        {"properties": {"a": {}}, "anyOf": [{"properties": {"orders": INTEGERS}}]},
        {"properties": {"orders": {"allOf": [{"maxItems": 2000}]}}},
        {"properties": {"orders": {"$ref": "#/$defs/a", **INTEGERS}}, "$defs": {"a": {}}},
    ],
)
@pytest.mark.parametrize("form", [list, Rows])
async def test_no_part_of_a_written_schema_is_passed_over(schema, form):
    tool = returning(page(form(["x"] * 25_000)))
    assert "output schema" in await error_of(tool, output_schema={"type": "object", **schema})


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: yielding([NOTED], Iterator[Order]), [{"id": 1}]),
        (lambda: returning([NOTED], list[OrderModel]), [{"id": 1}]),
        (lambda: returning(Noted(1, "secret"), Order | None), {"id": 1}),
        (lambda: returning([NOTED], dict), [NOTED]),
        (lambda: returning(NOTED, Fraction), NOTED),
    ],
)
async def test_a_resource_sends_only_the_fields_that_it_declares(make, data):
    server = SimpleMCP()
    server.resource("a://b")(make())
    async with Client(server) as client:
        assert json.loads((await client.read_resource("a://b"))["contents"][0]["text"]) == data


@pytest.mark.parametrize("wrap", [map, lambda fn, rows: (fn(row) for row in rows)])
async def test_a_cursor_under_an_iterator_that_fails_is_freed_before_the_rollback(wrap):
    events = []

    def cursor():
        try:
            yield from [1, 0, 1]
        finally:
            events.append("unlocked")

    def transaction():
        try:
            yield
        finally:
            events.append("rolled back")

    def tool(db=Depends(transaction)) -> Iterator[int]:
        return wrap(lambda number: 1 // number, cursor())

    assert (await result_of(tool))["isError"]
    assert events == ["unlocked", "rolled back"]
