"""Defines `HandleDeferredToolCalls`, which answers a turn's questions while the turn runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from turnbuckle._threads import call_off_loop
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.turn.pending import Answers, DeferredToolRequests
from turnbuckle.turn.run_context import AgentDepsT, RunContext


@dataclass(eq=False)
class HandleDeferredToolCalls(AbstractCapability[AgentDepsT]):
    """Calls `handler(ctx, requests)` to answer a turn's questions without suspending the turn.

    Questions that it leaves unanswered go to the next handler. If there is none, the turn suspends.
    """

    handler: Callable[
        [RunContext[AgentDepsT], DeferredToolRequests], Answers | Awaitable[Answers | None] | None
    ]

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> Answers | None:
        answers: Answers | None = await call_off_loop(self.handler, ctx, requests)
        return answers
