"""Capabilities in specs, and the JSON Schema that describes them."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from jsonschema import Draft7Validator

from turnbuckle import Agent, AgentSpec, capabilities
from turnbuckle.capabilities import AbstractCapability
from turnbuckle.exceptions import SpecError, UserError
from turnbuckle.runtime import default_context_builder


@dataclass
class Window:
    seconds: float
    then: "Window | None" = None


@dataclass
class RateLimit(AbstractCapability[Any]):
    rpm: int = 60
    mode: Literal["wait", "fail"] = "wait"
    log: Path | str | None = None
    label: str | bool = False
    exempt: tuple[str, ...] = ()
    window: Window | None = field(default=None)


class Greeter(AbstractCapability[Any]):
    def __init__(self, greet):
        self.greet = greet

    @classmethod
    def get_serialization_name(cls):
        return "greeter"

    @classmethod
    def from_spec(cls, name: str, *, loud: bool = False):
        return cls(lambda: name.upper() if loud else name)


def one(entry):
    agent = Agent.from_spec(
        AgentSpec(model="test", capabilities=[entry]), custom_capability_types=[RateLimit, Greeter]
    )
    return agent.capabilities[0]


@pytest.mark.parametrize(
    ("entry", "rpm"),
    [
        ("RateLimit", 60),
        ({"RateLimit": None}, 60),
        ({"RateLimit": "30"}, 30),
        ({"RateLimit": {"rpm": 30}}, 30),
    ],
)
def test_the_entry_forms(entry, rpm):
    assert one(entry) == RateLimit(rpm)


def test_values_become_the_declared_types(load, tmp_path):
    agent = load(
        "capabilities: [RateLimit: {mode: FAIL, log: a/b.log, exempt: 7, window: {seconds: '2'}, id: limit}]",
        custom_capability_types=[RateLimit],
    )
    assert agent.capabilities == [
        RateLimit(60, "fail", tmp_path / "a/b.log", False, ("7",), Window(2), id="limit")
    ]


@pytest.mark.parametrize(("written", "read"), [("yes", True), ("Off", False), ("yesterday", "yesterday")])
def test_where_text_or_a_boolean_will_do(written, read):
    assert one({"RateLimit": {"label": written}}).label == read


def test_a_class_may_choose_its_name_and_its_arguments():
    assert one({"greeter": "Ada"}).greet() == "Ada"
    assert one({"greeter": {"name": "Ada", "loud": "yes"}}).greet() == "ADA"
    with pytest.raises(SpecError, match="'name' is missing"):
        one("greeter")
    with pytest.raises(SpecError, match="Did you mean 'greeter'"):
        one("Greeter")


@pytest.mark.parametrize("types", [[dict], [RateLimit()], [capabilities.Hooks]])
def test_custom_types_are_checked(types):
    with pytest.raises(UserError, match="subclasses of|no serialization name"):
        Agent.from_spec({}, custom_capability_types=types)


def test_capabilities_nest_and_take_tools_and_python_objects(load):
    agent = load("""
        model: test
        capabilities:
          - tools.py:hooks
          - PrefixTools:
              prefix: shop
              capability:
                Capability: {instructions: Be brief., tools: [tools.py:look_up]}
    """)
    assert isinstance(agent.capabilities[0], capabilities.Hooks)
    assert default_context_builder.build_context(agent, "hi").transcript.system_prompt == "Be brief."
    assert agent.run_sync("hi").output == '{"shop_look_up":"shipped"}'


@pytest.fixture(scope="module")
def validator():
    schema = AgentSpec.json_schema([RateLimit, Greeter])
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "valid"),
    [
        ({"$schema": "schema.json", "x-mine": 1, "model": "test", "retries": "${TRIES:-2}"}, True),
        (
            {"capabilities": ["RateLimit", {"greeter": "Ada"}, {"RateLimit": {"window": {"seconds": 1}}}]},
            True,
        ),
        ({"capabilities": [{"PrefixTools": {"prefix": "a", "capability": "RateLimit"}}]}, True),
        ({"handoffs": [{"name": "a"}, {"agent": {"name": "b"}, "max_depth": 2}]}, True),
        ({"runtime": ["tool_loop"], "policy": {"deny": "shell.*", "grants": [{"effect": "a"}]}}, True),
        ({"modle": "test"}, False),
        ({"capabilities": ["greeter"]}, False),
        ({"capabilities": [{"RateLimit": {"rpm": "fast"}}]}, False),
        ({"handoffs": [{"nmae": "a"}]}, False),
        ({"tools": ["refund"]}, False),
        ({"policy": {"grants": [{"targets": ["a"]}]}}, False),
    ],
)
def test_the_schema_agrees_with_the_loader(validator, spec, valid):
    assert validator.is_valid(spec) == valid
    try:
        Agent.from_spec(spec, custom_capability_types=[RateLimit, Greeter])
    except SpecError:
        assert not valid
    else:
        assert valid


PLUGIN = """
from dataclasses import dataclass
from turnbuckle.capabilities import AbstractCapability

@dataclass
class Shout(AbstractCapability):
    times: int = 1

    async def after_run(self, ctx, *, result):
        result.output = result.output.upper() + "!" * self.times
        return result
"""
USE = """
import sys
from turnbuckle import Agent, AgentSpec
Agent.from_spec({"model": "test", "capabilities": ["Capability"]})
print("Shout" in str(AgentSpec.json_schema()), "shout" in sys.modules)
print(Agent.from_file(sys.argv[1]).run_sync("hi").output)
"""


@pytest.mark.slow
def test_a_capability_in_its_own_wheel_is_imported_only_when_named(write, tmp_path):
    if not shutil.which("uv"):
        pytest.skip("uv is not on PATH")
    wheel, info = tmp_path / "shout-1.0-py3-none-any.whl", "shout-1.0.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("shout.py", PLUGIN)
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: shout\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", "[turnbuckle.capabilities]\nShout = shout:Shout\n")
        archive.writestr(f"{info}/RECORD", "")
    site = tmp_path / "site"
    install = [
        "uv",
        "pip",
        "install",
        "--offline",
        "--no-index",
        "--python",
        sys.executable,
        "--target",
        site,
    ]
    subprocess.run([*install, wheel], check=True)
    spec = write("model: test\ncapabilities:\n  - Shout: {times: 2}")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", USE, spec], env=environment, text=True)
    assert printed == "True False\nSUCCESS (NO TOOL CALLS)!!\n"
