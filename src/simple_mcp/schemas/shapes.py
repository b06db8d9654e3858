"""A type hint as a schema and a reader. Hints that msgspec would refuse or ignore are rewritten."""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, get_args, get_origin

import msgspec

from ..wire.encoding import plain
from ..wire.messages import JSON
from . import portable
from .coercion import Rule, compile_rule
from .foreign import (
    Foreign,
    belongs_to_pydantic,
    foreign_for,
    read_foreign,
    stand_in,
    through_pydantic,
)
from .metadata import read_metadata
from .validation import Schema, compile_schema

UNIONS = (typing.Union, types.UnionType)
Decode = Callable[[bytes], Any]
NO_DEFAULT: Any = dataclasses.MISSING


class Field(NamedTuple):
    hint: Any
    required: bool
    default: Any = NO_DEFAULT


class Shape:
    """Raises TypeError if the hint has no schema. `read` and `check` raise ValueError."""

    def __init__(self, hint: Any, *, output: bool = False) -> None:
        self._output = output
        self._inside: set[type] = set()
        self._rewrites = 0
        # Whether converting to the type is a true and harmless check of output.
        self._native = True
        self.type = self._record(hint) if isinstance(hint, dict) else self._rewrite(hint)
        self.schema = self._schema_of(self.type)
        if not output:
            self.schema = portable.explicit(self.schema)
        self._reader: tuple[Rule, Schema | None, Decode] | None = None

    @cached_property
    def published(self) -> JSON:
        schema = portable.optional_by_absence(self.schema)
        return {keyword: value for keyword, value in schema.items() if keyword != "title"}

    @cached_property
    def rule(self) -> Rule:
        return compile_rule(self.schema, fill=True)

    def read(self, value: Any) -> Any:
        if self._reader is None:
            self._reader = self.rule, self._pattern_guard(), _decoder(self.type)
        rule, guard, decode = self._reader
        value = rule.apply(value)
        if guard:
            guard.check(value)
        return decode(msgspec.json.encode(value))

    def dump(self, value: Any) -> Any:
        """Let pydantic write a type of its own, with its aliases and computed fields."""
        if isinstance(self.type, Foreign) and self.type.adapter:
            return self.type.adapter.dump_python(value, mode="json", by_alias=True, warnings=False)
        return value

    def check(self, data: Any, encoded: bytes) -> None:
        if self._native:
            self._decode(encoded)
        else:
            self._validator.check(data)

    @cached_property
    def _decode(self) -> Decode:
        return _decoder(self.type)

    @cached_property
    def _validator(self) -> Schema:
        return compile_schema(self.schema)

    def _pattern_guard(self) -> Schema | None:
        """msgspec matches with `re`, where a near miss can take exponential time."""
        try:
            return self._validator if portable.count_keyword(self.schema, "pattern") else None
        except ValueError:  # A pattern in a syntax that only Python has.
            return None

    def _schema_of(self, hint: Any) -> JSON:
        def foreign_schema(cls: type) -> JSON:
            self._native = False
            # msgspec takes an empty schema for none at all.
            return foreign_for(cls).schema(self._output) or {"$defs": {}}

        return portable.inline(msgspec.json.schema(hint, schema_hook=foreign_schema))

    def _rewrite(self, hint: Any) -> Any:
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            return self._annotated(hint)
        if origin is None and belongs_to_pydantic(hint):
            return foreign_for(hint)
        if dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__"):
            return hint if origin else self._class(hint)
        if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
            return self._class(hint)
        if origin is None or origin is Literal or not args:
            return hint
        parts = tuple(self._rewrite(arg) for arg in args)
        others = [part for part in parts if part not in (str, ..., types.NoneType)]
        if others and all(isinstance(part, Foreign) and part.adapter for part in others):
            return through_pydantic(hint)  # One call for the whole, not one for each item.
        return self._union(parts) if origin in UNIONS else origin[parts]

    def _annotated(self, hint: Any) -> Any:
        base, *metadata = get_args(hint)
        notes, constraints = read_metadata(metadata)
        if constraints is None or (constraints and belongs_to_pydantic(base)):
            self._rewrites += 1
            return Annotated[(through_pydantic(hint), *notes)] if notes else through_pydantic(hint)
        if not all(isinstance(item, (msgspec.Meta, str)) for item in metadata):
            self._rewrites += 1
        members = get_args(base) if get_origin(base) in UNIONS else (base,)
        try:
            rewritten = self._union(tuple(self._constrain(one, constraints) for one in members))
        except TypeError:  # A constraint that msgspec lacks for this type, as on a date.
            if any(isinstance(item, msgspec.Meta) for item in metadata):
                raise
            rewritten = through_pydantic(hint)
        return Annotated[(rewritten, *notes)] if notes else rewritten

    def _constrain(self, hint: Any, constraints: list[msgspec.Meta]) -> Any:
        if hint is types.NoneType or not constraints:
            return self._rewrite(hint)
        rewritten = self._rewrite(hint)
        if isinstance(rewritten, Foreign) and get_origin(hint) in (list, set, tuple, dict):
            rewritten = hint  # The constraint is on the container, so msgspec must see that.
        constrained = Annotated[(rewritten, *constraints)]  # type: ignore[valid-type]
        msgspec.json.Decoder(constrained)
        return constrained

    def _union(self, members: tuple[Any, ...]) -> Any:
        union = typing.Union[members]  # type: ignore[valid-type]  # noqa: UP007
        try:
            msgspec.json.Decoder(union)
        except TypeError:
            if len(members) == 1:
                raise
            self._rewrites += 1
            return _first_that_fits([Shape(member, output=self._output) for member in members])
        return union

    def _class(self, cls: Any) -> Any:
        """A record class, or if its fields need rewriting, a stand-in that builds it."""
        self._native &= not hasattr(cls, "__post_init__")
        if cls in self._inside or getattr(cls, "__parameters__", None):
            return cls
        self._inside.add(cls)
        before = self._rewrites
        record = self._record(_fields_of(cls, self._output), cls.__name__)
        self._inside.remove(cls)
        if self._rewrites == before:
            return cls
        if issubclass(cls, msgspec.Struct):
            msgspec.json.Decoder(cls)
            raise TypeError(f"the Struct {cls.__name__} takes constraints as msgspec.Meta only")
        schema = self._schema_of(record)
        decode = _decoder(record)
        build = _nested(lambda data: cls(**decode(msgspec.json.encode(data))))
        return stand_in(lambda output: schema, build)

    def _record(self, fields: dict[str, Field], name: str = "Arguments") -> Any:
        hints = {}
        for key, field in fields.items():
            hint = self._rewrite(field.hint)
            if default := _as_default(field.default):
                hint = Annotated[hint, msgspec.Meta(extra_json_schema=default)]
            hints[key] = Required[hint] if field.required else NotRequired[hint]
        return typing.TypedDict(name, hints)  # type: ignore[operator]


