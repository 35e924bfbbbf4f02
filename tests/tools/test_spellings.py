"""A scalar is read by one rule, whether msgspec or pydantic converts its parameter."""

import enum
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import msgspec
import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, create_model

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelRetry
from turnbuckle.tools import Tool


class Level(enum.Enum):
    LOW = 1


@dataclass
class Line:
    count: int
    urgent: bool


def convert(hint, value):
    def take(value, other: int = 0): ...

    take.__annotations__["value"] = hint
    made = Tool(take)
    args = made.validate(json.dumps({"value": value}))
    assert made.validate(to_plain(args)) == args
    return args["value"]


def each_way(hint):
    """Functions that convert a value: as a plain type, with a `Field`, and inside a pydantic model."""
    model = create_model("Holder", inner=(hint, ...), path=(Path, Path()))
    return [
        lambda value: convert(hint, value),
        lambda value: convert(Annotated[hint, Field(description="Anything.")], value),
        lambda value: convert(list[model], [{"inner": value}])[0].inner,
    ]


@pytest.mark.parametrize(
    ("hint", "spellings", "value"),
    [
        (int, [True, "+1", " 1 ", "01", "1e0", "1.0", 1.0], 1),
        (float, [".5", " 0.5", "5e-1"], 0.5),
        (bool, ["yes", "on", "TRUE", 1, 1.0], True),
        (int | None, ["null"], None),
        (Decimal | None, ["null"], None),
        (list[str] | None, ["null"], None),
        (str | None, ["null"], "null"),
        (int | str, ["1e3"], "1e3"),
        (int | float, [True, "+1"], 1),
        (Level, ["1", True, 1.0], Level.LOW),
        (Literal[1, 2], ["1", True], 1),
        (UUID, [f"urn:uuid:{UUID(int=10)}"], UUID(int=10)),
        (date, ["2023-11-14T00:00:00", 1699920000], date(2023, 11, 14)),
        (datetime, ["2023-11-14T22:13:20Z", 1700000000000, "1.7e9"], datetime.fromtimestamp(1.7e9, UTC)),
        (time, ["10:00"], time(10)),
        (timedelta, ["5400", "pt90m", "01:30:00"], timedelta(minutes=90)),
        (tuple[str, int, bool], [["1e3", "1e3", "yes"]], ("1e3", 1000, True)),
        (dict[str, list[int]], [{"a": ["1e3", True]}], {"a": [1000, 1]}),
        (Line, [{"count": "1e3", "urgent": "off"}], Line(1000, False)),
    ],
)
def test_what_either_library_reads_is_read_each_way(hint, spellings, value):
    for way in each_way(hint):
        for found in map(way, spellings):
            assert found == value
            assert type(found) is type(value)


@pytest.mark.parametrize(
    ("hint", "spellings"),
    [
        (int, [1.5, "1.5", "yes", "null", "", "1,000", "1e999"]),
        (float, [" nan", "1_0e999", "+inf", "1,5"]),
        (float | None, [" nan", "+1e999"]),
        (bool, [2, "maybe"]),
        (str, [1, True]),
        (Decimal, [True]),
        (Literal[1, 2], ["3", False]),
        (date, ["2024-05-01T10:00:00", "01/05/2024"]),
        (Annotated[int, msgspec.Meta(ge=2, le=10)], [True, "1e3"]),
    ],
)
def test_what_neither_reads_is_refused_each_way(hint, spellings):
    ways = each_way(hint)
    for way in ways[:2] if hasattr(hint, "__metadata__") else ways:  # A pydantic model ignores `Meta`.
        for spelling in spellings:
            with pytest.raises(ModelRetry):
                way(spelling)


def test_a_struct_follows_the_rule():
    class Bolt(msgspec.Struct, rename="camel"):
        thread_size: int

    assert convert(Bolt, {"threadSize": "+8"}) == Bolt(8)


def test_strict_types_stay_strict():
    class Exact(BaseModel):
        model_config = ConfigDict(strict=True)
        wait: timedelta

    for hint, value in [(StrictInt, "1e3"), (StrictInt | None, True), (Exact, {"wait": "90"})]:
        with pytest.raises(ModelRetry):
            convert(hint, value)


def test_a_validator_gets_the_spelling_that_was_sent():
    def with_dots(value):
        if "e" in str(value):
            raise ValueError("Write the number out.")
        return str(value).replace(".", "")

    hint = tuple[Annotated[int, BeforeValidator(with_dots)], int]
    assert convert(hint, ["1.000", "1e3"]) == (1000, 1000)
    with pytest.raises(ModelRetry, match="Write the number out"):
        convert(hint, ["1e3", "1e3"])
