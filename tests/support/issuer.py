"""A small OAuth authorization server, which approves every request, and its signing keys."""

import base64
import contextlib
import hashlib
import secrets
import time
from functools import cache
from urllib.parse import parse_qsl, urlencode

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import RedirectResponse

from .servers import serve

RESOURCE = "https://mcp.example/mcp"


@cache
def private_key(name):
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


@cache
def signing_key(name):
    return jwt.PyJWK(jwt.algorithms.RSAAlgorithm.to_jwk(private_key(name), as_dict=True))


def public_jwk(name, **fields):
    numbers = jwt.algorithms.RSAAlgorithm.to_jwk(private_key(name).public_key(), as_dict=True)
    return {**numbers, "kid": name, **fields}


def base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Issuer:
    def __init__(self):
        self.url = None
        self.keys = [public_jwk("first")]
        self.fetches = 0
        self.fetch_headers = None
        self.down = False
        # The scopes of each token that it has granted.
        self.granted = []
        self._codes = {}
        self.app = FastAPI()
        self.app.get("/jwks")(self._jwks)
        self.app.get("/.well-known/oauth-authorization-server")(self._metadata)
        self.app.post("/register", status_code=201)(self._register)
        self.app.get("/authorize")(self._authorize)
        self.app.post("/token")(self._token)

    def options(self, resource=RESOURCE):
        """The arguments of `BearerAuth.jwt`."""
        return {"issuer": self.url, "resource": resource, "jwks_url": f"{self.url}/jwks"}

    def claims(self, **changes):
        """A claim that is changed to None is left out."""
        claims = {"iss": self.url, "aud": RESOURCE, "sub": "caller", "exp": int(time.time()) + 600}
        return {name: value for name, value in (claims | changes).items() if value is not None}

    def sign(self, key="first", headers=None, **changes):
        headers = {"kid": key} if headers is None else headers
        return jwt.encode(self.claims(**changes), signing_key(key), "RS256", headers)

    async def _jwks(self, request: Request):
        self.fetches += 1
        self.fetch_headers = request.headers
        if self.down:
            raise HTTPException(502)
        return {"keys": self.keys}

    async def _metadata(self):
        return {
            "issuer": self.url,
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register",
            "response_types_supported": ["code"],
            "token_endpoint_auth_methods_supported": ["none"],
            "code_challenge_methods_supported": ["S256"],
        }

    async def _register(self, request: Request):
        return await request.json() | {"client_id": "client"}

    async def _authorize(self, request: Request):
        asked, code = dict(request.query_params), secrets.token_hex()
        self._codes[code] = asked
        answer = urlencode({"code": code, "state": asked["state"], "iss": self.url})
        return RedirectResponse(f"{asked['redirect_uri']}?{answer}")

    async def _token(self, request: Request):
        form = dict(parse_qsl((await request.body()).decode()))
        asked = self._codes.pop(form["code"])
        proof = base64url(hashlib.sha256(form["code_verifier"].encode()).digest())
        assert proof == asked["code_challenge"]
        self.granted.append(set(asked["scope"].split()))
        token = self.sign(aud=form["resource"], scope=asked["scope"])
        return {"access_token": token, "token_type": "Bearer", "expires_in": 600}


@contextlib.asynccontextmanager
async def running_issuer():
    issuer = Issuer()
    async with serve(issuer.app) as issuer.url:
        yield issuer
