"""Defines `Agent`, the ways to run one, handoffs between agents, and agent specs.

An agent holds only configuration. Each turn takes a snapshot of it, opens a session and runs in `host/`.
"""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.agent._agent import Agent
    from turnbuckle.agent._capture import capture_run_messages
    from turnbuckle.agent._handoff import Handoff, handoff
    from turnbuckle.agent._handoff_context import HandoffInputData
    from turnbuckle.agent.spec import AgentSpec, load_agent
    from turnbuckle.result import AgentEventStream, StreamedRunResult
    from turnbuckle.run import AgentRun
    from turnbuckle.turn.nodes import CallToolsNode, ModelRequestNode, UserPromptNode
    from turnbuckle.turn.result import AgentRunResult
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.agent._agent": "Agent",
            "turnbuckle.agent._capture": "capture_run_messages",
            "turnbuckle.agent._handoff": "Handoff handoff",
            "turnbuckle.agent._handoff_context": "HandoffInputData",
            "turnbuckle.result": "AgentEventStream StreamedRunResult",
            "turnbuckle.agent.spec": "AgentSpec load_agent",
            "turnbuckle.run": "AgentRun",
            "turnbuckle.turn.nodes": "CallToolsNode ModelRequestNode UserPromptNode",
            "turnbuckle.turn.result": "AgentRunResult",
        },
    )

__all__ = [
    "Agent",
    "AgentEventStream",
    "AgentRun",
    "AgentRunResult",
    "AgentSpec",
    "CallToolsNode",
    "Handoff",
    "HandoffInputData",
    "ModelRequestNode",
    "StreamedRunResult",
    "UserPromptNode",
    "capture_run_messages",
    "handoff",
    "load_agent",
]
