"""What a tool accepts from a model, and what the model is told about the rest."""

import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.tools import Tool, tool


@dataclass
class Line:
    """One line of an order."""

    sku: str
    unit: Literal["kg", "box"] = "box"


class Order(BaseModel):
    order_id: str
    total: float = 0


@tool
def clear(
    bins: list[str],
    count: int = 1,
    weight: float = 0,
    price: Decimal | None = None,
    lines: list[Line] = (),
    order: Order | None = None,
    note="",
): ...


@pytest.mark.parametrize("args", ["", " \n", None, "null", "{}", {}, '"{}"', '""'])
def test_no_arguments(args):
    def list_bins(): ...

    assert Tool(list_bins).validate(args) == {}


@pytest.mark.parametrize(
    ("args", "name", "value"),
    [
        ('{"bins": [], "count": "3"}', "count", 3),
        ('{"bins": [], "count": 3.0}', "count", 3),
        ('{"bins": [], "price": 19.99}', "price", Decimal("19.99")),
        ('{"bins": [], "note": "[1]"}', "note", "[1]"),
        ('{"bins": ["NaN", "{"]}', "bins", ["NaN", "{"]),
        ('{"bins": "[\\"A1\\"]"}', "bins", ["A1"]),
        (json.dumps(json.dumps({"bins": ["A1"]})), "bins", ["A1"]),
    ],
)
def test_clear_slips_are_accepted(args, name, value):
    assert clear.validate(args)[name] == value


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ('{"bins":["A1","A2"', "cut off"),
        (json.dumps('{"bins":["A1","A2"'), "cut off"),
        ('{"bins": "[\\"A1\\""}', "bins: Invalid JSON"),
        ('{"bins": []}{"bins": []}', "Invalid JSON"),
        ('{"bins": ["\ud800"]}', "Invalid JSON"),
        ("[]", "one JSON object"),
        ("{}", "bins: This argument is required"),
        ('{"bins": null}', "bins: Expected `array`"),
        ('{"bins": [], "cuont": 1}', "cuont: .* Did you mean 'count'"),
        ('{"bins": [1], "count": "x"}', r"bins\[0\]: Expected `str`.*\ncount: Expected `int`"),
        ('{"bins": [], "lines": [{"sku": "a", "unit": "l"}]}', r"lines\[0\].unit: .*'kg', 'box'"),
        ('{"bins": [], "order": {}}', "order.order_id: Field required"),
        ('{"bins": [], "weight": NaN}', "NaN"),
        ('{"bins": [], "weight": 1e999}', "Infinity"),
        ('{"bins": [], "weight": "nan"}', "weight: Send a finite"),
        ('{"bins": [], "weight": "1e999"}', "weight: Send a finite"),
        ('{"bins": [], "price": "s_NaN1"}', "price: Send a finite"),
        ('{"bins": [], "order": {"order_id": "a", "total": "-inf"}}', "order.total: Send a finite"),
        ({"bins": [], "note": [float("inf")]}, r"note\[0\]: Send a finite"),
        pytest.param('{"bins": [], "note": ' + "[" * 200 + "]" * 200 + "}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="deeper"),
    ],
)
def test_bad_arguments_name_the_place_and_the_fix(args, message):
    with pytest.raises(ModelRetry, match=message):
        clear.validate(args)


def test_a_message_stays_short():
    with pytest.raises(ModelRetry) as caught:
        clear.validate({f"{'x' * 500}{i}": 1 for i in range(2000)})
    assert len(caught.value.message) < 3000


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["sku", "order_id"]), inner),
    max_leaves=4,
)


@given(st.sampled_from(list(clear.definition.parameters_json_schema["properties"])), _JSON)
def test_any_value_is_sent_back_or_validates_for_good(name, value):
    try:
        args = clear.validate(json.dumps({"bins": [], name: value}))
    except ModelRetry:
        return
    assert to_plain(clear.validate(to_plain(args))) == to_plain(args)


def test_a_tool_gets_its_own_copy():
    given_args = {"bins": [], "note": {"a": [1]}}
    clear.validate(given_args)["note"]["a"].clear()
    assert given_args["note"] == {"a": [1]}


def test_a_lone_object_parameter_is_flattened():
    @tool(target="sku")
    def add(line: Line):
        return line

    assert list(add.definition.parameters_json_schema["properties"]) == ["sku", "unit"]
    assert add.description == "One line of an order."
    args = add.validate('{"sku": "K1"}')
    assert args == {"line": Line("K1")} == add.validate(args) == add.validate(to_plain(args))
    assert (add.invoke(None, args), add.targets(args)) == (Line("K1"), ("K1",))
    for bad in ({"sku": "K1", "units": "kg"}, {"line": {"sku": "K1", "units": "kg"}}):
        with pytest.raises(ModelRetry, match="units: .* 'unit'"):
            add.validate(bad)


def test_a_flattened_parameter_may_share_a_name_with_its_field():
    @tool
    def find(sku: Line): ...

    args = find.validate({"sku": "K1"})
    assert args == {"sku": Line("K1")} == find.validate(args) == find.validate(to_plain(args))
    with pytest.raises(ModelRetry, match="sku: Expected `str`"):
        find.validate({"sku": 1})


@pytest.mark.filterwarnings("error")
def test_pydantic_fields_as_defaults_and_notes():
    @tool
    def search(
        start: Annotated[str, Field(alias="from", description="Where.")],
        limit: int = Field(5, le=10),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ): ...

    assert search.definition.parameters_json_schema["properties"] == {
        "from": {"type": "string", "description": "Where."},
        "limit": {"type": "integer", "maximum": 10, "default": 5},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    args = search.validate({"from": "a"})
    assert args == {"start": "a", "limit": 5, "tags": []} == search.validate(args)
    with pytest.raises(ModelRetry, match="limit: .* 10"):
        search.validate({"from": "a", "limit": 11})


def test_from_schema():
    properties = {"a": {"type": "integer"}, "b-c": {"type": "string"}}
    schema = {"properties": properties, "required": ["a"], "additionalProperties": False}
    raw = Tool.from_schema(lambda ctx, **kw: (ctx, kw), "raw", "Raw.", schema, takes_ctx=True, target="a")
    assert raw.definition.parameters_json_schema == {"type": "object", **schema}
    assert raw.invoke("ctx", raw.validate('{"a": "3", "b-c": "4"}')) == ("ctx", {"a": 3, "b-c": "4"})
    assert Tool(raw, name="other").validate({"a": 1, "b-c": None}) == {"a": 1}
    for bad, message in [({"a": "x"}, "a: 'x' is not"), ({}, "'a' is a required"), ("[]", "one JSON object")]:
        with pytest.raises(ModelRetry, match=message):
            raw.validate(bad)
    with pytest.raises(UserError, match='"type": "object"'):
        Tool.from_schema(print, "raw", None, {"type": "array"})
