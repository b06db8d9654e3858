"""Questions to the client and their answers, as one run of a handler sees them."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from ..wire.encoding import digest
from ..wire.errors import INVALID_PARAMS, MCPError
from ..wire.messages import JSON

T = TypeVar("T")


class InputRequired(BaseException):
    """Ends a run that has asked. It is no `Exception`, so that handlers don't catch it."""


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
        self.rounds = 0
        # Where the client can't just send its request again: it is told, and asked once more.
        self.on_malformed: Callable[[MCPError], object] | None = None
        self._asked: Counter[str] = Counter()

    def take_pending(self) -> dict[str, JSON]:
        """The questions of the run that has ended. The next one starts afresh."""
        pending, self.pending, self._asked = self.pending, {}, Counter()
        return pending

    def ask(self, method: str, params: JSON, key: str | None, read: Callable[[Any], T]) -> T:
        question = {"method": method, "params": params}
        # From the content and not the order, which `gather` doesn't keep between runs.
        key = key or f"{method.partition('/')[0]}-{digest(question)[:8]}"
        self._asked[key] += 1
        if self._asked[key] > 1:
            key = f"{key}-{self._asked[key]}"
        identity = identity_of(key, question)
        if key in self.offered and (self.offered_for is None or identity in self.offered_for):
            self.answers.setdefault(identity, self.offered[key])
        if identity in self.answers:
            try:
                return read(self.answers[identity])
            except ValueError as error:
                if not self.on_malformed:
                    raise malformed(error) from None
                self.on_malformed(malformed(error))
                del self.answers[identity]
        self.pending[key] = question
        raise InputRequired


def reader_of(reply: type[T]) -> Callable[[Any], T]:
    return lambda response: msgspec.convert(response, reply)


def identity_of(key: str, question: JSON) -> str:
    return digest([key, question])


def malformed(error: ValueError) -> MCPError:
    return MCPError(INVALID_PARAMS, f"The client's answer is malformed: {error}")
