"""What a running turn does for its tools and capabilities, as `ctx.turn`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from turnbuckle._text import new_id, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.host._queue import addressed, queue_of
from turnbuckle.messages import MessageList, ModelResponse, ToolCallPart, ToolResultPart, UserContent
from turnbuckle.models import Model
from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition
from turnbuckle.turn.envelope import Envelope, Priority
from turnbuckle.turn.journal import Labelled, Store, ValueSet
from turnbuckle.turn.run_context import Observer, RunContext

if TYPE_CHECKING:
    from turnbuckle.host._turn import Turn


class Services:
    """Implements `TurnServices`, which says what each method does."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    @property
    def store(self) -> Store:
        return self._turn.session.store

    @property
    def tools(self) -> Sequence[ToolDefinition]:
        return self._turn.plan.parameters.function_tools if self._turn.plan else ()

    @property
    def capabilities(self) -> Mapping[str, Any]:
        return {part.name: part.sources[0] for part in self._turn.compiled.parts if part.sources}

    @property
    def labels(self) -> tuple[str, ...]:
        return self._turn.session.labels

    @property
    def after_untrusted(self) -> bool:
        return bool(self._turn.gate.heeded_labels)

    async def label(self, source: str) -> None:
        if source not in self._turn.session.state.labels:
            await self._turn.session.commit(Labelled((source,)))

    def get_value(self, key: str, default: Any = None, *, builtin: bool = False) -> Any:
        values = self._turn.session.state.builtin_values if builtin else self._turn.session.state.values
        return to_plain(values[key]) if key in values else default

    async def set_value(self, key: str, value: Any, *, builtin: bool = False) -> None:
        await self._turn.session.commit(ValueSet(key, to_plain(value), "turnbuckle" if builtin else "user"))

    def enqueue(self, content: Sequence[UserContent], priority: Priority) -> None:
        queue_of(self.store)
        prompt = content[0] if len(content) == 1 and isinstance(content[0], str) else content
        self._turn.session.unsent.append(
            addressed(prompt, Envelope(new_id("message"), "agent", priority=priority))
        )

    async def ask_model(
        self, model: Model, messages: MessageList, parameters: ModelRequestParameters
    ) -> ModelResponse:
        return await self._turn.model_step.ask(model, messages, parameters, self._turn.ctx)

    def observe(self, observer: Observer) -> None:
        self._turn.events.observers += (observer,)

    async def enter(self, toolset: AbstractAsyncContextManager[Any]) -> None:
        await self._turn.planner.enter(toolset)

    async def call_tool(self, ctx: RunContext[Any], name: str, args: Mapping[str, Any]) -> ToolResultPart:
        turn = self._turn
        outer = turn.session.state.calls.get(ctx.tool_call_id or "")
        if outer is None or not outer.unfinished or turn.plan is None:
            raise UserError("ctx.turn.call_tool works only inside a tool that is running.")
        turn.setup.limits.check_before_tool_calls(turn.ctx.usage, 1)
        turn.ctx.usage.tool_calls += 1
        call = ToolCallPart(name, to_plain(args), f"{ctx.tool_call_id}/{new_id('call')}")
        return await turn.tool_step.run_nested(call, turn.plan.bound_tools, turn.active.chains, turn.ctx)
