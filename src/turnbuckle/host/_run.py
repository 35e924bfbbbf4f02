"""Running a turn from start to end: the run hooks, the runtime that is called in between, and the result."""

from __future__ import annotations

import asyncio
import dataclasses
import heapq
import time
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from turnbuckle._cancellation import SHUT_DOWN
from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelHTTPError, RuntimeFailedError, StoreError, TurnbuckleWarning, UserError
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._session_gate import SessionGate, check_store
from turnbuckle.host._compiled import CompiledAgent
from turnbuckle.host._history import has_media, prompt_in
from turnbuckle.host._native_tools import ProviderChecks
from turnbuckle.host._responses import restore_retries
from turnbuckle.host._session import Session
from turnbuckle.host._setup import Runner
from turnbuckle.host._turn import Turn
from turnbuckle.messages import ModelRequest, ModelResponse, TextPart, TurnMetricsEvent
from turnbuckle.policy import redact_text
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.journal import TurnResumed
from turnbuckle.turn.masking import masked
from turnbuckle.turn.nodes import CallToolsNode, NodeResult, UserPromptNode
from turnbuckle.turn.pending import DeferredToolRequests
from turnbuckle.turn.protocols import Suspension
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import RunUsage

_MAX_REASON = 2000
_BAD_REQUEST = (400, 413, 415, 422)


async def run_turn(
    context: PreparedTurnContext, session: Session, runner: Runner | None = None, *, resume: bool = False
) -> AgentRunResult[Any]:
    """Run the turn until it completes or has to wait. Whatever else ends it leaves a usable session.

    `runner` takes the place of the runtime that the context was built for.
    """
    turn, began = Turn.of(context), time.perf_counter()
    if turn.phase != "prepared":
        raise UserError("A prepared turn runs once. Build a new context for each turn.")
    turn.phase = "opening"
    await _open(turn, context, session, runner or turn.setup.runner, resume=resume)
    turn.phase = "running" if resume else "prompting"
    try:
        if resume:
            await _commit_resumption(turn)
        await turn.use_event_hooks()
        if chain := turn.active.chains.run:
            drive = partial(_drive_for_hooks, turn)
            output = (await chain.run(drive, turn.ctx, None, turn.current_ctx)).output
        else:
            output = await _drive(turn)
        return await _finish(turn, output, began)
    except (Exception, asyncio.CancelledError, KeyboardInterrupt) as error:
        await _abandon(turn, error, resumed=resume)
        raise
    finally:
        await turn.close()


async def _open(
    turn: Turn, context: PreparedTurnContext, session: Session, runner: Runner, *, resume: bool
) -> None:
    setup, messages = turn.setup, context.transcript.messages
    usage = setup.usage or RunUsage()
    usage._turns.add(context.correlation.turn_id)
    first = messages[min(session.state.turn_start, len(messages) - 1) if resume else -1]
    principal = session.turn.principal if resume else setup.principal or session.state.owner
    # An agent needs no model of its own if a capability gives one, now or in `for_run`.
    has_model = context.model_ref.model_id or not (
        setup.compiled.varies_by_run or setup.compiled.active_after(()).models
    )
    ctx = RunContext(
        deps=setup.deps,
        usage=usage,
        messages=messages,
        prompt=prompt_in(first),
        model=setup.resolve_model(context, session.named) if runner.uses_host_model and has_model else None,
        agent_name=setup.compiled.config.name,
        runtime=runner.id,
        session_id=session.id,
        run_id=context.correlation.turn_id,
        principal=principal,
    )
    compiled = setup.compiled
    if compiled.varies_by_run:
        fresh = [await capability.for_run(ctx) for capability in compiled.config.capabilities]
        compiled = CompiledAgent(replace(compiled.config, capabilities=tuple(fresh)))
        runner.check(compiled.needs)
    check_store(session.store, setup.policy, compiled.once_tools)
    lineage = (session.id, *setup.parent.session_ids) if setup.parent else (session.id,)
    authority = Authority(setup.policy, runner.matrices(setup.policy), lineage, setup.parent)
    gate = SessionGate(session, authority, runner.id, principal, session.prompts)
    turn.open(context, session, runner, compiled, gate, ctx)


async def _commit_resumption(turn: Turn) -> None:
    state, name = turn.session.state, turn.compiled.config.name
    if name != state.agent:
        warnings.warn(
            f"The turn in session {turn.session.id!r} was run by the agent {state.agent!r}, and goes on "
            f"under {name!r}. Its receipts will name the one that runs each call.",
            TurnbuckleWarning,
            stacklevel=2,
        )
    if state.ended is None:  # a failed turn that is resumed gets fresh retries
        restore_retries(turn)
    await turn.session.commit(TurnResumed(turn.runner.id, None if name == state.agent else name or ""))


async def _drive_for_hooks(turn: Turn, _: None) -> AgentRunResult[Any]:
    return _result(turn, await _drive(turn))


