"""Starts the reports server and calls it over HTTP, with nothing but the standard library."""

import argparse
import http.client
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

HEADERS = {"Content-Type": "application/json", "Accept": "application/json"}
MIB = 1024 * 1024
SHOWN = 240


@contextmanager
def reports_server() -> Iterator[tuple[str, IO[str]]]:
    """Its address and its log."""
    command = [sys.executable, str(Path(__file__).with_name("reports.py")), "http", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            line = server.stderr.readline()
            if not line.startswith("Serving "):
                sys.exit(f"The server did not start:\n{line}")
            print(line, end="")
            yield line.split()[1], server.stderr
        finally:
            os.kill(server.pid, signal.SIGTERM)  # `terminate` may reap it, with its figures.
            sys.stderr.write(server.stderr.read())
        # Of this child alone: `getrusage` would count the installer that the script ran too.
        peak = os.wait4(server.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"\nThe server's peak memory: {peak / MIB:.0f} MiB")


def request(method: str, **params: Any) -> str:
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def tool_call(tool: str, **arguments: Any) -> str:
    return request("tools/call", name=tool, arguments=arguments)


def show(url: str, body: str) -> None:
    """Print a request, the start of its reply and the size. The rest is never held whole."""
    print(f"\n> {body}")
    address = urlsplit(url)
    with closing(http.client.HTTPConnection(address.netloc, timeout=60)) as connection:
        connection.request("POST", address.path, body, HEADERS)
        response = connection.getresponse()
        head = tail = response.read(SHOWN)
        size = len(head)
        while chunk := response.read(MIB):
            size, tail = size + len(chunk), tail[-SHOWN:] + chunk
    print(f"< {head.decode()}{'...' * (size > SHOWN)}\n  {size:,} bytes sent")
    if b'"result":' not in head or b'"isError":true' in tail:
        sys.exit("The call failed")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--serve", action="store_true", help="stay up, for calls of your own")
    serve = parser.parse_args().serve
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if serve:
        with suppress(KeyboardInterrupt), reports_server() as (url, log):
            body = tool_call("export_orders", rows=3)
            curl = ["curl", url, "-H", "Content-Type: application/json", "-d", body]
            print(f"\n{shlex.join(curl)}\n\nCtrl+C stops it.", flush=True)
            sys.stderr.writelines(log)
        return
    with reports_server() as (url, _):
        show(url, request("tools/list"))
        show(url, tool_call("export_orders", rows=3))
        show(url, tool_call("export_orders", rows=100_000))
        show(url, tool_call("download", name="archive.bin"))


if __name__ == "__main__":
    main()
