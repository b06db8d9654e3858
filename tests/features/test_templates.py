"""URI templates: what they match, what they hand over, and what they keep from a handler."""

import asyncio
import ntpath
import posixpath
import re
from datetime import date
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simple_mcp import Limits, MCPError, Resource, SimpleMCP
from simple_mcp.testing import Client

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)


async def matches(template, *uris):
    """For each URI, the variables that the handler got, or None if it was not called."""
    calls, found = [], []

    async def record(**variables):
        calls.append(variables)
        return "found"

    limits = Limits(uri_length=2_000_000)
    async with Client(SimpleMCP(resources=[Resource(template, record)], limits=limits)) as client:
        for uri in uris:
            try:
                await client.read_resource(uri)
            except MCPError as error:
                assert error.message == "Resource not found"
            found.append(calls.pop() if calls else None)
    return found


@pytest.mark.parametrize(
    ("template", "uri", "expected"),
    [
        ("x://{name}", "x://a%20b", {"name": "a b"}),
        ("x://{name}", "x://%C3%A9+é", {"name": "é+é"}),
        ("x://{name}", "x://%252e%252e", {"name": "%2e%2e"}),
        ("x://{name}", "x://a..b", {"name": "a..b"}),
        ("x://{name}", "x://.hidden", {"name": ".hidden"}),
        ("x://{name}", "x://", None),
        ("x://{name}", "x://a/b", None),
        ("x://{name}", "x://a%2Fb", None),
        ("x://{name}", "x://a?b", None),
        ("x://{name}", "x://a#b", None),
        ("x://{name}", "x://%FF", None),
        ("x://{name}.md", "x://a.md.md", {"name": "a.md"}),
        ("x://{name}.md", "x://aXmd", None),
        ("x://{a}-{b}", "x://1-2-3", {"a": "1", "b": "2-3"}),
        ("x://{+path}", "x://a/b%20c/d", {"path": "a/b c/d"}),
        ("x://{a}/{+path}/{b}", "x://1/2/3/4", {"a": "1", "path": "2/3", "b": "4"}),
        ("x://{path*}/end", "x://a/b/end", {"path": "a/b"}),
        ("x://bücher/my {name}", "x://b%C3%bccher/my%20a%2520", {"name": "a%20"}),
        ("x://b%C3%BCcher/{name}", "x://bücher/a", {"name": "a"}),
        ("x://{name}", "x://9:30", {"name": "9:30"}),
        ("x://a b", "x://a%20b", {}),
        ("x://%C3%BC", "x://ü", {}),
        ("x://a/b", "x://a%2Fb", None),
        ("x://s{?q,n}", "x://s", {}),
        ("x://s{?q,n}", "x://s?n=2&q=a%26b=c", {"q": "a&b=c", "n": "2"}),
        ("x://s{?q,n}", "x://s?q=", {"q": ""}),
        ("x://s{?q,n}", "x://s?other=1", None),
        ("x://s{?q,n}", "x://s?q=1&q=2", None),
        ("x://s{?q,n}", "x://s?q=1#top", None),
        ("x://s{?q,n}", "x://t?q=1", None),
        ("x://{+path}{?q}", "x://a/b?q=1", {"path": "a/b", "q": "1"}),
    ],
)
async def test_matching(template, uri, expected):
    assert await matches(template, uri) == [expected]


UPWARD = [
    *("..", "../secret", "..%2Fsecret", "..%2fsecret", "%2e%2e/secret", "%2E%2E%2Fsecret"),
    *(".%2e", "a/../../secret", "a/..", "..\\secret", "..%5Csecret", "..%20/secret"),
    *("/etc/passwd", "%2Fetc%2Fpasswd", "%5C%5Chost%5Cshare", "C:/secret", "c:%5Csecret"),
    *("a%00.txt", "%c0%ae%c0%ae/secret"),
]


@pytest.mark.parametrize(
    ("template", "start"),
    [
        ("docs://{name}", "docs://"),
        ("docs://{+path}", "docs://"),
        ("docs://{team}/{+path}", "docs://a/"),
        ("docs://find{?file}", "docs://find?file="),
    ],
)
async def test_no_spelling_of_a_way_out_reaches_the_handler(template, start):
    assert all(await matches(template, start + "inside"))
    found = await matches(template, *(start + way for way in UPWARD))
    assert dict(zip(UPWARD, found, strict=True)) == dict.fromkeys(UPWARD)


