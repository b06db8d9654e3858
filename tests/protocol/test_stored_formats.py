"""Version 1 of all that outlives a process. Later releases must still read these literals."""

import json

import pytest
from support.listeners import (
    BY_NAME,
    FORMS,
    accept,
    bearer,
    eventually,
    heard,
    listening,
    nodes,
    rest_of,
)
from support.messages import HANDSHAKE, call, connect, events_in, text_of
from support.tasks import until

from simple_mcp import Context, SimpleMCP, User
from simple_mcp.extensions import Tasks
from simple_mcp.testing import Client

# Both were issued to the subject "alice".
SESSION_ID = "1.2025-11-25.2d.8275d9b2b0db1434ecad36ab915782f7.fdb4c83a00da62c0b296251a26b8a142"
SEALED_STATE = (
    "1.4798887365458.75ccdbcfc3b32601f5d1baa087c578c7.gAAAAABrONfFYfl42ipe7lqSjjsXSUMOUt2keqe_s"
    "9GceNR7yAfeerJ1pd3RKLGEoT_D6yUo-znozYqtVwB2ehb05nMcNfzEeXUIeADsshI_DhrFXvF1OqX9YkKw6fiIvwj"
    "ULaIqQG2fb7um0Ddhorw4yO-y28t7KUrXqyStRokPgTtDPJqDnwy0MTPDwUvY6kPXu_EMF-8FFM6NdUUVxyVyZxhrU"
    "lnPMkdXaU94rc-YSrfzKqFfP1dNEGT6hcVrxaPKKcJWc3zE.3905fa3cb5fbde46bdfd30f9b2c1975a"
)
QUESTION_KEY = "elicitation-75d1b11d"
PREFIX = "simple-mcp:1:0:"
TASK_ID = "c70d2d4ee16b9c4606f14ba33fff8366"
# The start of each record. It lasts for a century.
TASK = (
    f'{{"version":1,"id":"{TASK_ID}","subject":"alice","scopes":["trips"],"created":1798909362.85,'
    '"updated":1798909362.88,"ttl":3153600000.0,"retention":3600.0,"retries":1,'
)
TASK_REQUEST = (
    '{"method":"tools/call","params":{"_meta":{"progressToken":1},"name":"trip","arguments":'
    '{"who":"Zoë"}},"user":{"subject":"alice","scopes":["trips"],"claims":null,"expires_at":null},'
    '"protocol_version":"2026-07-28","capabilities":{"elicitation":{}},"client_info":null,'
    '"answers":{"941b139984157007c0448464ba578a5a":{"action":"accept","content":{"value":"Oslo"}}},'
    '"state":{"ticket":41},"version":1}'
)


def make_server(**options):
    server = SimpleMCP(secret="version one", **options)
    server.resource("note://{name}")(lambda name: name)

    @server.tool
    async def trip(ctx: Context, who: str):
        city = await ctx.elicit(
            "City?", {"type": "object", "properties": {"value": {"type": "string"}}}
        )
        sure = await ctx.elicit("Sure?")
        return f"{who} {city.data['value']} {sure.action} {ctx.state['ticket']}"

    @server.tool
    def describe(ctx: Context):
        return {"version": ctx.protocol_version, "capabilities": ctx.client_capabilities}

    return server


@pytest.fixture
async def session(redis):
    async with (
        nodes(make_server(bus=redis.url), auth=BY_NAME) as [url],
        connect(url, HANDSHAKE, headers=bearer("alice")) as peer,
    ):
        peer.http.headers["Mcp-Session-Id"] = SESSION_ID
        yield peer


async def test_a_session_id(session):
    capabilities = {"elicitation": {"form": {}}, "sampling": {"tools": {}}, "roots": {}}
    described = (await session.call("describe"))["structuredContent"]
    assert described == {"version": HANDSHAKE, "capabilities": capabilities}


async def test_a_sealed_request_state():
    params = {"name": "trip", "arguments": {"who": "Zoë"}, "requestState": SEALED_STATE}
    params["inputResponses"] = {QUESTION_KEY: {"action": "accept"}}
    async with (
        nodes(make_server(), auth=BY_NAME) as [url],
        connect(url, capabilities=FORMS, headers=bearer("alice")) as peer,
    ):
        reply = await peer.request("tools/call", params)
    assert text_of(reply["result"]) == "Zoë Oslo accept 41"


