"""Streams in results: every kind of source, in every place, closed exactly once."""

import asyncio
import base64
import gzip
import io
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import pydantic
import pytest
from support.messages import call, text_of
from support.tools import INTERNAL, client_for, error_of, result_of, returning

from simple_mcp import Blob, Image, MCPError, SimpleMCP, Text, ToolError, ToolResult, Transport
from simple_mcp.testing import Client

CONTENT = 'a "quoted"\\ line\n😀é\u2028' * 20_000
DATA = CONTENT.encode()
# Beyond this, a result on a shared line has begun to flow.
LARGE = "a" * 1_500_000


def pieces(content):
    return [content[start : start + 65_537] for start in range(0, len(content), 65_537)]


async def later(chunks):
    for chunk in chunks:
        yield chunk


def stream_reader(path):
    reader = asyncio.StreamReader()
    reader.feed_data(DATA)
    reader.feed_eof()
    return reader


def reused_buffer(path):
    buffer = bytearray()
    for piece in pieces(DATA):
        buffer[:] = piece
        yield buffer


def spooled_text(path):
    file = tempfile.SpooledTemporaryFile(mode="w+", encoding="utf-8")  # noqa: SIM115
    file.write(CONTENT)
    file.seek(0)
    return file


class AsyncFile:
    def __init__(self, path):
        self._file = io.BytesIO(DATA)

    async def read(self, size):
        return self._file.read(size)


class Response:
    def __init__(self, path):
        self._chunks = later(pieces(DATA))

    def __aiter__(self):
        return self._chunks

    async def read(self):
        raise AssertionError("that would read it whole")


SOURCES = {
    "str": lambda path: CONTENT,
    "bytes": lambda path: DATA,
    "memoryview": lambda path: memoryview(DATA),
    "path": lambda path: path,
    "binary file": lambda path: path.open("rb"),
    "unbuffered file": lambda path: path.open("rb", buffering=0),
    "text file": lambda path: path.open(encoding="utf-8"),
    "spooled text file": spooled_text,
    "gzip file": lambda path: gzip.open(io.BytesIO(gzip.compress(DATA))),  # noqa: SIM115
    "list": lambda path: pieces(CONTENT),
    "iterator": lambda path: iter(pieces(DATA)),
    "mixed chunks": lambda path: [CONTENT[:3], DATA[3:]],
    "reused buffer": reused_buffer,
    "async generator": lambda path: later(pieces(DATA)),
    "async file": AsyncFile,
    "response": Response,
    "stream reader": stream_reader,
    "stream": lambda path: Blob(path),
}


