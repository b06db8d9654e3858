"""Prompts: their arguments, their roles and their content."""

import pytest
from support.messages import ERAS

from simple_mcp import Context, Image, MCPError, Message, Prompt, SimpleMCP, Text
from simple_mcp.testing import Client


def said(text, role="user"):
    return {"role": role, "content": {"type": "text", "text": text}}


def review(ctx: Context, code: str, depth: int = 1, tags: list[str] | None = None):
    """Review some code.

    Args:
        code: What to review.
    """
    return f"{ctx.method} {code!r} {depth!r} {tags!r}"


async def streams():
    yield "a"
    yield "b"


async def get(fn, arguments=None, **options):
    async with Client(SimpleMCP(prompts=[Prompt(fn, name="one")]), **options) as client:
        return await client.get_prompt("one", arguments)


GIF = {"type": "image", "data": "R0lGOA==", "mimeType": "image/gif"}
EMBEDDED = {"type": "resource", "resource": {"uri": "x://a", "mimeType": "text/plain", "text": "a"}}
CONVERSIONS = {
    "str": (lambda: "a", [said("a")]),
    "None": (lambda: None, []),
    "generator": (streams, [said("ab")]),
    "data": (lambda: {"a": 1}, [said('{"a":1}')]),
    "roles": (lambda: ["a", Message("assistant", "b")], [said("a"), said("b", "assistant")]),
    "dict": (lambda: {"role": "assistant", "content": "a"}, [said("a", "assistant")]),
    "several blocks": (
        lambda: Message("assistant", [Text(streams()), Image(b"GIF8")]),
        [said("ab", "assistant"), {"role": "assistant", "content": GIF}],
    ),
    "embedded": (lambda: Text("a", uri="x://a"), [{"role": "user", "content": EMBEDDED}]),
    "wire shape": (lambda: {"messages": [said(Text(streams()))]}, [said("ab")]),
}


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize("case", CONVERSIONS)
async def test_a_value_becomes_messages(case, version):
    fn, expected = CONVERSIONS[case]
    assert (await get(fn, protocol_version=version))["messages"] == expected


async def test_arguments_are_listed_from_the_signature():
    server = SimpleMCP()
    assert server.prompt(review) is review
    assert server.prompt(name="other")(streams) is streams
    async with Client(server) as client:
        assert await client.list_prompts() == [
            {
                "name": "review",
                "description": "Review some code.",
                "arguments": [
                    {"name": "code", "description": "What to review.", "required": True},
                    {"name": "depth", "required": False},
                    {"name": "tags", "required": False},
                ],
            },
            {"name": "other", "arguments": []},
        ]


async def test_arguments_arrive_as_strings_and_convert_by_their_hints():
    result = await get(review, {"code": "007", "depth": "3", "tags": '["a"]'})
    assert result["messages"] == [said("prompts/get '007' 3 ['a']")]
    assert result["description"] == "Review some code."


async def test_a_result_may_bring_its_own_description_and_meta():
    def described():
        """The general one."""
        return {"messages": ["a"], "description": "This one.", "_meta": {"mine": 1}}

    result = await get(described)
    assert (result["description"], result["_meta"]["mine"]) == ("This one.", 1)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "code"),
        ({"code": "", "depth": "deep"}, "depth"),
        ({"code": "", "ctx": "mine"}, "Valid names: code, depth, tags"),
        (["code"], "arguments"),
    ],
)
async def test_bad_arguments_are_invalid_params(arguments, named):
    with pytest.raises(MCPError, match=named) as raised:
        await get(review, arguments)
    assert raised.value.code == -32602


async def test_an_unknown_prompt_is_invalid_params():
    async with Client(SimpleMCP(prompts=[review])) as client:
        with pytest.raises(MCPError, match="Unknown prompt") as raised:
            await client.get_prompt("other")
    assert raised.value.code == -32602


async def test_a_role_that_the_protocol_lacks_is_an_error():
    with pytest.raises(MCPError, match="role") as raised:
        await get(lambda: Message("system", "a"))
    assert raised.value.code == -32603
