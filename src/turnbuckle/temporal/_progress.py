"""The heartbeats in which one attempt to advance a turn passes its progress to the next.

They carry two facts that a journal cannot: that the turn had begun before its session was deleted, and how
many workers took the turn over without writing anything.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError

from turnbuckle.exceptions import AgentRunError
from turnbuckle.temporal._wire import Progress
from turnbuckle.turn.journal import Entry, GrantUse, Journal, TurnResumed, TurnStarted

HEARTBEAT_SECONDS = 1.0
"""The time between heartbeats. A cancellation can take this long to arrive, since it is the reply to one."""

MAX_TAKEOVERS = 8
"""The most takeovers with no new message.

It exceeds an idempotent call's retries, so such a call asks a person first.
"""


class Heartbeat:
    """Sends one attempt's heartbeats, starting from the progress that the previous attempt reported."""

    def __init__(self) -> None:
        details = activity.info().heartbeat_details
        self.progress = Progress(**details[0]) if details else Progress()
        self._beating = False

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS / 4)  # the SDK throttles these
            activity.heartbeat(self.progress)
            self._beating = True

    async def count_takeover(self, messages: int) -> None:
        """Call this before any of the agent's code runs. Raises if too many workers have got no further."""
        if activity.info().attempt == 1:
            return
        before = self.progress.takeovers if messages == self.progress.messages else 0
        if before >= MAX_TAKEOVERS:
            raise AgentRunError(
                f"The turn moved to another worker {before} times and got no further, so it may be what "
                "kills them. Resume the session to try again."
            )
        await self._tell(replace(self.progress, messages=messages, takeovers=before + 1))

    async def confirm_begun(self) -> None:
        if not self.progress.begun:
            await self._tell(replace(self.progress, begun=True))

    async def _tell(self, progress: Progress) -> None:
        """Send progress, and return once Temporal has it.

        The SDK's own heartbeats are delayed, and may be lost.
        """
        self.progress = progress
        if self._beating:  # otherwise the SDK would later send the older heartbeat that it is holding back
            activity.heartbeat(progress)
        handle = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
        # The next heartbeat also receives the cancellation, and acts on it.
        with suppress(AsyncActivityCancelledError):
            await handle.heartbeat(progress)


class ConfirmingJournal:
    """Lets a submitted prompt's turn go past its first commit only once Temporal knows that it has begun.

    Confirming any sooner would make a worker that died before that commit look like a deleted session.
    """

    def __init__(self, journal: Journal, heartbeat: Heartbeat) -> None:
        self.state, self.close = journal.state, journal.close
        self._journal, self._heartbeat = journal, heartbeat

    async def append(self, entries: Sequence[Entry], spend: Sequence[GrantUse] = ()) -> None:
        await self._journal.append(entries, spend)
        if any(isinstance(entry, TurnStarted | TurnResumed) for entry in entries):
            await self._heartbeat.confirm_begun()