async def _drive(turn: Turn) -> Any:
    """The output, or None if the turn has to wait."""
    try:
        node: NodeResult | None = None
        if turn.phase == "prompting":
            node = await turn.advance(UserPromptNode(turn.ctx.prompt if turn.setup.has_prompt else None))
        elif isinstance(turn.latest, ModelResponse):
            node = CallToolsNode(turn.latest)
        # The host finishes any half-done step first, because a runtime always starts from a request.
        while isinstance(node, (CallToolsNode, UserPromptNode)):
            node = await turn.advance(node)
        while turn.end is None or (turn.phase == "running" and await turn.deliver_queued()):
            if not turn.runner.uses_host_model:  # its requests do not go through the model step
                await turn.deliver_queued()
                ProviderChecks(turn.gate).check_model(
                    turn.context.model_ref, await turn.prepare_step(), streaming=turn.events.streaming
                )
            await _take_returned(turn, await turn.runner.run_turn(await _current_context(turn)))
    except* Suspension:
        pass
    return turn.end.output if turn.end and turn.phase != "suspended" else None


async def _take_returned(turn: Turn, returned: Any) -> None:
    """Deal with a runtime that came back without the host having accepted an output."""
    if turn.phase == "suspended":
        raise Suspension
    if turn.end:
        return
    if isinstance(turn.latest, ModelRequest):
        if not isinstance(returned, str):
            raise RuntimeFailedError(
                f"The runtime {turn.runner.id!r} returned {type(returned).__name__}, not text."
            )
        await turn.record_response(ModelResponse([TextPart(returned)]))
    await turn.respond()


async def _current_context(turn: Turn) -> PreparedTurnContext:
    """The prepared context itself, unless the transcript or the step's plan has moved on from it."""
    context, messages, plan = turn.context, turn.ctx.messages, await turn.plan_step()
    transcript, instructions = context.transcript, plan.parameters.instructions
    tools = context.tools
    if plan is not turn.setup.compiled.active_after(()).plan:
        tools = tuple(bound.schema for bound in plan.bound_tools.values())
    same_messages = len(messages) == len(transcript.messages) and turn.latest is transcript.messages[-1]
    if same_messages and instructions == transcript.system_prompt and tools == context.tools:
        return context
    transcript = replace(transcript, messages=messages, system_prompt=instructions)
    return dataclasses.replace(context, tools=tools, transcript=transcript)


async def _finish(turn: Turn, output: Any, began: float) -> AgentRunResult[Any]:
    session, delivery = turn.session, turn.context.delivery
    if delivery.enable_metrics:
        usage = turn.ctx.usage
        counts = usage.requests, usage.tool_calls, usage.input_tokens, usage.output_tokens
        turn.events.emit(TurnMetricsEvent(time.perf_counter() - began, *counts))
    await turn.events.close()
    if session.unsent and turn.phase != "prompting":
        await session.send_unsent()
    if session.state.waiting:  # the turn is suspended, whatever the run hooks returned
        session.kept = True
        return _result(turn, None)
    if turn.phase != "prompting":
        await session.end("completed", output if type(output) is str else to_plain(output))
    return _result(turn, delivery.output_formatter(output) if delivery.output_formatter else output)


async def _abandon(turn: Turn, error: BaseException, *, resumed: bool) -> None:
    session, state, failed = turn.session, turn.session.state, isinstance(error, Exception)
    # Keep the open questions and their answers, unless the cancelled run is the one that asked them.
    still_waits = state.waiting and (failed or resumed)
    if turn.phase != "prompting" and state.turn and not state.ended and not still_waits:
        with suppress(StoreError):  # the turn then looks crashed, which is safe
            if failed:
                refused = _refused_the_attachment(turn, error)
                await session.end("failed", reason=_reason(turn, error), prompt_refused=refused)
            else:
                await session.end("cancelled", reason=SHUT_DOWN if SHUT_DOWN in error.args else "")


def _refused_the_attachment(turn: Turn, error: BaseException) -> bool:
    """Whether the turn holds only a prompt with a file, and Turnbuckle or the provider refused that file."""
    state = turn.session.state
    refused = isinstance(error, UserError) or (
        isinstance(error, ModelHTTPError) and error.status_code in _BAD_REQUEST
    )
    return refused and len(state.messages) == state.turn_start + 1 and has_media(state.messages[-1])


def _reason(turn: Turn, error: BaseException) -> str:
    """Why the turn failed, without secrets or what the agent's guardrails hide."""
    reason = f"{type(error).__name__}: {masked(str(error))}"
    for part in turn.compiled.parts:
        reason = part.mask(reason) if part.mask else reason
    return redact_text(reason, limit=_MAX_REASON)


def _result(turn: Turn, output: Any) -> AgentRunResult[Any]:
    result = result_of(turn.session, output, turn.ctx.usage, turn.runner.id)
    # A hook answered before the turn started, so the session's last turn is an earlier one.
    if turn.phase == "prompting":
        result.receipts, result.turn_start = (), len(result.messages)
    return result


def result_of(session: Session, output: Any, usage: RunUsage, runtime: str) -> AgentRunResult[Any]:
    state, waiting = session.state, session.state.waiting
    pending = [replace(call, args=to_plain(call.args)) for call in state.pending] if waiting else []
    receipts = list(state.receipts)
    if session.children:
        chains = (child.receipts for child in session.children.values())
        receipts = list(heapq.merge(*chains, receipts, key=lambda receipt: receipt.created_at))
    return AgentRunResult(
        output,
        "suspended" if waiting else "completed",
        DeferredToolRequests(pending),
        receipts,
        usage,
        runtime,
        session.id if session.kept or waiting else None,
        state.turn.turn_id if state.turn else None,
        state.messages,
        state.turn_start,
    )
