"""What crosses nodes: task records, Redis's address, and messages on a Redis of our own."""

import asyncio
import contextlib
import os
import time
from functools import cache
from urllib.parse import quote

import msgspec
from redis import Redis

from simple_mcp import MCPError, User
from simple_mcp.bus import Mailbox, RedisBus
from simple_mcp.bus.addresses import SCHEMES, Address
from simple_mcp.bus.handovers import LARGE, TICKETS
from simple_mcp.extensions.deferral import Deferred
from simple_mcp.extensions.tasks.records import Record
from tests.support.messages import MODERN

from .inputs import LOOP, mutated, rest_of, some_bytes, some_json, some_text

WORDS = ["a", "a~2", "method", "params", "version", "status", "tail", "questions", "ttl", "user"]


def task_records(source):
    """A record reads back as the very bytes, as compare-and-set needs. So does a request."""
    now = time.time()
    record = Record(1, "0" * 32, some_text(source), [], now, now, 60.0, 60.0, 1)
    for _ in range(4):
        data = {"a": some_json(source, WORDS)}
        match source.ConsumeIntInRange(0, 3):
            case 0:
                record.queue()
            case 1:
                record.ask({some_text(source): data}, some_text(source))
            case 2:
                record.complete(source.ConsumeIntInRange(0, 9), bytearray(some_bytes(source)))
            case 3:
                record.fail(MCPError(1, source.ConsumeUnicode(8), data))
        stored = msgspec.json.encode(record)
        assert msgspec.json.encode(Record.decode(stored)) == stored
        assert Record.decode(stored).summary["status"] == record.status
    user = User("a", [some_text(source)], data)
    deferred = Deferred("tools/call", data, user, MODERN, data, data, data, data)
    assert Deferred.decode(deferred.encode()) == deferred
    # One of a later version is refused, and never misread.
    for kind, original in ((Record, stored), (Deferred, deferred.encode())):
        edited = mutated(source, msgspec.json.decode(original), WORDS)
        with contextlib.suppress(msgspec.ValidationError):
            assert kind.decode(msgspec.json.encode(edited)).version == edited["version"] == 1


def redis_addresses(source):
    """A URL gives the password that went in, or an error that has none of it. Nothing is dialed."""
    scheme, password = source.PickValueInList(list(SCHEMES)), f"{some_text(source)}hush"
    path = "/0" if "cluster" in scheme else "/service" if "sentinel" in scheme else ""
    address = Address(f"{scheme}user:{quote(password, safe='')}@127.0.0.1:1{path}")
    assert (address.options["username"], address.options["password"]) == ("user", password)
    written = password if source.ConsumeBool() else quote(password, safe="")
    tail = rest_of(source).decode(errors="replace").replace("hush", "")
    try:
        options = Address(f"{scheme}user:{written}@127.0.0.1{tail}").options
    except (ValueError, TypeError) as error:
        assert "hush" not in str(error)
    else:  # The path of a socket may have an `@` of its own.
        assert scheme == "unix://" or "hush" in options.get("password", "")


@cache
def own_bus():
    url = os.environ["FUZZ_REDIS"]
    return RedisBus(url), Redis.from_url(url)


async def hand_over(source):
    bus, redis = own_bus()
    sizes = [0, LARGE - 40, LARGE, 10 * LARGE]
    message = {"a": some_json(source, WORDS), "pad": "x" * source.PickValueInList(sizes)}
    async with (
        asyncio.timeout(8),
        bus.subscribe(Mailbox(9), "kept") as bystander,
        bus.subscribe(Mailbox(9), "struck"),
    ):
        redis.publish(f"{bus.prefix}{TICKETS * source.ConsumeBool()}struck", rest_of(source))
        for sent in (message, {"last": True}):
            await bus.publish("kept", sent)
            assert await anext(bystander) == sent


def handovers(source):
    """Messages of any size arrive once and in order, whatever junk another channel carries."""
    LOOP.run_until_complete(hand_over(source))
