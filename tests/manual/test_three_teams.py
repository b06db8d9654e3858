"""Three teams' modules in one server, as the manual has it, on two nodes of the command."""

import contextlib
import signal
from collections import Counter

import pytest
from support.clusters import running_redis
from support.command import serving
from support.listeners import FORMS, accept, at, bearer, heard, listening, response_to
from support.manual import example_under
from support.messages import ERAS, HANDSHAKE, MODERN, call, connect, events_in, text_of

HEAD = "from collections.abc import *\nfrom contextlib import *\nfrom simple_mcp import *\n"
BILLING = """
@asynccontextmanager
async def books():
    yield {"acme": 100_000, "globex": 2}

def count(ctx: Context):
    yield ctx.lifespan[ctx.user.claims["tenant"]]

billing = SimpleMCP("billing", lifespan=books)

@billing.tool(timeout=60)
def invoices(ctx: Context, count: int = Depends(count)) -> Iterator[dict[str, str]]:
    return ({"tenant": ctx.user.claims["tenant"]} for _ in range(count))

@billing.tool(scopes=["refund"])
async def refund(ctx: Context) -> str:
    return (await ctx.elicit("Why?", str)).data + (await ctx.elicit("And?", str)).data
"""
SUPPORT = """
async def stamp(ctx, call_next):
    return await call_next(ctx) | {"_meta": {"team": "support"}}

support = SimpleMCP("support", middleware=[stamp])

@support.resource("tickets://{id}")
def ticket(id: int) -> str:
    return "open"

@support.tool
async def close(id: int, ctx: Context) -> None:
    await support.notify_resource_updated(f"tickets://{id}", to=ctx.user.subject)
"""
REPORTS = """
def export() -> Iterator[str]:
    yield from ["a" * 2**16] * 48

reports = SimpleMCP(
    "reports", tools=lambda ctx: [export], when=lambda ctx, _: ctx.user.claims["tenant"] == "acme"
)
"""
COMPANY = """
from billing import billing
from reports import reports
from support import support

TOOLS += ["reports_export"]
USERS = {
    "ada": User("ada", ["refund"], {"tenant": "acme"}),
    "bob": User("bob", claims={"tenant": "globex"}),
    "eve": User("eve", claims={"tenant": "globex"}),
    "nobody": User("nobody"),
}
server = SimpleMCP("company", middleware=[measure, rate_limit, tenant])
for team in (billing, reports, support):
    server.mount(team, prefix=team.name)
app = HttpTransport(server, auth=BearerAuth(USERS.get), fallback=routes)
"""
both_eras = pytest.mark.parametrize("era", ERAS)


def recipe(page, heading):
    """Without the server that it goes on to make."""
    lines = example_under(page, heading).splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("server", "app")))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("company")
    shared = (
        "from starlette.applications import Starlette\nfrom starlette.routing import Route\n"
        + recipe("operating.md", "A rate limit for each caller")
        + recipe("operating.md", "Metrics")
        + recipe("composing.md", "In production")
    )
    files = {"billing": BILLING, "support": SUPPORT, "reports": REPORTS}
    for name, source in (files | {"company": shared + COMPANY}).items():
        (folder / f"{name}.py").write_text(HEAD + source)
    with running_redis() as redis, contextlib.ExitStack() as stack:
        env = {"REDIS_URL": redis.url, "SIMPLE_MCP_BUS": redis.url, "SIMPLE_MCP_SECRET": "s" * 32}
        nodes = [stack.enter_context(serving(folder / "company.py", env=env)) for _ in range(2)]
        yield [node.url for node in nodes]
        for node in nodes:
            node.process.send_signal(signal.SIGINT)  # Their health was checked: skip the notice.
            node.process.wait(10)
    assert "Traceback" not in "".join(nodes[0].log + nodes[1].log)


@both_eras
async def test_each_tenant_has_its_own_tools_and_rows(urls, era):
    async with (
        connect(urls[0], era, headers=bearer("ada")) as ada,
        connect(urls[1], era, headers=bearer("bob")) as bob,
    ):
        listed = (await bob.request("tools/list"))["result"]["tools"]
        assert [tool["name"] for tool in listed] == ["billing_invoices", "support_close"]
        for peer, rows in [
            (ada, [{"tenant": "acme"}] * 100_000),
            (bob, [{"tenant": "globex"}] * 2),
        ]:
            assert (await peer.call("billing_invoices"))["structuredContent"] == {"result": rows}
        assert text_of(await at(ada, urls[1]).call("reports_export")) == "a" * 3 * 2**20
        assert "error" in await bob.request("tools/call", {"name": "reports_export"})
        assert (await bob.post(call("billing_refund", version=era))).status_code == 403
        metrics = await ada.http.get(urls[1].replace("/mcp", "/metrics"))
        assert 'count{outcome="ok",tool="reports_export"}' in metrics.text


async def test_questions_are_answered_on_the_other_node(urls):
    async with connect(urls[0], MODERN, capabilities=FORMS, headers=bearer("ada")) as ada:
        result = await ada.call("billing_refund")
        for url, word in zip(urls[::-1], "ab", strict=True):
            answers = dict.fromkeys(result["inputRequests"], accept(word))
            params = {"inputResponses": answers, "requestState": result["requestState"]}
            reply = await at(ada, url).request("tools/call", {"name": "billing_refund", **params})
            result = reply["result"]
        assert text_of(result) == "ab"
    async with (
        connect(urls[0], HANDSHAKE, capabilities=FORMS, headers=bearer("ada")) as ada,
        ada.stream(call("billing_refund", version=HANDSHAKE)) as response,
    ):
        messages = events_in(response)
        for word in "ab":
            await at(ada, urls[1]).post(response_to(await anext(messages), result=accept(word)))
        assert text_of((await anext(messages))["result"]) == "ab"


@both_eras
async def test_a_teams_update_reaches_its_caller_on_the_other_node(urls, era):
    async with (
        connect(urls[0], era, headers=bearer("ada")) as ada,
        connect(urls[1], era, headers=bearer("bob")) as bob,
        listening(ada, "tickets://1", "tickets://2") as messages,
    ):
        assert (await bob.call("support_close", {"id": 1}))["_meta"]["team"] == "support"
        await at(ada, urls[1]).call("support_close", {"id": 2})
        assert await heard(messages) == ["tickets://2"]


async def test_the_shared_guards_cover_every_team_on_both_nodes(urls):
    async with connect(urls[0], headers=bearer("eve")) as eve:
        message = call("billing_invoices")
        statuses = [(await at(eve, url).post(message)).status_code for url in urls * 51]
        assert Counter(statuses) == {200: 100, 429: 2}
        for token in ("nobody", "made-up"):
            assert (await eve.post(message, bearer(token))).status_code == 401
    async with connect(urls[0]) as stranger:
        for url in urls:
            assert (await stranger.http.get(url.replace("/mcp", "/healthz"))).status_code == 200
