"""Async clients for mixed traffic, with one shape over HTTP and stdio."""

import asyncio
import copy
import itertools
import os
import re
import time
from collections import deque
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from tests.support import messages
from tests.support.messages import HANDSHAKE, MODERN

from .drivers.stdio import line_of
from .processes import OURS, Failure, launch
from .workloads import ACCEPT, brief, decode

CAPABILITIES = {"elicitation": {"form": {}}}
TOOL_CHANGES = {"notifications": {"toolsListChanged": True}}
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class Refusal(Failure):
    """The server would not serve a request, and said so after `seconds`."""

    def __init__(self, cause, seconds=0):
        super().__init__(cause)
        self.seconds = seconds


def expect(found, wanted):
    if found != wanted:
        raise Failure(f"Expected {brief(wanted)}, but got {brief(found)}")


def result_of(reply, seconds=0):
    if "error" in reply:
        raise Refusal(reply["error"]["message"], seconds)
    if reply["result"].get("isError"):
        raise Refusal(reply["result"]["content"][-1]["text"], seconds)
    return reply["result"]


async def repeat(count, action, at_once=32):
    """Run `action(number)` for each number. The first failure is raised once all have run."""
    numbers, failures = iter(range(count)), []

    async def work():
        for number in numbers:
            try:
                await action(number)
            except Refusal as refusal:
                failures[1:] = [refusal]

    await asyncio.gather(*(work() for _ in range(at_once)))
    if failures:
        raise failures[0]


class Client:
    """A subclass supplies `exchange(message)`, which gives the notifications and then the reply."""

    def __init__(self, server):
        self.server = server
        self._ids = itertools.count(1)

    def message(self, method, params=None, **options):
        options |= {"id": next(self._ids), "capabilities": CAPABILITIES}
        return messages.request(method, params, **options)

    def tool_call(self, tool, arguments=None, **options):
        return self.message("tools/call", {"name": tool, "arguments": arguments or {}}, **options)

    async def result(self, message, **options):
        start = time.perf_counter()
        received = await self.exchange(message, **options)
        expect(received[-1].get("id", message["id"]), message["id"])
        return result_of(received[-1], time.perf_counter() - start)

    async def call(self, tool, version=MODERN, **arguments):
        """The text of a tool's result."""
        result = await self.result(self.tool_call(tool, arguments, version=version))
        return messages.text_of(result)

    async def initialize(self):
        """From here on, a message of the handshake era belongs to one session."""
        await self.result(messages.initialize(HANDSHAKE, CAPABILITIES, id=next(self._ids)))


class HttpClient(Client):
    def __init__(self, server, http):
        super().__init__(server)
        self.http = http
        self.session = {}

    def on(self, http):
        """The same client, with another pool of connections."""
        twin = copy.copy(self)
        twin.http = http
        return twin

    def post(self, message, headers=None):
        standard = messages.headers_for(message)
        if "Mcp-Method" not in standard and message["method"] != "initialize":
            standard |= self.session
        body = msgspec.json.encode(message)
        return self.post_raw(body, standard | (headers or {}))

    def post_raw(self, body, headers=None):
        headers = headers or {"Content-Type": "application/json"}
        return self.http.post(self.server.url, data=body, headers=headers)

    async def exchange(self, message, headers=None):
        async with self.post(message, headers) as response:
            if message["method"] == "initialize":
                self.session = {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}
            return decode(await response.read())

    async def refuse(self, body):
        """The reply to a body that is no request."""
        async with self.post_raw(body) as response:
            expect(response.status, 400)
            return await response.json()

    async def listen(self, params):
        """The open response, once the server has acknowledged it."""
        response = await self.post(self.message("subscriptions/listen", params))
        first = await next_message(response)
        if first.get("method") != ACKNOWLEDGED:
            result_of(first)
            raise Failure(f"No acknowledgment: {brief(first)}")
        return response


async def next_message(response):
    async for line in response.content:
        if found := decode(line):
            return found[0]
    raise Failure("The stream ended with no message")


