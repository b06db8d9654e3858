"""A server for testing transports. As a program: `workbench.py TRANSPORT [LIMITS [CODEC]]`.

Tools meet at named marks, so that a test over any transport can wait on events.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path
from typing import TypedDict

import msgspec

from simple_mcp import AuthError, Blob, Context, Limits, MCPError, SimpleMCP, Text, ToolError
from simple_mcp.codecs import Codec, Decoder, LineDecoder, resolve

MIB = 1024 * 1024


def row(number):
    return f'{number},"é漢😀",\\{"x" * 80}\n'


def rows(count):
    return "".join(map(row, range(count)))


class Sum(TypedDict):
    total: int


class RecordDecoder(LineDecoder):
    separator = b"\x1e"


class RecordCodec(Codec):
    """JSON with other framing."""

    media_type = "application/x-records"
    suffix = b"\x1e"
    decoder = RecordDecoder


class PackDecoder(Decoder):
    buffer = b""

    def feed(self, data):
        self.buffer += data
        messages = []
        while len(self.buffer) >= (end := 4 + int.from_bytes(self.buffer[:4])):
            try:
                messages.append(msgspec.msgpack.decode(self.buffer[4:end]))
            except msgspec.DecodeError:
                messages.append(MCPError(-32700, "Not MessagePack"))
            self.buffer = self.buffer[end:]
        return messages

    def end(self):
        return []


class PackCodec(Codec):
    """No JSON at all: MessagePack behind its length."""

    media_type = "application/x-msgpack"
    decoder = PackDecoder

    async def encode(self, message):
        yield pack(await resolve(message))


def pack(message):
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4) + data


CODECS = {"records": RecordCodec(), "pack": PackCodec()}


def build(**limits):
    server = SimpleMCP("workbench", version="1.0", limits=Limits(**limits))
    server.marks = defaultdict(asyncio.Event)
    add_calls(server, server.marks)
    add_streams(server, server.marks)
    add_process_tools(server)
    return server


def add_calls(server, marks):
    @server.tool
    async def echo(text: str = "hi") -> str:
        """Give the text back."""
        return text

    @server.tool
    def add(a: int, b: int) -> Sum:
        return {"total": a + b}

    @server.tool
    async def fail(how: str):
        raise {
            "tool": ToolError("no such report"),
            "protocol": MCPError(-32001, "over quota", {"left": 0}),
            "auth": AuthError(),
            "scope": AuthError(scopes=["admin"]),
            "bug": KeyError("private detail"),
            "exit": SystemExit(3),
        }[how]

    @server.tool
    async def talk(ctx: Context, text: str = "done", gate: str = "") -> str:
        await ctx.report_progress(1, 2, text)
        await ctx.debug("detail")
        await ctx.warning("careful")
        if gate:
            await marks[gate].wait()
        await ctx.report_progress(2, 2)
        return text

    @server.tool
    async def mark(name: str):
        marks[name].set()

    @server.tool
    async def wait(name: str) -> str:
        marks[f"{name} started"].set()
        try:
            await marks[name].wait()
        except asyncio.CancelledError:
            marks[f"{name} cancelled"].set()
            raise
        marks[f"{name} finished"].set()
        return name

    @server.tool
    async def talk_later(ctx: Context, gate: str) -> str:
        await marks[gate].wait()
        await ctx.report_progress(1)
        return gate

    @server.tool
    async def nap(ctx: Context, seconds: float, times: int = 1) -> str:
        for step in range(times):
            await asyncio.sleep(seconds)
            await ctx.report_progress(step)
        return "rested"


def add_streams(server, marks):
    @server.tool
    def export(ctx: Context, count: int):
        ctx.wait(ctx.info("exporting"))
        yield from map(row, range(count))

    @server.tool
    def download(path: str):
        return Blob(Path(path))

    async def pour(ctx, name, size, ending):
        """Gives `size` characters, waits at `name`, speaks, and then ends in one of three ways."""
        try:
            yield "a" * size
            await marks[name].wait()
            await ctx.report_progress(1)
            await ctx.warning("from inside")
            marks[f"{name} spoke"].set()
            if ending == "fail":
                raise ToolError("the disk broke")
            while ending == "never":
                server.poured += MIB
                yield "b" * MIB
            yield "z"
        finally:
            marks[f"{name} closed"].set()

    server.poured = 0

    @server.tool
    async def flow(ctx: Context, name: str, size: int, ending: str = "well"):
        marks[f"{name} started"].set()
        return Text(pour(ctx, name, size, ending))

    @server.resource("flow://{name}/{size}/{ending}")
    async def flowing(ctx: Context, name: str, size: int, ending: str):
        return Text(pour(ctx, name, size, ending))

    @server.tool
    async def table(size: int):
        """A large result with no stream in it."""
        return {"structuredContent": {"cells": ["c" * 1000] * (size // 1000)}}


def add_process_tools(server):
    kept = {}

    @server.tool
    def noisy():
        print("noise from print")
        os.write(1, b"noise from write\n")
        subprocess.run([sys.executable, "-Sc", "print('noise from a child')"], check=True)

    @server.tool
    def child_reads() -> str:
        script = "import sys; print(len(sys.stdin.read()), end='')"
        return subprocess.check_output([sys.executable, "-Sc", script], text=True)

    @server.tool
    def stuck(ctx: Context):
        ctx.wait(ctx.report_progress(0))
        threading.Event().wait()

    @server.tool
    async def stubborn(ctx: Context):
        await ctx.report_progress(0)
        while True:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                continue

    @server.tool
    async def keep(size: int):
        kept["text"] = "é" * size

    @server.tool
    async def kept_text() -> str:
        return kept["text"]


if __name__ == "__main__":
    transport, limits, codec = [*sys.argv[1:], "", ""][:3]
    workbench = build(**json.loads(limits or "{}"))
    if transport == "stdio":
        workbench.run(codec=CODECS.get(codec))
    else:
        workbench.run("http", port=0, codecs=list(CODECS.values()))
