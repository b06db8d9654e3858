"""Questions to the client and their answers, as one run of a handler sees them."""

import dataclasses
from collections import Counter
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

import msgspec

from ..schemas.fields import Field
from ..schemas.shapes import Shape
from ..schemas.validation import compile_schema
from ..wire.encoding import digest
from ..wire.errors import INVALID_PARAMS, MCPError, ToolError, excerpt
from ..wire.messages import JSON, present

T = TypeVar("T")

# Tasks and threads inherit it from the run that started them. A first run sets none.
_current_run: ContextVar[object] = ContextVar("current_run")


class Unanswered(BaseException):
    """Ends a run that has asked. It is no `Exception`, so that handlers don't catch it."""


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


class Sample(msgspec.Struct, rename="camel"):
    """What the client's model wrote."""

    role: Literal["user", "assistant"]
    content: JSON | list[JSON]
    model: str
    stop_reason: str | None = None

    @property
    def text(self) -> str:
        blocks = self.content if isinstance(self.content, list) else [self.content]
        return "".join(str(block["text"]) for block in blocks if "text" in block)


class Root(msgspec.Struct):
    uri: str
    name: str | None = None


class Roots(msgspec.Struct):
    roots: list[Root]


class Choice(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: JSON | None = None


class Questions:
    """The answers so far, and what the current run still needs."""

    def __init__(self) -> None:
        self.state: JSON = {}
        # By the digest of key and question, so that an answer can't pass to another question.
        self.answers: JSON = {}
        # This round's answers by key, and the digests of what they answer, if that is known.
        self.offered: JSON = {}
        self.offered_for: list[str] | None = None
        self.pending: dict[str, JSON] = {}
        self._asked: Counter[str] = Counter()
        self._run: object = None

    def next_run(self) -> None:
        self.pending, self._asked, self._run = {}, Counter(), object()
        _current_run.set(self._run)

    def is_from_earlier_run(self) -> bool:
        """Whether the calling task or thread was started before the current run."""
        return self._run is not None and _current_run.get(None) is not self._run

    def ask(self, method: str, params: JSON, key: str | None, reply: type[T]) -> T:
        question = {"method": method, "params": params}
        # From the content and not the order, which `gather` doesn't keep between runs.
        key = key or f"{method.partition('/')[0]}-{digest(question)[:8]}"
        self._asked[key] += 1
        if self._asked[key] > 1:
            key = f"{key}-{self._asked[key]}"
        identity = digest([key, question])
        if key in self.offered and (self.offered_for is None or identity in self.offered_for):
            self.answers.setdefault(identity, self.offered[key])
        if identity not in self.answers:
            self.pending[key] = question
            raise Unanswered
        try:
            return msgspec.convert(self.answers[identity], reply)
        except ValueError as error:
            raise malformed(error) from None

    def pending_digests(self) -> list[str]:
        return [digest([key, question]) for key, question in self.pending.items()]


def malformed(error: ValueError) -> MCPError:
    return MCPError(INVALID_PARAMS, f"The client's answer is malformed: {error}")


class Form:
    """The fields of an elicitation: a flat record type, one plain type, or a JSON Schema."""

    def __init__(self, schema: Any) -> None:
        self._reader: Any = compile_schema(schema) if isinstance(schema, dict) else Shape(schema)
        self._wrapped = self._reader.published.get("type") != "object"
        if isinstance(schema, dict):
            if self._wrapped:
                raise ToolError('The schema of an elicitation needs "type": "object"')
            self.schema = schema
            return
        if self._wrapped:
            self._reader = Shape({"value": Field(schema, required=True)})
        fields = self._reader.published.get("properties", {})
        required = self._reader.published.get("required")
        self.schema = present(type="object", properties=fields, required=required)
        for name, field in fields.items():
            if not _is_flat(field):
                raise ToolError(f"An elicitation takes flat fields, not {excerpt(name)}")

    def answer(self, choice: Choice) -> Answer[Any]:
        if choice.action != "accept":
            return Answer(choice.action, None)
        try:
            data = self._reader.read(choice.content or {})
        except ValueError as error:
            raise malformed(error) from None
        return Answer("accept", data["value"] if self._wrapped else data)


_form_of_type = lru_cache(maxsize=256)(Form)


def form_for(schema: Any) -> Form:
    if schema is None:
        schema = {"type": "object", "properties": {}}
    if isinstance(schema, (list, set, str)):
        raise ToolError("A form is a type or a JSON Schema. For a choice, use Literal[...]")
    return Form(schema) if isinstance(schema, dict) else _form_of_type(schema)


def _is_flat(field: JSON) -> bool:
    if field.get("type") == "array":
        return isinstance(field.get("items"), dict) and "enum" in field["items"]
    return field.get("type") in ("string", "number", "integer", "boolean")
