"""Values to JSON: as bytes at once, or as a `Flow` if they hold streams."""

import os
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import lru_cache
from typing import Any, get_args, overload

import msgspec

from .errors import ToolError
from .messages import JSON
from .sources import CHUNK_SIZE, Source, adopt
from .streams import Blob, Stream, utf8

# Stands in for a stream while the rest is encoded: valid JSON never holds a NUL.
GAP = b"\0"
# Legal inside a JSON string, but some line readers split there.
LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\u2028\u2029\x85"]


class Prepared(dict[str, Any]):
    """A result with fields that are shared between requests, and were encoded once."""

    encoded: dict[str, msgspec.Raw]

    def copy(self) -> "Prepared":
        copied = Prepared(self)
        copied.encoded = self.encoded
        return copied


class HoldsStreams(Exception):
    """Stops the one-step encoder at the first stream."""


def simplify(value: Any) -> Any:
    """Something that msgspec can encode in place of `value`. Never its `repr`."""
    if isinstance(value, Stream):
        raise HoldsStreams
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__pydantic_serializer__"):
        return _class_writer(type(value))(value)
    if isinstance(value, Mapping):
        return dict(value)
    for builtin in (str, int, float):
        if isinstance(value, builtin):
            return str.__str__(value) if builtin is str else builtin(value)
    raise ToolError(f"Cannot send a value of type {type(value).__name__}")


def from_another_sdk(cls: Any) -> bool:
    package = cls.__module__.partition(".")[0] if isinstance(cls, type) else None
    return package in ("mcp", "mcp_types", "fastmcp")


def pydantic_writer(hint: Any) -> Callable[[Any], Any]:
    """Gives a value as pydantic writes it for JSON, but with its streams and NaN left in place."""
    from pydantic import TypeAdapter

    for cls in (hint, *get_args(hint)):
        # As data, such a result would go out as a success whatever it says.
        if from_another_sdk(cls) and cls.__name__.endswith(("Result", "Content", "Resource")):
            raise ToolError(f"Cannot send the SDK's {cls.__name__}: use ToolResult, Text or Image")
    # In a list, since a model itself takes no settings from outside.
    config: Any = {**getattr(hint, "model_config", {}), "ser_json_inf_nan": "constants"}
    dump = TypeAdapter(list[hint], config=config).dump_python

    def write(value: Any) -> Any:
        unknown: dict[str, Any] = {}

        def leave_mark(item: Any) -> str:
            mark = f"\0{id(item)}"
            unknown[mark] = item
            return mark

        (data,) = dump([value], mode="json", by_alias=True, warnings=False, fallback=leave_mark)
        return _map_strings(data, lambda text: unknown.get(text, text)) if unknown else data

    return write


_class_writer: Callable[[type], Callable[[Any], Any]] = lru_cache(maxsize=1024)(pydantic_writer)


def _inline(value: Any) -> Any:
    """As `simplify`, but a small stream that is in memory anyway needs no flow."""
    content = value.source if isinstance(value, Stream) else None
    if not isinstance(content, (str, bytes)) or len(content) > CHUNK_SIZE:
        return simplify(value)
    data = utf8(content) if isinstance(content, str) else content
    return data if isinstance(value, Blob) else data.decode(errors="replace")


def dumps(value: Any, hook: Callable[[Any], Any] = simplify) -> bytes:
    try:
        data = msgspec.json.encode(value, enc_hook=hook)
    except (UnicodeEncodeError, TypeError):  # A key that JSON lacks is for `plain` to refuse.
        data = msgspec.json.encode(_without_surrogates(plain(value)), enc_hook=hook)
    if not data.isascii():
        for raw, escaped in LINE_BREAKS:
            if raw[0] in data and raw[-1] in data:  # A search for one byte is far quicker.
                data = data.replace(raw, escaped)
    return data


