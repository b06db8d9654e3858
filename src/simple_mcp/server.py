"""`SimpleMCP`: the surface on which users define a server, and the wiring behind it."""

import inspect
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial, partialmethod
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from .bus import Bus
from .bus.hub import Hook, Hub
from .features.advice import advice_on, no_attribute, refuse_options, without_idle
from .features.catalog import Supply
from .features.definitions import Definition, Options
from .features.prompts import Prompt
from .features.resources import Resource
from .features.sdks import from_sdk
from .features.tools import Tool, ToolOptions
from .protocol.dispatch import Dispatcher
from .protocol.listeners import UPDATED, list_changed
from .protocol.methods import Methods
from .protocol.middleware import Middleware, chain
from .protocol.mounts import Module, When
from .protocol.request_state import RequestStates, Secret
from .transports import running
from .transports.stdio import StdioTransport
from .wire.limits import Limits
from .wire.logs import logger
from .wire.messages import JSON, camel_case, present
from .wire.scopes import current_scope
from .wire.threads import running_loop

F = TypeVar("F", bound=Callable[..., Any])
Transports = Literal["stdio", "http", "streamable-http", "sse"]
# The options that switch an extension on.
SWITCHES = {"task": "Tasks", "app": "Apps"}


class Settings(TypedDict, total=False):
    """What the SDK's constructor takes on how to run."""

    host: str
    port: int
    streamable_http_path: str
    log_level: str
    stateless_http: bool
    json_response: bool


