"""`BearerAuth.jwt` against a real OAuth server, npm's `oidc-provider`."""

import re
import subprocess
from types import SimpleNamespace

import httpx
import pytest
from support.callers import bearer, forget_warnings, guarded, knock
from support.issuer import RESOURCE
from support.messages import text_of
from support.programs import NODE_PROJECT, node_environment

from simple_mcp import BearerAuth

PROJECT = NODE_PROJECT / "issuer"


@pytest.fixture(scope="module")
def provider():
    command = ["node", PROJECT / "issuer.js", "shop", RESOURCE]
    environment = node_environment(PROJECT)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = map(str.strip, process.stdout)
            yield SimpleNamespace(url=next(lines), logout_tokens=lines)
        finally:
            process.terminate()


@pytest.fixture
def browser(provider):
    with httpx.Client(base_url=provider.url, follow_redirects=True, trust_env=False) as browser:
        yield browser


def endpoint(provider, **options):
    keys = f"{provider.url}/jwks"
    return guarded(BearerAuth.jwt(issuer=provider.url, resource=RESOURCE, jwks_url=keys, **options))


def submit(browser, page, **fields):
    hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
    return browser.post(re.search(r'action="([^"]*)"', page.text)[1], data=hidden | fields)


def grant(browser, client, **form):
    form |= {"client_id": client, "client_secret": "secret"}
    return browser.post("/token", data=form).raise_for_status().json()


def sign_in(browser, client, **asked):
    asked |= {"client_id": client, "response_type": "code", "resource": RESOURCE}
    consent = submit(browser, browser.get("/auth", params=asked), login="owner", password="any")
    code = submit(browser, consent).url.params["code"]
    return grant(browser, client, grant_type="authorization_code", code=code, resource=RESOURCE)


async def test_a_users_access_token_is_accepted(provider, browser):
    headers = bearer(sign_in(browser, "shop", scope="openid admin")["access_token"])
    assert text_of((await knock(endpoint(provider), headers)).json()["result"]) == "owner admin"
    assert (await knock(endpoint(provider), headers, tool="erase")).status_code == 403
    app = endpoint(provider, implies={"admin": ["write"]})
    assert (await knock(app, headers, tool="erase")).status_code == 200


@pytest.mark.parametrize(("resource", "status"), [(RESOURCE, 200), ("https://other.example", 401)])
async def test_a_services_token_is_good_for_one_resource(provider, browser, resource, status):
    tokens = grant(browser, "shop", grant_type="client_credentials", resource=resource)
    assert (await knock(endpoint(provider), bearer(tokens["access_token"]))).status_code == status


@pytest.mark.parametrize(("client", "asked"), [("shop", {}), (RESOURCE, {"nonce": "once"})])
async def test_id_and_logout_tokens_are_refused_though_their_audience_fits(
    provider, browser, client, asked, caplog
):
    app = endpoint(provider, audience=[RESOURCE, client])
    tokens = sign_in(browser, client, scope="openid read", **asked)
    submit(browser, browser.get("/session/end"), logout="yes")
    for token in (tokens["id_token"], next(provider.logout_tokens)):
        forget_warnings(caplog)
        assert (await knock(app, bearer(token))).status_code == 401
        assert caplog.messages == ["Refused a token: it is not an access token"]
    assert (await knock(app, bearer(tokens["access_token"]))).status_code == 200
