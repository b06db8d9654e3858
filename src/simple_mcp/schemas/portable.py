"""Rewriting a generated JSON Schema into the plain form that every host accepts."""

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


def count_keyword(schema: JSON, keyword: str) -> int:
    counts = [int(keyword in schema)]

    def visit(child: JSON) -> JSON:
        counts.append(count_keyword(child, keyword))
        return child

    map_children(schema, visit)
    return sum(counts)


def inline(schema: JSON) -> JSON:
    """Replace each `$ref` with its target. Only recursive types keep theirs, in root `$defs`."""
    recursive: JSON = {}
    # The target behind each of those names, since two types can share a name.
    targets: JSON = {}

    def expand(node: JSON, known: JSON, inside: tuple[JSON, ...]) -> JSON:
        node = dict(node)
        known = {**known, **node.pop("$defs", {})}
        node.pop("discriminator", None)  # It points into `$defs`, and only repeats the tags.
        name = node.get("$ref", "").removeprefix("#/$defs/")
        if name not in known:
            return map_children(node, lambda child: expand(child, known, inside))
        target = known[name]
        del node["$ref"]
        if target not in inside:
            return {**expand(target, known, (*inside, target)), **node}
        while targets.setdefault(name, target) != target:
            name += "_"
        if name not in recursive:
            recursive[name] = {}
            recursive[name] = expand(target, known, (target,))
        return {"$ref": f"#/$defs/{name}", **node}

    expanded = expand(schema, {}, ())
    return {**expanded, "$defs": recursive} if recursive else expanded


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
