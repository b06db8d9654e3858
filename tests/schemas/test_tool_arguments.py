"""Arguments are read by their declared types, as real clients send them."""

import enum
import re
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import (
    Annotated,
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Required,
    TypeVar,
)
from uuid import UUID

import attrs
import jsonschema_rs
import msgspec
import pydantic
import pytest
from annotated_types import Ge, Gt, Interval, Len, Predicate
from pydantic import AfterValidator, Field
from support.messages import text_of
from support.tools import (
    client_for,
    entry_of,
    error_of,
    read_as,
    refusal_of,
    result_of,
    schema_of,
)
from typing_extensions import ReadOnly, TypeAliasType, TypedDict

T = TypeVar("T")
Positive = Annotated[int, Field(gt=0)]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


@dataclass
class Point:
    x: int
    label: str = ""


class PointDict(TypedDict):
    x: int
    label: NotRequired[str]


class PointStruct(msgspec.Struct):
    x: int
    label: str = ""


class PointModel(pydantic.BaseModel):
    x: int
    label: str = ""


@pydantic.dataclasses.dataclass
class PointChecked:
    x: int
    label: str = ""


class Pair(NamedTuple):
    x: int
    label: str


@dataclass
class Circle:
    radius: float


class CircleModel(pydantic.BaseModel):
    radius: float


class Cat(msgspec.Struct, tag=True):
    lives: int


class Dog(msgspec.Struct, tag=True, rename="camel"):
    tail_length: Positive
    toy: Point | Circle | None = None


@dataclass
class Box(Generic[T]):
    items: list[T]
    size: Positive = 1


@dataclass
class IntBox(Box[int]):
    pass


class Page(pydantic.BaseModel, Generic[T]):
    first: T


@dataclass
class Holder:
    shape: PointModel | CircleModel


@dataclass
class Order:
    count: int = Field(gt=0)
    tags: list[str] = Field(default_factory=list)  # noqa: RUF009
    total: int = field(init=False, default=0)


@dataclass
class Span:
    start: int
    end: int

    def __post_init__(self):
        if self.end < self.start:
            raise ValueError("the end is before the start")


class Even(pydantic.BaseModel):
    number: int = Field(alias="Number")

    @pydantic.field_validator("number")
    @classmethod
    def check(cls, number):
        if number % 2:
            raise ValueError("it is odd")
        return number


@dataclass
class Seeded:
    kind: ClassVar[str] = "seeded"
    total: Final[int]
    seed: InitVar[int]

    def __post_init__(self, seed):
        self.total += seed


class Filter(TypedDict, total=False):
    low: Annotated[Required[int], "The least."]
    high: ReadOnly[Positive]


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@attrs.define
class Tagged:
    name: str
    size: Positive = 1


class Compact(msgspec.Struct, array_like=True):
    count: Positive
    note: str = ""


