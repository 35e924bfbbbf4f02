"""Starts or resumes a turn in its session. Every run method of `Agent` leads here."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from turnbuckle.agent._capture import claim_capture
from turnbuckle.exceptions import UserError
from turnbuckle.gate._answers import copy_answers, record_answers
from turnbuckle.gate._recovery import recover
from turnbuckle.host._answers import check_approvals, missing_capabilities, take_answers
from turnbuckle.host._run import result_of, run_turn
from turnbuckle.host._session import Session, check_may_use
from turnbuckle.host._turn import Turn
from turnbuckle.host._usage import catch_up
from turnbuckle.runtime._builder import Prompt, Snapshot, default_context_builder, mode_of, reference_to
from turnbuckle.runtime._options import BuildOptions, RunOptions, TurnOptions
from turnbuckle.runtime._selection import RuntimeParam, select
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.pending import Answers
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.session import REPLY
from turnbuckle.usage import RunUsage


async def start_turn(
    agent: Snapshot, prompt: Prompt | None, options: RunOptions, *, is_async: bool = True
) -> AgentRunResult[Any]:
    if options.get("session_id") is not None and options.get("message_history") is not None:
        raise UserError("Pass session_id= or message_history=, not both: a session has its own history.")
    session = await open_session(agent, options.get("session_id"))
    try:
        turn_id = await admit() if (admit := options.get("_admit")) else None
        return await start_in(session, agent, prompt, options, is_async=is_async, turn_id=turn_id)
    finally:
        await session.close()


async def resume_turn(
    agent: Snapshot, session_id: str, answers: Answers | None, options: TurnOptions, *, is_async: bool = True
) -> AgentRunResult[Any]:
    if session_id is None:
        raise UserError("resume needs the session_id of the result that was suspended.")
    session = await open_session(agent, session_id)
    try:
        return await resume_in(session, agent, answers, options, is_async=is_async)
    finally:
        await session.close()


async def open_session(agent: Snapshot, session_id: str | None) -> Session:
    parent = agent.parent.session if agent.parent else None
    return await Session.open(agent.store, session_id, receipt_key=agent.policy.receipt_key, parent=parent)


async def start_in(
    session: Session,
    agent: Snapshot,
    prompt: Prompt | None,
    options: RunOptions,
    *,
    is_async: bool = True,
    turn_id: str | None = None,
) -> AgentRunResult[Any]:
    check_may_use(session, options.get("principal"))
    await session.close_previous_turn()
    if prompt is not None:
        await session.withdraw_refused_prompt()
    context = prepare(session, agent, prompt, options, is_async, turn_id)
    return await _run(context, session)


async def resume_in(
    session: Session, agent: Snapshot, answers: Answers | None, options: TurnOptions, *, is_async: bool = True
) -> AgentRunResult[Any]:
    state = session.state
    if state.turn is None:
        raise UserError(
            f"There is no session {session.id!r} to resume. "
            "An agent finds another's sessions only in a shared store, such as store='sqlite:///agent.db'."
        )
    check_may_use(session, options.get("principal"))
    await session.find_children()
    usage = options.get("usage") or RunUsage()
    options = {**options, "usage": usage}
    if REPLY in state.calls and options.get("runtime") is None:
        options["runtime"] = _the_asker(agent, state.calls[REPLY].asked[-1].tool_name)
    if state.status != "completed":
        agent = replace(agent, begun_on=state.runtime)
    context = prepare(session, agent, None, options, is_async, state.turn.turn_id)
    compiled = Turn.of(context).setup.compiled
    if not session.parent:  # a child's usage is already in its caller's total
        catch_up(usage, session)
    if state.ended and state.ended.status == "completed":  # so resuming twice is harmless
        take_answers(state, answers)
        output = compiled.output.restore(state.ended.output, state.messages)
        return result_of(session, output, usage, state.runtime)
    if missing := missing_capabilities(state.turn, compiled):
        raise UserError(
            f"The turn in session {session.id!r} began with {', '.join(missing)}, which this agent lacks. "
            "Pass each again with resume(..., capabilities=[...]), or give the turn up with sessions.cancel."
        )
    await recover(session)
    await copy_answers(session, session.children.values())
    entries = take_answers(state, answers)
    check_approvals(state, entries, compiled)
    await record_answers(session, entries)
    return await _run(context, session, resume=True)


async def _run(
    context: PreparedTurnContext, session: Session, *, resume: bool = False
) -> AgentRunResult[Any]:
    captured = claim_capture()
    try:
        return await run_turn(context, session, resume=resume)
    finally:
        if captured is not None:
            captured.extend(session.state.messages)


def _the_asker(agent: Snapshot, runtime: str) -> RuntimeParam:
    """Return the runtime to resume with. A pasted reply must go to the runtime that asked for it.

    That runtime's matrix governs the actions in the reply. None means that it would be selected anyway.
    """
    return None if select(agent.runtime, reference_to(agent.model)).id == runtime else runtime


def prepare(
    session: Session,
    agent: Snapshot,
    prompt: Prompt | None,
    options: TurnOptions,
    is_async: bool,
    turn_id: str | None = None,
) -> PreparedTurnContext:
    if options.get("spec") is not None:
        from turnbuckle.agent.spec._one_run import with_spec

        options = with_spec(options)
    delivery = options.get("delivery")
    build: BuildOptions = {
        **options,  # type: ignore[typeddict-item]
        "session_id": session.id,
        "turn_id": turn_id,
        "parent_id": agent.parent.ctx.run_id if agent.parent else None,
        "runtime_mode": mode_of(is_async=is_async, streams=bool(delivery and delivery.enable_streaming)),
    }
    return default_context_builder.build_context(
        replace(agent, history=session.state.messages), prompt, **build
    )
