"""Reading pydantic's hints, and values by them. For writing, see `wire/models.py`."""

import re
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ..wire.encoding import dumps
from ..wire.errors import ToolError
from ..wire.messages import JSON
from ..wire.models import Serializer, core_schema
from . import portable
from .rules import ALIASES, CODE, Code, Invalid, Rule, compile_rule
from .validation import compile_schema, filled, pattern_check

# pydantic tries every member of a union, at every level. This many tries take about 0.2 s.
MOST_TRIES = 1_000_000


def belongs_to_pydantic(hint: Any) -> bool:
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    its_alias = getattr(hint, "__module__", None) == "pydantic.types" and hasattr(hint, "__value__")
    return its_alias or any(hasattr(hint, mark) for mark in marks)


def is_field(item: Any) -> bool:
    """Whether it is a `Field(...)`."""
    return hasattr(item, "json_schema_extra")


def is_constraint(item: Any) -> bool:
    return type(item).__module__.startswith(("annotated_types", "pydantic"))


def default_of(field: Any) -> tuple[Any, Callable[[], Any]] | None:
    """If it has a default: that, or a function if it is made anew, and what gives it."""
    if field.is_required():
        return None
    make = partial(field.get_default, call_default_factory=True)
    return field.default_factory or field.default, make


def validated(name: str, hint: Any, make: Callable[[], Any]) -> Callable[[], Any]:
    """What gives a default under `Field(validate_default=True)`."""
    from pydantic import Field, create_model

    holder: Any = create_model(f"the default of {name}", value=(hint, Field(alias="value")))
    return lambda: holder(value=make()).value


def paths_of(field: Any) -> list[list[Any]]:
    """Where its aliases say that a field's value is. Most paths are a single name."""
    alias = field.validation_alias or field.alias
    choices = getattr(alias, "choices", [alias] if alias else [])
    return [getattr(choice, "path", [choice]) for choice in choices]


def pydantic_schema(hint: Any, output: bool) -> JSON:
    """The schema, with the code that has pydantic read or write the whole value."""
    from pydantic import PydanticUserError
    from pydantic_core import SchemaError

    try:
        with warnings.catch_warnings():  # Of an alias or a default, which `fields` has seen to.
            warnings.filterwarnings("ignore", ".* was provided to the `Field")
            return _output_schema(hint) if output else _input_schema(hint)
    except (PydanticUserError, SchemaError, ToolError) as error:
        raise TypeError(getattr(error, "message", error)) from error


def _output_schema(hint: Any) -> JSON:
    def check(data: Any) -> Any:
        return compile_once().check(data)

    serializer = Serializer(hint)
    schema = _generate(serializer.schema, output=True)
    published = portable.for_output(portable.public(schema))
    compile_once = cache(partial(compile_schema, published, formats=True))
    return {**schema, CODE: Code(check, serializer=serializer)}


def _input_schema(hint: Any) -> JSON:
    from pydantic_core import SchemaValidator, ValidationError

    def read(value: Any) -> Any:
        encoded = dumps(value)
        if rule.is_recursive and _tries(rule, value, {}) > MOST_TRIES + len(encoded):
            raise Invalid("The value is nested too deeply for a union with no discriminator")
        try:
            return validator.validate_json(encoded)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            raise Invalid(first["msg"], first["loc"]) from error

    schema = _generate(core_schema(hint, lambda node, config: node), output=False)
    rule = compile_rule(schema)
    bounded = core_schema(hint, partial(_bounded, rule.is_recursive))
    validator = SchemaValidator(bounded, _use_prebuilt=False)
    return {**schema, CODE: Code(read, whole=True)}


