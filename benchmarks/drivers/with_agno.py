from uuid import uuid4

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from common import INSTRUCTIONS, MODEL, OPTIONS, PROMPT, TOOLS, serve
from openai import AsyncOpenAI, DefaultAioHttpClient

model = OpenAIChat(id=MODEL, async_client=AsyncOpenAI(http_client=DefaultAioHttpClient()))


def durability():
    """By default agno stores a run only at its end. This stores it after each step's tools too."""
    from agno.db.postgres import PostgresDb
    from agno.db.sqlite import SqliteDb

    store = OPTIONS["store"]
    if store.startswith("postgres"):
        database = PostgresDb(db_url=f"postgresql+psycopg:{store.partition(':')[2]}")
    else:
        database = SqliteDb(db_file=store)
    return {"db": database, "checkpoint": "tool-batch"}


def make():
    stored = durability() if OPTIONS.get("store") else {}
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=TOOLS, telemetry=False, **stored)

    async def turn():
        return (await agent.arun(PROMPT, session_id=uuid4().hex if stored else None)).content

    async def stream():
        return sum([len(event.content or "") async for event in agent.arun(PROMPT, stream=True)])

    return turn, stream


serve(make)
