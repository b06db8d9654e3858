"""The headers that mirror a modern request are checked against its body."""

import base64
import json
from typing import Annotated

import httpx
import mcp
import msgspec
import pytest
from support.messages import HANDSHAKE, call, headers_for, request
from support.servers import serve

from simple_mcp import HttpTransport, Resource, SimpleMCP, Tool
from simple_mcp.testing import Client


def mirrored(kind, header):
    return Annotated[kind, msgspec.Meta(extra_json_schema={"x-mcp-header": header})]


Region, Count, Dry = mirrored(str, "Region"), mirrored(int, "Count"), mirrored(bool, "Dry")


class Place(msgspec.Struct):
    zone: mirrored(str, "Zone")


async def route(region: mirrored(str | None, "Region") = None, count: Count = 0, dry: Dry = False):
    return f"{region} {count} {dry}"


async def nested(place: Place):
    return place.zone


async def open_ended(region: Region, **extras):
    return region


SERVER = SimpleMCP(
    tools=[route, nested, open_ended],
    prompts=[route],
    resources=[Resource("x://{name}", lambda name: name)],
)


def encoded(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


async def post(message, changes, body=None):
    """A header that is changed to None is left out."""
    headers = headers_for(message) | changes
    pairs = [
        (name.encode(), value.encode())
        for name, values in headers.items()
        for value in ([values] if isinstance(values, str) else values or [])
    ]
    async with httpx.AsyncClient(transport=httpx.ASGITransport(HttpTransport(SERVER))) as http:
        return await http.post("http://host/", content=body or json.dumps(message), headers=pairs)


def assert_mismatch(response, header):
    error = response.json().get("error", {})
    assert (response.status_code, error.get("code")) == (400, -32020)
    assert header in error["message"]


NAMED = [
    call("route"),
    request("prompts/get", {"name": "route"}),
    request("resources/read", {"uri": "x://route"}),
]


@pytest.mark.parametrize("message", NAMED, ids=lambda message: message["method"])
@pytest.mark.parametrize("header", ["Mcp-Method", "Mcp-Name", "MCP-Protocol-Version"])
@pytest.mark.parametrize("change", ["missing", "other", "repeated"])
async def test_a_standard_header_must_be_there_and_true(message, header, change):
    true = headers_for(message)[header]
    value = {"missing": None, "other": true.upper() + "x", "repeated": ["other", true]}[change]
    assert_mismatch(await post(message, {header: value}), header)


async def test_a_duplicate_key_cannot_show_one_name_and_run_another():
    message = call("nested", {"place": {"zone": "a"}})
    body = json.dumps(message).replace('"name"', '"name": "route", "name"')
    response = await post(message, {"Mcp-Name": "route", "Mcp-Param-Zone": "a"}, body)
    assert_mismatch(response, "Mcp-Name")


async def test_a_name_outside_ascii_travels_in_base64():
    message = request("resources/read", {"uri": "x://世界"})
    response = await post(message, {"Mcp-Name": encoded("x://世界")})
    assert response.json()["result"]["contents"][0]["text"] == "世界"
    assert_mismatch(await post(message, {}), "Mcp-Name")


@pytest.mark.parametrize(
    ("name", "value", "header"),
    [
        ("region", "eu west", "eu west"),
        ("region", "", ""),
        ("region", " é\n", encoded(" é\n")),
        ("region", encoded("a"), encoded(encoded("a"))),
        ("region", "=?BASE64?YQ==?=", "=?BASE64?YQ==?="),
        ("region", None, None),
        ("count", -7, "-7"),
        ("count", 42, "42.0"),
        ("count", 42.0, "42"),
        ("count", "42", "42"),
        ("dry", True, "true"),
        ("dry", False, "false"),
    ],
)
async def test_a_true_parameter_header_is_served(name, value, header):
    response = await post(call("route", {name: value}), {f"mcp-param-{name}": header})
    assert "isError" not in response.json()["result"]


@pytest.mark.parametrize(
    ("name", "value", "header"),
    [
        ("region", "eu", None),
        ("region", "eu", "EU"),
        ("region", "eu", ["us", "eu"]),
        ("region", None, "eu"),
        ("region", "é", "é"),
        ("region", "a", "=?base64?YQ?="),
        ("region", "a", "=?base64?Y Q==?="),
        ("region", "\ufffd", "=?base64?/w==?="),
        ("region", encoded("a"), encoded("a")),
        ("count", 42, "43"),
        ("count", 42, "42.5"),
        ("count", 42, "4_2"),
        ("count", "42", None),
        ("count", 1, "true"),
        ("dry", True, "True"),
        ("dry", True, "1"),
    ],
)
async def test_a_false_parameter_header_is_refused(name, value, header):
    response = await post(call("route", {name: value}), {f"mcp-param-{name}": header})
    assert_mismatch(response, f"Mcp-Param-{name.title()}")


@pytest.mark.parametrize(
    ("message", "header"),
    [
        (call("nested", {"place": {"zone": "eu"}}), "Mcp-Param-Zone"),
        (call("nested", {"place": '{"zone": "eu"}'}), "Mcp-Param-Zone"),
        (call("open_ended", {"region": "eu", "extra": 1}), "Mcp-Param-Region"),
    ],
)
async def test_no_shape_of_arguments_escapes_the_check(message, header):
    assert (await post(message, {header: "eu"})).json()["result"]["content"][0]["text"] == "eu"
    assert_mismatch(await post(message, {header: "us"}), header)
    assert_mismatch(await post(message, {}), header)


async def test_arguments_that_cannot_be_read_never_reach_the_tool():
    message = call("nested", {"place": {"zone": "eu", "zoen": 1}})
    result = (await post(message, {"Mcp-Param-Zone": "us"})).json()["result"]
    assert result["isError"]
    assert "zoen" in result["content"][0]["text"]


async def test_a_body_of_many_needs_no_headers_but_those_it_has_must_be_true():
    message = call("route", {"region": "eu"})
    bare = {"Content-Type": "application/x-ndjson", "Mcp-Method": None, "Mcp-Name": None}
    assert "result" in (await post(message, bare | {"Accept": "application/x-ndjson"})).json()
    for header in ("Mcp-Method", "Mcp-Name", "Mcp-Param-Region"):
        response = await post(message, bare | {"Accept": "application/x-ndjson", header: "other"})
        assert response.json()["error"]["code"] == -32020


async def test_only_modern_http_has_mirrors():
    response = await post(call("route", {"region": "eu"}, version=HANDSHAKE), {})
    assert response.json()["result"]["content"][0]["text"] == "eu 0 False"
    async with Client(SERVER) as client:
        assert (await client.call_tool("route", {"count": 1}))["content"][0][
            "text"
        ] == "None 1 False"


async def test_the_official_client_mirrors_what_we_publish():
    async with serve(HttpTransport(SERVER)) as url, mcp.Client(url) as client:
        assert len((await client.list_tools()).tools) == 3
        result = await client.call_tool("route", {"region": " 世界", "count": 7, "dry": True})
    assert result.content[0].text == " 世界 7 True"


@pytest.mark.parametrize(
    "properties",
    [
        {"a": {"type": "number", "x-mcp-header": "A"}},
        {"a": {"type": "string", "x-mcp-header": ""}},
        {"a": {"type": "string", "x-mcp-header": "A B"}},
        {"a": {"type": "array", "items": {"type": "string", "x-mcp-header": "A"}}},
        {name: {"type": "string", "x-mcp-header": name} for name in "aA"},
    ],
)
def test_an_annotation_that_clients_would_reject_is_refused_at_registration(properties):
    with pytest.raises(ValueError, match="x-mcp-header"):
        Tool(open_ended, input_schema={"type": "object", "properties": properties})


async def test_a_mirrored_type_may_be_made_optional():
    def search(region: Region | None = None):
        return region

    async with Client(SimpleMCP(tools=[search])) as client:
        published = (await client.list_tools())[0]["inputSchema"]["properties"]["region"]
    assert published == {"type": "string", "x-mcp-header": "Region"}
