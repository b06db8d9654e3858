"""Which pages and host names may reach the endpoint, by their headers and in a real browser."""

import asyncio
import json
import os

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from support.callers import bearer, browse, guarded, knock
from support.messages import HANDSHAKE, call, headers_for, initialize, text_of
from support.programs import program
from support.servers import serve

from simple_mcp import BearerAuth, User

PAGE = "https://app.example"
AUTH = BearerAuth({"key": User("caller")}.get, resource="https://mcp.example/mcp")


def listed(response, header):
    return {name.strip().lower() for name in response.headers[header].split(",")}


async def preflight(app, origin, asked="authorization"):
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": asked}
    async with browse(app) as http:
        return await http.options("/mcp", headers=headers | {"Origin": origin})


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize(
    ("origin", "status", "cors"),
    [
        (None, 200, False),
        (PAGE, 200, True),
        ("http://localhost:5173", 200, False),
        ("http://127.0.0.1", 200, False),
        ("http://[::1]:8000", 200, False),
        ("null", 403, False),
        ("https://mcp.example", 403, False),
        ("http://app.example", 403, False),
        (f"{PAGE}:8443", 403, False),
        (f"{PAGE}.other.example", 403, False),
        ("http://localhost.other.example", 403, False),
        ("http://127.0.0.1.other.example", 403, False),
    ],
)
async def test_origins(origin, status, cors, mounted):
    app = transport = guarded(AUTH, allowed_origins=["https://App.example/"])
    if mounted:
        app = FastAPI()
        app.mount("/", transport)
    response = await knock(app, bearer("key") | ({"Origin": origin} if origin else {}))
    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == (origin if cors else None)


async def test_a_preflight_needs_no_token():
    response = await preflight(guarded(AUTH, allowed_origins=[PAGE]), PAGE, "mcp-param-a.b")
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (204, PAGE)
    assert listed(response, "access-control-allow-methods") >= {"get", "post"}
    assert listed(response, "access-control-allow-headers") >= {
        *("authorization", "content-type", "last-event-id", "mcp-protocol-version"),
        *("mcp-session-id", "mcp-method", "mcp-name", "mcp-param-a.b"),
    }
    assert response.headers["vary"] == "Origin"
    assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize(
    ("origin", "status"), [("http://localhost", 204), ("https://b.example", 403)]
)
async def test_a_preflight_from_elsewhere_allows_nothing(origin, status):
    response = await preflight(guarded(AUTH, allowed_origins=[PAGE]), origin)
    assert response.status_code == status
    assert not [name for name in response.headers if name.startswith("access-control")]


@pytest.mark.parametrize("allowed", [PAGE, "*"])
async def test_a_page_can_read_the_challenge_and_the_metadata(allowed):
    app = guarded(AUTH, allowed_origins=allowed)
    response = await knock(app, {"Origin": PAGE})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (401, allowed)
    assert "www-authenticate" in listed(response, "access-control-expose-headers")
    async with browse(app) as http:
        address = "/.well-known/oauth-protected-resource/mcp"
        response = await http.get(address, headers={"Origin": PAGE})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, allowed)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("MCP.example", 200),
        ("mcp.example:8443", 200),
        ("[::1]:8000", 200),
        ("inner:81", 200),
        ("inner:82", 403),
        ("inner", 403),
        ("mcp.example.other.example", 403),
        ("localhost", 403),
    ],
)
async def test_hosts(host, status):
    headers = bearer("key") | {"Host": host}
    app = guarded(AUTH, allowed_hosts=["mcp.example", "[::1]", "inner:81"])
    assert (await knock(app, headers)).status_code == status
    assert (await knock(guarded(AUTH), headers)).status_code == 200


SCRIPT = """<!doctype html><script type="module">
const [endpoint, hello, call, modern, headers] = %s;
const post = (message, more) => fetch(endpoint, {
  method: "POST",
  body: JSON.stringify(message),
  headers: {"Content-Type": "application/json", Authorization: "Bearer key", ...more},
});
const seen = {};
try {
  seen.session = (await post(hello)).headers.get("Mcp-Session-Id");
  seen.handshake = await (await post(call, {"Mcp-Session-Id": seen.session})).json();
  seen.modern = await (await post(modern, headers)).json();
  seen.challenge = (await post(call, {Authorization: "Bearer no"})).headers.get("WWW-Authenticate");
} catch (error) {
  seen.error = error.name;
}
await fetch("/seen", {method: "POST", body: JSON.stringify(seen)});
</script>"""
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # Chromium won't start as root with its sandbox on.
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


async def test_in_chromium_only_a_page_on_an_allowed_origin_gets_through(tmp_path):
    chromium, site, reports = program("chromium"), FastAPI(), asyncio.Queue()

    @site.get("/")
    async def frames():
        return HTMLResponse("".join(f'<iframe src="{origin}/page"></iframe>' for origin in origins))

    @site.get("/page")
    async def page():
        modern = call("whoami")
        messages = [initialize(), call("whoami", version=HANDSHAKE), modern]
        return HTMLResponse(SCRIPT % json.dumps([endpoint, *messages, headers_for(modern)]))

    @site.post("/seen")
    async def report(request: Request):
        reports.put_nowait((request.headers["origin"], await request.json()))

    async with serve(site) as loopback:
        allowed, foreign = (loopback.replace("127.0.0.1", f"{one}.example") for one in "ab")
        origins = [allowed, foreign, loopback]
        async with serve(guarded(AUTH, allowed_origins=[allowed])) as endpoint:
            command = [chromium, *FLAGS, f"--user-data-dir={tmp_path}", loopback]
            browser = await asyncio.create_subprocess_exec(*command)
            try:
                async with asyncio.timeout(90):
                    seen = dict([await reports.get() for _ in origins])
            finally:
                browser.terminate()
                await browser.wait()
    assert seen[foreign] == seen[loopback] == {"error": "TypeError"}
    assert HANDSHAKE in seen[allowed]["session"]
    assert text_of(seen[allowed]["handshake"]["result"]) == "caller"
    assert text_of(seen[allowed]["modern"]["result"]) == "caller"
    assert "invalid_token" in seen[allowed]["challenge"]
