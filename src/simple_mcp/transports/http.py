"""The pipeline over HTTP, as an ASGI app."""

import asyncio
import math
import re
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import Context, copy_context
from functools import lru_cache
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

from ..codecs import Codec
from ..protocol.batches import Batch
from ..protocol.dispatch import Server
from ..protocol.handshake import stated_revision
from ..wire.encoding import dumps
from ..wire.errors import INVALID_REQUEST, AuthError, MCPError, forget_frames
from ..wire.messages import error_reply
from ..wire.quotas import SMALL_INPUT, Reservation
from . import bodies, legacy_sse, sse
from .auth import METADATA_QUERY, WELL_KNOWN, BearerAuth, challenge
from .checks import TokenChecks
from .exchange import Exchange, Receive, Scope, Send
from .hosting import App, Hosting
from .negotiation import Negotiation, parse_accept, quality_of
from .origins import HeaderList, Origins, preflight
from .pipeline import Transport

T = TypeVar("T")
# Serves a request, whose user code runs in these context variables.
Route = Callable[[Exchange, Context], Awaitable[None]]

CONNECTION_QUERY = re.compile(rb"(?:\A|&)session_id=([!-%'-~]*)")


def _for_any_host(app: Callable[..., Any]) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Hosts type an ASGI app each in their own way, and Starlette's `add_route` not at all."""
    return app


