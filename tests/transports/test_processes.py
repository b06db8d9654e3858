"""A server among other processes: its children, its supervisor, and a host that reads no log."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from support.lines import line_of, soon
from support.listeners import LISTS, eventually
from support.messages import call, request, text_of
from support.servers import launch
from support.sockets import dial, post
from support.strain import (
    SCRIPT,
    ask_for,
    bounded,
    bounded_stdio,
    caller,
    environment,
    linux_only,
    logged,
    memory,
    response_on,
    rest_on,
    status_on,
)

COMMAND = ["-m", "simple_mcp", "run", SCRIPT, "--http", "--port", 0]
HOSTS = {
    "run": [SCRIPT, "http"],
    "serve": [SCRIPT, "serve"],
    "thread": [SCRIPT, "thread"],
    "workers": [*COMMAND, "--workers", 2],
    "uvicorn": ["-m", "uvicorn", f"{SCRIPT.stem}:app", "--app-dir", SCRIPT.parent, "--port", 0],
}
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
LISTEN = request("subscriptions/listen", {"notifications": LISTS})


@contextlib.contextmanager
def hosted(host, **bounds):
    with bounded(*HOSTS[host], **bounds) as server:
        server.url = server.url.removesuffix("/mcp") + "/mcp"
        yield server


async def port_closes(server):
    async def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(server.url).port)) != 0

    await eventually(is_closed)


async def both_workers_serve(server):
    workers = set()

    async def both_have_answered():
        workers.update(await asyncio.gather(*(ask_for(server, "process_id") for _ in range(8))))
        return len(workers) == 2

    await eventually(both_have_answered)


@contextlib.contextmanager
def child(pid):
    try:
        yield
    finally:
        os.kill(int(pid), signal.SIGKILL)


@pytest.mark.posix
@pytest.mark.parametrize("host", HOSTS)
async def test_a_tool_may_use_multiprocessing_over_http(host):
    with hosted(host) as server:
        async with caller(server, "good") as peer:  # On one connection, and so with one worker.
            before = await peer.call("process_id")
            assert text_of(await peer.call("pool", {"method": "fork"})) == "6"
            assert text_of(await peer.call("end_a_child")) == str(-signal.SIGTERM)
            await peer.call("log_in_a_child")
            await logged(server, "from a child")
            await peer.call("work", {"seconds": 0.1})
            assert (await peer.http.get(f"{server.url}/healthz")).status_code == 200
            assert await peer.call("process_id") == before


@pytest.mark.parametrize("options", [[], ["--workers", 2], ["--reload"]], ids=str)
async def test_a_tool_may_use_asyncios_subprocesses(options):
    with launch(*COMMAND, *options, env=environment()) as server:
        assert await ask_for(server, "run_a_child") == "7"


@pytest.mark.posix
@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_a_tool_may_use_multiprocessing_over_stdio(method):
    async with bounded_stdio() as line:
        assert text_of(await line.call("pool", method=method)) == "6"
        assert text_of(await line.call("end_a_child")) == str(-signal.SIGTERM)
        assert text_of(await line.call("work", seconds=0.1)) == "done"
        line.process.stdin.close()
        assert (await line.ending())[:2] == (0, b"")


@pytest.mark.posix
@pytest.mark.parametrize("how", ["fork", "asyncio", "exec"])
@pytest.mark.parametrize("host", ["run", "workers"])
async def test_a_child_keeps_neither_the_port_nor_a_connection(host, how):
    with hosted(host) as server:
        leaving = post(server.url, call("leave_a_child", {"how": how}))
        async with dial(server.url, leaving) as (reader, _):
            with child(re.search(rb'"text":"(\d+)"', (await response_on(reader))[1])[1]):
                server.process.kill()
                assert await rest_on(reader) == b""
                await port_closes(server)


@pytest.mark.posix
@pytest.mark.parametrize("how", ["fork", "asyncio", "exec"])
async def test_a_child_does_not_keep_the_protocols_pipes(how):
    async with bounded_stdio() as line:
        with child(text_of(await line.call("leave_a_child", how=how))):
            line.process.kill()
            assert await soon(line.process.stdout.read()) == b""
        await line.ending()


@pytest.mark.parametrize("how", ["kill", "terminate"])
async def test_workers_drain_and_free_the_port_when_their_supervisor_ends(how, tmp_path):
    with hosted("workers") as server:
        await both_workers_serve(server)
        waiting = call("wait_for", {"path": str(tmp_path / "go")}, meta={"progressToken": 1})
        async with dial(server.url, post(server.url, waiting)) as (reader, _):
            await soon(reader.readuntil(b"progress"))
            getattr(server.process, how)()
            await port_closes(server)
            (tmp_path / "go").touch()
            assert b"finished" in await rest_on(reader)
    if os.name == "posix":  # On Windows, asyncio logs a probe that comes just as the port closes.
        assert "Traceback" not in "".join(server.log)


@pytest.mark.posix
async def test_after_sigterm_health_fails_while_calls_are_still_served():
    with hosted("run", shutdown_notice=600) as server:
        async with (
            dial(server.url, post(server.url, LISTEN)) as (listener, _),
            dial(server.url, post(server.url, call("hang"))) as (reader, _),
        ):
            await ask_for(server, "reached", name="hung")
            server.process.terminate()
            await soon(listener.readuntil(b'"result"'))
            async with dial(server.url, HEALTH) as (probe, _):
                status, head = await status_on(probe)
            assert (status, b"connection: close" in head) == (503, True)
            await ask_for(server, "release")
            await soon(reader.readuntil(b"released"))


async def health_of(server):
    async with dial(server.url, HEALTH) as (probe, _):
        return (await status_on(probe))[0]


@pytest.mark.posix
async def test_an_idle_node_that_has_been_polled_gives_its_whole_notice():
    with hosted("run", shutdown_notice=600, shutdown_grace=600) as server:
        assert await health_of(server) == 200
        server.process.terminate()
        await asyncio.sleep(1.5)  # Until the balancer's next poll.
        assert await health_of(server) == 503
        assert await ask_for(server, "process_id")


@pytest.mark.posix
async def test_a_node_that_has_been_polled_exits_at_the_end_of_its_notice():
    with hosted("run", shutdown_notice=0.5, shutdown_grace=600) as server:
        assert await health_of(server) == 200
        server.process.terminate()
        await asyncio.to_thread(server.process.wait, 20)


@pytest.mark.posix
async def test_a_node_that_was_never_polled_exits_as_soon_as_it_is_idle():
    with hosted("run", shutdown_notice=600, shutdown_grace=600) as server:
        await ask_for(server, "process_id")
        server.process.terminate()
        await asyncio.to_thread(server.process.wait, 20)


@pytest.mark.posix
async def test_a_second_signal_cuts_the_notice_short_and_the_grace_ends_a_call():
    with hosted("run", shutdown_notice=600, shutdown_grace=1) as server:
        async with (
            dial(server.url, post(server.url, LISTEN)) as (listener, _),
            dial(server.url, post(server.url, call("hang"))) as (reader, _),
        ):
            await ask_for(server, "reached", name="hung")
            server.process.terminate()
            await soon(listener.readuntil(b'"result"'))
            server.process.terminate()
            await port_closes(server)
            assert b"Limits.shutdown_grace" in await rest_on(reader)


@linux_only
def test_a_host_that_never_reads_stderr_holds_up_no_call_nor_the_exit_nor_much_memory():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, SCRIPT, "stdio"], env=environment(), **pipes) as process:
        try:
            for size in [1_000_000] * 100 + [10] * 1100:
                process.stdin.write(line_of(call("fail", {"size": size})))
                process.stdin.flush()
                assert b'"isError":true' in process.stdout.readline()
            assert memory(process) < 90
            process.stdin.close()
            assert process.wait(20) == 0
        finally:
            process.kill()


LOGGING = """
import logging, sys
from simple_mcp import SimpleMCP

