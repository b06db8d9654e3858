"""How a user's function is called: which parameters are ours to fill, and which the client's."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from ..schemas.fields import UNIONS, unalias
from ..wire.messages import SCALARS
from .context import Context
from .sdks import sdk_name


class Parameters:
    """Holds no reference to the function, so that one made for a single request can go."""

    def __init__(self, fn: Callable[..., Any], *, returns: bool = True) -> None:
        target, _, bound = unbind(fn)
        self.name: str = getattr(target, "__name__", type(target).__name__)
        self.doc = inspect.getdoc(target)
        code = code_of(target)
        self.awaits = inspect.iscoroutinefunction(code)
        self.yields = is_generator(code)
        self.context: str | None = None
        self.dependencies: dict[str, Dependency] = {}
        # What is left for the client, with annotations that are hints and never strings.
        self.open: dict[str, inspect.Parameter] = {}
        parameters = _parameters(fn)
        unbound = parameters if target is fn else _parameters(target)
        # What a partial has bound is the server's choice, and no caller's to replace.
        self.reserved = unbound.keys() - parameters.keys() | bound
        # The types of the rest need not be importable.
        needed = {
            name
            for name, parameter in parameters.items()
            if name not in bound and not isinstance(parameter.default, Dependency)
        }
        hints = self._hints(target, needed | {"return"} if returns else needed)
        self.returns = hints.get("return", Any)
        for name, parameter in parameters.items():
            self._classify(parameter, hints.get(name, Any))
        self.injects = bool(self.context or self.dependencies)

    def _hints(self, target: Any, names: set[str]) -> dict[str, Any]:
        written = inspect.unwrap(code_of(inspect.unwrap(target)))
        annotations = {**getattr(written, "__annotations__", {}), **_redeclared(target)}
        wanted = types.SimpleNamespace(
            __annotations__={name: annotations[name] for name in names & annotations.keys()}
        )
        variables = {one.__name__: one for one in getattr(written, "__type_params__", ())}
        try:
            names_in_reach = getattr(written, "__globals__", {})
            return typing.get_type_hints(wanted, names_in_reach, variables, include_extras=True)
        except NameError as error:
            raise TypeError(f"The annotations of {self.name} can't be read: {error}") from error

    def _classify(self, parameter: inspect.Parameter, hint: Any) -> None:
        name, default, markers = parameter.name, parameter.default, _metadata(hint)
        if default is not parameter.empty and type(default) not in SCALARS:
            markers.insert(0, default)
        if name in self.reserved or parameter.kind is parameter.VAR_POSITIONAL:
            return
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{self.name} can't take {name} by name: it is positional-only")
        if ours := [marker for marker in markers if isinstance(marker, Dependency)]:
            self.dependencies[name] = ours[0]
        elif sdk_name(type(default)).endswith("CurrentContext"):
            self.context = name
        elif any(map(_is_foreign_dependency, markers)):
            raise TypeError(f"{name} of {self.name} needs simple_mcp.Depends, not another's")
        elif any((get_origin(one) or one) is Context for one in members(hint)):
            self.context = name
        else:
            is_resolved = hint is parameter.annotation
            self.open[name] = parameter if is_resolved else parameter.replace(annotation=hint)
            return
        self.reserved.add(name)


class Dependency(Parameters):
    """A function whose value a handler, or another dependency, is given."""

    def __init__(self, fn: Callable[..., Any], *, is_middleware: bool = False) -> None:
        self.fn = fn
        super().__init__(fn, returns=False)
        target = unbind(fn)[0]
        self._written = code_of(inspect.unwrap(target))
        # To call a generator function, or what `contextmanager` made of one, runs none of its code.
        self.blocks = not (self.awaits or is_generator(self._written))
        promised = str(getattr(self._written, "__annotations__", {}).get("return"))
        self._promises_manager = isinstance(target, type) or "ContextManager" in promised
        for name, parameter in self.open.items():
            if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
                if self.context or not (is_middleware or name == "ctx"):
                    problem = "takes only a Context and other Depends"
                    raise TypeError(f"The dependency {self.name} {problem}, not {name}")
                self.context, self.injects = name, True

    def has_opened(self, value: object) -> bool:
        """Whether `value` is to be entered. Any other context manager may be a shared client."""
        if not (hasattr(value, "__aenter__") or hasattr(value, "__enter__")):
            return False
        # A library's own factory, such as `engine.connect` or a `sessionmaker`.
        is_factory = _belongs_to_class(self.fn) and _package_of(self._written) == _package_of(
            type(value)
        )
        return self._promises_manager or is_factory

    def _hints(self, target: Any, names: set[str]) -> dict[str, Any]:
        try:
            return super()._hints(target, names)
        except TypeError:
            if not _belongs_to_class(self.fn):
                raise
            return {}  # A library may import its types only for the type checker.


def Depends(fn: Callable[..., Any]) -> Any:
    """As a default or in `Annotated`: give this parameter what `fn` returns or yields."""
    return Dependency(fn)


def is_generator(code: Any) -> bool:
    return inspect.isasyncgenfunction(code) or inspect.isgeneratorfunction(code)


def _redeclared(target: Any) -> dict[str, Any]:
    """The annotations of a `__signature__`, as a decorator or a generator of functions sets it."""
    if not isinstance(signature := getattr(target, "__signature__", None), inspect.Signature):
        return {}
    given = {name: one.annotation for name, one in signature.parameters.items()}
    given["return"] = signature.return_annotation
    return {name: hint for name, hint in given.items() if hint is not signature.empty}


def _belongs_to_class(fn: Any) -> bool:
    """Whether it is a class, a method or a callable object."""
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.ismethod(fn) or not inspect.isroutine(inspect.unwrap(fn))


def _package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", None)).partition(".")[0]


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # Some built-in functions don't say.
        return {}


def unbind(fn: Callable[..., Any]) -> tuple[Any, int, frozenset[str]]:
    """The function under partials and methods, and the positions and names that those bind."""
    target, positions, names = fn, 0, frozenset[str]()
    while isinstance(target, partial):
        positions, names = positions + len(target.args), names.union(target.keywords)
        target = target.func
    if not callable(target):
        raise TypeError(f"Expected a function, not {type(target).__name__}")
    if inspect.ismethod(target):
        target, positions = target.__func__, positions + 1
    return target, positions, names


def code_of(target: Any) -> Any:
    """The function that a call of `target` runs."""
    if inspect.isroutine(target):
        return target
    return target.__init__ if isinstance(target, type) else type(target).__call__  # type: ignore[misc]


def members(hint: Any) -> list[Any]:
    """The alternatives of a hint, without their metadata."""
    if type(hint) is type:
        return [hint]
    hint = unalias(hint)
    if get_origin(hint) is Annotated:
        return members(get_args(hint)[0])
    if get_origin(hint) in UNIONS:
        return [member for part in get_args(hint) for member in members(part)]
    return [hint]


def _metadata(hint: Any) -> list[Any]:
    if type(hint) is type:
        return []
    hint = unalias(hint)
    parts = get_args(hint) if get_origin(hint) in UNIONS else ()
    return [*getattr(hint, "__metadata__", ()), *(one for part in parts for one in _metadata(part))]


def _is_foreign_dependency(marker: Any) -> bool:
    """It would be published as an argument, for the caller to choose."""
    names = {cls.__name__ for cls in type(marker).__mro__}
    return bool(names & {"Depends", "Dependency"}) or sdk_name(type(marker)) == "Resolve"
