"""The commands that show and answer waiting calls. None of them runs a tool: `resume` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import msgspec
from cyclopts import Parameter

from turnbuckle import sessions
from turnbuckle._text import to_plain
from turnbuckle.cli._options import JsonOption, SessionArgument, StoreOfOption, StoreOption, Where, read_text
from turnbuckle.cli._questions import user, way_on
from turnbuckle.cli._sessions import read
from turnbuckle.cli._terminal import STDIN, brief, exact, literal, say, write, write_json
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store import Filter, ListStore, Store
from turnbuckle.store._lists import every_row
from turnbuckle.turn.pending import Answer, PendingCall, ToolApproved, ToolDenied, ToolOutcome

Subject = Annotated[str, Parameter(help="The session's id, or the id of a waiting call.")]
Calls = Annotated[str, Parameter(help="Ids of waiting calls. Not needed if only one waits for approval.")]
By = Annotated[str | None, Parameter(help="Who answers, for the receipt. By default your user name.")]


async def pending(
    session: str | None = None,
    /,
    *,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """List the calls that wait for an answer, with the commands that answer them.

    Args:
        session: Only this session's.
    """
    where = Where.existing(store, agent)
    if session is None:
        waiting = await _all_waiting(where.store)
    else:
        await read(where, session)
        waiting = {session: list(await sessions.pending(where.store, session))}
    if json:
        write_json([{"session_id": id, **to_plain(call)} for id, calls in waiting.items() for call in calls])
    elif blocks := [f"Session {exact(id)}\n\n{way_on(where, id, c)}\n" for id, c in waiting.items() if c]:
        write("\n".join(blocks))
    else:
        say("Nothing is waiting for an answer.")


async def approve(
    session: Subject, /, *calls: Calls, by: By = None, store: StoreOption = None, agent: StoreOfOption = None
) -> None:
    """Let a waiting call run once, with the arguments that it showed. It runs at `resume`."""
    await _answer(Where.existing(store, agent), session, calls, ToolApproved(by=by or user()))


async def deny(
    session: Subject,
    /,
    *calls: Calls,
    reason: str | None = None,
    by: By = None,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> None:
    """Refuse a waiting call.

    Args:
        reason: What the model is told.
    """
    answer = ToolDenied(reason or ToolDenied().message, by or user())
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
    await _answer(Where.existing(store, agent), session, [call], ToolOutcome(value, by or user(), failed))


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


async def _all_waiting(store: Store, question_id: str | None = None) -> dict[str, list[PendingCall]]:
    """By session, the latest first. A call that a crash left running waits too."""
    if not isinstance(store, ListStore):
        unfinished = [*await store.sessions(status="suspended"), *await store.sessions(status="open")]
        outermost = (info.id for info in unfinished if info.parent_id is None)  # they repeat their children's
        return {id: list(await sessions.pending(store, id)) for id in outermost}
    waiting: dict[str, list[PendingCall]] = {}
    async for row in every_row(store.list_waiting, Filter(question_id=question_id)):
        if row.call:
            waiting.setdefault(row.session.id, []).append(row.call)
        else:
            say(f"Call {exact(row.question_id)} of session {exact(row.session.id)} is left out. {row.damage}")
    async for crashed in every_row(store.list_sessions, Filter(attention="crashed")):
        try:
            waiting[crashed.id] = list(await sessions.pending(store, crashed.id))
        except (StoreError, UserError) as error:
            say(str(error))
    return dict(reversed(waiting.items()))


async def _answer(where: Where, session: str, ids: Sequence[str], answer: Answer) -> None:
    if session.startswith("ask_"):
        for owner, calls in (await _all_waiting(where.store, session)).items():
            if any(call.id == session for call in calls):
                session, ids = owner, [session, *ids]
        if session.startswith("ask_") and not await where.store.entries(session):
            raise UserError(
                f"No call {exact(session)} is waiting. It may have its answer: see {where.command('pending')}"
            )
    await read(where, session)
    before = await sessions.pending(where.store, session)
    if not ids:
        if len(before.approvals) != 1:
            problem = "Name the call to answer" if before else "Nothing in this session is waiting"
            raise UserError(f"{problem}. See: {where.command('pending', session)}")
        ids = [before.approvals[0].id]
    left = await sessions.answer(where.store, session, dict.fromkeys(ids, answer))
    verb = {ToolApproved: "Approved", ToolDenied: "Denied", ToolOutcome: "Reported"}[type(answer)]
    lines = [f"{verb} {exact(c.tool_name)} {brief(literal(c.args))}\n" for c in before if c not in left]
    write("".join(lines) or "It already had that answer.\n")
    if (await read(where, session)).ended is None:
        say(way_on(where, session, left))
