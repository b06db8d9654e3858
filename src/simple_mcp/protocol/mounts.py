"""Composing servers. A definition is copied into each catalog above it, with all that applies."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..features.calls import Call
from ..features.catalog import Supplier
from ..features.context import Context
from ..features.definitions import Definition
from ..wire.messages import JSON
from ..wire.scopes import current_scope
from .lifespan import Lifespan, Opener
from .methods import Methods
from .middleware import Handler, Middleware, chain

When = Callable[[Context[Any], Definition], object]

VARIABLE_NAME = re.compile(r"(?<=[{+])\w+(?=\*?\})")


@dataclass(eq=False)
class Module:
    """What one server brings, wherever it is served."""

    methods: Methods
    opener: Opener | None
    middleware: Sequence[Middleware]
    encode: Callable[[Any], Any] | None
    when: When | None
    # Its list functions, by the kind of what they give.
    functions: dict[str, Callable[[Context[Any]], Any]]
    definitions: list[Definition] = field(default_factory=list)
    children: list[tuple["Module", str]] = field(default_factory=list)
    # Each place where it is served. The first is on its own.
    mounts: list["Mount"] = field(default_factory=list)

    def __post_init__(self) -> None:
        _install([Mount(self, None, "")])

    def add(self, definition: Definition) -> None:
        _register([(mount, definition) for mount in self.mounts])
        self.definitions.append(definition)

    def mount(self, child: "Module", prefix: str) -> None:
        if any(above.module is child for mount in self.mounts for above in mount.outwards):
            raise ValueError("A server can't be mounted inside itself")
        _install([one for outer in self.mounts for one in child.mounts_under(outer, prefix)])
        self.children.append((child, prefix))

    def mounts_under(self, outer: "Mount", prefix: str) -> Iterator["Mount"]:
        yield (mount := Mount(self, outer, prefix))
        for child, child_prefix in self.children:
            yield from child.mounts_under(mount, child_prefix)


class Mount:
    """One module, as the outermost server sees it."""

    # None if that is the outermost server's, as for a child with none of its own.
    lifespan: Lifespan | None = None
    # The middleware of the servers below the outermost, if there is any, around `Call.step`.
    handle: Handler | None = None

    def __init__(self, module: Module, outer: "Mount | None", prefix: str) -> None:
        self.module, self._outer = module, outer
        self.completers = module.methods.completers
        self.methods: Methods = outer.methods if outer else module.methods
        self._own_prefix = f"{prefix}_" if prefix else ""
        self.prefix: str = outer.prefix + self._own_prefix if outer else ""
        self.outwards: tuple[Mount, ...] = (self, *(outer.outwards if outer else ()))
        # Whose each template is, by what it matches. All mounts of a server share this.
        self.shapes: dict[str, Mount] = outer.shapes if outer else {}

    def holds(self, definition: Definition) -> bool:
        """Whether it is this server's own, or is mounted in it."""
        return not self._outer or bool(definition.mount and self in definition.mount.outwards)

    def open(self) -> None:
        module, methods = self.module, self.methods
        own = module.opener and methods.lifespans.add(module, module.opener)
        if self._outer is None:
            methods.lifespans.own = own
        else:
            self.lifespan = own or self._outer.lifespan
        layered = [one for one in self.outwards if one.module.middleware or one.module.encode]
        for mount in (one for one in layered if one._outer):
            self.handle = mount._around(self.handle or _take_step)
        for kind, function in module.functions.items():
            methods.catalogs[kind].add_supplier(Supplier(function, self))
        module.mounts.append(self)

    def adopt(self, definition: Definition) -> Definition:
        """Each server's `when` sees it under the name that it has there."""
        for mount in self.outwards:
            if when := mount.module.when:
                rule = partial(_ask_when, when, definition)
                definition = definition.changed(rules=((rule, mount), *definition.rules))
            if mount._own_prefix:
                definition = definition.prefixed(mount._own_prefix)
        if self._outer:
            rules = tuple((rule, where or self) for rule, where in definition.rules)
            definition = definition.changed(mount=self, rules=rules)
        return self.methods.define(definition)

    def _around(self, inner: Handler) -> Handler:
        module = self.module
        handle = chain(module.middleware, module.encode, self.lifespan, inner)
        if not (module.middleware and self.prefix):
            return handle

        def by_local_name(call: Call) -> Awaitable[JSON]:
            """Or a rule of its middleware that goes by name would stop matching, in silence."""
            if call.definition.kind != "resource":
                local: JSON = {"name": call.definition.key.removeprefix(self.prefix)}
                if call.method == "completion/complete":
                    local = {"ref": call.params["ref"] | local}
                call.keep_as_sent()
                restore = partial(_restore, call, {key: call.params[key] for key in local})
                (current_scope.get() or call.scope).exits.append(restore)
                call.params = call.params | local
            return handle(call)

        return by_local_name


def _install(mounts: list[Mount]) -> None:
    _register([(mount, one) for mount in mounts for one in mount.module.definitions])
    for mount in mounts:
        mount.open()


def _register(placed: list[tuple[Mount, Definition]]) -> None:
    """All of them, or at a clash none."""
    adopted = [(mount, mount.adopt(definition)) for mount, definition in placed]
    seen = set()
    for mount, definition in adopted:
        catalog = mount.methods.catalogs[definition.kind]
        if definition.key in catalog or (catalog, definition.key) in seen:
            raise ValueError(f"There is already a {definition.kind} {definition.key!r}")
        if mount.shapes.get(_shape(definition), mount) is not mount:
            raise ValueError(f"Another server's template matches all that {definition.key!r} does")
        seen.add((catalog, definition.key))
    for mount, definition in adopted:
        mount.methods.catalogs[definition.kind].add(definition)
        if shape := _shape(definition):
            mount.shapes[shape] = mount


def _shape(definition: Definition) -> str:
    return VARIABLE_NAME.sub("", definition.key) if getattr(definition, "template", None) else ""


def _ask_when(when: When, definition: Definition, ctx: Context[Any]) -> object:
    return when(ctx, definition)


def _take_step(call: Call) -> Awaitable[JSON]:
    return call.step(call)  # type: ignore[no-any-return]


async def _restore(call: Call, params: JSON, *ending: object) -> None:
    call.params = call.params | params
