"""Admission: counting what callers hold of each shared limit, so that none can take it all."""

import os
import sys
from collections.abc import Callable

from .errors import MCPError, unavailable
from .limits import Limits
from .logs import warn

# How much one subject may hold of what the others leave. So a second one leaves room for a third.
SHARE = 0.75
# Input up to this size is not weighed: the limits on the number of calls bound it well enough.
SMALL_INPUT = 1024
# Input past the first size is weighed by so many samples of the last.
COUNTED_SIZE, SAMPLES, SAMPLE_SIZE = 4096, 32, 32


class Quota:
    """One field of `Limits`. Callers with no subject can't be told apart, and have no share."""

    SHARE = SHARE

    def __init__(self, limits: Limits, name: str) -> None:
        self.name = name
        self.bound: int = getattr(limits, name)
        self.used = 0
        self.held: dict[str | None, int] = {}
        # Has something give way for this subject, and tells if anything did.
        self.reclaim: Callable[[Quota, str | None], bool] = lambda quota, subject: False

    def lower_to(self, bound: int, cause: str) -> None:
        if bound < self.bound:
            self.bound, self.name = bound, f"{self.name}, lowered to fit Limits.{cause}"

    def try_take(self, subject: str | None, amount: int = 1) -> bool:
        own, free = self.held.get(subject, 0), self.bound - self.used
        if amount > free or (subject and own and own + amount > SHARE * (own + free)):
            return False
        self.held[subject] = own + amount
        self.used += amount
        return True

    def take(self, subject: str | None, amount: int = 1) -> None:
        while not self.try_take(subject, amount):
            if not self.reclaim(self, subject):
                raise self.refusal(of_share=self.used + amount <= self.bound)

    def refusal(self, *, of_share: bool = False) -> MCPError:
        return refusal(self.name, self.bound, of_share=of_share)

    def give_back(self, subject: str | None, amount: int = 1) -> None:
        self.used -= amount
        if left := self.held.pop(subject, 0) - amount:
            self.held[subject] = left


class Reservation:
    """An amount that is held until the last reference to this goes. Calls may share one."""

    def __init__(self, quota: Quota, subject: str | None) -> None:
        self.amount = 0
        self._quota = quota
        self._subject = subject

    def resize(self, amount: int) -> None:
        if amount > self.amount:
            self._quota.take(self._subject, amount - self.amount)
        elif amount < self.amount:
            self._quota.give_back(self._subject, self.amount - amount)
        self.amount = amount

    def move_to(self, quota: Quota) -> bool:
        if quota is self._quota or not quota.try_take(self._subject, self.amount):
            return False
        self._quota.give_back(self._subject, self.amount)
        self._quota = quota
        return True

    def __del__(self) -> None:
        self.resize(0)


class Quotas:
    """Those of one server."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.calls = Quota(limits, "calls")
        self.queued_calls = Quota(limits, "queued_calls")
        self.input_size = Quota(limits, "input_size")
        # What has given way, but is kept by a thread or a cleanup that goes on.
        self.abandoned = Quota(limits, "calls")
        self.abandoned_input = Quota(limits, "input_size")
        self.questions = Quota(limits, "questions")
        self.listeners = Quota(limits, "listeners")
        self.token_checks = Quota(limits, "token_checks")
        self.spool_size = Quota(limits, "spool_size")


def refusal(name: str, bound: int, *, of_share: bool = False) -> MCPError:
    whose = "This caller is over its share of" if of_share else "The server is over"
    cause = f"{whose} the limit of {bound} (Limits.{name})"
    warn("Refused: %s", cause, kind=name)
    return unavailable(cause)


def weigh(encoded: bytes) -> int:
    """About the memory that this JSON takes once decoded, which for `{},` is 25 times its size."""
    sample, size = encoded, len(encoded)
    if size > COUNTED_SIZE:  # At places that the sender can't foresee, and that no pattern evades.
        starts = [dice % size for dice in memoryview(os.urandom(4 * SAMPLES)).cast("I")]
        sample = b"".join([encoded[start : start + SAMPLE_SIZE] for start in starts])
    objects = 100 * (sample.count(b"{") + sample.count(b"[")) + 30 * sample.count(b",")
    return sys.getsizeof(encoded) + size + objects * size // (len(sample) or 1)
