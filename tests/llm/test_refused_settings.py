"""Where the table is wrong, a refusal that names a setting is recovered from once, and remembered."""

import json

import pytest

from tests.llm.support import ANTHROPIC, RESPONSES, STOCK, VLLM, ask, stream
from turnbuckle.exceptions import (
    ModelAuthenticationError,
    ModelContextWindowExceededError,
    ModelHTTPError,
    TurnbuckleWarning,
)
from turnbuckle.llm import LLM
from turnbuckle.native_tools import MCPServerTool
from turnbuckle.policy import redact_text
from turnbuckle.testing import Error, ScriptedAPI

pytestmark = pytest.mark.filterwarnings("ignore::turnbuckle.exceptions.UnsupportedSettingWarning")

TYPED = {"output_tools": [STOCK], "allow_text_output": False}


def refuse(api, text, message):
    api.respond(lambda request: Error(400, message) if text in json.dumps(request.body) else "ok")


@pytest.mark.parametrize(
    ("model", "settings", "sent", "message"),
    [
        ("openrouter:new/model", {}, 'choice": "required', "Thinking mode does not support this tool_choice"),
        (ANTHROPIC, {}, '"any"', 'tool_choice: type "any" is not supported for this model.'),
        ("gemini-2.5-flash", {}, '"ANY"', "Function calling mode ANY is not enabled for this model."),
        (
            "openrouter:new/model",
            {"thinking": False},
            '"none"',
            "Reasoning is mandatory and cannot be disabled.",
        ),
        (VLLM, {"thinking": False}, '"none"', "reasoning_effort: Input should be 'low', 'medium' or 'high'"),
        (VLLM, {"thinking": "low"}, "reasoning_effort", "Unrecognized request argument: reasoning_effort"),
        (
            RESPONSES,
            {"thinking": "xhigh"},
            "xhigh",
            "reasoning.effort: 'xhigh' is not supported with this model.",
        ),
        ("gemini-3.5-flash", {"thinking": "minimal"}, "MINIMAL", "Thinking level MINIMAL is not supported."),
        (
            "azure:bot",
            {"temperature": 0},
            "temperature",
            "Unsupported value: 'temperature' does not support 0.",
        ),
        (VLLM, {"seed": 1}, '"seed"', "Extra inputs are not permitted: seed"),
        (VLLM, {"max_tokens": 50}, '"max_tokens"', "Use 'max_completion_tokens' instead of 'max_tokens'."),
        (VLLM, {}, "stream_options", "Unknown parameter: 'stream_options'."),
        (ANTHROPIC, {}, "64000", "max_tokens: 64000 > 8192, which is the maximum for this model"),
        ("openai-responses:llama", {}, "encrypted", "Encrypted content is not supported with this model."),
        (RESPONSES, {"thinking": "low"}, "summary", "You must be verified to generate reasoning summaries."),
    ],
)
async def test_a_refused_setting_costs_one_request_and_one_warning(
    api, recwarn, model, settings, sent, message
):
    refuse(api, sent, message)
    for _ in range(2):  # each time with a new LLM
        assert (await stream(model, settings={"max_retries": 0, **settings}, **TYPED)).text == "ok"
    assert [sent in json.dumps(request.body) for request in api.requests] == [True, False, False]
    assert [warning.category for warning in recwarn].count(TurnbuckleWarning) == 1


async def test_the_warning_gives_the_profile_that_avoids_the_refusal(api):
    refuse(api, 'choice": "required', "tool_choice is not supported")
    with pytest.warns(TurnbuckleWarning, match="pass profile={'forced_tools': 'never'} to LLM"):
        await ask(VLLM, **TYPED)
    assert LLM(VLLM).profile["forced_tools"] == "never"


