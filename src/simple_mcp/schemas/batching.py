"""Which part of a schema `Rows` are written by, if one batch at a time can satisfy it."""

from typing import Any

from ..wire.messages import JSON
from . import portable
from .rules import Invalid, Rule

# These look at all the items of a list, or at their positions.
OF_ALL_ITEMS = {"maxItems", "uniqueItems", "prefixItems", "additionalItems", "contains"}
# These hold a value to more schemas than the one that its rule leads to.
COMBINING = {"allOf", "not", "if", "enum", "const", "patternProperties", "$dynamicRef"}
COMBINING |= {"dependentSchemas", "dependencies", "unevaluatedItems", "unevaluatedProperties"}
OF_PARTS = {"properties", "additionalProperties", "items"}


def rule_of_rows(rule: Rule, value: Any, path: tuple[Any, ...]) -> Rule:
    """For the rows at `path` in `value`, which has passed `rule` as if they were empty."""
    suspects = [rule.schema]
    if rule.is_referenced:  # A rule doesn't know the keywords beside a reference to it.
        suspects += [one for one in portable.subschemas(rule.root) if "$ref" in one]
    if keywords := set().union(*(_beyond_a_batch(one, bool(path)) for one in suspects)):
        raise Invalid(f"Rows can't be checked for `{min(keywords)}`", advice="Return a list")
    inner = rule
    if rule.options:
        inner = rule_of_rows(_only_member(rule, value, path), value, path)
    elif path:
        step = path[0]
        part = rule.fields.get(step, rule.extra)
        part = (*rule.leading[step:], rule.items)[0] if type(step) is int else part
        inner = rule_of_rows(part, value[step], path[1:])
    serializer = rule.code and rule.code.serializer
    if serializer and inner.schema and (path or not serializer.is_collection):
        raise Invalid("pydantic's serializers need the whole of Rows", advice="Return a list")
    return rule if serializer and not path else inner


def _beyond_a_batch(schema: JSON, is_above: bool) -> set[str]:
    branches = {"anyOf", "oneOf", "$ref"} if schema.keys() & OF_PARTS else set()
    return schema.keys() & COMBINING.union(branches, () if is_above else OF_ALL_ITEMS)


def _only_member(union: Rule, value: Any, path: tuple[Any, ...]) -> Rule:
    """The wrong one would prune the rows of fields that they should keep."""
    fitting = union.closest(value) if path else [one for one in union.options if list in one.kinds]
    if any(portable.public(one.schema) != portable.public(fitting[0].schema) for one in fitting):
        advice = "Make the union one of rows, as in list[A | B]"
        raise Invalid("Rows may be of several members of the union", advice=advice)
    return fitting[0]
