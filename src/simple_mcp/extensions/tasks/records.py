"""A task as it is stored, and the one way that it changes: atomically, from the state last seen."""

import logging
import time
from collections.abc import Callable
from copy import copy
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Protocol, Self

import msgspec

from ... import MCPError

JSON = dict[str, Any]
logger = logging.getLogger("simple_mcp")

INTERNAL_ERROR = -32603
# A task's parts are its record, its request, and the chunks of a large result by number.
RECORD, REQUEST = "record", "request"
# A record may grow by this much in a full store, so that a task can always end.
SLACK = 16 * 1024
# The digit is the version of the messages, which only say that something has changed.
CHANGES = "!1/tasks/"


class Record(msgspec.Struct, omit_defaults=True):
    version: Literal[1]
    id: str
    subject: str | None
    scopes: list[str]
    created: float
    updated: float
    # From its creation. It starts as `retention`, and grows if the task takes long.
    ttl: float
    retention: float
    retries: int
    status: Literal["working", "input_required", "completed", "failed", "cancelled"] = "working"
    message: str | None = None
    # How often it has been queued. Only the entry with this number counts.
    ticket: int = 1
    # While it runs: its entry in the queue, and the one attempt that may write.
    entry: str | None = None
    attempt: str | None = None
    rounds: int = 0
    # Each open one, by the key that the client sees, with the key that the tool gave it.
    questions: dict[str, tuple[str, JSON]] = {}
    answers: JSON = {}
    # The result is these chunks, and then `tail`.
    chunks: int = 0
    tail: bytes = b""
    error: JSON | None = None

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        return msgspec.json.decode(stored, type=cls)

    def awaits(self, entry: "Entry") -> bool:
        return self.status == "working" and self.ticket == entry.ticket

    @property
    def has_ended(self) -> bool:
        return self.status not in ("working", "input_required")

    @property
    def seconds_left(self) -> float:
        return self.created + self.ttl - time.time()

    def keep_alive(self) -> None:
        """It must not expire while it runs, nor just after."""
        if self.seconds_left < self.retention / 2:
            self.ttl += self.retention - self.seconds_left

    def become(self, status: Any) -> None:
        """Any attempt that runs has lost it."""
        self.status, self.message, self.entry, self.attempt = status, None, None, None
        self.chunks, self.questions = 0, {}
        self.answers = self.answers if status == "working" else {}
        self.keep_alive()

    def queue(self) -> None:
        self.become("working")
        self.ticket += 1

    def ask(self, questions: JSON, message: str | None) -> None:
        self.become("input_required")
        self.message = message
        self.rounds += 1
        suffix = f"~{self.rounds}" if self.rounds > 1 else ""  # No key may come twice.
        self.questions = {key + suffix: (key, one) for key, one in questions.items()}

    def complete(self, chunks: int, tail: bytearray) -> None:
        self.become("completed")
        self.chunks, self.tail = chunks, bytes(tail)

    def fail(self, error: MCPError) -> None:
        self.become("failed")
        self.message, data = storable(error.message), error.data
        self.error = {"code": error.code, "message": storable(error.message, None)}
        self.error |= {} if data is None else {"data": data}

    @property
    def summary(self) -> JSON:
        """What every answer about it has. The longer it takes, the less often a client need ask."""
        fields = {
            "taskId": self.id,
            "status": self.status,
            "createdAt": _iso(self.created),
            "lastUpdatedAt": _iso(self.updated),
            "ttlMs": round(self.ttl * 1000),
            "pollIntervalMs": int(min(max(10, (time.time() - self.created) * 200), 2000)),
        }
        return fields | ({"statusMessage": self.message} if self.message else {})


class Entry(NamedTuple):
    """A place in the queue. Once a worker has taken it, it is that worker's lease."""

    id: str
    task_id: str
    ticket: int


class Change(msgspec.Struct, omit_defaults=True):
    """What a store does in the same step as it writes a task's parts."""

    id: str
    subject: str | None = None
    # From now on, if that is to change.
    milliseconds_left: int | None = None
    # A ticket, and then the ids of entries.
    queued: int | None = None
    renewed: str | None = None
    finished: str | None = None
    dropped: list[str] = []
    announced: bool = False


class Store(Protocol):
    async def load(self, task_id: str, *parts: str) -> list[bytes | None]: ...

    async def apply(self, change: Change, old: bytes, parts: dict[str, bytes]) -> bool:
        """False if the record is not `old`, which a new one has empty. A limit is an `MCPError`."""

    async def take(self, count: int) -> list[Entry]:
        """Wait a little for entries that nobody has taken."""

    async def take_abandoned(self, lease: float) -> list[Entry]:
        """Entries that were taken, and have not been renewed for this long."""

    async def forget(self, entry: Entry) -> None: ...

    def wake(self) -> None:
        """Have `take` return soon."""


class Records:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def load(self, task_id: str) -> Record | None:
        [stored] = await self.store.load(task_id, RECORD)
        return Record.decode(stored) if stored else None

    async def create(self, record: Record, request: bytes) -> None:
        change = Change(record.id, record.subject, round(record.ttl * 1000), record.ticket)
        await self.store.apply(change, b"", {REQUEST: request, RECORD: msgspec.json.encode(record)})

    async def change(
        self, known: Record, step: Callable[[Record], bool], **parts: bytes
    ) -> Record | None:
        """Store what `step` makes of it, with `parts`. None if it is gone, or `step` declines.

        `step` runs again if another node came first. It replaces a dict rather than change it.
        """
        old, stored = known, msgspec.json.encode(known)
        while step(new := copy(old)):
            change = _change_between(old, new)
            if await self.store.apply(change, stored, parts | {RECORD: msgspec.json.encode(new)}):
                return new
            if not (latest := (await self.store.load(old.id, RECORD))[0]):
                break
            old, stored = Record.decode(latest), latest
        return None

    async def give_up(self, entry: Entry) -> None:
        """No node will finish it. If its task had begun, that has used up an attempt."""

        def step(record: Record) -> bool:
            is_due, has_begun = record.awaits(entry), bool(record.entry)
            if has_begun and not record.retries:
                cause = "The node that ran the task stopped before its end"
                record.fail(MCPError(INTERNAL_ERROR, cause))
            else:
                record.retries -= has_begun
                record.queue()
            return is_due

        record = await self.load(entry.task_id)
        if record and (changed := await self.change(record, step)) and record.entry:
            fate = "has failed" if changed.has_ended else "will run again"
            logger.warning("The node that ran the task %s has stopped, and it %s", record.id, fate)
        await self.store.forget(entry)


def _change_between(old: Record, new: Record) -> Change:
    shows = (new.status, new.message, new.questions) != (old.status, old.message, old.questions)
    new.updated = time.time() if shows else old.updated
    return Change(
        new.id,
        new.subject,
        milliseconds_left=round(new.seconds_left * 1000) if new.ttl != old.ttl else None,
        queued=new.ticket if new.ticket != old.ticket else None,
        renewed=new.entry and old.entry,
        finished=None if new.entry else old.entry,
        dropped=[*map(str, range(new.chunks, old.chunks)), *([REQUEST] if new.has_ended else [])],
        announced=shows,
    )


def storable(text: str, length: int | None = 1000) -> str:
    """With no lone surrogate, and by default within `SLACK` however it is escaped."""
    return text[:length].encode(errors="replace").decode()


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