@pytest.mark.parametrize("kind", SOURCES)
async def test_every_kind_of_source_arrives_exactly(kind, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(DATA)

    async def tool():
        return {"text": Text(SOURCES[kind](path)), "blob": Blob(SOURCES[kind](path))}

    expected = {"text": CONTENT, "blob": base64.b64encode(DATA).decode()}
    assert await result_of(tool) == {"content": [], "structuredContent": expected}


def test_what_is_no_source_is_refused_at_once():
    with pytest.raises(TypeError, match="int"):
        Text(7)


async def test_a_missing_file_is_an_error_that_hides_its_path(tmp_path):
    assert await error_of(returning(Image(tmp_path / "none.png"))) == INTERNAL


@dataclass
class Report:
    body: Text


class Envelope(pydantic.BaseModel):
    body: Any


class Markdown(Text):
    pass


class Table(Markdown):
    pass


@pytest.mark.parametrize("record", [Report, Envelope])
async def test_streams_stand_anywhere_in_a_result(record):
    def tool() -> list[record]:
        block = {"type": "text", "text": Text(iter("cd"))}
        data = [record(body=Text(iter("ab"))), record(body=Table(iter("")))]
        return ToolResult([block, Text(iter("ef"))], data, meta={"note": Text(iter("gh"))})

    async with client_for(tool) as client:
        result = await client.call_tool("tool")
    assert result["structuredContent"] == {"result": [{"body": "ab"}, {"body": ""}]}
    assert [block["text"] for block in result["content"]] == ["cd", "ef"]
    assert result["_meta"]["note"] == "gh"


async def test_a_source_that_gives_its_content_once_cannot_be_sent_twice():
    stream = Text(iter("ab"))
    assert await error_of(returning([stream, stream])) == INTERNAL


class Tracked:
    """Gives its chunks, raises those that are exceptions, and counts how often it is closed."""

    def __init__(self, *chunks):
        self._chunks = chunks
        self._loop = asyncio.get_running_loop()
        self.closings = 0
        self.closed = asyncio.Event()

    def _steps(self):
        for chunk in self._chunks:
            while chunk is ...:
                yield "a" * 1000
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk

    def close(self):
        self.closings += 1
        self._loop.call_soon_threadsafe(self.closed.set)


class Blocking(Tracked):
    def __iter__(self):
        return self._steps()


class Awaiting(Tracked):
    def __aiter__(self):
        return later(self._steps())

    async def aclose(self):
        self.close()


@pytest.fixture(params=[Blocking, Awaiting])
def source(request):
    return request.param


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize(
    ("chunks", "result", "fails"),
    [
        (["a"], lambda one, two: [one, two], False),
        (["a"], lambda one, two: "neither", False),
        ([ValueError()], lambda one, two: [one, two], True),
        ([LARGE, LARGE, ValueError()], lambda one, two: [one, two], True),
        (["a"], lambda one, two: [one, two, object()], True),
        (["a"], lambda one, two: 1 / 0, True),
    ],
    ids=["success", "unused", "early failure", "late failure", "unsendable", "tool fails"],
)
async def test_every_source_is_closed_once(source, chunks, result, fails, plain):
    first, second = source(*chunks), source("b")

    def tool():
        return result(Text(first), Blob(second))

    async def async_tool():
        return tool()

    assert ("isError" in await result_of(tool if plain else async_tool)) == fails
    await first.closed.wait()
    await second.closed.wait()
    assert (first.closings, second.closings) == (1, 1)


async def test_sources_made_before_the_request_are_closed_too(source):
    first, second = source(ValueError()), source("b")
    assert await error_of(returning([Text(first), Text(second)])) == INTERNAL
    await asyncio.wait_for(second.closed.wait(), 10)
    assert second.closings == 1


async def test_cancelling_closes_every_source_once(source):
    first, second = source(...), source("b")
    async with client_for(lambda: [Text(first), Text(second)]) as client:
        async with client.stream("tools/call", {"name": "tool"}) as result:
            chunks = aiter(result["content"][0]["text"])
            assert (await anext(chunks)).startswith("a")
        await first.closed.wait()
        await second.closed.wait()
        with pytest.raises(RuntimeError, match="closed before its end"):
            await anext(chunks)
    assert (first.closings, second.closings) == (1, 1)


async def test_cancelling_interrupts_a_waiting_generator_and_awaits_its_cleanup():
    waiting, cleaned = asyncio.Event(), asyncio.Event()

    async def tool():
        try:
            yield "a"
            waiting.set()
            await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            cleaned.set()

    async with client_for(tool) as client:
        calling = asyncio.create_task(client.call_tool("tool"))
        await waiting.wait()
        calling.cancel()
        await asyncio.wait_for(cleaned.wait(), 10)
    await asyncio.wait([calling])
    assert calling.cancelled()


@pytest.mark.parametrize("how", ["read", "close", "drop"])
async def test_the_consumer_of_a_transport_owns_the_streams(source, how):
    tracked = source("a", "b")

    def tool():
        return Blob(tracked)

    (reply,) = [one async for one in Transport(SimpleMCP(tools=[tool])).stream([call("tool")])]
    stream = reply["result"]["content"][0]["resource"].pop("blob")
    assert tracked.closings == 0
    if how == "read":
        assert await stream.read() == b"ab"
    elif how == "close":
        await stream.aclose()
    else:
        del stream
    await asyncio.wait_for(tracked.closed.wait(), 10)
    assert tracked.closings == 1


@pytest.mark.parametrize("error", [OSError(), SystemExit()])
async def test_a_source_that_fails_to_close_fails_the_result(source, error):
    class Stuck(source):
        def close(self):
            raise error

    stuck = Stuck("a")
    assert await error_of(lambda: Text(stuck)) == INTERNAL


async def test_an_unused_source_that_fails_to_close_is_only_logged(source, caplog):
    class Stuck(source):
        def close(self):
            raise OSError

    stuck = Stuck()
    assert text_of(await result_of(lambda: Text(stuck) and "done")) == "done"
    assert [record.message for record in caplog.records] == ["A stream's source failed to close"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ToolError("Disk full"), "Disk full"),
        (OSError("/secret"), INTERNAL),
        (SystemExit(), INTERNAL),
    ],
)
@pytest.mark.parametrize(
    "result",
    [
        lambda stream: stream,
        lambda stream: ["before", stream, Image(iter([b"]"])), "]"],
        lambda stream: {"rows": [stream], "after": [Text(iter("a"))]},
        lambda stream: ToolResult("a", meta={"log": Blob(stream)}),
        lambda stream: ToolResult(stream, is_error=True),
    ],
)
async def test_a_result_that_is_cut_off_says_so(source, result, error, message):
    tracked = source(LARGE, LARGE, error)
    async with client_for(lambda: result(Text(tracked))) as client:
        reply = await client.call_tool("tool")
    assert len(str(reply)) > len(LARGE)
    assert list(reply.items())[-1] == ("isError", True)
    assert reply["content"][-1] == {"type": "text", "text": message}


