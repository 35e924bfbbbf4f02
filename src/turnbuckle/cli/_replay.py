"""Decides stored calls again under another policy, oldest first, recounting budgets and grant uses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec.structs import replace

from turnbuckle import messages
from turnbuckle._record import Record
from turnbuckle.cli._rulings import Rules, foreign_action, rule
from turnbuckle.gate._decide import Ruling
from turnbuckle.policy import Action, Receipt
from turnbuckle.policy._budget import _EXACT
from turnbuckle.policy._decide import ALWAYS_ASKS
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Intent, Store, TurnStarted
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.shared import Account

Verdict = Literal["allow", "ask", "deny"]

_BY_THE_RULES = ("No grant allows ", "The tool declares no effects")
"""How a policy's reasons for asking begin. The journal records who asked only through this wording."""
_REPEATED = "It repeated an earlier attempt."


class Replayed(Record, frozen=True, kw_only=True, omit_defaults=False):
    session_id: str
    tool_call_id: str
    time: datetime
    tool_name: str
    targets: tuple[str, ...]
    was: Verdict
    would_be: Verdict
    reason: str
    changed: bool
    """Also true when it would still ask, but other people must approve."""


@dataclass
class _Past:
    """Everything that a journal records about one call."""

    id: str
    session_ids: tuple[str, ...]
    turn: TurnStarted
    labels: tuple[str, ...]
    sent: dict[str, Any] = field(default_factory=dict)
    intent: Intent | None = None
    question: PendingCall | None = None
    receipt: Receipt | None = None
    moved: bool = False

    @property
    def time(self) -> datetime:
        if self.receipt:
            return self.receipt.created_at
        return (self.question and self.question.asked_at) or self.turn.started_at

    @property
    def ran(self) -> bool:
        return bool(self.intent or (self.receipt and self.receipt.allowed_by))

    @property
    def verdict(self) -> Verdict:
        return "ask" if self.question else "allow" if self.ran else "deny"

    @property
    def repeats(self) -> bool:
        return bool(self.question and self.question.repeats)

    def action(self) -> Action:
        record = self.intent or self.question or self.receipt
        assert record is not None
        question = self.question
        reason = question.reason if question else ""
        by_the_rules = ALWAYS_ASKS not in reason and any(words in reason for words in _BY_THE_RULES)
        return Action(
            tool_name=record.tool_name,
            effects=record.effects,
            targets=record.targets,
            # For a call that never ran, the receipt has the defaults, but only the transcript is unredacted.
            args=record.args | self.sent if record is self.receipt else record.args,
            requires_approval=bool(
                question and (question.repeats or not (by_the_rules or question.over_budget))
            ),
            brings_grant=bool(self.intent and "capability" in self.intent.allowed_by.split(", ")),
        )


class _History:
    """The calls and prompts that have been read from the store's journals."""

    def __init__(self) -> None:
        self.calls: list[_Past] = []
        self.prompts: dict[str, list[tuple[datetime, str]]] = defaultdict(list)

    def read(self, session_ids: tuple[str, ...], entries: Iterable[journal.Entry]) -> None:
        turn: TurnStarted | None = None
        labels: tuple[str, ...] = ()
        sent: dict[str, messages.ToolCallPart] = {}
        calls: dict[str, _Past] = {}
        askers: dict[str, _Past] = {}

        def past(id: str) -> _Past:
            assert turn is not None
            if id not in calls:
                self.calls.append(calls.setdefault(id, _Past(id, session_ids, turn, labels)))
            return calls[id]

        for entry in entries:
            match entry:
                case TurnStarted():
                    turn, sent, calls = entry, {}, {}
                case journal.Labelled(sources):
                    labels = (*labels, *sources)
                case journal.MessageAdded(messages.ModelResponse(parts=parts)):
                    sent = {p.tool_call_id: p for p in parts if isinstance(p, messages.ToolCallPart)}
                    calls = {}  # some models use one id again in their next response
                case journal.MessageAdded(message) if turn and not sent:
                    self.prompts[session_ids[0]] += ((turn.started_at, text) for text in _prompts(message))
                case Intent():
                    past(entry.tool_call_id).intent = entry
                case journal.Asked(id, [PendingCall(kind="approval", path=()) as question]):
                    call = past(id)
                    call.question = call.question or question
                    # An approved question moves to a new call when an agent CLI's model makes it again.
                    if (earlier := askers.setdefault(question.id, call)) is not call:
                        earlier.moved, askers[question.id] = True, call
                case journal.Receipted(receipt):
                    call = past(receipt.tool_call_id)
                    call.receipt = receipt
                    if receipt.tool_call_id in sent and not (call.intent or call.question):
                        with suppress(ValueError):
                            call.sent = sent[receipt.tool_call_id].args_as_dict()
                    if not receipt.tool_call_id:  # a provider's tool that was refused has no id
                        del calls[""]


