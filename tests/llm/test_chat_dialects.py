"""Chat Completions as the servers that imitate it really speak it."""

import json
import re
from decimal import Decimal

import pytest

from tests.llm.support import (
    CHAT,
    VLLM,
    ask,
    calls,
    completion,
    delta,
    frames,
    results,
    said,
    shown,
    sse,
    stream,
    whole,
)
from turnbuckle.exceptions import (
    ModelConnectionError,
    ModelContextWindowExceededError,
    ModelHTTPError,
    ModelInvalidResponseError,
    TurnbuckleWarning,
)
from turnbuckle.llm import LLM
from turnbuckle.messages import ToolCallPart
from turnbuckle.testing import Drop, Error, Hold, Raw, Reply, Usage

K1, K2 = '{"sku":"K1"}', '{"sku":"K2"}'
ONE, TWO, TWICE = [("stock", K1)], [("stock", K1), ("price", K2)], [("stock", K1), ("stock", K2)]
ONCE = {"max_retries": 0}


def tc(index=None, id=None, name=None, args=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": args}}


ASSEMBLY = {
    "no index": ([tc(None, "a", "stock", K1[:7]), tc(args=K1[7:]), tc(None, "b", "price", K2)], TWO),
    "index on some": ([tc(0, "a", "stock", K1[:7]), tc(args=K1[7:]), tc(None, "b", "price", K2)], TWO),
    "index always 0": ([tc(0, "a", "stock", ""), tc(0, "", None, K1), tc(0, "b", "price", K2)], TWO),
    "index from 1": ([tc(1, "a", "stock", ""), tc(1, args=K1)], ONE),
    "index rises with each fragment": ([tc(0, "a", "stock"), tc(1, args=K1[:7]), tc(2, args=K1[7:])], ONE),
    "interleaved": ([tc(0, "a", "stock"), tc(1, "b", "price"), tc(1, args=K2), tc(0, args=K1)], TWO),
    "interleaved by id": (
        [tc(id="a", name="stock"), tc(id="b", name="price"), tc(id="a", args=K1), tc(id="b", args=K2)],
        TWO,
    ),
    "no id": ([tc(0, "", "stock", K1), tc(1, "", "price", K2)], TWO),
    "neither id nor index": ([tc(name="stock", args=K1), tc(name="stock", args=K2)], TWICE),
    "one id, two indexes": ([tc(0, "a", "stock", K1), tc(1, "a", "stock", K2)], TWICE),
    "one id, no index": ([tc(None, "0", "stock", K1), tc(None, "0", "stock", K2)], TWICE),
    "numeric id": ([tc(0, 0, "stock", K1), tc(0, 1, "price", K2)], TWO),
    "id changes with each fragment": (
        [tc(0, "a", "stock"), tc(0, "b", args=K1[:7]), tc(0, "c", args=K1[7:])],
        ONE,
    ),
    "name repeated": (
        [tc(0, "a", "stock", K1[:7]), tc(0, "a", "stock", K1[7:]), tc(0, None, "stock", "")],
        ONE,
    ),
    "name in fragments": ([tc(0, "a", "st"), tc(0, None, "ock"), tc(0, args=K1)], ONE),
    "name after arguments": ([tc(0, "a", None, K1[:7]), tc(0, None, "stock", K1[7:])], ONE),
    "arguments as an object": ([tc(0, "a", "stock", {"sku": "K1"})], ONE),
    "arguments encoded twice": ([tc(0, "a", "stock", json.dumps(K1))], ONE),
    "placeholder first": ([tc(0, "a", "stock", "{}"), tc(0, args=K1[:7]), tc(0, args=K1[7:])], ONE),
    "placeholder last": ([tc(0, "a", "stock", K1), tc(0, args="{}")], ONE),
    "sent again whole": ([tc(0, "a", "stock", K1[:7]), tc(0, args=K1[7:]), tc(0, "a", "stock", K1)], ONE),
    "cumulative": ([tc(0, "a", "stock", K1[:3]), tc(0, args=K1[:7]), tc(0, args=K1)], ONE),
    "an empty entry at the end": ([tc(0, "a", "stock", K1), tc(1)], ONE),
    "cut off inside a look-alike": ([tc(0, "a", "stock", K1[:7]), tc(0, args=K1)], [("stock", K1[:7] + K1)]),
}


@pytest.mark.parametrize(("deltas", "expected"), ASSEMBLY.values(), ids=ASSEMBLY)
async def test_calls_are_assembled(api, deltas, expected):
    api.add(sse(*[delta(tool_calls=[entry]) for entry in deltas], delta("stop"), "[DONE]"))
    response = await stream(VLLM)
    assert calls(response) == expected
    assert response.finish_reason == "tool_call"


async def test_the_calls_of_a_whole_message_are_never_joined(api):
    api.add(completion(tool_calls=[tc(0, "a", "stock", K1), tc(0, "a", "stock", K1)]))
    assert calls(await ask(VLLM)) == ONE + ONE


async def test_the_legacy_function_call(api):
    api.add(completion("function_call", function_call={"name": "stock", "arguments": K1}))
    assert calls(await ask(VLLM)) == ONE


@pytest.mark.parametrize("empty", ["", None, "null", {}])
async def test_empty_arguments_go_back_as_an_object(api, empty):
    api.add(completion(tool_calls=[tc(0, "a", "list_bins", empty)]), "ok")
    response = await ask(VLLM)
    await ask(VLLM, "Hi", response, results(response))
    assert response.tool_calls[0].args in ("", "{}")
    assert api.requests[1].tool_calls[0].text == "{}"


@pytest.mark.parametrize("finish", ["length", "tool_calls"])
async def test_cut_off_arguments_stay_raw_and_go_back_valid(api, finish):
    cut = '{"bins":["A1","A2"'
    api.add(sse(delta(tool_calls=[tc(0, "a", "scrap", cut)]), delta(finish)), "ok")
    response = await stream(VLLM)
    await ask(VLLM, "Hi", response, results(response))
    assert calls(response) == [("scrap", cut)]
    assert api.requests[1].tool_calls[0].text == "{}"


async def test_a_call_cut_off_before_its_arguments_does_not_pass_for_one_with_none(api):
    api.add(sse(delta(tool_calls=[tc(0, "a", "scrap", "")]), delta("length")))
    assert calls(await stream(VLLM)) == [("scrap", "{")]


@pytest.mark.parametrize(
    ("model", "legal"),
    [
        ("anthropic:claude-haiku-4-5", r"[\w-]+"),
        ("vllm:mistralai/Mistral-Small", "[A-Za-z0-9]{9}"),
        (CHAT, ".{1,40}"),
        ("openai-responses:gpt-5.4", r"[\w-]{1,64}"),
    ],
)
async def test_ids_are_legal_distinct_and_stable(api, model, legal):
    turn = said(*[ToolCallPart("stock", K1, id) for id in ("call_0", "fn.stock:0", "fn.stock:1", "x" * 90)])
    for _ in range(2):
        await ask(model, "Hi", turn, results(turn))
    first, second = api.requests
    ids = [call.id for call in first.tool_calls]
    assert len(set(ids)) == 4
    assert all(re.fullmatch(legal, id) for id in ids)
    assert first.tool_result_ids == second.tool_result_ids == ids


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("echo", ["as_received", "reasoning_content", "reasoning", "never"])
async def test_reasoning_is_read_under_either_name_and_echoed_as_set(api, field, echo):
    api.add(
        sse(delta(**{field: "check "}), delta(**{field: "shelf"}, tool_calls=[tc(0, "a", "stock")]), "[DONE]")
    )
    api.add("ok")
    llm = LLM(VLLM, dialect={"echo_reasoning": echo})
    response = await stream(llm)
    await ask(llm, "Hi", response, results(response))
    echoed = {key: value for key, value in api.requests[1].body["messages"][1].items() if "reason" in key}
    assert (response.thinking, response.text) == ("check shelf", None)
    assert echoed == ({} if echo == "never" else {field if echo == "as_received" else echo: "check shelf"})


async def test_signed_reasoning_details_go_back_in_one_piece(api):
    block = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "E1"}
    fragments = [{**block, "text": "a"}, {**block, "text": "b"}, {**block, "signature": "S1"}, sealed]
    api.add(
        sse(
            *[delta(reasoning=f.get("text"), reasoning_details=[f]) for f in fragments],
            delta("stop", content="x"),
        )
    )
    api.add("ok")
    await ask("openrouter:a/b", "Hi", await stream("openrouter:a/b"), "More")
    replayed = api.requests[1].body["messages"][1]["reasoning_details"]
    assert replayed == [{**block, "text": "ab", "signature": "S1"}, sealed]


