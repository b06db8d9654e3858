"""A result holds only the fields that its declared type shows."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, TypedDict

import pydantic
import pytest
import typing_extensions
from support.messages import text_of
from support.tools import result_of, returning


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
    result = await result_of(returning(value, hint))
    assert "isError" not in result
    assert "ann" in text_of(result)
    assert "hunter2" not in str(result)


class Card(typing_extensions.TypedDict):
    number: Annotated[str, pydantic.PlainSerializer(lambda number: number[-2:])]


class Problem(pydantic.BaseModel):
    code: int


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (dict[str, Public], {"a": Private(name="a", password="secret")}, {"a": {"name": "a"}}),
        (tuple[Public, ...], (Private(name="a", password="secret"),), [{"name": "a"}]),
        (Card, {"number": "secret11"}, {"number": "11"}),
    ],
)
async def test_a_unions_later_member_keeps_its_serializer_on_the_slow_path(hint, value, expected):
    model = pydantic.create_model("Outcome", value=Problem | hint, count=int)
    outcome = model(value=value, count=1)
    outcome.count = Decimal(1)
    for rows, declared in [
        ([outcome], ...),
        ([outcome, {"count": 1, "value": {"code": 1}}], list[model]),
    ]:
        result = await result_of(returning(rows, declared))
        assert result["structuredContent"]["result"][0] == {"value": expected, "count": 1}


async def test_a_row_under_an_open_model_is_still_masked_and_pruned():
    class Account(pydantic.BaseModel, extra="allow", alias_generator=str.upper):
        key: pydantic.SecretStr
        hash: str = pydantic.Field("", exclude=True)

    for row in ({"key": "secret", "hash": "secret"}, {"KEY": "secret", "HASH": "secret"}):
        result = await result_of(returning(row | {"more": 1}, Account))
        assert result["structuredContent"] == {"KEY": "**********", "more": 1}
