"""The child sessions that a turn's handoffs run in. Their ids are derived, so a crash cannot lose one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256

from msgspec.structs import replace

from turnbuckle.messages import ToolResultPart, ToolReturnPart
from turnbuckle.turn.journal import Store, TurnStarted
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.session import SessionState


def child_id(turn: TurnStarted, tool_call_id: str) -> str:
    return _prefix(turn) + _short(tool_call_id)


async def read_children(store: Store, session_id: str, state: SessionState) -> dict[str, SessionState]:
    """The sessions that the latest turn handed off to, at any depth."""
    found: dict[str, SessionState] = {}
    if state.turn:
        prefix = _prefix(state.turn)
        for info in await store.sessions(parent_id=session_id):
            if info.id.startswith(prefix):
                child = found[info.id] = SessionState(await store.entries(info.id))
                found |= await read_children(store, info.id, child)
    return found


def started_by(state: SessionState, children: Mapping[str, SessionState], tool_call_id: str) -> Iterator[str]:
    """The sessions that a call, or any call inside it, handed off to, at any depth."""
    for call_id in state.calls:
        inside = call_id == tool_call_id or call_id.startswith(f"{tool_call_id}/")
        if inside and state.turn and (id := child_id(state.turn, call_id)) in children:
            yield from _with_descendants(id, children)


def _with_descendants(id: str, children: Mapping[str, SessionState]) -> Iterator[str]:
    yield id
    if turn := children[id].turn:
        prefix = _prefix(turn)
        for other in children:
            if other.startswith(prefix):
                yield from _with_descendants(other, children)


def lifted(child: SessionState, questions: Iterable[PendingCall]) -> tuple[PendingCall, ...]:
    """A child's questions as its caller asks them."""
    name = (child.turn and child.turn.agent) or "agent"
    return tuple(replace(question, path=(name, *question.path)) for question in questions)


def unreported(child: SessionState) -> set[str]:
    """Digests of what a child may have done without its caller ever being told."""
    gave_up = child.ended is not None and child.ended.status != "completed"
    return child.in_doubt.union(child.attempted) if gave_up else child.in_doubt


def unheard(
    state: SessionState, children: Mapping[str, SessionState], result: ToolResultPart
) -> tuple[str, ...]:
    """Digests of what a call's child did, unless `result` brings its answer back."""
    child = children.get(child_id(state.turn, result.tool_call_id)) if children and state.turn else None
    if child is None or (child.ended and type(result) is ToolReturnPart and result.outcome == "success"):
        return ()
    return tuple(attempted(child, children))


def attempted(state: SessionState, children: Mapping[str, SessionState]) -> Iterator[str]:
    """Digests of the calls with effects in a session's latest turn and the handoffs under it."""
    yield from state.attempted
    for id, child in children.items():
        if state.turn and id.startswith(_prefix(state.turn)):
            yield from attempted(child, children)


def _prefix(turn: TurnStarted) -> str:
    return f"handoff_{_short(f'{turn.turn_id} {turn.started_at.timestamp()}')}_"


def _short(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
