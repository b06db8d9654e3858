"""What can be a tool: kinds of callable, docstrings, names and hand-written schemas."""

import asyncio
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
import pydantic
import pytest
from support.messages import call, request, text_of
from support.tools import entry_of, error_of, result_of, returning, schema_of, taking

from simple_mcp import Context, SimpleMCP, Tool
from simple_mcp.testing import Client


def double(number: int) -> str:
    """Double it."""
    return str(2 * number)


async def double_later(number: int) -> str:
    """Double it."""
    return double(number)


def double_in_steps(number: int):
    """Double it."""
    yield double(number)


def scale(factor: int, number: int) -> str:
    """Double it."""
    return str(factor * number)


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


class Decorator:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


@dataclass
class Doubler:
    """Double it."""

    def __call__(self, number: int) -> str:
        return double(number)

    async def method(self, number: int) -> str:
        """Double it."""
        return double(number)

    @classmethod
    def of_class(cls, number: int) -> str:
        """Double it."""
        return double(number)


class LaterDoubler:
    """Double it."""

    async def __call__(self, number: int) -> str:
        return double(number)


@pytest.mark.parametrize(
    "fn",
    [
        double,
        double_later,
        double_in_steps,
        Doubler(),
        LaterDoubler(),
        Doubler().method,
        Doubler.of_class,
        functools.partial(scale, 2),
        functools.partial(scale, factor=2),
        functools.partial(Doubler().method),
        functools.cache(double),
        decorated(double),
        decorated(double_later),
        decorated(double_in_steps),
        Decorator(double),
        Decorator(double_later),
    ],
)
async def test_any_callable_is_a_tool(fn):
    assert await entry_of(fn) == {
        "name": "tool",
        "description": "Double it.",
        "inputSchema": {
            "type": "object",
            "properties": {"number": {"type": "integer"}},
            "required": ["number"],
            "additionalProperties": False,
        },
    }
    assert text_of(await result_of(fn, {"number": "21"})) == "42"


@pytest.mark.parametrize("options", [{}, {"input_schema": {"type": "object"}}])
@pytest.mark.parametrize("name", ["tenant", "role", "ctx"])
async def test_a_caller_cannot_replace_what_the_server_bound(name, options):
    def query(tenant, ctx: Context, role="", **filters):
        return [tenant, role, filters]

    fn = functools.partial(query, "ours", role="reader")
    result = await result_of(fn, {"a": 1}, **options)
    assert result["structuredContent"] == {"result": ["ours", "reader", {"a": 1}]}
    assert f"Unknown field '{name}'" in await error_of(fn, {name: "theirs"}, **options)


async def test_keyword_arguments_get_the_extras_by_their_type():
    def tally(name: str, *ignored, **counts: int):
        return counts

    assert (await entry_of(tally))["inputSchema"]["additionalProperties"] == {"type": "integer"}
    assert (await result_of(tally, {"name": "", "a": "1"}))["structuredContent"] == {"a": 1}
    assert "int" in await error_of(tally, {"name": "", "a": "x"})
    assert (await entry_of(lambda **any: None))["inputSchema"]["additionalProperties"] is True


async def test_a_tool_with_no_parameters_has_empty_properties():
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    assert await entry_of(lambda: None) == {"name": "tool", "inputSchema": schema}


async def test_a_default_that_is_no_json_is_applied_but_not_published():
    unset = object()

    def tool(value: int = unset):
        return str(value is unset)

    assert (await entry_of(tool))["inputSchema"]["properties"] == {"value": {"type": "integer"}}
    assert text_of(await result_of(tool)) == "True"


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    query: What to find.\n    limit: Unused.",
        ":param query: What to find.\n:param limit: Unused.",
        "Parameters\n----------\nquery : str\n    What to find.\nlimit : int\n    Unused.",
    ],
)
async def test_parameters_are_described_by_the_docstring(section):
    def search(query: str, limit: Annotated[int, "How many."]): ...

    search.__doc__ = f"Search.\n\nAt length.\n\n{section}\n"
    entry = await entry_of(search)
    assert entry["description"] == "Search.\n\nAt length."
    described = [part["description"] for part in entry["inputSchema"]["properties"].values()]
    assert described == ["What to find.", "How many."]


