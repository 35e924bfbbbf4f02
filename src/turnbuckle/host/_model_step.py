"""The model step: one request, through its hooks and the gate on providers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from turnbuckle.exceptions import ModelAPIError, ModelRetry
from turnbuckle.gate._session_gate import SessionGate
from turnbuckle.host._compiled import ActiveCapabilities
from turnbuckle.host._events import Events
from turnbuckle.host._native_tools import NETWORK, Permit, ProviderChecks
from turnbuckle.host._step_plan import StepPlan
from turnbuckle.host._usage import side_request
from turnbuckle.messages import Emit, MessageList, ModelResponse, StreamResetEvent
from turnbuckle.messages._pairing import check_pairing
from turnbuckle.models import Model, ModelRequestContext
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.journal import ValueSet
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import UsageLimits


class Rejected(Exception):
    """A model-request hook raised `ModelRetry`, about `response` if the model had given one."""

    def __init__(self, retry: ModelRetry, response: ModelResponse | None) -> None:
        self.retry = retry
        self.response = response


class _Asking(msgspec.Struct):
    """What one step has asked and received. Its hooks may send no request, or several."""

    plan: StepPlan
    ctx: RunContext[Any]
    emit: Emit | None
    answered: StepPlan
    """The plan as the latest request offered it."""
    received: ModelResponse | None = None
    earlier: tuple[ModelResponse, ...] = ()

    def all_but(self, chosen: ModelResponse) -> list[ModelResponse]:
        """The responses that the transcript does not count. A hook may choose one before the last."""
        assert self.received is not None
        return [self.received if each.usage is chosen.usage else each for each in self.earlier]


class ModelStep:
    """Makes one turn's model requests, through the model hooks and the gate's checks on providers."""

    def __init__(self, gate: SessionGate, events: Events, limits: UsageLimits) -> None:
        self._gate = ProviderChecks(gate)
        self._session = gate.ledger
        self._events = events
        self._limits = limits
        self.early: tuple[ValueSet, ...] = ()
        """The usage of side requests made before the turn's start.

        It is committed with the start, or not at all.
        """

    async def request(
        self, plan: StepPlan, active: ActiveCapabilities, ctx: RunContext[Any]
    ) -> tuple[ModelResponse, StepPlan]:
        """The response, and the plan that it answers, which a hook may have narrowed."""
        events = self._events
        emit = events.begin_response(hold=active.holds_stream) if events.listening else None
        asking = _Asking(plan, ctx, emit if events.streaming else None, plan)
        request = ModelRequestContext(
            model=ctx.model,
            messages=ctx.messages,
            model_settings=dict(plan.settings),  # type: ignore[arg-type]
            model_request_parameters=plan.parameters,
            streaming=asking.emit is not None,
        )
        try:
            if chain := active.chains.model_request:
                response = await chain.run(partial(self._send, asking), ctx, request)
            else:
                response = await self._send(asking, request)
        except ModelRetry as retry:
            await self._keep_usage(ctx, *asking.earlier)
            raise Rejected(retry, asking.received) from retry
        if asking.earlier:
            await self._keep_usage(ctx, *asking.all_but(response))
        return response, asking.answered

    async def _send(self, asking: _Asking, request: ModelRequestContext) -> ModelResponse:
        plan, ctx, emit = asking.plan, asking.ctx, asking.emit
        parameters = request.model_request_parameters
        if request.messages is not ctx.messages:
            check_pairing(request.messages, "A history processor or model-request hook")
        asking.answered = plan if parameters is plan.parameters else plan.narrowed(parameters)
        self._limits.check_before_request(ctx.usage)
        self._gate.check_model(request.model, parameters, streaming=emit is not None)
        permits: Sequence[Permit] = ()
        if parameters.native_tools:
            request, permits = await self._with_permits(request, plan)
        if emit and asking.received is not None:
            emit(StreamResetEvent("A hook asked the model again."))
        try:
            response = await self._observed(request, emit)
        except (ModelAPIError, asyncio.CancelledError):
            await self._gate.record_lost(permits)
            raise
        if asking.received is not None:
            asking.earlier += (asking.received,)
        asking.received = response
        ctx.usage.add(response.usage, response.provider_name, response.model_name)
        if emit:
            self._events.streamed(response)
        if permits:
            await self._gate.record(response, permits)
        return response

    async def _with_permits(
        self, request: ModelRequestContext, plan: StepPlan
    ) -> tuple[ModelRequestContext, list[Permit]]:
        """The request with only the provider-side tools that the gate permits, and their permits."""
        parameters = request.model_request_parameters
        attached = plan.parameters.native_tools  # a native tool that a hook adds brings no grant
        permits, kept = [], []
        for tool in parameters.native_tools:
            if permit := await self._gate.admit(request.model, tool, attached=tool in attached):
                permits.append(permit)
                kept.append(tool)
        if len(kept) < len(parameters.native_tools):
            request = replace(request, model_request_parameters=replace(parameters, native_tools=tuple(kept)))
        return request, permits

    async def ask(
        self, model: Model, messages: MessageList, parameters: ModelRequestParameters, ctx: RunContext[Any]
    ) -> ModelResponse:
        """Make a request for a tool.

        The gate has already allowed that tool, so only a denial stops the request.
        """
        self._limits.check_before_request(ctx.usage)
        self._gate.check_model(model, parameters)
        if parameters.native_tools:
            self._gate.refuse_if_denied(model, NETWORK)
        request = ModelRequestContext(
            model=model, messages=messages, model_settings={}, model_request_parameters=parameters
        )
        response = await self._observed(request, None)
        ctx.usage.add(response.usage, response.provider_name, response.model_name)
        await self._keep_usage(ctx, response)
        return response

    async def _keep_usage(self, ctx: RunContext[Any], *responses: ModelResponse) -> None:
        """Store the usage of responses that are not in the transcript, so a resumed turn counts them."""
        entries = tuple(side_request(ctx.run_id, response) for response in responses)
        state = self._session.state
        if state.turn is None or state.turn.turn_id != ctx.run_id:
            self.early += entries
        elif entries and not state.ended:
            await self._session.commit(*entries)

    def _observed(self, request: ModelRequestContext, emit: Emit | None) -> Awaitable[ModelResponse]:
        messages: MessageList = request.messages  # type: ignore[assignment]  # the context converts any other
        parameters = request.model_request_parameters
        send = partial(request.model.request, messages, request.model_settings, parameters, emit)
        for observer in self._events.observers:
            send = partial(observer.requesting, request, send)
        return send()
