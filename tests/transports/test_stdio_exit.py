"""How a stdio server ends: EOF, the grace period, signals, and a reader that has gone."""

import json
import signal
import socket
import subprocess
import sys
from subprocess import PIPE

import pytest
from support.lines import PATIENCE, command, line_of, python_line, soon, stdio_line, with_progress
from support.messages import call, request, text_of

# Longer than any test waits, so a server that sits it out fails the test.
LONG = {"shutdown_grace": 600}


async def begin(line, tool, arguments=None):
    await line.send(with_progress(tool, arguments))
    assert (await line.receive())["method"] == "notifications/progress"


def last_of(output):
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("tool", ["stuck", "stubborn"])
async def test_after_the_grace_period_a_call_is_abandoned_with_an_error(tool):
    async with stdio_line(shutdown_grace=0.1) as line:
        await begin(line, tool)
        line.process.stdin.close()
        code, rest, log = await line.ending()
    assert (code, log) == (1, "")
    [reply] = map(json.loads, rest.splitlines())
    assert (reply["id"], reply["error"]["code"]) == (1, -32603)
    assert "Limits.shutdown_grace" in reply["error"]["message"]


async def test_calls_that_never_started_or_are_in_a_batch_get_their_errors_too():
    async with stdio_line("2025-03-26", shutdown_grace=0.1, calls_per_connection=1) as line:
        await line.send(
            [call("wait", {"name": "x"}, version=None), request("ping", id=2, version=None)]
        )
        await line.send(call("echo", id=3, version=None))
        line.process.stdin.close()
        code, rest, _ = await line.ending()
    batch, waiting = map(json.loads, rest.splitlines())
    assert code == 1
    assert [(reply["id"], "error" in reply) for reply in [*batch, waiting]] == [
        (1, True),
        (2, False),
        (3, True),
    ]


async def test_output_starts_the_grace_period_again():
    async with stdio_line(shutdown_grace=1) as line:
        await begin(line, "nap", {"seconds": 0.05, "times": 26})
        line.process.stdin.close()
        code, rest, _ = await line.ending()
    assert (code, text_of(last_of(rest)["result"])) == (0, "rested")


@pytest.mark.posix
async def test_sigterm_lets_calls_finish():
    async with stdio_line(**LONG) as line:
        await begin(line, "nap", {"seconds": 0.1, "times": 3})
        line.process.terminate()
        code, rest, log = await line.ending()
    assert (code, log, text_of(last_of(rest)["result"])) == (0, "", "rested")


@pytest.mark.posix
async def test_sigterm_after_the_input_has_ended_waits_no_longer():
    async with stdio_line(**LONG) as line:
        await begin(line, "stuck")
        # A last line with no line end is served only once the input has ended.
        await line.send(line_of(call("echo", id=2)).rstrip())
        line.process.stdin.close()
        assert (await line.receive())["id"] == 2
        line.process.terminate()
        code, rest, log = await line.ending()
    assert (code, log) == (1, "")
    assert "cut short" in last_of(rest)["error"]["message"]


@pytest.mark.posix
@pytest.mark.parametrize(("number", "expected"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
async def test_a_signal_ends_a_start_up_that_hangs(number, expected):
    script = """if True:
        import asyncio, contextlib
        from simple_mcp import SimpleMCP

        @contextlib.asynccontextmanager
        async def lifespan():
            print("opening")
            yield await asyncio.Event().wait()

        SimpleMCP(lifespan=lifespan).run()
    """
    async with python_line("-c", script) as line:
        await soon(line.process.stderr.readline())
        line.process.send_signal(number)
        assert await line.ending() == (expected, b"", "")


@pytest.mark.posix
@pytest.mark.parametrize("tool", ["stuck", "stubborn"])
async def test_one_interrupt_is_enough(tool):
    async with stdio_line(**LONG) as line:
        await begin(line, tool)
        line.process.send_signal(signal.SIGINT)
        code, _, log = await line.ending()
    assert (code, log) == (130, "")


ENDLESS = [
    call("mark", {"name": "x"}),
    call("flow", {"name": "x", "size": 1, "ending": "never"}, id=2),
]


def start(stdin=PIPE, stdout=PIPE, **limits):
    arguments = [sys.executable, *command("stdio", **limits)]
    return subprocess.Popen(arguments, stdin=stdin, stdout=stdout, stderr=PIPE, bufsize=0)


def ending(process):
    try:
        return process.wait(PATIENCE), process.stderr.read()
    finally:
        process.kill()


@pytest.mark.parametrize("requests", [ENDLESS, [with_progress("stuck")]], ids=["flowing", "stuck"])
def test_the_server_leaves_with_its_reader(requests):
    with start(**LONG) as process:
        process.stdin.write(b"".join(map(line_of, requests)))
        process.stdout.read(1)
        process.stdout.close()
        assert ending(process) == (1, b"")


@pytest.mark.posix
def test_the_server_leaves_with_the_other_end_of_its_socket():
    ours, theirs = socket.socketpair()
    with theirs:
        process = start(theirs, theirs, **LONG)
    with process:
        with ours, ours.makefile("rb") as reader:
            ours.sendall(b"".join(map(line_of, ENDLESS)))
            reader.read(10_000)
        assert ending(process) == (1, b"")


@pytest.mark.parametrize(
    ("how", "code"), [("eof", 1), pytest.param("interrupt", 130, marks=pytest.mark.posix)]
)
def test_a_reader_that_has_stalled_does_not_hold_the_exit(how, code):
    with start(shutdown_grace=0.1) as process:
        process.stdin.write(b"".join(map(line_of, ENDLESS)))
        while b"bbb" not in process.stdout.read(1000):
            assert process.poll() is None
        if how == "eof":
            process.stdin.close()
        else:
            process.send_signal(signal.SIGINT)
        assert ending(process) == (code, b"")
