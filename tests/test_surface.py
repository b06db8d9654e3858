"""The package as its users see it: exported names, types, and each file's stated job."""

import ast
import importlib.util
import subprocess
import sys
from typing import Annotated

import msgspec
import pydantic
import pytest
from support.programs import ROOT
from support.tools import taking

from simple_mcp import HttpTransport, Image, SimpleMCP, Tool

EXPORTS = {
    "simple_mcp": """
        Audio AuthError BearerAuth Blob Context Depends HttpTransport Image InputRequired Limits
        MCPError Message Prompt Resource Rows SimpleMCP StdioTransport Text Tool ToolError
        ToolResult Transport User
    """,
    "simple_mcp.codecs": "Codec Decoder JsonCodec LineDecoder NdjsonCodec SseCodec resolve",
    "simple_mcp.bus": "Bus BusError Mailbox MemoryBus RedisBus",
    "simple_mcp.extensions": """
        App Apps Deferred Extension Method Quota RawJson Skills Task Tasks Tracing camel_case
        definition_of depend_on in_request is_resumed on_shutdown_signal result_of shows_apps
    """,
    "simple_mcp.testing": "Client",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(hasattr(module, name) for name in module.__all__)


def test_our_extensions_import_only_what_a_users_can():
    folder, imported = ROOT / "src/simple_mcp/extensions", set()
    seam = {folder / name for name in ("__init__.py", "seam.py", "deferral.py")}
    for file in set(folder.rglob("*.py")) - seam:
        package = ".".join(file.parent.relative_to(ROOT / "src").parts)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                module = module.removesuffix(".seam").removesuffix(".deferral")
                is_own = file.parent != folder and module.startswith(package)
                if module.startswith("simple_mcp") and not is_own:
                    imported |= {(module, one.name) for one in node.names}
    public = {(module, name) for module, names in EXPORTS.items() for name in names.split()}
    assert imported and imported - public == set()


def test_every_source_file_opens_with_its_job():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert files
    assert [file for file in files if not ast.get_docstring(ast.parse(file.read_bytes()))] == []


def test_a_users_file_passes_strict_type_checks():
    files = ["tests/targets/typed.py", "examples/reports.py", "examples/chart.py"]
    command = [sys.executable, "-m", "mypy", "--strict", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_stdio_server_loads_nothing_for_http_or_extensions():
    program = "import simple_mcp, sys; simple_mcp.SimpleMCP().run(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], input=b"", capture_output=True)
    loaded = set(done.stderr.decode().split())
    assert "simple_mcp.transports.stdio" in loaded
    unused = "simple_mcp.transports.http simple_mcp.extensions uvicorn click jsonschema_rs redis"
    assert loaded.isdisjoint(unused.split())


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Image("cat.png"), "Path"),
        (lambda: Tool(lambda ctx: 1, name="tool"), "simple_mcp.Context"),
        (lambda: Tool(taking(int), annotations="read only"), "annotations is a dict"),
        (lambda: Tool(taking(int), when=True), "when is a function"),
        (lambda: SimpleMCP(limits={"calls": 1}), "Limits"),
        (lambda: SimpleMCP().run(port=8000), "http"),
        (lambda: HttpTransport(SimpleMCP(), auth=lambda token: None), "BearerAuth"),
        (
            lambda: Tool(taking(Annotated[int, msgspec.Meta(gt=0), pydantic.AfterValidator(abs)])),
            "would ignore",
        ),
    ],
)
def test_a_mistake_is_caught_where_it_is_made(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake()
