"""A session's state, built by applying its journal entries in order. Resuming needs nothing else."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from turnbuckle.gate._state import CallState as CallState
from turnbuckle.gate._state import LedgerState
from turnbuckle.messages import (
    MessageList,
    ModelRequest,
    NativeToolReturnPart,
    UserPromptPart,
)
from turnbuckle.messages._parts import has_files
from turnbuckle.turn import journal
from turnbuckle.turn.result import ends_cut_off

REPLY = ""
"""The key in `calls` for the question of a copy-and-paste runtime. No tool call has this id."""

_NO_MESSAGES = MessageList()


def provider_label(tool_name: str) -> str:
    return f"the provider's {tool_name}"


class SessionState(LedgerState):
    """The gate's calls, questions and doubts, together with the transcript and the session's values.

    The state is derived from the journal alone, so applying the same entries always gives the same state.
    """

    __slots__ = ("builtin_values", "messages", "turn_start", "values")

    def __init__(self, entries: Iterable[journal.Entry] = ()) -> None:
        self.messages = _NO_MESSAGES
        self.turn_start = 0
        """The index of the latest turn's first message."""
        self.values: dict[str, Any] = {}
        """What the agent's own code has kept with `set_value`."""
        self.builtin_values: dict[str, Any] = {}
        """What Turnbuckle's capabilities and commands have kept."""
        super().__init__(entries)

    @property
    def in_doubt(self) -> set[str]:
        """The digests of calls that may already have had their effect. `doubts` describes each attempt."""
        return {attempt.digest for attempt in self.doubts.values()}

    @property
    def truncated(self) -> bool:
        """Whether the latest turn completed with an answer that was cut off at the model's output limit."""
        return self.status == "completed" and ends_cut_off(self.messages)

    def _calls_in_order(self) -> Iterable[CallState]:
        """Return the calls in the order that the model made them, even if they started in another."""
        if len(self.calls) < 2:
            return self.calls.values()
        last = self.messages[-1].parts if self.messages else ()
        order = {getattr(part, "tool_call_id", None): index for index, part in enumerate(last)}
        return [self.calls[id] for id in sorted(self.calls, key=lambda id: order.get(id, 0))]

    def _apply_start(self, started: journal.TurnStarted) -> None:
        self.turn_start = len(self.messages)
        super()._apply_start(started)

    def _apply_message(self, added: journal.MessageAdded) -> None:
        message = added.message
        self.messages = self.messages.appended(message)
        if self.calls:
            if type(message) is ModelRequest:
                self._retire_calls()
            else:
                self.calls.pop(REPLY, None)
        for part in message.parts:
            if type(part) is NativeToolReturnPart:
                self._label([provider_label(part.tool_name)])
            elif type(part) is UserPromptPart and has_files(part):
                self._label(["an attachment"])

    def _apply_withdrawal(self, _: journal.PromptWithdrawn) -> None:
        self.messages = self.messages[: self.turn_start]

    def _apply_value(self, kept: journal.ValueSet) -> None:
        if kept.owner != "turnbuckle":
            self.values[kept.key] = kept.value
        if kept.owner != "user":
            self.builtin_values[kept.key] = kept.value

    _APPLIERS = LedgerState._APPLIERS | {
        journal.TurnStarted: _apply_start,
        journal.MessageAdded: _apply_message,
        journal.PromptWithdrawn: _apply_withdrawal,
        journal.ValueSet: _apply_value,
    }
