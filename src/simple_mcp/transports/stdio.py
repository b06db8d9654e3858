"""The pipeline over standard input and output."""

import asyncio
import contextlib
from typing import Any

from ..codecs import Codec, NdjsonCodec
from ..protocol.dispatch import Server
from ..wire.calls import Call
from ..wire.errors import INTERNAL_ERROR, MCPError, over
from ..wire.messages import JSON, error_reply
from ..wire.sources import CLEANUP_SECONDS
from .pipeline import Pipeline, Transport
from .pipes import Pipes, claim_descriptors
from .writer import SHARED_LINE_HOLD, Writer, check_size


class StdioLink(Writer, kw_only=True):
    codec: Codec
    pipes: Pipes
    hold: int = SHARED_LINE_HOLD

    async def notify(self, call: Call | None, message: JSON, *, asked: bool = True) -> bool:
        return await self.send_aside(self.codec, call, message)

    async def reply(self, call: Call, message: JSON | list[JSON]) -> None:
        body = self.codec.encode(message)
        # A whole frame is queued in one step, so on a free line it has no need to hold it.
        if type(body) is bytes and not self.line.locked() and not self.pipes.congested:
            check_size(call, len(body), self.limits.result_size)
            self.pipes.put(body, join=len(self.calls) > 1)
        else:
            await self.send_reply(self.codec, call, body)

    async def write(self, data: bytes) -> None:
        self.pipes.put(data, join=True)
        await self.pipes.relief()


class StdioTransport(Transport):
    """Serves one client on this process's stdin and stdout, which it takes for good."""

    def __init__(self, server: Server, *, codec: Codec | None = None) -> None:
        super().__init__(server)
        self.codec = codec or NdjsonCodec()
        self._intake: asyncio.Task[Any] | None = None
        self._grace: float = self.dispatcher.limits.shutdown_grace
        self._wake = asyncio.Event()

    async def connect(self) -> int:
        """Serve until the input ends. Returns the exit code: 1 if a call was abandoned."""
        claim_descriptors()  # First, since the lifespan may print.
        self._intake = asyncio.current_task()  # Until it reads, a shutdown cancels the start-up.
        pipes = Pipes(on_reader_gone=self._give_up)
        link = StdioLink(codec=self.codec, pipes=pipes, limits=self.dispatcher.limits)
        async with self.dispatcher.lifespan.held(), self.connection(link) as pipeline:
            self._intake = asyncio.create_task(self._read(pipes, pipeline))
            try:
                await asyncio.wait([self._intake])
                if not self._intake.cancelled():
                    self._intake.result()
                link.end_input()
                return await self._finish(pipes, link, pipeline)
            finally:
                self._intake.cancel()
                pipes.close()

    def shut_down(self) -> None:
        """Act as at the end of input. If that has come already, wait no longer."""
        if self._intake and not self._intake.cancel():
            self._give_up()

    def _give_up(self) -> None:
        self._grace = 0
        self._wake.set()
        if self._intake:
            self._intake.cancel()

    async def _read(self, pipes: Pipes, pipeline: Pipeline) -> None:
        await pipes.open()
        decoder = self.codec.decoder(self.dispatcher.limits.message_size)

        def take(data: bytes) -> bool:
            for message in decoder.feed(data):
                pipeline.submit(message)
            return not pipeline.full

        while await pipes.read(take):
            await pipeline.room()
        for message in decoder.end():
            pipeline.submit(message)

    async def _finish(self, pipes: Pipes, link: StdioLink, pipeline: Pipeline) -> int:
        async def drain() -> None:
            await pipeline.drain()
            await pipes.drain()
            self._wake.set()

        loop, drained = asyncio.get_running_loop(), asyncio.create_task(drain())
        ended = loop.time()
        # The grace period starts again whenever output is written.
        while (left := max(ended, pipes.last_written) + self._grace - loop.time()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), left)
            if drained.done():
                return 0
        abandoned = bool(link.calls)
        bound = over("shutdown_grace", self.dispatcher.limits.shutdown_grace)
        cause = f"was {bound}" if self._grace else "was cut short"
        for call in list(link.calls):
            call.cancel(MCPError(INTERNAL_ERROR, f"The server is exiting: its wait {cause}"))
        finished, _ = await asyncio.wait([drained], timeout=CLEANUP_SECONDS)
        drained.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(_answer_for_laggards(pipes, link), CLEANUP_SECONDS)
        return int(abandoned or not finished)


async def _answer_for_laggards(pipes: Pipes, link: StdioLink) -> None:
    """A handler that outlasts its cancellation can't send its own error."""
    for call in list(link.calls):
        if call.failure and not call.replying:
            await link.reply(call, error_reply(call.request_id, call.failure))
    await pipes.drain()
