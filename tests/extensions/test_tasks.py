"""The contract of tasks, on both stores."""

import asyncio
import decimal
import json
import threading
from collections.abc import Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from uuid import UUID

import pytest
from support.lines import soon
from support.listeners import accept
from support.messages import HANDSHAKE, connect, events_in, request, text_of
from support.servers import serve
from support.tasks import DECLARED, NAME, quick_to_leave, refusal, start, until, until_unknown

from simple_mcp import (
    Context,
    Depends,
    HttpTransport,
    Limits,
    MCPError,
    SimpleMCP,
    Text,
    Tool,
    ToolError,
    User,
)
from simple_mcp.extensions import Deferred, Task, Tasks, is_resumed
from simple_mcp.testing import Client

ADA, BOB = User("ada", ["admin"], {"tenant": "acme"}), User("bob")


@dataclass
class Order:
    id: int


@pytest.fixture(params=["memory", "redis"])
def build(request, monkeypatch):
    bus = None
    if request.param == "redis":
        bus = request.getfixturevalue("redis").url
        quick_to_leave(request.getfixturevalue("admin"), monkeypatch)

    def build(fn, task=True, *, tasks=None, tool=None, **options):
        tools = [Tool(fn, name="job", task=task, **tool or {})]
        return SimpleMCP(tools=tools, bus=bus, extensions=[Tasks(**tasks or {})], **options)

    return build


def plain(count: int) -> list[Order]:
    return [Order(number) for number in range(count)]


def rows(count: int) -> Iterator[Order]:
    yield from plain(count)


async def text(count: int):
    for _ in range(count):
        yield "größe\n"


@pytest.mark.parametrize("fn", [plain, rows, text])
@pytest.mark.parametrize("count", [0, 1000, 90_000])
async def test_any_tool_gives_as_a_task_what_it_gives_inline(build, fn, count):
    async with Client(server := build(fn)) as client, Client(server, capabilities={}) as inline:
        expected = await inline.request(
            "tools/call", {"name": "job", "arguments": {"count": count}}
        )
        named = await start(client, count=count)
        assert (await until(client, named, status="completed"))["result"] == expected
        assert await client.call_tool("job", {"count": count}) == expected


async def test_the_handle_and_the_state_have_the_fields_of_the_specification(build):
    async with Client(build(plain, Task(ttl=60))) as client:
        assert (await client.request("server/discover"))["capabilities"]["extensions"] == {NAME: {}}
        task = await until(client, await start(client, count=1), status="completed")
    assert (task["ttlMs"], task["resultType"]) == (60_000, "complete")
    assert task["createdAt"] <= task["lastUpdatedAt"] and task["createdAt"].endswith("Z")
    assert 0 < task["pollIntervalMs"] <= 2000


async def test_a_client_that_does_not_declare_tasks(build):
    server = build(plain, Task(required=True))
    async with Client(server, capabilities={}) as client:
        for method, params in [
            ("tools/call", {"name": "job", "arguments": {"count": 1}}),
            *((f"tasks/{name}", {"taskId": "a"}) for name in ("get", "update", "cancel")),
            ("subscriptions/listen", {"notifications": {"taskIds": []}}),
        ]:
            error = await refusal(client.request(method, params))
            assert error.code == -32021
            assert error.data == {"requiredCapabilities": {"extensions": {NAME: {}}}}
    async with Client(build(plain), protocol_version=HANDSHAKE, capabilities=DECLARED) as client:
        assert "content" in await client.request(
            "tools/call", {"name": "job", "arguments": {"count": 1}}
        )
        assert (await refusal(client.request("tasks/get", {"taskId": "a"}))).code == -32601


@pytest.mark.parametrize("claim", [UUID(int=1), {"acme"}, [{1: "acme"}], object()], ids=type)
async def test_a_claim_that_storing_would_change_is_refused_by_name(build, claim):
    def job():
        pass

    async with Client(build(job), user=User("ada", claims={"tenant": claim})) as client:
        error = await refusal(start(client))
    assert f"claim 'tenant' ({type(claim).__name__})" in error.message


