"""Programs as they are written for PydanticAI, with only the import changed."""

from turnbuckle import Agent, ModelRetry, RunContext


def test_a_tool_decorator_takes_retries():
    agent = Agent("test")

    @agent.tool(retries=3)
    def knock(ctx: RunContext) -> int:
        if not ctx.last_attempt:
            raise ModelRetry("Nobody came.")
        return ctx.retry

    assert agent.start("Knock.") == '{"knock":3}'
