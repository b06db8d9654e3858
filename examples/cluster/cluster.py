"""Redis, three nodes and a round-robin nginx on loopback: `python cluster.py [PORT]`.

It needs `redis-server`, `nginx` and the `redis` extra. Ctrl-C stops them all.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path

HERE = Path(__file__).resolve().parent


class Program:
    """A process that listens on a port, and can be stopped and started again."""

    def __init__(self, port: int, command: list[object], directory: Path, **env: str) -> None:
        self.port = port
        self.log = directory / f"{port}.log"
        self._command = [str(part) for part in command]
        self._env = {**os.environ, **env}
        self._env["PATH"] += ":/usr/sbin"  # Where Debian keeps nginx.

    def start(self) -> None:
        if self._listens():
            raise RuntimeError(f"Port {self.port} is taken")
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._env, stdout=log, stderr=log)
        self.wait_until(self._listens)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 30
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop(signal.SIGKILL)
                raise RuntimeError(f"{self._command[0]} failed:\n{self.log.read_text()}")
            time.sleep(0.02)

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Redis(Program):
    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        # With its append-only file, sessions keep their subscriptions over a restart.
        options = ["--bind", "127.0.0.1", "--port", port, "--dir", directory, "--appendonly", "yes"]
        super().__init__(port, ["redis-server", *options], directory)


class Nginx(Program):
    def __init__(self, directory: Path, port: int, nodes: list[Program]) -> None:
        self.url = f"http://127.0.0.1:{port}/mcp"
        self._nodes = nodes
        servers = (f"server 127.0.0.1:{node.port} fail_timeout=1s;\n" for node in nodes)
        (directory / "nodes.conf").write_text("".join(servers))
        (directory / "listen.conf").write_text(f"listen 127.0.0.1:{port};\n")
        config = shutil.copy(HERE / "nginx.conf", directory)
        super().__init__(port, ["nginx", "-e", "stderr", "-p", directory, "-c", config], directory)

    def check_health(self) -> set[int]:
        """The ports of the nodes that answered 200. Any that did not is out for a second or two."""
        healthy = set()
        for _ in self._nodes:
            with contextlib.closing(HTTPConnection("127.0.0.1", self.port)) as connection:
                connection.request("GET", "/healthz")
                if (response := connection.getresponse()).status == 200:
                    healthy.add(int(response.headers["X-Node"].rpartition(":")[2]))
        return healthy


class Cluster:
    def __init__(self, directory: Path, app: Path, port: int) -> None:
        self.redis = Redis(directory)
        shared = {"SIMPLE_MCP_BUS": self.redis.url, "SIMPLE_MCP_SECRET": secrets.token_hex()}
        self.nodes = [
            Program(own, [sys.executable, app, own], directory, **shared)
            for own in (free_port() for _ in range(3))
        ]
        self.nginx = Nginx(directory, port or free_port(), self.nodes)
        self.url = self.nginx.url

    def restart(self, node: Program) -> None:
        """Restart a node and fail no call: it serves on until nginx has heeded its 503."""
        node.process.terminate()
        while node.process.poll() is None:
            self.nginx.check_health()
            time.sleep(0.02)
        self.bring_up(node)

    def bring_up(self, node: Program) -> None:
        node.start()
        node.wait_until(lambda: node.port in self.nginx.check_health())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def running(app: Path = HERE / "node.py", port: int = 0) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        cluster = Cluster(Path(directory), app, port)
        for program in (cluster.redis, *cluster.nodes, cluster.nginx):
            program.start()
            stack.callback(program.stop, signal.SIGINT)  # The balancer needs no notice.
        yield cluster


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    with contextlib.suppress(KeyboardInterrupt), running(port=port) as cluster:
        print(f"Serving {cluster.url} with the bus at {cluster.redis.url}", file=sys.stderr)
        signal.pause()
