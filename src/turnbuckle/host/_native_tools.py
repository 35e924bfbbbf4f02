"""Gates the tools that a provider runs.

A provider cannot pause for approval, so all is decided before the request.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._decide import Circumstances, Ruling, decide
from turnbuckle.gate._ledger import now
from turnbuckle.gate._request import CallRequest
from turnbuckle.gate._session_gate import SessionGate
from turnbuckle.llm._providers import COMPATIBLE, PROVIDERS
from turnbuckle.llm.fallback import FallbackModel
from turnbuckle.messages import ModelResponse, NativeToolCallPart, NativeToolReturnPart
from turnbuckle.models import Model
from turnbuckle.native_tools import AbstractNativeTool, CodeExecutionTool, MCPServerTool
from turnbuckle.turn.context import ModelReference
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.journal import Labelled
from turnbuckle.turn.receipt import ReceiptStatus
from turnbuckle.turn.session import provider_label

Called: TypeAlias = Model | ModelReference
"""A model that the host calls, or the name of one that a runtime calls by itself."""

NETWORK = "network.access"
# A policy that denies running code or calling MCP servers also denies doing so at the provider.
_ALSO_DENIED_AS = {MCPServerTool.kind: ("mcp.call",), CodeExecutionTool.kind: ("code.run",)}
_STATUSES: dict[str | None, ReceiptStatus] = {"success": "passed", "failed": "failed", None: "unknown"}


class Permit(NamedTuple):
    """A provider-side tool that may go with one request, under the name by which its uses are reported."""

    request: CallRequest
    ruling: Ruling | None


class ProviderChecks:
    """Puts a model request, and the provider-side tools that go with it, to the gate."""

    def __init__(self, gate: SessionGate) -> None:
        self._gate = gate
        self._authority = authority = gate.authority
        # The built-in matrices allow every model call, so most turns have nothing to check.
        self._may_deny = bool(authority.policy.deny or authority.policy.matrices or authority.parent)

    def check_model(
        self, model: Called, parameters: ModelRequestParameters, *, streaming: bool = False
    ) -> None:
        """Check a model request. Naming a model grants its calls, so only a denial stops the request."""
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

    async def admit(self, model: Model, tool: AbstractNativeTool, *, attached: bool) -> Permit | None:
        """Return a permit for a native tool. Raises `UserError` if the tool is denied or would need approval.

        After untrusted text, a tool that would need approval returns None, and the request goes without it.
        Otherwise the tool's own first result would make every later turn of the session fail.
        """
        if not model.supports_native_tool(tool):
            raise UserError(
                f"{model.model_name} has no provider-side {tool.kind} with these options. "
                "Choose another model, or give the capability a local tool with local=."
            )
        name, targets = tool.kind, tuple(getattr(tool, "allowed_domains", None) or ())
        if isinstance(tool, MCPServerTool):
            name, targets = f"{tool.kind}:{tool.id}", (tool.url,)
        request = CallRequest(tool_name=name, effects=(NETWORK,), targets=targets, brings_grant=attached)
        if ruling := self._denial(model, *_ALSO_DENIED_AS.get(tool.kind, ())):
            await self._gate.ledger.commit(self._gate.receipt(request, "", "denied", reason=ruling.reason))
        else:
            ruling = await self._gate.permit(request, _at_provider(self._authority, model, with_runtime=True))
        if ruling.verdict == "allow":
            return Permit(request, ruling)
        if ruling.verdict == "ask" and self._gate.heeded_labels:
            return None
        message = f"The provider-side tool {name} is refused. {ruling.reason}"
        if ruling.verdict == "ask":
            message += f" A provider cannot stop to ask, so grant {NETWORK!r}, or use a local tool."
        raise UserError(message)

    def _denial(self, model: Called, *effects: str) -> Ruling | None:
        if not effects:
            return None
        request = CallRequest(tool_name="model", effects=effects, brings_grant=True)
        authority = _at_provider(self._authority, model, with_runtime=False)
        ruling = decide(request, authority, Circumstances(now=now(), principal=self._gate.principal))
        return ruling if ruling.verdict == "deny" else None

    async def record(self, response: ModelResponse, permits: Sequence[Permit]) -> None:
        """Write a receipt and a label for each use that the provider reports, before a hook can remove it."""
        outcomes = {p.tool_call_id: p.outcome for p in response.parts if type(p) is NativeToolReturnPart}
        by_name = {permit.request.tool_name: permit for permit in permits}
        receipts = []
        for part in response.parts:
            if type(part) is NativeToolCallPart:
                unasked = Permit(CallRequest(tool_name=part.tool_name, effects=(NETWORK,)), None)
                request, ruling = by_name.get(part.tool_name, unasked)
                receipts.append(
                    self._gate.receipt(
                        replace(request, args=to_plain(part.args_as_dict())),
                        part.tool_call_id,
                        _STATUSES[outcomes.get(part.tool_call_id)],
                        ruling,
                        reason=f"As reported by {response.provider_name or 'the provider'}.",
                        reported=True,
                    )
                )
        if receipts:
            sources = tuple(dict.fromkeys(provider_label(receipt.tool_name) for receipt in receipts))
            await self._gate.ledger.commit(*receipts, Labelled(sources))

    async def record_lost(self, permits: Sequence[Permit]) -> None:
        """Record a request that got no response, since its MCP servers may have acted anyway."""
        reason = "The request got no response, so it is not known what the provider did."
        if receipts := [
            self._gate.receipt(request, "", "unknown", ruling, reason=reason)
            for request, ruling in permits
            if request.tool_name.startswith(MCPServerTool.kind)
        ]:
            await self._gate.ledger.commit(*receipts)


def _at_provider(authority: Authority, model: Called, *, with_runtime: bool) -> Authority:
    """Return each policy that applies, under its matrix for every provider that the request may reach."""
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
