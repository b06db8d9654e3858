"""`Context`: what a handler may know of its request, and say to its client."""

import asyncio
import concurrent.futures
from collections.abc import Coroutine, Iterator, Mapping
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from ..wire import threads
from ..wire.encoding import plain
from ..wire.errors import MISSING_CAPABILITY, MCPError, ToolError
from ..wire.messages import JSON, RequestId
from ..wire.scopes import current_scope
from ..wire.users import User
from .advice import no_attribute, refuse_options
from .calls import CLOSING, HANDLING, Call
from .forms import Answer, Choice, form_for
from .questions import Questions, Root, Roots, Sample, reader_of
from .reports import reports_of
from .sampling import sampling_params

T = TypeVar("T")
if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    Lifespan = TypeVarWithDefault("Lifespan", default=Any)
else:
    Lifespan = TypeVar("Lifespan")


class Headers(Mapping[str, str]):
    """HTTP request headers, by name in any letter case."""

    def __init__(self, raw: dict[bytes, bytes]) -> None:
        self._raw = raw

    def __getitem__(self, name: str) -> str:
        return self._raw[name.lower().encode()].decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return (name.decode("latin-1") for name in self._raw)

    def __len__(self) -> int:
        return len(self._raw)


class Context(Generic[Lifespan]):
    """One request. A handler gets it by annotating a parameter with this class.

    `Context[T]` types its `lifespan`. Attributes of your own last as long as the request.
    """

    __slots__ = ("__call", "__dict__", "__lifespan", "__weakref__")

    def __init__(self, call: Call, lifespan: Any) -> None:
        self.__call = call
        self.__lifespan = lifespan

    if not TYPE_CHECKING:  # Or a type checker would pass every misspelt name.

        def __class_getitem__(cls, hints):
            """The SDK's takes two."""
            return GenericAlias(cls, hints)

        def __getattr__(self, name):
            if name == "request_context":
                return self
            if name == "lifespan_context":
                return {} if self.lifespan is None else self.lifespan
            raise no_attribute("ctx", name)

    @property
    def method(self) -> str:
        return self.__call.method

    @property
    def params(self) -> JSON:
        self.__call.keep_as_sent()
        return self.__call.params

    @params.setter
    def params(self, params: JSON) -> None:
        self.__call.keep_as_sent()
        self.__call.params = dict(params)

    @property
    def meta(self) -> JSON:
        return self.__call.meta

    @property
    def request_id(self) -> RequestId | None:
        return self.__call.request_id

    @property
    def user(self) -> User | None:
        return self.__call.user

    @property
    def headers(self) -> Mapping[str, str]:
        return Headers(self.__call.link.request_headers())

    @property
    def session_id(self) -> str | None:
        session = self.__call.peer.session
        return (session.id or None) if session else None

    @property
    def protocol_version(self) -> str:
        return self.__call.peer.revision.version

    @property
    def client_capabilities(self) -> Mapping[str, Any]:
        return plain(self.__call.peer.capabilities)  # A session's calls share the original.

    @property
    def client_info(self) -> Mapping[str, Any] | None:
        """Its `name` and `version`, as it states them. A session id does not carry them."""
        info = self.__call.peer.info
        return plain(info) if isinstance(info, dict) else None

    @property
    def lifespan(self) -> Lifespan:
        return self.__lifespan and self.__lifespan.value  # type: ignore[no-any-return]

    @property
    def state(self) -> JSON:
        """A small JSON dict that survives the reruns that questions cause."""
        return self.__call.open_questions().state

    def wait(self, step: Coroutine[Any, Any, T]) -> T:
        """From a plain function, run one of the awaitable methods. Raises once cancelled."""
        loop = self.__call.link.loop
        if threads.running_loop() is loop:
            step.close()
            raise RuntimeError("ctx.wait is for plain functions: an async one uses `await`")
        try:
            if (self.__call.refusal and self.__call.stage is not CLOSING) or loop.is_closed():
                step.close()
                raise asyncio.CancelledError
            return threads.wait_for(asyncio.run_coroutine_threadsafe(step, loop))
        except concurrent.futures.CancelledError:  # `except Exception` would catch this kind.
            raise asyncio.CancelledError from None

    async def report_progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Progress must grow: a value that doesn't, as when a rerun repeats it, is dropped."""
        await reports_of(self.__call).progress(progress, total, message)

    async def log(
        self, level: str, data: Any = None, *, logger: str | None = None, **options: Any
    ) -> None:
        """Send `data`, any JSON value, to the client if it wants that level."""
        if options:  # As FastMCP and the SDK spell them.
            data, logger = options.pop("message", data), options.pop("logger_name", logger)
            data = {"msg": data, "extra": extra} if (extra := options.pop("extra", None)) else data
            refuse_options("A log message", options)
        await reports_of(self.__call).log(level, data, logger)

    async def debug(self, data: Any = None, **options: Any) -> None:
        await self.log("debug", data, **options)

    async def info(self, data: Any = None, **options: Any) -> None:
        await self.log("info", data, **options)

    async def warning(self, data: Any = None, **options: Any) -> None:
        await self.log("warning", data, **options)

    async def error(self, data: Any = None, **options: Any) -> None:
        await self.log("error", data, **options)

    @overload
    async def elicit(
        self, message: str, schema: type[T], *, key: str | None = None
    ) -> Answer[T]: ...
    @overload
    async def elicit(
        self, message: str, schema: Any = None, *, key: str | None = None
    ) -> Answer[Any]: ...
    async def elicit(
        self, message: str, schema: Any = None, *, key: str | None = None, **options: Any
    ) -> Answer[Any]:
        """Ask the user to fill in a form, or with no schema, to confirm."""
        schema = options.pop("response_type", schema)
        refuse_options("ctx.elicit", options)
        questions = _questions(self.__call, "elicitation", "form")
        form = form_for(schema, self.__call.peer.revision)
        params = {"message": message, "requestedSchema": form.schema}
        return questions.ask("elicitation/create", params, key, form.answer)

    async def elicit_url(self, message: str, url: str, *, key: str | None = None) -> Answer[None]:
        """Ask the user to open a page, for what must not pass through the client."""
        questions = _questions(self.__call, "elicitation", "url")
        params = {"mode": "url", "message": message, "url": url}
        choice = questions.ask("elicitation/create", params, key, reader_of(Choice))
        return Answer(choice.action, None)

    async def sample(
        self, messages: Any, *, max_tokens: int = 1024, key: str | None = None, **options: Any
    ) -> Sample:
        """Ask the client's model. `options` are the protocol's, such as `system_prompt`."""
        refuse_options("ctx.sample", {"result_type": options.pop("result_type", None)})
        options["max_tokens"] = max_tokens
        params, feature = await sampling_params(messages, options, self.__call.peer)
        questions = _questions(self.__call, "sampling", feature)
        return questions.ask("sampling/createMessage", params, key, reader_of(Sample))

    async def list_roots(self, *, key: str | None = None) -> list[Root]:
        return _questions(self.__call, "roots").ask("roots/list", {}, key, reader_of(Roots)).roots


