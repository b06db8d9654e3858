"""Codecs: bytes to messages and messages to bytes, a piece at a time."""

import gc
import re
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from typing import Any

import msgspec

from .wire.encoding import HoldsStreams, dumps
from .wire.errors import INVALID_REQUEST, PARSE_ERROR, MCPError, over
from .wire.flows import Flow, inline

__all__ = ["Codec", "Decoder", "JsonCodec", "LineDecoder", "NdjsonCodec", "SseCodec", "resolve"]

BOM = b"\xef\xbb\xbf"

# Where clients put the id: ahead of the parameters, or at the very end.
_ID = rb'"id"\s*:\s*(-?[1-9]\d{0,17}|0|"[ !#-\[\]-~]{0,128}")\s*'
_START = rb"(?:%b)?(?:data:)?\s*\{\s*" % BOM
LEADING_ID = re.compile(_START + rb'(?:"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*,\s*)*' + _ID + b",")
TRAILING_ID = re.compile(rb'"jsonrpc"\s*:\s*"2\.0"\s*,\s*' + _ID + rb"\}\s*\Z")
METHOD_FIRST = re.compile(rb'\s*\{\s*"method"')
BLANK_LINES = re.compile(rb"\n\n\n+")
ID_WINDOW = 512
# A frame of this size has too few brackets to fill the stack.
SHALLOW_SIZE = 512


class Decoder:
    """Reads one message, which the end of the input ends.

    `feed` and `end` give messages, with an `MCPError` in the place of one that is refused.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._pieces: list[bytes] = []
        self._size = 0

    @property
    def is_empty(self) -> bool:
        """Whether it holds nothing of an unfinished message."""
        return not self._pieces

    def end(self) -> list[Any]:
        frame = self.take()
        return [] if frame is None else [self.parse(frame)]

    def add(self, piece: bytes) -> list[Any]:
        """Keep a piece of the current frame. Gives the refusal once, as the limit is passed."""
        was_within = self._size <= self.limit
        self._size += len(piece)
        if was_within and piece:
            self._pieces.append(piece)
            if self._size > self.limit:
                cause = f"The message is {over('message_size', self.limit)}"
                head, self._pieces = b"".join(self._pieces)[: min(ID_WINDOW, self.limit)], []
                return [_with_id(MCPError(INVALID_REQUEST, cause, status=413), head)]
        return []

    feed = add

    def take(self) -> bytes | None:
        """End the current frame and return it, unless it was refused."""
        frame = b"".join(self._pieces) if self._size <= self.limit else None
        self._pieces, self._size = [], 0
        return frame

    def parse(self, frame: bytes) -> Any:
        return _parse_json(frame)

    def _unless_blank(self, frame: bytes | None) -> list[Any]:
        return [self.parse(frame)] if frame and frame.removeprefix(BOM).strip() else []


class LineDecoder(Decoder):
    """Reads a message from each line that is not blank."""

    separator = b"\n"
    # The two ends of the current line, and its refusal if that waits for the id at its end.
    _head = _tail = b""
    _refusal: MCPError | None = None

    def add(self, piece: bytes) -> list[Any]:
        self._head = (self._head + piece[:ID_WINDOW])[:ID_WINDOW]
        self._tail = (self._tail + piece[-ID_WINDOW:])[-ID_WINDOW:]
        refusals = super().add(piece)
        if (
            refusals
            and refusals[0].request_id is None
            and METHOD_FIRST.match(self._head[: self.limit])
        ):
            self._refusal = refusals.pop()
        return refusals

    def feed(self, data: bytes) -> list[Any]:
        messages, start = [], 0
        while (end := data.find(self.separator, start)) >= 0:  # Many times as fast as `split`.
            piece, start = data[start:end], end + len(self.separator)
            if self._size or len(piece) > self.limit:
                messages += self.add(piece) + self.end()
            else:
                messages += self._unless_blank(piece)
        return messages + self.add(data[start:]) if start < len(data) else messages

    def end(self) -> list[Any]:
        frame, tail, refusal = self.take(), self._tail, self._refusal
        self._head, self._tail, self._refusal = b"", b"", None
        if refusal:
            return [_with_id(refusal, tail)]
        return self._unless_blank(frame)


class EventDecoder(Decoder):
    """Reads a message from the `data` lines of each server-sent event."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._lines = Decoder(limit + len(BOM + b"data: "))
        self._after_return = False

    @property
    def is_empty(self) -> bool:
        return super().is_empty and self._lines.is_empty

    def feed(self, data: bytes) -> list[Any]:
        if not data:
            return []
        # CRLF is one line end, even if it arrives in two pieces.
        fresh = data.removeprefix(b"\n") if self._after_return else data
        self._after_return = data.endswith(b"\r")
        lines = fresh.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return list(self._read(BLANK_LINES.sub(b"\n\n", lines)))

    def end(self) -> list[Any]:
        return list(self._read(b"\n\n"))

    def _read(self, data: bytes) -> Iterator[Any]:
        for position, piece in enumerate(data.split(b"\n")):
            if position:
                yield from self._end_line()
            for long_line in self._lines.add(piece):
                for refusal in self.add(b" " * (self.limit + 1)):  # One such line sinks its event.
                    if refusal.request_id is None:
                        refusal.request_id = long_line.request_id
                    yield refusal

    def _end_line(self) -> list[Any]:
        line = self._lines.take()
        if line is None:
            return []
        name, _, value = line.removeprefix(BOM).partition(b":")
        if name == b"data":
            return self.add((b"\n" if self._size else b"") + value.removeprefix(b" "))
        return [] if line else self._unless_blank(self.take())


