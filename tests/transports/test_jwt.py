"""`BearerAuth.jwt`: which tokens pass, and how the issuer's keys are cached and rotated."""

import asyncio
import hmac
import json
import logging
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi.responses import RedirectResponse
from support.callers import bearer, challenge_of, forget_warnings, guarded, knock
from support.issuer import RESOURCE, base64url, private_key, public_jwk, running_issuer
from support.messages import text_of

from simple_mcp import BearerAuth


@pytest.fixture
async def issuer():
    async with running_issuer() as issuer:
        yield issuer


@pytest.fixture
def app(issuer):
    return guarded(BearerAuth.jwt(**issuer.options()))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The clock of the key cache, which stands still unless a test moves it."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("simple_mcp.transports.tokens.time", clock)
    return clock


async def status(app, token):
    return (await knock(app, bearer(token))).status_code


def by_hand(issuer, secret=None, **header):
    """A token that a JWT library would refuse to make."""
    header = {"alg": "HS256", "kid": "first"} | header
    signed = ".".join(base64url(json.dumps(part).encode()) for part in (header, issuer.claims()))
    return f"{signed}.{base64url(hmac.digest(secret, signed.encode(), 'sha256')) if secret else ''}"


def public_pem():
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return private_key("first").public_key().public_bytes(serialization.Encoding.PEM, form)


def altered(issuer):
    head, _, signature = issuer.sign().split(".")
    return ".".join([head, issuer.sign(sub="other").split(".")[1], signature])


BAD_TOKENS = {
    "expired": lambda issuer: issuer.sign(exp=int(time.time()) - 3600),
    "just expired": lambda issuer: issuer.sign(exp=int(time.time()) - 1),
    "no expiry": lambda issuer: issuer.sign(exp=None),
    "not yet valid": lambda issuer: issuer.sign(nbf=int(time.time()) + 3600),
    "wrong audience": lambda issuer: issuer.sign(aud=RESOURCE + "/other"),
    "part of the audience": lambda issuer: issuer.sign(aud="https://mcp.example"),
    "no audience": lambda issuer: issuer.sign(aud=None),
    "wrong issuer": lambda issuer: issuer.sign(iss=issuer.url[:-1]),
    "no issuer": lambda issuer: issuer.sign(iss=None),
    "no subject": lambda issuer: issuer.sign(sub=None),
    "empty subject": lambda issuer: issuer.sign(sub=""),
    "odd scope": lambda issuer: issuer.sign(scope=7),
    "wrong key": lambda issuer: issuer.sign("second", {"kid": "first"}),
    "unknown key": lambda issuer: issuer.sign("second"),
    "its own key": lambda issuer: issuer.sign("second", {"jwk": public_jwk("second")}),
    "altered": altered,
    "alg none": lambda issuer: by_hand(issuer, alg="none"),
    "HMAC with the public key": lambda issuer: by_hand(issuer, public_pem()),
    "odd key id": lambda issuer: by_hand(issuer, kid=["first"]),
    "deep header": lambda issuer: base64url(b"[" * 5000) + ".e30.",
    "audience in an object": lambda issuer: issuer.sign(aud={RESOURCE: RESOURCE}),
    "logout token": lambda issuer: issuer.sign(headers={"typ": "application/Logout+JWT"}),
    "attestation": lambda issuer: issuer.sign(headers={"typ": "eat+jwt"}, scope="read"),
    "unknown extension": lambda issuer: issuer.sign(headers={"crit": ["new"], "new": 1}),
    "no JWT": lambda issuer: "opaque-token",
}


