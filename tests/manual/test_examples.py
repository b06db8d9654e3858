"""The reports example, and the demo."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from support.command import EXAMPLES, simple_mcp
from support.messages import text_of
from support.programs import ROOT, node_environment, program
from support.servers import launch

from simple_mcp.testing import Client

REPORTS = EXAMPLES / "reports.py"
THREE_ORDERS = "id,region,cents\n1,south,37\n2,east,74\n3,west,111\n"


async def test_reports_exports_with_progress_and_serves_only_its_own_files():
    async with Client(runpy.run_path(REPORTS)["server"]) as client:
        lines = text_of(await client.call_tool("export_orders", {"rows": 7000})).splitlines()
        refusal = await client.call_tool("download", {"name": "../orders.db"})
    assert (len(lines), lines[-1]) == (7001, "7000,north,9000")
    assert [one["params"]["progress"] for one in client.notifications] == [0, 5000, 7000]
    assert text_of(refusal) == "The files are: archive.bin, orders.db"


def test_reports_downloads_a_file():
    done = simple_mcp("call", REPORTS, "download", "name=orders.db")
    assert done.stdout.startswith("SQLite format 3\x00")


@pytest.fixture(params=["stdio", "http"])
def inspector(request, tmp_path):
    environment = node_environment() | {"HOME": str(tmp_path)}

    def inspect(*arguments):
        command = ["mcp-inspector", "--cli", *target, *arguments]
        return json.loads(subprocess.check_output(command, env=environment, timeout=90))

    if request.param == "stdio":
        target = [sys.executable, REPORTS]
        yield inspect
    else:
        with launch(REPORTS, "http", 0) as server:
            target = [server.url]
            yield inspect


def test_the_inspector_lists_and_calls(inspector):
    tools = inspector("--method", "tools/list", "--strict")["tools"]
    assert [tool["name"] for tool in tools] == ["export_orders", "download"]
    call = ["--method", "tools/call", "--tool-name", "export_orders", "--tool-arg", "rows=3"]
    assert text_of(inspector(*call, "--protocol-era", "modern")) == THREE_ORDERS


@pytest.fixture
def demo(tmp_path):
    """scripts/demo, in a copy of the checkout whose environment is this one."""
    for name in ("examples", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/demo").symlink_to(ROOT / "scripts/demo")
    python = shlex.quote(os.path.dirname(sys.executable))
    # Like a real installer it takes much memory, which must not count as the server's.
    install = f"PATH={python}:$PATH; python -c 'b\"x\" * 2**27'"
    ready = f'cd "$(dirname "$0")/.."; environment() {{ {install}; }}'
    (tmp_path / "scripts/_environment").write_text(ready)
    return tmp_path / "scripts/demo"


@pytest.mark.posix
def test_the_demo_shows_replies_sizes_and_memory(demo):
    shown = subprocess.check_output([demo], text=True)
    assert json.dumps(THREE_ORDERS) in shown
    sizes = [int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes sent", shown)]
    assert len(sizes) == 4 and sizes[-1] > 256 * 2**20
    assert 10 < int(re.search(r"peak memory: (\d+) MiB", shown)[1]) < 128


@pytest.mark.posix
def test_the_demo_stays_up_and_prints_a_curl_line_that_works(demo):
    curl = program("curl")
    with subprocess.Popen([demo, "--serve"], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("curl "))
            reply = subprocess.check_output([curl, "--noproxy", "*", *shlex.split(line)[1:]])
        finally:
            process.terminate()
    assert text_of(json.loads(reply)["result"]) == THREE_ORDERS
    assert process.returncode == 0
