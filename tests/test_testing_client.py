"""`simple_mcp.testing.Client`, as a user's own tests use it."""

import asyncio
import contextlib

import pytest
from support.messages import ERAS, REVISIONS, text_of

from simple_mcp import Blob, Context, Limits, MCPError, SimpleMCP, Text, ToolError, User
from simple_mcp.testing import Client

ACCEPT = {"action": "accept"}
eras = pytest.mark.parametrize("version", ERAS)


@pytest.fixture
def server():
    server = SimpleMCP(page_size=1, limits=Limits(message_size=100_000, rounds=3))

    @server.tool
    async def echo(ctx: Context, text: str) -> str:
        await ctx.report_progress(1, 2)
        await ctx.info("working")
        return f"{text} {ctx.protocol_version}"

    @server.tool
    async def ask(ctx: Context, count: int = 1) -> str:
        return " ".join([(await ctx.elicit(f"{number}?")).action for number in range(count)])

    @server.resource("docs://readme")
    def readme():
        yield b"\x00\xff"

    @server.resource("docs://pages/{name}")
    def page(name: str) -> str:
        return name

    @server.prompt
    def review(code: str) -> str:
        return f"Review {code}"

    return server


@pytest.mark.parametrize("version", REVISIONS)
async def test_every_method_on_every_revision(server, version):
    async with Client(server, protocol_version=version) as client:
        assert [tool["name"] for tool in await client.list_tools()] == ["echo", "ask"]
        assert [one["uri"] for one in await client.list_resources()] == ["docs://readme"]
        assert [one["name"] for one in await client.list_templates()] == ["page"]
        assert [one["name"] for one in await client.list_prompts()] == ["review"]
        assert text_of(await client.call_tool("echo", {"text": "hi"})) == f"hi {version}"
        assert (await client.read_resource("docs://readme"))["contents"][0]["blob"] == "AP8="
        prompt = await client.get_prompt("review", {"code": "x"})
        assert prompt["messages"][0]["content"]["text"] == "Review x"
    methods = [message["method"] for message in client.notifications]
    assert methods == ["notifications/progress", "notifications/message"]


async def test_misuse_is_named(server):
    with pytest.raises(ValueError, match="must be one of: 2026-07-28"):
        Client(server, protocol_version="1.0")
    client = Client(server)
    with pytest.raises(RuntimeError, match="async with"):
        await client.list_tools()
    async with client:
        pass
    with pytest.raises(RuntimeError, match="async with"):
        await client.list_tools()


@eras
async def test_a_tool_error_is_a_result_and_a_protocol_error_is_raised(server, version):
    async with Client(server, protocol_version=version) as client:
        assert (await client.call_tool("echo"))["isError"]
        with pytest.raises(MCPError, match="Unknown tool") as raised:
            await client.call_tool("absent")
        assert raised.value.code == -32602
        with pytest.raises(MCPError, match=r"Limits\.message_size"):
            await asyncio.wait_for(client.call_tool("echo", {"text": "x" * 100_000}), 30)


@eras
async def test_the_user_decides_what_is_seen(server, version):
    @server.tool(scopes=["admin"])
    def whoami(ctx: Context) -> str:
        return ctx.user.subject

    async with (
        Client(server, protocol_version=version, user=User("ann", ["admin"])) as ann,
        Client(server, protocol_version=version, user=User("bob")) as bob,
    ):
        assert text_of(await ann.call_tool("whoami")) == "ann"
        assert len(await bob.list_tools()) == 2
        with pytest.raises(MCPError, match="scope"):
            await bob.call_tool("whoami")


async def echo_the_question(question):
    return {"action": "accept" if question["params"]["message"] == "0?" else "decline"}


@eras
@pytest.mark.parametrize("answers", [[ACCEPT, {"action": "decline"}], echo_the_question])
async def test_answers_are_a_list_or_a_function(server, version, answers):
    async with Client(server, protocol_version=version, answers=answers) as client:
        assert text_of(await client.call_tool("ask", {"count": 2})) == "accept decline"


@eras
async def test_a_question_with_no_answer_fails_the_test(server, version):
    @server.tool
    async def both(ctx: Context) -> None:
        await asyncio.gather(ctx.elicit("a?"), ctx.elicit("b?"), return_exceptions=True)

    async with Client(server, protocol_version=version) as client:
        with pytest.raises(LookupError, match=r"no answer for .*a\?"):
            await client.call_tool("both")
        assert not (await client.call_tool("echo", {"text": ""})).get("isError")