@pytest.mark.parametrize(
    ("section", "left"),
    [
        ("Args:\n- order: Its number.\n- `ctx` (Context): Ours.", ""),
        ("Args:\n    * **order** (str) - Its\n      number.\n\nConfirm first.", "Confirm first."),
        ("Args:\n    order: Its number.\n    Confirm first.", "Args:\n    Confirm first."),
        ("Args:\n    order: Its number.\n    old: Gone.", "Args:\n    old: Gone."),
        ("Parameters\n----------\norder : str\n    Its number.\n\nConfirm.", "Confirm."),
        (":param str order: Its number.\n:type order: str\n:returns: A sum.", ":returns: A sum."),
    ],
)
async def test_no_text_of_a_docstring_is_lost(section, left):
    def refund(order: str, ctx: Context): ...

    refund.__doc__ = f"Refund.\n\n{section}"
    entry = await entry_of(refund)
    assert entry["description"] == f"Refund.\n\n{left}".strip()
    assert entry["inputSchema"]["properties"]["order"]["description"].split() == ["Its", "number."]
    written = await entry_of(refund, input_schema={"type": "object"})
    assert written["description"] == refund.__doc__


async def test_a_docstring_with_no_parameters_is_kept_whole():
    def search():
        """Search.

        Note: slow.
        """

    assert (await entry_of(search))["description"] == "Search.\n\nNote: slow."


async def test_a_field_is_described_by_its_annotation():
    @dataclass
    class Query:
        text: Annotated[str, "What to find."]

    assert (await schema_of(Query))["properties"]["text"]["description"] == "What to find."


class Opaque:
    pass


def with_extras(**extras: Opaque): ...


class Loose(pydantic.BaseModel, arbitrary_types_allowed=True):
    thing: Opaque


@pytest.mark.parametrize(
    ("fn", "clue"),
    [
        (taking(Opaque), "Opaque"),
        (taking(list[Opaque] | None), "Opaque"),
        (taking(Callable[[int], int]), "Callable"),
        (taking(Loose), "Opaque"),
        (taking(Annotated[Opaque, pydantic.AfterValidator(id)]), "Opaque"),
        (taking(Annotated[bool, msgspec.Meta(gt=0)]), "gt"),
        (taking(os.PathLike), "PathLike"),
        (with_extras, "Opaque"),
        (taking(Annotated[str, pydantic.Field(pattern="(?=a)a")]), "look-around"),
        (
            taking(Annotated[str, pydantic.Field(validation_alias=pydantic.AliasPath("a", 0))]),
            "AliasPath",
        ),
        (taking("Undefined"), "Undefined"),
        (returning(None, Opaque), "return type"),
        (lambda value, /: None, "positional-only"),
        ("text", "str"),
    ],
)
def test_what_has_no_schema_fails_at_registration(fn, clue):
    with pytest.raises(TypeError, match=clue):
        Tool(fn, name="tool")


@pytest.mark.parametrize(
    ("options", "clue"),
    [
        ({"name": "two words"}, "two words"),
        ({"name": "a" * 129}, "128"),
        ({"name": "double"}, "already"),
        ({"nmae": "other"}, "nmae"),
        ({"cache_scope": "shared"}, "cache_scope"),
        ({"structured_output": False, "output_schema": {"type": "object"}}, "output_schema"),
        ({"input_schema": {"type": "array"}}, "object"),
        ({"output_schema": {"type": "object", "required": 1}}, "not valid"),
    ],
)
def test_bad_options_fail_at_registration(options, clue):
    server = SimpleMCP(tools=[double])
    with pytest.raises((TypeError, ValueError), match=clue):
        server.tool(scale, **options)


@pytest.mark.parametrize("name", ["a.b", "a" * 65])
def test_a_name_that_hosts_drop_gets_a_warning(name):
    with pytest.warns(UserWarning, match="many hosts drop"):
        SimpleMCP().tool(double, name=name)


@pytest.mark.parametrize(("page_size", "first_page"), [(None, 200), (64, 64)])
async def test_many_tools_keep_their_order(page_size, first_page):
    names = [f"tool{number}" for number in reversed(range(200))]
    server = SimpleMCP(tools=[Tool(double, name=name) for name in names], page_size=page_size)
    async with Client(server) as client:
        assert len((await client.request("tools/list"))["tools"]) == first_page
        tools = await client.list_tools()
    assert [tool["name"] for tool in tools] == names
    assert "null" not in json.dumps(tools)


