"""Many kinds of call, at two sizes and through each interface, to find what lags."""

import multiprocessing
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.support.messages import HANDSHAKE

from . import workloads
from .drivers import http
from .issuer import bearer, jwt_options
from .processes import MCP, MIB, OURS, PEERS, TINY, TYPESCRIPT, Failure, launch
from .report import Table, number, times, verdict
from .rounds import race
from .servers.bodies import NOTE
from .workloads import ACCEPT, Workload, call, echo, read, rows, text

# For each interface, the first of these that can do a workload runs beside us.
FASTEST = {
    "http": (TINY, TYPESCRIPT, MCP),
    "stdio": (TYPESCRIPT, TINY, MCP),
    "start": (TYPESCRIPT,),
    "stream": (),
}
# Ten times the input may take this many times as long, with room for noise.
LINEAR = 12
# What "costs the same" allows for noise.
SAME = 0.85

FIELDS = {"id": "integer", "name": "string", "score": "number", "active": "boolean"}
FIELDS |= {"tags": "array", "place": "object", "note": ["string", "null"]}
ROW_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
}
SCHEMA = {"type": "object", "properties": {"rows": {"type": "array", "items": ROW_SCHEMA}}}


def echo_of(size, **options):
    return echo("x" * size, **options)


def awaiting(count):
    return call("pause", {"times": count}, text("done"))


def with_middleware(count):
    return workloads.progress(count, peers=(MCP,)).given(middleware=1)


def models(count):
    return call("models", rows(count), {"structuredContent": rows(count)}, peers=(TINY, MCP))


def written_schema(count):
    counting = call("count_rows", rows(count), text(str(count)), peers=(TYPESCRIPT,))
    return counting.given(schema=SCHEMA)