def _prompts(message: messages.ModelMessage) -> Iterator[str]:
    for part in message.parts:
        if isinstance(part, messages.UserPromptPart):
            yield from (item for item in part.items if isinstance(item, str))


async def _read_history(store: Store, agent: str | None) -> _History:
    sessions = {info.id: info for info in reversed(await store.sessions())}
    history = _History()
    for id in sessions:
        lineage = [id]
        while (parent := sessions[lineage[-1]].parent_id) in sessions:
            lineage.append(parent)
        if agent is None or sessions[lineage[-1]].agent == agent:
            history.read(tuple(lineage), await store.entries(id))
    return history


class _Books:
    """The simulated budget totals, grant uses and labels. Calls must be decided oldest first."""

    def __init__(self, rules: Rules, history: _History) -> None:
        self._rules = rules
        self._history = history
        self._totals: dict[Account, Decimal] = defaultdict(Decimal)
        self._uses: Counter[str] = Counter()
        self._spent: set[str] = set()
        self._labels: dict[str, dict[str, None]] = defaultdict(dict)

    def decide(self, past: _Past) -> Replayed:
        policy, root, now = self._rules.policy, past.session_ids[-1], past.time
        action = past.action()
        untrusted = bool(past.intent and past.intent.labels)
        if past.turn.standalone and (terms := policy.tool(action.tool_name)):
            action, untrusted = foreign_action(action.tool_name, terms, action.args), terms.untrusted
            untrusted = untrusted or action.tool_name.startswith("mcp__")
        elif (tool := self._rules.tools.get(action.tool_name)) and tool.requires_approval:
            action = replace(action, requires_approval=True)
        labels = self._labels[root]
        labels.update(dict.fromkeys(past.labels))
        action = replace(
            action,
            session_ids=past.session_ids,
            principal=past.turn.principal,
            labels=tuple(labels),
            prompts=lambda: [text for time, text in self._history.prompts[root] if time <= now],
            now=now,
        )
        runtime = (past.intent or past.receipt or past.turn).runtime
        matrix = policy.matrix("native" if past.turn.standalone else runtime)
        ruling = rule(policy, action, [matrix], self._totals.__getitem__, self._spent)
        if ruling.verdict == "allow" or (ruling.verdict == "ask" and past.ran):
            self._charge(past, ruling)
            if untrusted or policy.distrusts(action.effects):
                labels[action.tool_name] = None
        other_people = bool(past.question and past.question.reviews != ruling.reviews)
        return Replayed(
            session_id=past.session_ids[0],
            tool_call_id=past.id,
            time=now,
            tool_name=action.tool_name,
            targets=past.receipt.targets if past.receipt else action.targets,
            was=past.verdict,
            would_be=ruling.verdict,
            reason=ruling.reason.replace(ALWAYS_ASKS, _REPEATED) if past.repeats else ruling.reason,
            changed=past.verdict != ruling.verdict or other_people,
        )

    def _charge(self, past: _Past, ruling: Ruling) -> None:
        for use in ruling.spend:
            self._uses[use.grant_id] += 1
            if self._uses[use.grant_id] >= use.max_uses:
                self._spent.add(use.grant_id)
        if past.receipt and past.receipt.status == "failed" and not past.receipt.in_doubt:
            return  # the tool said that nothing happened
        for charge in ruling.charges:
            self._totals[charge.account] = _EXACT.add(self._totals[charge.account], charge.amount)


async def replay(rules: Rules, store: Store) -> Sequence[Replayed]:
    """Return each stored call, or each of a named agent's, with its old and its new verdict."""
    history = await _read_history(store, rules.agent.name if rules.agent else None)
    books = _Books(rules, history)
    calls = (
        call
        for call in history.calls
        if not (call.moved or (call.intent and call.intent.allowed_by == "host"))
    )
    return [books.decide(call) for call in sorted(calls, key=lambda call: call.time)]
