"""The ceiling: a bare ASGI app, or a loop on stdin, that answers anything with a fixed echo."""

import os

REPLY = b'{"jsonrpc":"2.0","id":100000,"result":{"content":[{"type":"text","text":"hello"}]}}\n'
HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(REPLY))]


async def app(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": REPLY})


if __name__ == "__main__":
    while data := os.read(0, 65536):
        os.write(1, REPLY * data.count(b"\n"))
