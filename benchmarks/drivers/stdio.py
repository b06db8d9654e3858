"""Load over stdio: lines encoded beforehand, and raw reads and writes that never sleep."""

import os
import select
import time
from contextlib import contextmanager

import msgspec

from ..processes import PATIENCE_SECONDS, Failure, launch
from ..workloads import Sample, decode

PIPE_SIZE = 65536
# An id comes round again only after this many windows of requests.
WINDOWS = 32


def line_of(message):
    return msgspec.json.encode(message) + b"\n"


class Caller:
    def __init__(self, server):
        self._server = server
        self._input = server.process.stdin.fileno()
        self._output = server.process.stdout.fileno()
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)

    def _wait(self, readable=(), writable=()):
        if not any(select.select(readable, writable, (), PATIENCE_SECONDS)):
            raise Failure(f"The server is stuck:\n{self._server.log()[-2000:]}")

    def _gone(self):
        return Failure(f"The server has exited:\n{self._server.log()[-2000:]}")

    def pieces(self, message):
        """Send a message, and give its reply as it arrives, with the notifications ahead of it."""
        unsent = memoryview(line_of(message))
        while unsent:
            self._wait(writable=[self._input])
            unsent = unsent[os.write(self._input, unsent) :]
        answered, tail = "id" not in message, b"\n"
        while not (answered and tail.endswith(b"\n")):
            self._wait(readable=[self._output])
            if not (piece := os.read(self._output, PIPE_SIZE)):
                raise self._gone()
            tail = tail[-16:] + piece
            answered = answered or b'"result"' in tail or b'"error"' in tail
            yield piece

    def exchange(self, message):
        return b"".join(self.pieces(message))

    def flood(self, lines, in_flight, answer, seconds):
        """Keep requests in flight, and return how many a second got a reply like `answer`."""
        reader, writer, clock = self._output, self._input, time.perf_counter
        width, per_answer, count = len(lines[0]), answer.count(b"\n"), len(lines)
        ring = memoryview(b"".join(lines * 2))
        unsent, sent, done, newlines, size = b"", 0, 0, 0, 0
        start = clock()
        stop = start + seconds
        while True:
            now = clock()
            if not unsent and (now < stop or not sent):
                at, room = sent % count * width, in_flight - (sent - done)
                unsent, sent = ring[at : at + room * width], sent + room
            elif done >= sent:
                break
            elif now > stop + PATIENCE_SECONDS:
                raise Failure(f"{sent - done} requests got no reply")
            try:
                if unsent:
                    unsent = unsent[os.write(writer, unsent) :]
            except BlockingIOError:
                pass
            try:
                piece = os.read(reader, PIPE_SIZE)
            except BlockingIOError:
                continue
            if not piece:
                raise self._gone()
            size += len(piece)
            newlines += piece.count(b"\n")
            done = newlines // per_answer
        if size != sent * len(answer):
            raise Failure(f"{sent} replies came to {size} bytes, not {len(answer)} each")
        return sent / (now - start)


@contextmanager
def drive(implementation, workload):
    with launch(implementation, "stdio", workload.setup) as server:
        caller = Caller(server)
        for message in workload.opening():
            caller.exchange(message)
        if workload.answers:
            workload = workload.answering(decode(caller.exchange(workload.message()))[-1]["result"])
        answer = caller.exchange(workload.message())
        workload.check(decode(answer))
        in_flight = workload.in_flight
        ids = range(in_flight * WINDOWS if in_flight > 1 else 2)
        lines = [line_of(workload.message(number)) for number in ids]
        yield lambda seconds: Sample(caller.flood(lines, in_flight, answer, seconds))


@contextmanager
def drive_starts(implementation, workload):
    """Its rate is starts a second, each from a new process to the first reply."""

    def start():
        with launch(implementation, "stdio", workload.setup) as server:
            answer = Caller(server).exchange(workload.message())
            elapsed = time.perf_counter() - server.started
            workload.check(decode(answer))
            # Node saves its bytecode only when it exits in good order.
            server.process.stdin.close()
            server.process.wait(PATIENCE_SECONDS)
        return elapsed

    def run(seconds):
        times = [start()]
        while sum(times) < seconds / 2:  # The exits take the rest.
            times.append(start())
        return Sample(len(times) / sum(times))

    start()
    yield run
