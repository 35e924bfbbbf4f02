from agno.agent import Agent
from agno.models.openai import OpenAIChat
from common import INSTRUCTIONS, MODEL, PROMPT, TOOLS, serve
from openai import AsyncOpenAI, DefaultAioHttpClient

model = OpenAIChat(id=MODEL, async_client=AsyncOpenAI(http_client=DefaultAioHttpClient()))


def make():
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=TOOLS, telemetry=False)

    async def turn():
        return (await agent.arun(PROMPT)).content

    async def stream():
        return sum([len(event.content or "") async for event in agent.arun(PROMPT, stream=True)])

    return turn, stream


serve(make)
