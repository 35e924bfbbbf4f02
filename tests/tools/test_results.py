"""Tables, arrays and database rows reach the model whole, with their labels."""

import json
import sqlite3
from contextlib import closing
from typing import Any

import pytest
from pydantic import BaseModel, field_serializer

from tests.capabilities.workspace.driving import drive, python_process, results
from tests.store.postgres import postgres_server, postgres_url  # noqa: F401

pytestmark = pytest.mark.slow  # These libraries take seconds to import.

ROWS = [{"sku": f"K{n}", "count": n} for n in range(70)]
JOIN = "select 1 as id, 2 as id, 3 as id_2, 'Oslo' as city"
JOINED = {"id": 1, "id_3": 2, "id_2": 3, "city": "Oslo"}


class Report(BaseModel):
    body: Any


@pytest.fixture
def np():
    import numpy

    return numpy


@pytest.fixture
def pd():
    import pandas

    return pandas


def told(value):
    """What the model reads of `value`, which must be the same inside a dict and inside a pydantic model."""

    def look_up(form: int):
        return [value, {"body": value}, Report(body=value)][form]

    run = drive([], *(("look_up", {"form": form}) for form in range(3)), tools=[look_up])
    alone, *inside = (json.loads(part.model_response_str()) for part in results(run))
    assert inside == [{"body": alone}] * 2
    return alone


def test_every_row_of_a_table(pd):
    import polars
    import pyarrow

    arrow = pyarrow.Table.from_pylist(ROWS)
    frame = pd.DataFrame(ROWS)
    for table in (frame, polars.DataFrame(ROWS), arrow, arrow.to_batches()[0]):
        assert told(table) == ROWS
        assert told(table["count"]) == list(range(70))
    assert told(frame.to_records(index=False)) == ROWS


def test_a_lazy_frame_an_arrow_scalar_and_a_dicts_views():
    import polars
    import pyarrow

    assert told(polars.DataFrame(ROWS).lazy()) == ROWS
    assert told([pyarrow.scalar(3)]) == [3]
    stock = {"rope": 3}
    assert [told(view) for view in (stock.keys(), stock.values(), stock.items())] == [
        ["rope"],
        [3],
        [["rope", 3]],
    ]


def test_the_labels_of_a_pandas_frame(pd):
    frame = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "sold": [1, 2, 3]})
    assert told(frame[frame.sold > 2]) == [{"index": 2, "city": "Oslo", "sold": 3}]
    assert told(frame.groupby("city").agg({"sold": ["sum", "max"]})) == [
        {"city": "Oslo", "sold.sum": 4, "sold.max": 3},
        {"city": "Rome", "sold.sum": 2, "sold.max": 2},
    ]
    assert told(frame.set_index(frame.city.str.upper()))[0] == {"city_2": "OSLO", "city": "Oslo", "sold": 1}
    assert told(pd.DataFrame([[1, 2, 3, "Oslo"]], columns=["id", "id", "id_2", "city"])) == [JOINED]
    assert told(frame[:0]) == []


def test_the_labels_of_a_pandas_series(pd):
    frame = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "sold": [1, 2, 3]})
    assert told(frame.city.value_counts()) == {"Oslo": 2, "Rome": 1}
    assert told(frame.iloc[1]) == {"city": "Rome", "sold": 2}
    assert told(frame.set_index("city").sold) == frame.to_dict("records")
    assert told(frame.groupby(["city", "sold"]).size())[0] == {"city": "Oslo", "sold": 1, "value": 1}


def test_missing_values_are_null_and_whole_numbers_stay_whole(pd):
    frame = pd.DataFrame(
        {
            "id": [2**60 + 1],
            "price": [float("nan")],
            "sold": pd.array([None], dtype="Int64"),
            "at": pd.to_datetime([None]),
        }
    )
    assert told(frame) == [{"id": 2**60 + 1, "price": None, "sold": None, "at": None}]
    assert told([{"at": pd.NaT, "sold": pd.NA}]) == [{"at": None, "sold": None}]


def test_numpy_values(np):
    assert told([np.int64(3), np.float32(0.5), np.True_, {np.int64(1): np.uint8(2)}]) == [
        3,
        0.5,
        True,
        {"1": 2},
    ]
    assert told(np.arange(2000).reshape(1000, 2))[-1] == [1998, 1999]
    assert told(np.array(["2024-05-01T10:00", "NaT"], "M8[ns]")) == ["2024-05-01T10:00:00", None]
    assert told([np.timedelta64(5 * 10**9, "ns")]) == ["PT5S"]
    assert float(told([np.longdouble(1.5)])[0]) == 1.5


def test_bytes_that_are_not_text():
    assert told([b"\xff"]) == ["/w=="]


def test_a_model_that_holds_numpy_keeps_its_serialisers(np):
    class Card(BaseModel):
        number: str
        uses: Any

        @field_serializer("number", when_used="json")
        def last_digits(self, number):
            return number[-2:]

    assert told(Card(number="123456", uses=np.int64(2))) == {"number": "56", "uses": 2}


def test_rows_of_sqlite():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert told(database.execute(JOIN).fetchall()) == [JOINED]


def test_rows_of_sqlalchemy():
    import sqlalchemy

    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as database:
        assert told(database.exec_driver_sql(JOIN).all()) == [JOINED]
        assert told(database.exec_driver_sql("select 1 as id").mappings().all()) == [{"id": 1}]


async def test_rows_of_asyncpg(postgres_url):  # noqa: F811
    import asyncpg

    database = await asyncpg.connect(postgres_url)
    try:
        assert told(await database.fetch(JOIN)) == [JOINED]
    finally:
        await database.close()


def test_a_django_query_is_not_cut_at_twenty_rows(tmp_path):
    source = """
import sys, django
from django.conf import settings
from django.core.management import call_command
from tests.tools.test_results import told

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django.contrib.contenttypes"])
django.setup()
call_command("migrate", verbosity=0)
from django.contrib.contenttypes.models import ContentType

ContentType.objects.bulk_create(ContentType(app_label="shop", model=f"m{n}") for n in range(70))
query = ContentType.objects.filter(app_label="shop").order_by("id").values("model")
len(query)
print(told(query) == [{"model": f"m{n}"} for n in range(70)])
"""
    with python_process(source, tmp_path / "shop.db") as process:
        assert process.stdout.read() == "True\n"
