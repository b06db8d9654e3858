"""Spooling: reading a stream to its end now, so that it can be sent once its scopes have closed."""

import os
from contextlib import aclosing
from functools import partial

from .errors import MCPError, ToolError
from .quotas import Quota
from .sources import Source
from .streams import FileSource, Stream, open_file
from .threads import ANY_THREAD

IN_MEMORY = 1024 * 1024
ADVICE = "Middleware that yields, unlike middleware that takes `call_next`, needs no spool"


class Spool(FileSource):
    """It counts against `Limits.spool_size` until it is closed, which its scope sees to."""

    def __init__(self, quota: Quota, subject: str | None) -> None:
        import tempfile

        super().__init__(tempfile.SpooledTemporaryFile(IN_MEMORY))  # noqa: SIM115
        self._quota, self._subject, self._size = quota, subject, 0
        self.when_closed(lambda _: quota.give_back(subject, self._size))

    async def fill(self, stream: Stream) -> None:
        async with aclosing(stream.raw()) as pieces:
            async for piece in pieces:
                try:
                    self._quota.take(self._subject, len(piece))
                except MCPError as refusal:
                    raise ToolError(f"The result can't be spooled. {refusal}. {ADVICE}") from None
                self._size += len(piece)
                await ANY_THREAD.run(partial(self._origin.write, piece))
        await ANY_THREAD.run(partial(self._origin.seek, 0))


async def spool(stream: Stream, quota: Quota, subject: str | None) -> Stream:
    """The same content, from a source that runs none of the user's code."""
    if isinstance(stream.source, os.PathLike):
        if os.name == "posix":  # On Windows, its scope could not delete a file that is open.
            return stream.over(await open_file(stream.source))
    elif type(stream.source) is not Source:
        return stream
    source = Spool(quota, subject)
    await source.fill(stream)
    return stream.from_raw(source)
