"""Defines `Agent`: its constructor, attributes and decorators. `_runnable.py` has its run methods."""

from __future__ import annotations

import os
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from turnbuckle._ported import (
    AGENT_ATTRIBUTES,
    AGENT_PARAMETERS,
    AGENT_SETTINGS,
    advice_on,
    explain_attributes,
)
from turnbuckle.agent._override import Overrides, overridden, overriding
from turnbuckle.agent._runnable import Runnable
from turnbuckle.capabilities.abstract import (
    AbstractCapability,
    Instruction,
    Instructions,
    as_instructions,
    as_toolsets,
)
from turnbuckle.capabilities.combined import AgentCapability, as_capability
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.gate._session_gate import check_store
from turnbuckle.host._compiled import AgentConfig, CompiledAgent
from turnbuckle.messages import MessageList
from turnbuckle.models import Model
from turnbuckle.policy import Policy
from turnbuckle.runtime._builder import Snapshot, check, reference_to
from turnbuckle.runtime._options import (
    Retries,
    check_kind,
    retry_limits,
)
from turnbuckle.runtime._selection import RuntimeChoice, RuntimeParam, normalise, select, with_declared
from turnbuckle.settings import ModelSettings, merge_settings
from turnbuckle.store import open_store
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AgentToolset, ToolDecorators
from turnbuckle.turn.journal import Store
from turnbuckle.turn.result import OutputT
from turnbuckle.turn.run_context import DepsT, RunContext
from turnbuckle.usage import UsageLimits

if TYPE_CHECKING:
    from turnbuckle.agent._handoff import Handoff
    from turnbuckle.agent.spec import AgentSpec

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
D = TypeVar("D", default=Any)

_ONE_RETRY = retry_limits(1)


class _Parts(TypedDict, total=False):
    """The constructor's keywords that do not affect the agent's type parameters."""

    llm: Model | str | None
    name: str | None
    description: str | None
    instructions: Instructions
    system_prompt: Instructions
    tools: Iterable[Callable[..., Any]]
    toolsets: Iterable[AgentToolset[Any]] | None
    capabilities: Iterable[AgentCapability]
    handoffs: Iterable[Agent[Any, Any] | Handoff]
    runtime: RuntimeParam
    model_settings: ModelSettings | None
    retries: Retries
    usage_limits: UsageLimits | None
    policy: Policy | None
    store: Store | str | os.PathLike[str] | None


_SETTABLE = _Parts.__optional_keys__ | {
    "model",
    "output_type",
    "deps_type",
    "session_id",
    "source",
}


def _refuse_misspelt(attribute: str) -> None:
    """Refuse a misspelt attribute, since a misspelt `policy` would leave the agent without its limits."""
    from difflib import get_close_matches

    if near := get_close_matches(attribute, _SETTABLE, n=1, cutoff=0.8):
        raise AttributeError(f"Agent has no attribute {attribute!r}. Did you mean {near[0]!r}?")


class InstructionText(str, Generic[DepsT]):
    """An agent's fixed instructions. Used as a decorator, it adds a function that is called at each step."""

    _add: Callable[[Instruction], None]

    @overload
    def __call__(self, function: Callable[[RunContext[DepsT]], T]) -> Callable[[RunContext[DepsT]], T]: ...
    @overload
    def __call__(self, function: Callable[[], T]) -> Callable[[], T]: ...
    @overload
    def __call__(self, function: None = None) -> Self: ...
    def __call__(self, function: Any = None) -> Any:
        if function is None:
            return self
        self._add(function)
        return function


