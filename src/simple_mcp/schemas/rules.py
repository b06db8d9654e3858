"""A schema compiled to walk values by it, and to read them as real clients send them."""

import re
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, count, repeat
from types import NoneType
from typing import Any, NamedTuple

import msgspec

from ..wire.errors import excerpt
from ..wire.messages import JSON
from .portable import JSON_TYPES, PRIVATE, values_of

CODE = PRIVATE + "code"
# On an object: each other name that it takes, with the name that it stands for.
ALIASES = PRIVATE + "aliases"

ANY_TYPE = frozenset(JSON_TYPES)
CONTAINERS = (dict, list)
TYPES_BY_NAME = {name: {kind} for kind, name in JSON_TYPES.items()} | {"number": {int, float}}
TEXT_FORMATS = (None, "binary", "password", "path")
# How pydantic publishes a `SecretStr`.
SECRET = {"format": "password", "writeOnly": True}
INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
# Beyond this a float is no longer one exact integer.
EXACT_FLOATS = 2**53


class Code(NamedTuple):
    """What a hint adds to its schema."""

    # Checks a value whose parts are done, and gives what stands for it. A union has none.
    make: Callable[[Any], Any] | None
    # See `mirrors`.
    mirror: Any = None
    # Whether `make` does the parts too.
    whole: bool = False
    # For a result that is pydantic's to write.
    serializer: Any = None


class Invalid(ValueError):
    """What is wrong with a value. Each level adds its step to the path on the way out."""

    def __init__(self, problem: object, path: Any = (), advice: str = "") -> None:
        self.problem, self.path, self.advice = str(problem)[:500], list(path), advice

    def __str__(self) -> str:
        place = f" at `${spelled(self.path)}`" if self.path else ""
        if self.advice:
            return f"{self.problem}{place}. {self.advice}"
        return f"{self.problem} -{place}" if place else self.problem


def spelled(path: Any) -> str:
    return "".join(f"[{at}]" if type(at) is int else f".{at[:100]}" for at in path)


def unknown_field(name: str, valid: Any) -> Invalid:
    names = ", ".join(valid) or "none"
    return Invalid(f"Unknown field {excerpt(name)}", advice=f"Valid names: {names}")


