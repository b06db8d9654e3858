"""Skills: manifests that follow the files, reads that match them, and nothing else served."""

import base64
import hashlib
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from support.conformance import FIXTURES
from support.messages import ERAS, connect
from support.servers import serve

from simple_mcp import HttpTransport, MCPError, SimpleMCP, User
from simple_mcp.extensions import Skills
from simple_mcp.testing import Client

SAMPLES = FIXTURES.with_name("skills")
ADA, BOB = User("ada"), User("bob")
MAIN = "skill://pdf/SKILL.md"


def main(name, more=""):
    return f"---\nname: {name}\ndescription: About {name}\n{more}---\nDo it.\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, {"secret.txt": "Secret", "other/notes.md": "Secret"})
    files = {"pdf/SKILL.md": main("pdf"), "pdf/docs/notes.md": "Notes", "csv/SKILL.md": main("csv")}
    return write(tmp_path / "skills", files)


def client_of(*folders, user=None, era=ERAS[0], **options):
    server = SimpleMCP(extensions=[Skills(*folders)], **options)
    return Client(server, user=user, protocol_version=era)


async def listed(client):
    return [skill["uri"] for skill in (await client.request("skills/list"))["skills"]]


async def verified(client, uri=MAIN):
    """A skill's files, checked against its manifest as a host checks them."""
    files = {}
    for file in (await client.request("skills/get", {"uri": uri}))["skill"]["resources"]:
        [read] = (await client.read_resource(file["uri"]))["contents"]
        data = read["text"].encode() if "text" in read else base64.b64decode(read["blob"])
        assert file["digest"] == f"sha256:{hashlib.sha256(data).hexdigest()}"
        assert (file["size"], file["uri"]) == (len(data), read["uri"])
        files[file["uri"].removeprefix("skill://")] = data
    return files


async def is_unknown(client, uri):
    for method in ("resources/read", "skills/get", "resources/directory/read"):
        with pytest.raises(MCPError) as caught:
            await client.request(method, {"uri": uri})
        assert caught.value.code == -32602
    return True


async def children(client, uri):
    found = (await client.request("resources/directory/read", {"uri": uri}))["resources"]
    return {one["uri"].removeprefix(uri): one.get("mimeType") for one in found}


@pytest.mark.parametrize("era", ERAS)
async def test_files_come_back_byte_for_byte(tmp_path, era):
    files = {
        "pdf/SKILL.md": b"\xef\xbb\xbf" + main("pdf").replace("\n", "\r\n").encode(),
        "pdf/empty": b"",
        "pdf/latin.txt": "Größe".encode("latin-1"),
        "pdf/cut.txt": "€".encode()[:2],
        "pdf/wide.txt": "Wide".encode("utf-16"),
        "pdf/long.md": "€\r\n".encode() * 1_000_000,
        "pdf/a.png": bytes(range(256)) * 20_000,
        "pdf/docs/skill.md": b"An ordinary file",
    }
    async with client_of(write(tmp_path, files), era=era) as client:
        assert await verified(client) == files
        [long] = (await client.read_resource("skill://pdf/long.md"))["contents"]
        assert (long["mimeType"], "text" in long) == ("text/markdown", True)
        assert await client.list_resources() == [
            {"uri": MAIN, "name": "pdf", "description": "About pdf", "mimeType": "text/markdown"}
        ]


@pytest.mark.posix
async def test_any_file_name_has_a_uri(folder):
    names = {
        "größe (1).md": "gr%C3%B6%C3%9Fe%20(1).md",
        "{a}?#%41.md": "%7Ba%7D%3F%23%2541.md",
        "a\\b\n.md": "a%5Cb%0A.md",
        os.fsdecode(b"\xff.md"): "%FF.md",
    }
    async with client_of(write(folder, {f"csv/{name}": "x" for name in names})) as client:
        files = await verified(client, "skill://csv/SKILL.md")
        assert files.keys() == {f"csv/{name}" for name in ["SKILL.md", *names.values()]}
        assert len(await children(client, "skill://csv")) == 5
        assert (await client.read_resource("skill://csv/größe (1).md"))["contents"][0][
            "text"
        ] == "x"


