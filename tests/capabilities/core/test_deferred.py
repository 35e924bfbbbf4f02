"""Deferred capabilities: what loads when, and how the history says so."""

from dataclasses import dataclass

import pytest

from tests.hooks.support import Script, call, double
from turnbuckle import (
    LLM,
    Agent,
    FunctionToolset,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    Policy,
    SkipToolExecution,
    ToolApproved,
    ToolCallPart,
    ToolReturnPart,
    WebSearchTool,
    tool,
)
from turnbuckle.capabilities import AbstractCapability, Capability, CombinedCapability, Hooks, ProcessHistory
from turnbuckle.testing import Call, ScriptedAPI


def load(id):
    return call("load_capability", id=id)


def deferred(id, *tools, **more):
    return Capability(id=id, description=f"For {id}.", tools=tools, defer_loading=True, **more)


@dataclass
class Everything(AbstractCapability):
    id: str = "all"
    description: str = "Has one\n  of each."
    defer_loading: bool = True

    def get_instructions(self):
        return ["Be careful.", lambda ctx: f"Serve {ctx.deps}."]

    def get_model_settings(self):
        return {"seed": 7}

    def get_toolset(self):
        return FunctionToolset([double])

    def get_native_tools(self):
        return [WebSearchTool()]

    async def after_tool_execute(self, ctx, *, result, **_):
        return f"checked {result}"


async def test_each_part_arrives_with_the_load_and_not_before():
    model = Script(call("double", number=1), load("all"), call("double", number=1), "done")
    await Agent(model, capabilities=[Everything()], policy=Policy()).run("Go.", deps="ada")
    assert {info.instructions for info in model.infos} == {
        "The following capabilities are deferred and can be loaded using the `load_capability` tool:\n"
        "- all: Has one of each."
    }
    assert model.heard[1].startswith("There is no tool 'double'.")
    assert model.heard[2].split("\n\n") == [
        "Loaded all. Its tools are now available.",
        "Be careful.",
        "Serve ada.",
    ]
    assert "Serve ada." in repr(model.sent[3])
    assert model.heard[3] == "checked 2"
    assert model.offered == [["load_capability"]] * 2 + [["load_capability", "double"]] * 2
    assert [info.model_settings for info in model.infos] == [None, None, {"seed": 7}, {"seed": 7}]
    assert [len(info.model_request_parameters.native_tools) for info in model.infos] == [0, 0, 1, 1]


async def test_a_tool_cannot_run_in_the_response_that_loads_it():
    both = ModelResponse([*load("all").parts, ToolCallPart("double", {"number": 1})])
    model = Script(both, "done")
    await Agent(model, capabilities=[Everything()]).run("Go.")
    assert model.heard[1].startswith("There is no tool 'double'.")


async def test_run_hooks_fire_at_the_end_only_if_loaded_by_then():
    def hooks(id):
        return Hooks(
            id=id,
            defer_loading=True,
            after_run=lambda ctx, result: ctx.deps.append(f"after {id}"),
            run_error=lambda ctx, error: ctx.deps.append(f"error {id}") or 1 / 0,
        )

    agent, log = (
        Agent(Script(load("a"), "done", load("b"), OSError()), capabilities=[hooks("a"), hooks("b")]),
        [],
    )
    await agent.run("Go.", deps=log)
    with pytest.raises(ZeroDivisionError):
        await agent.run("Go.", deps=log)
    assert log == ["after a", "error b"]


async def test_the_context_says_what_is_loaded_and_whose_code_runs():
    seen = []

    def note(ctx):
        seen.append((ctx.loaded_capability_ids, ctx.available_capability_ids, ctx.capability_loaded))

    watcher = Hooks(id="on", before_model_request=lambda ctx, request: note(ctx))
    model = Script(load("a"), call("note"), "done")
    agent = Agent(
        model, tools=[tool(note, takes_ctx=True)], capabilities=[watcher, deferred("a"), deferred("b")]
    )
    await agent.run("Go.")
    assert seen[:3] == [(set(), {"on"}, True), ({"a"}, {"on", "a"}, True), ({"a"}, {"on", "a"}, None)]


async def test_loads_are_read_from_history_and_not_kept_by_the_agent():
    model = Script(load("all"), "one", "two", "three", "four", "five")
    agent = Agent(model, capabilities=[Everything()])
    saved = (await agent.run("Go.")).all_messages_json()
    history = ModelMessagesTypeAdapter.validate_json(saved)
    await Agent(model, capabilities=[Everything()]).run("More.", message_history=history)
    await agent.run("Afresh.")
    await agent.run("Trimmed.", message_history=[history[0], history[3]])
    await Agent(model, capabilities=[deferred("other")]).run("Gone.", message_history=history)
    assert ["double" in names for names in model.offered[2:]] == [True, False, False, False]


