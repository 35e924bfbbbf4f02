"""Choosing the runtime for a turn, and refusing one that lacks a feature that the turn needs."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeAlias

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.config import (
    NATIVE_FEATURES,
    REDUCED_FEATURES,
    RuntimeCapability,
    RuntimeCapabilityMatrix,
    RuntimeConfig,
)
from turnbuckle.exceptions import (
    CapabilityValidationError,
    RuntimeUnavailableError,
    TurnbuckleWarning,
    UserError,
)
from turnbuckle.host._compiled import Needs
from turnbuckle.host._setup import Runner
from turnbuckle.llm._refs import default_model_ref, split_ref
from turnbuckle.models import Model
from turnbuckle.policy import Policy, RunnerCapabilityMatrix
from turnbuckle.runtime._registry import canonical, find_runtime, runtime_names
from turnbuckle.runtime._text_backends import CliBackendProtocol, TextRuntime
from turnbuckle.runtime.resolve import is_resolvable
from turnbuckle.turn.context import ModelReference, PreparedTurnContext
from turnbuckle.turn.protocols import TurnRuntimeProtocol

RuntimeChoice: TypeAlias = RuntimeConfig | TurnRuntimeProtocol | None
RuntimeParam: TypeAlias = (
    RuntimeChoice | CliBackendProtocol | bool | str | Collection[str] | Mapping[str, Any]
)


def normalise(value: RuntimeParam) -> RuntimeChoice:
    """Any form of `runtime=` as a `RuntimeConfig`, a runtime object or None."""
    if value is None or isinstance(value, RuntimeConfig):
        return value
    if isinstance(value, bool):
        return RuntimeConfig() if value else None
    if isinstance(value, str):
        return RuntimeConfig(preferred_runtime=value)
    if isinstance(value, Mapping):
        keys = [field.name for field in dataclasses.fields(RuntimeConfig)]
        if unknown := [key for key in value if key not in keys]:
            raise UserError(f"Unknown runtime option {unknown[0]!r}. {did_you_mean(unknown[0], keys)}")
        return RuntimeConfig(**value)
    if isinstance(value, list | tuple | set | frozenset):
        return RuntimeConfig(required_capabilities=value)
    return _as_runtime(value)


def _as_runtime(value: Any) -> TurnRuntimeProtocol:
    if isinstance(value, type):
        raise UserError(f"runtime= takes an instance. Write {value.__name__}(), not {value.__name__}.")
    if hasattr(value, "run_turn"):
        return value  # type: ignore[no-any-return]
    if hasattr(value, "execute"):
        return TextRuntime(value)
    raise UserError(
        "runtime= takes a name, a list of features, a dict, a RuntimeConfig, True, False "
        f"or an object with run_turn(context), not {type(value).__name__}."
    )


def awaitable_turn(runtime: object, returned: Any) -> Any:
    """Check that `run_turn` returned an awaitable.

    A plain function may return one, so only the result can be checked.
    """
    if not hasattr(returned, "__await__"):
        raise UserError(
            f"{type(runtime).__name__}.run_turn gave {type(returned).__name__}, which cannot be awaited. "
            "Write it as `async def run_turn(self, context)`, and return the output."
        )
    return returned


class Selected(Record, frozen=True):
    """A runtime with its declarations read. For an unknown name, `runtime` is None."""

    id: str
    runtime: Any
    features: RuntimeCapabilityMatrix = REDUCED_FEATURES
    uses_host_model: bool = False
    text_only: bool = False
    instead_of: Runner | None = None
    """The runtime that was asked for, after a fallback.

    Its matrix still applies, so a fallback never allows more.
    """

    @classmethod
    def of(cls, runtime: Any, name: str | None = None) -> Selected:
        features = runtime.capabilities() if hasattr(runtime, "capabilities") else REDUCED_FEATURES
        id = name or getattr(runtime, "id", None) or type(runtime).__name__
        if not isinstance(features, RuntimeCapabilityMatrix):
            raise UserError(
                f"{id}.capabilities() must return a RuntimeCapabilityMatrix, not {features!r:.80}."
            )
        return cls(
            id,
            runtime,
            features,
            getattr(runtime, "uses_host_model", False),
            getattr(runtime, "text_only", False),
        )

    @classmethod
    def named(cls, name: str) -> Selected:
        name = canonical(name)
        runtime = find_runtime(name)
        return cls(name, None) if runtime is None else cls.of(_as_runtime(runtime), name)

    def matrices(self, policy: Policy) -> tuple[RunnerCapabilityMatrix, ...]:
        own = policy.matrix(self.id, self.runtime.effects() if hasattr(self.runtime, "effects") else None)
        return (*self.instead_of.matrices(policy), own) if self.instead_of else (own,)

    @property
    def available(self) -> set[RuntimeCapability]:
        """The declared features, without those that a text-only runtime cannot have."""
        declared = self.features.to_capability_set()
        return declared - _NEED_THE_HOST if self.text_only else declared

    def check(self, needs: Needs) -> None:
        if self.instead_of:
            self.instead_of.check(needs)
        if self.features is NATIVE_FEATURES and not self.text_only:
            return
        available = self.available
        if missing := needs.keys() - available:
            planner = _features_by_runtime()
            offered_by = {need: [name for name, has in planner.items() if need in has] for need in missing}
            raise CapabilityValidationError(
                self.id, missing, available, needed_by=needs, offered_by=offered_by
            )

    def run_turn(self, context: PreparedTurnContext) -> Any:
        return awaitable_turn(self.runtime, self.runtime.run_turn(context))

    def problem(self, metadata: Mapping[str, Any]) -> str | None:
        """Return why the runtime cannot start here and the fix, or None."""
        if self.runtime is None:
            return f"No runtime has that name. {did_you_mean(self.id, runtime_names())}"
        unavailable = getattr(self.runtime, "unavailable", None)
        return unavailable(metadata) if unavailable else None

    def or_fallback(self, choice: RuntimeChoice, model: Model | str | None, begun_on: str | None) -> Selected:
        """This runtime if it can start, or else `native` where the agent allows that and it can serve."""
        config = choice if isinstance(choice, RuntimeConfig) else None
        problem = self.problem(config.metadata if config else {})
        if not problem:
            return self
        refusal = f"The runtime {self.id!r} is unavailable. {problem}"
        if config is None or not config.fallback_allowed:
            raise RuntimeUnavailableError(refusal)
        if obstacle := _why_not_native(model, begun_on):
            raise RuntimeUnavailableError(f"{refusal} The turn cannot fall back to 'native': {obstacle}")
        message = f"The runtime {self.id!r} is unavailable, so this turn runs on 'native'. {problem}"
        warnings.warn(message, TurnbuckleWarning, stacklevel=2)
        return replace(_native(), instead_of=self)


@cache
def _native() -> Selected:
    return Selected.named("native")


_NEED_THE_HOST = {
    RuntimeCapability(name)
    for name in ("simple_tools", "tool_loop", "native_hooks", "multi_modal", "mcp_tools")
}


def _why_not_native(model: Model | str | None, begun_on: str | None) -> str | None:
    if begun_on not in (None, "native"):
        return f"it began on {begun_on!r}. To move it, resume with runtime='native'."
    try:
        model = model or default_model_ref()
    except UserError as error:
        return f"that needs a model. {error}"
    if isinstance(model, str) and not is_resolvable(model):
        return f"that does not know the model {model!r}. Name it as 'PROVIDER:MODEL'."
    return None


def _features_by_runtime() -> dict[str, set[RuntimeCapability]]:
    features = {}
    for name in runtime_names():
        with suppress(Exception):  # a broken plugin must not hide the error that is being explained
            features[name] = Selected.named(name).available
    return features


def select(choice: RuntimeChoice, model: ModelReference) -> Selected:
    """The agent's runtime, else the rule for its model, else the rule for its provider, else `native`."""
    if choice is None:
        return _native()
    if not isinstance(choice, RuntimeConfig):
        return Selected.of(choice)
    return Selected.named(choice.preferred_runtime or _by_rule(choice, model) or "native")


