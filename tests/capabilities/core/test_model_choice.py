"""Capabilities that choose the model."""

import pytest

from turnbuckle import Agent, CapabilityValidationError, UserError
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import AbstractCapability, SelectModel, SubAgents, WrapperCapability
from turnbuckle.testing import Call


class Uses(AbstractCapability):
    def __init__(self, model, **options):
        super().__init__(**options)
        self.model = model

    def get_model(self):
        return self.model


def asked(api):
    return [request.body["model"] for request in api.requests]


def test_the_last_capability_wins_over_the_agent_and_a_run_over_all(api):
    api.add("One.", "Two.")
    agent = Agent("vllm:own", capabilities=[Uses("gpt-4o"), WrapperCapability(Uses("gpt-4o-mini"))])
    agent.run_sync("Hi")
    agent.run_sync("Hi", model="gpt-4o")
    assert asked(api) == ["gpt-4o-mini", "gpt-4o"]


@pytest.mark.parametrize(
    "capability", [Uses("test"), SelectModel(lambda ctx: "test"), lambda ctx: Uses("test")]
)
def test_an_agent_needs_no_model_of_its_own(capability):
    assert Agent(capabilities=[capability]).run_sync("Hi").response.model_name == "test"


def test_a_selector_chooses_at_each_step_and_is_shown_the_model_that_it_replaces(api):
    def select(ctx):
        return "gpt-4o-mini" if ctx.run_step == 1 else ctx.model

    def ping() -> str:
        return "pong"

    api.add(Call("ping", {}), "Done.")
    Agent("gpt-4o", tools=[ping], capabilities=[SelectModel(select)]).run_sync("Hi")
    assert asked(api) == ["gpt-4o-mini", "gpt-4o"]


def test_a_deferred_capability_chooses_once_it_is_loaded(api):
    api.add(Call("load_capability", {"id": "deep"}), "Done.")
    deep = Uses("gpt-4o", id="deep", description=lambda ctx: f"For {ctx.deps}.", defer_loading=True)
    Agent("gpt-4o-mini", capabilities=[deep]).run_sync("Hi", deps="proofs")
    assert asked(api) == ["gpt-4o-mini", "gpt-4o"]
    assert "- deep: For proofs." in api.requests[0].body["messages"][0]["content"]


def test_a_choice_that_cannot_be_honoured_is_refused():
    with pytest.raises(UserError, match="returned None"):
        Agent("test", capabilities=[SelectModel(lambda ctx: None)]).run_sync("Hi")
    with pytest.raises(CapabilityValidationError, match="SelectModel chooses"):
        Agent(runtime="claude-code", capabilities=[SelectModel(lambda ctx: "test")])


def test_a_sub_agent_that_chooses_its_model_does_not_take_its_callers(api):
    api.add(Call("delegate_task", {"agent": "critic", "task": "Judge."}), "Fine.", "Done.")
    critic = Agent(name="critic", capabilities=[Uses("gpt-4o-mini")])
    Agent("gpt-4o", capabilities=[SubAgents([critic])]).run_sync("Hi")
    assert asked(api) == ["gpt-4o", "gpt-4o-mini", "gpt-4o"]


def test_a_model_for_a_loaded_agent_is_refused_if_a_capability_would_overrule_it(tmp_path):
    (tmp_path / "chooser.py").write_text(
        "from turnbuckle import Agent, capabilities\n"
        "agent = Agent(capabilities=[capabilities.SelectModel(lambda ctx: 'test')])"
    )
    with pytest.raises(UserError, match="SelectModel chooses"):
        load_agent(tmp_path / "chooser.py", model="gpt-4o")
