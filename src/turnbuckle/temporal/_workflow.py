"""The workflow of one turn. It only decides when a worker should next open the journal.

Open workflows replay this code, so a change to the order of its commands needs `workflow.patched`.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from turnbuckle.temporal._wire import (
    ADVANCE,
    CLOSE,
    KEY_MEMO,
    LOOK,
    RECORD,
    SHORT_QUEUE,
    SUSPENDED_MEMO,
    Report,
    TurnInput,
)

MAX_RETRIES = 8
"""The most retries of a turn that failed with a transient error. The pauses double from one second."""

_UNTIL_DONE = RetryPolicy(timedelta(seconds=0.25), maximum_interval=timedelta(seconds=10))
_LONGEST_STRETCH = timedelta(days=365)  # Temporal wants a limit, but heartbeats are what find a dead worker
_ANSWER_WITHIN = timedelta(minutes=1)


@workflow.defn(name="turnbuckle.turn", sandboxed=False)
class TurnWorkflow:
    """Schedules a turn's activities and waits between them.

    The journal, not this class, holds the turn's state.
    """

    @workflow.init
    def __init__(self, turn: TurnInput, waiting: Report | None) -> None:
        self._turn = turn
        self._shown = waiting
        self._woken = False
        self._cancelled = False

    @workflow.run
    async def run(self, turn: TurnInput, waiting: Report | None) -> Report:
        """Run the turn. `waiting` carries a long wait over into a new run, which has a fresh history."""
        # In a task of its own, since an activity that finishes as it is cancelled swallows the cancellation.
        driving = asyncio.create_task(self._drive(waiting))
        try:
            await workflow.wait([driving])
            report = driving.result()
        except asyncio.CancelledError:
            self._cancelled = True
            self._show(None)
            driving.cancel()
            with suppress(asyncio.CancelledError, ActivityError):
                await driving
            report = await self._ask(CLOSE, Report)
            await workflow.wait_condition(workflow.all_handlers_finished)
        if report.status == "suspended":
            memo = {KEY_MEMO: turn.key, SUSPENDED_MEMO: self._shown}
            workflow.continue_as_new(args=[self._turn, self._shown], memo=memo)
        if report.status == "failed":
            raise ApplicationError(report.error or "", non_retryable=True)
        if report.status == "cancelled" and self._cancelled:
            raise asyncio.CancelledError
        return report

    @workflow.update
    async def answer(self, answers: dict[str, Any]) -> None:
        await self._ask(RECORD, None, answers, within=_ANSWER_WITHIN)
        self._woken = True
        self._show(None)

    @workflow.signal
    def wake(self) -> None:
        self._woken = True
        self._show(None)

    @workflow.update
    def catch_up(self) -> None:
        """Returns once earlier signals are handled, so that the memo no longer shows a wait that is over."""

    async def _drive(self, waiting: Report | None) -> Report:
        """Returns when the turn has ended, or when it waits and the history has grown long."""
        report = waiting or await self._advance()
        while report.status == "suspended" and not self._cancelled:
            self._show(None if self._woken else report)
            if workflow.info().is_continue_as_new_suggested():
                break
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._woken, timeout=report.delay)
            asked = [call["id"] for call in report.pending]
            if not self._woken and (delay := await self._ask(LOOK, float, asked)):
                report = replace(report, delay=delay)
            else:
                report = await self._advance()
        await workflow.wait_condition(workflow.all_handlers_finished)
        return report

    async def _advance(self) -> Report:
        self._show(None)
        retries = 0
        while not self._cancelled:
            self._woken = False
            report: Report = await workflow.execute_activity(
                ADVANCE,
                self._turn,
                result_type=Report,
                start_to_close_timeout=_LONGEST_STRETCH,
                heartbeat_timeout=timedelta(seconds=self._turn.heartbeat_timeout),
                retry_policy=_UNTIL_DONE,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            if report.turn_id:
                self._turn = replace(self._turn, id=report.turn_id, prompt=None, content=None)
            if report.status != "failed" or report.delay is None or retries == MAX_RETRIES or self._cancelled:
                return report
            await workflow.sleep(max(report.delay, 2**retries))
            retries += 1
        raise asyncio.CancelledError

    async def _ask(self, name: str, kind: type | None, *args: Any, within: timedelta | None = None) -> Any:
        """Run one of the short activities, which run none of the agent's code."""
        return await workflow.execute_activity(
            name,
            args=[replace(self._turn, prompt=None, content=None), *args],
            result_type=kind,
            task_queue=SHORT_QUEUE.format(workflow.info().task_queue),
            start_to_close_timeout=timedelta(seconds=self._turn.heartbeat_timeout),
            schedule_to_close_timeout=within,
            retry_policy=_UNTIL_DONE,
        )

    def _show(self, waiting: Report | None) -> None:
        if (waiting and waiting.pending) != (self._shown and self._shown.pending):
            workflow.upsert_memo({SUSPENDED_MEMO: waiting})
        self._shown = waiting
