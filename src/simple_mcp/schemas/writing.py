"""Writing a result: checked against its schema, pruned to it, and encoded, with nothing changed."""

import dataclasses
import enum
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, MappingView
from contextlib import suppress
from contextvars import copy_context
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import chain, compress, repeat
from operator import is_
from typing import Any
from uuid import UUID

import msgspec

from ..wire.encoding import HoldsStreams, dumps, plain, plain_with_size, simplify
from ..wire.errors import ToolError
from ..wire.flows import Flow, places_of_streams
from ..wire.foreign import error_if_expired
from ..wire.messages import JSON
from ..wire.models import SAME_KEYS, is_model_class
from ..wire.rows import Rows
from ..wire.streams import Stream, Text
from . import portable
from .batching import rule_of_rows
from .fields import is_record
from .hints import Walk
from .rules import ALIASES, ANY_TYPE, CODE, CONTAINERS, EXACT_FLOATS, Invalid, Rule, compile_rule
from .validation import Schema, compile_schema

# What msgspec writes as strings.
SPELLED = (datetime, date, time, timedelta, UUID, Decimal, bytes, bytearray, memoryview)
# In MessagePack every NaN and infinity starts so, and little else does.
NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
MISMATCH = "The result doesn't match the output schema: "
ROOT_KEYWORDS = ("$schema", "$defs", "definitions")
TYPING_KEYWORDS = ("type", "enum", "const", "anyOf", "oneOf", "$ref")


class Unsendable(Invalid):
    """No schema would help: JSON can't carry it."""


class Writer:
    """For the values at one place in a schema. Native shortcuts come first, and then the walk."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._schema = {key: rule.root[key] for key in ROOT_KEYWORDS if key in rule.root}
        self._schema |= rule.schema
        self._mirror: Any = rule.code and rule.code.mirror
        self._serializer: Any = rule.code and rule.code.serializer
        parts = list(portable.subschemas(self._schema))
        # Whether it has room for values of any type, which no check of it looks into.
        is_open = any(map(_is_open, parts))
        is_fixed = not (is_open or any(one.get("additionalProperties") for one in parts))
        self._shortcuts: list[Callable[[Any], bytes | None]]
        self._shortcuts = [self._as_fixed_data if is_fixed else self._as_free_data]
        if self._serializer:
            self._shortcuts = [self._as_free_data if is_open else self._by_pydantic]
        elif any(map(_needs_walk, parts)):
            self._shortcuts = []
        elif self._mirror and not is_open:
            # In a Struct, since `msgspec.convert` compiles any other type anew at every call.
            self._holder = msgspec.defstruct("Holder", [("value", self._mirror)], array_like=True)
            self._shortcuts.insert(0, self._by_mirror)

    def write(self, value: Any, start: int = 0, path: tuple[Any, ...] = ()) -> Any:
        """The JSON as bytes, or if there are streams, plain data around them. Raises ToolError.

        An error counts a list's items from `start`, and names its place from `path` on.
        """
        if encoded := self.by_shortcut(value):
            return encoded
        try:
            data = _walk(self._rule, value, shortcuts=False)
            if self._rule.schema and not self._rule.code:
                self._validator.check(_without_streams(data))
            with suppress(HoldsStreams):
                return dumps(data)
            return self._with_rows_checked(data)
        except RecursionError:
            raise ToolError("Cannot send a value that holds itself, or is too deep") from None
        except Invalid as error:
            if start and error.path:
                error.path[0] += start
            error.path[:0] = path
            raise ToolError(f"{'' if type(error) is Unsendable else MISMATCH}{error}") from None

    def by_shortcut(self, value: Any) -> bytes | None:
        for shortcut in self._shortcuts:
            try:
                if encoded := shortcut(value):
                    return encoded
            except Exception:
                pass  # The walk will see to it, or say what is wrong and where.
        return None

    def write_batch(self, path: tuple[Any, ...], rows: list[Any], start: int) -> bytes:
        if type(encoded := self.write(rows, start, path)) is not bytes:
            raise HoldsStreams
        return dumps(msgspec.Raw(encoded))

    def _with_rows_checked(self, data: Any) -> Any:
        for place in places_of_streams(top := [data]):
            if isinstance(place.stream, Rows):
                path = place.path[1:]
                try:
                    place.put(_checked(place.stream, rule_of_rows(self._rule, data, path), path))
                except Invalid as error:
                    error.path[:0] = path
                    raise
        return top[0]

    @cached_property
    def _validator(self) -> Schema:
        if CODE not in self._rule.root:
            return compile_schema(self._schema)
        schema = _with_all_fields(self._schema) if self._serializer else self._schema
        return compile_schema(portable.for_output(portable.public(schema)), formats=True)

    def _by_mirror(self, value: Any) -> bytes:
        held: Any = msgspec.convert([value], self._holder, from_attributes=True)
        return msgspec.json.encode(held.value)

    def _by_pydantic(self, value: Any) -> bytes | None:
        encoded: bytes = self._serializer.quick_json(value)
        return encoded if self._validator.accepts_json(encoded) else None

    def _as_fixed_data(self, value: Any) -> bytes | None:
        return self._pruned(plain(value))

    def _as_free_data(self, value: Any) -> bytes | None:
        """The schema leaves some keys or types to the value, so msgspec may change it unseen."""
        given = self._serializer.quick_data(value) if self._serializer else value
        data, size = plain_with_size(given)
        if len(encoded := msgspec.json.encode(data)) != size:  # Two keys have become one.
            return None
        # msgspec takes pydantic's dataclasses for plain ones, and would send their excluded fields.
        if "pydantic.dataclasses" in sys.modules and _holds_model([value]):
            return None
        # The encoder writes NaN as null.
        suspect = b"null" in encoded and NON_FINITE.search(msgspec.msgpack.encode(data))
        if suspect and msgspec.json.decode(encoded) != data:
            return None
        return self._pruned(data, encoded) if self._rule.schema else encoded

    def _pruned(self, data: Any, encoded: bytes = b"") -> bytes | None:
        if self._mirror:
            return msgspec.json.encode(msgspec.convert(data, self._mirror))
        return (encoded or msgspec.json.encode(data)) if self._validator.accepts(data) else None


def _with_all_fields(schema: JSON) -> JSON:
    """A model sends each of its fields. If one is missing, only the walk can tell why."""
    schema = portable.map_children(schema, _with_all_fields)
    return schema | {"required": [*schema.get("properties", ())]} if ALIASES in schema else schema


def _is_open(schema: JSON) -> bool:
    any_values = schema.get("type") == "object" and schema.get("additionalProperties", True) is True
    return any_values or schema.keys().isdisjoint(TYPING_KEYWORDS)


def _needs_walk(schema: JSON) -> bool:
    """Only the walk calls pydantic for a part of a value, or matches a hint's pattern."""
    return CODE in schema and bool(schema[CODE].serializer or "pattern" in schema)


