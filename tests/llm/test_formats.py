"""What holds in all four formats, with the vendors' SDK types judging every request."""

import json
import re
import warnings
from dataclasses import replace
from itertools import permutations

import pytest

from tests.llm.judges import judge
from tests.llm.support import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    GEMINI,
    RESPONSES,
    STOCK,
    ask,
    results,
    said,
    shown,
    user,
)
from turnbuckle import messages as m
from turnbuckle.exceptions import TurnbuckleWarning, UnsupportedSettingWarning, UserError
from turnbuckle.llm import LLM
from turnbuckle.models import ModelRequestParameters
from turnbuckle.testing import Call, Reply, Usage
from turnbuckle.turn.definitions import OutputObjectDefinition
from turnbuckle.usage import RequestUsage

pytestmark = pytest.mark.filterwarnings("error::turnbuckle.exceptions.TurnbuckleWarning")

PNG, PDF, WAV = (m.BinaryContent(b"data", kind) for kind in ("image/png", "application/pdf", "audio/wav"))
SIGNATURES = dict(zip(FORMATS, ("Y2hhdCEh", "cmVzcG9u", "Y2xhdWRl", "Z2VtaW5p"), strict=True))


def saved_and_loaded(history):
    return list(m.ModelMessagesTypeAdapter.validate_json(m.ModelMessagesTypeAdapter.dump_json(history)))


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_reads_the_same_streamed_or_whole(api, model, streamed):
    wanted = [Call("stock", {"sku": "K1"}), Call("stock", {"sku": "é"})]
    api.add(Reply("Let me look.", reasoning="check shelf", calls=wanted, usage=Usage(30, 9, cache_read=20)))
    events = []
    response = await ask(model, function_tools=[STOCK], emit=events.append if streamed else None)
    assert (response.thinking, response.text) == ("check shelf", "Let me look.")
    assert [call.args_as_dict() for call in response.tool_calls] == [call.value for call in wanted]
    assert response.usage == RequestUsage(input_tokens=30, output_tokens=9, cache_read_tokens=20)
    assert (response.finish_reason, api.requests[0].stream) == ("tool_call", streamed)
    if streamed:
        assert shown(events) == response.text
        for kind in ("part_start", "part_end"):
            told = sorted((event.index, event.part.part_kind) for event in events if event.event_kind == kind)
            assert told == [(index, part.part_kind) for index, part in enumerate(response.parts)]


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("finish", ["stop", "length", "content_filter"])
async def test_finish_reasons(api, model, finish):
    api.respond(lambda request: Reply("The", finish=finish))
    assert (await ask(model)).finish_reason == (await ask(model, emit=[].append)).finish_reason == finish


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), list(permutations(FORMATS, 2)))
async def test_a_conversation_moves_to_another_format_and_back(api, first, second):
    history = [user("Count K0 to K3.")]
    for step, model in enumerate([first, second, first, second]):
        wanted = [Call("stock", {"sku": f"K{step}"}, f"fn.stock:{step}"), Call("stock", {"sku": "spare"})]
        api.add(
            Reply(f"Step {step}.", reasoning=f"thought {step}", signature=SIGNATURES[model], calls=wanted)
        )
        emit = [].append if step in (0, 3) else None
        response = await ask(model, *history, emit=emit, instructions="Be brief.", function_tools=[STOCK])
        history = saved_and_loaded([*history, response, results(response, f"{step} left")])
    for step, request in enumerate(api.requests):
        # OpenAI neither sends nor takes this field. It goes back only to a server that sent it.
        standard = json.loads(re.sub(r', "reasoning_content": "[^"]*"', "", json.dumps(request.body)))
        judge(replace(request, body=standard))
        assert request.instructions == "Be brief."
        assert [call.value["sku"] for call in request.tool_calls[::2]] == [f"K{n}" for n in range(step)]
        assert request.tool_results[::2] == [f"{n} left" for n in range(step)] or request.format == "google"
        assert request.tool_result_ids == [call.id for call in request.tool_calls]
        assert len(set(request.tool_result_ids)) == 2 * step
        assert all(f"{n} left" in json.dumps(request.body) for n in range(step))
    for step, (own, other) in {2: (first, second), 3: (second, first)}.items():
        sent = json.dumps(api.requests[step].body)
        assert (f"thought {step - 2}" if own == CHAT else SIGNATURES[own]) in sent
        assert SIGNATURES[other] not in sent
        assert f"thought {step - 1}" not in sent


