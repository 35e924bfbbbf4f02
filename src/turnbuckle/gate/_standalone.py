"""Stand-alone sessions, which have no agent. Many processes may share one, so each locks it only briefly.

A turn lasts while any call is open, and `CallClosed` ends a call. While a tool runs, its process holds the
lease of another, empty session, called the witness. That lease is released when the process dies, which is
how others tell a crash from a slow call. A caller that cannot hold a lease promises to report by a deadline
instead.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from hashlib import sha256
from itertools import chain
from typing import Any, Self

from turnbuckle._text import canonical_json, new_id
from turnbuckle.exceptions import SessionBusyError
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._ledger import Ledger, Writable, now
from turnbuckle.gate._recovery import PROCESS_ENDED, not_to_repeat, outcome_unknown, unknown_results
from turnbuckle.gate._state import CallState
from turnbuckle.turn.journal import Asked, CallClosed, Intent, Store, TurnEnded
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.people import Principal

MAX_WAIT = 60.0
"""Seconds to wait for a session that others keep holding."""


class StandaloneLedger(Ledger):
    @classmethod
    @asynccontextmanager
    async def held(cls, store: Store, id: str, receipt_key: bytes | None = None) -> AsyncIterator[Self]:
        """Hold the session, waiting for any other process that has it."""
        deadline, pause = time.monotonic() + MAX_WAIT, 0.001
        while True:
            try:
                ledger = await cls.open(store, id, receipt_key=receipt_key)
            except SessionBusyError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(random.uniform(0, pause))
                pause = min(pause * 2, 0.05)
            else:
                break
        try:
            yield ledger
            await ledger._withdraw_settled()
        finally:
            await ledger.close()

    @property
    def doubts(self) -> Collection[EarlierAttempt]:
        """The doubts, plus unreported attempts with a deadline, since those may no longer be running."""
        unreported = (
            doubt.earlier_attempt(self.turn.turn_id, intent, doubt.UNREPORTED)
            for call in self.state.calls.values()
            for intent in call.unfinished
            if intent.report_by
        )
        return [*self.state.doubts.values(), *unreported]

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels, plus those of unreported attempts, whose results may already have been read."""
        calls = self.state.calls.values()
        unreported = (each.labels for call in calls for each in call.unfinished if each.report_by)
        return tuple(dict.fromkeys(chain(self.state.labels, *unreported)))

    def closing(self, *call_ids: str) -> list[Writable]:
        """The entries that retire these calls, and end the turn if no other is open."""
        entries: list[Writable] = [CallClosed(id) for id in call_ids]
        return entries if self.state.calls.keys() - set(call_ids) else [*entries, TurnEnded("completed")]

    async def recover(self, *, with_receipts: bool, made_again: str | None = None) -> None:
        """Ask about each attempt whose process has ended, or whose report is overdue.

        A writer without the policy may lack the receipt key, so it leaves the receipts to the next call.
        `made_again` is the `call_prefix` of the call now being made. Its caller has evidently given up on any
        unreported attempt at that call.
        """
        entries: list[Writable] = []
        over: list[str] = []
        for id, call in self.state.calls.items():
            if not call.unfinished:
                continue
            intent = call.unfinished[-1]
            if call.phase == "running":
                repeated = made_again is not None and id.startswith(made_again)
                if await self._is_alive(intent, given_up=repeated and doubt.can_be_in_doubt(intent.effects)):
                    continue
                if not self._matters(call):
                    over.append(id)
                elif not_to_repeat(call):
                    cause = "Its caller went silent" if intent.report_by else "The process ended"
                    entries.append(Asked(id, (outcome_unknown(self.state, intent, cause),)))
            if with_receipts:
                entries += unknown_results([call], "No report came." if intent.report_by else PROCESS_ENDED)
        if with_receipts and over:
            entries += self.closing(*over)
        if entries:
            await self.commit(*entries)

    async def _withdraw_settled(self) -> None:
        """Retire the calls that wait to learn an outcome, once another call has ended that doubt."""
        settled = [
            id
            for id, call in self.state.calls.items()
            if call.phase == "waiting" and not call.unfinished
            if (question := call.questions[0]).kind == "outcome_unknown"
            if question.repeats and question.repeats.id in self.state.settled
        ]
        if settled:
            await self.commit(*self.closing(*settled))

    def _matters(self, call: CallState) -> bool:
        """Whether the call could have changed anything, and no approved repeat has settled that since."""
        intent = call.intents[-1]
        settled = doubt.attempt_id(self.turn.turn_id, intent) in self.state.settled
        return doubt.can_be_in_doubt(intent.effects) and not settled

    async def _is_alive(self, intent: Intent, *, given_up: bool) -> bool:
        """Whether the attempt may still be running.

        Only the session's holder may check, since checking takes the witness's lease.
        """
        if intent.witness is None:
            return intent.report_by is not None and intent.report_by > now() and not given_up
        try:
            lease = await self.store.open(intent.witness)
        except SessionBusyError:
            return True
        await lease.close()
        return False

    def open_call(self, prefix: str) -> str:
        """Return the id of the open call that this repeats, preferring an answered one, or a new id."""
        calls = self.state.calls
        again = [
            id for id, call in calls.items() if call.phase != "running" and _is_made_by(prefix, id, call)
        ]
        return min(again, key=lambda id: calls[id].phase != "answered") if again else new_id(prefix)


def _is_made_by(prefix: str, id: str, call: CallState) -> bool:
    """Whether `prefix` matches the call's original arguments, or its question's, which have defaults."""
    return id.startswith(prefix) or any(
        call_prefix(question.tool_name, question.args, question.requester) == prefix
        for question in call.live_questions
    )


def call_prefix(tool_name: str, sent: Mapping[str, Any], principal: Principal | None) -> str:
    """Return the prefix of a call's id. It is the same when the same person makes the same call again."""
    caller = principal and (principal.id, principal.tenant)
    return f"call_{sha256(canonical_json([tool_name, doubt.value_digests(sent), caller])).hexdigest()[:24]}"
