"""Keeps agents' MCP servers running between turns, for as long as a chat, a server or a worker runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from turnbuckle.agent._agent import Agent
from turnbuckle.agent._sub_agents import delegates
from turnbuckle.capabilities._mcp.capability import MCP


@asynccontextmanager
async def keep_connected(agents: Iterable[Agent[Any, Any]]) -> AsyncIterator[None]:
    """Keep the MCP servers of these agents and their delegates running until the block ends.

    Each server starts when a turn first needs it, so one that is down fails that turn and not the whole
    process.
    """
    found = list(agents)
    for agent in found:  # The list grows as delegates are found, and they may form a cycle.
        found += [each for each in delegates(agent) if each not in found]
    sources = (source for agent in found for part in agent._compiled().parts for source in part.sources)
    async with AsyncExitStack() as stack:
        for source in sources:
            if isinstance(source, MCP):
                await stack.enter_async_context(source._tools)
        yield


async def open_all(agent: Agent[Any, Any]) -> AsyncExitStack:
    """Open the agent's own MCP servers and toolsets now. Its delegates' servers stay open once they start."""
    parts = agent._snapshot().compiled.parts
    own = {id(each): each for part in parts for each in (*part.sources, *part.toolsets)}
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(keep_connected(delegates(agent)))
        for each in own.values():
            if isinstance(each, AbstractAsyncContextManager):
                await stack.enter_async_context(each)
        return stack.pop_all()
