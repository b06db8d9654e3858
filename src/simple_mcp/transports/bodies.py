"""Reading a request's body: within its limit of size, and counted as input that is held."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import Context
from typing import Any

from ..codecs import Codec, Decoder
from ..protocol.dispatch import Dispatcher
from ..protocol.draining import drain
from ..wire.errors import INVALID_REQUEST, MCPError, over, unavailable
from ..wire.messages import error_reply
from ..wire.quotas import Reservation, weigh
from .exchange import Exchange
from .outlet import SHARED_LINE_HOLD
from .pipeline import Pipeline

# How long the start of a refused body is awaited, for the id in it.
PEEK_SECONDS = 0.2
DECODE_STEP = 16 * 1024


async def read_body(exchange: Exchange, held: Reservation, event: Any = None) -> bytes | None:
    """The body, whose first `event` may have been received. None if the client has left."""
    limit, pieces, size = exchange.limits.message_size, [], 0
    declared = exchange.headers.get(b"content-length", b"")
    try:
        if declared.isdigit() and int(declared[:20]) > limit:
            if b"expect" not in exchange.headers:  # Its start is on its way anyway.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PEEK_SECONDS):
                        pieces.append((event or await exchange.receive()).get("body", b""))
            raise _too_large(limit)
        while (event := event or await exchange.receive())["type"] == "http.request":
            pieces.append(piece := event.get("body", b""))
            if (size := size + len(piece)) > limit:
                raise _too_large(limit)
            held.resize(held.amount + weigh(piece))
            if not event.get("more_body"):
                return b"".join(pieces)
            event = None
    except MCPError as error:
        # With the id if the start shows it, or the official Python client hides the cause.
        start = b"".join(pieces[:8])[:DECODE_STEP]
        for refusal in Decoder(limit=len(start) - 1).feed(start):
            error.request_id = refusal.request_id
        raise
    exchange.close()
    return None


async def gather_messages(codec: Codec, body: bytes, most: int) -> list[Any]:
    """Those of a whole framed body. It stops soon after `most`."""
    decoder, messages = codec.decoder(len(body)), []
    async for piece in _steps(body):
        messages += decoder.feed(piece)
        if len(messages) > most:
            return messages
    return messages + decoder.end()


async def serve_framed(
    dispatcher: Dispatcher, codec: Codec, exchange: Exchange, variables: Context
) -> None:
    """A framed body: its requests run as they arrive, and replies leave as they finish."""
    exchange.codec, exchange.alternative = exchange.alternative or codec, None
    exchange.many, exchange.hold = True, SHARED_LINE_HOLD
    body_read = asyncio.Event()
    # Its client may keep it open for as long as it likes, but not past its token's expiry.
    with dispatcher.events.lasting(exchange, exchange.end_input):
        pipeline = Pipeline(dispatcher, exchange, codec)
        exchange.watch(body_read)
        try:
            await _feed(pipeline, exchange, variables)
            body_read.set()
            await drain(exchange.calls.values(), exchange.loop.create_future())
        except BaseException:
            await pipeline.abort()
            raise


async def _feed(pipeline: Pipeline, exchange: Exchange, variables: Context) -> None:
    while True:
        event = await exchange.receive()
        if event["type"] == "http.disconnect":
            return exchange.close()
        async for piece in _steps(event.get("body", b"")):
            refusal: MCPError | None = unavailable("This body has ended: send a new request")
            if not exchange.input_ended:
                refusal = variables.run(pipeline.feed, piece)
            if refusal:
                await exchange.notify(None, error_reply(None, refusal))
                return None
            await pipeline.room()
        if not event.get("more_body"):
            return variables.run(pipeline.end)
        if exchange.calls:
            exchange.write(b"")  # With its response begun, it is no longer a late request.


async def _steps(data: bytes) -> AsyncIterator[bytes]:
    """Other calls get a turn between these, however many lines the data has."""
    for start in range(0, len(data), DECODE_STEP):
        if start:
            await asyncio.sleep(0)
        yield data[start : start + DECODE_STEP]


def _too_large(limit: int) -> MCPError:
    return MCPError(INVALID_REQUEST, f"The body is {over('message_size', limit)}", status=413)
