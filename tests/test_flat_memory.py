"""A huge result costs the server little memory, however slowly it is read."""

import asyncio
import contextlib
import re
from pathlib import Path

import pytest
from support.lines import command, soon, stdio_line
from support.messages import call, connect
from support.servers import launch
from support.workbench import MIB

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")

SIZE = 256 * MIB


@contextlib.asynccontextmanager
async def over_stdio():
    async with stdio_line() as line:

        async def fetch(message):
            await line.send(message)
            data = b""
            while not data.endswith(b"\n"):
                data = await soon(line.process.stdout.read(MIB))
                assert data
                yield data

        yield line.process.pid, fetch


@contextlib.asynccontextmanager
async def over_http():
    with launch(*command("http")) as server:
        async with connect(server.url) as peer:

            async def fetch(message):
                async with peer.stream(message) as response:
                    async for data in response.aiter_raw():
                        yield data

            yield server.process.pid, fetch


def peak_of(pid):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


async def size_of(chunks, pause=0):
    """A slow reader pauses after each 32 MiB, long enough for a server to run far ahead."""
    size = 0
    async for data in chunks:
        if size // (32 * MIB) != (size - len(data)) // (32 * MIB):
            await asyncio.sleep(pause)
        size += len(data)
    return size


def sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return call("download", {"path": str(path)})


@pytest.mark.parametrize("pause", [0, 0.1], ids=["fast", "slow"])
@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_a_huge_file(transport, pause, tmp_path):
    async with transport() as (pid, fetch):
        await size_of(fetch(sparse_file(tmp_path / "small.bin", 1)))
        before = peak_of(pid)
        size = await size_of(fetch(sparse_file(tmp_path / "huge.bin", SIZE)), pause)
        assert 0 < size - SIZE * 4 / 3 < 1000
        assert peak_of(pid) - before <= 16 * MIB


@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_a_huge_string_is_not_copied(transport):
    async with transport() as (pid, fetch):
        await size_of(fetch(call("keep", {"size": 48 * MIB})))
        before = peak_of(pid)
        assert 0 < await size_of(fetch(call("kept_text")), 0.1) - 96 * MIB < 1000
        assert peak_of(pid) - before <= 16 * MIB
