"""Which runtime a turn gets: the order of the rules, falling back, and runtimes from outside."""

import importlib.metadata
import subprocess
import sys

import pytest

from turnbuckle import Agent, CapabilityValidationError, UserError, tool
from turnbuckle.capabilities import Hooks
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import RuntimeUnavailableError, TurnbuckleWarning
from turnbuckle.llm.llm import LLM
from turnbuckle.policy import Grant, Policy, get_runner_capability_matrix
from turnbuckle.runtime import _registry, default_context_builder, hosted, register_runtime, runtime_names
from turnbuckle.runtime.example_harness import PluginHarnessRuntime

RULES = {
    "models": {"gpt-4*": "gemini", "gpt-4o": "fixture", "gpt-*": "plugin", "ollama:qwen*": "claude"},
    "providers": {"openai": "claude", "anthropic": "harness", "openai-chat": "gemini", "google": "fixture"},
}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(_registry, "_registered", {})
    monkeypatch.setattr(_registry, "_made", {})


def selected(agent):
    return default_context_builder.build_context(agent, "hi").agent_runtime


@pytest.mark.parametrize(
    ("model", "runtime"),
    [
        ("gpt-4o", "fixture"),
        ("openai:gpt-4o", "fixture"),
        ("openai/gpt-4o", "fixture"),
        ("gpt-4o-mini", "gemini"),
        ("gpt-5.5", "plugin-harness"),
        ("o3", "claude"),
        ("openai-chat:o3", "gemini"),
        ("claude-haiku-4-5", "plugin-harness"),
        ("gemini:gemini-2.5-pro", "fixture"),
        (LLM("ollama:qwen3"), "claude"),
        ("vllm:qwen3", "native"),
    ],
)
def test_the_agents_choice_then_its_model_then_its_provider_then_native(model, runtime):
    assert selected(Agent(model, runtime=RULES)) == runtime
    assert selected(Agent(model, runtime={**RULES, "preferred_runtime": "native"})) == "native"


def test_rules_are_read_at_each_turn_and_apply_to_the_default_model(monkeypatch):
    agent = Agent(runtime=RULES)
    monkeypatch.setenv("TURNBUCKLE_MODEL", "gpt-4o")
    assert agent.run_sync("hi").runtime == "fixture"
    agent.llm = "test"
    assert agent.run_sync("hi").runtime == "native"
    assert agent.run_sync("hi", model="o3").runtime == "claude"
    assert agent.run_sync("hi", runtime="fixture").runtime == "fixture"


@pytest.mark.parametrize(("model", "runtime"), [("gpt-4o", "fixture"), ("o3", "claude"), ("test", "native")])
def test_a_spec_has_the_same_rules(model, runtime):
    spec = {
        "model": model,
        "models": {"gpt-4o": {"runtime": "fixture"}},
        "providers": {"openai": {"runtime_default": "claude"}},
    }
    assert selected(Agent.from_spec(spec)) == runtime
    assert selected(Agent.from_spec({**spec, "runtime": "gemini"})) == "gemini"


def test_a_rule_must_name_a_runtime():
    with pytest.raises(UserError, match="The rule for 'gpt-4o' must give a runtime's name"):
        RuntimeConfig(models={"gpt-4o": {"runtime": "codex"}})


@pytest.mark.parametrize(
    ("name", "runtime"),
    [("praisonai", "native"), (" Native ", "native")]
    + [(name, "plugin-harness") for name in ("plugin", "harness", "reduced", "plugin_harness")],
)
def test_aliases(name, runtime):
    assert Agent("test", runtime=name).run_sync("hi").runtime == runtime


class Flaky(PluginHarnessRuntime):
    """Has the matrix of `claude`, which has no shell, and can be uninstalled."""

    installed = False

    def unavailable(self, metadata):
        return None if self.installed else "Install it."

    def effects(self):
        return get_runner_capability_matrix("claude")


@pytest.fixture
def flaky():
    register_runtime("flaky", runtime := Flaky())
    return runtime


@tool(effects=["shell.execute"])
def shell() -> str:
    return "ran"


def test_falling_back_warns_shows_and_keeps_the_stricter_matrix(flaky):
    agent = Agent("test", tools=[shell], policy=Policy([Grant("shell.execute")]))
    assert agent.run_sync("hi").receipts[0].status == "passed"
    with pytest.warns(TurnbuckleWarning, match="'flaky' is unavailable.*Install it"):
        result = agent.run_sync("hi", runtime="flaky")
    assert (result.runtime, result.receipts[0].runtime, result.receipts[0].status) == (
        "native",
        "native",
        "denied",
    )


def test_falling_back_never_covers_a_missing_feature(flaky):
    with pytest.raises(CapabilityValidationError):
        Agent("test", runtime=RuntimeConfig(["native_hooks"], "flaky"))
    late = Agent(
        "test", runtime="flaky", capabilities=[lambda ctx: Hooks(before_model_request=lambda c, r: r)]
    )
    with pytest.warns(TurnbuckleWarning), pytest.raises(CapabilityValidationError, match="native_hooks"):
        late.run_sync("hi")


def test_a_turn_that_has_begun_does_not_fall_back(flaky):
    flaky.installed = True
    agent = Agent("test", tools=[tool(lambda: "ran", name="ask", requires_approval=True)], runtime="flaky")
    answers = {agent.run_sync("hi", session_id="s").pending[0].id: True}
    flaky.installed = False
    with pytest.raises(RuntimeUnavailableError, match="it began on 'flaky'"):
        agent.resume_sync("s", answers)
    assert "ran" in agent.resume_sync("s", answers, runtime="native").output


