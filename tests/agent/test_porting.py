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


async def test_a_validator_that_skips_partial_outputs_sees_the_whole_one():
    agent = Agent("test")

    @agent.output_validator
    def shout(ctx: RunContext, output: str) -> str:
        return output if ctx.partial_output else output.upper()

    async with agent.run_stream("Hello") as stream:
        assert (await stream.get_output()).isupper()
