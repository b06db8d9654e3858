"""docs/migrating.md: what moves as it is, and one test for each row of what differs."""

import asyncio
import contextlib
import logging
import re
import subprocess
import sys
import threading
import typing
from contextlib import asynccontextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated

import httpx
import pytest
import uncalled_for
from mcp import MCPError as TheirMCPError
from mcp import types
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.mcpserver import Resolve
from mcp.server.mcpserver import exceptions as theirs
from mcp.server.mcpserver.resources import TextResource
from mcp.server.mcpserver.tools import Tool as TheirTool
from pydantic import BaseModel, Field
from support.listeners import accept, eventually
from support.messages import ERAS, HANDSHAKE, PREFIX, call, connect, initialize, text_of
from support.programs import ROOT
from support.servers import free_port
from support.tools import read_as, refusal_of

from simple_mcp import Context, MCPError, Prompt, Resource, SimpleMCP, Tool, User
from simple_mcp.testing import Client


def of_fastmcp(name, *bases, **members):
    """FastMCP is not among the tests' packages, and its classes are told by their names."""
    return type(name, bases, {"__module__": "fastmcp.somewhere", **members})


async def result_of(fn, arguments=None, *, answers=(), **options):
    server = SimpleMCP(tools=[Tool(fn, name="tool", **options)])
    async with Client(server, answers=answers) as client:
        return await client.call_tool("tool", arguments)


async def entry_of(fn, **options):
    async with Client(SimpleMCP(tools=[Tool(fn, name="tool", **options)])) as client:
        return (await client.list_tools())[0]


async def read(fn, uri="a://b", template=None):
    async with Client(SimpleMCP(resources=[Resource(template or uri, fn)])) as client:
        return (await client.read_resource(uri))["contents"]


async def advice_for(use):
    """What a tool that does this with its Context is told."""

    async def tool(ctx: Context):
        use(ctx)

    result = await result_of(tool)
    assert result["isError"]
    return text_of(result)


def raising(error):
    def fail():
        raise error

    return fail


def nothing(): ...


def refused(advice):
    return pytest.raises((TypeError, AttributeError), match=re.escape(advice))


@asynccontextmanager
async def running(serving, port, path="/mcp"):
    async def is_up():
        with contextlib.suppress(httpx.ConnectError):
            return await http.get(f"http://127.0.0.1:{port}/healthz")

    task = asyncio.create_task(serving)
    try:
        async with httpx.AsyncClient(trust_env=False) as http:
            await eventually(is_up)
        yield f"http://127.0.0.1:{port}{path}"
    finally:
        task.cancel()
        await asyncio.wait([task])


def test_each_row_has_its_test():
    table = (ROOT / "docs" / "migrating.md").read_text().split("|---|---|---|\n")[1]
    topics = [row.split(" | ")[0][2:].lower().replace(" ", "_") for row in table.splitlines()]
    assert topics == [name[5:] for name in vars(TestWhatDiffers) if name.startswith("test_")]


async def test_definitions_are_added_by_a_call():
    server = SimpleMCP(None, version=None, icons=None, middleware=None, auth=None)
    server.add_tool(nothing, name="a", title=None, enabled=None, version=None)
    server.add_tool(Tool.from_function(nothing, name="b", enabled=True))
    server.add_tool(fn=nothing, name="hidden", enabled=False)
    server.add_prompt(Prompt.from_function(nothing, name="c"))
    server.add_resource(Resource.from_function(lambda q: q, uri="/search/{q}"))
    with refused("made already has no option name"):
        server.add_tool(Tool(nothing), name="other")
    with refused("use simple_mcp.Tool(fn)"):
        server.add_tool(TheirTool.from_function(nothing))
    async with Client(server) as client:
        assert [one["name"] for one in await client.list_tools()] == ["a", "b"]
        assert [one["name"] for one in await client.list_prompts()] == ["c"]
        found = await client.read_resource("/search/tea")
        assert found["contents"][0]["text"] == "tea"
        assert found["_meta"][PREFIX + "serverInfo"] == {"name": "simple-mcp", "version": "0.0.0"}
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool("hidden")


