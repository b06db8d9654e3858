"""An issuer of JWTs, with its keys served on loopback for as long as this run lasts."""

import json
import threading
import time
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from .processes import scratch

ISSUER = "https://issuer.example"
RESOURCE = "https://bench.example/mcp"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@cache
def _key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


@cache
def _signing_key():
    return jwt.PyJWK(jwt.algorithms.RSAAlgorithm.to_jwk(_key(), as_dict=True))


@cache
def jwt_options():
    """The arguments of `BearerAuth.jwt`."""
    public = jwt.algorithms.RSAAlgorithm.to_jwk(_key().public_key(), as_dict=True)
    (scratch() / "jwks").write_text(json.dumps({"keys": [public]}))
    keys = HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=scratch()))
    threading.Thread(target=keys.serve_forever, daemon=True).start()
    jwks_url = f"http://127.0.0.1:{keys.server_port}/jwks"
    return {"issuer": ISSUER, "resource": RESOURCE, "jwks_url": jwks_url}


def bearer(subject):
    expiry = time.time() + 3600
    claims = {"iss": ISSUER, "aud": RESOURCE, "sub": subject, "scope": "read", "exp": expiry}
    return {"Authorization": f"Bearer {jwt.encode(claims, _signing_key(), 'RS256')}"}
