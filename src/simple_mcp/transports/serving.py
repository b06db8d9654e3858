"""Serving HTTP on uvicorn: its socket, its settings and its workers."""

import asyncio
import contextlib
import math
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import uvicorn

from ..wire.limits import Limits
from ..wire.logs import never_block_on_logs
from ..wire.scopes import CLEANUP_SECONDS
from .connections import most_connections
from .front_door import FrontDoor, check_internals
from .http import HttpTransport
from .processes import become_worker, keep_from_children, sockets_on
from .running import new_loop, tune_memory

# The kernel takes no more than this ahead, so that a slow reader's progress shows soon.
UNSENT_SIZE = 512 * 1024
# By number on Linux, since a Python that was built for an old libc, as conda's is, lacks the name.
UNSENT_OPTION = 25 if sys.platform == "linux" else getattr(socket, "TCP_NOTSENT_LOWAT", None)


async def serve_http(app: HttpTransport, host: str, port: int) -> int:
    with _listening(app, host, port) as listener:
        _stand_alone(app, listener.getsockname()[1])
        server = uvicorn.Server(_config(app, app.dispatcher.limits, listener))
        try:
            await server.serve([listener])
        except asyncio.CancelledError:
            app.events.end_streams()
            if server.started:
                await server.shutdown([listener])
            raise
    return 0


def supervise(
    make_app: Callable[[], HttpTransport],
    app: HttpTransport,
    host: str,
    port: int,
    **options: Any,
) -> None:
    """Serve with `workers`, or with `reload`. Each process calls `make_app`, which is pickled."""
    with _listening(app, host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        config = _config("", app.dispatcher.limits, listener, factory=True, **options)
        # Only now, since uvicorn takes nothing but an import string for reloadable.
        config.app = partial(_worker, make_app, listener.getsockname()[1])
        if config.reload:
            uvicorn.supervisors.ChangeReload(config, uvicorn.Server(config).run, [listener]).run()
            return

        class Supervisor(uvicorn.supervisors.Multiprocess):
            def terminate_all(self) -> None:
                listener.close()  # Or the port would take connections that no worker accepts.
                super().terminate_all()

        supervisor = Supervisor(config, sockets=[listener])
        supervisor.run()
        if uvicorn.config.STARTUP_FAILURE in [one.exitcode for one in supervisor.processes]:
            sys.exit(1)


def _worker(make_app: Callable[[], HttpTransport], port: int) -> HttpTransport:
    become_worker(port)
    app = _stand_alone(make_app(), port)
    tune_memory()
    return app


def _stand_alone(app: HttpTransport, port: int) -> HttpTransport:
    """Prepare an app for a server that we run ourselves."""
    quotas = app.dispatcher.quotas
    # Each has a connection, of which one subject could otherwise take all.
    most = most_connections(quotas.limits)
    quotas.calls.lower_to(most - most // 8, "connections")
    quotas.listeners.lower_to(max(most - quotas.calls.bound, most // 4 + 1), "connections")
    app.hosting.stands_alone = True
    keep_from_children(partial(sockets_on, port))
    never_block_on_logs()
    return app


def _config(app: Any, limits: Limits, listener: socket.socket, **options: Any) -> Any:
    check_internals()
    protocol: Any = partial(FrontDoor, limits, listener)
    return uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # It would record a token that a client put in the query.
        server_header=False,
        proxy_headers=False,
        loop=f"{new_loop.__module__}:new_loop",
        http=protocol,
        ws="none",
        lifespan="on",
        # By then our own drain has told each call's client why it ends.
        timeout_graceful_shutdown=math.ceil(limits.shutdown_grace + CLEANUP_SECONDS),
        **options,
    )


@contextlib.contextmanager
def _listening(app: HttpTransport, host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    milliseconds = int(min(app.dispatcher.limits.stalled_write * 1000, 2**31 - 1))
    # Accepted sockets inherit these. Without the time-out, a stalled reader's never closes.
    timeout = getattr(socket, "TCP_USER_TIMEOUT", None)
    options = {socket.TCP_NODELAY: 1, timeout: milliseconds, UNSENT_OPTION: UNSENT_SIZE}
    with socket.create_server((host, port), family=family, backlog=2048) as listener:
        for option, value in options.items():
            if option:
                listener.setsockopt(socket.IPPROTO_TCP, option, value)
        address = f"[{host}]" if ":" in host else host
        path = app.path or "/mcp"
        print(f"Serving http://{address}:{listener.getsockname()[1]}{path}", file=sys.stderr)
        yield listener
