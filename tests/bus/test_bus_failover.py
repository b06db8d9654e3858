"""Redis as it is run: failovers, Sentinel, Cluster, TLS and ACLs, and the causes in the log."""

import asyncio
import datetime
import ipaddress
import re
import signal
import socket
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.listeners import eventually, rest_of
from support.programs import ROOT
from support.servers import free_port
from support.topologies import (
    running_pair,
    running_redis_cluster,
    running_sentinel,
    running_server,
)

from simple_mcp import Limits
from simple_mcp.bus import BusError, Mailbox, RedisBus
from simple_mcp.bus.connections import Connections

LIMITS = Limits()
LARGE = {"text": "x" * 100_000}
MANUAL = (ROOT / "docs" / "nodes.md").read_text()
ACL = re.search(r"^ACL SETUSER mcp .*", MANUAL, re.M)[0]
CLUSTER_ACL = ACL.replace("simple-mcp", "{simple-mcp}") + " " + re.search(r"`(\+cl.*)`", MANUAL)[1]


async def exercise(here, there):
    """Use all that a bus does."""
    async with here.subscribe(Mailbox(9), "probe") as mailbox:
        for message in ({"n": 1}, LARGE):
            await there.publish("probe", message)
            assert await anext(mailbox) == message
    await there.save_for("alice", "probe", "level", "info", LIMITS)
    assert await here.load("probe", LIMITS) == {"level": "info"}
    await there.save_for("alice", "probe", "level", None, LIMITS)


async def recovers(here, there):
    async def works():
        try:
            await exercise(here, there)
        except BusError:
            return False
        return True

    await eventually(works)


async def replicated(primary, replica):
    written = primary.admin.info()["master_repl_offset"]

    async def caught_up():
        return replica.admin.info()["master_repl_offset"] >= written

    await eventually(caught_up)


@pytest.fixture
def endpoint(tmp_path_factory):
    """A name that leads to the primary, as a provider's does, and `promote`, which moves it."""
    with running_pair("unixsocket redis.sock") as (old, new):
        link = tmp_path_factory.mktemp("bus") / "primary"
        link.symlink_to(old.directory / "redis.sock")

        def promote():
            new.admin.replicaof("NO", "ONE")
            old.admin.replicaof("127.0.0.1", new.port)
            link.unlink()
            link.symlink_to(new.directory / "redis.sock")

        yield SimpleNamespace(url=f"unix://{link}", promote=promote, old=old, new=new)


async def test_after_a_failover_no_command_is_lost_on_the_former_primary(endpoint):
    publisher, saver = RedisBus(endpoint.url), RedisBus(endpoint.url)
    for bus in (publisher, saver):
        await asyncio.gather(*(bus.publish(str(n), one) for n in range(5) for one in ({}, LARGE)))
    endpoint.promote()
    listener = RedisBus(endpoint.url)
    async with listener.subscribe(Mailbox(99), "a") as mailbox:
        for message in [{"n": 1}, LARGE] * 5:
            await publisher.publish("a", message)
            assert await asyncio.wait_for(anext(mailbox), 20) == message
    await saver.save("s", "level", "info", LIMITS)
    assert await listener.load("s", LIMITS) == {"level": "info"}


async def test_listeners_on_the_former_primary_are_ended_and_can_come_back(endpoint, monkeypatch):
    monkeypatch.setattr("simple_mcp.bus.subscriber.PING_SECONDS", 1)
    bus = RedisBus(endpoint.url)
    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        endpoint.promote()
        with pytest.raises(BusError):
            await rest_of(mailbox)
    await exercise(bus, RedisBus(endpoint.url))

    async def left():
        return not [client for client in endpoint.old.admin.client_list() if "U" in client["flags"]]

    await eventually(left)


async def test_an_address_that_stays_a_replica_is_an_error(endpoint, caplog):
    bus = RedisBus(f"redis://{endpoint.new.host}")
    with pytest.raises(BusError):
        await bus.publish("a", {})
    with pytest.raises(BusError):
        async with bus.subscribe(Mailbox(9), "a"):
            pass
    assert "read only replica" in caplog.text


