"""`mount`, `tags=` and the server's own `when=`."""

from collections.abc import Iterator
from contextlib import asynccontextmanager
from fractions import Fraction
from functools import partial

import pytest
from support.listeners import TOOLS, bearer, heard, listening, nodes
from support.messages import ERAS, connect, text_of

from simple_mcp import (
    AuthError,
    BearerAuth,
    Context,
    Depends,
    MCPError,
    Resource,
    SimpleMCP,
    Tool,
    ToolError,
    User,
)
from simple_mcp.extensions import Extension
from simple_mcp.testing import Client

both_eras = pytest.mark.parametrize("era", ERAS)


def saying(text):
    return lambda: text


def module(name, **options):
    """It has one definition of each kind."""
    server = SimpleMCP(name, **options)
    server.tool("tool")(saying(name))
    server.prompt("prompt")(saying(name))
    server.resource(f"{name}://item/{{id}}")(lambda id: name)
    return server


def holding(value, events=None):
    @asynccontextmanager
    async def lifespan():
        (events if events is not None else []).append(f"open {value}")
        yield value
        (events if events is not None else []).append(f"close {value}")

    return lifespan


async def names(client):
    return [tool["name"] for tool in await client.list_tools()]


@both_eras
async def test_definitions_come_up_through_any_depth_and_stay_live(era):
    top, middle, bottom = module("top"), module("middle"), module("bottom")
    top.mount(middle, prefix="a")
    middle.mount(bottom, "b")
    async with Client(top, protocol_version=era) as client:
        assert await names(client) == ["tool", "a_tool", "a_b_tool"]
        assert text_of(await client.call_tool("a_b_tool")) == "bottom"
        assert (await client.get_prompt("a_prompt"))["messages"][0]["content"]["text"] == "middle"
        assert (await client.read_resource("bottom://item/1"))["contents"][0]["text"] == "bottom"
        bottom.tool("late")(saying("late"))
        assert (await names(client))[-1] == "a_b_late"
    async with Client(middle) as client:
        assert await names(client) == ["tool", "b_tool", "b_late"]


async def test_a_clash_is_an_error_that_changes_nothing():
    parent, child = module("parent"), SimpleMCP(tools=[Tool(saying(""), name="own")])
    child.prompt("prompt")(saying(""))
    with pytest.raises(ValueError, match="already a prompt 'prompt'"):
        parent.mount(child)
    parent.mount(child, "x")
    parent.tool("x_late")(saying("parent"))
    with pytest.raises(ValueError, match="already a tool 'x_late'"):
        child.tool("late")(saying("child"))
    with pytest.raises(ValueError, match="already a resource"):
        parent.mount(module("parent"), "y")
    async with Client(parent) as client, Client(child) as alone:
        assert await names(client) == ["tool", "x_own", "x_late"]
        assert await names(alone) == ["own"]


def test_what_cannot_be_mounted():
    parent, child = module("parent"), module("child")
    parent.mount(child, "a")
    for outer, inner in [(parent, parent), (child, parent)]:
        with pytest.raises(ValueError, match="inside itself"):
            outer.mount(inner, "b")
    with pytest.raises(ValueError, match="A tool's name"):
        parent.mount(module("other"), "no spaces")
    with pytest.raises(TypeError, match="and then the prefix"):
        parent.mount("prefix", child)


@both_eras
async def test_middleware_covers_its_own_definitions_and_sees_its_own_names(era):
    seen = []

    def noting(name):
        async def yielding(ctx):
            before = ctx.params.get("name")
            yield
            seen.append((name, ctx.method, before, ctx.params.get("name")))

        return yielding

    async def doubling(ctx, call_next):
        ctx.params = ctx.params | {"arguments": {"text": ctx.params["arguments"]["text"] * 2}}
        return await call_next(ctx)

    parent = module("parent", middleware=[noting("parent")])
    child = SimpleMCP(middleware=[noting("child"), doubling])

    @child.tool
    async def ask(text: str, ctx: Context):
        return text + (await ctx.elicit("More?", str)).data

    parent.mount(child, "a")
    answers = [{"action": "accept", "content": {"value": "!"}}]
    async with Client(parent, protocol_version=era, answers=answers) as client:
        seen.clear()
        await client.call_tool("tool")
        assert text_of(await client.call_tool("a_ask", {"text": "x"})) == "xx!"
    assert seen == [
        ("parent", "tools/call", "tool", "tool"),
        ("child", "tools/call", "ask", "ask"),
        ("parent", "tools/call", "a_ask", "a_ask"),
    ]


