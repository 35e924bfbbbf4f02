"""The output is the class that the model meant, also when another would accept the same JSON."""

import json
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from turnbuckle import Agent, DeferredToolRequests, NativeOutput, UserError
from turnbuckle.testing import Call


class Seat(BaseModel):
    row: int = Field(le=30)


class Failed(BaseModel):
    """No seat was named."""


@dataclass
class Nothing:
    pass


@dataclass
class Cancel:
    order: str


@dataclass
class Refund:
    order: str
    amount: int


class Charge(BaseModel):
    order: str = Field(description="The order's number")
    amount: int


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


def answer(value):
    return Call("final_result", {"response": value})


@pytest.mark.parametrize(
    ("output_type", "wrong", "right", "expected"),
    [
        (Seat | Failed, {"row": 31}, {"row": 3}, Seat(row=3)),
        (Nothing | Cancel | None, {"order": []}, {}, Nothing()),
        (Cancel | Refund, {"order": "A", "amount": "all"}, {"order": "A", "amount": 5}, Refund("A", 5)),
    ],
)
def test_an_invalid_value_goes_back_and_does_not_become_a_smaller_class(
    api, output_type, wrong, right, expected
):
    api.add(answer(wrong), answer(right))
    assert Agent("gpt-4o", output_type=output_type).run_sync("Go.").output == expected
    assert list(wrong)[-1] in api.requests[1].tool_results[0]


def test_so_does_an_invalid_native_output(api):
    api.add(*(json.dumps({"response": {"row": row}}) for row in (31, 3)))
    assert Agent("gpt-4o", output_type=NativeOutput([Seat, Failed])).run_sync("Go.").output == Seat(row=3)


@pytest.mark.parametrize(
    ("output_type", "sent", "expected"),
    [
        (Cancel | Refund, {"order": "A", "amount": None}, Cancel("A")),
        (Seat | Cancel, {"order": "A", "row": "none"}, Cancel("A")),
        (Seat | Failed | list[int], [1], [1]),
        (Cat | Dog, {"kind": "dog"}, Dog(kind="dog")),
    ],
)
def test_a_value_that_names_one_class_is_accepted(api, output_type, sent, expected):
    api.add(answer(sent))
    assert Agent("gpt-4o", output_type=output_type).run_sync("Go.").output == expected


@pytest.mark.parametrize("output_type", [Refund | Charge, [Refund, Charge]])
def test_the_second_of_two_classes_with_the_same_fields_is_chosen_and_restored(api, output_type):
    api.add(Call("final_result_Charge", {"order": "A", "amount": 5}))
    agent = Agent("gpt-4o", output_type=output_type)
    assert agent.run_sync("Go.", session_id="s").output == Charge(order="A", amount=5)
    assert agent.resume_sync("s").output == Charge(order="A", amount=5)


@pytest.mark.parametrize("other", [str, Seat])
def test_deferred_requests_in_a_union_are_refused(other):
    with pytest.raises(UserError, match="result.pending"):
        Agent("test", output_type=other | DeferredToolRequests)
