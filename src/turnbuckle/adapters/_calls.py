"""What the adapters share: finding the session of a call, and waiting for its answer."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.gate._foreign import ForeignTool
from turnbuckle.gate._guard import GuardedSession, Guards
from turnbuckle.gate._request import Admission, Waiting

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
    """Return the JSON that a paused run shows its caller."""
    return {"session_id": session.id, "question": to_plain(waiting.questions[0])}


async def admit_when_answered(
    session: GuardedSession,
    tool: ForeignTool,
    args: Mapping[str, Any],
    *,
    wait: float,
    report_within: float | None = None,
) -> Admission:
    """Admit a call, for a caller that cannot pause. A call that asks gets `wait` seconds to be answered."""
    deadline = time.monotonic() + wait
    while True:
        admission = await session.admit(tool, args, report_within=report_within)
        left = deadline - time.monotonic()
        if not (
            isinstance(admission, Waiting)
            and left > 0
            and await session.wait(admission.questions[0].id, left)
        ):
            return admission
