"""A call waits for a bus that hangs only once, however much it has to say."""

import signal

import pytest
from support.messages import HANDSHAKE, call, connect, text_of
from support.servers import serve

from simple_mcp import Context, HttpTransport, SimpleMCP
from simple_mcp.bus import BusError, RedisBus


class CountingBus(RedisBus):
    failures = 0

    async def load(self, *arguments):
        return await self._counted(super().load(*arguments))

    async def publish(self, *arguments):
        return await self._counted(super().publish(*arguments))

    async def _counted(self, command):
        try:
            return await command
        except BusError:
            self.failures += 1
            raise


@pytest.mark.posix
@pytest.mark.parametrize("hangs_at", [0, 2], ids=["from the start", "midway"])
async def test_a_call_that_logs_five_lines(redis, hangs_at):
    async def chatter(ctx: Context):
        for line in range(5):
            if line == hangs_at:
                redis.process.send_signal(signal.SIGSTOP)
            await ctx.report_progress(line)
            await ctx.info(f"line {line}")
        return "done"

    app = HttpTransport(SimpleMCP(tools=[chatter], bus=(bus := CountingBus(redis.url))))
    message = call("chatter", version=HANDSHAKE, meta={"progressToken": 1})
    async with serve(app) as url, connect(url, HANDSHAKE) as peer:
        try:
            response = await peer.post(message, {"Accept": "application/json"})
        finally:
            redis.process.send_signal(signal.SIGCONT)
    assert (text_of(response.json()["result"]), bus.failures) == ("done", 1)
