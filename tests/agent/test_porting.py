"""Programs as they are written for PydanticAI, with only the import changed."""

from typing import get_args

import turnbuckle
from turnbuckle import Agent, ModelRetry, RunContext
from turnbuckle.models.fallback import FallbackModel
from turnbuckle.testing import Call, Error


def test_a_tool_decorator_takes_retries():
    agent = Agent("test")

    @agent.tool(retries=3)
    def knock(ctx: RunContext) -> int:
        if not ctx.last_attempt:
            raise ModelRetry("Nobody came.")
        return ctx.retry

    assert agent.start("Knock.") == '{"knock":3}'


async def test_a_validator_that_skips_partial_outputs_sees_the_whole_one():
    agent = Agent("test")

    @agent.output_validator
    def shout(ctx: RunContext, output: str) -> str:
        return output if ctx.partial_output else output.upper()

    async with agent.run_stream("Hello") as stream:
        assert (await stream.get_output()).isupper()


def test_the_fallback_model_is_among_the_models(api):
    api.add(Error(503, "busy"), "From the second.")
    assert Agent(FallbackModel("gpt-4o", "claude-sonnet-4-5")).start("Hello") == "From the second."


def test_every_kind_of_part_is_named_by_the_package():
    for part in get_args(turnbuckle.ModelRequestPart | turnbuckle.ModelResponsePart):
        assert getattr(turnbuckle, part.__name__) is part


def test_a_retry_prompt_gives_the_text_that_the_model_was_sent(api):
    def knock() -> str:
        raise ModelRetry("Nobody came.")

    api.add(Call("knock", {}), "I will come back.")
    [retry] = Agent("gpt-4o", tools=[knock]).run_sync("Knock.").messages[2].parts
    assert retry.model_response() == api.requests[1].body["messages"][-1]["content"]