async def test_access_and_arguments_are_checked_first_and_access_again(build):
    def job(count: int, ctx: Context):
        return ctx.user.claims["tenant"]

    def when(ctx):
        return ctx.params["arguments"] != {"count": 2} or not is_resumed(ctx)

    server = build(job, tool={"scopes": ["admin"], "when": when})
    async with Client(server, user=ADA) as ada, Client(server, user=BOB) as bob:
        wrong = {"name": "job", "arguments": {"count": "many"}}
        assert "$.count" in text_of(await ada.request("tools/call", wrong))
        assert "scope" in (await refusal(start(bob, count=1))).message
        assert text_of(await ada.call_tool("job", {"count": 1})) == "acme"
        assert "Unknown tool" in (await refusal(ada.call_tool("job", {"count": 2}))).message


async def test_a_task_is_only_its_callers_and_needs_its_scopes(build):
    server = build(plain, tool={"scopes": ["admin"]})
    async with Client(server, user=ADA) as ada:
        named = await start(ada, count=1)
        unknown = [(ADA, {"taskId": one}) for one in ("0" * 32, "queue", 7, None)]
        for user, params in [(BOB, named), (None, named), *unknown]:
            async with Client(server, user=user) as client:
                for method in ("get", "update", "cancel"):
                    error = await refusal(client.request(f"tasks/{method}", params))
                    assert (error.code, error.message[:12]) == (-32602, "Unknown task")
        async with Client(server, user=User("ada")) as lesser:
            assert "scope" in (await refusal(lesser.request("tasks/get", named))).message
        await until(ada, named, status="completed")


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("refuse", "No"),
        ("crash", "internal error"),
        ("hang", "limit of 0.3 s"),
        ("midway", "No"),
        ("commit", "The commit failed"),
        ("headers", "A task has no ctx.headers"),
    ],
)
async def test_a_tools_failure_is_a_completed_task_with_only_the_error(build, how, said):
    async def transaction():
        yield
        raise ToolError("The commit failed")

    async def job(ctx: Context, db=Depends(transaction)):
        if how in ("midway", "commit"):
            yield "x" * 2_000_000
        if how != "commit":
            await {"hang": asyncio.Future, "headers": lambda: ctx.headers}.get(how, fail)()

    def fail():
        raise KeyError if how == "crash" else ToolError("No")

    async with Client(build(job, tool={"timeout": 0.3 if how == "hang" else 60})) as client:
        result = (await until(client, await start(client), status="completed"))["result"]
    assert result["isError"] and said in text_of(result) and len(text_of(result)) < 100


async def test_an_error_of_the_protocol_is_a_failed_task(build):
    def job():
        raise MCPError(-32000, "Upstream", {"why": 1})

    async with Client(build(job)) as client:
        task = await until(client, await start(client), status="failed")
    assert task["error"] == {"code": -32000, "message": "Upstream", "data": {"why": 1}}
    assert task["statusMessage"] == "Upstream" and "result" not in task


async def test_progress_is_the_status_message_and_a_cancellation_rolls_back(build):
    rolled_back = asyncio.Event()

    async def transaction():
        try:
            yield
        except asyncio.CancelledError:
            rolled_back.set()
            raise

    async def job(ctx: Context, db=Depends(transaction)):
        await ctx.report_progress(3, 10, "Counting")
        await asyncio.Future()

    async with Client(build(job)) as client:
        await until(client, named := await start(client), statusMessage="Counting (3/10)")
        for _ in range(2):
            assert (await client.request("tasks/cancel", named))["resultType"] == "complete"
            assert (await client.request("tasks/get", named))["status"] == "cancelled"
        await soon(rolled_back.wait())
        assert not client.notifications


async def test_no_more_run_at_once_than_the_concurrency_and_a_queued_one_can_be_cancelled(build):
    began, gate = [], asyncio.Event()

    async def job(number: int, ctx: Context):
        began.append(number)
        await ctx.report_progress(1)
        await gate.wait()

    async with Client(build(job, tasks={"concurrency": 2})) as client:
        named = [await start(client, number=number) for number in range(4)]
        for one in named[:2]:
            await until(client, one, statusMessage="1")
        await client.request("tasks/cancel", named[2])
        assert sorted(began) == [0, 1]
        gate.set()
        await until(client, named[3], status="completed")
    assert sorted(began) == [0, 1, 3]


