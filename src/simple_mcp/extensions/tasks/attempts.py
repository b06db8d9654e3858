"""One run of a task. Each of its changes holds only while the record still names it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec

from ... import MCPError, SimpleMCP, ToolError
from ...bus import BusError
from ..deferral import Deferred
from .records import INTERNAL_ERROR, JSON, RECORD, REQUEST, Entry, Record, Records, logger, storable

T = TypeVar("T")

CHUNK_SIZE = 256 * 1024
# The end of a result stays in the record, if it is no larger.
TAIL_SIZE = 4096
RETRY_SECONDS = 0.25
# A renewal also stores progress and finds a cancellation. The first comes soon, and then fewer.
FIRST_RENEWAL_SECONDS, RENEWAL_SECONDS = 0.05, 1


class Node(Protocol):
    server: SimpleMCP
    records: Records
    lease: float
    is_draining: bool
    patience: asyncio.Future[None]


class Lost(MCPError):
    """The task is no longer this attempt's: it was cancelled, has expired, or was given up on."""

    def __init__(self) -> None:
        super().__init__(INTERNAL_ERROR, "The task has passed on")


class Attempt:
    # As it was last seen.
    _record: Record

    def __init__(self, node: Node, entry: Entry) -> None:
        self._node, self._records, self._entry = node, node.records, entry
        # Not the entry's, which a Redis that has lost its last writes gives out again.
        self._id = os.urandom(8).hex()
        self._turn = asyncio.Lock()
        self._message: str | None = None
        self._chunks = 0
        self._unstored = bytearray()

    async def run(self) -> None:
        records, task_id = self._records, self._entry.task_id
        stored, request = await _retried(records.store.load, task_id, RECORD, REQUEST)
        if not (stored and request):
            return await records.store.forget(self._entry)
        if not (record := await _retried(records.change, Record.decode(stored), self._claim)):
            return await records.give_up(self._entry)
        self._record = record
        if self._node.is_draining:  # Nothing has run yet, so this costs no attempt.
            return await self._change(Record.queue)
        deferred = Deferred.decode(request)
        deferred.answers |= record.answers
        del request
        async with deferred.run(self._node.server, self._write, self._report) as outcome:
            await self._renew_until(outcome)
            if outcome.cancelled() or not outcome.done():
                return await records.give_up(self._entry)
            try:
                return await self._conclude(outcome, deferred)
            except Exception as error:  # What it gave can't be stored.
                return await self._fail(error)

    def _claim(self, record: Record) -> bool:
        is_due = record.awaits(self._entry) and (not record.entry or record.attempt == self._id)
        record.entry, record.attempt = self._entry.id, self._id
        record.keep_alive()
        return is_due

    async def _change(self, step: Callable[[Record], object], **parts: bytes) -> None:
        def fenced(record: Record) -> bool:
            is_ours = record.entry and record.attempt == self._id and record.chunks >= self._chunks
            step(record)
            return bool(is_ours)

        async with self._turn:
            if not (record := await self._records.change(self._record, fenced, **parts)):
                raise Lost
            self._record = record

    async def _persist(self, step: Callable[[Record], object], **parts: bytes) -> None:
        await _retried(self._change, step, **parts)

    def _renew(self, record: Record) -> None:
        record.message = self._message
        record.keep_alive()

    async def _renew_until(self, outcome: asyncio.Future[Any]) -> None:
        ends, pause = [outcome, self._node.patience], FIRST_RENEWAL_SECONDS
        longest = min(RENEWAL_SECONDS, self._node.lease / 4, self._record.retention / 4)
        while not (await asyncio.wait(ends, timeout=pause, return_when=asyncio.FIRST_COMPLETED))[0]:
            pause = min(2 * pause, longest)
            with suppress(BusError):
                await self._change(self._renew)

    def _report(self, progress: JSON) -> None:
        numbers = (f"{progress[key]:.15g}" for key in ("progress", "total") if key in progress)
        amount, message = "/".join(numbers), storable(str(progress.get("message") or ""))
        self._message = f"{message} ({amount})" if message and amount else message or amount

    async def _write(self, piece: bytes, commits: bool) -> None:
        """A full store, or the loss of the task, shows while the scopes can still roll back."""
        self._unstored += piece
        try:
            await self._store_all_but(TAIL_SIZE if commits else CHUNK_SIZE)
            if commits:
                await self._persist(self._renew)
        except Lost:
            await asyncio.Future()  # The next renewal finds that too, and cancels the call.

    async def _store_all_but(self, size: int) -> None:
        while len(self._unstored) > size:
            number, chunk = self._chunks, {str(self._chunks): bytes(self._unstored[:CHUNK_SIZE])}
            await self._persist(partial(_count_chunks, number + 1), **chunk)
            self._chunks += 1
            del self._unstored[:CHUNK_SIZE]
            await asyncio.sleep(0)

    async def _conclude(self, outcome: asyncio.Future[JSON], deferred: Deferred) -> None:
        try:
            if questions := outcome.result():
                return await self._ask(questions, deferred.encode())
        except ToolError as error:
            text = {"type": "text", "text": storable(error.message, None)}
            result = {"content": [text], "isError": True, "resultType": "complete"}
            self._chunks, self._unstored = 0, bytearray(msgspec.json.encode(result))
        except MCPError as error:
            return await self._fail(error)
        await self._store_all_but(TAIL_SIZE)
        return await self._persist(lambda record: record.complete(self._chunks, self._unstored))

    async def _fail(self, error: Exception) -> None:
        log_unexpected(error)
        told = error if isinstance(error, MCPError) else MCPError(INTERNAL_ERROR, "Internal error")
        await self._persist(lambda record: record.fail(told))

    async def _ask(self, questions: JSON, request: bytes) -> None:
        if self._record.rounds >= (bound := self._node.server.limits.rounds):
            cause = f"The rounds of questions are over the limit of {bound} (Limits.rounds)"
            raise MCPError(INTERNAL_ERROR, cause)
        await self._persist(
            lambda record: record.ask(questions, self._message), **{REQUEST: request}
        )


def _count_chunks(chunks: int, record: Record) -> None:
    record.chunks = chunks


async def _retried(operation: Callable[..., Awaitable[T]], *arguments: Any, **named: Any) -> T:
    """Through an outage. Every change is conditional, and so safe to try again."""
    while True:
        with suppress(BusError):
            return await operation(*arguments, **named)
        await asyncio.sleep(RETRY_SECONDS)


def log_unexpected(error: Exception) -> None:
    if not isinstance(error, MCPError):  # Its client is told, or the bus has logged its cause.
        logger.error("A task could not be worked on", exc_info=error)
