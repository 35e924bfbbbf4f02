"""What one step offers the model. A tool that is not in the step's plan cannot run."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._calling import value_of
from turnbuckle.capabilities._deferred import SEARCHER, render
from turnbuckle.capabilities.abstract import Contribution
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.hooks._compiler import in_capability
from turnbuckle.hooks._hook import Fire
from turnbuckle.host._compiled import ActiveCapabilities, BoundTool, CompiledAgent, by_name
from turnbuckle.settings import merge_settings
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition
from turnbuckle.turn.frozen import thaw
from turnbuckle.turn.run_context import RunContext


class StepPlan(Record, frozen=True):
    parameters: ModelRequestParameters
    settings: Mapping[str, Any]
    bound_tools: Mapping[str, BoundTool]

    def narrowed(self, parameters: ModelRequestParameters) -> StepPlan:
        """The plan as a model-request hook left it."""
        names = {definition.name for definition in parameters.function_tools}
        return StepPlan(
            parameters, self.settings, {n: bound for n, bound in self.bound_tools.items() if n in names}
        )


class StepPlanner:
    """Derives each step's plan from a turn's context, then from what its capabilities say at that step."""

    def __init__(self, compiled: CompiledAgent, planned: CompiledAgent, context: PreparedTurnContext) -> None:
        # `planned` built the context, so anything that differs from it is the caller's edit, and is kept.
        self._compiled_agent = compiled
        instructions, settings = context.transcript.system_prompt, context.model_ref.model_config
        self._instructions = compiled.system_prompt if instructions == planned.system_prompt else instructions
        self._settings = compiled.settings if settings is planned.settings else settings
        self._hidden: Collection[str] = ()
        if context.tools is not planned.schemas:
            self._hidden = {tool.name for tool in planned.schemas} - {tool.name for tool in context.tools}
        self._as_planned = (
            not self._hidden
            and self._instructions is compiled.system_prompt
            and self._settings is compiled.settings
        )
        self._last: StepPlan | None = None
        self._listed: dict[tuple[int, int], tuple[Sequence[Tool], list[BoundTool]]] = {}
        self._entered: tuple[int, ...] = ()
        self.toolsets: AsyncExitStack | None = None

    async def plan(self, active: ActiveCapabilities, ctx: RunContext[Any]) -> StepPlan:
        shareable = self._as_planned and not self._compiled_agent.stale
        if shareable and active.plan is not None:
            shared: StepPlan = active.plan
            return shared
        output, chains = self._compiled_agent.output, active.chains
        bound_tools = self._unhidden(await self._bound_tools(active, ctx))
        if self._last is None:
            self._report_idle_filters(bound_tools)
        varies = any(bound.tool.prepare for bound in bound_tools.values())
        if varies or chains.prepare_tools:
            bound_tools = await _prepared(bound_tools, chains.prepare_tools, ctx)
        bound_tools = self._unhidden(active.shown(bound_tools))
        output_tools = output.tools
        if chains.prepare_output_tools and output_tools:
            output_tools = await _fire(chains.prepare_output_tools, output_tools, output_tools, ctx)
        native_tools = [await value_of(tool, ctx) for tool in active.native_tools]
        texts = [self._instructions, *await render(active.instructions, ctx)]
        parameters = ModelRequestParameters(
            instructions="\n\n".join(filter(None, texts)) or None,
            function_tools=tuple(bound.definition for bound in bound_tools.values()),
            native_tools=tuple(tool for tool in native_tools if tool is not None),
            output_mode=output.mode,
            output_tools=output_tools,
            output_object=output.object,
            allow_text_output=output.allows_text,
        )
        if self._last and self._last.parameters == parameters:
            parameters = self._last.parameters  # reuse the old object, which has its encoded form cached
        settings = self._settings
        if active.settings:
            layers = [await value_of(source, ctx) for source in active.settings]
            settings = merge_settings(settings, *layers, self._compiled_agent.config.run_settings)
        self._last = StepPlan(parameters, settings, bound_tools)
        varies = varies or any(map(callable, (*active.native_tools, *active.settings, *active.instructions)))
        if shareable and not (
            varies or active.toolsets or chains.prepare_tools or chains.prepare_output_tools
        ):
            active.plan = self._last
        return self._last

    def _unhidden(self, bound_tools: Mapping[str, BoundTool]) -> Mapping[str, BoundTool]:
        return (
            {n: bound for n, bound in bound_tools.items() if n not in self._hidden}
            if self._hidden
            else bound_tools
        )

    async def _bound_tools(self, active: ActiveCapabilities, ctx: RunContext[Any]) -> Mapping[str, BoundTool]:
        compiled, more = self._compiled_agent, []
        if compiled.stale and not compiled.config.tools_off:  # a toolset may have grown during the turn
            tools = ((tool, part) for part in active.parts for tool in part.fixed_tools)
            more = [
                BoundTool.of(tool, part)
                for tool, part in tools
                if part.prefix + tool.name not in compiled.bound_tools
            ]
        for owner, source in active.toolsets:
            if (toolset := await value_of(source, in_capability(ctx))) is not None:
                more += await self._list(toolset, owner, ctx)
        if not more:
            return active.bound_tools
        return by_name(sorted([*active.bound_tools.values(), *more], key=active.place), compiled.output.tools)

    async def enter(self, toolset: AbstractAsyncContextManager[Any]) -> None:
        if id(toolset) not in self._entered:
            self.toolsets = self.toolsets or AsyncExitStack()
            await self.toolsets.enter_async_context(toolset)
            self._entered += (id(toolset),)

    async def _list(
        self, toolset: AbstractToolset[Any], owner: Contribution, ctx: RunContext[Any]
    ) -> list[BoundTool]:
        await self.enter(toolset)
        tools, key = await toolset.get_tools(in_capability(ctx)), (id(toolset), id(owner))
        if key not in self._listed or self._listed[key][0] is not tools:
            if isinstance(tools, Mapping):  # as a toolset that was written for PydanticAI returns
                raise UserError(f"{type(toolset).__name__}.get_tools must return a list of Tool objects.")
            self._listed[key] = tools, [BoundTool.of(tool, owner) for tool in tools]
        return self._listed[key][1]

    def _report_idle_filters(self, offered: Iterable[str]) -> None:
        compiled = self._compiled_agent
        filtered = [hook for part in compiled.parts for hook in part.hooks if hook.tools]
        if not filtered or any(
            part.changing_toolsets and (part.waits_for or part.prefix) for part in compiled.parts
        ):
            return  # a toolset that is not loaded yet may bring any name, and a renamed one has two
        known = {*compiled.bound_tools, *offered, *([SEARCHER] if compiled.reads_loads else [])}
        for hook in filtered:
            for name in sorted((hook.tools or known) - known):
                warnings.warn(
                    f"The {hook.point.name} hook {hook.name!r} is for the tool {name!r}, which this agent "
                    f"does not have. {did_you_mean(name, known)}",
                    TurnbuckleWarning,
                    stacklevel=2,
                )


async def _prepared(
    bound_tools: Mapping[str, BoundTool], hooks: Fire | None, ctx: RunContext[Any]
) -> dict[str, BoundTool]:
    originals = [bound.definition for bound in bound_tools.values()]
    definitions: Sequence[ToolDefinition] = [
        definition
        for bound in bound_tools.values()
        if (definition := await _by_its_own_function(bound, ctx) if bound.tool.prepare else bound.definition)
    ]
    definitions = await _fire(hooks, definitions, originals, ctx)
    return {
        new.name: bound if new is bound.definition else replace(bound, definition=new)
        for new in definitions
        for bound in [bound_tools[new.name]]
    }


async def _by_its_own_function(bound: BoundTool, ctx: RunContext[Any]) -> ToolDefinition | None:
    """Run a tool's own `prepare` function on a copy that it may edit.

    Hooks get frozen definitions instead.
    """
    shared = bound.definition
    schema, metadata = thaw(shared.parameters_json_schema), thaw(shared.metadata)
    own = replace(shared, parameters_json_schema=schema, metadata=metadata)
    prepared: ToolDefinition | None = await value_of(bound.tool.prepare, ctx, own)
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
