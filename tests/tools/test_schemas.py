"""The schema that a type gets, and the values that come back through it."""

import enum
import json
import socket
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID

import annotated_types
import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.schema.example import example
from turnbuckle.tools import Tool
from turnbuckle.tools._schema import json_schema_type, type_schema, wrapped

T = TypeVar("T")
Sku = NewType("Sku", str)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Crate:
    title: str
    inner: list["Crate"] = field(default_factory=list)


@dataclass
class Cat:
    lives: int


@dataclass
class Dog:
    breed: str


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Stock:
    count: Annotated[int, Field(gt=0)]
    shelf: int = Field(1, le=5)


class Address(TypedDict):
    city: str
    floor: "NotRequired[int]"


class Route(TypedDict):
    stops: "list[Route]"
    by: "Van"


class Point(NamedTuple):
    x: int
    y: int


class Bolt(msgspec.Struct, tag="bolt", rename="camel"):
    thread_size: Annotated[int, msgspec.Meta(ge=2)]


class Van(BaseModel):
    kind: Literal["van"] = "van"
    plate: str


class Rail(BaseModel):
    kind: Literal["rail"] = "rail"
    line: int


class Chain(BaseModel):
    next: "Chain | None"


class Visit(BaseModel, strict=True):
    on: date


Carrier = Annotated[Van | Rail, Field(discriminator="kind")]

# type, JSON that fits, the value it becomes, JSON that does not fit
CASES = [
    (int, 3, 3, 3.5),
    (float, 2, 2.0, "two"),
    (bool, True, True, "maybe"),
    (str, "3", "3", 3),
    (Sku, "K1", "K1", None),
    (str | None, "null", "null", 1),
    (float | str, "nan", "nan", []),
    (bytes, "YQ==", b"a", 1),
    (Speed, "fast", Speed.FAST, "warp"),
    (Literal["b", "a"], "a", "a", "c"),
    (Literal[True], True, True, False),
    (Path, "a/b", Path("a/b"), 1),
    (Path | None, "a", Path("a"), 1),
    (list[Path], ["a"], [Path("a")], "a"),
    (datetime, "2024-05-01T10:00:00Z", datetime(2024, 5, 1, 10, tzinfo=UTC), "yesterday"),
    (date, "2024-05-01", date(2024, 5, 1), "2024-13-01"),
    (time, "10:00:00", time(10), "25:00:00"),
    (timedelta, "PT90S", timedelta(seconds=90), "soon"),
    (Decimal, "19.99", Decimal("19.99"), "NaN"),
    (UUID, str(UUID(int=5)), UUID(int=5), "5"),
    (tuple[int, str], [1, "a"], (1, "a"), [1]),
    (tuple[int, ...], [1, 2], (1, 2), ["a"]),
    (Iterable[int], [1], [1], ["a"]),
    (Annotated[float, Field(gt=0)], 1, 1.0, 10**400),
    (set[int], [1, 2], {1, 2}, ["a"]),
    (dict[int, Speed], {"1": "slow"}, {1: Speed.SLOW}, {"a": "slow"}),
    (Point, [1, 2], Point(1, 2), [1]),
    (Address, {"city": "Oslo"}, {"city": "Oslo"}, {"floor": 1}),
    (Address | Cat, {"lives": 9}, Cat(9), {}),
    (Route, {"stops": [], "by": {"plate": "X"}}, {"stops": [], "by": Van(plate="X")}, {"stops": []}),
    (
        Crate,
        {"title": "a", "inner": [{"title": "b"}]},
        Crate("a", [Crate("b")]),
        {"title": "a", "inner": [{}]},
    ),
    (Cat | Dog, {"breed": "pug"}, Dog("pug"), {"wings": 2}),
    (Box[int], {"item": 1}, Box(1), {"item": "a"}),
    (Stock, {"count": 1}, Stock(1, 1), {"count": 0}),
    (list[Stock], [], [], [{"count": 1, "shelf": 6}]),
    (Bolt, {"type": "bolt", "threadSize": 2}, Bolt(2), {"type": "bolt", "threadSize": 1}),
    (Carrier, {"kind": "rail", "line": 4}, Rail(line=4), {"kind": "ship"}),
    (Chain, {"next": {"next": None}}, Chain(next=Chain(next=None)), {"next": 1}),
    (Visit, {"on": "2024-05-01"}, Visit(on=date(2024, 5, 1)), {"on": 1}),
    (pydantic.StrictInt, 3, 3, "3"),
    (list[Annotated[int, annotated_types.Gt(5)]], [6], [6], [5]),
    (Annotated[int, msgspec.Meta(le=3)] | Van, 3, 3, 4),
    (Annotated[float, Field(gt=0, lt=1)], 0.5, 0.5, 1),
    (Annotated[int, Field(lt=-3, multiple_of=7)], -7, -7, 7),
    (Annotated[str, Field(pattern=r"^(AB|C)-\d{3}[a-z]?$")], "C-123", "C-123", "C-1"),
    (Annotated[set[str], Field(min_length=2)], ["a", "b"], {"a", "b"}, ["a"]),
]


