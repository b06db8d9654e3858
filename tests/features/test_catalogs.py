"""Lists of tools, resources, templates and prompts: their sources, pages and cache hints."""

import threading
from typing import NamedTuple

import pytest
from support.messages import ERAS, HANDSHAKE, MODERN, connect
from support.servers import serve

from simple_mcp import Context, HttpTransport, MCPError, Prompt, Resource, SimpleMCP, Tool, User
from simple_mcp.testing import Client


def content(**variables):
    return "content"


class Kind(NamedTuple):
    option: str
    method: str
    field: str
    uri: str = ""

    def define(self, name, **options):
        if self.uri:
            return Resource(self.uri.replace("NAME", name), content, name=name, **options)
        return {"tools": Tool, "prompts": Prompt}[self.option](content, name=name, **options)

    def server(self, supply, **options):
        return SimpleMCP(**{self.option: supply}, **options)

    async def page(self, server, cursor=None, **options):
        async with Client(server, **options) as client:
            return await client.request(self.method, {"cursor": cursor})

    def names(self, page):
        return "".join(entry["name"] for entry in page[self.field])


KINDS = [
    Kind("tools", "tools/list", "tools"),
    Kind("prompts", "prompts/list", "prompts"),
    Kind("resources", "resources/list", "resources", "x://NAME"),
    Kind("resources", "resources/templates/list", "resourceTemplates", "x://NAME/{id}"),
]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.field)
def kind(request):
    return request.param


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize(("names", "pages"), [("edcba", "ed cb a"), ("abcd", "ab cd")])
async def test_each_page_can_come_from_another_node(kind, version, names, pages):
    found, cursor = [], None
    while cursor or not found:
        node = kind.server([kind.define(name) for name in names], page_size=2)
        page = await kind.page(node, cursor, protocol_version=version)
        found.append(kind.names(page))
        cursor = page.get("nextCursor")
    assert found == pages.split()


async def test_hidden_entries_leave_no_gap_and_no_cursor(kind):
    definitions = [kind.define(name, when=lambda ctx, name=name: name in "ad") for name in "abcde"]
    page = await kind.page(kind.server(definitions, page_size=2))
    assert kind.names(page) == "ad"
    assert "nextCursor" not in page


async def test_a_cursor_outlives_the_entries_it_pointed_at(kind):
    first = await kind.page(kind.server([kind.define(name) for name in "abc"], page_size=2))
    page = await kind.page(kind.server([kind.define("a")], page_size=2), first["nextCursor"])
    assert page[kind.field] == []
    assert "nextCursor" not in page


@pytest.mark.parametrize("cursor", ["nonsense", "1.-1", "1." + "9" * 5000, 2])
async def test_a_bad_cursor_is_invalid_params(kind, cursor):
    with pytest.raises(MCPError, match="cursor") as raised:
        await kind.page(kind.server([kind.define("a")], page_size=2), cursor)
    assert raised.value.code == -32602


@pytest.mark.parametrize("style", ["plain", "generator", "async", "awaitable"])
async def test_a_function_gives_the_list_of_each_request(kind, style):
    def plain(ctx):
        assert threading.current_thread() is not threading.main_thread()
        return [kind.define(ctx.user.subject)]

    def generator(ctx):
        yield from plain(ctx)

    async def awaited(ctx):
        return [kind.define(ctx.user.subject)]

    styles = {"plain": plain, "generator": generator, "async": awaited}
    server = kind.server(styles.get(style, lambda ctx: awaited(ctx)))
    for subject in "aba":
        assert kind.names(await kind.page(server, user=User(subject))) == subject


async def test_decorated_definitions_come_on_top_of_a_function():
    server = SimpleMCP(prompts=lambda ctx: [Prompt(content, name="same"), content])
    server.prompt(name="same")(lambda: "decorated")
    server.prompt(name="extra")(content)
    async with Client(server) as client:
        assert [one["name"] for one in await client.list_prompts()] == ["same", "content", "extra"]
        assert (await client.get_prompt("same"))["messages"][0]["content"]["text"] == "decorated"


