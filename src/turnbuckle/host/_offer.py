"""What one step offers the model. A tool that is not in the offer cannot run."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._calling import value_of
from turnbuckle.capabilities._deferred import render
from turnbuckle.capabilities._tool_search import SEARCHER
from turnbuckle.capabilities.abstract import Contribution
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.hooks._compiler import in_capability
from turnbuckle.hooks._hook import Fire
from turnbuckle.host._kit import Kit, Slot, View, by_name
from turnbuckle.settings import merge_settings
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition
from turnbuckle.turn.frozen import thaw
from turnbuckle.turn.run_context import RunContext


class Offer(Record, frozen=True):
    parameters: ModelRequestParameters
    settings: Mapping[str, Any]
    slots: Mapping[str, Slot]

    def narrowed(self, parameters: ModelRequestParameters) -> Offer:
        """The offer as a model-request hook left it."""
        names = {definition.name for definition in parameters.function_tools}
        return Offer(parameters, self.settings, {n: slot for n, slot in self.slots.items() if n in names})


class Offers:
    """Derives each step's offer from a turn's context, then from what its capabilities say at that step."""

    def __init__(self, kit: Kit, planned: Kit, context: PreparedTurnContext) -> None:
        # `planned` made the context, so whatever differs from it is the caller's edit, and stands.
        self._kit = kit
        instructions, settings = context.transcript.system_prompt, context.model_ref.model_config
        self._instructions = kit.system_prompt if instructions == planned.system_prompt else instructions
        self._settings = kit.settings if settings is planned.settings else settings
        self._hidden: set[str] = set()
        if context.tools is not planned.schemas:
            self._hidden = {tool.name for tool in planned.schemas} - {tool.name for tool in context.tools}
        self._as_planned = (
            not self._hidden and self._instructions is kit.system_prompt and self._settings is kit.settings
        )
        self._last: Offer | None = None
        self._listed: dict[tuple[int, int], tuple[Sequence[Tool], list[Slot]]] = {}
        self._entered: set[int] = set()
        self.toolsets: AsyncExitStack | None = None

    async def offer(self, view: View, ctx: RunContext[Any]) -> Offer:
        shareable = self._as_planned and not self._kit.stale
        if shareable and view.offer is not None:
            shared: Offer = view.offer
            return shared
        output, chains = self._kit.output, view.chains
        slots = self._unhidden(await self._slots(view, ctx))
        if self._last is None:
            self._report_idle_filters(slots)
        varies = any(slot.tool.prepare for slot in slots.values())
        if varies or chains.prepare_tools:
            slots = await _prepared(slots, chains.prepare_tools, ctx)
        slots = self._unhidden(view.shown(slots))
        output_tools = output.tools
        if chains.prepare_output_tools and output_tools:
            output_tools = await _fire(chains.prepare_output_tools, output_tools, output_tools, ctx)
        native_tools = [await value_of(tool, ctx) for tool in view.native_tools]
        texts = [self._instructions, *await render(view.instructions, ctx)]
        parameters = ModelRequestParameters(
            instructions="\n\n".join(filter(None, texts)) or None,
            function_tools=tuple(slot.definition for slot in slots.values()),
            native_tools=tuple(tool for tool in native_tools if tool is not None),
            output_mode=output.mode,
            output_tools=output_tools,
            output_object=output.object,
            allow_text_output=output.allows_text,
        )
        if self._last and self._last.parameters == parameters:
            parameters = self._last.parameters  # it carries its encoded form
        settings = self._settings
        if view.settings:
            layers = [await value_of(source, ctx) for source in view.settings]
            settings = merge_settings(settings, *layers, self._kit.blueprint.run_settings)
        self._last = Offer(parameters, settings, slots)
        varies = varies or any(map(callable, (*view.native_tools, *view.settings, *view.instructions)))
        if shareable and not (varies or view.toolsets or chains.prepare_tools or chains.prepare_output_tools):
            view.offer = self._last
        return self._last

    def _unhidden(self, slots: Mapping[str, Slot]) -> Mapping[str, Slot]:
        return {n: slot for n, slot in slots.items() if n not in self._hidden} if self._hidden else slots

    async def _slots(self, view: View, ctx: RunContext[Any]) -> Mapping[str, Slot]:
        kit, more = self._kit, []
        if kit.stale and not kit.blueprint.tools_off:  # a toolset may have grown during the turn
            tools = ((tool, part) for part in view.parts for tool in part.fixed_tools)
            more = [Slot.of(tool, part) for tool, part in tools if part.prefix + tool.name not in kit.slots]
        for owner, source in view.toolsets:
            if (toolset := await value_of(source, in_capability(ctx))) is not None:
                more += await self._list(toolset, owner, ctx)
        if not more:
            return view.slots
        return by_name(sorted([*view.slots.values(), *more], key=view.place), kit.output.tools)

    async def enter(self, toolset: AbstractAsyncContextManager[Any]) -> None:
        if id(toolset) not in self._entered:
            self.toolsets = self.toolsets or AsyncExitStack()
            await self.toolsets.enter_async_context(toolset)
            self._entered.add(id(toolset))

    async def _list(
        self, toolset: AbstractToolset[Any], owner: Contribution, ctx: RunContext[Any]
    ) -> list[Slot]:
        await self.enter(toolset)
        tools, key = await toolset.get_tools(in_capability(ctx)), (id(toolset), id(owner))
        if key not in self._listed or self._listed[key][0] is not tools:
            self._listed[key] = tools, [Slot.of(tool, owner) for tool in tools]
        return self._listed[key][1]

    def _report_idle_filters(self, offered: Iterable[str]) -> None:
        kit = self._kit
        filtered = [hook for part in kit.parts for hook in part.hooks if hook.tools]
        if not filtered or any(
            part.changing_toolsets and (part.waits_for or part.prefix) for part in kit.parts
        ):
            return  # a toolset that is not loaded yet may bring any name, and a renamed one has two
        known = {*kit.slots, *offered, *([SEARCHER] if kit.reads_loads else [])}
        for hook in filtered:
            for name in sorted((hook.tools or known) - known):
                warnings.warn(
                    f"The {hook.point.name} hook {hook.name!r} is for the tool {name!r}, which this agent "
                    f"does not have. {did_you_mean(name, known)}",
                    TurnbuckleWarning,
                    stacklevel=2,
                )


async def _prepared(slots: Mapping[str, Slot], hooks: Fire | None, ctx: RunContext[Any]) -> dict[str, Slot]:
    originals = [slot.definition for slot in slots.values()]
    definitions: Sequence[ToolDefinition] = [
        definition
        for slot in slots.values()
        if (definition := await _by_its_own_function(slot, ctx) if slot.tool.prepare else slot.definition)
    ]
    definitions = await _fire(hooks, definitions, originals, ctx)
    return {
        new.name: slot if new is slot.definition else replace(slot, definition=new)
        for new in definitions
        for slot in [slots[new.name]]
    }


async def _by_its_own_function(slot: Slot, ctx: RunContext[Any]) -> ToolDefinition | None:
    """The function gets a copy to edit. Hooks get every tool at each step, so theirs stay frozen."""
    shared = slot.definition
    schema, metadata = thaw(shared.parameters_json_schema), thaw(shared.metadata)
    own = replace(shared, parameters_json_schema=schema, metadata=metadata)
    prepared: ToolDefinition | None = await value_of(slot.tool.prepare, ctx, own)
    return prepared


async def _fire(
    hooks: Fire | None,
    definitions: Sequence[ToolDefinition],
    originals: Sequence[ToolDefinition],
    ctx: RunContext[Any],
) -> tuple[ToolDefinition, ...]:
    if hooks:
        definitions = await hooks(in_capability(ctx), {"tool_defs": list(definitions)})
    names = {definition.name for definition in originals}
    for definition in definitions:
        if not isinstance(definition, ToolDefinition):
            raise UserError(f"Preparing tools must give ToolDefinitions, not {type(definition).__name__}.")
        if definition.name not in names:
            raise UserError(
                f"Preparing tools may edit or drop them, but {definition.name!r} was added or renamed. "
                "Add tools through a toolset, and rename them with PrefixTools."
            )
    return tuple(definitions)
