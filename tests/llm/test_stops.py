"""Why a model stopped, and what its response cost."""

from decimal import Decimal

import pytest

from tests.llm.support import ANTHROPIC, GEMINI, RESPONSES, VLLM, ask, completion, sse, stream, whole
from turnbuckle import Agent
from turnbuckle.exceptions import (
    ContentFilterError,
    ModelHTTPError,
    ModelInvalidResponseError,
    TurnbuckleWarning,
)
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.store import MemoryStore
from turnbuckle.testing import Call, Reply

USE = {"type": "tool_use", "id": "a", "name": "stock", "input": {}}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(ran):
    def stock() -> int:
        ran.append("stock")
        return 7

    return lambda model: Agent(model, tools=[stock], store=MemoryStore())


def candidate(text, reason=None, **fields):
    return {"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": reason, **fields}]}


@pytest.mark.parametrize("model", [VLLM, RESPONSES, ANTHROPIC, GEMINI])
async def test_the_calls_of_a_refused_response_do_not_run(api, agent, ran, model):
    api.add(Reply(calls=[Call("stock")], finish="content_filter"), "ok")
    with pytest.raises(ContentFilterError):
        await agent(model).run("Count.")
    assert ran == []


async def test_nor_do_they_run_from_a_model_of_the_users_own(api, agent, ran):
    refused = ModelResponse([ToolCallPart("stock", {}, "a")], finish_reason="content_filter")
    agent, options = agent(FunctionModel(lambda messages, info: refused)), {"session_id": "s"}
    with pytest.raises(ContentFilterError):
        await agent.run("Count.", **options)
    api.add("ok")
    assert ((await agent.run("Go on.", model=ANTHROPIC, **options)).output, ran) == ("ok", [])
    assert "was not run" in api.requests[0].tool_results[0]


async def test_a_call_that_broke_its_schema_does_not_run(api, agent, ran):
    api.add(whole({"content": [USE], "stop_reason": "schema_enforcement_failed"}), "ok")
    assert ((await agent(ANTHROPIC).run("Count.")).output, ran) == ("ok", [])


@pytest.mark.parametrize(
    ("model", "body", "error"),
    [
        (GEMINI, candidate("Half", "ESCALATION"), ContentFilterError),
        (GEMINI, candidate("Half", "PUP_LIMITED_DISABLED"), ModelHTTPError),
        (GEMINI, candidate("Half", "MISSING_THOUGHT_SIGNATURE"), ModelHTTPError),
        (GEMINI, candidate("Half", "SOMETHING_NEW"), ModelInvalidResponseError),
        (ANTHROPIC, {"content": [USE], "stop_reason": "something_new"}, ModelInvalidResponseError),
        (RESPONSES, {"output": [], "status": "something_new"}, ModelInvalidResponseError),
    ],
)
async def test_a_stop_that_is_no_success_raises(api, agent, ran, model, body, error):
    api.add(whole(body))
    with pytest.raises(error):
        await agent(model).run("Count.")
    assert (ran, len(api.requests)) == ([], 1)


@pytest.mark.slow
async def test_every_stop_reason_in_the_vendors_sdks_is_known(api):
    from typing import get_args

    from anthropic.types import StopReason
    from google.genai.types import FinishReason

    replies = [(ANTHROPIC, {"content": [], "stop_reason": reason}) for reason in get_args(StopReason)]
    replies += [(GEMINI, candidate("a", reason.value)) for reason in list(FinishReason)[1:]]
    successes = []
    for model, body in replies:
        api.add(whole(body))
        try:
            response = await ask(model, settings={"max_retries": 0})
        except ModelHTTPError:
            continue
        if response.finish_reason == "stop":
            successes.append(body.get("stop_reason") or body["candidates"][0]["finishReason"])
    assert sorted(successes) == ["STOP", "end_turn", "stop_sequence", "tool_use"]


