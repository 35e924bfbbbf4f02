"""Whether an attempt may run: the policy's verdict, weighed against its approvals and what has already run.

Nothing here writes or waits. The gate acts on the decision.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from turnbuckle._record import Record
from turnbuckle._text import canonical_json
from turnbuckle.host._authority import Authority
from turnbuckle.host._kit import Slot
from turnbuckle.host._session import Session, Writable, now
from turnbuckle.messages import ToolCallPart
from turnbuckle.policy import Action, Decision
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import PendingCall, ToolApproved, ToolOutcome
from turnbuckle.turn.run_context import RunContext
from turnbuckle.turn.session import CallState

_FRESH = CallState()
_IN_DOUBT = "An identical call in this session was interrupted, and may already have taken effect."
_HOST_TOOL = Decision(
    verdict="allow", reason="It is one of the host's own tools.", allowed_by="host", spend=()
)


class Stopped(BaseException):
    """The call is denied, with a `denial` for the model, or else it waits."""

    def __init__(self, denial: str | None = None) -> None:
        self.denial = denial


class Call:
    """One call on its way through the hooks and the gate."""

    def __init__(
        self, part: ToolCallPart, slot: Slot, ctx: RunContext[Any], history: CallState | None
    ) -> None:
        self.part = part
        self.slot = slot
        self.ctx = ctx
        self.earlier = len(history.intents) if history else 0
        """How many attempts it had made before it last waited or crashed."""
        self.earlier_args = history.latest_args if history else None
        self.reported: ToolOutcome | None = None
        self.approval_digest: tuple[str, str] | None = None
        """A question's id, and the digest of the arguments that its approver put in the call's place."""
        self.stopped: Stopped | None = None
        self.deciding = asyncio.Lock()
        self.unrecorded: list[Writable] = []
        """Entries that wait to be committed with the result, since no hook can change it."""


class Facts(Record, frozen=True):
    """An attempt's arguments, as they are decided on and recorded."""

    args: dict[str, Any]
    digest: str
    targets: tuple[str, ...]


def digest_of(tool_name: str, args: Mapping[str, Any]) -> str:
    return sha256(canonical_json([tool_name, args])).hexdigest()


def decide(
    call: Call, facts: Facts, session: Session, authority: Authority, spent: set[str]
) -> tuple[Decision, str | None]:
    """The decision, and the id of the question whose approval the attempt would use up."""
    tool, history = call.slot.tool, history_of(call, session)
    decision = _by_policy(call, facts, authority, spent)
    if decision.verdict == "deny" or (history is _FRESH and not session.in_doubt):
        return decision, None
    for question in history.asked:
        answer = session.state.answers.get(question.id)
        if isinstance(answer, ToolApproved) and _covers(question, answer, call, history, facts):
            by = f"approval:{answer.by or 'unnamed'}"
            return Decision("allow", "It was approved.", by, decision.spend), question.id
    same = [intent for intent in history.intents if _is_about(intent, call, facts)]
    if same and tool.idempotent and same[-1].idempotent and _cut_short(call, history, same[-1]):
        reason = "It was allowed before it was cut short, and is idempotent."
        return Decision("allow", reason, same[-1].allowed_by), None
    if tool.effects and facts.digest in session.in_doubt:
        return Decision("ask", _IN_DOUBT), None
    doubt = _doubt(call, history, facts)
    return Decision("ask", doubt) if doubt else decision, None


def caution(call: Call, facts: Facts, session: Session) -> str:
    """An approval outranks every doubt, so whoever a tool or hook asks for one must hear of them."""
    if history_of(call, session).ran:
        return "This call already ran, and approving runs it again."
    return _IN_DOUBT if call.slot.tool.effects and facts.digest in session.in_doubt else ""


def history_of(call: Call, session: Session) -> CallState:
    return session.state.calls.get(call.part.tool_call_id, _FRESH)


def _by_policy(call: Call, facts: Facts, authority: Authority, spent: set[str]) -> Decision:
    tool = call.slot.tool
    asks = tool.requires_approval or call.slot.definition.kind == "unapproved"
    if tool.brings_grant and not tool.effects and not asks:
        return _HOST_TOOL
    action = Action(
        tool_name=tool.name,
        effects=tool.effects,
        targets=facts.targets,
        requires_approval=asks,
        brings_grant=tool.brings_grant,
        session_ids=authority.session_ids,
    )
    return authority.decide(action, spent)


def _covers(
    question: PendingCall, answer: ToolApproved, call: Call, history: CallState, facts: Facts
) -> bool:
    """Whether the approval is for this very attempt, unused and still good."""
    used = any(intent.approval == question.id for intent in history.intents)
    if used or question.path or question.expired or (answer.expires_at and answer.expires_at <= now()):
        return False
    if answer.override_args is None:
        return _is_about(question, call, facts)
    return call.approval_digest == (question.id, facts.digest) and question.effects == call.slot.tool.effects


def _doubt(call: Call, history: CallState, facts: Facts) -> str | None:
    """Why the call's own past makes it ask whatever the policy says, if it does."""
    before = [intent.digest for intent in history.ran if intent.attempt <= call.earlier]
    if facts.digest in before:
        return "This call already ran with these arguments before the turn had to wait."
    if before and call.slot.tool.effects and len(history.intents) == call.earlier:
        return "This call already ran with other arguments, and may have taken effect."
    if asked := [question for question in history.asked if not question.path]:
        if any(_is_about(question, call, facts) for question in asked):
            return "An approval is good for one attempt, and this one is used or has expired."
        return "The arguments have changed since they were approved, or what they act on has."
    return None


def _is_about(record: Intent | PendingCall, call: Call, facts: Facts) -> bool:
    """The same arguments may act on something else by now, or the tool may have been changed."""
    return (record.digest, record.targets, record.effects) == (
        facts.digest,
        facts.targets,
        call.slot.tool.effects,
    )


def _cut_short(call: Call, history: CallState, intent: Intent) -> bool:
    """Whether an attempt was left without a result by a crash, a timeout or a handoff that had to wait."""
    if history.outcomes.get(intent.attempt) == "deferred":
        return any(question.path for question in history.questions)
    return history.was_unknown(intent) or intent.attempt <= call.earlier
