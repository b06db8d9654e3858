"""The official clients compile the schema of every kind of value, and accept its result."""

import json
import subprocess
import sys

import jsonschema
import pytest
from support.programs import NODE_PROJECT, node_environment
from targets import kinds

from simple_mcp.testing import Client


@pytest.mark.parametrize("package", ["sdk", "client"])
def test_the_typescript_clients(package):
    arguments = ["node", NODE_PROJECT / "every-tool.js", package, sys.executable, kinds.__file__]
    seen = json.loads(subprocess.check_output(arguments, env=node_environment(), timeout=100))
    assert seen["complaints"] == []
    assert seen["called"] == list(kinds.KINDS)


@pytest.mark.parametrize("draft", [jsonschema.Draft7Validator, jsonschema.Draft202012Validator])
async def test_the_validator_of_the_python_client(draft):
    async with Client(kinds.server) as client:
        for tool in await client.list_tools():
            result = await client.call_tool(tool["name"])
            draft.check_schema(tool["inputSchema"])
            validator = draft(tool["outputSchema"], format_checker=draft.FORMAT_CHECKER)
            validator.validate(result["structuredContent"])
