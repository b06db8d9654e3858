"""The pipeline over HTTP, as an ASGI app."""

import asyncio
import itertools
import os
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

from ..codecs import Codec
from ..protocol.dispatch import Server
from ..wire.encoding import dumps
from ..wire.errors import INVALID_REQUEST, AuthError, BusError, MCPError, disclose, over
from ..wire.messages import error_reply
from .auth import WELL_KNOWN, BearerAuth, challenge
from .exchange import Exchange, Receive, Scope, Send
from .negotiation import Negotiation, Offer, parse_accept, quality_of
from .origins import HeaderList, Origins, preflight
from .pipeline import Pipeline, Transport
from .signals import on_shutdown_signal
from .writer import SHARED_LINE_HOLD

# A call that ends sooner than this pays for no watcher.
WATCH_AFTER_SECONDS = 0.02
JSON_TYPE = (b"content-type", b"application/json")
RETRY = b"retry: 1000\n\n"


class HttpTransport(Transport):
    """An ASGI app. It serves whatever path reaches it, or only `path` if that is given."""

    def __init__(
        self,
        server: Server,
        *,
        auth: BearerAuth | None = None,
        allowed_origins: Iterable[str] = (),
        allowed_hosts: Iterable[str] | None = None,
        codecs: Sequence[Codec] = (),
        listen: bool = True,
        path: str | None = None,
    ) -> None:
        super().__init__(server)
        self._auth = auth
        self._origins = Origins(allowed_origins, allowed_hosts)
        self._negotiation = Negotiation(codecs)
        self._listen = listen
        self.path = path
        base = (path or "").rstrip("/")
        self._paths = None if path is None else {base, f"{base}/", f"{base}/sse"}
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._run_lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop = loop
            on_shutdown_signal(self._begin_shutdown)
        exchange = Exchange(scope, receive, send, self.dispatcher.limits, self._error_headers)
        exchange.can_listen = self._listen
        try:
            await self._route(scope, exchange)
        except MCPError as error:
            if not exchange.started:
                headers = [JSON_TYPE, *self._error_headers(scope, error)]
                status = error.status if error.status != 200 else 500
                await exchange.respond(status, headers, dumps(error_reply(error.request_id, error)))
        finally:
            exchange.stop_watching()
        if not exchange.ended:
            await exchange.finish()
        return None

    async def _route(self, scope: Scope, exchange: Exchange) -> None:
        headers, method, path = exchange.headers, scope["method"], scope["path"]
        exchange.extra_headers = self._origins.admit(headers)
        if method == "OPTIONS":
            return await exchange.respond(204, preflight(headers) if exchange.extra_headers else [])
        if WELL_KNOWN in path and method == "GET" and self._auth and self._auth.metadata:
            return await exchange.respond(200, [JSON_TYPE], dumps(self._auth.metadata))
        if "/.well-known/" in path or (self._paths and path not in self._paths):
            raise MCPError(INVALID_REQUEST, "Not found", status=404)
        if self._auth:
            exchange.user = await self._auth.authenticate(headers, scope.get("query_string", b""))
        if method == "POST":
            return await self._post(exchange)
        if method == "GET" and self._listen:
            return await self._stream_session(exchange)
        raise MCPError(INVALID_REQUEST, "Method not allowed", status=405)

    async def _post(self, exchange: Exchange) -> None:
        headers = exchange.headers
        content_type, accept = headers.get(b"content-type", b""), headers.get(b"accept", b"")
        codec, exchange.offer = self._negotiation.choose(content_type, accept)
        exchange.must_mirror = not codec.framed
        if codec.framed and exchange.offer.stream:
            return await self._serve_many(codec, exchange)
        messages = await self._read_whole(codec, exchange)
        if exchange.gone:
            return None
        call = self.dispatcher.admit(messages[0] if len(messages) == 1 else messages, exchange)
        timer = asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, exchange.watch)
        try:
            return await self.dispatcher.serve(call)
        finally:
            timer.cancel()

    async def _read_whole(self, codec: Codec, exchange: Exchange) -> list[Any]:
        """The messages of a body that one reply answers, and so one size limit covers."""
        limit = self.dispatcher.limits.message_size
        declared = exchange.headers.get(b"content-length", b"")
        size = int(declared) if declared.isdigit() and len(declared) < 20 else 0
        messages: list[Any] = []
        decoder, received, more = codec.decoder(limit), 0, True
        while max(size, received) <= limit:
            if not more:
                return messages + decoder.end()
            data, more = await exchange.read()
            received += len(data)
            messages += decoder.feed(data)
        raise MCPError(INVALID_REQUEST, f"The body is {over('message_size', limit)}", status=413)

    async def _serve_many(self, codec: Codec, exchange: Exchange) -> None:
        """A framed body: its requests run as they arrive, and replies leave as they finish."""
        exchange.many, exchange.hold, exchange.codec = True, SHARED_LINE_HOLD, exchange.offer.stream
        pipeline, body_read = Pipeline(self.dispatcher, exchange), asyncio.Event()
        decoder, more = codec.decoder(self.dispatcher.limits.message_size), True
        exchange.watch(body_read)
        try:
            while more:
                data, more = await exchange.read()
                if not more:
                    body_read.set()
                for message in [
                    *decoder.feed(data),
                    *(() if more or exchange.gone else decoder.end()),
                ]:
                    if not exchange.gone:
                        await pipeline.accept(message)
            await pipeline.drain()
        finally:
            await pipeline.abort()

    async def _stream_session(self, exchange: Exchange) -> None:
        """The GET stream of a handshake session."""
        headers, codec = exchange.headers, self._negotiation.sse
        if not quality_of(parse_accept(headers.get(b"accept", b"")), codec.media_type):
            raise MCPError(INVALID_REQUEST, f"Accept must allow {codec.media_type}", status=406)
        exchange.offer, exchange.codec = Offer(codec, codec), codec
        session_id = headers.get(b"mcp-session-id", b"").decode("latin-1")
        prefix = os.urandom(8).hex().encode()
        ids = (b"id: %b-%d\n" % (prefix, number) for number in itertools.count())
        stream = self.events.session_stream(exchange, session_id, b"last-event-id" in headers)
        try:
            async with stream as subscription:
                primes = "priming event" not in subscription.ctx.peer.revision.unknown
                await exchange.write(next(ids) + b"data: \n\n" if primes else codec.keep_alive)
                exchange.watch()
                async for message in subscription:
                    await exchange.send_aside(codec, None, message, lead=next(ids))
        except Exception as error:
            failure = disclose(error, "GET", from_tool=False)
            # While the bus is down the status is 200, since clients give up for good at errors.
            if not exchange.started and not isinstance(failure, BusError):
                raise failure from None
        async with exchange.line:
            await exchange.write(RETRY)

    def _error_headers(self, scope: Scope, error: MCPError) -> HeaderList:
        if isinstance(error, AuthError):
            had_token = any(name.lower() == b"authorization" for name, _ in scope["headers"])
            mounted = bool(scope.get("root_path")) or "router" in scope
            return [(b"www-authenticate", challenge(error, self._auth, had_token, mounted))]
        if error.status == 405:
            return [(b"allow", b"GET, POST" if self._listen else b"POST")]
        return [(b"retry-after", b"1")] if error.status == 503 else []

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        self.events.set_closing(False)
        phase = "startup"
        try:
            async with self.dispatcher.lifespan.held():
                await send({"type": "lifespan.startup.complete"})
                await receive()
                phase = "shutdown"
        except Exception:
            await send({"type": f"lifespan.{phase}.failed", "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})

    def _begin_shutdown(self) -> None:
        self.events.set_closing(True)
        self._leaving = asyncio.create_task(self._leave_when_idle())

    async def _leave_when_idle(self) -> None:
        """A mounted app hears of no shutdown, and uvicorn ends without cancelling its tasks."""
        while tasks := [
            call.task for call in self.dispatcher.calls if call.task and not call.finished
        ]:
            await asyncio.wait(tasks)
        await self.dispatcher.lifespan.leave()
