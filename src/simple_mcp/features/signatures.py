"""A function's schemas and the reading of its arguments, worked out once for each function."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, get_args, get_origin

from ..schemas.fields import NO_DEFAULT, UNIONS, Field, by_json_name, field_of
from ..schemas.hints import ITERABLES
from ..schemas.portable import values_of
from ..schemas.reading import Reader
from ..schemas.writing import UNTYPED, Writer, writer_for
from ..wire.messages import JSON
from ..wire.rows import Rows
from .content import BYTES, is_content_type
from .docstrings import parse_docstring
from .parameters import Parameters, members, unbind
from .sdks import sdk_name

_known: weakref.WeakKeyDictionary[Any, dict[Any, "Signature"]] = weakref.WeakKeyDictionary()


class Signature(Parameters):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        # The hint of `**kwargs`, if the function has that.
        self.extras: Any = None
        fields = []
        for name, parameter in self.open.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.extras = parameter.annotation
            elif _is_mistaken_context(name, parameter.annotation):
                raise TypeError(f"Annotate {name} of {self.name} with simple_mcp.Context")
            else:
                default = NO_DEFAULT if parameter.default is parameter.empty else parameter.default
                fields.append(field_of(name, parameter.annotation, default))
        # By the names that a client uses.
        self.fields = by_json_name(fields)
        # Its schema can hold no mistake, and so need not be built until it is used.
        self.is_plain = _is_plain(self.extras or Any) and all(_is_plain(one.hint) for one in fields)
        self.arguments = Reader(self.fields, self.extras, self.reserved)
        self.read = self.arguments.read

    @cached_property
    def published(self) -> JSON:
        """The schema of the arguments, without the docstring's notes."""
        with _explained(f"The parameters of {self.name} have"):
            return self.arguments.published

    @cached_property
    def output(self) -> tuple[JSON, Writer]:
        with _explained(f"The return type of {self.name} has"):
            return writer_for(self.returns)

    @cached_property
    def records(self) -> Writer:
        """Where no schema is published, only a return type that names fields is held to."""
        with suppress(TypeError):
            schema, writer = self.output
            if values_of(schema, "properties"):
                return writer
        return UNTYPED

    @cached_property
    def streams(self) -> Literal["rows", "text"] | None:
        """What the return annotation says that an iterator's items are. Bytes count as text."""
        for hint in members(self.returns):
            if (origin := get_origin(hint) or hint) in (Rows, list):
                return "rows"
            items = members(get_args(hint)[0]) if origin in ITERABLES and get_args(hint) else [Any]
            if all(item in (str, *BYTES) for item in items):
                return "text"
            if not any(map(is_content_type, items)):
                return "rows"
        return None

    @cached_property
    def docs(self) -> tuple[str | None, dict[str, str]]:
        """The description, and each parameter's. Parsed at the first list, not at start-up."""
        names = {str(field.attribute) for field in self.fields.values()}
        return parse_docstring(self.doc or "", names | self.reserved)

    @cached_property
    def input_schema(self) -> JSON:
        properties, notes = dict(self.published["properties"]), self.docs[1]
        for name, field in self.fields.items():
            if note := _described(field) or notes.get(str(field.attribute)):
                properties[name] = {**properties[name], "description": note}
        return {**self.published, "properties": properties}


def signature_of(fn: Callable[..., Any]) -> Signature:
    target, positions, bound = unbind(fn)
    try:
        variants = _known.setdefault(target, {})
    except TypeError:  # It can't be hashed, or weakly referenced.
        variants = {}
    if (positions, bound) not in variants:
        variants[positions, bound] = Signature(fn)
    return variants[positions, bound]


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, NameError, RecursionError) as error:
        raise TypeError(f"{subject} no schema: {error}") from error


def _is_mistaken_context(name: str, hint: Any) -> bool:
    """It would be published as an argument, for the model to make up."""
    foreign = any(isinstance(one, type) and sdk_name(one) == "Context" for one in members(hint))
    return foreign or (name == "ctx" and hint is Any)


def _is_plain(hint: Any) -> bool:
    if get_origin(hint) in (list, *UNIONS):
        return all(map(_is_plain, get_args(hint)))
    return hint in (str, int, float, bool, type(None), Any)


def _described(field: Field) -> str | None:
    """A description in the annotation itself, which wins over the docstring's."""
    for item in getattr(field.hint, "__metadata__", ()):
        if description := item if isinstance(item, str) else getattr(item, "description", None):
            return description
    return None
