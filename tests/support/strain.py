"""Starting the bounded server, and the clients that strain it."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from .lines import python_line, soon
from .listeners import bearer
from .messages import MODERN, call, connect, text_of
from .servers import launch
from .sockets import dial, post

SCRIPT = Path(__file__).with_name("bounded_server.py")
MIB = 1024 * 1024
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def environment(**bounds):
    return {**os.environ, "BOUNDS": json.dumps({"shutdown_notice": 0.01} | bounds)}


@contextlib.contextmanager
def bounded(*arguments, **bounds):
    """Ended at once, since its calls may hang."""
    with launch(*arguments or (SCRIPT, "http"), env=environment(**bounds)) as server:
        try:
            yield server
        finally:
            if os.name == "posix" and SCRIPT is (arguments or [SCRIPT])[0]:
                server.process.send_signal(signal.SIGUSR1)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.process.wait(5)
            server.process.kill()


def bounded_stdio(version=MODERN, **bounds):
    return python_line(SCRIPT, "stdio", version=version, env=environment(**bounds))


def allow_descriptors(count):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < count:
        pytest.skip(f"needs {count} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def memory(process, field="VmRSS"):
    """In MiB: what is resident now, or with "VmHWM", the peak."""
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        / 1024
    )


async def ask_for(server, tool, subject="good", **arguments):
    """A tool's text, on a connection of its own."""
    async with dial(server.url, post(server.url, call(tool, arguments), bearer(subject))) as line:
        status, body = await response_on(line[0])
    assert status == 200, body
    return text_of(json.loads(body)["result"])


async def logged(server, text):
    async with asyncio.timeout(20):
        while text not in "".join(server.log):
            await asyncio.sleep(0.01)


async def status_on(reader):
    """The status and the head of the next response."""
    head = await soon(reader.readuntil(b"\r\n\r\n"))
    return int(head.split()[1]), head


async def response_on(reader):
    """The status and the body of the next response, which is not chunked."""
    status, head = await status_on(reader)
    length = re.search(rb"content-length: (\d+)", head)
    return status, await soon(reader.readexactly(int(length[1])) if length else rest_on(reader))


async def rest_on(reader):
    """What comes until the server closes or resets the connection."""
    pieces = []
    with contextlib.suppress(ConnectionError):
        while piece := await soon(reader.read(MIB)):
            pieces.append(piece)
    return b"".join(pieces)


@contextlib.asynccontextmanager
async def crowd(url, requests):
    """A connection for each, as its reader and writer."""
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(dial(url, data)) for data in requests]


def caller(server, subject, version=MODERN, **options):
    return connect(server.url, version, headers=bearer(subject), **options)
