"""Runs a handoff's target in a child session, under its caller's policy as well as its own.

The handoff tool is called again after every wait and every crash. It finds the same child session, and
resumes the turn there.
"""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from turnbuckle.agent._turn import open_session, resume_in, start_in
from turnbuckle.exceptions import TurnSuspended, UserError
from turnbuckle.gate._answers import copy_answers
from turnbuckle.gate._delegation import ChildWaiting, as_parent_questions, child_id
from turnbuckle.gate._recovery import recover
from turnbuckle.host._answers import CannotRun
from turnbuckle.host._session import Session
from turnbuckle.host._turn import Turn
from turnbuckle.messages import ModelMessage
from turnbuckle.policy import Policy
from turnbuckle.runtime._builder import Prompt, Snapshot
from turnbuckle.runtime._options import RunOptions, TurnOptions, check_options
from turnbuckle.turn.context import DeliveryChannels

if TYPE_CHECKING:
    from turnbuckle.agent._agent import Agent

handed_off: ContextVar[ChildTurn | None] = ContextVar("handed_off", default=None)
"""Set while a handoff calls its target's `achat`. Going through `achat` lets a subclass's override run."""


class ChildTurn:
    """The target's turn in one handoff.

    It uses the caller's deps, usage, limits and principal. The target's `achat` may complete only one turn.
    """

    def __init__(self, agent: Agent[Any, Any], caller: Turn, session: Session, options: TurnOptions) -> None:
        self.agent = agent
        self.state = session.state
        self._caller = caller
        self._session = session
        self._options: TurnOptions = {
            **options,
            "deps": caller.ctx.deps,
            "usage": caller.ctx.usage,
            "usage_limits": caller.setup.limits,
            "delivery": _relayed(caller.context.delivery, agent.name or "agent"),
        }
        self._history: Sequence[ModelMessage] = ()
        self._answered = False

    @classmethod
    @asynccontextmanager
    async def open(
        cls, agent: Agent[Any, Any], caller: Turn, call_id: str, options: TurnOptions
    ) -> AsyncIterator[ChildTurn]:
        turn = caller.session.state.turn
        assert turn is not None
        session = await open_session(_under(caller, agent), child_id(turn, call_id))
        try:
            yield cls(agent, caller, session, options)
        finally:
            await session.close()

    async def run(self, prompt: Prompt, history: Sequence[ModelMessage]) -> Any:
        """Return the target's output. Raises `ChildWaiting` if it has questions, even if `achat` hid them."""
        self._history = history
        token = handed_off.set(self)
        try:
            output = await self.agent.achat(prompt)
        except TurnSuspended:
            if not self.state.waiting:
                raise
        except CannotRun as error:
            asked = (question for call in self.state.calls.values() for question in call.live_questions)
            raise ChildWaiting(as_parent_questions(self.state, asked), error) from None
        finally:
            handed_off.reset(token)
        if self.state.waiting:
            raise ChildWaiting(as_parent_questions(self.state, self.state.pending))
        return output

    async def achat(self, prompt: Prompt, given: TurnOptions) -> Any:
        """Run the turn in the child session. `Agent.achat` calls this during a handoff."""
        check_options(given, TurnOptions)
        if self._answered:
            raise UserError("A handoff is one turn, but its target's achat asked for a second.")
        agent, session = _under(self._caller, self.agent), self._session
        capabilities = [*(given.get("capabilities") or ()), *(self._options.get("capabilities") or ())]
        options: TurnOptions = {**self._options, **given, "capabilities": capabilities or None}
        options["principal"] = self._caller.ctx.principal
        token = handed_off.set(None)
        try:
            if self.state.turn is None:
                first = cast("RunOptions", {**options, "message_history": self._history})
                result = await start_in(session, agent, prompt, first)
            else:
                await recover(session)
                await copy_answers(session, (caller.state for caller in self._caller.session.lineage))
                result = await resume_in(session, agent, None, options)
        finally:
            handed_off.reset(token)
        if result.status == "suspended":
            raise TurnSuspended(session.id, result.pending)
        self._answered = True
        return result.output


def _relayed(callers: DeliveryChannels, name: str) -> DeliveryChannels | None:
    if (listener := callers.delegate_callback) is None:
        return None
    return DeliveryChannels(
        callbacks=[lambda event: listener((name,), event)],
        delegate_callback=lambda path, event: listener((name, *path), event),
    )


def _under(caller: Turn, agent: Agent[Any, Any]) -> Snapshot:
    policy = _inheriting(agent.policy, caller.gate.authority.policy)
    return replace(agent._snapshot(), parent=caller, store=caller.session.store, policy=policy)


def _inheriting(own: Policy | None, caller: Policy) -> Policy:
    """Return the target's policy, with the caller's receipt key and the shorter `approval_ttl` of the two."""
    if own is None:
        return caller
    lifetime = min(filter(None, (own.approval_ttl, caller.approval_ttl)), default=None)
    return dataclasses.replace(own, receipt_key=caller.receipt_key or own.receipt_key, approval_ttl=lifetime)