@eras
async def test_questions_without_end_stop_at_the_limit(server, version):
    async with Client(server, protocol_version=version, answers=lambda _: ACCEPT) as client:
        assert text_of(await client.call_tool("ask", {"count": 3})) == "accept accept accept"
        with pytest.raises(MCPError, match=r"Limits\.rounds"):
            await client.call_tool("ask", {"count": 4})


@eras
async def test_capabilities_can_be_withheld(server, version):
    async with Client(server, protocol_version=version, capabilities={}) as client:
        with pytest.raises(MCPError, match="elicitation capability"):
            await client.call_tool("ask")


@eras
async def test_a_failure_in_the_notification_callback_reaches_the_test(server, version):
    async def refuse(message):
        raise ZeroDivisionError(message["method"])

    async with Client(server, protocol_version=version, on_notification=refuse) as client:
        with pytest.raises(ZeroDivisionError, match="progress"):
            await client.call_tool("echo", {"text": ""})


async def test_a_handshake_client_hears_of_changes(server):
    heard = asyncio.Queue()
    async with Client(server, protocol_version="2025-11-25", on_notification=heard.put):
        await server.notify_tools_changed()
        assert (await heard.get())["method"] == "notifications/tools/list_changed"


async def test_a_modern_client_listens_for_changes(server):
    heard = asyncio.Queue()
    async with Client(server, on_notification=heard.put) as client:
        wanted = {"notifications": {"toolsListChanged": True}}
        listening = asyncio.create_task(client.request("subscriptions/listen", wanted))
        await heard.get()
        await server.notify_tools_changed()
        assert (await heard.get())["method"] == "notifications/tools/list_changed"
    with pytest.raises(asyncio.CancelledError):
        await asyncio.wait_for(listening, 5)


@eras
async def test_a_stream_is_read_as_it_flows_and_closed_with_its_block(server, version):
    closed = []

    @server.tool
    def endless():
        try:
            while True:
                yield "x" * 1000
        finally:
            closed.append(True)

    async with Client(server, protocol_version=version) as client:
        async with client.stream("tools/call", {"name": "endless"}) as result:
            text = result["content"][0]["text"]
            assert isinstance(text, Text)
            pieces = aiter(text)
            assert set(await anext(pieces)) == {"x"}
        assert closed == [True]
        async with client.stream("resources/read", {"uri": "docs://readme"}) as result:
            blob = result["contents"][0]["blob"]
            assert isinstance(blob, Blob)
            assert await blob.read() == b"\x00\xff"


@eras
async def test_a_cut_off_result_is_no_success(server, version):
    @server.tool
    @server.resource("docs://broken")
    def broken():
        yield from ["x" * 2**20] * 3
        raise ToolError("Out of paper")

    async with Client(server, protocol_version=version) as client:
        result = await client.call_tool("broken")
        assert (result["isError"], result["content"][-1]["text"]) == (True, "Out of paper")
        with pytest.raises(MCPError, match="Out of paper"):
            await client.read_resource("docs://broken")
        with pytest.raises(ToolError, match="Out of paper"):
            async with client.stream("tools/call", {"name": "broken"}) as result:
                await result["content"][0]["text"].read()


@eras
async def test_calls_overlap_and_giving_up_on_one_cancels_it(server, version):
    started, ended = asyncio.Event(), []

    @server.tool
    async def waits() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async with Client(server, protocol_version=version) as client:
        waiting = asyncio.create_task(client.call_tool("waits"))
        await started.wait()
        assert len(await client.list_tools()) == 3
        waiting.cancel()
        await asyncio.wait([waiting])
        assert ended == [True]


def test_the_lifespan_spans_each_client_on_each_event_loop():
    steps = []

    @contextlib.asynccontextmanager
    async def lifespan():
        steps.append("open")
        yield
        steps.append("close")

    server = SimpleMCP(lifespan=lifespan)

    async def use():
        async with Client(server):
            steps.append("use")

    asyncio.run(use())
    asyncio.run(use())
    assert steps == ["open", "use", "close"] * 2