async def test_questions_take_partial_answers_and_no_key_comes_twice(build):
    async def job(ctx: Context):
        ctx.state.setdefault("runs", []).append(1)
        a, b = await asyncio.gather(ctx.elicit("A?", int, key="a"), ctx.elicit("B?", int, key="b"))
        c = await ctx.elicit(f"Is {a.data + b.data} right?", bool)
        return f"{c.data} after {len(ctx.state['runs'])}"

    async def update(**responses):
        return await client.request("tasks/update", named | {"inputResponses": responses})

    async with Client(build(job, tasks={"concurrency": 1})) as client:
        task = await until(client, named := await start(client), status="input_required")
        assert task["inputRequests"].keys() == {"a", "b"}
        for wrong in (accept("many"), {"action": "maybe"}, 7):
            assert (await refusal(update(a=wrong))).code == -32602
        assert (await refusal(client.request("tasks/update", named))).code == -32602
        await update(a=accept(1), unknown=7)
        await update(a=accept(100))
        assert (await client.request("tasks/get", named))["inputRequests"].keys() == {"b"}
        await update(b=accept(2))
        task = await until(client, named, status="input_required")
        ((key, question),) = task["inputRequests"].items()
        assert question["params"]["message"] == "Is 3 right?"
        await update(**{key: accept(True)})
        assert text_of((await until(client, named, status="completed"))["result"]) == "True after 3"


async def test_a_task_may_sample_and_list_roots_and_a_late_cancellation_changes_nothing(build):
    async def job(ctx: Context):
        return f"{(await ctx.sample('Hello?')).text} {(await ctx.list_roots())[0].uri}"

    sampled = {"role": "assistant", "content": {"type": "text", "text": "Hi"}, "model": "m"}
    async with Client(build(job)) as client:
        named = await start(client)
        for answer in (sampled, {"roots": [{"uri": "file:///a"}]}):
            [key] = (await until(client, named, status="input_required"))["inputRequests"]
            await client.request("tasks/update", named | {"inputResponses": {key: answer}})
        await until(client, named, status="completed")
        await client.request("tasks/cancel", named)
        assert text_of((await client.request("tasks/get", named))["result"]) == "Hi file:///a"


async def test_a_question_before_the_task_is_not_asked_again(build):
    async def name(ctx: Context):
        return (await ctx.elicit("Who?", str)).data

    async def job(ctx: Context, name=Depends(name)):
        return f"{(await ctx.elicit('How?', str)).data} {name}"

    server = build(job, Task(before=name))
    async with Client(server, answers=[accept("Ada"), accept("Hello")]) as client:
        assert text_of(await client.call_tool("job")) == "Hello Ada"
    async with Client(server, answers=[accept("Ada")]) as client:
        task = await until(client, await start(client), status="input_required")
        assert [one["params"]["message"] for one in task["inputRequests"].values()] == ["How?"]


async def test_endless_questions_end_at_the_limit(build):
    async def job(ctx: Context):
        while True:
            await ctx.elicit("Again?")

    server = build(job, limits=Limits(rounds=2))
    async with Client(server, answers=lambda question: {"action": "accept"}) as client:
        assert "Limits.rounds" in (await refusal(client.call_tool("job"))).message


async def test_a_task_expires_and_frees_its_place_but_not_while_it_runs(build):
    async def job(seconds: float):
        await asyncio.sleep(seconds)

    async with Client(build(job, Task(ttl=0.6), limits=Limits(tasks=1))) as client:
        named = await start(client, seconds=1)
        assert "Limits.tasks" in (await refusal(start(client, seconds=0))).message
        assert (await until(client, named, status="completed"))["ttlMs"] > 1000
        await until_unknown(client, named)
        await start(client, seconds=0)