class HttpTransport(Transport):
    """An ASGI app. It serves whatever path reaches it, or only `path` if that is given."""

    # For the command, which must find one even in `app.mount("/mcp", HttpTransport(...))`.
    instances: ClassVar[WeakSet["HttpTransport"]] = WeakSet()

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
        fallback: App | None = None,
        legacy_sse: bool = False,
    ) -> None:
        super().__init__(server)
        if callable(auth):
            raise TypeError("auth takes a BearerAuth: wrap the function in BearerAuth(verify)")
        self._auth = auth
        self._checks = TokenChecks(self.dispatcher.quotas.token_checks)
        self._origins = Origins(allowed_origins, allowed_hosts)
        self._negotiation = Negotiation(codecs)
        self._listen = listen
        self._small_input = min(SMALL_INPUT, self.dispatcher.limits.message_size)
        self._fallback = fallback
        self.legacy_sse = legacy_sse
        self.hosting = Hosting(self.dispatcher, fallback)
        self.path = path or ("/mcp" if fallback else path)
        base = (self.path or "").rstrip("/")
        paths = {base, f"{base}/", f"{base}/sse", f"{base}/healthz", "/healthz"}
        self._paths = None if self.path is None else paths | ({"/sse"} if legacy_sse else set())
        self._route = lru_cache(maxsize=32)(self._find_route)
        self.instances.add(self)

    @_for_any_host
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._serve_other(scope, receive, send)
        query = scope.get("query_string", b"")
        root = scope.get("root_path", "")
        route = self._route(scope["method"], scope["path"], root, query == METADATA_QUERY)
        if route is None and self._fallback:
            return await self._fallback(scope, receive, send)
        watchlist, limits = self.hosting.watchlist, self.dispatcher.limits
        if watchlist is None or watchlist.loop is not asyncio.get_running_loop():
            watchlist = self.hosting.adopt_loop()
        headers = dict(pairs := scope["headers"])
        if len(headers) != len(pairs):
            headers = _join_repeated(pairs)
        exchange = Exchange(
            loop=watchlist.loop,
            headers=headers,
            can_listen=self._listen,
            codec=self._negotiation.json,
            limits=limits,
            scope=scope,
            receive=receive,
            send=send,
            variables=copy_context(),
            error_headers=self._error_headers,
            watchlist=watchlist,
        )
        variables = copy_context()
        try:
            if self.dispatcher.hub.closing and self.hosting.stands_alone:
                exchange.extra_headers = [(b"connection", b"close")]
            if (b"origin" in headers or self._origins.hosts is not None) and route != self._health:
                exchange.extra_headers = [*exchange.extra_headers, *self._origins.admit(headers)]
            if route is None:
                raise MCPError(INVALID_REQUEST, "Not found", status=404)
            if self._auth and route not in (self._preflight, self._metadata, self._health):
                checking = self._auth.authenticate(headers, query, self._checks)
                exchange.user = await _within(variables, checking)
            await route(exchange, variables)
        except MCPError as error:
            exchange.codec = self._negotiation.json
            exchange.set_status(error.status if error.status != 200 else 500, error)
            exchange.write(dumps(error_reply(error.request_id, error)))
            forget_frames(error)
        finally:
            exchange.stop_watching()
        return await exchange.finish()

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """For a host app's `lifespan=`. Optional, but only then does an exit wait for cleanup."""
        return self.hosting.lifespan()

    async def _serve_other(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.hosting.serve_lifespan(scope, receive, send)
        elif self._fallback:
            await self._fallback(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    def _find_route(self, method: str, path: str, root: str, asks_metadata: bool) -> Route | None:
        """None for a path that is not ours."""
        is_metadata = WELL_KNOWN in path or asks_metadata
        if is_metadata and self._auth and self._auth.metadata and method in ("GET", "OPTIONS"):
            return self._metadata if method == "GET" else self._preflight
        # A host puts its mount, or uvicorn its `--root-path`, in front.
        if self._paths and self._paths.isdisjoint({path, path.removeprefix(root)}):
            return None
        if "/.well-known/" in path:
            return None
        if path.endswith("/healthz"):  # A proxy may leave it unguarded, so it serves nothing else.
            return self._health if method in ("GET", "HEAD") else None
        if method == "POST":
            return self._post
        return {"GET": self._get, "OPTIONS": self._preflight}.get(method, self._not_allowed)

    async def _not_allowed(self, exchange: Exchange, variables: Context) -> None:
        raise MCPError(INVALID_REQUEST, "Method not allowed", status=405)

    async def _preflight(self, exchange: Exchange, variables: Context) -> None:
        exchange.status = 204
        if b"access-control-allow-origin" in dict(exchange.extra_headers):
            exchange.extra_headers = [*exchange.extra_headers, *preflight(exchange.headers)]

    async def _metadata(self, exchange: Exchange, variables: Context) -> None:
        exchange.write(dumps(self._auth and self._auth.metadata))

    async def _health(self, exchange: Exchange, variables: Context) -> None:
        exchange.status, word = self.hosting.answer_health_check()
        exchange.write(dumps({"status": word}))

    async def _post(self, exchange: Exchange, variables: Context) -> None:
        headers, dispatcher = exchange.headers, self.dispatcher
        content_type, accept = headers.get(b"content-type", b""), headers.get(b"accept", b"")
        if b"content-encoding" in headers and headers[b"content-encoding"].lower() != b"identity":
            raise MCPError(INVALID_REQUEST, "Content-Encoding is not supported", status=415)
        codec, exchange.codec, exchange.alternative = self._negotiation.choose(content_type, accept)
        connection = self.legacy_sse and CONNECTION_QUERY.search(exchange.scope["query_string"])
        if connection and codec is not self._negotiation.json:
            raise MCPError(INVALID_REQUEST, "Content-Type must be application/json", status=415)
        exchange.must_mirror = not codec.framed
        if codec.framed and exchange.alternative:
            return await bodies.serve_framed(dispatcher, codec, exchange, variables)
        # Most bodies are small, and have come with their head.
        declared = headers.get(b"content-length", b"")
        event = await exchange.receive() if len(declared) < 4 else {}
        body, held = event.get("body"), None
        if body is None or event.get("more_body") or len(body) > self._small_input:
            held = self._reserve(exchange)
            if (body := await bodies.read_body(exchange, held, event)) is None:
                return None
        if connection:
            if held:
                held.resize(2 * len(body))  # Its holder decodes it, and counts that.
            return await legacy_sse.pass_on(dispatcher.hub, exchange, connection[1].decode(), body)
        exchange.watchlist.watch_soon(exchange)
        if codec.framed:
            messages = await bodies.gather_messages(codec, body, exchange.limits.batch_size)
        else:
            messages = codec.decode(body)
        gathered = len(messages) != 1
        call = dispatcher.admit(
            messages if gathered else messages[0], exchange, exchange, exchange.user
        )
        call.input = held
        if isinstance(call, Batch):
            call.gathered = gathered
        del event, body, messages, held  # The call may outlast its need of them.
        return await _within(variables, dispatcher.serve(call))

    def _reserve(self, exchange: Exchange) -> Reservation:
        subject = exchange.user.subject if exchange.user else None
        return Reservation(self.dispatcher.quotas.input_size, subject)

    async def _get(self, exchange: Exchange, variables: Context) -> None:
        headers, codec = exchange.headers, self._negotiation.sse
        session_id = headers.get(b"mcp-session-id", b"").decode("latin-1")
        is_legacy = self.legacy_sse and not session_id
        if not (self._listen or is_legacy):
            return await self._not_allowed(exchange, variables)
        if not quality_of(parse_accept(headers.get(b"accept", b"")), codec.media_type):
            raise MCPError(INVALID_REQUEST, f"Accept must allow {codec.media_type}", status=406)
        stated_revision(headers)
        exchange.codec = codec
        if is_legacy:
            return await legacy_sse.hold_connection(self, exchange)
        return await _within(variables, sse.stream_session(self.events, exchange, session_id))

    def _error_headers(self, exchange: Exchange, error: MCPError) -> HeaderList:
        if isinstance(error, AuthError):
            had_token = exchange.headers.get(b"authorization", b"")[:7].lower() == b"bearer "
            return [(b"www-authenticate", challenge(error, self._auth, had_token, exchange.scope))]
        if error.status == 405:
            return [(b"allow", b"GET, POST" if self._listen else b"POST")]
        if error.status == 503 or (error.status == 429 and error.retry_after is not None):
            seconds = 1 if error.retry_after is None else max(0, math.ceil(error.retry_after))
            return [(b"retry-after", b"%d" % seconds)]
        return []


@types.coroutine
def _within(variables: Context, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `coroutine` in `variables`, as a task would, but without the cost of one."""
    step: Any = coroutine.send
    value = None
    while True:
        try:
            awaited = variables.run(step, value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            step, value = coroutine.send, (yield awaited)
        except BaseException as error:
            step, value = coroutine.throw, error


def _join_repeated(pairs: HeaderList) -> dict[bytes, bytes]:
    """So that no check passes on just one of two values."""
    values: dict[bytes, list[bytes]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {name: b", ".join(repeated) for name, repeated in values.items()}
