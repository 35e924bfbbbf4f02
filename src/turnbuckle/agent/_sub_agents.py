"""Defines `SubAgents`, which delegates several tasks at once. Each is a handoff that shares no history."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

from turnbuckle._text import to_json
from turnbuckle.agent._agent import Agent
from turnbuckle.agent._handoff import HandoffEntry, as_handoff
from turnbuckle.capabilities._bounded import MAX_OUTPUT, check_limits, clip
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.host._turn import Turn
from turnbuckle.runtime._options import TurnOptions
from turnbuckle.tools import Tool
from turnbuckle.toolsets import FunctionToolset
from turnbuckle.turn.run_context import RunContext, TurnServices


class SubAgents(AbstractCapability[Any]):
    """Adds the tool `delegate_task(agent, task)`. Calls in one response run at the same time.

    A sub-agent sees only its task. Wrap it in a `Handoff` to set callbacks, limits and blocked tools. A
    sub-agent with no model and no runtime of its own uses its caller's.
    """

    description = "Give tasks to other agents."

    def __init__(
        self,
        agents: Sequence[HandoffEntry],
        *,
        max_concurrent: int = 5,
        max_output: int = MAX_OUTPUT,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        if type(max_concurrent) is not int or max_concurrent < 1:
            raise UserError(f"max_concurrent is a whole number from 1 up, not {max_concurrent!r}.")
        check_limits("SubAgents", max_output=max_output)
        if not isinstance(agents, Sequence) or not agents:
            raise UserError("SubAgents takes a list of one or more agents.")
        members = [replace(as_handoff(agent), context_policy="none") for agent in agents]
        if any(member.input_type for member in members):
            raise UserError("A sub-agent is given its task as text, so it cannot have an input_type.")
        self._members = {member.agent.name: member for member in members if member.agent.name}
        if len(self._members) < len(members):
            raise UserError("The model picks a sub-agent by name, so give each its own name=.")
        self._max_concurrent = max_concurrent
        self._max_output = max_output
        self._places: WeakKeyDictionary[TurnServices, asyncio.Semaphore] = WeakKeyDictionary()

    def get_toolset(self) -> FunctionToolset[Any]:
        async def delegate_task(ctx: RunContext[Any], agent: str, task: str) -> Any:
            if not task.strip():
                raise ModelRetry("Say in `task` what the agent should do.")
            member = self._members[agent]
            own = member.agent
            inherits = own.model is None and own.runtime is None and not own._compiled().model_choosers
            async with self._places.setdefault(ctx.turn, asyncio.Semaphore(self._max_concurrent)):
                answer = await member._run(ctx, task, _like_the_caller(ctx) if inherits else None)
            text = answer if isinstance(answer, str) else to_json(answer).decode()
            return answer if len(text) <= self._max_output else clip(text, self._max_output)

        delegate_task.__annotations__["agent"] = Literal[tuple(self._members)]
        roster = (f"- {name}: {member._purpose}".removesuffix(": ") for name, member in self._members.items())
        summary = (
            "Give a task to one of these agents and get its answer. Put all that it needs to know in `task`. "
            "Several calls at once run in parallel."
        )
        tool = Tool(delegate_task, description="\n".join([summary, *roster]), idempotent=True)
        return FunctionToolset([tool.replace(brings_grant=True)])


def delegates(agent: Agent[Any, Any]) -> list[Agent[Any, Any]]:
    """Return the agents that this one can delegate to: its handoffs, and the members of its `SubAgents`."""
    sources = (source for part in agent._compiled().parts for source in part.sources)
    members = [each for s in sources if isinstance(s, SubAgents) for each in s._members.values()]
    return [as_handoff(each).agent for each in (*agent.handoffs, *members)]


def _like_the_caller(ctx: RunContext[Any]) -> TurnOptions:
    """Return options that give a sub-agent its caller's model, or its runtime if that supplies the model.

    Falling back to the default model could send the task to another vendor.
    """
    if ctx.model is not None:
        return {"model": ctx.model}
    caller = Turn.running(ctx)
    runtime = caller.setup.runtime_choice
    if isinstance(runtime, RuntimeConfig):
        metadata = {**runtime.metadata, "builtin_tools": None}  # a member has only the tools it was given
        runtime = RuntimeConfig(preferred_runtime=caller.runner.id, fallback_allowed=False, metadata=metadata)
    return {"model": caller.context.model_ref.model_id, "runtime": runtime}