async def test_a_full_store_fails_the_task_rolls_it_back_and_leaves_room_for_others(build):
    endings = []

    def transaction():
        try:
            yield
            endings.append("commit")
        except MCPError:
            endings.append("rollback")
            raise

    def job(size: int, db=Depends(transaction)):
        return "x" * size

    server = build(job, limits=Limits(tasks=4, tasks_size=1_000_000))
    async with Client(server, user=ADA) as ada, Client(server, user=BOB) as bob:
        error = await refusal(ada.call_tool("job", {"size": 900_000}))
        assert "share" in error.message and "Limits.tasks_size" in error.message
        for size in (700_000, 1):
            assert len(text_of(await ada.call_tool("job", {"size": size}))) == size
        assert "share of the limit of 4" in (await refusal(start(ada, size=1))).message
        assert text_of(await bob.call_tool("job", {"size": 1})) == "x"
    assert endings == ["rollback", "commit", "commit", "commit"]


async def test_an_error_that_is_too_large_for_the_store_still_ends_its_task(build):
    def job():
        raise MCPError(-32000, "Upstream", "x" * 100_000)

    async with Client(build(job, limits=Limits(tasks_size=50_000))) as client:
        task = await until(client, await start(client), status="failed")
    assert "Limits.tasks_size" in task["error"]["message"]


async def test_a_listener_is_told_each_state_with_the_whole_result(build):
    gate = threading.Event()

    def job():
        gate.wait(20)
        return "x" * 600_000

    async with serve(HttpTransport(build(job))) as url, connect(url, capabilities=DECLARED) as peer:
        task_id = (await peer.call("job"))["taskId"]
        wanted = {"notifications": {"taskIds": [task_id, "0" * 32]}}
        async with peer.stream(
            request("subscriptions/listen", wanted, capabilities=DECLARED)
        ) as response:
            events = events_in(response)
            assert (await anext(events))["params"]["notifications"] == {"taskIds": [task_id]}
            assert (await anext(events))["params"]["status"] == "working"
            gate.set()
            told = await anext(events)
    assert (told["method"], told["params"]["status"]) == ("notifications/tasks", "completed")
    assert len(text_of(told["params"]["result"])) == 600_000


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_task_whose_server_stops_is_run_again_only_if_it_may_be(build, retries):
    runs = []

    async def job(ctx: Context):
        runs.append(1)
        await ctx.report_progress(1)
        return "Done" if len(runs) > 1 else await asyncio.Future()

    server = build(job, Task(retries=retries), limits=Limits(shutdown_grace=0.01))
    async with Client(server) as client:
        await until(client, named := await start(client), statusMessage="1")
    async with Client(server) as client:
        task = await until(client, named, status="completed" if retries else "failed")
    assert len(runs) == 1 + retries
    assert retries or "stopped before its end" in task["error"]["message"]


