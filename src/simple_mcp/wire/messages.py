"""JSON-RPC envelopes: building them, and reading their fields."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from .errors import INVALID_PARAMS, INVALID_REQUEST, MCPError

JSON = dict[str, Any]
RequestId = str | int
T = TypeVar("T")

# Compared with `type(...)`, since `True` is an int too.
ID_TYPES = (str, int)
SCALARS = frozenset({str, int, float, bool, type(None)})
TYPE_NAMES: dict[type, str] = {str: "a string", dict: "an object", list: "an array"}

META_PREFIX = "io.modelcontextprotocol/"
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")


class Request(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    id: RequestId
    method: str
    params: JSON | None = None


class Notification(msgspec.Struct):
    method: str
    params: JSON


class Response(msgspec.Struct):
    """To one of our questions."""

    id: RequestId | None
    fields: JSON


def notification(method: str, params: JSON | None = None) -> JSON:
    message: JSON = {"jsonrpc": "2.0", "method": method}
    if params is not None:
        message["params"] = params
    return message


def error_reply(request_id: RequestId | None, error: MCPError) -> JSON:
    details = present(code=error.code, message=error.message, data=error.data)
    return present(jsonrpc="2.0", id=request_id, error=details)


def copy_of(data: Any) -> Any:
    """New dicts and lists, around the same leaves."""
    copy = data.copy()
    for key, item in data.items() if type(data) is dict else enumerate(data):
        if type(item) is dict or type(item) is list:
            copy[key] = copy_of(item)
    return copy


def map_leaves(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts and lists, with each key and item of that `kind` changed."""
    if isinstance(value, dict):
        keys = (change(key) if isinstance(key, kind) else key for key in value)
        items = (map_leaves(item, kind, change) for item in value.values())
        return dict(zip(keys, items, strict=True))
    if isinstance(value, (list, tuple)):
        return [map_leaves(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value


def present(**fields: Any) -> JSON:
    """The fields that have a value: clients refuse a null where the protocol has none."""
    return {name: value for name, value in fields.items() if value is not None}


def camel_case(fields: JSON) -> JSON:
    """Python's spelling of the protocol's field names, turned into the protocol's."""
    renamed = {}
    for name, value in present(**fields).items():
        first, *rest = name.split("_")
        renamed[first + "".join(map(str.title, rest)) if first else name] = value
    return renamed


def is_whole_float(value: object) -> bool:
    """Some clients have only one type of number, and write an id of 1 as `1.0`."""
    return type(value) is float and value.is_integer() and abs(value) <= 2**53


def classify(message: Any, problem: Exception) -> Notification | Response | list[Any] | MCPError:
    """What a decoder gave, if not a request: a batch is a list, and a mistake is its error."""
    if type(message) is list or isinstance(message, MCPError):
        return message
    fields = message if type(message) is dict else {}
    request_id = fields.get("id") if type(fields.get("id")) in ID_TYPES else None
    if fields.get("jsonrpc") == "2.0":
        if type(fields.get("method")) is str and "id" not in fields:
            params = fields.get("params")
            return Notification(fields["method"], params if type(params) is dict else {})
        if "method" not in fields and fields.keys() & {"result", "error"}:
            return Response(request_id, fields)
    mistake = MCPError(INVALID_REQUEST, f"Invalid request: {str(problem)[:200]}")
    mistake.request_id = request_id
    return mistake


def field(fields: JSON, name: str, kind: type[T], default: T | None = None) -> T:
    """One parameter of a request. Null counts as absent, and then the default applies."""
    value = fields.get(name)
    if type(value) is kind:
        return value
    if value is None and default is not None:
        return default
    raise MCPError(INVALID_PARAMS, f'Invalid params: "{name}" must be {TYPE_NAMES[kind]}')


def log_level(level: Any) -> str:
    if level not in LOG_LEVELS:
        raise MCPError(INVALID_PARAMS, f"The log level must be one of: {', '.join(LOG_LEVELS)}")
    return str(level)
