"""OpenTelemetry tracing as middleware: a span for each request, in the caller's own trace.

A span ends when its handler returns, so it leaves out the sending of a streamed result.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from opentelemetry import propagate, trace

from simple_mcp import Context, SimpleMCP

Result = dict[str, Any]

tracer = trace.get_tracer(__name__)


async def tracing(ctx: Context, call_next: Callable[[Context], Awaitable[Result]]) -> Result:
    # `_meta` holds any JSON that the client likes, and propagators take only strings.
    carrier = {key: value for key, value in ctx.meta.items() if isinstance(value, str)}
    name = f"{ctx.method} {ctx.params.get('name', '')}".rstrip()
    with tracer.start_as_current_span(
        name,
        context=propagate.extract(carrier),
        kind=trace.SpanKind.SERVER,
        attributes={"mcp.method.name": ctx.method, "mcp.protocol.version": ctx.protocol_version},
    ) as span:
        result = await call_next(ctx)
        if result.get("isError"):
            span.set_status(trace.StatusCode.ERROR)
        return result


server = SimpleMCP("traced", middleware=[tracing])


@server.tool
def divide(a: float, b: float) -> float:
    """Divide a by b."""
    with tracer.start_as_current_span("arithmetic"):
        return a / b


if __name__ == "__main__":
    server.run()
