"""Checking a value against a JSON Schema at a bounded cost, with nothing fetched."""

import re
import time
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from ..wire.encoding import dumps
from ..wire.messages import JSON
from .conversions import converted
from .patterns import for_matcher
from .portable import NULL, map_children
from .rules import Invalid, compile_rule

BACKTRACK_LIMIT = 10_000
UNIONS = ("anyOf", "oneOf")
# To fill a set or a dict may take this long, and as long again for each 100,000 items.
HASHING_SECONDS = 0.2


class Schema:
    """A schema that is published as it is. Its methods raise `Invalid`."""

    def __init__(self, schema: JSON, formats: bool | None) -> None:
        self.published, self._formats = schema, formats
        self.accepts = self._compile(schema).is_valid
        self.rule = compile_rule(schema)

    def _compile(self, schema: JSON, *, for_text: bool = False) -> Any:
        import jsonschema_rs as library

        patterns = library.FancyRegexOptions(backtrack_limit=BACKTRACK_LIMIT)
        options: JSON = {"offline": True, "mask": "the value", "validate_formats": self._formats}
        make: Any = library.JsonTextValidator if for_text else library.validator_for
        try:
            return make(schema, pattern_options=patterns, **options)
        except (ValueError, library.ReferencingError) as error:
            cause = getattr(error, "message", error)
            raise ValueError(f"The JSON Schema is not valid: {cause}") from error

    @cached_property
    def accepts_json(self) -> Any:
        return self._compile(self.published, for_text=True).is_valid

    @cached_property
    def _explainer(self) -> Any:
        return self._compile(_with_silent_unions(self.published))

    def check(self, value: Any) -> Any:
        if self.accepts(value):
            return value
        problem, path = "the value fits none of its alternatives, or more than one", ()
        try:
            self._explainer.validate(value)
        except ValueError as error:
            path = getattr(error, "instance_path", ())
            if getattr(error, "schema_path", ["else"])[-1:] != ["else"]:
                problem = error.message  # type: ignore[attr-defined]
        raise Invalid(problem, path)

    def read(self, value: Any) -> Any:
        return self.check(converted(self.rule, value))


def _with_silent_unions(schema: JSON) -> JSON:
    """A union's error holds all the errors of all its members. That of an `if` holds none."""
    schema = map_children(schema, _with_silent_unions)
    if "$ref" in schema:
        schema["$ref"] = re.sub(r"/(any|one)Of/(?=\d)", r"/if\g<0>", schema["$ref"])
    unions = {keyword: schema.pop(keyword) for keyword in UNIONS if keyword in schema}
    if len(options := unions.get("anyOf", ())) == 2 and options[1] == NULL:
        return schema | {"if": NULL, "then": True, "else": options[0]}
    return schema | {"if": unions, "then": True, "else": False} if unions else schema


def compile_schema(schema: JSON, *, formats: bool | None = None) -> Schema:
    # Keyed by content, since a list function makes its tools anew for every request.
    return _compile(dumps(schema), formats)


@lru_cache(maxsize=1024)
def _compile(encoded: bytes, formats: bool | None) -> Schema:
    return Schema(msgspec.json.decode(encoded), formats)


def pattern_check(pattern: re.Pattern[str]) -> Any:
    """In place of `re`, where a near miss can take exponential time."""

    def check(text: str) -> str:
        if not accepts(text):
            raise Invalid(f"Expected `str` matching regex {pattern.pattern!r}")
        return text

    try:
        accepts = compile_schema({"pattern": for_matcher(pattern)}).accepts
    except ValueError as error:
        raise TypeError(f"{pattern.pattern!r} can't be matched in bounded time") from error
    return check


def filled(container: Any, items: list[Any]) -> Any:
    """A set or a dict with these items. Numbers can be chosen so that their hashes collide."""
    deadline = time.thread_time() + HASHING_SECONDS * (1 + len(items) / 100_000)
    for start in range(0, len(items), 256):
        container.update(items[start : start + 256])
        if time.thread_time() > deadline:
            raise Invalid("Too many of the items have the same hash")
    return container
