"""`BearerAuth` with the user's own `verify`: refusals, challenges and metadata."""

import hmac
import threading
import time
from urllib.parse import quote

import pytest
from fastapi import FastAPI
from support.callers import bearer, browse, challenge_of, forget_warnings, guarded, knock
from support.messages import call, connect, initialize, text_of
from support.servers import launch

from simple_mcp import AuthError, BearerAuth, User

WELL_KNOWN = "/.well-known/oauth-protected-resource"
ORIGIN, ISSUER = "https://mcp.example", "https://login.example"
METADATA = {"resource_metadata": f"{ORIGIN}{WELL_KNOWN}/mcp"}
USERS = {
    "reader": User("reader", ["read"], expires_at=time.time() + 3600),
    "writer": User("writer", "read write"),
    "nobody": User("nobody", "not-read"),
    "expired": User("expired", ["read"], expires_at=1),
}


def endpoint(verify=USERS.get, resource=f"{ORIGIN}/mcp", **options):
    auth = BearerAuth(verify, resource=resource, authorization_servers=[ISSUER], scopes=["read"])
    return guarded(auth, **options)


@pytest.mark.parametrize(
    ("headers", "options", "status", "error", "scope"),
    [
        ({}, {}, 401, None, "read"),
        ({}, {"path": "/mcp?access_token=reader"}, 401, None, "read"),
        (bearer("reader"), {"path": "/mcp?a=1&access_token=x"}, 400, "invalid_request", "read"),
        (bearer("unknown"), {}, 401, "invalid_token", "read"),
        (bearer("expired"), {}, 401, "invalid_token", "read"),
        (bearer("reader, Bearer writer"), {}, 401, "invalid_token", "read"),
        (bearer("nobody"), {}, 403, "insufficient_scope", "read"),
        (bearer("reader"), {"tool": "erase"}, 403, "insufficient_scope", "read write"),
    ],
)
async def test_each_refusal_has_its_status_and_challenge(headers, options, status, error, scope):
    response = await knock(endpoint(), headers, **options)
    assert response.status_code == status
    assert challenge_of(response) == METADATA | {"scope": scope} | (
        {"error": error} if error else {}
    )
    assert "result" not in response.json()


async def test_another_scheme_counts_as_no_token():
    response = await knock(endpoint(), {"Authorization": "Basic reader"})
    assert (response.status_code, challenge_of(response)) == (401, METADATA | {"scope": "read"})


@pytest.mark.parametrize("scheme", ["Bearer", "bearer", "BEARER "])
async def test_a_good_token_is_served(scheme):
    response = await knock(endpoint(), {"Authorization": f"{scheme} writer"}, tool="erase")
    assert text_of(response.json()["result"]) == "writer read write"


async def test_nothing_is_served_without_a_token():
    async with browse(endpoint()) as http:
        responses = [
            await http.post("/mcp", json=initialize()),
            await http.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"}),
            await http.post("/mcp", json=[call("whoami")]),
            await http.get("/mcp"),
            await http.get("/mcp/sse"),
        ]
        assert {response.status_code for response in responses} == {401}
        assert (await http.post(f"/mcp{WELL_KNOWN}", json=call("whoami"))).status_code == 404


async def test_verify_may_be_plain_or_async():
    def plain(token):
        assert threading.current_thread() is not threading.main_thread()
        return USERS[token]

    async def awaited(token):
        return USERS[token]

    for verify in (plain, awaited, lambda token: awaited(token)):
        assert (await knock(endpoint(verify), bearer("reader"))).status_code == 200


async def test_an_api_key():
    app = guarded(BearerAuth(lambda token: hmac.compare_digest(token, "key") and User("owner")))
    assert text_of((await knock(app, bearer("key"))).json()["result"]) == "owner"
    refused = await knock(app, bearer("other"))
    assert (refused.status_code, challenge_of(refused)) == (401, {"error": "invalid_token"})
    assert challenge_of(await knock(app)) == {}
    async with browse(app) as http:
        assert (await http.get(WELL_KNOWN)).status_code == 404


async def test_verify_may_raise_its_own_challenge():
    def verify(token):
        raise AuthError("Ask for more", scopes=['a"\r\nb'])

    response = await knock(endpoint(verify), bearer("reader"))
    assert (response.status_code, challenge_of(response)["scope"]) == (403, "read ab")


@pytest.mark.parametrize("value", [True, "reader", {"sub": "reader"}])
async def test_only_a_user_lets_a_caller_in(value):
    response = await knock(endpoint(lambda token: value), bearer("reader"))
    assert response.status_code == 503
    assert "must return a User" in response.text


