"""The ways to run an agent, against the scripted API on a socket."""

import asyncio
import contextvars
import os
import signal
import subprocess
import sys
import threading

import pytest

from turnbuckle import (
    Agent,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
    ToolCallPart,
    ToolFailed,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UsageLimits,
    UserError,
    tool,
)
from turnbuckle.exceptions import ContentFilterError, ModelEmptyResponseError
from turnbuckle.testing import Call, Error, Reply, ScriptedAPI, Usage

MODEL = "gpt-4o-mini"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_a_tool_turn_sends_instructions_tools_and_the_result(api):
    api.add(Call("add", {"a": 2, "b": 3}), "Five.")
    result = Agent(MODEL, instructions="Be brief.", tools=[add]).run_sync("2+3?")

    assert (result.output, result.status, result.runtime) == ("Five.", "completed", "native")
    first, second = api.requests
    assert (first.instructions, first.tool_names, first.user_texts) == ("Be brief.", ["add"], ["2+3?"])
    assert second.tool_results == ["5"]
    assert (result.usage.requests, result.usage.tool_calls, result.usage().total_tokens) == (2, 1, 30)
    assert [message.kind for message in result.all_messages()] == ["request", "response"] * 2


async def test_start_chat_and_achat_share_one_conversation_that_run_is_not_part_of(api):
    api.add("one", "two", "aside", "three")
    agent = Agent(MODEL)

    assert (agent.start("a"), agent.chat("b")) == ("one", "two")
    await agent.run("alone")
    assert await agent.achat("c") == "three"
    assert [request.user_texts for request in api.requests[2:]] == [["alone"], ["a", "b", "c"]]


async def test_a_history_survives_json_and_continues(api):
    api.add(Call("add", {"a": 1, "b": 1}), "Two.", "Still two.")
    agent = Agent(MODEL, tools=[add])
    first = await agent.run("1+1?")
    history = ModelMessagesTypeAdapter.validate_json(first.all_messages_json())
    second = await agent.run("Sure?", message_history=history)

    assert list(history) == list(first.all_messages())
    assert (api.requests[2].user_texts, api.requests[2].tool_results) == (["1+1?", "Sure?"], ["2"])
    assert (len(second.new_messages()), len(second.all_messages()), len(history)) == (2, 6, 4)


async def test_two_turns_can_branch_from_one_history(api):
    api.add("root", "left", "right")
    agent = Agent(MODEL)
    history = (await agent.run("start")).all_messages()
    left = await agent.run("go left", message_history=history)
    await agent.run("go right", message_history=history)

    assert api.requests[2].user_texts == ["start", "go right"]
    assert left.all_messages()[-1].text == "left"


async def test_calls_at_the_end_of_a_given_history_are_closed_and_never_run(api):
    ran = []
    history = [ModelRequest.user_text_prompt("x"), ModelResponse([ToolCallPart("wipe", {}, "c1")])]
    api.add("ok")
    await Agent(MODEL, tools=[tool(name="wipe")(lambda: ran.append(1))]).run("hi", message_history=history)

    assert ran == []
    assert "not run" in api.requests[0].tool_results[0]


async def test_a_finished_run_without_a_session_leaves_nothing_in_memory():
    agent = Agent("test", tools=[add])
    assert (await agent.run("hi")).session_id is None
    assert await agent.store.sessions() == []


async def test_concurrent_runs_keep_their_own_deps_and_history(api):
    api.respond(lambda request: request.tool_results[0] if request.tool_results else Call("whoami"))
    agent, everyone = Agent(MODEL, deps_type=str), asyncio.Barrier(20)

    @agent.tool
    async def whoami(ctx: RunContext[str]) -> str:
        await everyone.wait()
        return f"{ctx.deps}/{ctx.prompt}"

    results = await asyncio.gather(*(agent.run(f"p{n}", deps=f"u{n}") for n in range(20)))
    assert [result.output for result in results] == [f"u{n}/p{n}" for n in range(20)]


async def test_parallel_calls_overlap_and_their_results_keep_call_order(api):
    second_done = threading.Event()
    agent = Agent(MODEL)

    @agent.tool_plain
    def first() -> bool:
        return second_done.wait(10)  # on the loop, this would block the other for good

    @agent.tool_plain
    async def second() -> str:
        second_done.set()
        return "second"

    api.add(Reply(calls=[Call("first"), Call("second")]), "ok")
    await agent.run("go")
    assert api.requests[1].tool_results == ["true", "second"]


