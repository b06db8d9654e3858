"""Listen streams and GET streams: what they hear, who may hear it, and how they end."""

import asyncio
import contextvars
import time

import pytest
from support.listeners import (
    PROMPTS,
    RESOURCES,
    TOOLS,
    bearer,
    eventually,
    heard,
    listen_request,
    listening,
    nodes,
    rest_of,
)
from support.messages import (
    ERAS,
    HANDSHAKE,
    MODERN,
    PREFIX,
    connect,
    events_in,
    messages_in,
    text_of,
)
from support.servers import serve

from simple_mcp import (
    BearerAuth,
    Context,
    HttpTransport,
    Limits,
    MCPError,
    Resource,
    SimpleMCP,
    User,
)
from simple_mcp.testing import Client

TAG = {PREFIX + "subscriptionId": 1}
both_eras = pytest.mark.parametrize("era", ERAS)


def make_server(**limits):
    server = SimpleMCP(limits=Limits(**limits))
    server.resource("note://{name}")(lambda name: name)
    server.prompt(lambda: "hello", name="hello")
    return server


@both_eras
async def test_a_listener_hears_every_list_and_only_its_own_resources(era):
    server = make_server()
    async with (
        nodes(server) as [url],
        connect(url, era) as peer,
        listening(peer, "note://a") as messages,
    ):
        await server.notify_resource_updated("note://b")
        await server.notify_resource_updated("note://a")
        await server.notify_tools_changed()
        await server.notify_prompts_changed()
        await server.notify_resources_changed()
        assert await heard(messages, 4) == ["note://a", TOOLS, PROMPTS, RESOURCES]


async def test_a_listen_stream_agrees_to_what_exists_and_tags_every_message():
    server = SimpleMCP()
    server.resource("note://a")(lambda: "a")
    wanted = {"promptsListChanged": True, "resourceSubscriptions": ["note://a", "note://none"]}
    async with (
        nodes(server) as [url],
        connect(url) as peer,
        peer.stream(peer.message("subscriptions/listen", {"notifications": wanted})) as response,
    ):
        messages = events_in(response)
        agreed = {"resourceSubscriptions": ["note://a"]}
        assert (await anext(messages))["params"] == {"_meta": TAG, "notifications": agreed}
        await server.notify_tools_changed()
        await server.notify_resource_updated("note://a")
        assert (await anext(messages))["params"] == {"_meta": TAG, "uri": "note://a"}


@pytest.mark.parametrize(
    "wanted",
    [None, [], {"resourceSubscriptions": "note://a"}, {"resourceSubscriptions": [1]}],
    ids=str,
)
async def test_a_bad_filter_is_invalid_params(wanted):
    async with nodes(make_server()) as [url], connect(url) as peer:
        reply = await peer.request("subscriptions/listen", {"notifications": wanted})
    assert reply["error"]["code"] == -32602


async def test_listening_needs_a_stream():
    async with nodes(make_server()) as [url], connect(url) as peer:
        response = await peer.post(listen_request(peer), {"Accept": "application/json"})
    assert response.status_code == 406


async def test_a_session_changes_its_subscriptions_while_it_listens():
    server = make_server()
    async with nodes(server) as [url], connect(url, HANDSHAKE) as peer:
        async with listening(peer, "note://a") as messages:
            await peer.request("resources/subscribe", {"uri": "note://b"})
            await peer.request("resources/unsubscribe", {"uri": "note://a"})
            for uri in ("note://a", "note://b"):
                await server.notify_resource_updated(uri)
            assert await heard(messages) == ["note://b"]
        async with listening(peer, headers={"Last-Event-ID": "any"}) as messages:
            await server.notify_tools_changed()
            assert await heard(messages, 5) == [TOOLS, RESOURCES, PROMPTS, "note://b", TOOLS]


async def test_subscribing_needs_a_session_and_a_resource():
    async with nodes(make_server()) as [url], connect(url, HANDSHAKE) as peer:
        assert (await peer.request("resources/subscribe", {"uri": "no://a"}))["error"][
            "code"
        ] == -32002
        del peer.http.headers["Mcp-Session-Id"]
        response = await peer.post(peer.message("resources/subscribe", {"uri": "note://a"}))
    assert response.status_code == 400
    assert "Mcp-Session-Id" in response.text


async def test_a_connection_of_the_handshake_era_subscribes():
    server, notifications = make_server(), asyncio.Queue()
    server.resource("roots://a", when=lambda ctx: "roots" in ctx.client_capabilities)(lambda: "a")
    messages = (await notifications.get() for _ in range(2))
    options = {"protocol_version": HANDSHAKE, "on_notification": notifications.put_nowait}
    async with Client(server, **options) as client:
        await client.request("resources/subscribe", {"uri": "roots://a"})
        await server.notify_resource_updated("note://a")
        await server.notify_resource_updated("roots://a")
        await server.notify_prompts_changed()
        assert await heard(messages) == ["roots://a"]
        await client.request("resources/unsubscribe", {"uri": "roots://a"})
        await server.notify_resource_updated("roots://a")
        assert await heard(messages) == [PROMPTS]


