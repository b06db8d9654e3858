"""The values of numpy, pandas, databases and the official SDK, and `encode=` for the rest."""

import base64
import datetime as dt
import ipaddress
import json
import sqlite3
from collections import deque, namedtuple
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Annotated, Any

import attrs
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
import sqlalchemy as sa
import sqlmodel
from mcp import types as sdk
from mcp.server.mcpserver import Audio as SdkAudio
from mcp.server.mcpserver import Image as SdkImage
from sqlalchemy import orm
from support.messages import text_of
from support.tools import entry_of, error_of, read_as, refusal_of, result_of, returning

from simple_mcp import Prompt, Resource, Rows, SimpleMCP, Text, Tool
from simple_mcp.testing import Client

PNG = b"\x89PNG...."
NOON = "2026-01-02T12:00:00"
TEXT = sdk.TextContent(type="text", text="hi")
IMAGE = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
SALES = pd.DataFrame({"item": ["tea", "jam"], "price": [2.5, np.nan]})
ROWS = [{"item": "tea", "price": 2.5}, {"item": "jam", "price": None}]
QUERY = "select 'tea' as item, 2.5 as price union all select 'jam', null"


@dataclass
class Sale:
    item: str
    price: float | None


class SaleModel(pydantic.BaseModel):
    item: str
    price: float | None


class Holder(pydantic.BaseModel):
    value: Any


async def sent(value, hint=...):
    return (await result_of(returning(value, hint)))["structuredContent"]


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (np.array([2, 5]).sum(), 7),
        (np.array([2, 5]).any(), True),
        (np.float32(0.5), 0.5),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array([NOON, "NaT"], "datetime64[ns]"), [NOON, None]),
        (np.timedelta64(10**9, "ns"), "PT1S"),
        ({np.int64(1): np.str_("a")}, {"1": "a"}),
        (pd.Timestamp(NOON, tz="UTC"), NOON + "Z"),
        (pd.Timedelta(seconds=1), "PT1S"),
        ([pd.NA, pd.NaT], [None, None]),
        (SALES, ROWS),
        (SALES.set_index("item"), ROWS),
        (SALES[SALES.item == "jam"], ROWS[1:]),
        (SALES.price, [2.5, None]),
        (SALES.set_index("item").price, {"tea": 2.5, "jam": None}),
        (pd.DataFrame({"n": pd.array([1, None], "Int64")}), [{"n": 1}, {"n": None}]),
        (pd.DataFrame({"n": range(2500)}), [{"n": n} for n in range(2500)]),
        (SALES.to_records(index=False)[:1], ROWS[:1]),
        (np.array([(NOON,)], [("at", "datetime64[ns]")]), [{"at": NOON}]),
        (np.timedelta64(1, "Y"), "P365DT20952S"),
        ([SALES.columns, SALES.item.unique()], [["item", "price"], ["tea", "jam"]]),
        (SALES.groupby(["item", "price"]).size(), [ROWS[0] | {"value": 1}]),
        ({pd.Period("2026-01"): pd.Interval(0, 1)}, {"2026-01": "(0, 1]"}),
        ([deque([1]), range(1), {"a": 2}.values()], [[1], [0], [2]]),
        (type("Day", (dt.date,), {})(2026, 1, 2), "2026-01-02"),
        (type("Hour", (dt.time,), {})(12), "12:00:00"),
        (ipaddress.ip_interface("10.0.0.1/8"), "10.0.0.1/8"),
        (ipaddress.ip_network("::/0"), "::/0"),
    ],
    ids=lambda part: type(part).__name__,
)
async def test_a_known_value_needs_no_hook(value, data):
    assert await sent({"value": value}) == {"value": data}
    # Beside a stream it takes the other way through the writer.
    assert await sent({"value": value, "more": Text("")}) == {"value": data, "more": ""}


@pytest.mark.parametrize("hint", [list[Sale], list[SaleModel], pd.DataFrame, ...])
async def test_rows_of_any_origin_are_objects(hint):
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        from_sqlite = db.execute(QUERY).fetchall()
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as db:
        from_alchemy = db.execute(sa.text(QUERY)).all()
        mappings = db.execute(sa.text(QUERY)).mappings().all()
    series = [row for _, row in SALES.set_axis(["a", "b"]).iterrows()]
    for rows in (SALES, from_sqlite, from_alchemy, mappings):
        assert await sent(rows, hint) == {"result": ROWS}
    assert await sent(series, list[Sale]) == {"result": ROWS}


