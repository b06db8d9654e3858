"""The one walk from a type hint to its schema, which holds the `Code` for each level of a value."""

import enum
import math
import os
import re
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time
from functools import partial
from inspect import cleandoc, isabstract
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec import Meta

from ..wire import foreign
from ..wire.encoding import plain
from ..wire.messages import JSON, present
from ..wire.rows import Rows
from ..wire.streams import Stream
from . import mirrors
from .fields import NO_DEFAULT, UNIONS, Field, fields_of, is_record, unalias
from .leaves import READERS
from .metadata import read_metadata
from .mirrors import CannotConstrain, constrained
from .models import belongs_to_pydantic, pydantic_schema
from .portable import PRIVATE, inline
from .rules import ALIASES, CODE, Code, Invalid, compile_rule
from .validation import filled, pattern_check

# Each kind of collection, and the class that it is read as.
COLLECTIONS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    **{frozenset: frozenset, tuple: tuple},
}
# In a result, these are lists too.
ITERABLES = (
    *(abc.Iterable, abc.Iterator, abc.Generator, Rows),
    *(abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator),
)


class Walk:
    """For one signature or return type. Raises TypeError for a hint that has no schema."""

    def __init__(self, output: bool) -> None:
        self.output = output
        # For each record class: a reference, which is there before its fields mention it.
        self._references: dict[Any, JSON] = {}
        self._definitions: JSON = {}

    def complete(self, schema: JSON) -> JSON:
        """A schema from this walk, made to stand by itself."""
        return inline({**schema, "$defs": self._definitions | schema.get("$defs", {})})

    def schema(self, hint: Any, **limits: Any) -> JSON:
        hint = NoneType if hint is None else unalias(hint)
        origin, args = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            return self._annotated(hint, limits)
        if isinstance(hint, typing.TypeVar):
            return self.schema(hint.__bound__ or Any, **limits)
        if self.output and origin in ITERABLES:
            return self.schema(list[args[0]] if args else list, **limits)  # type: ignore[valid-type]
        if _is_all_pydantic(hint, self.output) and not limits:
            return pydantic_schema(hint, self.output)
        if origin in UNIONS:
            return self._union([one for one in args if one is not msgspec.UnsetType], limits)
        if origin in COLLECTIONS:
            return self._collection(COLLECTIONS[origin], args, limits)
        if limits and (is_record(origin) or belongs_to_pydantic(origin)):
            raise CannotConstrain(f"{hint} takes no {', '.join(limits)}")
        return self._class(hint, origin) if is_record(origin) else self._leaf(hint, limits)

    def _union(self, members: list[Any], limits: JSON) -> JSON:
        options = [self.schema(one, **{} if one is NoneType else limits) for one in members]
        if len(options) == 1:
            return options[0]
        return {"anyOf": options, CODE: Code(None, mirrors.of_union(options, self.output))}

    def _annotated(self, hint: Any, outer: JSON) -> JSON:
        base, *metadata = get_args(hint)
        notes, limits = read_metadata(metadata)
        own = read_metadata([item for item in metadata if isinstance(item, Meta)])[1]
        try:
            if limits is not None:
                return {**self.schema(base, **limits | outer), **notes}
        except CannotConstrain as error:
            if own:
                raise TypeError(error) from None
        if own:
            raise TypeError("pydantic would ignore the msgspec.Meta constraints of this hint")
        if outer:
            raise CannotConstrain(f"{base} takes no {', '.join(outer)}")
        return {**pydantic_schema(hint, self.output), **notes}

    def _leaf(self, hint: Any, limits: JSON) -> JSON:
        kind = hint if isinstance(hint, type) and not limits else NoneType
        if hint in (Any, object, msgspec.Raw) and not limits:
            return {}
        if self.output and foreign.is_a(kind, foreign.FRAME):
            return self.schema(list[dict[str, Any]])
        named = issubclass(kind, (os.PathLike, Stream)) or foreign.is_a(kind, *foreign.ADDRESSES)
        if named and not isabstract(kind):
            read = partial(msgspec.convert, type=str)
            code = Code(read, str) if self.output else Code(lambda text: hint(read(text)))
            return {"type": "string", CODE: code._replace(whole=True)}
        if self.output and foreign.converter_for(kind):
            return {}
        schema = _native_schema(hint, limits)
        if issubclass(kind, enum.Flag):  # Its members combine.
            schema = {name: part for name, part in schema.items() if name != "enum"}
            schema["type"] = "integer"
        if hint in (datetime, time):  # With no offset it has no standard format, yet is no text.
            schema.setdefault("format", PRIVATE + hint.__name__)
        return {**schema, CODE: self._leaf_code(hint, limits)}

    def _leaf_code(self, hint: Any, limits: JSON) -> Code:
        pattern = limits.pop("pattern", None)
        mirror = mirrors.of_leaf(hint, limits, self.output)
        convert = partial(msgspec.convert, type=mirror)
        if not self.output and hint in READERS:
            return Code(partial(READERS[hint], constrained(hint, limits)), mirror, True)
        if pattern:
            check = pattern_check(re.compile(pattern))
            return Code(lambda value: check(convert(value)), whole=True)
        return Code((lambda value: plain(convert(value))) if self.output else convert, mirror, True)

    def _collection(self, cls: Any, args: tuple[Any, ...], limits: JSON) -> JSON:
        if cls is tuple and args and args[-1] is not ...:
            if limits:
                raise CannotConstrain("A tuple of a fixed length takes no constraints")
            return self._tuple([self.schema(arg) for arg in args], len(args), tuple)
        if cls is dict:
            return self._dict(*args or (Any, Any), limits=limits)
        items = self.schema(args[0] if args else Any)
        is_set = cls in (set, frozenset)
        finish = partial(msgspec.convert, type=constrained(list if self.output else cls, limits))

        def make(values: list[Any]) -> Any:
            if is_set and self.output and len(set(map(repr, values))) < len(values):
                raise Invalid("Expected a set, got an item twice")
            return finish(filled(set(), values) if is_set and not self.output else values)

        mirror = None if is_set else mirrors.of_generic(list, [items], limits)
        return {**_native_schema(cls, limits), "items": items, CODE: Code(make, mirror)}

    def _dict(self, key_hint: Any, value_hint: Any, *, limits: JSON) -> JSON:
        def make(values: JSON) -> Any:
            if plain_keys:
                return finish(values)
            pairs = [(key.build(key.apply(name)), value) for name, value in values.items()]
            return finish(values if self.output else filled({}, pairs))

        finish = partial(msgspec.convert, type=constrained(dict, limits))
        plain_keys, keys = key_hint in (str, Any), Walk(output=False)
        key, item = compile_rule(keys.complete(keys.schema(key_hint))), self.schema(value_hint)
        mirror = mirrors.of_generic(dict, [self.schema(str), item], limits) if plain_keys else None
        names = key.schema if key.kinds == {str} and not plain_keys else None
        parts = present(propertyNames=names, additionalProperties=item or None)
        return {**_native_schema(dict, limits), **parts, CODE: Code(make, mirror)}

    def _tuple(self, parts: list[JSON], least: int, build: Callable[[list[Any]], Any]) -> JSON:
        def make(values: list[Any]) -> Any:
            msgspec.convert(values, constrained(list, limits))
            return values if self.output else build(values)

        limits = {"min_length": least, "max_length": len(parts)}
        code = Code(make, mirrors.of_generic(tuple, parts, {}))
        return {**_native_schema(list, limits), "prefixItems": parts, CODE: code}

    def _class(self, hint: Any, cls: Any) -> JSON:
        if hint not in self._references:
            name = f"{cls.__name__}@{len(self._references)}"
            self._references[hint] = reference = {"$ref": f"#/$defs/{name}"}
            schema = self.record(fields_of(hint, self.output), cls)
            # A class with no docstring may have its signature as one.
            doc = None if (cls.__doc__ or "").startswith(f"{cls.__name__}(") else cls.__doc__
            notes = present(title=cls.__name__, description=doc and cleandoc(doc))
            self._definitions[name] = notes | schema
            self._references[hint] = {**reference, CODE: schema[CODE]}
        return self._references[hint]

    def record(self, fields: dict[str, Field], cls: Any = dict) -> JSON:
        def make(values: JSON) -> Any:
            for name in fields.keys() - values.keys():
                if fields[name].required:
                    missing = next(one for one in required if one not in values)
                    raise Invalid(f"Object missing required field `{missing}`")
                if (factory := fields[name].factory) and not self.output:
                    values[name] = factory()
            if renamed and not self.output:
                values = {at: values[key] for key in values if (at := renamed.get(key, key))}
            return values if self.output or issubclass(cls, dict) else cls(**values)

        def make_from_row(row: list[Any]) -> Any:
            return make(dict(zip(fields, row, strict=False)))

        parts = {name: self.schema(field.hint) | _default(field) for name, field in fields.items()}
        required = [name for name, field in fields.items() if field.required]
        renamed = {name: one.attribute for name, one in fields.items() if name != one.attribute}
        is_array = issubclass(cls, msgspec.Struct) and cls.__struct_config__.array_like
        if is_array or issubclass(cls, tuple):
            row = self._tuple([*parts.values()], len(required), make_from_row)
            needs_init = not self.output and mirrors.builds_itself(cls)
            return row | {CODE: Code(row[CODE].make)} if needs_init else row
        aliases = {alias: name for name, field in fields.items() for alias in field.aliases[1:]}
        code = Code(make, mirrors.of_record(cls, fields, parts, self.output))
        schema = {"type": "object", "properties": parts, "required": required}
        return {**schema, ALIASES: aliases, CODE: code}