async def test_a_chat_servers_own_stop_reason_is_kept_and_reported(api):
    api.add(completion("something_new", content="Seven"))
    with pytest.warns(TurnbuckleWarning, match="unknown reason"):
        response = await ask(VLLM)
    assert (response.text, response.finish_reason) == ("Seven", None)
    assert response.provider_details == {"finish_reason": "something_new"}


async def test_gemini_is_continued_until_it_finishes(api):
    usage = {"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 3}}
    api.add(sse(candidate("One ", continuationToken="T1"), candidate("two ", "CONTINUATION") | usage))
    api.add(sse(candidate("three ", "CONTINUATION", continuationToken="T2") | usage))
    api.add(sse(candidate("four", "STOP") | usage))
    response = await stream(GEMINI)
    assert (response.text, response.finish_reason, response.usage.output_tokens) == (
        "One two three four",
        "stop",
        9,
    )
    assert [request.body.pop("continuationToken", None) for request in api.requests] == [None, "T1", "T2"]
    assert api.requests[0].body == api.requests[2].body


@pytest.mark.parametrize(("token", "requests"), [(None, 1), ("again", 33)])
async def test_an_answer_that_cannot_be_finished_counts_as_cut_off(api, token, requests):
    api.respond(lambda request: whole(candidate("a", "CONTINUATION", continuationToken=token)))
    assert ((await ask(GEMINI)).finish_reason, len(api.requests)) == ("length", requests)


@pytest.mark.parametrize("model", [VLLM, RESPONSES])
@pytest.mark.parametrize(
    "name", ["stock<|channel|>commentary", "functions.stock", "stock<\uff5ctool\u2581sep\uff5c>"]
)
async def test_a_name_is_cut_at_a_leaked_control_token(api, agent, ran, model, name):
    api.add(Call(name), "ok")
    async with agent(model).run_stream("Count.") as run:
        await run.get_output()
    assert (ran, api.requests[1].tool_calls[0].name) == (["stock"], "stock")


SEARCHED = {"type": "web_search_call", "action": {"type": "search"}}
OPENED = {"type": "web_search_call", "action": {"type": "open_page"}}
ANSWER = {"type": "message", "content": [{"text": "ok"}]}


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (
            ANTHROPIC,
            {
                "content": [{"type": "text", "text": "ok"}],
                "usage": {"server_tool_use": {"web_search_requests": 3}},
            },
        ),
        (RESPONSES, {"output": [SEARCHED, SEARCHED, OPENED, SEARCHED, ANSWER], "usage": {"input_tokens": 0}}),
        (GEMINI, candidate("ok", "STOP", groundingMetadata={"webSearchQueries": ["a", "b", "", "c"]})),
    ],
)
async def test_searches_are_counted(api, model, body):
    api.add(whole(body))
    assert (await Agent(model).run("Search.")).usage.web_searches == 3


async def test_searches_are_priced(api):
    usage = {"input_tokens": 2000, "output_tokens": 200, "server_tool_use": {"web_search_requests": 3}}
    api.add(whole({"content": [{"type": "text", "text": "ok"}], "usage": usage}))
    assert (await Agent(ANTHROPIC).run("Search.")).usage.cost == Decimal("0.039")


@pytest.mark.parametrize("field", ["num_cached_tokens", "cached_tokens", "prompt_cache_hit_tokens"])
async def test_cached_tokens_are_read_under_each_servers_name(api, field):
    api.add(completion(content="ok", usage={"prompt_tokens": 90, "completion_tokens": 1, field: 64}))
    assert (await ask(VLLM)).usage.cache_read_tokens == 64


@pytest.mark.parametrize(
    ("final", "counted"),
    [({"input_tokens": 0, "cache_read_input_tokens": 90}, 90), ({"input_tokens": 0}, 100)],
)
async def test_a_final_count_of_zero_stands_unless_every_input_count_is_zero(api, final, counted):
    start = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 100}}}
    end = {
        "type": "message_delta",
        "delta": {"stop_reason": "end_turn"},
        "usage": {"output_tokens": 5, **final},
    }
    api.add(sse(start, end))
    assert (await stream(ANTHROPIC)).usage.input_tokens == counted
