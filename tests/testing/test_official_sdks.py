"""The vendors' own SDKs judge what the scripted API sends, and write the requests that it reads."""

import json

import pytest

from turnbuckle.testing import Call, Error, Reply, ScriptedAPI, Usage

pytestmark = pytest.mark.slow  # the SDKs take seconds to import

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FULL = Reply(
    "Let me añadir that.",
    reasoning="Two sums are needed.",
    signature="c2VhbA==",
    calls=[Call("add", {"a": 1}, "first"), Call("add", '{"a":  2}')],
    usage=Usage(100, 20, cache_read=30, cache_write=10, reasoning=7),
)
CALLS = [("first", "add", {"a": 1}), ("call_1", "add", {"a": 2})]
HELLO = [{"role": "user", "content": "Hello"}]
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def api():
    with ScriptedAPI([]) as api:
        yield api


@pytest.fixture
def openai(api):
    from openai import OpenAI

    url = api.env["OPENAI_BASE_URL"]
    with OpenAI(base_url=url, api_key="dummy", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def anthropic(api):
    from anthropic import Anthropic

    url = api.env["ANTHROPIC_BASE_URL"]
    with Anthropic(base_url=url, api_key="dummy", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def google(api):
    from google.genai import Client

    with Client(api_key="dummy", http_options={"base_url": api.env["GOOGLE_GEMINI_BASE_URL"]}) as client:
        yield client


def chat(client, stream, messages=HELLO, **options):
    if not stream:
        return client.chat.completions.create(model="m", messages=messages, **options)
    options["stream_options"] = {"include_usage": True}
    with client.chat.completions.stream(model="m", messages=messages, **options) as events:
        return events.get_final_completion()


def respond(client, stream, items=HELLO, **options):
    if not stream:
        return client.responses.create(model="m", input=items, **options)
    with client.responses.stream(model="m", input=items, **options) as events:
        return list(events)[-1].response


def message(client, stream, messages=HELLO, **options):
    if not stream:
        return client.messages.create(model="m", max_tokens=9, messages=messages, **options)
    with client.messages.stream(model="m", max_tokens=9, messages=messages, **options) as events:
        return events.get_final_message()


def generate(client, stream, contents="Hello", **config):
    if not stream:
        return [client.models.generate_content(model="m", contents=contents, config=config)]
    return list(client.models.generate_content_stream(model="m", contents=contents, config=config))


def assert_second_request_reads_as_a_round_trip(api, name, stream):
    request = api.requests[1]
    assert (request.format, request.model, request.stream) == (name, "m", stream)
    assert request.instructions == "Be brief."
    assert request.user_texts == ["Hello"]
    assert "".join(request.assistant_texts) == FULL.text
    assert request.tools == {"add": SCHEMA}
    assert request.tool_required
    assert [(call.id, call.name, call.args) for call in request.tool_calls] == CALLS
    assert (request.tool_result_ids, request.tool_results) == (["first"], ["one"])


@either_way
def test_chat_completions(api, openai, stream):
    api.add(FULL, "Done")
    completion = chat(openai, stream)
    said, usage = completion.choices[0].message, completion.usage
    assert (said.content, said.reasoning_content) == (FULL.text, FULL.reasoning)
    assert [(c.id, c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls] == CALLS
    assert said.tool_calls[1].function.arguments == '{"a":  2}'
    assert completion.choices[0].finish_reason == "tool_calls"
    assert (usage.prompt_tokens, usage.completion_tokens) == (100, 20)
    assert usage.prompt_tokens_details.cached_tokens == 30

    result = {"role": "tool", "tool_call_id": "first", "content": "one"}
    history = [{"role": "developer", "content": "Be brief."}, *HELLO, said.to_dict(), result]
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}}]
    done = chat(openai, stream, history, tools=tools, tool_choice="required")
    assert done.choices[0].finish_reason == "stop"
    assert_second_request_reads_as_a_round_trip(api, "openai-chat", stream)


