"""A huge result costs the server little memory, however slowly it is read."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path

import pytest
from support import scoped_server
from support.lines import command, python_line, soon
from support.messages import call, connect, text_of
from support.servers import launch
from support.workbench import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SIZE = 256 * MIB


@contextlib.asynccontextmanager
async def over_stdio(program=command):
    async with python_line(*program("stdio")) as line:

        async def fetch(message):
            await line.send(message)
            data = b""
            while not data.endswith(b"\n"):
                data = await soon(line.process.stdout.read(MIB))
                assert data
                yield data

        yield line.process.pid, fetch


@contextlib.asynccontextmanager
async def over_http(program=command):
    with launch(*program("http")) as server:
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


def scoped(form, **limits):
    return lambda transport: [scoped_server.__file__, transport, form, json.dumps(limits)]


@pytest.mark.parametrize("tool", ["plain", "awaited"])
@pytest.mark.parametrize("form", scoped_server.FORMS)
@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_a_huge_generator_inside_a_scope(transport, form, tool, tmp_path):
    # With no room for a spool, one would be an error.
    limits = {} if form == "call_next" else {"spool_size": 1}
    tally = str(tmp_path / "tally")
    async with transport(scoped(form, **limits)) as (pid, fetch):
        await size_of(fetch(call(tool, {"size": 1, "tally": tally})))
        before = peak_of(pid)
        size, rest = 0, b""
        async for data in fetch(call(tool, {"size": SIZE, "tally": tally})):
            size += len(data)
            rest += data.translate(None, b"#")
        assert peak_of(pid) - before <= 16 * MIB
    assert size - len(rest) == SIZE
    assert json.loads(rest)["result"]["content"] == [{"type": "text", "text": ""}]


@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_only_call_next_needs_room_for_a_spool(transport, tmp_path):
    async with transport(scoped("call_next", spool_size=1)) as (_, fetch):
        message = call("plain", {"size": SIZE, "tally": str(tmp_path / "tally")})
        result = json.loads(b"".join([data async for data in fetch(message)]))["result"]
    assert result["isError"] and "Limits.spool_size" in text_of(result)


@pytest.mark.parametrize("tool", ["plain", "awaited"])
@pytest.mark.parametrize("form", ["dependency", "yielding"])
@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_a_slow_reader_pauses_a_generator_inside_a_scope(transport, form, tool, tmp_path):
    tally, size = tmp_path / "tally", 0
    async with transport(scoped(form)) as (_, fetch):
        async for data in fetch(call(tool, {"size": SIZE // 2, "tally": str(tally)})):
            if not size:
                await asyncio.sleep(0.2)  # Long enough for it to run far ahead.
            size += len(data)
            # The buffers of this client and the kernel take up to 32 MiB of that.
            assert tally.stat().st_size - size <= 40 * MIB
    assert tally.stat().st_size == SIZE // 2 < size


@pytest.mark.parametrize("form", ["dependency", "call_next"])
@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_a_million_rows(transport, form, tmp_path):
    arguments = {"tally": str(tmp_path / "tally")}
    async with transport(scoped(form)) as (pid, fetch):
        await size_of(fetch(call("rows", arguments | {"size": 1})))
        before = peak_of(pid)
        chunks = fetch(call("rows", arguments | {"size": 1_000_000}))
        assert sum([data.count(b"#") async for data in chunks]) == 100 * (1_000_000 + 5)
        assert peak_of(pid) - before <= 16 * MIB