@pytest.mark.parametrize("hint", [Iterator[Sale], ...])
@pytest.mark.parametrize("wrap", [Rows, iter])
async def test_a_file_that_pandas_reads_in_chunks_gives_its_rows(wrap, hint, tmp_path):
    SALES.to_csv(tmp_path / "sales.csv", index=False)
    SALES.to_json(tmp_path / "sales.jsonl", orient="records", lines=True)
    readers = [
        pd.read_csv(tmp_path / "sales.csv", chunksize=1),
        pd.read_json(tmp_path / "sales.jsonl", lines=True, chunksize=1),
    ]
    for reader in readers:
        assert await sent(wrap(reader), hint) == {"result": ROWS}
        assert reader.handles.handle.closed


async def test_a_missing_time_in_a_model_is_null_where_that_is_allowed():
    class Parcel(pydantic.BaseModel):
        sent: dt.datetime
        due: dt.datetime | None

    frame = pd.DataFrame({"sent": [NOON, NOON], "due": [NOON, None]}, dtype="datetime64[ns]")
    parcels = [Parcel(**row) for row in frame.to_dict("records")]
    expected = {"result": [{"sent": NOON, "due": NOON}, {"sent": NOON, "due": None}]}
    assert await sent(parcels) == await sent(parcels, list[Parcel]) == expected
    assert await sent(iter(parcels), Iterator[Parcel]) == expected
    assert await sent(Holder(value=[pd.NaT]), Holder) == {"value": [None]}
    assert "`$.sent`" in await error_of(returning(Parcel(sent=pd.NaT, due=None), Parcel))


@pytest.mark.parametrize("hint", [Any, dict, dict[int | str, int], dict[Any, int]], ids=str)
@pytest.mark.parametrize("in_model", [False, True])
async def test_two_keys_that_json_would_merge_are_an_error(hint, in_model):
    model = pydantic.create_model("Tally", years=hint)
    record = model if in_model else make_dataclass("Tally", [("years", hint)])
    apart, alike = record(years={2026: 1, "2027": 2}), record(years={2026: 1, "2026": 2})
    for declared in (record, ...):
        assert await sent(apart, declared) == {"years": {"2026": 1, "2027": 2}}
        message = await error_of(returning(alike, declared))
        assert "two keys are the same as strings - at `$.years`" in message


async def test_numbers_of_other_libraries_fit_a_declared_number():
    rows = [Sale(np.str_("a"), np.float64(1.5)), Sale("b", Decimal("2.5"))]
    expected = [{"item": "a", "price": 1.5}, {"item": "b", "price": 2.5}]
    assert await sent(rows, list[Sale]) == {"result": expected}
    assert await sent(rows[1:], list[Sale]) == {"result": expected[1:]}
    assert await sent(Holder(value=np.arange(2)), Holder) == {"value": [0, 1]}


@pytest.mark.parametrize(
    ("value", "clue"),
    [
        ({"a": [1, Fraction(1)]}, "type fractions.Fraction - at `$.a[1]`"),
        ([Holder(value={"b": object()})], "`$[0].value.b`"),
        (pd.DataFrame({"z": [1j]}), "type complex"),
        (np.array([1, np.nan]), "JSON has no NaN or infinity - at `$[1]`"),
        (np.longdouble(1), "numpy.longdouble"),
        (pd.concat([SALES, SALES], axis=1), "two columns have the same name"),
    ],
    ids=lambda part: type(part).__name__,
)
async def test_what_cannot_be_sent_is_named_with_its_place(value, clue):
    assert clue in await error_of(returning(value))


async def test_a_value_that_holds_itself_is_a_clear_error():
    sale = Sale("tea", None)
    sale.price = [sale]
    assert "holds itself" in await error_of(returning(sale))


async def test_whole_numbers_and_named_tuples_fit_what_they_stand_for():
    counts = await sent(pd.DataFrame({"n": [1, None]}), list[dict[str, int | None]])
    assert json.dumps(counts["result"]) == '[{"n": 1}, {"n": null}]'
    assert await sent(Decimal(3), int) == {"result": 3}
    for number in (1.5, 1e300, Decimal("1.5"), Decimal("NaN")):
        assert "output schema" in await error_of(returning(number, int))
    assert await sent(SALES[:1].itertuples(), list[Sale]) == {"result": ROWS[:1]}


class Login(pydantic.BaseModel):
    key: pydantic.SecretStr | None


