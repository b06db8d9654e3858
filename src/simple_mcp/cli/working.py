"""What the command does about tasks: work on them until told to stop, or keep out of them."""

import asyncio
import signal
import sys
from typing import Any

import click

from ..bus import RedisBus
from ..server import SimpleMCP
from ..transports.processes import ENDING_SIGNALS, on_shutdown_signal
from ..wire.logs import never_block_on_logs

TASKS = "io.modelcontextprotocol/tasks"


def keep_tasks_inline(server: SimpleMCP) -> SimpleMCP:
    """One call's process must not take other clients' tasks, and then end under them."""
    for tasks in _tasks_of(server):
        tasks.inline = True
    return server


async def work(server: SimpleMCP, concurrency: int | None) -> int:
    from ..extensions import Tasks

    if not (found := _tasks_of(server)):
        raise click.UsageError(f"{server.name} has no tasks: give a tool task=True")
    if not isinstance(server.bus, RedisBus):
        raise click.UsageError("A worker needs the Redis that its server uses: give --bus")
    tasks, told_to_stop = found[0], asyncio.Event()
    tasks.concurrency = concurrency or tasks.concurrency or Tasks().concurrency

    def stop(number: int) -> None:
        server.events.end_streams()
        told_to_stop.set()

    never_block_on_logs()
    async with server.dispatcher.lifespan.held():  # To leave it waits for the tasks.
        for number in ENDING_SIGNALS:
            signal.signal(number, lambda *_: None)
        on_shutdown_signal(stop)
        print(f"Working on up to {tasks.concurrency} tasks at once", file=sys.stderr, flush=True)
        await told_to_stop.wait()
    return 0


def _tasks_of(server: SimpleMCP) -> list[Any]:
    return [extension for extension in server.extensions if extension.name == TASKS]