def non_ascii(size):
    return echo("é漢字—🙂\u2028я ñ\n" * (size // 10))


def reply_as(media_type, size):
    return echo_of(size, headers={"Accept": media_type}, peers=())


def question(size):
    asked = {"inputRequests": {"confirm": {"params": {"message": "x" * size}}}}
    return call("confirm", {"text": "x" * size}, asked, peers=(TINY, TYPESCRIPT))


def answer(size):
    return question(size).but(expected=text("accept"), answers={"confirm": ACCEPT})


def mounted(depth):
    return echo(tool="in_" * depth + "echo").given(define=["echo"], depth=depth)


def kept_table(count):
    """Rows that exist already, so that only the writing of them is timed."""
    return call("kept_table", {"count": count}, {}, in_flight=1)


def beside_node(workload):
    """For many records the TypeScript SDK is the fastest peer, over HTTP too."""
    return lambda size: workload(size).but(peers=(TYPESCRIPT,))


def start_up(count):
    return echo().given(tools=count)


class Kind(NamedTuple):
    workload: Callable[[int], Workload]
    size: int
    unit: str
    interfaces: tuple = ("http", "stdio", "stream")
    # What the peer does, if it can't do the same.
    theirs: Callable[[int], Workload] | None = None


KINDS = {
    "handshake": Kind(partial(echo_of, version=HANDSHAKE), 100, "characters"),
    "awaiting": Kind(awaiting, 1, "awaits"),
    "progress": Kind(workloads.progress, 3, "notifications"),
    "middleware": Kind(with_middleware, 3, "notifications"),
    "pydantic": Kind(models, 20, "rows"),
    "listed-rows": Kind(beside_node(workloads.table), 300, "rows"),
    "sync-rows": Kind(beside_node(workloads.export), 3000, "rows", theirs=workloads.table),
    "async-rows": Kind(
        beside_node(partial(workloads.export, tool="async_export")),
        3000,
        "rows",
        theirs=workloads.table,
    ),
    "records": Kind(beside_node(workloads.records), 300, "rows"),
    "scopes": Kind(
        lambda count: echo().given(scopes=count), 1, "middleware", theirs=lambda _: echo()
    ),
    "mounted": Kind(mounted, 1, "deep", theirs=lambda _: echo()),
    "written-schema": Kind(written_schema, 20, "rows"),
    "small-argument": Kind(workloads.argument, 1024, "bytes"),
    "large-argument": Kind(workloads.argument, MIB // 2, "bytes"),
    "small-result": Kind(workloads.result, 1024, "bytes"),
    "large-result": Kind(workloads.result, MIB // 2, "bytes"),
    "sync-chunks": Kind(partial(workloads.chunks, "sync_chunks"), 1_000_000, "chunks"),
    "async-chunks": Kind(partial(workloads.chunks, "async_chunks"), 1_000_000, "chunks"),
    "non-ascii": Kind(non_ascii, 1000, "characters"),
    "sse": Kind(partial(reply_as, "text/event-stream"), 100, "characters", ("http",)),
    "ndjson": Kind(partial(reply_as, "application/x-ndjson"), 100, "characters", ("http",)),
    "question": Kind(question, 100, "characters"),
    "answer": Kind(answer, 100, "characters"),
    "start-up": Kind(start_up, 500, "tools", ("start",)),
}

READS = {
    "resource": read("note", "bench://notes/0", NOTE),
    "template": read("page", "bench://pages/intro", "Page intro"),
    "prompt": Workload(
        "prompts/get",
        {"name": "review", "arguments": {"topic": "this"}},
        {"messages": [{"role": "user", "content": {"text": "Review this"}}]},
        {"define": ["review"]},
    ),
}


def last_resource(count):
    return read("note", f"bench://notes/{count - 1}", NOTE).given(resources=count)


def with_jwt(workload):
    return workload.but(headers=bearer("caller")).given(jwt=jwt_options())


def last_tool(count, **setup):
    search = call(f"tool_{count - 1}", {"query": "hello"}, text("hello"))
    return search.given(define=[], tools=count, **setup)


def last_guarded_tool(count):
    return with_jwt(last_tool(count, guarded=True))


class Contrast(NamedTuple):
    title: str
    workloads: Callable[[], tuple[Workload, Workload]]
    # The second one's least share of the first one's rate.
    goal: float


CONTRASTS = {
    "many-resources": Contrast(
        "10, then 10,000 fixed resources", lambda: (last_resource(10), last_resource(10_000)), SAME
    ),
    "jwt": Contrast("Echo, then echo with a JWT", lambda: (echo(), with_jwt(echo())), 0.5),
    "guarded-tools": Contrast(
        "10, then 1,000 guarded tools",
        lambda: (last_guarded_tool(10), last_guarded_tool(1000)),
        SAME,
    ),
    "dependency": Contrast(
        "Echo, then with a dependency", lambda: (echo(), echo(tool="scoped_echo")), 0.85
    ),
    "yielding": Contrast(
        "Echo, then with middleware that yields", lambda: (echo(), echo().given(scopes=1)), 0.85
    ),
    "three-deep": Contrast("Echo, then mounted three deep", lambda: (echo(), mounted(3)), 0.9),
    "many-modules": Contrast(
        "10 tools, then 10,000 in 100 mounted servers",
        lambda: (last_tool(10), last_tool(10_000, modules=100)),
        SAME,
    ),
}

# What another connection keeps asking for, given a size in MiB.
BACKGROUNDS = {
    "latency-idle": None,
    "latency-file": workloads.image,
    "latency-whole": lambda size: workloads.result(min(size, 5) * MIB),
    "latency-sync-chunks": lambda size: workloads.chunks("sync_chunks", size * 4000),
    "latency-async-chunks": lambda size: workloads.chunks("async_chunks", size * 4000),
    "latency-sync-rows": lambda size: workloads.export(size * 800),
    "latency-async-rows": lambda size: workloads.export(size * 800, "async_export"),
    "latency-long-list": lambda size: kept_table(size * 4000),
}


def rivals(workload, interface, options):
    able = [name for name in FASTEST[interface] if name in workload.peers]
    return list(filter(options.includes, able)) if options.peers else able[:1]


def time_kinds(kinds, options):
    columns = ["Workload", "Through", "Size", OURS, "Fastest peer", "Ratio", "Time at 10×"]
    output = Table("At the usual size, and at ten times it", *columns)
    for name, kind in kinds.items():
        usual = 1000 if options.smoke and kind.unit == "chunks" else kind.size
        for interface in filter(options.uses, kind.interfaces):
            rates = []
            for size in (usual, usual * 10):
                workload = kind.workload(size)
                peers = rivals(workload, interface, options)
                theirs = kind.theirs(size) if kind.theirs else workload
                figures = race(
                    interface,
                    {OURS: (OURS, workload)} | {peer: (peer, theirs) for peer in peers},
                    **pace_of(interface, workload, options),
                )
                rates.append(figures[OURS].rate)
                growth = flagged(rates[0] / rates[-1], high=LINEAR) if size > usual else ""
                cells = beside_fastest(figures, peers, interface)
                output.row(name, interface, f"{size:,} {kind.unit}", *cells, growth)


def pace_of(interface, workload, options):
    # Node's compiler needs a warm-up. wrk runs for whole seconds, and there is no time for two.
    warm_up = 0.5 if interface == "stdio" and workload.in_flight > 1 else 0
    return options.pace(rounds=1, seconds=0.4, warm_up=warm_up)


def beside_fastest(figures, peers, interface):
    def show(name):
        rate = figures[name].rate
        return f"{number(1000 / rate)} ms" if interface == "start" else f"{number(rate)}/s"

    if not peers:
        return show(OURS), "–", "–"
    fastest = max(peers, key=lambda name: figures[name].rate)
    lead = figures[OURS].rate / figures[fastest].rate
    return show(OURS), f"{show(fastest)}, {fastest}", flagged(lead, low=1)


def flagged(ratio, low=0, high=float("inf")):
    return times(ratio) if low <= ratio <= high else f"**{times(ratio)}**"


def time_reads(reads, options):
    output = Table(
        "Resources and prompts", "Workload", "Through", OURS, *PEERS, "Share of our echo"
    )
    for name, workload in reads.items():
        for interface in filter(options.uses, ("http", "stdio")):
            servers = [OURS, *filter(options.includes, PEERS)]
            contestants = {"echo": (OURS, echo())} | {one: (one, workload) for one in servers}
            figures = race(interface, contestants, **pace_of(interface, workload, options))
            rates = {server: f"{number(figures[server].rate)}/s" for server in servers}
            share = figures[OURS].rate / figures["echo"].rate
            cells = [rates.get(server, "–") for server in (OURS, *PEERS)]
            output.row(name, interface, *cells, f"{share:.0%} (50%: {verdict(share >= 0.5)})")


def time_contrasts(contrasts, options):
    output = Table("What should cost little", "Calls", "Through", "First", "Second", "Share")
    for contrast in contrasts.values():
        contestants = dict(enumerate((OURS, workload) for workload in contrast.workloads()))
        has_token = contestants[1][1].headers
        for interface in filter(options.uses, ["http"] if has_token else ["http", "stdio"]):
            pace = options.pace(rounds=3, seconds=1, warm_up=0)
            first, second = (one.rate for one in race(interface, contestants, **pace).values())
            share = second / first
            judged = f"{share:.0%} ({contrast.goal:.0%}: {verdict(share >= contrast.goal)})"
            output.row(
                contrast.title, interface, f"{number(first)}/s", f"{number(second)}/s", judged
            )


def keep_calling(server, workload, ready, stop):
    caller = http.Caller(server, workload)
    ready.set()
    while not stop.is_set():
        caller.call()


def small_call_latencies(large, seconds):
    setup = {"define": ["echo", *(large.setup["define"] if large else ())]}
    with launch(OURS, "http", setup) as server:
        if not large:
            return http.Caller(server, echo()).latencies(seconds)
        # A process, since a thread would hold up the timed calls.
        context = multiprocessing.get_context("fork")
        ready, stop = context.Event(), context.Event()
        load = context.Process(target=keep_calling, args=(server, large, ready, stop), daemon=True)
        load.start()
        while load.is_alive() and not ready.wait(0.1):
            pass
        latencies = http.Caller(server, echo()).latencies(seconds)
        stop.set()
        load.join()
        if load.exitcode:
            raise Failure("The large result was wrong")
        return latencies


def time_latencies(backgrounds, options):
    title = "Echo calls over HTTP, while large results stream on another connection"
    output = Table(title, "Beside", "Calls", "Median", "99th percentile", "Worst")
    for name, background in backgrounds.items():
        large = background and background(1 if options.smoke else 256)
        latencies = sorted(small_call_latencies(large, 0.1 if options.smoke else 2))
        points = statistics.median(latencies), latencies[len(latencies) * 99 // 100], latencies[-1]
        output.row(name, len(latencies), *(f"{number(point * 1000)} ms" for point in points))


def run(options):
    chosen = options.select(KINDS | READS | CONTRASTS | BACKGROUNDS)
    groups = [(time_kinds, KINDS), (time_reads, READS), (time_contrasts, CONTRASTS)]
    if options.uses("http"):
        groups.append((time_latencies, BACKGROUNDS))
    for time_group, group in groups:
        time_group({name: group[name] for name in group if name in chosen}, options)
    print("\nBold marks what is behind a peer, grows faster than its input, or misses its goal.")
