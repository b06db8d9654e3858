"""Where a hint is pydantic's, pydantic's own meaning holds."""

import base64
import json
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PlainSerializer
from support.messages import text_of
from support.tools import entry_of, error_of, read_as, refusal_of, result_of, returning, taking

from simple_mcp import Tool

BINARY = b"\xfb\xff\xfe"


class Erase(BaseModel):
    action: Literal["erase"] = "erase"
    note: int


class Archive(BaseModel):
    action: Literal["archive"] = "archive"
    note: int


class Parcel(BaseModel):
    size: Literal["small", "large"]
    postcode: Annotated[str, Field(pattern="^[0-9]{5}$")]

    @pydantic.field_validator("size", mode="before")
    @classmethod
    def lower(cls, value):
        return value.lower()


class Person(BaseModel, populate_by_name=True):
    nick_name: str | None = Field(validation_alias=AliasChoices("nick", "handle"))
    city: str = Field("", validation_alias=AliasPath("address", "city"))


class Icon(BaseModel):
    data: bytes = Field(max_length=3)
    name: bytes | str = "a"
    more: Any = None


class Signed(BaseModel):
    name: str

    @pydantic.model_serializer(mode="wrap")
    def sign(self, write):
        return write(self) | {"signed": True}


@pytest.mark.parametrize(
    "marker", [Field(discriminator="action"), pydantic.Discriminator("action")]
)
async def test_a_discriminated_union_needs_its_tag(marker):
    hint = Annotated[Erase | Archive, marker]
    assert await read_as(hint, {"action": "archive", "note": "4"}) == Archive(note=4)
    assert "discriminator" in await refusal_of(hint, {"note": 4})


async def test_a_before_validator_runs_beside_a_pattern():
    hint = tuple[Parcel, Annotated[str, msgspec.Meta(pattern="^a$")]]
    parcel, _ = await read_as(hint, [{"size": "LARGE", "postcode": "12345"}, "a"])
    assert parcel.size == "large"


@pytest.mark.parametrize(
    ("field", "names"),
    [
        (Field(alias="from"), ["from"]),
        (Field(validation_alias="from", pattern="^d"), ["from"]),
        (Field(validation_alias=AliasChoices("from", "by")), ["from", "by"]),
    ],
)
async def test_a_parameter_goes_by_its_alias(field, names):
    def annotated(sender: Annotated[str, field], **extras):
        """Send.

        :param sender: Who.
        """
        return sender

    def defaulted(sender: str = field):
        return sender

    assert (await entry_of(annotated))["inputSchema"]["properties"]["from"]["description"] == "Who."
    for mail in (annotated, defaulted):
        assert (await entry_of(mail))["inputSchema"]["required"] == ["from"]
        for name in names:
            assert text_of(await result_of(mail, {name: "desk"})) == "desk"
        assert "'sender'" in await error_of(mail, {"from": "desk", "sender": "other"})


@pytest.mark.parametrize(
    "sent",
    [
        {"nick": "a"},
        {"handle": "a"},
        {"nick_name": "a", "city": "Oslo"},
        {"handle": "b", "nick": "a", "address": {"city": "Oslo"}},
    ],
)
async def test_a_model_takes_every_name_that_pydantic_does(sent):
    assert await read_as(Person, sent) == Person.model_validate(sent)


@pytest.mark.parametrize("hint", [Icon, Any])
async def test_the_bytes_of_a_model_are_standard_base64(hint):
    icon = Icon(data=BINARY, more=[Icon(data=BINARY), BINARY])
    encoded = base64.b64encode(BINARY).decode()
    inner = {"data": encoded, "name": "a", "more": None}
    data = (await result_of(returning(icon, hint)))["structuredContent"]
    assert data == inner | {"more": [inner, encoded]}


async def test_a_serializer_has_its_say_wherever_it_stands():
    @dataclass
    class Card:
        number: Annotated[str, PlainSerializer(lambda number: number[-2:])]
        holder: Signed

    data = (await result_of(returning(Card("1234", Signed(name="a")), Card)))["structuredContent"]
    assert data == {"number": "34", "holder": {"name": "a", "signed": True}}
    assert (await result_of(returning(Signed(name="a"), Signed)))["structuredContent"]["signed"]


async def test_an_old_pydantic_is_named(monkeypatch):
    class Fresh(BaseModel):
        x: int

    monkeypatch.setattr(pydantic, "VERSION", "2.10.6")
    with pytest.raises(TypeError, match=r"pydantic 2\.13 or later, not 2\.10\.6"):
        Tool(taking(Fresh))
    assert "pydantic 2.13 or later" in await error_of(returning(Fresh(x=1)))


async def test_collections_that_are_bounded_still_mean_the_same():
    class Strict(BaseModel, strict=True):
        days: set[date] = Field(min_length=2)
        by_number: dict[pydantic.PositiveInt, date]

    good = {"days": ["2026-01-01", "2026-01-02"], "by_number": {"1": "2026-01-01"}}
    assert await read_as(Strict, good) == Strict.model_validate_json(json.dumps(good))
    assert "at least 2" in await refusal_of(Strict, good | {"days": ["2026-01-01"] * 2})
    assert "greater" in await refusal_of(Strict, good | {"by_number": {"0": "2026-01-01"}})
