from common import INSTRUCTIONS, MAX_STEPS, MODEL, OPTIONS, PROMPT, TOOLS, serve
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


def make_durable():
    """Each model request and each tool call is a DBOS step, whose result is stored when it ends."""
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    store = OPTIONS["store"]
    url = store if store.startswith("postgres") else f"sqlite:///{store}"
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
    tools = [DBOS.step()(function) for function in TOOLS]
    agent = Agent(
        model, name="clerk", instructions=INSTRUCTIONS, tools=tools, capabilities=[DBOSDurability()]
    )

    @DBOS.workflow()
    async def turn():
        return (await agent.run(PROMPT, usage_limits=UsageLimits(request_limit=MAX_STEPS))).output

    DBOS.launch()
    return turn, None


serve(make_durable if OPTIONS.get("store") else make)