@pytest.mark.parametrize("version", [HANDSHAKE, "2025-06-18"])
async def test_a_server_describes_itself_with_the_sdks_icons(version):
    icon = types.Icon(src="https://a.example/i.png", mime_type="image/png")
    server = SimpleMCP("a", description="b", icons=[icon])
    async with Client(server, protocol_version=version) as client:
        about = (await client.request("initialize", initialize(version)["params"]))["serverInfo"]
    newer = {"description": "b", "icons": [{"src": icon.src, "mimeType": "image/png"}]}
    assert about == {"name": "a", "version": "0.0.0"} | (newer if version == HANDSHAKE else {})


async def test_the_address_comes_from_the_constructor_or_from_run():
    port = free_port()
    server = SimpleMCP(tools=[nothing], host="127.0.0.1", port=port, streamable_http_path="/a")
    for serving, path in [
        (server.run_streamable_http_async(), "/a"),
        (server.run_http_async(host=None, port=None, path=None, middleware=[]), "/a"),
        (server.run_async(transport="streamable-http", path="/b", show_banner=False), "/b"),
    ]:
        async with running(serving, port, path) as url, connect(url) as peer:
            assert (await peer.call("nothing"))["content"] == []
    async with (
        running(server.run_sse_async(path="/events"), port, "/events") as url,
        connect(url) as peer,
        peer.get() as response,
    ):
        assert await anext(response.aiter_lines()) == "event: endpoint"


def test_stdio_is_the_transport_of_none_and_neither_sdk_is_imported():
    program = """import sys, simple_mcp
simple_mcp.SimpleMCP(log_level="debug").run(transport=None, show_banner=False)
assert not {"mcp", "mcp_types", "fastmcp"} & sys.modules.keys()"""
    ping = b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n'
    done = subprocess.run([sys.executable, "-c", program], input=ping, capture_output=True)
    assert (done.returncode, b'"result":{}' in done.stdout) == (0, True), done.stderr


async def test_a_context_takes_their_spellings():
    @asynccontextmanager
    async def lifespan(app):
        yield {"tea": 12}

    current = of_fastmcp("_CurrentContext", uncalled_for.Dependency, __aenter__=nothing)()

    async def tool(ctx: Context[object, dict] | None = current):
        await ctx.info(message="a", logger_name="b")
        await ctx.log("error", "c", extra={"d": 1})
        with refused("A log message has no option colour"):
            await ctx.info("e", colour="red")
        answer = await ctx.elicit("How many?", response_type=int)
        return {"n": answer.data, **ctx.request_context.lifespan_context, **ctx.lifespan_context}

    for server, expected in [
        (SimpleMCP(tools=[tool], lifespan=lifespan), {"n": 2, "tea": 12}),
        (SimpleMCP(tools=[tool]), {"n": 2}),
    ]:
        async with Client(server, answers=[accept(2)]) as client:
            assert (await client.call_tool("tool"))["structuredContent"] == expected
        assert [one["params"] for one in client.notifications[:2]] == [
            {"level": "info", "logger": "b", "data": "a"},
            {"level": "error", "data": {"msg": "c", "extra": {"d": 1}}},
        ]


async def test_their_names_are_free_for_a_users_own_attributes():
    def tool(ctx: Context):
        assert not hasattr(ctx, "session") and getattr(ctx, "tenant", "none") == "none"
        ctx.session, ctx.request_context = "a", "b"
        return ctx.session + ctx.request_context

    assert text_of(await result_of(tool)) == "ab"
    assert await advice_for(lambda ctx: ctx.secret_name) == "The tool failed with an internal error"
    server = SimpleMCP()
    assert not hasattr(server, "settings")
    server.settings = "mine"
    assert server.settings == "mine"


async def test_output_schema_none_switches_the_schema_off():
    def tool() -> dict | str:
        return {"a": 1}

    assert "outputSchema" in await entry_of(tool)
    assert "outputSchema" not in await entry_of(tool, output_schema=None)
    assert (await result_of(tool, output_schema=None))["structuredContent"] == {"a": 1}


