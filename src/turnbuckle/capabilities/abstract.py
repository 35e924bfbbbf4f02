"""Defines the base class of capabilities, and `Contribution`, the flattened form that the host uses."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeGuard

from turnbuckle._ported import CAPABILITY_METHODS
from turnbuckle._record import Record
from turnbuckle.capabilities._ordering import CapabilityOrdering
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import UserError
from turnbuckle.hooks._hook import Hook, register
from turnbuckle.hooks._methods import HookMethods
from turnbuckle.hooks._table import POINTS
from turnbuckle.models import Model
from turnbuckle.native_tools import AbstractNativeTool
from turnbuckle.settings import ModelSettings
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, AgentToolset, FunctionToolset
from turnbuckle.turn.run_context import AgentDepsT, RunContext

if TYPE_CHECKING:
    from turnbuckle.capabilities._prefix_tools import PrefixTools
    from turnbuckle.capabilities._tool_search import ToolSearch

__all__ = ["AbstractCapability"]

Instruction: TypeAlias = str | Callable[..., str | Awaitable[str | None] | None]
"""Text, or a function that returns it at each step, with or without a `RunContext`."""
Instructions: TypeAlias = Instruction | Sequence[Instruction] | None
Description: TypeAlias = Instruction | None
ModelSource: TypeAlias = Model | str | Callable[[RunContext[Any]], Model | str | Awaitable[Model | str]]
"""A model or its name, or a function that returns one at each step."""
SettingsSource: TypeAlias = ModelSettings | Callable[[RunContext[Any]], ModelSettings]
NativeToolSource: TypeAlias = AbstractNativeTool | Callable[[RunContext[Any]], Any]


class Contribution(Record, frozen=True, kw_only=True):
    """What one capability adds to an agent, after wrappers and combinations are flattened."""

    name: str
    id: str | None = None
    description: Description = None
    deferred: bool = False
    within: tuple[str, ...] = ()
    """The ids of the deferred capabilities that contain this one."""
    instructions: tuple[Instruction, ...] = ()
    model: ModelSource | None = None
    settings: SettingsSource | None = None
    toolsets: tuple[AgentToolset[Any], ...] = ()
    prefix: str = ""
    """The prefix for the names of its tools."""
    search: ToolSearch[Any] | None = None
    native_tools: tuple[NativeToolSource, ...] = ()
    hooks: tuple[Hook, ...] = ()
    features: tuple[RuntimeCapability, ...] = ()
    sources: tuple[AbstractCapability[Any], ...] = ()
    """The capability and those that contain it. Their orderings decide its position."""
    mask: Callable[[str], str] | None = None
    """Masks the reason that a turn failed, before that reason is stored."""
    growing: tuple[Sized, ...] = ()
    """Collections that decorators may still add to. When one grows, the agent compiles again."""
    needed_to_resume: bool = True
    """False if a turn can resume without it, such as the command line's approval prompt."""

    @property
    def waits_for(self) -> tuple[str, ...]:
        return (*self.within, self.id) if self.deferred and self.id else self.within

    @property
    def fixed_tools(self) -> list[Tool]:
        """The tools that are known before a turn starts."""
        return [tool for toolset in self.toolsets if is_fixed(toolset) for tool in toolset.tools.values()]

    @property
    def changing_toolsets(self) -> list[AgentToolset[Any]]:
        return [toolset for toolset in self.toolsets if not is_fixed(toolset)]


def is_fixed(toolset: AgentToolset[Any]) -> TypeGuard[FunctionToolset[Any]]:
    return isinstance(toolset, FunctionToolset) and type(toolset).get_tools is FunctionToolset.get_tools


