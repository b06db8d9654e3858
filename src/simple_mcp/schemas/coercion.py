"""Reading arguments as real clients send them: "7" for 7, a list as a string, null for absent.

Only the declared type decides. What can't be converted is left for validation to refuse.
"""

import re
import sys
from functools import cached_property
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import msgspec

from ..wire.errors import excerpt
from ..wire.messages import JSON
from .portable import JSON_TYPES

ANY_TYPE = frozenset(JSON_TYPES)
TYPES_BY_NAME = {name: {kind} for kind, name in JSON_TYPES.items()} | {"number": {int, float}}
INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
# Beyond this a float is no longer one exact integer.
EXACT_FLOATS = 2**53


class UnknownField(ValueError):
    def __init__(self, name: str, valid: list[str]) -> None:
        super().__init__(name)
        self.name, self.valid, self.path = name, valid, ""

    def __str__(self) -> str:
        place = f" at `${self.path}`" if self.path else ""
        valid = ", ".join(self.valid) or "none"
        return f"Unknown field {excerpt(self.name)}{place}. Valid names: {valid}"


class Rule:
    """A schema, compiled as far as conversion needs it."""

    def __init__(self, schema: JSON, root: JSON, compiled: dict[int, "Rule"], fill: bool) -> None:
        compiled[id(schema)] = self

        def child(part: Any) -> Rule:
            part = _dereference(part, root)
            return compiled.get(id(part)) or Rule(part, root, compiled, fill)

        # Set before the children, since a recursive child reads them.
        self.values = [schema["const"]] if "const" in schema else schema.get("enum")
        self.kinds = _declared_types(schema, self.values)
        self.settled = self.kinds - {list, dict} if self.kinds != ANY_TYPE else ANY_TYPE
        self.options = [child(part) for part in schema.get("anyOf") or schema.get("oneOf") or ()]
        if self.options:
            self.kinds &= frozenset().union(*(option.kinds for option in self.options))
        if self.options or "properties" in schema:
            self.settled = self.kinds - {list, dict}
        # Where only certain strings are allowed, any other may stand for a number.
        textual = [rule for rule in self.options or [self] if str in rule.kinds]
        self.words: list[Any] | None = None
        if len(self.kinds) > 1 and textual and all(rule.values for rule in textual):
            self.words = [value for rule in textual for value in rule.values or ()]
            self.settled -= {str}
        self.fields = {name: child(part) for name, part in schema.get("properties", {}).items()}
        self.required = frozenset(schema.get("required", ()))
        extra = None if "patternProperties" in schema else schema.get("additionalProperties")
        self.closed = extra is False
        self.extra = child(extra) if isinstance(extra, dict) else None
        self.leading = [child(part) for part in schema.get("prefixItems", ())]
        self.items = child(schema["items"]) if isinstance(schema.get("items"), dict) else None
        # Published as optional, though their type has no default: see `optional_by_absence`.
        self.nulls = {
            name: None
            for name, part in schema.get("properties", {}).items()
            if fill and name in self.required and {"type": "null"} in part.get("anyOf", ())
        }

    def apply(self, value: Any) -> Any:
        """A converted copy of `value`. Raises `UnknownField`."""
        if type(value) not in self.kinds or (self.words and value not in self.words):
            value = self._convert(value)
        kind = type(value)
        if kind in self.settled:
            return value
        if self.options and not self.fields:
            return self._choose(value)
        if kind is dict:
            return self._apply_to_fields(value)
        return self._apply_to_items(value) if kind is list else value

    def prune(self, value: Any) -> bool:
        """Remove, in place, the fields that a closed object doesn't have. True if any went."""
        if type(value) in self.settled:
            return False
        if self.options and not self.fields:
            return min(self.options, key=lambda option: option.distance(value)).prune(value)
        parts: list[tuple[Rule | None, Any]] = []
        unknown = value.keys() - self.fields.keys() if self.closed and type(value) is dict else ()
        for name in unknown:
            del value[name]
        if type(value) is dict and (self.fields or self.extra):
            parts = [(self.fields.get(name, self.extra), item) for name, item in value.items()]
        elif type(value) in (list, tuple) and (
            self.leading or not self._has_nothing_to_prune(value)
        ):
            parts = list(zip(chain(self.leading, repeat(self.items)), value, strict=False))
        return bool([part for rule, part in parts if rule and rule.prune(part)] or unknown)

    def _has_nothing_to_prune(self, values: Any) -> bool:
        """For a list of scalars or flat records, that shows without a loop in Python."""
        item, kinds = self.items, set(map(type, values))
        if item is None or kinds <= item.settled:
            return True
        return kinds == {dict} and item.is_flat and set().union(*values) <= item.fields.keys()

    @cached_property
    def is_flat(self) -> bool:
        return all(rule.kinds <= rule.settled for rule in self.fields.values())

    def _convert(self, value: Any) -> Any:
        converted = _parse(value) if type(value) is str else value
        if type(converted) is float and converted.is_integer() and abs(converted) <= EXACT_FLOATS:
            converted = converted if float in self.kinds else int(converted)
        return converted if type(converted) in self.kinds else value

    def _choose(self, value: Any) -> Any:
        options = [option for option in self.options if type(value) in option.kinds]
        if len(options) > 1:
            options.sort(key=lambda option: option.distance(value))
        return options[0].apply(value) if options else value

    def distance(self, value: Any) -> tuple[int, int, int]:
        """How badly a value fits: wrong tags, unknown and missing fields, then parts to convert."""
        if type(value) not in self.kinds:
            return (sys.maxsize, 0, 0)
        if self.options and not self.fields:
            return min(option.distance(value) for option in self.options)
        if type(value) is list and self.items:
            return (0, 0, sum(type(item) not in self.items.kinds for item in value))
        if type(value) is not dict:
            return (0, 0, 0)
        tags = ((value.get(name), rule.values) for name, rule in self.fields.items())
        wrong = sum(tag is not None and tag not in values for tag, values in tags if values)
        unknown = len(value.keys() - self.fields.keys()) if self.closed else 0
        missing = len(self.required - value.keys() - self.nulls.keys())
        parts = ((self.fields.get(name, self.extra), item) for name, item in value.items())
        unlike = sum(type(item) not in rule.kinds for rule, item in parts if rule)
        return (wrong, unknown + missing, unlike)

    def _apply_to_fields(self, value: JSON) -> JSON:
        result: JSON = {**self.nulls, **value}
        for name, item in value.items():
            rule = self.fields.get(name, self.extra)
            if rule is None:
                if self.closed:
                    raise UnknownField(name, list(self.fields))
            elif type(item) in rule.settled:
                continue
            elif item is None and name in self.fields:
                del result[name]
            else:
                try:
                    result[name] = rule.apply(item)
                except UnknownField as unknown:
                    unknown.path = f".{name[:100]}{unknown.path}"
                    raise
        return result

    def all_settled(self, values: list[Any]) -> bool:
        """Whether no value needs work. Records are judged a column at a time, which runs in C."""
        kinds = set(map(type, values))
        if kinds != {dict} or not self.fields:
            return kinds <= self.settled
        names = values[0].keys()
        if not self.nulls.keys() <= names <= self.fields.keys() or len(set(map(len, values))) > 1:
            return False
        try:
            return all(
                set(map(type, map(itemgetter(name), values))) <= self.fields[name].settled
                for name in names
            )
        except KeyError:
            return False

    def _apply_to_items(self, value: list[Any]) -> list[Any]:
        head = [rule.apply(item) for rule, item in zip(self.leading, value, strict=False)]
        rest = value[len(head) :]
        if self.items is None or self.items.all_settled(rest):
            return head + rest
        try:
            for item in rest:
                head.append(self.items.apply(item))
        except UnknownField as unknown:
            unknown.path = f"[{len(head)}]{unknown.path}"
            raise
        return head


def compile_rule(schema: JSON, *, fill: bool) -> Rule:
    """With `fill`, a required field that allows null gets it when it is absent."""
    return Rule(_dereference(schema, schema), schema, {}, fill)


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
