"""Compiles an agent: splits its capabilities into parts, checks its names and chains its hooks.

This is done once for an agent and shared by all its turns, so nothing here belongs to one turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from itertools import dropwhile
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle.capabilities._deferred import LOADER, SEARCHER, Load, catalogue, loader, renderable
from turnbuckle.capabilities._ordering import in_order
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution, Instruction, is_fixed
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import UserError
from turnbuckle.hooks._compiler import Chains
from turnbuckle.hooks._hook import Hook
from turnbuckle.host._output import TEXT, Output
from turnbuckle.models import Model
from turnbuckle.policy import Policy
from turnbuckle.settings import merge_settings
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AgentToolset
from turnbuckle.turn.context import ToolSchema
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.frozen import freeze

if TYPE_CHECKING:
    from turnbuckle.capabilities._process_event_stream import EventStreamHandler
    from turnbuckle.capabilities._tool_search import ToolSearch

Needs = Mapping[RuntimeCapability, list[str]]


class AgentConfig(Record, frozen=True, kw_only=True):
    """The parts of an agent that decide what a turn offers.

    Equal configurations compile to the same result.
    """

    name: str | None = None
    instructions: tuple[Instruction, ...] = ()
    tools: tuple[Callable[..., Any], ...] = ()
    toolsets: tuple[AgentToolset[Any], ...] = ()
    capabilities: tuple[AbstractCapability[Any], ...] = ()
    output_type: Any = str
    validators: tuple[Callable[..., Any], ...] = ()
    settings: Mapping[str, Any] | None = None
    run_settings: Mapping[str, Any] | None = None
    """The settings given for one run, which override the capabilities' settings too."""
    tool_retries: int = 1
    output_retries: int = 1
    tools_off: bool = False
    event_stream_handler: EventStreamHandler | None = None


class BoundTool(Record, frozen=True, dict=True):
    """A tool, with the definition under which it is offered and the capability that it came from."""

    tool: Tool
    definition: ToolDefinition
    owner: Contribution | None = None
    reported: bool = False
    """Whether a runtime runs the tool, so that the host is only told the outcome."""

    @classmethod
    def of(cls, tool: Tool, owner: Contribution | None) -> BoundTool:
        if owner and owner.prefix:
            tool = tool.replace(name=owner.prefix + tool.name)
        definition = replace(tool.definition, capability_id=owner.id) if owner and owner.id else None
        return cls(tool, definition or tool.definition, owner)

    @cached_property
    def schema(self) -> ToolSchema:
        tool, definition = self.tool, self.definition
        return ToolSchema(
            definition.name,
            definition.description or definition.name,
            freeze(definition.parameters_json_schema),
            "capability" if self.owner else "function",
            freeze(definition.metadata or {}),
            tool.effects,
            tool.requires_approval,
            tool.brings_grant,
        )


def by_name(
    bound_tools: Iterable[BoundTool], reserved: Iterable[ToolDefinition] = ()
) -> dict[str, BoundTool]:
    named: dict[str, BoundTool] = {}
    for bound in bound_tools:
        if (other := named.setdefault(bound.definition.name, bound)) is not bound:
            owners = " and ".join(s.owner.name if s.owner else "the agent" for s in (other, bound))
            raise UserError(
                f"Two tools are named {bound.definition.name!r}, from {owners}. "
                "Rename one, or wrap its capability in PrefixTools."
            )
    for definition in reserved:
        if definition.name in named:
            raise UserError(f"A tool is named {definition.name!r}, as the output tool is. Rename one.")
    return named


