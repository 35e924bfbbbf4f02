"""Values that tools really return, and that JSON has no form for."""

import json
from collections import Counter, namedtuple

import pytest

from turnbuckle import Agent, ToolReturn, UserError, tool

Shelf = namedtuple("Shelf", "aisle level")


@pytest.mark.parametrize(
    ("value", "sent"),
    [
        (Counter([("north", 1), ("north", 1)]), {'["north",1]': 2}),
        ({"stock": {Shelf("a", 2): [Shelf("b", 3)]}}, {"stock": {'["a",2]': [["b", 3]]}}),
    ],
)
def test_a_tuple_as_a_key_becomes_text(value, sent):
    def count():
        return value

    assert json.loads(Agent("test", tools=[count]).start("Count.")) == {"count": sent}


def test_a_lazy_result_is_refused_and_not_sent_as_its_repr(tmp_path):
    def reports():
        return tmp_path.glob("*.csv")

    with pytest.raises(UserError, match=r"'reports' returned a lazy \w+\. Return a list"):
        Agent("test", tools=[reports]).start("Which are there?")


async def rows():
    yield "row"


@pytest.mark.parametrize("make", [rows, lambda: map(str, [1]), lambda: ToolReturn(row for row in "ab")])
@pytest.mark.parametrize("is_async", [False, True])
def test_every_kind_of_tool_has_its_lazy_result_refused(make, is_async):
    async def later():
        return make()

    reports = tool(name="reports")(later if is_async else lambda: make())
    with pytest.raises(UserError, match=r"'reports' returned a lazy \w+\. Return a list"):
        Agent("test", tools=[reports]).start("Which are there?")
