"""Middleware in its two forms, as layers around a method."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import msgspec

from ..features.advice import advice_on
from ..features.calls import Call
from ..features.context import Context, context_of
from ..features.dependencies import provide
from ..features.parameters import Dependency, code_of, is_generator, unbind
from ..features.sdks import sdk_name
from ..wire.encoding import HoldsStreams, dumps, with_encoder
from ..wire.messages import JSON
from ..wire.scopes import Scope, current_scope

Handler = Callable[[Call], Awaitable[JSON]]
Layer = Callable[[Handler], Handler]
Around = Callable[[Context, Callable[[Context], Awaitable[JSON]]], Awaitable[JSON]]
Yielding = Callable[..., AsyncIterator[Any] | Iterator[Any] | AbstractAsyncContextManager[Any]]
Middleware = Around | Yielding


def chain(middleware: Sequence[Any], encode: Any, lifespan: Any, handle: Handler) -> Handler:
    """`handle` inside a server's middleware, the first outermost, and with its `encode=`."""
    for layer in reversed(middleware):
        if sdk_name(type(layer)):  # It can be called as ours can, but its hooks would not run.
            raise TypeError(f"In place of {type(layer).__name__}, {advice_on('server.middleware')}")
        yields = is_generator(code_of(inspect.unwrap(unbind(layer)[0])))
        handle = (_yielding if yields else _around)(layer, lifespan, handle)
    return with_encoder(encode, handle) if encode else handle


def _yielding(layer: Yielding, lifespan: Any, inner: Handler) -> Handler:
    dependency = Dependency(layer, is_middleware=True)

    async def handle(call: Call) -> JSON:
        await provide(call, lifespan, dependency)
        return await inner(call)

    return handle


def _around(layer: Around, lifespan: Any, inner: Handler) -> Handler:
    try:
        inspect.signature(layer).bind("ctx", "call_next")
    except TypeError:
        raise TypeError("Middleware either yields, or takes (ctx, call_next)") from None

    async def handle(call: Call) -> JSON:
        outer = current_scope.get() or call.scope

        async def call_next(ctx: Context | None = None) -> JSON:
            return await _run_to_the_end(call, outer, inner)

        result = await layer(context_of(call, lifespan), call_next)
        if not isinstance(result, dict):
            raise TypeError(f"Middleware must return a result dict, not {type(result).__name__}")
        return dict(result)

    return handle


async def _run_to_the_end(call: Call, outer: Scope, inner: Handler) -> JSON:
    """All the user's code that is further in, since middleware may hold what that relies on.

    The result is a copy, so that no change to it reaches another call.
    """
    scope = Scope(provided=list(outer.provided), lease=outer.thread)
    outer.nested[scope] = asyncio.current_task()
    token = current_scope.set(scope)
    try:
        result: JSON = await inner(call)
        if verdict := call.verdict():
            raise verdict
        with suppress(HoldsStreams):
            copy: JSON = msgspec.json.decode(dumps(result))
            await call.commit(scope)
            return copy
        copy, spools = await call.detach(scope, result, spooling=True)
        outer.sources += spools
        return copy  # type: ignore[no-any-return]
    except BaseException as error:
        await call.close(scope, error)
        raise
    finally:
        current_scope.reset(token)
        del outer.nested[scope]
