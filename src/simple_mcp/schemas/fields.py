"""The fields of a function or a record class: their names, their hints and their defaults."""

import dataclasses
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, NamedTuple, NotRequired, Required, get_args, get_origin

import msgspec

from . import models

UNIONS = (typing.Union, types.UnionType)
NO_DEFAULT: Any = dataclasses.MISSING
RECORD_MARKS = ("__dataclass_fields__", "__struct_fields__", "__required_keys__", "__attrs_attrs__")


class Field(NamedTuple):
    # Its name in Python. A Struct's tag has none.
    attribute: str | None
    hint: Any
    required: bool = True
    default: Any = NO_DEFAULT
    # Makes a default that Python can't apply itself.
    factory: Callable[[], Any] | None = None
    # Its names in JSON, if they differ. The first is published.
    aliases: tuple[str, ...] = ()


def field_of(name: str, hint: Any, default: Any = NO_DEFAULT, *, optional: bool = False) -> Field:
    """pydantic's `Field(...)` may stand in the place of a default, or bring one in `Annotated`."""
    required = default is NO_DEFAULT and not optional
    factory = None if required or models.is_field(default) else _copier(default)
    if type(hint) is type and not models.is_field(default):
        return Field(name, hint, required, default, factory)
    hint, required = _unqualified(hint, required)
    if models.is_field(default):
        hint, default, required = Annotated[hint, default], NO_DEFAULT, True
    field = Field(name, hint, required, default, factory)
    for info in filter(models.is_field, getattr(unalias(hint), "__metadata__", ())):
        if required and (found := models.default_of(info)):
            field = field._replace(required=False, default=found[0], factory=found[1])
        if info.validate_default and field.default is not NO_DEFAULT:
            make = field.factory or partial(deepcopy, default)
            field = field._replace(factory=models.validated(name, hint, make))
        if paths := models.paths_of(info):
            if any(len(path) > 1 for path in paths):
                raise TypeError(f"The AliasPath of {name} works only in a pydantic model")
            field = field._replace(aliases=tuple(path[0] for path in paths))
    return field


def _copier(default: Any) -> Callable[[], Any] | None:
    """Or what one call adds to `[]` would be there for the next caller."""
    with suppress(TypeError):
        hash(default)
        return None
    with suppress(Exception):  # A lock or a read-only view is meant to be shared.
        return partial(deepcopy, deepcopy(default))
    return None


def by_json_name(fields: list[Field]) -> dict[str, Field]:
    return {(*field.aliases, str(field.attribute))[0]: field for field in fields}


def is_record(cls: Any) -> bool:
    marks = (*RECORD_MARKS, "_field_defaults")
    return isinstance(cls, type) and any(hasattr(cls, mark) for mark in marks)


def fields_of(hint: Any, output: bool) -> dict[str, Field]:
    """The fields of a record class, generic or not, by their names in JSON."""
    cls = get_origin(hint) or hint
    fields = (_struct_fields if issubclass(cls, msgspec.Struct) else _fields)(hint, cls, output)
    return {name: one for name, one in fields.items() if not (output and _is_excluded(one))}


def _fields(hint: Any, cls: Any, output: bool) -> dict[str, Field]:
    written = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    hints = {name: specialize(part, hint) for name, part in written.items()}
    # The name of each, its default, and whether it may be left out all the same.
    found: list[tuple[str, Any, bool]]
    if dataclasses.is_dataclass(cls):
        stored = dataclasses.fields(cls)
        found = [
            (name, one.default, one.default_factory is not NO_DEFAULT)
            for name, one in cls.__dataclass_fields__.items()
            if (one in stored if output else one.init and not _is_class_variable(hints[name]))
        ]
    elif hasattr(cls, "__attrs_attrs__"):
        shown = (one for one in cls.__attrs_attrs__ if one.name[0] != "_" and (output or one.init))
        found = [(one.name, NO_DEFAULT, repr(one.default) != "NOTHING") for one in shown]
    elif issubclass(cls, tuple):
        found = [(name, cls._field_defaults.get(name, NO_DEFAULT), False) for name in cls._fields]
    else:
        found = [(name, NO_DEFAULT, name not in cls.__required_keys__) for name in hints]
    fields = [
        field_of(name, hints.get(name, Any), default, optional=optional)
        for name, default, optional in found
    ]
    return {str(one.attribute): one for one in fields} if output else by_json_name(fields)


def _is_excluded(field: Field) -> bool:
    infos = filter(models.is_field, getattr(unalias(field.hint), "__metadata__", ()))
    return any(info.exclude for info in infos)


def _is_class_variable(hint: Any) -> bool:
    return (get_origin(hint) or hint) is typing.ClassVar


def _struct_fields(hint: Any, cls: Any, output: bool) -> dict[str, Field]:
    fields, config = {}, cls.__struct_config__
    if config.tag is not None:
        fields[config.tag_field] = Field(None, typing.Literal[config.tag])
    for info in msgspec.structs.fields(hint):
        default = NO_DEFAULT if info.default is msgspec.NODEFAULT else info.default
        field = field_of(info.name, info.type, default, optional=not info.required)
        fields[field.aliases[0] if field.aliases and not output else info.encode_name] = field
    return fields


def _unqualified(hint: Any, required: bool) -> tuple[Any, bool]:
    """With postponed annotations, a TypedDict itself doesn't know which keys are required."""
    if isinstance(hint, dataclasses.InitVar):
        return hint.type, required
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        inner, required = _unqualified(args[0], required)
        return Annotated[(inner, *args[1:])], required
    if origin in (Required, NotRequired):
        return _unqualified(args[0], origin is Required)
    if getattr(origin, "_name", None) in ("Final", "ReadOnly"):
        return _unqualified(args[0], required)
    return hint, required


def specialize(hint: Any, owner: Any) -> Any:
    """`hint` with the type arguments that `owner`, such as `Page[int]`, and its bases give."""
    generic = get_origin(owner) or owner
    for base in getattr(generic, "__orig_bases__", ()):
        hint = specialize(hint, base)
    given = dict(zip(getattr(generic, "__parameters__", ()), get_args(owner), strict=False))
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(one, one) for one in variables)] if variables else hint


def unalias(hint: Any) -> Any:
    """What a `type` statement or a `NewType` stands for. Any other hint stands for itself."""
    alias = get_origin(hint) or hint
    if type(alias).__name__ == "TypeAliasType" and not models.belongs_to_pydantic(alias):
        return unalias(specialize(alias.__value__, hint))
    return unalias(hint.__supertype__) if isinstance(hint, typing.NewType) else hint
