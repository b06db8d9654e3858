"""Starting servers on a core of their own, and reading what they use from /proc."""

import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.support.servers import free_port

HERE = Path(__file__).parent
MIB = 1024 * 1024
SERVER_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
PATIENCE_SECONDS = 60

OURS = "simple-mcp"
UNDER_UVICORN = "simple-mcp-uvicorn"
CEILING = "ceiling"
TASKS = "tasks"
PEERS = MCP, FASTMCP, TINY, TYPESCRIPT = "mcp", "fastmcp", "aiohttp-tiny-mcp", "TypeScript"
MODULES = {
    OURS: "ours",
    UNDER_UVICORN: "ours",
    CEILING: "ceiling",
    MCP: "official",
    FASTMCP: "fast",
    TINY: "tiny",
    TASKS: "tasks",
}
NODE_COMMAND = "micromamba create -y -p ./.tools/node -c conda-forge 'nodejs>=22'"


class Failure(Exception):
    """A server gave a wrong answer, or none."""


def require(program):
    if not shutil.which(program):
        command = NODE_COMMAND if program in ("node", "npm") else f"apt-get install {program}"
        sys.exit(f"This needs {program}: {command}")
    return program


@cache
def node():
    """Node, with the packages of package.json installed."""
    major = subprocess.check_output([require("node"), "-p", "parseInt(process.versions.node)"])
    if int(major) < 22:
        sys.exit(f"This needs Node 22 or later: {NODE_COMMAND}")
    stamp = HERE / "node_modules" / ".package-lock.json"
    if not stamp.exists() or stamp.stat().st_mtime < (HERE / "package.json").stat().st_mtime:
        install = [require("npm"), "install", "--no-package-lock", "--no-audit", "--no-fund"]
        subprocess.run(install, cwd=HERE, stdout=sys.stderr, check=True)
    return "node"


@cache
def scratch():
    """A folder that lasts as long as this run."""
    folder = tempfile.mkdtemp(prefix="simple-mcp-bench-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@cache
def sample_file(mebibytes):
    path, block = scratch() / f"{mebibytes}.png", os.urandom(MIB)
    with path.open("wb") as file:
        file.writelines([block] * mebibytes)
    return path


class Server:
    """A process on the server's core. With a port, it is listening once it has been entered."""

    def __init__(self, command, port=None, environment=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}/mcp"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            ["taskset", "-c", str(SERVER_CORE), *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=self._log if port else subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=environment,
        )

    def __enter__(self):
        while self.port and not self._listens():
            late = time.perf_counter() - self.started > PATIENCE_SECONDS
            if late or self.process.poll() is not None:
                self.process.kill()
                raise Failure(f"The server did not start:\n{self.log()[-2000:]}")
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        with self._log, self.process:
            self.process.kill()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def log(self):
        return Path(f"/proc/self/fd/{self._log.fileno()}").read_text(errors="replace")

    def memory(self, field="VmRSS"):
        """In MiB: what is resident now, or with "VmHWM", the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def count(self, entries):
        """Of "fd" for descriptors, or "task" for threads."""
        return len(os.listdir(f"/proc/{self.process.pid}/{entries}"))


def launch(implementation, interface, setup):
    port = free_port() if interface == "http" else None
    module = setup.get("module") or f"benchmarks.servers.{MODULES.get(implementation)}"
    if implementation == TYPESCRIPT:
        command = [node(), HERE / "servers" / "typescript.mjs"]
    elif port and implementation in (UNDER_UVICORN, CEILING):
        uvicorn = [sys.executable, "-m", "uvicorn"]
        command = [*uvicorn, f"{module}:app", "--port", port, "--no-access-log"]
    else:
        command = [sys.executable, "-m", module]
    # The user's own bus or secret must not reach a server under test.
    inherited = {name: value for name, value in os.environ.items() if "SIMPLE_MCP" not in name}
    environment = inherited | {
        "BENCH_SETUP": json.dumps(setup | ({"port": port} if port else {})),
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        # Both runtimes start from cached bytecode.
        "PYTHONDONTWRITEBYTECODE": "",
        "NODE_COMPILE_CACHE": str(scratch() / "node"),
    }
    return Server(command, port, environment)


@contextmanager
def redis_server():
    """Gives the URL of a Redis of our own."""
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", scratch()]
    with Server([require("redis-server"), *options], port):
        yield f"redis://127.0.0.1:{port}"
