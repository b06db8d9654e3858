"""The subcommands. Exit codes: 0 success, 1 a failed call, 2 a wrong command line, 130 Ctrl+C."""

import asyncio
import json
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Coroutine, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from ..bus.addresses import SCHEMES
from ..bus.hub import BUS_VARIABLE, WORKER_VARIABLE
from ..server import SimpleMCP
from ..testing import Client
from ..transports import running
from ..transports.pipes import claim_descriptors
from ..wire import threads
from ..wire.errors import MCPError, ToolError
from ..wire.messages import JSON
from ..wire.streams import Text
from ..wire.users import User
from . import terminal
from .output import destination, parts_of, print_line, read_the_rest, write_parts
from .targets import Target
from .working import keep_tasks_inline, work

T = TypeVar("T")

LOOPBACK = re.compile(r"localhost|127(\.[0-9]{1,3}){3}|::1", re.IGNORECASE)

target_argument = click.argument("target", type=Target.parse)
output_option = click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, readable=False, writable=True, path_type=Path),
    help="Write to this file.",
)


def _share_bus(context: object, option: object, url: str | None) -> None:
    if url:
        if not url.startswith(SCHEMES):
            raise click.UsageError(f"--bus takes a {', '.join(SCHEMES)} address")
        os.environ[BUS_VARIABLE] = url


bus_option = click.option(
    "--bus",
    metavar="URL",
    callback=_share_bus,
    expose_value=False,
    help="The redis:// address that nodes and workers share.",
)


def as_user(command: Callable[..., None]) -> Callable[..., None]:
    """Three options, which reach the command as one `user`."""

    @click.option("--user", metavar="SUBJECT", help="Who calls. No token is checked.")
    @click.option("--scope", multiple=True, help="A scope of that user. May be repeated.")
    @click.option("--claim", multiple=True, metavar="NAME=VALUE", help="A claim: JSON, or text.")
    @wraps(command)
    def with_user(
        user: str | None, scope: Sequence[str], claim: Sequence[str], **rest: Any
    ) -> None:
        if not user and (scope or claim or user == ""):
            raise click.UsageError("--user needs a subject, and --scope and --claim need --user")
        claims = {name: _json_or_text(value) for name, value in _pairs(claim, "A claim").items()}
        command(user=User(user, " ".join(scope), claims) if user else None, **rest)

    return with_user


@click.group()
@click.version_option(package_name="simple-mcp-py")
def main() -> None:
    """Run and try MCP servers. A TARGET is file.py, file.py:name or module:name."""


