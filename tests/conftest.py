"""What holds for the whole test run."""

import os
import signal

import pytest
from redis import Redis
from support.clusters import running_redis

from simple_mcp.wire import logs

# A background job starts with SIGINT ignored, and the servers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX")


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    """Start as a new process does, since a warning that was just given is held back."""
    logs._quiet_until.clear()
    logs._left_out.clear()


@pytest.fixture
def redis():
    with running_redis() as redis:
        yield redis


@pytest.fixture
def admin(redis):
    with Redis.from_url(redis.url, decode_responses=True) as admin:
        yield admin
