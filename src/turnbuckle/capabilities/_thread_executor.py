"""Defines `ThreadExecutor`, which chooses the threads that sync tools run on."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from turnbuckle._threads import current_executor
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.hooks._methods import WrapToolExecuteHandler
from turnbuckle.turn.run_context import AgentDepsT, RunContext


@dataclass(eq=False)
class ThreadExecutor(AbstractCapability[AgentDepsT]):
    """Runs sync tools on `executor` in place of the shared pool. Shutting it down is up to you."""

    executor: Executor

    observes_only = True

    def __deepcopy__(self, memo: dict[int, Any]) -> ThreadExecutor[AgentDepsT]:
        """A copied agent uses the same threads."""
        return self

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, args: dict[str, Any], handler: WrapToolExecuteHandler, **_: Any
    ) -> Any:
        token = current_executor.set(self.executor)
        try:
            return await handler(args)
        finally:
            current_executor.reset(token)
