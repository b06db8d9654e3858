"""`Text` decodes as it is told to, and never damages text in silence."""

import io

import pytest
from support.messages import text_of
from support.tools import returning

from simple_mcp import SimpleMCP, Text
from simple_mcp.testing import Client

TEXT = "Größe: 5 €\r\n"


async def passing(ctx, call_next):
    return await call_next(ctx)


@pytest.fixture(params=["bytes", "path", "file", "chunks"])
def source_of(request, tmp_path):
    def path(data):
        (tmp_path / "text").write_bytes(data)
        return tmp_path / "text"

    def chunks(data):
        return (data[start : start + 1] for start in range(len(data)))

    return {"bytes": bytes, "path": path, "file": io.BytesIO, "chunks": chunks}[request.param]


@pytest.fixture(params=[[], [passing]], ids=["", "spooled"])
def send(request):
    async def send(value):
        async with Client(SimpleMCP(tools=[returning(value)], middleware=request.param)) as client:
            return await client.call_tool("tool")

    return send


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_utf8_is_the_same_with_a_bom(source_of, send, encoding):
    assert text_of(await send(Text(source_of(TEXT.encode(encoding))))) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
async def test_another_encoding_must_be_stated(source_of, send, encoding):
    data = TEXT.encode(encoding)
    result = await send(Text(source_of(data)))
    assert result["isError"] and "encoding=" in text_of(result)
    assert text_of(await send(Text(source_of(data), encoding=encoding))) == TEXT


async def test_text_that_ends_inside_a_character_is_an_error_unless_told(source_of, send):
    data = "a€".encode()[:-1]
    assert (await send(Text(source_of(data))))["isError"]
    assert text_of(await send(Text(source_of(data), errors="replace"))) == "a\ufffd"


async def test_a_file_in_text_mode_gets_the_same_error(send):
    result = await send(io.TextIOWrapper(io.BytesIO(b"Caf\xe9 au lait"), "utf-8"))
    assert result["isError"] and "encoding=" in text_of(result)


def test_an_unknown_encoding_is_the_authors_error():
    with pytest.raises(LookupError):
        Text(b"", encoding="utf-9")
