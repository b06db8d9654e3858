"""The one contract for scopes and streams: for each form of scope, by each way to a client."""

import asyncio
import itertools
import json

import pytest
from support.ledger import CHUNK, FORMS
from support.lines import soon
from support.messages import text_of
from support.ways import ABORTED, WAYS, way_to_ledger

HANDLERS = ["awaiting", "plain", "async_generator", "generator"]
# One chunk fits in any buffer. Thirty have begun to flow on any line.
SIZES = [1, 30]
OPENED = ["open outer", "open inner"]
_tags = itertools.count()


@pytest.fixture(params=itertools.product(WAYS, FORMS), ids="-".join)
async def way(request):
    async with way_to_ledger(*request.param) as way:
        way.form = request.param[1]
        yield way


class Run:
    def __init__(self, way, handler, as_resource=False, **plan):
        self._way, self._tag = way, str(next(_tags))
        params = {"uri": f"ledger://{handler}"} if as_resource else {"name": handler}
        params["_meta"] = {"plan": {"tag": self._tag, "chunks": 1, **plan}}
        method = "resources/read" if as_resource else "tools/call"
        self.task = asyncio.create_task(way.request(method, params))

    async def _call(self, tool, **arguments):
        params = {"name": tool, "arguments": {"tag": self._tag, **arguments}}
        return text_of((await soon(self._way.request("tools/call", params)))["result"])

    async def entries(self, until="close outer"):
        return json.loads(await self._call("entries", until=until))["result"]

    async def release(self):
        await self._call("release")

    async def text(self):
        result = (await soon(self.task))["result"]
        assert not result.get("isError"), text_of(result)[-200:]
        return text_of(result) if "content" in result else result["contents"][0]["text"]

    async def fails_with(self, cause):
        reply = await soon(self.task)
        if "result" in reply:
            assert reply["result"]["isError"] is True
            assert cause in reply["result"]["content"][-1]["text"]
        else:
            assert cause in reply["error"]["message"] or reply is ABORTED


def closed(inner, outer=None):
    return [f"close inner: {inner}", f"close outer: {outer or inner}"]


def every_shape():
    return itertools.product(HANDLERS, SIZES, [False, True])


async def test_scopes_are_open_to_the_last_chunk_and_close_innermost_first(way):
    for handler, size, as_resource in every_shape():
        run = Run(way, handler, as_resource, chunks=size)
        assert await run.text() == CHUNK * size
        assert await run.entries() == [*OPENED, "close source", *closed("ok")]


async def test_a_failed_commit_is_never_a_success(way):
    for handler, size, as_resource in every_shape():
        run = Run(way, handler, as_resource, chunks=size, **{"failing scope": "inner"})
        await run.fails_with("The commit failed")
        assert await run.entries() == [*OPENED, "close source", *closed("ok", "ToolError")]
        await Run(way, handler, as_resource, chunks=size, **{"failing scope": "outer"}).fails_with(
            "The commit failed"
        )


async def test_every_scope_sees_a_failure_and_none_suppresses_it(way):
    for (handler, size, as_resource), suppress in zip(every_shape(), itertools.cycle([0, 0, 1])):
        run = Run(way, handler, as_resource, chunks=size, ending="fail", suppress=suppress)
        await run.fails_with("The query failed")
        assert await run.entries() == [*OPENED, "close source", *closed("ToolError")]


async def test_a_cancellation_reaches_every_scope_once_the_thread_has_returned(way):
    for handler in HANDLERS:
        run = Run(way, handler, ending="hang")
        await run.entries("hang")
        run.task.cancel()
        if handler in ("awaiting", "async_generator"):
            assert (await run.entries())[-2:] == closed("CancelledError")
            continue
        assert await run.entries("hang") == [*OPENED, "hang"]
        await run.release()
        # A disconnect is seen a moment later, by when the released call may have succeeded.
        entries = await run.entries()
        assert entries[:4] == [*OPENED, "hang", "close source"]
        assert entries[4:] in (closed("CancelledError"), closed("ok"))


async def test_a_time_out_is_answered_at_once_and_its_scopes_wait_for_the_thread(way):
    shapes = [(handler, 1, resource) for handler in HANDLERS for resource in (False, True)]
    runs = [Run(way, f"timed_{name}", resource, ending="hang") for name, _, resource in shapes]
    for (handler, _, _), run in zip(shapes, runs, strict=True):
        await run.fails_with("(timeout=)")
        if handler in ("plain", "generator"):
            assert await run.entries("hang") == [*OPENED, "hang"]
            await run.release()
        assert (await run.entries())[-2:] == closed("Overtime")


async def test_a_time_out_ends_a_result_that_has_begun_to_flow(way):
    run = Run(way, "timed_async_generator", chunks=30, ending="hang")
    await run.fails_with("(timeout=)")
    assert (await run.entries())[-3:] == ["close source", *closed("Overtime")]