async def test_a_thought_signature_on_a_call_goes_back(api):
    extra = {"google": {"thought_signature": "G1"}}
    api.add(completion(tool_calls=[{**tc(0, "a", "stock", K1), "extra_content": extra}]), "ok")
    llm = LLM("gemini-3-flash", api_base=api.url)
    response = await ask(llm)
    await ask(llm, "Hi", response, results(response))
    assert api.requests[1].body["messages"][1]["tool_calls"][0]["extra_content"] == extra


@pytest.mark.parametrize(
    ("tags", "text", "expected"),
    [
        ("leading", "<think>count</think>Four", ("count", "Four")),
        ("leading", "\n<think>a<b</think>\n\nFour", ("a<b", "Four")),
        ("leading", "<think>unfinished</th", ("unfinished</th", None)),
        ("leading", "count</think>Four", (None, "count</think>Four")),
        ("leading", " <thin ice> and <think>", (None, " <thin ice> and <think>")),
        ("unopened", "count</think>Four", ("count", "Four")),
        ("unopened", "<think>count</think>Four", ("count", "Four")),
        ("off", "<think>a</think>", (None, "<think>a</think>")),
    ],
)
async def test_think_tags_at_every_split(api, tags, text, expected):
    llm = LLM(VLLM, dialect={"think_tags": tags})
    api.add(text)
    response = await ask(llm)
    assert (response.thinking, response.text) == expected
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(1, len(text)))]:
        api.add(Reply(pieces))
        events = []
        response = await ask(llm, emit=events.append)
        assert (response.thinking, response.text) == expected
        assert shown(events) == (expected[1] or "")


