"""Values to JSON, and to plain data."""

import os
from collections import deque
from collections.abc import Callable, Mapping, MappingView
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import Any, TypeVar, overload

import msgspec

from . import foreign
from .errors import ToolError
from .messages import JSON, map_leaves
from .models import data_of, is_model_class
from .streams import Stream, utf8

T = TypeVar("T")

# Legal inside a JSON string, but some line readers split there.
LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\u2028\u2029\x85"]
# msgspec knows most classes only as they are, and not their subclasses.
CONVERTERS: dict[type, Callable[[Any], Any]] = {
    msgspec.Raw: msgspec.json.decode,  # JSON that was encoded ahead, or that requests share.
    os.PathLike: os.fspath,
    Mapping: dict,
    **dict.fromkeys((MappingView, deque, range), list),
    str: str.__str__,
    int: int,
    float: float,
    datetime: lambda at: datetime.combine(datetime.date(at), datetime.timetz(at)),
    date: lambda day: date(day.year, day.month, day.day),
    time: lambda at: datetime.combine(date.min, at).timetz(),
    timedelta: lambda span: timedelta(span.days, span.seconds, span.microseconds),
}

# The `encode=` of the server that is handling the call.
user_encoder: ContextVar[Callable[[Any], Any]] = ContextVar("user_encoder")


class HoldsStreams(Exception):
    """Stops the one-step encoder at the first stream."""


def with_encoder(encode: Callable[[Any], Any], handle: Callable[[Any], T]) -> Callable[[Any], T]:
    """`handle`, with `encode` in force for the rest of the call, whose context is its own."""

    def handle_with_encoder(call: Any) -> T:
        user_encoder.set(encode)
        return handle(call)

    return handle_with_encoder


def simplify(value: Any) -> Any:
    """Something that msgspec can encode in place of `value`. Never its `repr`."""
    if isinstance(value, Stream):
        raise HoldsStreams
    if isinstance(value, ToolError):  # It was left in the place of what can't be sent.
        raise value
    kind: type = type(value)
    simpler = _converter_for(kind)(value)
    return _by_user(value) if type(simpler) is kind else simpler


@lru_cache(maxsize=1024)
def _converter_for(kind: type) -> Any:
    if is_model_class(kind):
        return data_of
    known = (convert for base, convert in CONVERTERS.items() if issubclass(kind, base))
    return foreign.converter_for(kind) or next(known, _by_user)


def _by_user(value: Any) -> Any:
    kind, encode = type(value), user_encoder.get(None)
    with suppress(TypeError, NotImplementedError):  # How such a hook declines, as does None.
        if encode and type(simpler := encode(value)) not in (kind, type(None)):
            return simpler
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    raise ToolError(f"Cannot send a value of type {name}")


def dumps(value: Any, hook: Callable[[Any], Any] = simplify) -> bytes:
    try:
        data = msgspec.json.encode(value, enc_hook=hook)
    except (UnicodeEncodeError, TypeError):  # A key that JSON lacks is for `plain` to refuse.
        data = msgspec.json.encode(without_surrogates(plain(value)), enc_hook=hook)
    if not data.isascii():
        for raw, escaped in LINE_BREAKS:
            # A search for one byte is the quickest, and then one that runs backwards.
            if raw[0] in data and raw[-1] in data and data.rfind(raw) >= 0:
                data = escaped.join(data.rsplit(raw))
    return data


@overload
def plain(value: JSON, *also: type) -> JSON: ...
@overload
def plain(value: object, *also: type) -> Any: ...
def plain(value: object, *also: type) -> Any:
    """A deep copy of `value` in built-in types, but for its streams and `also` these types."""
    kept: Any = (*Stream.kinds, *also)
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=simplify, builtin_types=kept)
    except TypeError as error:
        if "keys are supported" not in str(error):  # Not msgspec's, so it may hold anything.
            raise
        raise ToolError("Cannot send a dict whose keys are not strings or numbers") from error


def plain_with_size(value: Any) -> tuple[Any, int]:
    """As `plain`, with the size that `value` has as JSON, where `1` and `"1"` stay two keys."""
    simplified: dict[int, tuple[Any, Any]] = {}

    def simplify_once(item: Any) -> Any:
        if id(item) not in simplified:
            simplified[id(item)] = item, simplify(item)  # While it is held, its id is its own.
        return simplified[id(item)][1]

    size = len(msgspec.json.encode(value, enc_hook=simplify_once))
    return msgspec.to_builtins(value, str_keys=True, enc_hook=simplify_once), size


def without_surrogates(value: Any) -> Any:
    return map_leaves(value, str, lambda text: text if text.isascii() else utf8(text).decode())


def digest(value: Any) -> str:
    """A short fingerprint of a JSON value, whatever the order of its keys."""
    from hashlib import sha256

    canonical = msgspec.json.encode(msgspec.json.decode(dumps(value)), order="sorted")
    return sha256(canonical).hexdigest()[:32]
