import logging

from common import INSTRUCTIONS, MAX_STEPS, MODEL, PROMPT, TOOLS, serve
from praisonaiagents import Agent, ExecutionConfig

logging.disable(logging.WARNING)  # its loop guard warns at every step of a long turn


def make():
    def new():
        execution = ExecutionConfig(max_steps=MAX_STEPS, max_tool_calls_per_turn=MAX_STEPS)
        return Agent(instructions=INSTRUCTIONS, llm=MODEL, tools=TOOLS, output="silent", execution=execution)

    idle = [new()]  # one agent holds one conversation, so concurrent turns need one each

    async def turn():
        agent = idle.pop() if idle else new()
        answer = await agent.achat(PROMPT)
        agent.clear_history()
        idle.append(agent)
        return answer

    async def stream():
        idle[0].clear_history()
        return sum(map(len, idle[0].iter_stream(PROMPT)))

    return turn, stream


serve(make)
