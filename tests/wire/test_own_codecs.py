"""A user's own codec on each transport: one that changes only framing, and one not on JSON."""

import json

import msgspec
import pytest
from support.lines import http_peer, stdio_line, with_progress
from support.messages import call, headers_for, request, text_of
from support.workbench import CODECS, pack, rows


def unpack_all(data):
    while data:
        end = 4 + int.from_bytes(data[:4])
        yield msgspec.msgpack.decode(data[4:end])
        data = data[end:]


FORMATS = {
    "records": (
        lambda message: json.dumps(message, indent=1).encode() + b"\x1e",
        lambda data: map(json.loads, data.split(b"\x1e")[:-1]),
        b"{not json\x1e",
    ),
    "pack": (pack, unpack_all, b"\0\0\0\1\xc1"),
}


async def over_stdio(name, data):
    async with stdio_line(codec=name) as line:
        await line.send(data)
        line.process.stdin.close()
        return (await line.ending())[1]


async def over_http(name, data):
    media_type = CODECS[name].media_type
    async with http_peer() as peer:
        headers = {"Content-Type": media_type, "Accept": media_type}
        response = await peer.http.post(peer.url, content=data, headers=headers)
    assert response.headers["content-type"] == media_type
    return response.content


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("converse", [over_stdio, over_http])
async def test_calls_streams_progress_and_errors(converse, name):
    write, read, garbage = FORMATS[name]
    requests = [
        with_progress("talk", id="talk"),
        call("export", {"count": 15_000}, id="export"),
        call("download", {"path": "absent.bin"}, id="failure"),
        request("tools/list", id="list"),
    ]
    heard = list(read(await converse(name, garbage + b"".join(map(write, requests)))))
    replies = {reply.get("id"): reply for reply in heard if "method" not in reply}
    assert [one["params"]["progress"] for one in heard if "method" in one] == [1, 2]
    assert replies[None]["error"]["code"] == -32700
    assert text_of(replies["talk"]["result"]) == "done"
    assert text_of(replies["export"]["result"]) == rows(15_000)
    assert replies["failure"]["result"]["isError"] is True
    assert "echo" in [tool["name"] for tool in replies["list"]["result"]["tools"]]


@pytest.mark.parametrize("name", FORMATS)
async def test_the_two_directions_are_chosen_apart_and_errors_keep_their_status(name):
    (write, read, _), media_type = FORMATS[name], CODECS[name].media_type
    async with http_peer() as peer:
        for message, status in [(call("echo"), 200), (call("fail", {"how": "auth"}), 401)]:
            headers = headers_for(message) | {"Content-Type": media_type, "Accept": "*/*"}
            as_json = await peer.http.post(peer.url, content=write(message), headers=headers)
            as_own = await peer.post(message, {"Accept": media_type})
            assert (as_json.status_code, as_own.status_code) == (status, status)
            assert list(read(as_own.content)) == [as_json.json()]