async def test_sentinel_replaces_a_primary_that_died():
    with running_sentinel() as group:
        here, there = RedisBus(group.url), RedisBus(group.url)
        await there.save("s", "level", "info", LIMITS)
        await exercise(here, there)
        await replicated(group.primary, group.replica)
        async with here.subscribe(Mailbox(9), "a") as mailbox:
            group.primary.stop(signal.SIGKILL)
            group.sentinel.admin.sentinel_set("shop", "down-after-milliseconds", 500)
            with pytest.raises(BusError):
                await rest_of(mailbox)
        await recovers(here, there)
        assert await here.load("s", LIMITS) == {"level": "info"}


async def test_sentinels_that_hang_or_are_down_are_passed_over():
    with running_sentinel() as group, socket.create_server(("127.0.0.1", 0)) as silent:
        others = f"127.0.0.1:{free_port()},127.0.0.1:{silent.getsockname()[1]}"
        bus = RedisBus(group.url.replace("@", f"@{others},"))
        await exercise(bus, bus)


async def test_a_cluster_replaces_the_only_host_of_the_url():
    with running_redis_cluster(replicated="{simple-mcp}") as cluster:
        primary, *others, replica = cluster.servers
        for server in cluster.servers:
            server.admin.execute_command(*CLUSTER_ACL.split())
        here = RedisBus(f"redis+cluster://mcp:PASSWORD@{primary.host}")
        there = RedisBus(cluster.url)
        await there.save("s", "level", "info", LIMITS)
        await exercise(here, there)
        await replicated(primary, replica)
        async with here.subscribe(Mailbox(9), "a") as mailbox:
            primary.stop(signal.SIGKILL)
            for server in (*others, replica):
                server.admin.config_set("cluster-node-timeout", 500)
            with pytest.raises(BusError):
                await rest_of(mailbox)
        await recovers(here, there)
        await recovers(there, here)
        assert await here.load("s", LIMITS) == {"level": "info"}


async def test_a_plain_url_for_a_cluster_is_explained(caplog):
    with running_server("cluster-enabled yes", f"cluster-port {free_port()}") as server:
        server.admin.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        with pytest.raises(BusError):
            await RedisBus(f"redis://{server.host}").publish("a", {})
    assert "redis+cluster://" in caplog.text


