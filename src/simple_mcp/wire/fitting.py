"""Having pydantic write what frames and databases leave in a model's place, or in its fields."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial
from types import SimpleNamespace
from typing import Any

from .foreign import error_if_expired, is_missing
from .messages import JSON


class Untouched:
    """pydantic doesn't know this class, and so leaves it as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def fitted(node: JSON, strict: bool) -> JSON:
    """A node of a core schema, with a step in Python where a value may need one."""
    if node["type"] in ("model", "dataclass") and not node.get("root_model"):
        names = frozenset(node.get("fields") or getattr(node["cls"], "__pydantic_fields__", ()))
        fit = partial(_as_model, node["cls"], names, strict)
        node.setdefault("serialization", {"type": "function-wrap", "function": fit})
    elif node["type"] in ("datetime", "date", "timedelta"):
        node.setdefault("serialization", {"type": "function-wrap", "function": _unless_missing})
    elif node["type"] in AS_NUMBER:
        node.setdefault("serialization", AS_NUMBER[node["type"]])
    elif node["type"] == "union":
        members = [one for one in node["choices"] if type(one) is dict]
        if any(one["type"] in ("str", "decimal") for one in members):  # So a Decimal goes exactly.
            for one in members:
                if one.get("serialization") in AS_NUMBER.values():
                    del one["serialization"]
    return node


def _as_model(
    cls: Any, names: frozenset[str], strict: bool, value: Any, write: Callable[[Any], Any]
) -> Any:
    """pydantic reads only an object's `__dict__`, and guesses the types in a dict."""
    if isinstance(value, (dict, tuple)):
        return write(value) if strict else Untouched(value)
    held = getattr(value, "__dict__", None)
    if not held or not (absent := names - held.keys()):
        return write(value)
    if error := error_if_expired(value, absent):
        return error  # Not raised, since a union would hide that.
    # A property, or a column that an ORM loads on demand.
    found = {name: getattr(value, name) for name in absent if hasattr(type(value), name)}
    return write(value if isinstance(value, cls) else SimpleNamespace(**held | found))


def _unless_missing(time: Any, write: Callable[[Any], Any]) -> Any:
    """pandas's NaT passes pydantic's check, and then breaks its serializer."""
    return None if is_missing(time) else write(time)


def _as_number(kind: type, value: Any, write: Callable[[Any], Any]) -> Any:
    fits = type(value) is Decimal and (kind is float or (value.is_finite() and value == int(value)))
    return write(kind(value) if fits else value)


AS_NUMBER = {
    kind.__name__: {"type": "function-wrap", "function": partial(_as_number, kind)}
    for kind in (int, float)
}
