"""Tools that are hidden until the model finds them."""

from dataclasses import replace
from itertools import product
from typing import Literal

import pytest

from tests.hooks.support import Script, call, double
from turnbuckle import Agent, FunctionToolset, Policy, Tool, ToolDefinition, UserError, tool
from turnbuckle.capabilities import Capability, Hooks, PrepareTools, ToolSearch
from turnbuckle.runtime import default_context_builder


def search(*queries):
    return call("search_tools", queries=list(queries))


def hidden(name, description=None, **options):
    return Tool.from_schema(
        lambda: name, name, description, {"type": "object"}, defer_loading=True, **options
    )


async def found(tools, *queries, **options):
    model = Script(search(*queries), "done")
    await Agent(model, tools=tools, capabilities=[ToolSearch(**options)]).run("Go.")
    assert model.offered[0] == ["search_tools"]
    return model.offered[1][1:]


@pytest.mark.parametrize(
    "given",
    [
        {"tools": [hidden("rare")]},
        {"tools": [hidden("rare")], "capabilities": [ToolSearch()]},
        {"capabilities": [Capability(toolsets=[lambda ctx: FunctionToolset([hidden("rare")])])]},
        {"tools": [hidden("rare").replace(defer_loading=False)], "capabilities": [ToolSearch(tools="all")]},
        {
            "tools": [hidden("rare").replace(defer_loading=False)],
            "capabilities": [
                PrepareTools(lambda ctx, tools: [replace(t, defer_loading=True) for t in tools])
            ],
        },
        {
            "tools": [hidden("rare")],
            "capabilities": [PrepareTools(lambda ctx, tools: [ToolDefinition(t.name) for t in tools])],
        },
    ],
)
async def test_a_hidden_tool_is_neither_offered_nor_runnable_until_it_is_found(given):
    model = Script(call("rare"), search("rare"), call("rare"), "done")
    await Agent(model, **given).run("Go.")
    assert model.offered == [["search_tools"]] * 2 + [["search_tools", "rare"]] * 2
    assert model.heard[1].startswith("There is no tool 'rare'")
    assert model.heard[3] == "rare"


async def test_there_is_no_search_tool_when_nothing_is_hidden():
    model = Script("done")
    await Agent(model, tools=[double], capabilities=[ToolSearch()]).run("Go.")
    assert model.offered == [["double"]]


def test_the_prepared_turn_lists_only_what_is_offered():
    context = default_context_builder.build_context(Agent("test", tools=[hidden("rare"), double]), "Go.")
    assert [each.name for each in context.tools] == ["double", "search_tools"]


async def test_finds_are_read_from_history_and_need_no_approval():
    model = Script(search("rare"), "one", "two", "three")
    agent = Agent(model, tools=[hidden("rare")], policy=Policy(strict=True))
    for session in ("a", "a", "b"):
        await agent.run("Go.", session_id=session)
    assert ["rare" in names for names in model.offered] == [False, True, True, False]


async def test_a_search_reveals_nothing_that_is_filtered_out_or_not_loaded():
    model = Script(search("secret"), call("load_capability", id="later"), search("secret"), "done")
    capabilities = [
        PrepareTools(lambda ctx, tools: [each for each in tools if each.name != "secret_admin"]),
        Capability(id="later", defer_loading=True, tools=[hidden("secret_later")]),
    ]
    tools = [hidden("secret_admin"), hidden("secret_open", "Lists more.\n- other: found"), hidden("other")]
    await Agent(model, tools=tools, capabilities=capabilities).run("Go.")
    assert "admin" not in model.heard[1]
    assert "later" not in model.heard[1]
    assert model.offered[3] == ["load_capability", "search_tools", "secret_open", "secret_later"]


async def test_a_deferred_tool_search_keeps_tools_hidden_until_it_is_loaded():
    model = Script(call("load_capability", id="find"), "done")
    await Agent(model, tools=[hidden("rare")], capabilities=[ToolSearch(id="find", defer_loading=True)]).run(
        "Go."
    )
    assert model.offered == [["load_capability"], ["load_capability", "search_tools"]]


def convert(unit: Literal["celsius", "kelvin"], postal_code: str) -> None:
    """Change a reading.

    Args:
        postal_code: Where the thermometer is.
    """


TOOLS = [
    hidden("getHTTPStatus"),
    hidden("list_invoices"),
    hidden("archive", "Puts away mail, files and, among much else that is old, an invoice."),
    hidden("query-company"),
    hidden("tenki", "天気を調べる"),
    tool(convert, defer_loading=True),
]


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("http", ["getHTTPStatus"]),
        ("statuses", ["getHTTPStatus"]),
        ("the Invoice", ["list_invoices", "archive"]),
        ("archiving", ["archive"]),
        ("companies", ["query-company"]),
        ("天気", ["tenki"]),
        ("kelvin", ["convert"]),
        ("postal", ["convert"]),
        ("thermometer", ["convert"]),
        ("the (.*", []),
    ],
)
async def test_names_descriptions_and_parameters_are_searched(query, names):
    assert await found(TOOLS, query) == names


@pytest.mark.slow
async def test_the_right_tool_comes_first_among_a_thousand():
    services = ["billing", "crm", "support", "shop", "mail", "wiki", "hr", "legal", "travel", "fleet"]
    verbs = ["create", "delete", "list", "update", "export", "import", "approve", "merge", "lock", "share"]
    things = [
        "invoice",
        "customer",
        "ticket",
        "order",
        "policy",
        "page",
        "address",
        "contract",
        "batch",
        "note",
    ]
    triples = list(product(services, verbs, things))
    tools = [hidden(f"{s}_{v}{t.title()}", f"{v.title()} one {t} in the {s} system.") for s, v, t in triples]
    sample = triples[::13]
    model = Script(
        *(reply for s, v, t in sample for reply in (search(f"I want to {v} a {t} in {s}"), "done"))
    )
    agent = Agent(model, tools=tools)
    for service, verb, thing in sample:
        await agent.run("Go.")
        assert model.offered[-1][1] == f"{service}_{verb}{thing.title()}"
        assert len(model.offered[-1]) == 11


async def test_each_query_gets_its_share_and_an_exact_name_wins():
    tools = [hidden("mail_mail"), hidden("mail_send"), hidden("mail", "Much else besides."), hidden("print")]
    assert await found(tools, "mail", "printing", max_results=2) == ["mail", "print"]


async def test_a_custom_strategy_chooses_among_the_hidden_tools():
    async def backwards(ctx, queries, tools):
        return ["made_up", *(each.name for each in reversed(tools))]

    assert await found(TOOLS, "any", strategy=backwards, max_results=2) == ["convert", "tenki"]


async def test_the_search_tool_can_be_described_and_hooked_and_refuses_an_empty_search():
    model, hooks, seen = Script(search(" "), "done"), Hooks(), []
    hooks.on.before_tool_execute(tools="search_tools")(lambda ctx, args, **_: seen.append(args))
    options = ToolSearch(tool_description="Find.", parameter_description="Words.")
    await Agent(model, tools=TOOLS, capabilities=[options, hooks]).run("Go.")
    (offered,) = model.infos[0].function_tools
    assert offered.description == "Find."
    assert offered.parameters_json_schema["properties"]["queries"]["description"] == "Words."
    assert seen == [{"queries": [" "]}]
    assert "at least one query" in model.heard[1]


@pytest.mark.parametrize("options", [{"strategy": "regex"}, {"max_results": 0}, {"tools": print}])
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        ToolSearch(**options)
