"""Apps: metadata where hosts read it, views on any node, and the example in a real browser."""

import asyncio
import json
import runpy
import subprocess
from functools import partial

import pytest
from starlette.responses import HTMLResponse
from support.command import EXAMPLES
from support.messages import ERAS, connect, text_of
from support.programs import NODE_PROJECT, node_environment, program
from support.servers import serve

from simple_mcp import Context, HttpTransport, MCPError, SimpleMCP, Tool, User
from simple_mcp.extensions import App, Apps, shows_apps
from simple_mcp.testing import Client

NAME, TYPE = "io.modelcontextprotocol/ui", "text/html;profile=mcp-app"
SHOWS = {"extensions": {NAME: {"mimeTypes": [TYPE]}}}
HTML = "<!DOCTYPE html><p>Größe"
ADA, BOB = User("ada", ["admin"]), User("bob")


def show():
    return "Shown"


async def reads(client, app):
    """Whether the view can be read. It is listed just then."""
    try:
        found = bool(await client.read_resource(app.uri))
    except MCPError as error:
        assert error.message == "Resource not found"
        found = False
    assert (app.uri in [one["uri"] for one in await client.list_resources()]) == found
    return found


@pytest.mark.parametrize("era", ERAS)
async def test_every_piece_of_metadata_is_where_hosts_read_it(era, tmp_path):
    (tmp_path / "chart.html").write_text("\ufeff" + HTML, "utf-8")
    app = App(
        tmp_path / "chart.html",
        csp={"connect_domains": ["https://api.example"], "laterDomains": ("https://b.example",)},
        permissions={"clipboard_write": {}},
        prefers_border=False,
        not_yet_known={"kept_as": "it is"},
    )
    ui = {
        "csp": {"connectDomains": ["https://api.example"], "laterDomains": ["https://b.example"]},
        "permissions": {"clipboardWrite": {}},
        "prefersBorder": False,
        "notYetKnown": {"kept_as": "it is"},
    }
    server, entrypoints = SimpleMCP(), {"entrypoints": [{"type": "global"}]}
    server.tool(show, app=app, meta={"ui": entrypoints, "mine": 1})
    server.tool(show, name="redraw", app=App(visibility=["app"]))
    async with Client(server, protocol_version=era) as client:
        assert [tool["_meta"] for tool in await client.list_tools()] == [
            {"ui": entrypoints | {"resourceUri": app.uri}, "ui/resourceUri": app.uri, "mine": 1},
            {"ui": {"visibility": ["app"]}},
        ]
        view = {"uri": app.uri, "mimeType": TYPE, "_meta": {"ui": ui}}
        assert (await client.read_resource(app.uri))["contents"] == [view | {"text": HTML}]
        assert await client.list_resources() == [view | {"name": "chart"}]
    assert app.uri.startswith("ui://")


def test_a_uri_depends_on_the_view_and_its_settings_alone(tmp_path):
    for folder, html in [("here", HTML), ("there", HTML), ("other", HTML + "!")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "view.html").write_text(html, "utf-8")
    here, there, other = (App(tmp_path / one / "view.html") for one in ("here", "there", "other"))
    assert here.uri == there.uri == App(HTML, visibility=["app"]).uri
    assert App(HTML, a=1, b=2).uri == App(HTML, b=2, a=1).uri
    assert len({here.uri, other.uri, App(HTML, domain="a").uri, App(HTML, domain="b").uri}) == 4


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: App(EXAMPLES / "absent.html"), FileNotFoundError, "absent.html"),
        (lambda: App("chart.html"), TypeError, "Path"),
        (lambda: App(), TypeError, "no view"),
        (lambda: App(visibility=["app"], domain="a"), TypeError, "no view"),
        (lambda: App(HTML, visibility="app"), ValueError, "visibility is a list"),
        (lambda: App(HTML, visibility=[]), ValueError, "visibility is a list"),
        (lambda: App(HTML, csp={"connect_domains": "https://a.example"}), TypeError, "csp is"),
        (lambda: App(HTML, permissions=["camera"]), TypeError, "permissions is"),
        (lambda: Apps([App(HTML)]), TypeError, "each App"),
        (lambda: SimpleMCP().tool(show, app=HTML), TypeError, "extensions.App"),
    ],
)
def test_a_mistake_shows_at_registration(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("capabilities", "shown"),
    [(SHOWS, True), ({}, False), ({"extensions": {NAME: {"mimeTypes": TYPE}}}, False)],
)
async def test_a_tool_can_tell_whether_its_client_shows_apps(era, capabilities, shown):
    def tell(ctx: Context):
        return str(shows_apps(ctx))

    def node():
        return serve(HttpTransport(SimpleMCP(tools=[Tool(tell, app=App(HTML))])))

    async with node() as a, node() as b, connect(a, era, capabilities=capabilities) as peer:
        peer.url = b
        assert text_of(await peer.call("tell")) == str(shown)
        read = await peer.request("resources/read", {"uri": App(HTML).uri})
        assert read["result"]["contents"][0]["text"] == HTML