def _is_all_pydantic(hint: Any, output: bool, is_part: bool = False) -> bool:
    """Then it is one call for the whole value, not one for each item."""
    hint = unalias(hint)
    origin = get_origin(hint) or hint
    parts = [one for one in get_args(hint) if one not in (str, ..., NoneType)]
    if output and is_part and COLLECTIONS.get(origin) in (list, tuple):
        return False  # It needs a serializer of its own, for `Rows` in its place.
    if origin in UNIONS or origin in COLLECTIONS:
        is_part |= origin in COLLECTIONS
        return bool(parts) and all(_is_all_pydantic(one, output, is_part) for one in parts)
    return belongs_to_pydantic(origin)


def _native_schema(hint: Any, limits: JSON) -> JSON:
    def refuse(cls: type) -> JSON:
        raise TypeError(f"the type {getattr(cls, '__name__', cls)} has no JSON Schema")

    try:
        return inline(msgspec.json.schema(constrained(hint, limits), schema_hook=refuse))
    except TypeError as error:
        raise (CannotConstrain if limits else TypeError)(error) from error


def _default(field: Field) -> JSON:
    default = field.default
    if default is not NO_DEFAULT and (not isinstance(default, float) or math.isfinite(default)):
        with suppress(Exception):  # A sentinel, say: the function still applies it.
            return {"default": plain(default)}
    return {}
