"""The fields of a function or a record class: their hints and their defaults."""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, NotRequired, Required, get_args, get_origin

import msgspec

from .foreign import belongs_to_pydantic

UNIONS = (typing.Union, types.UnionType)
NO_DEFAULT: Any = dataclasses.MISSING


class Field(NamedTuple):
    hint: Any
    required: bool
    default: Any = NO_DEFAULT
    # Makes a default that Python can't apply itself.
    factory: Callable[[], Any] | None = None
    # Its name in Python, where that can differ from its name in JSON.
    attribute: str | None = None


def field_of(hint: Any, default: Any, *, required: bool) -> Field:
    """pydantic's `Field(...)` may stand in the place of a default, or bring one in `Annotated`."""
    if hasattr(default, "json_schema_extra"):
        hint, default, required = Annotated[hint, default], NO_DEFAULT, True
    for info in getattr(hint, "__metadata__", ()) if required else ():
        if hasattr(info, "json_schema_extra") and not info.is_required():
            factory = partial(info.get_default, call_default_factory=True)
            return Field(hint, False, NO_DEFAULT if info.default_factory else info.default, factory)
    return Field(hint, required, default)


def made_defaults(fields: dict[str, Field], given: dict[str, Any]) -> dict[str, Any]:
    absent = ((name, field) for name, field in fields.items() if name not in given)
    return {name: field.factory() for name, field in absent if field.factory}


def is_record(cls: Any) -> bool:
    marks = ("__dataclass_fields__", "__struct_fields__", "__required_keys__")
    return isinstance(cls, type) and any(hasattr(cls, mark) for mark in marks)


def needs_init(cls: Any) -> bool:
    """msgspec skips a dataclass's `__init__`: it leaves defaults unset, and lets any field in."""
    fields = getattr(cls, "__dataclass_fields__", {}).values()
    return any(field.default is not NO_DEFAULT or not field.init for field in fields)


def written_doc(cls: type) -> str | None:
    """A dataclass with no docstring has its signature as one."""
    return None if (cls.__doc__ or "").startswith(f"{cls.__name__}(") else cls.__doc__


def build(cls: Any, fields: dict[str, Field], values: dict[str, Any]) -> Any:
    values |= made_defaults(fields, values)
    if issubclass(cls, msgspec.Struct):  # Its tag has no attribute.
        values = {name: item for key, item in values.items() if (name := fields[key].attribute)}
    return cls(**values)


def fields_of(hint: Any, output: bool) -> dict[str, Field]:
    """The fields of a dataclass, Struct or TypedDict, generic or not, by their names in JSON."""
    cls = get_origin(hint) or hint
    if issubclass(cls, msgspec.Struct):
        return _struct_fields(hint, cls.__struct_config__)
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    hints = {name: specialize(part, hint) for name, part in hints.items()}
    if not dataclasses.is_dataclass(cls):
        keys = cls.__required_keys__
        return {name: Field(*_unqualified(part, name in keys)) for name, part in hints.items()}
    stored, fields = dataclasses.fields(cls), {}
    for name, field in cls.__dataclass_fields__.items():
        passed = field.init and get_origin(hints[name]) is not typing.ClassVar
        if field in stored if output else passed:
            required = field.default is NO_DEFAULT and field.default_factory is NO_DEFAULT
            part, _ = _unqualified(hints[name], required)
            fields[name] = field_of(part, field.default, required=required)
    return fields


def _struct_fields(hint: Any, config: Any) -> dict[str, Field]:
    fields = {}
    if config.tag is not None:
        fields[config.tag_field] = Field(typing.Literal[config.tag], required=True)
    for info in msgspec.structs.fields(hint):
        default = NO_DEFAULT if info.default is msgspec.NODEFAULT else info.default
        field = field_of(_unqualified(info.type, True)[0], default, required=info.required)
        fields[info.encode_name] = field._replace(attribute=info.name)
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
    if type(alias).__name__ == "TypeAliasType" and not belongs_to_pydantic(alias):
        return unalias(specialize(alias.__value__, hint))
    return unalias(hint.__supertype__) if isinstance(hint, typing.NewType) else hint
