import pytest

from tests.llm.support import ANTHROPIC, CHAT, GEMINI, RESPONSES, ask, shown, user
from turnbuckle.exceptions import ModelHTTPError, ModelRateLimitError, TurnbuckleWarning, UserError
from turnbuckle.llm import LLM, FallbackModel
from turnbuckle.messages import BinaryContent
from turnbuckle.native_tools import MCPServerTool, WebFetchTool, WebSearchTool
from turnbuckle.testing import Error, Reply


async def test_the_backup_answers_at_once_with_its_own_settings(api):
    api.add(Error(429, headers={"retry-after": "45"}), "ok")
    model = FallbackModel(LLM(ANTHROPIC, settings={"thinking": "low"}), "gpt-4o")
    response = await ask(model, settings={"max_tokens": 4000})
    primary, backup = (request.body for request in api.requests)
    assert primary["thinking"]["budget_tokens"] == 2048
    assert backup.keys() == {"model", "messages", "max_completion_tokens"}
    assert (response.provider_name, response.model_name) == ("openai", "gpt-4o")


async def test_streamed_text_is_not_doubled(api):
    api.add(Reply("The sh", then=Error(529, "Overloaded")), Error(500), "The shelf")
    events = []
    await ask(FallbackModel(ANTHROPIC, GEMINI, CHAT), emit=events.append)
    assert shown(events) == "The shelf"
    assert [event.event_kind for event in events].count("stream_reset") == 1


async def test_only_the_last_model_retries_and_its_error_names_the_others(api):
    api.add(Error(500, "first down"), *[Error(429)] * 3)
    with pytest.raises(ModelRateLimitError) as caught:
        await ask(FallbackModel(ANTHROPIC, CHAT))
    assert [request.model for request in api.requests] == ["claude-sonnet-4-5", *["gpt-5.4"] * 3]
    assert "first down" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "rule", [ModelRateLimitError, (ModelRateLimitError,), lambda e: e.status_code == 429]
)
async def test_fallback_on(api, rule):
    api.add(Error(429), Error(400))
    with pytest.raises(ModelHTTPError, match="400"):
        await ask(FallbackModel(ANTHROPIC, CHAT, "test", fallback_on=rule))
    assert len(api.requests) == 2


def test_fallback_on_is_checked():
    with pytest.raises(UserError, match="exception classes"):
        FallbackModel(CHAT, fallback_on="429")


async def test_a_model_that_cannot_take_the_request_is_passed_over(api):
    with pytest.warns(TurnbuckleWarning, match="Passing over claude-sonnet-4-5.*audio/wav"):
        response = await ask(FallbackModel(ANTHROPIC, GEMINI), user(BinaryContent(b"x", "audio/wav")))
    assert (response.provider_name, len(api.requests)) == ("google", 1)


async def test_a_request_that_may_have_acted_does_not_move_on(api):
    api.add(Error(503))
    with pytest.raises(ModelHTTPError):
        await ask(
            FallbackModel(ANTHROPIC, RESPONSES), native_tools=[MCPServerTool(id="a", url="https://a.invalid")]
        )
    assert len(api.requests) == 1


def test_it_offers_what_every_model_offers():
    model = FallbackModel(LLM(ANTHROPIC, context_window=9000), LLM(RESPONSES, context_window=5000))
    assert model.supports_native_tool(WebSearchTool())
    assert not model.supports_native_tool(WebFetchTool())
    assert model.context_window == 5000
