"""Three nodes behind a round-robin nginx: the conformance suite, official clients, and faults."""

import asyncio
import json
import re
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import mcp
import pytest
from mcp.types import ElicitResult
from support.clusters import EXAMPLE, running_cluster
from support.conformance import FIXTURES, REQUIRED, required_scenarios_passed
from support.listeners import FORMS, accept, heard, listening, response_to
from support.messages import ERAS, HANDSHAKE, MODERN, connect, events_in, messages_in, text_of
from support.old_sse import connected, old_python_client, old_typescript_client
from support.programs import NODE_PROJECT, node_environment, program
from support.servers import launch

CLOCK = "clock://now"
TOUR = {
    "progress": [1, 2, 3],
    "asked": ["Where to?", "How many nights in Oslo?"],
    "booked": "2 nights in Oslo",
    "updated": CLOCK,
}


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def conformance_cluster():
    with running_cluster(FIXTURES) as cluster:
        yield cluster


def node_of(cluster, response):
    """The last that nginx tried."""
    address = response.headers["x-node"].split()[-1]
    return {f"127.0.0.1:{node.port}": node for node in cluster.nodes}[address]


def answering(asked, value):
    (key,) = asked["inputRequests"]
    answers = {"inputResponses": {key: accept(value)}, "requestState": asked["requestState"]}
    return {"name": "book", **answers}


@pytest.mark.parametrize("revision", REQUIRED)
def test_conformance_through_nginx(conformance_cluster, revision):
    assert required_scenarios_passed(conformance_cluster.url, revision) == REQUIRED[revision]


@pytest.mark.filterwarnings("ignore:resources/subscribe")
@pytest.mark.parametrize("era", ERAS)
async def test_the_official_python_client(cluster, era):
    seen = {"progress": [], "asked": []}

    async def on_progress(progress, total, message):
        seen["progress"].append(progress)

    async def on_question(context, params):
        seen["asked"].append(params.message)
        return ElicitResult(**accept("Oslo" if len(seen["asked"]) == 1 else 2))

    async def on_message(message):
        if getattr(message, "method", None) == "notifications/resources/updated":
            seen["updated"] = message.params.uri

    options = {"elicitation_callback": on_question, "message_handler": on_message}
    mode = "legacy" if era == HANDSHAKE else era
    async with asyncio.timeout(30), mcp.Client(cluster.url, mode=mode, **options) as client:
        assert client.protocol_version == era
        await client.call_tool("count", {"pause": 0.01}, progress_callback=on_progress)
        seen["booked"] = (await client.call_tool("book")).content[0].text
        if era == MODERN:
            async with client.listen(resource_subscriptions=[CLOCK]) as changes:
                await client.call_tool("tick")
                seen["updated"] = (await anext(aiter(changes))).uri
        else:
            await client.subscribe_resource(CLOCK)
            while "updated" not in seen:  # The client doesn't say when its GET stream is open.
                await client.call_tool("tick")
    assert seen == TOUR


@pytest.mark.parametrize("era", ERAS)
def test_the_official_typescript_client(cluster, era):
    script = NODE_PROJECT / "cluster_client.ts"
    command = ["node", "--experimental-strip-types", script, cluster.url, era]
    output = subprocess.check_output(command, env=node_environment(), timeout=60)
    assert json.loads(output) == {"version": era, **TOUR}


