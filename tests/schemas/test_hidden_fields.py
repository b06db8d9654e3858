"""A result holds only the fields that its declared type shows."""

from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pydantic
import pytest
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
