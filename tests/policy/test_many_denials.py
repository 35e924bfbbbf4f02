"""A long list of denials is narrowed before it is tested, and that must never let a call through."""

from hypothesis import given, settings
from hypothesis import strategies as st

from turnbuckle.policy import Action, Deny, Grant, Policy, matrix_for

NATIVE = matrix_for("native")
TEXTS = ["EUR", "eur ", "%45UR", "ＥUR", "USD", "a/../b", "5", ""]
TEXTS += ["x@a.example", "y@b.example, X+1@A.example", "y@b.example", "a list @ home", "x@xn--4ca.example"]

tests = st.sampled_from(
    [
        {"min": 5},
        {"max": 4.5},
        {"min": 5, "max": 6, "not_in": [6]},
        {"in": ["EUR"]},
        {"in": ["usd", "5"]},
        {"in": ["EUR", 5]},
        {"in": [True]},
        {"in": ["x@a.example"]},
        {"not_in": ["EUR"]},
        {"matches": "EU*"},
        {"matches": ["%45*", "a/?./b"]},
        {"matches": "*D"},
        {"matches": "[DE]U*"},
        {"matches": "*@a.example"},
        {"matches": "*@ä.example"},
        {"from_user": False},
    ]
)
scalars = st.sampled_from([*TEXTS, 4, 5, 6, 7.5, float("nan"), True, None])
values = scalars | st.lists(scalars, max_size=2)
# These five never fit the call below, and make the list long enough to be narrowed.
PADDING = [Deny("pay", when={"other": {"min": number}}) for number in range(1, 6)]


@settings(max_examples=400)
@given(st.dictionaries(st.sampled_from("ab"), tests, min_size=1), values, values)
def test_a_denial_among_many_decides_as_it_does_alone(when, a, b):
    action = Action(
        tool_name="pay", effects=("pay",), args={"a": a, "b": b, "other": 0}, prompts=["EUR"].copy
    )
    denial = Deny("pay", when=when)
    alone, among_many = (Policy([Grant("pay")], deny) for deny in ([denial], [*PADDING, denial]))
    assert among_many.decide(action, NATIVE) == alone.decide(action, NATIVE)
