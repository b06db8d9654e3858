"""Questions to a handshake client: requests on its stream, answers over the bus, and bounds."""

import asyncio
import contextlib

import pytest
from support.lines import soon
from support.listeners import FORMS, accept, eventually, heard, listening, nodes, response_to
from support.messages import HANDSHAKE, call, connect, events_in, initialize, text_of

from simple_mcp import Context, Limits, SimpleMCP, Transport
from simple_mcp.testing import Client

ABLE = FORMS | {"sampling": {}}


def make_server(**limits):
    server = SimpleMCP(limits=Limits(**limits))

    @server.tool
    async def ask(ctx: Context, times: int = 1):
        for number in range(times):
            await ctx.report_progress(number)
            answer = await ctx.elicit(f"Question {number}", str)
        return f"{answer.action} {answer.data}"

    @server.tool
    async def sample(ctx: Context):
        return (await ctx.sample("?")).text

    return server


@contextlib.asynccontextmanager
async def client_of(server):
    async with nodes(server) as [url], connect(url, HANDSHAKE, capabilities=ABLE) as peer:
        yield peer


@contextlib.asynccontextmanager
async def calling(peer, name="ask", meta=None, **arguments):
    async with peer.stream(call(name, arguments, version=HANDSHAKE, meta=meta)) as response:
        yield events_in(response)


@pytest.mark.parametrize(
    ("tool", "expected"),
    [("ask", "cancel None"), ("sample", "The client refused sampling/createMessage: 'No'")],
)
async def test_an_error_is_not_consent(tool, expected):
    async with client_of(make_server()) as peer, calling(peer, tool) as messages:
        refusal = {"error": {"code": -1, "message": "No"}, "result": accept("yes")}
        assert (await peer.post(response_to(await anext(messages), **refusal))).status_code == 202
        assert text_of((await anext(messages))["result"]) == expected


async def test_only_the_session_that_was_asked_can_answer():
    async with (
        client_of(make_server()) as peer,
        connect(peer.url, HANDSHAKE) as other,
        connect(peer.url) as sessionless,
        calling(peer) as messages,
    ):
        question = await anext(messages)
        for stranger in (other, sessionless):
            await stranger.post(response_to(question, result=accept("theirs")))
        assert (await peer.post(response_to({"id": 1}, result=accept("1")))).status_code == 202
        await peer.post(response_to(question, result=accept("mine")))
        assert text_of((await anext(messages))["result"]) == "accept mine"


async def test_progress_that_a_rerun_repeats_is_dropped():
    async with (
        client_of(make_server()) as peer,
        calling(peer, meta={"progressToken": "t"}, times=3) as messages,
    ):
        progress = []
        async for message in messages:
            if message.get("method") == "elicitation/create":
                await peer.post(response_to(message, result=accept("a")))
            elif "method" in message:
                progress.append(message["params"]["progress"])
    assert progress == [0, 1, 2]


async def test_a_call_that_takes_only_json_is_asked_on_the_get_stream():
    async with client_of(make_server()) as peer, listening(peer) as messages:

        async def answer():
            await peer.post(response_to(await anext(messages), result=accept("a")))

        asking = peer.post(call("ask", version=HANDSHAKE), {"Accept": "application/json"})
        response, _ = await asyncio.gather(asking, answer())
    assert text_of(response.json()["result"]) == "accept a"


async def test_a_question_can_follow_a_long_silence():
    server, spoken = make_server(keep_alive=0.01), asyncio.Event()

    @server.tool
    async def late(ctx: Context):
        await spoken.wait()
        await ctx.elicit("Still there?")

    async with client_of(server) as peer, calling(peer, "late") as messages:
        spoken.set()  # The headers have come, with the first keep-alive.
        assert await heard(messages) == ["elicitation/create"]


async def test_a_request_with_no_session_cannot_be_asked():
    async with nodes(make_server()) as [url], connect(url) as peer:
        response = await peer.post(call("ask", version=HANDSHAKE))
    assert (response.status_code, response.json()["error"]["code"]) == (200, -32021)


async def test_the_wait_is_bounded():
    async with client_of(make_server(question_timeout=0.05)) as peer:
        result = await peer.call("ask")
    assert result["isError"]
    assert "Limits.question_timeout" in text_of(result)


async def test_the_rounds_are_bounded():
    async with client_of(make_server(rounds=2)) as peer, calling(peer, times=3) as messages:
        for _ in range(2):
            await peer.post(response_to(await anext(messages), result=accept("a")))
        assert "Limits.rounds" in (await anext(messages))["error"]["message"]


async def test_pending_questions_are_bounded_and_a_client_that_leaves_frees_its_place():
    async with client_of(make_server(questions=1)) as peer:
        async with calling(peer) as messages:
            assert await heard(messages) == ["elicitation/create"]
            refused = await peer.post(call("ask", version=HANDSHAKE))
            assert refused.status_code == 503
            assert "Limits.questions" in refused.text

        async def is_asked():
            async with peer.stream(call("ask", version=HANDSHAKE)) as response:
                return response.status_code == 200

        await eventually(is_asked)


def test_at_the_defaults_unanswered_questions_leave_room_for_other_calls():
    assert Limits().questions < Limits().calls


async def test_the_end_of_input_ends_the_wait():
    requests = [initialize(capabilities=FORMS), call("ask", version=HANDSHAKE)]
    *_, last = [reply async for reply in Transport(make_server()).stream(requests)]
    assert text_of(last["result"]) == "The client left before it answered"


async def test_an_oversized_answer_ends_the_wait_for_it():
    async def ask(ctx: Context):
        return (await ctx.elicit("Name?", str)).action

    server = SimpleMCP(tools=[ask], limits=Limits(message_size=1000))
    answers = [{"action": "accept", "content": {"value": "x" * 2000}}]
    async with Client(server, protocol_version=HANDSHAKE, answers=answers) as client:
        assert text_of(await asyncio.wait_for(client.call_tool("ask"), 10)) == "cancel"


async def test_a_question_that_times_out_is_withdrawn():
    async def ask(ctx: Context):
        await ctx.elicit("Sure?")

    async def requests():
        yield initialize(capabilities=FORMS)
        yield call("ask", version=HANDSHAKE)
        await asyncio.Future()

    server = SimpleMCP(tools=[ask], limits=Limits(question_timeout=0.01))
    replies = Transport(server).stream(requests())
    _, question, withdrawal, reply = [await soon(anext(replies)) for _ in range(4)]
    await replies.aclose()
    assert withdrawal["method"] == "notifications/cancelled"
    assert withdrawal["params"]["requestId"] == question["id"]
    assert "Limits.question_timeout" in text_of(reply["result"])
