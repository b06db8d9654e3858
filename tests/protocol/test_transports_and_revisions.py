"""Every transport and every revision answers the same requests alike."""

import base64
import random

import pytest
import pytest_asyncio
from support.lines import LINES, cancelled
from support.messages import HANDSHAKE, MODERN, PREFIX, REVISIONS, initialize, text_of
from support.workbench import MIB, rows

pytestmark = pytest.mark.asyncio(loop_scope="module")

PAIRS = [(transport, version) for transport in LINES for version in REVISIONS]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=PAIRS, ids="-".join)
async def line(request):
    transport, version = request.param
    async with LINES[transport](version) as line:
        yield line


async def test_the_server_describes_itself(line):
    if line.version == MODERN:
        result = (await line.request("server/discover"))["result"]
        assert result["supportedVersions"] == REVISIONS
        info = result["_meta"][PREFIX + "serverInfo"]
    else:
        result = (await line.exchange(initialize(line.version)))[1]["result"]
        assert result["protocolVersion"] == line.version
        assert (await line.request("ping"))["result"] == {}
        info = result["serverInfo"]
    assert info == {"name": "workbench", "version": "1.0"}
    assert "tools" in result["capabilities"]


async def test_tools_are_listed(line):
    tools = {tool["name"]: tool for tool in (await line.request("tools/list"))["result"]["tools"]}
    assert tools["echo"]["description"] == "Give the text back."
    assert tools["add"]["inputSchema"]["required"] == ["a", "b"]
    assert ("outputSchema" in tools["add"]) == (line.version >= "2025-06-18")


async def test_a_call(line):
    text = 'é漢😀 "quoted" \\ \n\u2028\x00'
    result = await line.call("echo", text=text)
    assert result["content"] == [{"type": "text", "text": text}]
    assert result.get("resultType") == ("complete" if line.version == MODERN else None)


@pytest.mark.parametrize("request_id", [0, -1, "", "é", 2**53 + 1])
async def test_an_id_comes_back_as_it_was(line, request_id):
    _, reply = await line.exchange(line.tool_call("echo") | {"id": request_id})
    assert repr(reply["id"]) == repr(request_id)


async def test_structured_output(line):
    result = await line.call("add", a=2, b=3)
    assert text_of(result) == '{"total":5}'
    expected = {"total": 5} if line.version >= "2025-06-18" else None
    assert result.get("structuredContent") == expected


async def test_failures_that_the_model_reads(line):
    for tool, arguments, expected in [
        ("fail", {"how": "tool"}, "no such report"),
        ("fail", {"how": "bug"}, "internal error"),
        ("fail", {"how": "exit"}, "internal error"),
        ("add", {"a": 1, "b": "abc"}, "b`"),
    ]:
        result = await line.call(tool, **arguments)
        assert result["isError"] is True
        assert expected in text_of(result)
        assert "private detail" not in str(result)


async def test_protocol_errors(line):
    _, reply = await line.exchange(line.tool_call("fail", how="protocol"))
    assert reply["error"] == {"code": -32001, "message": "over quota", "data": {"left": 0}}
    _, reply = await line.exchange(line.tool_call("absent"))
    assert reply["error"]["code"] == -32602
    reply = await line.request("tools/call", {"name": "echo", "arguments": [1]})
    assert reply["error"]["code"] == -32602


async def test_unknown_methods(line):
    other_era = ["initialize", "ping"] if line.version == MODERN else ["server/discover"]
    for method in ["tools/dance", *other_era]:
        assert (await line.request(method))["error"]["code"] == -32601


async def test_what_expects_no_reply_gets_none(line):
    await line.send({"jsonrpc": "2.0", "method": "notifications/unheard_of"})
    await line.send({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "echo"}})
    await line.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": [1]})
    await line.send({"jsonrpc": "2.0", "id": 5, "result": {}})
    await line.send({"jsonrpc": "2.0", "error": {"code": -32700, "message": "Parse error"}})
    await line.send(cancelled("never sent"))
    assert text_of(await line.call("echo")) == "hi"


@pytest.mark.parametrize("change", [{"jsonrpc": "1.0"}, {"method": 5}, {"params": [1]}], ids=str)
async def test_a_bad_envelope_is_refused_under_its_id(line, change):
    _, reply = await line.exchange({"jsonrpc": "2.0", "id": 7, "method": "tools/list"} | change)
    assert reply["error"]["code"] == -32600


