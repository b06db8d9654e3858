"""Tasks on three nodes that are killed, paused and restarted, on a Redis that is restarted too.

`CHAOS_TASKS=1000` gives the full size, and `CHAOS_SEED` other draws.
"""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import suppress

import httpx
import pytest
from redis import Redis
from support.clusters import running_cluster
from support.listeners import eventually
from support.messages import text_of
from support.tasks import JOBS, Jobs, remote, start

from simple_mcp import MCPError
from simple_mcp.bus import BusError

COUNT, SEED = int(os.environ.get("CHAOS_TASKS", 100)), int(os.environ.get("CHAOS_SEED", 1))
BLOWS = ["SIGKILL", "SIGSTOP", "SIGTERM", "SIGSTOP"]
TASKS_FOR_EACH_BLOW = 25
KEYS = "simple-mcp:1:0:tasks:jobs:"


class Ledger:
    """Follows each task to its end, answers its question, and holds it to that end."""

    def __init__(self, observer):
        self.observer, self.open, self.ends = observer, set(), {}

    async def state_of(self, task_id):
        while True:
            with suppress(BusError):
                task = await self._ask("get", task_id)
                if answers := dict.fromkeys(task.get("inputRequests", ()), {"action": "accept"}):  # noqa: RUF024
                    await self._ask("update", task_id, inputResponses=answers)
                return {name: value for name, value in task.items() if name != "pollIntervalMs"}
            await asyncio.sleep(0.05)

    async def _ask(self, method, task_id, **params):
        try:
            return await self.observer.request(f"tasks/{method}", {"taskId": task_id, **params})
        except MCPError as error:
            raise BusError if error.message == BusError().message else error from None

    async def follow(self):
        while True:
            for task_id in list(self.open):
                if (task := await self.state_of(task_id))["status"] not in (
                    "working",
                    "input_required",
                ):
                    self.ends[task_id] = task
                    self.open.remove(task_id)
            await asyncio.sleep(0.05)

    async def ended(self, *task_ids):
        async def all_have():
            return self.ends.keys() >= set(task_ids)

        await eventually(all_have)


@pytest.mark.timeout(120 + COUNT)
async def test_each_task_ends_once_and_stays_so(tmp_path, monkeypatch):
    draw, jobs, sent = random.Random(SEED), Jobs(tmp_path), {}
    for name, value in jobs.environment(lease=1, grace=0.1).items():
        monkeypatch.setenv(name, value)

    async def submit(tool, **arguments):
        """A request that fails may have made a task even so, and so its key is not used again."""
        while True:
            key = f"{tool}-{os.urandom(6).hex()}"
            with suppress(MCPError, httpx.HTTPError, ValueError, TimeoutError):
                named = await asyncio.wait_for(start(client, tool, key=key, **arguments), 2)
                sent[named["taskId"]] = key, arguments.get("words", 1)
                ledger.open.add(named["taskId"])
                return named["taskId"], key
            await asyncio.sleep(0.05)

    def ordinary():
        words = draw.choice([1, 1, 1, 1000, 20_000])
        shape = {"seconds": draw.random() * 0.4, "words": words, "asks": draw.random() < 0.2}
        return submit(draw.choice(["once", "again"]), **shape)

    async def strike(blow, tool, restarts_redis):
        """The blow falls on a node that is sure to be running a task."""
        marked, key = await submit(tool, held=True)
        pid = await jobs.event(key, "begin")
        [node] = [node for node in cluster.nodes if node.process.pid == pid]
        await asyncio.gather(*(ordinary() for _ in range(TASKS_FOR_EACH_BLOW - 1)))
        node.process.send_signal(blow)
        try:
            if restarts_redis:
                cluster.redis.stop(draw.choice([signal.SIGKILL, signal.SIGTERM]))
                await asyncio.sleep(draw.random() * 1.5)
                cluster.redis.start()
            if blow != signal.SIGSTOP:
                await asyncio.to_thread(node.process.wait)
                await asyncio.to_thread(node.start)
            jobs.release(key)
            await ledger.ended(marked)
        finally:
            node.process.send_signal(signal.SIGCONT)
        assert ledger.ends[marked]["status"] == ("failed" if tool == "once" else "completed")
        assert [key, "commit", str(pid)] not in jobs.journal()
        struck.append([key, "commit", str(pid)])

    with running_cluster(JOBS) as cluster, Redis.from_url(cluster.redis.url) as admin:
        jobs.bus, struck = cluster.redis.url, []
        async with jobs.observer() as observer, remote(cluster.url) as client:
            ledger = Ledger(observer)
            async with asyncio.TaskGroup() as group:
                following = group.create_task(ledger.follow())
                for number in range(COUNT // TASKS_FOR_EACH_BLOW):
                    tool = "again" if number % 3 else "once"
                    blow = signal.Signals[BLOWS[number % len(BLOWS)]]
                    await strike(blow, tool, number % 5 in (1, 2))
                everyone = {key.decode()[-32:] for key in admin.keys(KEYS + "task:*")}
                ledger.open |= everyone - ledger.ends.keys()
                await ledger.ended(*everyone, *sent)
                following.cancel()
            for task_id, ending in ledger.ends.items():
                assert await ledger.state_of(task_id) == ending

        async def queue_is_empty():
            return not admin.xlen(KEYS + "queue")

        await eventually(queue_is_empty)
        size = sum(len(part) for one in everyone for part in admin.hvals(f"{KEYS}task:{one}"))
        assert admin.hmget(KEYS + "usage", "count", "size") == [b"%d" % len(everyone), b"%d" % size]

    assert len(sent) == COUNT
    journal = jobs.journal()
    begun = Counter(key for key, event, _ in journal if event == "begin")
    assert {count for key, count in begun.items() if key.startswith("once")} == {1}
    assert not [line for line in struck if line in journal]  # Not even once it woke.
    for task_id, (key, words) in sent.items():
        if (task := ledger.ends[task_id])["status"] == "failed":
            assert key.startswith("once") and "stopped before its end" in task["statusMessage"]
        else:
            [(word, count)] = Counter(text_of(task["result"]).split()).items()
            assert count == words and [key, "commit", word.split(":")[1]] in journal
    statuses = Counter(task["status"] for task in ledger.ends.values())
    print(dict(statuses), "run again:", sum(count > 1 for count in begun.values()))
