"""Progress and logs: which of them the client wants, and by which way they go."""

import math
from typing import Any

from ..bus.memory import LEVEL
from ..codecs import resolve
from ..wire.errors import MCPError
from ..wire.logs import warn
from ..wire.messages import JSON, LOG_LEVELS, notification, present
from .calls import Call


class Reports:
    _progress = -math.inf
    _level_is_read = False

    def __init__(self, call: Call) -> None:
        self._call = call
        # None once its bus has failed, so that a call never waits for that twice.
        self._session = call.peer.session

    async def progress(self, progress: float, total: float | None, message: str | None) -> None:
        call = self._call
        token = call.meta.get("progressToken")
        if token is None or call.answered or not self._progress < progress < math.inf:
            return
        self._progress = progress
        params = {"progressToken": token, "progress": progress}
        if total is not None and math.isfinite(total):
            params["total"] = total
        if message is not None and "progress message" not in call.peer.revision.unknown:
            params["message"] = message
        report = notification("notifications/progress", params)
        await self._send(report, asked=True, has_words=message is not None)

    async def log(self, level: str, data: Any, logger: str | None) -> None:
        if level not in LOG_LEVELS:
            levels = ", ".join(LOG_LEVELS)
            raise ValueError(f"ctx.log takes a level first, one of {levels}, not {level!r}")
        call = self._call
        if self._session and not self._level_is_read:
            try:
                call.log_level = (await self._session.load()).get(LEVEL)
            except MCPError:  # The bus has logged why. A call must not fail for want of it.
                self._session = None
            self._level_is_read = True
        wanted = call.log_level or (None if call.peer.revision.modern else "info")
        if wanted and LOG_LEVELS.index(level) >= LOG_LEVELS.index(wanted):
            params = {**present(level=level, logger=logger), "data": await resolve(data)}
            message = notification("notifications/message", params)
            await self._send(message, asked=call.log_level is not None, has_words=True)

    async def _send(self, message: JSON, *, asked: bool, has_words: bool) -> None:
        call, session = self._call, self._session
        if call.refusal:
            return
        if await call.link.notify(call, message, asked=asked):
            if has_words:  # They may announce busy code. A bare count can wait for its burst.
                await call.link.drain()
        elif session and session.id:  # Its client may be listening on a GET stream.
            try:
                await session.hub.publish(session.id, message)
            except Exception as error:
                self._session = None
                warn("A notification could not be published: %r", error)


def reports_of(call: Call) -> Reports:
    reports: Reports = call.reports or Reports(call)
    call.reports = reports
    return reports
