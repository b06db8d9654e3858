"""Suggestions for the arguments of prompts and templates."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator
from contextlib import aclosing, nullcontext
from itertools import islice
from typing import Any

from ..wire import threads
from ..wire.encoding import dumps, plain
from ..wire.messages import JSON
from .calls import Call
from .definitions import Definition, run
from .dependencies import inject
from .signatures import signature_of

MOST_VALUES = 100
INPUTS = ("value", "argument", "arguments", "ref")


class Completers:
    """The user's functions, by the definition and argument that each serves, or None for any."""

    def __init__(self) -> None:
        self._functions: dict[tuple[str | None, str | None], Callable[..., Any]] = {}

    def add(self, fn: Callable[..., Any], ref: str | None, argument: str | None) -> None:
        if unknown := signature_of(fn).fields.keys() - set(INPUTS):
            raise TypeError(f"A completion takes {', '.join(INPUTS)}, not {', '.join(unknown)}")
        if (ref, argument) in self._functions:
            raise ValueError(f"There is already a completion for {ref=}, {argument=}")
        self._functions[ref, argument] = fn

    async def complete(
        self, definition: Definition, argument: str, value: str, arguments: JSON, call: Call
    ) -> JSON:
        """The most specific function that doesn't return None decides; failing that, the type."""
        prefix = definition.mount.prefix if definition.mount and definition.kind == "prompt" else ""
        ref = definition.key.removeprefix(prefix)
        inputs = dict(zip(INPUTS, (value, argument, arguments, ref), strict=True))
        for key in ((ref, argument), (ref, None), (None, argument), (None, None)):
            if fn := self._functions.get(key):
                signature = signature_of(fn)
                wanted = {name: inputs[name] for name in signature.fields}
                await inject(call, definition.lifespan, signature, wanted)
                found = await run(call, fn, signature, wanted, _bounded)
                if found is not None:
                    return _completion(await _gather(found))
        rule = definition.signature.arguments.rule.fields.get(argument)
        options = [rule, *rule.options] if rule else []
        choices = [_as_text(choice) for option in options for choice in option.values or ()]
        return _completion([one for one in choices if one.casefold().startswith(value.casefold())])


def _bounded(found: Any) -> Any:
    """One value more than is sent shows that there are more, even in an endless iterator."""
    if isinstance(found, str):
        raise TypeError("A completion returns its values in a list, not as one string")
    if found is None or isinstance(found, AsyncIterable):
        return found
    values = list(islice(found, MOST_VALUES + 1))
    if isinstance(found, Generator):
        found.close()  # On the thread that ran it.
    return values


async def _gather(found: Any) -> list[Any]:
    if isinstance(found, list):
        return found
    if not isinstance(found, AsyncIterable):
        return await threads.run(_bounded, found) or []
    values = []
    async with aclosing(found) if isinstance(found, AsyncGenerator) else nullcontext():
        async for value in found:
            values.append(value)
            if len(values) > MOST_VALUES:
                break
    return values


def _completion(found: list[Any]) -> JSON:
    values = [_as_text(value) for value in found[:MOST_VALUES]]
    more = len(found) > MOST_VALUES
    return {
        "completion": {"values": values, "hasMore": more} | ({} if more else {"total": len(found)})
    }


def _as_text(value: Any) -> str:
    value = plain(value)
    return value if isinstance(value, str) else dumps(value).decode()
