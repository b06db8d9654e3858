"""Entering a function's dependencies, which last until the current scope closes."""

import types
from contextlib import AsyncContextDecorator, ContextDecorator, contextmanager
from functools import partial
from typing import Any

from ..wire.messages import JSON
from ..wire.scopes import current_scope
from .calls import Call
from .context import context_of
from .parameters import Dependency, Parameters

NOTHING = object()
as_manager = contextmanager(lambda generator: generator)


async def inject(call: Call, lifespan: Any, parameters: Parameters, values: JSON) -> JSON:
    """Add to `values` the arguments that are ours to give."""
    if parameters.context:
        values[parameters.context] = context_of(call, lifespan)
    for name, dependency in parameters.dependencies.items():
        values[name] = await provide(call, lifespan, dependency)
    return values


async def provide(call: Call, lifespan: Any, dependency: Dependency) -> Any:
    """Once for each run, however many ask for it. Each lifespan may give it another pool."""
    scope, key = current_scope.get() or call.scope, (dependency.fn, lifespan)
    for provided, value in scope.provided:
        if provided == key:
            return value
    values = await inject(call, lifespan, dependency, {}) if dependency.injects else {}
    if dependency.blocks:
        value = await scope.thread.run(partial(dependency.fn, **values))
    else:
        value = dependency.fn(**values)
    if type(value) is types.CoroutineType:  # Not any awaitable: some connection pools are that.
        value = await value
    if type(value) is types.AsyncGeneratorType:
        generator, value = value, await anext(value, NOTHING)
        if value is NOTHING:
            raise RuntimeError(f"{dependency.name} must yield once")
        scope.exits.append(partial(_resume, generator))
    elif type(value) is types.GeneratorType:
        value = await scope.enter(as_manager(value))
    elif isinstance(value, (ContextDecorator, AsyncContextDecorator)) or dependency.has_opened(
        value
    ):
        value = await scope.enter(value)
    scope.provided.append((key, value))
    return value


async def _resume(generator: Any, kind: Any, error: BaseException | None, traceback: Any) -> None:
    """Not through `asynccontextmanager`, whose five more frames would show in each call's time."""
    try:
        await (generator.athrow(error) if error else generator.asend(None))
    except StopAsyncIteration:
        return
    await generator.aclose()
    raise RuntimeError(f"{generator.__name__} must yield once")
