"""Each codec gives the same messages and the same JSON, however the bytes are split."""

import asyncio
import base64
import gc
import itertools
import json
import re
from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from simple_mcp import Blob, MCPError, Text
from simple_mcp.codecs import JsonCodec, NdjsonCodec, SseCodec, resolve

JSON, NDJSON, SSE = CODECS = [JsonCodec(), NdjsonCodec(), SseCodec()]
BOM = b"\xef\xbb\xbf"
PARSE_ERROR, TOO_LARGE = -32700, -32600
LIMIT = 200

each_codec = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.media_type)
seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
cuts = st.lists(st.integers(0, 10_000), max_size=12)
awkward = st.sampled_from('"\\\n\r\0\u2028\u2029\x85\ud800\udfff\ufeff😀é')
texts = st.text(awkward | st.characters())
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def split(content, places):
    edges = sorted([0, len(content), *(place % (len(content) + 1) for place in places)])
    return [content[start:end] for start, end in itertools.pairwise(edges)]


def decode(codec, chunks, limit=LIMIT):
    """The messages, with a code and an id in the place of each refusal."""
    decoder = codec.decoder(limit)
    found = [message for chunk in chunks for message in decoder.feed(chunk)] + decoder.end()
    return [(one.code, one.request_id) if isinstance(one, MCPError) else one for one in found]


async def frame(codec, message):
    body = codec.encode(message)
    return body if isinstance(body, bytes) else b"".join([chunk async for chunk in body])


def sent(make, codec=NDJSON):
    """The value in a frame, as a reader sees it that splits lines wherever Unicode allows."""

    async def encode():
        return await frame(codec, make())

    body = asyncio.run(encode()).removeprefix(codec.prefix).removesuffix(codec.suffix)
    (line,) = body.decode().splitlines()
    return json.loads(line)


async def one_by_one(chunks):
    """Pauses after each chunk, so that they are not joined."""
    for chunk in chunks:
        yield chunk
        await asyncio.sleep(0.003)


@each_codec
@seeded
@given(texts, cuts)
def test_any_split_of_a_text_gives_the_same_string(codec, text, places):
    expected = re.sub("[\ud800-\udfff]", "\ufffd", text)
    assert sent(lambda: [text, Text(text)], codec) == [expected] * 2
    assert sent(lambda: [text, Text(text), Text(split(text, places))], codec) == [expected] * 3


@seeded
@given(st.binary() | st.text().map(str.encode), st.lists(st.integers(0, 100), max_size=4))
@example("😀".encode(), [1, 2, 3])
@example(b"\xf0\x9f", [1])
def test_any_split_of_bytes_gives_the_same_strings(data, places):
    chunks = split(data, places)
    expected = [data.decode(errors="replace"), base64.b64encode(data).decode()]
    text = partial(Text, encoding="utf-8", errors="replace")
    assert sent(lambda: [text(data), Blob(data)]) == expected
    assert sent(lambda: [text(chunks), Blob(chunks)]) == expected
    assert sent(lambda: [text(one_by_one(chunks)), Blob(one_by_one(chunks))]) == expected


@pytest.mark.parametrize("size", [1, 2, 4, 65_537, 1_000_000])
def test_chunks_of_any_size_are_padded_only_at_the_end(size):
    text = "é" + "😀" * (5_000 if size < 10 else 200_000)
    data = text.encode()
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert sent(lambda: [Text(chunks), Blob(chunks)]) == [text, base64.b64encode(data).decode()]


@pytest.mark.parametrize("chunks", [[], [b""], ["", ""]])
def test_an_empty_stream_is_an_empty_string(chunks):
    assert sent(lambda: [Text(chunks), Blob(chunks)]) == ["", ""]


async def test_resolve_reads_streams_into_strings():
    assert await resolve({"a": Text(iter("bc")), "d": Blob(b"hi")}) == {"a": "bc", "d": "aGk="}
    assert await resolve({"a": (1,)}) == {"a": [1]}


@each_codec
@seeded
@given(st.lists(values, min_size=1, max_size=4), cuts)
def test_a_codec_reads_what_it_wrote(codec, messages, places):
    messages = messages if codec.framed else messages[:1]
    data = b"".join(codec.keep_alive + codec.encode(message) for message in messages)
    assert decode(codec, split(data, places), limit=10**6) == messages


