"""An agent, compiled: its capabilities taken apart, its names checked, its hooks chained.

This is done once for an agent and shared by all its turns, so nothing here belongs to one turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sized
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle.capabilities._deferred import catalogue, loader
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution, Instruction
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import UserError
from turnbuckle.hooks._compiler import Chains
from turnbuckle.host._output import TEXT, Output
from turnbuckle.settings import merge_settings
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
from turnbuckle.turn.context import ToolSchema
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.frozen import freeze

Needs = Mapping[RuntimeCapability, list[str]]


class Blueprint(Record, frozen=True, kw_only=True):
    """The parts of an agent that decide what a turn offers. Equal blueprints compile to equal kits."""

    name: str | None = None
    instructions: tuple[Instruction, ...] = ()
    tools: tuple[Callable[..., Any], ...] = ()
    capabilities: tuple[AbstractCapability[Any], ...] = ()
    output_type: Any = str
    validators: tuple[Callable[..., Any], ...] = ()
    settings: Mapping[str, Any] | None = None
    run_settings: Mapping[str, Any] | None = None
    """Given for one run, so they win over the capabilities' too."""
    tool_retries: int = 1
    output_retries: int = 1
    tools_off: bool = False


class Slot(Record, frozen=True, dict=True):
    """A tool, with the definition under which it is offered and the capability that it came from."""

    tool: Tool
    definition: ToolDefinition
    owner: Contribution | None = None

    @classmethod
    def of(cls, tool: Tool, owner: Contribution | None) -> Slot:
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


def by_name(slots: Iterable[Slot], reserved: Iterable[ToolDefinition] = ()) -> dict[str, Slot]:
    named: dict[str, Slot] = {}
    for slot in slots:
        if (other := named.setdefault(slot.definition.name, slot)) is not slot:
            owners = " and ".join(s.owner.name if s.owner else "the agent" for s in (other, slot))
            raise UserError(
                f"Two tools are named {slot.definition.name!r}, from {owners}. "
                "Rename one, or wrap its capability in PrefixTools."
            )
    for definition in reserved:
        if definition.name in named:
            raise UserError(f"A tool is named {definition.name!r}, as the output tool is. Rename one.")
    return named


def is_fixed(toolset: AbstractToolset[Any]) -> bool:
    return type(toolset).get_tools is FunctionToolset.get_tools