@pytest.mark.parametrize("form", [list, Rows])
async def test_a_row_in_a_models_place_has_its_secrets_masked(form):
    rows = [{"key": "secret"}, {"key": None}]
    masked = [Login(**row).model_dump(mode="json") for row in rows]
    assert await sent(form(rows), list[Login]) == {"result": masked}
    assert await sent({"a": form(rows)}, dict[str, list[Login]]) == {"a": masked}


def with_hidden_field(decorate, *bases):
    hints = {"id": int, "key": Annotated[str, pydantic.Field(exclude=True)]}
    return decorate(type("Account", bases, {"__annotations__": hints, "__module__": __name__}))


@pytest.mark.parametrize("how", [(dataclass,), (attrs.define,), (lambda cls: cls, msgspec.Struct)])
async def test_an_excluded_field_of_any_record_is_not_sent(how):
    cls = with_hidden_field(*how)
    assert await sent(cls(1, "secret"), cls) == {"id": 1}


@pytest.mark.parametrize(
    "hold",
    [
        lambda one: deque([one]),
        lambda one: MappingProxyType({"a": one}),
        attrs.make_class("Box", ["content"]),
    ],
)
async def test_a_pydantic_dataclass_keeps_its_meaning_inside_other_values(hold):
    account = with_hidden_field(pydantic.dataclasses.dataclass)(1, "secret")
    said = json.dumps(await sent(hold(account)))
    assert '{"id": 1}' in said and "secret" not in said


async def test_an_object_is_not_taken_for_a_record_by_its_attributes():
    class Lookalike:
        item, price = "tea", 2.5

    assert "Lookalike" in await error_of(returning([Lookalike()], list[Sale]))
    assert await sent(ROWS[0] | {"__class__": "secret"}, Sale) == ROWS[0]


class Tea(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    name: str = ""


class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
    pass


class Jam(Base):
    __tablename__ = "jam"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True, default=None)
    name: orm.Mapped[str] = orm.mapped_column(default="")


@pytest.mark.parametrize(
    ("model", "hint"), [(Tea, Any), (Tea, Tea), (Tea, Tea | Holder), (Jam, Any)]
)
async def test_an_orm_model_whose_fields_have_expired_is_an_error(model, hint):
    engine = sa.create_engine("sqlite://")
    model.__table__.create(engine)
    with orm.Session(engine) as session:
        session.add_all([stale := model(name="old"), fresh := model(name="new")])
        session.commit()
        session.refresh(fresh)
    engine.dispose()
    assert "have expired" in await error_of(returning({"row": stale}, dict[str, hint]))
    assert await sent({"row": fresh}, dict[str, hint]) == {"row": {"id": 2, "name": "new"}}


class Public(sqlmodel.SQLModel):
    id: int | None = None
    name: str | None = None


class Spice(Public, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)


class Shelf(pydantic.BaseModel):
    items: list[Public]


@pytest.mark.parametrize("model", [Spice, Tea, Jam])
async def test_expired_fields_are_an_error_under_another_model_too(model):
    engine = sa.create_engine("sqlite://")
    model.__table__.create(engine)
    with orm.Session(engine) as session:
        session.add(stale := model(name="old"))
        session.commit()
    engine.dispose()
    shelf = Shelf.model_construct(items=[stale])
    for value, hint in [(stale, Public), (iter([stale]), Iterator[Public]), (shelf, ...)]:
        assert "have expired" in await error_of(returning(value, hint))


@pytest.mark.parametrize("hint", [Spice, Public, ...])
async def test_a_column_that_the_query_left_out_is_not_fetched(hint):
    engine = sa.create_engine("sqlite://")
    Spice.__table__.create(engine)
    with orm.Session(engine) as session:
        session.execute(sa.insert(Spice).values(name="secret"))
        spice = session.scalar(sa.select(Spice).options(orm.defer(Spice.name)))
        assert await sent(spice, hint) == {"id": 1}
    engine.dispose()


async def test_a_row_in_a_models_place_has_pydantics_types_and_settings():
    class Sample(pydantic.BaseModel, ser_json_bytes="hex"):
        raw: bytes
        wave: complex

    row = {"raw": b"\xff", "wave": 1 + 2j}
    assert await sent(row, Sample) == {"raw": "ff", "wave": "1+2j"}


async def test_an_iterator_in_such_a_row_is_an_error():
    assert "`$.items`" in await error_of(returning({"items": iter([{"id": 1}])}, Shelf))


async def test_an_objects_properties_fill_a_models_fields():
    class Stock:
        def __init__(self):
            self.id, self.cost = 1, 2

        name = property(lambda self: "tea")

    assert await sent(Stock(), Public) == {"id": 1, "name": "tea"}


