"""The main table: simple-mcp beside its peers, with a goal for each row."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import chart
from .processes import CEILING, FASTMCP, HERE, MCP, OURS, PEERS, TINY, UNDER_UVICORN, scratch
from .report import Table, number, times, verdict
from .rounds import race
from .workloads import Workload, echo, image, table, tool_list

COLUMNS = [OURS, *PEERS, CEILING]
EXTRA_MEBIBYTES = 16


class Row(NamedTuple):
    title: str
    interface: str
    workload: Callable[[], Workload]
    # As a multiple of the fastest peer.
    goal: float | None
    ceiling: bool = False
    # The size of the file that each call sends.
    mebibytes: int = 0
    ours: str = OURS

    def show(self, figure):
        if self.interface == "start":
            return f"{number(1000 / figure.rate)} ms"
        if self.mebibytes:
            return f"{number(figure.rate * self.mebibytes)} MiB/s"
        return f"{number(figure.rate)}/s"

    def cell(self, figure):
        extra = f", {number(figure.extra_mebibytes)} MiB extra" if self.mebibytes else ""
        return f"{self.show(figure)} ±{figure.spread:.0%}{extra}"


def rows(smoke):
    size = 1 if smoke else 256
    threaded = partial(echo, tool="plain_echo", peers=(MCP, FASTMCP))
    return {
        "http-echo": Row("HTTP, async echo tool", "http", echo, 3.5, ceiling=True),
        "http-typed": Row("HTTP, a dataclass of 20 rows", "http", partial(table, 20), 4),
        "http-threaded": Row("HTTP, plain (threaded) echo tool", "http", threaded, 5),
        "http-list": Row("HTTP, tools/list of 100 tools", "http", partial(tool_list, 100), 12),
        "http-image": Row(
            f"HTTP, a {size} MiB file as an image", "http", partial(image, size), 12, mebibytes=size
        ),
        "stdio-serial": Row(
            "stdio, one call at a time", "stdio", partial(echo, in_flight=1), 2, ceiling=True
        ),
        "stdio-parallel": Row("stdio, 32 calls in flight", "stdio", echo, 3, ceiling=True),
        "cold-start": Row("From process start to the first reply", "start", echo, 3, ceiling=True),
        "http-uvicorn": Row(
            "HTTP, async echo under `uvicorn module:app`",
            "http",
            partial(echo, peers=(TINY,)),
            None,
            ours=UNDER_UVICORN,
        ),
    }


def measure(row, options):
    workload = row.workload()
    others = [*workload.peers, *([CEILING] if row.ceiling else [])]
    contestants = {OURS: (row.ours, workload)}
    contestants |= {name: (name, workload) for name in others if options.includes(name)}
    # For a file or a start, the first answer, which is checked whole, is the warm-up.
    pace = options.pace(rounds=3, seconds=1, warm_up=1)
    if row.mebibytes or row.interface == "start":
        pace["warm_up"] = 0
    return race(row.interface, contestants, **pace)


def run(options):
    output = Table("Beside the peers", "Workload", *COLUMNS, "Ratio", "Goal")
    bars = []
    for row in options.select(rows(options.smoke)).values():
        figures = measure(row, options)
        cells = [row.cell(figures[name]) if name in figures else "–" for name in COLUMNS]
        ratio = goal = "–"
        if peers := [name for name in PEERS if name in figures]:
            fastest = max(peers, key=lambda name: figures[name].rate)
            lead = figures[OURS].rate / figures[fastest].rate
            ratio = f"{times(lead)} {fastest}"
            if row.goal:
                goal = judge(row, lead, figures[OURS])
                ours, theirs = row.show(figures[OURS]), row.show(figures[fastest])
                bars.append(chart.Pair(row.title, lead, ours, f"{theirs}, {fastest}"))
        output.row(row.title, *cells, ratio, goal)
    print("\nMedians, ± half the range of the rounds. The ratio is to the fastest peer.")
    print("The ceiling is a bare ASGI app under uvicorn, or a Python loop that answers each line.")
    if options.is_whole:
        folder = scratch() if options.smoke else HERE.parent / "docs"
        folder.mkdir(exist_ok=True)
        (folder / "benchmark.svg").write_text(chart.draw(bars), encoding="utf-8")


def judge(row, lead, ours):
    if not row.mebibytes:
        return f"{row.goal}×: {verdict(lead >= row.goal)}"
    met = lead >= row.goal and ours.extra_mebibytes <= EXTRA_MEBIBYTES
    return f"{row.goal}× in {EXTRA_MEBIBYTES} MiB: {verdict(met)}"
