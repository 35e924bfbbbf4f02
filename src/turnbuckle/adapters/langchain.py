"""The gate as LangChain middleware, which a LangGraph `ToolNode` can use too."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.types import interrupt
from pydantic import ValidationError

from turnbuckle._sync import run_sync
from turnbuckle.adapters._calls import SessionChoice, check_gate, describe_wait, session_for
from turnbuckle.adapters._words import in_words
from turnbuckle.exceptions import ToolFailed
from turnbuckle.gate import Admitted, Denied, ForeignTool, Reported, Waiting
from turnbuckle.gate._guard import Guards
from turnbuckle.gate._request import Admission
from turnbuckle.gate._wire import ToolError

__all__ = ["GateMiddleware"]


class GateMiddleware(AgentMiddleware):
    """Puts every tool of an agent behind `gate`. List it last, so that it sees the final arguments.

    A call that waits interrupts the graph. The value that you resume with is ignored: the answer is the one
    in the gate's store. The session is the run's `thread_id`, or what `session` gives for the request.
    """

    def __init__(self, gate: Guards, *, session: SessionChoice = None) -> None:
        super().__init__()
        self._gate = check_gate(gate)
        self._session = session

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        if request.tool is None:  # LangGraph tells the model that there is no such tool
            return handler(request)
        call = _Call(self._gate, self._session, request)
        while isinstance(admission := run_sync(call.admit()), Waiting):
            interrupt(describe_wait(call.session, admission))
        if not isinstance(admission, Admitted):
            return call.message(admission)
        try:
            result = handler(call.with_args(admission))
        except BaseException as error:
            if message := run_sync(call.raised(admission, error)):
                return message
            raise
        return run_sync(call.returned(admission, result))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if request.tool is None:
            return await handler(request)
        call = _Call(self._gate, self._session, request)
        while isinstance(admission := await call.admit(), Waiting):
            interrupt(describe_wait(call.session, admission))
        if not isinstance(admission, Admitted):
            return call.message(admission)
        try:
            result = await handler(call.with_args(admission))
        except BaseException as error:
            if message := await call.raised(admission, error):
                return message
            raise
        return await call.returned(admission, result)


class _Call:
    """One LangChain tool call on its way through the gate."""

    def __init__(self, gate: Guards, choice: SessionChoice, request: ToolCallRequest) -> None:
        thread = request.runtime.config.get("configurable", {}).get("thread_id")
        self.session = session_for(gate, choice, request, thread)
        self._request = request
        self._name, self._id = request.tool_call["name"], request.tool_call["id"]
        gate._check_arguments(self._name, self._argument_names)

    def _argument_names(self) -> list[str]:
        tool = self._request.tool
        assert tool is not None
        declared = tool.args_schema.get("properties", {}) if isinstance(tool.args_schema, dict) else tool.args
        return [*declared, *self._request.tool_call["args"]]

    async def admit(self) -> Admission:
        """Admit the call. LangGraph reruns a node on resume, so the id makes it get its old result."""
        call_id = f"{self._message_id()}/{self._id}"
        return await self.session.admit(
            ForeignTool(self._name), self._request.tool_call["args"], call_id=call_id
        )

    def _message_id(self) -> str | None:
        """Return the id of the message that made the call, since some models reuse call ids."""
        state = self._request.state
        messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", state)
        for message in reversed(messages if isinstance(messages, list) else []):
            if any(call["id"] == self._id for call in getattr(message, "tool_calls", ())):
                return str(message.id)
        return None

    def with_args(self, admitted: Admitted) -> ToolCallRequest:
        return self._request.override(tool_call={**self._request.tool_call, "args": admitted.args})

    def message(self, ending: Denied | Reported) -> ToolMessage:
        status = "error" if isinstance(ending, Denied) or ending.failed else "success"
        content = in_words(self.session.id, ending)
        return ToolMessage(content, name=self._name, tool_call_id=self._id, status=status)

    async def raised(self, admitted: Admitted, error: BaseException) -> ToolMessage | None:
        await self.session.report(admitted.id, error)
        return self.message(Reported(error.message, failed=True)) if isinstance(error, ToolFailed) else None

    async def returned(self, admitted: Admitted, result: Any) -> Any:
        if not isinstance(result, ToolMessage):  # a Command, whose update cannot be kept as JSON
            await self.session.report(admitted.id, result="This call already ran.")
        elif result.status != "error":
            await self.session.report(admitted.id, result=result.content)
        elif self._refused_its_args(admitted, result):
            await self.session.report(admitted.id, ToolFailed("Its arguments were not valid."))
        else:  # LangGraph has turned an exception into a message
            await self.session.report(admitted.id, ToolError(result.text))
        return result

    def _refused_its_args(self, admitted: Admitted, result: ToolMessage) -> bool:
        """LangGraph also blames the arguments when the tool's own code raises a `ValidationError`."""
        tool = self._request.tool
        is_blamed = result.text.startswith(f"Error invoking tool '{self._name}' with kwargs")
        if not (is_blamed and tool and isinstance(tool.args_schema, type)):
            return False
        try:
            tool.args_schema(**admitted.args)
        except ValidationError as invalid:  # the arguments that LangGraph injects are missing here
            return any(not each["loc"] or each["loc"][0] in tool.args for each in invalid.errors())
        return False
