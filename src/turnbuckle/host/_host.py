"""One turn from start to end: the run hooks, the nodes, and the runtime that is called in between."""

from __future__ import annotations

import asyncio
import dataclasses
import heapq
import time
import warnings
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, cast

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import to_plain
from turnbuckle.config import RuntimeCapabilityMatrix
from turnbuckle.exceptions import RuntimeFailedError, StoreError, TurnbuckleWarning, UserError
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._ledger import now
from turnbuckle.gate._session_gate import SessionGate, check_store
from turnbuckle.host._cli_tools import StandIn, carry_approval, marked
from turnbuckle.host._events import Events
from turnbuckle.host._history import prompt_message, untrusted_in
from turnbuckle.host._kit import Kit, Needs
from turnbuckle.host._native_tools import ProviderChecks
from turnbuckle.host._offer import Offers
from turnbuckle.host._replies import replied, standing_answer
from turnbuckle.host._session import Session
from turnbuckle.host._steps import Steps
from turnbuckle.messages import (
    AgentStreamEvent,
    MessageList,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolResultPart,
    TurnMetricsEvent,
    UserPromptPart,
)
from turnbuckle.models import Model
from turnbuckle.policy import Policy, RunnerCapabilityMatrix, redact_text
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.journal import Entry, Labelled, MessageAdded, Store, TurnResumed, TurnStarted
from turnbuckle.turn.masking import masked
from turnbuckle.turn.nodes import AgentNode, CallToolsNode, End, ModelRequestNode, NodeResult, UserPromptNode
from turnbuckle.turn.people import Principal
from turnbuckle.turn.protocols import BuiltinTool, Suspension
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import RunUsage, UsageLimits

_MAX_REASON = 2000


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
    """The live half of a prepared turn, which a runtime is never shown."""

    kit: Kit
    runner: Runner
    resolve_model: Callable[[PreparedTurnContext, bool], Model]
    """Given the context, and whether the model is worth caching for its session."""
    policy: Policy
    store: Store
    limits: UsageLimits
    deps: Any = None
    usage: RunUsage | None = None
    has_prompt: bool = True
    named_session: bool = False
    source: str | None = None
    parent: Authority | None = None
    principal: Principal | None = None