async def test_a_sequential_tool_makes_its_batch_run_in_order(api):
    order = []

    @tool(sequential=True)
    async def step(n: int) -> None:
        order.append(f"start {n}")
        await asyncio.sleep(0)
        order.append(f"end {n}")

    api.add(Reply(calls=[Call("step", {"n": 1}), Call("step", {"n": 2})]), "ok")
    await Agent(MODEL, tools=[step]).run("go")
    assert order == ["start 1", "end 1", "start 2", "end 2"]


async def test_empty_and_repeated_call_ids_all_run(api):
    ids = ["call_0", "call_0", "", "fn.add:0"]
    api.add(*(Call("add", {"a": n, "b": 0}, id) for n, id in enumerate(ids)), "ok")
    result = await Agent(MODEL, tools=[add]).run("go")

    assert api.requests[-1].tool_results == ["0", "1", "2", "3"]
    assert len({receipt.tool_call_id for receipt in result.receipts}) == 4


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (Call("count", {"bins": "many"}), "bins"),
        (Call("count", '{"bins":["A1","A2"'), "cut off"),
        (Reply(calls=[Call("count", "")], finish="length"), "cut off"),
        (Call("cuont"), "Did you mean 'count'"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model_and_does_not_run(api, bad, told):
    ran = []

    def count(bins: list[str] | None = None) -> None:
        ran.append(bins)

    api.add(bad, Call("count", {"bins": ["A1"]}), "ok")
    await Agent(MODEL, tools=[count]).run("go")
    assert ran == [["A1"]]
    assert told in api.requests[1].tool_results[0]


@pytest.mark.parametrize("retries", [0, 1, 3])
async def test_retries_are_bounded(api, retries):
    seen = []

    def picky(ctx: RunContext) -> None:
        seen.append((ctx.retry, ctx.last_attempt))
        raise ModelRetry("Not like that.")

    api.respond(lambda _: Call("picky"))
    with pytest.raises(UnexpectedModelBehavior, match=f"count of {retries}.*Not like that"):
        await Agent(MODEL, tools=[picky], retries=retries).run("go")
    assert seen == [(n, n == retries) for n in range(retries + 1)]


async def test_tool_failed_spends_no_retry(api):
    def flaky() -> None:
        raise ToolFailed("The shelf is locked.")

    api.add(Call("flaky"), Call("flaky"), "I could not.")
    result = await Agent(MODEL, tools=[flaky], retries=0).run("go")
    assert [receipt.status for receipt in result.receipts] == ["failed", "failed"]
    assert api.requests[2].tool_results == ["The shelf is locked."] * 2


@pytest.mark.parametrize("error", [KeyError("secret"), StopIteration()])
async def test_a_tool_that_raises_ends_the_turn_and_leaves_the_session_usable(api, error):
    def broken() -> None:
        raise error

    api.add(Reply(calls=[Call("broken"), Call("add", {"a": 1, "b": 2})]), "Hello again.")
    agent = Agent(MODEL, tools=[broken, add])
    with pytest.raises((KeyError, RuntimeError)):
        await agent.achat("go")

    assert await agent.achat("again") == "Hello again."
    assert api.requests[1].tool_results == ["The call ran and failed.", "3"]


async def test_a_turn_that_failed_at_the_model_resumes_without_repeating_tools(api):
    api.add(Call("add", {"a": 1, "b": 2}), Error(400), "Three.")
    agent = Agent(MODEL, tools=[add])
    with pytest.raises(Exception, match="400"):
        await agent.run("go", session_id="s")

    result = await agent.resume("s")
    assert (result.output, len(result.receipts)) == ("Three.", 1)


async def test_the_default_limit_ends_a_runaway_loop(api):
    api.respond(lambda _: Call("add", {"a": 1, "b": 1}))
    with pytest.raises(UsageLimitExceeded, match="request_limit of 50"):
        await Agent(MODEL, tools=[add]).run("go")
    assert len(api.requests) == 50


@pytest.mark.parametrize(
    "limit",
    [
        {"input_tokens_limit": 99},
        {"output_tokens_limit": 9},
        {"total_tokens_limit": 109},
        {"tool_calls_limit": 0},
    ],
)
async def test_a_limit_stops_the_turn_before_its_tools_run(api, limit):
    ran = []
    api.add(Reply(calls=[Call("mark")], usage=Usage(100, 10)))
    agent = Agent(MODEL, tools=[tool(name="mark")(lambda: ran.append(1))])
    with pytest.raises(UsageLimitExceeded, match=next(iter(limit))):
        await agent.run("go", usage_limits=UsageLimits(**limit))
    assert ran == []


@pytest.mark.parametrize(
    ("reply", "error", "says"),
    [
        (Reply(""), ModelEmptyResponseError, "empty"),
        (Reply(reasoning='{"count": 4}'), ModelEmptyResponseError, "reasoning only"),
        (Reply(finish="content_filter"), ContentFilterError, "withheld"),
    ],
)
async def test_no_answer_is_never_a_success(api, reply, error, says):
    api.respond(lambda _: reply)
    with pytest.raises(error, match=says):
        await Agent(MODEL).run("go")


@pytest.mark.parametrize("prompt", ["", " \n", [], [""], 7, None])
async def test_an_empty_or_wrong_prompt_is_refused_before_it_is_stored(prompt):
    agent = Agent("test")
    with pytest.raises(UserError, match="prompt"):
        await agent.run(prompt, session_id="s")
    assert await agent.store.sessions() == []


async def test_mistakes_name_their_fix():
    with pytest.raises(UserError, match="Did you mean 'message_history'"):
        await Agent("test").run("hi", mesage_history=[])
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        Agent("test", model_settings={"temprature": 0})
    with pytest.raises(UserError, match="not both"):
        await Agent("test").run("hi", session_id="s", message_history=[])
    with pytest.raises(UserError, match="one setting"):
        Agent("test", llm="gpt-4o")
    with pytest.raises(UserError, match="shared store"):
        await Agent("test").resume("elsewhere")


async def test_changes_to_the_agent_apply_from_the_next_turn(api):
    api.add("a", "b")
    agent = Agent(MODEL, instructions="Old.")
    await agent.run("hi")
    agent.instructions, agent.llm = "New.", "gpt-4o"
    agent.tools.append(add)

    @agent.instructions
    async def greet(ctx) -> str:
        return f"Greet {ctx.deps}."

    await agent.run("hi", deps="the user", instructions="Once.", model_settings={"temperature": 0.5})
    sent = api.requests[1]
    assert (sent.model, sent.tool_names, sent.body["temperature"]) == ("gpt-4o", ["add"], 0.5)
    assert sent.instructions == "New.\n\nOnce.\n\nGreet the user."
    assert agent.instructions == "New."


def test_sync_calls_work_in_a_running_loop_after_a_closed_one_and_inside_a_tool(api):
    api.add("in a loop", "after it", Call("ask"), "inner", "outer")
    agent = Agent(MODEL)

    async def notebook_cell():
        return agent.run_sync("hi").output

    async def ask() -> str:
        return agent.run_sync("nested").output

    assert asyncio.run(notebook_cell()) == "in a loop"
    assert agent.run_sync("hi").output == "after it"
    assert agent.run_sync("hi", tools=[ask]).output == "outer"
    assert api.requests[0].connection == api.requests[1].connection


def test_context_variables_reach_sync_tools():
    user = contextvars.ContextVar("user")
    user.set("u-7")
    assert "u-7" in Agent("test", tools=[tool(name="who")(lambda: user.get())]).run_sync("hi").output


INTERRUPTED_SCRIPT = """
import asyncio
from turnbuckle import Agent
from turnbuckle.models.test import TestModel

async def slow() -> None:
    print("running", flush=True)
    await asyncio.Event().wait()

agent = Agent("test", tools=[slow])
try:
    agent.chat("go")
except KeyboardInterrupt:
    result = agent.run_sync("next", session_id=agent.session_id, model=TestModel(call_tools=[]))
    print(result.all_messages()[2].parts[0].outcome, result.status)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_cancels_a_sync_turn_and_the_next_one_works():
    command = [sys.executable, "-W", "error", "-c", INTERRUPTED_SCRIPT]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as child:
        assert child.stdout.readline() == "running\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=30) == ("interrupted completed\n", "")


async def test_agents_that_share_a_name_and_a_session_id_do_not_share_an_endpoint(api, monkeypatch):
    api.add("first")
    await Agent(MODEL, name="support").run("hi", session_id="s")
    with ScriptedAPI(["second"]) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.env["OPENAI_BASE_URL"])
        assert (await Agent(MODEL, name="support").run("hi", session_id="s")).output == "second"


def test_an_edit_inside_the_extra_settings_applies_from_the_next_turn(api):
    api.add("One.", "Two.")
    agent = Agent("gpt-4o", model_settings={"extra_headers": {"x-ticket": "first"}})
    agent.start("Hello")
    agent.model_settings["extra_headers"]["x-ticket"] = "second"
    agent.start("Hello")
    assert [request.headers["x-ticket"] for request in api.requests] == ["first", "second"]
