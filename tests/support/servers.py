"""Real servers on loopback: uvicorn on the test's own loop, or a process of its own."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass

import uvicorn


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class EmbeddedServer(uvicorn.Server):
    """Leaves signals to pytest."""

    capture_signals = staticmethod(contextlib.nullcontext)


@contextlib.asynccontextmanager
async def serve(app, port=0, **config):
    """Serve an ASGI app, and give its address without a path. Connections queue until it is up."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 1}
        server = EmbeddedServer(uvicorn.Config(app, ws="none", **options | config))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield address
        finally:
            server.should_exit = True
            await serving


@dataclass
class Launched:
    process: subprocess.Popen
    url: str
    # The lines of its stderr so far. All are there once the block has ended.
    log: list[str]


@contextlib.contextmanager
def launch(*arguments, env=None, cwd=None):
    """Run Python with these arguments, until it prints its address on stderr."""
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment, cwd=cwd
    ) as process:
        log = []
        reader = threading.Thread(target=lambda: log.extend(process.stderr))
        try:
            for line in process.stderr:
                log.append(line)
                if found := re.search(r"http://127\.0\.0\.1:\d+\S*", line):
                    break
            else:
                raise AssertionError(f"the server did not start:\n{''.join(log)}")
            reader.start()
            yield Launched(process, found[0], log)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
            if reader.ident:
                reader.join(10)