async def test_a_load_outlasts_a_suspension():
    model = Script(load("a"), call("double", number=2), "done")
    agent = Agent(model, capabilities=[deferred("a", tool(double, requires_approval=True))])
    waiting = await agent.run("Go.")
    await agent.resume(waiting.session_id, {waiting.pending[0].id: ToolApproved()})
    assert model.heard[-1] == 4


async def test_trimming_a_load_from_requests_keeps_its_guards_and_it_can_be_loaded_again():
    model = Script(load("all"), call("double", number=1), load("all"), "done")
    trim = ProcessHistory(lambda messages: messages[:1] + messages[1:][-2:])
    await Agent(model, capabilities=[trim, Everything()]).run("Go.")
    assert "Be careful." not in repr(model.sent[2])
    assert model.heard[2] == "checked 2"
    assert "Be careful." in model.heard[3]
    assert model.offered[3] == ["load_capability", "double"]


async def test_a_load_that_fails_or_is_refused_loads_nothing():
    def refuse(ctx, *, args, **_):
        if args["id"] == "all":
            raise ModelRetry("Not for you.")

    model = Script(load("al"), load("all"), "done")
    await Agent(model, retries=2, capabilities=[Hooks(before_tool_execute=refuse), Everything()]).run("Go.")
    assert "Did you mean 'all'?" in model.heard[1]
    assert model.offered[-1] == ["load_capability"]


async def test_what_a_hook_made_of_a_load_is_what_counts():
    def guard(ctx, *, args, **_):
        if args["id"] == "all":
            raise SkipToolExecution("Not for you.")
        return {"id": "basic"}

    model = Script(load("all"), load("admin"), "done")
    tiers = [deferred(id, tool(double, name=id)) for id in ("admin", "basic")]
    await Agent(model, capabilities=[Hooks(before_tool_execute=guard), Everything(), *tiers]).run("Go.")
    assert model.offered[-1] == ["load_capability", "basic"]


async def test_a_load_can_be_written_into_a_history_by_hand():
    history = [
        ModelRequest.user_text_prompt("Go."),
        ModelResponse([ToolCallPart("load_capability", {"id": "all"}, "1")]),
        ModelRequest([ToolReturnPart("load_capability", "ok", "1")]),
    ]
    model = Script("done")
    await Agent(model, capabilities=[Everything()]).run(message_history=history)
    assert model.offered == [["load_capability", "double"]]


async def test_loading_needs_no_approval_under_a_strict_policy():
    agent = Agent(Script(load("a"), "done"), capabilities=[deferred("a")], policy=Policy(strict=True))
    assert (await agent.run("Go.")).output == "done"


async def test_a_deferred_group_loads_its_members_but_not_those_deferred_themselves():
    members = [Capability(instructions="Member."), deferred("inner", double)]
    model = Script(load("inner"), load("group"), load("inner"), "done")
    await Agent(model, capabilities=[CombinedCapability(members, id="group", defer_loading=True)]).run("Go.")
    assert "Load that first" in model.heard[1]
    assert "Member." in model.heard[2]
    assert ["double" in names for names in model.offered] == [False, False, False, True]


async def test_a_deferred_toolset_is_not_opened_until_it_is_loaded():
    log = []

    class Remote(FunctionToolset):
        async def __aenter__(self):
            log.append(f"opened after {len(model.sent)} requests")

        async def __aexit__(self, *_):
            log.append("closed")

        async def get_tools(self, ctx):
            return await super().get_tools(ctx)

    model = Script(load("a"), call("double", number=1), "done")
    await Agent(model, capabilities=[deferred("a", toolsets=[Remote([double])])]).run("Go.")
    assert log == ["opened after 1 requests", "closed"]


@pytest.mark.parametrize(
    ("name", "path"),
    [("openai-chat:m", "/v1"), ("openai-responses:m", "/v1"), ("anthropic:m", ""), ("google:m", "")],
)
async def test_loads_and_searches_only_extend_what_was_sent(name, path):
    def named(name, **options):
        return tool(double, name=name, **options)

    script = [
        Call("own", {"number": 1}),
        Call("load_capability", {"id": "freight"}),
        Call("search_tools", {"queries": ["rare"]}),
        Call("load_capability", {"id": "returns"}),
        "done",
    ]
    capabilities = [deferred(id, named(f"{id}_tool"), instructions="Mind.") for id in ("returns", "freight")]
    with ScriptedAPI(script) as api:
        model = LLM(name, api_base=api.url + path, api_key="dummy")
        tools = [named("rare", defer_loading=True), named("own")]
        await Agent(model, instructions="Help.", tools=tools, capabilities=capabilities).run("Go.")
    last = api.requests[-1]
    assert last.tool_names == [
        "own",
        "load_capability",
        "search_tools",
        "freight_tool",
        "rare",
        "returns_tool",
    ]
    assert [len(request.tools) for request in api.requests] == [3, 3, 4, 5, 6]
    for request in api.requests:
        assert request.instructions == last.instructions
        assert list(request.tools.items()) == list(last.tools.items())[: len(request.tools)]
        assert request.tool_results == last.tool_results[: len(request.tool_results)]
