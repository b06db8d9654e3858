"""The form of an elicitation, and what the user made of it."""

import dataclasses
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

import msgspec

from ..schemas.fields import Field
from ..schemas.portable import NULL
from ..schemas.reading import Reader
from ..schemas.validation import compile_schema
from ..wire.errors import ToolError, excerpt
from ..wire.messages import JSON, present
from ..wire.revisions import LATEST, Revision

T = TypeVar("T")

# All that the specification lets a field say. The answer is still checked against the rest.
KEYWORDS = {"type", "title", "description", "default", "enum", "enumNames", "oneOf", "items"}
KEYWORDS |= {"format", "minLength", "maxLength", "minimum", "maximum", "minItems", "maxItems"}
FORMATS = ("email", "uri", "date", "date-time")


@dataclasses.dataclass(frozen=True)
class Answer(Generic[T]):
    """What the user chose. `data` is None unless they accepted."""

    action: Literal["accept", "decline", "cancel"]
    data: T

    @property
    def accepted(self) -> bool:
        return self.action == "accept"

    def __bool__(self) -> bool:
        # Or `if await ctx.elicit(...)` would take a refusal for consent.
        raise TypeError("An answer is neither true nor false: use .accepted or .data")


class Choice(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: JSON | None = None


class Form:
    """The fields of an elicitation: a flat record type, one plain type, or a JSON Schema."""

    def __init__(self, schema: Any, revision: Revision) -> None:
        written = isinstance(schema, dict)
        self._read: Any = compile_schema(schema).read if written else self._read_by_hint
        if not written:
            self._reader = Reader({"value": Field("value", schema)})
            inner = self._reader.published["properties"]["value"]
            self._is_record = inner.get("type") == "object"
            schema = inner if self._is_record else self._reader.published
        if schema.get("type") != "object":
            raise ToolError('The schema of an elicitation needs "type": "object"')
        fields = schema.get("properties", {}).items()
        shown = {name: _form_field(name, field, revision) for name, field in fields}
        self.schema = present(type="object", properties=shown, required=schema.get("required"))

    def _read_by_hint(self, content: JSON) -> Any:
        return self._reader.read({"value": content} if self._is_record else content)["value"]

    def answer(self, response: Any) -> Answer[Any]:
        """Raises ValueError."""
        choice = msgspec.convert(response, Choice)
        if choice.action != "accept":
            return Answer(choice.action, None)
        return Answer("accept", self._read(choice.content or {}))


_form_of_type = lru_cache(maxsize=256)(Form)


def form_for(schema: Any, revision: Revision = LATEST) -> Form:
    if schema is None:
        schema = {"type": "object", "properties": {}}
    if isinstance(schema, (list, set, str)):
        raise ToolError("A form is a type or a JSON Schema. For a choice, use Literal[...]")
    return (Form if isinstance(schema, dict) else _form_of_type)(schema, revision)


def _form_field(name: str, field: Any, revision: Revision) -> JSON:
    field = field if isinstance(field, dict) else {}
    if len(options := [one for one in field.get("anyOf", ()) if one != NULL]) == 1:
        field = options[0] | field  # A form has no null.
    shown = _as_choice({key: value for key, value in field.items() if key in KEYWORDS})
    if shown.get("format") not in FORMATS:
        shown.pop("format", None)
    if "titled choices" in revision.unknown and (titled := shown.pop("oneOf", None)):
        shown["enum"] = [one.get("const") for one in titled]
        shown["enumNames"] = [one.get("title", one.get("const")) for one in titled]
    items = shown.get("items") if shown.get("type") == "array" else None
    if isinstance(items, dict) and ("enum" in items or _are_titled(items.get("anyOf"))):
        if "multi-select" in revision.unknown:
            raise ToolError(f"This client's forms have no list of choices, as {excerpt(name)} is")
        items = _as_choice(items)
        kept = {key: items[key] for key in ("type", "enum", "anyOf") if key in items}
        return shown | {"items": kept} | present(default=_spelled(shown.get("default")))
    if shown.get("type") not in ("string", "number", "integer", "boolean"):
        raise ToolError(f"An elicitation takes flat fields, not {excerpt(name)}")
    return shown


def _as_choice(field: JSON) -> JSON:
    """A choice is among strings. The answer is converted back, as an argument is."""
    if "enum" not in field:
        return field
    spelled = {key: _spelled(field[key]) for key in ("enum", "default") if key in field}
    return field | spelled | {"type": "string"}


def _spelled(value: Any) -> Any:
    if isinstance(value, list):
        return [_spelled(item) for item in value if item is not None]
    return value if value is None else str(value)


def _are_titled(options: Any) -> bool:
    return bool(options) and all("const" in option for option in options)