async def test_fastmcps_own_results_convert_themselves():
    def contents(self, uri):
        return types.TextResourceContents(uri=uri, text="a")

    def whole(self, uri):
        return types.ReadResourceResult(contents=[contents(self, uri)])

    item = of_fastmcp("ResourceContent", to_mcp_resource_contents=contents)()
    assert await read(lambda: [item, item]) == [{"uri": "a://b", "text": "a"}] * 2
    result = of_fastmcp("ResourceResult", to_mcp_result=whole)()
    assert await read(lambda: result) == [{"uri": "a://b", "text": "a"}]
    given = types.GetPromptResult(description="b", messages=[])
    prompt = of_fastmcp("PromptResult", to_mcp_prompt_result=lambda self: given)()
    async with Client(SimpleMCP(prompts=[Prompt(lambda: prompt, name="a")])) as client:
        assert (await client.get_prompt("a"))["description"] == "b"


class TestWhatDiffers:
    async def test_exceptions(self):
        class Own(theirs.ToolError): ...

        told = [
            Own("told"),
            theirs.ResourceError("told"),
            of_fastmcp("ToolError", Exception)("told"),
        ]
        for error in [*told, ExceptionGroup("", [ExceptionGroup("", told)])]:
            result = await result_of(raising(error))
            assert (text_of(result), result["isError"]) == ("told", True)
        for error in [
            ValueError("secret"),
            theirs.UnexpectedToolError("secret"),
            type("ToolError", (Exception,), {})("secret"),
            ExceptionGroup("", [Own("told"), ValueError("secret")]),
        ]:
            assert "internal error" in text_of(await result_of(raising(error)))
        with pytest.raises(MCPError, match="gone") as caught:
            await read(raising(theirs.ResourceNotFoundError("gone")))
        assert caught.value.code == -32602

        def midway():
            yield "a" * 2**17
            raise Own("told")

        assert (await result_of(midway))["content"][-1]["text"].endswith("told")

    async def test_protocol_errors(self):
        with pytest.raises(MCPError, match="mine") as caught:
            await result_of(raising(TheirMCPError(-31000, "mine", {"a": 1})))
        assert (caught.value.code, caught.value.data) == (-31000, {"a": 1})
        async with Client(SimpleMCP()) as client:
            with pytest.raises(MCPError, match="Unknown tool"):
                await client.call_tool("absent")

    async def test_unknown_arguments(self):
        assert "Unknown field 'b'" in text_of(await result_of(lambda a: a, {"a": 1, "b": 2}))

        class Lenient(BaseModel, extra="ignore"): ...

        assert "Unknown field 'b'" in await refusal_of(Lenient, {"b": 2})

    async def test_wrong_arguments(self):
        def tool(a: int, b: int): ...

        text = text_of(await result_of(tool, {"a": "x", "b": "y"}))
        assert text == "Invalid arguments: Expected `int`, got `str` - at `$.a`"

    async def test_near_misses(self):
        def tool(a: str, b: list[int], c: int = 3):
            return repr((a, b, c))

        assert text_of(await result_of(tool, {"a": 1, "b": "[2]", "c": None})) == "('1', [2], 3)"

    async def test_loose_spellings(self):
        loose = [(bool, 1), (bool, "yes"), (datetime, "2026-01-02"), (datetime, 9), (timedelta, 9)]
        for hint, value in loose:
            assert "`$.value`" in await refusal_of(hint, value)
        assert await read_as(datetime | date, "2026-01-02") == date(2026, 1, 2)

    async def test_unions_with_text(self):
        assert await read_as(Path | str, "a//b") == Path("a/b")
        assert await read_as(str | Path, "a//b") == "a//b"

    async def test_bytes(self):
        def tool(a: bytes, b: bytes | str):
            assert (a, b) == (b"hi", "aGk=")
            return a

        [block] = (await result_of(tool, {"a": "aGk=", "b": "aGk="}))["content"]
        assert block["resource"]["blob"] == "aGk="

    async def test_input_schemas(self):
        class Point(BaseModel):
            x: int

        def tool(point: Point, note: str | None = None):
            """Draw.

            Args:
                note: A label.
            """

        entry = await entry_of(tool)
        assert entry["description"] == "Draw."
        assert entry["inputSchema"]["properties"]["note"]["description"] == "A label."
        assert not re.search(r"\$defs|anyOf", str(entry))

    async def test_strings(self):
        def tool() -> str:
            return "a"

        assert "structuredContent" not in await result_of(tool)
        result = await result_of(tool, structured_output=True)
        assert (text_of(result), result["structuredContent"]) == ("a", {"result": "a"})

    async def test_numbers_and_lists(self):
        assert text_of(await result_of(lambda: 3)) == '{"result":3}'
        assert text_of(await result_of(lambda: ["a", "b"])) == '{"result":["a","b"]}'
        blocks = (await result_of(lambda: ["a", "b"], structured_output=False))["content"]
        assert [block["text"] for block in blocks] == ["a", "b"]

    @pytest.mark.parametrize("hint", [dict, typing.Dict[str, int]])  # noqa: UP006
    async def test_dicts(self, hint):
        def tool() -> hint:
            return {"a": 1}

        result = await result_of(tool)
        assert (text_of(result), result["structuredContent"]) == ('{"a":1}', {"a": 1})

    async def test_aliases(self):
        class Row(BaseModel):
            id: int = Field(alias="_id")

        assert (await result_of(lambda: Row(_id=1)))["structuredContent"] == {"_id": 1}

    async def test_wrong_results(self):
        def strict() -> dict:
            return "None found"

        def either() -> dict | str:
            return "None found"

        assert "doesn't match the output schema" in text_of(await result_of(strict))
        assert text_of(await result_of(either)) == "None found"

    async def test_generators(self):
        def tool(items: list):
            yield from items

        assert text_of(await result_of(tool, {"items": ["a", "b"]})) == "ab"
        assert text_of(await result_of(tool, {"items": [1, 2]})) == '{"result":[1,2]}'

    async def test_resources(self):
        for reading in (read(nothing), read(lambda path: path, "a://x/../y", "a://{path*}")):
            with pytest.raises(MCPError, match="not found"):
                await reading

    async def test_templates(self):
        for template, uri, expected in [
            ("x://{name}.{ext}", "x://a.b.c", "a b.c"),
            ("x://{+name}.{ext}", "x://a.b.c", "a.b c"),
            ("x://{name}{?ext}", "x://a?ext=b+c", "a b+c"),
        ]:
            [contents] = await read(lambda name, ext="": f"{name} {ext}", uri, template)
            assert contents["text"] == expected

    def test_resource_classes(self):
        with refused("use simple_mcp.Resource(uri, fn)"):
            SimpleMCP().add_resource(TextResource(uri="a://b", name="b", text="c"))

    async def test_titles_and_tags(self):
        entry = await entry_of(nothing, tags={"a"}, annotations=types.ToolAnnotations(title="B"))
        assert "title" not in entry and entry["_meta"] == {"tags": ["a"]}

    def test_duplicates(self):
        with pytest.raises(ValueError, match="already a tool"):
            SimpleMCP(tools=[nothing] * 2, on_duplicate="replace", warn_on_duplicate_tools=False)

    async def test_plain_functions(self):
        meeting = threading.Barrier(2, timeout=20)
        results = await asyncio.gather(*(result_of(lambda: meeting.wait()) for _ in range(2)))
        assert {one["structuredContent"]["result"] for one in results} == {0, 1}

    async def test_questions(self):
        runs = []

        async def tool(ctx: Context):
            runs.append("begun")
            return (await ctx.elicit("Sure?", bool)).action

        assert text_of(await result_of(tool, answers=[accept(True)])) == "accept"
        assert runs == ["begun", "begun"]

    async def test_sampling(self):
        async def tool(ctx: Context):
            with refused("parse the sample's .text"):
                await ctx.sample("Count", result_type=int)
            return "refused"

        assert text_of(await result_of(tool)) == "refused"

    def test_completions(self):
        with refused("takes value, argument, arguments, ref, not context"):
            SimpleMCP().completion()(lambda ref, argument, context: None)

    async def test_logs_to_the_client(self, caplog):
        def tool(first: str, second: str, ctx: Context):
            ctx.wait(ctx.log(first, second))

        assert "isError" not in await result_of(tool, {"first": "info", "second": "hello"})
        assert (await result_of(tool, {"first": "hello", "second": "info"}))["isError"]
        assert "takes a level first" in caplog.text

    async def test_session_ids(self):
        def tool(ctx: Context):
            return repr((ctx.session_id, type(ctx.request_id).__name__))

        for era in ERAS:
            async with Client(SimpleMCP(tools=[tool]), protocol_version=era) as client:
                assert text_of(await client.call_tool("tool")) == "(None, 'int')"

    async def test_session_state(self, caplog):
        assert "use your own store" in await advice_for(lambda ctx: ctx.set_state("a", 1))
        assert "use your own store" in caplog.text
        assert "ctx.client_info" in await advice_for(lambda ctx: ctx.request_context.session)

    async def test_the_request(self):
        def tool(ctx: Context):
            return getattr(ctx.request_context, "request", "default")

        assert "ctx.headers" in await advice_for(lambda ctx: ctx.request_context.request)
        assert "ctx.user" in await advice_for(lambda ctx: ctx.client_id)
        assert text_of(await result_of(tool)) == "default"

    async def test_their_globals(self):
        def tool(ctx: Context):
            return f"{get_access_token()} {ctx.user.subject}"

        async with Client(SimpleMCP(tools=[tool]), user=User("ada")) as client:
            assert text_of(await client.call_tool("tool")) == "None ada"
        with refused("annotate a parameter with Context"):
            SimpleMCP().get_context()

    def test_dependencies(self):
        def resolved(tenant: Annotated[str, Resolve(nothing)]): ...
        def depends(tenant: str = uncalled_for.Depends(nothing)): ...

        for tool in (resolved, depends):
            with refused("needs simple_mcp.Depends"):
                Tool(tool)
        with refused("make the parameter a Depends"):
            Tool(lambda tenant="": "", exclude_args=["tenant"])
        with refused("use middleware="):
            SimpleMCP(dependencies=[uncalled_for.Depends(nothing)])
        with refused("no option dependencies"):
            Tool(nothing, dependencies=["a"])

    async def test_the_lifespan(self):
        entered = []

        @asynccontextmanager
        async def lifespan(app):
            yield entered.append(app)

        server = SimpleMCP(lifespan=lifespan)
        async with Client(server), Client(server, protocol_version=HANDSHAKE):
            assert entered == [server]

        def seen(ctx: Context):
            return ctx.request_context.lifespan_context

        outer = SimpleMCP(lifespan=lambda app: contextlib.nullcontext("outer"))
        outer.mount(SimpleMCP(tools=[seen], lifespan=lambda app: contextlib.nullcontext("own")))
        async with Client(outer) as client:
            assert text_of(await client.call_tool("seen")) == "own"

    def test_middleware(self):
        class Audit(of_fastmcp("Middleware", __call__=lambda self, context, call_next: None)): ...

        with refused("In place of Audit, use SimpleMCP(middleware=[fn])"):
            SimpleMCP(middleware=[Audit()])
        with refused("use SimpleMCP(middleware=[fn])"):
            SimpleMCP().add_middleware(Audit())

    def test_changing_the_lists(self):
        for name in ("remove_tool", "enable", "disable", "add_transform", "add_provider"):
            with refused("use when= or a list function"):
                getattr(SimpleMCP(), name)
        with refused("use when= or a list function"):
            SimpleMCP(exclude_tags={"admin"})

    async def test_calling_the_server(self):
        for name in ("list_tools", "call_tool"):
            with refused("testing.Client"):
                getattr(SimpleMCP(), name)
        with refused("use a definition's options"):
            SimpleMCP()._tool_manager.get_tool("a")
        assert "call the function" in await advice_for(lambda ctx: ctx.read_resource("a://b"))

    def test_subclasses(self):
        with refused("HttpTransport"):
            type("Guarded", (SimpleMCP,), {"http_app": nothing})
        assert type("Own", (SimpleMCP,), {"setup": nothing})("a").name == "a"

    async def test_mounting(self):
        server, child = SimpleMCP(), SimpleMCP(resources=[Resource("a://b", nothing)])
        server.mount(SimpleMCP(tools=[nothing]), namespace="a", tool_names=None)
        with refused("use prefix="):
            server.mount(child, namespace="b")
        with refused("no option tool_names"):
            server.mount(child, tool_names={"a": "b"})
        server.mount(child, prefix="b")
        async with Client(server) as client:
            assert [one["name"] for one in await client.list_tools()] == ["a_nothing"]
            assert [one["uri"] for one in await client.list_resources()] == ["a://b"]

    def test_authentication(self):
        for write in (
            lambda: SimpleMCP(auth=object()),
            lambda: SimpleMCP(token_verifier=object()),
            lambda: setattr(SimpleMCP(), "auth", object()),
            lambda: Tool(nothing, auth=nothing),
        ):
            with refused("auth=BearerAuth(...)"):
                write()

    def test_web_apps(self):
        for name, advice in {
            **dict.fromkeys(["http_app", "streamable_http_app", "sse_app"], "HttpTransport"),
            "custom_route": "fallback=",
            "settings": "port=",
        }.items():
            with refused(advice):
                getattr(SimpleMCP(), name)
        with refused("HttpTransport"):
            SimpleMCP().run("http", middleware=[object()])

    async def test_hosts(self):
        with refused("allowed_hosts="):
            SimpleMCP(transport_security=object())
        serving = SimpleMCP(tools=[nothing]).serve("http", port=(port := free_port()))
        async with running(serving, port) as url, connect(url) as peer:
            assert (await peer.post(call("nothing"), {"Host": "a.example"})).status_code == 200
            foreign = {"Origin": "https://a.example"}
            assert (await peer.post(call("nothing"), foreign)).status_code == 403

    async def test_idle_options(self):
        async def tool(ctx: Context):
            await ctx.report_progress(1)

        server = SimpleMCP(tools=[tool], json_response=True, debug=True, dependencies=["numpy"])
        serving = server.serve("http", port=(port := free_port()), stateless_http=False)
        async with running(serving, port) as url, connect(url) as peer:
            plain = await peer.post(call("tool"))
            streamed = await peer.post(call("tool", meta={"progressToken": 1}))
        assert plain.headers["content-type"] == "application/json"
        assert streamed.headers["content-type"] == "text/event-stream"

    async def test_logging(self, monkeypatch, caplog):
        ours = logging.getLogger("simple_mcp")
        for name in (None, ours.name):
            caplog.set_level("WARNING", name)  # It puts the level back afterwards.
        with monkeypatch.context() as patch:
            patch.setattr(logging.root, "handlers", [])
            SimpleMCP()
            assert logging.root.handlers == []
            server = SimpleMCP(log_level="ERROR")
            assert logging.root.handlers and logging.root.level == logging.ERROR
        async with running(
            server.serve("http", port=(port := free_port()), log_level="info"), port
        ):
            assert (ours.level, logging.root.level) == (logging.INFO, logging.ERROR)

    def test_positional_options(self):
        with refused("positional"):
            SimpleMCP("name", "instructions")

    def test_other_options(self):
        SimpleMCP(mask_error_details=True, strict_input_validation=False, event_store=None)
        for write, advice in [
            (lambda: SimpleMCP(mask_error_details=False), "raise ToolError"),
            (lambda: SimpleMCP(list_page_size=5), "use page_size="),
            (lambda: SimpleMCP().run("http", event_store=object()), "no reply is resumed"),
            (lambda: Tool(nothing, version="2"), "a name of its own"),
            (lambda: setattr(SimpleMCP(), "instructions", "Be kind"), "give it to SimpleMCP"),
            (lambda: SimpleMCP(instrutions=None), "no option instrutions"),
        ]:
            with refused(advice):
                write()
