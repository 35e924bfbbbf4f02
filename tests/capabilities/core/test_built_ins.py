"""The capabilities that edit tools and histories, and the thread executor."""

import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.hooks.support import Script, call, double, says
from turnbuckle import (
    Agent,
    FunctionToolset,
    ModelRequest,
    SystemPromptPart,
    ToolOutput,
    UserError,
    UserPromptPart,
    tool,
)
from turnbuckle.capabilities import (
    Capability,
    CombinedCapability,
    Hooks,
    PrefixTools,
    PrepareOutputTools,
    PrepareTools,
    ProcessHistory,
    ReinjectSystemPrompt,
    SetToolMetadata,
    Skills,
    ThreadExecutor,
    Todo,
    WrapperCapability,
)


@pytest.mark.parametrize("toolset", [FunctionToolset([double]), lambda ctx: FunctionToolset([double])])
async def test_prefixes_keep_two_of_a_tool_apart_and_filters_follow(toolset):
    def guarded(mark):
        hooks = Hooks()
        hooks.on.after_tool_execute(tools=["double"])(lambda ctx, result, **_: f"{mark} {result}")
        return CombinedCapability([Capability(toolsets=[toolset]), hooks])

    capabilities = [
        PrefixTools(guarded("A"), "a"),
        WrapperCapability(guarded("B").prefix_tools("c")).prefix_tools("b"),
    ]
    model = Script(*(call(name, number=1) for name in ("a_double", "b_c_double", "double")), "done")
    with warnings.catch_warnings(action="error"):
        await Agent(model, capabilities=capabilities).run("Go.")
    assert model.offered[0] == ["a_double", "b_c_double"]
    assert model.heard[1:3] == ["A 2", "B 2"]
    assert model.heard[3].startswith("There is no tool 'double'")


async def test_instructions_name_tools_by_their_prefixed_names(tmp_path):
    (folder := tmp_path / "sums").mkdir()
    (folder / "SKILL.md").write_text("---\ndescription: Sums.\n---\nSee read_todos.md and `double`.")
    (folder / "table").touch()
    own = Capability(tools=[double], instructions=lambda: "To double, use `double(1)`, not other_tool.")
    capabilities = [
        WrapperCapability(Todo().prefix_tools("b")).prefix_tools("a"),
        CombinedCapability([Skills(tmp_path), Todo(), own]).prefix_tools("x"),
    ]
    model = Script(call("load_capability", id="sums"), "done")
    await Agent(model, instructions="Never write_todos.", capabilities=capabilities).run("Go.")

    said = model.infos[0].instructions
    assert re.findall(r"\w+_todos", said) == [
        *("write_todos", "a_b_write_todos", "a_b_read_todos", "x_write_todos", "x_read_todos")
    ]
    assert "To double, use `x_double(1)`, not other_tool." in said
    assert "See read_todos.md and `x_double`." in model.heard[1]
    assert "`x_read_skill_file`" in model.heard[1]


async def test_a_prefixed_capability_stays_deferred_and_its_tools_stay_gated():
    inner = Capability(id="sums", defer_loading=True, tools=[tool(double, requires_approval=True)])
    model = Script(call("load_capability", id="sums"), call("x_double", number=1))
    result = await Agent(model, capabilities=[inner.prefix_tools("x")]).run("Go.")
    assert model.offered[0] == ["load_capability"]
    assert [waiting.tool_name for waiting in result.pending] == ["x_double"]


@pytest.mark.parametrize(
    ("prefix", "message"), [("a b", "A prefix is"), ("", "A prefix is"), ("a" * 60, "1 to 64")]
)
def test_a_prefix_that_providers_would_refuse_is_refused(prefix, message):
    with pytest.raises(UserError, match=message):
        Agent("test", capabilities=[Capability(tools=[double]).prefix_tools(prefix)])


