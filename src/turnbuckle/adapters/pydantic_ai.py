"""The gate as a PydanticAI capability."""

from __future__ import annotations

from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolFailed
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from turnbuckle import exceptions
from turnbuckle._text import to_plain
from turnbuckle.adapters._calls import SessionChoice, check_gate, describe_wait, session_for
from turnbuckle.adapters._words import in_words
from turnbuckle.gate import Admitted, ForeignTool, Reported, Waiting
from turnbuckle.gate._guard import Guards

__all__ = ["GateCapability"]


class GateCapability(AbstractCapability[Any]):
    """Puts every tool that an agent runs behind `gate`.

    A call that waits ends the run with `DeferredToolRequests`. Approving it there only tries it again: the
    answer is the one in the gate's store. The session is the run's `conversation_id`, or what `session`
    gives for the `RunContext`.
    """

    def __init__(self, gate: Guards, *, session: SessionChoice = None) -> None:
        self._gate = check_gate(gate)
        self._session = session

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Wrap the toolset. It sees the final arguments, and errors that hooks have not hidden yet."""
        return _GatedToolset(toolset, self._gate, self._session)


@dataclass
class _GatedToolset(WrapperToolset[Any]):
    wrapped: AbstractToolset[Any]
    gate: Guards
    choice: SessionChoice

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        session = session_for(self.gate, self.choice, ctx, ctx.conversation_id)
        sent = _as_in_schema(to_plain(tool_args), tool)
        declared = tool.tool_def.parameters_json_schema.get("properties", {})
        self.gate._check_arguments(name, lambda: [*declared, *sent])
        admission = await session.admit(ForeignTool(name), sent, call_id=_call_id(ctx))
        if isinstance(admission, Waiting):
            raise ApprovalRequired(describe_wait(session, admission))
        if isinstance(admission, Reported) and not admission.failed:
            return admission.value
        if not isinstance(admission, Admitted):
            raise ToolFailed(in_words(session.id, admission))
        try:
            args = tool_args if admission.args == sent else _changed(admission, tool)
            result = await self.wrapped.call_tool(name, args, ctx, tool)
        except BaseException as error:
            await session.report(
                admission.id, exceptions.ToolFailed(str(error)) if _did_nothing(error) else error
            )
            raise
        await session.report(admission.id, result=result)
        return result


def _did_nothing(error: BaseException) -> bool:
    """Only the tool can say so. PydanticAI raises the same signals after a timeout or an MCP error."""
    if not isinstance(error, ToolFailed | ModelRetry):
        return isinstance(error, ApprovalRequired)
    *_, (raiser, _line) = walk_tb(error.__traceback__)
    return not raiser.f_globals.get("__name__", "").startswith("pydantic_ai.")


def _as_in_schema(args: dict[str, Any], tool: ToolsetTool[Any]) -> dict[str, Any]:
    """Unwrap a single model-typed parameter, so that rules see the arguments as the model does."""
    properties = tool.tool_def.parameters_json_schema.get("properties")
    if properties and len(args) == 1:
        [(name, value)] = args.items()
        if isinstance(value, dict) and name not in properties:
            return value
    return args


def _changed(admitted: Admitted, tool: ToolsetTool[Any]) -> dict[str, Any]:
    try:
        args: dict[str, Any] = tool.args_validator.validate_python(admitted.args)
    except ValidationError as error:
        raise ToolFailed(f"The arguments that its approver gave are not valid. {error}") from None
    return args


def _call_id(ctx: RunContext[Any]) -> str | None:
    """Return an id that is stable if a run is resumed twice, and unique if a model reuses call ids."""
    for message in reversed(ctx.messages):
        if any(call.tool_call_id == ctx.tool_call_id for call in getattr(message, "tool_calls", ())):
            return f"{message.timestamp.timestamp()}/{ctx.tool_call_id}"
    return None