@pytest.mark.parametrize("kind", ["cluster", "sentinel"])
async def test_a_plain_server_under_another_scheme_is_explained(redis, kind, caplog):
    url = redis.url.replace("redis", f"redis+{kind}") + ("/shop" if kind == "sentinel" else "")
    with pytest.raises(BusError):
        await RedisBus(url).publish("a", {})
    assert re.search("cluster support disabled|unknown command .SENTINEL", caplog.text)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://:secret@127.0.0.1", r"starts with one of redis://.*redis\+sentinel://"),
        ("redis://:secret/x@127.0.0.1", "percent-encoded password"),
        ("redis+cluster://:secret/x@127.0.0.1", "percent-encoded password"),
        ("redis://:#secret@127.0.0.1", "percent-encoded password"),
        ("redis://:1/secret@127.0.0.1", "percent-encoded password"),
        ("redis+cluster://127.0.0.1:1?secret=x@127.0.0.1", "percent-encoded password"),
        ("redis+cluster://:secret@127.0.0.1,", "valid hosts"),
        ("redis://:secret@127.0.0.1/staging", "a database's number"),
        ("redis+sentinel://:secret@127.0.0.1/shop/staging", "a database's number"),
        ("redis+cluster://:secret@127.0.0.1/3", "only database 0"),
        ("redis+cluster://:secret@127.0.0.1?colour=red", "colour"),
        ("redis+sentinel://:secret@127.0.0.1:1,[::1]", "names its service"),
    ],
)
def test_a_bad_url_is_refused_at_start_up(url, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as refusal:
        RedisBus(url)
    assert "secret" not in str(refusal.value)


async def test_an_option_may_hold_an_at_sign(redis, admin):
    admin.execute_command("ACL", "SETUSER", "a@b", "on", ">c@d", "~*", "&*", "+@all")
    await RedisBus(f"{redis.url}?username=a@b&password=c@d&client_name=e@f").publish("a", {})
    assert ("a@b", "e@f") in [(one["user"], one["name"]) for one in admin.client_list()]


@pytest.fixture
def certificate(tmp_path):
    """One file with a key, and a self-signed certificate for 127.0.0.1."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem = serialization.Encoding.PEM
    path = tmp_path / "server.pem"
    path.write_bytes(
        signed.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


def tls(port, certificate):
    files = [f"tls-{kind}-file {certificate}" for kind in ("cert", "key", "ca-cert")]
    return [f"tls-port {port}", "tls-auth-clients no", *files]


async def test_tls_works_and_an_unknown_certificate_is_named(certificate, caplog):
    port = free_port()
    with running_server(*tls(port, certificate), password="hunter2"):
        url = f"rediss://:hunter2@127.0.0.1:{port}"
        trusting = RedisBus(f"{url}?ssl_ca_certs={certificate}")
        await exercise(trusting, trusting)
        with pytest.raises(BusError):
            await RedisBus(url).publish("a", {})
    assert "certificate verify failed" in caplog.text
    assert "hunter2" not in caplog.text


async def test_sentinel_over_tls(certificate):
    port, own_port = free_port(), free_port()
    lines = [*tls(own_port, certificate), "tls-replication yes"]
    with (
        running_server(*tls(port, certificate)),
        running_server(*lines, f"sentinel monitor s 127.0.0.1 {port} 1", arguments=["--sentinel"]),
    ):
        bus = RedisBus(f"rediss+sentinel://127.0.0.1:{own_port}/s?ssl_ca_certs={certificate}")
        await exercise(bus, bus)


async def test_the_manuals_acl_is_enough(redis, admin):
    admin.execute_command(*ACL.split())
    bus = RedisBus(redis.url.replace("//", "//mcp:PASSWORD@") + "/1")
    await exercise(bus, bus)
    assert [entry for entry in admin.acl_log() if "client" not in entry["object"]] == []


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (">other ~* &* +@all", "invalid username-password pair"),
        (">hunter2 ~other:* &* +@all", "NoPermissionError.*key"),
        (">hunter2 ~* resetchannels +@all", "NoPermissionError.*channel"),
        (">hunter2 ~* &* +@all -time", "can't run this command|'time' command"),
    ],
)
async def test_a_refusal_by_an_acl_is_logged_once_with_no_secret(
    redis, admin, caplog, rules, cause
):
    admin.execute_command("ACL", "SETUSER", "mcp", "on", *rules.split())
    bus = RedisBus(redis.url.replace("//", "//mcp:hunter2@"))
    for _ in range(20):
        with pytest.raises(BusError, match=r"^The bus is unavailable$"):
            await bus.load("a-session-id", LIMITS)
            await bus.watch(("a",))
    (line,) = caplog.messages
    assert re.search(cause, line)
    assert not re.search("hunter2|a-session-id", line)


async def test_a_server_that_echoes_the_password_does_not_get_it_logged(caplog):
    with running_server('rename-command AUTH ""') as server, pytest.raises(BusError):
        await RedisBus(f"redis://:hunter2@{server.host}").publish("a", {})
    assert "unknown command" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_redis_that_is_full_still_carries_messages(redis, admin, caplog):
    bus = RedisBus(redis.url)
    async with bus.subscribe(Mailbox(9), "a") as mailbox:
        admin.config_set("maxmemory", 1)
        for message in ({"n": 1}, {"text": "x" * 100_000}):
            await bus.publish("a", message)
            assert await anext(mailbox) == message
    assert caplog.messages == []


async def test_a_blocking_read_of_bytes_outlasts_the_failure_of_another_command(redis):
    connections = Connections(redis.url, "tasks")
    stream = connections.prefix + "queue"
    await connections.run(lambda to: to.xgroup_create(stream, "workers", mkstream=True))
    reading = asyncio.create_task(
        connections.run(lambda to: to.xreadgroup("workers", "one", {stream: ">"}, block=20_000), 22)
    )
    with pytest.raises(BusError):
        await connections.run(lambda to: to.blpop("never"), 0.1)
    await connections.script("redis.call('XADD', KEYS[1], '*', 'v', ARGV[1])", ["queue"], b"\xff\0")
    [(_, [(_, fields)])] = await reading
    assert fields == {b"v": b"\xff\0"}
