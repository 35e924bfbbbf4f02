"""The model step: one request through its hooks, and what the provider may do on its own side."""

from __future__ import annotations

from typing import Any, cast

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.host._authority import Authority
from turnbuckle.host._events import Events
from turnbuckle.host._history import check_pairing
from turnbuckle.host._kit import View
from turnbuckle.host._offer import Offer
from turnbuckle.host._session import Session
from turnbuckle.messages import (
    MessageList,
    ModelResponse,
    NativeToolCallPart,
    NativeToolReturnPart,
    StreamResetEvent,
)
from turnbuckle.models import Model, ModelRequestContext
from turnbuckle.native_tools import AbstractNativeTool, MCPServerTool
from turnbuckle.policy import Action, Decision
from turnbuckle.settings import ModelSettings
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.journal import GrantSpent, ValueSet
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import UsageLimits

_NETWORK = ("network.access",)


class Rejected(Exception):
    """A model-request hook raised `ModelRetry`, about `response` if the model had given one."""

    def __init__(self, retry: ModelRetry, response: ModelResponse | None) -> None:
        self.retry = retry
        self.response = response


class ModelStep:
    def __init__(self, session: Session, authority: Authority, events: Events, limits: UsageLimits) -> None:
        self._session = session
        self._authority = authority
        self._events = events
        self._limits = limits

    async def request(self, offer: Offer, view: View, ctx: RunContext[Any]) -> tuple[ModelResponse, Offer]:
        """The response, and the offer that it answers, which a hook may have narrowed."""
        events, answered, received = self._events, offer, None
        emit = events.begin_response(hold=view.holds_stream) if events.listening else None
        emit = emit if events.streaming else None

        async def send(request: ModelRequestContext) -> ModelResponse:
            nonlocal answered, received
            model, parameters = request.model, request.model_request_parameters
            messages = cast("MessageList", request.messages)
            if messages is not ctx.messages:
                check_pairing(messages, "A history processor or model-request hook")
            answered = offer if parameters is offer.parameters else offer.narrowed(parameters)
            self._limits.check_before_request(ctx.usage)
            allowed = await self._allow(model, parameters, offer, ctx)
            if emit and received is not None:
                emit(StreamResetEvent("A hook asked the model again."))
            received = response = await model.request(messages, request.model_settings, parameters, emit)
            ctx.usage.add(response.usage, response.provider_name, response.model_name)
            if emit:
                events.streamed(response)
            if allowed:
                await self._receipt_native_calls(response, allowed, ctx)
            return response

        request = ModelRequestContext(
            model=ctx.model,
            messages=ctx.messages,
            model_settings=cast("ModelSettings", dict(offer.settings)),
            model_request_parameters=offer.parameters,
            streaming=emit is not None,
        )
        chain = view.chains.model_request
        try:
            return await (chain.run(send, ctx, request) if chain else send(request)), answered
        except ModelRetry as retry:
            raise Rejected(retry, received) from retry

    async def _allow(
        self, model: Model, parameters: ModelRequestParameters, offer: Offer, ctx: RunContext[Any]
    ) -> str | None:
        """Refuse what the provider may not do. Returns what allowed its own tools, if it has any."""
        policy, own = self._authority.policy, self._authority
        if not (parameters.native_tools or policy.deny or policy.matrices or own.parent):
            return None
        provider = policy.matrix(model.runner_id)
        effects = ("model.chat", "model.tool_calls") if parameters.tools else ("model.chat",)
        naming = Action(tool_name=model.model_name, effects=effects, targets=(), brings_grant=True)
        authority: Authority | None = own
        while authority:  # naming a model grants its calls, so only a denial counts
            decision = authority.policy.decide(naming, authority.policy.matrix(model.runner_id))
            if decision.verdict == "deny":
                raise UserError(f"The model {model.model_name!r} may not be called. {decision.reason}")
            authority = authority.parent
        both = Authority(policy, (provider, *own.matrices), own.session_ids, own.parent)
        allowed_by = set()
        for tool in parameters.native_tools:
            if not model.supports_native_tool(tool):
                raise UserError(
                    f"{model.model_name} has no provider-side {tool.kind}. Use a local tool for it."
                )
            attached = tool in offer.parameters.native_tools
            allowed_by.add((await self._allow_native(tool, both, attached, ctx)).allowed_by or "")
        return ", ".join(sorted(allowed_by))

    async def _allow_native(
        self, tool: AbstractNativeTool, authority: Authority, attached: bool, ctx: RunContext[Any]
    ) -> Decision:
        targets = (tool.url,) if isinstance(tool, MCPServerTool) else getattr(tool, "allowed_domains", None)
        action = Action(
            tool_name=tool.kind,
            effects=_NETWORK,
            targets=tuple(targets or ()),
            brings_grant=attached,
            session_ids=authority.session_ids,
        )
        spent: set[str] = set()
        while (decision := authority.decide(action, spent)).verdict == "allow":
            try:
                if decision.spend:  # each request that carries the tool is one use
                    await self._session.commit(ValueSet("native_tool", tool.kind), spend=decision.spend)
                return decision
            except GrantSpent as used_up:
                spent.add(used_up.grant_id)
        facts = {"runtime": ctx.runtime, "effects": _NETWORK, "targets": action.targets}
        await self._session.commit(
            self._session.receipt("", tool.kind, "denied", reason=decision.reason, **facts)
        )
        raise UserError(
            f"The provider-side tool {tool.kind} is refused. {decision.reason} "
            "A provider cannot stop to ask, so grant 'network.access' or use a local tool."
        )

    async def _receipt_native_calls(
        self, response: ModelResponse, allowed_by: str, ctx: RunContext[Any]
    ) -> None:
        outcomes = {p.tool_call_id: p.outcome for p in response.parts if type(p) is NativeToolReturnPart}
        statuses: dict[str | None, Any] = {"success": "passed", "failed": "failed", None: "unknown"}
        receipts = [
            self._session.receipt(
                part.tool_call_id,
                part.tool_name,
                statuses[outcomes.get(part.tool_call_id)],
                runtime=ctx.runtime,
                effects=_NETWORK,
                args=to_plain(part.args_as_dict()),
                allowed_by=allowed_by,
                reason=f"As reported by {response.provider_name or 'the provider'}.",
                reported=True,
            )
            for part in response.parts
            if type(part) is NativeToolCallPart
        ]
        if receipts:
            await self._session.commit(*receipts)
