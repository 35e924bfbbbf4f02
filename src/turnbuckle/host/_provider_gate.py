"""What a provider may do on its own side. It cannot stop to ask, so all is decided before the request."""

from __future__ import annotations

from typing import Any, TypeAlias

from turnbuckle._record import Record
from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.host._authority import Authority
from turnbuckle.host._session import Session
from turnbuckle.llm._providers import COMPATIBLE, PROVIDERS
from turnbuckle.llm.fallback import FallbackModel
from turnbuckle.messages import ModelResponse, NativeToolCallPart, NativeToolReturnPart
from turnbuckle.models import Model
from turnbuckle.native_tools import AbstractNativeTool, CodeExecutionTool, MCPServerTool
from turnbuckle.policy import Action, Decision
from turnbuckle.turn.context import ModelReference
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.journal import GrantSpent, ValueSet
from turnbuckle.turn.receipt import Receipt, ReceiptStatus

Called: TypeAlias = Model | ModelReference
"""A model that the host calls, or the name of one that a runtime calls by itself."""

NETWORK = "network.access"
# Whoever denies running code or calling MCP servers does not mean "except at the provider".
_ALSO_DENIED_AS = {MCPServerTool.kind: ("mcp.call",), CodeExecutionTool.kind: ("code.run",)}
_STATUSES: dict[str | None, ReceiptStatus] = {"success": "passed", "failed": "failed", None: "unknown"}


class Permit(Record, frozen=True):
    """A provider-side tool that may go with one request."""

    name: str
    """What the provider calls it when it reports a use."""
    targets: tuple[str, ...]
    allowed_by: str | None


class ProviderGate:
    def __init__(self, session: Session, authority: Authority) -> None:
        self._session = session
        self._authority = authority
        # The built-in matrices allow every model call, so most turns have nothing to check.
        self._may_deny = bool(authority.policy.deny or authority.policy.matrices or authority.parent)

    def check_model(
        self, model: Called, parameters: ModelRequestParameters, *, streaming: bool = False
    ) -> None:
        """Naming a model grants its calls, so only a denial counts."""
        if not self._may_deny:
            return
        uses = {
            "model.chat": True,
            "model.streaming": streaming,
            "model.tool_calls": parameters.tools,
            "model.structured_output": parameters.output_mode == "native",
        }
        self.refuse_if_denied(model, *(effect for effect, used in uses.items() if used))

    def refuse_if_denied(self, model: Called, *effects: str) -> None:
        if denial := self._denial(model, *effects):
            name = model.model_id if isinstance(model, ModelReference) else model.model_name
            which = f"The model {name!r}" if name else "The runtime's model"
            raise UserError(f"{which} may not be called. {denial.reason}")

    async def admit(self, model: Model, tool: AbstractNativeTool, runtime: str, *, attached: bool) -> Permit:
        """Raises `UserError` for a tool that is denied or would have to ask."""
        if not model.supports_native_tool(tool):
            raise UserError(
                f"{model.model_name} has no provider-side {tool.kind} with these options. "
                "Choose another model, or give the capability a local tool with local=."
            )
        name, targets = tool.kind, tuple(getattr(tool, "allowed_domains", None) or ())
        if isinstance(tool, MCPServerTool):
            name, targets = f"{tool.kind}:{tool.id}", (tool.url,)
        action = Action(
            tool_name=name,
            effects=(NETWORK,),
            targets=targets,
            brings_grant=attached,
            session_ids=self._authority.session_ids,
        )
        decision = self._denial(model, *_ALSO_DENIED_AS.get(tool.kind, ())) or await self._decide(
            model, action
        )
        permit = Permit(name, targets, decision.allowed_by)
        if decision.verdict == "allow":
            return permit
        await self._session.commit(self._receipt("", permit, "denied", runtime, reason=decision.reason))
        message = f"The provider-side tool {name} is refused. {decision.reason}"
        if decision.verdict == "ask":
            message += f" A provider cannot stop to ask, so grant {NETWORK!r}, or use a local tool."
        raise UserError(message)

    def _denial(self, model: Called, *effects: str) -> Decision | None:
        action = Action(tool_name="model", effects=effects, brings_grant=True)
        decision = _at_provider(self._authority, model, with_runtime=False).decide(action)
        return decision if decision.verdict == "deny" else None

    async def _decide(self, model: Model, action: Action) -> Decision:
        """Each request that carries the tool is one use of a limited grant."""
        authority, spent = _at_provider(self._authority, model, with_runtime=True), set[str]()
        while (decision := authority.decide(action, spent)).verdict == "allow" and decision.spend:
            try:
                await self._session.commit(ValueSet("native_tool", action.tool_name), spend=decision.spend)
            except GrantSpent as used_up:
                spent.add(used_up.grant_id)
            else:
                break
        return decision

    async def record(self, response: ModelResponse, permits: list[Permit], runtime: str) -> None:
        """A receipt for each use that the provider reports."""
        outcomes = {p.tool_call_id: p.outcome for p in response.parts if type(p) is NativeToolReturnPart}
        by_name = {permit.name: permit for permit in permits}
        receipts = [
            self._receipt(
                part.tool_call_id,
                by_name.get(part.tool_name) or Permit(part.tool_name, (), None),
                _STATUSES[outcomes.get(part.tool_call_id)],
                runtime,
                args=to_plain(part.args_as_dict()),
                reason=f"As reported by {response.provider_name or 'the provider'}.",
                reported=True,
            )
            for part in response.parts
            if type(part) is NativeToolCallPart
        ]
        if receipts:
            await self._session.commit(*receipts)

    async def record_lost(self, permits: list[Permit], runtime: str) -> None:
        """After a request that got no response: its MCP servers may have acted all the same."""
        reason = "The request got no response, so it is not known what the provider did."
        servers = [permit for permit in permits if permit.name.startswith(MCPServerTool.kind)]
        if receipts := [self._receipt("", permit, "unknown", runtime, reason=reason) for permit in servers]:
            await self._session.commit(*receipts)

    def _receipt(
        self, call_id: str, permit: Permit, status: ReceiptStatus, runtime: str, **facts: Any
    ) -> Receipt:
        return self._session.receipt(
            call_id,
            permit.name,
            status,
            runtime=runtime,
            effects=(NETWORK,),
            targets=permit.targets,
            allowed_by=permit.allowed_by,
            **facts,
        )


def _at_provider(authority: Authority, model: Called, *, with_runtime: bool) -> Authority:
    """Each policy that has a say, under its matrix for every provider that the request may reach."""
    policy, parent = authority.policy, authority.parent
    return Authority(
        policy,
        (*map(policy.matrix, _runner_ids(model)), *(authority.matrices if with_runtime else ())),
        authority.session_ids,
        parent and _at_provider(parent, model, with_runtime=with_runtime),
    )


def _runner_ids(model: Called) -> list[str]:
    if isinstance(model, ModelReference):
        return [PROVIDERS.get(model.provider, COMPATIBLE).runner_id]
    if isinstance(model, FallbackModel):
        return [runner_id for member in model.models for runner_id in _runner_ids(member)]
    return [model.runner_id]
