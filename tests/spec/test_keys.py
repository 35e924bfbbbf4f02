"""What each key of a spec does to the agent."""

import sys
from datetime import UTC, datetime

import pytest

from turnbuckle import Agent, AgentSpec, Grant, Policy, RuntimeConfig
from turnbuckle.agent import load_agent
from turnbuckle.exceptions import CapabilityValidationError, SpecError, UserError
from turnbuckle.runtime import default_context_builder
from turnbuckle.store import MemoryStore


def planned(agent):
    return default_context_builder.build_context(agent, "hi")


def test_a_spec_runs_its_tools_from_any_folder(load, tmp_path):
    agent = load("llm: test\nname: shop\ninstructions: [Be brief., Be kind.]\ntools: [tools.py:look_up]")
    assert agent.run_sync("hi").output == '{"look_up":"shipped"}'
    assert (agent.name, agent.instructions) == ("shop", "Be brief.\n\nBe kind.")
    assert agent.source == str(tmp_path / "agent.yaml")


def test_tools_come_from_modules_and_packages(load, write):
    write("def ping() -> str:\n    return 'pong'", "shop_package/inner.py")
    assert load("model: test\ntools: [shop_package.inner:ping]").run_sync("hi").output == '{"ping":"pong"}'


def test_a_file_is_one_module_to_the_spec_and_to_its_neighbours(load, write):
    write("import tools\ndef count() -> int:\n    return len(tools.calls)", "other.py")
    look_up, count = load("model: test\ntools: [tools.py:look_up, other.py:count]").tools
    look_up("A-17")
    assert count() == 1


def test_files_of_one_name_stay_apart_and_replace_no_library(load, write):
    for folder in "ab":
        write(f"def {folder}() -> str:\n    return {folder!r}", f"{folder}/json.py")
    assert [tool() for tool in load("tools: [a/json.py:a, 'b\\json.py:b']").tools] == ["a", "b"]
    assert hasattr(sys.modules["json"], "loads")


def test_a_tool_s_mapping_adds_terms_and_keeps_those_it_has(load):
    agent = load("""
        tools:
          - {function: "tools.py:look_up", name: find, effects: orders.read, target: order_id, timeout: "2.5"}
          - function: tools.py:refund
            requires_approval: yes
    """)
    find, refund = agent.tools
    assert (find.name, find.effects, find.target, find.timeout) == ("find", ("orders.read",), "order_id", 2.5)
    assert (refund.effects, refund.requires_approval) == (("payments.refund",), True)


@pytest.mark.parametrize(
    ("text", "runtime"),
    [
        ("plugin-harness", RuntimeConfig(preferred_runtime="plugin-harness")),
        ("true", RuntimeConfig()),
        ("yes", RuntimeConfig()),
        ("false", None),
        ("no", None),
        ("", None),
        ("[TOOL_LOOP, Streaming-Deltas]", RuntimeConfig(["tool_loop", "streaming_deltas"])),
        (
            "{preferred_runtime: native, fallback_allowed: 'No', required_capabilities: tool_loop}",
            RuntimeConfig(["tool_loop"], "native", fallback_allowed=False),
        ),
    ],
)
def test_runtime_forms(load, text, runtime):
    assert load(f"model: test\nruntime: {text}").runtime == runtime


@pytest.mark.parametrize(
    ("rules", "selected"),
    [
        ("runtime: {models: {gpt-*: reduced}}", "plugin-harness"),
        ("runtime: {providers: {openai: reduced}}", "plugin-harness"),
        ("models: {gpt-4o: {runtime: reduced}}", "plugin-harness"),
        ("providers: {openai: {runtime_default: reduced}}", "plugin-harness"),
        ("providers: {anthropic: {runtime_default: reduced}}", "native"),
        ("models: {gpt-4o: {runtime: native}}\nproviders: {openai: {runtime_default: reduced}}", "native"),
        ("runtime: native\nmodels: {gpt-4o: {runtime: reduced}}", "native"),
    ],
)
def test_rules_select_the_runtime(load, rules, selected):
    assert planned(load(f"model: openai:gpt-4o\n{rules}")).agent_runtime == selected


def test_a_missing_feature_is_the_usual_error(load):
    with pytest.raises(CapabilityValidationError, match="native_hooks"):
        load("runtime: {preferred_runtime: reduced, required_capabilities: [native_hooks]}")


def test_settings_retries_and_output_schema(load):
    agent = load("""
        model: test
        retries: {tools: "4"}
        model_settings: {temperature: "0.5", max_tokens: 1_000, thinking: High,
                         stop_sequences: END, cache: off}
        output_schema: {type: object, required: [total], properties: {total: {type: integer, minimum: 7}}}
    """)
    settings = {"temperature": 0.5, "max_tokens": 1000, "thinking": "high", "stop_sequences": ["END"]}
    assert agent.model_settings == {**settings, "cache": False}
    assert agent.retries == {"tools": 4}
    assert agent.run_sync("hi").output == {"total": 7}


def test_the_policy_is_enforced(load):
    spec = """
        model: test
        tools: [tools.py:refund]
        policy:
          strict: "yes"
          deny: shell.*
          grants: [{effect: payments.refund, targets: [%s], max_uses: "1", expires_at: 2999-01-31T09:00:00Z}]
    """
    grant = Grant(
        "payments.refund", targets=["007"], max_uses=1, expires_at=datetime(2999, 1, 31, 9, tzinfo=UTC)
    )
    assert load(spec % "007").policy == Policy([grant], deny=["shell.*"], strict=True)
    agent = load(spec % "'*'")
    assert [agent.run_sync("hi").status for _ in range(2)] == ["completed", "suspended"]