async def test_front_matter_is_passed_on_as_written(tmp_path):
    more = "metadata: {since: 2026-01-31, 1: no, time: 1:30, size: 010}\nnew: [1.5, true, ~]\n"
    async with client_of(write(tmp_path, {"pdf/SKILL.md": main("pdf", more)})) as client:
        [skill] = (await client.request("skills/list"))["skills"]
    assert skill["frontmatter"] == {
        "name": "pdf",
        "description": "About pdf",
        "metadata": {"since": "2026-01-31", "1": "no", "time": "1:30", "size": 10},
        "new": [1.5, True, None],
    }


@pytest.mark.posix
async def test_skills_nest_and_have_prefixes_and_directories(folder, tmp_path):
    write(folder, {"a/b/sql/SKILL.md": main("sql"), "pdf/forms/SKILL.md": main("forms")})
    (folder / "pdf/none").mkdir()
    write(tmp_path, {"release-7/SKILL.md": main("solo")})
    (tmp_path / "solo").symlink_to(tmp_path / "release-7")
    async with client_of(folder, tmp_path / "solo") as client:
        paths = ["a/b/sql", "csv", "pdf", "pdf/forms", "solo"]
        assert await listed(client) == [f"skill://{path}/SKILL.md" for path in paths]
        assert "pdf/forms/SKILL.md" in await verified(client)
        assert list(await verified(client, "skill://pdf/forms/SKILL.md")) == ["pdf/forms/SKILL.md"]
        assert await children(client, "skill://a") == {"/b": "inode/directory"}
        assert await children(client, "skill://pdf/none") == {}
        assert await children(client, "skill://pdf") == {
            "/SKILL.md": "text/markdown",
            **dict.fromkeys(["/docs", "/forms", "/none"], "inode/directory"),
        }


async def test_nothing_but_a_skills_own_files_can_be_read(folder):
    hidden = ["pdf/.env", "pdf/.git/config", "pdf/__pycache__/a.pyc", "README.md", "misc/a.md"]
    write(folder, dict.fromkeys(hidden, "Secret") | {".old/SKILL.md": main("old")})
    paths = [
        *(*hidden, ".old/SKILL.md", "pdf/.git", "misc", "", "/", "pdf/", "pdf/skill.md", "pd"),
        *("../secret.txt", "pdf/../../secret.txt", "pdf/%2e%2e/%2e%2e/secret.txt", "pdf/.."),
        *("pdf/..%2F..%2Fsecret.txt", "pdf/..\\README.md", "pdf/./SKILL.md", "pdf//SKILL.md"),
        *(str(folder.parent / "secret.txt"), "pdf/SKILL.md%00", "pdf/" + "a/" * 2000),
    ]
    async with client_of(folder) as client:
        assert list(await verified(client)) == ["pdf/SKILL.md", "pdf/docs/notes.md"]
        for uri in [*(f"skill://{path}" for path in paths), "pdf/SKILL.md", "pdf", None, 7]:
            assert await is_unknown(client, uri)


