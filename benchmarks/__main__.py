"""The command line of `scripts/bench`."""

import argparse
import os
import resource
import sys
from fnmatch import fnmatch
from importlib import import_module

from .processes import CEILING, LOAD_CORE, PEERS, Failure, node, require
from .report import print_conditions

COMMANDS = {
    "compare": "the main table, beside the peers; draws docs/benchmark.svg (the default)",
    "wide": "many kinds of call, at two sizes, through each interface",
    "memory": "large files, idle listeners, many sessions and many callers",
    "tasks": "tasks a second, and the time from submit to result, beside fastmcp-tasks",
}


class Options(argparse.Namespace):
    def select(self, workloads):
        """The workloads, by name, that `--only` asks for."""
        for pattern in self.only or ():
            if not any(fnmatch(name, pattern) for name in workloads):
                sys.exit(f"No workload is named {pattern}. There are: {', '.join(workloads)}")
        return {
            name: workload
            for name, workload in workloads.items()
            if any(fnmatch(name, pattern) for pattern in self.only or ["*"])
        }

    def includes(self, peer):
        return not self.peers or peer in self.peers

    def uses(self, interface):
        return not self.through or interface in self.through

    @property
    def is_whole(self):
        return not (self.only or self.peers)

    def pace(self, rounds, seconds, warm_up):
        if self.smoke:
            return {"rounds": 1, "seconds": 0.02, "warm_up": 0}
        seconds = self.seconds or seconds
        return {"rounds": self.rounds or rounds, "seconds": seconds, "warm_up": warm_up}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="\n".join(f"{name:8} {purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("command", nargs="?", default="compare", choices=COMMANDS)
    add("--only", nargs="+", metavar="NAME", help="workloads, by name or pattern, such as 'http-*'")
    add("--peers", nargs="+", choices=[*PEERS, CEILING, "none"], help="run only these beside us")
    add("--through", nargs="+", choices=["http", "stdio", "stream", "start"], help="for `wide`")
    add("--rounds", type=int, help="how many times each server is timed")
    add("--seconds", type=float, help="the length of a round")
    add("--smoke", action="store_true", help="only prove that each workload works")
    return parser.parse_args(namespace=Options())


def main():
    options = parse_arguments()
    if options.command in ("compare", "wide"):
        require("wrk")
        node()
    os.sched_setaffinity(0, {LOAD_CORE})
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if options.smoke:
        print("A smoke run: its figures mean nothing.")
    try:
        import_module(f".{options.command}", __package__).run(options)
    except Failure as failure:
        sys.exit(f"Failed: {failure}")
    print_conditions()


main()