@pytest.mark.parametrize("form", ["dict", "mapping", "named tuple"])
async def test_every_kind_of_row_is_sent_alike_in_a_models_place(form):
    class Receipt(pydantic.BaseModel, alias_generator=str.upper):
        scan: bytes
        price: float
        total: int
        note: str | None = None

    row = {"scan": b"\xff\xfe", "price": Decimal("1.5"), "total": Decimal(2**60), "note": "x"}
    forms = {"mapping": MappingProxyType(row), "named tuple": namedtuple("Row", row)(**row)}
    expected = {"SCAN": "//4=", "PRICE": 1.5, "TOTAL": 2**60, "NOTE": "x"}
    assert await sent([forms.get(form, row)], list[Receipt]) == {"result": [expected]}


async def test_encode_belongs_to_its_server():
    def encode(value):
        if isinstance(value, Fraction):
            return float(value)

    half = Tool(returning([Sale("a", Fraction(1, 2))], list[Sale]), name="half")
    tools = [half, Tool(lambda: 1j, name="other")]
    resources = [Resource("a://b", lambda: [Fraction(1, 4)])]
    async with (
        Client(SimpleMCP(tools=tools, resources=resources, encode=encode)) as knowing,
        Client(SimpleMCP(tools=tools)) as plain,
    ):
        assert json.loads(text_of(await knowing.call_tool("half")))["result"][0]["price"] == 0.5
        assert (await knowing.read_resource("a://b"))["contents"][0]["text"] == "[0.25]"
        assert "type complex" in text_of(await knowing.call_tool("other"))
        assert "fractions.Fraction" in text_of(await plain.call_tool("half"))


@pytest.mark.parametrize(
    ("hint", "value", "blocks"),
    [
        (sdk.TextContent, TEXT, [{"type": "text", "text": "hi"}]),
        (
            list[sdk.TextContent | sdk.ImageContent],
            [TEXT, sdk.ImageContent(**IMAGE)],
            [{"type": "text", "text": "hi"}, IMAGE],
        ),
        (SdkImage, SdkImage(data=PNG, format="png"), [IMAGE]),
        (list, [SdkAudio(data=PNG)], [IMAGE | {"type": "audio", "mimeType": "audio/wav"}]),
        (sdk.CallToolResult, sdk.CallToolResult(content=[TEXT]), [{"type": "text", "text": "hi"}]),
    ],
)
async def test_the_content_of_the_sdk_is_content(hint, value, blocks):
    assert await result_of(returning(value, hint)) == {"content": blocks}


async def test_a_result_of_the_sdk_means_what_it_says():
    failure = sdk.CallToolResult(content=[TEXT], is_error=True)
    assert await error_of(returning(failure, Holder)) == "hi"
    success = sdk.CallToolResult(content=[], structured_content={"result": 1})
    assert await sent(success, int) == {"result": 1}
    assert "output schema" in await error_of(returning(success, Sale))


async def test_prompts_and_resources_take_the_objects_of_the_sdk():
    message = sdk.PromptMessage(role="assistant", content=TEXT)
    contents = sdk.TextResourceContents(uri="a://b", text="hi")
    prompts = {"list": [message], "whole": sdk.GetPromptResult(messages=[message])}
    resources = {
        "list": [contents],
        "whole": sdk.ReadResourceResult(contents=[contents]),
        "embedded": sdk.EmbeddedResource(type="resource", resource=contents),
    }
    server = SimpleMCP(
        prompts=[Prompt(returning(value), name=name) for name, value in prompts.items()],
        resources=[Resource(f"a://{name}", returning(value)) for name, value in resources.items()],
    )
    server.resource("a://image")(returning(SdkImage(data=PNG)))
    async with Client(server) as client:
        for name in prompts:
            said = {"role": "assistant", "content": {"type": "text", "text": "hi"}}
            assert (await client.get_prompt(name))["messages"] == [said]
        for name in resources:
            result = await client.read_resource(f"a://{name}")
            assert result["contents"] == [{"uri": "a://b", "text": "hi"}]
        assert (await client.read_resource("a://image"))["contents"][0]["blob"] == IMAGE["data"]


async def test_the_options_of_the_sdk_are_options():
    annotations = sdk.ToolAnnotations(read_only_hint=True)
    icons = [sdk.Icon(src="https://example.com/a.png", mime_type="image/png")]
    entry = await entry_of(lambda: None, annotations=annotations, icons=icons)
    assert entry["annotations"] == {"readOnlyHint": True}
    assert entry["icons"] == [{"src": "https://example.com/a.png", "mimeType": "image/png"}]


