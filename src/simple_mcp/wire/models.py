"""Writing values as pydantic does. Only this, `fitting.py` and `schemas/models.py` know it."""

import sys
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from inspect import getgeneratorstate, isgenerator
from typing import TYPE_CHECKING, Annotated, Any, get_origin

from .errors import ToolError
from .fitting import Untouched, fitted, wrapped_in
from .foreign import is_missing
from .messages import JSON, SCALARS, map_leaves

if TYPE_CHECKING:
    from pydantic_core import SchemaSerializer

# Before this, a revised schema has no effect on the models in it.
OLDEST = (2, 13)
# The keys of a core schema that hold the user's values, which may look like schemas.
OPAQUE = ("default", "metadata", "expected", "members", "custom_error_context")
SAME_KEYS = "Cannot send a dict in which two keys are the same as strings"


def is_model_class(kind: type) -> bool:
    """That of a model, of a pydantic dataclass, or of one of its URL types."""
    return hasattr(kind, "__pydantic_serializer__")


def core_schema(hint: Any, revise: Callable[[JSON, JSON], Any]) -> Any:
    """pydantic's schema for `hint`. `revise` gets a copy of each node, and its model's config."""
    import pydantic

    def visit(node: Any, config: JSON) -> Any:
        if type(node) in (list, tuple):
            return type(node)(visit(part, config) for part in node)
        if type(node) is not dict:
            return node
        if type(node.get("type")) is not str:
            return {key: visit(part, config) for key, part in node.items()}
        config = node.get("config", config)
        copy = {key: part if key in OPAQUE else visit(part, config) for key, part in node.items()}
        return revise(copy, config)

    if tuple(map(int, pydantic.VERSION.split(".")[:2])) < OLDEST:
        raise ToolError(f"simple-mcp needs pydantic 2.13 or later, not {pydantic.VERSION}")
    adapter = pydantic.TypeAdapter(hint)
    adapter.rebuild()
    return visit(adapter.core_schema, {})


class Serializer:
    """The quick methods raise for a value that is not of the type, and may miss an ORM's fields."""

    def __init__(self, hint: Any) -> None:
        # Such as `list[Model]`: only the models in it have serializers.
        self.is_collection = get_origin(hint) not in (None, Annotated)
        self._hint = hint
        self.schema = core_schema(hint, _for_writing)
        self._quick = self._compile(self.schema)

    def quick_json(self, value: Any) -> bytes:
        return self._quick.to_json(value, by_alias=True, warnings="error")

    def quick_data(self, value: Any) -> Any:
        return _data_by(self._quick, value, strict=True)

    def to_data(self, value: Any, *, strict: bool = False) -> Any:
        """With `strict`, a value that is not of the type raises ValueError. Else it goes whole."""
        return _data_by(self._fitting, value, strict=strict)

    @cached_property
    def _fitting(self) -> "SchemaSerializer":
        return self._compile(core_schema(self._hint, _for_fitting))

    def _compile(self, schema: Any) -> "SchemaSerializer":
        from pydantic_core import SchemaSerializer

        config: Any = {**getattr(self._hint, "model_config", {}), "ser_json_inf_nan": "constants"}
        return SchemaSerializer(schema, config, _use_prebuilt=False)


serializer_for: Callable[[type], Serializer] = lru_cache(maxsize=1024)(Serializer)


def data_of(model: Any) -> Any:
    """A model that no type was declared for, so that no schema can find its fields missing."""
    serializer = serializer_for(type(model))
    if "sqlalchemy.orm" not in sys.modules:
        with suppress(TypeError, ValueError):
            return serializer.quick_data(model)
    return serializer.to_data(model)


def _data_by(core: "SchemaSerializer", value: Any, *, strict: bool) -> Any:
    """What pydantic doesn't know is left in place, as is a NaN."""
    unknown: JSON = {}

    def leave_mark(item: Any) -> str:
        item = item.value if type(item) is Untouched else item
        mark = f"\0{id(item)}"
        unknown[mark] = item
        return mark

    warnings: Any = "error" if strict else "none"
    data = core.to_python(value, mode="json", by_alias=True, warnings=warnings, fallback=leave_mark)
    return map_leaves(data, str, lambda text: unknown.get(text, text)) if unknown else data


def _for_fitting(node: JSON, config: JSON) -> JSON:
    return _for_writing(fitted(node), config)


def _for_writing(node: JSON, config: JSON) -> JSON:
    own: JSON = {"type": "function-plain", "when_used": "json"}
    if "config" in node:  # Or a NaN would go out as null.
        node["config"] = {**config, "ser_json_inf_nan": "constants"}
    if node["type"] == "bytes" and "ser_json_bytes" not in config:
        text = {"type": "str", "metadata": {"pydantic_js_updates": {"contentEncoding": "base64"}}}
        node.setdefault("serialization", own | {"function": _base64, "return_schema": text})
    elif node["type"] == "any" and "ser_json_bytes" not in config:
        node.setdefault("serialization", own | {"function": _untyped})
    elif node["type"] == "dict" and node.get("keys_schema", {}).get("type") in ("any", "union"):
        node.setdefault("serialization", wrapped_in(_unless_keys_merge))
    elif node["type"] == "generator":
        node.setdefault("serialization", wrapped_in(_unless_spent))
    return node


def _unless_spent(items: Any, write: Callable[[Any], Any]) -> Any:
    """A value may be written more than once, and the second time an iterator would be empty."""
    is_new = isgenerator(items) and getgeneratorstate(items) == "GEN_CREATED"
    # That of a field of `Iterable[...]` counts what it has given.
    if is_new or getattr(items, "index", None) == 0 or not isinstance(items, Iterator):
        return write(items)
    return ToolError("Cannot send this iterator inside a model: use a list, and annotate it as one")


def _unless_keys_merge(pairs: Any, write: Callable[[Any], Any]) -> Any:
    if isinstance(pairs, dict) and set(map(type, pairs)) not in (set(), {str}, {int}):
        from pydantic_core import to_jsonable_python

        keys = dict.fromkeys(map(_untyped_key, pairs))
        if len(to_jsonable_python(keys, serialize_unknown=True)) < len(pairs):
            return ToolError(SAME_KEYS)
    return write(pairs)


def _base64(data: bytes) -> str:
    return b64encode(data).decode()  # pydantic's own is URL-safe, and its default is UTF-8.


def _untyped(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, dict):
        return _unless_keys_merge(value, _untyped_pairs)
    if isinstance(value, (list, tuple)):
        return list(map(_untyped, value))
    if is_model_class(type(value)):
        return data_of(value)
    if type(value) is bytes:
        return _base64(value)
    if isinstance(value, Iterator):
        return _unless_spent(value, lambda items: list(map(_untyped, items)))
    return None if is_missing(value) else value


def _untyped_pairs(pairs: Any) -> Any:
    return {_untyped_key(key): _untyped(item) for key, item in pairs.items()}


def _untyped_key(key: Any) -> Any:
    return key if isinstance(key, tuple) or is_model_class(type(key)) else _untyped(key)