RECORDS = [Point, PointDict, PointStruct, PointModel, PointChecked]
ID = "12345678-1234-5678-1234-567812345678"
CONVERSIONS = [
    (int, "7", 7),
    (int, "-007", -7),
    (int, 7.0, 7),
    (int, "7.0", 7),
    (int, str(10**30), 10**30),
    (float, "1.5", 1.5),
    (float, 2, 2.0),
    (bool, "false", False),
    (bool, "True", True),
    (list[int], "[1,2]", [1, 2]),
    (list[str], '["A"]', ["A"]),
    (list[list[int]], ["[1]", ["2"]], [[1], [2]]),
    (dict[str, int], '{"a":"1"}', {"a": 1}),
    (dict[int, bool], {"1": "true"}, {1: True}),
    (tuple[int, str], ["1", "1"], (1, "1")),
    (tuple[int, ...], ["1"], (1,)),
    (set[int], ["1"], {1}),
    (int | None, "7", 7),
    (int | None, None, None),
    (str, "007", "007"),
    (str, 4711, "4711"),
    (list[str] | None, [4711], ["4711"]),
    (Literal["1", "2"], 2, "2"),
    (bytes | str, "test", "test"),
    (list[str | bytes], ["test"], ["test"]),
    (float | int | Path, 2, 2),
    (list[list[int]] | list[list[str]], [["007"]], [["007"]]),
    (list[date] | list[str], ["soon"], ["soon"]),
    (tuple[int, int] | list[int], [1, 2, 3], [1, 2, 3]),
    (dict[Colour, Path], {"red": "a"}, {Colour.RED: Path("a")}),
    (frozenset[tuple[int, int]], [[1, "2"]], frozenset({(1, 2)})),
    (IPv4Address, "10.0.0.1", IPv4Address("10.0.0.1")),
    (Access, 3, Access.READ | Access.WRITE),
    (Tagged, {"name": "a", "size": "2"}, Tagged("a", 2)),
    (Compact, ["2"], Compact(2)),
    (str, '{"a":1}', '{"a":1}'),
    (str | None, '{"a":1}', '{"a":1}'),
    (str | None, "null", "null"),
    (int | str, "007", "007"),
    (Any, "7", "7"),
    (object, "7", "7"),
    (bytes, "aGk=", b"hi"),
    (Colour, "red", Colour.RED),
    (Level, "1", Level.LOW),
    (Literal[1, 2], "2", 2),
    (Literal["a", None], None, None),
    (datetime, "2026-01-02T03:04:05Z", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)),
    (UUID, ID, UUID(ID)),
    (Decimal, "1.10", Decimal("1.10")),
    (Path, "a/b", Path("a/b")),
    (list[Path] | None, ["a"], [Path("a")]),
    (Pair, ["1", "1"], Pair(1, "1")),
    (NewType("Count", int), "7", 7),
    (list[Cat | Dog], [{"type": "Cat", "lives": "9"}], [Cat(9)]),
    (Cat | Dog, {"type": "Dog", "tailLength": "2", "toy": {"radius": 1}}, Dog(2, Circle(1.0))),
    (Point | Circle, {"radius": "2"}, Circle(2.0)),
    (Point | Circle | None, '{"x":"1"}', Point(1)),
    (Point | dict[str, str], {"x": 1}, Point(1)),
    (Point | dict[str, str], {"y": "1"}, {"y": "1"}),
    (date | str, "2026-01-02", date(2026, 1, 2)),
    (date | str, "soon", "soon"),
    (Path | int, 3, 3),
    (list[int] | list[str], ["007"], ["007"]),
    (dict[str, int] | dict[str, str], {"a": "007"}, {"a": "007"}),
    (PointModel | CircleModel, {"radius": "2"}, CircleModel(radius=2)),
    (PointModel | Circle, {"x": "2"}, PointModel(x=2)),
    (Holder, {"shape": {"radius": 2}}, Holder(CircleModel(radius=2))),
    (Box[int], {"items": ["1"]}, Box([1])),
    (Box[PointModel], {"items": [{"x": "1"}]}, Box([PointModel(x=1)])),
    (Box, {"items": ["1"]}, Box(["1"])),
    (int | msgspec.UnsetType, "1", 1),
    (IntBox, {"items": ["1"]}, IntBox([1])),
    (Page[int], {"first": "1"}, Page[int](first=1)),
    (Order, {"count": "2"}, Order(2, [])),
    (Seeded, {"total": 1, "seed": "2"}, Seeded(3, 0)),
    (Filter, {"low": "1"}, {"low": 1}),
    (pydantic.JsonValue, {"a": ["1"]}, {"a": ["1"]}),
    (Even, {"Number": "2"}, Even(Number=2)),
    (Annotated[str, AfterValidator(str.upper)], "a", "A"),
    (Annotated[list[PointModel], Len(1)], [{"x": "1"}], [PointModel(x=1)]),
    (TypeAliasType("Either", Point | Circle), {"radius": 1}, Circle(1.0)),
    (TypeAliasType("Many", list[T], type_params=(T,))[int], ["1"], [1]),
]
REFUSALS = [
    (int, "abc", "int"),
    (int, None, "missing"),
    (int, 7.5, "int"),
    (int, True, "int"),
    (int, 1e300, "int"),
    (float, "nan", "float"),
    (float, "1e999", "float"),
    (bool, "yes", "bool"),
    (str, 7.5, "str"),
    (str, True, "str"),
    (int, "", "int"),
    (bytes, 1234, "bytes"),
    (Pair, [1], "length"),
    (dict[int, int], {"a": 1}, "int"),
    (list[int], [1, "x"], "[1]"),
    (list[int], "[" * 5000, "array"),
    (datetime, "7", "datetime"),
    (Colour, "green", "green"),
    (Path, [], "str"),
    (Cat | Dog, {"type": "Dog", "tailLength": 0}, "tailLength"),
    (Point | Circle, {"radius": "wide"}, "radius"),
    (Point | Circle, 7, "object"),
    (Box[int], {"items": [], "size": 0}, "size"),
    (IntBox, {"items": ["x"]}, "items"),
    (Order, {"count": 0}, "count"),
    (Order, {}, "count"),
    (Order, {"count": 1, "total": 5}, "total"),
    (Span, {"start": 2, "end": 1}, "the end is before the start"),
    (Filter, {"high": 1}, "low"),
    (Filter, {"low": 1, "high": 0}, "high"),
    (Even, {"Number": 3}, "it is odd"),
    (Annotated[int, Predicate(bool)], 0, "redicate"),
    (Annotated[date, Gt(date(2026, 1, 1))], "2025-01-01", "greater"),
    (Annotated[Decimal, Gt(0)], "-1", "greater"),
    (Annotated[list[Annotated[str, AfterValidator(int)]], Len(1)], ["x"], "invalid literal"),
    (Annotated[Annotated[str, AfterValidator(str)] | None, Len(2)], "a", "at least 2"),
    (Annotated[tuple[int, int], Len(3)], [1, 2], "at least 3"),
    (pydantic.HttpUrl, "nowhere", "URL"),
    (TypeAliasType("Count", Positive), 0, ">"),
]