FOUR = delta(content="Four")
PAYLOAD = json.dumps(FOUR)
ACCEPTED = {
    "done with no finish reason": sse(FOUR, "[DONE]"),
    "finish reason with no done": sse(FOUR, delta("stop")),
    "dropped after the finish reason": sse(FOUR, delta("stop"), then=Drop()),
    "held open after done": sse(FOUR, "[DONE]", then=Hold()),
    "junk after done": sse(FOUR, "[DONE]", "{junk"),
    "no choices": sse({"choices": []}, {"choices": None}, {"choices": [{"delta": None}]}, FOUR, "[DONE]"),
    "empty finish reason": sse(delta("", content="Fo"), delta("eos", content="ur")),
    "both reasoning fields": sse(delta(reasoning="a", reasoning_content="a"), FOUR, "[DONE]"),
    "content as blocks": completion(
        content=[{"type": "thinking", "thinking": [{"text": "a"}]}, {"type": "text", "text": "Four"}]
    ),
    "message in a stream": sse({"choices": [{"message": {"content": "Four"}}]}, "[DONE]"),
    "message repeats the deltas": sse(FOUR, {"choices": [{"message": {"content": "Four"}}]}, "[DONE]"),
    "not streamed after all": completion(content="Four"),
    "blank keep-alives before a body": Raw(["\n", " \n", '{"choices":[{"message":{"content":"Four"}}]}']),
    "wrong content type": sse(FOUR, "[DONE]", content_type="application/json"),
    "byte order mark": Raw(["\ufeff", *frames(FOUR, "[DONE]")], bytewise=True),
    "no blank lines": Raw(f"data:{PAYLOAD}\ndata:[DONE]"),
    "lone carriage returns": Raw(f"data: {PAYLOAD}\r\rdata: [DONE]\r\r"),
    "data over several lines": Raw(
        f"data: {PAYLOAD[:11]}\r\ndata: {PAYLOAD[11:]}\r\n\r\ndata: [DONE]", bytewise=True
    ),
    "pings": Raw(["event: ping\ndata: ping\n\nretry: 5\nid: 1\ndata:\n\n", *frames("null", FOUR, "[DONE]")]),
    "not a number": sse('{"choices":[{"delta":{"content":"Four"},"logprobs":NaN}]}', "[DONE]"),
}


@pytest.mark.parametrize("reply", ACCEPTED.values(), ids=ACCEPTED)
async def test_streams_whose_meaning_is_clear(api, reply):
    api.add(reply)
    events = []
    response = await ask(VLLM, settings=ONCE, emit=events.append)
    assert response.text == shown(events) == "Four"
    assert response.thinking in (None, "a")
    assert response.finish_reason == "stop"


