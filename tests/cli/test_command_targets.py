"""How the command finds a server, and what `list` and `config` say of it."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from mcp import Client, StdioServerParameters
from support.command import WORKSHOP, simple_mcp

HEAD = "from simple_mcp import *\n"
FILES = {
    "one.py": HEAD + "server = alias = SimpleMCP('one')",
    "two.py": HEAD + "a, b = SimpleMCP('a'), SimpleMCP('b')",
    "wrapped.py": HEAD + "app = HttpTransport(SimpleMCP('wrapped'))",
    "none.py": "app = 1",
    "json.py": HEAD + "import json\nserver = SimpleMCP(json.dumps(1))",
    "broken.py": "import absent_dependency",
    "package/__init__.py": "",
    "package/names.py": "NAME = 'inner'",
    "package/inner.py": HEAD + "from .names import NAME\nserver = SimpleMCP(NAME)",
    "package/script.py": HEAD + "from names import NAME\nserver = SimpleMCP(NAME)",
    "package/absolute.py": HEAD + "from package.names import NAME\nserver = SimpleMCP(NAME)",
    "package/deep/__init__.py": "from .app import server",
    "package/deep/app.py": HEAD + "from ..names import NAME\nimport wave\nserver = SimpleMCP(NAME)",
    "package/deep/wave.py": "raise SystemExit('it hid a standard module')",
    "package/circle.py": HEAD + "server = SimpleMCP()\nimport renames",
    "package/renames.py": "from circle import server\nserver.name = 'renamed'",
    "package/wave.py": HEAD + "import wave\nserver = SimpleMCP(wave.Error.__name__)",
    "loose/app.py": "from .names import NAME",
    "json/__init__.py": "",
    "json/app.py": HEAD + "server = SimpleMCP('taken')",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    for name, source in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source)
    return folder


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("one.py", "one"),
        ("two.py:b", "b"),
        ("two:a", "a"),
        ("wrapped.py", "wrapped"),
        ("wrapped.py:app", "wrapped"),
        ("json.py", "1"),
        ("package.inner", "inner"),
        ("package/script.py", "inner"),
        ("package/inner.py", "inner"),
        ("package/absolute.py:server", "inner"),
        ("package/deep/app.py", "inner"),
        ("package/deep/__init__.py", "inner"),
        ("package/circle.py", "renamed"),
        ("package/wave.py", "Error"),
        ("json/app.py", "taken"),
    ],
)
def test_each_form_of_target(folder, target, name):
    done = simple_mcp("config", target, cwd=folder)
    assert list(json.loads(done.stdout)["mcpServers"]) == [name]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent.py", "There is no file"),
        ("package.absent:server", "There is no module package.absent"),
        ("none.py", "has no SimpleMCP at its top level"),
        ("none.py:app", "has no SimpleMCP or HttpTransport named app"),
        ("one:absent", "has no SimpleMCP or HttpTransport named absent"),
        ("two", "two has several servers: choose one with two:NAME"),
        ("loose/app.py", "give the target as module:name, such as loose.app:server"),
        ("./one", "is not file.py, file.py:name or module:name"),
        ("", "is not file.py, file.py:name or module:name"),
    ],
)
def test_a_wrong_target_is_a_usage_error(folder, target, message):
    done = simple_mcp("list", target, cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("target", ["broken.py", "broken"])
def test_a_failed_import_inside_the_target_shows_its_traceback(folder, target):
    done = simple_mcp("list", target, cwd=folder)
    assert done.returncode == 1
    assert 'broken.py", line 1' in done.stderr
    assert "No module named 'absent_dependency'" in done.stderr


def test_the_module_is_the_same_command():
    shown = subprocess.check_output([sys.executable, "-m", "simple_mcp", "--version"], text=True)
    assert shown == f"simple-mcp, version {version('simple-mcp-py')}\n"


def test_help_names_every_subcommand():
    commands = simple_mcp("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in commands] == [
        "call",
        "config",
        "list",
        "read",
        "run",
        "worker",
    ]


def test_list_is_readable():
    done = simple_mcp("list", WORKSHOP)
    assert (done.returncode, done.stderr) == (0, "noise at import\n")
    assert done.stdout.startswith(
        "Tools:\n"
        "  describe(count: integer, code?: string, tags?: array, flag?: boolean)\n"
        "      Show the arguments.\n"
        "  returns(kind: string)\n"
    )
    assert done.stdout.endswith(
        "  touches(path: string)\n"
        "Resources:\n  docs://readme\n      The first page.\n"
        "Resource templates:\n  parts://{size}\n"
        "Prompts:\n  review(code, tone?)\n"
    )


def test_list_as_json_has_the_entries_of_every_page():
    listing = json.loads(simple_mcp("list", WORKSHOP, "--json").stdout)
    counts = {kind: len(entries) for kind, entries in listing.items()}
    assert counts == {"tools": 13, "resources": 1, "resourceTemplates": 1, "prompts": 1}
    assert listing["tools"][0]["inputSchema"]["required"] == ["count"]


def test_list_of_an_empty_server(folder):
    done = simple_mcp("list", "one.py", cwd=folder)
    assert done.stdout == "The server has no tools, resources or prompts.\n"


RISKY = """
from simple_mcp import SimpleMCP, Tool

def tool(name, **schema):
    return Tool(lambda **_: None, name=name, input_schema={"type": "object", **schema})

server = SimpleMCP(tools=[
    tool("fine", properties={"$ref": {"type": ["string", "null"]}, "free": True}),
    tool("a.b", properties={}),
    tool("tree", properties={"child": {"$ref": "#"}}),
    tool("either", properties={}, anyOf=[{"required": ["a"]}]),
    tool("bare"),
])
"""


def test_list_warns_of_what_hosts_drop(tmp_path):
    (tmp_path / "risky.py").write_text(RISKY)
    done = simple_mcp("list", "risky.py", cwd=tmp_path)
    assert done.returncode == 0
    assert "fine($ref?: string | null, free?: any)" in done.stdout
    assert done.stderr.replace("Warning: some hosts drop the tool ", "").splitlines() == [
        "a.b, which has a dot or over 64 characters in its name",
        "tree, which has a $ref in its schema",
        "either, which has anyOf, oneOf or allOf at the top of its schema",
        "bare, which has no `properties` in its schema",
    ]


@pytest.mark.parametrize("target", ["workshop.py", "workshop:server"])
async def test_config_works_from_another_folder_whatever_it_holds(tmp_path, target):
    for name in ("workshop.py", "click.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong file')")
    done = simple_mcp("config", target, cwd=WORKSHOP.parent)
    entry = json.loads(done.stdout)["mcpServers"]["workshop"]
    async with Client(StdioServerParameters(**entry, cwd=tmp_path)) as client:
        result = await client.call_tool("describe", {"count": 1})
    assert result.content[0].text == "[1, '', None, False]"


def test_list_warns_of_an_enum_of_numbers(tmp_path):
    source = "from typing import Literal\nfrom simple_mcp import SimpleMCP\n"
    source += "def rate(stars: Literal[1, 2]): ...\nserver = SimpleMCP(tools=[rate])\n"
    (tmp_path / "stars.py").write_text(source)
    assert "Gemini" in simple_mcp("list", "stars.py", cwd=tmp_path).stderr
