"""What a worker does for a turn. Each activity may run twice, so each starts from the journal."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from inspect import isawaitable
from typing import Any

import msgspec
from msgspec.structs import replace
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from turnbuckle import sessions
from turnbuckle._text import did_you_mean
from turnbuckle.agent import Agent
from turnbuckle.agent._turn import resume_in, start_in
from turnbuckle.exceptions import SessionBusyError, StoreError, TurnbuckleError, UserError
from turnbuckle.gate._delegation import read_children
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.host._answers import take_answers
from turnbuckle.host._session import Session
from turnbuckle.messages import UserContent
from turnbuckle.runtime._builder import Snapshot
from turnbuckle.temporal import _reports as reports
from turnbuckle.temporal._errors import describe
from turnbuckle.temporal._progress import ConfirmingJournal, Heartbeat
from turnbuckle.temporal._wire import ADVANCE, CLOSE, LOOK, RECORD, Report, TurnInput
from turnbuckle.turn.journal import Store
from turnbuckle.turn.pending import Answer
from turnbuckle.turn.people import Principal
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import UsageLimits

log = logging.getLogger("turnbuckle.temporal")


@dataclasses.dataclass(frozen=True)
class Activities:
    agents: Mapping[str, Agent[Any, Any]]
    store: Store | None
    deps: Callable[[str, str], Any] | None
    usage_limits: UsageLimits | None
    grace: float

    @activity.defn(name=ADVANCE)
    async def advance(self, turn: TurnInput) -> Report:
        """Run the turn until it ends or has to wait."""
        heartbeat = Heartbeat()
        if heartbeat.progress.begun:
            turn = dataclasses.replace(turn, prompt=None)
        beating = asyncio.create_task(heartbeat.beat())
        try:
            with _for_temporal():
                agent = self._agent(turn)
                session = await _open(turn, agent, heartbeat)
                try:
                    # This comes first, because a report would tell another tenant about the session.
                    check_tenant(session.state, _principal(turn))
                    if report := await _ending(turn, session):
                        return report
                    await heartbeat.count_takeover(len(session.state.messages))
                    return await self._attend(turn, agent, session)
                finally:
                    await session.close()
        finally:
            beating.cancel()

    @activity.defn(name=LOOK)
    async def look(self, turn: TurnInput, asked: list[str]) -> float:
        """Return the seconds until the next check, or 0 if the turn can continue.

        This only reads, and takes no lock.
        """
        with _for_temporal():
            store = self._agent(turn).store
            state = SessionState(await store.entries(turn.session_id))
            children = await read_children(store, turn.session_id, state)
        answered = {id for child in children.values() for id in child.answers}
        still = [call.id for call in state.pending if not call.expired and call.id not in answered]
        return reports.next_look(state.pending) if asked and still == asked else 0

    @activity.defn(name=RECORD)
    async def record(self, turn: TurnInput, plain: dict[str, Any]) -> None:
        answers = msgspec.convert(plain, dict[str, Answer])
        with _for_temporal():
            store = self._agent(turn).store
            # Read first, so that a wrong or repeated answer does not wait for a running turn to let go.
            if take_answers(await sessions.read(store, turn.session_id), answers):
                await sessions.answer(store, turn.session_id, answers)

    @activity.defn(name=CLOSE)
    async def close(self, turn: TurnInput) -> Report:
        """End the turn in its journal, unless it has completed after all."""
        with _for_temporal():
            agent = self._agent(turn)
            entries = await agent.store.entries(turn.session_id)
            latest = SessionState(entries).turn
            ending = reports.ending_of(turn, entries)
            if latest and reports.is_of(turn, latest) and not (ending and turn.id):
                await sessions.cancel(agent.store, turn.session_id, receipt_key=agent.policy.receipt_key)
                ending = reports.ending_of(turn, await agent.store.entries(turn.session_id))
        return ending if ending and ending.status == "completed" else Report("cancelled")

    def _agent(self, turn: TurnInput) -> Snapshot:
        if turn.agent not in self.agents:
            hint = did_you_mean(turn.agent, self.agents)
            raise UserError(f"The worker has no agent named {turn.agent!r:.80}. {hint}")
        agent = self.agents[turn.agent]._snapshot()
        return replace(agent, store=self.store or agent.store)

    async def _attend(self, turn: TurnInput, agent: Snapshot, session: Session) -> Report:
        running = asyncio.create_task(self._run(turn, agent, session))
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            cause = activity.cancellation_details()
            try:
                if not (cause and cause.cancel_requested):
                    await self._hand_over(session, running)
            finally:
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)
            if cause and cause.cancel_requested:
                raise
            raise _retry("The worker let go of the turn.", "HandedOver") from None
        if running.cancelled():  # by the agent's own code
            return Report("cancelled")
        if isinstance(error := running.exception(), SessionBusyError):
            raise error
        if error:
            trace = None if isinstance(error, TurnbuckleError) else error
            log.warning("Session %r failed: %s", session.id, describe(error), exc_info=trace)
            began = session.state.turn
            return reports.failed(began.turn_id if began and reports.is_of(turn, began) else None, error)
        result = running.result()
        log.info("Session %r is %s.", session.id, result.status)
        if result.status == "suspended":
            return reports.suspended(result.run_id, result.pending)
        return reports.ended(result.run_id, "completed", result.output)

    async def _run(self, turn: TurnInput, agent: Snapshot, session: Session) -> AgentRunResult[Any]:
        deps = self.deps(turn.agent, turn.session_id) if self.deps else None
        options: Any = {"deps": await deps if isawaitable(deps) else deps, "usage_limits": self.usage_limits}
        if turn.prompt is None or (session.state.turn and reports.is_of(turn, session.state.turn)):
            return await resume_in(session, agent, None, options)
        options["principal"] = _principal(turn)
        prompt = msgspec.convert(turn.content, list[UserContent]) if turn.content else turn.prompt
        return await start_in(session, agent, prompt, options, turn_id=turn.id)

    async def _hand_over(self, session: Session, running: asyncio.Task[Any]) -> None:
        """Leave the turn for another worker, between calls if that can be done within the grace period.

        The turn is not ended, because nobody asked for it to stop. Ending it would record a running call as
        interrupted, and the model would continue without knowing what had happened. The journal is left as a
        crash would leave it, so a person is asked about that call.
        """
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.grace):
                    while session.mid_call and not running.done():
                        await asyncio.wait([running], timeout=0.01)
        finally:
            session.detach()


def _principal(turn: TurnInput) -> Principal | None:
    return msgspec.convert(turn.principal, Principal) if turn.principal else None


async def _ending(turn: TurnInput, session: Session) -> Report | None:
    """How the turn ended, if there is nothing left to run."""
    latest, end = session.state.turn, session.state.ended
    if latest and reports.is_of(turn, latest):
        if end is None:
            return None
        retrying = end.status == "failed" and latest.turn_id == turn.id
        if retrying or (turn.id is None and end.status != "completed"):
            return None
        return reports.ended(latest.turn_id, end.status, end.output)
    report = reports.ending_of(turn, await session.store.entries(session.id)) if latest else None
    if report is None and turn.id and turn.prompt is None:
        raise UserError(f"Session {session.id!r} was deleted after its turn had begun.")
    return report


async def _open(turn: TurnInput, agent: Snapshot, heartbeat: Heartbeat) -> Session:
    journal = await agent.store.open(turn.session_id)
    if turn.prompt is not None:
        journal = ConfirmingJournal(journal, heartbeat)
    return Session(agent.store, turn.session_id, journal, agent.policy.receipt_key, None, named=True)


@contextmanager
def _for_temporal() -> Iterator[None]:
    """Make Temporal retry when a session is busy or a server is unreachable, and after no other error."""
    try:
        yield
    except StoreError as error:
        if not isinstance(error, SessionBusyError):
            log.warning("The store failed, and will be tried again: %s", describe(error))
        raise _retry(describe(error), type(error).__name__) from None
    except RPCError as error:
        raise _retry(describe(error), "TemporalError") from None
    except ApplicationError:
        raise
    except Exception as error:
        kind = "UserError" if isinstance(error, UserError) else type(error).__name__
        raise ApplicationError(describe(error), type=kind, non_retryable=True) from None


def _retry(message: str, kind: str) -> ApplicationError:
    return ApplicationError(message, type=kind, category=ApplicationErrorCategory.BENIGN)
