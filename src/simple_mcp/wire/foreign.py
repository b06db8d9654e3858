"""The values of numpy, pandas and database drivers. None of those is ever imported here."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .errors import ToolError
from .messages import JSON

# Each class by its module and name. A value's module is loaded already.
ARRAYS = ("numpy.ndarray", "numpy.generic")
FRAME, SERIES = "pandas.DataFrame", "pandas.Series"
FRAME_READERS = ("pandas.io.parsers.TextFileReader", "pandas.io.json._json.JsonReader")
COLUMNS = ("pandas.Index", "pandas.api.extensions.ExtensionArray")
SPANS = ("pandas.Period", "pandas.Interval")
MISSING = ("pandas.api.typing.NAType", "pandas.api.typing.NaTType")
RECORDS = ("sqlite3.Row", "asyncpg.Record")
ORM_ROW = "sqlalchemy.engine.Row"
ADDRESSES = tuple(f"ipaddress.IPv{v}{kind}" for v in "46" for kind in ("Address", "Network"))

FRAME_SLICE = 1000


def is_a(cls: Any, *names: str) -> bool:
    """Whether `cls` is, or derives from, a class with one of these full names."""
    places = (name.rpartition(".") for name in names)
    classes = tuple(getattr(sys.modules.get(module), name, ()) for module, _, name in places)
    return isinstance(cls, type) and issubclass(cls, classes)


def is_missing(value: Any) -> bool:
    return is_a(type(value), *MISSING)


def converter_for(cls: type) -> Any:
    """The function that turns a value of `cls` into built-in types, or None."""
    converters: dict[tuple[str, ...], Any] = {
        ARRAYS: _array,
        MISSING: lambda missing: None,
        (FRAME,): lambda frame: list(frame_rows(frame)),
        (SERIES,): _series,
        COLUMNS: lambda column: _cells(sys.modules["pandas"].Series(column)),
        RECORDS: lambda row: _record(list(row.keys()), row),
        (ORM_ROW,): lambda row: _record(row._fields, row),
        ADDRESSES + SPANS: str,
    }
    return next((convert for names, convert in converters.items() if is_a(cls, *names)), None)


def rows_of(source: Any) -> Any:
    """What to iterate for the rows of `source`: a frame itself gives only its columns' names."""
    if is_a(type(source), *FRAME_READERS):
        return _rows_in_chunks(source)
    return frame_rows(source) if is_a(type(source), FRAME) else source


def _rows_in_chunks(reader: Any) -> Iterator[JSON]:
    with reader:
        for frame in reader:
            yield from frame_rows(frame)


def frame_rows(frame: Any) -> Iterator[JSON]:
    for start in range(0, len(frame), FRAME_SLICE):
        part = frame.iloc[start : start + FRAME_SLICE]
        part = part.reset_index(allow_duplicates=True) if _has_labels(part) else part
        names, columns = list(part.columns), (_cells(column) for _, column in part.items())
        yield from (_record(names, row) for row in zip(*columns, strict=True))


def _has_labels(table: Any) -> bool:
    """An index of integers with no name only counts the rows. Any other is part of the data."""
    return table.index.name is not None or table.index.dtype.kind not in "iu"


def _series(series: Any) -> Any:
    if series.index.nlevels > 1:  # No object can have such keys.
        return series.to_frame("value" if series.name is None else series.name)
    # `value_counts` leaves the index of a nameless series nameless too.
    is_tally = series.name in ("count", "proportion") and type(series.index).__name__ == "Index"
    if is_tally or _has_labels(series):
        return _record(list(series.index), _cells(series))
    return _cells(series)


def _cells(series: Any) -> list[Any]:
    pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
    return [None if missing else cell for cell, missing in pairs]


def _array(array: Any) -> Any:
    if names := array.dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in names}
    # In units that Python lacks, a time would become a bare integer.
    too_fine = array.dtype.kind == "M" and array.dtype.name.endswith(("ns]", "ps]", "fs]", "as]"))
    if too_fine or array.dtype.kind == "m":
        array = array.astype(f"{array.dtype.kind}8[us]")
    return array.tolist()


def _record(names: Any, cells: Any) -> JSON:
    record = dict(zip(names, cells, strict=True))
    if len(record) < len(names):
        raise ToolError("Cannot send a row in which two columns have the same name")
    return record


def error_if_expired(model: Any, wanted: Iterable[str]) -> ToolError | None:
    """After a commit SQLAlchemy takes a model's fields out, and an encoder would find none."""
    expired = getattr(getattr(model, "_sa_instance_state", None), "expired_attributes", None)
    if expired and not expired.isdisjoint(wanted):
        name = type(model).__name__
        advice = "refresh it first, or give its session expire_on_commit=False"
        return ToolError(f"Cannot send a {name} whose fields have expired: {advice}")
    return None
