"""The commands that show and answer waiting calls. None of them runs a tool: `resume` does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from turnbuckle import sessions
from turnbuckle._text import to_plain
from turnbuckle.cli._options import JsonOption, SessionArgument, StoreOfOption, StoreOption, Where, read_text
from turnbuckle.cli._people import NOBODY, Who
from turnbuckle.cli._questions import repeated, way_on, what_always_allows, why_not_always
from turnbuckle.cli._sessions import is_standalone, read
from turnbuckle.cli._terminal import STDIN, brief, exact, literal, say, write, write_json
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store import Filter, ListStore, Store
from turnbuckle.store._lists import every_row
from turnbuckle.turn.pending import (
    AlwaysAllow,
    Answer,
    DeferredToolRequests,
    PendingCall,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
)

Subject = Annotated[str, Parameter(help="The session's id, or the id of a waiting call.")]
Calls = Annotated[str, Parameter(help="Ids of waiting calls. Not needed if only one waits for approval.")]
By = Annotated[str | None, Parameter(help="Who answers, for the receipt. By default your user name.")]


async def pending(
    session: str | None = None,
    /,
    *,
    check: str | None = None,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> int:
    """List the calls that wait for an answer, with the commands that answer them.

    Args:
        session: Only this session's.
        check: A new version of an agent. Say which waiting calls it could not run, and exit with 1 if any.
    """
    if check is not None:
        from turnbuckle.cli import _check

        return await _check.check(check, store, agent, session, json)
    where = Where.existing(store, agent)
    if session is None:
        waiting, standalone = await _all_waiting(where.store)
    else:
        standalone = {session} if is_standalone(await read(where, session)) else set()
        waiting = {session: list(await sessions.pending(where.store, session))}
    if json:
        write_json([{"session_id": id, **to_plain(call)} for id, calls in waiting.items() for call in calls])
    elif any(waiting.values()):
        ways = {id: way_on(where, id, c, standalone=id in standalone) for id, c in waiting.items() if c}
        write("\n".join(f"Session {exact(id)}\n\n{way}\n" for id, way in ways.items()))
    else:
        say("Nothing is waiting for an answer.")
    return 0


async def approve(
    session: Subject,
    /,
    *calls: Calls,
    all: bool = False,
    always: bool = False,
    scope: Literal["session", "tenant"] | None = None,
    days: float | None = None,
    by: By = None,
    who: Who = NOBODY,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> None:
    """Let a waiting call run once, with the arguments that it showed. It runs at `resume`.

    A call that would repeat an earlier attempt is approved only by its id.

    Args:
        all: Every call of the session that waits for approval, except repeats.
        always: Also store a grant, so that this tool need not ask again about the same targets.
        scope: Where that grant holds: in this session (the default), or in all of its tenant's.
        days: How long that grant lasts, 30 by default.
    """
    if not always and (scope or days is not None):
        raise UserError("--scope and --days describe the grant that --always stores. Add --always.")
    if days is not None and not 0 < days <= 36500:
        raise UserError("--days is a number above 0, up to 36500.")
    if all and (calls or session.startswith("ask_")):
        raise UserError("Give --all or the ids of calls, not both.")
    terms = AlwaysAllow(scope or "session", datetime.now(UTC) + timedelta(days) if days else None)
    approval = ToolApproved(always=always and terms, **who.signature(by))
    for call in await _answer(Where.existing(store, agent), session, calls, approval, all=all):
        if always:
            write(f"Stored a grant for {what_always_allows(call, terms, days)}.\n")


async def deny(
    session: Subject,
    /,
    *calls: Calls,
    reason: str | None = None,
    by: By = None,
    who: Who = NOBODY,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> None:
    """Refuse a waiting call.

    Args:
        reason: What the model is told.
    """
    answer = ToolDenied(reason or ToolDenied().message, **who.signature(by))
    await _answer(Where.existing(store, agent), session, calls, answer)


async def report(
    session: SessionArgument,
    call: str,
    result: str | None = None,
    /,
    *,
    file: str | None = None,
    json: bool = False,
    failed: bool = False,
    by: By = None,
    who: Who = NOBODY,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> None:
    """Say how a call ended, when a crash left that unknown or it ran elsewhere. The tool does not run.

    Args:
        call: The id of the waiting call.
        result: What the model is given as the call's result.
        file: Read the result from this file, or from standard input for `-`.
        json: The result is JSON, not text.
        failed: The call did not succeed.
    """
    if (result is None) == (file is None):
        raise UserError("Give the result once: after the call's id, or with --file.")
    file = STDIN if result == STDIN else file
    text = read_text(file) if file else result or ""
    try:
        value = msgspec.json.decode(text) if json else text
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"The result is not JSON ({error}). For text, leave --json out.") from None
    outcome = ToolOutcome(value, failed=failed, **who.signature(by))
    await _answer(Where.existing(store, agent), session, [call], outcome)


async def cancel(
    session: SessionArgument, /, *, store: StoreOption = None, agent: StoreOfOption = None
) -> None:
    """Give up a turn that waits or crashed, so that its session takes a new prompt. No tool runs."""
    where = Where.existing(store, agent)
    await read(where, session)
    write(
        "Cancelled.\n"
        if await sessions.cancel(where.store, session)
        else "Its last turn had already ended.\n"
    )


async def _all_waiting(
    store: Store, question_id: str | None = None
) -> tuple[dict[str, list[PendingCall]], set[str]]:
    """Return the waiting calls by session, latest first, and the ids of the sessions with no agent.

    A call that a crash left running counts as waiting.
    """
    if not isinstance(store, ListStore):
        unfinished = [*await store.sessions(status="suspended"), *await store.sessions(status="open")]
        # A top-level session also lists its children's questions.
        outermost = (info.id for info in unfinished if info.parent_id is None)
        calls = {id: list(await sessions.pending(store, id)) for id in outermost}
        return calls, {info.id for info in unfinished if info.standalone}
    waiting: dict[str, list[PendingCall]] = {}
    listed = []
    async for row in every_row(store.list_waiting, Filter(question_id=question_id)):
        if row.call:
            waiting.setdefault(row.session.id, []).append(row.call)
            listed.append(row.session)
        else:
            say(f"Call {exact(row.question_id)} of session {exact(row.session.id)} is left out. {row.damage}")
    async for crashed in every_row(store.list_sessions, Filter(attention="crashed")):
        try:
            waiting[crashed.id] = list(await sessions.pending(store, crashed.id))
            listed.append(crashed)
        except (StoreError, UserError) as error:
            say(str(error))
    return dict(reversed(waiting.items())), {info.id for info in listed if info.standalone}


async def _answer(
    where: Where, session: str, ids: Sequence[str], answer: Answer, *, all: bool = False
) -> list[PendingCall]:
    """Record the answer, print what it did, and return the calls that it settled."""
    if session.startswith("ask_"):
        session, ids = await _with_its_session(where, session, ids)
    await read(where, session)
    before = await sessions.pending(where.store, session, principal=answer.principal)
    ids = ids or _unnamed(where, session, before, answer, all=all)
    named = [call for call in before if call.id in ids or call.tool_call_id in ids]
    if isinstance(answer, ToolApproved) and answer.always:
        for call in named:
            if obstacle := why_not_always(call):
                raise UserError(f"No grant covers a call that {obstacle}. Approve it without --always.")
    left = await sessions.answer(where.store, session, dict.fromkeys(ids, answer))
    write("".join(_effects_of(answer, named, left)) or "It already had that answer.\n")
    if (state := await read(where, session)).ended is None:
        say(way_on(where, session, left, standalone=is_standalone(state)))
    return [call for call in named if not any(call.id == each.id for each in left)]


async def _with_its_session(where: Where, call_id: str, more: Sequence[str]) -> tuple[str, Sequence[str]]:
    waiting, _ = await _all_waiting(where.store, call_id)
    for session, calls in waiting.items():
        if any(call.id == call_id for call in calls):
            return session, [call_id, *more]
    if await where.store.entries(call_id):  # the argument looked like a call's id, but is a session's
        return call_id, more
    raise UserError(
        f"No call {exact(call_id)} is waiting. It may have its answer: see {where.command('pending')}"
    )


def _unnamed(
    where: Where, session: str, waiting: DeferredToolRequests, answer: Answer, *, all: bool
) -> list[str]:
    """Choose the calls to answer when none is named. A repeat is approved only by its id."""
    calls, see = waiting.approvals, f"See: {where.command('pending', session)}"
    if not calls or (len(calls) > 1 and not all):
        problem = "Name the call to answer" if waiting else "Nothing in this session is waiting"
        raise UserError(f"{problem}. {see}")
    if ids := [call.id for call in calls if not (call.repeats and isinstance(answer, ToolApproved))]:
        return ids
    raise UserError(f"Approving would repeat an earlier attempt, so name the call by its id. {see}")


def _effects_of(answer: Answer, named: Sequence[PendingCall], left: Sequence[PendingCall]) -> Iterator[str]:
    verb = {ToolApproved: "Approved", ToolDenied: "Denied", ToolOutcome: "Reported"}[type(answer)]
    still_waiting = {call.id: call for call in left}
    for call in named:
        shown = f"{exact(call.tool_name)} {brief(literal(call.args))}"
        if call.id not in still_waiting:
            yield f"{verb} {shown}\n"
            if call.repeats and isinstance(answer, ToolApproved):
                yield f"That repeats {exact(repeated(call))}\n"
        elif still_waiting[call.id].votes != call.votes:
            yield f"Voted for {shown}, which needs more people to approve it\n"