async def test_a_message_with_no_usable_id_is_refused_without_one(line):
    request = {"jsonrpc": "2.0", "method": "tools/list"}
    for message in [5, "text", {}, [], *(request | {"id": bad} for bad in (None, True, 1.5, {}))]:
        await line.send(message)
        reply = await line.receive()
        assert reply.keys() == {"jsonrpc", "error"}
        assert reply["error"]["code"] == -32600


async def test_progress_comes_only_with_a_token(line):
    heard, _ = await line.exchange(line.tool_call("talk", {"progressToken": 0}))
    said = {} if line.version == "2024-11-05" else {"message": "done"}
    assert progress_in(heard) == [
        {"progressToken": 0, "progress": 1, "total": 2, **said},
        {"progressToken": 0, "progress": 2, "total": 2},
    ]
    heard, _ = await line.exchange(line.tool_call("talk"))
    assert progress_in(heard) == []


def progress_in(heard):
    return [one["params"] for one in heard if one["method"] == "notifications/progress"]


@pytest.mark.parametrize(
    ("level", "expected"), [("debug", ["detail", "careful"]), ("info", ["careful"]), ("error", [])]
)
async def test_logs_follow_the_level(line, level, expected):
    meta = {PREFIX + "logLevel": level} if line.version == MODERN else None
    if not meta:
        await line.request("logging/setLevel", {"level": level})
    heard, _ = await line.exchange(line.tool_call("talk", meta))
    assert [one["params"]["data"] for one in heard] == expected


@pytest.mark.parametrize("count", [0, 3, 15_000])
async def test_a_streamed_text(line, count):
    assert text_of(await line.call("export", count=count)) == rows(count)


async def test_a_streamed_file(line, tmp_path):
    data = random.Random(1).randbytes(MIB + 1)
    (tmp_path / "data.bin").write_bytes(data)
    [block] = (await line.call("download", path=str(tmp_path / "data.bin")))["content"]
    assert base64.b64decode(block["resource"]["blob"], validate=True) == data


async def test_replies_leave_as_they_finish(line):
    slow = line.tool_call("wait", name="slow")
    await line.send(slow)
    await line.call("wait", name="slow started")
    await line.send(release := line.tool_call("mark", name="slow"))
    assert {(await line.receive())["id"] for _ in range(2)} == {slow["id"], release["id"]}


async def test_a_cancelled_call_stops_and_gets_no_reply(line):
    doomed = line.tool_call("wait", name="doomed")
    await line.send(doomed)
    await line.call("wait", name="doomed started")
    await line.cancel(doomed)
    await line.call("wait", name="doomed cancelled")
    assert text_of(await line.call("echo")) == "hi"


async def test_a_batch_on_the_one_revision_that_has_them(line):
    calls = [
        line.tool_call("wait", name="batch"),
        line.tool_call("export", count=3),
        line.tool_call("absent"),
        line.tool_call("mark", name="batch"),
    ]
    await line.send([*calls, {"jsonrpc": "2.0", "method": "notifications/initialized"}, [], 5])
    while "method" in (replies := await line.receive()):
        pass
    if line.version != "2025-03-26":
        assert replies["error"]["code"] == -32600
        return
    for message, reply in zip(calls, replies[:4], strict=True):
        line.check(message, reply)
    assert text_of(replies[1]["result"]) == rows(3)
    assert replies[2]["error"]["code"] == -32602
    assert [reply["error"]["code"] for reply in replies[4:]] == [-32600, -32600]


async def test_an_unknown_version_gets_a_counter_offer(line):
    if line.version == MODERN:
        message = line.message("tools/list")
        message["params"]["_meta"][PREFIX + "protocolVersion"] = "2099-01-01"
        _, reply = await line.exchange(message)
        assert reply["error"]["code"] == -32022
        assert reply["error"]["data"] == {"supported": REVISIONS, "requested": "2099-01-01"}
    else:
        _, reply = await line.exchange(initialize("2099-01-01"))
        assert reply["result"]["protocolVersion"] == HANDSHAKE
        await line.greet()