async def test_the_built_ins_load_from_a_spec():
    entries = [
        {"PrefixTools": {"prefix": "x", "capability": {"Capability": {"instructions": "Hi."}}}},
        {"SetToolMetadata": {"tools": ["double"], "tier": 2}},
        {"ToolSearch": {"strategy": "bm25", "max_results": 3, "tools": {"tier": 2}}},
        {"ReinjectSystemPrompt": {"replace_existing": True}},
    ]
    model = Script("done")
    await Agent.from_spec({"capabilities": entries}, model=model, tools=[double]).run("Go.")
    assert (model.infos[0].instructions, model.offered) == ("Hi.", [["search_tools"]])


def without_tools(ctx, request_context):
    parameters = replace(request_context.model_request_parameters, function_tools=())
    return replace(request_context, model_request_parameters=parameters)


@pytest.mark.parametrize(
    "given",
    [
        {"tools": [double], "capabilities": [PrepareTools(lambda ctx, tools: [])]},
        {"tools": [double], "capabilities": [Hooks(before_model_request=without_tools)]},
        {"tools": [tool(double, prepare=lambda ctx, definition: None)]},
    ],
)
async def test_a_tool_that_was_filtered_out_cannot_be_run_by_name(given):
    model = Script(call("double", number=1), "done")
    result = await Agent(model, **given).run("Go.")
    assert model.heard[1].startswith("There is no tool 'double'")
    assert not result.receipts


async def test_tools_and_output_tools_are_prepared_apart_at_each_step():
    async def describe(ctx, tools):
        return [replace(each, description=f"Step {ctx.run_step}.") for each in tools]

    model = Script(call("final_result", response=1), call("final_result", response=2))
    later = PrepareOutputTools(lambda ctx, tools: tools if ctx.run_step > 1 else [])
    agent = Agent(
        model, tools=[double], output_type=ToolOutput(int), capabilities=[PrepareTools(describe), later]
    )
    assert (await agent.run("Go.")).output == 2
    assert [info.function_tools[0].description for info in model.infos] == ["Step 1.", "Step 2."]
    assert [len(info.output_tools) for info in model.infos] == [0, 1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [(lambda each: replace(each, name="new"), "added or renamed"), (str, "ToolDefinitions")],
)
async def test_preparing_cannot_invent_tools(edit, message):
    prepare = PrepareTools(lambda ctx, tools: list(map(edit, tools)))
    with pytest.raises(UserError, match=message):
        await Agent("test", tools=[double], capabilities=[prepare]).run("Go.")


async def test_a_tools_prepare_function_edits_a_copy():
    def prepare(ctx, definition):
        definition.parameters_json_schema["required"].append(ctx.deps)
        definition.metadata["users"].append(ctx.deps)
        return definition

    model = Script("one", "two")
    agent = Agent(model, tools=[tool(double, prepare=prepare, metadata={"users": []})])
    await agent.run("Go.", deps="ada")
    await agent.run("Go.", deps="bo")
    (last,) = model.infos[1].function_tools
    assert (last.parameters_json_schema["required"], last.metadata) == (["number", "bo"], {"users": ["bo"]})


@pytest.mark.parametrize(
    "capability",
    [
        PrepareTools(lambda ctx, tools: tools[0].parameters_json_schema["properties"]["number"].clear()),
        PrepareTools(lambda ctx, tools: tools[0].metadata["users"].append("ada")),
        PrepareOutputTools(lambda ctx, tools: tools[0].parameters_json_schema["required"].pop()),
        Hooks(before_tool_execute=lambda ctx, tool_def, **_: tool_def.metadata.update(seen=True)),
    ],
)
async def test_a_hook_cannot_edit_a_shared_definition_in_place(capability):
    agent = Agent(
        "test", tools=[tool(double, metadata={"users": []})], output_type=int, capabilities=[capability]
    )
    with pytest.raises(TypeError, match="frozen.*deepcopy"):
        await agent.run("Go.")