async def test_counts_keep_the_values_that_they_count():
    assert await sent({"n": pd.Series([5, 5, 7]).value_counts()}) == {"n": {"5": 2, "7": 1}}
    assert await sent({"n": pd.Series([5, 7], name="count")}) == {"n": [5, 7]}


class Payment(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)
    day: dt.date
    total: float = sqlmodel.Field(ge=0, sa_type=sa.Numeric(10, 2))
    cents: int = sqlmodel.Field(0, sa_type=sa.Numeric(10, 0))


async def test_a_table_model_is_checked_as_an_argument_and_can_be_stored():
    good = {"day": "2026-01-02", "total": 1.5}
    assert "`$.value[0].total`" in await refusal_of(list[Payment], [good | {"total": -5}])
    assert "`$.value.day`" in await refusal_of(Payment, {"total": 1})
    payment = await read_as(Payment, good)
    assert payment.model_dump(exclude_unset=True) == good | {"day": dt.date(2026, 1, 2)}
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as db:
        Payment.__table__.create(db)
        with sqlmodel.Session(db) as session:
            session.add(payment)
            assert session.exec(sqlmodel.select(Payment.day)).all() == [dt.date(2026, 1, 2)]


@pytest.mark.parametrize("hint", [list[Payment], Iterator[Payment], ...])
async def test_a_numeric_column_fits_the_number_that_its_model_declares(hint):
    rows = [Payment(id=1, day=dt.date(2026, 1, 2), total=Decimal("1.50"), cents=Decimal(150))]
    expected = {"result": [{"id": 1, "day": "2026-01-02", "total": 1.5, "cents": 150}]}
    assert await sent(rows, hint) == await sent(iter(rows), hint) == expected


@pytest.mark.parametrize(
    ("in_model", "hint", "expected"),
    [
        (False, float | str | None, "1.10"),
        (False, float | Decimal, "1.10"),
        (False, float | None, 1.1),
        (True, float | Decimal, "1.10"),
        (True, float | str, "1.10"),
        (True, float | None, 1.1),
    ],
    ids=str,
)
@pytest.mark.parametrize("neighbour", [1, np.int64(1), Decimal(1)], ids=type)
async def test_a_decimal_is_sent_alike_whatever_is_beside_it(in_model, hint, expected, neighbour):
    model = pydantic.create_model("Cell", price=hint, count=int)
    record = model if in_model else make_dataclass("Cell", [("price", hint), ("count", int)])
    cell = (model.model_construct if in_model else record)(price=Decimal("1.10"), count=neighbour)
    assert await sent(cell, record) == {"price": expected, "count": 1}


async def test_a_table_models_own_code_runs_once():
    class Login(sqlmodel.SQLModel, table=True):
        model_config = {"validate_assignment": True}
        name: str = sqlmodel.Field(primary_key=True)

        @pydantic.field_validator("name")
        @classmethod
        def hashed(cls, name):
            return f"hash({name})"

    class Tag(sqlmodel.SQLModel, table=True):
        name: str = sqlmodel.Field(primary_key=True)
        slug: str = ""

        def model_post_init(self, context):
            self.slug = self.name.lower()

        @pydantic.model_validator(mode="after")
        def marked(self):
            self.name += "!"
            return self

    assert (await read_as(Login, {"name": "a"})).name == "hash(a)"
    assert "`$.value.name`" in await refusal_of(Login, {})
    assert (await read_as(Tag, {"name": "A"})).model_dump() == {"name": "A!", "slug": "a"}


async def test_a_models_keys_are_compared_as_json_has_them():
    assert await sent(Holder(value={("eu", 2020): 3})) == {"value": {"eu,2020": 3}}
    assert await sent(Holder(value={pd.NaT: 3})) == {"value": {"None": 3}}
    assert "two keys" in await error_of(returning(Holder(value={True: 1, "true": 2})))


@pytest.mark.parametrize("hint", [Iterable[int], Any])
async def test_an_iterator_in_a_model_is_sent_whole_or_refused(hint):
    model = pydantic.create_model("Report", ids=hint, last=dt.datetime | None)
    for declared in (model, ...):
        report = model(ids=(n for n in (1, 2)), last=None)
        assert await sent(report, declared) == {"ids": [1, 2], "last": None}
        message = await error_of(returning(report, declared))
        assert "iterator inside a model" in message and "`$.ids`" in message
