"""Reading and answering stored sessions without their agent, as an inbox or an operator does."""

from __future__ import annotations

from turnbuckle.exceptions import SessionBusyError, UserError
from turnbuckle.host._answers import match_answers
from turnbuckle.host._family import attempted, read_children
from turnbuckle.host._recovery import doubts
from turnbuckle.host._session import Session
from turnbuckle.policy import Policy
from turnbuckle.turn.journal import Receipted, Store
from turnbuckle.turn.pending import Answers, DeferredToolRequests
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.session import SessionState

__all__ = ["SessionState", "answer", "cancel", "pending", "read", "receipts"]


async def read(store: Store, session_id: str) -> SessionState:
    """The session as it stands. Raises `UserError` if there is none."""
    if entries := await store.entries(session_id):
        return SessionState(entries)
    raise _unknown(session_id)


async def pending(store: Store, session_id: str) -> DeferredToolRequests:
    """What the session waits on, including calls that a dead process left running."""
    state = await read(store, session_id)
    if not doubts(state, await read_children(store, session_id, state)):
        return state.pending
    try:
        return await answer(store, session_id, {})
    except SessionBusyError:  # its writer lives, so those calls are simply still running
        return state.pending


async def answer(store: Store, session_id: str, answers: Answers) -> DeferredToolRequests:
    """Record answers for a later `Agent.resume`, and return what is still unanswered. No tool runs."""
    session = await Session.open(store, session_id)
    try:
        if session.state.turn is None:
            raise _unknown(session_id)
        await session.find_children()
        if asked := doubts(session.state, session.children):
            await session.commit(*asked)
        if answered := match_answers(session.state, answers):
            await session.commit(*answered)
        return session.state.pending
    finally:
        await session.close()


async def cancel(store: Store, session_id: str, *, receipt_key: bytes | None = None) -> bool:
    """End a turn that waits or has crashed, and say whether there was one. No tool runs.

    A call that was left running gets an `unknown` receipt, so pass the agent's `Policy.receipt_key`
    unless that is `TURNBUCKLE_RECEIPT_KEY`.
    Raises `SessionBusyError` if the turn is running.
    """
    key = Policy(receipt_key=receipt_key).receipt_key
    session = await Session.open(store, session_id, receipt_key=key)
    try:
        state = session.state
        if state.turn is None:
            raise _unknown(session_id)
        await session.find_children()
        if state.ended:
            await session.give_up(session.children)  # in case its writer died before it had ended them
            return False
        if state.last_receipt and state.last_receipt.keyed and not key:
            raise UserError(
                f"The receipts of session {session_id!r} are keyed, and one without the key would break "
                "their chain. Set TURNBUCKLE_RECEIPT_KEY, or pass receipt_key=."
            )
        # As after a crash, nobody was told what the turn did, so an identical call must ask.
        await session.end("cancelled", in_doubt=tuple(attempted(state, session.children)))
        return True
    finally:
        await session.close()


async def receipts(store: Store, session_id: str) -> list[Receipt]:
    """The session's whole chain, oldest first."""
    return [entry.receipt for entry in await store.entries(session_id) if isinstance(entry, Receipted)]


def _unknown(session_id: str) -> UserError:
    return UserError(f"There is no session {session_id!r} in this store.")