async def test_bad_tokens_get_401_and_reach_no_log(issuer, app, caplog):
    caplog.set_level(logging.DEBUG)
    assert await status(app, issuer.sign()) == 200
    for case, make in BAD_TOKENS.items():
        token = make(issuer)
        response = await knock(app, bearer(token))
        assert response.status_code == 401, case
        assert challenge_of(response) == {
            "error": "invalid_token",
            "resource_metadata": "https://mcp.example/.well-known/oauth-protected-resource/mcp",
        }
        assert token not in caplog.text + response.text


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("expired", "ExpiredSignatureError"),
        ("just expired", "it has expired"),
        ("no expiry", "it has no 'exp' claim"),
        ("wrong audience", f"its audience is '{RESOURCE}/other', not one of ['{RESOURCE}']"),
        ("wrong issuer", "its issuer is 'http://127.0.0.1:"),
        ("wrong key", "InvalidSignatureError"),
        ("unknown key", "its key is not among those at jwks_url"),
        ("logout token", "it is not an access token"),
        ("no JWT", "DecodeError"),
    ],
)
async def test_the_log_alone_has_the_cause_and_only_once(issuer, app, caplog, case, cause):
    forget_warnings(caplog)
    for _ in range(3):
        response = await knock(app, bearer(BAD_TOKENS[case](issuer)))
        assert response.json()["error"]["message"] == "The token is invalid or has expired"
    (line,) = caplog.messages
    assert cause in line


async def test_no_text_of_a_stranger_reaches_the_log(issuer, app, caplog):
    for token in [
        by_hand(issuer, kid="swordfish"),
        by_hand(issuer, alg="swordfish"),
        by_hand(issuer, crit=["swordfish"]),
        issuer.sign("second", {"kid": "first"}, aud="swordfish", iss="swordfish"),
    ]:
        forget_warnings(caplog)
        assert await status(app, token) == 401
        assert "Refused a token" in caplog.text
        assert "swordfish" not in caplog.text


async def test_a_signed_claim_stays_short_text_in_the_log(issuer, app, caplog):
    forget_warnings(caplog)
    assert await status(app, issuer.sign(aud="%s\n" * 1000)) == 401
    (line,) = caplog.messages
    assert "\n" not in line
    assert len(line) < 300


@pytest.mark.parametrize("audience", ["api://shop", ["api://till", "api://shop"]])
async def test_audience_takes_the_place_of_the_resource(issuer, audience):
    app = guarded(BearerAuth.jwt(**issuer.options(), audience=audience))
    assert await status(app, issuer.sign(aud="api://shop")) == 200
    for other in (RESOURCE, "api://", "api://shop/", None):
        assert await status(app, issuer.sign(aud=other)) == 401


@pytest.mark.parametrize("audience", ["", [], ["api://shop", None]])
def test_an_empty_audience_is_a_mistake(issuer, audience):
    with pytest.raises(ValueError, match="audience"):
        BearerAuth.jwt(**issuer.options(), audience=audience)


async def test_keys_are_fetched_in_our_own_name(issuer, app):
    assert await status(app, issuer.sign()) == 200
    assert issuer.fetch_headers["user-agent"] == "simple-mcp"
    assert "application/json" in issuer.fetch_headers["accept"]


async def test_good_tokens_become_users(issuer, app):
    for token, expected in [
        (issuer.sign(scope="read write"), "caller read write"),
        (issuer.sign(scp=["read"], sub="other"), "other read"),
        (issuer.sign(aud=["https://other.example", RESOURCE]), "caller"),
        (issuer.sign(iat=int(time.time()) + 10), "caller"),
        (issuer.sign(headers={}), "caller"),
        (issuer.sign(headers={"typ": "application/AT+JWT"}, nonce="n"), "caller"),
        (issuer.sign(scope="read", events=["a claim of the issuer's own"]), "caller read"),
    ] * 2:
        assert text_of((await knock(app, bearer(token))).json()["result"]) == expected
    assert issuer.fetches == 1


async def test_a_missing_scope_gets_403(issuer, app):
    response = await knock(app, bearer(issuer.sign(scope="read overwrite")), tool="erase")
    assert (response.status_code, challenge_of(response)["scope"]) == (403, "write")


async def test_a_token_that_passed_before_still_expires(issuer, app, monkeypatch):
    token, later = issuer.sign(), time.time() + 601
    assert await status(app, token) == 200
    monkeypatch.setattr(time, "time", lambda: later)
    assert await status(app, token) == 401


async def test_more_callers_than_are_remembered(issuer, app, monkeypatch):
    monkeypatch.setattr("simple_mcp.transports.tokens.REMEMBERED_TOKENS", 2)
    for subject in "abcabc":
        response = await knock(app, bearer(issuer.sign(sub=subject)))
        assert text_of(response.json()["result"]) == subject