@pytest.mark.parametrize(("hint", "sent", "expected"), CONVERSIONS)
async def test_a_value_is_converted_by_its_declared_type(hint, sent, expected):
    received = await read_as(hint, sent)
    assert (received, type(received)) == (expected, type(expected))


@pytest.mark.parametrize(("hint", "sent", "clue"), REFUSALS, ids=lambda part: str(part)[:30])
async def test_a_bad_value_is_a_tool_error_that_names_the_field(hint, sent, clue):
    message = await refusal_of(hint, sent)
    assert "value" in message
    assert clue in message


@pytest.mark.parametrize("record", RECORDS)
async def test_records_are_converted_at_any_depth(record):
    sent = {"a": ['{"x": "7", "label": "007"}', {"x": 1.0, "label": None}]}
    expected = {"a": [record(x=7, label="007"), record(x=1)]}
    assert await read_as(dict[str, list[record]], sent) == expected


@pytest.mark.parametrize("record", RECORDS)
async def test_an_unknown_field_lists_the_valid_names(record):
    message = await refusal_of(list[record], [{"x": 1}, {"x": 1, "lable": ""}])
    assert "'lable' at `$.value[1]`. Valid names: " in message
    assert sorted(message.split(": ")[-1].split(", ")) == ["label", "x"]


@pytest.mark.parametrize("record", RECORDS)
async def test_a_record_is_published_inline_and_closed(record):
    schema = await schema_of(record | None)
    assert schema["type"] == "object"
    assert schema["required"] == ["x"]
    assert schema["additionalProperties"] is False
    types = {name: part["type"] for name, part in schema["properties"].items()}
    assert types == {"x": "integer", "label": "string"}


