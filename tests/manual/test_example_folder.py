"""The example that serves a folder, run as a stdio server for the official client."""

import base64
import sys

import mcp
import pytest
from support.programs import ROOT

WAYS_OUT = [
    *("../secret.txt", "..%2Fsecret.txt", "%2e%2e/secret.txt", "deep/../../secret.txt"),
    *("leak.txt", "up/secret.txt", "sibling/secret.txt"),
]
NO_FILES = ["deep", "missing.txt", "loop", "a" * 5000]


@pytest.fixture
def client(tmp_path):
    folder = tmp_path / "served"
    (folder / "deep").mkdir(parents=True)
    (folder / "deep" / "a {b}#.txt").write_text("é", encoding="utf-8")
    (folder / "dot.png").write_bytes(b"\x89PNG")
    (folder / "alias.png").symlink_to("dot.png")
    (tmp_path / "served-too").mkdir()
    for secret in (tmp_path / "secret.txt", tmp_path / "served-too" / "secret.txt"):
        secret.write_text("secret")
    (folder / "leak.txt").symlink_to(tmp_path / "secret.txt")
    (folder / "up").symlink_to("..")
    (folder / "sibling").symlink_to("../served-too")
    (folder / "loop").symlink_to("loop")
    example, environment = str(ROOT / "examples" / "folder.py"), {"FOLDER": str(folder)}
    process = mcp.StdioServerParameters(command=sys.executable, args=[example], env=environment)
    return mcp.Client(process)


@pytest.mark.posix
async def test_it_lists_reads_and_completes_what_is_inside(client):
    async with client:
        listed = (await client.list_resources()).resources
        assert [one.name for one in listed] == ["alias.png", "deep/a {b}#.txt", "dot.png"]
        alias, text, image = [(await client.read_resource(one.uri)).contents[0] for one in listed]
        assert (text.text, text.mime_type) == ("é", "text/plain")
        assert (base64.b64decode(image.blob), image.mime_type) == (b"\x89PNG", "image/png")
        assert alias.blob == image.blob
        ref = mcp.types.ResourceTemplateReference(uri="files:///{+path}")
        result = await client.complete(ref, {"name": "path", "value": "d"})
        assert result.completion.values == ["deep/a {b}#.txt", "dot.png"]


async def test_nothing_outside_can_be_read(client, tmp_path):
    async with client:
        for path in [*WAYS_OUT, *NO_FILES, tmp_path / "secret.txt"]:
            with pytest.raises(mcp.MCPError, match="Resource not found"):
                await client.read_resource(f"files:///{path}")
