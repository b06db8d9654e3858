"""Every shape of handler can ask, on both transports and eras, as the official client sees it."""

import contextlib
import os
import sys

import mcp
import pytest
from mcp.types import ElicitResult
from support import asking_server
from support.listeners import accept, nodes
from support.messages import ERAS, HANDSHAKE


@contextlib.asynccontextmanager
async def over_stdio():
    arguments = [asking_server.__file__]
    yield mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))


@contextlib.asynccontextmanager
async def over_http():
    async with nodes(asking_server.server) as [url]:
        yield url


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("transport", [over_stdio, over_http])
async def test_each_question_is_asked_once(transport, era):
    asked = []

    async def answer(context, params):
        asked.append(params.message)
        return ElicitResult(**accept(params.message.upper()))

    mode = "legacy" if era == HANDSHAKE else era
    async with (
        transport() as target,
        mcp.Client(target, mode=mode, elicitation_callback=answer) as client,
    ):
        for shape in asking_server.SHAPES:
            asked.clear()
            texts = [
                (await client.call_tool(shape)).content[0].text,
                (await client.read_resource(f"ask://{shape}")).contents[0].text,
                (await client.get_prompt(shape)).messages[0].content.text,
            ]
            assert (shape, texts, sorted(asked)) == (shape, ["AB"] * 3, list("aaabbb"))
