"""What `Annotated` says, in msgspec's, pydantic's or annotated-types' words, as `Meta`."""

from typing import Any, get_args

import msgspec

from ..wire.messages import JSON
from .foreign import belongs_to_pydantic

CONSTRAINTS = {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern"}
FIELD_NOTES = ("title", "description", "examples")


def read_metadata(metadata: list[Any]) -> tuple[list[msgspec.Meta], list[msgspec.Meta] | None]:
    """What describes and what constrains. The second is None if only pydantic can enforce it."""
    notes: list[msgspec.Meta] = []
    constraints: list[msgspec.Meta] = []
    needs_pydantic = False
    pending = list(metadata)
    while pending:
        item = pending.pop(0)
        if isinstance(item, str):
            notes.append(msgspec.Meta(description=item))
        elif isinstance(item, msgspec.Meta):
            notes.append(msgspec.Meta(**_settings(item, (*FIELD_NOTES, "extra_json_schema"))))
            if settings := _settings(item, (*CONSTRAINTS, "tz")):
                constraints.append(msgspec.Meta(**settings))
        elif hasattr(item, "json_schema_extra"):  # pydantic's `Field(...)`
            extra = item.json_schema_extra if isinstance(item.json_schema_extra, dict) else None
            notes.append(msgspec.Meta(**_settings(item, FIELD_NOTES), extra_json_schema=extra))
            pending += item.metadata
        elif getattr(item, "__is_annotated_types_grouped_metadata__", False):
            pending += item
        elif type(item).__module__.startswith(("annotated_types", "pydantic")):
            names = getattr(item, "__dataclass_fields__", None) or vars(item)
            settings = _settings(item, names)
            simple = all(isinstance(value, (int, float, str)) for value in settings.values())
            # pydantic has patterns of its own, and allows for rounding in a multiple.
            simple &= "pattern" not in settings and isinstance(settings.get("multiple_of", 1), int)
            if settings and simple and settings.keys() <= CONSTRAINTS:
                constraints.append(msgspec.Meta(**settings))
            else:
                needs_pydantic = True
        else:
            needs_pydantic |= belongs_to_pydantic(item)
    return notes, None if needs_pydantic else constraints


def has_own_constraints(metadata: list[Any]) -> bool:
    return bool(read_metadata([one for one in metadata if isinstance(one, msgspec.Meta)])[1])


def has_foreign_constraints(hint: Any) -> bool:
    others = [one for one in getattr(hint, "__metadata__", ()) if not isinstance(one, msgspec.Meta)]
    return read_metadata(others)[1] != [] or any(map(has_foreign_constraints, get_args(hint)))


def _settings(item: Any, names: Any) -> JSON:
    return {name: value for name in names if (value := getattr(item, name)) is not None}
