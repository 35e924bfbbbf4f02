"""A wrong spec is refused with its file, its line and the way to put it right."""

import traceback

import pytest

from turnbuckle import Agent
from turnbuckle.exceptions import SpecError


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("modle: test", 2, "modle: Unknown key. Did you mean 'model'?"),
        ("model: a\n\nmodel: b", 4, "'model' is already on line 2"),
        ("model: [a]", 2, "model: Expected text"),
        ("instructions:\n  Rule: be kind", 2, "Put quotes around text"),
        ("retries: often", 2, "Expected a whole number or a mapping, not 'often'"),
        ("retries: -1", 2, "retries is a whole number"),
        ("retries: 1.5", 2, "a whole number"),
        ("retries: '1.000'", 2, "a whole number"),
        ("model_settings:\n  temperature: 0,5", 3, "Expected a number, not '0,5'"),
        ("model_settings:\n  temperature: .nan", 3, "Expected a number"),
        ("model_settings:\n  temprature: 1", 3, "Did you mean 'temperature'?"),
        ("model_settings:\n  thinking: hihg", 3, "Did you mean 'high'?"),
        ("runtime:\n  - tool_loop\n  - streaming_delta", 4, "Did you mean 'streaming_deltas'?"),
        ("runtime:\n  prefered_runtime: x", 3, "Did you mean 'preferred_runtime'?"),
        ("models:\n  gpt-4o:\n    runtim: x", 4, "Did you mean 'runtime'?"),
        ("tools:\n  - tools.py:look_up\n  - tools.py:refnud", 4, "has no 'refnud'. Did you mean 'refund'?"),
        ("tools:\n  - tool.py:refund", 3, "Did you mean 'tools.py'?"),
        ("tools:\n  - refund", 3, "Expected 'file.py:name'"),
        ("tools:\n  - tools.py: refund", 3, "no space after the colon"),
        ("tools:\n  - tools.py:LIMIT", 3, "not a function"),
        ("tools:\n  - tools.py:refund\n  - tools.py:refund", 4, "already a tool named 'refund'"),
        ("tools:\n  - name: x", 3, "'function' is missing"),
        ("tools:\n  - function: tools.py:refund\n    efects: [a]", 4, "Did you mean 'effects'?"),
        ("tools:\n  - function: tools.py:refund\n    target: order", 3, "order_id"),
        ("tools:\n  - function: tools.py:refund\n    requires_approval:", 4, "not a blank"),
        ("capabilities:\n  - PrefixTool", 3, "Did you mean 'PrefixTools'?"),
        ("capabilities:\n  - Hooks", 3, "made in Python"),
        ("capabilities:\n  - Capability:\n    instructions: x", 4, "Indent this under Capability"),
        ("capabilities:\n  - Capability:\n      instruction: x", 4, "Did you mean 'instructions'?"),
        ("policy:\n  grants:\n    - effect: a\n      target: [x]", 5, "Did you mean 'targets'?"),
        ("policy:\n  grants:\n    - effect: a\n      targets:", 5, "not a blank"),
        (
            "policy:\n  grants:\n    - effect: a\n    - effect: a\n      expires_at: 01/02/2030",
            6,
            "2030-01-31",
        ),
        ("policy:\n  strict: maybe", 3, "Expected true or false"),
        ("output_schema:\n  properties:\n    a: {type: strng}", 4, "not valid in a JSON Schema"),
        ("handoffs:\n  - missing.yaml", 3, "Cannot read"),
        ("handoffs:\n  - agent: {model: test}\n    max_dept: 2", 4, "Did you mean 'max_depth'?"),
        ("handoffs:\n  - model: test\n    instrutions: x", 4, "Did you mean 'instructions'?"),
        ("store: mysql://db/x", 2, "does not name a store"),
        ("model: ${NOT_SET}", 2, "NOT_SET is not set"),
        ("name:\u00a0x\nmodel: test", 3, "no-break spaces"),
        ("```", 2, "Remove the ```"),
        ("tools:\n\t- a", 3, "plain spaces"),
        ("instructions: Rule: be kind", 2, "not valid YAML"),
        ("instructions: a\x07", 2, "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", 2, "no YAML tags"),
        ("model: *nothing", 2, "names no anchor"),
        ("tools: &loop [*loop]", 2, "names no anchor"),
        ("---\nname: other", 3, "second document"),
    ],
)
def test_file_line_and_fix(refusal, text, line, words):
    message = refusal(f"description: x\n{text}\n")
    assert message.startswith(f"agent.yaml:{line}: ")
    assert words in message