class Kit:
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.parts = [part for capability in blueprint.capabilities for part in capability._contributions()]
        self.varies_by_run = any(capability._varies_by_run() for capability in blueprint.capabilities)
        self.deferred = {part.id: part for part in self.parts if part.deferred and part.id}
        plain_text = blueprint.output_type is str and not blueprint.validators
        self.output = TEXT if plain_text else Output(blueprint.output_type, blueprint.validators)
        self._views: dict[tuple[str, ...], View] = {}
        self._growing: list[Sized] = [collection for part in self.parts for collection in part.growing]
        self.slots = by_name(self._fixed_slots(), self.output.tools)
        self._size = sum(map(len, self._growing))
        ids = [part.id for part in self.parts if part.id]
        if len(set(ids)) < len(ids):
            twice = next(id for id in ids if ids.count(id) > 1)
            raise UserError(f"Two capabilities have the id {twice!r}. Give each its own.")

    def _fixed_slots(self) -> list[Slot]:
        if self.blueprint.tools_off:
            return []
        slots = [Slot.of(Tool.of(function), None) for function in self.blueprint.tools]
        for part in self.parts:
            for toolset in part.toolsets:
                if isinstance(toolset, FunctionToolset) and is_fixed(toolset):
                    slots += (Slot.of(tool, part) for tool in toolset.tools.values())
                    self._growing.append(toolset.tools)
        if self.deferred:
            slots.append(Slot.of(loader(self.parts), None))
        return slots

    @property
    def stale(self) -> bool:
        """Whether a decorator has added to one of the capabilities since."""
        return bool(self._growing) and sum(map(len, self._growing)) != self._size

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts)

    @cached_property
    def system_prompt(self) -> str | None:
        """The instructions that are known before the turn starts. Functions add theirs at each step."""
        always = (text for part in self.parts if not part.waits_for for text in part.instructions)
        texts = [text for text in (*self.blueprint.instructions, *always) if isinstance(text, str)]
        if self.deferred and not self.blueprint.tools_off:
            texts.append(catalogue(self.deferred.values()))
        return "\n\n".join(filter(None, [*texts, self.output.instructions])) or None

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        always = (p.settings for p in self.parts if not p.waits_for and isinstance(p.settings, Mapping))
        frozen: Mapping[str, Any] = freeze(
            merge_settings(self.blueprint.settings, *always, self.blueprint.run_settings)
        )
        return frozen

    @cached_property
    def schemas(self) -> tuple[ToolSchema, ...]:
        return tuple(slot.schema for slot in self.view(()).slots.values())

    @cached_property
    def needs(self) -> Needs:
        """The features that this agent needs of a runtime, and which of its parts needs each."""
        needs: dict[RuntimeCapability, list[str]] = {}

        def need(feature: RuntimeCapability, reason: str) -> None:
            needs.setdefault(feature, []).append(reason)

        listed = [part.name for part in self.parts if not all(map(is_fixed, part.toolsets))]
        if names := [*self.slots, *listed]:
            reason = f"its tools ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
            need(RuntimeCapability.SIMPLE_TOOLS, reason)
            need(RuntimeCapability.TOOL_LOOP, reason)
        for part in self.parts:
            for feature in part.features:
                need(feature, f"the capability {part.name}")
            for hook in part.hooks:
                if hook.point.stage and hook.point.stage.name in ("model_request", "node_run"):
                    need(RuntimeCapability.NATIVE_HOOKS, f"the {hook.point.name} hook {hook.name}")
            if not all(map(callable, part.native_tools)):
                need(RuntimeCapability.NATIVE_HOOKS, f"the provider-side tool of {part.name}")
        frozen: Needs = freeze(needs)
        return frozen

    def view(self, loaded: tuple[str, ...]) -> View:
        if (view := self._views.get(loaded)) is None:
            if len(self._views) > 256:  # models can load in any order, and each order is a key
                self._views.clear()
            view = self._views[loaded] = View(self, loaded)
        return view


class View:
    """The kit while a certain list of deferred capabilities is loaded."""

    def __init__(self, kit: Kit, loaded: tuple[str, ...]) -> None:
        self.loaded = frozenset(loaded)
        self.parts = [part for part in kit.parts if self.loaded.issuperset(part.waits_for)]
        self.available = frozenset(part.id for part in self.parts if part.id)
        hooks = [hook for part in self.parts for hook in part.hooks]
        self.chains = Chains(hooks)
        self.holds_stream = bool(kit.blueprint.validators) or any(
            not hook.observes_only
            and ("output_context" in hook.point.keywords or "response" in hook.point.keywords)
            for hook in hooks
        )
        self._position = {id: number for number, id in enumerate(loaded, 1)}
        offered = (s for s in kit.slots.values() if not s.owner or self.loaded.issuperset(s.owner.waits_for))
        self.slots = {slot.definition.name: slot for slot in sorted(offered, key=self.position)}
        self.toolsets = [
            (part, toolset)
            for part in (() if kit.blueprint.tools_off else self.parts)
            for toolset in part.toolsets
            if not is_fixed(toolset)
        ]
        always = (text for part in self.parts if not part.waits_for for text in part.instructions)
        self.instructions = [text for text in (*kit.blueprint.instructions, *always) if callable(text)]
        self.settings = [
            p.settings for p in self.parts if p.settings and (p.waits_for or callable(p.settings))
        ]
        self.native_tools = [tool for part in self.parts for tool in part.native_tools]
        self.offer: Any = None
        """Kept by the first turn that builds it, if it is the same for every turn."""

    def position(self, slot: Slot) -> int:
        """Tools are offered in the order that they were loaded, so the list only grows at its end."""
        return max((self._position[id] for id in slot.owner.waits_for), default=0) if slot.owner else 0