class Rule:
    """One level of a schema. The methods that take a value raise `Invalid`."""

    def __init__(self, schema: JSON, root: JSON, compiled: dict[int, "Rule"], output: bool) -> None:
        compiled[id(schema)] = self

        def child(part: Any) -> Rule:
            target = _dereference(part, root)
            rule = compiled.get(id(target)) or Rule(target, root, compiled, output)
            rule.is_referenced |= target is not part
            return rule

        # Set before the children, since a recursive child reads them.
        self.schema, self.root, self.is_referenced = schema, root, False
        self.code: Code | None = schema.get(CODE)
        self.values = [schema["const"]] if "const" in schema else schema.get("enum")
        self.kinds = _declared_types(schema, self.values)
        self.is_secret = output and CODE in root and SECRET.items() <= schema.items()
        # The types whose values every walk leaves as they are.
        self.settled: frozenset[type] = frozenset()

        self.fields = {name: child(part) for name, part in schema.get("properties", {}).items()}
        self.required = frozenset(schema.get("required", ()))
        extra = None if "patternProperties" in schema else schema.get("additionalProperties")
        self.closed, self.extra = extra is False, child(extra)
        self.leading = [child(part) for part in schema.get("prefixItems", ())]
        self.items = child(schema.get("items"))
        options = () if self.fields else schema.get("anyOf") or schema.get("oneOf") or ()
        # Much text reads as base64 and every integer as a float, so those come last.
        self.options = sorted(map(child, options), key=lambda option: option._takes_much)
        if self.options:
            self.kinds &= frozenset().union(*(option.kinds for option in self.options))
        self.settled = self._settled(output)
        # The types whose parts a walk looks at.
        self.entered = self.kinds.intersection(CONTAINERS) - self.settled
        # Published as optional, though their type has no default: see `for_input`.
        nullable = (name for name, rule in self.fields.items() if rule._has_null_option)
        self.nulls = dict.fromkeys(self.required.intersection(nullable) if CODE in root else ())

    @property
    def _has_null_option(self) -> bool:
        return any(option.get("type") == "null" for option in self.schema.get("anyOf", ()))

    @property
    def _takes_much(self) -> bool:
        return "contentEncoding" in self.schema or float in self.kinds

    def _settled(self, output: bool) -> frozenset[type]:
        if self.kinds == ANY_TYPE and not (output or self.code or self.fields or self.options):
            return ANY_TYPE
        kinds = self.kinds - {*CONTAINERS, float if output else None}
        if self.code and self.code.make:
            return kinds & {self.code.mirror}
        unsettled = (option.kinds - option.settled for option in self.options)
        return frozenset() if self.values or self.is_secret else kinds.difference(*unsettled)

    def parts(self, value: Any) -> Iterator[tuple[Any, "Rule", Any]]:
        """Each key or index of a dict or list, with its rule and its item."""
        if type(value) is dict:
            rules = map(self.fields.get, value, repeat(self.extra))
            return zip(value, rules, value.values(), strict=True)
        return zip(count(), chain(self.leading, repeat(self.items)), value)

    def map(self, value: Any, visit: Callable[["Rule", Any], Any]) -> Any:
        """A copy of a dict or list, with `visit` done to each part that is not settled."""
        copy = value.copy()
        if type(copy) is list and not self.leading and self.items.settled >= set(map(type, copy)):
            return copy
        for step, rule, item in self.parts(value):
            if type(item) not in rule.settled:
                try:
                    copy[step] = visit(rule, item)
                except Invalid as error:
                    error.path.insert(0, step)
                    raise
        return copy

    def make(self, value: Any) -> Any:
        try:
            return self.code.make(value) if self.code and self.code.make else value
        except Invalid:
            raise
        except (ValueError, TypeError) as error:  # From msgspec, or a class's own `__init__`.
            raise Invalid(error) from error

    def mismatch(self, value: Any) -> Invalid:
        names = [name for kind, name in JSON_TYPES.items() if kind in self.kinds]
        given = JSON_TYPES.get(type(value), type(value).__name__)
        return Invalid(f"Expected `{' | '.join(names)}`, got `{given}`")

    def choose(self, value: Any, visit: Callable[["Rule"], Any]) -> Any:
        """Visit the options that `value` is closest to, until one takes it."""
        first = None
        for option in self.closest(value):
            try:
                return visit(option)
            except Invalid as error:
                first = first or error
        raise first or self.mismatch(value)

    def closest(self, value: Any) -> list["Rule"]:
        options = [option for option in self.options if type(value) in option.kinds]
        if not options and type(value) in (int, float):  # A Decimal takes these, though it is text.
            return [option for option in self.options if option.schema.get("format") == "decimal"]
        if len(options) < 2 or type(value) not in CONTAINERS:
            return options
        distances = [option._distance(value) for option in options]
        tied = [one for one, far in zip(options, distances, strict=True) if far == min(distances)]
        return tied[:1] if self.is_recursive else tied  # Or the tries would multiply at each level.

    @cached_property
    def is_recursive(self) -> bool:
        return bool(values_of(self.schema, "$ref"))

    def _distance(self, value: Any) -> tuple[int, int, int]:
        """How badly a dict or list fits: wrong tags, wrong names, then parts that don't fit."""
        if self.options:
            options = (option for option in self.options if type(value) in option.kinds)
            return min((option._distance(value) for option in options), default=(sys.maxsize, 0, 0))
        unlike = sum(not rule._resembles(item) for _, rule, item in self.parts(value))
        if type(value) is list:
            fits = self.schema.get("minItems", 0) <= len(value)
            return (0, not fits or len(value) > self.schema.get("maxItems", len(value)), unlike)
        tags = ((value.get(name), rule.values) for name, rule in self.fields.items())
        wrong = sum(type(tag) in (str, int) and tag not in known for tag, known in tags if known)
        aliases = self.schema.get(ALIASES, {})
        names = {aliases.get(name, name) for name in value}
        unknown = len(names - self.fields.keys()) if self.closed else 0
        return (wrong, unknown + len(self.required - names - self.nulls.keys()), unlike)

    def _resembles(self, value: Any) -> bool:
        """It stops at a reference, so that no level of a recursive value is measured again."""
        if type(value) not in CONTAINERS or type(value) not in self.kinds or self.is_referenced:
            return type(value) in self.kinds
        if self.options:
            return any(option._resembles(value) for option in self.options)
        return not any(self._distance(value))

    def apply(self, value: Any) -> Any:
        """A copy of `value` with "7" as 7, "[1]" as a list, and no null that means absent.

        Only the declared type decides. What can't be converted is left for a check to refuse.
        """
        if type(value) not in self.kinds or (type(value) is str and not self._may_spell(value)):
            value = self._convert(value)
        if type(value) not in self.entered:
            return value
        if self.options:
            return self.choose(value, lambda option: option.apply(value))
        return self.map(self.named(value) if type(value) is dict else value, Rule.apply)

    def named(self, value: JSON) -> JSON:
        """An object with each field under its own name, and without those that say nothing."""
        result: JSON = dict(self.nulls)
        aliases = self.schema.get(ALIASES, {})
        for given, item in value.items():
            name = aliases.get(given, given)
            if (rule := self.fields.get(name)) is None:
                if self.closed and given not in aliases:
                    raise unknown_field(name, self.fields)
                result[name] = item
            elif item is None:
                if NoneType in rule.kinds:
                    result.setdefault(name)
            elif item != "" or rule.takes("") or (name in self.required and name not in self.nulls):
                result[name] = value.get(name, item)  # Its own name wins over an alias.
        return result

    def _may_spell(self, text: str) -> bool:
        if self.options:
            return any(option._may_spell(text) for option in self.options)
        return text in self.values if self.values else str in self.kinds

    def takes(self, text: str) -> bool:
        """Whether `text` is good as it is, and need not be parsed as a date or the like."""
        if self.options:
            return any(option.takes(text) for option in self.options)
        return self._may_spell(text) and self.schema.get("format") in TEXT_FORMATS

    def _convert(self, value: Any) -> Any:
        if type(value) is int and self.takes(str(value)) and not self._takes_much:
            return str(value)
        converted = _parse(value) if type(value) is str else value
        if type(converted) is float and converted.is_integer() and abs(converted) <= EXACT_FLOATS:
            converted = converted if float in self.kinds else int(converted)
        return converted if type(converted) in self.kinds else value

    def build(self, value: Any) -> Any:
        """The checked Python value for what `apply` gave, by the code that the hint left."""
        if self.code and not self.code.whole:
            if self.options:
                return self.choose(value, lambda option: option.build(value))
            if type(value) not in self.kinds:
                raise self.mismatch(value)
            return self.make(self.map(value, Rule.build))
        return self.make(value)


def compile_rule(schema: JSON, *, output: bool = False) -> Rule:
    return Rule(_dereference(schema, schema), schema, {}, output)


_UNCONSTRAINED: JSON = {}


def _dereference(schema: Any, root: JSON) -> JSON:
    seen = set()
    while isinstance(schema, dict) and "$ref" in schema and id(schema) not in seen:
        seen.add(id(schema))
        start, *path = schema["$ref"].split("/")
        schema = root if start == "#" else None
        for step in path:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else _UNCONSTRAINED


def _declared_types(schema: JSON, values: list[Any] | None) -> frozenset[type]:
    names = schema.get("type")
    if names is None:
        return frozenset(map(type, values)) if values else ANY_TYPE
    names = [names] if isinstance(names, str) else names
    return frozenset().union(*(TYPES_BY_NAME[name] for name in names))


def _parse(text: str) -> Any:
    if INTEGER.fullmatch(text):
        return int(text)
    try:
        return msgspec.json.decode(text.lower() if text.isalpha() else text)
    except (ValueError, RecursionError):
        return text