def context_of(call: Call, lifespan: Any = None) -> Context:
    """Made only when the user's code is about to get it. `lifespan` is a mounted server's."""
    if call.views is None:
        call.views = {None: Context(call, call.lifespan)}
    if lifespan not in call.views:
        call.views[lifespan] = Context(call, lifespan)
        call.views[lifespan].__dict__ = call.views[None].__dict__
    return call.views[lifespan]  # type: ignore[no-any-return]


def call_of(ctx: Context) -> Call:
    return ctx._Context__call  # type: ignore[attr-defined, no-any-return]


def _questions(call: Call, capability: str, feature: str | None = None) -> Questions:
    """The call's questions, if this one may be asked."""
    # `gather` leaves its other tasks running. A user's own thread belongs to no run.
    if (scope := current_scope.get()) and scope.closed:
        raise ToolError("The run that started this task has ended")
    if call.stage is not HANDLING or call.scope.flowing:
        raise ToolError(
            "Only a tool, resource or prompt may ask the client, and only before its result "
            "has begun to flow"
        )
    declared = call.peer.capabilities.get(capability)
    if capability == "elicitation" and declared == {}:
        declared = {"form": {}}
    if not isinstance(declared, dict) or (feature and feature not in declared):
        needed: JSON = {"requiredCapabilities": {capability: {feature: {}} if feature else {}}}
        cause = f"The client did not declare the {capability} capability that this needs"
        # A handshake client may take any other status for the end of its session.
        status = None if call.peer.revision.modern else 200
        raise MCPError(MISSING_CAPABILITY, cause, needed, status=status)
    return call.open_questions()