async def test_a_childs_middleware_guards_each_kind_of_request():
    async def closed(ctx):
        raise AuthError
        yield

    parent = module("parent")
    parent.mount(module("child", middleware=[closed]), "a")
    ref = {"type": "ref/prompt", "name": "a_prompt"}
    async with Client(parent) as client:
        for method, params in [
            ("tools/call", {"name": "a_tool"}),
            ("prompts/get", {"name": "a_prompt"}),
            ("resources/read", {"uri": "child://item/1"}),
            ("completion/complete", {"ref": ref, "argument": {"name": "x"}}),
        ]:
            with pytest.raises(MCPError, match="Authentication"):
                await client.request(method, params)
        assert text_of(await client.call_tool("tool")) == "parent"


async def test_each_server_sees_its_own_lifespan_or_else_the_nearest():
    events = []

    async def pool(ctx: Context):
        ctx.opened = [*getattr(ctx, "opened", []), ctx.lifespan]
        yield ctx.lifespan

    def whose(ctx: Context, pool=Depends(pool)) -> Iterator[str]:
        yield f"{pool} {ctx.lifespan} {','.join(ctx.opened)}"

    top = SimpleMCP(tools=[whose], lifespan=holding("top", events), middleware=[pool])
    plain = SimpleMCP(tools=[whose])
    own = SimpleMCP(
        tools=[whose],
        lifespan=holding("own", events),
        when=lambda ctx, definition: ctx.lifespan == "own",
    )
    own.mount(SimpleMCP(tools=lambda ctx: [Tool(whose, name=ctx.lifespan)]), "inner")
    top.mount(plain, "plain")
    top.mount(own, "own")
    top.mount(own, "again")
    async with Client(top) as client:
        for name, expected in {
            "whose": "top top top",
            "plain_whose": "top top top",
            "own_whose": "own own top,own",
            "again_inner_own": "own own top,own",
        }.items():
            assert text_of(await client.call_tool(name)) == expected
        top.mount(SimpleMCP(tools=[whose], lifespan=holding("late", events)), "late")
        assert text_of(await client.call_tool("late_whose")) == "late late top,late"
    assert events == [f"open {one}" for one in ("top", "own", "late")] + [
        f"close {one}" for one in ("late", "own", "top")
    ]


async def test_a_lifespan_that_fails_closes_those_before_it():
    events = []

    @asynccontextmanager
    async def broken():
        raise OSError("No database")
        yield

    top = SimpleMCP(lifespan=holding("top", events))
    top.mount(SimpleMCP(lifespan=broken))
    with pytest.raises(OSError, match="No database"):
        await Client(top).__aenter__()
    assert events == ["open top", "close top"]


async def test_a_childs_list_function_runs_only_for_what_it_could_give():
    def failing(ctx):
        raise ToolError("The child is down")

    parent = module("parent")
    parent.mount(SimpleMCP(tools=failing, resources=failing), "down")
    parent.mount(SimpleMCP(tools=lambda ctx: [Tool(saying(ctx.user.subject), name="me")]), "up")
    parent.resource("parent://fixed")(saying("fixed"))
    async with Client(parent, user=User("ada")) as client:
        assert text_of(await client.call_tool("tool")) == "parent"
        assert text_of(await client.call_tool("up_me")) == "ada"
        assert (await client.read_resource("parent://fixed"))["contents"][0]["text"] == "fixed"
        assert text_of(await client.call_tool("down_any")) == "The child is down"


async def test_completions_and_encoders_stay_with_their_server():
    def greet(name: str):
        return name

    parent, child = SimpleMCP(prompts=[greet]), SimpleMCP(prompts=[greet], encode=float)
    parent.completion(lambda: ["parent"])
    child.completion(ref="greet")(lambda ref: [f"child {ref}"])
    for server in (parent, child):
        server.tool("half")(saying(Fraction(1, 2)))
    parent.mount(child, "a")
    async with Client(parent) as client:
        for name, expected in [("greet", "parent"), ("a_greet", "child greet")]:
            params = {"ref": {"type": "ref/prompt", "name": name}, "argument": {"name": "name"}}
            completion = (await client.request("completion/complete", params))["completion"]
            assert completion["values"] == [expected]
        assert (await client.call_tool("a_half"))["structuredContent"] == {"result": 0.5}
        assert (await client.call_tool("half"))["isError"]


async def test_a_servers_when_guards_all_below_it_by_the_names_that_it_knows():
    asked = []

    async def not_secret(ctx, definition):
        asked.append(definition.name)
        return definition.name != "secret"

    def read_only(ctx, definition):
        return "write" not in definition.tags or "write" in ctx.user.scopes

    child = SimpleMCP(when=not_secret, tools=lambda ctx: [Tool(saying(""), name="c", tags="write")])
    child.tool("secret")(saying(""))
    child.tool("read", tags={"b", "a"}, meta={"x": 1}, cache_scope="public")(saying(""))
    child.tool("scoped", scopes=["admin"])(saying(""))
    parent = SimpleMCP(when=read_only, resources=[Resource("a://b", saying(""), tags=["write"])])
    parent.tool("secret")(saying(""))
    parent.mount(child, "x")
    async with Client(parent, user=User("ada")) as reader:
        page = await reader.request("tools/list")
        assert [tool["name"] for tool in page["tools"]] == ["secret", "x_read"]
        assert page["tools"][1]["_meta"] == {"tags": ["a", "b"], "x": 1}
        assert page["cacheScope"] == "private"
        assert await reader.list_resources() == []
        for hidden in ("x_secret", "x_c"):
            with pytest.raises(MCPError, match="Unknown tool"):
                await reader.call_tool(hidden)
        with pytest.raises(MCPError, match="lacks a required scope"):
            await reader.call_tool("x_scoped")
    async with Client(parent, user=User("bob", ["write"])) as writer:
        assert await names(writer) == ["x_c", "secret", "x_read"]
    assert not any(name.startswith("x_") for name in asked)