async def test_on_windows_a_value_stays_in_its_folder_too(monkeypatch):
    monkeypatch.setattr("simple_mcp.features.templates.sys", SimpleNamespace(platform="win32"))
    assert all(await matches("x://{+path}", "x://9:30", "x://null", "x://a/console.txt"))
    devices = ("x://NUL", "x://a/con.txt", "x://COM1%20", "x://C:secret")
    assert await matches("x://{+path}", *devices) == [None] * 4


PIECES = ["a", ".", "..", "%2e", "/", "%2F", "\\", "%5c", "%25", "%20"]
spellings = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@quick
@given(st.lists(spellings, min_size=10, max_size=10))
def test_a_path_that_is_handed_over_stays_in_its_folder(paths):
    found = asyncio.run(matches("x://{+path}", *("x://" + path for path in paths)))
    for path, variables in zip(paths, found, strict=True):
        if variables:
            assert variables["path"] == unquote(path)
            for system in (posixpath, ntpath):
                joined = system.normpath(system.join("/root", variables["path"]))
                assert joined.split(system.sep)[:2] == ["", "root"]


@st.composite
def templates_with_uris(draw):
    """URIs made by filling in the template, so that most match or nearly do."""
    words = st.text("ab-/", max_size=3)
    count = draw(st.integers(1, 4))
    path_at = draw(st.integers(-1, count - 1))
    between = [draw(st.text("ab-/", min_size=1, max_size=2)) for _ in range(count - 1)]
    literals = [*between, draw(words)]
    template, pattern = "x:", "x:"
    for at, literal in enumerate(literals):
        template += (f"{{+v{at}}}" if at == path_at else f"{{v{at}}}") + literal
        pattern += ("(.+)" if at == path_at else "([^/]+)") + re.escape(literal)
    fillings = st.text("ab-", min_size=1, max_size=3) | words
    uris = ["x:" + "".join(draw(fillings) + one for one in literals) for _ in range(5)]
    return template, pattern, [*uris, "x:" + draw(st.text("ab-/", max_size=10))]


@quick
@given(templates_with_uris())
def test_the_matcher_agrees_with_a_regex(case):
    template, pattern, uris = case
    for uri, variables in zip(uris, asyncio.run(matches(template, *uris)), strict=True):
        if variables:
            assert re.fullmatch(pattern, uri)
            assert template.replace("+", "").format(**variables) == uri
        elif re.fullmatch(pattern, uri):
            # The one further rule: a path is never absolute. Each other variable takes the least.
            least = pattern.replace("[^/]+", "[^/]+?")
            assert any(value.startswith("/") for value in re.fullmatch(least, uri).groups())


async def test_a_long_near_miss_is_refused_in_linear_time():
    # A backtracking matcher would need some 10**17 steps, and so meet the test's time-out.
    dashes = "x://" + "-" * 1_000_000
    assert await matches("x://{a}-{b}-{c}", dashes + "/") == [None]
    assert await matches("x://{a}-{b}-{+c}-{d}!{e}", dashes) == [None]


async def test_variables_convert_by_their_hints():
    server = SimpleMCP()

    @server.resource("logs://{day}/{line}{?raw,limit}")
    def log(day: date, line: int, raw: bool = False, limit: int = 10):
        return f"{day.year} {line + 1} {raw} {limit}"

    async with Client(server) as client:
        result = await client.read_resource("logs://2026-01-02/7?raw=true")
        assert result["contents"][0]["text"] == "2026 8 True 10"
        with pytest.raises(MCPError, match="line") as raised:
            await client.read_resource("logs://2026-01-02/seven")
        assert raised.value.code == -32602


async def test_a_fixed_uri_wins_and_then_the_first_template():
    resources = [
        Resource("x://{name}", lambda name: "first"),
        Resource("x://{+path}", lambda path: "second"),
        Resource("x://fixed", lambda: "fixed"),
    ]
    async with Client(SimpleMCP(resources=resources)) as client:
        results = [await client.read_resource(uri) for uri in ("x://fixed", "x://a", "x://a/b")]
    assert [result["contents"][0]["text"] for result in results] == ["fixed", "first", "second"]


@pytest.mark.parametrize(
    "template",
    [
        *("x://{a}{b}", "x://{+a}/{+b}", "x://{a}/{a}", "x://{}", "x://{a", "x://{a}}"),
        *("x://{#a}", "x://{+a*}", "x://{?a}/b", "x://{a}{?a}", "x://s?a=1{?b}"),
    ],
)
def test_an_unsupported_template_is_refused_at_registration(template):
    with pytest.raises(ValueError, match="not supported"):
        Resource(template, lambda **variables: "")
