"""Errors, warnings, and the signals that tools and hooks raise to steer a turn.

Errors are split by whose fault they are: the caller's (`UserError`), the model's
(`UnexpectedModelBehavior`), a provider's (`ModelAPIError`), a runtime's or the store's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from turnbuckle._install import how_to_install

if TYPE_CHECKING:
    from turnbuckle.config import RuntimeCapability
    from turnbuckle.messages import ModelResponse
    from turnbuckle.turn.pending import DeferredToolRequests

__all__ = [
    "AgentRunError",
    "ApprovalRequired",
    "CallDeferred",
    "CapabilityValidationError",
    "ContentFilterError",
    "GuardrailBlocked",
    "HandoffCycleError",
    "HandoffDepthError",
    "HandoffTimeoutError",
    "HookTimeoutError",
    "MCPConnectionError",
    "MCPLoginRequiredError",
    "MissingExtraError",
    "ModelAPIError",
    "ModelAuthenticationError",
    "ModelConnectionError",
    "ModelContextWindowExceededError",
    "ModelEmptyResponseError",
    "ModelHTTPError",
    "ModelInvalidResponseError",
    "ModelRateLimitError",
    "ModelRetry",
    "ModelTimeoutError",
    "OutcomeUnknown",
    "RuntimeFailedError",
    "RuntimeUnavailableError",
    "SessionBusyError",
    "SkipModelRequest",
    "SkipToolExecution",
    "SkipToolValidation",
    "SpecError",
    "StoreError",
    "ToolFailed",
    "TurnSuspended",
    "TurnbuckleError",
    "TurnbuckleWarning",
    "UnexpectedModelBehavior",
    "UnsupportedSettingWarning",
    "UsageLimitExceeded",
    "UserError",
]


class TurnbuckleError(Exception):
    """The base of every error that Turnbuckle raises on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take fields, not the message, so the default of calling cls(*args) would fail.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class TurnbuckleWarning(UserWarning):
    """The base of Turnbuckle's warnings."""


class UnsupportedSettingWarning(TurnbuckleWarning):
    """A model setting was left out because the provider or runtime cannot take it."""


class UserError(TurnbuckleError, ValueError):
    """The caller asked for something that cannot work. The message names the fix."""


class SpecError(UserError):
    """An agent spec, or a file that it names, is wrong."""


class MissingExtraError(UserError, ImportError):
    """A feature needs an optional dependency."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f"{feature} needs the {extra!r} extra: {how_to_install(extra)}")
        self.extra = extra

    def __str__(self) -> str:
        return str(self.args[0])


class CapabilityValidationError(UserError):
    """The runtime lacks features that the agent needs."""

    def __init__(
        self,
        runtime_name: str,
        missing_capabilities: set[RuntimeCapability],
        available_capabilities: set[RuntimeCapability],
        *,
        needed_by: Mapping[RuntimeCapability, Sequence[str]] | None = None,
        offered_by: Mapping[RuntimeCapability, Sequence[str]] | None = None,
    ) -> None:
        self.runtime_name = runtime_name
        self.missing_capabilities = missing_capabilities
        self.available_capabilities = available_capabilities
        lines = [f"Runtime {runtime_name!r} lacks features that this agent needs:"]
        for feature in sorted(missing_capabilities):
            line = f"  - {feature.value}"
            if parts := (needed_by or {}).get(feature):
                line += f", needed by {', '.join(parts)}"
            if runtimes := (offered_by or {}).get(feature):
                line += f" (available on: {', '.join(runtimes)})"
            lines.append(line)
        lines.append(
            "Remediation: select a runtime that supports the missing capabilities "
            "or remove unsupported entries from runtime.required_capabilities."
        )
        super().__init__("\n".join(lines))


class AgentRunError(TurnbuckleError, RuntimeError):
    """A turn could not finish."""


class UsageLimitExceeded(AgentRunError):
    """A turn reached one of its `UsageLimits`."""

    limit_name: str | None = None
    """The limit that was reached, such as "request_limit"."""


class GuardrailBlocked(AgentRunError):
    """`Guardrails` refused the prompt or the output. `stage` is "input" or "output"."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(f"The {stage} was blocked. {reason}")
        self.stage = stage
        self.reason = reason


class UnexpectedModelBehavior(AgentRunError):
    """The model kept making a mistake, or said nothing usable."""


class ModelEmptyResponseError(UnexpectedModelBehavior):
    """The model gave no answer: nothing at all, or reasoning only."""


class ContentFilterError(UnexpectedModelBehavior):
    """The provider withheld the answer, or the model refused."""