@pytest.mark.parametrize(
    ("tp", "good", "value", "bad"),
    CASES,
    ids=lambda each: str(sorted(each) if isinstance(each, set) else each)[:30],
)
def test_types_as_outputs_and_as_arguments(tp, good, value, bad):
    def function(x, other=0): ...

    function.__annotations__["x"] = tp
    tool, alone = Tool(function), type_schema(tp)
    ways = [
        (alone.json_schema, alone.validate_json, lambda x: x, value),
        (wrapped(alone).json_schema, wrapped(alone).validate_json, lambda x: {"response": x}, value),
        (tool.definition.parameters_json_schema, tool.validate, lambda x: {"x": x}, {"x": value, "other": 0}),
    ]
    for schema, validate, wrap, expected in ways:
        jsonschema.validate(wrap(good), schema)
        assert validate(json.dumps(wrap(good))) == expected
        with pytest.raises(ModelRetry):
            validate(json.dumps(wrap(bad)))
    for seed in range(4):
        made = example(tool.definition.parameters_json_schema, seed)
        jsonschema.validate(made, tool.definition.parameters_json_schema)
        args = tool.validate(made)
        assert tool.validate(args) == args == tool.validate(to_plain(args))


def test_a_plain_schema_is_flat_ordered_and_without_titles():
    def ship(to: Address, speed: Speed = Speed.SLOW, at: datetime | None = None, note="hi"): ...

    assert Tool(ship).definition.parameters_json_schema == {
        "type": "object",
        "properties": {
            "to": {
                "type": "object",
                "properties": {"city": {"type": "string"}, "floor": {"type": "integer"}},
                "required": ["city"],
            },
            "speed": {"type": "string", "enum": ["slow", "fast"], "default": "slow"},
            "at": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}], "default": None},
            "note": {"default": "hi"},
        },
        "required": ["to"],
        "additionalProperties": False,
    }


def test_a_recursive_type_keeps_its_definition_and_a_field_named_title():
    def pack(root: Crate): ...

    schema = Tool(pack).definition.parameters_json_schema
    assert schema["properties"]["title"] == {"type": "string"}
    assert schema["properties"]["inner"]["items"] == {"$ref": "#/$defs/Crate"}
    assert list(schema["$defs"]) == ["Crate"]


def test_a_discriminated_union_is_any_of_and_null_restores_a_default():
    def send(via: Carrier, copies: int = 1): ...

    tool = Tool(send)
    via = tool.definition.parameters_json_schema["properties"]["via"]
    assert list(via) == ["anyOf"]
    assert [member["required"] for member in via["anyOf"]] == [["kind", "plate"], ["kind", "line"]]
    assert "title" not in json.dumps(via)
    args = tool.validate({"via": {"kind": "van", "plate": "X"}, "copies": None})
    assert args == {"via": Van(plate="X"), "copies": 1}
    assert type_schema(list[Crate]).validate_json('[{"title": "a", "inner": null}]') == [Crate("a")]


def test_an_open_dict_stays_open():
    def tag(labels: dict[str, str]): ...

    labels = Tool(tag).definition.parameters_json_schema["properties"]["labels"]
    assert labels == {"type": "object", "additionalProperties": {"type": "string"}}


def test_recursive_types_of_one_name_stay_apart():
    other = pydantic.create_model("Crate", size=(int, ...), inner=("list[Crate]", []))

    def swap(a: Crate, b: other): ...

    schema = Tool(swap).definition.parameters_json_schema
    a, b = {"title": "a", "inner": [{"title": "b"}]}, {"size": 1, "inner": [{"size": 2}]}
    jsonschema.validate({"a": a, "b": b}, schema)


def test_shared_types_do_not_multiply_when_inlined():
    tp = int
    for level in range(30):
        tp = make_dataclass(f"Level{level}", [("left", tp), ("right", tp)])
    assert len(json.dumps(type_schema(tp).json_schema)) < 30_000


def test_schemas_are_remembered_but_keep_their_order():
    assert type_schema(list[Cat]) is type_schema(list[Cat])
    assert type_schema(Literal["x", "y"]).json_schema["enum"] == ["x", "y"]
    assert type_schema(Literal["y", "x"]).json_schema["enum"] == ["y", "x"]
    assert type_schema(Any).validate_json("[1]") == [1]


def test_a_raw_schema_keeps_its_references_when_wrapped():
    raw = {"type": "array", "items": {"anyOf": [{"$ref": "#/definitions/n"}, {"$ref": "#"}]}}
    outer = wrapped(json_schema_type(raw | {"definitions": {"n": {"type": "integer"}}}), "tree")
    jsonschema.validate({"tree": [1, [2]]}, outer.json_schema)
    assert outer.validate_python({"tree": [1, ["2"]]}) == [1, [2]]
    with pytest.raises(ModelRetry, match=r"tree\[0\]"):
        outer.validate_python({"tree": ["x"]})
    with pytest.raises(ModelRetry, match="only key is 'tree'"):
        outer.validate_python([1])


@pytest.mark.parametrize(
    "schema", [{"type": "text"}, {"required": "a"}, {"$ref": "#/$defs/gone"}, [], {"$schema": 1}]
)
def test_a_bad_raw_schema_is_refused(schema):
    with pytest.raises(UserError, match="JSON Schema"):
        json_schema_type(schema)


def test_a_remote_reference_is_refused_and_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(UserError, match="Nothing is fetched"):
            json_schema_type({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"})
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.slow
def test_plain_tools_load_neither_pydantic_nor_jsonschema():
    program = """
import dataclasses, datetime, pathlib, sys
from turnbuckle.tools import tool
Item = dataclasses.make_dataclass("Item", [("on", datetime.date)])
@tool
def save(path: pathlib.Path, items: list[Item] | None = None): ...
save.validate('{"path": "a", "items": [{"on": "2024-01-01"}]}')
print({"pydantic", "jsonschema"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
