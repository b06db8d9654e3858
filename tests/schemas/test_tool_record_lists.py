"""Records that msgspec reads by itself, and long lists of records."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import pytest
from pydantic import Field
from support.messages import ERAS
from support.tools import read_as, refusal_of

from simple_mcp import SimpleMCP
from simple_mcp.testing import Client


@dataclass
class Row:
    id: int
    note: str | None


def total(rows: list[Row]) -> int:
    return sum(row.id for row in rows)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ({"id": 2, "note": "x"}, '{"result":3}'),
        ({"id": "2", "note": "x"}, '{"result":3}'),
        ({"id": 2}, '{"result":3}'),
        ({"id": 2, "nte": "x"}, "Unknown field 'nte' at `$.rows[1]`"),
        ({"id": 2, "note": "x", "more": 1}, "Unknown field 'more' at `$.rows[1]`"),
    ],
)
async def test_a_row_unlike_the_first_is_read_in_its_own_right(last, expected):
    async with Client(SimpleMCP(tools=[total])) as client:
        result = await client.call_tool("total", {"rows": [{"id": 1, "note": "x"}, last]})
    assert expected in result["content"][0]["text"]


async def test_a_constraint_inside_a_named_tuple_is_enforced():
    class Point(NamedTuple):
        x: list[Annotated[int, Field(gt=0)]]

    assert await read_as(Point, [[1]]) == Point([1])
    assert "`$.value[0][1]`" in await refusal_of(Point, [[1, 0]])


@pytest.mark.parametrize("other", [{"sku": "b", "price": None}, {"sku": "b"}])
@pytest.mark.parametrize("price", [9.99, 10, "9.99"])
async def test_an_optional_decimal_takes_a_number_whatever_the_other_rows_are(price, other):
    @dataclass
    class Line:
        sku: str
        price: Decimal | None = None

    lines = await read_as(list[Line], [{"sku": "a", "price": price}, other])
    assert lines == [Line("a", Decimal(str(price))), Line("b")]


@dataclass
class WithInit:
    email: str

    def __init__(self, email):
        self.email = email.lower()


@dataclass
class WithSetter:
    email: str

    def __setattr__(self, name, value):
        super().__setattr__(name, value.lower())


class WithNew(NamedTuple("Contact", [("email", str)])):
    def __new__(cls, email):
        return super().__new__(cls, email.lower())


@pytest.mark.parametrize(
    ("cls", "given"),
    [(WithInit, {"email": "A@B"}), (WithSetter, {"email": "A@B"}), (WithNew, ["A@B"])],
)
async def test_a_records_own_constructor_runs(cls, given):
    [contact] = await read_as(list[cls], [given])
    assert (type(contact), contact.email) == (cls, "a@b")


@dataclass
class Event:
    details: dict[str, Any]

    def __post_init__(self):
        self.details["price"]["cents"] *= 100


async def twice(ctx, call_next):
    await call_next(ctx)
    return await call_next(ctx)


def by_record(events: list[Event]) -> int:
    return events[0].details["price"]["cents"]


def by_hand(events: list) -> int:
    return Event(**events[0]).details["price"]["cents"]


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize(("middleware", "task"), [([twice], None), ([], True)])
@pytest.mark.parametrize(
    ("fn", "schema"), [(by_record, None), (by_hand, None), (by_hand, {"type": "object"})]
)
async def test_each_run_gets_the_arguments_as_they_were_sent(fn, schema, middleware, task, version):
    server = SimpleMCP(middleware=middleware)
    server.tool(fn, name="tool", input_schema=schema, task=task)
    async with Client(server, protocol_version=version) as client:
        result = await client.call_tool("tool", {"events": [{"details": {"price": {"cents": 5}}}]})
    assert result["structuredContent"] == {"result": 500}
