"""`HttpTransport` standing alone, inside other apps, and on one event loop after another."""

import asyncio
import contextlib
import contextvars
import threading

import httpx
import pytest
from fastapi import FastAPI
from starlette.middleware.base import BaseHTTPMiddleware
from support.lines import command, soon, with_progress
from support.messages import ERAS, call, connect, headers_for, messages_in, text_of
from support.servers import launch, serve
from support.sockets import dial, post
from support.workbench import build, rows

from simple_mcp import Context, HttpTransport, SimpleMCP


def counting_server(name, events):
    @contextlib.asynccontextmanager
    async def lifespan():
        events.append("opened")
        yield name
        events.append("closed")

    async def which(ctx: Context):
        await asyncio.sleep(0.06)  # Long enough for the transport to start watching.
        return ctx.lifespan

    return SimpleMCP(tools=[which], lifespan=lifespan)


def mounted(**servers):
    app = FastAPI()
    app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    for name, server in servers.items():
        transport = HttpTransport(server)
        app.add_route(f"/{name}", transport)
        app.mount(f"/{name}", transport)
    return app


async def test_run_serves_its_path_with_or_without_a_slash_and_no_other():
    with launch(*command("http")) as server:
        assert server.url.endswith("/mcp")
        for ending, status in [("", 200), ("/", 200), ("?a=b", 200), ("x", 404), ("/a", 404)]:
            async with connect(server.url + ending) as peer:
                response = await peer.post(call("echo"), {"Connection": "close"})
            assert response.status_code == status


async def test_two_servers_mounted_behind_middleware_with_no_lifespan_wiring():
    events = []
    app = mounted(one=counting_server("one", events), two=counting_server("two", events))
    async with serve(app) as url:
        for path in ("/one", "/one/", "/two", "/two/"):
            async with connect(url + path) as peer:
                assert text_of(await peer.call("which")) == path.strip("/")
                foreign = await peer.post(call("which"), {"Origin": "https://foreign.example"})
                assert foreign.status_code == 403
        assert events == ["opened", "opened"]


@pytest.mark.parametrize("version", ERAS)
async def test_streams_and_disconnects_behind_middleware(version, caplog):
    server = build()
    async with serve(mounted(mcp=server)) as url, connect(url + "/mcp", version) as peer:
        async with dial(url, post(url + "/mcp", call("wait", {"name": "x"}))):
            await soon(server.marks["x started"].wait())
        await soon(server.marks["x cancelled"].wait())
        assert text_of(await peer.call("export", {"count": 5000})) == rows(5000)
        heard = messages_in(await peer.post(with_progress("talk", version=version)))
    assert heard[0]["method"] == "notifications/progress"
    assert "Exception" not in caplog.text


async def test_a_host_that_takes_the_lifespan_opens_it_at_start_up_and_closes_it():
    events = []
    transport = HttpTransport(counting_server("wired", events))
    async with serve(FastAPI(lifespan=transport.lifespan)) as url, connect(url) as peer:
        assert (await peer.post(call("which"))).status_code == 404
        assert events == ["opened"]
    assert events == ["opened", "closed"]


def test_start_up_on_one_new_loop_after_another():
    events = []
    app = HttpTransport(counting_server("again", events))

    async def with_lifespan(version):
        async with serve(app) as url, connect(url, version) as peer:
            return await peer.call("which")

    async def without(version):
        message = call("which", version=version)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            reply = await http.post("http://localhost/", json=message, headers=headers_for(message))
        return reply.json()["result"]

    for invocation in (with_lifespan, without):
        for version in ERAS:
            assert text_of(asyncio.run(invocation(version))) == "again"
    assert events == ["opened", "closed"] * 4


def test_a_lifespan_that_fails_stops_run_with_its_error():
    script = """if True:
        import contextlib
        from simple_mcp import SimpleMCP

        @contextlib.asynccontextmanager
        async def lifespan():
            yield 1 / 0

        SimpleMCP(lifespan=lifespan).run("http", port=0)
    """
    with launch("-c", script) as server:
        assert server.process.wait(30) > 0
    assert "ZeroDivisionError" in "".join(server.log)


async def test_a_websocket_is_turned_away():
    sent = asyncio.Queue()
    await HttpTransport(SimpleMCP())({"type": "websocket"}, asyncio.Queue().get, sent.put)
    assert sent.get_nowait() == {"type": "websocket.close"}


async def test_plain_functions_wait_for_each_other_and_see_the_hosts_context():
    tenant, everybody = contextvars.ContextVar("tenant"), threading.Barrier(50, timeout=30)

    def meet() -> str:
        everybody.wait()
        return tenant.get()

    transport = HttpTransport(SimpleMCP(tools=[meet]))

    async def app(scope, receive, send):
        tenant.set(dict(scope["headers"])[b"x-tenant"].decode())
        await transport(scope, receive, send)

    names = [str(number) for number in range(everybody.parties)]
    async with serve(app, lifespan="off") as url, connect(url) as peer:
        responses = await asyncio.gather(*(peer.post(call("meet"), {"X-Tenant": n}) for n in names))
    assert [text_of(response.json()["result"]) for response in responses] == names
