"""Building the prepared turn. This does no I/O and needs no key."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, Unpack

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import new_id
from turnbuckle.config import RuntimeCapability, RuntimeConfig
from turnbuckle.exceptions import UserError
from turnbuckle.host._compiled import CompiledAgent, Needs
from turnbuckle.host._history import closed, has_media, prompt_message
from turnbuckle.host._setup import TurnSetup
from turnbuckle.host._turn import Turn
from turnbuckle.llm._refs import default_model_ref, split_ref
from turnbuckle.messages import MessageList, ModelRequest, UserContent
from turnbuckle.models import Model
from turnbuckle.output import PromptedOutput
from turnbuckle.policy import Policy
from turnbuckle.runtime._options import BuildOptions, check_options, edited
from turnbuckle.runtime._selection import (
    RuntimeChoice,
    Selected,
    also,
    model_for_rules,
    normalise,
    select,
    with_declared,
)
from turnbuckle.runtime._text_backends import TextModel
from turnbuckle.runtime.resolve import LLMRuntimeWrapper, SessionContext, resolve_runtime
from turnbuckle.turn.context import (
    DeliveryChannels,
    ModelReference,
    PreparedTurnContext,
    RuntimeMode,
    SessionCorrelation,
    TranscriptWindow,
)
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.frozen import EMPTY, freeze
from turnbuckle.turn.journal import Store
from turnbuckle.usage import UsageLimits

Prompt = str | Sequence[UserContent]

_NO_DELIVERY, _NO_IDS, _DEFAULT_LIMITS = DeliveryChannels(), SessionCorrelation(), UsageLimits()


class Snapshot(Record, frozen=True):
    """An agent at the start of a turn. Assigning to the agent later changes only later turns."""

    compiled: CompiledAgent
    model: Model | str | None
    runtime: RuntimeChoice
    policy: Policy
    store: Store
    history: MessageList
    source: str | None = None
    parent: Turn | None = None
    """The turn that delegated to this agent."""
    needs_deltas: bool = False
    begun_on: str | None = None
    """The runtime of the unfinished turn that is being resumed."""
    usage_limits: UsageLimits | None = None
    forced: Mapping[str, Any] | None = None
    """Options that `Agent.override` puts in place of the run's."""

    def _snapshot(self) -> Snapshot:
        return self


class Buildable(Protocol):
    def _snapshot(self) -> Snapshot: ...


class TurnContextBuilderProtocol(Protocol):
    def build_context(
        self, agent: Buildable, prompt: Prompt | None, **options: Unpack[BuildOptions]
    ) -> PreparedTurnContext: ...


class DefaultTurnContextBuilder:
    def build_context(
        self, agent: Buildable, prompt: Prompt | None, **options: Unpack[BuildOptions]
    ) -> PreparedTurnContext:
        """Prepare the agent's next turn.

        Raises `CapabilityValidationError` if its runtime could not run the turn.

        The history is the agent's own conversation unless `message_history` is given. With no prompt, the
        turn carries on from the history.
        """
        check_options(options, BuildOptions)
        source = agent._snapshot()
        if source.forced:
            options = {**options, **source.forced}  # type: ignore[typeddict-item]
        if options.get("spec") is not None:
            raise UserError("Only a run takes spec=. Build the agent with Agent.from_spec.")
        config = edited(source.compiled.config, options)
        compiled = source.compiled if config is source.compiled.config else CompiledAgent(config)
        compiled.check_policy(source.policy)
        ids = _correlation(options, config.name)
        messages = _transcript(source.history, options.get("message_history"), prompt, ids)

        choice = source.runtime if options.get("runtime") is None else normalise(options["runtime"])
        model = options.get("model") or compiled.model or source.model or model_for_rules(choice)
        reference = reference_to(model, compiled.settings)
        runner = select(choice, reference)
        needs = with_declared(compiled.needs, choice)
        if source.needs_deltas:
            needs = also(needs, RuntimeCapability.STREAMING_DELTAS, "run_stream")
        if has_media(messages[-1]) or (not runner.features.multi_modal and any(messages.derive(has_media))):
            needs = also(needs, RuntimeCapability.MULTI_MODAL, "a file in the conversation")
        check(runner, needs, reference, compiled.settled_tools)
        runner = runner.or_fallback(choice, model, source.begun_on)
        if model is None and runner.uses_host_model:
            with suppress(
                UserError
            ):  # a plan can be shown without a model; running it explains what is missing
                reference = reference_to(default_model_ref(), compiled.settings)
        if runner.text_only and compiled.output.tools:
            compiled = CompiledAgent(replace(config, output_type=PromptedOutput(config.output_type)))
            reference = replace(reference, model_config=compiled.settings)

        setup = TurnSetup(
            compiled=compiled,
            runner=runner,
            runtime_choice=choice,
            resolve_model=partial(_resolve_model, model, source),
            policy=source.policy,
            store=source.store,
            limits=options.get("usage_limits") or source.usage_limits or _DEFAULT_LIMITS,
            deps=options.get("deps"),
            usage=options.get("usage"),
            model_is_given=bool(options.get("model")),
            has_prompt=prompt is not None,
            named_session=bool(
                options.get("session_id") or (options.get("correlation") or _NO_IDS).session_id
            ),
            source=source.source,
            parent=source.parent.gate.authority if source.parent else None,
            principal=options.get("principal"),
        )
        mode, delivery = _delivery(options)
        return PreparedTurnContext(
            model_ref=reference,
            agent_runtime=runner.id,
            tools=compiled.schemas,
            transcript=TranscriptWindow(messages, compiled.system_prompt),
            delivery=delivery,
            correlation=ids,
            host=Turn(setup),
            runtime_mode=mode,
            turn_metadata=options.get("turn_metadata") or EMPTY,
            runtime_metadata=choice.metadata if isinstance(choice, RuntimeConfig) else EMPTY,
            required_features=needs,  # type: ignore[arg-type]
        )


