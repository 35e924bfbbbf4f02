"""Documented behaviour that spans areas, checked by what reaches the provider."""

from dataclasses import dataclass

from turnbuckle import Agent, ModelSettings
from turnbuckle.capabilities import MCP, AbstractCapability
from turnbuckle.runtime import default_context_builder
from turnbuckle.runtime.example_harness import PluginHarnessRuntime
from turnbuckle.testing import Call


def test_a_deferred_provider_side_server_is_named_only_once_it_is_loaded(api):
    api.add(Call("load_capability", {"id": "ledger"}), "Balanced.", "Still balanced.")
    ledger = MCP(
        url="https://ledger.invalid/mcp",
        native=True,
        id="ledger",
        description="Accounts.",
        defer_loading=True,
    )
    agent = Agent("openai-responses:gpt-5.4", capabilities=[ledger])
    first = agent.run_sync("Do the books balance?")
    agent.run_sync("And now?", message_history=first.all_messages())
    servers = [[t["server_url"] for t in r.body["tools"] if t["type"] == "mcp"] for r in api.requests]
    assert servers == [[], ["https://ledger.invalid/mcp"], ["https://ledger.invalid/mcp"]]


def test_a_loaded_capabilitys_extra_body_joins_the_agents(api):
    @dataclass
    class Hurry(AbstractCapability):
        id: str = "hurry"
        description: str = "For urgent orders."
        defer_loading: bool = True

        def get_model_settings(self):
            return ModelSettings(extra_body={"lane": "fast"})

    api.add(Call("load_capability", {"id": "hurry"}), "On its way.")
    Agent("gpt-4o", model_settings={"extra_body": {"depot": "north"}}, capabilities=[Hurry()]).start(
        "Rush it."
    )
    assert [(r.body["depot"], r.body.get("lane")) for r in api.requests] == [
        ("north", None),
        ("north", "fast"),
    ]


async def test_a_wrapper_may_pass_on_tools_that_it_was_not_given(api):
    def stock(sku: str) -> int:
        return 3

    api.add("Three.")
    context = default_context_builder.build_context(Agent("gpt-4o", tools=[stock]), "How many?", tools=None)
    assert await PluginHarnessRuntime().run_turn(context) == "Three."
    assert api.requests[0].tool_names == ["stock"]
