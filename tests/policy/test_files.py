import dataclasses
import json
import pickle
import subprocess
import sys
from decimal import Decimal
from textwrap import dedent, indent

import jsonschema
import pytest
from ruamel.yaml import YAML

from turnbuckle import Agent, AgentSpec
from turnbuckle.exceptions import SpecError, TurnbuckleWarning, UserError
from turnbuckle.policy import Action, Budget, Deny, Grant, Policy, Review, ToolTerms, matrix_for

RULES = """\
grants:
  - {effect: pay, when: {amount: {min: 0, max: 49.99}, to: {from_user: yes}}, after_untrusted: true}
reviews:
  - {effect: pay, when: {amount: {max: 1000}}, roles: lead}
  - {effect: pay, roles: [lead, finance], approvers: "2"}
budgets:
  - {effect: pay, sum: amount, limit: 5000, per: tenant, period: Day, timezone: UTC, over: ask, id: daily}
deny:
  - shell.*
  - {effect: pay, when: {country: {not_in: [NO, 007]}}, reason: Ask finance.}
untrusted: ask
distrust: file.read
mode: observe
"""
EXPECTED = Policy(
    grants=[
        Grant(
            "pay", when={"amount": {"min": 0, "max": 49.99}, "to": {"from_user": True}}, after_untrusted=True
        )
    ],
    reviews=[
        Review("pay", when={"amount": {"max": 1000}}, roles=["lead"]),
        Review("pay", roles=["lead", "finance"], approvers=2),
    ],
    budgets=[Budget("pay", sum="amount", limit=5000, per="tenant", period="day", over="ask", id="daily")],
    deny=["shell.*", Deny("pay", when={"country": {"not_in": ["NO", "007"]}}, reason="Ask finance.")],
    untrusted="ask",
    distrust=["file.read"],
    mode="observe",
)


@pytest.fixture
def load(tmp_path):
    def load(text, name="policy.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return Policy.from_file(tmp_path / name)

    return load


def test_a_file_and_a_spec_take_the_same_keys(load, tmp_path):
    assert load(RULES) == EXPECTED
    assert load(json.dumps(EXPECTED.to_dict(), indent="\t"), "policy.json") == EXPECTED
    (tmp_path / "agent.yaml").write_text(f"model: test\npolicy:\n{indent(RULES, '  ')}")
    assert Agent.from_file(tmp_path / "agent.yaml").policy == EXPECTED
    jsonschema.validate({"policy": EXPECTED.to_dict()}, AgentSpec.json_schema())


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + RULES.replace("\n", "\r\n").encode(),
        RULES.encode("utf-16"),
        f"---\n# Refunds\nx-note: mine\n{RULES}\n\n...\n".encode(),
        RULES.replace("shell.*", "\u201cshell.*\u201d").encode(),
    ],
)
def test_a_file_as_people_save_it(load, saved):
    assert load(saved) == EXPECTED


def test_numbers_are_exact_and_variables_are_filled_in(load, monkeypatch):
    monkeypatch.setenv("MOST", "0.3")
    policy = load("""
        grants: [{effect: pay, when: {amount: {max: '${MOST}'}}}]
        budgets: [{effect: pay, sum: amount, limit: 1234567890.123456789012}]
    """)
    assert policy.grants[0].when == {"amount": {"max": 0.3}}
    assert policy.budgets[0].limit == Decimal("1234567890.123456789012")


def test_paths_start_at_the_file(load, tmp_path):
    (grant,) = load("grants: [{effect: file.write, targets: out/**}]").grants
    assert grant.obstacle([f"{tmp_path}/out/a"]) is None
    assert grant.obstacle(["out/a"])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("grant: []", 2, "Did you mean 'grants'?"),
        ("policy:\n  grants: []", 2, "at the top level"),
        ("receipt_key: x", 2, "TURNBUCKLE_RECEIPT_KEY"),
        ("strict: true", 2, "already on line 1"),
        ("grants:\n  - effect: a\n    when:\n      amount:\n        most: 5", 6, "Unknown key"),
        ("grants:\n  - effect: a\n    when:\n      amount:\n        max: 1,000", 6, "must be a number"),
        ("grants:\n  - effect: a\n    when:\n      amount:\n        max: 1.000", 6, "1000 in some countries"),
        ("grants:\n  - effect: a\n    when:\n      amount: {max: 1,000}", 5, "Unknown key"),
        ("grants:\n  - effect: a\n    when:\n      amount: {min: 2, max: 1}", 5, "above its `max`"),
        ("grants:\n  - effect: a\n    when:", 4, "not a blank"),
        ("grants:\n  - effect: a\n    when:\n      x:\n        in:", 6, "must be a list"),
        ("grants:\n  - effect: file.write\n    targets: ['']", 4, "not empty"),
        ("grants:\n  - {effect: a, id: x}\n  - {effect: b, id: x}", 4, "Two grants have the id"),
        ("deny:\n  - a\n  - b, c", 4, "one effect name"),
        ("deny:\n  - effect: a\n    wen: {}", 4, "Did you mean 'when'?"),
        ("reviews:", 2, "not a blank"),
        ("reviews:\n  - effect: a\n    roles: lead, finance", 4, "Write [lead, finance]"),
        ("reviews:\n  - effect: a\n    roles: [' lead']", 4, "starts or ends with a space"),
        ("deny:\n  - a\n  - effect: payments.", 4, "Write 'payments' or 'payments.*'"),
        ("reviews:\n  - effect: a\n    approvers: 0", 4, "from 1 to 100"),
        ("budgets:\n  - effect: a", 3, "'limit' is missing"),
        ("budgets:\n  - effect: a\n    limit: -1", 4, "cannot be negative"),
        ("budgets:\n  - effect: a\n    limit: 1\n    period: week", 5, "one of hour, day, month"),
        ("mode: enforce\ndistrust: [file.read]", 3, "Set untrusted"),
        ("tools:\n  a:\n    target: x", 3, "'effects' is missing"),
        ("tools:\n  a:\n    effects: [file.*]", 4, "exact names"),
        ("tools:\n  a:\n    effects: a, b", 4, "one effect name"),
        ("tools:\n  a:\n    effects: [a]\n    once: true", 5, "needs effects and a target"),
        ("tools:\n  a: {effects: []}\n  Edit|Write: {effects: [a]}", 4, "its own entry"),
    ],
)
def test_a_mistake_is_refused_with_its_line(load, text, line, words):
    with pytest.raises(SpecError) as caught:
        load(f"strict: false\n{text}\n")
    assert f"policy.yaml:{line}: " in str(caught.value)
    assert words in str(caught.value)


