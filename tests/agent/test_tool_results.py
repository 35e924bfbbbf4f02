"""Values that tools really return, and that JSON has no form for."""

import json
from collections import Counter, namedtuple

import pytest

from turnbuckle import Agent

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
