"""What reaches a stdio server, what it keeps off the line, and the descriptors that it takes."""

import json
import os
import select
import socket
import subprocess
import sys
from subprocess import PIPE

import pytest
from support.lines import PATIENCE, cancelled, command, line_of, python_line, stdio_line
from support.messages import call, text_of
from support.workbench import MIB, rows

SERVER = [sys.executable, *command("stdio")]


async def test_noise_goes_to_stderr():
    async with stdio_line() as line:
        assert (await line.call("noisy"))["content"] == []
        line.process.stdin.close()
        code, rest, log = await line.ending()
    assert (code, rest) == (0, b"")
    assert log.splitlines() == ["noise from print", "noise from write", "noise from a child"]


async def test_noise_from_before_serving_and_from_the_lifespan_goes_to_stderr():
    script = """if True:
        import asyncio, contextlib
        from simple_mcp import SimpleMCP, StdioTransport

        @contextlib.asynccontextmanager
        async def lifespan():
            print("opened", flush=True)
            yield
            print("closed", flush=True)

        print("unflushed")
        raise SystemExit(asyncio.run(StdioTransport(SimpleMCP(lifespan=lifespan)).connect()))
    """
    async with python_line("-c", script, env=os.environ | {"PYTHONUNBUFFERED": ""}) as line:
        assert (await line.request("tools/list"))["result"]["tools"] == []
        line.process.stdin.close()
        assert await line.ending() == (0, b"", "unflushed\nopened\nclosed\n")


async def test_a_child_sees_no_input_and_steals_no_request():
    async with stdio_line(calls_per_connection=1) as line:
        await line.send(call("child_reads", id="child"))
        for number in range(20):
            await line.send(call("echo", {"text": "x" * 30_000}, id=number))
        replies = [await line.receive() for _ in range(21)]
    assert [reply["id"] for reply in replies] == ["child", *range(20)]
    assert text_of(replies[0]["result"]) == "0"


async def test_the_locale_changes_nothing():
    async with stdio_line(env=os.environ | {"PYTHONIOENCODING": "cp1252", "LC_ALL": "C"}) as line:
        await line.send(call("echo", {"text": "漢字"}))
        raw = await line.raw_line()
    assert '"漢字"'.encode() in raw
    assert raw.endswith(b"}\n")


async def test_after_a_bad_line_the_next_is_served():
    start = b'{"jsonrpc":"2.0","id":7,"method":"tools/list","params":{"x":'
    async with stdio_line(message_size=300_000) as line:
        for bad, code, request_id in [
            (b"{not json", -32700, None),
            (b'{"id":7}', -32600, 7),
            (b"\xff", -32700, None),
            (start + b'"\xff"}}', -32700, 7),
            (start + b"[" * 100_000 + b"]" * 100_000 + b"}}", -32700, 7),
            (start + b'"' + b"x" * MIB + b'"}}', -32600, 7),
        ]:
            await line.send(bad + b"\n")
            reply = await line.receive()
            assert (reply["error"]["code"], reply.get("id")) == (code, request_id)
            assert text_of(await line.call("echo")) == "hi"
        assert "Limits.message_size" in reply["error"]["message"]


async def test_a_number_and_a_string_are_different_ids():
    async with stdio_line() as line:
        await line.send(call("wait", {"name": "number"}, id=0))
        await line.send(call("wait", {"name": "string"}, id="0"))
        await line.call("wait", name="string started")
        await line.send(cancelled(0))
        await line.call("wait", name="number cancelled")
        await line.send(call("mark", {"name": "string"}))
        line.process.stdin.close()
        _, rest, _ = await line.ending()
    assert [json.loads(reply)["id"] for reply in rest.splitlines()] == [1, "0"]


