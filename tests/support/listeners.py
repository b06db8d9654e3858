"""Listening and answering as each era's clients do, against nodes on the test's own loop."""

import asyncio
import contextlib

from simple_mcp import BearerAuth, HttpTransport, User

from .messages import MODERN, events_in
from .servers import serve

TOOLS = "notifications/tools/list_changed"
PROMPTS = "notifications/prompts/list_changed"
RESOURCES = "notifications/resources/list_changed"
UPDATED = "notifications/resources/updated"
LISTS = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}
FORMS = {"elicitation": {}}
# A token is its own subject.
BY_NAME = BearerAuth(User)


def bearer(subject):
    return {"Authorization": f"Bearer {subject}"}


def accept(value):
    return {"action": "accept", "content": {"value": value}}


def response_to(question, **outcome):
    return {"jsonrpc": "2.0", "id": question["id"], **outcome}


@contextlib.asynccontextmanager
async def nodes(*servers, **options):
    """Serve each over HTTP, and give their endpoints."""
    async with contextlib.AsyncExitStack() as stack:
        apps = [HttpTransport(server, path="/mcp", **options) for server in servers]
        addresses = [await stack.enter_async_context(serve(app)) for app in apps]
        yield [f"{address}/mcp" for address in addresses]


def at(peer, url):
    """The same client, as a balancer would send it to another node."""
    return type(peer)(peer.http, url, peer.version, peer.capabilities)


def listen_request(peer, *uris):
    wanted = LISTS | {"resourceSubscriptions": list(uris)}
    return peer.message("subscriptions/listen", {"notifications": wanted})


@contextlib.asynccontextmanager
async def listening(peer, *uris, headers=None):
    """The messages of a confirmed stream of all list changes, and updates of these URIs."""
    if peer.version == MODERN:
        async with peer.stream(listen_request(peer, *uris)) as response:
            messages = events_in(response)
            assert (await anext(messages))["method"] == "notifications/subscriptions/acknowledged"
            yield messages
        return
    for uri in uris:
        assert (await peer.request("resources/subscribe", {"uri": uri}))["result"] == {}
    async with peer.get(headers) as response:
        yield events_in(response.raise_for_status())


async def heard(messages, count=1):
    """The next notifications, each as its URI, its log data, or else its method."""
    summaries = []
    async with asyncio.timeout(20):
        for _ in range(count):
            message = await anext(messages)
            params = message.get("params", {})
            summaries.append(params.get("uri") or params.get("data") or message["method"])
    return summaries


async def rest_of(messages):
    async with asyncio.timeout(20):
        return [message async for message in messages]


async def eventually(check):
    """Poll for what no event announces."""
    async with asyncio.timeout(20):
        while not await check():
            await asyncio.sleep(0.02)