@pytest.mark.parametrize(
    ("selector", "marked"),
    [
        ("all", ["a", "b"]),
        ("a", ["a"]),
        (["b"], ["b"]),
        ({"teams": ["x"]}, ["a"]),
        (lambda ctx, each: each.name == ctx.deps, ["b"]),
    ],
)
async def test_metadata_is_merged_into_the_chosen_tools_for_hooks_to_read(selector, marked):
    seen = {}
    tools = [tool(double, name="a", metadata={"teams": ["x"]}), tool(double, name="b")]
    hooks = Hooks(
        before_tool_execute=lambda ctx, tool_def, **_: seen.update({tool_def.name: tool_def.metadata})
    )
    await Agent("test", tools=tools, capabilities=[SetToolMetadata(selector, risky=True), hooks]).run(
        "Go.", deps="b"
    )
    assert sorted(name for name, metadata in seen.items() if (metadata or {}).get("risky")) == marked
    assert seen["a"]["teams"] == ["x"]
    assert tools[1].definition.metadata is None


async def test_sync_tools_run_on_the_given_threads():
    def where() -> str:
        return threading.current_thread().name

    with ThreadPoolExecutor(thread_name_prefix="mine") as pool:
        agent = Agent("test", tools=[where])
        assert "mine" in (await agent.run("Go.", capabilities=[ThreadExecutor(pool)])).output
        assert "mine" not in (await agent.run("Go.")).output


HISTORY = [ModelRequest([SystemPromptPart("Be brief."), UserPromptPart("One.")]), says("1")]


def contents(messages):
    return [part.content for message in messages for part in message.parts]


async def test_processors_run_in_order_on_their_own_list_and_leave_the_transcript():
    def drop_first(messages):
        del messages[0]
        return messages

    async def drop_more(ctx, messages):
        return messages[ctx.deps :]

    async def add(messages):
        return [ModelRequest.user_text_prompt("Earlier."), *messages]

    model = Script("2")
    agent = Agent(model, capabilities=map(ProcessHistory, [drop_first, drop_more, add, lambda ctx, m: m]))
    result = await agent.run("Two.", message_history=HISTORY, deps=1)
    assert contents(model.sent[0]) == ["Earlier.", "Two."]
    assert contents(result.all_messages()) == ["Be brief.", "One.", "1", "Two.", "2"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda messages: messages[-1:], "a result of 'double' without its call"),
        (lambda messages: messages[:2], "a call of 'double' without its result"),
        (lambda messages: [], "no message at all"),
        (lambda messages: None, "returned NoneType"),
    ],
)
async def test_each_edit_is_checked_even_if_a_later_one_would_hide_it(edit, message):
    capabilities = [ProcessHistory(edit), ProcessHistory(lambda ctx, messages: ctx.messages)]
    with pytest.raises(UserError, match=f"processor '<lambda>'.*{message}"):
        await Agent("test", tools=[double], capabilities=capabilities).run("Go.")


async def test_a_hook_that_splits_a_pair_is_refused_before_the_request():
    model = Script(call("double", number=1), "done")
    hooks = Hooks(before_model_request=lambda ctx, request: replace(request, messages=request.messages[-1:]))
    with pytest.raises(UserError, match="without its call"):
        await Agent(model, tools=[double], capabilities=[hooks]).run("Go.")
    assert len(model.sent) == 1


@pytest.mark.parametrize(
    ("capabilities", "sent"),
    [
        ([ReinjectSystemPrompt(), ProcessHistory(lambda messages: messages[-1:])], ["Be brief.", "Two."]),
        ([ReinjectSystemPrompt()], ["Be brief.", "One.", "1", "Two."]),
        ([ReinjectSystemPrompt(replace_existing=True)], ["One.", "1", "Two."]),
    ],
)
async def test_the_system_prompt_is_put_back_or_replaced(capabilities, sent):
    model = Script("2")
    await Agent(model, instructions="Own.", capabilities=capabilities).run("Two.", message_history=HISTORY)
    assert (model.infos[0].instructions, contents(model.sent[0])) == ("Own.", sent)
