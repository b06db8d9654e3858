"""The command line of `scripts/trial`."""

import argparse
import os
import resource
import sys
from fnmatch import fnmatch
from importlib import import_module

from benchmarks.processes import LOAD_CORE, Failure
from benchmarks.report import print_conditions

COMMANDS = {
    "hostile": "each hostile load beside a well-behaved caller, alone and then all together",
    "limits": "each field of Limits, just below and far above its bound",
    "soak": "a million mixed requests, which must leave nothing behind",
    "fuzz": "atheris on the parsers",
}


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/trial",
        description="\n".join(f"{name:8} {purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("command", choices=COMMANDS)
    add("--only", nargs="+", metavar="NAME", default=["*"], help="trials, by name or pattern")
    add("--seconds", type=float, help="the length of a hostile load, or of each fuzzer's run")
    add("--requests", type=int, help="the length of each soak")
    add("--smoke", action="store_true", help="only prove that each trial works")
    options = parser.parse_args()

    trials = import_module(f".{options.command}", __package__)
    names = [name for name in trials.NAMES if any(fnmatch(name, one) for one in options.only)]
    if not names:
        sys.exit(f"No trial has such a name. There are: {', '.join(trials.NAMES)}")
    os.sched_setaffinity(0, {LOAD_CORE})
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    failures = []
    for name in names:
        try:
            trials.run(name, options)
        except (Failure, OSError) as failure:
            failures.append(f"{name}: {str(failure) or repr(failure)}")
    print_conditions()
    if failures:
        sys.exit("\n".join(["Failed:", *failures]))


main()