async def test_settings_and_notifications_on_redis(session, admin):
    change = '{"method":"notifications/resources/updated","uri":"note://%s","to":"alice"}'
    admin.hset(f"{PREFIX}session:{SESSION_ID}", "uri note://a", "on")
    async with listening(session) as messages:
        admin.publish(f"{PREFIX}!1/settings/{SESSION_ID}", '{"name":"uri note://b","value":"on"}')
        for name in "acb":
            admin.publish(f"{PREFIX}!1/changes", change % name)
        admin.publish(PREFIX + SESSION_ID, '{"jsonrpc":"2.0","method":"notifications/own"}')
        assert await heard(messages, 3) == ["note://a", "note://b", "notifications/own"]
    await session.request("logging/setLevel", {"level": "error"})
    assert admin.hgetall(f"{PREFIX}session:{SESSION_ID}") == {
        "uri note://a": "on",
        "level": "error",
    }


async def test_an_answer_and_a_cancellation_on_redis(session, admin):
    async def cancelled():
        order = f'{{"session":"{SESSION_ID}","requestId":1}}'
        return admin.publish(f"{PREFIX}!1/cancellations", order)

    async with session.stream(call("trip", {"who": "a"}, version=HANDSHAKE)) as response:
        messages = events_in(response)
        question_id = (await anext(messages))["id"]
        answer = json.dumps({"jsonrpc": "2.0", "id": question_id, "result": accept("Oslo")})
        admin.publish(f"{PREFIX}!1/answers/{SESSION_ID}/{question_id}", answer)
        assert (await anext(messages))["params"]["message"] == "Sure?"
        await eventually(cancelled)
        assert [one["method"] for one in await rest_of(messages)] == ["notifications/cancelled"]


@pytest.mark.parametrize(
    ("record", "ending"),
    [
        (
            '"ticket":3,"entry":"1-0","attempt":"980a53ddc79ecf33","message":"1/2","rounds":2,'
            '"answers":{"75ccdbcfc3b32601f5d1baa087c578c7":{"action":"accept"}}}',
            "Zoë Oslo accept 41",
        ),
        (
            '"status":"input_required","ticket":2,"rounds":2,"questions":{"sure~2":['
            f'"{QUESTION_KEY}",'
            '{"method":"elicitation/create","params":{"message":"Sure?",'
            '"requestedSchema":{"type":"object","properties":{}}}}]}}',
            "Zoë Oslo decline 41",
        ),
        ('"status":"completed","chunks":1,"tail":"bmUifV19"}', "Done"),
        ('"status":"failed","error":{"code":-32603,"message":"No"}}', "No"),
    ],
    ids=["abandoned", "asking", "completed", "failed"],
)
async def test_a_task_on_redis(redis, admin, record, ending):
    keys, named = f"{PREFIX}tasks:simple-mcp:", {"taskId": TASK_ID}
    chunk = '{"content":[{"type":"text","text":"Do'
    parts = {"record": TASK + record, "request": TASK_REQUEST, "0": chunk}
    admin.hset(f"{keys}task:{TASK_ID}", mapping=parts)
    admin.xadd(f"{keys}queue", {TASK_ID: json.loads(TASK + record).get("ticket", 1)}, id="1-0")
    admin.xgroup_create(f"{keys}queue", "workers", "0")
    admin.xreadgroup("workers", "workers", {f"{keys}queue": ">"})
    server = make_server(bus=redis.url, extensions=[Tasks(lease=0.4)])
    async with Client(server, user=User("alice", "trips")) as client:
        answers = {"inputResponses": {"sure~2": {"action": "decline"}}}
        await client.request("tasks/update", named | answers)
        task = await until(client, named, status="failed" if ending == "No" else "completed")
    assert task["createdAt"] == "2027-01-02T17:02:42.850Z"
    assert (task["error"]["message"] if "error" in task else text_of(task["result"])) == ending