@pytest.mark.parametrize("head", ["", LARGE], ids=["early", "late"])
async def test_a_resource_that_is_cut_off_is_an_error(head):
    server = SimpleMCP()

    @server.resource("a://b")
    def read():
        yield from (head, head)
        raise OSError

    async with Client(server) as client:
        with pytest.raises(MCPError, match="Internal error"):
            await client.read_resource("a://b")


async def test_what_a_pipe_has_goes_out_while_it_pauses():
    reading, writing = os.pipe()
    async with client_for(lambda: Text(os.fdopen(reading, "rb"))) as client:
        with os.fdopen(writing, "wb", buffering=0) as pipe:
            async with client.stream("tools/call", {"name": "tool"}) as result:
                chunks = aiter(result["content"][0]["text"])
                for word in ("one", "two"):
                    pipe.write(word.encode())
                    assert await anext(chunks) == word
                pipe.close()
                assert [chunk async for chunk in chunks] == []


async def test_a_slow_reader_pauses_the_source_and_small_chunks_are_joined(source):
    made = 0

    class Counted(source):
        def _steps(self):
            nonlocal made
            for chunk in super()._steps():
                made += len(chunk)
                yield chunk

    endless = Counted(...)
    async with (
        client_for(lambda: Text(endless)) as client,
        client.stream("tools/call", {"name": "tool"}) as result,
    ):
        chunks, taken = aiter(result["content"][0]["text"]), 0
        for _ in range(20):
            taken += len(await anext(chunks))
            await client.list_tools()
            assert made - taken < 1024 * 1024
    assert taken > 20 * 10_000


async def test_a_huge_string_is_sent_in_slices():
    async with (
        client_for(lambda: LARGE) as client,
        client.stream("tools/call", {"name": "tool"}) as result,
    ):
        chunks = [chunk async for chunk in result["content"][0]["text"]]
    assert "".join(chunks) == LARGE
    assert max(map(len, chunks)) < len(LARGE) / 3


async def test_an_iterator_that_rewinds_in_iter_is_read_once():
    class Countdown:
        def __iter__(self):
            self.left = 50_000
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return "tick\n"

    async with client_for(lambda: Text(Countdown())) as client:
        assert (await client.call_tool("tool"))["content"][0]["text"] == "tick\n" * 50_000


@pytest.mark.parametrize("opened", [False, True])
async def test_a_file_that_is_truncated_while_it_streams_is_an_error(tmp_path, opened):
    (path := tmp_path / "log").write_text("a" * 5_000_000)
    async with (
        client_for(lambda: Text(path.open() if opened else path)) as client,
        client.stream("tools/call", {"name": "tool"}) as result,
    ):
        with pytest.raises(ToolError, match="shrank"):
            async for _ in result["content"][0]["text"]:
                os.truncate(path, 1000)


async def test_of_two_calls_that_return_one_stream_only_the_second_fails():
    shared = Text(iter(["a" * 400_000] * 10))
    async with (
        client_for(lambda: shared) as client,
        client.stream("tools/call", {"name": "tool"}) as first,
    ):
        pieces = aiter(first["content"][0]["text"])
        head = await anext(pieces)
        assert text_of(await client.call_tool("tool")) == INTERNAL
        assert head + "".join([piece async for piece in pieces]) == "a" * 4_000_000


async def test_a_lazy_stream_may_draw_on_another_after_it_is_handed_over():
    async def shout():
        quiet = Text(iter("abc"))
        return Text(piece.upper() async for piece in quiet)

    [reply] = [one async for one in Transport(SimpleMCP(tools=[shout])).stream([call("shout")])]
    assert await reply["result"]["content"][0]["text"].read() == "ABC"


async def test_an_open_file_inside_a_result_is_sent_and_closed():
    file = io.BytesIO(b"abc")
    result = await result_of(lambda: ToolResult(["here", file]))
    assert result["content"][1]["resource"]["blob"] == "YWJj"
    assert file.closed


async def test_an_empty_string_does_not_make_bytes_into_text():
    result = await result_of(lambda: iter(["", b"\xff"]))
    assert result["content"][0]["resource"]["blob"] == "/w=="


async def test_a_pipe_in_text_mode_flows_by_the_line():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        print("first", file=pipe, flush=True)
        async with (
            client_for(lambda: Text(open(reading))) as client,
            client.stream("tools/call", {"name": "tool"}) as result,
        ):
            chunks = aiter(result["content"][0]["text"])
            assert await asyncio.wait_for(anext(chunks), 10) == "first\n"
            pipe.close()
            await chunks.aclose()