BAD_MAINS = [
    ("No front matter", "must start with front matter"),
    ("---\nname: bad\n", "must start with front matter"),
    ("---\n- a list\n---\n", "must start with front matter"),
    ("---\nname: bad\ndescription: ' '\n---\n", "a description"),
    (f"---\nname: bad\ndescription: {'x' * 1025}\n---\n", "a description"),
    ("---\nname: bad\ndescription: Use when: asked\n---\n", "line 3"),
    (main("bad", "name: twice\n"), "duplicate key"),
    (main("bad", "a: !!python/name:os.getcwd\n"), "can't be read"),
    (main("bad", "a: .nan\n"), "can't be read"),
    (main("bad", "a: !!bool maybe\n"), "can't be read"),
    (main("bad", "a: !!int\n"), "can't be read"),
    (main("bad", "a: !!omap [b: 1, b: 2]\n"), "can't be read"),
    (main("bad", "a: &0 x\n" + "".join(f"{n}: &{n + 1} [*{n}, *{n}]\n" for n in range(20))), "MiB"),
    (main("bad", "a: &a [*a]\n"), "can't be read"),
    (main("bad").encode("utf-16"), "can't be read"),
    (main("other"), "must be its folder's"),
]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(("bad/SKILL.md", *case) for case in BAD_MAINS),
        *((f"{one}/SKILL.md", main(one), "a-z") for one in ["größe", "Bad", "a--b", "a" * 65]),
        ("bad/skill.md", main("bad"), "must be spelled SKILL.md"),
        ("pdf/docs/SKILL.md", main("other"), "must be its folder's"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_skill_is_an_error_that_names_its_file(folder, name, content, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Skills(write(folder, {name: content}))
    assert str(folder / name) in str(caught.value)


def test_a_folder_is_there_and_a_skill_is_unique_and_within_what_hosts_accept(folder):
    with pytest.raises(TypeError, match="one folder"):
        Skills()
    with pytest.raises(ValueError, match="absent"):
        Skills(folder / "absent")
    with pytest.raises(ValueError, match="another folder has pdf"):
        Skills(folder, folder / "pdf")
    Skills(write(folder, {f"csv/{number}": "" for number in range(511)}))
    os.truncate(folder / "csv/0", 16 * 2**20 - len(main("csv")))
    Skills(folder)
    for change in ({"csv/1": "x"}, {"csv/1": "", "csv/512": ""}):
        with pytest.raises(ValueError, match="csv: a skill has at most 512 files, and 16 MiB"):
            Skills(write(folder, change))


@pytest.mark.posix
@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("pdf/a.txt", "secret.txt"),
        ("pdf/more", "other"),
        ("pdf/a.txt", "absent"),
        ("more", "other"),
        ("pdf/pipe", None),
    ],
)
async def test_a_link_is_never_followed(folder, link, target, caplog):
    async with client_of(folder) as client:
        (folder / link).symlink_to(folder.parent / target) if target else os.mkfifo(folder / link)
        assert await is_unknown(client, f"skill://{link}")
        assert await is_unknown(client, f"skill://{link}/notes.md")
        assert "skill://csv/SKILL.md" in await listed(client)
    assert caplog.text.count(str(folder / link)) == 1
    with pytest.raises(ValueError, match=f"{link}:? .*is a link"):
        Skills(folder)


@pytest.mark.posix
@pytest.mark.parametrize("method", ["resources/read", "skills/get"])
@pytest.mark.parametrize("replaced", ["docs", "docs/notes.md"])
async def test_nor_is_one_that_appears_during_the_request(folder, replaced, method):
    def swap(ctx, definition):
        if not (path := folder / "pdf" / replaced).is_symlink():
            path.rename(folder.parent / "moved")
            path.symlink_to(folder.parent / replaced.replace("docs", "other"))
        return True

    uri = MAIN if method == "skills/get" else "skill://pdf/docs/notes.md"
    async with client_of(folder, when=swap) as client:
        with pytest.raises(MCPError, match=r"not found|Unknown skill"):
            await client.request(method, {"uri": uri})


async def test_manifests_follow_the_files(folder, caplog):
    async with client_of(folder) as client:
        before = (folder / "pdf/docs/notes.md").stat()
        for content in (b"Other", b"Again", b"\xff" * 5):
            write(folder, {"pdf/docs/notes.md": content})
            os.utime(folder / "pdf/docs/notes.md", ns=(before.st_atime_ns, before.st_mtime_ns))
            assert (await verified(client))["pdf/docs/notes.md"] == content
        (folder / "pdf/docs/notes.md").unlink()
        write(folder, {"pdf/new": "", "sql/SKILL.md": main("sql"), "csv/SKILL.md": "Half written"})
        assert list(await verified(client)) == ["pdf/SKILL.md", "pdf/new"]
        assert await listed(client) == await listed(client) == [MAIN, "skill://sql/SKILL.md"]
        assert await is_unknown(client, "skill://csv/SKILL.md")
        write(folder, {"csv/SKILL.md": main("csv")})
        assert len(await listed(client)) == 3
    assert caplog.text.count(f"csv{os.sep}SKILL.md must start") == 1


