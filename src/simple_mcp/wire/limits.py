"""Every bound that the server keeps, in one place."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Sizes are in bytes and times in seconds. A refusal names the field that caused it."""

    message_size: int = 8 * 1024**2
    input_size: int = 256 * 1024**2
    batch_size: int = 100
    uri_length: int = 8192
    request_state_size: int = 64 * 1024
    result_size: int | None = None
    spool_size: int = 4 * 1024**3

    calls_per_connection: int = 128
    queued_calls: int = 10_000
    calls: int = 1024
    # Below `calls`, since a handshake call keeps its place while it waits for an answer.
    questions: int = 512
    rounds: int = 16
    listeners: int = 10_000
    subscriptions: int = 256
    subscriptions_size: int = 32 * 1024
    backlog: int = 1024
    sessions: int = 10_000
    token_checks: int = 1024
    tasks: int = 100_000
    tasks_size: int = 1024**3

    call_time: float | None = None
    stalled_write: float = 60
    question_timeout: float = 600
    shutdown_grace: float = 30
    keep_alive: float = 15
    session_age: float = 3600
    listen_age: float | None = None

    # These hold where we run the HTTP server ourselves.
    header_size: int = 32 * 1024
    buffer_size: int = 128 * 1024**2
    connections: int = 12_000
    arrival_time: float = 15
    # Longer than balancers keep an idle connection, or one could lose a POST to us.
    idle_time: float = 650
    # Well within the ten seconds after which `docker stop` kills.
    shutdown_notice: float = 5

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if bound is not None and not bound > 0:
                raise ValueError(f"Limits.{name} must be above zero, not {bound!r}")