@pytest.mark.slow
@pytest.mark.parametrize("model", FORMATS)
async def test_the_judge_can_fail(api, model):
    api.strict = False
    await ask(model, settings={"extra_body": {"tools": [{"type": "function", "nmae": "a"}]}})
    with pytest.raises((AssertionError, ValueError)):
        judge(api.requests[0])


@pytest.mark.slow
@pytest.mark.parametrize("model", FORMATS)
async def test_a_request_with_everything_in_it(api, model):
    api.strict = model != CHAT  # where this model refuses tools while it thinks
    turn = said(m.ToolCallPart("stock", {"sku": "K1"}, "a"), m.ToolCallPart("stock", "{", "b"))
    answers = [m.ToolReturnPart("stock", {"n": 7}, "a", files=[PNG]), m.RetryPromptPart("Bad.", "stock", "b")]
    notes = m.BinaryContent("bin 7".encode("utf-16"), "text/csv", "notes.csv")
    await ask(
        model,
        m.ModelRequest([m.SystemPromptPart("Old rules.")]),
        user("Look \ud83d", PNG, PDF, notes, m.ImageUrl("https://files.invalid/a.png")),
        turn,
        m.ModelRequest(answers),
        said(m.TextPart("Seven")),
        m.ModelRequest([m.RetryPromptPart("Use JSON.")]),
        settings={"max_tokens": 5000, "thinking": "low", "tool_choice": "auto", "parallel_tool_calls": True},
        emit=[].append,
        instructions="New rules.",
        function_tools=[STOCK, replace(STOCK, name="exact", strict=True)],
        output_mode="native",
        output_object=OutputObjectDefinition(STOCK.parameters_json_schema),
    )
    request = api.requests[0]
    judge(request)
    assert request.instructions == "New rules.\n\nOld rules."
    assert request.output_schema["required"] == ["sku"]
    assert "File notes.csv:\nbin 7" in "".join(request.user_texts)
    assert json.dumps(request.body).count(PNG.base64) == 3


@pytest.mark.parametrize(
    ("model", "takes"), [(CHAT, True), (RESPONSES, False), (ANTHROPIC, False), (GEMINI, True)]
)
async def test_audio_is_sent_or_refused_early(api, model, takes):
    if takes:
        await ask(model, user(WAV))
        assert WAV.base64 in json.dumps(api.requests[0].body)
    else:
        with pytest.raises(UserError, match="cannot be sent audio/wav"):
            await ask(model, user(WAV))
        assert api.requests == []


@pytest.mark.parametrize("model", FORMATS)
async def test_a_file_from_a_tool_or_an_old_prompt_does_not_block_the_session(api, model):
    archive, turn = m.BinaryContent(b"data", "application/zip"), said(m.ToolCallPart("stock", None, "a"))
    returned = m.ModelRequest([m.ToolReturnPart("stock", "7", "a", files=[archive])])
    with pytest.warns(TurnbuckleWarning, match="cannot be sent application/zip"):
        await ask(model, user(archive), "Never mind that.", turn, returned)
    assert json.dumps(api.requests[0].body).count("left out here: application/zip") == 2


@pytest.mark.parametrize("model", FORMATS)
async def test_an_output_tool_is_required_when_text_will_not_do(api, model):
    await ask(model, output_mode="tool", output_tools=[STOCK], allow_text_output=False)
    assert (api.requests[0].tool_names, api.requests[0].tool_required) == (["stock"], True)


@pytest.mark.parametrize("model", FORMATS)
async def test_results_follow_their_calls_in_order_and_lead_the_notes(api, model):
    turn = said(m.ToolCallPart("stock", None, "a"), m.ToolCallPart("stock", None, "b"))
    late, early = (m.ModelRequest([m.ToolReturnPart("stock", f"result {id}", id)]) for id in "ab")
    await ask(model, "Hi", turn, early, "a note", late)
    sent = json.dumps(api.requests[0].body)
    assert sent.index("result a") < sent.index("result b") < sent.index("a note")


@pytest.mark.parametrize("model", FORMATS)
async def test_what_is_empty_is_left_out(api, model):
    turn = said(m.TextPart(""), m.ToolCallPart("stock", None, "a"))
    await ask(model, "Hi", said(), " ", said(m.ThinkingPart("hm"), m.TextPart("\n")), turn, results(turn))
    request = api.requests[0]
    assert (request.user_texts, list(filter(None, request.assistant_texts))) == (["Hi"], [])
    assert len(request.body.get("messages") or request.body.get("input") or request.body["contents"]) == 3


