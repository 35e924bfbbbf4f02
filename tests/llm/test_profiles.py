"""The table of what each model takes, judged by the scripted API's own rules."""

import warnings
from itertools import product

import pytest

from tests.llm.support import STOCK, ask
from turnbuckle.exceptions import ModelHTTPError, TurnbuckleWarning, UnsupportedSettingWarning, UserError
from turnbuckle.llm import LLM
from turnbuckle.testing import Error

TYPED = {"output_tools": [STOCK], "allow_text_output": False}
MODELS = [
    *(
        "claude-3-7-sonnet-latest",
        "claude-haiku-4-5",
        "claude-opus-4-6",
        "claude-opus-4-8",
        "claude-sonnet-5",
    ),
    *("claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6", "claude-fable-5-2", "claude-opus-7"),
    *(
        f"{api}:{name}"
        for api in ("openai", "azure", "openai-responses")
        for name in ("gpt-4.1", "o3", "gpt-5")
    ),
    *(f"{api}:{name}" for api in ("openai", "azure") for name in ("gpt-5.4", "gpt-6-sol", "gpt-7.1-astra")),
    *("openrouter:anthropic/claude-opus-5.6", "deepseek:deepseek-v4-pro"),
    *("gemini-2.5-pro", "gemini-2.5-flash", "gemini-3.1-pro-preview", "gemini-3.5-flash", "gemini-4-flash"),
]


@pytest.mark.filterwarnings("ignore::turnbuckle.exceptions.UnsupportedSettingWarning")
@pytest.mark.parametrize("model", MODELS)
async def test_no_mix_of_settings_earns_a_refusal(api, model):
    others = [{}, {"temperature": 0.2, "top_p": 0.9, "max_tokens": 1500, "tool_choice": "required"}]
    mixes = list(product([None, False, "minimal", "xhigh"], others))
    for thinking, settings in mixes:
        await ask(model, settings={"thinking": thinking, **settings}, **TYPED)
    assert (api.violations, len(api.requests)) == ([], len(mixes))


@pytest.mark.parametrize(
    ("later", "newest"),
    [
        ("claude-sonnet-5-9", "claude-sonnet-5-5"),
        ("claude-sonnet-6-20270301", "claude-sonnet-5-5"),
        ("claude-opus-latest", "claude-opus-5-5"),
        ("openai:gpt-10-astra", "openai:gpt-6.2-astra"),
        ("gemini-flash-latest", "gemini-3.7-flash"),
    ],
)
def test_an_unknown_later_model_gets_its_familys_newest_rules(later, newest):
    assert LLM(later).profile == LLM(newest).profile


def test_a_date_or_another_models_name_is_not_taken_for_a_version():
    assert LLM("claude-sonnet-4-20250514").profile["thinking"] == "budget"
    assert LLM("ollama:qwen3-claude-opus-5-5-distill").profile == LLM("ollama:qwen3").profile


@pytest.mark.parametrize(
    "model", ["openrouter:anthropic/claude-opus-5.5", "openrouter:deepseek/deepseek-v4-pro"]
)
async def test_a_resold_model_keeps_its_makers_limits(api, model):
    await ask(model, **TYPED)
    await ask("openrouter:anthropic/claude-sonnet-4.6", **TYPED)
    assert [request.tool_required for request in api.requests] == [False, True]


@pytest.mark.parametrize(
    ("model", "limit"),
    [("claude-3-haiku-20240307", 4096), ("claude-haiku-4-5", 64_000), ("claude-opus-5-6", 128_000)],
)
async def test_the_default_output_limit_suits_the_model(api, model, limit):
    await ask(model)
    assert api.requests[0].body["max_tokens"] == limit


async def test_a_users_profile_overrides_the_table(api):
    profile = {"forced_tools": "never", "default_max_tokens": 900, "unsupported_settings": ["top_k"]}
    model = LLM("claude-haiku-4-5", profile=profile)
    with pytest.warns(UnsupportedSettingWarning, match="top_k"):
        await ask(model, settings={"top_k": 5}, **TYPED)
    body = api.requests[0].body
    assert (body["max_tokens"], body.keys() & {"tool_choice", "top_k"}) == (900, set())
    assert (model.profile["forced_tools"], model.profile["thinking"]) == ("never", "budget")
    assert LLM("claude-haiku-4-5").profile["forced_tools"] == "without_thinking"


