"""The gate for the function tools of the OpenAI Agents SDK."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterable
from typing import Any

from agents import FunctionTool, ModelBehaviorError, RunContextWrapper
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from turnbuckle.adapters._calls import SessionChoice, check_gate, session_for
from turnbuckle.adapters._words import in_words
from turnbuckle.exceptions import ToolFailed, UserError
from turnbuckle.gate import Admitted, ForeignTool
from turnbuckle.gate._guard import Guards

__all__ = ["gate_tools"]


def gate_tools(gate: Guards, tools: Iterable[FunctionTool], *, session: SessionChoice) -> list[FunctionTool]:
    """Return copies of `tools` behind `gate`. `session` is an id, or a function of the run's context.

    A call that waits is one of the run's `interruptions`. Approving it there only retries it: the answer is
    the one in the gate's store.
    """
    return [_GatedTool(check_gate(gate), session, tool).tool for tool in tools]


class _GatedTool:
    """Wraps one tool. `tool` is the gated copy, and the original is never changed."""

    def __init__(self, gate: Guards, choice: SessionChoice, original: FunctionTool) -> None:
        if not isinstance(original, FunctionTool):
            raise UserError(
                f"The gate can guard only function tools, such as @function_tool makes, not {original!r:.80}."
            )
        self._gate, self._choice, self._original = gate, choice, original
        self._foreign = ForeignTool(original.qualified_name)
        gate._check_arguments(self._foreign.name, lambda: original.params_json_schema.get("properties", {}))
        # The SDK turns a tool's exception into text, which would be receipted as a success.
        self._raising = set_function_tool_failure_error_function(copy.copy(original), None)
        self.tool = copy.copy(original)
        self.tool.needs_approval = self._needs_approval
        self.tool.on_invoke_tool = self._invoke

    async def _needs_approval(self, ctx: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
        """Ask for approval, since the SDK can pause only here. A guardrail may follow, so admit nothing."""
        if await session_for(self._gate, self._choice, ctx).ask(self._foreign, args, call_id=call_id):
            return True
        own = self._original.needs_approval
        needed = own(ctx, args, call_id) if callable(own) else own
        return bool(await needed if inspect.isawaitable(needed) else needed)

    async def _invoke(self, ctx: ToolContext[Any], arguments: str) -> Any:
        try:
            args = json.loads(arguments or "{}")
        except ValueError:
            args = None
        if not isinstance(args, dict):
            return "This call did not run, because its arguments are not a JSON object."
        session = session_for(self._gate, self._choice, ctx)
        admission = await session.admit(self._foreign, args, call_id=ctx.tool_call_id)
        if not isinstance(admission, Admitted):
            return in_words(session.id, admission)
        try:
            admitted = arguments if admission.args == args else json.dumps(admission.args)
            result = await self._raising.on_invoke_tool(ctx, admitted)
        except BaseException as error:
            invalid = self._refused_its_args(error)
            await session.report(
                admission.id, ToolFailed("Its arguments were not valid.") if invalid else error
            )
            if not isinstance(error, Exception) or (text := await self._explain(ctx, error)) is None:
                raise
            return text
        await session.report(admission.id, result=result)
        return result

    def _refused_its_args(self, error: BaseException) -> bool:
        """An agent that the tool runs may raise the same error about a tool of its own."""
        names = self._original.name, self._original.qualified_name
        ours = [f"Invalid JSON input for tool {name}" for name in names]
        return isinstance(error, ModelBehaviorError) and str(error).partition(":")[0] in ours

    async def _explain(self, ctx: ToolContext[Any], error: Exception) -> Any:
        """Return the tool's own message to the model for this error, or None if it would have raised."""
        if isinstance(error, ToolFailed):
            return error.message
        return await maybe_invoke_function_tool_failure_error_function(
            function_tool=self._original, context=ctx, error=error
        )