async def test_middleware_with_call_next_gets_the_handle_and_then_the_result(build):
    seen = []

    async def redact(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        ctx.params["arguments"]["count"] *= 2
        result = await call_next(ctx)
        seen.append((is_resumed(ctx), result.get("resultType")))
        if "content" in result:
            result["content"].append({"type": "text", "text": "Checked"})
        return result

    async with Client(build(text, middleware=[redact])) as client:
        result = await client.call_tool("job", {"count": 100_000})
    assert text_of(result) == "größe\n" * 200_000 + "Checked"
    assert seen == [(False, "task"), (True, None)]


async def test_a_cancelled_task_commits_nothing_even_if_its_worker_has_not_heard(build):
    began, gate, ending = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def transaction():
        try:
            yield
            ending.set_result("commit")
        except BaseException:
            ending.set_result("rollback")
            raise

    async def job(db=Depends(transaction)):
        began.set()
        await gate.wait()

    async with Client(build(job)) as client:
        named = await start(client)
        await soon(began.wait())
        await client.request("tasks/cancel", named)
        gate.set()
        assert await soon(ending) == "rollback"


@pytest.mark.parametrize("how", ["long", "surrogate", "data", "state", "progress"])
async def test_an_awkward_ending_is_reported_as_it_is_inline_and_is_not_run_again(build, how):
    runs = []

    async def job(ctx: Context):
        runs.append(1)
        if how == "state":
            ctx.state["cursor"] = object()
            await ctx.elicit("Go on?")
        if how == "progress":
            await ctx.report_progress(1, None, "\ud800\0" * 100_000)
            await asyncio.sleep(0.1)
        if how == "data":
            raise MCPError(-32000, "Upstream", {"why": object()})
        raise ToolError("No" * 200_000 if how == "long" else "No \ud800")

    async def ending(client):
        try:
            result = await client.call_tool("job")
        except MCPError:
            return "error"
        return result["isError"], text_of(result).replace("\ufffd", "?")

    server = build(job, Task(retries=1))
    async with Client(server) as client, Client(server, capabilities={"elicitation": {}}) as inline:
        assert await soon(ending(client)) == await ending(inline)
    assert len(runs) == 2


async def test_a_result_that_expires_as_it_is_read_is_never_a_success(build):
    async with Client(build(text, Task(ttl=0.5))) as client:
        await until(client, named := await start(client, count=200_000), status="completed")
        with pytest.raises(MCPError, match="expired while its result was read"):
            async with client.stream("tasks/get", named) as task:
                async for _ in task["result"].raw():
                    await until_unknown(client, named)


async def test_the_test_client_cancels_a_task_that_it_no_longer_follows(build):
    running, stopped = asyncio.Queue(), asyncio.Event()

    async def job():
        running.put_nowait(True)
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async def note(ctx):
        if ctx.method == "tasks/get":
            running.put_nowait(ctx.params["taskId"])
        yield

    async def follow():
        following, heard = asyncio.create_task(client.call_tool("job")), set()
        while len(heard) < 2:
            heard |= {await soon(running.get())} - ended
        ended.update(heard := heard - {True})
        return following, {"taskId": heard.pop()}

    ended = set()
    async with Client(build(job, middleware=[note])) as client:
        following, named = await follow()
        following.cancel()
        await soon(stopped.wait())
        assert (await client.request("tasks/get", named))["status"] == "cancelled"
        following, named = await follow()
        await client.request("tasks/cancel", named)
        assert (await refusal(following)).message == "The task was cancelled"


async def test_a_listener_names_a_bounded_list_of_tasks_or_none(build):
    server = build(plain, limits=Limits(subscriptions=1))
    async with serve(HttpTransport(server)) as url, connect(url, capabilities=DECLARED) as peer:
        for wrong in ("one", ["one", "two"]):
            reply = await peer.request(
                "subscriptions/listen", {"notifications": {"taskIds": wrong}}
            )
            assert "Limits.subscriptions" in reply["error"]["message"]
        wanted = {"notifications": {"toolsListChanged": True}}
        async with peer.stream(peer.message("subscriptions/listen", wanted)) as response:
            assert (await anext(events_in(response)))["params"].items() >= wanted.items()


async def test_a_mounted_task_has_its_servers_lifespan_and_middleware():
    @asynccontextmanager
    async def lifespan():
        yield "child"

    async def tenant(ctx):
        ctx.resumed = is_resumed(ctx)
        yield

    def job(ctx: Context):
        return f"{ctx.lifespan} {ctx.resumed}"

    parent = SimpleMCP()
    parent.mount(
        SimpleMCP(tools=[Tool(job, task=True)], lifespan=lifespan, middleware=[tenant]), "a"
    )
    async with Client(parent) as client:
        assert text_of(await client.call_tool("a_job")) == "child True"


async def test_neither_a_token_nor_a_header_is_stored(redis, admin):
    @dataclass(frozen=True)
    class Holder(User):
        token: str = "s3cret"

    server = SimpleMCP(
        tools=[Tool(plain, name="job", task=True)], bus=redis.url, extensions=[Tasks(concurrency=0)]
    )
    async with Client(server, user=Holder("ada")) as client:
        named = await start(client, count=1)
    (key,) = admin.keys(f"*{named['taskId']}")
    stored = admin.hgetall(key)
    assert [json.loads(part)["version"] for part in stored.values()] == [1, 1]
    assert "s3cret" not in str(stored)
    assert all(admin.pttl(key) > 0 for key in admin.scan_iter())


@pytest.mark.parametrize(
    "options", [{"notify": print}, {"extensions": [Tasks(concurrency=0)]}], ids=["hook", "none"]
)
async def test_tasks_that_another_process_would_need_are_refused_without_redis(options):
    with pytest.raises(RuntimeError, match="Tasks need Redis"):
        await Client(SimpleMCP(tools=[Tool(plain, task=True)], **options)).__aenter__()


async def test_a_list_function_cannot_switch_tasks_on(caplog):
    async with Client(SimpleMCP(tools=lambda ctx: [Tool(plain, task=True)])) as client:
        await refusal(client.list_tools())
    assert "list Tasks() too" in caplog.text


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Task(retries=-1),
        lambda: Task(ttl=0),
        lambda: Tasks(lease=0),
        lambda: Tasks(lease=float("inf")),
        lambda: SimpleMCP(tools=[Tool(plain, task="yes")]),
    ],
)
def test_a_mistaken_setting_shows_at_once(mistake):
    with pytest.raises((ValueError, TypeError)):
        mistake()


