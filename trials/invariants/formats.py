"""Framing, negotiation, URI templates and session ids."""

import base64
import contextlib
import json
import ntpath
import posixpath
import re
from urllib.parse import quote

from simple_mcp import Blob, MCPError, Text
from simple_mcp.codecs import JsonCodec, NdjsonCodec, SseCodec
from simple_mcp.features.templates import Template
from simple_mcp.protocol import sessions
from simple_mcp.transports.negotiation import Negotiation, parse_accept
from simple_mcp.wire.revisions import HANDSHAKE_REVISIONS

from .inputs import LOOP, rest_of, split

CODECS = [JsonCodec(), NdjsonCodec(), SseCodec()]
NEGOTIATION = Negotiation([])
TEMPLATES = ["x://{a}", "x://{a}-{b}-{c}", "x://{+a}", "x://{a}/{+b}/{c}.txt", "x://d/{a}{?q,r}"]
ROOMY = 4096


def read(codec, pieces, limit=ROOMY):
    """The messages, with a tuple in the place of each refusal."""
    decoder = codec.decoder(limit)
    found = [message for piece in pieces for message in decoder.feed(piece)] + decoder.end()
    return [(one.code, one.status) if isinstance(one, MCPError) else one for one in found]


def frames(codec, data):
    """The framing, as simply as it can be said of a whole input."""
    if isinstance(codec, JsonCodec):
        return [data]
    if isinstance(codec, NdjsonCodec):
        return data.split(b"\n")
    events = [[]]
    for line in re.split(rb"\r\n|\r|\n", data):
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data":
            events[-1].append(value)
        elif not line:
            events.append([])
    return [b"\n".join(lines) for lines in events]


def decoders(source):
    """Any split gives the same messages, and the standard library reads each the same way."""
    codec, limit = source.PickValueInList(CODECS), source.ConsumeIntInRange(1, 100)
    pieces = split(source)
    data = b"".join(pieces)
    whole = read(codec, [data])
    assert read(codec, pieces) == whole
    assert read(codec, pieces, limit) == read(codec, [data], limit)
    standard = []
    for frame in frames(codec, data):
        with contextlib.suppress(ValueError, RecursionError):
            standard.append(json.loads(frame.strip(b" \n").decode("utf-8-sig")))
    # It takes more than we do, such as NaN, so ours are among its messages, in order.
    remaining = iter(standard)
    for message in whole:
        assert isinstance(message, tuple) or message in remaining


async def collect(body):
    return body if isinstance(body, bytes) else b"".join([chunk async for chunk in body])


def encoders(source):
    """A frame reads back as what went in, whole or streamed in any chunks, and splits nowhere."""
    codec, pieces = source.PickValueInList(CODECS), split(source)
    data = b"".join(pieces)
    text = data.decode(errors="replace")

    async def chunks():
        for piece in pieces:
            yield piece

    async def encode():
        return await collect(
            codec.encode([text, Text(chunks(), encoding="utf-8", errors="replace"), Blob(chunks())])
        )

    frame = LOOP.run_until_complete(encode())
    assert read(codec, [frame], len(frame)) == [[text, text, base64.b64encode(data).decode()]]
    inside = frame.removeprefix(codec.prefix).removesuffix(codec.suffix).decode()
    assert not re.search("[\r\n\u2028\u2029]", inside)


def offer(header):
    try:
        return NEGOTIATION.choose(b"application/json", header)[1:]
    except MCPError as error:
        assert error.status == 406
        return None


def accept(source):
    """The reply's type is one that the header allows, whatever its case and spacing."""
    header = rest_of(source)
    qualities, chosen = parse_accept(header), offer(header)
    assert all(0 <= quality <= 1 for quality in qualities.values())
    assert offer(header.upper()) == offer(header.replace(b",", b" ,\t")) == chosen
    if not chosen:
        assert not any(qualities.get(codec.media_type) for codec in CODECS)
        return
    for_result, for_stream = chosen
    assert for_stream is None or for_stream.framed
    for codec in filter(None, chosen):
        assert qualities.get(codec.media_type) != 0
        assert codec.media_type != NdjsonCodec.media_type or codec.media_type in qualities
    named = [qualities.get(codec.media_type, 0) for codec in CODECS]
    assert qualities.get(for_result.media_type, 1) >= max(named)


def templates(source):
    """No value that matches leads out of its folder, and the values give a URI that fits again."""
    text = source.PickValueInList(TEMPLATES)
    tail = rest_of(source).decode(errors="replace")
    with contextlib.suppress(ValueError):  # Any text is a template, or is refused as one.
        Template(tail).match(tail)
    template = Template(text)
    values = template.match(text.partition("{")[0] + tail + text.rpartition("}")[2])
    if values is None:
        return
    assert set(template.names) <= set(values) <= {*template.names, *template.query}
    for name, value in values.items():
        assert "\0" not in value
        for paths, folder in ((posixpath, "/a/b/"), (ntpath, "Z:\\a\\b\\")):
            joined = paths.normpath(paths.join(folder, value)) + paths.sep
            # A drive with no root, such as `C:x`, is refused only on Windows, where it is one.
            assert joined.startswith(folder) or ntpath.splitdrive(value)[0][1:] == ":"
        assert name in template.query or f"{{+{name}}}" in text or "/" not in value

    def escaped(name):
        return quote(values[name], safe="").replace("-", "%2D")

    uri = re.sub(r"\{\+?(\w+)\}", lambda found: escaped(found[1]), text.partition("{?")[0])
    query = "&".join(f"{name}={escaped(name)}" for name in template.query if name in values)
    assert template.match(f"{uri}?{query}" if query else uri) == values


def resumed(session_id, subject):
    try:
        return sessions.resume(session_id, subject, None)
    except MCPError as error:
        assert error.status == 404
        return None


def session_ids(source):
    """An id gives its own caller the same peer. However it is edited, it serves no other."""
    revision = source.PickValueInList(list(HANDSHAKE_REVISIONS.values()))
    declared = {}
    for capability, feature in sessions.FLAGS:
        if source.ConsumeBool():
            declared.setdefault(capability, {})[feature] = {}
    owner = "a" + source.ConsumeUnicodeNoSurrogates(8)
    flags = sessions.flags_of(revision, declared)
    session_id = sessions.new_id(revision, flags, owner)
    peer = resumed(session_id, owner)
    assert (peer.revision, peer.session.id) == (revision, session_id)
    assert sessions.flags_of(revision, peer.capabilities) == flags
    start, cut = source.ConsumeIntInRange(0, 90), source.ConsumeIntInRange(0, 90)
    edited = session_id[:start] + rest_of(source).decode("latin-1") + session_id[start + cut :]
    for other in (None, owner + "a"):
        assert resumed(session_id, other) is resumed(edited, other) is None
    if found := resumed(edited, owner):
        assert found.session.id == edited
        assert edited.split(".")[3:] == session_id.split(".")[3:]
        assert not found.revision.modern
