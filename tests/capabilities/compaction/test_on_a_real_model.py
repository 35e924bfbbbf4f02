"""A real tokenizer and a real server's limit."""

import pytest

from tests.llm.local.real_model import local_model  # noqa: F401
from turnbuckle import Agent
from turnbuckle.capabilities import Compaction
from turnbuckle.exceptions import ModelContextWindowExceededError
from turnbuckle.llm.local import LocalModel
from turnbuckle.messages import ModelRequest, ModelResponse, TextPart

pytestmark = [pytest.mark.model, pytest.mark.timeout(300), pytest.mark.usefixtures("local_model")]


class Brief(LocalModel):
    """Summaries too are cut short, or a small model would run on for minutes."""

    async def request(self, messages, settings, parameters, emit=None):
        return await super().request(messages, {"max_tokens": 8, "temperature": 0}, parameters, emit)


async def test_a_history_that_the_server_refuses_is_answered_once_compacted(monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_LOCAL_CONTEXT", "512")
    history = []
    for number in range(4100, 4120):  # digits take a token each, so the estimate is far too low
        question, answer = f"Crate {number}?", f"Crate {number} weighs {number * 7} kg."
        history += [ModelRequest.user_text_prompt(question), ModelResponse([TextPart(answer)])]
    agent = Agent(Brief(""))
    with pytest.raises(ModelContextWindowExceededError):
        await agent.run("Say hello.", message_history=history)
    result = await agent.run("Say hello.", message_history=history, capabilities=[Compaction()])
    assert result.output
    assert result.usage.requests > 1
