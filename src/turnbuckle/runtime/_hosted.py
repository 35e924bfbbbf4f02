"""Running a prepared turn without its agent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, TypeVar

from msgspec.structs import replace

from turnbuckle.exceptions import TurnSuspended
from turnbuckle.host import _run
from turnbuckle.host._session import Session, check_may_use
from turnbuckle.host._turn import Turn
from turnbuckle.runtime._selection import Selected, awaitable_turn
from turnbuckle.turn.context import PreparedTurnContext

R = TypeVar("R")
RunTurn = Callable[[R, PreparedTurnContext], Coroutine[Any, Any, Any]]


def hosted(run_turn: RunTurn[R]) -> RunTurn[R]:
    """Lets a runtime's `run_turn` be called directly on a context from `build_context`.

    The host then opens the turn around it, as an agent would have: session, run hooks and all.
    Such a call returns the output, or raises `TurnSuspended`.
    """

    @wraps(run_turn)
    async def run(self: R, context: PreparedTurnContext) -> Any:
        turn = Turn.of(context)
        if turn.is_open:
            return await awaitable_turn(self, run_turn(self, context))
        setup = turn.setup
        # The runtime is bound by its own matrix, and also by that of the runtime that the turn was prepared
        # for.
        runner = replace(Selected.of(self), instead_of=setup.runner)
        runner.check(setup.compiled.needs)
        session_id = context.correlation.session_id if setup.named_session else None
        session = await Session.open(setup.store, session_id, receipt_key=setup.policy.receipt_key)
        try:
            check_may_use(session, setup.principal)
            await session.close_previous_turn()
            transcript = context.transcript
            if stored := session.state.messages:
                transcript = replace(transcript, messages=stored.appended(transcript.messages[-1]))
            context = dataclasses.replace(context, agent_runtime=runner.id, transcript=transcript)
            result = await _run.run_turn(context, session, runner)
        finally:
            await session.close()
        if result.status == "suspended":
            raise TurnSuspended(session.id, result.pending)
        return result.output

    return run
