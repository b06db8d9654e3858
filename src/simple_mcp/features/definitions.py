"""What tools, resources and prompts share: options, the access rule, and calling the function."""

import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack

from ..wire import threads
from ..wire.errors import ArgumentError, ToolError
from ..wire.foreign import rows_of
from ..wire.messages import JSON, SCALARS, camel_case, copy_of, present
from ..wire.rows import GuessedRows, Rows
from ..wire.scopes import current_scope
from ..wire.sources import Source
from ..wire.streams import Blob, Stream, Text
from .advice import refuse_options
from .calls import HANDLING, REPLYING, Call
from .content import file_stream, is_content_class
from .context import Context
from .dependencies import inject
from .sdks import plain_options, sdk_name
from .signatures import Signature, signature_of

PLAIN_TYPES = {*SCALARS, dict, list, bytes}


class Options(TypedDict, total=False):
    name: str
    title: str
    description: str
    # Each is a dict, or the SDK's object.
    annotations: Any
    icons: Sequence[Any]
    meta: JSON
    mime_type: str
    ttl_ms: int
    cache_scope: Literal["public", "private"]
    scopes: Sequence[str]
    when: Callable[[Context], object]
    timeout: float
    tags: Collection[str]
    enabled: bool


class Definition:
    kind: ClassVar[str]
    # Where it is, if that is in a mounted server.
    mount: Any = None

    def __init__(self, fn: Callable[..., Any], **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            refuse_options(f"A {self.kind}", {k: v for k, v in options.items() if k in unknown})
        options = plain_options(options)
        extras = (options.get("annotations") or {}, *(options.get("icons") or ()))
        if not all(isinstance(one, dict) for one in extras):
            raise TypeError("annotations is a dict, and icons a list of dicts")
        if options.get("when") is not None and not callable(options["when"]):
            raise TypeError("when is a function of the Context")
        self.fn = fn
        self.signature = signature_of(fn)
        # Gives the keyword arguments for a call, or raises ValueError.
        self.read_arguments: Callable[[JSON], JSON] = self.signature.read
        self.options = options
        self.name = options.get("name") or self.signature.name
        # What a request names it by.
        self.key = self.name
        self.mime_type = options.get("mime_type")
        self.meta: JSON = options.get("meta") or {}
        self.annotations = camel_case(options.get("annotations") or {})
        self.tags = frozenset(_words(options.get("tags")))
        self.scopes = _words(options.get("scopes"))
        # It exists for a caller who passes them all. Each comes with the mount that it is from.
        rules = (_has_user if self.scopes else None, options.get("when"))
        self.rules: tuple[tuple[Any, Any], ...] = tuple((rule, None) for rule in rules if rule)
        self.timeout = options.get("timeout")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError("timeout is in seconds, and above zero")
        self.ttl_ms = options.get("ttl_ms") or 0
        cache_scope = options.get("cache_scope") or "private"
        if cache_scope not in ("public", "private") or self.ttl_ms < 0:
            raise ValueError('cache_scope is "public" or "private", and ttl_ms is not negative')
        self._is_public = cache_scope == "public"

    @classmethod
    def from_function(cls, fn: Callable[..., Any], **options: Any) -> Self:
        return cls(fn=fn, **options)

    @classmethod
    def of(cls, item: Any, **options: Any) -> Self:
        """An item of a list, which may be only the function."""
        if isinstance(item, cls):
            refuse_options(f"A {cls.__name__} that is made already", options)
            return item
        if isinstance(item, Definition) or cls.kind == "resource" or sdk_name(type(item)):
            ours = f"simple_mcp.{cls.__name__}({'uri, ' if cls.kind == 'resource' else ''}fn)"
            raise TypeError(f"Expected a {cls.__name__}, not {type(item).__name__}: use {ours}")
        return cls(item, **options)

    def changed(self, **attributes: Any) -> Self:
        """A copy, since several servers may have the original."""
        changed = copy.copy(self)
        vars(changed).pop("entry", None)
        vars(changed).update(attributes)
        return changed

    def prefixed(self, prefix: str) -> Self:
        return self.changed(name=prefix + self.name, key=prefix + self.key)

    @property
    def public(self) -> bool:
        return self._is_public and not self.rules  # A shared cache would hand it to anyone.

    @property
    def lifespan(self) -> Any:
        return self.mount and self.mount.lifespan

    @property
    def description(self) -> str | None:
        return self.options.get("description") or self.signature.docs[0]

    def details(self) -> JSON:
        """The fields of its list entry that are particular to its kind."""
        raise NotImplementedError

    @cached_property
    def entry(self) -> JSON:
        icons, tags = self.options.get("icons"), {"tags": sorted(self.tags)} if self.tags else {}
        shared = {
            "name": self.name,
            "title": self.options.get("title"),
            "description": self.description,
            "annotations": self.annotations or None,
            "icons": [camel_case(icon) for icon in icons] if icons else None,
            "_meta": tags | self.meta or None,
        }
        return present(**shared | self.details())

    def serve(self, call: Call, step: Callable[[Call], Awaitable[JSON]]) -> Awaitable[JSON]:
        """Take `step`, inside the middleware of the mounted servers that it is in."""
        call.definition, call.step = self, step
        return ((self.mount and self.mount.handle) or step)(call)

    def lacks_scope(self, call: Call) -> bool:
        granted = call.user.scopes if call.user else ()
        return any(scope not in granted for scope in self.scopes)

    async def invoke(self, call: Call, arguments: JSON) -> Any:
        """Call the function. A generator or an open file comes back as a stream."""
        if call.failure:  # Middleware has swallowed its cancellation.
            raise call.failure
        signature = self.signature
        if (signature.injects or call.views) and not SCALARS.issuperset(
            map(type, arguments.values())
        ):
            call.keep_as_sent()
        try:
            # `call_next` may run it again, and the user's code may change what it is given.
            values = self.read_arguments(copy_of(arguments) if call.scope.nested else arguments)
        except (ValueError, RecursionError) as error:
            raise bad_arguments(error) from None
        if self.timeout:
            call.limit_time(self.timeout, "timeout=")
        call.stage = HANDLING
        try:
            if signature.injects:
                await inject(call, self.mount and self.mount.lifespan, signature, values)
            if signature.awaits:
                value = await self.fn(**values)
            else:
                value = await run(call, self.fn, signature, values, _as_source)
            if type(value) in PLAIN_TYPES:
                return value
            value = _as_source(value)
            return await self._as_stream(value) if type(value) is Source else value
        finally:
            call.stage = REPLYING

    async def _as_stream(self, source: Source) -> Stream:
        """Its first step is part of the call: it may ask, fail, and tell what kind it is."""
        declared, first = self.signature.streams, await source.peek()
        if declared == "rows" or not (first or declared or source.gives_chunks):
            return Rows(source)
        if first and not isinstance(first[0], (str, bytes)) and not declared:
            if is_content_class(type(first[0])):
                raise ToolError(f"Cannot yield {type(first[0]).__name__}: return a list of them")
            return GuessedRows(source)
        if (content := await source.peek_content()) and isinstance(content[0], bytes):
            return Blob(source)
        if first and isinstance(first[0], str) and not source.gives_chunks:
            raise ToolError("Wrap an iterator of strings in Text to join them, or in Rows")
        return Text(source)


async def run(
    call: Call,
    fn: Callable[..., Any],
    signature: Signature,
    values: JSON,
    take: Callable[[Any], Any],
) -> Any:
    """A plain function's value is taken on its own thread."""
    if signature.awaits or signature.yields:  # To call a generator function runs none of its code.
        return await threads.call(partial(fn, **values))

    def job() -> Any:
        value = fn(**values)
        return value if hasattr(value, "__await__") else take(value)

    return await threads.call(job, (current_scope.get() or call.scope).thread)


def _as_source(value: Any) -> Any:
    if type(value) in PLAIN_TYPES or isinstance(value, Stream):
        return value
    if stream := file_stream(value):
        return stream
    return Source(rows_of(value)) if isinstance(value, (Iterator, AsyncIterable)) else value


def bad_arguments(error: Exception) -> ArgumentError:
    is_deep = isinstance(error, RecursionError)
    return ArgumentError("they are nested too deeply" if is_deep else str(error)[:1000])


def _has_user(ctx: Context) -> bool:
    return ctx.user is not None


def _words(given: Collection[str] | None) -> tuple[str, ...]:
    return tuple(given.split() if isinstance(given, str) else given or ())
