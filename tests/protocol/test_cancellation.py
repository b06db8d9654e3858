"""Cancelling a call: only the sender's own, on whichever node runs it."""

import asyncio
import contextlib
import threading

import pytest
from support.listeners import FORMS, at, nodes, rest_of
from support.messages import ERAS, HANDSHAKE, call, connect, events_in, request, text_of

from simple_mcp import Context, SimpleMCP, Transport


def cancel(request_id):
    params = {"requestId": request_id}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}


class Waiting:
    """A tool that waits to be released, and tells who started and who was cancelled."""

    def __init__(self):
        self.started, self.cancelled = asyncio.Queue(), asyncio.Queue()
        self.release = asyncio.Event()

    async def wait(self, who: str):
        self.started.put_nowait(who)
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled.put_nowait(who)
            raise
        return who

    async def begin(self, peer, who):
        task = asyncio.create_task(peer.post(call("wait", {"who": who}, version=peer.version)))
        assert await self.started.get() == who
        return task

    async def cancel_through(self, peer):
        """A node joins the channel in the background, so an early cancellation can be lost."""
        async with asyncio.timeout(20):
            while self.cancelled.empty():
                assert (await peer.post(cancel(1))).status_code == 202
        return self.cancelled.get_nowait()


@pytest.mark.parametrize("node", [0, 1], ids=["same node", "another node"])
async def test_only_the_senders_own_call_stops(redis, node):
    tool = Waiting()
    async with (
        nodes(*(SimpleMCP(tools=[tool.wait], bus=redis.url) for _ in range(2))) as urls,
        connect(urls[0], HANDSHAKE) as alice,
        connect(urls[0], HANDSHAKE) as bob,
        connect(urls[0]) as modern,
    ):
        peers = {"alice": alice, "bob": bob, "modern": modern}
        hers, *others = [await tool.begin(peer, who) for who, peer in peers.items()]
        await at(modern, urls[node]).post(cancel(1))
        for other_id in ("1", True, None, [1], 2):
            assert (await at(bob, urls[node]).post(cancel(other_id))).status_code == 202
        assert await tool.cancel_through(at(alice, urls[node])) == "alice"
        assert (await hers).content == b""
        tool.release.set()
        assert [text_of((await one).json()["result"]) for one in others] == ["bob", "modern"]


async def test_cancellations_work_again_once_redis_is_back(redis):
    tool = Waiting()
    async with (
        nodes(*(SimpleMCP(tools=[tool.wait], bus=redis.url) for _ in range(2))) as urls,
        connect(urls[0], HANDSHAKE) as peer,
    ):
        calling = await tool.begin(peer, "alice")
        await asyncio.to_thread(lambda: (redis.stop(), redis.start()))
        assert await tool.cancel_through(at(peer, urls[1])) == "alice"
        await calling


async def test_a_cancelled_question_is_withdrawn_and_ends_its_stream():
    async def asks(ctx: Context):
        await ctx.elicit("Sure?")

    async with (
        nodes(SimpleMCP(tools=[asks])) as [url],
        connect(url, HANDSHAKE, capabilities=FORMS) as peer,
        peer.stream(call("asks", version=HANDSHAKE)) as response,
    ):
        messages = events_in(response)
        question = await anext(messages)
        await peer.post(cancel(1))
        [withdrawal] = await rest_of(messages)
    assert withdrawal["method"] == "notifications/cancelled"
    assert withdrawal["params"]["requestId"] == question["id"]


@pytest.mark.parametrize("era", ERAS)
async def test_on_a_connection_a_plain_function_learns_of_it_at_its_next_wait(era):
    started, stopped = threading.Event(), threading.Event()

    def work(ctx: Context):
        try:
            while True:
                started.set()
                with contextlib.suppress(Exception):
                    ctx.wait(asyncio.sleep(0.001))
        finally:
            stopped.set()

    async def requests():
        yield call("work", version=era)
        await asyncio.to_thread(started.wait, 20)
        yield cancel(1)

    assert [reply async for reply in Transport(SimpleMCP(tools=[work])).stream(requests())] == []
    assert await asyncio.to_thread(stopped.wait, 20)


async def test_a_listen_stream_that_its_client_cancels_gets_no_last_word():
    acknowledged, replies = asyncio.Event(), []

    async def requests():
        yield request("subscriptions/listen", {"notifications": {}})
        await acknowledged.wait()
        yield cancel(1)

    async for reply in Transport(SimpleMCP()).stream(requests()):
        replies.append(reply.get("method"))
        acknowledged.set()
    assert replies == ["notifications/subscriptions/acknowledged"]
