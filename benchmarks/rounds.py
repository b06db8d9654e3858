"""Timing contestants side by side, in rounds that take turns, so that drift hits all alike."""

import statistics
from contextlib import ExitStack
from typing import NamedTuple

from .drivers import http, stdio, stream
from .processes import Failure

DRIVERS = {
    "http": http.drive,
    "stdio": stdio.drive,
    "stream": stream.drive,
    "start": stdio.drive_starts,
}


class Figure(NamedTuple):
    # The median, in calls a second.
    rate: float
    # Half the range of the rounds, as a share of the median.
    spread: float
    extra_mebibytes: float | None


def race(interface, contestants, *, rounds, seconds, warm_up):
    """`contestants` maps labels to (implementation, workload). Returns a `Figure` for each."""
    samples = {label: [] for label in contestants}
    with ExitStack() as stack:
        runs = {}
        try:
            for label, (implementation, workload) in contestants.items():
                runs[label] = stack.enter_context(DRIVERS[interface](implementation, workload))
                if warm_up:
                    runs[label](warm_up)
            for _ in range(rounds):
                for label, run in runs.items():
                    samples[label].append(run(seconds))
                runs = dict(reversed(runs.items()))
        except Failure as failure:
            raise Failure(f"{label}, {interface}: {failure}") from None
    return {label: _summary(taken) for label, taken in samples.items()}


def _summary(samples):
    rates = [sample.rate for sample in samples]
    median = statistics.median(rates)
    return Figure(median, (max(rates) - min(rates)) / 2 / median, samples[-1].extra_mebibytes)
