"""A type hint as a schema and a reader. Hints that msgspec would refuse or ignore are rewritten."""

import types
import typing
from collections.abc import Callable
from functools import cache, cached_property
from typing import Annotated, Any, Literal, NotRequired, Required, get_args, get_origin

import msgspec

from ..wire.encoding import plain, pydantic_writer
from ..wire.messages import JSON
from . import portable
from .coercion import Rule, compile_rule
from .fields import NO_DEFAULT, Field, build, fields_of, is_record, needs_init, unalias, written_doc
from .foreign import (
    Foreign,
    belongs_to_pydantic,
    foreign_for,
    read_foreign,
    stand_in,
    through_pydantic,
)
from .metadata import has_foreign_constraints, read_metadata
from .validation import Schema, compile_schema, join_locations

__all__ = ["UNIONS", "Field", "Shape"]

UNIONS = (typing.Union, types.UnionType)
Convert = Callable[[Any], Any]


class Shape:
    """Raises TypeError if the hint has no schema. `read` and `check_json` raise ValueError."""

    def __init__(self, hint: Any, *, output: bool = False) -> None:
        self._output = output
        # The classes being rewritten, and each mention of one from within itself.
        self._open: dict[Any, Foreign] = {}
        self._loops: list[Any] = []
        self._rewrites = 0
        # Whether converting to the type is a true and harmless check of output.
        self._native = True
        self._of_fields = isinstance(hint, dict)
        if isinstance(hint, dict):
            self.type = self._record(hint)
            self.schema = portable.inline(self._record_schema(self.type, hint))
        else:
            self.type = self._rewrite(hint)
            self.schema = portable.inline(self._schema_of(self.type))
        if not output:
            self.schema = portable.explicit(self.schema)
        self._reader: tuple[frozenset[str] | None, Schema | None, Convert] | None = None

    @cached_property
    def published(self) -> JSON:
        schema = portable.optional_by_absence(self.schema)
        return {keyword: value for keyword, value in schema.items() if keyword != "title"}

    @cached_property
    def rule(self) -> Rule:
        return compile_rule(self.schema, fill=True)

    def read(self, value: Any) -> Any:
        if self._reader is None:
            self._reader = self._flat_names(), self._pattern_guard(), _converter(self.type)
        names, guard, convert = self._reader
        if names is not None and names.issuperset(value):
            try:
                return convert(value)
            except ValueError:
                pass  # It may yet convert.
        value = self.rule.apply(value)
        if guard:
            guard.check(value)
        try:
            return convert(value)
        except ValueError as error:
            raise ValueError(join_locations(str(error))) from error

    @cached_property
    def dump(self) -> Callable[[Any], Any]:
        """Lets pydantic write a type of its own, with its aliases and computed fields."""
        hint = self.type.pydantic_hint if isinstance(self.type, Foreign) else None
        return pydantic_writer(hint) if hint else lambda value: value

    def check_json(self, encoded: bytes) -> None:
        if self._native:
            self._decode(encoded)
        else:
            self._validator.check_json(encoded)

    @cached_property
    def _decode(self) -> Convert:
        return msgspec.json.Decoder(self.type, dec_hook=read_foreign).decode

    @cached_property
    def _validator(self) -> Schema:
        return compile_schema(self.schema)

    def _flat_names(self) -> frozenset[str] | None:
        """The fields of a record that the decoder alone can judge, with no user code to run."""
        nested = portable.count_keyword(self.schema, "properties") > 1
        guarded = portable.count_keyword(self.schema, "pattern")
        if self._of_fields and self._native and not (nested or guarded or self._rewrites):
            return frozenset(self.schema["properties"])
        return None

    def _pattern_guard(self) -> Schema | None:
        """msgspec matches with `re`, where a near miss can take exponential time."""
        try:
            return self._validator if portable.count_keyword(self.schema, "pattern") else None
        except ValueError:  # A pattern in a syntax that only Python has.
            return None

    def _schema_of(self, hint: Any) -> JSON:
        def foreign_schema(cls: type) -> JSON:
            foreign = foreign_for(cls)
            self._native &= foreign.pydantic_hint is None
            # msgspec takes an empty schema for none at all.
            return foreign.schema(self._output) or {"$defs": {}}

        return msgspec.json.schema(hint, schema_hook=foreign_schema)

    def _record_schema(self, record: Any, fields: dict[str, Field]) -> JSON:
        """With the fields as they were written: msgspec sorts those of a TypedDict."""
        schema = self._schema_of(record)
        own = schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]
        own["properties"] = {name: own["properties"][name] for name in fields}
        return schema

    def _rewrite(self, hint: Any) -> Any:
        hint = unalias(hint)
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            return self._annotated(hint)
        if belongs_to_pydantic(origin or hint):
            self._rewrites += 1
            return through_pydantic(hint) if origin else foreign_for(hint)
        if is_record(origin or hint):
            return self._class(hint)
        if hasattr(hint, "_field_defaults") or hasattr(hint, "__attrs_attrs__"):
            return self._as_it_is(hint)
        if origin is None or origin is Literal or not args:
            return hint
        parts = tuple(self._rewrite(arg) for arg in args)
        others = [part for part in parts if part not in (str, ..., types.NoneType)]
        if others and all(isinstance(part, Foreign) and part.pydantic_hint for part in others):
            return through_pydantic(hint)  # One call for the whole, not one for each item.
        if origin in UNIONS:
            return self._union(parts)
        return origin[parts if len(parts) > 1 else parts[0]]

    def _as_it_is(self, cls: Any) -> Any:
        """A NamedTuple or attrs class. msgspec would pass over others' constraints in silence."""
        for hint in typing.get_type_hints(cls, include_extras=True).values():
            if has_foreign_constraints(hint):
                raise TypeError(f"{cls.__name__} takes constraints as msgspec.Meta only")
        return cls

    def _annotated(self, hint: Any) -> Any:
        base, *metadata = get_args(hint)
        base = unalias(base)
        notes, constraints = read_metadata(metadata)
        if constraints is None or (constraints and belongs_to_pydantic(base)):
            self._rewrites += 1
            return Annotated[(through_pydantic(hint), *notes)] if notes else through_pydantic(hint)
        if not all(isinstance(item, msgspec.Meta) for item in metadata):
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
            # The constraint is on the container, so msgspec must see that.
            rewritten = get_origin(hint)[tuple(map(self._rewrite, get_args(hint)))]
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
            self._native = False
            schema = {"anyOf": [self._schema_of(member) for member in members]}
            return stand_in(lambda output: schema, _best_fit(members))
        return union

    def _class(self, hint: Any) -> Any:
        """A record class, or if its fields need rewriting, a stand-in that builds it."""
        cls = get_origin(hint) or hint
        self._native &= not hasattr(cls, "__post_init__")
        if hint in self._open:
            self._loops.append(hint)
            return self._open[hint]
        # Within itself it is a reference to its record, which msgspec defines by that name.
        foreign = self._open[hint] = Foreign(cls.__name__, (), {})
        foreign.schema = lambda output: {"$ref": f"#/$defs/{cls.__name__}"}
        before = self._rewrites, len(self._loops)
        fields = fields_of(hint, self._output)
        record = self._record(fields, cls.__name__)
        del self._open[hint]
        self._rewrites += not self._output and needs_init(cls)
        self._loops = [other for other in self._loops if other != hint]
        if (self._rewrites, len(self._loops)) == before:
            return hint
        if issubclass(cls, msgspec.Struct) and cls.__struct_config__.array_like:
            raise TypeError(f"the array_like Struct {cls.__name__} takes msgspec's own hints only")
        record.__doc__ = written_doc(cls)
        schema, convert = self._record_schema(record, fields), _converter(record)

        def read(data: Any) -> Any:
            values = convert(data)
            return values if self._output else build(cls, fields, values)

        foreign.schema, foreign.read = lambda output: schema, read
        return foreign

    def _record(self, fields: dict[str, Field], name: str = "Arguments") -> Any:
        hints = {}
        for key, field in fields.items():
            hint = self._rewrite(field.hint)
            if default := _as_default(field.default):
                hint = Annotated[hint, msgspec.Meta(extra_json_schema=default)]
            hints[key] = Required[hint] if field.required else NotRequired[hint]
        return typing.TypedDict(name, hints)  # type: ignore[operator]


