"""Implements `pending --check`: whether a new version of an agent could resume the waiting turns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec.structs import replace

from turnbuckle import sessions
from turnbuckle._record import Record
from turnbuckle.agent import Agent
from turnbuckle.agent._sub_agents import delegates
from turnbuckle.cli._dispatch import FAILED
from turnbuckle.cli._options import Where
from turnbuckle.cli._serving import load_named
from turnbuckle.cli._sessions import read
from turnbuckle.cli._terminal import exact, say, write, write_json
from turnbuckle.gate._delegation import child_id, read_children
from turnbuckle.host._answers import missing_capabilities, waiting_calls, why_it_cannot_run
from turnbuckle.host._session import open_calls
from turnbuckle.sessions import SessionState
from turnbuckle.turn.pending import PendingCall, ToolApproved


class Finding(Record, frozen=True):
    session_id: str
    id: str
    tool_name: str
    verdict: Literal["ok", "cannot_run", "unchecked"]
    problem: str | None = None


async def check(reference: str, store: str | None, owner: str | None, session: str | None, json: bool) -> int:
    """Report on each call that waits, or is approved and has not run. The status is 1 if any cannot run."""
    (agent,) = load_named([reference])
    where = Where.existing(store, owner) if store or owner else Where.choose(None, agent)
    if session is None:
        unfinished = [
            info for status in ("suspended", "open") for info in await where.store.sessions(status=status)
        ]
        turns = [info for info in unfinished if info.parent_id is None and not info.standalone]
        ids = [info.id for info in turns if info.agent in (agent.name, None)]
        if others := sorted({info.agent for info in turns if info.agent and info.agent != agent.name}):
            say(f"The sessions of other agents are not checked: {exact(', '.join(others))}.")
    else:
        await read(where, session)
        ids = [session]
    findings: list[Finding] = []
    for id in ids:
        state = await sessions.read(where.store, id)
        findings += _check_turn(id, state, await read_children(where.store, id, state), agent)
    broken = [each for each in findings if each.verdict == "cannot_run"]
    if json:
        write_json(findings)
    else:
        for each in (each for each in findings if each.problem):
            write(exact(f"Session {each.session_id}: {each.tool_name} ({each.id}): {each.problem}") + "\n")
        write(f"{len(broken)} of {len(findings)} waiting calls cannot run on this version.\n")
    return FAILED if broken else 0


def _check_turn(
    session: str, state: SessionState, children: Mapping[str, SessionState], agent: Agent[Any, Any]
) -> Iterator[Finding]:
    if state.turn is None:
        return
    compiled = agent._compiled()
    # Compare only the top-level turn, since a delegate's also has capabilities from its caller.
    lacks = [] if state.turn.caller else missing_capabilities(state.turn, compiled)
    lacking = f"Its turn began with {', '.join(lacks)}, which this agent lacks." if lacks else None

    def found(question: PendingCall, problem: str | None) -> Finding:
        return Finding(session, question.id, question.tool_name, "cannot_run" if problem else "ok", problem)

    for question, args in waiting_calls(state):
        if not _may_yet_run(state, question):
            continue
        problem = lacking or why_it_cannot_run(compiled, question, args)
        if problem or question.tool_name in compiled.bound_tools:
            yield found(question, problem)
        else:
            why = "Not checked, since the agent lists some of its tools only when a turn starts."
            yield Finding(session, question.id, question.tool_name, "unchecked", why)

    for part in open_calls(state):
        child, call = (
            children.get(child_id(state.turn, part.tool_call_id)),
            state.calls.get(part.tool_call_id),
        )
        questions = [each for each in call.live_questions if _may_yet_run(state, each)] if call else []
        if not (child and questions):
            continue
        delegation = replace(questions[0], tool_name=part.tool_name)
        if problem := lacking or why_it_cannot_run(compiled, delegation, part.args):
            yield from (found(question, problem) for question in questions)
        elif delegate := next((each for each in delegates(agent) if each.name == child.agent), None):
            inner = _check_turn(session, child, children, delegate)
            yield from (each for each in inner if any(each.id == question.id for question in questions))
        else:
            why = f"Not checked, since the agent has no delegate named {child.agent!r}."
            yield from (Finding(session, each.id, each.tool_name, "unchecked", why) for each in questions)


def _may_yet_run(state: SessionState, question: PendingCall) -> bool:
    answer = state.answers.get(question.id)
    asks_to_run = question.kind in ("approval", "outcome_unknown") and not question.expired
    return asks_to_run and (answer is None or isinstance(answer, ToolApproved))
