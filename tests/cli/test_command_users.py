"""The command as a user, and what a signal does to its call's scopes."""

import json
import signal
import subprocess

import pytest
from support.command import COMMAND, simple_mcp

SOURCE = """
import asyncio, json, sys
from contextlib import asynccontextmanager
from simple_mcp import Context, Depends, SimpleMCP

@asynccontextmanager
async def pool():
    yield
    print("pool", file=sys.stderr)

async def transaction():
    try:
        yield
    finally:
        await asyncio.sleep(0.05)
        print("transaction", file=sys.stderr)

server = SimpleMCP(lifespan=pool)

@server.tool
async def export(db=Depends(transaction)):
    while True:
        yield "row"
        await asyncio.sleep(0.02)

@server.tool(scopes=["read"])
@server.resource("me://profile", scopes=["read"])
def whoami(ctx: Context) -> str:
    return json.dumps([ctx.user.subject, ctx.user.scopes, ctx.user.claims])
"""
ADA = ["--user", "ada", "--scope", "read"]


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(SOURCE)
    return tmp_path / "app.py"


@pytest.mark.parametrize(("command", "what"), [("call", "whoami"), ("read", "me://profile")])
def test_a_call_has_the_user_that_the_options_describe(app, command, what):
    claims = ["tenant=a=b", "level=3", 'code="3"', 'groups=["x"]', "empty="]
    options = [*ADA, "--scope", "b c", *(f"--claim={claim}" for claim in claims)]
    assert json.loads(simple_mcp(command, app, what, *options).stdout) == [
        "ada",
        ["read", "b", "c"],
        {"tenant": "a=b", "level": 3, "code": "3", "groups": ["x"], "empty": ""},
    ]


def test_a_list_shows_what_its_user_may_see(app):
    assert "whoami" not in simple_mcp("list", app, "--user", "ada").stdout
    assert "whoami" in simple_mcp("list", app, *ADA).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--scope read", "need --user"),
        ("--claim a=b", "need --user"),
        ("--user=", "--user needs a subject"),
        ("--user ada --claim tenant", "A claim is NAME=VALUE, not 'tenant'"),
    ],
)
def test_half_a_user_is_a_usage_error(app, options, message):
    done = simple_mcp("list", app, *options.split())
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_at_a_signal_the_scopes_close_before_the_lifespan(app, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, "call", app, "export"], **pipes) as process:
        assert process.stdout.read(3) == b"row"
        process.send_signal(number)
        assert process.communicate(timeout=30)[1].split() == [b"transaction", b"pool"]
    assert process.returncode == 130
