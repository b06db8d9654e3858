"""Nothing that is hidden from a caller is listed, called, read, completed or heard."""

import itertools
import json
from typing import Literal

import pytest
from support.callers import bearer, challenge_of
from support.messages import ERAS, MODERN, connect, events_in, messages_in
from support.servers import serve

from simple_mcp import BearerAuth, HttpTransport, MCPError, Prompt, Resource, SimpleMCP, Tool, User
from simple_mcp.testing import Client

USERS = {
    "guest": User("guest"),
    "member": User("member", claims={"team": "red"}),
    "outsider": User("outsider", ["read", "write"], {"team": "blue"}),
    "reader": User("reader", ["read"], {"team": "red"}),
    "owner": User("owner", ["read", "write"], {"team": "red"}),
}
CALLERS = ["anonymous", *USERS]


def in_team(ctx):
    return ctx.user.claims["team"] == "red"  # It raises for a caller with no claims.


async def in_team_awaited(ctx):
    return in_team(ctx)


RULES = {
    "open": {},
    "scoped": {"scopes": ["read", "write"]},
    "ruled": {"when": in_team},
    "awaited": {"when": in_team_awaited},
    "both": {"when": in_team, "scopes": ["write"]},
    "broken": {"when": lambda ctx: 1 / 0},
}
# For each of CALLERS: + is served, ! is challenged for a scope, and - must not learn of it.
ACCESS = {
    "open": "++++++",
    "scoped": "-!!+!+",
    "ruled": "--+-++",
    "awaited": "--+-++",
    "both": "--!-!+",
    "broken": "------",
    "supplied": "--+--+",
    "absent": "------",
}
LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}


def uris(name):
    return [f"fixed://{name}", f"template://{name}/payload"]


def uses(name):
    argument = {"argument": {"name": "word", "value": ""}}
    template = {"type": "ref/resource", "uri": f"template://{name}/{{word}}"}
    return [
        ("tools/call", {"name": name}),
        ("prompts/get", {"name": name}),
        *(("resources/read", {"uri": uri}) for uri in uris(name)),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": name}, **argument}),
        ("completion/complete", {"ref": template, **argument}),
    ]


def build(ran):
    async def handler(word: Literal["payload"] = "payload"):
        ran.append(word)
        return word

    def define(name, **rule):
        options = {"fn": handler, "name": name, **rule}
        return [
            Tool(**options),
            Prompt(**options),
            Resource(f"fixed://{name}", **options),
            Resource(f"template://{name}/{{word}}", **options),
        ]

    fixed = [one for name, rule in RULES.items() for one in define(name, **rule)]

    def supply(kind):
        def for_request(ctx):
            chosen = ctx.user and ctx.user.subject in ("member", "owner")
            return [one for one in fixed + define("supplied") * bool(chosen) if type(one) is kind]

        return for_request

    server = SimpleMCP(tools=supply(Tool), prompts=supply(Prompt), resources=supply(Resource))
    server.completion(lambda: ran.append("completion"))
    return server


async def send(peer, method, params):
    return await peer.post(peer.message(method, params))