@pytest.mark.parametrize("spelling", [str, repr, quote, lambda token: token[1:]])
async def test_a_verify_that_fails_gives_503_and_logs_no_token(spelling, caplog):
    def introspect(token):
        raise ConnectionError(spelling(token))

    forget_warnings(caplog)
    response = await knock(endpoint(introspect), bearer("a+\\swordfish=="))
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "www-authenticate" not in response.headers
    assert "ConnectionError" in caplog.text
    assert "in introspect" in caplog.text
    assert "swordfish" not in caplog.text + response.text


@pytest.mark.parametrize(
    ("verify", "token", "cause"),
    [
        (USERS.get, "unknown", "verify returned no User"),
        (USERS.get, "expired", "it has expired"),
        (USERS.get, "nobody", "it lacks the scope 'read'"),
        (USERS.__getitem__, "unknown", "verify raised KeyError"),
    ],
)
async def test_the_cause_of_many_refusals_is_logged_once(verify, token, cause, caplog):
    forget_warnings(caplog)
    for _ in range(3):
        await knock(endpoint(verify), bearer(token))
    (line,) = caplog.messages
    assert cause in line


@pytest.mark.parametrize(
    ("granted", "scopes"),
    [
        ("admin", "admin write owner read"),
        ("owner read", "owner read admin write"),
        ("write", "write read"),
        ("read", None),
    ],
)
async def test_a_scope_implies_narrower_ones(granted, scopes):
    implies = {"admin": ["write", "owner"], "owner": ["admin"], "write": ["read"]}
    auth = BearerAuth(lambda token: User("caller", granted), scopes=["read"], implies=implies)
    assert (await knock(guarded(auth), bearer("token"))).status_code == 200
    response = await knock(guarded(auth), bearer("token"), tool="erase")
    if scopes:
        assert text_of(response.json()["result"]) == f"caller {scopes}"
    else:
        assert response.status_code == 403


PROGRAM = """
import logging
from simple_mcp import BearerAuth, SimpleMCP, User

def verify(token):
    return {"good": User("caller"), "bad": None}[token.split("-")[0]]

def fail():
    raise OSError

logging.basicConfig(level=logging.DEBUG)
SimpleMCP(tools=[fail]).run("http", port=0, auth=BearerAuth(verify))
"""


async def test_no_token_reaches_the_log_of_a_running_server():
    with launch("-c", PROGRAM) as server:
        async with connect(server.url) as peer:
            for kind, status in {"good": 200, "bad": 401, "odd": 503}.items():
                response = await peer.post(call("fail"), bearer(f"{kind}-swordfish"))
                assert response.status_code == status
            response = await peer.http.post(f"{server.url}?access_token=good-swordfish")
            assert response.status_code == 401
    log = "".join(server.log)
    assert "OSError" in log
    assert "KeyError" in log
    assert "swordfish" not in log


@pytest.mark.parametrize(
    ("path", "suffix"), [("/a/mcp", "/a/mcp"), ("/mcp/", "/mcp/"), ("/", ""), ("", "")]
)
async def test_standalone_metadata_is_where_the_challenge_says(path, suffix):
    app = endpoint(resource=ORIGIN + path, path=path or "/")
    address = challenge_of(await knock(app, path=path))["resource_metadata"]
    assert address == ORIGIN + WELL_KNOWN + suffix
    async with browse(app) as http:
        assert (await http.get(address)).json() == {
            "resource": ORIGIN + path,
            "authorization_servers": [ISSUER],
            "scopes_supported": ["read"],
            "bearer_methods_supported": ["header"],
        }


@pytest.mark.parametrize("path", ["/a/mcp", "/a/mcp/"])
@pytest.mark.parametrize("nested", [False, True])
async def test_mounted_metadata_is_where_the_challenge_says(path, nested):
    transport, app = endpoint(resource=ORIGIN + path), FastAPI()
    host, place = (FastAPI(), "/mcp") if nested else (app, "/a/mcp")
    host.add_route(place, transport)
    host.mount(place, transport)
    if nested:
        app.mount("/a", host)
    address = challenge_of(await knock(app, path=path))["resource_metadata"]
    async with browse(app) as http:
        assert (await http.get(address)).json()["resource"] == ORIGIN + path
        # For a client that ignores the challenge, and goes to the standard place.
        app.add_route(WELL_KNOWN + path, transport)
        assert (await http.get(WELL_KNOWN + path)).json()["resource"] == ORIGIN + path


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"resource": "/mcp"}, ValueError),
        ({"resource": f"{ORIGIN}/mcp#part"}, ValueError),
        ({"authorization_servers": [ISSUER]}, ValueError),
        ({"resource": ORIGIN, "authorization_servers": ISSUER}, TypeError),
        ({"scopes": "read"}, TypeError),
        ({"implies": {"write": "read"}}, TypeError),
    ],
)
def test_a_mistake_shows_at_once(options, error):
    with pytest.raises(error):
        BearerAuth(USERS.get, **options)