class Agent(Runnable[DepsT, OutputT], ToolDecorators[DepsT]):
    """A model with instructions, tools and a policy.

    One agent serves many `run` calls at once. Each turn reads the attributes when it starts, so a change
    applies from the next turn.

    Constructing an agent does no I/O and needs no key. It raises `CapabilityValidationError` if the runtime
    lacks a feature that the agent needs.
    """

    _held: tuple[AsyncExitStack, ...] = ()
    """One exit stack for each `async with` block that the agent is in."""

    @overload
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        output_type: Callable[..., Awaitable[OutputT] | OutputT] = ...,
        deps_type: type[DepsT] | None = None,
        **parts: Unpack[_Parts],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[D, Any],
        model: Model | str | None = None,
        *,
        output_type: object,
        deps_type: type[D] | None = None,
        **parts: Unpack[_Parts],
    ) -> None: ...
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        llm: Model | str | None = None,
        name: str | None = None,
        description: str | None = None,
        instructions: Instructions = None,
        system_prompt: Instructions = None,
        tools: Iterable[Callable[..., Any]] = (),
        toolsets: Iterable[AgentToolset[Any]] | None = None,
        capabilities: Iterable[AgentCapability] = (),
        handoffs: Iterable[Agent[Any, Any] | Handoff] = (),
        runtime: RuntimeParam = None,
        output_type: Any = str,
        deps_type: type[Any] | None = None,
        model_settings: ModelSettings | None = None,
        retries: Retries = 1,
        usage_limits: UsageLimits | None = None,
        policy: Policy | None = None,
        store: Store | str | os.PathLike[str] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            stray = next(iter(unknown))
            known = _Parts.__optional_keys__ | {"model", "output_type", "deps_type"}
            advice = advice_on(stray, AGENT_PARAMETERS, known)
            raise UserError(f"Agent has no parameter {stray!r}. {advice}")
        if model is not None and llm is not None and model != llm:
            raise UserError(f"model= and llm= are one setting, but were given {model!r} and {llm!r}.")
        if policy is not None and not isinstance(policy, Policy):
            raise UserError(f"policy= takes a Policy, not {type(policy).__name__}. See Policy.from_dict.")
        lists = {"tools": tools, "toolsets": toolsets, "capabilities": capabilities, "handoffs": handoffs}
        for keyword, given in lists.items():
            if given is not None and type(given) not in (list, tuple):
                check_kind(keyword, given)
        check_kind("usage_limits", usage_limits)
        self.name = name
        self.tools = list(tools or ())
        self.toolsets = list(as_toolsets(toolsets)) if toolsets else []
        self.capabilities = [as_capability(capability) for capability in capabilities or ()]
        self.handoffs = list(handoffs or ())
        self.output_type = output_type
        self.deps_type = deps_type
        self.model_settings = merge_settings(model_settings) if model_settings else None
        self.retries = retries
        self.usage_limits = usage_limits
        """The default limits, for turns that are not given their own."""
        self.policy = policy
        self.description = description
        """The description that other agents see when they may hand off to this one."""
        self.source: str | None = None
        """The spec or `file.py:name` that the agent was loaded from. Commands use it to resume sessions."""
        self._instructions = as_instructions(system_prompt) + as_instructions(instructions)
        self._validators: tuple[Callable[..., Any], ...] = ()
        self._store = None if store is None else open_store(store)
        self._history = MessageList()
        self._compiled_agent: CompiledAgent | None = None
        self._reconfigure(llm if model is None else model, normalise(runtime))
        compiled = self._compiled()
        if policy is not None:
            compiled.check_policy(policy)
        if self._store is not None:
            check_store(self._store, policy or self._default_policy, compiled.once_tools)

    @classmethod
    def from_spec(
        cls,
        spec: AgentSpec | Mapping[str, Any],
        *,
        custom_capability_types: Sequence[type[AbstractCapability[Any]]] = (),
        **overrides: Any,
    ) -> Agent[Any, Any]:
        """Build an agent from a spec. Other keywords go to the constructor, and override the spec."""
        from turnbuckle.agent.spec import agent_from_spec

        return agent_from_spec(cls, spec, custom_capability_types, overrides)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        custom_capability_types: Sequence[type[AbstractCapability[Any]]] = (),
        **overrides: Any,
    ) -> Agent[Any, Any]:
        """Build an agent from a YAML or JSON spec file."""
        from turnbuckle.agent.spec import AgentSpec

        return cls.from_spec(
            AgentSpec.from_file(path), custom_capability_types=custom_capability_types, **overrides
        )

    @property
    def model(self) -> Model | str | None:
        """The agent's model. A new one is checked for features when assigned, and used from the next turn."""
        return self._model

    @model.setter
    def model(self, value: Model | str | None) -> None:
        self._reconfigure(value, self._runtime)

    @property
    def llm(self) -> Model | str | None:
        """Another name for `model`."""
        return self._model

    @llm.setter
    def llm(self, value: Model | str | None) -> None:
        self.model = value

    @property
    def runtime(self) -> RuntimeChoice:
        """A `RuntimeConfig`, a runtime object or None, whichever form was assigned."""
        return self._runtime

    @runtime.setter
    def runtime(self, value: RuntimeParam) -> None:
        self._reconfigure(self._model, normalise(value))

    @property
    def store(self) -> Store:
        # `_store` stays None, so that the `turnbuckle` command knows that it may choose a store.
        return self._own_memory if self._store is None else self._store

    @store.setter
    def store(self, value: Store | str | os.PathLike[str]) -> None:
        self._store = open_store(value)

    @property
    def instructions(self) -> InstructionText[DepsT]:
        text: InstructionText[DepsT] = InstructionText(
            "\n\n".join(item for item in self._instructions if isinstance(item, str))
        )
        text._add = lambda function: setattr(self, "_instructions", (*self._instructions, function))
        return text

    @instructions.setter
    def instructions(self, value: Instructions) -> None:
        self._instructions = as_instructions(value)

    def system_prompt(self, function: F | None = None, /, *, dynamic: bool = True) -> Any:
        """PydanticAI's name for `@agent.instructions`. It runs at each step, and `dynamic` is ignored."""
        return self.instructions(function)

    def add_tool(self, tool: Tool) -> None:
        if any(Tool.of(other).name == tool.name for other in self.tools):
            raise UserError(f"This agent already has a tool named {tool.name!r}. Give one another name=.")
        self.tools.append(tool)

    def toolset(self, function: F) -> F:
        """Add `function(ctx)`, which is called at each step and returns a toolset or None."""
        self.toolsets.append(function)
        return function

    def override(self, **parts: Unpack[Overrides]) -> AbstractContextManager[None]:
        """Replace parts of the agent inside a `with` block, for the current thread or task only."""
        return overriding(self, parts)

    async def __aenter__(self) -> Self:
        """Start the agent's MCP servers, and keep them and its toolsets open between turns."""
        from turnbuckle.agent._connections import open_all

        opened = await open_all(self)
        self._held += (opened,)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._held, entered = self._held[:-1], self._held[-1]
        await entered.aclose()

    def output_validator(self, function: F) -> F:
        """Add `function([ctx,] output)`, which returns the output or raises `ModelRetry`."""
        self._validators += (function,)
        return function

    @cached_property
    def _own_memory(self) -> Store:
        return open_store("memory")

    @cached_property
    def _default_policy(self) -> Policy:
        return Policy()

    def _reconfigure(self, model: Model | str | None, runtime: RuntimeChoice) -> None:
        reference, compiled = reference_to(model), self._compiled()
        if runtime is not None and (not isinstance(runtime, RuntimeConfig) or runtime.validate_on_creation):
            check(
                select(runtime, reference),
                with_declared(compiled.needs, runtime),
                reference,
                compiled.settled_tools,
            )
        self._model, self._runtime = model, runtime

    def _compiled(self) -> CompiledAgent:
        capabilities = tuple(self.capabilities)
        if self.handoffs:
            from turnbuckle.agent._handoff import Handoffs

            capabilities += (Handoffs(tuple(self.handoffs)),)
        config = AgentConfig(
            name=self.name,
            instructions=self._instructions,
            tools=tuple(self.tools),
            toolsets=tuple(self.toolsets),
            capabilities=capabilities,
            output_type=self.output_type,
            validators=self._validators,
            settings=self.model_settings and merge_settings(self.model_settings),
            **(_ONE_RETRY if self.retries == 1 else retry_limits(self.retries)),  # type: ignore[arg-type]
        )
        if (
            self._compiled_agent is None
            or self._compiled_agent.config != config
            or self._compiled_agent.stale
        ):
            self._compiled_agent = CompiledAgent(config)
        return self._compiled_agent

    def _snapshot(self) -> Snapshot:
        return overridden(self) or self._own_snapshot()

    def _own_snapshot(self) -> Snapshot:
        policy = self.policy or self._default_policy
        return Snapshot(
            self._compiled(),
            self._model,
            self._runtime,
            policy,
            self.store,
            self._history,
            self.source,
            usage_limits=self.usage_limits,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave the compiled agent and the open connections out of a copy or a pickle."""
        return vars(self) | {"_compiled_agent": None, "_held": ()}

    if not TYPE_CHECKING:  # type checkers would allow any attribute if they saw this method

        def __setattr__(self, name: str, value: Any) -> None:
            if name in AGENT_SETTINGS and type(self) is Agent:
                message = f"Assigning agent.{name} has no effect. {AGENT_SETTINGS[name]}"
                warnings.warn(message, TurnbuckleWarning, stacklevel=2)
            elif name not in _SETTABLE and type(self) is Agent and name[0] != "_" and not hasattr(self, name):
                _refuse_misspelt(name)
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Agent({self._model!r}, name={self.name!r})"


explain_attributes(Agent, AGENT_ATTRIBUTES)
