"""What holds for the whole test run."""

import signal

import pytest
from redis import Redis
from support.clusters import running_redis

# A background job starts with SIGINT ignored, and the servers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def redis():
    with running_redis() as redis:
        yield redis


@pytest.fixture
def admin(redis):
    with Redis.from_url(redis.url, decode_responses=True) as admin:
        yield admin
