"""The manual: examples run and type-check, links lead somewhere, and the reference is complete."""

import ast
import asyncio
import dataclasses
import inspect
import os
import re
import subprocess
import sys
import types

import pytest
from support.manual import EXAMPLE
from support.programs import ROOT

import simple_mcp
from simple_mcp import SimpleMCP, ToolError
from simple_mcp.testing import Client

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
MYPY_SETTINGS = """
[mypy]
strict = True
disable_error_code = top-level-await
[mypy-django.*]
ignore_missing_imports = True
"""
MISTAKE = "import asyncio, simple_mcp\nasync with asyncio.Lock(): simple_mcp.Limits(calls='many')"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
async def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks share one module, and hold their own assertions."""
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for example in EXAMPLE.findall(page.read_text()):
        code = compile(example, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(outcome := eval(code, vars(module))):
            await outcome
    for name, value in list(vars(module).items()):
        if name.startswith("test_"):
            await value()


def test_examples_pass_mypy_as_a_users_files(tmp_path):
    """A page is one file, with its line numbers kept."""
    files = list((ROOT / "examples").rglob("*.py"))
    for page in PAGES:
        parts = EXAMPLE.split(page.read_text())
        parts[::2] = ["\n" * (prose.count("\n") + 1) for prose in parts[::2]]
        files.append(tmp_path / f"{page.stem.replace('-', '_')}_md.py")
        files[-1].write_text("".join(parts))
    (tmp_path / "mistake.py").write_text(MISTAKE)
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", "mistake.py", *files]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    # The manual is written as for `python -m asyncio`, which allows that.
    errors = [line for line in done.stdout.splitlines() if "outside async function" not in line]
    assert [line for line in errors if not line.startswith("mistake.py:2:")] == []
    assert 'Argument "calls"' in done.stdout, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_every_export():
    assert [name for name in simple_mcp.__all__ if f"`{name}" not in REFERENCE] == []


def test_the_reference_gives_every_limit_with_its_default():
    documented = dict(re.findall(r"^\| `(\w+)` \| (\d+|None) \|", REFERENCE, re.M))
    defaults = dataclasses.asdict(simple_mcp.Limits())
    assert documented == {name: str(default) for name, default in defaults.items()}


async def test_the_manuals_child_process_ends_with_its_call():
    page = (ROOT / "docs" / "streaming.md").read_text()
    recipe = "@server.tool\n" + re.search(r"async def build_log.*?\n\n\n", page, re.S)[0]
    endless = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    server = SimpleMCP()
    names = {"server": server, "asyncio": asyncio, "sys": sys, "PIPE": -1, "ToolError": ToolError}
    recipe = "from collections.abc import AsyncIterator\n" + recipe
    exec(recipe.replace("print('compiling'); raise SystemExit(3)", endless), names)
    async with (
        Client(server) as client,
        client.stream("tools/call", {"name": "build_log"}) as result,
    ):
        pid = int(await anext(aiter(result["content"][0]["resource"]["blob"])))
        os.kill(pid, 0)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_the_readmes_server_answers_the_readmes_command(tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "shop.py").write_text(EXAMPLE.search(readme)[1])
    command = re.search(r"^simple-mcp (call [^#]*)", readme, re.M)[1].split()
    command = [sys.executable, "-m", "simple_mcp", *command]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    rows = [f'{{"id":{number},"cents":{number * 250}}}' for number in (1, 2, 3)]
    assert (done.stdout.splitlines(), done.stderr) == (rows, "")
