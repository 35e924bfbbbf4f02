"""What a type checker makes of an agent."""

import subprocess
import sys

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type

from turnbuckle import Agent, NativeOutput, RunContext

@dataclass
class Parcel:
    grams: int

def weigh(grams: int) -> Parcel:
    return Parcel(grams)

assert_type(Agent("test").start("Hello"), str)
assert_type(Agent("test", output_type=Parcel).run_sync("Hello").output, Parcel)
assert_type(Agent("test", name="scales", output_type=list[Parcel], deps_type=int), Agent[int, list[Parcel]])
assert_type(Agent("test", output_type=weigh).start("Hello"), Parcel)
assert_type(Agent("test", output_type=[Parcel, str], deps_type=int), Agent[int, Any])
assert_type(Agent("test", output_type=NativeOutput(Parcel)), Agent[Any, Any])
agent: Agent[int, Parcel | None] = Agent("test", output_type=Parcel | None)

@agent.instructions
def limit(ctx: RunContext[int]) -> str:
    return f"At most {ctx.deps} g."

limit(3)  # type: ignore[arg-type]
Agent("test", retries="two")  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_the_output_has_the_type_that_was_asked_for(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