class ModelAPIError(AgentRunError):
    """A model request failed. `retryable` says whether the same request may yet succeed."""

    def __init__(self, model_name: str, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.model_name = model_name
        self.message = message
        self.retryable = retryable


class ModelConnectionError(ModelAPIError):
    """The provider could not be reached, or the connection ended before the response did."""


class ModelTimeoutError(ModelConnectionError):
    """The provider took too long to connect, or to send the next piece of its response."""


class ModelInvalidResponseError(ModelAPIError):
    """The provider sent something that its wire format does not allow."""


class ModelHTTPError(ModelAPIError):
    """The provider reported an error, as an HTTP status or inside a stream."""

    def __init__(
        self,
        status_code: int,
        model_name: str,
        body: object = None,
        *,
        message: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
    ) -> None:
        if retryable is None:
            retryable = status_code in (408, 409, 429) or status_code >= 500
        message = message or f"{model_name} answered HTTP {status_code}: {body}"
        super().__init__(model_name, message, retryable=retryable)
        self.status_code = status_code
        self.body = body
        self.retry_after = retry_after


class ModelAuthenticationError(ModelHTTPError):
    """The provider refused the key."""


class ModelRateLimitError(ModelHTTPError):
    """The provider's rate limit or quota was reached."""


class ModelContextWindowExceededError(ModelHTTPError):
    """The request is longer than the model's context window."""


class RuntimeUnavailableError(UserError):
    """The runtime is unknown or not installed, and falling back is not allowed."""


class RuntimeFailedError(AgentRunError):
    """A runtime crashed, or broke its protocol or its promises."""


class MCPConnectionError(AgentRunError):
    """An MCP server could not be started or reached, or would not list its tools."""


class MCPLoginRequiredError(MCPConnectionError):
    """An MCP server needs an OAuth login, or a new one. The message gives the command."""


class HookTimeoutError(AgentRunError, TimeoutError):
    """A hook ran longer than its `timeout=`."""

    def __init__(self, hook_name: str, func_name: str, timeout: float) -> None:
        super().__init__(f"The {hook_name} hook {func_name!r} took longer than its timeout of {timeout:g} s.")
        self.hook_name = hook_name
        self.func_name = func_name
        self.timeout = timeout


class HandoffCycleError(AgentRunError):
    """A delegation would form a cycle. `on_error` receives this error, and the model receives its message."""


class HandoffDepthError(AgentRunError):
    """A delegation is deeper than `max_depth`. `on_error` receives this error, and the model its message."""


class HandoffTimeoutError(AgentRunError, TimeoutError):
    """A delegation ran past `timeout_seconds`. `on_error` receives this error, and the model its message."""


class StoreError(TurnbuckleError):
    """The store could not be read or written. A tool never runs unless its intent was stored first."""


class SessionBusyError(StoreError):
    """Another writer holds the session, or has taken it from this one."""

    def __init__(self, session_id: str) -> None:
        super().__init__(f"Session {session_id!r} is in use by another run. Try again when that one ends.")
        self.session_id = session_id


class TurnSuspended(TurnbuckleError):
    """A turn is waiting for answers. Give them to `Agent.resume` with `session_id`."""

    def __init__(self, session_id: str, pending: DeferredToolRequests) -> None:
        waits = ", ".join(f"{call.tool_name} ({call.kind}, id {call.id})" for call in pending)
        super().__init__(
            f"Session {session_id!r} is waiting on {waits}. Answer with agent.resume(session_id, answers)."
            if pending
            else f"Session {session_id!r} has its answers but has not run on. Call agent.resume(session_id)."
        )
        self.session_id = session_id
        self.pending = pending


class Signal(Exception):
    """The base of the exceptions that steer a turn.

    Signals are not failures, so error hooks do not see them.
    """


class ModelRetry(Signal):
    """Send `message` to the model and let it try again, within the retry limit."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class ToolFailed(Signal):
    """Give the model `message` as this call's result, without spending a retry."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class OutcomeUnknown(Signal):
    """The call was interrupted and may have taken effect.

    Its receipt is `unknown`, and a repeat needs approval.

    `reason` goes to the receipt and the model, and `detail` to the model alone.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail


class SkipModelRequest(Signal):
    """Use `response` in place of asking the model."""

    def __init__(self, response: ModelResponse) -> None:
        from turnbuckle.messages import ModelResponse  # which imports this module

        if not isinstance(response, ModelResponse):
            raise UserError(f"SkipModelRequest takes a ModelResponse([TextPart(...)]), not {response!r:.80}.")
        super().__init__()
        self.response = response


class SkipToolValidation(Signal):
    """Use `validated_args` unchecked. The gate still decides on them."""

    def __init__(self, validated_args: dict[str, Any]) -> None:
        super().__init__()
        self.validated_args = validated_args


class SkipToolExecution(Signal):
    """Use `result` in place of running the tool."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


class _Wait(Signal):
    """The base of the signals that make a call wait."""

    def __init__(self, metadata: dict[str, Any] | None = None) -> None:
        if not isinstance(metadata, Mapping | None):
            raise UserError(f"{type(self).__name__} takes a dict, such as {{'reason': {metadata!r:.80}}}.")
        super().__init__()
        self.metadata = metadata


class ApprovalRequired(_Wait):
    """Raise this to ask for approval. The approved call runs anew, with `ctx.tool_call_approved` set."""


class CallDeferred(_Wait):
    """Raise this when the call's result will come from outside. The turn waits for a `ToolOutcome`."""