def _bounded(recursive: bool, node: JSON, config: JSON) -> Any:
    """The same check, with one error for a whole collection, and no step of unbounded cost."""
    from pydantic_core import SchemaValidator
    from pydantic_core import core_schema as core

    kind, pattern, ref = node["type"], node.get("pattern"), node.get("ref")
    if kind == "dict" and node.get("keys_schema", {}).get("type") in ("int", "decimal", "uuid"):
        key = SchemaValidator(node.pop("keys_schema")).validate_strings
        return core.no_info_after_validator_function(
            lambda pairs: filled({}, [(key(name), item) for name, item in pairs.items()]),
            node | {"fail_fast": True, "ref": None},
            ref=ref,
        )
    if kind in ("list", "tuple", "deque", "dict", "ordered-dict", "counter"):
        return node | {"fail_fast": True}
    if kind in ("set", "frozenset"):
        items = core.list_schema(node.pop("items_schema", None), fail_fast=True)
        gather = core.no_info_after_validator_function(lambda some: filled(set(), some), items)
        return core.chain_schema([gather, node | {"strict": False, "ref": None}], ref=ref)
    if kind == "model" and hasattr(node["cls"], "__table__"):
        node.pop("post_init", None)
        fields = node | {"cls": Checked, "custom_init": False, "ref": None}
        return core.no_info_wrap_validator_function(partial(_table, node["cls"]), fields, ref=ref)
    if kind == "union" and recursive:
        message = "Input should fit one member of the union"
        return {"custom_error_type": "union", "custom_error_message": message} | node
    by_re = isinstance(pattern, re.Pattern) or config.get("regex_engine") == "python-re"
    if kind == "str" and pattern and by_re:
        check = pattern_check(re.compile(node.pop("pattern")))
        return core.no_info_after_validator_function(check, node | {"ref": None}, ref=ref)
    return node


class Checked:
    """Holds a model's fields, once pydantic has checked them, and runs none of its code."""


def _table(cls: Any, given: Any, check: Callable[[Any], Any]) -> Any:
    """The `__init__` of a SQLModel table takes the place of pydantic's checks."""
    checked = check(given)
    if cls.model_config.get("validate_assignment"):  # It runs the validators itself.
        return cls(**given)
    return cls(**{name: getattr(checked, name) for name in checked.__pydantic_fields_set__})


def _tries(rule: Rule, value: Any, known: dict[tuple[int, int], int]) -> int:
    if type(value) not in rule.entered:
        return 1
    if (key := (id(rule), id(value))) not in known:
        options = rule.closest(value) if "oneOf" in rule.schema else rule.options
        parts = [(None, option, value) for option in options] or rule.parts(value)
        known[key] = 1 + sum(_tries(part, item, known) for _, part, item in parts)
    return known[key]


def _generate(core: Any, *, output: bool) -> JSON:
    from enum import Flag

    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def generate_inner(self, schema: Any) -> Any:
            generated, kind, cls = super().generate_inner(schema), schema["type"], schema.get("cls")
            if kind == "enum" and issubclass(cls, Flag):
                self.resolve_ref_schema(generated).pop("enum", None)  # Its members combine.
            elif kind in ("model", "dataclass") and (output or hasattr(cls, "__pydantic_fields__")):
                own = self.resolve_ref_schema(generated)
                config, published = schema.get("config", {}), own.get("properties", {})
                aliases = _sent_as(cls) if output else _aliases(cls, config, published)
                own[ALIASES] = {name: to for name, to in aliases.items() if name not in published}
            elif kind in ("datetime", "time") and output and schema.get("tz_constraint") != "aware":
                generated.pop("format", None)  # Those formats demand an offset.
            return generated

    return portable.inline(Generator().generate(core, "serialization" if output else "validation"))


def _aliases(cls: Any, config: JSON, published: JSON) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for name, field in cls.__pydantic_fields__.items():
        paths = paths_of(field) + [[name]] * config.get("validate_by_name", False)
        names = [path[0] for path in paths if len(path) == 1]
        main = next((one for one in names if one in published), None)
        aliases |= {path[0]: main if main and len(path) == 1 else path[0] for path in paths}
    return aliases


def _sent_as(cls: Any) -> dict[str, Any]:
    """For a row in the model's place: what each field's name becomes, or None if it is excluded."""
    names: dict[str, Any] = {}
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():
        alias = field.serialization_alias or name
        names |= dict.fromkeys((name, alias), None if field.exclude else alias)
    return names
