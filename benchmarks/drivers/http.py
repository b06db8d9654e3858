"""Load over HTTP: wrk for many connections, and a plain client for one call at a time."""

import math
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

import msgspec

from tests.support.messages import headers_for

from ..processes import MIB, PATIENCE_SECONDS, Failure, launch, require, scratch
from ..workloads import Sample, decode


class Caller:
    """Makes one workload's request, once it has checked a whole answer to it."""

    def __init__(self, server, workload):
        self.server = server
        self._connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)
        self._headers = dict(workload.headers)
        for message in workload.opening():
            response = self._post(*self._encode(message))
            response.read()
            self._headers["MCP-Protocol-Version"] = workload.version
            if session_id := response.getheader("Mcp-Session-Id"):
                self._headers["Mcp-Session-Id"] = session_id
        if workload.answers:
            asked = decode(b"".join(self.pieces(workload.message())))
            workload = workload.answering(asked[-1]["result"])
        self.body, self.headers = self._encode(workload.message())
        answer = self._post(self.body, self.headers).read()
        workload.check(decode(answer))
        self.size = len(answer)
        self._buffer = bytearray(min(self.size, MIB))

    def _encode(self, message):
        return msgspec.json.encode(message), headers_for(message) | self._headers

    def _post(self, body, headers):
        self._connection.request("POST", "/mcp", body, headers)
        return self._connection.getresponse()

    def pieces(self, message):
        """The reply to any message, as it arrives."""
        response = self._post(*self._encode(message))
        while piece := response.read(MIB):
            yield piece

    def call(self):
        response, size = self._post(self.body, self.headers), 0
        while count := response.readinto(self._buffer):
            size += count
        if (response.status, size) != (200, self.size):
            raise Failure(f"Status {response.status} and {size} bytes, not {self.size}")

    def close(self):
        """The next call connects again."""
        self._connection.close()

    def latencies(self, seconds):
        """Of calls made one at a time: one at least."""
        moments = [time.perf_counter()]
        with closing(self):  # A server may drop a connection that idles until the next run.
            while len(moments) == 1 or moments[-1] - moments[0] < seconds:
                self.call()
                moments.append(time.perf_counter())
        return [end - start for start, end in pairwise(moments)]


def run_wrk(caller, connections, seconds):
    body = scratch() / "body"
    body.write_bytes(caller.body)
    command = [require("wrk"), "-t1", f"-c{connections}", f"-d{math.ceil(seconds)}s"]
    command += [f"-H{name}: {value}" for name, value in caller.headers.items()]
    command += ["-s", Path(__file__).with_suffix(".lua"), caller.server.url, body, str(caller.size)]
    report = subprocess.check_output(command, text=True).splitlines()[-1]
    answers, microseconds, failed = map(int, report.split())
    if failed or not answers:
        raise Failure(f"{failed} of {answers} answers were wrong or lost")
    caller.latencies(0)  # It queues behind what wrk left, which must not run in another's turn.
    return answers / microseconds * 1e6


@contextmanager
def drive(implementation, workload):
    with launch(implementation, "http", workload.setup) as server:
        idle = server.memory()
        caller = Caller(server, workload)
        caller.close()

        def run(seconds):
            if workload.in_flight > 1:
                rate = run_wrk(caller, workload.in_flight, seconds)
            else:
                latencies = caller.latencies(seconds)
                rate = len(latencies) / sum(latencies)
            return Sample(rate, server.memory("VmHWM") - idle)

        yield run
