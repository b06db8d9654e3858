"""Having pydantic write what frames and databases leave in a model's place, or in its fields."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from types import SimpleNamespace
from typing import Any

from .foreign import error_if_expired, is_missing
from .messages import JSON, map_leaves

# In a row, pydantic would make text of the first. It may have emptied the second already.
MISREAD = (Decimal, Iterator)


class Untouched:
    """pydantic doesn't know this class, and so leaves it as it is."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def wrapped_in(step: Callable[..., Any]) -> JSON:
    """A node's `serialization`, in which `step` gets the value and pydantic's own writer."""
    return {"type": "function-wrap", "function": step}


def fitted(node: JSON) -> JSON:
    """A node of a core schema, with a step in Python where a value may need one."""
    if node["type"] in ("model", "dataclass") and not node.get("root_model"):
        names = frozenset(node.get("fields") or getattr(node["cls"], "__pydantic_fields__", ()))
        fit = partial(_as_model, node["cls"], names)
        node.setdefault("serialization", wrapped_in(fit))
    elif node["type"] in ("datetime", "date", "timedelta"):
        node.setdefault("serialization", wrapped_in(_unless_missing))
    elif node["type"] in AS_NUMBER:
        node.setdefault("serialization", AS_NUMBER[node["type"]])
    elif node["type"] == "union":
        members = [one for one in node["choices"] if type(one) is dict]
        if any(one["type"] in ("str", "decimal") for one in members):  # So a Decimal goes exactly.
            for one in members:
                if one.get("serialization") in AS_NUMBER.values():
                    del one["serialization"]
    return node


def _as_model(cls: Any, names: frozenset[str], value: Any, write: Callable[[Any], Any]) -> Any:
    """What is sent must pass `write`, which in a union refuses what is another member's."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        has_own_bytes = "ser_json_bytes" in getattr(cls, "model_config", ())
        return write(map_leaves(value, MISREAD if has_own_bytes else (*MISREAD, bytes), Untouched))
    held = getattr(value, "__dict__", None)  # All that pydantic reads of an object.
    if not held or not (absent := names - held.keys()):
        return write(value)
    if error := error_if_expired(value, absent):
        return error  # Not raised, since a union would hide that.
    # Not an ORM's columns, which the query has left out on purpose.
    computed = [name for name in absent if isinstance(getattr(type(value), name, None), property)]
    if computed and not isinstance(value, cls):
        value = SimpleNamespace(**held, **{name: getattr(value, name) for name in computed})
    return write(value)


def _unless_missing(time: Any, write: Callable[[Any], Any]) -> Any:
    """pandas's NaT passes pydantic's check, and then breaks its serializer."""
    return None if is_missing(time) else write(time)


def _as_number(kind: type, value: Any, write: Callable[[Any], Any]) -> Any:
    fits = type(value) is Decimal and (kind is float or (value.is_finite() and value == int(value)))
    return write(kind(value) if fits else value)


AS_NUMBER = {kind.__name__: wrapped_in(partial(_as_number, kind)) for kind in (int, float)}
