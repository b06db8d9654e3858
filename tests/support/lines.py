"""One client for every transport, which checks all that it hears against the protocol's types."""

import asyncio
import contextlib
import itertools
import json
import os
import sys
from asyncio.subprocess import PIPE

from mcp_types import ErrorData
from mcp_types.methods import parse_server_notification, validate_server_result

from simple_mcp import Blob, HttpTransport, Text, Transport
from simple_mcp.codecs import resolve

from . import workbench
from .messages import MODERN, call, connect, headers_for, initialize, request
from .servers import serve

PATIENCE = 30
_ids = itertools.count(1000)


def command(transport, codec="", **limits):
    """Python's arguments for running the workbench."""
    return [workbench.__file__, transport, json.dumps(limits), codec]


def line_of(message):
    return json.dumps(message, ensure_ascii=False).encode() + b"\n"


def cancelled(request_id):
    params = {"requestId": request_id}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}


def with_progress(name, arguments=None, **options):
    return call(name, arguments, meta={"progressToken": "p"}, **options)


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, PATIENCE)


class Line:
    """A subclass supplies `send` and `receive`."""

    def __init__(self, version):
        self.version = version

    def message(self, method, params=None, **options):
        return request(method, params, **{"id": next(_ids), "version": self.version} | options)

    def tool_call(self, tool, meta=None, **arguments):
        return self.message("tools/call", {"name": tool, "arguments": arguments}, meta=meta)

    async def exchange(self, message):
        """The notifications ahead of the reply, and the reply. No other reply may come first."""
        await self.send(message)
        heard = []
        while "method" in (reply := await self.receive()):
            parse_server_notification(reply["method"], self.version, reply.get("params"))
            heard.append(reply)
        self.check(message, reply)
        return heard, reply

    def check(self, message, reply):
        assert reply["id"] == message["id"]
        assert reply["jsonrpc"] == "2.0"
        if "error" in reply:
            assert reply.keys() == {"jsonrpc", "id", "error"}
            ErrorData.model_validate(reply["error"], strict=True)
        else:
            assert reply.keys() == {"jsonrpc", "id", "result"}
            validate_server_result(message["method"], self.version, reply["result"])

    async def request(self, method, params=None):
        return (await self.exchange(self.message(method, params)))[1]

    async def call(self, tool, **arguments):
        return (await self.exchange(self.tool_call(tool, **arguments)))[1]["result"]

    async def cancel(self, message):
        await self.send(cancelled(message["id"]))

    async def greet(self):
        if self.version != MODERN:
            await self.exchange(initialize(self.version))
            await self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})


class StreamLine(Line):
    def __init__(self, version, server):
        super().__init__(version)
        self._requests = asyncio.Queue()
        self.replies = Transport(server).stream(self._sent())

    async def _sent(self):
        while True:
            yield await self._requests.get()

    async def send(self, message):
        await self._requests.put(message)

    async def receive(self):
        reply = await soon(anext(self.replies))
        assert _is_plain(reply)
        return await resolve(reply)


def _is_plain(value):
    if type(value) in (dict, list):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return isinstance(value, (str, int, float, type(None), Text, Blob))


class StdioLine(Line):
    def __init__(self, version, process):
        super().__init__(version)
        self.process = process

    async def send(self, message):
        self.process.stdin.write(message if isinstance(message, bytes) else line_of(message))

    async def raw_line(self):
        return await soon(self.process.stdout.readline())

    async def receive(self):
        return json.loads(await self.raw_line())

    async def ending(self):
        """The exit code, the rest of stdout, and stderr."""
        rest, log = await soon(
            asyncio.gather(self.process.stdout.read(), self.process.stderr.read())
        )
        return await soon(self.process.wait()), rest, log.decode().replace(os.linesep, "\n")


class HttpLine(Line):
    def __init__(self, peer):
        super().__init__(peer.version)
        self._peer = peer
        self._heard = asyncio.Queue()
        self.posts = {}

    async def send(self, message):
        self.posts[asyncio.create_task(self._post(message))] = message

    async def _post(self, message):
        http, url = self._peer.http, self._peer.url
        is_request = isinstance(message, dict) and isinstance(message.get("params"), dict)
        headers = {"MCP-Protocol-Version": self.version} | headers_for(
            message if is_request else {}
        )
        async with http.stream("POST", url, json=message, headers=headers) as response:
            if response.headers.get("content-type") == "text/event-stream":
                async for line in response.aiter_lines():
                    if line.startswith("data: "):
                        self._heard.put_nowait(json.loads(line.removeprefix("data: ")))
            elif await response.aread():
                self._heard.put_nowait(response.json())

    async def receive(self):
        return await soon(self._heard.get())

    async def cancel(self, message):
        if self.version == MODERN:
            next(post for post, sent in self.posts.items() if sent is message).cancel()
        else:
            await super().cancel(message)


@contextlib.asynccontextmanager
async def stream_line(version=MODERN, **limits):
    line = StreamLine(version, workbench.build(**limits))
    async with contextlib.aclosing(line.replies):
        await line.greet()
        yield line


@contextlib.asynccontextmanager
async def python_line(*arguments, version=MODERN, env=None):
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=2**24, env=env
    )
    try:
        line = StdioLine(version, process)
        await line.greet()
        yield line
    finally:
        process.stdin.close()
        if process.returncode is None:
            try:
                await asyncio.wait_for(process.communicate(), 5)
            except TimeoutError:
                process.kill()
                await process.communicate()


def stdio_line(version=MODERN, *, env=None, codec="", **limits):
    return python_line(*command("stdio", codec, **limits), version=version, env=env)


@contextlib.asynccontextmanager
async def http_peer(version=MODERN, **limits):
    """A client of a workbench on this loop, whose server is at hand as `peer.server`."""
    server = workbench.build(**limits)
    app = HttpTransport(server, codecs=list(workbench.CODECS.values()))
    async with serve(app) as url, connect(url, version) as peer:
        peer.server, peer.marks = server, server.marks
        yield peer


@contextlib.asynccontextmanager
async def http_line(version=MODERN, **limits):
    async with http_peer(version, **limits) as peer:
        line = HttpLine(peer)
        yield line
        for post in line.posts:
            post.cancel()
        await asyncio.gather(*line.posts, return_exceptions=True)


LINES = {"stream": stream_line, "stdio": stdio_line, "http": http_line}