class Codec:
    """A media type and its framing. Subclass it, and override what differs."""

    media_type: str
    # Whether one body can carry many messages.
    framed = True
    prefix = b""
    suffix = b""
    # What a reader skips between messages.
    keep_alive = b""
    decoder: type[Decoder] = Decoder

    def decode(self, body: bytes) -> list[Any]:
        """The messages of a whole body within the size limit."""
        if self.decoder is Decoder:
            return [_parse_json(body)]
        decoder = self.decoder(len(body))
        return decoder.feed(body) + decoder.end()

    def encode(self, message: Any) -> bytes | AsyncIterable[bytes]:
        """One frame: whole, or in chunks if the message holds streams."""
        try:
            return self.prefix + dumps(message, inline) + self.suffix
        except HoldsStreams:
            return Flow(message, self.prefix, self.suffix)


class JsonCodec(Codec):
    media_type = "application/json"
    framed = False
    keep_alive = b" "


class NdjsonCodec(Codec):
    media_type = "application/x-ndjson"
    suffix = keep_alive = b"\n"
    decoder = LineDecoder


class SseCodec(Codec):
    media_type = "text/event-stream"
    prefix = b"event: message\ndata: "
    suffix = b"\n\n"
    keep_alive = b": keep-alive\n\n"
    decoder = EventDecoder


async def resolve(message: Any) -> Any:
    """A plain copy of `message` with its streams read into strings, for a format not on JSON."""
    return msgspec.json.decode(await whole_frame(JsonCodec(), message))


async def whole_frame(codec: Codec, message: Any) -> bytes:
    body = codec.encode(message)
    return body if isinstance(body, bytes) else b"".join([chunk async for chunk in body])


async def chunks_of(body: Any) -> AsyncGenerator[bytes, None]:
    """What a codec has encoded, whether whole or not."""
    if isinstance(body, bytes):
        yield body
        return
    chunks = aiter(body)
    try:
        async for chunk in chunks:
            yield chunk
    finally:
        if hasattr(chunks, "aclose"):
            await chunks.aclose()


def _parse_json(frame: bytes) -> Any:
    # Deep in a parse the stack is full, and a finalizer that the collector ran there would fail.
    if pauses := len(frame) > SHALLOW_SIZE and gc.isenabled():
        gc.disable()
    try:
        return msgspec.json.decode(frame.removeprefix(BOM))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error)
    except RecursionError:
        cause = "the JSON is nested too deeply"
    finally:
        if pauses:
            gc.enable()
    return _with_id(MCPError(PARSE_ERROR, f"Parse error: {cause}"), frame)


def _with_id(error: MCPError, frame: bytes) -> MCPError:
    """Without the id, the client would wait for its reply until it timed out."""
    found = LEADING_ID.match(frame[:ID_WINDOW]) or TRAILING_ID.search(frame[-ID_WINDOW:])
    error.request_id = msgspec.json.decode(found[1]) if found else None
    return error
