"""Reading a call's arguments by their hints."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import msgspec

from ..wire.messages import JSON
from . import portable
from .conversions import converted
from .fields import Field
from .hints import Walk
from .rules import Rule, compile_rule, unknown_field


class Native(NamedTuple):
    """msgspec alone can build a value by its hint, once that value has passed the mirror."""

    mirror: Any
    hint: Any

    def accepts(self, value: Any) -> bool:
        try:
            msgspec.convert(value, self.mirror)
        except msgspec.ValidationError:
            return False
        return True


class Reader:
    """`extras` is the hint of any further arguments, which may have no name in `reserved`.

    The schema is made when it is first needed, and that raises TypeError if a hint has none.
    """

    def __init__(
        self, fields: dict[str, Field], extras: Any = None, reserved: Collection[str] = ()
    ) -> None:
        self._fields, self._extras = fields, extras
        self._hints = {name: field.hint for name, field in fields.items()}
        self._needed = {name for name, field in fields.items() if field.required or field.factory}
        # An aliased parameter's own name is among them, or it could be set with no check.
        self._reserved = {
            *reserved,
            *(field.attribute for field in fields.values()),
        } - fields.keys()

    @cached_property
    def rule(self) -> Rule:
        walk = Walk(output=False)
        schema = walk.record(self._fields)
        if self._extras:
            schema["additionalProperties"] = walk.schema(self._extras) or True
        return compile_rule(portable.explicit(walk.complete(schema)))

    @cached_property
    def published(self) -> JSON:
        return portable.for_input(portable.public(self.rule.schema))

    def read(self, arguments: JSON) -> JSON:
        """The keyword arguments for a call. Raises ValueError."""
        for name, value in arguments.items():
            if type(value) is not self._hints.get(name):
                break
        else:  # Each is of the very class that its hint names, as in most calls.
            if arguments.keys() >= self._needed:
                return arguments.copy()
        rule = self.rule
        if native := self._native.get(rule):
            try:
                msgspec.convert(arguments, native.mirror)
                return msgspec.convert(arguments, native.hint)  # type: ignore[no-any-return]
            except (msgspec.ValidationError, TypeError):
                pass  # They may yet convert. If not, the walk says why.
        arguments = rule.named(arguments)
        for name in arguments.keys() & self._reserved:
            raise unknown_field(name, self._fields)
        return rule.make(rule.map(arguments, self._read_one))  # type: ignore[no-any-return]

    def _read_one(self, rule: Rule, value: Any) -> Any:
        native = self._native.get(rule)
        if not (native and native.accepts(value)):
            value = converted(rule, value)
        if native and native.accepts(value):
            with suppress(msgspec.ValidationError, TypeError):
                return msgspec.convert(value, native.hint)
        return rule.build(value)

    @cached_property
    def _native(self) -> dict[Rule, Native]:
        """For all the arguments together, and for each."""
        by_rule = {self.rule.fields[name]: hint for name, hint in self._hints.items()}
        by_rule[self.rule] = TypedDict("Arguments", self._hints, total=False)  # type: ignore[operator]
        mirrors = {rule: rule.code and rule.code.mirror for rule in by_rule}
        return {rule: Native(mirrors[rule], by_rule[rule]) for rule in by_rule if mirrors[rule]}