async def test_only_cr_and_lf_end_a_line(api):
    payload = json.dumps(delta("stop", content="a\u2028é\x85b"), ensure_ascii=False)
    api.add(Raw(f":\r\n\r\n: waiting\r\n\r\ndata: {payload}\r\n\r\n", bytewise=True))
    assert (await stream(VLLM)).text == "a\u2028é\x85b"


BUSY = {"code": 503, "message": "busy"}


@pytest.mark.parametrize(
    "reply",
    [
        sse({"error": BUSY}, "[DONE]"),
        sse(FOUR, {"error": BUSY, **delta("error")}),
        sse(FOUR, {"choices": [{"error": BUSY}]}),
        sse({"object": "error", **BUSY}),
        Raw(f"error: {json.dumps(BUSY)}\n\n"),
        whole({"error": BUSY}),
    ],
)
async def test_an_error_inside_a_200_is_an_error(api, reply):
    api.add(reply)
    with pytest.raises(ModelHTTPError, match="busy") as caught:
        await stream(VLLM, settings=ONCE)
    assert (caught.value.status_code, caught.value.retryable) == (503, True)


@pytest.mark.parametrize(
    "reply",
    [sse(FOUR), sse(FOUR, then=Drop()), Raw([*frames(FOUR), 'data: {"cho']), Raw(""), Raw(": hi\n\n")],
)
async def test_a_stream_that_stops_early_is_an_error(api, reply):
    api.add(reply)
    with pytest.raises(ModelConnectionError) as caught:
        await stream(VLLM, settings=ONCE)
    assert caught.value.retryable


@pytest.mark.parametrize("reply", [Raw("<html>Log in</html>"), whole({"ok": True}), sse({"choices": 3})])
async def test_what_is_not_the_format_is_an_error(api, reply):
    api.add(reply)
    with pytest.raises(ModelInvalidResponseError):
        await ask(VLLM)


@pytest.mark.parametrize(
    ("model", "dialect", "content"),
    [(VLLM, None, None), (VLLM, {"null_content": False}, ""), ("lmstudio:qwen3", None, "")],
)
async def test_the_content_of_a_message_that_only_calls(api, model, dialect, content):
    turn = said(ToolCallPart("stock", K1, "a"))
    await ask(LLM(model, dialect=dialect), "Hi", turn, results(turn))
    assert api.requests[0].body["messages"][1]["content"] == content


async def test_an_answer_put_in_the_reasoning_is_not_taken_for_text(api):
    api.add(completion(content="", reasoning_content='{"count":4}'))
    response = await ask("lmstudio:qwen3")
    assert (response.text, response.thinking) == (None, '{"count":4}')


async def test_a_refusal_is_not_an_answer(api):
    api.add(completion(refusal="No."))
    response = await ask(CHAT)
    assert (response.text, response.finish_reason) == ("No.", "content_filter")


async def test_usage_in_other_shapes(api):
    usage = {"prompt_tokens": "9", "completion_tokens": 2.0, "total_tokens": 15, "prompt_cache_hit_tokens": 3}
    api.add(sse({**FOUR, "x_groq": {"usage": {**usage, "cost": 0.25}}}, {"usage": {}}, "[DONE]"))
    got = (await stream("openrouter:a/b")).usage
    assert (got.input_tokens, got.output_tokens, got.cache_read_tokens) == (9, 6, 3)
    assert got.reported_cost == Decimal("0.25")


LONG = "bin " * 9000


async def test_a_prompt_that_the_server_cut_is_reported(api, recwarn):
    api.add(Reply("ok", usage=Usage(9010)), Reply("ok", usage=Usage(4096)))
    await ask("ollama:qwen3", LONG)
    assert not [warning for warning in recwarn if warning.category is TurnbuckleWarning]
    with pytest.warns(TurnbuckleWarning, match="read 4096 tokens.*OLLAMA_CONTEXT_LENGTH"):
        await ask("ollama:qwen3", LONG)


async def test_a_declared_window_is_checked_before_sending(api):
    with pytest.raises(ModelContextWindowExceededError, match="context_window of 4096"):
        await ask(LLM("ollama:qwen3", context_window=4096), LONG)
    assert api.requests == []


async def test_a_prompt_cut_down_to_nothing_is_not_retried(api):
    api.add(Error(500, "no user query found in messages"))
    with pytest.raises(ModelContextWindowExceededError):
        await ask("ollama:qwen3", LONG)
    assert len(api.requests) == 1
