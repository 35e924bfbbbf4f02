from common import INSTRUCTIONS, MAX_STEPS, MODEL, PROMPT, TOOLS, serve
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model=MODEL)
question = {"messages": [{"role": "user", "content": PROMPT}]}


def make():
    agent = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS)

    async def turn():
        return (await agent.ainvoke(question, {"recursion_limit": MAX_STEPS}))["messages"][-1].content

    async def stream():
        return sum([len(chunk.content) async for chunk, _ in agent.astream(question, stream_mode="messages")])

    return turn, stream


serve(make)
