"""`Extension`: what may be added to a server, and how that is folded into its method table."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import lru_cache, partial
from typing import Any

import msgspec

from ..features.calls import Call, Method
from ..features.catalog import Supplier, allowed, offset_of
from ..features.context import Context, call_of, context_of
from ..features.definitions import Definition
from ..features.dependencies import provide
from ..features.parameters import Dependency
from ..features.resources import Resource
from ..features.tools import Tool
from ..protocol.methods import Methods
from ..protocol.middleware import Middleware, chain
from ..protocol.mounts import Mount
from ..server import SimpleMCP
from ..transports.processes import on_shutdown_signal
from ..wire.messages import JSON, camel_case
from ..wire.quotas import Quota
from ..wire.scopes import current_scope
from ..wire.streams import RawJson

__all__ = ["Extension", "Method", "Quota", "RawJson", "camel_case", "on_shutdown_signal"]

ALL_METHODS = "*"


class Extension:
    """For `SimpleMCP(extensions=[...])`. For more than methods and middleware, subclass it."""

    # Set as the server is made.
    server: SimpleMCP

    def __init__(
        self,
        name: str | None = None,
        *,
        settings: JSON | None = None,
        methods: Mapping[str, Method | Callable[..., Any]] | None = None,
        middleware: Mapping[str, Middleware] | None = None,
        eras: tuple[str, ...] = ("modern", "handshake"),
    ) -> None:
        self.name, self.settings, self.eras = name, settings or {}, eras
        self.methods, self.middleware = methods or {}, middleware or {}

    def __str__(self) -> str:
        return self.name if self.name and type(self) is Extension else type(self).__name__

    def declared_by(self, ctx: Context) -> JSON | None:
        """The client's settings for this extension, or None if it has not declared it."""
        peer = call_of(ctx).peer
        declared = peer.capabilities.get("extensions")
        settings = declared.get(self.name) if isinstance(declared, dict) else None
        return (
            dict(settings)
            if isinstance(settings, dict) and peer.revision.era in self.eras
            else None
        )

    def has_method(self, name: str) -> bool:
        return name in self.__methods.table

    async def visible_tools(self, ctx: Context) -> list[Tool]:
        """Those that this caller's list would have. It runs the list functions."""
        shelf = await self.__methods.tools.shelf_for(call_of(ctx))
        return await _visible(ctx, shelf.fixed.values())

    async def admits(self, ctx: Context, *resources: Resource) -> bool:
        """Whether this caller could read all of these, if `resources` gave them."""
        return len(await _visible(ctx, map(self.__mount.adopt, resources))) == len(resources)

    def page(self, ctx: Context, name: str, entries: list[Any]) -> JSON:
        """The result of a list method, by the request's cursor and the server's `page_size`."""
        return self.__methods.resources.cut(name, entries, offset_of(call_of(ctx)))

    def covers(self, other: "Extension") -> bool:
        """Whether this does the work of an extension that a mounted server lists."""
        return isinstance(self, type(other)) and self.name == other.name

    def define(self, definition: Any) -> Any:
        """Each definition of the server passes here. Give it back, or `definition.changed(...)`."""
        return definition

    def resources(self, ctx: Context, uri: str | None) -> Iterable[Resource] | Any:
        """A list function, for resources of its own. With a `uri`, only that one is wanted."""
        raise NotImplementedError

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """It is entered after the lifespans of the server, and left before them."""
        raise NotImplementedError

    def listen(self, ctx: Context, wanted: JSON) -> AsyncGenerator[JSON, None]:
        """Yield the part of a listener's filter that is accepted, and then its notifications."""
        raise NotImplementedError

    def drain(self) -> None:
        """The server has begun to shut down."""

    def _fold_into(self, server: SimpleMCP, methods: Methods, mount: Mount) -> list[Middleware]:
        """Gives its middleware for all methods, which is the server's to put outermost."""
        if hasattr(self, "server"):
            raise ValueError(f"This {type(self).__name__} belongs to another server already")
        self.server, table = server, methods.table
        self.__methods, self.__mount = methods, mount
        for era in self.eras if self.name else ():
            _add(methods.extensions[era], self.name, self.settings, "extension")
        for name, method in self.methods.items():
            _add(table, name, _for_table(method, self.eras), "method")
        for name in self.middleware.keys() - {ALL_METHODS}:
            if name not in table:
                raise ValueError(f"There is no method {name!r} for the middleware")
            handler = chain([self.middleware[name]], None, None, table[name].handler)
            table[name] = msgspec.structs.replace(table[name], handler=handler)
        if self._has("resources"):
            methods.resources.add_supplier(Supplier(self.resources, mount, is_extension=True))
        if self._has("lifespan"):
            methods.lifespans.add(self, self.lifespan, last=True)
        if self._has("listen"):
            methods.subscriptions.feeds.append(
                lambda call, wanted: self.listen(context_of(call), wanted)
            )
        methods.events.endings.add(self.drain)
        return [self.middleware[ALL_METHODS]] if ALL_METHODS in self.middleware else []

    def _has(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Extension, hook)


async def depend_on(ctx: Context, fn: Callable[..., Any]) -> Any:
    """What `Depends(fn)` gives in this request."""
    call = call_of(ctx)
    return await provide(call, call.definition and call.definition.lifespan, _dependency(fn))


def result_of(ctx: Context) -> Mapping[str, Any] | None:
    """For middleware that yields, as it closes: the request's result, if it got as far."""
    return call_of(ctx).result


def definition_of(ctx: Context) -> Definition | None:
    """The tool, resource or prompt that the request has reached so far."""
    return call_of(ctx).definition  # type: ignore[no-any-return]


def in_request() -> bool:
    """For `define`: what a request defines, as in a list function, other nodes may never see."""
    return current_scope.get() is not None


async def _visible(ctx: Context, definitions: Iterable[Any]) -> list[Any]:
    call = call_of(ctx)
    return await allowed(call, [one for one in definitions if not one.lacks_scope(call)])


_dependency = lru_cache(maxsize=256)(partial(Dependency, is_middleware=True))


def _add(table: dict[Any, Any], name: str | None, value: object, kind: str) -> None:
    if name in table:
        raise ValueError(f"There is already the {kind} {name!r}")
    table[name] = value


def _for_table(method: Method | Callable[..., Any], eras: tuple[str, ...]) -> Method:
    """An extension's functions take the `Context`, where the core's take the call."""
    given: Any = method if isinstance(method, Method) else Method(method)
    handler = Dependency(given.handler, is_middleware=True)

    async def handle(call: Call) -> JSON:
        return dict(await provide(call, None, handler))

    return msgspec.structs.replace(  # type: ignore[no-any-return]
        given,
        handler=handle,
        eras=tuple(era for era in given.eras if era in eras),
        offered=given.offered and (lambda call: given.offered(context_of(call))),
    )
