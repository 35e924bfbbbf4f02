"""Reading and answering stored sessions without their agent, as an inbox or an operator does."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from turnbuckle._text import new_id
from turnbuckle.exceptions import SessionBusyError, TurnbuckleWarning, UserError
from turnbuckle.gate._answers import record_answers
from turnbuckle.gate._delegation import read_children
from turnbuckle.gate._ledger import Ledger
from turnbuckle.gate._recovery import closing_entries, never_run, recovery_questions
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.gate._standalone import StandaloneLedger
from turnbuckle.host._session import Session
from turnbuckle.messages import UserContent
from turnbuckle.policy import Policy
from turnbuckle.store._lists import Filter, ListStore
from turnbuckle.turn.envelope import Envelope, Priority
from turnbuckle.turn.journal import Receipted, Store, TurnEnded
from turnbuckle.turn.pending import Answers, DeferredToolRequests
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.session import SessionState

__all__ = ["SessionState", "answer", "cancel", "enqueue", "pending", "read", "receipts"]


async def read(store: Store, session_id: str, *, principal: Principal | None = None) -> SessionState:
    """Return the session's state.

    Raises `UserError` if it does not exist or is not in `principal`'s tenant.
    """
    if entries := await store.entries(session_id):
        check_tenant(state := SessionState(entries), principal)
        return state
    raise _unknown(session_id)


async def pending(
    store: Store, session_id: str, *, principal: Principal | None = None
) -> DeferredToolRequests:
    """Return the session's waiting calls, including calls that a crashed process left running."""
    state = await read(store, session_id, principal=principal)
    if not any(call.phase == "running" for call in state.calls.values()):
        return state.pending
    if not (
        _is_standalone(state) or recovery_questions(state, await read_children(store, session_id, state))
    ):
        return state.pending
    if isinstance(store, ListStore):  # Taking the lease just to look could make a real writer fail as busy.
        listed = await store.list_sessions(Filter(session_id=session_id))
        if any("crashed" not in each.attention and not each.damage for each in listed.items):
            return state.pending
    try:
        return await answer(store, session_id, {})
    except SessionBusyError:  # the writer is alive, so those calls are still running
        return state.pending


async def answer(store: Store, session_id: str, answers: Answers) -> DeferredToolRequests:
    """Record answers, and return what is still unanswered. No tool runs.

    An agent acts on them when it is resumed, and a `Gate` when the call is made again.
    """
    from turnbuckle.host._answers import take_answers  # It loads tools and hooks, which a reader never needs.

    async with _held(store, session_id) as ledger:
        if isinstance(ledger, StandaloneLedger):
            await ledger.recover(with_receipts=False)
        else:
            await ledger.find_children()
            if asked := recovery_questions(ledger.state, ledger.children):
                await ledger.commit(*asked)
        await record_answers(ledger, take_answers(ledger.state, answers))
        return ledger.state.pending


async def enqueue(
    store: Store,
    session_id: str,
    prompt: str | Sequence[UserContent],
    *,
    principal: Principal | None = None,
    priority: Priority = "asap",
) -> str:
    """Store a message for the session's turn to read at its next step, and return the message's id.

    With "when_idle", the message is read when the turn would otherwise end. If no turn reads the message, it
    is placed before the session's next prompt. It goes through the input guardrails when it is read, and
    never counts as an approval.
    """
    from turnbuckle.host._queue import addressed, check_sender, queue_of  # It loads the model client.

    envelope = Envelope(new_id("message"), priority=priority)
    message, state = addressed(prompt, envelope), await read(store, session_id)
    check_sender(state, principal)
    await queue_of(store).enqueue(session_id, message, principal=principal)
    return envelope.id


async def cancel(
    store: Store, session_id: str, *, receipt_key: bytes | None = None, principal: Principal | None = None
) -> bool:
    """End a turn that waits or has crashed, and say whether there was one. No tool runs.

    Each call that was waiting or left running gets a receipt, so pass the agent's `Policy.receipt_key`
    unless that is `TURNBUCKLE_RECEIPT_KEY`.
    Raises `SessionBusyError` if the turn is running.
    """
    async with _held(store, session_id, Policy(receipt_key=receipt_key).receipt_key) as ledger:
        state = ledger.state
        check_tenant(state, principal)
        await ledger.find_children()
        if state.ended:
            if isinstance(ledger, Session):  # in case its writer died before it had ended them
                await ledger.cancel_children(ledger.children)
            return False
        _check_key(ledger)
        if isinstance(ledger, Session):
            await ledger.end("cancelled")
        else:
            await ledger.commit(*closing_entries(ledger, "cancelled"), TurnEnded("cancelled"))
        return True


def _check_key(ledger: Ledger) -> None:
    advice = "Set TURNBUCKLE_RECEIPT_KEY, or pass receipt_key=."
    if ledger.lacks_key:
        raise UserError(
            f"The receipts of session {ledger.id!r} are keyed, and one without the key would break "
            f"their chain. {advice}"
        )
    if ledger.turn.keyed and not ledger.has_key and any(map(never_run, ledger.state.calls.values())):
        message = (
            f"The waiting calls of session {ledger.id!r} get no receipt, since its agent keys them. {advice}"
        )
        warnings.warn(message, TurnbuckleWarning, stacklevel=3)


@asynccontextmanager
async def _held(store: Store, session_id: str, key: bytes | None = None) -> AsyncIterator[Ledger]:
    """Open the session for writing. A stand-alone session is held only briefly, so wait if it is busy."""
    try:
        session = await Session.open(store, session_id, receipt_key=key)
    except SessionBusyError:
        if not _is_standalone(SessionState((await store.entries(session_id))[:1])):
            raise
    else:
        try:
            if session.state.turn is None:
                raise _unknown(session_id)
            if not _is_standalone(session.state):
                yield session
                return
        finally:
            await session.close()
    async with StandaloneLedger.held(store, session_id, key) as ledger:
        yield ledger


def _is_standalone(state: SessionState) -> bool:
    return state.turn is not None and state.turn.standalone


async def receipts(store: Store, session_id: str, *, principal: Principal | None = None) -> list[Receipt]:
    """Return all the session's receipts, oldest first."""
    entries = await store.entries(session_id)
    if principal is not None:
        check_tenant(SessionState(entries), principal)
    return [entry.receipt for entry in entries if isinstance(entry, Receipted)]


def _unknown(session_id: str) -> UserError:
    return UserError(f"There is no session {session_id!r} in this store.")