WRITTEN = {
    "type": "object",
    "title": "As written",
    "properties": {
        "count": {"$ref": "#/$defs/count"},
        "note": {"type": ["string", "null"], "default": None},
        "code": {"type": "string", "pattern": r"^(a+)+\1$"},
        "free": True,
    },
    "$defs": {"count": {"type": "integer", "minimum": 1}},
}


async def test_a_written_schema_is_published_as_written():
    entry = await entry_of(lambda: None, input_schema=WRITTEN, output_schema=WRITTEN)
    assert json.dumps(entry["inputSchema"]) == json.dumps(WRITTEN)
    assert json.dumps(entry["outputSchema"]) == json.dumps(WRITTEN)


async def test_a_written_schema_converts_its_arguments():
    sent = {"count": "7", "note": "007", "code": None, "free": "1"}
    result = await result_of(lambda **values: values, sent, input_schema=WRITTEN)
    assert result["structuredContent"] == {"count": 7, "note": "007", "free": "1"}


@pytest.mark.parametrize(
    ("sent", "clue"),
    [
        ({"count": 0}, "$.count"),
        ({"count": 1, "code": "a" * 100 + "!"}, "$.code"),
        ({"count": 1, "other": 1}, "'other'. Valid names: count, code"),
        ({}, "`count`"),
    ],
)
async def test_a_written_schema_and_its_function_both_bound_the_arguments(sent, clue):
    assert clue in await error_of(lambda count, code="": None, sent, input_schema=WRITTEN)


async def test_a_reference_to_another_document_is_never_fetched(tmp_path):
    visits = []
    (tmp_path / "schema.json").write_text("{}")

    def visit(reader, writer):
        visits.append(writer)
        writer.close()

    async with await asyncio.start_server(visit, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        for uri in (f"http://127.0.0.1:{port}/schema.json", (tmp_path / "schema.json").as_uri()):
            schema = {"type": "object", "properties": {"a": {"$ref": uri}}}
            with pytest.raises(ValueError, match="not valid"):
                await asyncio.to_thread(Tool, double, input_schema=schema)
    assert visits == []


LEAN_SERVER = '''
import atexit, sys
from dataclasses import dataclass
from pathlib import Path
from simple_mcp import SimpleMCP

@dataclass
class File:
    path: Path
    size: int | None = None

def stat(file: File) -> File:
    """Look at a file."""
    return file

atexit.register(lambda: print(*sys.modules, file=sys.stderr))
SimpleMCP(tools=[stat]).run()
'''


def test_a_stdio_server_with_typed_tools_imports_only_msgspec():
    messages = [request("tools/list"), call("stat", {"file": {"path": "a"}}, id=2)]
    lines = "".join(json.dumps(message) + "\n" for message in messages)
    command = [sys.executable, "-c", LEAN_SERVER]
    run = subprocess.run(command, input=lines, capture_output=True, text=True, check=True)
    assert '"structuredContent":{"path":"a","size":null}' in run.stdout
    loaded = set(run.stderr.split())
    assert "msgspec" in loaded
    heavy = "pydantic jsonschema_rs uvicorn cryptography click redis jwt pybase64"
    assert loaded.isdisjoint(heavy.split())


@pytest.mark.parametrize(
    "section",
    ["Args:\n    path: Where.", ":param path: Where.", "Parameters\n----------\npath\n    Where."],
)
async def test_only_the_parameters_leave_the_description(section):
    def tool(path: str, limit: float = float("inf")): ...

    tool.__doc__ = f"Wipe.\n\n{section}\n\nNotes\n-----\nIt deletes everything."
    listed = await entry_of(tool)
    assert listed["description"].split() == [
        "Wipe.",
        "Notes",
        "-----",
        "It",
        "deletes",
        "everything.",
    ]
    assert listed["inputSchema"]["properties"]["path"]["description"].startswith("Where.")
    assert listed["inputSchema"]["properties"]["limit"] == {"type": "number"}