class StdioClient(Client, asyncio.Protocol):
    """It accepts every question, after `answer_delay`."""

    answer_delay = 0

    def __init__(self, server, writer):
        super().__init__(server)
        self.writer = writer
        self._loop = asyncio.get_running_loop()
        self._pieces = []
        self._waiting = {}
        self._nameless = deque()
        self._abandoned = set()
        self._fault = None

    def connection_made(self, transport):
        self.reader = transport

    def connection_lost(self, error):
        self._fail(Failure("The server closed its output"))

    def _fail(self, fault):
        self._fault = self._fault or fault
        for future in [*self._nameless, *(future for future, _ in self._waiting.values())]:
            if not future.done():
                future.set_exception(self._fault)

    def data_received(self, data):
        *ended, rest = data.split(b"\n")
        for piece in ended:
            line, self._pieces = b"".join([*self._pieces, piece]), []
            try:
                self._route(msgspec.json.decode(line))
            except (msgspec.DecodeError, LookupError):
                # Only a cancelled request may leave a cut-off line, or a reply that nobody awaits.
                owner = re.search(rb'(?:"id"|subscriptionId"):(\d+)', line[:200])
                if not owner or int(owner[1]) not in self._abandoned:
                    self._fail(Failure(f"A stray line: {line[:200]!r}"))
        self._pieces.append(rest)

    def _route(self, message):
        method, params = message.get("method"), message.get("params", {})
        if method == "elicitation/create":
            answer = {"jsonrpc": "2.0", "id": message["id"], "result": ACCEPT}
            self._loop.call_later(self.answer_delay, self.writer.write, line_of(answer))
        elif method == "notifications/progress":
            self._waiting[params["progressToken"]][1].append(message)
        elif method == ACKNOWLEDGED:
            self._settle(params["_meta"][messages.PREFIX + "subscriptionId"], message)
        elif not method and "id" in message:
            self._settle(message["id"], message)
        elif not method:
            self._nameless.popleft().set_result(message)

    def _settle(self, request_id, message):
        future, received = self._waiting.pop(request_id)
        if not future.done():
            future.set_result([*received, message])

    def send(self, message):
        if self._fault:
            raise self._fault
        future = self._loop.create_future()
        self._waiting[message["id"]] = future, []
        self.writer.write(line_of(message))
        return future

    async def exchange(self, message):
        return await self.send(message)

    async def refuse(self, body):
        """The reply to a line that is no request, and has no id."""
        self._nameless.append(future := self._loop.create_future())
        self.writer.write(body + b"\n")
        return await future

    async def listen(self, params):
        """Its request id, once the server has acknowledged it."""
        message = self.message("subscriptions/listen", params)
        start = time.perf_counter()
        [first] = await self.exchange(message)
        if first.get("method") != ACKNOWLEDGED:
            result_of(first, time.perf_counter() - start)
            raise Failure(f"No acknowledgment: {brief(first)}")
        return message["id"]

    def cancel(self, request_id):
        self._abandoned.add(request_id)
        self._waiting.pop(request_id, None)
        cancellation = {"method": "notifications/cancelled", "params": {"requestId": request_id}}
        self.writer.write(line_of({"jsonrpc": "2.0", **cancellation}))


@asynccontextmanager
async def connect(interface, setup):
    """Start simple-mcp, and give a client of it."""
    with launch(OURS, interface, setup) as server:
        if interface == "http":
            connector, forever = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
            async with aiohttp.ClientSession(connector=connector, timeout=forever) as http:
                yield HttpClient(server, http)
            return
        loop, process = asyncio.get_running_loop(), server.process
        # The loop closes what it is given, so it gets copies.
        with process.stdin, process.stdout:
            requests = os.fdopen(os.dup(process.stdin.fileno()), "wb", 0)
            replies = os.fdopen(os.dup(process.stdout.fileno()), "rb", 0)
        writer, _ = await loop.connect_write_pipe(asyncio.Protocol, requests)
        reader, client = await loop.connect_read_pipe(lambda: StdioClient(server, writer), replies)
        try:
            yield client
        finally:
            writer.abort()
            reader.close()
