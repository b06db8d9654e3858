"""Tokens in the shapes that five common issuers give them, with the manual's settings for each."""

from dataclasses import dataclass, field

import pytest
from support.callers import bearer, challenge_of, forget_warnings, guarded, knock
from support.issuer import RESOURCE, running_issuer
from support.messages import text_of

from simple_mcp import BearerAuth

API = "11111111-2222-3333-4444-555555555555"
LOGOUT = {"events": {"http://schemas.openid.net/event/backchannel-logout": {}}, "sid": "s"}


@dataclass
class Shapes:
    """The claims of each token. Under `header` is its `typ`, where that is not `JWT`."""

    issuer: str
    audience: object
    # Access tokens that grant `read`, and ones that grant no scope.
    readers: list
    unscoped: list = field(default_factory=list)
    # Other kinds of token, at their worst: with an audience that fits.
    others: list = field(default_factory=list)


ISSUERS = {
    "Entra v1": Shapes(
        "https://sts.windows.net/tenant/",
        [f"api://{API}", API],
        readers=[
            {"aud": f"api://{API}", "ver": "1.0", "appid": "app", "scp": "read", "tid": "tenant"},
            {"aud": API, "ver": "1.0", "appid": "app", "scp": "read", "tid": "tenant"},
        ],
        unscoped=[{"aud": API, "ver": "1.0", "appid": "app", "roles": ["Reader"]}],
        others=[{"aud": API, "ver": "1.0", "nonce": "n", "unique_name": "caller"}],
    ),
    "Entra v2": Shapes(
        "https://login.microsoftonline.com/tenant/v2.0",
        API,
        readers=[{"aud": API, "ver": "2.0", "azp": "app", "azpacr": "0", "scp": "read"}],
        unscoped=[{"aud": API, "ver": "2.0", "azp": "app", "azpacr": "1", "roles": ["Reader"]}],
        others=[
            {"aud": API, "ver": "2.0", "nonce": "n", "c_hash": "h"},
            {"aud": API, "ver": "2.0", "preferred_username": "caller", "roles": ["Reader"]},
        ],
    ),
    "Okta": Shapes(
        "https://org.okta.com/oauth2/default",
        "api://default",
        readers=[
            {"header": typ, "aud": "api://default", "ver": 1, "cid": "app", "scp": ["read"]}
            for typ in (None, "application/okta-internal-at+jwt")
        ],
        others=[{"header": None, "aud": "api://default", "jti": "ID.1", "at_hash": "h"}],
    ),
    "Auth0": Shapes(
        "https://tenant.auth0.com/",
        None,
        readers=[
            {"aud": [RESOURCE, "https://tenant.auth0.com/userinfo"], "azp": "app", "scope": "read"},
            {"header": "at+jwt", "client_id": "app", "jti": "1", "scope": "read"},
        ],
        unscoped=[{"azp": "app", "gty": "client-credentials"}, {"header": "at+jwt"}],
        others=[{"nonce": "n", "sid": "s"}, LOGOUT],
    ),
    "Keycloak": Shapes(
        "https://login.example/realms/shop",
        None,
        readers=[
            {"aud": [RESOURCE, "account"], "typ": "Bearer", "azp": "app", "scope": "read"},
            {"typ": "Bearer", "azp": "app", "scope": "read", "nonce": "until version 25"},
        ],
        others=[
            {"typ": "ID", "azp": "app"},
            {"typ": "Refresh", "azp": "app", "scope": "read"},
            {"typ": "Offline", "azp": "app", "scope": "read"},
            {"typ": "Logout", **LOGOUT},
            {"header": "logout+jwt", "typ": "Logout", **LOGOUT},
        ],
    ),
    "Cognito": Shapes(
        "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_pool",
        [RESOURCE, "app"],
        readers=[
            {"header": None, "aud": aud, "token_use": "access", "client_id": "app", "scope": "read"}
            for aud in (None, RESOURCE)
        ],
        others=[{"header": None, "aud": "app", "token_use": "id", "cognito:username": "caller"}],
    ),
}


@pytest.fixture
async def issuer():
    async with running_issuer() as issuer:
        yield issuer


async def present(issuer, shapes, claims, **options):
    settings = issuer.options() | {"issuer": shapes.issuer, "audience": shapes.audience} | options
    claims = {"iss": shapes.issuer} | claims
    token = issuer.sign(headers={"kid": "first", "typ": claims.pop("header", "JWT")}, **claims)
    return await knock(guarded(BearerAuth.jwt(**settings)), bearer(token))


@pytest.mark.parametrize("shapes", ISSUERS.values(), ids=ISSUERS)
async def test_only_access_tokens_for_this_server_pass(issuer, shapes, caplog):
    for tokens, expected in [(shapes.readers, "caller read"), (shapes.unscoped, "caller")]:
        for claims in tokens:
            assert text_of((await present(issuer, shapes, claims)).json()["result"]) == expected
            assert (await present(issuer, shapes, claims | {"aud": "other"})).status_code == 401
    for claims in shapes.others:
        forget_warnings(caplog)
        assert (await present(issuer, shapes, claims)).status_code == 401
        assert caplog.messages == ["Refused a token: it is not an access token"]


@pytest.mark.parametrize("change", [{"client_id": "other"}, {"token_use": None}, {"aud": []}])
async def test_only_cognitos_client_id_stands_in_for_a_missing_audience(issuer, change):
    shapes = ISSUERS["Cognito"]
    assert (await present(issuer, shapes, shapes.readers[0] | change)).status_code == 401


async def test_entra_is_asked_for_a_scope_by_its_long_name_and_grants_the_short_one(issuer):
    shapes, long_name = ISSUERS["Entra v2"], f"{RESOURCE}/read"
    options = {"scopes": [long_name], "implies": {"read": [long_name]}}
    refused = await present(issuer, shapes, shapes.unscoped[0], **options)
    assert (refused.status_code, challenge_of(refused)["scope"]) == (403, long_name)
    assert (await present(issuer, shapes, shapes.readers[0], **options)).status_code == 200