@pytest.mark.parametrize(
    ("hint", "published", "good", "bad"),
    [
        (Annotated[int, msgspec.Meta(ge=1)], {"minimum": 1}, 1, 0),
        (Annotated[int, Field(le=5, description="Few")], {"description": "Few"}, 5, 6),
        (Annotated[int | None, Ge(1)], {"type": "integer", "minimum": 1}, 1, 0),
        (Annotated[float, Interval(gt=0, lt=1)], {"exclusiveMaximum": 1}, 0.5, 1),
        (Annotated[list[int], Len(1, 2)], {"minItems": 1, "maxItems": 2}, [1], []),
        (Annotated[str, Field(pattern="^a+$")], {"pattern": "^a+$"}, "aa", "b"),
        (Annotated[str, pydantic.StringConstraints(max_length=1)], {"maxLength": 1}, "a", "ab"),
        (pydantic.PositiveInt, {"exclusiveMinimum": 0}, 1, 0),
    ],
)
async def test_constraints_are_published_and_enforced(hint, published, good, bad):
    @dataclass
    class Outer:
        inner: hint

    assert (await schema_of(hint)).items() >= published.items()
    assert (await schema_of(Outer))["properties"]["inner"].items() >= published.items()
    assert await read_as(hint, good) == good
    assert await read_as(Outer, {"inner": good}) == Outer(good)
    assert "$.value" in await refusal_of(hint, bad)
    assert "`$.value.inner`" in await refusal_of(Outer, {"inner": bad})


async def test_a_pattern_in_the_syntax_of_python_is_enforced():
    hint = Annotated[str, msgspec.Meta(pattern=r"(?a)^\w\Z")]
    assert await read_as(hint, "a") == "a"
    assert "$.value" in await refusal_of(hint, "é")


async def test_a_dataclass_is_made_by_its_own_init():
    @dataclass
    class Account:
        """Someone's account."""

        name: str
        active: bool = True
        admin: bool = field(init=False, default=False)

    schema = await schema_of(Account)
    assert schema["description"] == "Someone's account."
    assert list(schema["properties"]) == ["name", "active"]
    assert "description" not in await schema_of(Point)
    assert vars(await read_as(Account, {"name": "a"})) == vars(Account("a"))
    assert "'admin'" in await refusal_of(Account, {"name": "a", "admin": True})


async def test_a_near_miss_of_a_pattern_takes_bounded_time():
    hint = Annotated[str, msgspec.Meta(pattern="^(a+)+$")]
    assert "$.value" in await refusal_of(hint, "a" * 100 + "!")


@pytest.mark.parametrize("params", [{}, {"arguments": None}, {"arguments": {"limit": None}}])
async def test_absent_and_null_arguments_take_the_defaults(params):
    def search(limit: int = 10):
        return str(limit)

    async with client_for(search) as client:
        result = await client.request("tools/call", {"name": "tool", **params})
    assert result["content"] == [{"type": "text", "text": "10"}]


async def test_a_nullable_parameter_is_optional_by_absence():
    def find(name: str | None, colour: Colour | None = None, kind: Literal["a", None] = None):
        return [name, colour, kind]

    schema = (await entry_of(find))["inputSchema"]
    assert "required" not in schema
    assert [part["type"] for part in schema["properties"].values()] == ["string"] * 3
    assert "null" not in str(schema).lower().replace("none", "null")
    assert (await result_of(find))["structuredContent"] == {"result": [None, None, None]}


async def test_a_misspelt_or_missing_argument_is_named():
    def search(query: str, limit: int = 10): ...

    assert "'limt'. Valid names: query, limit" in await error_of(search, {"query": "", "limt": 3})
    assert "`query`" in await error_of(search)