@overload
def plain(value: JSON) -> JSON: ...
@overload
def plain(value: object) -> Any: ...
def plain(value: object) -> Any:
    """A deep copy of `value` in built-in types, with its streams left in place."""
    kept: Any = (*Stream.kinds, msgspec.Raw)
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=simplify, builtin_types=kept)
    except TypeError as error:
        if "keys are supported" not in str(error):  # Not msgspec's, so it may hold anything.
            raise
        raise ToolError("Cannot send a dict whose keys are not strings or numbers") from error


def encode(message: Any, prefix: bytes = b"", suffix: bytes = b"") -> "bytes | Flow":
    """One frame: the JSON of `message` between `prefix` and `suffix`."""
    result = message.get("result") if type(message) is dict else None
    if type(result) is Prepared:
        message = {**message, "result": {**result, **result.encoded}}
    try:
        return b"".join((prefix, dumps(message, _inline), suffix))
    except HoldsStreams:
        return Flow(message, prefix, suffix)


class Flow:
    """A frame that is encoded as it is read. Each chunk but the last ends inside a string."""

    def __init__(self, message: Any, prefix: bytes = b"", suffix: bytes = b"") -> None:
        self.streams: list[Stream] = []
        self._suffix = suffix
        self._position = 0
        message = _without_surrogates(plain(message))
        result = message.get("result") if type(message) is dict else None
        result = result if isinstance(result, dict) and "jsonrpc" in message else {}
        self.is_tool_result = type(result.get("content")) is list
        self._has_blocks = bool(result.get("content"))
        if self.is_tool_result:
            # `content` and `isError` go last, so that a late failure can still change both.
            last = {key: result.pop(key) for key in ("content", "isError") if key in result}
            message["result"] = message.pop("result") | last
        self._parts = dumps(message, self._leave_gap).split(GAP)
        self._parts[0] = prefix + self._parts[0]
        adopt(stream.source for stream in self.streams if isinstance(stream.source, Source))

    def _leave_gap(self, stream: Stream) -> msgspec.Raw:
        self.streams.append(stream)
        return msgspec.Raw(b'"' + GAP + b'"')

    async def ready(self) -> None:
        """Wait until the first stream has something to send."""
        if isinstance(source := self.streams[0].source, Source):
            await source.peek()

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        pending = b""
        for position, stream in enumerate(self.streams):
            pending += self._parts[position]
            escape = _base64 if isinstance(stream, Blob) else _escaped
            async with aclosing(escape(stream)) as chunks:
                async for chunk in chunks:
                    yield pending + chunk
                    # Only now is it certain that the reader took that chunk.
                    pending, self._position = b"", position
        yield pending + self._parts[-1] + self._suffix

    def failed_ending(self, text: str) -> bytes:
        """What ends a tool result, after the last chunk taken, as valid JSON that says `text`."""
        rest = b"".join(self._parts[self._position + 1 :])
        blocks = rest[: rest.rindex(b"]")] + (b"," if self._has_blocks else b"")
        block = dumps({"type": "text", "text": text})
        return blocks + block + b'],"isError":true}}' + self._suffix


async def _escaped(stream: Any) -> AsyncGenerator[bytes, None]:
    async with aclosing(stream.__aiter__()) as pieces:
        async for piece in pieces:
            yield dumps(piece)[1:-1]


async def _base64(stream: Any) -> AsyncGenerator[bytes, None]:
    from pybase64 import b64encode

    carried = b""
    async with aclosing(stream.raw()) as pieces:
        async for piece in pieces:
            data = carried + piece
            whole = len(data) - len(data) % 3  # Padding may come only at the very end.
            carried = data[whole:]
            yield b64encode(memoryview(data)[:whole])
    if carried:
        yield b64encode(carried)


def _without_surrogates(value: Any) -> Any:
    return _map_strings(value, lambda text: text if text.isascii() else utf8(text).decode())


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_strings(item, change) for item in value]
    return value


def digest(value: Any) -> str:
    """A short fingerprint of a JSON value, whatever the order of its keys."""
    from hashlib import sha256

    canonical = msgspec.json.encode(msgspec.json.decode(dumps(value)), order="sorted")
    return sha256(canonical).hexdigest()[:32]