async def passing_on(ctx, call_next):
    return await call_next(ctx)


@pytest.mark.parametrize("middleware", [[], [passing_on]])
@pytest.mark.parametrize("size", [1, 1_000_000])
async def test_a_run_that_ends_just_after_its_cancellation_rolls_back(build, middleware, size):
    began, released, closed = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def transaction():
        try:
            yield
            closed.set_result("committed")
        except BaseException as error:
            closed.set_result(type(error))
            raise

    async def job(db=Depends(transaction)):
        began.set()
        await released.wait()
        return "x" if size == 1 else Text("x" * size)

    async with Client(build(job, middleware=middleware)) as client:
        named = await start(client)
        await soon(began.wait())
        await client.request("tasks/cancel", named)
        released.set()
        assert await soon(closed) is asyncio.CancelledError


async def test_a_task_has_the_context_variables_of_the_start_up(build):
    def job():
        return str(round(decimal.Decimal("2.665"), 2))

    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        async with Client(build(job)) as client:
            assert text_of(await client.call_tool("job")) == "2.67"


async def test_an_answer_that_only_its_type_refuses_is_asked_for_again(build):
    async def job(ctx: Context):
        return str((await ctx.elicit("Which day?", date)).data)

    async with Client(build(job), capabilities=DECLARED) as client:
        named, messages = await start(client), []
        for day in ("2026-02-30", "2026-02-28"):
            task = await until(client, named, status="input_required")
            messages.append(task.get("statusMessage"))
            answers = {key: accept(value=day) for key in task["inputRequests"]}
            await client.request("tasks/update", named | {"inputResponses": answers})
        assert text_of((await until(client, named, status="completed"))["result"]) == "2026-02-28"
    assert messages[0] is None and "date" in messages[1]


async def test_an_answer_from_before_the_task_does_not_pass_for_a_later_one(build):
    async def confirm(ctx: Context):
        return (await ctx.elicit("Are you sure?")).action

    answers = [{"action": "accept"}, {"action": "decline"}]
    async with Client(build(confirm, Task(before=confirm)), answers=answers) as client:
        assert text_of(await client.call_tool("job")) == "decline"


async def test_the_wait_for_the_store_before_a_commit_is_outside_the_time_limit():
    committed, pieces = [], []

    async def transaction():
        yield
        committed.append(True)

    async def write(piece, commits):
        pieces.append(piece)
        await asyncio.sleep(0.3 if commits else 0)

    async def job(ctx: Context, db=Depends(transaction)):
        requests.append(Deferred.of(ctx))
        return "done"

    requests, server = [], SimpleMCP(tools=[Tool(job, timeout=0.2)])
    async with Client(server) as client:
        await client.call_tool("job")
        async with requests[0].run(server, write, print) as outcome:
            assert await outcome == {}
    assert len(committed) == 2 and b"done" in b"".join(pieces)