def test_one_models_whole_profile_can_be_given_to_a_deployment():
    profile = LLM("azure:gpt-6-sol").profile
    assert LLM("azure:support-bot", profile=profile).profile == profile


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"forced_tool": "never"}, "Did you mean 'forced_tools'"),
        ({"forced_tools": False}, "'always', 'without_thinking', 'never'"),
        ({"media_types": "image/*"}, "takes Sequence"),
        ({"unsupported_settings": ["temprature"]}, "Did you mean 'temperature'"),
        ({"default_max_tokens": 0}, "at least 1"),
        ("never", "takes a dict"),
    ],
)
def test_a_wrong_profile_is_refused_with_the_fix(profile, message):
    with pytest.raises(UserError, match=message):
        LLM("claude-haiku-4-5", profile=profile)


@pytest.mark.parametrize("model", ["azure:gpt-6-sol", "openai:gpt-6.2-sol"])
async def test_tools_go_to_responses_only_while_the_model_thinks(api, model):
    await ask(model, function_tools=[STOCK])
    await ask(model)
    await ask("azure:gpt-6-sol", settings={"thinking": False}, function_tools=[STOCK])
    assert [request.format for request in api.requests] == ["openai-responses", "openai-chat", "openai-chat"]


async def test_an_address_without_responses_is_asked_through_chat_from_then_on(api):
    api.strict = False  # this gateway translates for itself
    api.respond(lambda request: "ok" if request.format == "openai-chat" else Error(404, "Not Found"))
    with pytest.warns(TurnbuckleWarning, match="no Responses API"):
        await ask("openai:gpt-6-sol", function_tools=[STOCK])
    await ask("openai:gpt-6-sol", function_tools=[STOCK])
    assert [request.format for request in api.requests] == ["openai-responses", "openai-chat", "openai-chat"]


async def test_a_deployment_of_unknown_name_moves_to_responses_when_it_says_so(api):
    refusal = Error(400, "Function tools with reasoning_effort are not supported. Use /v1/responses.")
    api.respond(lambda request: refusal if request.format == "openai-chat" else "ok")
    with pytest.warns(TurnbuckleWarning, match="through the Responses API"):
        await ask("azure:support-bot", function_tools=[STOCK])
    await ask("azure:support-bot", function_tools=[STOCK])
    assert [request.format for request in api.requests] == ["openai-chat", *["openai-responses"] * 2]


@pytest.mark.parametrize(
    ("model", "first"), [("openai-chat:gpt-6-sol", []), ("openai:gpt-6-sol", [Error(404)])]
)
async def test_where_only_chat_can_be_used_the_error_names_responses(api, model, first):
    api.add(*first)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ModelHTTPError, match="'openai-responses:'"):
        await ask(model, function_tools=[STOCK])
    assert "/v1/responses" in api.violations.pop()


async def test_azure_asks_for_encrypted_reasoning_only_of_a_model_that_thinks(api):
    await ask("azure-responses:support-bot")
    await ask("azure-responses:gpt-4.1")
    await ask("azure-responses:support-bot", settings={"thinking": "low"})
    await ask("azure-responses:gpt-5.5")
    assert [bool(request.body["include"]) for request in api.requests] == [False, False, True, True]


async def test_instructions_go_where_the_model_caches_them(api):
    for model in ("gpt-6.1-sol", "gpt-6.2-sol"):
        await ask(f"openai-responses:{model}", instructions="Be brief.")
    earlier, later = api.requests
    assert earlier.body["instructions"] == later.instructions == "Be brief."
    assert ("instructions" in later.body, later.body["input"][0]["role"]) == (False, "developer")


@pytest.mark.filterwarnings("ignore::turnbuckle.exceptions.UnsupportedSettingWarning")
@pytest.mark.parametrize(
    ("model", "thinking", "sent"),
    [
        ("gemini-2.0-flash", "low", None),
        ("gemini-2.5-flash-image", False, None),
        ("gemini-2.5-flash-lite", "minimal", {"includeThoughts": True, "thinkingBudget": 512}),
        ("gemini-3-pro-preview", "medium", {"includeThoughts": True, "thinkingLevel": "HIGH"}),
        ("gemini-3.7-flash", False, {"thinkingLevel": "LOW"}),
        ("google:gemma-3-27b-it", "high", None),
    ],
)
async def test_gemini_is_sent_only_the_thinking_that_the_model_has(api, model, thinking, sent):
    await ask(model, settings={"thinking": thinking})
    assert api.requests[0].body.get("generationConfig", {}).get("thinkingConfig") == sent
