"""A type hint as a schema, as a reader of input, and as a check of output."""

from functools import cached_property
from typing import Annotated, Any, get_args, get_origin

import msgspec

from ..wire.encoding import pydantic_writer
from ..wire.messages import JSON
from . import portable
from .coercion import Rule, compile_rule
from .foreign import Foreign, read_foreign
from .rewriting import Convert, Rewriter, converter
from .validation import Schema, compile_schema, join_locations


class Shape:
    """Raises TypeError if the hint has no schema. `read` and `check_json` raise ValueError.

    A dict of `Field`s stands for a record with those fields.
    """

    def __init__(self, hint: Any, *, output: bool = False) -> None:
        rewriter = Rewriter(output)
        if isinstance(hint, dict):
            self.type = rewriter.record(hint)
            self.schema = rewriter.complete(rewriter.record_schema(self.type, hint))
        else:
            self.type = rewriter.rewrite(hint)
            self.schema = rewriter.complete(rewriter.schema_of(self.type))
        self._native = rewriter.native
        self._plain_record = isinstance(hint, dict) and rewriter.native and not rewriter.rewrote
        self._reader: tuple[frozenset[str] | None, Schema | None, Convert] | None = None

    @cached_property
    def published(self) -> JSON:
        schema = portable.optional_by_absence(self.schema)
        return {keyword: value for keyword, value in schema.items() if keyword != "title"}

    @cached_property
    def rule(self) -> Rule:
        return compile_rule(self.schema, fill=True)

    def read(self, value: Any) -> Any:
        if self._reader is None:
            self._reader = self._flat_names(), self._pattern_guard(), converter(self.type)
        names, guard, convert = self._reader
        if names is not None and names.issuperset(value):
            try:
                return convert(value)
            except ValueError:
                pass  # It may yet convert.
        value = self.rule.apply(value)
        if guard:
            guard.check(value)
        try:
            return convert(value)
        except ValueError as error:
            raise ValueError(join_locations(str(error))) from error

    @cached_property
    def dump(self) -> Convert | None:
        """If the whole type is pydantic's: its own writer, with its aliases and computed fields."""
        bare = get_args(self.type)[0] if get_origin(self.type) is Annotated else self.type
        hint = bare.pydantic_hint if isinstance(bare, Foreign) else None
        return pydantic_writer(hint) if hint else None

    def prune(self, data: Any) -> bool:
        """Remove the fields that the type doesn't declare, as of a subclass. True if any went."""
        return self._closed_rule.prune(data)

    @cached_property
    def _closed_rule(self) -> Rule:
        return compile_rule(portable.explicit(self.schema), fill=False)

    def check_json(self, encoded: bytes) -> None:
        if self._native:
            self._decode(encoded)
        else:
            self._validator.check_json(encoded)

    @cached_property
    def _decode(self) -> Convert:
        return msgspec.json.Decoder(self.type, dec_hook=read_foreign).decode

    @cached_property
    def _validator(self) -> Schema:
        return compile_schema(portable.with_unicode_classes(self.schema))

    def _flat_names(self) -> frozenset[str] | None:
        """The fields of a record that the decoder alone can judge, with no user code to run."""
        nested = portable.count_keyword(self.schema, "properties") > 1
        guarded = portable.count_keyword(self.schema, "pattern")
        if self._plain_record and not (nested or guarded):
            return frozenset(self.schema["properties"])
        return None

    def _pattern_guard(self) -> Schema | None:
        """msgspec matches with `re`, where a near miss can take exponential time."""
        if not portable.count_keyword(self.schema, "pattern"):
            return None
        try:
            return self._validator
        except ValueError:  # A pattern in a syntax that only Python has.
            return None
