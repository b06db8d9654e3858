"""The one way that tools, resources and prompts are registered, found, filtered and paged."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from ..wire import threads
from ..wire.encoding import dumps
from ..wire.errors import INVALID_PARAMS, AuthError, MCPError, excerpt
from ..wire.logs import logger
from ..wire.messages import JSON, field
from .calls import Call
from .context import Context, context_of
from .definitions import Definition

D = TypeVar("D", bound=Definition)

Items = Iterable[D | Callable[..., Any]]
Supply = Items[D] | Callable[[Context], Items[D] | Awaitable[Items[D]]] | None

CURSOR = re.compile(r"1\.([0-9]{1,9})")
# How many different lists are kept encoded.
KEPT_PAGES = 64


class Supplier(NamedTuple):
    """A list function, and the mount that it is from."""

    function: Callable[..., Any]
    mount: Any
    # An extension's also takes the key that is wanted, and has no say in the server's definitions.
    is_extension: bool = False


class Shelf(Generic[D]):
    """Definitions by key, and apart from those the templates, which are matched in order."""

    def __init__(self) -> None:
        self.fixed: dict[str, D] = {}
        self.templates: dict[str, D] = {}

    def add(self, definition: D) -> None:
        if self.get(definition.key):
            raise ValueError(f"There is already a {definition.kind} {definition.key!r}")
        shelf = self.templates if getattr(definition, "template", None) else self.fixed
        shelf[definition.key] = definition

    def get(self, key: str) -> D | None:
        return self.fixed.get(key) or self.templates.get(key)


class Catalog(Generic[D]):
    def __init__(self, kind: type[D], page_size: int | None) -> None:
        self.kind = kind
        # Those that `find` would give to any caller.
        self.open_to_all: dict[str, D] = {}
        self._page_size = page_size
        self._shelf = Shelf[D]()
        self._suppliers: list[Supplier] = []
        self._has_rules = self._has_scopes = False
        # By the request, and by what its caller can see if that differs between callers.
        self._pages: dict[object, JSON] = {}

    def __bool__(self) -> bool:
        return bool(self._suppliers or self._shelf.fixed or self._shelf.templates)

    def __contains__(self, key: str) -> bool:
        return self._shelf.get(key) is not None

    def is_static(self, definition: D) -> bool:
        """Whether no list function can have decided that a caller gets it."""
        return definition.key in self and all(one.is_extension for one in self._suppliers)

    def add(self, definition: D) -> None:
        self._shelf.add(definition)
        self._has_rules |= bool(definition.rules)
        self._has_scopes |= bool(definition.scopes)
        self._pages.clear()
        if not (definition.rules or self._suppliers_beside(definition)):
            self.open_to_all[definition.key] = definition

    def add_supplier(self, supplier: Supplier) -> None:
        self._suppliers.append(supplier)
        still_open = (one for one in self.open_to_all.values() if not supplier.mount.holds(one))
        self.open_to_all = {one.key: one for one in still_open}

    async def shelf_for(self, call: Call, key: str | None = None) -> Shelf[D]:
        """All that this request could name, or at least what `key` does. None of it is checked."""
        if known := key and self._shelf.get(key):
            await self._supplied(call, self._suppliers_beside(known))  # It may refuse the caller.
            return self._shelf
        by_name = key is not None and self.kind.kind != "resource"
        suppliers = self._suppliers
        if key and by_name:
            suppliers = [one for one in suppliers if key.startswith(one.mount.prefix)]
        if not suppliers:
            return self._shelf
        shelf = await self._supplied(call, suppliers, key)
        if not by_name:
            shelf.fixed |= self._shelf.fixed
            shelf.templates |= self._shelf.templates
        return shelf

    async def find(self, call: Call, key: str) -> D:
        """What the caller can't see gets the same error as what doesn't exist."""
        found = (await self.shelf_for(call, key)).get(key)
        if found is None or not await admits(call, found):
            raise MCPError(INVALID_PARAMS, f"Unknown {self.kind.kind}: {excerpt(key)}")
        return found

    async def page(self, call: Call, name: str, *, templates: bool = False) -> JSON:
        """The result of a list method, with its entries in the field `name`."""
        start, modern = offset_of(call), call.peer.revision.modern
        shelf = await self.shelf_for(call) if self._suppliers else self._shelf
        visible: Collection[D] = (shelf.templates if templates else shelf.fixed).values()
        key: tuple[object, ...] = (name, modern, start)
        if differs := self._suppliers or self._has_rules:
            if self._suppliers or self._has_scopes:
                visible = [one for one in visible if not (one.scopes and one.lacks_scope(call))]
            visible = await allowed(call, list(visible))
            key += tuple(visible)
        if (page := self._pages.get(key)) is None:
            page = self.cut(name, list(visible), start)
            page[name] = msgspec.Raw(dumps([one.entry for one in page[name]]))
            if modern:
                page |= cache_hints(visible, not differs)
            if len(self._pages) >= KEPT_PAGES:
                del self._pages[next(iter(self._pages))]
            if not self._suppliers:
                self._pages[key] = page
        return page.copy()

    def cut(self, name: str, items: list[Any], start: int) -> JSON:
        end = start + (self._page_size or len(items))
        return {name: items[start:end]} | ({"nextCursor": f"1.{end}"} if end < len(items) else {})

    def _suppliers_beside(self, definition: D) -> list[Supplier]:
        """The list functions of its own server, and of those that this is mounted in."""
        of_servers = (one for one in self._suppliers if not one.is_extension)
        return [one for one in of_servers if one.mount.holds(definition)]

    async def _supplied(
        self, call: Call, suppliers: list[Supplier], key: str | None = None
    ) -> Shelf[D]:
        shelf = Shelf[D]()
        for function, mount, is_extension in suppliers:
            # Not on the scope's thread, which a listener would keep for as long as it listens.
            thread = None if inspect.iscoroutinefunction(function) else threads.ANY_THREAD
            ctx = context_of(call, mount.lifespan)
            listing = partial(_listed, function, *((ctx, key) if is_extension else (ctx,)))
            for item in await threads.call(listing, thread):
                shelf.add(mount.adopt(self.kind.of(item)))
        return shelf


async def allowed(call: Call, definitions: list[D]) -> list[D]:
    """The one access check. A caller who passes it may still lack a scope."""
    found, ctx = [], context_of(call)
    for definition in definitions:
        for rule, mount in definition.rules:
            try:
                passes = rule(context_of(call, mount.lifespan) if mount else ctx)
                if type(passes) is not bool:
                    passes = bool(await passes if inspect.isawaitable(passes) else passes)
            except Exception:
                if call.route:  # What is no request is judged again, inside the middleware.
                    logger.exception("The `when` rule of %r raised, and so denies", definition.key)
                break
            if not passes:
                break
        else:
            found.append(definition)
    return found


async def admits(call: Call, definition: Definition) -> bool:
    """False if the caller must not learn that it exists. A missing scope is a challenge."""
    if definition.rules and not await allowed(call, [definition]):
        return False
    if definition.lacks_scope(call):
        raise AuthError("The token lacks a required scope", scopes=definition.scopes)
    return True


def cache_hints(definitions: Collection[D], same_for_all: bool = True) -> JSON:
    """A result may be kept only as long, and as widely, as each definition in it allows."""
    public = same_for_all and definitions and all(one.public for one in definitions)
    return {
        "ttlMs": min((one.ttl_ms for one in definitions), default=0),
        "cacheScope": "public" if public else "private",
    }


def _listed(function: Callable[..., Any], *arguments: Any) -> Any:
    items = function(*arguments)
    return items if inspect.isawaitable(items) else list(items)  # A generator may block too.


def offset_of(call: Call) -> int:
    match = CURSOR.fullmatch(cursor := field(call.params, "cursor", str, ""))
    if cursor and not match:
        raise MCPError(INVALID_PARAMS, "Invalid cursor")
    return int(match[1]) if match else 0
