from contextlib import AsyncExitStack
from uuid import uuid4

from common import INSTRUCTIONS, MAX_STEPS, MODEL, OPTIONS, PROMPT, TOOLS, serve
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


def make_durable():
    """With `durability="sync"`, each step's checkpoint is written before the next step starts."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    agent, connections = None, AsyncExitStack()

    async def turn():
        nonlocal agent
        if agent is None:
            kind = AsyncPostgresSaver if OPTIONS["store"].startswith("postgres") else AsyncSqliteSaver
            saver = await connections.enter_async_context(kind.from_conn_string(OPTIONS["store"]))
            await saver.setup()
            agent = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS, checkpointer=saver)
        config = {"recursion_limit": MAX_STEPS, "configurable": {"thread_id": uuid4().hex}}
        return (await agent.ainvoke(question, config, durability="sync"))["messages"][-1].content

    return turn, None


serve(make_durable if OPTIONS.get("store") else make)
