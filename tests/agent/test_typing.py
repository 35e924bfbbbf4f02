"""What a type checker makes of an agent."""

import re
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


@pytest.fixture(autouse=True)
def _one_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MYPY_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "mypy"))


@pytest.mark.slow
def test_the_output_has_the_type_that_was_asked_for(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


MISTAKES = """
from dataclasses import dataclass
from typing import assert_type

from turnbuckle import Agent, Capability, FunctionToolset, Policy, RunContext

@dataclass
class Customer:
    name: str

class Member(Customer): ...

agent = Agent("test", deps_type=Customer, output_type=int)
ann = Customer("Ann")

assert_type(agent.run_sync("Hello", deps=ann).output, int)
assert_type(agent.chat("Hello", deps=Member("Bo")), int)
Agent("test").run_sync("Hello")
Agent("test").run_sync("Hello", deps=3)
Agent[object, str]("test").run_sync("Hello")
Agent[Customer | None, str]("test").run_sync("Hello")
agent.run_sync("Hello")  # wrong
agent.run_sync("Hello", deps="Ann")  # wrong
agent.run_sync("Hello", deps=None)  # wrong
agent.run_stream("Hello", deps=3)  # wrong
agent.run_stream_sync("Hello")  # wrong
agent.resume_sync("ticket-1")  # wrong
agent.chat("Hello")  # wrong
agent.polcy = Policy()  # wrong

async def main() -> None:
    await agent.run("Hello")  # wrong
    async with agent, agent.iter("Hello", deps=ann) as run:
        async for node in run:
            if Agent.is_model_request_node(node):
                print(node.request)

@agent.tool
def greet(ctx: RunContext[Customer], times: int) -> str:
    return ctx.deps.name * times

@agent.tool(retries=2)
async def anything(ctx: RunContext[object]) -> None: ...

@agent.instructions
def plain() -> str:
    return "Be kind."

def other(ctx: RunContext[int]) -> str:
    return str(ctx.deps)

assert_type(greet(RunContext(deps=ann), times=2), str)
agent.tool(other)  # wrong
agent.tool(retries=2)(other)  # wrong
agent.tool(plain)  # wrong
agent.instructions(other)  # wrong
FunctionToolset[Customer]().tool(other)  # wrong
Capability[Customer]().tool(other)  # wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]],
    ids=["mypy", "pyright"],
)
def test_a_checker_finds_wrong_deps_and_contexts_and_nothing_else(checker, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # It would look for a newer version.
    (tmp_path / "user.py").write_text(MISTAKES)
    command = [sys.executable, "-m", *checker, "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    found = {int(line) for line in re.findall(r"user\.py:(\d+):.* error:", done.stdout)}
    wrong = {number for number, line in enumerate(MISTAKES.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout + done.stderr