class Broken(logging.Handler):
    def emit(self, record):
        raise OSError

def redact(record):
    record.msg, record.args, record.exc_info = "redacted", (), None
    return True

server = SimpleMCP()
logging.basicConfig(format="%(message)s")
logging.getLogger().addHandler(Broken())

@server.tool
def fail():
    logging.getLogger("simple_mcp").addFilter(redact)
    raise RuntimeError("a secret")

server.run()
"""


def test_the_users_filters_and_handlers_still_govern_the_log():
    requests = b"".join(line_of(call("fail", id=number)) for number in range(3))
    done = subprocess.run([sys.executable, "-c", LOGGING], input=requests, capture_output=True)
    assert done.stderr.splitlines() == [b"redacted"] * 3


SLOW_LOG = """
import logging, threading
from simple_mcp import SimpleMCP

released = threading.Event()
logging.basicConfig(format="%(message)s")
logging.getLogger().handlers[0].addFilter(lambda record: released.wait())
server = SimpleMCP()

@server.tool
def flood():
    for _ in range(1500):
        logging.getLogger("simple_mcp").error("one more")
    released.set()

server.run()
"""


def test_records_that_a_slow_log_drops_are_counted():
    request = line_of(call("flood"))
    done = subprocess.run([sys.executable, "-c", SLOW_LOG], input=request, capture_output=True)
    *kept, last = done.stderr.decode().splitlines()
    assert set(kept) == {"one more"}
    assert last == f"The log fell behind, and {1500 - len(kept)} records were dropped"


@pytest.mark.parametrize(("own", "expected"), [(700, 2000), (100, 100), (50_000, 50_000)])
def test_a_threshold_of_the_users_own_stays_with_the_collector(own, expected):
    script = f"""
import gc
from simple_mcp import SimpleMCP, Tool

gc.set_threshold({own})
SimpleMCP(tools=[Tool(lambda: str(gc.get_threshold()[0]), name="threshold")]).run()
"""
    request = line_of(call("threshold"))
    done = subprocess.run([sys.executable, "-c", script], input=request, capture_output=True)
    assert f'"text":"{expected}"'.encode() in done.stdout
