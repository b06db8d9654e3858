"""Types that msgspec doesn't know: pydantic's, paths, streams, and stand-ins of our own."""

import os
from collections.abc import Callable
from functools import lru_cache
from inspect import isabstract
from typing import Any

from ..wire.encoding import dumps
from ..wire.messages import JSON
from ..wire.streams import Stream
from .validation import location


class Foreign(type):
    """A class that stands in for a type, and that msgspec hands to the two hooks below."""

    schema: Callable[[bool], JSON]
    read: Callable[[Any], Any]
    # The type, if pydantic reads and writes it.
    pydantic_hint: Any = None

    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec asks this of whatever `read` returned.


def stand_in(schema: Callable[[bool], JSON], read: Callable[[Any], Any]) -> Foreign:
    """`schema` takes whether the value is output. `read` raises ValueError."""
    foreign = Foreign("Foreign", (), {})
    foreign.schema, foreign.read = schema, read
    return foreign


def belongs_to_pydantic(hint: Any) -> bool:
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    its_alias = getattr(hint, "__module__", None) == "pydantic.types" and hasattr(hint, "__value__")
    return its_alias or any(hasattr(hint, mark) for mark in marks)


def through_pydantic(hint: Any) -> Foreign:
    import pydantic

    def schema(output: bool) -> JSON:
        try:
            return dict(adapter.json_schema(mode="serialization" if output else "validation"))
        except pydantic.PydanticUserError as error:
            raise TypeError(error.message) from error

    def read(value: Any) -> Any:
        try:
            return adapter.validate_json(dumps(value))
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ValueError(f"{first['msg']}{location(first['loc'])}") from error

    try:
        adapter: Any = pydantic.TypeAdapter(hint)
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from error
    foreign = stand_in(schema, read)
    foreign.pydantic_hint = hint
    return foreign


@lru_cache(maxsize=1024)
def _for_class(cls: type) -> Foreign:
    if belongs_to_pydantic(cls):
        return through_pydantic(cls)
    if cls is object:
        return stand_in(lambda output: {}, lambda value: value)
    if isinstance(cls, type) and issubclass(cls, (os.PathLike, Stream)) and not isabstract(cls):
        return stand_in(lambda output: {"type": "string"}, lambda value: _from_string(cls, value))
    raise TypeError(f"the type {getattr(cls, '__name__', cls)} has no JSON Schema")


def _from_string(cls: type, value: Any) -> Any:
    if not isinstance(value, str):
        raise ValueError(f"Expected `str`, got `{type(value).__name__}`")
    return cls(value)


def foreign_for(cls: type) -> Foreign:
    return cls if isinstance(cls, Foreign) else _for_class(cls)


def read_foreign(cls: type, value: Any) -> Any:
    return foreign_for(cls).read(value)