def test_a_turn_that_fell_back_resumes_the_same_way(flaky):
    agent = Agent("test", tools=[tool(lambda: "ran", name="ask", requires_approval=True)], runtime="flaky")
    with pytest.warns(TurnbuckleWarning):
        assert (
            "ran" in agent.resume_sync("s", {agent.run_sync("hi", session_id="s").pending[0].id: True}).output
        )


def test_a_model_that_only_the_missing_runtime_knows_gives_both_reasons(flaky):
    with pytest.raises(RuntimeUnavailableError, match="Install it.*does not know the model 'sonnet'"):
        Agent("sonnet", runtime="flaky").run_sync("hi")


class Echo:
    async def run_turn(self, context):
        return (
            f"{context.runtime_metadata.get('say', 'echo')} {context.transcript.messages[-1].parts[0].text}"
        )


@pytest.mark.parametrize("given", [Echo, Echo(), lambda: Echo()])
def test_a_runtime_is_registered_as_a_class_an_object_or_a_factory(given):
    register_runtime("My_Echo", given)
    result = Agent(runtime={"preferred_runtime": "my-echo", "metadata": {"say": "well,"}}).run_sync("hi")
    assert (result.output, result.runtime) == ("well, hi", "my-echo")
    assert "my-echo" in runtime_names()


@pytest.mark.parametrize(
    ("name", "runtime", "says"),
    [("claude", Echo, "built-in"), ("plugin", Echo, "built-in"), ("x", 3, "neither")],
)
def test_a_bad_registration_is_refused(name, runtime, says):
    with pytest.raises(UserError, match=says):
        register_runtime(name, runtime)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """A distribution as an installer leaves it, with one sound runtime and one broken."""
    (info := tmp_path / "parrot-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: parrot\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[turnbuckle.runtimes]\nparrot = parrot:Parrot\nlate = parrot:Gone\n"
    )
    (tmp_path / "parrot.py").write_text(
        "class Parrot:\n    async def run_turn(self, context): return 'Polly'"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_an_installed_plugin_is_found_and_a_broken_one_harms_only_itself(plugins):
    assert Agent(runtime="parrot").run_sync("hi").output == "Polly"
    with pytest.raises(RuntimeUnavailableError, match="'late' .parrot:Gone. failed to load"):
        Agent("test", runtime="late")
    with pytest.raises(CapabilityValidationError, match="available on: native"):
        Agent(runtime=RuntimeConfig(["native_hooks"], "parrot"))


def test_an_unknown_name_scans_the_installed_packages_once(plugins, monkeypatch):
    scans, scan = [], importlib.metadata.entry_points
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **only: scans.append(only) or scan(**only))
    agent = Agent("test", runtime="parot")
    for _ in range(3):
        with pytest.warns(TurnbuckleWarning, match="Did you mean 'parrot'"):
            agent.run_sync("hi")
    assert len(scans) == 1


@pytest.mark.slow
def test_a_native_turn_loads_no_other_runtime():
    program = """
import sys, turnbuckle
turnbuckle.Agent("test").run_sync("hi")
print([name for name in sys.modules if name.endswith(("runtime.clis", "._prompt", "._fixture"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_fixture_needs_no_model_repeats_itself_and_widens_nothing():
    @tool(effects=["payments.pay"])
    def pay(amount: int) -> str:
        return f"paid {amount}"

    def statuses(*grants):
        agent = Agent(tools=[pay, shell], runtime="fixture", policy=Policy(grants))
        one, other = agent.run_sync("hi"), agent.run_sync("hi")
        assert (one.output, one.runtime) == (other.output, "fixture")
        return {receipt.tool_name: receipt.status for receipt in one.receipts}

    assert statuses() == {"pay": "denied", "shell": "denied"}
    assert statuses(Grant("*")) == {"pay": "passed", "shell": "denied"}


@pytest.mark.parametrize("runtime", ["native", "plugin-harness", "claude", "fixture"])
@pytest.mark.parametrize("effect", ["model.*", "model.tool_calls"])
def test_a_denied_model_call_is_refused_whoever_makes_it(runtime, effect):
    ran = []
    mark = tool(name="mark")(lambda: ran.append(runtime))
    agent = Agent("test", runtime=runtime, tools=[mark], policy=Policy(deny=[effect]))
    with pytest.raises(UserError, match="'test' may not be called"):
        agent.run_sync("Go.")
    assert ran == []

    agent.policy = Policy(deny=["model.structured_output"])
    assert agent.run_sync("Go.").pending or ran


def plain_turn(self, context):
    return "Hello."


async def yielding_turn(self, context):
    yield "Hello."


@pytest.mark.parametrize("run_turn", [plain_turn, hosted(plain_turn), yielding_turn])
def test_a_run_turn_that_cannot_be_awaited_is_explained(run_turn):
    runtime = type("Mine", (), {"run_turn": run_turn})()
    with pytest.raises(UserError, match="Mine.run_turn gave .*`async def run_turn"):
        Agent(runtime=runtime).run_sync("Hi")


def test_a_plain_run_turn_may_return_a_coroutine():
    class Passing:
        def run_turn(self, context):
            return PluginHarnessRuntime().run_turn(context)

    assert Agent("test", runtime=Passing()).run_sync("Hi").status == "completed"
