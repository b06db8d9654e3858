"""A form stays within the specification's subset, whatever type or schema it is made from."""

import enum
from dataclasses import dataclass
from typing import Annotated, Literal
from uuid import UUID

import pytest
from msgspec import Meta
from support.messages import text_of

from simple_mcp import Context, MCPError, SimpleMCP
from simple_mcp.testing import Client

ID = "12345678-1234-5678-1234-567812345678"
TITLED = {"type": "string", "oneOf": [{"const": "a", "title": "The first"}]}


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def written(field):
    return {"type": "object", "properties": {"value": field}}


async def ask(schema, value, version="2025-11-25"):
    """The fields that the client was shown, and what the tool said."""
    shown = []

    def answer(question):
        shown.append(question["params"]["requestedSchema"]["properties"]["value"])
        return {"action": "accept", "content": {"value": value}}

    async def tool(ctx: Context):
        return repr((await ctx.elicit("?", schema)).data)

    async with Client(SimpleMCP(tools=[tool]), protocol_version=version, answers=answer) as client:
        return shown, text_of(await client.call_tool("tool"))


@dataclass
class Keep:
    value: int | None = 30


@pytest.mark.parametrize(
    ("schema", "field", "given", "data"),
    [
        (UUID, {"type": "string"}, ID, UUID(ID)),
        (Level, {"title": "Level", "type": "string", "enum": ["1", "2"]}, "2", Level.HIGH),
        (
            list[Literal[1, 2]],
            {"type": "array", "items": {"type": "string", "enum": ["1", "2"]}},
            ["2"],
            [2],
        ),
        (Keep, {"type": "integer", "default": 30}, 7, Keep(7)),
        (written({"enum": [1, 2]}), {"type": "string", "enum": ["1", "2"]}, "1", {"value": 1}),
        (written(TITLED), TITLED, "a", {"value": "a"}),
    ],
)
async def test_a_field_is_shown_in_the_subset_and_read_back(schema, field, given, data):
    assert await ask(schema, given) == ([field], repr(data))


async def test_what_a_form_cannot_say_is_still_checked():
    with pytest.raises(MCPError, match="regex"):
        await ask(Annotated[str, Meta(pattern="^a$")], "b")


@pytest.mark.parametrize("field", [{"type": "object"}, {"$ref": "#"}, True, {"type": "array"}])
async def test_a_nested_written_schema_is_the_authors_error(field):
    assert await ask(written(field), {}) == ([], "An elicitation takes flat fields, not 'value'")


async def test_an_older_revision_has_fewer_kinds_of_choice():
    shown, said = await ask(list[Literal["a"]], ["a"], "2025-06-18")
    assert (shown, "no list of choices" in said) == ([], True)
    shown, _ = await ask(written(TITLED), "a", "2025-06-18")
    assert shown == [{"type": "string", "enum": ["a"], "enumNames": ["The first"]}]
