"""The steps of a running turn: what `Host` promises a runtime, and `TurnServices` a capability."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec.structs import replace

from turnbuckle._text import new_id, to_plain
from turnbuckle.capabilities._deferred import Load, loads_in
from turnbuckle.exceptions import (
    ContentFilterError,
    ModelEmptyResponseError,
    ModelRetry,
    UnexpectedModelBehavior,
    UserError,
)
from turnbuckle.gate._session_gate import SessionGate
from turnbuckle.host._cli_tools import is_marked, settle_orphaned_call
from turnbuckle.host._events import Events
from turnbuckle.host._history import with_unique_ids, without_files
from turnbuckle.host._kit import Kit, Slot
from turnbuckle.host._model_step import ModelStep, Rejected
from turnbuckle.host._offer import Offer, Offers
from turnbuckle.host._session import Session
from turnbuckle.host._tool_step import ToolStep
from turnbuckle.messages import (
    AgentStreamEvent,
    Emit,
    FinalResultEvent,
    MessageList,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
    ToolsChangedEvent,
)
from turnbuckle.models import Model
from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition
from turnbuckle.turn.journal import Labelled, MessageAdded, Store, ValueSet
from turnbuckle.turn.nodes import End, FinalResult
from turnbuckle.turn.protocols import Suspension
from turnbuckle.turn.run_context import Observer, RunContext
from turnbuckle.usage import UsageLimits

_CUT_OFF = "The call was cut off by the output token limit and was not run. Make it again, shorter."


class Steps:
    def __init__(
        self,
        kit: Kit,
        offers: Offers,
        session: Session,
        gate: SessionGate,
        events: Events,
        limits: UsageLimits,
        ctx: RunContext[Any],
        *,
        takes_files: bool,
    ) -> None:
        self.kit = kit
        self.session = session
        self.gate = gate
        self.authority = gate.authority
        self.limits = limits
        self.events = events
        self.view = kit.view(())
        self.ctx = replace(ctx, turn=self, available_capability_ids=self.view.available)
        self.latest = ctx.messages[-1]
        self.end: End | None = None
        self.suspended = False
        self.tool_step = ToolStep(session, gate, events, kit.blueprint.tool_retries)
        self.model_step = ModelStep(gate, events, limits)
        self._offers = offers
        self._takes_files = takes_files
        self._offer: Offer | None = None
        self._offer_is_current = False
        self._loaded: tuple[Load, ...] = ()
        self._scanned = 0
        self._output_retries = 0
        self._pieces: Emit | None = None

    async def start(self) -> None:
        self._read_loads()
        await self.events.use(self.view.chains, lambda: self.ctx)

    def restore_retries(self) -> None:
        """Count the mistakes that the model made before the turn waited or crashed."""
        output_tools = {tool.name for tool in self.kit.output.tools}
        for message in self.session.state.messages[self.session.state.turn_start :]:
            parts = [part for part in message.parts if isinstance(part, ToolResultPart)]
            results = [part for part in parts if part.tool_name and part.tool_name not in output_tools]
            self.tool_step.tally_retries(results, None)
            answers = (part for part in parts if not part.tool_name or part.tool_name in output_tools)
            self._output_retries += any(type(part) is RetryPromptPart for part in answers)

    def _read_loads(self) -> bool:
        """Catch up with the loads in the transcript, and say whether there were new ones."""
        if not self.kit.reads_loads:
            return False
        messages = self.ctx.messages
        found = loads_in(messages, self._scanned)
        loaded, self._scanned = tuple(dict.fromkeys((*self._loaded, *found))), len(messages)
        if loaded == self._loaded:
            return False
        self._loaded, self.view = loaded, self.kit.view(loaded)
        self.ctx = replace(
            self.ctx, loaded_capability_ids=self.view.loaded, available_capability_ids=self.view.available
        )
        return True

    async def add(self, *messages: ModelMessage) -> None:
        await self.session.commit(*map(MessageAdded, messages))
        await self.catch_up()

    async def catch_up(self) -> None:
        messages = self.session.state.messages
        self.ctx, self.latest = replace(self.ctx, messages=messages), messages[-1]
        if type(self.latest) is ModelRequest:
            self._offer_is_current = False
            if self._read_loads():
                await self.events.use(self.view.chains, lambda: self.ctx)

    async def offer(self) -> Offer:
        if self.suspended:
            raise Suspension
        if self._offer is None or not self._offer_is_current:
            self.ctx = replace(self.ctx, run_step=self.ctx.run_step + 1)
            before, self._offer = self._offer, await self._offers.offer(self.view, self.ctx)
            self._offer_is_current = True
            if self.events.listening and before and before.slots.keys() != self._offer.slots.keys():
                old, new = before.slots, self._offer.slots
                added, removed = (
                    (name for name in new if name not in old),
                    (name for name in old if name not in new),
                )
                self.events.emit(ToolsChangedEvent(tuple(added), tuple(removed)))
        return self._offer

    async def request_model(self) -> ModelResponse:
        while True:
            self._expect_response()
            offer = await self.offer()
            self.limits.check_before_request(self.ctx.usage, self.ctx.run_step - 1)
            try:
                response, self._offer = await self.model_step.request(offer, self.view, self.ctx)
            except Rejected as rejected:
                await self._send_back(rejected.retry, rejected.response and self._own(rejected.response))
            else:
                return await self._record(response)

    def emit(self, event: AgentStreamEvent) -> None:
        if self.events.listening:
            self._pieces = self._pieces or self.events.begin_response(hold=self.view.holds_stream)
            self._pieces(event)

    async def record_response(self, response: ModelResponse) -> ModelResponse:
        self._expect_response()
        await self.offer()
        self.limits.check_before_request(self.ctx.usage)
        self.ctx.usage.add(response.usage, response.provider_name, response.model_name)
        for observer in self.events.observers:
            observer.recorded(self.ctx, response)
        if self._pieces:
            self.events.streamed(response)
        elif self.events.listening:
            self.events.begin_response(hold=self.view.holds_stream)
        self._pieces = None
        return await self._record(response)

    def _expect_response(self) -> None:
        if self.suspended:
            raise Suspension
        if type(self.latest) is ModelResponse and self.latest.tool_calls:
            raise UserError("The last response's tool calls have no results yet. Call host.respond() first.")
        self.end = None

    def _own(self, response: ModelResponse) -> ModelResponse:
        return replace(response, parts=with_unique_ids(response, self.ctx.messages), run_id=self.ctx.run_id)

    async def _record(self, response: ModelResponse) -> ModelResponse:
        response = self._own(response)
        await self.add(response)
        if self.events.listening:
            self.events.recorded(response)
            await self.events.settle()
        self.limits.check_tokens(self.ctx.usage)
        return response

    async def respond(self, builtin: Slot | None = None) -> End | None:
        response = self.latest
        if self.end or not isinstance(response, ModelResponse):
            return self.end
        offer = await self.offer()
        if calls := response.tool_calls:
            if is_marked(response):
                builtin = builtin or await settle_orphaned_call(self.session, self.tool_step, calls[0])
                offer = replace(offer, slots={builtin.tool.name: builtin})
            await self._respond_to_calls(response, calls, offer)
        elif response.finish_reason == "paused":
            self.events.release(response)
        else:
            await self._respond_to_text(response)
        if self.events.listening:
            if self.end:
                self.events.emit(FinalResultEvent(self.end.data.tool_name, self.end.data.tool_call_id))
            await self.events.settle()
        return self.end

    async def _respond_to_text(self, response: ModelResponse) -> None:
        text = response.text or ""
        if response.finish_reason == "content_filter":
            raise ContentFilterError(
                f"{response.model_name or 'The model'} withheld its answer. {text}".strip()
            )
        if (not text or text.isspace()) and not response.files:
            problem = "reasoning only, and no answer" if response.thinking else "an empty response"
            if response.finish_reason == "length":
                raise ModelEmptyResponseError(
                    f"The model gave {problem} within its token limit. Raise max_tokens."
                )
            if self._output_retries >= self.kit.blueprint.output_retries:
                raise ModelEmptyResponseError(f"The model gave {problem}, also when it was asked again.")
            await self._send_back(ModelRetry(f"You gave {problem}. Give your answer."))
            return
        try:
            output = await self.kit.output.from_text(text, self._output_ctx(), self.view.chains)
        except ModelRetry as retry:
            await self._send_back(retry)
            return
        if isinstance(output, str) or not self.view.holds_stream:  # a check may have changed a typed output
            self.events.release(response, output if isinstance(output, str) else None)
        self.end = End(FinalResult(output))

    async def _respond_to_calls(
        self, response: ModelResponse, calls: list[ToolCallPart], offer: Offer
    ) -> None:
        ordinary, finals = calls, []
        if output_tools := offer.parameters.output_tools:
            names = [tool.name for tool in output_tools]
            ordinary = [call for call in calls if call.tool_name not in names]
            finals = [call for call in calls if call.tool_name in names]
        if not finals:
            self.events.release(response)
        known = self.session.state.calls
        if new := sum(call.tool_call_id not in known for call in ordinary):
            self.limits.check_before_tool_calls(self.ctx.usage, new)
            self.ctx.usage.tool_calls += new
        last = calls[-1]
        if response.finish_reason == "length" and last in ordinary and last.tool_call_id not in known:
            await self.tool_step.finish(RetryPromptPart(_CUT_OFF, last.tool_name, last.tool_call_id))
        results = await self.tool_step.run(ordinary, offer.slots, self.view.chains, self.ctx)
        if results is None:
            # Those behind a waiting call have not begun, and are counted when the turn goes on.
            self.ctx.usage.tool_calls -= sum(call.tool_call_id not in known for call in ordinary)
            self.suspended = True
            raise Suspension
        answers = [await self._take_output(call) for call in finals]
        parts = results
        if answers:
            by_id = {result.tool_call_id: result for result in (*results, *answers)}
            parts = [by_id[call.tool_call_id] for call in calls]
        if not self._takes_files:
            parts = [without_files(part) for part in parts]
        await self.add(ModelRequest(parts, run_id=self.ctx.run_id))
        if self.end is None:
            self.tool_step.count_retries(results, offer.slots)
            if answers:
                self._count_output_retry(answers[-1].content)

    async def _take_output(self, call: ToolCallPart) -> ToolResultPart:
        name, call_id = call.tool_name, call.tool_call_id
        if self.end:
            return ToolReturnPart(name, "Not used: the answer was already given.", call_id)
        try:
            output = await self.kit.output.from_call(call, self._output_ctx(), self.view.chains)
        except ModelRetry as retry:
            return RetryPromptPart(retry.message, name, call_id)
        self.end = End(FinalResult(output, name, call_id))
        return ToolReturnPart(name, "The answer was accepted.", call_id)

    def _output_ctx(self) -> RunContext[Any]:
        return replace(self.ctx, retry=self._output_retries, max_retries=self.kit.blueprint.output_retries)

    async def _send_back(self, retry: ModelRetry, rejected: ModelResponse | None = None) -> None:
        """Tell the model what was wrong, in one commit with a rejected response so its calls never run."""
        calls = rejected.tool_calls if rejected else []
        parts = [RetryPromptPart(retry.message, call.tool_name, call.tool_call_id) for call in calls]
        request = ModelRequest(parts or [RetryPromptPart(retry.message)], run_id=self.ctx.run_id)
        await self.add(*filter(None, [rejected]), request)
        self._count_output_retry(retry.message)

    def _count_output_retry(self, problem: str) -> None:
        self._output_retries += 1
        if self._output_retries > (limit := self.kit.blueprint.output_retries):
            raise UnexpectedModelBehavior(
                f"Exceeded maximum retries ({limit}) for output validation. "
                f"The last problem: {problem:.500} Raise retries= to give the model more tries."
            )

    @property
    def store(self) -> Store:
        return self.session.store

    @property
    def tools(self) -> Sequence[ToolDefinition]:
        return self._offer.parameters.function_tools if self._offer else ()

    @property
    def labels(self) -> tuple[str, ...]:
        return self.session.labels

    async def label(self, source: str) -> None:
        if source not in self.session.state.labels:
            await self.session.commit(Labelled((source,)))

    def get_value(self, key: str, default: Any = None, *, builtin: bool = False) -> Any:
        values = self.session.state.builtin_values if builtin else self.session.state.values
        return to_plain(values[key]) if key in values else default

    async def set_value(self, key: str, value: Any, *, builtin: bool = False) -> None:
        await self.session.commit(ValueSet(key, to_plain(value), "turnbuckle" if builtin else "user"))

    async def ask_model(
        self, model: Model, messages: MessageList, parameters: ModelRequestParameters
    ) -> ModelResponse:
        return await self.model_step.ask(model, messages, parameters, self.ctx)

    def observe(self, observer: Observer) -> None:
        self.events.observers.append(observer)

    async def enter(self, toolset: AbstractAsyncContextManager[Any]) -> None:
        await self._offers.enter(toolset)

    async def call_tool(self, ctx: RunContext[Any], name: str, args: Mapping[str, Any]) -> ToolResultPart:
        outer = self.session.state.calls.get(ctx.tool_call_id or "")
        if outer is None or not outer.unfinished or self._offer is None:
            raise UserError("ctx.turn.call_tool works only inside a tool that is running.")
        self.limits.check_before_tool_calls(self.ctx.usage, 1)
        self.ctx.usage.tool_calls += 1
        call = ToolCallPart(name, to_plain(args), f"{ctx.tool_call_id}/{new_id('call')}")
        return await self.tool_step.run_nested(call, self._offer.slots, self.view.chains, self.ctx)
