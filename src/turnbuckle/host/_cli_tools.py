"""Passes a runtime's built-in tools through the gate.

Each call gets a stand-in tool, which tells the runtime to go ahead and waits for its report. So the call has
the same hooks, policy, intents and receipts as any other. A runtime does not outlive a suspension, so a later
approval is kept until the model makes the same call again.
"""

from __future__ import annotations

import warnings
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from turnbuckle._text import canonical_json, to_json
from turnbuckle.exceptions import OutcomeUnknown, ToolFailed, TurnbuckleWarning
from turnbuckle.host._compiled import ActiveCapabilities, BoundTool
from turnbuckle.host._results import closing_result
from turnbuckle.host._session import Session
from turnbuckle.messages import ModelResponse, ToolCallPart, ToolReturnPart
from turnbuckle.tools import Tool
from turnbuckle.turn.journal import Asked
from turnbuckle.turn.pending import ToolApproved
from turnbuckle.turn.protocols import BuiltinTool

if TYPE_CHECKING:
    from turnbuckle.host._tool_step import ToolStep

_MARK = "builtin_call"
_KEPT = "kept_approval"
_ANY_OBJECT = {"type": "object", "additionalProperties": True}


def marked(response: ModelResponse) -> ModelResponse:
    """Mark a response as a built-in's call, so that a resumed turn never runs a tool of the same name."""
    return replace(response, metadata={**(response.metadata or {}), _MARK: True})


def is_marked(response: ModelResponse) -> bool:
    return response.metadata is not None and _MARK in response.metadata


class StandIn:
    """One call of a built-in, while its runtime waits for the decision."""

    def __init__(
        self,
        tool: BuiltinTool,
        call: ToolCallPart,
        run: Callable[[dict[str, Any]], Awaitable[Any]],
        active: ActiveCapabilities,
    ) -> None:
        self._tool = tool
        self._args = call.args_as_dict()
        self._run = run
        self._view = active
        self._ran = False
        self.failure: Exception | None = None
        """The runtime's error, if it broke while the call ran. It is raised once the call has its receipt."""
        self.bound = _bound_tool(
            tool.name, self._body, effects=tool.effects, target=self._targets, folder=tool.folder
        )

    def _targets(self, args: dict[str, Any]) -> Any:
        tool = self._tool
        if self._ran:
            raise ToolFailed("A runtime runs its own tool once for each call, so a hook cannot repeat it.")
        if not tool.takes_edits and args != self._args:
            raise ToolFailed("A hook changed its arguments, which this runtime cannot take.")
        if not tool.holds_result and (hook := self._result_hook()):
            reason = (
                f"The hook {hook!r} may change its result, which this runtime would show its model first."
            )
            advice = "Limit the hook with tools=, or set observes_only on its capability."
            warnings.warn(
                f"The built-in {tool.name} stays off. {reason} {advice}", TurnbuckleWarning, stacklevel=2
            )
            raise ToolFailed(reason)
        return tool.target(args)

    def _result_hook(self) -> str | None:
        for hook in (hook for part in self._view.parts for hook in part.hooks):
            applies = hook.tools is None or self._tool.name in hook.tools
            if (
                applies
                and not hook.observes_only
                and hook.point.name in ("after_tool_execute", "tool_execute")
            ):
                return hook.name
        return None

    async def _body(self, /, **args: Any) -> Any:
        if self._ran:  # two attempts were admitted at once
            raise ToolFailed("The call is already running.")
        self._ran = True
        try:
            return await self._run(args)
        except (ToolFailed, OutcomeUnknown):
            raise
        except Exception as error:
            self.failure = error
            raise OutcomeUnknown("The runtime failed while it ran the call.") from None


def _bound_tool(name: str, body: Callable[..., Any], **terms: Any) -> BoundTool:
    tool = Tool.from_schema(body, name, None, _ANY_OBJECT, **terms)
    return BoundTool(tool, tool.definition, reported=True)


async def carry_approval(session: Session, call: ToolCallPart) -> None:
    """Move a kept approval for this tool and these arguments to the call, for the gate to check and spend."""
    state = session.state
    if not state.answers:
        return
    wanted = canonical_json([call.tool_name, call.args_as_dict()])
    for message in state.messages[state.turn_start :]:
        for part in message.parts:
            if (
                isinstance(part, ToolReturnPart)
                and isinstance(part.metadata, dict)
                and _KEPT in part.metadata
            ):
                question_id, args = part.metadata[_KEPT]
                question = state.questions.get(question_id)
                unmoved = question is not None and question.tool_call_id == part.tool_call_id
                if question and unmoved and canonical_json([question.tool_name, args]) == wanted:
                    moved = replace(question, tool_call_id=call.tool_call_id)
                    await session.commit(Asked(call.tool_call_id, (moved,)))
                    return


async def settle_orphaned_call(session: Session, step: ToolStep, call: ToolCallPart) -> BoundTool:
    """Close a built-in's call whose runtime has gone, which the tool step would otherwise try to run."""
    state = session.state
    history = state.calls.get(call.tool_call_id)
    if history is None or not (history.result or history.live_questions):
        await step.finish(closing_result(call, history))
    elif history.live_questions:
        question = history.live_questions[0]
        answer = state.answers.get(question.id)
        if isinstance(answer, ToolApproved) and not question.expired:
            args = call.args_as_dict() if answer.override_args is None else answer.override_args
            text = (
                f"This is now approved, and has not run. Make the call again with: {to_json(args).decode()}"
            )
            kept = {_KEPT: [question.id, args]}
            await step.finish(
                ToolReturnPart(call.tool_name, text, call.tool_call_id, "interrupted", metadata=kept)
            )
    return _bound_tool(call.tool_name, _gone)  # a reported outcome still passes the hooks


async def _gone(**_: Any) -> None:
    raise ToolFailed("The call was not run, because its runtime had stopped.")