@pytest.mark.parametrize("model", FORMATS)
async def test_each_message_and_tool_is_encoded_once(api, model):
    encodings = []

    class Counted:
        def __str__(self):
            encodings.append(self)
            return "seven"

    turn = said(m.ToolCallPart("stock", None, "a"))
    history = m.MessageList([user("Hi"), turn, results(turn, Counted())])
    tool = replace(STOCK, parameters_json_schema={"type": "object", "description": Counted()})
    parameters = ModelRequestParameters(function_tools=[tool])
    for _ in range(3):
        history += [await LLM(model).request(history, {}, parameters), user("More")]
    assert len(encodings) == 2


EVERY_SETTING = {
    "max_tokens": 4321,
    "temperature": 0.11,
    "top_p": 0.22,
    "top_k": 3333,
    "seed": 4444,
    "presence_penalty": 0.55,
    "frequency_penalty": 0.66,
    "logit_bias": {"7777": 1},
    "stop_sequences": ["HALT"],
    "parallel_tool_calls": False,
    "tool_choice": "required",
    "thinking": "high",
    "service_tier": "auto",
}


@pytest.mark.parametrize(
    "model", [*FORMATS, "gpt-4o", "o3", "claude-opus-5-5", "gemini-2.0-flash", "ollama:a", "xai:grok-4"]
)
async def test_a_setting_is_sent_or_reported(api, model):
    api.strict = model != CHAT  # where this model refuses tools while it thinks
    await ask(model, function_tools=[STOCK])
    for name, value in EVERY_SETTING.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            await ask(model, settings={name: value}, function_tools=[STOCK])
        reported = any(w.category is UnsupportedSettingWarning and name in str(w.message) for w in caught)
        assert reported == (api.requests[-1].body == api.requests[0].body), name


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


def level(**config):
    return {"generationConfig": {"thinkingConfig": config}}


@pytest.mark.parametrize(
    ("model", "thinking", "fields"),
    [
        ("openai-chat:o3", "minimal", {"reasoning_effort": "low"}),
        ("openai-chat:gpt-5-mini", "xhigh", {"reasoning_effort": "high"}),
        ("openai-responses:gpt-5.4", "xhigh", {"reasoning": {"effort": "xhigh", "summary": "auto"}}),
        ("openai-responses:gpt-5.5", False, {"reasoning": {"effort": "none"}}),
        ("openrouter:a/b", True, {"reasoning": {"effort": "medium"}}),
        ("xai:grok-3-mini", "medium", {"reasoning": {"effort": "high"}}),
        ("ollama:qwen3", False, {"reasoning_effort": "none"}),
        ("claude-3-7-sonnet-latest", True, {"thinking": {"type": "enabled", "budget_tokens": 8192}}),
        ("claude-sonnet-4-20250514", "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("claude-opus-4-6", "xhigh", {"thinking": ADAPTIVE, "output_config": {"effort": "max"}}),
        ("claude-opus-5", "xhigh", {"thinking": ADAPTIVE, "output_config": {"effort": "xhigh"}}),
        ("claude-sonnet-5", False, {"thinking": {"type": "disabled"}}),
        ("claude-sonnet-5-5", False, {"thinking": {"type": "between_tools"}}),
        ("gemini-2.5-flash", False, level(thinkingBudget=0)),
        ("gemini-2.5-pro", True, level(includeThoughts=True, thinkingBudget=-1)),
        ("gemini-3-pro-preview", "medium", level(includeThoughts=True, thinkingLevel="HIGH")),
        ("gemini-3-flash-preview", "minimal", level(includeThoughts=True, thinkingLevel="MINIMAL")),
    ],
)
async def test_thinking_for_each_generation(api, model, thinking, fields):
    await ask(model, settings={"thinking": thinking})
    assert {name: api.requests[0].body[name] for name in fields} == fields


@pytest.mark.parametrize("model", ["o3", "claude-fable-5", "gemini-2.5-pro", GEMINI])
async def test_thinking_that_cannot_be_turned_off_is_reported(api, model):
    with pytest.warns(UnsupportedSettingWarning, match="thinking"):
        await ask(model, settings={"thinking": False})


async def test_an_unknown_effort_is_refused(api):
    with pytest.raises(UserError, match="Did you mean 'high'"):
        await ask(CHAT, settings={"thinking": "hihg"})


async def test_extras_merge_into_the_request(api):
    llm = LLM(GEMINI, headers={"X-Team": "a"}, settings={"seed": 1, "temperature": 1})
    extras = {"extra_body": {"generationConfig": {"candidateCount": 1}}, "extra_headers": {"x-team": "b"}}
    await ask(llm, settings={"seed": 2, **extras})
    assert api.requests[0].body["generationConfig"] == {"seed": 2, "temperature": 1, "candidateCount": 1}
    assert api.requests[0].headers["x-team"] == "b"
