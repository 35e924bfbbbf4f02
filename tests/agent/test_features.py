"""Declaring the runtime features that an agent needs, and failing fast without them."""

import pytest

from turnbuckle import (
    Agent,
    BinaryContent,
    CapabilityValidationError,
    RuntimeCapability,
    RuntimeCapabilityMatrix,
    UserError,
    validate_capabilities,
)
from turnbuckle.capabilities import Hooks
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import RuntimeUnavailableError, TurnbuckleWarning

REDUCED = {RuntimeCapability.TOOL_LOOP, RuntimeCapability.BASIC_CHAT, RuntimeCapability.SIMPLE_TOOLS}
BOTH = ["mcp_tools", "tool_loop"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, None),
        (False, None),
        (True, RuntimeConfig()),
        ("native", RuntimeConfig(preferred_runtime="native")),
        *((kind(BOTH), RuntimeConfig(required_capabilities=BOTH)) for kind in (list, set, tuple, frozenset)),
        ([RuntimeCapability.MCP_TOOLS, "Tool-Loop"], RuntimeConfig(required_capabilities=BOTH)),
        ({"preferred_runtime": "native", "fallback_allowed": False}, RuntimeConfig(None, "native", False)),
    ],
)
def test_each_form_of_runtime_is_normalised(given, expected):
    assert Agent(runtime=given).runtime == expected


def test_a_config_is_kept_as_it_is_and_has_the_documented_defaults():
    config = RuntimeConfig()
    assert Agent(runtime=config).runtime is config
    assert (config.required_capabilities, config.preferred_runtime, config.metadata) == (None, None, {})
    assert (config.fallback_allowed, config.validate_on_creation) == (True, True)


@pytest.mark.parametrize(
    ("runtime", "says"),
    [
        (["streaming_delta"], "Did you mean 'streaming_deltas'"),
        ({"prefered_runtime": "native"}, "Did you mean 'preferred_runtime'"),
        ({"fallback_allowed": "no"}, "true or false"),
        (42, "not int"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(runtime, says):
    with pytest.raises(UserError, match=says):
        Agent(runtime=runtime)


@pytest.mark.parametrize("name", ["native", "praisonai"])
def test_native_has_all_twelve_features(name):
    assert len(RuntimeCapability) == 12
    agent = Agent("test", runtime=RuntimeConfig(list(RuntimeCapability), name))
    assert agent.run_sync("hi").runtime == "native"


@pytest.mark.parametrize("name", ["plugin", "harness", "reduced", "plugin-harness", "never-heard-of-it"])
def test_these_names_have_exactly_the_reduced_features_even_where_fallback_is_allowed(name):
    with pytest.raises(CapabilityValidationError) as refused:
        Agent(runtime=RuntimeConfig(list(RuntimeCapability), name, fallback_allowed=True))
    assert refused.value.available_capabilities == REDUCED
    assert refused.value.missing_capabilities == set(RuntimeCapability) - REDUCED


def test_the_error_carries_its_fields_and_ends_with_the_remedy():
    limited = RuntimeCapabilityMatrix(basic_chat=True, simple_tools=True)
    required = {RuntimeCapability.NATIVE_HOOKS, RuntimeCapability.STREAMING_DELTAS}
    assert validate_capabilities(limited, {RuntimeCapability.BASIC_CHAT}, "plugin-harness")
    with pytest.raises(CapabilityValidationError) as refused:
        validate_capabilities(limited, required, "plugin-harness")

    error = refused.value
    assert (error.runtime_name, error.missing_capabilities) == ("plugin-harness", required)
    assert error.available_capabilities == {RuntimeCapability.BASIC_CHAT, RuntimeCapability.SIMPLE_TOOLS}
    assert str(error).endswith(
        "Remediation: select a runtime that supports the missing capabilities "
        "or remove unsupported entries from runtime.required_capabilities."
    )


def test_deferred_validation_happens_before_the_first_request(api):
    agent = Agent(
        "gpt-4o", runtime=RuntimeConfig(["mcp_tools"], "plugin-harness", validate_on_creation=False)
    )
    with pytest.raises(CapabilityValidationError):
        agent.start("hi")
    assert api.requests == []


@pytest.mark.parametrize("point", ["before_model_request", "after_model_request", "before_node_run"])
def test_a_hook_implies_its_feature_and_the_error_says_who_needs_it_and_who_has_it(point):
    def audit(ctx, *_, **__):
        return None

    with pytest.raises(
        CapabilityValidationError, match=f"needed by the {point} hook audit .available on: native"
    ):
        Agent(runtime="plugin-harness", capabilities=[Hooks(**{point: audit})])


async def test_what_a_turn_brings_is_inferred_too():
    agent = Agent("test", runtime="plugin-harness")
    picture = ["What is this?", BinaryContent(b"\x89PNG", "image/png")]
    with pytest.raises(CapabilityValidationError, match="multi_modal"):
        await agent.run(picture)
    history = (await Agent("test").run(picture)).all_messages()
    with pytest.raises(CapabilityValidationError, match="multi_modal"):
        await agent.run("And now?", message_history=history)
    with pytest.raises(CapabilityValidationError, match="streaming_deltas, needed by run_stream"):
        await agent.run_stream("hi").__aenter__()
    with pytest.raises(CapabilityValidationError, match="native_hooks"):
        await agent.run(
            "hi", capabilities=[lambda ctx: Hooks(before_model_request=lambda ctx, request: request)]
        )


async def test_what_the_host_supplies_everywhere_is_never_inferred(tmp_path):
    seen = []
    hooks = Hooks(before_run=lambda ctx: seen.append("run"), event=lambda ctx, event: seen.append("event"))
    agent = Agent("test", runtime="plugin-harness", capabilities=[hooks], store=tmp_path / "a.db")
    assert (await agent.run("hi", session_id="s")).runtime == "plugin-harness"
    assert set(seen) == {"run", "event"}


def test_changing_the_runtime_or_model_checks_again_and_a_refusal_changes_nothing():
    agent = Agent("test", runtime=RuntimeConfig(["native_hooks"], models={"gpt-*": "plugin-harness"}))
    with pytest.raises(CapabilityValidationError):
        agent.llm = "gpt-4o"
    with pytest.raises(CapabilityValidationError):
        agent.runtime = RuntimeConfig(["native_hooks"], "plugin-harness")
    assert (agent.model, agent.runtime.preferred_runtime) == ("test", None)


def test_an_unknown_runtime_falls_back_with_a_warning_unless_that_is_forbidden():
    with pytest.warns(TurnbuckleWarning, match="Did you mean 'plugin-harness'"):
        assert Agent("test", runtime="plugin-harnes").run_sync("hi").runtime == "native"
    with pytest.raises(RuntimeUnavailableError, match="Did you mean 'plugin-harness'"):
        Agent("test", runtime=RuntimeConfig(None, "plugin-harnes", fallback_allowed=False)).run_sync("hi")