@dataclass(init=False, kw_only=True, eq=False)
class AbstractCapability(HookMethods[AgentDepsT]):
    """A bundle of instructions, settings, tools and hooks. Override the methods that you need.

    One instance serves every run of its agent at once. To keep state for one run, return a fresh
    instance from `for_run`.
    """

    id: str | None = None
    description: Description = None
    defer_loading: bool = False
    """Show the model only `id` and `description` until it calls `load_capability`."""

    observes_only: ClassVar[bool] = False
    """Promise that the hooks never change or reject a response, so that they do not hold back streaming."""

    def __init__(
        self, *, id: str | None = None, description: Description = None, defer_loading: bool | None = None
    ) -> None:
        # Set only the values that were given, so that a subclass's class attributes still apply.
        for name, value in (("id", id), ("description", description), ("defer_loading", defer_loading)):
            if value is not None:
                setattr(self, name, value)

    @classmethod
    def get_serialization_name(cls) -> str | None:
        """The name that specs use, or None if this cannot be loaded from one."""
        return cls.__name__

    @classmethod
    def from_spec(cls, *args: Any, **kwargs: Any) -> AbstractCapability[Any]:
        """Build from a spec's plain values. Override this if the constructor takes anything else."""
        return cls(*args, **kwargs)

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractCapability[AgentDepsT]:
        """Return the instance to use for one run. This is called again when a turn is resumed."""
        return self

    def get_description(self) -> Description:
        """Return text, or a function that returns it at each step, with or without a `RunContext`."""
        return self.description

    def get_instructions(self) -> Instructions:
        return None

    def get_model(self) -> ModelSource | None:
        """Return a model to replace the agent's. The last capability wins, unless the run has `model=`."""
        return None

    def get_model_settings(self) -> SettingsSource | None:
        return None

    def get_toolset(self) -> AgentToolset[AgentDepsT] | None:
        return None

    def get_native_tools(self) -> Sequence[NativeToolSource]:
        """Return provider-side tools, or functions that return one or None at each step."""
        return ()

    def get_required_features(self) -> Iterable[RuntimeCapability | str]:
        """Return the runtime features that this needs, beyond those that its hooks and tools imply."""
        return ()

    def get_ordering(self) -> CapabilityOrdering | None:
        return None

    def prefix_tools(self, prefix: str) -> PrefixTools[AgentDepsT]:
        """This capability, with its tools named `<prefix>_<name>`."""
        from turnbuckle.capabilities._prefix_tools import PrefixTools

        return PrefixTools(self, prefix)

    def _varies_by_run(self) -> bool:
        return type(self).for_run is not AbstractCapability.for_run

    def _hooks(self, base: type = HookMethods) -> list[Hook]:
        return [
            register(point, getattr(self, point.method), observes_only=self.observes_only)
            for point in POINTS.values()
            if getattr(type(self), point.method) is not getattr(base, point.method)
        ]

    def _contributions(self) -> list[Contribution]:
        name = type(self).__name__
        if self.defer_loading and not self.id:
            raise UserError(
                f"A deferred {name} needs an explicit id=, since histories record loads by that id."
            )
        for method, advice in CAPABILITY_METHODS.items():  # One that was left uncalled might be a guard.
            if hasattr(type(self), method):
                raise UserError(f"{name}.{method} would never be called. {advice}")
        toolset, description = self.get_toolset(), self.get_description()
        if not (toolset is None or isinstance(toolset, AbstractToolset) or callable(toolset)):
            raise UserError(f"{name}.get_toolset must return a toolset, such as FunctionToolset(tools).")
        if not (isinstance(description, str | None) or callable(description)):
            raise UserError(f"The description of {name} must be text, or a function that gives it.")
        if not (isinstance(model := self.get_model(), Model | str | None) or callable(model)):
            raise UserError(f"{name}.get_model must return a model, its name, a function or None.")
        return [
            Contribution(
                name=self.id or name,
                id=self.id,
                description=description,
                deferred=self.defer_loading,
                instructions=as_instructions(self.get_instructions()),
                model=model,
                settings=self.get_model_settings(),
                toolsets=() if toolset is None else (toolset,),
                native_tools=tuple(self.get_native_tools()),
                hooks=tuple(self._hooks()),
                features=tuple(map(RuntimeCapability, self.get_required_features())),
                sources=(self,),
            )
        ]


def as_instructions(value: Instructions) -> tuple[Instruction, ...]:
    if not value:
        return ()
    if isinstance(value, str) or callable(value):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, str) or callable(item) for item in value):
        return tuple(value)
    raise UserError(f"Instructions are text, a function or a list of those, not {value!r}.")


def as_toolsets(given: Iterable[AgentToolset[Any]]) -> tuple[AgentToolset[Any], ...]:
    toolsets = tuple(given)
    for each in toolsets:
        if isinstance(each, Tool | AbstractCapability):
            raise UserError(
                f"{each!r} is not a toolset. Put it in {'tools' if callable(each) else 'capabilities'}=."
            )
        if not (isinstance(each, AbstractToolset) or callable(each)):
            raise UserError(f"{each!r:.80} is not a toolset, nor a function of ctx that gives one.")
    return toolsets