def test_a_denied_name_that_ends_with_a_dot_loads_with_one_warning(load):
    with pytest.warns(TurnbuckleWarning, match="Write 'payments' or") as caught:
        assert load("deny: [payments.]").deny == ("payments.",)
    assert len(caught) == 1


def test_a_grant_that_ends_with_a_dot_warns_and_allows_only_that_name(load):
    with pytest.warns(TurnbuckleWarning, match="Write 'payments' or") as caught:
        policy = load("grants: [{effect: payments.}]")
    actions = [Action(tool_name="tool", effects=(effect,)) for effect in ("payments.", "payments.refund")]
    assert [policy.decide(action, matrix_for("native")).verdict for action in actions] == ["allow", "ask"]
    assert len(caught) == 1


def test_a_denied_name_that_ends_with_a_dot_denies_only_that_name():
    with pytest.warns(TurnbuckleWarning):
        policy = Policy([Grant("*")], deny=["Payments."])

    def reason(effect):
        return policy.decide(Action(tool_name="tool", effects=(effect,)), matrix_for("native")).reason

    assert reason("payments.") == "The policy denies payments.."
    assert reason("notes.write").endswith("allows notes.write.")


def test_an_empty_or_missing_file_is_no_policy(load, tmp_path):
    with pytest.raises(SpecError, match="is empty"):
        load("# nothing yet\n")
    with pytest.raises(SpecError, match=r"Did you mean 'policy\.yaml'"):
        Policy.from_file(tmp_path / "policy.yml")


def test_a_spec_names_the_line_and_has_no_map_of_tools(tmp_path):
    spec = tmp_path / "agent.yaml"
    spec.write_text("model: test\npolicy:\n  budgets:\n    - effect: a\n      limit: 1.5\n")
    with pytest.raises(SpecError, match=r"agent.yaml:5: policy.budgets\[0\].limit: A budget with no `sum`"):
        Agent.from_file(spec)
    with pytest.raises(SpecError, match=r"policy\.tools: Unknown key"):
        Agent.from_spec({"model": "test", "policy": {"tools": {}}})


TOOLS = """
    tools:
      "*": {effects: other}
      mcp__shop__*: {effects: [mcp.call], untrusted: yes}
      mcp__shop__list_*: {effects: []}
      mcp__shop__list_and_pay: {effects: [pay], target: order.id, once: true}
      send: {effects: [mail.send], target: [to, cc], requires_approval: true}
"""


def test_a_tool_is_found_by_its_name_and_then_by_the_longest_glob(load):
    policy = load(TOOLS)
    assert policy.tool("mcp__shop__list_and_pay") == ToolTerms("pay", target="order.id", once=True)
    assert policy.tool("mcp__shop__list_orders") == ToolTerms([])
    assert policy.tool("mcp__shop__close") == ToolTerms("mcp.call", untrusted=True)
    assert policy.tool("Send") == ToolTerms("other")
    assert Policy().tool("send") is None
    copies = [
        Policy.from_dict(policy.to_dict()),
        pickle.loads(pickle.dumps(policy)),
        dataclasses.replace(policy),
    ]
    assert copies == [policy] * 3
    assert policy == Policy.from_dict(YAML().load(dedent(TOOLS).replace("yes", "true")))


def test_a_tool_s_targets():
    send = ToolTerms("mail.send", target=["to", "cc.address"])
    assert send.targets({"to": "a", "cc": [{"address": "b"}, {"address": 7}]}) == ("a", "b", "7")
    assert send.targets({"to": [{"x": 1}], "cc": None}) == ('{"x":1}',)
    with pytest.raises(UserError, match=r"tools\['a'\]: A tool needs the key 'effects'"):
        Policy.from_dict({"tools": {"a": {}}})


@pytest.mark.slow
def test_reading_a_file_loads_no_agent(tmp_path):
    (tmp_path / "policy.yaml").write_text(RULES)
    code = "import sys, turnbuckle.policy as p; p.Policy.from_file('policy.yaml'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"turnbuckle.agent", "tree_sitter", "aiohttp", "pydantic"} & set(loaded)