@pytest.mark.parametrize("client", [old_python_client, old_typescript_client])
def test_the_official_sse_clients(cluster, client):
    seen = json.loads(client(cluster.url.replace("/mcp", "/sse")))
    assert seen.pop("export") == "".join(f"{number:31}\n" for number in range(3 * 2**20 // 32))
    assert set(seen.pop("nodes")) == {f"127.0.0.1:{node.port}" for node in cluster.nodes}
    assert seen == {"tools": ["count", "book", "export", "tick"], **TOUR}


async def test_each_modern_round_runs_on_another_node(cluster):
    async with connect(cluster.url, capabilities=FORMS) as peer:
        rounds = [await peer.post(peer.message("tools/call", {"name": "book"}))]
        for value in ("Oslo", 2):
            params = answering(rounds[-1].json()["result"], value)
            rounds.append(await peer.post(peer.message("tools/call", params)))
    assert {node_of(cluster, response) for response in rounds} == set(cluster.nodes)
    assert text_of(rounds[-1].json()["result"]) == TOUR["booked"]


async def test_each_handshake_answer_reaches_another_node(cluster):
    async with (
        connect(cluster.url, HANDSHAKE, capabilities=FORMS) as peer,
        peer.stream(peer.message("tools/call", {"name": "book"})) as response,
    ):
        messages, served = events_in(response), {node_of(cluster, response)}
        for value in ("Oslo", 2):
            answered = await peer.post(response_to(await anext(messages), result=accept(value)))
            served.add(node_of(cluster, answered))
        assert text_of((await anext(messages))["result"]) == TOUR["booked"]
    assert served == set(cluster.nodes)


async def test_a_node_killed_between_two_rounds(cluster):
    async with connect(cluster.url, capabilities=FORMS, headers={"Connection": "close"}) as peer:
        first = await peer.call("book")
        second = await peer.post(peer.message("tools/call", answering(first, "Oslo")))
        victim = node_of(cluster, second)
        victim.stop(signal.SIGKILL)
        last = await peer.request("tools/call", answering(second.json()["result"], 2))
    cluster.bring_up(victim)
    assert text_of(last["result"]) == TOUR["booked"]


async def test_nginx_never_retries_a_post(cluster):
    async with connect(cluster.url, HANDSHAKE) as peer, peer.get() as stream:
        turns = [node_of(cluster, await peer.post(peer.message("ping"))) for _ in range(12)]
        while turns[-3] is node_of(cluster, stream):
            turns.append(node_of(cluster, await peer.post(peer.message("ping"))))
        victim = turns[-3]  # Round robin comes to it next.
        slow = peer.message("tools/call", {"name": "count", "arguments": {"pause": 5}})
        calling = asyncio.create_task(peer.post(slow))
        assert await heard(events_in(stream)) == ["Counting to 3"]
        victim.stop(signal.SIGKILL)
        response = await calling
    cluster.bring_up(victim)
    assert response.status_code == 502
    assert node_of(cluster, response) is victim


async def test_a_post_for_an_sse_stream_whose_node_was_killed_gets_404(cluster):
    async with connected(cluster.url) as connection:
        victim = node_of(cluster, connection.response)
        victim.stop(signal.SIGKILL)
        response = await connection.post(connection.message("ping"))
    cluster.bring_up(victim)
    assert (response.status_code, response.json()["error"]["message"]) == (404, "Session not found")


async def test_a_rolling_restart_under_load_fails_no_call(cluster):
    restarting = asyncio.create_task(
        asyncio.to_thread(lambda: [cluster.restart(node) for node in cluster.nodes])
    )

    async def load(era):
        async with connect(cluster.url, era) as peer:
            if era == HANDSHAKE:
                await peer.request("resources/subscribe", {"uri": CLOCK})
            params, served = {"name": "count", "arguments": {"pause": 0.02}}, set()
            connections = set()
            while not restarting.done():
                response = await peer.post(peer.message("tools/call", params))
                assert text_of(messages_in(response)[-1]["result"]) == "Counted to 3"
                served.add(node_of(cluster, response))
                connections.add(response.extensions["network_stream"])
            assert served == set(cluster.nodes)
            assert len(connections) == 1  # It was kept alive throughout.
            # The session still has the subscription that it made before.
            async with listening(peer, *([CLOCK] if era == MODERN else [])) as messages:
                await peer.call("tick")
                assert await heard(messages) == [CLOCK]

    old = [node.process for node in cluster.nodes]
    outcomes = await asyncio.gather(restarting, *map(load, ERAS * 2), return_exceptions=True)
    assert [outcome for outcome in outcomes if isinstance(outcome, Exception)] == []
    assert all(process.returncode is not None for process in old)


async def test_one_command_starts_it_all_and_stops_it_again():
    program("redis-server")
    program("nginx")
    with launch(EXAMPLE, 0) as command:
        async with connect(command.url) as peer:
            responses = [await peer.post(peer.message("tools/list")) for _ in range(3)]
    assert command.process.returncode == 0
    addresses = [f"//{response.raise_for_status().headers['x-node']}" for response in responses]
    ports = {urlsplit(url).port for url in addresses + re.findall(r"\w+://\S+", command.log[0])}
    assert len(ports) == 5
    for port in ports:
        with socket.create_server(("127.0.0.1", port)):  # It is free again.
            pass
