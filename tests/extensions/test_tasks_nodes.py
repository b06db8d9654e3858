"""Tasks across processes: a real export, pushed status, and what a huge result costs each node."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from support.command import EXAMPLES, serving
from support.listeners import accept, bearer, eventually
from support.messages import events_in, text_of
from support.postgres import running_postgres
from support.programs import ROOT
from support.tasks import Jobs, refusal, remote, start, until
from support.topologies import running_server

MIB = 1024 * 1024


async def test_an_export_outlasts_its_node_and_stays_its_callers(redis):
    with ExitStack() as stack:
        address = stack.enter_context(running_postgres(EXAMPLES / "orders.sql"))
        db = stack.enter_context(psycopg.connect(address, autocommit=True))
        db.execute("CREATE TABLE receipts (tenant text)")
        db.execute("SELECT pg_advisory_lock(hashtext('acme'))")  # Its export halts midway.
        env = {"DATABASE_URL": address, "SIMPLE_MCP_BUS": redis.url}
        target = ROOT / "tests" / "targets" / "exports.py"
        nodes = [stack.enter_context(serving(target, env=env)) for _ in range(2)]

        async def begin(tenant, least):
            async with remote(nodes[0].url, bearer(tenant)) as client:
                named = await start(client, "export")
            async with remote(nodes[1].url, bearer(tenant)) as client:
                [key] = (await until(client, named, status="input_required"))["inputRequests"]
                await client.request(
                    "tasks/update", named | {"inputResponses": {key: accept(least)}}
                )
            return named

        async def orders(tenant, named):
            async with remote(nodes[0].url, bearer(tenant)) as client:
                task = await until(client, named, status="completed")
            return [row["id"] for row in task["result"]["structuredContent"]["result"]]

        acme, globex = await begin("acme", 1), await begin("globex", 399_000)
        assert await orders("globex", globex) == list(range(399_000, 400_001, 2))
        async with remote(nodes[0].url, bearer("globex")) as client:
            assert "Unknown task" in (await refusal(client.request("tasks/cancel", acme))).message
        async with remote(nodes[0].url, bearer("acme")) as client:

            async def is_midway():
                said = (await client.request("tasks/get", acme)).get("statusMessage")
                nodes.sort(key=lambda node: said == f"On {node.process.pid} (50000)")
                return said

            await eventually(is_midway)
        nodes[1].process.kill()
        db.execute("SELECT pg_advisory_unlock_all()")
        assert await orders("acme", acme) == list(range(1, 400_000, 2))
        assert db.execute("SELECT * FROM receipts ORDER BY 1").fetchall() == [
            ("acme",),
            ("globex",),
        ]
    assert "Traceback" not in "".join(nodes[0].log)


async def test_a_listener_on_one_node_is_told_what_others_do(tmp_path, redis):
    async def told(**wanted):
        async for event in events:
            if event["params"].items() >= wanted.items():
                return event["params"]

    jobs = Jobs(tmp_path, redis.url)
    with jobs.node(concurrency=0) as node, jobs.worker():
        async with remote(node.url) as client, jobs.observer() as elsewhere:
            named = await start(client, "once", key="a", asks=True, held=True, words=30_000)
            async with client.listen(named) as response:
                events = events_in(response)
                [key] = (await told(status="input_required"))["inputRequests"]
                answers = {"inputResponses": {key: {"action": "accept"}}}
                await elsewhere.request("tasks/update", named | answers)
                await told(status="working", statusMessage="Halfway (1/2)")
                jobs.release("a")
                assert len(text_of((await told(status="completed"))["result"]).split()) == 30_000
                redis.stop()
                assert "bus" in (await anext(events))["error"]["message"]


def peak_of(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("store", ["memory", "redis"])
async def test_a_huge_result_costs_its_worker_its_listener_and_its_reader_little(tmp_path, store):
    async def count(response, wanted):
        found = 0
        async for data in response.aiter_raw():
            if (found := found + data.count(b"#")) == wanted:
                break
        return found

    async def fetch(mebibytes):
        size = mebibytes * MIB
        async with remote(node.url) as client:
            named = await start(client, "huge", mebibytes=mebibytes)
            async with client.listen(named) as response:
                assert await count(response, size) == size
            async with client.peer.stream(client.peer.message("tasks/get", named)) as response:
                assert await count(response, None) == size

    with ExitStack() as stack:
        jobs, processes = Jobs(tmp_path), []
        if store == "redis":
            jobs.bus = "redis://" + stack.enter_context(running_server('save ""')).host
            processes.append(stack.enter_context(jobs.worker()))
        node = stack.enter_context(jobs.node(concurrency=int(not processes)))
        processes.append(node.process)
        await fetch(1)
        before = [peak_of(process) for process in processes]
        await fetch(256)
        growths = [peak_of(process) - peak for process, peak in zip(processes, before, strict=True)]
    print([round(growth / MIB, 1) for growth in growths])
    assert max(growths) <= 16 * MIB