async def assert_heard_until(revoke, server, messages):
    await server.notify_resource_updated("secret://a")
    assert await heard(messages) == ["secret://a"]
    revoke()
    await server.notify_resource_updated("secret://a")
    await server.notify_tools_changed()
    assert await heard(messages) == [TOOLS]


@both_eras
async def test_access_that_ends_ends_the_updates(era):
    server, allowed = make_server(), [True]
    server.resource("secret://a", when=lambda ctx: allowed)(lambda: "a")
    async with (
        nodes(server) as [url],
        connect(url, era) as peer,
        listening(peer, "secret://a") as messages,
    ):
        await assert_heard_until(allowed.clear, server, messages)


@pytest.mark.parametrize("era", [MODERN, HANDSHAKE])
@pytest.mark.parametrize("form", ["yield", "call_next"])
async def test_a_rule_that_reads_what_middleware_set_governs_the_updates(era, form, caplog):
    async def yielding(ctx):
        ctx.tenant = ctx.headers["x-tenant"]
        yield

    async def around(ctx, call_next):
        ctx.tenant = ctx.headers["x-tenant"]
        await ctx.warning("Only for a real request")
        return await call_next(ctx)

    server, tenants = SimpleMCP(middleware=[yielding if form == "yield" else around]), {"acme"}
    server.resource("secret://a", when=lambda ctx: ctx.tenant in tenants)(lambda: "a")
    async with (
        nodes(server) as [url],
        connect(url, era, headers={"X-Tenant": "acme"}) as peer,
        listening(peer, "secret://a") as messages,
    ):
        await assert_heard_until(tenants.clear, server, messages)
    assert "tenant" not in caplog.text


async def test_each_update_is_judged_inside_middleware_of_its_own(caplog):
    may_read, granted = contextvars.ContextVar("may_read", default=False), {"x://a", "x://b"}

    async def check(ctx):
        if ctx.params.get("uri") == "x://c" and "x://b" not in granted:
            raise MCPError(-32000, "Too many requests", status=429)
        may_read.set(ctx.params.get("uri") in granted | {"x://c"})
        yield

    server, uris = SimpleMCP(middleware=[check]), ["x://a", "x://b", "x://c"]
    server.resource("x://{name}", when=lambda ctx: may_read.get())(lambda name: name)
    async with (
        nodes(server) as [url],
        connect(url, HANDSHAKE) as peer,
        listening(peer, *uris) as messages,
    ):
        granted.remove("x://b")
        for uri in uris * 2:
            await server.notify_resource_updated(uri)
        await server.notify_tools_changed()
        assert await heard(messages, 3) == ["x://a", "x://a", TOOLS]
    assert "its check was refused: 'Too many requests'" in caplog.text


async def test_a_token_without_the_scope_hears_nothing_of_an_earlier_subscription():
    server = make_server()
    server.resource("secret://a", scopes=["read"])(lambda: "a")
    auth = BearerAuth(lambda token: User("alice", [token]))
    async with (
        nodes(server, auth=auth) as [url],
        connect(url, HANDSHAKE, headers=bearer("read")) as peer,
        listening(peer, "secret://a", headers=bearer("other")) as messages,
    ):
        await server.notify_resource_updated("secret://a")
        await server.notify_tools_changed()
        assert await heard(messages) == [TOOLS]


@both_eras
async def test_publishing_from_a_plain_tool_and_from_another_thread(era):
    server = make_server()

    @server.tool
    def change(ctx: Context):
        ctx.wait(server.notify_tools_changed())

    async with nodes(server) as [url], connect(url, era) as peer, listening(peer) as messages:
        await peer.call("change")
        await asyncio.to_thread(asyncio.run, server.notify_prompts_changed())
        assert await heard(messages, 2) == [TOOLS, PROMPTS]


@both_eras
@pytest.mark.parametrize("cause", ["age", "token"])
async def test_a_stream_ends_in_good_order_at_its_age_or_with_its_token(era, cause):
    server = make_server(listen_age=0.1 if cause == "age" else None)
    lifetime = 0.5 if cause == "token" else 1000
    auth = BearerAuth(lambda token: User(token, expires_at=time.time() + lifetime))
    async with (
        nodes(server, auth=auth) as [url],
        connect(url, era, headers=bearer("a")) as peer,
        listening(peer) as messages,
    ):
        results = [message["result"] for message in await rest_of(messages)]
    assert [result["_meta"].items() >= TAG.items() for result in results] == [True] * (
        era == MODERN
    )


@both_eras
async def test_listening_can_be_turned_off(era):
    async with nodes(make_server(), listen=False) as [url], connect(url, era) as peer:
        hello = {"protocolVersion": era}
        reply = await peer.request("server/discover" if era == MODERN else "initialize", hello)
        capabilities = reply["result"]["capabilities"]
        assert capabilities["tools"] == capabilities["prompts"] == {"listChanged": False}
        assert capabilities["resources"] == {"listChanged": False, "subscribe": False}
        method = "subscriptions/listen" if era == MODERN else "resources/subscribe"
        refusal = await peer.request(method, {"uri": "note://a", "notifications": {}})
        assert refusal["error"]["code"] == -32601
        async with peer.get() as response:
            assert response.status_code == 405