class CompiledAgent:
    """An agent's tools, hooks, instructions and output, checked and ready to run.

    It holds no turn's state.
    """

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        parts = [part for each in config.capabilities for part in each._contributions()]
        if config.toolsets:
            parts.append(Contribution(name="toolsets", toolsets=config.toolsets, needed_to_resume=False))
        self.parts = in_order(parts) if parts else parts
        self.names = tuple(part.name for part in self.parts if part.needed_to_resume)
        """The names of the capabilities that an agent must have to resume one of this agent's turns."""
        if config.event_stream_handler:
            from turnbuckle.capabilities._process_event_stream import ProcessEventStream

            self.parts[:0] = ProcessEventStream(config.event_stream_handler)._contributions()
        self.varies_by_run = any(capability._varies_by_run() for capability in config.capabilities)
        self.deferred = {part.id: part for part in self.parts if part.deferred and part.id}
        plain_text = config.output_type is str and not config.validators
        self.output = TEXT if plain_text else Output(config.output_type, config.validators)
        self._by_loads: dict[tuple[Load, ...], ActiveCapabilities] = {}
        self._checked_policy: Policy | None = None
        self._growing: list[Sized] = [collection for part in self.parts for collection in part.growing]
        self.bound_tools = by_name(self._fixed_tools(), self.output.tools)
        self._size = sum(map(len, self._growing))
        ids = [part.id for part in self.parts if part.id]
        if len(set(ids)) < len(ids):
            twice = next(id for id in ids if ids.count(id) > 1)
            raise UserError(f"Two capabilities have the id {twice!r}. Give each its own.")

    def _fixed_tools(self) -> list[BoundTool]:
        if self.config.tools_off:
            return []
        bound_tools = [BoundTool(tool, tool.definition) for tool in map(Tool.of, self.config.tools)]
        for part in self.parts:
            bound_tools += (BoundTool.of(tool, part) for tool in part.fixed_tools)
            self._growing += (toolset.tools for toolset in part.toolsets if is_fixed(toolset))
        if self.deferred:
            bound_tools.append(BoundTool.of(loader(self.parts), None))
        return bound_tools

    @property
    def stale(self) -> bool:
        """Whether a decorator has added to one of the capabilities since this was compiled."""
        return bool(self._growing) and sum(map(len, self._growing)) != self._size

    @cached_property
    def once_tools(self) -> list[str]:
        return [name for name, bound in self.bound_tools.items() if bound.tool.once]

    def check_policy(self, policy: Policy) -> None:
        """Raise `UserError` for a rule that tests an argument which these tools do not have."""
        if policy is not self._checked_policy:
            bound_tools = self.bound_tools.items()
            policy.check_tools(
                (name, s.tool.effects, s.definition.parameters_json_schema) for name, s in bound_tools
            )
            self._checked_policy = policy

    @cached_property
    def search(self) -> tuple[ToolSearch[Any], tuple[str, ...]]:
        """The last `ToolSearch`, or else a default one, and the capabilities that it waits for."""
        from turnbuckle.capabilities._tool_search import ToolSearch

        attached = [(part.search, part.waits_for) for part in self.parts if part.search]
        return attached[-1] if attached else (ToolSearch(), ())

    @cached_property
    def reads_loads(self) -> bool:
        """Whether any tool or capability is deferred, so that the history must be searched for loads."""
        return (
            any(bound.definition.defer_loading or bound.tool.prepare for bound in self.bound_tools.values())
            or any(part.deferred or part.search or part.toolsets for part in self.parts)
            or self._prepares_tools
        )

    @cached_property
    def system_prompt(self) -> str | None:
        """The instructions that are known before the turn starts. Functions add theirs at each step."""
        always = (text for part in self.parts if not part.waits_for for text in part.instructions)
        texts = [text for text in (*self.config.instructions, *always) if isinstance(text, str)]
        if isinstance(self.catalogue, str):
            texts.append(self.catalogue)
        return "\n\n".join(filter(None, [*texts, self.output.instructions])) or None

    @cached_property
    def catalogue(self) -> Instruction | None:
        return catalogue([*self.deferred.values()]) if self.deferred and not self.config.tools_off else None

    @cached_property
    def model_choosers(self) -> list[str]:
        """The capabilities that choose the model from the first step on."""
        return [part.name for part in self.parts if part.model and not part.waits_for]

    @cached_property
    def model(self) -> Model | str | None:
        """The model that the capabilities have chosen before the turn starts."""
        chosen = (part.model for part in reversed(self.parts) if not part.waits_for)
        return next((model for model in chosen if isinstance(model, Model | str)), None)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        always = (p.settings for p in self.parts if not p.waits_for and isinstance(p.settings, Mapping))
        frozen: Mapping[str, Any] = freeze(
            merge_settings(self.config.settings, *always, self.config.run_settings)
        )
        return frozen

    @cached_property
    def schemas(self) -> tuple[ToolSchema, ...]:
        active = self.active_after(())
        return tuple(bound.schema for bound in active.shown(active.bound_tools).values())

    @cached_property
    def settled_tools(self) -> tuple[ToolDefinition, ...]:
        """The tools, loaded or not, that nothing can edit or drop before they are offered."""
        if self._prepares_tools:
            return ()
        return tuple(bound.definition for bound in self.bound_tools.values() if not bound.tool.prepare)

    @property
    def _prepares_tools(self) -> bool:
        return any(hook.point.name == "prepare_tools" for part in self.parts for hook in part.hooks)

    @cached_property
    def needs(self) -> Needs:
        """The features that this agent needs of a runtime, and which of its parts needs each."""
        needs: dict[RuntimeCapability, list[str]] = {}

        def need(feature: RuntimeCapability, reason: str) -> None:
            needs.setdefault(feature, []).append(reason)

        listed = [part.name for part in self.parts if part.changing_toolsets]
        if names := [*self.bound_tools, *listed]:
            reason = f"its tools ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
            need(RuntimeCapability.SIMPLE_TOOLS, reason)
            need(RuntimeCapability.TOOL_LOOP, reason)
        for part in self.parts:
            for feature in part.features:
                need(feature, f"the capability {part.name}")
            for hook in part.hooks:
                stage = hook.point.stage
                if stage and stage.name in ("model_request", "node_run") and not hook.prompt_only:
                    need(RuntimeCapability.NATIVE_HOOKS, f"the {hook.point.name} hook {hook.name}")
            if part.model and (part.waits_for or not isinstance(part.model, Model | str)):
                need(RuntimeCapability.NATIVE_HOOKS, f"the model that {part.name} chooses at each step")
            if not all(map(callable, part.native_tools)):
                need(RuntimeCapability.NATIVE_HOOKS, f"the provider-side tool of {part.name}")
        frozen: Needs = freeze(needs)
        return frozen

    def active_after(self, loads: tuple[Load, ...]) -> ActiveCapabilities:
        if (active := self._by_loads.get(loads)) is None:
            if len(self._by_loads) > 256:  # models can load in any order, and each order is a key
                self._by_loads.clear()
            active = self._by_loads[loads] = ActiveCapabilities(self, loads)
        return active