def _decoder(hint: Any) -> Decode:
    # Through JSON, since a decoder compiles its type once and `msgspec.convert` at every call.
    return msgspec.json.Decoder(hint, dec_hook=read_foreign).decode


def _nested(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def located(value: Any) -> Any:
        try:
            return read(value)
        except msgspec.ValidationError as error:  # msgspec adds the outer path only to others.
            raise ValueError(str(error)) from error

    return located


def _first_that_fits(shapes: list[Shape]) -> Foreign:
    def read(value: Any) -> Any:
        errors = []
        for shape in sorted(shapes, key=lambda shape: shape.rule.distance(value)):
            try:
                return shape.read(value)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    return stand_in(lambda output: {"anyOf": [shape.schema for shape in shapes]}, _nested(read))


def _fields_of(cls: Any, output: bool) -> dict[str, Field]:
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if dataclasses.is_dataclass(cls):
        return {
            field.name: Field(
                hints[field.name],
                field.default is NO_DEFAULT and field.default_factory is NO_DEFAULT,
                field.default,
            )
            for field in dataclasses.fields(cls)
            if field.init or output
        }
    fields = {}
    for name, hint in hints.items():
        required = name in getattr(cls, "__required_keys__", ())
        if get_origin(hint) in (Required, NotRequired):
            required, hint = get_origin(hint) is Required, get_args(hint)[0]
        if get_origin(hint) is not typing.ClassVar:
            fields[name] = Field(hint, required)
    return fields


def _as_default(default: Any) -> JSON | None:
    try:
        return None if default is NO_DEFAULT else {"default": plain(default)}
    except Exception:  # A sentinel, say: the function still applies it.
        return None
