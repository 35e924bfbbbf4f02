"""The wire formats under a whole turn."""

from itertools import permutations

import pytest

from tests.llm.judges import judge
from tests.llm.support import ANTHROPIC, CHAT, FORMATS, VLLM, completion, delta, sse, whole
from turnbuckle import Agent
from turnbuckle.exceptions import ModelEmptyResponseError
from turnbuckle.llm import LLM, FallbackModel
from turnbuckle.testing import Call, Error, Reply


@pytest.fixture
def ran():
    return []


@pytest.fixture
def stock(ran):
    def stock(sku: str = "all") -> int:
        ran.append(sku)
        return 7

    return stock


async def test_calls_with_bad_ids_all_run_and_move_to_another_provider(api, stock, ran):
    ids = ["call_0", "call_0", "", "fn.stock:0"]
    api.add(*[Call("stock", {"sku": f"K{n}"}, id) for n, id in enumerate(ids)], "done", "ok")
    first = await Agent(VLLM, tools=[stock]).run("Count.")
    await Agent(ANTHROPIC, tools=[stock]).run("Again.", message_history=first.all_messages())
    assert ran == ["K0", "K1", "K2", "K3"]
    sent = api.requests[-1].tool_result_ids
    assert len(set(sent)) == 4
    assert all(id.replace("_", "").isalnum() for id in sent)


@pytest.mark.parametrize(
    ("args", "finish"), [('{"sku":"K', "length"), ('{"sku":"K', "tool_calls"), ("", "length")]
)
async def test_a_cut_off_call_never_runs(api, stock, ran, args, finish):
    api.add(Reply(calls=[Call("stock", args)], finish=finish), Call("stock", ""), "done")
    assert (await Agent(VLLM, tools=[stock]).run("Count.")).output == "done"
    assert ran == ["all"]
    assert api.requests[1].tool_calls[0].text == "{}"


async def test_reasoning_alone_is_no_answer(api):
    api.respond(lambda request: completion(content="", reasoning_content='{"count":4}'))
    with pytest.raises(ModelEmptyResponseError, match="reasoning"):
        await Agent("lmstudio:qwen3").run("Count.")


async def test_a_paused_turn_goes_on(api):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "K1"}}
    api.add(whole({"content": [search], "stop_reason": "pause_turn"}), "Four")
    result = await Agent(ANTHROPIC).run("Count.")
    assert (result.output, result.usage.requests) == ("Four", 2)
    assert api.requests[1].body["messages"][-1] == {"role": "assistant", "content": [search]}


async def test_falling_back_in_mid_stream_repeats_no_tool_and_no_text(api, stock, ran):
    api.add(Call("stock"), Reply("The sh", then=Error(529)), "The shelf has 7")
    async with Agent(FallbackModel(ANTHROPIC, CHAT), tools=[stock]).run_stream("Count.") as run:
        texts = [text async for text in run.stream_text()]
        assert await run.get_output() == texts[-1] == "The shelf has 7"
    assert ran == ["all"]
    assert api.requests[2].tool_results == ["7"]


async def test_a_call_in_a_stream_that_then_fails_does_not_run(api, stock, ran):
    call = {"id": "a", "function": {"name": "stock", "arguments": "{}"}}
    api.add(sse(delta(tool_calls=[call]), {"error": "busy"}, "[DONE]"), "done")
    assert (await Agent(VLLM, tools=[stock]).run("Count.")).output == "done"
    assert ran == []


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), list(permutations(FORMATS, 2)))
def test_an_agents_conversation_follows_its_model(api, stock, ran, first, second):
    agent = Agent(first, tools=[stock], instructions="Be brief.")
    for model in (first, second, first):
        agent.llm = LLM(model)
        api.add(
            Reply(reasoning="" if model == CHAT else "hm", calls=[Call("stock", {"sku": model})]), "Seven"
        )
        assert agent.chat("Count.") == "Seven"
    assert ran == [first, second, first]
    assert len(api.requests[-1].tool_results) == 3
    for request in api.requests:
        judge(request)
