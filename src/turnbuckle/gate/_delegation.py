"""The child sessions that a turn's delegations run in. Their ids are derived, so a crash cannot lose one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Literal

from msgspec.structs import replace

from turnbuckle.exceptions import Signal
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._state import LedgerState
from turnbuckle.turn.journal import Store, TurnStarted
from turnbuckle.turn.pending import EarlierAttempt, PendingCall
from turnbuckle.turn.session import SessionState

Children = Mapping[str, LedgerState]
"""The sessions that a turn has delegated to, at any depth, by id."""


class ChildWaiting(Signal):
    """Raised by an idempotent tool that runs another turn, to make that turn's questions this call's.

    `error` says why that turn could not act on its answers. The caller raises it once the call waits again.
    """

    def __init__(self, questions: tuple[PendingCall, ...], error: Exception | None = None) -> None:
        self.questions = questions
        self.error = error


def child_id(turn: TurnStarted, tool_call_id: str) -> str:
    return _prefix(turn) + _short(tool_call_id)


async def read_children(store: Store, session_id: str, state: LedgerState) -> dict[str, SessionState]:
    """The sessions that the latest turn delegated to, at any depth."""
    found: dict[str, SessionState] = {}
    if state.turn and not state.turn.standalone:
        prefix = _prefix(state.turn)
        for info in await store.sessions(parent_id=session_id):
            if info.id.startswith(prefix):
                child = found[info.id] = SessionState(await store.entries(info.id))
                found |= await read_children(store, info.id, child)
    return found


def started_by(state: LedgerState, children: Children, tool_call_id: str) -> Iterator[str]:
    """The sessions that a call, or any call inside it, delegated to, at any depth."""
    for call_id in state.calls:
        inside = call_id == tool_call_id or call_id.startswith(f"{tool_call_id}/")
        if inside and state.turn and (id := child_id(state.turn, call_id)) in children:
            yield from _with_descendants(id, children)


def _with_descendants(id: str, children: Children) -> Iterator[str]:
    yield id
    if turn := children[id].turn:
        prefix = _prefix(turn)
        for other in children:
            if other.startswith(prefix):
                yield from _with_descendants(other, children)


def as_parent_questions(child: LedgerState, questions: Iterable[PendingCall]) -> tuple[PendingCall, ...]:
    """Return a child's questions with the child's name added to their `path`, for its caller to ask."""
    name = (child.turn and child.turn.agent) or "agent"
    return tuple(replace(question, path=(name, *question.path)) for question in questions)


def attempts_in(
    session_id: str, state: LedgerState, fate: str, kind: Literal["in_doubt", "finished"] = "in_doubt"
) -> Iterator[EarlierAttempt]:
    """Yield a doubt for each attempt of a session's latest turn that is not in doubt already."""
    for intent in state.attempted.values():
        attempt = doubt.earlier_attempt(state.turn.turn_id if state.turn else "", intent, fate, kind)
        if attempt.id not in state.doubts:
            yield replace(doubt.doubted_again(attempt), session_id=session_id)


def doubts_of(child_id: str, child: LedgerState, *, delivered: bool) -> Iterator[EarlierAttempt]:
    """Yield a child's doubts. If its answer was not delivered, every attempt that it made is in doubt too."""
    yield from (replace(each, session_id=each.session_id or child_id) for each in child.doubts.values())
    if not delivered:
        yield from attempts_in(child_id, child, doubt.NOT_DELIVERED)


def shared_doubts(state: LedgerState, children: Children) -> dict[str, EarlierAttempt]:
    """The doubts of a session and its children. A repeat in any of them settles a doubt for all."""
    found = dict(state.doubts)
    for id, child in children.items():
        gave_up = child.ended is not None and child.ended.status != "completed"
        found |= {attempt.id: attempt for attempt in doubts_of(id, child, delivered=not gave_up)}
    settled = [each.settled for each in (state, *children.values()) if each.settled]
    return {id: attempt for id, attempt in found.items() if not any(id in ids for ids in settled)}


def _prefix(turn: TurnStarted) -> str:
    return f"handoff_{_short(f'{turn.turn_id} {turn.started_at.timestamp()}')}_"


def _short(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