@both_eras
@pytest.mark.parametrize("child_has_bus", [False, True])
async def test_a_childs_notification_reaches_a_listener_on_another_node_once(
    redis, era, child_has_bus
):
    def build():
        parent = module("parent", bus=redis.url)
        parent.mount(child := module("child", bus=redis.url if child_has_bus else None), "a")
        return parent, child

    (first, child), (second, _) = build(), build()
    async with (
        nodes(first, second, auth=BearerAuth(User)) as [_, url],
        connect(url, era, headers=bearer("ada")) as peer,
        listening(peer, "child://item/1") as messages,
    ):
        await child.notify_tools_changed()
        await child.notify_resource_updated("child://item/1", to="ada")
        assert await heard(messages, 2) == [TOOLS, "child://item/1"]


async def test_a_parents_list_function_may_refuse_a_call_of_a_mounted_definition():
    def refusing(ctx):
        raise AuthError

    top, middle = SimpleMCP(), SimpleMCP(tools=refusing)
    top.mount(module("beside"), "beside")
    top.mount(middle, "a")
    middle.mount(module("bottom"), "b")
    for server, name in [(top, "a_b_tool"), (middle, "b_tool")]:
        async with Client(server) as client:
            with pytest.raises(MCPError, match="Authentication"):
                await client.call_tool(name)
    async with Client(top) as client:
        assert text_of(await client.call_tool("beside_tool")) == "beside"


@pytest.mark.parametrize(("first", "second"), [("{id}", "{key}"), ("{+id}", "{+key}")])
def test_two_servers_cannot_have_one_template_under_different_variables(first, second):
    parent, child = SimpleMCP(), SimpleMCP()
    parent.resource(f"a://{first}")(lambda id: "")
    parent.mount(child)
    with pytest.raises(ValueError, match="Another server's template"):
        child.resource(f"a://{second}", scopes=["admin"])(lambda key: "")
    child.resource(f"a://{second}/more")(lambda key: "")


async def test_a_childs_middleware_sees_its_own_name_in_a_completion():
    seen = []

    async def noting(ctx):
        seen.append(ctx.params["ref"]["name"])
        yield
        seen.append(ctx.params["ref"]["name"])

    # The second is the parent's own, which has run already.
    parent = SimpleMCP(middleware=[noting])
    parent.mount(module("child", middleware=[partial(noting), noting]), "a")
    params = {"ref": {"type": "ref/prompt", "name": "a_prompt"}, "argument": {"name": "x"}}
    async with Client(parent) as client:
        await client.request("completion/complete", params)
    assert seen == ["a_prompt", "prompt", "prompt", "a_prompt"]


def test_a_guard_that_could_never_run_is_an_error():
    with pytest.raises(TypeError, match=r"function of \(ctx, definition\)"):
        SimpleMCP(when=lambda ctx: True)
    parent = SimpleMCP(extensions=[Extension("example.com/other")])
    with pytest.raises(ValueError, match=r"List example\.com/guard"):
        parent.mount(SimpleMCP(extensions=[Extension("example.com/guard")]))


async def test_among_workers_a_child_needs_no_bus_of_its_own(monkeypatch):
    monkeypatch.setenv("SIMPLE_MCP_WORKER_KEY", "key")
    published, child = [], SimpleMCP()
    with pytest.raises(MCPError, match="needs --bus"):
        await child.notify_tools_changed()
    SimpleMCP(notify=lambda channel, message: published.append(message["method"])).mount(child)
    await child.notify_tools_changed()
    assert published == [TOOLS]


@pytest.mark.parametrize("takes_result", [False, True])
async def test_a_mounted_task_is_run_under_its_full_name(takes_result):
    async def yielding(ctx):
        yield

    async def around(ctx, call_next):
        return await call_next(ctx)

    parent, child = module("parent"), SimpleMCP(middleware=[around if takes_result else yielding])
    child.tool("tool", task=True)(saying("child"))
    parent.mount(child, "a")
    async with Client(parent) as client:
        assert (await client.request("tools/call", {"name": "a_tool"}))["resultType"] == "task"
        assert text_of(await client.call_tool("a_tool")) == "child"