async def test_a_result_over_the_limit_is_a_tool_error_and_the_connection_lives():
    async with stdio_line(result_size=2 * MIB) as line:
        for tool, arguments in [("table", {"size": 3 * MIB}), ("export", {"count": 50_000})]:
            await line.send(call(tool, arguments))
            raw = await line.raw_line()
            result = json.loads(raw)["result"]
            assert len(raw) < 2 * MIB + 1000
            assert result["isError"]
            assert "Limits.result_size" in result["content"][-1]["text"]
        assert text_of(await line.call("echo")) == "hi"


def test_files_in_and_out_with_untidy_lines_and_a_slow_last_call(tmp_path):
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    export = line_of(call("export", {"count": 20_000}, id=1)).replace(b"\n", b"\r\n")
    last = line_of(call("nap", {"seconds": 0.2}, id=2)).rstrip()
    requests.write_bytes(b"\xef\xbb\xbf" + export + b"\n \r\n" + last)
    with requests.open("rb") as stdin, replies.open("wb") as stdout:
        subprocess.run(SERVER, stdin=stdin, stdout=stdout, check=True, timeout=PATIENCE)
    written = map(json.loads, replies.read_bytes().splitlines())
    assert {one["id"]: text_of(one["result"]) for one in written} == {1: rows(20_000), 2: "rested"}


def test_a_client_that_does_not_read_stops_the_intake_and_loses_nothing():
    request = line_of(call("echo", {"text": "x" * 3000}))
    with subprocess.Popen(SERVER, stdin=PIPE, stdout=PIPE, bufsize=0) as process:
        process.stdin.write(request)
        process.stdout.readline()
        sent = 0
        while sent < 5000 and select.select([], [process.stdin], [], 0.3)[1]:
            process.stdin.write(request)
            sent += 1
        replies, _ = process.communicate(timeout=PATIENCE)
    assert replies.count(b'"result"') == sent < 1500


def converse(process, write, reader):
    """Two round trips, so that the server has to wait both for input and for room to write."""
    try:
        for count in (1, 10_000):
            write(line_of(call("export", {"count": count})))
            assert text_of(json.loads(reader.readline())["result"]) == rows(count)
    except BaseException:
        process.kill()
        raise


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("shared", [True, False], ids=["one socket", "two sockets"])
def test_sockets(shared, blocking):
    ours, theirs = socket.socketpair()
    ours_out, theirs_out = (ours.dup(), theirs.dup()) if shared else socket.socketpair()
    theirs.setblocking(blocking)
    with theirs, theirs_out:
        process = subprocess.Popen(SERVER, stdin=theirs, stdout=theirs_out)
    with process, ours, ours_out, ours_out.makefile("rb") as reader:
        converse(process, ours.sendall, reader)
        ours.shutdown(socket.SHUT_WR)
        assert process.wait(PATIENCE) == 0


def test_a_terminal():
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[3] &= ~termios.ECHO
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    process = subprocess.Popen(SERVER, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    with process, open(ours, "rb") as reader:
        converse(process, lambda data: os.write(ours, data), reader)
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE) == 0


def test_pipes_are_left_blocking_for_the_next_command():
    (stdin, feed), (drain, stdout) = os.pipe(), os.pipe()
    os.close(feed)
    subprocess.run(SERVER, stdin=stdin, stdout=stdout, check=True, timeout=PATIENCE)
    assert (os.get_blocking(stdin), os.get_blocking(stdout)) == (True, True)
    for descriptor in (stdin, drain, stdout):
        os.close(descriptor)


@pytest.mark.parametrize("tool", ["wait", "stuck"])
async def test_cancellations_and_the_end_of_input_are_heard_behind_many_stuck_calls(tool):
    arguments = {"name": "x" * 1000} if tool == "wait" else {}
    async with stdio_line(shutdown_grace=600) as line:
        calls = [call(tool, arguments, id=n, meta={"pad": "x" * 1000}) for n in range(400)]
        await line.send(b"".join(map(line_of, [*calls, *map(cancelled, range(400))])))
        assert text_of(await line.call("echo")) == "hi"
        line.process.stdin.close()
        assert await line.ending() == (0, b"", "")