async def test_a_definition_added_later_is_listed():
    server = SimpleMCP(prompts=[content])
    async with Client(server) as client:
        assert await client.list_prompts() == await client.list_prompts()
        server.prompt(name="late")(content)
        assert [one["name"] for one in await client.list_prompts()] == ["content", "late"]


SHARED = {"ttl_ms": 500, "cache_scope": "public"}


@pytest.mark.parametrize(
    ("second", "dynamic", "expected"),
    [
        (SHARED | {"ttl_ms": 200}, False, (200, "public")),
        ({"ttl_ms": 900}, False, (500, "private")),
        ({}, False, (0, "private")),
        (SHARED, True, (500, "private")),
        (SHARED | {"when": lambda ctx: True}, False, (500, "private")),
        (SHARED | {"scopes": ["hidden"]}, False, (500, "private")),
    ],
)
async def test_a_list_is_cached_only_as_all_in_it_allow(kind, second, dynamic, expected):
    definitions = [kind.define("a", **SHARED), kind.define("b", **second)]
    page = await kind.page(kind.server((lambda ctx: definitions) if dynamic else definitions))
    assert (page["ttlMs"], page["cacheScope"]) == expected


async def asks(ctx: Context):
    return (await ctx.elicit("Sure?")).action


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([Resource("x://a", content)], (0, "private")),
        ([Resource("x://a", content, **SHARED)], (500, "public")),
        ([Resource("x://a", content, **SHARED, when=lambda ctx: True)], (500, "private")),
        (lambda ctx: [Resource("x://a", content, **SHARED)], (500, "private")),
        ([Resource("x://a", asks, **SHARED)], (0, "private")),
    ],
)
async def test_a_read_is_shared_only_if_it_is_the_same_for_all(resources, expected):
    async with Client(SimpleMCP(resources=resources), answers=[{"action": "decline"}]) as client:
        result = await client.read_resource("x://a")
    assert (result["ttlMs"], result["cacheScope"]) == expected


@pytest.mark.parametrize("kind", KINDS[1:], ids=lambda kind: kind.field)
async def test_probing_a_server_that_has_only_tools(kind):
    async with serve(HttpTransport(SimpleMCP(tools=[content]))) as url:
        async with connect(url, HANDSHAKE) as peer:
            assert (await peer.request(kind.method))["result"] == {kind.field: []}
        async with connect(url, MODERN) as peer:
            response = await peer.post(peer.message(kind.method))
            assert (response.status_code, response.json()["error"]["code"]) == (404, -32601)


@pytest.mark.parametrize(
    ("options", "declared"),
    [
        ({}, set()),
        ({"prompts": [content]}, {"prompts", "completions"}),
        ({"resources": lambda ctx: []}, {"resources", "completions"}),
    ],
)
async def test_only_what_exists_is_declared(options, declared):
    async with Client(SimpleMCP(instructions="Be brief.", **options)) as client:
        result = await client.request("server/discover")
    assert result["capabilities"].keys() == declared | {"tools", "logging"}
    assert result["instructions"] == "Be brief."


def test_a_mistake_shows_at_once(kind):
    with pytest.raises(ValueError, match="already"):
        kind.server([kind.define("a"), kind.define("a")])
    with pytest.raises(ValueError, match="page_size"):
        kind.server([], page_size=0)
    stranger = Prompt(content) if kind.option == "tools" else Tool(content)
    with pytest.raises(TypeError, match="Expected a"):
        kind.server([stranger])


async def test_every_page_of_a_list_has_the_same_cache_scope(kind):
    server = kind.server([kind.define("a", cache_scope="public"), kind.define("b")], page_size=1)
    first = await kind.page(server)
    second = await kind.page(server, first["nextCursor"])
    assert (first["cacheScope"], second["cacheScope"]) == ("private", "private")
