"""The tools whose schemas and argument digests are recorded in released.json, with arguments for each."""

import enum
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID

import msgspec
from pydantic import BaseModel, Field, computed_field

from turnbuckle.tools import Tool


class Speed(enum.Enum):
    """How soon it arrives."""

    SLOW = "slow"
    FAST = "fast"


@dataclass
class Crate:
    title: str
    size: float = 1
    inner: list["Crate"] = field(default_factory=list)


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


class Point(NamedTuple):
    x: int
    y: float


class Bolt(msgspec.Struct, tag="bolt", rename="camel"):
    thread_size: Annotated[int, msgspec.Meta(ge=2)]
    sizes: frozenset[int] = frozenset()


class Van(BaseModel):
    kind: Literal["van"] = "van"
    plate: str = Field(alias="numberPlate")


class Rail(BaseModel):
    kind: Literal["rail"] = "rail"
    line: int


class Invoice(BaseModel):
    """A bill and the one before it."""

    total: Decimal
    due: datetime | None = None
    previous: "Invoice | None" = None

    @computed_field
    def doubled(self) -> Decimal:
        return self.total * 2


def nothing(): ...


def scalars(text: str, count: int, weight: float = 1, urgent: bool = False, note: str | None = None):
    """Take one of each.

    Args:
        text: Any words.
        count: How many.
    """


def formats(
    at: datetime, on: date, by: time, lasts: timedelta, id: UUID, price: Decimal, path: Path, blob: bytes
): ...


def choices(
    speed: Speed, unit: Literal["kg", "box"] = "box", either: int | str = 0, size: float | str = 0
): ...


def containers(tags: set[str], counts: dict[int, float], sizes: tuple[int, ...] = (), extra: Any = None): ...


def pair(to: tuple[float, float], point: Point | None = None): ...


def objects(to: Address, bolts: list[Bolt]): ...


def recursive(crate: Crate): ...


def union(via: Annotated[Van | Rail, Field(discriminator="kind")], copies: int = 1): ...


def model(invoice: Invoice): ...


def constrained(
    start: Annotated[str, Field(alias="from", pattern=r"^[A-Z]\d+$")],
    price: Annotated[Decimal, Field(description="In euros.")] = Decimal(0),
    wait: Annotated[timedelta | None, Field(description="How long.")] = None,
    share: float = Field(0.5, gt=0, le=1),
    limit: int = Field(5, le=10),
): ...


def variadic(first: int, *rest: float, **labels: str): ...


def raw(name, **schema):
    return Tool.from_schema(lambda **arguments: None, name, None, {"type": "object", **schema})


_FORMATS = {
    "at": "2024-05-01T10:00:00.120+02:00",
    "on": "2024-05-01",
    "by": "10:00:00",
    "lasts": "PT90M",
    "id": "00000000-0000-0000-0000-00000000000A",
    "price": "19.90",
    "path": "a//b/",
    "blob": "YQ==",
}
_COUNT = {"type": "integer", "minimum": 1, "default": 1}

CASES = [
    (Tool(nothing), {}),
    (
        Tool(scalars),
        {"text": "é\n", "count": 3},
        {"text": "3", "count": "3", "weight": 2, "urgent": "true", "note": None},
        {"text": "", "count": 3.0, "weight": "1e3", "urgent": 0, "note": "null"},
    ),
    (Tool(formats), _FORMATS, _FORMATS | {"at": 1700000000, "lasts": 90, "price": 19.9}),
    (Tool(choices), {"speed": "fast"}, {"speed": "slow", "unit": None, "either": "3", "size": 3}),
    (Tool(containers), {"tags": ["b", "a"], "counts": {"10": 1, "9": 2.5}, "extra": {"b": [1.0], "a": None}}),
    (Tool(pair), {"to": [1, "2.5"], "point": [1, 2]}),
    (
        Tool(objects),
        {"to": '{"city": "Oslo"}', "bolts": [{"type": "bolt", "threadSize": 2, "sizes": [9, 1]}]},
    ),
    (Tool(recursive), {"title": "a", "inner": [{"title": "b", "size": 2, "inner": None}]}),
    (Tool(union), {"via": {"kind": "van", "numberPlate": "X"}}, {"via": {"kind": "rail", "line": "4"}}),
    (Tool(model), {"total": 10.10, "due": "2024-05-01T10:00:00Z", "previous": {"total": "1.50"}}),
    (Tool(constrained), {"from": "A1"}, {"from": "A1", "price": 5.0, "wait": 90, "share": 1, "limit": True}),
    (Tool(variadic), {"first": 1, "rest": [2, 3.5], "colour": "red"}),
    (
        raw(
            "definitions",
            properties={
                "a": {"$ref": "#/definitions/count", "description": "The first."},
                "b": {"$ref": "#/properties/a"},
                "c": {"type": ["string", "null"], "format": "uri", "title": "C"},
            },
            required=["a"],
            definitions={"count": _COUNT},
        ),
        {"a": "2", "b": None, "c": None},
    ),
    (
        raw(
            "combined",
            properties={
                "both": {"allOf": [{"$ref": "#/$defs/Named"}, {"properties": {"count": _COUNT}}]},
                "one": {"oneOf": [{"const": "all"}, {"type": "array", "items": {"enum": [1, 2]}}]},
            },
            required=["both", "one"],
            **{"$defs": {"Named": {"type": "object", "properties": {"title": {"type": "string"}}}}},
        ),
        {"both": {"title": "a", "count": 2}, "one": [1]},
    ),
    (
        raw(
            "escaped",
            properties={"a": {"$ref": "#/$defs/in~1out"}},
            required=["a"],
            **{"$defs": {"in/out": _COUNT}},
        ),
        {"a": 2},
    ),
    (
        raw("loose", properties={"any": True, "flag": {"enum": [True, None]}, "self": {"$ref": "#"}}),
        {"any": [1.0], "flag": True, "self": {"other": "1"}},
    ),
]
