"""Checking a value against a JSON Schema, with bounded patterns and nothing fetched."""

from functools import lru_cache
from typing import Any

import msgspec

from ..wire.encoding import dumps
from ..wire.messages import JSON
from .coercion import compile_rule

BACKTRACK_LIMIT = 10_000


class Schema:
    """A schema that is published as it is. Its methods raise ValueError."""

    def __init__(self, schema: JSON) -> None:
        import jsonschema_rs

        self.schema = self.published = schema
        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                offline=True,
                mask="the value",
                pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=BACKTRACK_LIMIT),
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = getattr(error, "message", error)
            raise ValueError(f"The JSON Schema is not valid: {cause}") from error
        self.rule = compile_rule(schema, fill=False)

    def check(self, value: Any) -> None:
        if not self._validator.is_valid(value):
            error = next(iter(self._validator.iter_errors(value)))
            raise ValueError(f"{error.message[:500]}{location(error.instance_path)}")

    def check_json(self, encoded: bytes) -> None:
        self.check(msgspec.json.decode(encoded))

    def read(self, value: Any) -> Any:
        value = self.rule.apply(value)
        self.check(value)
        return value


def compile_schema(schema: JSON) -> Schema:
    # Keyed by content, since a list function makes its tools anew for every request.
    return _compile(dumps(schema))


@lru_cache(maxsize=1024)
def _compile(encoded: bytes) -> Schema:
    return Schema(msgspec.json.decode(encoded))


def location(path: Any) -> str:
    """A place in a value, written as msgspec writes it."""
    steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return f" - at `${steps}`" if steps else ""


def join_locations(message: str) -> str:
    """Each reader on the way out has added its own part of the place."""
    problem, *places = message.split(" - at `$")
    steps = "".join(place.removesuffix("`") for place in reversed(places))
    return f"{problem} - at `${steps}`" if steps else problem
