"""Rewriting the type hints that msgspec would refuse or ignore into ones that it can read."""

import math
import types
import typing
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Required, get_args, get_origin

import msgspec

from ..wire.encoding import plain
from ..wire.messages import JSON
from . import portable
from .coercion import Rule, compile_rule
from .fields import (
    NO_DEFAULT,
    UNIONS,
    Field,
    build,
    fields_of,
    is_record,
    needs_init,
    unalias,
    written_doc,
)
from .foreign import (
    Foreign,
    belongs_to_pydantic,
    foreign_for,
    read_foreign,
    stand_in,
    through_pydantic,
)
from .metadata import has_foreign_constraints, has_own_constraints, read_metadata

Convert = Callable[[Any], Any]


class Rewriter:
    """For one signature or return type. Raises TypeError for a hint that has no schema."""

    def __init__(self, output: bool, *, only_looking: bool = False) -> None:
        self.output = output
        self.rewrote = False
        # Whether decoding as the type is a true check of a value, and runs no code of the user's.
        self.native = True
        self._only_looking = only_looking
        self._classes: dict[Any, Any] = {}
        # The schemas that stand-ins refer to.
        self._definitions: JSON = {}

    def complete(self, schema: JSON) -> JSON:
        """A schema from this rewriter, made to stand by itself."""
        whole = portable.inline({**schema, "$defs": self._definitions | schema.get("$defs", {})})
        return whole if self.output else portable.explicit(whole)

    def schema_of(self, hint: Any) -> JSON:
        def foreign_schema(cls: type) -> JSON:
            foreign = foreign_for(cls)
            self.native &= foreign.pydantic_hint is None
            # msgspec takes an empty schema for none at all.
            return foreign.schema(self.output) or {"$defs": {}}

        return msgspec.json.schema(hint, schema_hook=foreign_schema)

    def record_schema(self, record: Any, fields: dict[str, Field]) -> JSON:
        """With the fields as they were written: msgspec sorts those of a TypedDict."""
        schema = self.schema_of(record)
        own = schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]
        own["properties"] = {name: own["properties"][name] for name in fields}
        return schema

    def rewrite(self, hint: Any) -> Any:
        hint = unalias(hint)
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            return self._annotated(hint)
        # msgspec reads these more loosely than their schemas say.
        self.native &= (origin or hint) not in (Decimal, set, frozenset)
        if belongs_to_pydantic(origin or hint):
            self.rewrote = True
            return through_pydantic(hint) if origin else foreign_for(hint)
        if is_record(origin or hint):
            return self._class(hint)
        if hasattr(hint, "_field_defaults") or hasattr(hint, "__attrs_attrs__"):
            return self._as_it_is(hint)
        if origin is None or origin is Literal or not args:
            return hint
        parts = tuple(self.rewrite(arg) for arg in args)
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
            if has_own_constraints(metadata):
                raise TypeError("pydantic would ignore the msgspec.Meta constraints of this hint")
            self.rewrote = True
            return Annotated[(through_pydantic(hint), *notes)] if notes else through_pydantic(hint)
        if not all(isinstance(item, msgspec.Meta) for item in metadata):
            self.rewrote = True
        members = get_args(base) if get_origin(base) in UNIONS else (base,)
        try:
            rewritten = self._union(tuple(self._constrain(one, constraints) for one in members))
        except TypeError:  # A constraint that msgspec lacks for this type, as on a date.
            if any(isinstance(item, msgspec.Meta) for item in metadata):
                raise
            rewritten = through_pydantic(hint)
        return Annotated[(rewritten, *notes)] if notes else rewritten

    def _constrain(self, hint: Any, constraints: list[msgspec.Meta]) -> Any:
        rewritten = self.rewrite(hint)
        if hint is types.NoneType or not constraints:
            return rewritten
        if isinstance(rewritten, Foreign) and get_origin(hint) in (list, set, tuple, dict):
            # The constraint is on the container, so msgspec must see that.
            rewritten = get_origin(hint)[tuple(map(self.rewrite, get_args(hint)))]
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
            self.rewrote = True
            self.native = False
            schema = {"anyOf": [self.schema_of(member) for member in members]}
            return stand_in(lambda output: schema, self._best_fit(members))
        return union

    def _best_fit(self, members: tuple[Any, ...]) -> Convert:
        @cache  # Not before the first read: a recursive member is not yet complete.
        def alternatives() -> list[tuple[Rule, Convert]]:
            schemas = (self.complete(self.schema_of(member)) for member in members)
            rules = (compile_rule(schema, fill=True) for schema in schemas)
            return list(zip(rules, map(converter, members), strict=True))

        def read(value: Any) -> Any:
            distances = [rule.distance(value) for rule, _ in alternatives()]
            errors = []
            for (rule, convert), distance in zip(alternatives(), distances, strict=True):
                try:
                    # To try the others too would take exponential time on a recursive type.
                    if distance == min(distances):
                        return convert(rule.apply(value))
                except ValueError as error:
                    errors.append(error)
            raise errors[0]

        return read

    def _class(self, hint: Any) -> Any:
        """A record class, or if anything in it needs rewriting, a stand-in that builds it."""
        cls = get_origin(hint) or hint
        self.native &= not hasattr(cls, "__post_init__")
        if hint not in self._classes:
            self._classes[hint] = hint
            if not self._only_looking and self._needs_stand_in(hint):
                self._stand_in_for(hint, cls)
            else:
                self.rewrote |= not self.output and needs_init(cls)
                self.record(fields_of(hint, self.output))
        return self._classes[hint]

    def _needs_stand_in(self, hint: Any) -> bool:
        look = Rewriter(self.output, only_looking=True)
        try:
            look.rewrite(hint)
        except TypeError:  # A union that msgspec refuses, further in.
            return True
        return look.rewrote

    def _stand_in_for(self, hint: Any, cls: Any) -> None:
        if issubclass(cls, msgspec.Struct) and cls.__struct_config__.array_like:
            raise TypeError(f"the array_like Struct {cls.__name__} takes msgspec's own hints only")

        def read(data: Any) -> Any:
            values = convert(data)
            return values if self.output else build(cls, fields, values)

        # It exists before its fields are rewritten, since they may mention it.
        name = f"{cls.__name__}@{len(self._classes)}"
        self._classes[hint] = stand_in(lambda output: {"$ref": f"#/$defs/{name}"}, read)
        self.rewrote = True
        fields = fields_of(hint, self.output)
        record = self.record(fields, cls.__name__)
        record.__doc__ = written_doc(cls)
        schema, convert = self.record_schema(record, fields), converter(record)
        own = schema["$defs"].pop(schema["$ref"].removeprefix("#/$defs/"))
        self._definitions[name] = {**own, "$defs": schema["$defs"]}

    def record(self, fields: dict[str, Field], name: str = "Arguments") -> Any:
        hints = {}
        for key, field in fields.items():
            hint = self.rewrite(field.hint)
            if default := _as_default(field.default):
                hint = Annotated[hint, msgspec.Meta(extra_json_schema=default)]
            hints[key] = Required[hint] if field.required else NotRequired[hint]
        return typing.TypedDict(name, hints)  # type: ignore[operator]


def converter(hint: Any) -> Convert:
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


def _as_default(default: Any) -> JSON | None:
    if default is NO_DEFAULT or (isinstance(default, float) and not math.isfinite(default)):
        return None
    try:
        return {"default": plain(default)}
    except Exception:  # A sentinel, say: the function still applies it.
        return None
