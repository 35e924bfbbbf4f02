"""The agent, its specs and its handoffs."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.agent._agent import Agent
    from turnbuckle.agent._stream import AgentEventStream, StreamedRunResult
    from turnbuckle.turn.result import AgentRunResult
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.agent._agent": "Agent",
            "turnbuckle.agent._stream": "AgentEventStream StreamedRunResult",
            "turnbuckle.turn.result": "AgentRunResult",
        },
    )

__all__ = ["Agent", "AgentEventStream", "AgentRunResult", "StreamedRunResult"]