def _by_rule(config: RuntimeConfig, model: ModelReference) -> str | None:
    """An exact name wins over a glob, and an earlier glob over a later one."""
    if not (model.model_id and (config.models or config.providers)):
        return None
    name = split_ref(model.model_id)[1]
    spellings = (model.model_id, f"{model.provider}:{name}", name)
    exact = (config.models.get(spelling) for spelling in spellings)
    globs = (to for pattern, to in config.models.items() if any(fnmatchcase(s, pattern) for s in spellings))
    prefix = model.model_id.removesuffix(name)[:-1]  # as written, such as "openai-chat" or "gemini"
    providers = (config.providers.get(provider) for provider in (prefix, model.provider))
    return next(filter(None, (*exact, *globs, *providers)), None)


def model_for_rules(choice: RuntimeChoice) -> str | None:
    """The default model, for an agent that names none and leaves its runtime to rules."""
    if (
        isinstance(choice, RuntimeConfig)
        and not choice.preferred_runtime
        and (choice.models or choice.providers)
    ):
        with suppress(UserError):
            return default_model_ref()
    return None


def with_declared(needs: Needs, choice: RuntimeChoice) -> Needs:
    declared = choice.required_capabilities if isinstance(choice, RuntimeConfig) else None
    for name in declared or ():
        needs = also(needs, RuntimeCapability(name), "runtime.required_capabilities")
    return needs


def also(needs: Needs, feature: RuntimeCapability, reason: str) -> Needs:
    return {**needs, feature: [*needs.get(feature, ()), reason]}
