"""What a turn is made from, apart from the context that its runtime is shown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from turnbuckle._record import Record
from turnbuckle.config import RuntimeCapabilityMatrix
from turnbuckle.gate._authority import Authority
from turnbuckle.host._compiled import CompiledAgent, Needs
from turnbuckle.models import Model
from turnbuckle.policy import Policy, RunnerCapabilityMatrix
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.journal import Store
from turnbuckle.turn.people import Principal
from turnbuckle.usage import RunUsage, UsageLimits


class Runner(Protocol):
    """The selected runtime, as the host needs to know it."""

    @property
    def id(self) -> str: ...

    @property
    def uses_host_model(self) -> bool: ...

    @property
    def features(self) -> RuntimeCapabilityMatrix: ...

    def matrices(self, policy: Policy) -> tuple[RunnerCapabilityMatrix, ...]: ...

    def check(self, needs: Needs) -> None: ...

    async def run_turn(self, context: PreparedTurnContext) -> Any: ...


class TurnSetup(Record, frozen=True, kw_only=True):
    """The objects that the host needs to run a prepared turn. They are not part of the `Host` protocol."""

    compiled: CompiledAgent
    runner: Runner
    runtime_choice: Any = None
    """The `RuntimeConfig` or runtime object that `runner` was selected from."""
    resolve_model: Callable[[PreparedTurnContext, bool], Model]
    """Returns the model, given the context and whether the model is worth caching for its session."""
    policy: Policy
    store: Store
    limits: UsageLimits
    deps: Any = None
    usage: RunUsage | None = None
    model_is_given: bool = False
    """The run named its model, so no capability chooses another."""
    has_prompt: bool = True
    named_session: bool = False
    source: str | None = None
    parent: Authority | None = None
    principal: Principal | None = None
