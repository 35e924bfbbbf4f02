from common import INSTRUCTIONS, MAX_STEPS, MODEL, PROMPT, TOOLS, serve
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel

model = OpenAIChatModel(MODEL)


def make():
    agent = Agent(model, instructions=INSTRUCTIONS, tools=TOOLS)

    async def turn():
        return (await agent.run(PROMPT, usage_limits=UsageLimits(request_limit=MAX_STEPS))).output

    async def stream():
        async with agent.run_stream(PROMPT) as response:
            return sum([len(delta) async for delta in response.stream_text(delta=True, debounce_by=None)])

    return turn, stream


serve(make)