class SimpleMCP:
    """Definitions and dispatch. It keeps nothing about any client.

    `tools`, `resources` and `prompts` each take a list, or a function of the `Context` that
    returns the list for that request. Decorated definitions come on top.
    """

    def __init__(
        self,
        name: str = "simple-mcp",
        *,
        version: str = "0.0.0",
        instructions: str | None = None,
        title: str | None = None,
        description: str | None = None,
        icons: Sequence[Any] | None = None,
        website_url: str | None = None,
        tools: Supply[Tool] = None,
        resources: Supply[Resource] = None,
        prompts: Supply[Prompt] = None,
        lifespan: Callable[..., AbstractAsyncContextManager[Any]] | None = None,
        middleware: Sequence[Middleware] = (),
        notify: Hook | None = None,
        bus: Bus | str | None = None,
        secret: Secret | Sequence[Secret] | None = None,
        page_size: int | None = None,
        limits: Limits | None = None,
        when: When | None = None,
        extensions: Sequence[Any] = (),
        encode: Callable[[Any], Any] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        if level := settings.pop("log_level", None):
            logging.basicConfig(level=level.upper())
        self._address = _take_address(others := dict(settings))
        refuse_options("SimpleMCP", without_idle(others))
        middleware, extensions = middleware or (), extensions or ()
        if page_size is not None and page_size < 1:
            raise ValueError("page_size must be at least 1")
        if not isinstance(limits, Limits | None):
            raise TypeError("limits takes a Limits(...)")
        if when is not None and not (callable(when) and _takes(when, 2)):
            raise TypeError("A server's when is a function of (ctx, definition)")
        if lifespan and not _takes(lifespan, 0):
            lifespan = partial(lifespan, self)
        self.name = name or "simple-mcp"
        self.limits = limits or Limits()
        about: JSON = {"name": self.name, "version": version or "0.0.0", "title": title}
        about |= {"description": description, "website_url": website_url}
        about["icons"] = [camel_case(from_sdk(icon, "Icon")) for icon in icons or ()] or None
        hub = Hub.of_server(bus, notify, self.limits)
        self.bus = hub.bus
        # Whether no other process serves the same clients, as far as it can tell.
        self.is_alone = hub.stores and not hub.bus.shared
        self._methods = Methods(camel_case(about), instructions, hub, page_size)
        self.events = self._methods.events
        supplies: dict[type[Definition], Any] = {Tool: tools, Resource: resources, Prompt: prompts}
        functions = {kind.kind: supply for kind, supply in supplies.items() if callable(supply)}
        self._module = Module(self._methods, lifespan, middleware, encode, when, functions)
        self._listed, self.extensions = list(extensions), list[Any]()
        outermost = [layer for extension in extensions for layer in self._extend(extension)]
        around = partial(chain, [*outermost, *middleware], encode, None)
        self.dispatcher = Dispatcher(self._methods, around, RequestStates(secret, hub))
        self._methods.define = self._define
        for kind, supply in supplies.items():
            for item in () if supply is None or callable(supply) else supply:
                self._module.add(kind.of(item))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in vars(cls):  # It may be what guards the server, and would never be called.
            if advice_on(f"server.{name}"):
                raise TypeError(no_attribute("server", name))

    if not TYPE_CHECKING:  # Or a type checker would pass every misspelt name.

        def __getattr__(self, name):
            raise no_attribute("server", name)

        def __setattr__(self, name, value):
            if name in ("auth", "instructions", "middleware"):  # There, that takes effect.
                raise no_attribute("server", name)
            super().__setattr__(name, value)

    def mount(
        self,
        child: "SimpleMCP",
        prefix: str | None = None,
        *,
        namespace: str | None = None,
        **options: None,
    ) -> None:
        """Serve `child`'s tools and prompts as `prefix_name`, and its resources as they are."""
        if not isinstance(child, SimpleMCP):
            raise TypeError("mount takes a SimpleMCP, and then the prefix")
        refuse_options("mount", options)
        if namespace and child._methods.resources:
            raise TypeError("namespace= would change URIs too: use prefix=, which leaves them")
        for needed in child._listed:
            if not any(extension.covers(needed) for extension in self._listed):
                raise ValueError(f"List {needed} among the outermost server's extensions")
        self._module.mount(child._module, prefix or namespace or "")

    @overload
    def tool(self, fn: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool(
        self, fn: str | None = None, /, **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]: ...
    def tool(self, fn: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Serve a function as a tool. A string in its place is the name."""
        return self._register(Tool, fn, options)

    @overload
    def prompt(self, fn: F, /, **options: Unpack[Options]) -> F: ...
    @overload
    def prompt(self, fn: str | None = None, /, **options: Unpack[Options]) -> Callable[[F], F]: ...
    def prompt(self, fn: Any = None, /, **options: Unpack[Options]) -> Any:
        """Serve a function as a prompt."""
        return self._register(Prompt, fn, options)

    def resource(self, uri: str, **options: Unpack[Options]) -> Callable[[F], F]:
        """Serve a function at a URI, or at a template whose variables are its parameters."""
        if not isinstance(uri, str):
            raise TypeError('A resource needs its URI: @server.resource("docs://readme")')
        return self._register(partial(Resource, uri), None, options)  # type: ignore[no-any-return]

    @overload
    def completion(self, fn: F, /, *, ref: str | None = None, argument: str | None = None) -> F: ...
    @overload
    def completion(
        self, /, *, ref: str | None = None, argument: str | None = None
    ) -> Callable[[F], F]: ...
    def completion(
        self, fn: Any = None, /, *, ref: str | None = None, argument: str | None = None
    ) -> Any:
        """Suggest values: for one prompt name or template (`ref`), one `argument`, or all."""
        return _decorate(fn, lambda fn: self._methods.completers.add(fn, ref, argument))

    def add_tool(self, fn: Tool | Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        self._module.add(Tool.of(fn, **options))

    def add_prompt(self, fn: Prompt | Callable[..., Any], **options: Unpack[Options]) -> None:
        self._module.add(Prompt.of(fn, **options))

    def add_resource(self, resource: Resource) -> None:
        self._module.add(Resource.of(resource))

    async def notify_tools_changed(self, *, to: str | None = None) -> None:
        """Tell every listener on every node, or with `to`, only those of that subject."""
        await self._announce(list_changed("tools"), to)

    async def notify_prompts_changed(self, *, to: str | None = None) -> None:
        await self._announce(list_changed("prompts"), to)

    async def notify_resources_changed(self, *, to: str | None = None) -> None:
        await self._announce(list_changed("resources"), to)

    async def notify_resource_updated(self, uri: str, *, to: str | None = None) -> None:
        await self._announce(UPDATED, to, str(uri))

    def run(self, transport: Transports = "stdio", **options: Any) -> None:
        """Serve until told to stop. "http" takes `host`, `port` and `HttpTransport`'s options."""
        if running_loop():
            raise RuntimeError("An event loop is running already: use `await server.serve(...)`")
        interrupted = running.INTERRUPTED if transport in ("stdio", None) else 0
        running.run(self._serving(transport, options), interrupted=interrupted)

    async def serve(self, transport: Transports = "stdio", **options: Any) -> int:
        """`run`, on the event loop that is running. It returns the exit code."""
        return await self._serving(transport, options)

    # As FastMCP and the SDK name it.
    run_async = run_stdio_async = serve
    run_http_async = run_streamable_http_async = partialmethod(serve, transport="http")
    run_sse_async = partialmethod(serve, transport="sse")

    def _register(self, kind: Callable[..., Definition], fn: Any, options: Any) -> Any:
        if isinstance(fn, str):
            fn, options = None, dict(name=fn, **options)
        return _decorate(fn, lambda fn: self._module.add(kind(fn, **options)))

    async def _announce(self, method: str, to: str | None, uri: str | None = None) -> None:
        """For the listeners of each server that this one is in, and once on each bus."""
        servers = {mount.methods.hub.address: mount.methods for mount in self._module.mounts}
        # Among workers, a child with no bus is no fault if its parent has one.
        for methods in [one for one in servers.values() if not one.hub.cut_off] or [self._methods]:
            await methods.announce(method, to, uri)

    def _extend(self, extension: Any) -> list[Middleware]:
        """Gives its middleware for all methods."""
        self.extensions.append(extension)
        return extension._fold_into(self, self._methods, self._module.mounts[0])  # type: ignore[no-any-return]

    def _define(self, definition: Definition) -> Definition:
        for option, name in SWITCHES.items():
            if getattr(definition, option, None):
                # By name, since a server that uses no extension must load none.
                kind = getattr(import_module(".extensions", __package__), name)
                if not any(isinstance(extension, kind) for extension in self.extensions):
                    if current_scope.get():  # Other nodes may never see this definition.
                        raise TypeError(f"For {option}= in a list function, list {name}() too")
                    self._extend(kind())
        for extension in self.extensions:
            definition = extension.define(definition)
        return definition

    def _serving(self, transport: str, options: dict[str, Any]) -> Coroutine[Any, Any, int]:
        options = without_idle(options)
        if level := options.pop("log_level", None):
            logger.setLevel(level.upper())
        if transport in ("stdio", None):
            if options.keys() - {"codec"}:
                raise TypeError(f'For {", ".join(options)}, use run("http", ...)')
            return running.serve_stdio(StdioTransport(self, **options))
        if transport not in ("http", "streamable-http", "sse"):
            raise ValueError(f'The transport is "stdio", "http" or "sse", not {transport!r}')
        from .transports.http import HttpTransport
        from .transports.serving import serve_http

        defaults: JSON = {"host": "127.0.0.1", "port": 8000, "path": "/mcp"} | self._address
        options = defaults | {"legacy_sse": transport == "sse"} | _take_address(options) | options
        host, port = options.pop("host"), options.pop("port")
        theirs = options.keys() - inspect.signature(HttpTransport).parameters.keys()
        refuse_options("run", {name: options.pop(name) for name in theirs})
        return serve_http(HttpTransport(self, **options), host, port)


def is_inside(child: Any, parent: Any) -> bool:
    above = (outer for mount in child._module.mounts for outer in mount.outwards[1:])
    return any(outer.module is parent._module for outer in above)


def _take_address(options: JSON) -> JSON:
    address = present(host=options.pop("host", None), port=options.pop("port", None))
    return address | present(path=options.pop("streamable_http_path", None))


def _takes(fn: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(fn).bind(*range(count))
    except TypeError:
        return False
    return True


def _decorate(fn: Any, register: Callable[[Any], None]) -> Any:
    """Serves `@decorator` and `@decorator(...)` alike, and leaves the function as it is."""
    if fn is None:
        return partial(_decorate, register=register)
    register(fn)
    return fn