def _converter(hint: Any) -> Convert:
    # Inside a Struct, since `msgspec.convert` compiles any other type anew at every call.
    holder = msgspec.defstruct("Holder", [("value", hint)], array_like=True)

    def convert(value: Any) -> Any:
        try:
            held: Any = msgspec.convert([value], holder, str_keys=True, dec_hook=read_foreign)
        except msgspec.ValidationError as error:
            # A plain ValueError, since msgspec adds an outer path only to those.
            problem, _, place = str(error).rpartition("`$[0]")
            raise ValueError(f"{problem}`${place}") from error
        return held.value

    return convert


def _best_fit(members: tuple[Any, ...]) -> Callable[[Any], Any]:
    @cache  # Not before the first read: a recursive member is not yet complete.
    def alternatives() -> list[Shape]:
        return [Shape(member) for member in members]

    def read(value: Any) -> Any:
        shapes = alternatives()
        distances = [shape.rule.distance(value) for shape in shapes]
        errors = []
        for shape, distance in zip(shapes, distances, strict=True):
            try:
                # To try the others too would take exponential time on a recursive type.
                if distance == min(distances):
                    return shape.read(value)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    return read


def _as_default(default: Any) -> JSON | None:
    try:
        return None if default is NO_DEFAULT else {"default": plain(default)}
    except Exception:  # A sentinel, say: the function still applies it.
        return None
