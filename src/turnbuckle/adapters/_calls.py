"""What the adapters share: finding a call's session, and recording how its tool ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.gate._guard import GuardedSession, Guards
from turnbuckle.gate._request import Waiting

SessionChoice: TypeAlias = str | Callable[[Any], str | GuardedSession] | None
"""A session's id, or a function from the framework's context to an id or to `gate.session(...)`."""


def check_gate(gate: object) -> Guards:
    if not isinstance(gate, Guards):
        raise UserError(f"Pass Gate(policy, store=...) or Gate.connect(...), not {type(gate).__name__}.")
    return gate


def session_for(gate: Guards, choice: SessionChoice, context: Any, default: object = None) -> GuardedSession:
    chosen = choice(context) if callable(choice) else choice or default
    if chosen is None:
        raise UserError("The gate needs a session for this call. Give the run a thread id, or pass session=.")
    return chosen if isinstance(chosen, GuardedSession) else gate.session(str(chosen))


def describe_wait(session: GuardedSession, waiting: Waiting) -> dict[str, Any]:
    """What a paused run shows its caller, as JSON."""
    return {"session_id": session.id, "question": to_plain(waiting.questions[0])}
