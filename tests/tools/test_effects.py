"""A malformed effect would match a broad grant and miss a denial, so it is refused wherever it is given."""

import pytest

from turnbuckle import Agent
from turnbuckle.agent import load_agent
from turnbuckle.exceptions import SpecError, UserError
from turnbuckle.policy import (
    Action,
    Budget,
    Deny,
    Grant,
    Policy,
    Review,
    RunnerCapability,
    matrix_for,
)
from turnbuckle.tools import Tool, tool
from turnbuckle.toolsets import FunctionToolset


def save() -> str:
    return "saved"


TAKE_NAMES = {
    "Tool": lambda effect: Tool(save, effects=effect),
    "in a list": lambda effect: tool(effects=["file.read", effect])(save),
    "replace": lambda effect: Tool(save).replace(effects=effect),
    "from_schema": lambda effect: Tool.from_schema(save, "save", None, {}, effects=effect),
    "agent": lambda effect: Agent("test").tool_plain(effects=effect)(save),
    "toolset": lambda effect: FunctionToolset().tool_plain(effects=effect)(save),
    "matrix": lambda effect: RunnerCapability(effect, "unsupported"),
    "another's tool": lambda effect: Policy.from_dict({"tools": {"save": {"effects": effect}}}),
}
TAKE_PATTERNS = {
    "Grant": Grant,
    "Deny": Deny,
    "Review": lambda effect: Review(effect, roles=["lead"]),
    "Budget": lambda effect: Budget(effect, limit=1),
    "deny": lambda effect: Policy(deny=[effect]),
    "distrust": lambda effect: Policy(untrusted="ask", distrust=[effect]),
}
EVERYWHERE = TAKE_NAMES | TAKE_PATTERNS
MALFORMED = [
    *(f"file.read{between}file.write" for between in (", ", "||", *", \n\t;|，、")),
    *(f"file.write{after}" for after in (" ", "\n", "\N{NO-BREAK SPACE}", "\N{ZERO WIDTH SPACE}")),
    "file.[write",
]
PATTERNS = ["file.*", "file.writ?", "file.[rw]rite", "*"]


@pytest.mark.parametrize("make", EVERYWHERE.values(), ids=EVERYWHERE)
def test_a_malformed_effect_is_refused(make):
    for effect in MALFORMED:
        with pytest.raises(UserError, match="not one effect name|never closed"):
            make(effect)
    for effect in ("file.write", "pay", "crm:deals/close-now", "支付.退款", "a|b"):
        make(effect)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_only_a_rule_takes_a_pattern(pattern):
    for make in TAKE_PATTERNS.values():
        make(pattern)
    for make in TAKE_NAMES.values():
        with pytest.raises(UserError, match="is a pattern"):
            make(pattern)


def test_a_spec_names_the_line(tmp_path):
    (tmp_path / "saving.py").write_text("def save(): ...")
    spec = tmp_path / "agent.yaml"
    spec.write_text("model: test\ntools:\n- function: saving.py:save\n  effects: ['file.read, file.write']")
    with pytest.raises(SpecError, match=r"(?s)agent.yaml.*\b[34]\b.*not one effect name"):
        load_agent(spec)


def test_an_action_made_by_hand_cannot_slip_past_a_denial():
    policy = Policy([Grant("*")], deny=["file.write"])

    def verdict(effects):
        return policy.decide(Action(tool_name="save", effects=effects), matrix_for("native")).verdict

    assert verdict(("file.read",)) == "allow"
    assert verdict("file.write") == "deny"
    assert {verdict((effect,)) for effect in (*MALFORMED, *PATTERNS)} == {"deny"}