async def test_a_lesson_holds_for_one_model_at_one_address(api):
    refuse(api, '"seed"', "seed is not supported")
    with pytest.warns(TurnbuckleWarning, match="refused seed"):
        await ask(VLLM, settings={"seed": 1})
    with ScriptedAPI() as other:
        await ask(LLM(VLLM, api_base=other.url), settings={"seed": 1})
    assert other.requests[0].body["seed"] == 1
    assert not LLM("vllm:other").profile["unsupported_settings"]


async def test_a_guess_that_did_not_help_is_not_remembered(api):
    api.add(*[Error(400, "seed is not supported")] * 2, "ok")
    with pytest.warns(TurnbuckleWarning), pytest.raises(ModelHTTPError, match="seed"):
        await ask(VLLM, settings={"seed": 1})
    await ask(VLLM, settings={"seed": 1})
    assert ["seed" in request.body for request in api.requests] == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 9}, "temperature must be less than or equal to 2"),
        ({"temperature": 0}, "Invalid schema for function 'weather': 'temperature' has no type"),
        ({"max_tokens": 10**6}, "max_tokens: 1000000 > 8192"),
        ({}, "temperature is not supported"),
        ({"thinking": "low"}, "The model qwen3-thinking does not exist"),
    ],
)
async def test_a_mistake_of_the_users_is_raised_at_once(api, settings, message):
    api.add(Error(400, message))
    with pytest.raises(ModelHTTPError, match=message):
        await ask("vllm:qwen3-thinking", settings=settings)
    assert len(api.requests) == 1


@pytest.mark.parametrize("message", ["temperature is not supported", "tool_use_failed"])
async def test_a_request_that_may_have_acted_is_not_sent_again(api, message):
    api.add(Error(400, message))
    with pytest.raises(ModelHTTPError):
        await ask(
            RESPONSES,
            settings={"temperature": 0},
            native_tools=[MCPServerTool(id="a", url="https://a.invalid")],
        )
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    "error",
    [
        {"code": "insufficient_quota"},
        {"code": "1113", "message": "Insufficient balance or no resource package."},
        {"type": "exceeded_current_quota_error"},
        {"message": "Your project has exceeded its monthly spending cap."},
        {"message": "Rate limit exceeded: free-models-per-day"},
        {"details": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}, {"retryDelay": "0s"}]},
    ],
)
async def test_spent_credit_and_a_days_quota_are_not_retried(api, error):
    api.add(Error(429, body={"error": error}))
    with pytest.raises(ModelHTTPError) as raised:
        await ask(VLLM)
    assert (raised.value.retryable, len(api.requests)) == (False, 1)


async def test_a_quota_for_the_minute_is_retried_when_gemini_says(api):
    details = [{"quotaId": "GenerateRequestsPerMinutePerProjectPerModel"}, {"retryDelay": "0s"}]
    api.add(Error(429, body={"error": {"details": details}}), "ok")
    assert (await ask("gemini-3.7-flash")).text == "ok"


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (403, "Your input was flagged by moderation for violence", ModelHTTPError),
        (403, "unsupported_country_region_territory", ModelHTTPError),
        (403, "This key cannot use that model", ModelAuthenticationError),
        (400, "Please reduce the length of the messages or completion.", ModelContextWindowExceededError),
    ],
)
async def test_an_error_blames_the_right_thing(api, status, message, kind):
    api.add(Error(status, message))
    with pytest.raises(ModelHTTPError) as raised:
        await ask("openrouter:a/b")
    assert type(raised.value) is kind
    assert ("Check the key" in str(raised.value)) == (kind is ModelAuthenticationError)


@pytest.mark.parametrize("key", ["a-wrong-key", ""])
async def test_the_advice_about_a_key_survives_the_masking_of_logs(api, key):
    api.add(Error(401, "Unauthorized"))
    with pytest.raises(ModelAuthenticationError) as raised:
        await ask(LLM(ANTHROPIC, api_key=key))
    assert redact_text(str(raised.value)).endswith("set ANTHROPIC_API_KEY or pass api_key to LLM.)")
