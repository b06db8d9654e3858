"""Tasks and the command: a worker, the ways that a process stops, one call, and stdio."""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack

import pytest
from support.command import COMMAND, WORKSHOP, at_terminal, simple_mcp
from support.lines import python_line, soon
from support.messages import text_of
from support.tasks import DECLARED, JOBS, Jobs, Remote, remote, start, until

STOPPED = "The node that ran the task stopped before its end"


@pytest.fixture
def jobs(tmp_path, redis):
    return Jobs(tmp_path, redis.url)


async def exit_of(process):
    return await asyncio.to_thread(process.wait, 20)


class Stdio:
    def __init__(self, line):
        self.line = line

    async def request(self, method, params):
        await self.line.send(self.line.message(method, params, capabilities=DECLARED))
        return await self.line.receive()


def stdio(jobs, monkeypatch, **settings):
    for name, value in jobs.environment(**settings).items():
        monkeypatch.setenv(name, value)
    return python_line(str(COMMAND), "run", str(JOBS))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([WORKSHOP], "has no tasks: give a tool task=True"),
        ([JOBS], "A worker needs the Redis that its server uses: give --bus"),
        ([JOBS, "--bus", "localhost"], "--bus takes a redis://"),
        ([JOBS, "--concurrency", "0"], "0 is not in the range"),
    ],
)
def test_a_workers_usage_errors(tmp_path, arguments, said):
    done = simple_mcp("worker", *arguments, env=os.environ | Jobs(tmp_path).environment())
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr


def test_several_workers_with_no_redis_do_not_start(tmp_path):
    arguments = ["run", JOBS, "--http", "--port", "0", "--workers", "2"]
    done = simple_mcp(*arguments, env=os.environ | Jobs(tmp_path).environment())
    assert done.returncode == 1 and "Tasks need Redis as the bus" in done.stderr


async def test_a_worker_runs_what_a_node_only_serves_and_at_sigterm_takes_no_more(jobs):
    with jobs.node(concurrency=0) as node:
        async with remote(node.url) as client:
            named = [await start(client, "once", key=key, held=key != "c") for key in "abc"]
            with jobs.worker("--concurrency", "2", concurrency=0) as worker:
                assert worker.greeting == "Working on up to 2 tasks at once\n"
                assert {await jobs.event(key, "begin") for key in "ab"} == {worker.pid}
                for key, one in zip("ab", named, strict=False):
                    worker.terminate()  # Twice, as under a supervisor.
                    await until(client, one, statusMessage="Halfway (1/2)")
                    jobs.release(key)
                    await until(client, one, status="completed")
                assert await exit_of(worker) == 0
            assert jobs.events("c") == []
            with jobs.worker(concurrency=0) as worker:
                assert worker.greeting == "Working on up to 8 tasks at once\n"
                await until(client, named[2], status="completed")


async def test_a_node_gives_its_tasks_the_whole_grace_and_hands_on_new_ones(jobs):
    with jobs.node() as node, jobs.node(concurrency=0) as other:
        async with remote(other.url) as client:
            running = await start(client, "once", key="running", held=True)
            await jobs.event("running", "begin")
            node.process.terminate()
            with pytest.raises(OSError):  # Its notice has ended, and its port is closed.
                async with asyncio.timeout(20):
                    while True:
                        port = int(node.url.split(":")[2].split("/")[0])
                        (await asyncio.open_connection("127.0.0.1", port))[1].close()
                        await asyncio.sleep(0.01)
            late = await start(client, "once", key="late")
            with jobs.worker() as worker:
                await until(client, late, status="completed")
                assert await jobs.event("late", "begin") == worker.pid
                jobs.release("running")
                await until(client, running, status="completed")
                await exit_of(node.process)
    assert "Traceback" not in "".join(node.log)


@pytest.mark.parametrize("way", ["node", "worker", "interrupt"])
async def test_what_outlasts_the_grace_is_treated_as_after_a_death_at_once(jobs, way):
    with ExitStack() as stack:
        node = stack.enter_context(jobs.node(concurrency=8 * (way == "node"), grace=0.1))
        process = node.process
        if way != "node":
            process = stack.enter_context(jobs.worker(grace=0.1 if way == "worker" else 600))
        async with remote(node.url) as client:
            named = [await start(client, key, key=key, held=True) for key in ("once", "again")]
        assert {await jobs.event(key, "begin") for key in ("once", "again")} == {process.pid}
        process.terminate()
        async with asyncio.timeout(20):
            while process.poll() is None:
                await asyncio.sleep(0.05)
                if way == "interrupt" and "rollback" not in jobs.events("once"):
                    process.send_signal(signal.SIGINT)
    assert jobs.events("once") == jobs.events("again") == ["begin", "rollback"]
    jobs.release("again")
    async with jobs.observer() as client:
        assert (await client.request("tasks/get", named[0]))["error"]["message"] == STOPPED
        with jobs.worker():
            await until(client, named[1], status="completed")
    assert "Traceback" not in "".join(node.log)


async def test_a_stdio_server_runs_tasks_and_with_no_bus_ends_them_with_its_input(
    tmp_path, monkeypatch
):
    async with stdio(jobs := Jobs(tmp_path), monkeypatch) as line:
        client = Remote(Stdio(line))
        named = await start(client, "once", key="a", asks=True, words=100_000)
        [key] = (await until(client, named, status="input_required"))["inputRequests"]
        await client.request(
            "tasks/update", named | {"inputResponses": {key: {"action": "accept"}}}
        )
        task = await until(client, named, status="completed")
        assert len(text_of(task["result"]).split()) == 100_000
        left = await start(client, "once", key="b", held=True)
        await jobs.event("b", "begin")
        line.process.stdin.close()
        warning = f"The node that ran the task {left['taskId']} has stopped, and it has failed\n"
        assert await line.ending() == (0, b"", warning)
    assert jobs.events("b") == ["begin", "rollback"]


async def test_a_stdio_server_on_redis_finishes_its_tasks_after_its_input_ends(jobs, monkeypatch):
    async with stdio(jobs, monkeypatch) as line, jobs.observer() as observer:
        named = await start(Remote(Stdio(line)), "once", key="a", held=True)
        await jobs.event("a", "begin")
        line.process.stdin.close()
        await until(observer, named, statusMessage="Halfway (1/2)")
        jobs.release("a")
        await until(observer, named, status="completed")
        assert await soon(line.process.wait()) == 0


async def test_one_call_runs_its_tool_inline_and_takes_nothing_from_the_queue(jobs, monkeypatch):
    with jobs.node(concurrency=0) as node:
        async with remote(node.url) as client:
            queued = await start(client, "once", key="queued")
    for name, value in jobs.environment().items():
        monkeypatch.setenv(name, value)
    done = simple_mcp("call", JOBS, "once", "key=a", "seconds=0.1")
    assert (done.returncode, done.stdout[:2]) == (0, "a:")
    assert "required(" in simple_mcp("list", JOBS).stdout
    command = [sys.executable, COMMAND, "call", JOBS, "required", "key=b", "held=true", "asks=true"]
    with at_terminal(*command) as terminal:
        terminal.expect("Accept? [y/N]")
        terminal.type("y\n")
        terminal.expect(f"[{'#' * 15:30}] 50% Halfway")
        jobs.release("b")
        assert terminal.finish() == 0 and terminal.screen()[-1].startswith("b:")
    async with jobs.observer() as observer:
        assert (await observer.request("tasks/get", queued))["status"] == "working"
    assert jobs.events("queued") == []