@contextmanager
def watching(folder):
    """Each use of the file system there: its kind, its path, and whether it blocked the loop."""
    seen, watched = [], [str(folder)]

    def hook(event, arguments):
        if event in ("open", "os.scandir") and str(arguments[0]).startswith(tuple(watched)):
            seen.append(
                (event, arguments[0], threading.current_thread() is threading.main_thread())
            )

    sys.addaudithook(hook)
    yield seen
    watched.clear()


async def test_an_unchanged_file_is_not_read_again_and_nothing_blocks_the_loop():
    async with client_of(SAMPLES) as client:
        first = await client.request("skills/list")
        with watching(SAMPLES.resolve()) as seen:
            assert await client.request("skills/list") == first
            assert {event for event, _, _ in seen} == {"os.scandir"}
            seen.clear()
            await client.read_resource("skill://exports/SKILL.md")
    assert [event for event, _, _ in seen].count("open") == 1
    assert [path for _, path, blocks in seen if blocks or "billing" in path] == []


async def test_pages_go_on_at_any_node(folder):
    def node():
        return serve(HttpTransport(SimpleMCP(extensions=[Skills(folder)], page_size=1)))

    async with node() as a, node() as b, connect(a) as here, connect(b) as there:
        for method, name, params, uris in [
            ("skills/list", "skills", {}, ["skill://csv/SKILL.md", MAIN]),
            (
                "resources/directory/read",
                "resources",
                {"uri": MAIN[:11]},
                [MAIN, "skill://pdf/docs"],
            ),
        ]:
            first = (await here.request(method, params))["result"]
            last = (await there.request(method, params | {"cursor": first["nextCursor"]}))["result"]
            assert [one["uri"] for one in first[name] + last[name]] == uris
            assert "nextCursor" not in last
            assert (await here.request(method, params | {"cursor": "x"}))["error"]["code"] == -32602


@pytest.mark.parametrize("name", ["pdf", "notes.md", "forms"])
async def test_the_servers_rule_hides_a_skill_whole(folder, name):
    def when(ctx, definition):
        return ctx.user == ADA or definition.name != name

    write(folder, {"pdf/docs/forms/SKILL.md": main("forms")})
    server = SimpleMCP(extensions=[Skills(folder)], when=when)
    async with Client(server, user=ADA) as ada, Client(server, user=BOB) as bob:
        assert len(await verified(ada)) == 3
        assert (await ada.request("skills/list"))["cacheScope"] == "private"
        nested = [] if name == "forms" else ["skill://pdf/docs/forms/SKILL.md"]
        assert await listed(bob) == ["skill://csv/SKILL.md", *nested]
        assert await listed(bob) == [one["uri"] for one in await bob.list_resources()]
        assert await is_unknown(bob, MAIN) and await is_unknown(bob, "skill://pdf/docs/notes.md")
        if nested:
            assert await children(bob, "skill://pdf/docs") == {"/forms": "inode/directory"}
        else:
            assert await is_unknown(bob, "skill://pdf")


async def test_a_mounted_servers_folder_is_not_dropped_in_silence(folder):
    child = SimpleMCP(extensions=[Skills(folder)])
    with pytest.raises(ValueError, match=re.escape(f"List Skills({str(folder)!r}) among")):
        SimpleMCP(extensions=[Skills(SAMPLES)]).mount(child)
    server = SimpleMCP(extensions=[Skills(SAMPLES, folder)])
    server.mount(child, "team")
    async with Client(server) as client:
        assert len(await listed(client)) == len(await client.list_resources()) == 4


def test_without_its_extra_only_the_use_of_an_extension_fails():
    program = """
import sys, pytest
sys.modules.update(ruamel=None, opentelemetry=None)
from simple_mcp.extensions import *
pytest.raises(ImportError, Skills, ".").match("`skills` extra")
pytest.raises(ImportError, Tracing).match("`tracing` extra")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