async def test_only_usable_signing_keys_count(issuer, app):
    curve, secret = ec.generate_private_key(ec.SECP256R1()), b"published for all to see, at length"
    issuer.keys += [
        None,
        {"kty": "future"},
        public_jwk("second", kid="broken", e="AA"),
        public_jwk("second", kid="none", alg="none"),
        public_jwk("second", use="enc"),
        {"kty": "oct", "kid": "shared", "k": base64url(secret)},
        jwt.algorithms.ECAlgorithm.to_jwk(curve.public_key(), as_dict=True) | {"kid": "curve"},
    ]
    assert await status(app, issuer.sign()) == 200
    signer = jwt.PyJWK(jwt.algorithms.ECAlgorithm.to_jwk(curve, as_dict=True))
    assert await status(app, jwt.encode(issuer.claims(), signer, "ES256", {"kid": "curve"})) == 200
    assert await status(app, issuer.sign("second")) == 401
    assert await status(app, by_hand(issuer, secret, kid="shared")) == 401
    assert await status(app, by_hand(issuer, alg="none", kid="none")) == 401


async def test_a_rotated_key_is_picked_up_at_once(issuer, app):
    old = issuer.sign()
    assert await status(app, old) == 200
    issuer.keys = [public_jwk("second")]
    assert await status(app, issuer.sign("second")) == 200
    assert await status(app, old) == 401


async def test_a_withdrawn_key_stops_working_though_no_new_one_is_seen(issuer, app, clock):
    token = issuer.sign()
    assert await status(app, token) == 200
    issuer.keys = []
    clock.now += 301
    async with asyncio.timeout(30):
        while await status(app, token) == 200:  # The fetch runs in the background.
            await asyncio.sleep(0)
    assert await status(app, token) == 401


async def test_a_thousand_unknown_key_ids_cause_one_fetch(issuer, app, clock):
    statuses = Counter()
    for wave in range(10):
        tokens = [by_hand(issuer, alg="RS256", kid=f"{wave}-{number}") for number in range(100)]
        statuses.update(await asyncio.gather(*(status(app, token) for token in tokens)))
    assert (statuses, issuer.fetches) == ({401: 1000}, 1)
    assert await status(app, issuer.sign()) == 200
    issuer.keys.append(public_jwk("second"))
    clock.now += 6
    assert await status(app, issuer.sign("second")) == 200
    assert issuer.fetches == 2


async def test_in_an_outage_cached_keys_work_and_other_tokens_get_503(issuer, app, clock, caplog):
    assert await status(app, issuer.sign()) == 200
    issuer.down, rotated = True, issuer.sign("second")
    clock.now += 301
    for subject in "abc":
        assert await status(app, issuer.sign(sub=subject)) == 200
        assert await status(app, issuer.sign("second", {"kid": "first"})) == 401
        response = await knock(app, bearer(rotated))
        assert response.status_code == 503
        assert "www-authenticate" not in response.headers
    assert issuer.fetches == 2
    assert "could not be fetched" in caplog.text
    assert rotated not in caplog.text
    issuer.down, issuer.keys = False, [public_jwk("second")]
    clock.now += 6
    assert await status(app, rotated) == 200


async def test_an_issuer_that_was_never_reached_gives_503():
    async with running_issuer() as issuer:
        app = guarded(BearerAuth.jwt(**issuer.options()))
    assert await status(app, issuer.sign()) == 503
    assert await status(app, "opaque-token") == 401


async def test_keys_are_not_fetched_through_a_redirect(issuer, caplog):
    """It could lead away from https."""
    issuer.app.get("/moved")(lambda: RedirectResponse("/jwks"))
    app = guarded(BearerAuth.jwt(**issuer.options() | {"jwks_url": f"{issuer.url}/moved"}))
    assert (await status(app, issuer.sign()), issuer.fetches) == (503, 0)
    assert "307" in caplog.text


def test_keys_are_fetched_over_https_only():
    with pytest.raises(ValueError, match="https"):
        BearerAuth.jwt(issuer="a", resource=RESOURCE, jwks_url="http://login.example/jwks")


def test_the_missing_extra_is_named():
    program = """
import sys
sys.modules["jwt"] = None
from simple_mcp import BearerAuth
BearerAuth.jwt(issuer="", resource="", jwks_url="")
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs the `jwt` extra" in finished.stderr