@main.command()
@target_argument
@click.option("--http", is_flag=True, help="Serve HTTP in place of stdio.")
@click.option("--sse", is_flag=True, help="Serve HTTP, with the old HTTP+SSE transport at /sse.")
@click.option("--host", help="The address to bind.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="The port to bind.  [default: 8000]")
@click.option("--workers", type=click.IntRange(1), default=1, help="How many processes serve.")
@bus_option
@click.option("--reload", is_flag=True, help="Restart when a Python file changes.")
@click.option("--no-auth", is_flag=True, help="Serve HTTP to anyone who can reach it.")
def run(
    target: Target,
    http: bool,
    sse: bool,
    host: str | None,
    port: int | None,
    workers: int,
    reload: bool,
    no_auth: bool,
) -> None:
    """Serve TARGET over stdio or HTTP."""
    http = http or sse
    if not http and (host or port is not None or workers > 1 or reload or no_auth):
        raise click.UsageError("--host, --port, --workers, --reload and --no-auth need --http")
    if reload and workers > 1:
        raise click.UsageError("--reload runs one worker")
    if not http:
        return _load(target).run()
    from ..transports import serving

    if workers > 1:
        os.environ[WORKER_VARIABLE] = os.urandom(32).hex()
    host, port = host or "127.0.0.1", 8000 if port is None else port
    make_app = partial(target.app, public=not LOOPBACK.fullmatch(host), no_auth=no_auth, sse=sse)
    app = make_app()
    try:
        if reload:
            folder = os.path.dirname(target.place) if target.is_file else os.getcwd()
            return serving.supervise(make_app, app, host, port, reload=True, reload_dirs=[folder])
        if workers > 1:
            return serving.supervise(make_app, app, host, port, workers=workers)
        return running.run(serving.serve_http(app, host, port))
    except OSError as error:
        raise click.ClickException(f"Cannot serve on {host}:{port}: {error.strerror}") from None


@main.command()
@target_argument
@click.option("--concurrency", type=click.IntRange(1), help="How many tasks run at once.")
@bus_option
def worker(target: Target, concurrency: int | None) -> None:
    """Run the tasks of TARGET, and serve no client."""
    running.run(work(target.server(), concurrency))


@main.command("list")
@target_argument
@click.option("--json", "as_json", is_flag=True, help="Print the protocol's own entries.")
@as_user
def list_(target: Target, as_json: bool, user: User | None) -> None:
    """Show the tools, resources and prompts of TARGET."""

    async def gather() -> dict[str, list[JSON]]:
        async with Client(server, user=user) as client:
            offered = (await client.request("server/discover"))["capabilities"]
            resources = "resources" in offered
            return {
                "tools": await client.list_tools(),
                "resources": await client.list_resources() if resources else [],
                "resourceTemplates": await client.list_templates() if resources else [],
                "prompts": await client.list_prompts() if "prompts" in offered else [],
            }

    warnings.filterwarnings("ignore", "The tool name")  # It is among the warnings below.
    server = keep_tasks_inline(_load(target))
    listing = _run(gather())
    print_line(json.dumps(listing, indent=2) if as_json else terminal.describe(listing))
    for tool in listing["tools"]:
        terminal.warn_of_drops(tool)


@main.command()
@target_argument
@click.argument("tool")
@click.argument("arguments", nargs=-1, metavar="[NAME=VALUE]...")
@output_option
@as_user
def call(
    target: Target, tool: str, arguments: Sequence[str], output: Path | None, user: User | None
) -> None:
    """Call a TOOL of TARGET. Each value is read as the type that the tool declares."""
    params = {"name": tool, "arguments": _pairs(arguments, "An argument")}
    _fetch(target, user, "tools/call", params, output)


@main.command()
@target_argument
@click.argument("uri")
@output_option
@as_user
def read(target: Target, uri: str, output: Path | None, user: User | None) -> None:
    """Read the resource of TARGET at URI."""
    _fetch(target, user, "resources/read", {"uri": uri}, output)


@main.command()
@target_argument
def config(target: Target) -> None:
    """Print the mcpServers entry that runs TARGET from a desktop host."""
    # With -P, no file in the folder that the host starts in can pass for one of our modules.
    arguments = ["-P", "-m", "simple_mcp", "run", str(target)]
    entry: JSON = {"command": sys.executable, "args": arguments}
    if not target.is_file:
        entry["env"] = {"PYTHONPATH": os.getcwd()}
    print_line(json.dumps({"mcpServers": {_load(target).name: entry}}, indent=2))


def _pairs(texts: Sequence[str], kind: str) -> dict[str, str]:
    if malformed := [text for text in texts if "=" not in text]:
        raise click.UsageError(f"{kind} is NAME=VALUE, not {malformed[0]!r}")
    return dict(text.split("=", 1) for text in texts)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _load(target: Target) -> SimpleMCP:
    claim_descriptors()  # Before the import, which may print.
    return target.server()


def _fetch(
    target: Target, user: User | None, method: str, params: JSON, output: Path | None
) -> None:
    async def fetch() -> None:
        client = Client(
            server,
            user=user,
            answers=lambda question: threads.run(terminal.ask, question),
            capabilities={"elicitation": {"form": {}, "url": {}}},
            on_notification=terminal.show_notification,
        )
        # The destination opens first: a tool must not run if its result has nowhere to go.
        with destination(output) as file:
            async with client, client.stream(method, params) as result:
                terminal.say(end="")
                parts = parts_of(result)
                if result.get("isError"):
                    texts = [await part.read() for part in parts if isinstance(part, Text)]
                    raise ToolError("\n".join(texts) or "The tool failed")
                await write_parts(parts, file)
                await read_the_rest(result)

    server = keep_tasks_inline(_load(target))
    sys.stdin = os.fdopen(claim_descriptors()[0], errors="replace")
    _run(fetch())


def _run(job: Coroutine[Any, Any, T]) -> T:
    async def until_sigterm() -> T:
        """It cancels the job, as Ctrl+C does, so that scopes and files close in order."""
        task = asyncio.ensure_future(job)

        def cancel(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # A second one won't wait.
            threads.call_on(task.get_loop(), task.cancel)

        signal.signal(signal.SIGTERM, cancel)
        return await task

    try:
        return asyncio.run(until_sigterm())
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(running.INTERRUPTED)
    except BrokenPipeError:
        sys.exit(1)
    except (MCPError, OSError) as error:
        raise click.ClickException(terminal.inert(error)) from None
    finally:
        terminal.say(end="")
