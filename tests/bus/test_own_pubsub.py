"""The example of a user's own pub/sub and SSE route, as two processes."""

import httpx
from support.clusters import running_redis
from support.listeners import TOOLS, at, heard, listening
from support.messages import HANDSHAKE, connect, text_of
from support.programs import ROOT
from support.servers import launch

EXAMPLE = ROOT / "examples" / "own_pubsub.py"


async def test_a_call_on_one_node_is_heard_on_the_other():
    with (
        running_redis() as redis,
        launch(EXAMPLE, 0, env={"REDIS_URL": redis.url}) as first,
        launch(EXAMPLE, 0, env={"REDIS_URL": redis.url}) as second,
    ):
        here, there = f"{first.url}/mcp", f"{second.url}/mcp"
        async with (
            connect(here, HANDSHAKE) as peer,
            connect(there) as modern,
            listening(at(peer, there)) as own_route,
            listening(modern) as changes,
        ):
            assert text_of(await peer.call("work")) == "Done"
            assert await heard(own_route, 2) == ["Working", TOOLS]
            assert await heard(changes) == [TOOLS]
        assert httpx.get(here, trust_env=False).status_code == 400
    assert "Traceback" not in "".join(first.log + second.log)
