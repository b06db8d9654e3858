"""The single values that arguments may spell otherwise than msgspec would have them."""

import re
from collections.abc import Callable
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import msgspec

from .rules import Invalid

WITHOUT_SECONDS = re.compile(r"\A(\d{4}-\d\d-\d\d.)?\d\d:\d\d(?=[Zz+-]|\Z)")


def _read_time(hint: Any, value: Any) -> Any:
    if type(value) is str:
        value = WITHOUT_SECONDS.sub(r"\g<0>:00", value)
    return msgspec.convert(value, hint)


def _read_decimal(hint: Any, value: Any) -> Any:
    if not (number := msgspec.convert(value, hint)).is_finite():
        raise Invalid("Expected a finite decimal")
    return number


READERS: dict[Any, Callable[[Any, Any], Any]] = {
    datetime: _read_time,
    time: _read_time,
    Decimal: _read_decimal,
}