default_context_builder = DefaultTurnContextBuilder()


def check(runner: Selected, needs: Needs, model: ModelReference, tools: Sequence[ToolDefinition]) -> None:
    runner.check(needs)
    if model.model_id and hasattr(runner.runtime, "check_model"):
        runner.runtime.check_model(model)
    if hasattr(runner.runtime, "check_tools"):
        runner.runtime.check_tools(tools)


def reference_to(model: Model | str | None, settings: Mapping[str, Any] = EMPTY) -> ModelReference:
    if model is None:
        return ModelReference(None, model_config=settings)
    if isinstance(model, str):
        return ModelReference(model, split_ref(model)[0], model_config=settings)
    if isinstance(model, Model):
        return ModelReference(model.model_name, model.provider, model_config=settings)
    raise UserError(
        f"A model is a name such as 'openai:gpt-5.4', or a Model such as LLM(...), not {model!r:.80}."
    )


def _resolve_model(
    given: Model | str | None, agent: Snapshot, context: PreparedTurnContext, cached: bool
) -> Model:
    ref, ids = context.model_ref.model_id or default_model_ref(), context.correlation
    if isinstance(given, Model) and ref == given.model_name:
        return given
    parent = agent.parent
    session = SessionContext(
        (ids.session_id or "") if cached else "",
        context.created_at,
        parent.ctx.agent_name if parent else None,
        len(parent.gate.authority.session_ids) if parent else 0,
        owner=weakref.ref(agent.compiled),
    )
    resolved = resolve_runtime(ids.agent_id or "agent", ref, session)
    if isinstance(resolved, LLMRuntimeWrapper):
        return resolved.llm
    needs = {RuntimeCapability(name): list(why) for name, why in context.required_features.items()}
    needs.pop(RuntimeCapability.NATIVE_HOOKS, None)  # the loop around it is still the native one
    Selected(f"{ref}, which takes only text", None, text_only=True).check(needs)
    return TextModel(resolved)


def _correlation(options: BuildOptions, agent_name: str | None) -> SessionCorrelation:
    given = options.get("correlation") or _NO_IDS
    turn_id = options.get("turn_id") or given.turn_id or new_id("turn")
    return SessionCorrelation(
        options.get("session_id") or given.session_id,
        turn_id,
        options.get("agent_id") or given.agent_id or agent_name,
        options.get("run_id") or given.run_id or turn_id,
        options.get("parent_id") or given.parent_id,
        freeze(options.get("trace_metadata") or given.trace_metadata),
    )


def _transcript(own: MessageList, given: Any, prompt: Prompt | None, ids: SessionCorrelation) -> MessageList:
    history = own if given is None else closed(MessageList(given))
    if prompt is not None:
        return closed(history).appended(prompt_message(prompt, ids.turn_id))
    if not history or (given is not None and not isinstance(history[-1], ModelRequest)):
        raise UserError("There is no prompt, and no request at the end of the history to carry on from.")
    return history


def _delivery(options: BuildOptions) -> tuple[RuntimeMode, DeliveryChannels]:
    delivery = options.get("delivery") or _NO_DELIVERY
    stream, callbacks, waiting = (
        options.get("stream"),
        options.get("callbacks"),
        options.get("async_callbacks"),
    )
    if stream or callbacks or waiting or options.get("enable_metrics"):
        more = DeliveryChannels(callbacks=callbacks or (), async_callbacks=waiting or ())
        delivery = replace(
            delivery,
            callbacks=(*delivery.callbacks, *more.callbacks),
            async_callbacks=(*delivery.async_callbacks, *more.async_callbacks),
            enable_streaming=bool(stream or delivery.enable_streaming),
            enable_metrics=bool(options.get("enable_metrics") or delivery.enable_metrics),
        )
    if mode := options.get("runtime_mode"):
        return mode if isinstance(mode, RuntimeMode) else RuntimeMode(mode), delivery
    return mode_of(is_async=bool(options.get("async_execution")), streams=bool(stream)), delivery


def mode_of(*, is_async: bool, streams: bool) -> RuntimeMode:
    if streams:
        return RuntimeMode.ASYNC_STREAM if is_async else RuntimeMode.STREAM
    return RuntimeMode.ASYNC if is_async else RuntimeMode.SYNC
