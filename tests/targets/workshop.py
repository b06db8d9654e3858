"""The server that the tests of the command point it at."""

import asyncio
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from simple_mcp import Blob, Context, SimpleMCP, Text, ToolError, ToolResult

# Would retitle a terminal and clear its screen.
ESCAPES = "\x1b]0;title\x07\x9b2J"

print("noise at import")
server = SimpleMCP("workshop", page_size=3)


@server.tool
def describe(count: int, code: str = "", tags: list[str] | None = None, flag: bool = False) -> str:
    """Show the arguments.

    This line is not listed.
    """
    print("noise in a tool")
    return repr([count, code, tags, flag])


@server.tool
def returns(kind: str):
    return {
        "nothing": None,
        "data": {"a": 1},
        "data with a stream": {"type": "text", "text": Text(iter(["a", '"b']))},
        "only data": ToolResult(structured_content={"type": "text", "text": "x"}),
        "bytes": b"\x00\xff",
        "parts": ["a", Text(iter(["b"])), {"type": "resource_link", "uri": "x://c", "name": "c"}],
        "silent failure": ToolResult(is_error=True),
        "missing file": Blob(Path("missing.bin")),
    }[kind]


@server.tool
def fails(how: str, after: int = 0):
    yield from ["x" * 2**20] * after
    raise {"politely": ToolError("No luck"), "badly": KeyError("oops"), "exit": SystemExit(0)}[how]


@server.tool
def mebibytes(count: int):
    for number in range(count):
        yield bytes([number % 256]) * 2**20


@server.tool
def stalls(ctx: Context):
    yield "begun"
    ctx.wait(ctx.info("stalled"))
    time.sleep(60)


@server.tool
async def works(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "half\nway")
    await ctx.warning({"disk": 9})
    await ctx.report_progress(7)
    return "done"


@server.tool(description=ESCAPES)
async def escapes(ctx: Context, fail: bool = False) -> str:
    await ctx.report_progress(1, 2, ESCAPES)
    await ctx.info(ESCAPES)
    await ctx.elicit(ESCAPES)
    if fail:
        raise ToolError(ESCAPES)
    return ESCAPES


@dataclass
class Order:
    count: Annotated[int, Meta(ge=1, description="How many")]
    colour: Literal["red", "blue"]
    wrapped: bool
    note: str = "none"


@server.tool
async def order(ctx: Context) -> str:
    answer = await ctx.elicit("Place the order?", Order)
    return f"{answer.action} {answer.data}"


@server.tool
async def sign_in(ctx: Context) -> str:
    return (await ctx.elicit_url("Sign in", "https://login.example/start")).action


@server.tool
async def two_questions(ctx: Context) -> str:
    return f"{(await ctx.elicit('One?')).action} {(await ctx.elicit('Two?')).action}"


@server.tool
async def announce() -> None:
    await server.notify_tools_changed()


@server.tool
async def process() -> str:
    """Holds up its whole worker for a moment, so that another takes the next connection."""
    time.sleep(0.02)
    return str(os.getpid())


@server.tool
def touches(path: Path) -> None:
    path.touch()


@server.resource("docs://readme")
def readme() -> str:
    """The first page."""
    return "héllo 世界"


@server.resource("parts://{size}")
async def part(size: int):
    for _ in range(size):
        await asyncio.sleep(0)
        yield b"\xfe"


@server.prompt
def review(code: str, tone: str = "kind") -> str:
    return code


if __name__ == "__main__":
    sys.exit("The command must not run this block")