@both_eras
async def test_listeners_are_bounded_and_one_that_leaves_frees_its_place(era):
    async with nodes(make_server(listeners=1)) as [url], connect(url, era) as peer:

        async def refusal():
            async with (
                peer.stream(listen_request(peer)) if era == MODERN else peer.get() as response
            ):
                return response.status_code == 503 and await response.aread()

        async def admitted():
            return not await refusal()

        async with listening(peer):
            assert b"Limits.listeners" in await refusal()
        await eventually(admitted)


@both_eras
async def test_a_listener_neither_takes_a_calls_slot_nor_adds_one(era):
    server, entered, leave = make_server(calls=1), asyncio.Event(), asyncio.Event()

    @server.tool
    async def hold():
        entered.set()
        await leave.wait()
        return "held"

    async with nodes(server) as [url], connect(url, era) as peer, listening(peer):
        holding = asyncio.create_task(peer.call("hold"))
        await asyncio.wait_for(entered.wait(), 20)
        refused = await peer.post(peer.message("tools/list"))
        leave.set()
        assert (text_of(await holding), refused.status_code) == ("held", 503)


@both_eras
async def test_subscriptions_are_bounded(era):
    uris = ["note://a", "note://b"]
    async with nodes(make_server(subscriptions=1)) as [url], connect(url, era) as peer:
        subscribe = [peer.message("resources/subscribe", {"uri": uri}) for uri in uris]
        for message in [listen_request(peer, *uris)] if era == MODERN else subscribe:
            response = await peer.post(message)
    assert "Limits.subscriptions" in response.json()["error"]["message"]


async def test_an_open_stream_keeps_its_sessions_entry_and_a_full_store_refuses():
    server = make_server(sessions=1, session_age=0.9)
    async with (
        nodes(server) as [url],
        connect(url, HANDSHAKE) as peer,
        connect(url, HANDSHAKE) as late,
    ):

        async def stored():
            return "result" in await late.request("logging/setLevel", {"level": "debug"})

        async with listening(peer, "note://a"):
            await asyncio.sleep(1)
            refusal = await late.request("logging/setLevel", {"level": "debug"})
            assert "Limits.sessions" in refusal["error"]["message"]
        await eventually(stored)


@both_eras
async def test_a_listener_that_never_reads_is_dropped_and_delays_no_other(era):
    # Long enough, and enough of them, to fill the socket's buffers.
    uri, count = "note://" + "x" * 100_000, 300
    server = make_server(backlog=8, uri_length=len(uri))
    async with (
        nodes(server) as [url],
        connect(url, era) as idle,
        connect(url, era) as keen,
        listening(idle, uri) as unread,
        listening(keen, uri) as messages,
    ):
        for _ in range(count):
            await server.notify_resource_updated(uri)
            assert await heard(messages) == [uri]
        *updates, last = await rest_of(unread)
    assert len(updates) < count - 8
    assert era == HANDSHAKE or "Limits.backlog" in last["error"]["message"]


@both_eras
async def test_a_listener_hears_its_uri_however_the_server_spells_it(era):
    server = make_server()
    async with (
        nodes(server) as [url],
        connect(url, era) as peer,
        listening(peer, "note://gr%C3%BCn%20tee") as messages,
    ):
        await server.notify_resource_updated("note://grün tee")
        assert await heard(messages) == ["note://gr%C3%BCn%20tee"]


async def test_a_keep_alive_during_slow_middleware_leaves_room_for_a_listen_stream():
    opened = asyncio.Event()

    async def gate(ctx, call_next):
        await opened.wait()
        return await call_next(ctx)

    app = HttpTransport(SimpleMCP(middleware=[gate], limits=Limits(keep_alive=0.01)))
    async with (
        serve(app) as address,
        connect(address, MODERN) as peer,
        peer.stream(peer.message("subscriptions/listen", {"notifications": {}})) as reply,
    ):
        opened.set()
        first = await anext(events_in(reply))
    assert first["method"] == "notifications/subscriptions/acknowledged"


async def test_a_get_stream_that_said_nothing_still_ends_with_an_event_id():
    app = HttpTransport(SimpleMCP(limits=Limits(listen_age=0.01)))
    async with serve(app) as address, connect(address, "2025-06-18") as peer:
        response = await peer.http.get(address)
    assert messages_in(response) == []
    assert "\nid: " in response.text


async def test_a_list_function_that_raises_denies_an_update_and_nothing_more():
    working, heard = [True], asyncio.Queue()

    async def resources(ctx):
        assert working
        return [Resource("notes://one", lambda: "")]

    server = SimpleMCP(resources=resources)
    async with Client(
        server, protocol_version=HANDSHAKE, on_notification=heard.put_nowait
    ) as client:
        await client.request("resources/subscribe", {"uri": "notes://one"})
        working.clear()
        await server.notify_resource_updated("notes://one")
        await server.notify_resources_changed()
        assert (await heard.get())["method"] == "notifications/resources/list_changed"