async def test_pydantic_field_as_a_default():
    def search(
        page: Annotated[int, Field(default=2)],
        query: str = Field(description="What to find"),
        limit: int = Field(10, le=50),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        return [page, query, limit, tags]

    schema = (await entry_of(search))["inputSchema"]
    assert schema["required"] == ["query"]
    assert schema["properties"]["query"]["description"] == "What to find"
    assert schema["properties"]["limit"] == {"type": "integer", "maximum": 50, "default": 10}
    result = await result_of(search, {"query": "q", "limit": None})
    assert result["structuredContent"] == {"result": [2, "q", 10, []]}
    assert "limit" in await error_of(search, {"query": "q", "limit": 51})


async def test_parameters_named_like_schema_keywords():
    def make(title: str, type: int, properties: list, required: bool, default: Point | None = None):
        return [title, type, properties, required, default]

    sent = {"title": "t", "type": "1", "properties": [], "required": "true", "default": {"x": 1}}
    schema = (await entry_of(make))["inputSchema"]
    assert list(schema["properties"]) == list(sent)
    assert schema["properties"]["properties"] == {"type": "array", "items": {}}
    expected = ["t", 1, [], True, {"x": 1, "label": ""}]
    assert (await result_of(make, sent))["structuredContent"] == {"result": expected}


@pytest.mark.parametrize(
    ("hint", "default"),
    [(int | None, 30), (Literal["a", None], "a"), (PointModel | None, object())],
)
async def test_a_null_that_differs_from_absence_is_published(hint, default):
    def keep(value: hint = default):
        return str(value is None)

    jsonschema_rs.validate((await entry_of(keep))["inputSchema"], {"value": None})
    assert text_of(await result_of(keep, {"value": None})) == "True"
    assert text_of(await result_of(keep)) == "False"


@pytest.mark.parametrize(
    "hint", [int, float, bool, date, datetime, UUID, Decimal, Colour, Literal["a"], list[int]]
)
async def test_a_blank_optional_argument_is_absent(hint):
    def find(nullable: hint | None, defaulted: hint = "kept", text: str = "lost"):
        return [nullable, defaulted, text]

    result = await result_of(find, {"nullable": "", "defaulted": "", "text": ""})
    assert result["structuredContent"] == {"result": [None, "kept", ""]}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda account: (NamedTuple("Row", [("account", account)]), lambda sent: [sent]),
        lambda account: (attrs.make_class("Row", {"a": attrs.field(type=account)}), None),
        lambda account: (msgspec.defstruct("Row", [("a", list[account] | account)]), None),
    ],
)
async def test_no_caller_sets_a_field_that_is_not_in_init(wrap):
    @dataclass
    class Account:
        name: str
        admin: bool = field(init=False, default=False)

    hint, shape = wrap(Account)
    shape = shape or (lambda sent: {"a": sent})
    assert "admin=False" in repr(await read_as(hint, shape({"name": "a"})))
    assert "'admin'" in await refusal_of(hint, shape({"name": "a", "admin": True}))


async def test_a_record_is_made_once():
    @dataclass
    class Counted:
        x: int

        def __post_init__(self):
            made.append(self.x)

    def take(rows: list[Counted], limit: int = 10): ...

    made = []
    await result_of(take, {"rows": [{"x": 1}], "limit": "3"})
    await result_of(take, {"rows": [{"x": 2}, {"x": "3"}]})
    assert made == [1, 2, 3]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\A[A-Z]{2}\-\d{,2}\Z", "AB-1", "AB-123"),
        (r"(?i)^tea$", "TEA", "coffee"),
        (r"^(?P<twice>a|b)(?P=twice)$", "aa", "ab"),
        (r"^\<[]\:]}$", "<]}", "<a}"),
        (r"^\W\D$", "-é", "éé"),
        (r"^(?=.*\d)\w+$", "é1", "é"),
        ("(?x) ^a \\ b$", "a b", "ab"),
    ],
)
async def test_a_pattern_means_what_it_does_in_python(pattern, good, bad):
    assert re.search(pattern, good)
    assert not re.search(pattern, bad)
    for marker in (msgspec.Meta(pattern=pattern), Field(pattern=re.compile(pattern))):
        assert await read_as(Annotated[str, marker], good) == good
        assert "matching regex" in await refusal_of(Annotated[str, marker], bad)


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
    assert repr(await read_as(hint, sent)) == repr(received)
