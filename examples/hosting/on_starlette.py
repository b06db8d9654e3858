"""In a Starlette app, with a route of its own for SSE: `uvicorn on_starlette:app`."""

import json
from contextlib import AsyncExitStack

from shop import server
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from simple_mcp import HttpTransport, MCPError


class Events:
    """A session's notifications. The transport's `auth=` and origin check don't cover this."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        session_id = Request(scope).headers.get("mcp-session-id", "")
        async with AsyncExitStack() as stack:
            try:
                # Before the headers go, so that a refusal has a status and nothing is missed.
                messages = await stack.enter_async_context(server.events.listen(session_id))
            except MCPError as error:
                raise HTTPException(error.status, error.message) from None
            frames = (f"data: {json.dumps(message)}\n\n" async for message in messages)
            await StreamingResponse(frames, media_type="text/event-stream")(scope, receive, send)


mcp = HttpTransport(server)
routes = [Route("/mcp", mcp), Mount("/mcp", mcp), Route("/events", Events())]
# With this a shutdown ends the streams of /events, and waits for the server's cleanup.
app = Starlette(routes=routes, lifespan=mcp.lifespan)
