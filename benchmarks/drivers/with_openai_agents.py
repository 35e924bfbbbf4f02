from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from common import INSTRUCTIONS, MAX_STEPS, MODEL, PROMPT, TOOLS, serve
from openai import AsyncOpenAI

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI())


def make():
    agent = Agent("warehouse", instructions=INSTRUCTIONS, model=model, tools=list(map(function_tool, TOOLS)))

    async def turn():
        return (await Runner.run(agent, PROMPT, max_turns=MAX_STEPS)).final_output

    async def stream():
        events = Runner.run_streamed(agent, PROMPT).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return sum([len(data.delta) async for data in raw if data.type == "response.output_text.delta"])

    return turn, stream


serve(make)
