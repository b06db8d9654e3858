"""What a server needs in production: `/healthz`, `fallback=`, `retry_after=` and `serve()`."""

import asyncio
import contextlib
import subprocess
import sys

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.testclient import TestClient
from support import stopping_server, workbench
from support.callers import browse, knock
from support.lines import line_of, soon
from support.listeners import BY_NAME, FORMS, eventually
from support.messages import call, connect, text_of
from support.old_sse import STREAM, connected
from support.servers import free_port, launch

from simple_mcp import HttpTransport, MCPError, SimpleMCP

FOREIGN = {"Origin": "https://elsewhere.example"}


async def test_health_needs_no_token_no_known_host_and_no_bus():
    server = SimpleMCP(bus=f"redis://127.0.0.1:{free_port()}")
    app = HttpTransport(server, path="/mcp", auth=BY_NAME, allowed_hosts=["other.example"])
    async with browse(app) as http:
        for path in ("/healthz", "/mcp/healthz"):
            response = await http.get(path)
            assert (response.status_code, response.json()) == (200, {"status": "ok"})
            assert (await http.head(path)).status_code == 200


async def test_health_is_under_the_mount_of_a_host():
    async with browse(Starlette(routes=[Mount("/a/b", HttpTransport(SimpleMCP()))])) as http:
        assert (await http.get("/a/b/healthz")).status_code == 200


@pytest.mark.parametrize("path", [None, "/mcp"])
async def test_the_health_path_serves_no_call(path):
    app = HttpTransport(workbench.build(), path=path)
    assert (await knock(app, tool="echo", path="/healthz")).status_code == 404


@pytest.mark.posix
async def test_at_sigterm_health_fails_and_an_sse_stream_ends_after_its_calls(tmp_path):
    with launch(stopping_server.__file__, "sse") as server:
        health, old = (server.url.replace("/mcp", path) for path in ("/healthz", "/sse"))
        async with (
            connected(old) as idle,
            connected(old, capabilities=FORMS) as busy,
            connect(server.url) as peer,
        ):
            assert (await peer.http.get(health)).status_code == 200
            await busy.send(busy.tool_call("slow", until=str(tmp_path / "go")))
            await busy.send(busy.tool_call("slow", until=str(tmp_path), then_ask=True))
            assert (await busy.receive())["method"] == "elicitation/create"
            server.process.terminate()

            assert await idle.receive() is None
            assert (await busy.receive())["result"]["isError"]
            assert (await busy.post(busy.message("ping"))).status_code == 404
            draining = await peer.http.get(health)
            assert (draining.status_code, draining.json()) == (503, {"status": "draining"})
            assert text_of(await peer.call("slow", {"until": str(tmp_path)})) == "finished"

            (tmp_path / "go").touch()
            assert text_of((await busy.receive())["result"]) == "finished"
            assert await busy.receive() is None
        server.process.terminate()  # It cuts the notice short.
        await asyncio.to_thread(server.process.wait, 10)
    assert "Traceback" not in "".join(server.log)


async def hook(request):
    return PlainTextResponse(await request.body())


async def test_the_fallback_gets_what_is_not_ours_unguarded():
    fallback = Starlette(routes=[Route("/{path:path}", hook, methods=["POST"])])
    app = HttpTransport(workbench.build(), fallback=fallback, auth=BY_NAME)
    async with browse(app) as http:
        for path in ("/", "/hook", "/sse", "/mcp/more", "/mcpx", "/.well-known/other"):
            assert (await http.post(path, content="paid", headers=FOREIGN)).text == "paid"
        for path in ("/mcp", "/mcp/"):
            assert (await http.post(path)).status_code == 401
            assert (await http.post(path, headers=FOREIGN)).status_code == 403
        assert (await http.get("/mcp/sse", headers=STREAM)).status_code == 401
        assert (await http.get("/healthz")).json() == {"status": "ok"}


def test_the_fallback_gets_websockets():
    async def greet(socket):
        await socket.accept()
        await socket.send_text("hello")

    app = HttpTransport(SimpleMCP(), fallback=Starlette(routes=[WebSocketRoute("/live", greet)]))
    with TestClient(app).websocket_connect("/live") as socket:
        assert socket.receive_text() == "hello"


def noting(events, name, fails_at=None):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        assert fails_at != "startup", "no database"
        events.append(f"{name} entered")
        try:
            yield {name: "state"}
        finally:
            events.append(f"{name} left")
        assert fails_at != "shutdown", "no database"

    return lifespan


