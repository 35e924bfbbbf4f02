"""A copy of a waiting session, in which the agent can talk but nothing can be done or stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from turnbuckle.exceptions import UserError
from turnbuckle.host._queue import Letter
from turnbuckle.host._session import Session, open_calls
from turnbuckle.messages import MessageList, ModelRequest, ToolCallPart, ToolResultPart, ToolReturnPart
from turnbuckle.store._queue import QueuedMessage
from turnbuckle.turn.journal import Entry, Intent, MessageAdded, Store
from turnbuckle.turn.people import Principal
from turnbuckle.turn.session import SessionState

INSTRUCTIONS = (
    "One of your tool calls is still waiting, as its result says, and the user has written in the meantime. "
    "Answer briefly, in words. You have no tools until the wait is over. Never say that a waiting call has "
    "been done, approved, changed or cancelled: nothing that is written here can do that. You will see this "
    "exchange again when the wait is over."
)

_WAITS = {
    "approval": "{} has not run. It is waiting for a person to approve it.",
    "outcome_unknown": "{} may or may not have taken effect. It is waiting for a person to find out.",
    "external": "{} is waiting for its result to come from elsewhere.",
    "handoff": "{} is waiting for a person to bring its reply.",
}
_RUNNING = "This call has begun, and has no result yet."
_BEHIND = "This call has not run. It is waiting for an earlier one."


class _Scratch:
    """A journal that keeps nothing."""

    def __init__(self, state: SessionState) -> None:
        self.state = state

    async def append(self, entries: Sequence[Entry], spend: Sequence[Any] = ()) -> None:
        if any(isinstance(entry, Intent) for entry in entries):  # It would run with no record.
            raise UserError("No tool may run in a reply to a message that came while a call waits.")
        for entry in entries:
            self.state.apply(entry)

    async def close(self, *, discard: bool = False) -> None:
        pass


class Aside(Session):
    """A scratch session whose transcript shows the open calls as waiting, and then what was said since.

    It holds no lease, so a customer who keeps talking never locks an approver out.
    """

    requester: Principal | None = None

    @classmethod
    def beside(cls, store: Store, session_id: str, real: SessionState, letters: Sequence[Letter]) -> Aside:
        state = SessionState()
        # Copy the messages. If a reply grew the shared log, the turn's next step would have to copy it
        # instead.
        state.messages, state.labels = MessageList(list(real.messages)), real.labels
        state.values, state.builtin_values = dict(real.values), dict(real.builtin_values)
        state.apply(MessageAdded(ModelRequest([_so_far(call, real) for call in open_calls(real)])))
        for message in (message for letter in letters for message in letter.exchange):
            state.apply(MessageAdded(message))
        aside = cls(store, session_id, _Scratch(state), None, None, named=True)
        aside.requester = real.turn.principal if real.turn else None
        return aside

    async def send_unsent(self) -> None:
        self.unsent.clear()

    async def queued(self, *, as_of_last_commit: bool = False) -> list[QueuedMessage]:
        return []


def _so_far(part: ToolCallPart, state: SessionState) -> ToolResultPart:
    call = state.calls.get(part.tool_call_id)
    if call and call.result:
        result: ToolResultPart = call.result
        return result
    questions = [each for each in (call.live_questions if call else ()) if each.id not in state.answers]
    text = " ".join(_WAITS[question.kind].format(question.tool_name) for question in questions)
    text = text or (_RUNNING if call and call.intents else _BEHIND)
    return ToolReturnPart(part.tool_name, text, part.tool_call_id)
