"""Recursive types, and others that are written with postponed annotations."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema_rs
import msgspec
import pydantic
import pytest
from annotated_types import Ge
from support.messages import text_of
from support.tools import entry_of, error_of, read_as, refusal_of, result_of, returning, taking

from simple_mcp import Context


@dataclass
class Node:
    size: Annotated[int, msgspec.Meta(ge=0)]
    children: list[Node] = field(default_factory=list)


@dataclass
class RewrittenNode:
    size: Annotated[int, Ge(0)]
    children: list[RewrittenNode] = field(default_factory=list)


class NodeDict(TypedDict):
    size: Annotated[int, Ge(0)]
    children: NotRequired[list[NodeDict]]


class NodeStruct(msgspec.Struct):
    size: Annotated[int, Ge(0)]
    children: list[NodeStruct] = []


class NodeModel(pydantic.BaseModel):
    size: Annotated[int, Ge(0)]
    children: list[NodeModel] = []


@dataclass
class Team:
    members: list[Member]
    size: Annotated[int, Ge(0)] = 0


@dataclass
class Member:
    leads: Team | None = None


@dataclass
class All:
    parts: list[All | Some | Match]
    op: Literal["all"]


@dataclass
class Some:
    parts: list[All | Some | Match]
    op: Literal["some"]


@dataclass
class Match:
    number: int


TREES = [Node, RewrittenNode, NodeDict, NodeStruct, NodeModel]


def chain(leaf):
    return {"size": 1, "children": [{"size": 2, "children": [leaf]}]}


@pytest.mark.parametrize("tree", TREES)
async def test_a_recursive_type_is_read_and_checked_at_every_depth(tree):
    expected = tree(size=1, children=[tree(size=2, children=[tree(size=3)])])
    assert await read_as(tree, chain({"size": "3"})) == expected
    assert "`$.value.children[0].children[0].size`" in await refusal_of(tree, chain({"size": -1}))
    assert "Valid names: size, children" in await refusal_of(tree, chain({"sise": 1}))


@pytest.mark.parametrize("tree", TREES)
async def test_a_recursive_type_is_published_with_one_definition(tree):
    schema = (await entry_of(taking(tree)))["inputSchema"]
    assert list(schema["$defs"]) == [tree.__name__]
    assert schema["properties"]["value"]["type"] == "object"
    assert jsonschema_rs.is_valid(schema, {"value": chain({"size": 0})})
    assert not jsonschema_rs.is_valid(schema, {"value": chain({"size": -1})})


@pytest.mark.parametrize("tree", TREES)
async def test_a_recursive_result_is_checked_at_every_depth(tree):
    value = [chain({"size": 0, "children": []})]
    assert (await result_of(returning(value, list[tree])))["structuredContent"] == {"result": value}
    assert "size" in await error_of(returning(chain({"size": -1}), tree))


async def test_types_that_refer_to_each_other():
    sent = {"members": [{"leads": {"members": [{}], "size": "1"}}]}
    assert await read_as(Team, sent) == Team([Member(Team([Member()], 1))])
    sent["members"][0]["leads"]["size"] = -1
    assert "size" in await refusal_of(Team, sent)


async def test_a_recursive_union_is_read_without_trying_every_path():
    def nest(leaf, make):
        for depth in range(40):
            leaf = make([leaf], "all" if depth % 2 else "some")
        return leaf

    def as_dict(parts, op):
        return {"parts": parts, "op": op}

    expected = nest(Match(1), lambda parts, op: (All if op == "all" else Some)(parts, op))
    assert await read_as(All | Some | Match, nest({"number": "1"}, as_dict)) == expected
    assert "int" in await refusal_of(All | Some | Match, nest({"number": "x"}, as_dict))


async def test_two_recursive_types_with_one_name():
    other = pydantic.create_model("NodeModel", next=("NodeModel | None", None), __module__="other")
    sent = [chain({"size": "3"}), {"next": {"next": {}}}]
    first, second = await read_as(tuple[NodeModel, other], sent)
    assert first.children[0].children[0].size == 3
    assert second.next.next == other()


async def test_arguments_nested_too_deeply_are_refused():
    deep = {"size": 0}
    for _ in range(400):
        deep = {"size": 0, "children": [deep]}
    assert "nested too deeply" in await refusal_of(RewrittenNode, deep)


async def test_postponed_annotations_on_a_function():
    async def measure(tree: Node, ctx: Context) -> str:
        return f"{ctx.method} {tree.size}"

    assert text_of(await result_of(measure, {"tree": {"size": "4"}})) == "tools/call 4"


class Leaf(msgspec.Struct, tag=True):
    word: str


class And(msgspec.Struct, tag=True):
    parts: list[Filter]


class Or(msgspec.Struct, tag=True):
    parts: list[Filter]


class Xor(msgspec.Struct, tag=True):
    parts: list[Filter]


class Near(msgspec.Struct, tag=True):
    parts: list[Filter]


class Not(msgspec.Struct, tag=True):
    part: Filter


Filter = Leaf | And | Or | Xor | Near | Not


async def test_types_that_all_mention_each_other_have_a_small_schema():
    assert len(str(await entry_of(taking(Filter)))) < 10_000
    inner = {"type": "Or", "parts": [{"type": "Leaf", "word": "a"}]}
    value = {"type": "And", "parts": [{"type": "Not", "part": inner}]}
    expected = And([Not(Or([Leaf("a")]))])
    assert repr(await read_as(Filter, value)) == repr(expected)