PADDING = b'"' + b"a" * LIMIT + b'"'
FRAMES = [
    (b'{"id":1}', {"id": 1}),
    ('"😀\u2028"'.encode(), "😀\u2028"),
    (b'"' + b"a" * (LIMIT - 10) + b'"', "a" * (LIMIT - 10)),
    (b"{not json", (PARSE_ERROR, None)),
    (b'"\xff"', (PARSE_ERROR, None)),
    (b"NaN", (PARSE_ERROR, None)),
    (b'{"jsonrpc":"2.0","id":7,"method":"\\ud800"}', (PARSE_ERROR, 7)),
    (b'{"params":{"id":1,},"jsonrpc":"2.0","id":"x"}', (PARSE_ERROR, "x")),
    (PADDING, (TOO_LARGE, None)),
    (b'{"jsonrpc":"2.0","id":7,"params":%b}' % PADDING, (TOO_LARGE, 7)),
    (b'{"id":7,"params":[%b,%b]}' % (PADDING, PADDING), (TOO_LARGE, 7)),
]


@each_codec
@seeded
@given(
    frames=st.lists(st.sampled_from(FRAMES), min_size=1, max_size=4),
    start=st.sampled_from([b"", BOM]),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    blank_lines=st.integers(0, 2),
    ended=st.booleans(),
    places=cuts,
)
def test_untidy_input_reads_like_clean_input(
    codec, frames, start, newline, blank_lines, ended, places
):
    frames = frames if codec.framed else frames[:1]
    gap = codec.suffix + b"\n" * blank_lines
    data = gap.join(codec.prefix + body for body, _ in frames) + gap * ended
    data = start + data.replace(b"\n", newline)
    expected = [message for _, message in frames]
    assert decode(codec, split(data, places)) == expected
    assert decode(codec, split(data, range(len(data)))) == expected


FRAGMENTS = [BOM, b"\n", b"\r", b"\r\n", b"data:", b"data: ", b":", b" ", b"1", b'{"id":1,', b"}"]


@each_codec
@settings(seeded, max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=30)).map(b"".join), cuts)
def test_any_split_of_any_input_gives_the_same_messages(codec, data, places):
    whole = decode(codec, [data], limit=20)
    assert decode(codec, split(data, places), limit=20) == whole
    assert decode(codec, split(data, range(len(data))), limit=20) == whole


@each_codec
def test_deep_nesting_is_a_parse_error(codec):
    body = b'{"id":7,"params":' + b"[" * 500_000 + b"]" * 500_000 + b"}"
    assert decode(codec, [codec.prefix, body, codec.suffix], limit=10**7) == [(PARSE_ERROR, 7)]


def test_deep_nesting_costs_no_object_its_finalizer():
    finalized, thresholds = [], gc.get_threshold()

    class Garbage:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalized.append(True)

    try:
        for due_after in range(800, 1000):  # One of these has the collector run at the very bottom.
            gc.set_threshold(due_after)
            gc.collect(0)
            Garbage()
            JSON.decode(b"[" * 5000)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert len(finalized) == 200


@each_codec
def test_a_frame_is_refused_as_soon_as_it_passes_the_limit(codec):
    decoder = codec.decoder(LIMIT)
    (error,) = decoder.feed(codec.prefix + b"1" * 2 * LIMIT)
    assert "Limits.message_size" in error.message
    assert decoder.feed(b"1" * 2 * LIMIT + codec.suffix) + decoder.end() == []


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_its_data_lines(newline):
    data = b": comment\nid: 1\nretry: 5\n\nevent: message\ndata:[1,\ndata\ndata: 2]\n\ndata:\n\n"
    assert decode(SSE, [data.replace(b"\n", newline)]) == [[1, 2]]


@pytest.mark.parametrize("step", [1, 100, 10_000])
def test_an_oversized_line_is_refused_with_the_id_at_its_end(step):
    line = json.dumps({"method": "ping", "params": {"x": "y" * 3000}, "jsonrpc": "2.0", "id": 7})
    data, decoder = f"{line}\n[]\n".encode(), NdjsonCodec.decoder(1000)
    refusal, after = [
        message
        for at in range(0, len(data), step)
        for message in decoder.feed(data[at : at + step])
    ]
    assert (refusal.request_id, refusal.status, after) == (7, 413, [])
