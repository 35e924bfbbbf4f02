"""The steps of the loop, as node hooks see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from turnbuckle._record import Record
from turnbuckle.messages import ModelRequest, ModelResponse, UserContent


class UserPromptNode(Record, frozen=True):
    """Add the prompt to the transcript. A hook that changes the prompt here changes what is stored."""

    user_prompt: str | Sequence[UserContent] | None


class _Streamable(Record, frozen=True):
    def stream(self, ctx: Any) -> Any:
        """In `Agent.iter`, `async with node.stream(run.ctx) as events` takes this step as a stream."""
        return ctx.stream(self)


class ModelRequestNode(_Streamable, frozen=True):
    """Ask the model. `request` is the transcript's latest message."""

    request: ModelRequest


class CallToolsNode(_Streamable, frozen=True):
    """Run the response's tool calls, or take its output."""

    model_response: ModelResponse


class FinalResult(Record, frozen=True):
    output: Any
    tool_name: str | None = None
    tool_call_id: str | None = None


class End(Record, frozen=True):
    """The turn has its output."""

    data: FinalResult

    @property
    def output(self) -> Any:
        return self.data.output


AgentNode: TypeAlias = UserPromptNode | ModelRequestNode | CallToolsNode
NodeResult: TypeAlias = AgentNode | End