@pytest.mark.parametrize(
    ("text", "start"),
    [
        (
            '{\n\t"model": "test",\n\t"retrys": 2\n}',
            "agent.json:3: retrys: Unknown key. Did you mean 'retries'?",
        ),
        ('{"model": "a",\n"model": "b"}', "agent.json:2: The key 'model' is already on line 1"),
        ('{"model": "a"\n"name": "b"}', "agent.json:2: This is not valid JSON"),
        ("[]", "agent.json: A spec is a mapping"),
        ("", "agent.json: A spec is a mapping"),
    ],
)
def test_json_has_lines_too(refusal, text, start):
    assert refusal(text, "agent.json").startswith(start)


def test_a_spec_made_in_python_names_the_key():
    with pytest.raises(SpecError, match=r"^model_settings\.seed: Expected a whole number, not 'x'"):
        Agent.from_spec({"model_settings": {"seed": "x"}})


def test_a_broken_module_is_named_with_its_own_line(refusal, write):
    write("x = 1\nraise KeyError('boom')", "broken.py")
    message = refusal("tools: [broken.py:x]")
    assert message == "agent.yaml:1: tools[0]: Importing broken.py failed at broken.py:2: KeyError: 'boom'"


def test_an_error_in_a_handoff_s_file_names_that_file(refusal, write):
    write("model: test\nnmae: x", "billing.yaml")
    assert refusal("handoffs: [billing.yaml]").startswith("billing.yaml:2: nmae")


def test_variables(load, monkeypatch):
    monkeypatch.setenv("SHOP", "a: [b] ${OTHER}")
    monkeypatch.setenv("TRIES", "3")
    monkeypatch.setenv("EMPTY", "")
    agent = load("""
        model: ${NOT_SET:-openai:gpt-4o}
        retries: ${TRIES}
        instructions: For ${SHOP}, ${EMPTY:-x}${EMPTY}; $${SHOP} costs $5 ${not a name}.
    """)
    assert (agent.model, agent.retries) == ("openai:gpt-4o", 3)
    assert agent.instructions == "For a: [b] ${OTHER}, x; ${SHOP} costs $5 ${not a name}."


@pytest.mark.parametrize("secret", ["hunter 2", "Hunter 2\\'s " + "long" * 40, "a b"])
@pytest.mark.parametrize(
    "text",
    [
        "retries: ${SECRET}",
        "runtime: ['${SECRET}']",
        "tools: ['${SECRET}.py:x']",
        "handoffs: ['${SECRET}']",
        "policy: {deny: ['${SECRET}']}",
        "policy: {grants: [{effect: a, expires_at: '${SECRET}'}]}",
        "output_schema: {type: '${SECRET}'}",
        "capabilities: [{PrefixTools: {prefix: '${SECRET}', capability: Capability}}]",
    ],
)
def test_a_variable_s_value_is_never_shown(load, monkeypatch, text, secret):
    monkeypatch.setenv("SECRET", secret)
    with pytest.raises(SpecError) as caught:
        load(text)
    shown = "".join(traceback.format_exception(caught.value))
    assert "${SECRET}" in str(caught.value)
    assert f"'{secret[:6]}" not in shown
    assert f"/{secret[:6]}" not in shown
    assert "longlong" not in shown


BOMB = "x-0: &0 [a, a]\n" + "".join(f"x-{n}: &{n} [*{n - 1}, *{n - 1}]\n" for n in range(1, 40))
LADDER = "x-0: &0 [a]\n" + "".join(f"x-{n}: &{n} [*{n - 1}]\n" for n in range(1, 100))


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("#" * 2**20 + "\nmodel: test", "agent.yaml", "at most 1 MB"),
        ("tools: " + "[\n" * 100_000, "agent.yaml", "at most 64 deep"),
        ("[" * 100_000, "agent.json", "at most 64 deep"),
        (BOMB, "agent.yaml", "at most 20,000 values"),
        (LADDER, "agent.yaml", "at most 64 deep"),
        (f"x-a: &a {'a' * 10_000}\ninstructions: [{'*a,' * 2000}]", "agent.yaml", "at most 1 MB"),
    ],
    ids=["size", "yaml-depth", "json-depth", "aliases", "alias-depth", "alias-text"],
)
def test_limits(refusal, text, name, words):
    assert words in refusal(text, name)


def test_a_mapping_that_holds_itself_is_refused():
    spec = {"model": "test"}
    spec["handoffs"] = [spec]
    with pytest.raises(SpecError, match="at most 64 deep"):
        Agent.from_spec(spec)
