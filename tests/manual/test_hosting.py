"""Each recipe in examples/hosting, on its real host."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import pytest
from mcp import Client
from support.command import EXAMPLES
from support.messages import ERAS, HANDSHAKE, call, connect, events_in, headers_for, text_of
from support.servers import free_port

RECIPES = EXAMPLES / "hosting"
HOSTS = {
    "fastapi": "uvicorn on_fastapi:app",
    "starlette": "uvicorn on_starlette:app",
    "django": "uvicorn on_django:application",
    "granian": "granian --interface asgi on_granian:app",
    "flask": "flask --app on_flask run",
}
# Only at SIGTERM does Granian take its worker with it.
STREAMING = ["fastapi", "starlette", "django", pytest.param("granian", marks=pytest.mark.posix)]
STOCK = 100_000
LABELS = "".join(f"parcel {number}\n" for number in range(STOCK))


class Host:
    def __init__(self, process, port):
        self.process, self.address = process, f"http://127.0.0.1:{port}"
        self.url = f"{self.address}/mcp"

    def log(self):
        """Wait for its exit, and give all that it printed."""
        return self.process.communicate(timeout=15)[0]


@contextlib.contextmanager
def hosted(name):
    port = free_port()
    command = [sys.executable, "-m", *HOSTS[name].split(), "--port", str(port)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=RECIPES, **output) as process:
        try:
            while not is_open(port):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.05)
            yield Host(process, port)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def hosts():
    """Gives the host of a name, which is started once."""
    with contextlib.ExitStack() as stack:
        running = {}

        def host(name):
            if name not in running:
                running[name] = stack.enter_context(hosted(name))
            return running[name]

        yield host


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize("path", ["/mcp", "/mcp/"])
@pytest.mark.parametrize("name", [*STREAMING, "flask"])
async def test_both_spellings_are_served_with_no_redirect(hosts, name, path, version):
    async with connect(hosts(name).address + path, version) as peer:
        response = await peer.post(call("price", {"item": "tea"}, version=version))
    assert response.status_code == 200
    assert text_of(response.json()["result"]) == "3 euros"


@pytest.mark.parametrize("name", [*STREAMING, "flask"])
async def test_the_official_client_lists_and_calls(hosts, name):
    async with Client(hosts(name).url) as client:
        assert len((await client.list_tools()).tools) == 3
        assert (await client.call_tool("price", {"item": "coffee"})).content[0].text == "4 euros"


@pytest.mark.parametrize("name", ["fastapi", "django", "flask"])
async def test_the_apps_own_routes_still_work(hosts, name):
    async with connect(hosts(name).url) as peer:
        assert "ok" in (await peer.http.get(f"{hosts(name).address}/health")).text


@pytest.mark.parametrize("name", STREAMING)
async def test_a_result_streams_and_a_cut_off_one_is_an_error(hosts, name):
    async with connect(hosts(name).url) as peer:
        whole = await peer.post(call("labels", {"count": STOCK}))
        cut_off = await peer.call("labels", {"count": STOCK + 1})
    assert whole.headers["transfer-encoding"] == "chunked"
    assert text_of(whole.json()["result"]) == LABELS
    sent, error = (block["text"] for block in cut_off["content"])
    assert (cut_off["isError"], error) == (True, "Out of labels")
    assert sent.startswith("parcel 0\n") and LABELS.startswith(sent)


@pytest.mark.posix
@pytest.mark.parametrize("name", STREAMING)
async def test_sigterm_ends_a_listen_stream_and_leaves_the_lifespan(name):
    with hosted(name) as host:
        async with connect(host.url) as peer:
            listen = peer.message("subscriptions/listen", {"notifications": {}})
            async with peer.stream(listen) as response:
                events = events_in(response)
                await anext(events)
                host.process.terminate()
                assert "result" in await anext(events)
        log = host.log()
    assert (log.count("The shop is open"), log.count("The shop is closed")) == (1, 1)
    assert "Traceback" not in log


async def test_a_route_of_ones_own_carries_a_sessions_notifications(hosts):
    host = hosts("starlette")
    async with connect(host.url, HANDSHAKE) as peer:
        async with peer.http.stream("GET", f"{host.address}/events") as response:
            await peer.call("restock")
            message = await anext(events_in(response))
        assert message["method"] == "notifications/tools/list_changed"
        del peer.http.headers["Mcp-Session-Id"]
        assert (await peer.http.get(f"{host.address}/events")).status_code == 400


@pytest.mark.posix
async def test_sigterm_ends_a_route_of_ones_own_on_a_node_that_served_nothing_else(hosts):
    with hosted("starlette") as other:
        async with (
            connect(hosts("starlette").url, HANDSHAKE) as peer,
            peer.http.stream("GET", f"{other.address}/events"),
        ):
            other.process.terminate()
            assert "The shop is closed" in other.log()


# What the Lambda runtime does: import the handler once, and call it for each event.
INVOKE = """
import json, sys
from on_lambda import handler
print(json.dumps([handler(event, None) for event in json.load(sys.stdin)]))
"""


def lambda_event(message, path="/mcp", method="POST"):
    """As a function URL sends it."""
    return {
        "version": "2.0",
        "rawPath": path,
        "rawQueryString": "",
        "headers": {"host": "shop.example", **headers_for(message)},
        "requestContext": {"http": {"method": method, "path": path, "sourceIp": "127.0.0.1"}},
        "body": json.dumps(message),
        "isBase64Encoded": False,
    }


def test_lambda_serves_one_event_after_another():
    price = call("price", {"item": "tea"})
    events = [
        lambda_event(price),
        lambda_event(price, "/mcp/"),
        lambda_event(call("labels", {"count": STOCK})),
        lambda_event(call("labels", {"count": STOCK + 1})),
        lambda_event(price, method="GET"),
    ]
    command = [sys.executable, "-c", INVOKE]
    done = subprocess.run(
        command, input=json.dumps(events), cwd=RECIPES, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    replies = json.loads(done.stdout)
    assert [reply["statusCode"] for reply in replies] == [200, 200, 200, 200, 405]
    *results, cut_off = (json.loads(reply["body"])["result"] for reply in replies[:4])
    assert list(map(text_of, results)) == ["3 euros", "3 euros", LABELS]
    assert cut_off["isError"]
    assert done.stderr.count("The shop is open") == 1
