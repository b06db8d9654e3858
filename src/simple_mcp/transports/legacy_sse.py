"""The HTTP+SSE transport of 2024-11-05: a GET is a connection, which POSTs reach over the bus."""

import os
from contextlib import suppress
from urllib.parse import quote

import msgspec

from ..bus import Mailbox
from ..bus.hub import CONNECTIONS, RECEIPTS, Hub
from ..codecs import JsonCodec
from ..wire.encoding import digest, plain
from ..wire.errors import INVALID_REQUEST, MCPError, disclose, forget_frames
from ..wire.messages import JSON, Notification, Response, classify
from ..wire.quotas import SMALL_INPUT, weigh
from ..wire.threads import spawn
from ..wire.users import User, portable
from .exchange import Exchange
from .outlet import SHARED_LINE_HOLD
from .pipeline import Pipeline, Transport

RECEIPT_SECONDS = 2


class Posted(msgspec.Struct):
    """A POST on the bus. Its body stays bytes, so that only the holder pays for decoding it."""

    body: bytes
    user: User | None
    receipt: str


async def hold_connection(transport: Transport, exchange: Exchange) -> None:
    hub, random = transport.dispatcher.hub, os.urandom(16).hex()
    hub.require_other_workers("the SSE transport")
    connection_id = _connection_id(random, exchange.user)
    endpoint = f"/{quote(exchange.scope['path'].lstrip('/'))}?session_id={connection_id}"

    def take(channel: str, message: JSON) -> None:
        """As each POST arrives: the pipeline has the only queue, and counts what waits there."""
        posted, receipt = msgspec.convert(message, Posted), {}
        try:
            if mailbox.closed:
                raise _not_found()
            exchange.variables.run(_submit, transport, pipeline, exchange, posted)
        except MCPError as error:
            receipt = {"code": error.code, "message": error.message, "status": error.status}
            forget_frames(error)
        spawn(_acknowledge(hub, posted.receipt, receipt))

    mailbox = Mailbox(1, take)
    exchange.many, exchange.hold = True, SHARED_LINE_HOLD
    try:
        with transport.events.lasting(exchange, mailbox.close):
            async with (
                hub.bus.subscribe(mailbox, CONNECTIONS + connection_id),
                transport.connection(exchange) as pipeline,
            ):
                exchange.write(f"event: endpoint\ndata: {endpoint}\n\n".encode())
                exchange.watch()
                with suppress(MCPError):  # POSTs may be lost, so the client must start afresh.
                    await anext(mailbox, None)
                if not exchange.closed:
                    await pipeline.finish()
                    await exchange.finish()
    except Exception as error:
        raise disclose(error, "GET", from_tool=False) from None


def _submit(transport: Transport, pipeline: Pipeline, exchange: Exchange, posted: Posted) -> None:
    exchange.user = posted.user  # For this call, and from now on for the stream.
    held = pipeline.reserve()
    held.resize(weigh(posted.body) if len(posted.body) > SMALL_INPUT else 0)
    (message,) = JsonCodec().decode(posted.body)
    if isinstance(message, MCPError):
        raise message
    # This intake can't pause, and refusals on the stream would pile up behind a stalled reader.
    if pipeline.full and not isinstance(classify(message, ValueError()), (Notification, Response)):
        queued, subject = transport.dispatcher.quotas.queued_calls, _subject(posted.user)
        queued.take(subject)
        queued.give_back(subject)
    pipeline.submit(message, held)


async def _acknowledge(hub: Hub, name: str, receipt: JSON) -> None:
    try:
        await hub.publish(RECEIPTS + name, receipt)
    except Exception as error:
        disclose(error, "POST", from_tool=False)


async def pass_on(hub: Hub, exchange: Exchange, connection_id: str, body: bytes) -> None:
    """Return once the node that holds the connection has taken the message."""
    if connection_id != _connection_id(connection_id[2:34], user := exchange.user):
        raise _not_found()
    posted, mailbox = Posted(body, user and portable(user), os.urandom(16).hex()), Mailbox(1)
    try:
        async with hub.bus.subscribe(mailbox, RECEIPTS + posted.receipt):
            await hub.publish(CONNECTIONS + connection_id, plain(posted))
            timer = exchange.loop.call_later(RECEIPT_SECONDS, mailbox.close, _not_found())
            refusal = await anext(mailbox)
            timer.cancel()
    except Exception as error:
        raise disclose(error, "POST", from_tool=False) from None
    if refusal:
        raise MCPError(refusal["code"], refusal["message"], status=refusal["status"])


def _connection_id(random: str, user: User | None) -> str:
    return f"1.{random}.{digest(['connection', random, _subject(user)])}"


def _subject(user: User | None) -> str | None:
    return user.subject if user else None


def _not_found() -> MCPError:
    return MCPError(INVALID_REQUEST, "Session not found", status=404)
