"""Serving one function as a tool, and looking at it as a client does."""

import jsonschema_rs

from simple_mcp import SimpleMCP, Tool
from simple_mcp.testing import Client

from .messages import MODERN, text_of

INTERNAL = "The tool failed with an internal error"


def client_for(fn, *, version=MODERN, limits=None, **options):
    server = SimpleMCP(tools=[Tool(fn, name="tool", **options)], limits=limits)
    return Client(server, protocol_version=version)


async def entry_of(fn, **options):
    async with client_for(fn, **options) as client:
        (entry,) = await client.list_tools()
    jsonschema_rs.validator_for(entry["inputSchema"], offline=True)
    return entry


async def result_of(fn, arguments=None, **options):
    """The result's own fields. A success is checked against the published output schema."""
    async with client_for(fn, **options) as client:
        (entry,) = await client.list_tools()
        result = await client.call_tool("tool", arguments)
    if "outputSchema" in entry and not result.get("isError"):
        jsonschema_rs.validate(entry["outputSchema"], result["structuredContent"])
    return {key: value for key, value in result.items() if key not in ("_meta", "resultType")}


async def error_of(fn, arguments=None, **options):
    result = await result_of(fn, arguments, **options)
    assert result.get("isError") is True, result
    return text_of(result)


def taking(hint, received=None):
    """A function with one parameter, `value`, of this type."""

    async def tool(value):
        received.append(value)

    tool.__annotations__ = {"value": hint}
    return tool


def returning(value, hint=...):
    async def tool():
        return value

    tool.__annotations__ = {} if hint is ... else {"return": hint}
    return tool


async def read_as(hint, value):
    """What a function gets for a parameter of this type."""
    received = []
    assert await result_of(taking(hint, received), {"value": value}) == {"content": []}
    return received[0]


async def refusal_of(hint, value):
    message = await error_of(taking(hint, []), {"value": value})
    assert message.startswith("Invalid arguments: ")
    return message


async def schema_of(hint):
    return (await entry_of(taking(hint)))["inputSchema"]["properties"]["value"]