class ActiveCapabilities:
    """An agent's parts, once certain capabilities have been loaded and certain tools found."""

    def __init__(self, compiled: CompiledAgent, loads: tuple[Load, ...]) -> None:
        self._compiled_agent = compiled
        self._places = {load: place for place, load in enumerate(loads, 1)}
        self.loaded = frozenset(name for by, name in loads if by == LOADER and name in compiled.deferred)
        self.parts = [part for part in compiled.parts if self.loaded.issuperset(part.waits_for)]
        self.available = frozenset(part.id for part in self.parts if part.id)
        hooks = list(self._hooks())
        self.chains = Chains(hooks)
        self.holds_stream = bool(compiled.config.validators) or any(hook.checks_response for hook in hooks)
        active = (
            s
            for s in compiled.bound_tools.values()
            if not s.owner or self.loaded.issuperset(s.owner.waits_for)
        )
        self.bound_tools = {bound.definition.name: bound for bound in sorted(active, key=self.place)}
        """The fixed tools of the loaded capabilities, including those that tool search has not found yet."""
        self.toolsets = [
            (part, toolset)
            for part in (() if compiled.config.tools_off else self.parts)
            for toolset in part.changing_toolsets
        ]
        always = (text for part in self.parts if not part.waits_for for text in part.instructions)
        self.instructions = renderable(
            filter(callable, (*compiled.config.instructions, *always, compiled.catalogue or ""))
        )
        later = dropwhile(
            lambda part: not (part.settings and (part.waits_for or callable(part.settings))), self.parts
        )
        self.settings = [part.settings for part in later if part.settings]
        """The layers of settings from the first that `CompiledAgent.settings` lacks. Later layers win."""
        self.models = [part.model for part in self.parts if part.model]
        self.native_tools = [tool for part in self.parts for tool in part.native_tools]
        self.plan: Any = None
        """The step plan, cached by the first turn that builds it if it is the same for every turn."""

    def _hooks(self) -> Iterator[Hook]:
        for part in self._compiled_agent.parts:
            for hook in part.hooks:
                if self.loaded.issuperset(part.waits_for):
                    yield hook
                elif hook.point.name in ("after_run", "run_error"):  # its capability may be loaded by then
                    yield replace(hook, waits_for=part.waits_for)

    def place(self, bound: BoundTool) -> int:
        """Return a tool's sort position.

        Tools are offered in load order, so the list only grows at its end.
        """
        waits_for = bound.owner.waits_for if bound.owner else ()
        return max(self._places[LOADER, id] for id in waits_for) if waits_for else 0

    def shown(self, bound_tools: Mapping[str, BoundTool]) -> Mapping[str, BoundTool]:
        """Return these tools without those that tool search has not found yet, and with the search tool."""
        if not self._compiled_agent.reads_loads:
            return bound_tools
        search, waits_for = self._compiled_agent.search
        hidden = {name: bound for name, bound in bound_tools.items() if _waits_to_be_found(bound, search)}
        if not hidden:
            return bound_tools
        placed = [(self.place(bound), bound) for name, bound in bound_tools.items() if name not in hidden]
        if self.loaded.issuperset(waits_for):
            since = max(
                [min(map(self.place, hidden.values())), *(self._places[LOADER, id] for id in waits_for)]
            )
            tool = search._tool_over([bound.definition for bound in hidden.values()])
            placed.append((since, BoundTool.of(tool, None)))
        for (by, name), place in self._places.items():
            if by == SEARCHER and name in hidden:
                placed.append((max(place, self.place(hidden[name])), hidden[name]))
        return by_name(
            (bound for _, bound in sorted(placed, key=itemgetter(0))), self._compiled_agent.output.tools
        )


def _waits_to_be_found(bound: BoundTool, search: ToolSearch[Any]) -> bool:
    if bound.definition.defer_loading or bound.tool.definition.defer_loading:
        return True
    # Loading a capability must show its tools, so `ToolSearch(tools=...)` hides neither those nor the loader.
    loads = bound.definition.name == LOADER or (bound.owner and bound.owner.waits_for)
    return not loads and search._hides(bound.definition)