def test_a_grant_s_paths_start_at_the_spec(load, tmp_path):
    agent = load("policy: {grants: [{effect: file.write, targets: [notes/**], exclude: [notes/x, '*.pem']}]}")
    (grant,) = agent.policy.grants
    assert grant.obstacle([f"{tmp_path}/notes/a"]) is None
    assert all(
        grant.obstacle([path]) for path in ("notes/a", f"{tmp_path}/notes/x", f"{tmp_path}/notes/a.pem")
    )


@pytest.mark.parametrize("store", ["data/agent.db", "sqlite:///data/agent.db"])
def test_a_store_s_path_starts_at_the_spec(load, tmp_path, store):
    assert load(f"store: {store}").store.path == tmp_path / "data/agent.db"


def test_keywords_win_and_what_they_replace_is_not_read(load):
    store = MemoryStore()
    agent = load("llm: ${UNSET_MODEL}\nstore: ${UNSET_URL}\nname: shop", model="test", store=store)
    assert (agent.model, agent.store, agent.name) == ("test", store, "shop")


def test_a_spec_is_plain_data_that_can_be_edited(write):
    spec = AgentSpec.from_file(write("$schema: ./schema.json\nx-note: mine\nmodel: gpt-4o\nname: 007"))
    assert spec == AgentSpec(model="gpt-4o", name="007")
    spec.model, spec.name = "test", 8
    assert repr(Agent.from_spec(spec)) == "Agent('test', name='8')"
    with pytest.raises(UserError, match="from_file"):
        Agent.from_spec("agent.yaml")


def test_handoffs_by_path_reference_and_inline(load, write):
    write("model: test\ndescription: Knows invoices.\ntools: [../tools.py:look_up]", "team/billing.yaml")
    write("from turnbuckle import Agent\nlegal = Agent('test', name='legal')", "team/legal.py")
    agent = load("""
        model: test
        handoffs:
          - team/billing.yaml
          - {agent: "team/legal.py:legal", tool_name_override: ask_legal, max_depth: "2"}
          - {name: returns, model: test, tools: ["tools.py:look_up"]}
    """)
    tools = {tool.name: tool.description for tool in planned(agent).tools}
    assert list(tools) == ["transfer_to_billing", "ask_legal", "transfer_to_returns"]
    assert "Knows invoices." in tools["transfer_to_billing"]
    assert agent.handoffs[1].max_depth == 2
    agent.handoffs[1:] = []
    assert "shipped" in agent.run_sync("hi").output


def test_a_capability_names_agents_as_handoffs_do(load, write, refusal):
    agent = load("model: test\ncapabilities: [SubAgents: [{name: a, tools: [tools.py:look_up]}]]")
    assert [tool.name for tool in planned(agent).tools] == ["delegate_task"]
    assert "Only handoffs may form a cycle" in refusal("capabilities: [SubAgents: [agent.yaml]]")


def test_files_may_hand_off_to_each_other(load, write):
    write("model: test\nhandoffs: [agent.yaml]", "billing.yaml")
    agent = load("model: test\nhandoffs: [billing.yaml]")
    (billing,) = agent.handoffs
    assert billing.handoffs == [agent]
    assert [tool.name for tool in planned(billing).tools] == ["transfer_to_agent"]


@pytest.mark.parametrize("reference", ["shop.py:agent", "shop.py", "shop:agent"])
def test_load_agent_from_python(write, tmp_path, monkeypatch, reference):
    write("from turnbuckle import Agent\nagent = Agent('test', name='shop')", "shop.py")
    monkeypatch.chdir(tmp_path)
    agent = load_agent(reference)
    assert agent.name == "shop"
    assert agent.source == (f"{tmp_path}/shop.py:agent" if ".py" in reference else reference)


def test_load_agent_overrides_keep_the_other_runtime_options(write, tmp_path):
    path = write("""
        model: gpt-4o
        runtime: {preferred_runtime: reduced, required_capabilities: [native_hooks], metadata: {cwd: here}}
    """)
    agent = load_agent(path, model="test", runtime="native")
    assert agent.model == "test"
    metadata = {"cwd": str(tmp_path / "here")}
    assert agent.runtime == RuntimeConfig(["native_hooks"], "native", False, metadata=metadata)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("two.py", "several: first, second"),
        ("two.py:frist", "Did you mean 'first'"),
        ("tools.py:LIMIT", "not an Agent"),
        ("tools.py", "none at its top level"),
        ("agnet.yaml", "Did you mean 'agent.yaml'"),
        ("no_such.module:agent", "no module 'no_such.module'"),
        (".", "Is a directory"),
    ],
)
def test_load_agent_errors(write, tmp_path, monkeypatch, reference, message):
    write("model: test")
    write("from turnbuckle import Agent\nfirst, second = Agent('test'), Agent('test')", "two.py")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError, match=message):
        load_agent(reference)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("bin/codex --fast", ["{folder}/bin/codex", "--fast"]),
        ("[./codex, a/b]", ["{folder}/codex", "a/b"]),
        ("npx -y @openai/codex", "npx -y @openai/codex"),
        ("/opt/my tools/codex", "/opt/my tools/codex"),
    ],
)
def test_the_paths_of_an_agent_cli_start_at_the_spec(load, tmp_path, written, read):
    agent = load(f"runtime:\n  preferred_runtime: codex\n  metadata: {{cwd: work, command: {written}}}")
    command = read if isinstance(read, str) else [word.format(folder=tmp_path) for word in read]
    assert agent.runtime.metadata == {"cwd": str(tmp_path / "work"), "command": command}
