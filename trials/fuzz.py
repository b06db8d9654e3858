"""Runs atheris on each target of `invariants`, for a bounded time, and prints what it finds."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext

from benchmarks.processes import Failure, redis_server, scratch
from benchmarks.report import Table

# Pieces that random bytes would take long to come upon.
WORDS = {
    "decoders": [
        *(b'{"jsonrpc":"2.0","id":1,"method":"a"}', b'"id":', b"[1]", b"\\ud800", b"1e999"),
        *(b"data: ", b"data", b"event: a", b"\r\n", b"\n\n", b"\xef\xbb\xbf", b"\xe2\x80\xa8"),
    ],
    "encoders": [b"\xe2\x80\xa8", b"\xe2\x80\xa9", b"\xf0\x9f\x99\x82", b"\xed\xa0\x80", b"\r\n"],
    "accept": [
        *(b"application/json", b"text/event-stream", b"application/x-ndjson", b"*/*", b"text/*"),
        *(b"application/*", b";q=0", b";q=0.5", b"; Q=1.000", b", "),
    ],
    "templates": [
        *(b"..", b"%2e", b"%2F", b"%5C", b"%00", b"%20", b"%25", b"%ff", b"C:", b"?q=", b"&r="),
        *(b"{a}", b"{+b}", b"{?q,r}"),
    ],
    "session_ids": [b"2025-06-18", b"2026-07-28", b"ff", b"\n"],
    "front_door": [
        *(b"POST /a HTTP/1.1\r\n", b"GET / HTTP/1.0\r\n", b"CONNECT a:1 HTTP/1.1\r\n", b"\r\n"),
        *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"1\r\nx\r\n", b"0\r\n"),
        *(b"Connection: upgrade\r\nUpgrade: h2c\r\n", b"Connection: close\r\n", b"a: b\r\n"),
        *(b"Host: a\r\n", b"POST /a HTTP/1.1\r\nHost: a\r\n"),
        *(b"Expect: 100-continue\r\n", b"HEAD http://a", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    ],
    "headers": [b"Bearer ", b"session_id=1.", b"=?base64?", b"?=", b"http://", b"[::1]", b"1."],
    "messages": [b"skill://", b"bench://pages/", b"1.", b"%ff", b".."],
    "claims": [b"at+jwt", b"logout+jwt", b"access"],
    "front_matter": [
        *(b"a: ", b"\n  ", b"\n- ", b"&a ", b"*a", b"<<: ", b"? ", b"\n---\n", b".nan", b"0x"),
        *(b'"\\ud800"', b'"\\U', b"2026-01-31", b"%YAML 1.1\n", b"|\n", b"99999999999"),
    ],
    "docstrings": [
        *(b"Args:\n", b"Parameters\n---\n", b":param a:", b"    a: ", b"- a: ", b"a : int\n  "),
    ],
    "task_records": [b"\xed\xa0\x80"],
    "redis_addresses": [b"://", b"@", b"[::1]", b":6379", b"/0", b"?db=", b"?ssl=", b"%40"],
    "handovers": [b'{"a":1}', b"7-", b"99999999-"],
}
NAMES = list(WORDS)
OUTPUT = Table("Fuzzing", "Target", "Inputs", "Outcome")


def fuzz(name, seconds):
    """The number of inputs tried, and the report of a find, if there was one."""
    words = scratch() / f"{name}.dict"
    words.write_text("".join(f'"\\x{word.hex(" ")}"\n'.replace(" ", "\\x") for word in WORDS[name]))
    flags = [
        f"-max_total_time={seconds}",
        f"-dict={words}",
        f"-artifact_prefix={scratch()}/{name}-",
    ]
    flags += ["-max_len=1024", "-timeout=10", "-print_final_stats=1"]
    command = [sys.executable, "-m", "trials.invariants", name, *flags]
    # A fuzzer ends abruptly, so its Redis and its files are ours to clear away.
    with redis_server() if name == "handovers" else nullcontext("") as url:
        env = os.environ | {"FUZZ_REDIS": url, "SIMPLE_MCP_BUS": "", "TMPDIR": str(scratch())}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    tried = re.search(r"number_of_executed_units: (\d+)", done.stderr)
    inputs = [path.read_bytes() for path in scratch().glob(f"{name}-*")]
    find = f"{name}, on {inputs}:\n{done.stdout[-3000:] or done.stderr[-3000:]}"
    return int(tried[1]) if tried else 0, find if done.returncode else None


def run(name, options):
    tried, find = fuzz(name, max(1, round(options.seconds or (5 if options.smoke else 40))))
    OUTPUT.row(name, f"{tried:,}", "**a find**" if find else "nothing found")
    if find:
        raise Failure(find)
