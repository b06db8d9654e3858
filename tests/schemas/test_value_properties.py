"""Hints and values drawn over every kind of record, nested and mixed."""

import asyncio
import datetime as dt
import enum
import json
from dataclasses import make_dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import attrs
import jsonschema_rs
import msgspec
import pydantic
from annotated_types import Ge, MaxLen
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.messages import text_of
from support.tools import client_for, read_as, result_of, returning, taking
from typing_extensions import TypedDict

from simple_mcp import Rows, Text

seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Kind(NamedTuple):
    hint: Any
    values: st.SearchStrategy


texts = st.text('aé7 "\\\n\u2028', max_size=4)
LEAVES = [
    Kind(int, st.integers()),
    Kind(float, st.floats(allow_nan=False, allow_infinity=False)),
    Kind(bool, st.booleans()),
    Kind(str, texts),
    Kind(Annotated[int, Ge(0)], st.integers(0, 9)),
    Kind(Annotated[str, MaxLen(4)], texts),
    Kind(Annotated[str, pydantic.Field(pattern=r"^\w\-$")], st.just("é-")),
    Kind(Literal["a", "7"], st.sampled_from(["a", "7"])),
    Kind(Colour, st.sampled_from(Colour)),
    Kind(Access, st.sampled_from([Access.READ, Access.READ | Access.WRITE])),
    Kind(dt.date, st.dates()),
    Kind(dt.datetime, st.datetimes(timezones=st.sampled_from([None, dt.UTC]))),
    Kind(dt.time, st.times()),
    Kind(dt.timedelta, st.timedeltas(dt.timedelta(-9), dt.timedelta(9))),
    Kind(UUID, st.uuids()),
    Kind(Decimal, st.decimals(-9, 9, places=2)),
    Kind(set[int], st.sets(st.integers(), max_size=2)),
    Kind(Any, st.none() | st.lists(st.integers() | texts, max_size=2)),
]


def annotated_class(name, hints):
    return type(name, (), {"__annotations__": hints, "__module__": __name__})


def model(name, hints):
    return pydantic.create_model(name, **{key: (hint, ...) for key, hint in hints.items()})


# Each makes a record class from a name and hints. pydantic can hold only those of the first list.
SHARED_RECORDS = [
    model,
    lambda name, hints: pydantic.dataclasses.dataclass(annotated_class(name, hints)),
    lambda name, hints: make_dataclass(name, hints.items()),
    lambda name, hints: TypedDict(name, hints),
    lambda name, hints: NamedTuple(name, hints.items()),
]
OWN_RECORDS = [
    lambda name, hints: msgspec.defstruct(name, hints.items(), rename="upper"),
    lambda name, hints: msgspec.defstruct(name, hints.items(), tag=True),
    lambda name, hints: msgspec.defstruct(name, hints.items(), array_like=True),
    lambda name, hints: attrs.define(annotated_class(name, hints)),
]


@st.composite
def records(draw, depth, makers, names="abc"):
    make = draw(st.sampled_from(makers))
    inner = SHARED_RECORDS if make in SHARED_RECORDS[:2] or len(makers) <= 5 else makers
    parts = {name: draw(kinds(depth - 1, inner)) for name in names[: draw(st.integers(1, 3))]}
    cls = make("Record", {name: part.hint for name, part in parts.items()})
    return Kind(cls, st.builds(cls, **{name: part.values for name, part in parts.items()}))


@st.composite
def kinds(draw, depth, makers):
    form = draw(
        st.sampled_from(["leaf", "record", "record", "list", "dict", "tuple", "or", "null"])
    )
    if depth <= 0 or form == "leaf":
        return draw(st.sampled_from(LEAVES))
    if form == "record":
        return draw(records(depth, makers))
    if form == "or":  # Of objects with other names, so that a value is of only one member.
        objects = [make for make in makers if make not in (SHARED_RECORDS[4], OWN_RECORDS[2])]
        one, other = draw(records(depth, objects)), draw(records(depth, objects, "xyz"))
        return Kind(one.hint | other.hint, one.values | other.values)
    hint, values = draw(kinds(depth - 1, makers))
    return {
        "list": Kind(list[hint], st.lists(values, max_size=2)),
        "dict": Kind(dict[str, hint], st.dictionaries(texts, values, max_size=2)),
        "tuple": Kind(tuple[hint, int], st.tuples(values, st.integers())),
        "null": Kind(hint | None, st.none() | values),
    }[form]


@settings(seeded, max_examples=250)
@given(kinds(3, SHARED_RECORDS + OWN_RECORDS), st.data())
def test_a_result_passes_its_schema_and_reads_back_as_the_same_value(kind, data):
    hint, value = dict[str, kind.hint], {"a": data.draw(kind.values)}

    async def check():
        async with client_for(returning(value, hint)) as client:
            [entry], result = await client.list_tools(), await client.call_tool("tool")
        sent = result["structuredContent"]
        jsonschema_rs.validate(entry["outputSchema"], sent, validate_formats=True)
        assert json.loads(text_of(result)) == sent
        assert await read_as(hint, sent) == value
        # A stream beside it rules out every shortcut, and must change nothing.
        beside = await result_of(returning((value, Text("")), tuple[hint, str]))
        assert beside["structuredContent"] == {"result": [sent, ""]}
        rows = await result_of(returning({"b": Rows([value["a"]])}, dict[str, list[kind.hint]]))
        assert rows["structuredContent"] == {"b": [sent["a"]]}

    asyncio.run(check())


# None of the manual's conversions applies to these. An empty object could be filled with nulls.
WRONG = st.sampled_from([-1.5, True, "tea time", "x", [], [["x"]]])


@st.composite
def damaged(draw, data):
    """`data` with one part replaced."""
    if not data or not isinstance(data, (dict, list)) or draw(st.integers(0, 4)) == 4:
        return draw(WRONG)
    step = draw(st.sampled_from(list(data) if isinstance(data, dict) else range(len(data))))
    copy = data.copy()
    copy[step] = draw(damaged(data[step]))
    return copy


@settings(seeded, max_examples=200)
@given(records(3, SHARED_RECORDS[:2]), st.data())
def test_we_accept_and_refuse_what_pydantic_does(kind, data):
    adapter = pydantic.TypeAdapter(kind.hint)
    good = adapter.dump_python(data.draw(kind.values), mode="json", warnings=False)

    async def check(sent):
        try:
            expected = [adapter.validate_json(json.dumps(sent))]
        except pydantic.ValidationError:
            expected = []
        received = []
        result = await result_of(taking(kind.hint, received), {"value": sent})
        if result.get("isError"):
            assert text_of(result).startswith("Invalid arguments")
        assert received == expected

    asyncio.run(check(good))
    asyncio.run(check(data.draw(damaged(good))))
