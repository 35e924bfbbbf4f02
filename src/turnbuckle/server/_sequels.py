"""Tracks what followed each question of a session: the resulting receipt, or another question."""

from __future__ import annotations

from turnbuckle.turn.journal import Asked, Entry, Intent, Receipted, TurnStarted
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.receipt import Receipt


class Sequels:
    """Built by applying journal entries in order. A delegate's questions are tracked in its own session."""

    def __init__(self) -> None:
        self.receipts: dict[str, Receipt] = {}
        """The resulting receipt, by question id. If a hook made several attempts, it is the last one's."""
        self.next_questions: dict[str, str] = {}
        self._latest: dict[str, PendingCall] = {}
        """Each call's latest question."""
        self._attempted: set[str] = set()
        """The calls that have made an attempt since that question."""

    def apply(self, entry: Entry) -> None:
        match entry:
            case TurnStarted():
                self._latest, self._attempted = {}, set()
            case Asked(questions=[question]) if not question.path:
                if (before := self._latest.get(entry.tool_call_id)) and before.id != question.id:
                    self.next_questions[before.id] = question.id
                self._latest[entry.tool_call_id] = question
                self._attempted.discard(entry.tool_call_id)
            case Intent():
                self._attempted.add(entry.tool_call_id)
            case Receipted(receipt=receipt) if asked := self._latest.get(receipt.tool_call_id):
                # The receipt of the attempt that an unknown outcome asks about may come after the question.
                if asked.kind != "outcome_unknown" or receipt.tool_call_id in self._attempted:
                    self.receipts[asked.id] = receipt
