"""What questions and answers mean, which is the same on both eras."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest
from support.listeners import accept
from support.messages import ERAS, HANDSHAKE, text_of

from simple_mcp import Context, MCPError, SimpleMCP, Text
from simple_mcp.testing import Client

pytestmark = pytest.mark.parametrize("era", ERAS)

YES = {"action": "accept"}
SAMPLED = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Paris"}}


@dataclass
class Order:
    count: int
    size: Literal["small", "large"] = "small"
    extras: list[Literal["ice", "lemon"]] = field(default_factory=list)
    note: str | None = None


@dataclass
class Nested:
    order: Order


async def run(era, handler, *answers, **options):
    """The result of a tool, and the questions that it asked on the way."""
    asked, left = [], list(answers)

    def answer(question):
        asked.append(question["params"])
        return left.pop(0)

    server = SimpleMCP(tools=[handler])
    async with Client(server, protocol_version=era, answers=answer, **options) as client:
        return await client.call_tool(handler.__name__), asked


async def outcome_of(era, ask, *answers, **options):
    """What one question gave its handler, and how it was put."""
    got = []

    async def tool(ctx: Context):
        got.append(await ask(ctx))

    result, [question] = await run(era, tool, *answers, **options)
    assert result["content"] == []
    return got[0], question


async def test_a_record_type_is_a_flat_form_and_comes_back_typed(era):
    given = {"action": "accept", "content": {"count": 2, "extras": ["ice"]}}
    answer, question = await outcome_of(era, lambda ctx: ctx.elicit("Order?", Order), given)
    assert (answer.accepted, answer.data) == (True, Order(2, extras=["ice"]))
    schema = question["requestedSchema"]
    assert schema.keys() == {"type", "properties", "required"}
    assert schema["required"] == ["count"]
    kinds = [one["type"] for one in schema["properties"].values()]
    assert kinds == ["integer", "string", "array", "string"]


async def test_a_written_schema_goes_out_as_written(era):
    schema = {"type": "object", "properties": {"value": {"type": "integer", "minimum": 1}}}
    answer, question = await outcome_of(era, lambda ctx: ctx.elicit("N?", schema), accept(3))
    assert (answer.data, question["requestedSchema"]) == ({"value": 3}, schema)


@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_only_an_accept_is_consent(era, action):
    given = {"action": action, "content": {"value": True}}
    answer, _ = await outcome_of(era, lambda ctx: ctx.elicit("Sure?", bool), given)
    assert (answer.action, answer.accepted, answer.data) == (action, False, None)


@pytest.mark.parametrize(
    "given",
    [{}, [], "accept", {"action": "yes"}, YES, accept("many"), {**YES, "content": [1]}],
    ids=str,
)
async def test_a_malformed_answer_is_invalid_params(era, given):
    with pytest.raises(MCPError, match="malformed") as caught:
        await outcome_of(era, lambda ctx: ctx.elicit("N?", int), given)
    assert caught.value.code == -32602


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (Nested, "flat fields"),
        (list[int], "flat fields"),
        (list, "flat fields"),
        (tuple[int, int], "flat fields"),
        ({"type": "string"}, '"type": "object"'),
    ],
    ids=str,
)
async def test_a_form_that_no_client_could_show_is_refused(era, schema, problem):
    async def tool(ctx: Context):
        await ctx.elicit("?", schema)

    result, asked = await run(era, tool)
    assert problem in text_of(result)
    assert asked == []


async def test_a_url_question(era):
    url = "https://example.com/pay"
    answer, question = await outcome_of(era, lambda ctx: ctx.elicit_url("Pay", url), YES)
    assert (answer.accepted, question["mode"], question["url"]) == (True, "url", url)
    assert ("elicitationId" in question) == (era == HANDSHAKE)


async def test_sampling(era):
    sample, question = await outcome_of(
        era, lambda ctx: ctx.sample(Text(iter(["Capi", "tal?"])), system_prompt="Brief"), SAMPLED
    )
    assert (sample.text, sample.model) == ("Paris", "m")
    assert question == {
        "messages": [{"role": "user", "content": {"type": "text", "text": "Capital?"}}],
        "systemPrompt": "Brief",
        "maxTokens": 1024,
    }


async def test_roots(era):
    given = {"roots": [{"uri": "file:///a", "name": "a"}]}
    [root], _ = await outcome_of(era, lambda ctx: ctx.list_roots(), given)
    assert (root.uri, root.name) == ("file:///a", "a")


@pytest.mark.parametrize(
    ("ask", "declared", "needed"),
    [
        (lambda ctx: ctx.elicit("?"), {}, {"elicitation": {"form": {}}}),
        (lambda ctx: ctx.elicit("?"), {"elicitation": {"url": {}}}, {"elicitation": {"form": {}}}),
        (lambda ctx: ctx.elicit_url("?", "a:b"), {"elicitation": {}}, {"elicitation": {"url": {}}}),
        (lambda ctx: ctx.sample("?"), {"sampling": True}, {"sampling": {}}),
        (lambda ctx: ctx.sample("?", tools=[{}]), {"sampling": {}}, {"sampling": {"tools": {}}}),
        (
            lambda ctx: ctx.sample("?", tool_choice={"mode": "none"}),
            {"sampling": {}},
            {"sampling": {"tools": {}}},
        ),
        (lambda ctx: ctx.list_roots(), {"sampling": {}}, {"roots": {}}),
    ],
)
async def test_a_missing_capability_is_named(era, ask, declared, needed):
    with pytest.raises(MCPError) as caught:
        await outcome_of(era, ask, capabilities=declared)
    assert (caught.value.code, caught.value.data) == (-32021, {"requiredCapabilities": needed})


async def test_the_same_question_twice_gets_two_answers(era):
    async def tool(ctx: Context):
        return "".join([(await ctx.elicit("Next?", str)).data for _ in range(3)])

    result, _ = await run(era, tool, accept("a"), accept("b"), accept("c"))
    assert text_of(result) == "abc"


async def test_an_answer_does_not_pass_to_a_changed_question(era):
    counts = iter([3, 300, 300])

    async def tool(ctx: Context):
        return (await ctx.elicit(f"Delete {next(counts)}?", key="sure")).action

    result, asked = await run(era, tool, YES, {"action": "decline"})
    assert [question["message"] for question in asked] == ["Delete 3?", "Delete 300?"]
    assert text_of(result) == "decline"


async def test_gathered_questions_take_one_round(era):
    async def tool(ctx: Context):
        ctx.state["runs"] = ctx.state.get("runs", 0) + 1
        await asyncio.gather(ctx.elicit("a"), ctx.sample("b"), ctx.list_roots())
        return f"{ctx.state['runs']} runs"

    result, _ = await run(era, tool, YES, SAMPLED, {"roots": []})
    assert text_of(result) == "2 runs"


async def test_a_task_that_an_earlier_run_left_behind_cannot_ask(era):
    rerun, acted = asyncio.Event(), []

    async def first(ctx):
        await ctx.elicit("first")
        rerun.set()

    async def second(ctx):
        await rerun.wait()
        acted.append(await ctx.elicit("second"))

    async def tool(ctx: Context):
        await asyncio.gather(first(ctx), second(ctx))

    _, asked = await run(era, tool, YES, YES, YES)
    assert [question["message"] for question in asked] == ["first", "second"]
    assert len(acted) == 1


async def test_the_users_own_thread_can_ask(era):
    def tool(ctx: Context):
        with ThreadPoolExecutor() as pool:
            return "".join(
                pool.submit(ctx.wait, ctx.elicit(one, str)).result().data for one in "12"
            )

    result, _ = await run(era, tool, accept("a"), accept("b"))
    assert text_of(result) == "ab"


async def test_state_survives_as_json(era):
    async def tool(ctx: Context):
        kept = ctx.state.setdefault("kept", (1, {2: "é"}))
        await ctx.elicit("?")
        return repr(kept)

    result, _ = await run(era, tool, YES)
    assert text_of(result) == "[1, {'2': 'é'}]"


async def test_the_streams_of_a_run_that_asked_are_closed(era, tmp_path):
    opened = []
    (tmp_path / "a").write_text("text")

    async def tool(ctx: Context):
        opened.append((tmp_path / "a").open())
        stream = Text(opened[-1])
        await ctx.elicit("?")
        return stream

    result, _ = await run(era, tool, YES)
    assert text_of(result) == "text"
    assert [file.closed for file in opened] == [True, True]


async def test_a_result_that_has_begun_cannot_ask(era):
    async def tool(ctx: Context):
        yield "begun"
        await ctx.elicit("?")

    result, asked = await run(era, tool)
    assert result["isError"]
    assert "before its result" in text_of(result)
    assert asked == []


async def test_a_list_cannot_ask(era):
    async def tools(ctx):
        await ctx.elicit("?")

    async with Client(SimpleMCP(tools=tools), protocol_version=era) as client:
        with pytest.raises(MCPError, match="Only a tool, resource or prompt"):
            await client.list_tools()


async def test_wait_refuses_to_block_the_event_loop(era):
    async def tool(ctx: Context):
        with pytest.raises(RuntimeError, match="await"):
            ctx.wait(ctx.elicit("?"))
        return "refused"

    assert text_of((await run(era, tool))[0]) == "refused"


async def test_each_run_gets_the_arguments_as_they_were_sent(era):
    async def add_tenant(ctx, call_next):
        if ctx.method == "tools/call":
            ctx.params["arguments"]["order"]["ids"].append("tenant")
        return await call_next(ctx)

    async def ship(ctx: Context, order: dict[str, Any]):
        order["ids"].pop(0)
        await ctx.elicit("Ship?")
        return str(order["ids"])

    server = SimpleMCP(tools=[ship], middleware=[add_tenant])
    async with Client(server, protocol_version=era, answers=[YES]) as client:
        result = await client.call_tool("ship", {"order": {"ids": [1, 2]}})
    assert text_of(result) == "[2, 'tenant']"


async def test_a_refusal_is_never_taken_for_consent(era):
    async def wipe(ctx: Context):
        return "wiped" if await ctx.elicit("Wipe?") else "kept"

    async with Client(
        SimpleMCP(tools=[wipe]), protocol_version=era, answers=[{"action": "decline"}]
    ) as client:
        assert (await client.call_tool("wipe"))["isError"]
