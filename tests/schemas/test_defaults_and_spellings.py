"""Defaults, hints that a decorator has changed, and times and decimals as clients spell them."""

import functools
import inspect
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

import pytest
from msgspec import Meta
from pydantic import BaseModel, Field
from support.messages import text_of
from support.tools import client_for, entry_of, error_of, read_as, refusal_of, result_of


class Options(BaseModel):
    copies: list[str] = []


@pytest.mark.parametrize("schema", [None, {"type": "object"}])
async def test_a_default_that_one_call_changes_is_new_for_the_next(schema):
    def send(
        me: str,
        plain: list = [],  # noqa: B006
        noted: Annotated[list[str], Field(description="Copies")] = [],  # noqa: B006
        options: Options = Options(),  # noqa: B008
    ) -> str:
        for names in (plain, noted, options.copies):
            names.append(me)
        return " ".join(plain + noted + options.copies)

    async with client_for(send, input_schema=schema) as client:
        for name in ("ada", "bob"):
            assert text_of(await client.call_tool("tool", {"me": name})) == f"{name} {name} {name}"
        assert "ada" not in str(await client.list_tools())


async def test_a_default_is_copied_if_it_holds_what_can_change_and_can_be_copied():
    def tool(pair: Any = ([],), fixed: Any = MappingProxyType({"a": 1})):
        pair[0].append(fixed["a"])
        return pair[0]

    for _ in range(2):
        assert (await result_of(tool))["structuredContent"] == {"result": [1]}


async def test_a_default_is_validated_if_its_field_asks():
    def tool(
        first: Annotated[Path, Field(default="in", validate_default=True, alias="from")],
        second: Annotated[Path, Field(validate_default=True)] = "out",
    ):
        return f"{first.name} {second.name}"

    assert text_of(await result_of(tool)) == "in out"


async def test_a_wrapper_that_passes_anything_on_leaves_the_hints_alone():
    def inner() -> Options:
        return {"copies": [], "secret": "x"}

    @functools.wraps(inner, assigned=["__name__"])
    def tool(*args: Any, **kwargs: Any) -> Any:
        return inner(*args, **kwargs)

    assert (await result_of(tool))["structuredContent"] == {"copies": []}


async def test_the_hints_of_a_generated_signature_hold():
    def tool(**given):
        return repr(given)

    named = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    count = named("count", annotation=Annotated[int, Field(le=5)])
    tool.__signature__ = inspect.Signature([count, named("day", annotation="date")])
    result = await result_of(tool, {"count": "3", "day": "2026-01-02"})
    assert text_of(result) == repr({"count": 3, "day": date(2026, 1, 2)})
    assert "`$.count`" in await error_of(tool, {"count": 6, "day": "2026-01-02"})


async def test_a_wrapper_may_change_the_return_type():
    def inner() -> dict:
        return {"a": 1}

    @functools.wraps(inner)
    def tool():
        return str(inner())

    tool.__signature__ = inspect.signature(inner).replace(return_annotation=str)
    assert "outputSchema" not in await entry_of(tool)
    assert text_of(await result_of(tool)) == "{'a': 1}"


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        (time, "10:30", time(10, 30)),
        (time, "10:30:15", time(10, 30, 15)),
        (time | str, "10:30:00.5+00:00", time(10, 30, 0, 500_000, tzinfo=UTC)),
        (time | str, "10:30.5", "10:30.5"),
        (time, "10:30+00:00", time(10, 30, tzinfo=UTC)),
        (datetime, "2026-01-02 10:30", datetime(2026, 1, 2, 10, 30)),
        (datetime | None, "2026-01-02T10:30Z", datetime(2026, 1, 2, 10, 30, tzinfo=UTC)),
    ],
)
async def test_a_time_needs_no_seconds(hint, text, expected):
    assert await read_as(list[hint], [text]) == [expected]


async def test_a_time_without_seconds_keeps_its_constraints():
    assert "timezone" in await refusal_of(Annotated[datetime, Meta(tz=True)], "2026-01-02T10:30")


@pytest.mark.parametrize("hint", [Decimal, Decimal | None, Decimal | int])
@pytest.mark.parametrize("text", ["NaN", "sNaN", "-inf", "INFINITY"])
async def test_a_decimal_is_finite(hint, text):
    assert "`$.value[1]`" in await refusal_of(list[hint], ["1.50", text])
    assert await read_as(list[hint], ["1.50", 2]) == [Decimal("1.50"), 2]
