"""Mirrors: types by which msgspec checks a whole value in C, running no code of the user's.

A mirror may refuse a good value, which then takes the walk. None stands for no mirror.
"""

import dataclasses
import sys
from decimal import Decimal
from typing import Annotated, Any, Union

import msgspec

from ..wire.messages import JSON
from .fields import Field
from .rules import CODE


class CannotConstrain(TypeError):
    """msgspec has no such constraint for this type. pydantic may."""


def constrained(hint: Any, limits: JSON) -> Any:
    try:
        return Annotated[hint, msgspec.Meta(**limits)] if limits else hint
    except (TypeError, ValueError) as error:
        raise CannotConstrain(error) from error


def of_leaf(hint: Any, limits: JSON, output: bool) -> Any:
    if output and hint is float:  # Bounds keep out a NaN, which would be sent as null.
        bounds = {} if limits.keys() & {"ge", "gt"} else {"ge": -sys.float_info.max}
        bounds |= {} if limits.keys() & {"le", "lt"} else {"le": sys.float_info.max}
        return constrained(float, limits | bounds) if limits else int | constrained(float, bounds)
    if hint is Decimal and output:  # msgspec would take a number for it.
        return str
    if hint is Decimal and not limits:  # In every spelling, NaN and infinity have an N.
        return Annotated[str, msgspec.Meta(pattern=r"\A[^nN]*\Z")] | int | float
    return constrained(hint, limits)


def of_generic(generic: Any, parts: list[JSON], limits: JSON) -> Any:
    mirrors = tuple(map(_of_schema, parts))
    return None if None in mirrors else constrained(generic[mirrors], limits)


def of_union(options: list[JSON], output: bool) -> Any:
    kinds = [one.get("format", one.get("type")) for one in options if "enum" not in one]
    if output and "number" in kinds and ("string" in kinds or "decimal" in kinds):
        return None  # msgspec would round a Decimal, which can go exactly, as a string.
    try:
        return msgspec.json.Decoder(of_generic(Union, options, {})).type
    except TypeError:  # It can't tell the members apart.
        return None


def of_record(cls: Any, fields: dict[str, Field], parts: JSON, output: bool) -> Any:
    """In a result it takes only the declared fields. In arguments it refuses any other."""
    if not output and _needs_init(cls, fields):
        return None
    slots: list[Any] = []
    for name, field in fields.items():
        if (mirror := _of_schema(parts[name])) is None:
            return None
        # msgspec would leave a dataclass's default out of the instance.
        needed = field.required or field.factory or dataclasses.is_dataclass(cls)
        slot = msgspec.field(name=name, default=msgspec.NODEFAULT if needed else msgspec.UNSET)
        attribute = None if issubclass(cls, dict) else field.attribute
        slots.append((attribute or f"_{len(slots)}", mirror, slot))
    if output:
        # Any object with the right attributes would pass. So its class is read too: that is
        # omitted if it is the expected one, and otherwise can't be encoded.
        omits = issubclass(cls, msgspec.Struct) and cls.__struct_config__.omit_defaults
        slots.append(("__class__", type, None if omits else cls))
    options: JSON = {"kw_only": True, "gc": False, "omit_defaults": True}
    return msgspec.defstruct("Mirror", slots, forbid_unknown_fields=not output, **options)


def builds_itself(cls: Any) -> bool:
    """Whether making one runs code that `dataclasses` or `namedtuple` did not write."""
    methods = (getattr(cls, name) for name in ("__new__", "__init__", "__setattr__"))
    names = (method.__code__.co_qualname for method in methods if hasattr(method, "__code__"))
    return not all(name.startswith(("__create_fn__", "<lambda>")) for name in names)


def _needs_init(cls: Any, fields: dict[str, Field]) -> bool:
    """Arguments that pass are built by msgspec, which runs no `__init__` and knows no alias."""
    if builds_itself(cls) or any(field.aliases for field in fields.values()):
        return True
    is_dataclass = dataclasses.is_dataclass(cls)
    return is_dataclass and fields.keys() != {field.name for field in dataclasses.fields(cls)}


def _of_schema(schema: JSON) -> Any:
    if CODE in schema:
        return schema[CODE].mirror
    return None if "$ref" in schema else Any