class TurnHost:
    """The `Host` of one prepared turn."""

    def __init__(self, setup: TurnSetup) -> None:
        self.setup = setup
        self.running = False
        self._used = False
        self._started = False

    async def run(
        self, context: PreparedTurnContext, session: Session, runner: Runner, *, resume: bool = False
    ) -> AgentRunResult[Any]:
        """Run the turn until it completes or has to wait. Whatever else ends it leaves a usable session."""
        if self._used:
            raise UserError("A prepared turn runs once. Build a new context for each turn.")
        self._used, self._started = True, resume
        self._context, self._session, self._runner = context, session, runner
        began, events = time.perf_counter(), Events(context.delivery)
        steps = self._open = await self._prepare(events)
        self.running = True
        try:
            if resume:
                await self._resume()
            await steps.start()
            if chain := steps.view.chains.run:
                output = (await chain.run(self._drive_to_result, steps.ctx, None, lambda: steps.ctx)).output
            else:
                output = await self._drive()
            result = await self._finish(output, began)
        except (Exception, asyncio.CancelledError, KeyboardInterrupt) as error:
            await self._abandon(error, resumed=resume)
            raise
        finally:
            self.running = False
            await events.close(abort=True)
            if self._offers.toolsets:
                await self._offers.toolsets.aclose()
            # Both point back here. Without them, the turn and its deps are freed without the collector.
            del self._context
            steps.ctx = replace(steps.ctx, turn=None)
        return result

    async def _resume(self) -> None:
        state, name = self._session.state, self.setup.kit.blueprint.name
        if name != state.agent:
            warnings.warn(
                f"The turn in session {self._session.id!r} was run by the agent {state.agent!r}, and goes on "
                f"under {name!r}. Its receipts will name the one that runs each call.",
                TurnbuckleWarning,
                stacklevel=2,
            )
        if state.ended is None:  # whoever resumes a turn that failed gives the model new tries
            self._open.restore_retries()
        await self._session.commit(TurnResumed(self._runner.id, None if name == state.agent else name or ""))

    async def _prepare(self, events: Events) -> Steps:
        setup, context, session, runner = self.setup, self._context, self._session, self._runner
        messages, usage = context.transcript.messages, setup.usage or RunUsage()
        usage._turns.add(context.correlation.turn_id)
        first = len(messages) - 1
        if self._started:
            first = min(session.state.turn_start, first)
        principal = session.turn.principal if self._started else setup.principal or session.state.owner
        ctx = RunContext(
            deps=setup.deps,
            usage=usage,
            messages=messages,
            prompt=next(
                (part.content for part in messages[first].parts if type(part) is UserPromptPart), None
            ),
            model=setup.resolve_model(context, session.named) if runner.uses_host_model else None,
            agent_name=setup.kit.blueprint.name,
            runtime=runner.id,
            session_id=session.id,
            run_id=context.correlation.turn_id,
            principal=principal,
        )
        kit = setup.kit
        if kit.varies_by_run:
            fresh = [await capability.for_run(ctx) for capability in kit.blueprint.capabilities]
            kit = Kit(replace(kit.blueprint, capabilities=tuple(fresh)))
            runner.check(kit.needs)
        lineage = (session.id, *setup.parent.session_ids) if setup.parent else (session.id,)
        authority = Authority(setup.policy, runner.matrices(setup.policy), lineage, setup.parent)
        self._offers = Offers(kit, setup.kit, context)
        check_store(session.store, setup.policy, kit.once_tools)
        gate = SessionGate(session, authority, runner.id, principal, session.prompts)
        files = runner.features.multi_modal
        return Steps(kit, self._offers, session, gate, events, setup.limits, ctx, takes_files=files)

    async def _drive_to_result(self, _: None) -> AgentRunResult[Any]:
        return self._result(await self._drive())

    async def _drive(self) -> Any:
        """The output, or None if the turn has to wait."""
        steps = self._open
        try:
            node: NodeResult | None = None
            if not self._started:
                node = await self.advance(UserPromptNode(steps.ctx.prompt if self.setup.has_prompt else None))
            elif isinstance(steps.latest, ModelResponse):
                node = CallToolsNode(steps.latest)
            # What was left half done is the host's to finish: a runtime always starts from a request.
            while isinstance(node, CallToolsNode | UserPromptNode):
                node = await self.advance(node)
            while steps.end is None:
                if not self._runner.uses_host_model:  # its requests do not pass the model step
                    ProviderChecks(steps.gate).check_model(
                        self._context.model_ref, await self.prepare_step(), streaming=steps.events.streaming
                    )
                await self._take(await self._runner.run_turn(await self._current_context()))
        except* Suspension:
            pass
        return steps.end.output if steps.end and not steps.suspended else None

    async def _take(self, returned: Any) -> None:
        """Deal with a runtime that came back without the host having accepted an output."""
        steps = self._open
        if steps.suspended:
            raise Suspension
        if steps.end:
            return
        if isinstance(steps.latest, ModelRequest):
            if not isinstance(returned, str):
                raise RuntimeFailedError(
                    f"The runtime {self._runner.id!r} returned {type(returned).__name__}, not text."
                )
            await steps.record_response(ModelResponse([TextPart(returned)]))
        await steps.respond()

    async def _current_context(self) -> PreparedTurnContext:
        """The prepared context itself, unless the transcript or the offer has moved on from it."""
        context, messages, offer = self._context, self.messages, await self._open.offer()
        transcript, instructions = context.transcript, offer.parameters.instructions
        tools = context.tools
        if offer is not self.setup.kit.view(()).offer:
            tools = tuple(slot.schema for slot in offer.slots.values())
        same_messages = len(messages) == len(transcript.messages) and messages[-1] is transcript.messages[-1]
        if same_messages and instructions == transcript.system_prompt and tools == context.tools:
            return context
        transcript = replace(transcript, messages=messages, system_prompt=instructions)
        return dataclasses.replace(context, tools=tools, transcript=transcript)

    async def _begin(self, node: UserPromptNode) -> None:
        """Commit the turn's start. Nothing was stored yet, so a refused prompt leaves no trace."""
        steps, planned, kit = self._open, self._context.transcript.messages, self.setup.kit
        prompts = [planned[-1]] if self.setup.has_prompt else []
        seeds = [] if self._session.state.messages else list(islice(planned, len(planned) - len(prompts)))
        if node.user_prompt is not None and node.user_prompt is not steps.ctx.prompt:
            prompts = [prompt_message(node.user_prompt, steps.ctx.run_id)]
            steps.ctx = replace(steps.ctx, prompt=node.user_prompt)
        started = TurnStarted(
            steps.ctx.run_id or "",
            now(),
            self._runner.id,
            kit.blueprint.name,
            kit.names,
            self.setup.source,
            self.setup.parent.session_ids[-1] if self.setup.parent else None,
            _working_directory() if self.setup.source else None,
            steps.ctx.principal,
            keyed=self._session.has_key,
        )
        self._started = True
        early: tuple[Entry, ...] = steps.model_step.early
        if (
            seeds
            and not self._session.parent
            and (sources := untrusted_in(seeds, steps.kit, steps.authority))
        ):
            early += (Labelled(sources),)
        await self._session.commit(*map(MessageAdded, seeds), started, *map(MessageAdded, prompts), *early)
        await steps.catch_up()

    async def _finish(self, output: Any, began: float) -> AgentRunResult[Any]:
        steps, session, delivery = self._open, self._session, self._context.delivery
        if delivery.enable_metrics:
            usage = steps.ctx.usage
            counts = usage.requests, usage.tool_calls, usage.input_tokens, usage.output_tokens
            steps.events.emit(TurnMetricsEvent(time.perf_counter() - began, *counts))
        await steps.events.close()
        if session.state.waiting:  # whatever the run hooks made of it
            session.kept = True
            return self._result(None)
        if self._started:
            await session.end("completed", output if type(output) is str else to_plain(output))
        return self._result(delivery.output_formatter(output) if delivery.output_formatter else output)

    async def _abandon(self, error: BaseException, *, resumed: bool) -> None:
        session, failed = self._session, isinstance(error, Exception)
        # Questions and answers stand, unless the run that was cancelled is the one that asked them.
        still_waits = session.state.waiting and (failed or resumed)
        if self._started and session.state.turn and not session.state.ended and not still_waits:
            with suppress(StoreError):  # the turn then looks crashed, which is safe
                await (
                    session.end("failed", reason=self._reason(error)) if failed else session.end("cancelled")
                )

    def _reason(self, error: BaseException) -> str:
        """Why the turn failed, without secrets or what the agent's guardrails hide."""
        reason = f"{type(error).__name__}: {masked(str(error))}"
        for part in self._open.kit.parts:
            reason = part.mask(reason) if part.mask else reason
        return redact_text(reason, limit=_MAX_REASON)

    def _result(self, output: Any) -> AgentRunResult[Any]:
        result = result_of(self._session, output, self._open.ctx.usage, self._runner.id)
        if not self._started:
            result.receipts, result.turn_start = (), len(result.messages)
        return result

    @property
    def steps(self) -> Steps:
        if not self.running:
            raise UserError(
                "This turn is not running. Give the runtime to Agent(runtime=...), "
                "or decorate its run_turn with turnbuckle.runtime.hosted."
            )
        return self._open

    @property
    def messages(self) -> MessageList:
        return self.steps.ctx.messages

    async def prepare_step(self) -> ModelRequestParameters:
        return (await self.steps.offer()).parameters

    async def request_model(self) -> ModelResponse:
        steps = self.steps
        if steps.ctx.model is None:
            steps.ctx = replace(steps.ctx, model=self.setup.resolve_model(self._context, self._session.named))
        return await steps.request_model()

    async def record_response(self, response: ModelResponse) -> ModelResponse:
        return await self.steps.record_response(response)

    async def request_reply(self, prompt: str) -> ModelResponse:
        steps = self.steps
        has_tools = bool((await steps.offer()).slots)
        response = standing_answer(self.messages) or await replied(
            self._session, self._runner.id, prompt, has_tools=has_tools
        )
        if response is None:
            steps.suspended = True
            raise Suspension
        return await steps.record_response(response)

    def permissions(self) -> dict[str, Any]:
        policy = self.setup.policy
        if self.running:
            return self._open.authority.to_dict()
        return Authority(policy, self.setup.runner.matrices(policy), ()).to_dict()

    async def respond(self) -> End | None:
        return await self.steps.respond()

    async def authorize(
        self, response: ModelResponse, tool: BuiltinTool, run: Callable[[dict[str, Any]], Awaitable[Any]]
    ) -> ToolResultPart:
        [call] = (await self.record_response(marked(response))).tool_calls
        await carry_approval(self._session, call)
        stand_in = StandIn(tool, call, run, self.steps.view)
        await self.steps.respond(stand_in.slot)
        if stand_in.failure:
            raise stand_in.failure
        return cast("ToolResultPart", self.last_request.parts[0])

    def emit(self, event: AgentStreamEvent) -> None:
        self.steps.emit(event)

    async def advance(self, node: AgentNode) -> NodeResult:
        steps = self.steps
        chain = steps.view.chains.node_run
        try:
            following: NodeResult = await (
                chain.run(self._step, steps.ctx, node, lambda: steps.ctx) if chain else self._step(node)
            )
        except Exception:
            if not steps.suspended:
                raise
        if steps.suspended:
            raise Suspension
        if isinstance(following, End):
            steps.end = following
        elif not self._started:
            await self._step(node)  # a wrap may skip any step but this one
        return following

    async def _step(self, node: AgentNode) -> NodeResult:
        steps = self._open
        if isinstance(node, ModelRequestNode):
            if node.request is not steps.latest:
                await self._accept(node.request)
            return CallToolsNode(await self.request_model())
        if isinstance(node, CallToolsNode):
            if node.model_response is not steps.latest:
                raise UserError("A node hook cannot replace a response. Use an after_model_request hook.")
            if end := await steps.respond():
                return end
        elif not self._started:
            await self._begin(node)
        return ModelRequestNode(self.last_request)

    async def _accept(self, request: ModelRequest) -> None:
        """A node hook may answer a response with a request of its own, but not rewrite one."""
        if request is self.last_request:
            return
        if isinstance(self.steps.latest, ModelRequest):
            raise UserError("A node hook cannot replace a request. Use a before_model_request hook.")
        self.steps.end = None
        await self.steps.add(request)

    @property
    def last_request(self) -> ModelRequest:
        if type(latest := self.steps.latest) is ModelRequest:
            return latest
        return next(message for message in reversed(self.messages) if type(message) is ModelRequest)


def _working_directory() -> str | None:
    with suppress(OSError, UnicodeError):  # it was deleted, or its name is not text
        return bytes(Path.cwd()).decode()
    return None


def result_of(session: Session, output: Any, usage: RunUsage, runtime: str) -> AgentRunResult[Any]:
    state, waiting = session.state, session.state.waiting
    pending, receipts = state.pending, list(state.receipts)
    if session.children:
        chains = (child.receipts for child in session.children.values())
        receipts = list(heapq.merge(*chains, receipts, key=lambda receipt: receipt.created_at))
    return AgentRunResult(
        output,
        "suspended" if waiting else "completed",
        type(pending)(replace(call, args=to_plain(call.args)) for call in pending) if pending else pending,
        receipts,
        usage,
        runtime,
        session.id if session.kept or waiting else None,
        state.turn.turn_id if state.turn else None,
        state.messages,
        state.turn_start,
    )