@either_way
def test_responses(api, openai, stream):
    api.add(FULL, Reply("Cut", finish="length"))
    response = respond(openai, stream)
    reasoning, _, *calls = response.output
    assert response.output_text == FULL.text
    assert (reasoning.summary[0].text, reasoning.encrypted_content) == (FULL.reasoning, FULL.signature)
    assert [(call.call_id, call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (response.usage.input_tokens, response.usage.output_tokens_details.reasoning_tokens) == (100, 7)

    result = {"type": "function_call_output", "call_id": "first", "output": "one"}
    history = [*HELLO, *(item.to_dict(warnings=False) for item in response.output), result]
    tools = [{"type": "function", "name": "add", "parameters": SCHEMA}]
    cut = respond(openai, stream, history, instructions="Be brief.", tools=tools, tool_choice="required")
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert_second_request_reads_as_a_round_trip(api, "openai-responses", stream)


@either_way
def test_responses_carry_namespaces_and_custom_calls(api, openai, stream):
    api.add(Reply(calls=[Call("add", namespace="mcp__host"), Call("apply_patch", "*** Begin", custom=True)]))
    group = {"type": "namespace", "name": "mcp__host", "tools": [{"type": "function", "name": "add"}]}
    named, custom = respond(openai, stream, tools=[group, {"type": "web_search"}]).output
    assert named.namespace == "mcp__host"
    assert (custom.type, custom.input) == ("custom_tool_call", "*** Begin")
    assert api.requests[0].tool_names == ["add"]


@either_way
def test_anthropic(api, anthropic, stream):
    api.add(FULL, Reply("Cut", finish="length"))
    said = message(anthropic, stream)
    thinking, text, *calls = said.content
    assert (thinking.thinking, thinking.signature, text.text) == (FULL.reasoning, FULL.signature, FULL.text)
    assert [(call.id, call.name, call.input) for call in calls] == CALLS
    assert said.stop_reason == "tool_use"
    assert (said.usage.input_tokens, said.usage.cache_read_input_tokens, said.usage.output_tokens) == (
        60,
        30,
        20,
    )

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "first", "content": "one"}]}
    history = [*HELLO, {"role": "assistant", "content": said.content}, result]
    tools = [{"name": "add", "input_schema": SCHEMA}]
    cut = message(anthropic, stream, history, system="Be brief.", tools=tools, tool_choice={"type": "any"})
    assert cut.stop_reason == "max_tokens"
    assert_second_request_reads_as_a_round_trip(api, "anthropic", stream)


@either_way
def test_gemini(api, google, stream):
    api.add(FULL, Reply("Cut", finish="length"))
    chunks = generate(google, stream)
    parts = [part for chunk in chunks for part in chunk.parts]
    calls = [part.function_call for part in parts if part.function_call]
    usage = chunks[-1].usage_metadata
    assert "".join(part.text for part in parts if part.thought) == FULL.reasoning
    assert "".join(part.text or "" for part in parts if not part.thought) == FULL.text
    assert [(call.id, call.name, call.args) for call in calls] == CALLS
    assert [(p.function_call.id, p.thought_signature) for p in parts if p.thought_signature] == [
        ("first", b"seal")
    ]
    assert (usage.prompt_token_count, usage.candidates_token_count, usage.thoughts_token_count) == (
        100,
        13,
        7,
    )

    result = {"function_response": {"id": "first", "name": "add", "response": {"output": "one"}}}
    cut = generate(
        google,
        stream,
        [
            {"role": "user", "parts": [{"text": "Hello"}]},
            {"role": "model", "parts": parts},
            {"role": "user", "parts": [result]},
        ],
        system_instruction="Be brief.",
        tools=[{"function_declarations": [{"name": "add", "parameters_json_schema": SCHEMA}]}],
        tool_config={"function_calling_config": {"mode": "ANY"}},
    )
    assert cut[-1].candidates[0].finish_reason == "MAX_TOKENS"
    assert_second_request_reads_as_a_round_trip(api, "google", stream)


@pytest.mark.parametrize(
    ("client", "ask", "raised"),
    [("openai", chat, "APIError"), ("anthropic", message, "APIError"), ("google", generate, "ClientError")],
)
@pytest.mark.parametrize("step", [Error(429, "Slow down"), Reply("So far", then=Error(429, "Slow down"))])
@either_way
def test_errors_raise_in_the_sdk(api, request, client, ask, raised, step, stream):
    api.add(step)
    with pytest.raises(Exception, match="Slow down") as caught:
        ask(request.getfixturevalue(client), stream)
    assert raised in [kind.__name__ for kind in caught.type.__mro__]


def test_a_responses_stream_fails_with_an_event(api, openai):
    api.add(Reply("So far", then=Error(429, "Slow down")))
    failed = respond(openai, stream=True)
    assert (failed.status, failed.error.code, failed.error.message) == (
        "failed",
        "rate_limit_exceeded",
        "Slow down",
    )


def test_an_exhausted_script_is_not_retried(api, openai):
    from openai import BadRequestError

    with pytest.raises(BadRequestError, match="exhausted: it has no step for request 1"):
        chat(openai.with_options(max_retries=3), stream=False)
    assert len(api.requests) == 1


def test_counting_tokens_and_listing_models_use_no_step(api, openai, anthropic, google):
    assert anthropic.messages.count_tokens(model="m", messages=HELLO).input_tokens > 0
    assert google.models.count_tokens(model="m", contents="Hello").total_tokens > 0
    assert list(openai.models.list()) == []
    assert api.requests == []