def _holds_model(values: list[Any]) -> bool:
    """It looks at a whole level of the value at a time, which runs in C."""
    parts: list[Any] = []
    for kind in set(map(type, values)) - (ANY_TYPE - {dict, list}):
        alike = compress(values, map(is_, map(type, values), repeat(kind)))
        if issubclass(kind, Mapping):
            parts += chain.from_iterable(map(kind.values, alike))
        elif issubclass(kind, (list, tuple, set, frozenset, deque, MappingView)):
            parts += chain.from_iterable(alike)
        elif issubclass(kind, msgspec.Struct):
            parts += chain.from_iterable(map(msgspec.structs.astuple, alike))
        elif names := _field_names(kind):
            if is_model_class(kind):
                return True
            parts += [getattr(one, name, None) for one in alike for name in names]
    return bool(parts) and _holds_model(parts)


def _field_names(kind: type) -> list[str]:
    """Those that msgspec would send of a dataclass or an attrs class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return [field.name for field in getattr(kind, "__attrs_attrs__", ()) if field.name[0] != "_"]


def _walk(rule: Rule, value: Any, shortcuts: bool = True) -> Any:
    if isinstance(value, Stream):
        return _as_if_empty(rule, value)
    if rule.code and rule.code.serializer:
        if shortcuts and (encoded := _writer_at(rule).by_shortcut(value)):
            return msgspec.json.decode(encoded)
        try:
            data = _walk(UNTYPED_RULE, rule.code.serializer.to_data(value, strict=True))
        except Invalid:
            raise
        except ValueError:  # Only what is of the type is pruned by pydantic itself.
            data = _walk_parts(rule, rule.code.serializer.to_data(value))
        rule.make(_without_streams(data))
        return data
    data = _walk_parts(rule, value)
    return data if isinstance(data, Stream) else rule.make(data)


def _walk_parts(rule: Rule, value: Any) -> Any:
    try:
        data = _opened(value, rule.kinds)
    except ToolError as error:
        raise Unsendable(error.message) from None
    if isinstance(data, Stream):
        return _as_if_empty(rule, data)
    if rule.options:
        return rule.choose(data, lambda option: _walk(option, value))
    if rule.is_secret:  # Not in its model, as in a database's row, so pydantic hasn't masked it.
        return data and "**********"
    if rule.code and not rule.code.whole and type(data) not in rule.kinds:
        raise rule.mismatch(data)
    if type(data) is dict and (aliases := rule.schema.get(ALIASES)):
        renamed = {to: data[name] for name, to in aliases.items() if to and name in data}
        data = renamed | {name: item for name, item in data.items() if name not in aliases}
    if type(data) is dict and rule.closed and CODE in rule.root:
        data = {name: item for name, item in data.items() if name in rule.fields}
    return rule.map(data, _walk) if type(data) in CONTAINERS else data


def _opened(value: Any, wanted: frozenset[type]) -> Any:
    """`value` as a stream or one of JSON's types. Its parts are left as they are."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        raise ToolError(f"The result holds {value}: JSON has no NaN or infinity")
    if kind is dict and not set(map(type, value)) <= {str}:
        if len(keys := plain(dict.fromkeys(value))) < len(value):
            raise ToolError(SAME_KEYS)
        return dict(zip(keys, value.values(), strict=True))
    # A frame makes floats of integers if one is missing, and SQL sums them as a Decimal.
    only_int = kind in (float, Decimal) and wanted & {int, float, str} == {int}
    is_exact = only_int and math.isfinite(value) and (kind is Decimal or abs(value) <= EXACT_FLOATS)
    if is_exact and value == int(value):
        return int(value)
    if kind in ANY_TYPE or isinstance(value, Stream):
        return value
    if kind is Decimal and float in wanted and str not in wanted:
        return _opened(float(value), wanted)
    if isinstance(value, tuple) and hasattr(value, "_asdict") and list not in wanted:
        return value._asdict()
    return _opened(_simpler(value), wanted)


