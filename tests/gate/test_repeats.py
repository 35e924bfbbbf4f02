"""What counts as the same call, and the less direct ways in which an effect could happen twice."""

import os
import subprocess
import sys

import pytest

from turnbuckle import (
    Grant,
    Policy,
)

GRANTED = Policy(grants=[Grant("payments.refund")])


ASK_ABOUT_SETS = """
import enum, pydantic
from turnbuckle import Agent, tool
from tests.gate.shop import calling

Right = enum.Enum("Right", {name: name for name in "abcdefgh"})

class Share(pydantic.BaseModel):
    people: set[str]

@tool(effects="share")
def share(what: Share, note: str): ...

@tool(effects="share")
def allow(rights: set[Right]): ...

names = list("abcdefgh")
model = calling(("share", {"what": {"people": names}, "note": ""}), ("allow", {"rights": names}))
print(*(call.digest for call in Agent(model, tools=[share, allow]).run_sync("go").pending))
"""


@pytest.mark.slow
def test_a_call_with_sets_in_its_arguments_is_the_same_call_in_another_process(pytestconfig):
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", ASK_ABOUT_SETS],
            env={**os.environ, "PYTHONHASHSEED": seed},
            cwd=pytestconfig.rootpath,
        ).split()
        for seed in "12"
    )
    assert (len(first), first) == (2, second)
