"""Tasks: a tool call that outlasts its request, and that any node runs and answers for."""

import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ... import AuthError, Context, MCPError
from ...bus import Mailbox, RedisBus
from ..deferral import Deferred, is_resumed
from ..seam import Extension, Method, RawJson, depend_on
from .records import CHANGES, INTERNAL_ERROR, JSON, Record, Records
from .worker import Worker

NAME = "io.modelcontextprotocol/tasks"
TASK_ID = re.compile(r"[0-9a-f]{32}")
INVALID_PARAMS, MISSING_CAPABILITY = -32602, -32021


@dataclass(frozen=True, kw_only=True)
class Task:
    """How a tool runs as a task. `before` is a dependency that may ask before the task is made."""

    required: bool = False
    retries: int = 0
    ttl: float = 3600
    before: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.retries < 0 or not 0 < self.ttl < 10**9:
            raise ValueError("retries is not negative, and ttl is in seconds and above zero")


class Tasks(Extension):
    """`concurrency` is how many tasks this node runs at once. One that is silent for `lease`
    seconds counts as dead.
    """

    # For a process that makes one call and ends: it makes no task, and takes none from others.
    inline = False

    def __init__(self, *, concurrency: int = 8, lease: float = 30) -> None:
        if concurrency < 0 or not 0 < lease < 10**9:
            raise ValueError("concurrency is not negative, and lease is in seconds and above zero")
        handlers = {"get": self._get, "update": self._update, "cancel": self._cancel}
        methods = {f"tasks/{name}": Method(fn, named_by="taskId") for name, fn in handlers.items()}
        super().__init__(NAME, methods=methods, eras=("modern",))
        self.concurrency, self.lease = concurrency, lease
        self._worker: Worker | None = None

    def define(self, definition: Any) -> Any:
        if not (task := getattr(definition, "task", None)):
            return definition
        if task is not True and not isinstance(task, Task):
            raise TypeError("task takes True or a simple_mcp.extensions.Task")
        start = partial(self._start, Task() if task is True else task, list(definition.scopes))
        return definition.changed(intercept=start)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self.inline:
            yield
            return
        self._worker = Worker(self.server, self._records, self.concurrency, self.lease)
        try:
            async with self._worker.working():
                yield
        finally:
            self._worker = None

    def drain(self) -> None:
        if self._worker:
            self._worker.drain()

    async def listen(self, ctx: Context, wanted: JSON) -> AsyncGenerator[JSON, None]:
        if (task_ids := wanted.get("taskIds")) is None:
            yield {}
            return
        self._require_declared(ctx)
        limits = self.server.limits
        if not isinstance(task_ids, list) or len(task_ids) > limits.subscriptions:
            cause = f"taskIds is a list of up to {limits.subscriptions} (Limits.subscriptions)"
            raise MCPError(INVALID_PARAMS, cause)
        records = [record for one in task_ids if (record := await self._owned(ctx, one))]
        last_sent = {record.id: 0.0 for record in records if _scope_error(ctx, record) is None}
        channels = [CHANGES + task_id for task_id in last_sent]
        async with self.server.bus.subscribe(Mailbox(limits.backlog), *channels) as mailbox:
            yield {"taskIds": list(last_sent)}
            for task_id in last_sent:  # It may have changed just before.
                mailbox.put("", {"id": task_id})
            async for change in mailbox:
                record = await self._records.load(change["id"])
                if record and record.updated != last_sent[record.id]:
                    last_sent[record.id] = record.updated
                    state = self._state(record)
                    yield {"jsonrpc": "2.0", "method": "notifications/tasks", "params": state}

    @cached_property
    def _records(self) -> Records:
        server = self.server
        if isinstance(server.bus, RedisBus):
            from .redis import RedisStore

            return Records(RedisStore(server.bus, server.limits, server.name))
        if not server.is_alone or not self.concurrency:
            raise RuntimeError(
                "Tasks need Redis as the bus (bus= or --bus) where another process may serve or "
                "run them: with notify=, another bus, --workers or concurrency=0"
            )
        from .memory import MemoryStore

        return Records(MemoryStore(server.bus, server.limits))

    async def _start(self, task: Task, scopes: list[str], ctx: Context) -> JSON | None:
        runs_here = self.inline or is_resumed(ctx)
        if task.required and not runs_here:
            self._require_declared(ctx)
        if task.before:  # At each run, or a later question could be taken for one of its own.
            await depend_on(ctx, task.before)
        if runs_here or self.declared_by(ctx) is None:
            return None
        now, subject = time.time(), ctx.user.subject if ctx.user else None
        task_id, ttl = os.urandom(16).hex(), float(task.ttl)  # As a decoded record has it.
        record = Record(1, task_id, subject, scopes, now, now, ttl, ttl, task.retries)
        await self._records.create(record, Deferred.of(ctx).encode())
        return record.summary | {"resultType": "task"}

    async def _get(self, ctx: Context) -> JSON:
        return self._state(await self._named(ctx))

    async def _update(self, ctx: Context) -> JSON:
        known, responses = await self._named(ctx), ctx.params.get("inputResponses")
        if not isinstance(responses, dict):
            raise MCPError(INVALID_PARAMS, 'Invalid params: "inputResponses" must be an object')

        def step(record: Record) -> bool:
            answered = record.questions.keys() & responses.keys()
            for key in answered:
                answer = Deferred.checked_answer(*record.questions[key], responses[key])
                record.answers = record.answers | answer
            record.questions = {k: one for k, one in record.questions.items() if k not in answered}
            if answered and not record.questions:
                record.queue()
            return bool(answered)

        await self._records.change(known, step)
        return {}

    async def _cancel(self, ctx: Context) -> JSON:
        def step(record: Record) -> bool:
            is_open = not record.has_ended
            record.become("cancelled")
            return is_open

        await self._records.change(await self._named(ctx), step)
        return {}

    def _state(self, record: Record) -> JSON:
        state = record.summary
        if record.status == "completed":
            state["result"] = RawJson(self._result(record) if record.chunks else record.tail)
        elif record.status == "input_required":
            state["inputRequests"] = {key: one for key, (_, one) in record.questions.items()}
        return state | ({"error": record.error} if record.error else {})

    async def _result(self, record: Record) -> AsyncIterator[bytes]:
        for number in range(record.chunks):
            [chunk] = await self._records.store.load(record.id, str(number))
            if chunk is None:
                raise MCPError(INTERNAL_ERROR, "The task expired while its result was read")
            yield chunk
        yield record.tail

    async def _named(self, ctx: Context) -> Record:
        self._require_declared(ctx)
        if (record := await self._owned(ctx, ctx.params.get("taskId"))) is None:
            raise MCPError(INVALID_PARAMS, "Unknown task: it may have expired")
        if refusal := _scope_error(ctx, record):
            raise refusal
        return record

    async def _owned(self, ctx: Context, task_id: object) -> Record | None:
        """Another caller's task is as unknown as one that never was."""
        if not (isinstance(task_id, str) and TASK_ID.fullmatch(task_id)):
            return None
        record = await self._records.load(task_id)
        return record if record and record.subject == (ctx.user and ctx.user.subject) else None

    def _require_declared(self, ctx: Context) -> None:
        if self.declared_by(ctx) is None:
            needed: JSON = {"requiredCapabilities": {"extensions": {NAME: {}}}}
            # A handshake client may take any other status for the end of its session.
            status = None if ctx.protocol_version >= "2026-07-28" else 200
            cause = f"This needs a client that declares {NAME}, on revision 2026-07-28"
            raise MCPError(MISSING_CAPABILITY, cause, needed, status=status)


def _scope_error(ctx: Context, record: Record) -> AuthError | None:
    if set(record.scopes) <= set(ctx.user.scopes if ctx.user else ()):
        return None
    return AuthError("The token lacks a required scope", scopes=record.scopes)
