"""`Rule.apply`, but with no walk for a value that needs no conversion, as most don't."""

from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal, Union

import msgspec

from .rules import ALIASES, ANY_TYPE, Rule


def converted(rule: Rule, value: Any) -> Any:
    """It may be `value` itself, and not a copy."""
    if type(value) in rule.entered and (holder := _holder(rule)):
        with suppress(msgspec.ValidationError):
            msgspec.convert([value], holder)
            return value
    return rule.apply(value)


@lru_cache(maxsize=1024)
def _holder(rule: Rule) -> Any:
    with suppress(TypeError, ValueError):  # msgspec has no such type, or no such field name.
        holder = msgspec.defstruct("Holder", [("value", _unchanged(rule, {}))], array_like=True)
        return msgspec.json.Decoder(holder).type


def _unchanged(rule: Rule, known: dict[Rule, Any]) -> Any:
    """A type, of which `rule.apply` changes no value."""
    if rule.settled == ANY_TYPE and rule.takes(""):
        return Any
    if rule not in known:
        known[rule] = None
        members = (_of_kind(rule, kind, known) for kind in rule.kinds)
        known[rule] = Union[tuple(filter(None, members))]  # noqa: UP007
    if known[rule] is None:
        raise TypeError("It is recursive")
    return known[rule]


def _of_kind(rule: Rule, kind: type, known: dict[Rule, Any]) -> Any:
    if rule.options:
        options = [option for option in rule.options if kind in option.kinds]
        return _of_kind(options[0], kind, known) if len(options) == 1 else None
    if kind is str and rule.values:
        words = tuple(value for value in rule.values if type(value) is str and value)
        return Literal[words] if words else None
    if kind is str:
        return str if rule.takes("") else Annotated[str, msgspec.Meta(min_length=1)]
    if kind is list:
        return None if rule.leading else list[_unchanged(rule.items, known)]  # type: ignore[misc]
    if kind is dict:
        return _of_object(rule, known)
    return None if kind is float and int not in rule.kinds else kind


def _of_object(rule: Rule, known: dict[Rule, Any]) -> Any:
    is_open, extra = not (rule.closed or rule.schema.get(ALIASES)), _unchanged(rule.extra, known)
    if is_open and not rule.fields:
        return dict[str, extra]  # type: ignore[valid-type]
    slots: list[Any] = []
    for name, part in rule.fields.items():
        slot = msgspec.field(name=name, default=msgspec.NODEFAULT if name in rule.nulls else None)
        slots.append((f"_{len(slots)}", _unchanged(part, known), slot))
    forbid = not (is_open and extra is Any)
    return msgspec.defstruct("Object", slots, kw_only=True, gc=False, forbid_unknown_fields=forbid)
