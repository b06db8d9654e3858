"""A long list in a result, written in batches so that other calls get their turns."""

import copy
import dataclasses
from contextlib import suppress
from functools import lru_cache
from inspect import getattr_static, isdatadescriptor, ismemberdescriptor
from typing import Any

from ..codecs import JsonCodec, whole_frame
from ..schemas.writing import Writer
from ..wire.errors import ToolError
from ..wire.flows import places_of_streams
from ..wire.foreign import FRAME, is_a
from ..wire.messages import SCALARS
from ..wire.models import is_model_class
from ..wire.rows import Rows, StreamInRow

LONG_LIST = 20_000
# A larger dict is a table itself, and not worth a search.
MOST_FIELDS = 100


class LongList(Rows[Any]):
    """Rows that were not returned as such."""


async def write_in_turns(writer: Writer, value: Any) -> Any:
    """What `writer.write(value)` gives."""
    if (lazy := _with_long_lists_as_rows(value)) is not value:
        data = None
        with suppress(ToolError):  # The schema may need to see the whole list.
            data = writer.write(lazy)
        if {type(place.stream) for place in places_of_streams([data])} == {LongList}:
            with suppress(StreamInRow):
                return await whole_frame(JsonCodec(), data)
    return writer.write(value)


def _with_long_lists_as_rows(value: Any, depth: int = 3) -> Any:
    """`value` itself if it holds none near its top."""
    kind: Any = type(value)
    if kind is list or kind is tuple or _is_frame(kind):
        # A slice, since another call may change the list between two batches.
        return LongList(value[:]) if len(value) > LONG_LIST else value
    fields = value if kind is dict else {at: getattr(value, at, None) for at in _fields_of(kind)}
    changed = {
        name: lazy
        for name, item in (fields.items() if depth and len(fields) <= MOST_FIELDS else ())
        if type(item) not in SCALARS
        and (lazy := _with_long_lists_as_rows(item, depth - 1)) is not item
    }
    if kind is dict or not changed:
        return value | changed if changed else value
    value = copy.copy(value)
    for name, lazy in changed.items():
        object.__setattr__(value, name, lazy)  # It may be frozen.
    return value


@lru_cache(maxsize=1024)
def _fields_of(kind: type) -> list[str]:
    """Of a dataclass. pydantic's serializers, and descriptors such as an ORM's, need real lists."""
    if not dataclasses.is_dataclass(kind) or is_model_class(kind):
        return []
    found = {one.name: getattr_static(kind, one.name, None) for one in dataclasses.fields(kind)}
    return [at for at, one in found.items() if ismemberdescriptor(one) or not isdatadescriptor(one)]


@lru_cache(maxsize=1024)
def _is_frame(kind: type) -> bool:
    return is_a(kind, FRAME)
