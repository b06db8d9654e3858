"""Markdown for the results, printed a row at a time, and the versions and hardware behind them."""

import json
import os
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from .processes import HERE, MIB

PACKAGES = ["simple-mcp-py", "mcp", "fastmcp", "aiohttp-tiny-mcp", "uvicorn", "uvloop", "msgspec"]


class Table:
    """It prints nothing unless it gets a row."""

    def __init__(self, title, *columns):
        self._head = f"\n### {title}\n\n{_line(columns)}\n{_line(['---'] * len(columns))}\n"

    def row(self, *cells):
        print(self._head + _line(cells), flush=True)
        self._head = ""


def _line(cells):
    return f"| {' | '.join(map(str, cells))} |"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio):
    return f"{ratio:.2f}×"


def verdict(met):
    return "met" if met else "**missed**"


def print_conditions():
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / MIB / 1024
    versions = [f"Python {platform.python_version()}"]
    versions += [f"{package} {version(package)}" for package in PACKAGES]
    manifest = HERE / "node_modules/@modelcontextprotocol/server/package.json"
    if manifest.exists() and shutil.which("node"):
        versions.append("{name} {version}".format_map(json.loads(manifest.read_text())))
        versions.append(f"Node {_output('node', '--version')[0]}")
    if shutil.which("wrk"):
        versions.append(f"wrk {_output('wrk', '--version')[1]}")
    hardware = f"{processor.strip(': ' + chr(9)) or platform.machine()}, {os.cpu_count()} cores"
    print(f"\nHardware: {hardware}, {memory:.0f} GiB, Linux {platform.release()}.")
    print(f"\nVersions: {', '.join(versions)}.")


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()
