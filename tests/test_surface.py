"""The package as its users see it: exported names, types, and each file's stated job."""

import ast
import importlib
import subprocess
import sys

import pytest
from support.programs import ROOT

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
        definition_of depend_on in_request is_resumed result_of shows_apps
    """,
    "simple_mcp.testing": "Client",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(hasattr(module, name) for name in module.__all__)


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
