"""At a signal, listen streams end in good order, calls finish, and the process exits."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import stopping_server
from support.listeners import FORMS, LISTS, TOOLS, heard, listening, rest_of
from support.messages import HANDSHAKE, PREFIX, call, connect, events_in, request, text_of
from support.servers import launch

SCRIPT = Path(stopping_server.__file__)
HOSTS = {
    "run": [SCRIPT, "http"],
    "uvicorn": ["-m", "uvicorn", f"{SCRIPT.stem}:app", "--app-dir", SCRIPT.parent, "--port", 0],
}


@contextlib.asynccontextmanager
async def slow_call(peer, until, **arguments):
    arguments = {"until": str(until), **arguments}
    message = call("slow", arguments, version=peer.version, meta={"progressToken": 1})
    async with peer.stream(message) as response:
        messages = events_in(response)
        assert await heard(messages) == ["notifications/progress"]
        yield messages


@pytest.mark.posix
@pytest.mark.parametrize(
    ("host", "number"),
    [("run", signal.SIGTERM), ("uvicorn", signal.SIGTERM), ("uvicorn", signal.SIGINT)],
)
async def test_over_http(host, number, tmp_path):
    with launch(*HOSTS[host]) as server:
        async with (
            connect(server.url) as modern,
            connect(server.url, HANDSHAKE) as older,
            listening(modern) as listen_stream,
            listening(older) as get_stream,
            slow_call(modern, tmp_path / "go") as in_flight,
        ):
            server.process.send_signal(number)
            [closing] = await rest_of(listen_stream)
            assert closing["result"]["_meta"][PREFIX + "subscriptionId"] == closing["id"] == 1
            assert await rest_of(get_stream) == []
            (tmp_path / "go").touch()
            assert text_of((await anext(in_flight))["result"]) == "finished"
            assert await asyncio.to_thread(server.process.wait, 10) in (0, -number)
    assert "Traceback" not in "".join(server.log)


@pytest.mark.posix
async def test_a_lone_node_waits_for_no_answer_that_could_never_reach_it(tmp_path):
    with launch(*HOSTS["uvicorn"]) as server:
        async with (
            connect(server.url, HANDSHAKE, capabilities=FORMS) as peer,
            slow_call(peer, tmp_path, then_ask=True) as asked,
            slow_call(peer, tmp_path / "go", then_ask=True) as about_to_ask,
        ):
            assert await heard(asked) == ["elicitation/create"]
            server.process.terminate()
            endings = await rest_of(asked)
            (tmp_path / "go").touch()
            endings += await rest_of(about_to_ask)
        assert [one["error"]["message"] for one in endings] == ["The server is shutting down"] * 2
        server.process.wait(10)


@pytest.mark.parametrize(
    "ending", [pytest.param("signal", marks=pytest.mark.posix), "end of input"]
)
def test_over_stdio_the_closing_result_is_followed_by_a_cancellation(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SCRIPT, "stdio"], **pipes) as process:
        messages = map(json.loads, process.stdout)
        listen = request("subscriptions/listen", {"notifications": LISTS}, id="s")
        print(json.dumps(listen), file=process.stdin, flush=True)
        assert next(messages)["params"]["notifications"] == {"toolsListChanged": True}
        print(json.dumps(call("change")), file=process.stdin, flush=True)
        assert {next(messages).get("method") for _ in range(2)} == {TOOLS, None}
        process.terminate() if ending == "signal" else process.stdin.close()
        closing, cancellation = messages
        assert (closing["id"], closing["result"]["resultType"]) == ("s", "complete")
        assert cancellation["method"] == "notifications/cancelled"
        assert cancellation["params"]["requestId"] == "s"
        assert process.wait(10) == 0
