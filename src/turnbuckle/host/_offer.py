"""What one step offers the model. A tool that is not in the offer cannot run."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._deferred import render
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.hooks._compiler import in_capability
from turnbuckle.hooks._hook import Fire
from turnbuckle.host._kit import Kit, Slot, View, by_name, is_fixed
from turnbuckle.settings import merge_settings
from turnbuckle.tools import Tool
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition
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
        self._listed: dict[int, tuple[Sequence[Tool], list[Slot]]] = {}
        self.toolsets: AsyncExitStack | None = None

    async def offer(self, view: View, ctx: RunContext[Any]) -> Offer:
        if self._as_planned and view.offer is not None:
            shared: Offer = view.offer
            return shared
        output, chains = self._kit.output, view.chains
        slots = {
            name: slot for name, slot in (await self._slots(view, ctx)).items() if name not in self._hidden
        }
        if self._last is None:
            self._report_idle_filters(slots)
        varies = any(slot.tool.prepare for slot in slots.values())
        if varies or chains.prepare_tools:
            slots = await _prepared(slots, chains.prepare_tools, ctx)
        output_tools = output.tools
        if chains.prepare_output_tools and output_tools:
            output_tools = await _fire(chains.prepare_output_tools, output_tools, output_tools, ctx)
        native_tools = [await _value(tool, ctx) for tool in view.native_tools]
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
            layers = [await _value(source, ctx) for source in view.settings]
            settings = merge_settings(settings, *layers, self._kit.blueprint.run_settings)
        self._last = Offer(parameters, settings, slots)
        varies = varies or any(map(callable, (*view.native_tools, *view.settings, *view.instructions)))
        if self._as_planned and not (
            varies or view.toolsets or chains.prepare_tools or chains.prepare_output_tools
        ):
            view.offer = self._last
        return self._last

    async def _slots(self, view: View, ctx: RunContext[Any]) -> Mapping[str, Slot]:
        if not view.toolsets:
            return view.slots
        slots = list(view.slots.values())
        self.toolsets = self.toolsets or AsyncExitStack()
        for owner, toolset in view.toolsets:
            known = self._listed.get(id(toolset))
            if known is None:
                await self.toolsets.enter_async_context(toolset)
                self._listed[id(toolset)] = (), []
            tools = await toolset.get_tools(in_capability(ctx))
            if known is None or known[0] is not tools:
                known = self._listed[id(toolset)] = tools, [Slot.of(tool, owner) for tool in tools]
            slots += known[1]
        return by_name(sorted(slots, key=view.position), self._kit.output.tools)

    def _report_idle_filters(self, offered: Iterable[str]) -> None:
        kit = self._kit
        filtered = [hook for part in kit.parts for hook in part.hooks if hook.tools]
        if not filtered or any(p.waits_for and not all(map(is_fixed, p.toolsets)) for p in kit.parts):
            return  # a toolset that is not loaded yet may bring any name
        known = {*kit.slots, *offered}
        for hook in filtered:
            for name in sorted((hook.tools or known) - known):
                warnings.warn(
                    f"The {hook.point.name} hook {hook.name!r} is for the tool {name!r}, which this agent "
                    f"does not have. {did_you_mean(name, known)}",
                    TurnbuckleWarning,
                    stacklevel=2,
                )


async def _value(source: Any, *args: Any) -> Any:
    value = source(*args) if callable(source) else source
    return await value if isawaitable(value) else value


async def _prepared(slots: Mapping[str, Slot], hooks: Fire | None, ctx: RunContext[Any]) -> dict[str, Slot]:
    definitions: Sequence[ToolDefinition] = [
        definition
        for slot in slots.values()
        if (definition := await _value(slot.tool.prepare or slot.definition, ctx, slot.definition))
    ]
    definitions = await _fire(hooks, definitions, [slot.definition for slot in slots.values()], ctx)
    return {
        new.name: slot if new is slot.definition else replace(slot, definition=new)
        for new in definitions
        for slot in [slots[new.name]]
    }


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
        if definition.name not in names:
            raise UserError(
                f"Preparing tools may edit or drop them, but {definition.name!r} was added or renamed. "
                "Add tools through a toolset, and rename them with PrefixTools."
            )
    return tuple(definitions)
