"""Rewriting a generated JSON Schema into the plain form that every host accepts."""

import re
from collections.abc import Callable
from typing import Any

from ..wire.messages import JSON

JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
NULL = {"type": "null"}

# The keywords that hold schemas. A walk must know them, as a property can have any name.
SCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames", "not", "if", "then", "else")
LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
MAP_KEYWORDS = ("properties", "patternProperties", "$defs")

CLASSES = {r"\w": r"\p{L}\p{M}\p{N}_", r"\d": r"\p{Nd}"}
ESCAPE = re.compile(r"\\.")
ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")


def map_children(schema: JSON, change: Callable[[JSON], JSON]) -> JSON:
    def visit(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in SCHEMA_KEYWORDS:
            changed[keyword] = visit(value)
        elif keyword in LIST_KEYWORDS:
            changed[keyword] = [visit(child) for child in value]
        elif keyword in MAP_KEYWORDS:
            changed[keyword] = {name: visit(child) for name, child in value.items()}
    return changed


def values_of(schema: JSON, keyword: str) -> list[Any]:
    """What `keyword` says, wherever it stands in the schema."""
    found = [schema[keyword]] if keyword in schema else []

    def visit(child: JSON) -> JSON:
        found.extend(values_of(child, keyword))
        return child

    map_children(schema, visit)
    return found


def count_keyword(schema: JSON, keyword: str) -> int:
    return len(values_of(schema, keyword))


def inline(schema: JSON) -> JSON:
    """Replace each `$ref` with its target. Only recursive types keep theirs, in root `$defs`."""
    recursive: JSON = {}
    # The target behind each of those names, since two types can share a name.
    targets: JSON = {}

    def expand(node: JSON, known: JSON, in_cycle: bool) -> JSON:
        node = dict(node)
        known = {**known, **node.pop("$defs", {})}
        node.pop("discriminator", None)  # It points into `$defs`, and only repeats the tags.
        key = node.get("$ref", "").removeprefix("#/$defs/")
        if key not in known:
            return map_children(node, lambda child: expand(child, known, in_cycle))
        target, recurs = known[key], _leads_to_itself(key, known)
        del node["$ref"]
        # Only the outermost is spelled out: every path through a cycle would be factorial.
        if not (recurs and in_cycle):
            return {**expand(target, known, in_cycle or recurs), **node}
        name = key.partition("@")[0]
        while targets.setdefault(name, target) != target:
            name += "_"
        if name not in recursive:
            recursive[name] = {}
            recursive[name] = expand(target, known, True)
        return {"$ref": f"#/$defs/{name}", **node}

    expanded = expand(schema, {}, False)
    return {**expanded, "$defs": recursive} if recursive else expanded


def _leads_to_itself(key: str, known: JSON) -> bool:
    reached: set[str] = set()
    pending = [key]
    while pending and key not in reached:
        refs = {ref.removeprefix("#/$defs/") for ref in values_of(known[pending.pop()], "$ref")}
        pending += (refs - reached) & known.keys()
        reached |= refs
    return key in reached


def with_unicode_classes(schema: JSON) -> JSON:
    """In a hint's pattern `\\w` and `\\d` know every script. In a JSON Schema, only ASCII."""

    def translate(token: re.Match[str]) -> str:
        if token[0].startswith("["):
            return ESCAPE.sub(lambda escape: CLASSES.get(escape[0], escape[0]), token[0])
        return f"[{CLASSES[token[0]]}]" if token[0] in CLASSES else token[0]

    schema = map_children(schema, with_unicode_classes)
    if "pattern" in schema:
        schema["pattern"] = ESCAPE_OR_CLASS.sub(translate, schema["pattern"])
    return schema


def explicit(schema: JSON) -> JSON:
    """Say what generators leave implied: an enum's type, a list's items, no unknown fields."""
    schema = map_children(schema, explicit)
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    types = {JSON_TYPES[type(value)] for value in values if value is not None}
    if len(types) == 1 and "type" not in schema:
        if None in values:
            rest = [value for value in values if value is not None]
            del schema["enum"]
            return {**schema, "anyOf": [{"type": types.pop(), "enum": rest}, NULL]}
        schema["type"] = types.pop()
    if schema.get("type") == "array":
        schema.setdefault("items", {})
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def optional_by_absence(schema: JSON) -> JSON:
    """Turn each property that may be null into one that may be left out."""
    schema = map_children(schema, optional_by_absence)
    required = list(schema.pop("required", ()))
    for name, child in schema.get("properties", {}).items():
        if child.get("default", 0) is None:
            del child["default"]
        if NULL in child.get("anyOf", ()):
            options = [option for option in child.pop("anyOf") if option != NULL]
            only = options[0] if len(options) == 1 else {"anyOf": options}
            schema["properties"][name] = {**only, **child}
            required = [other for other in required if other != name]
    return {**schema, "required": required} if required else schema