async def live(app):
    """What an app tells a host that starts and then stops it."""
    told, asked = [], ["lifespan.startup", "lifespan.shutdown"]

    async def receive():
        return {"type": asked.pop(0)}

    async def send(event):
        assert event["type"].endswith("complete") or "no database" in event["message"]
        told.append(event["type"].removeprefix("lifespan."))

    await app({"type": "lifespan", "state": {}}, receive, send)
    return told


@pytest.mark.parametrize(
    ("fails_at", "told", "inner"),
    [
        (None, ["startup.complete", "shutdown.complete"], ["inner entered", "inner left"]),
        ("startup", ["startup.failed"], []),
        ("shutdown", ["startup.complete", "shutdown.failed"], ["inner entered", "inner left"]),
    ],
)
async def test_the_lifespan_of_the_fallback_runs_inside_ours(fails_at, told, inner):
    events = []
    fallback = Starlette(lifespan=noting(events, "inner", fails_at))
    app = HttpTransport(SimpleMCP(lifespan=noting(events, "outer")), fallback=fallback)
    assert await live(app) == told
    assert events == ["outer entered", *inner, "outer left"]


@pytest.mark.parametrize("manner", ["raises", "returns", "reads", "responds"])
async def test_a_fallback_may_know_no_lifespan(manner):
    async def fallback(scope, receive, send):
        assert manner != "raises"
        if manner == "reads":
            await receive()
        if manner == "responds":
            await PlainTextResponse("ok")(scope, receive, send)

    app = HttpTransport(SimpleMCP(), fallback=fallback)
    assert await live(app) == ["startup.complete", "shutdown.complete"]


@pytest.mark.parametrize(
    ("status", "seconds", "header"),
    [
        (429, 7, "7"),
        (429, 0.2, "1"),
        (429, -3, "0"),
        (429, None, None),
        (503, 30, "30"),
        (503, None, "1"),
        (400, 7, None),
    ],
)
async def test_retry_after(status, seconds, header):
    async def busy():
        raise MCPError(-31000, "Later", status=status, retry_after=seconds)

    app = HttpTransport(SimpleMCP(tools=[busy]), allowed_origins=FOREIGN.values())
    response = await knock(app, FOREIGN, tool="busy")
    assert (response.status_code, response.headers.get("retry-after")) == (status, header)
    assert response.json()["error"] == {"code": -31000, "message": "Later"}
    assert "Retry-After" in response.headers["access-control-expose-headers"]


async def test_run_in_a_running_loop_names_serve():
    with pytest.raises(RuntimeError, match=r"await server\.serve"):
        SimpleMCP().run()


async def test_to_cancel_serve_lets_calls_finish_and_it_can_serve_again():
    events, port, started, go = [], free_port(), asyncio.Event(), asyncio.Event()
    server = SimpleMCP(lifespan=noting(events, "pool"))

    @server.tool
    async def work() -> str:
        started.set()
        await go.wait()
        events.append("worked")
        return "done"

    async def health():
        with contextlib.suppress(httpx.TransportError):
            async with httpx.AsyncClient(verify=False) as http:
                return (await http.get(f"http://127.0.0.1:{port}/healthz")).status_code

    async def is_closed():
        return await health() is None

    for _ in range(2):
        serving = asyncio.create_task(server.serve("http", port=port))
        await eventually(health)
        assert await health() == 200
        async with connect(f"http://127.0.0.1:{port}/mcp") as peer:
            calling = asyncio.create_task(peer.call("work"))
            await soon(started.wait())
            serving.cancel()
            await eventually(is_closed)
            go.set()
            assert text_of(await calling) == "done"
        with pytest.raises(asyncio.CancelledError):
            await soon(serving)
        started.clear()
        go.clear()
    assert events == ["pool entered", "worked", "pool left"] * 2


PROGRAM = """
import asyncio, signal, sys
from simple_mcp import SimpleMCP

async def main(transport, **options):
    signal.signal(signal.SIGTERM, lambda *_: print("handled", file=sys.stderr))
    code = await SimpleMCP().serve(transport, **options)
    print("returned", code, file=sys.stderr)

asyncio.run(main("http", port=0) if sys.argv[1:] else main("stdio"))
"""


def test_serve_returns_at_the_end_of_input():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], input=line_of(call("any")), capture_output=True, timeout=30
    )
    assert b"Unknown tool" in done.stdout and done.stderr.splitlines() == [b"returned 0"]


@pytest.mark.posix
def test_serve_passes_sigterm_on_once_it_has_stopped():
    with launch("-c", PROGRAM, "http") as server:
        assert httpx.delete(server.url).status_code == 405
    assert (server.process.returncode, server.log[1:]) == (0, ["handled\n", "returned 0\n"])
