"""Admission of token checks, so that a flood of bad tokens leaves room for good ones."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..wire.errors import AuthError
from ..wire.quotas import Quota
from ..wire.users import User

# Tokens that have not passed yet have one subject's share between them.
STRANGERS = "(strangers)"
KNOWN_TOKENS = 16_384
WAIT_SECONDS = 0.5
# It waits up to this many times, while tokens pass so fast that its line would be gone by then.
WAITS = 20


class Line(dict[asyncio.Event, None]):
    """The checks that wait for one subject's places, as an ordered set."""

    passed = 0


class TokenChecks:
    """A token that has passed is counted under its subject. It is still checked every time."""

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._subjects: OrderedDict[int, str] = OrderedDict()
        self._waiting: dict[str, Line] = {}

    async def run(self, check: Callable[[str], Awaitable[User]], token: str) -> User:
        digest = hash(token)  # Strong enough, since it only decides whose share is used.
        subject = self._subjects.get(digest, STRANGERS)
        if not (self._quota.try_take(subject) or await self._wait_for_place(subject)):
            self._quota.take(subject)
        try:
            user = await check(token)
        except AuthError:
            self._subjects.pop(digest, None)
            raise
        finally:
            self._give_back(subject)
        if line := self._waiting.get(subject):
            line.passed += 1
        self._subjects[digest] = user.subject
        self._subjects.move_to_end(digest)
        if len(self._subjects) > KNOWN_TOKENS:
            self._subjects.popitem(last=False)
        return user

    async def _wait_for_place(self, subject: str) -> bool:
        admitted, line = asyncio.Event(), self._waiting.setdefault(subject, Line())
        line[admitted], passed = None, line.passed
        try:
            for waits in range(1, WAITS + 1):
                with suppress(TimeoutError):
                    async with asyncio.timeout(WAIT_SECONDS):
                        return await admitted.wait()
                await asyncio.sleep(0)  # After a long turn, the checks that have ended come first.
                if (line.passed - passed) * WAITS < len(line) * waits:
                    break
            return admitted.is_set()
        except asyncio.CancelledError:
            if admitted.is_set():
                self._give_back(subject)
            raise
        finally:
            if not admitted.is_set():
                self._stop_waiting(subject, admitted)

    def _give_back(self, subject: str) -> None:
        self._quota.give_back(subject)
        for waiter, line in self._waiting.items():
            if self._quota.try_take(waiter):
                # The newest goes first, so that a caller who comes after a burst is not behind it.
                admitted = next(reversed(line))
                self._stop_waiting(waiter, admitted)
                return admitted.set()
        return None

    def _stop_waiting(self, subject: str, admitted: asyncio.Event) -> None:
        del self._waiting[subject][admitted]
        if not self._waiting[subject]:
            del self._waiting[subject]