def _simpler(value: Any) -> Any:
    if is_model_class(type(value)):
        return simplify(value)
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    config = getattr(value, "__struct_config__", None)
    if config and not (config.array_like or config.omit_defaults):
        names, items = value.__struct_encode_fields__, msgspec.structs.astuple(value)
        pairs = [(config.tag_field, config.tag)] if config.tag is not None else []
        pairs += zip(names, items, strict=True)
    elif names := _field_names(type(value)):
        if error := error_if_expired(value, names):
            raise error
        pairs = [(name, getattr(value, name, msgspec.UNSET)) for name in names]
    else:
        native = is_record(type(value)) or isinstance(value, (enum.Enum, UUID))
        return plain(value) if native or type(value) in SPELLED else simplify(value)
    return {name: item for name, item in pairs if item is not msgspec.UNSET}


def _as_if_empty(rule: Rule, stream: Stream) -> Stream:
    _walk(rule, _without_streams(stream))
    return stream


def _checked(given: Rows[Any], rule: Rule, path: tuple[Any, ...]) -> Rows[Any]:
    if given.is_checked and not rule.schema:
        return given
    # A copy, since calls may share rows that are in memory.
    rows = Rows(given) if given.is_checked else given.over(given.source)
    # In this context, which has the server's `encode=`.
    context, write = copy_context(), _writer_at(rule).write_batch
    rows.write = lambda *batch: context.run(write, path, *batch)
    return rows


def _without_streams(data: Any) -> Any:
    return msgspec.to_builtins(data, enc_hook=lambda stream: [] if isinstance(stream, Rows) else "")


_writer_at = lru_cache(maxsize=1024)(Writer)
UNTYPED_RULE = compile_rule({}, output=True)
UNTYPED = Writer(UNTYPED_RULE)


def writer_for(declared: Any) -> tuple[JSON, Writer]:
    """The schema to publish for a hint or a written schema, and its writer."""
    if isinstance(declared, Schema):
        return declared.published, Writer(compile_rule(declared.published, output=True))
    walk = Walk(output=True)
    schema = walk.complete(walk.schema(declared))
    writer = Writer(compile_rule(portable.explicit(schema), output=True))
    return portable.for_output(portable.public(schema)), writer


def json_text(value: Any) -> str | Text:
    """A value of any type as JSON text."""
    return as_text(UNTYPED.write(value))


def as_text(written: Any) -> str | Text:
    return written.decode() if type(written) is bytes else Text(Flow(written))
