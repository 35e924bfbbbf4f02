"""Responses that look like an answer and are not one, and answers that are hard to read."""

import json
import warnings
from functools import partial

import pytest
from pydantic import BaseModel

from tests.llm.support import FORMATS, GEMINI, VLLM, delta, sse, whole
from turnbuckle import Agent
from turnbuckle.exceptions import TurnbuckleWarning, UnexpectedModelBehavior
from turnbuckle.output import NativeOutput, PromptedOutput
from turnbuckle.store import MemoryStore
from turnbuckle.testing import Call, Error, Reply

GROQ = "groq:llama-3.3-70b-versatile"
BAD_CALL = {"code": "tool_use_failed", "message": "sku is missing"}
CALL = '{"name": "stock", "arguments": {"sku": "K"}}'


class Count(BaseModel):
    units: int = 0
    note: str = ""


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(ran):
    def stock(sku: str) -> int:
        ran.append(sku)
        return 7

    return lambda model=VLLM, **options: Agent(model, tools=[stock], **options)


def last_said(request):
    return json.dumps((request.body.get("messages") or request.body["contents"])[-1])


@pytest.mark.parametrize("model", FORMATS)
async def test_an_answer_that_was_cut_off_is_marked(api, agent, model):
    api.add(Reply("The first ha", finish="length"), "All of it.")
    agent = agent(model, store=MemoryStore())
    with pytest.warns(TurnbuckleWarning, match="cut off.*max_tokens"):
        cut = await agent.run("Speak.", session_id="s")
    assert (cut.output, cut.truncated) == ("The first ha", True)
    assert (await agent.resume("s")).truncated
    with warnings.catch_warnings():
        warnings.simplefilter("error", TurnbuckleWarning)
        assert not (await agent.run("Again.", session_id="s")).truncated


@pytest.mark.parametrize(
    ("model", "invalid", "told"),
    [
        (GEMINI, whole({"candidates": [{"finishReason": "UNEXPECTED_TOOL_CALL"}]}), "not on offer"),
        (GEMINI, whole({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}), "not be parsed"),
        (GROQ, Error(400, body={"error": BAD_CALL}), "sku is missing"),
        (GROQ, sse(delta(content="Let me"), {"error": {**BAD_CALL, "status_code": 400}}), "sku is missing"),
    ],
)
async def test_a_call_that_the_provider_finds_invalid_costs_the_model_a_retry(
    api, agent, ran, model, invalid, told
):
    agent = partial(agent, model, model_settings={"max_retries": 0})
    api.add(invalid, Call("stock", {"sku": "K"}), "Seven.")
    assert ((await agent().run("Count.")).output, ran) == ("Seven.", ["K"])
    assert told in last_said(api.requests[1])

    api.respond(lambda request: invalid)
    with pytest.raises(UnexpectedModelBehavior, match=told):
        await agent(retries=2).run("Count.")
    assert len(api.requests) == 3 + 3


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"```json\n{CALL}\n```",
        f"[{CALL}]",
        '{"name": "stock", "parameters": {"sku": "K"}}',
        f'{{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}',
        f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>",
        '[TOOL_CALLS]stock[ARGS]{"sku": "K"}',
        "<function=stock><parameter=sku>K</parameter></function>",
    ],
)
async def test_a_call_written_as_text_neither_runs_nor_is_the_answer(api, agent, ran, text):
    api.add(text, Call("stock", {"sku": "real"}), "Seven.")
    assert ((await agent().run("Count.")).output, ran) == ("Seven.", ["real"])
    assert "Make a real tool call" in last_said(api.requests[1])


@pytest.mark.parametrize(
    "text",
    [
        f"A call looks like this: {CALL}",
        f"The template writes `<tool_call>{CALL}`.",
        '{"name": "a tool of the user\'s own", "arguments": {}}',
        '{"name": "stock", "units": 7}',
    ],
)
async def test_text_that_only_resembles_a_call_is_the_answer(api, agent, text):
    api.add(text)
    assert (await agent().run("Explain.")).output == text


@pytest.mark.parametrize("output_type", [Count, PromptedOutput(Count), NativeOutput(Count)])
@pytest.mark.parametrize("name", ["final_result", "stock"])
async def test_a_call_written_as_text_is_not_an_output_of_defaults(api, output_type, name):
    api.add(json.dumps({"name": name, "arguments": {"units": 7}}), '{"units": 7}')
    assert (await Agent(VLLM, output_type=output_type).run("Count.")).output == Count(units=7)


async def test_an_output_may_have_the_shape_of_a_call(api, agent):
    class Plan(BaseModel):
        name: str
        arguments: dict[str, str]

    api.add(CALL)
    assert (await agent(output_type=PromptedOutput(Plan)).run("Plan.")).output.name == "stock"


@pytest.mark.parametrize("note", ["plain", "```py\nx\n```"])
@pytest.mark.parametrize(
    "layout",
    ["%s", "```json\n%s", "Here:\r\n```JSON\r\n%s\r\n``", "```json%s```", "```\n%s\n```\nAnything else?"],
)
async def test_prompted_output_is_read_from_any_fence(api, layout, note):
    count = Count(units=7, note=note)
    api.add(layout % count.model_dump_json())
    assert (await Agent(VLLM, output_type=PromptedOutput(Count)).run("Count.")).output == count