async def test_it_is_declared_and_leaves_other_resources_as_they_were():
    def tools(ctx):
        raise AssertionError("This read has no need of the tools")

    server = SimpleMCP(tools=tools, extensions=[Apps(App(HTML))])
    server.resource("docs://all", cache_scope="public", ttl_ms=5)(show)
    async with Client(server) as client:
        capabilities = (await client.request("server/discover"))["capabilities"]
        assert capabilities["extensions"] == SHOWS["extensions"]
        assert (await client.read_resource("docs://all"))["cacheScope"] == "public"
        with pytest.raises(MCPError, match="not found"):
            await client.read_resource("ui://app/unknown.html")


@pytest.mark.parametrize(
    "guard", [{"scopes": ["admin"]}, {"when": lambda ctx: ctx.user == ADA}, {"tags": {"admin"}}]
)
async def test_a_view_is_as_visible_as_some_tool_that_uses_it(guard):
    private, shared = App("<p>Private"), App("<p>Shared")
    child = SimpleMCP(when=lambda ctx, one: ctx.user == ADA or "admin" not in one.tags)
    child.tool(show, name="a", app=private, **guard)
    child.tool(show, name="b", app=shared)
    child.tool(show, name="c", app=shared, **guard)
    (server := SimpleMCP()).mount(child, "team")
    for user in (ADA, BOB, None):
        async with Client(server, user=user) as client:
            assert (await reads(client, private), await reads(client, shared)) == (
                user == ADA,
                True,
            )
            tool = next(one for one in await client.list_tools() if one["name"] == "team_b")
            assert tool["_meta"]["ui"] == {"resourceUri": shared.uri}


async def test_a_rule_that_admits_a_tool_by_its_tags_admits_its_view():
    server = SimpleMCP(when=lambda ctx, definition: "read" in definition.tags)
    server.tool(show, app=(app := App(HTML)), tags={"read"})
    async with Client(server) as client:
        assert await reads(client, app)


async def test_a_list_functions_view_is_read_on_a_node_that_has_served_no_list():
    def tools(ctx):
        return [Tool(show, app=App(HTML))] if ctx.user == ADA else []

    for user in (ADA, BOB):
        server = SimpleMCP(extensions=[Apps(App(HTML))])
        server.mount(SimpleMCP(tools=tools), "team")
        async with Client(server, user=user) as client:
            assert await reads(client, App(HTML)) == (user == ADA)


@pytest.mark.parametrize(("listed", "cause"), [(0, "list Apps() too"), (1, "show is from a list")])
async def test_a_list_functions_view_must_be_listed(listed, cause, caplog):
    extensions = [Apps(App("<p>Another"))][:listed]
    server = SimpleMCP(tools=lambda ctx: [Tool(show, app=App(HTML))], extensions=extensions)
    async with Client(server) as client:
        with pytest.raises(MCPError):
            await client.list_tools()
    assert cause in caplog.text


@pytest.mark.parametrize("era", ERAS)
async def test_a_large_view_and_a_tool_that_asks_streams_and_is_a_task(era):
    async def report(ctx: Context):
        yield f"{shows_apps(ctx)} {(await ctx.elicit('Which year?', int)).data}"
        for _ in range(300):
            yield "." * 10_000

    app = App(html := HTML * 200_000)
    server = SimpleMCP(tools=[Tool(report, app=app, task=True)])
    extensions = SHOWS["extensions"] | {"io.modelcontextprotocol/tasks": {}}
    async with Client(
        server,
        protocol_version=era,
        capabilities={"extensions": extensions, "elicitation": {}},
        answers=[{"action": "accept", "content": {"value": 2026}}],
    ) as client:
        assert text_of(await client.call_tool("report")) == "True 2026" + "." * 3_000_000
        assert (await client.read_resource(app.uri))["contents"][0]["text"] == html


async def test_in_chromium_the_example_renders_and_a_click_calls_its_tool(tmp_path, monkeypatch):
    chromium, environment = program("chromium"), node_environment()
    monkeypatch.syspath_prepend(EXAMPLES)
    server = runpy.run_path(EXAMPLES / "chart.py")["server"]
    async with serve(HttpTransport(server, fallback=HTMLResponse("<!DOCTYPE html>"))) as url:
        command = ["node", NODE_PROJECT / "app-in-chromium.js", chromium, url, tmp_path / "app.png"]
        run = partial(subprocess.check_output, command, env=environment, timeout=90)
        seen = json.loads(await asyncio.to_thread(run))
    assert [era["version"] for era in seen] == ERAS
    for era in seen:
        assert (era["type"], era["meta"]) == (TYPE, {"ui": {"prefersBorder": True}})
        assert (len(era["before"]), era["before"][-1].split()) == (10, ["$950K", "$90+"])
        assert (len(era["after"]), era["after"][-1].split()) == (10, ["$237K", "$90+"])
        assert era["calls"] == [["revenue", {}], ["redraw", {"region": "north"}]]
        assert era["errors"] == []