async def hears(server, peer, access):
    """The URIs whose updates arrive, after an attempt to subscribe to them all."""
    wanted = []
    for name, verdict in access.items():
        for uri in uris(name):
            if peer.version != MODERN:
                response = await send(peer, "resources/subscribe", {"uri": uri})
                assert response.status_code == (403 if verdict == "!" else 200)
                assert ("result" in response.json()) == (verdict == "+")
            elif verdict == "!":
                params = {"notifications": {"resourceSubscriptions": [uri]}}
                assert (await send(peer, "subscriptions/listen", params)).status_code == 403
            else:
                wanted.append(uri)
    params = {"notifications": {"resourceSubscriptions": wanted, "toolsListChanged": True}}
    listen = peer.message("subscriptions/listen", params)
    async with peer.stream(listen) if peer.version == MODERN else peer.get() as response:
        events = events_in(response)
        if peer.version == MODERN:
            agreed = (await anext(events))["params"]["notifications"]["resourceSubscriptions"]
            assert agreed == [uri for name in access if access[name] == "+" for uri in uris(name)]
        for uri in itertools.chain(*map(uris, access)):
            await server.notify_resource_updated(uri)
        await server.notify_tools_changed()
        heard = []
        while (event := await anext(events))["method"] == "notifications/resources/updated":
            heard.append(event["params"]["uri"])
        return heard


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize("caller", CALLERS)
async def test_callers_by_definitions_by_methods(caller, version):
    ran = []
    server = build(ran)
    access = {name: row[CALLERS.index(caller)] for name, row in ACCESS.items()}
    visible = [name for name, verdict in access.items() if verdict == "+"]
    app = HttpTransport(server, auth=BearerAuth(USERS.get) if caller in USERS else None)
    async with serve(app) as url, connect(url, version, headers=bearer(caller)) as peer:
        for method, field in LISTS.items():
            entries = (await peer.request(method))["result"][field]
            assert [entry["name"] for entry in entries] == visible
        unknown = [await send(peer, *use) for use in uses("absent")]
        for name, verdict in access.items():
            for use, absent in zip(uses(name), unknown, strict=True):
                ran.clear()
                response = await send(peer, *use)
                assert bool(ran) == (verdict == "+"), use
                if verdict == "+":
                    assert "payload" in json.dumps(messages_in(response)[-1]["result"])
                elif verdict == "!":
                    assert response.status_code == 403
                    assert challenge_of(response)["scope"].split() == RULES[name]["scopes"]
                else:
                    assert response.status_code == absent.status_code
                    assert response.text == absent.text.replace("absent", name)
        assert not any(name in response.text for name in RULES for response in unknown)
        assert await hears(server, peer, access) == [uri for name in visible for uri in uris(name)]


@pytest.mark.parametrize("version", ERAS)
async def test_one_callers_list_is_never_kept_for_the_next(version):
    server = SimpleMCP(prompts=[Prompt(lambda: "", name=name, **RULES[name]) for name in RULES])
    for caller in ("owner", "guest", "owner", "outsider"):
        async with Client(server, protocol_version=version, user=USERS[caller]) as client:
            names = [entry["name"] for entry in await client.list_prompts()]
        assert names == [name for name in RULES if ACCESS[name][CALLERS.index(caller)] == "+"]


@pytest.mark.parametrize("uri", ["docs://private/plan", "docs://private/{name}"])
async def test_a_denied_uri_does_not_fall_through_to_a_wider_template(uri):
    resources = [
        Resource(uri, lambda **variables: "private", when=lambda ctx: False),
        Resource("docs://{+path}", lambda path: path),
    ]
    async with Client(SimpleMCP(resources=resources)) as client:
        assert (await client.read_resource("docs://public"))["contents"][0]["text"] == "public"
        with pytest.raises(MCPError, match="not found"):
            await client.read_resource("docs://private/plan")


async def test_a_list_function_that_raises_serves_nothing(caplog):
    server = SimpleMCP(prompts=lambda ctx: {}["swordfish"])
    server.prompt(name="decorated")(lambda: "")
    async with Client(server) as client:
        for method in ("prompts/list", "prompts/get"):
            with pytest.raises(MCPError, match=r"^Internal error$"):
                await client.request(method, {"name": "decorated"})
    assert "swordfish" in caplog.text


async def test_a_subscriber_that_loses_access_hears_no_more():
    allowed = {"a", "b"}
    resources = [
        Resource(f"x://{name}", lambda: "", when=lambda ctx, name=name: name in allowed)
        for name in allowed
    ]
    server = SimpleMCP(resources=resources)
    params = {"notifications": {"resourceSubscriptions": ["x://a", "x://b"]}}
    async with (
        serve(HttpTransport(server)) as url,
        connect(url) as peer,
        peer.stream(peer.message("subscriptions/listen", params)) as response,
    ):
        events = events_in(response)
        await anext(events)
        allowed.remove("a")
        await server.notify_resource_updated("x://a")
        await server.notify_resource_updated("x://b")
        assert (await anext(events))["params"]["uri"] == "x://b"
