"""Submitting, awaiting, answering and cancelling turns. It needs Temporal alone: no agent and no store."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Self

import msgspec
from temporalio.client import (
    Client,
    TLSConfig,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowUpdateFailedError,
)
from temporalio.exceptions import ApplicationError, CancelledError, FailureError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from turnbuckle._text import new_id, to_plain
from turnbuckle.exceptions import SessionBusyError, StoreError, UserError
from turnbuckle.gate._answers import answer_pairs
from turnbuckle.gate._ledger import check_session_id
from turnbuckle.host._history import prompt_message
from turnbuckle.messages import UserContent
from turnbuckle.temporal._errors import TemporalError, calling_temporal, describe
from turnbuckle.temporal._progress import HEARTBEAT_SECONDS
from turnbuckle.temporal._wire import KEY_MEMO, MAX_PAYLOAD_BYTES, SUSPENDED_MEMO, Report, Status, TurnInput
from turnbuckle.temporal._workflow import TurnWorkflow
from turnbuckle.turn.pending import Answers, DeferredToolRequests, PendingCall
from turnbuckle.turn.people import Principal

_MAX_WORKFLOW_ID_BYTES = 255


@dataclass(frozen=True)
class TurnOutcome:
    status: Status
    output: Any = None
    """The turn's output as JSON, so a structured output is a dict."""
    error: str | None = None
    pending: DeferredToolRequests = field(default_factory=DeferredToolRequests)
    truncated: bool = False
    """The output, or the pending calls' arguments, were too large for Temporal. The store has them."""


class TemporalClient:
    """Submits and manages turns on one task queue.

    Any method raises `TemporalError` if Temporal is unreachable.

    A submitted turn moves to another worker once its worker has been silent for `heartbeat_timeout` seconds.
    """

    def __init__(
        self, temporal: Client, *, task_queue: str = "turnbuckle", heartbeat_timeout: float = 30
    ) -> None:
        if not heartbeat_timeout >= 2 * HEARTBEAT_SECONDS:
            raise UserError(
                f"heartbeat_timeout is {2 * HEARTBEAT_SECONDS:g} s or more, not {heartbeat_timeout}."
            )
        if not task_queue:
            raise UserError("The task queue's name is empty.")
        self.temporal = temporal
        self.task_queue = task_queue
        self._heartbeat_timeout = heartbeat_timeout

    @classmethod
    async def connect(
        cls,
        address: str,
        *,
        namespace: str = "default",
        task_queue: str = "turnbuckle",
        tls: bool | TLSConfig = False,
        api_key: str | None = None,
        heartbeat_timeout: float = 30,
    ) -> Self:
        """Connect to Temporal at `address`, given as `host:port`. An API key turns TLS on."""
        try:
            temporal = await Client.connect(
                address, namespace=namespace, tls=tls or bool(api_key), api_key=api_key
            )
        except (RuntimeError, ValueError) as error:
            problem = f"Cannot reach Temporal at {address}. Check the host, port and TLS settings. {error}"
            raise TemporalError(describe(problem.replace(api_key, "...") if api_key else problem)) from None
        return cls(temporal, task_queue=task_queue, heartbeat_timeout=heartbeat_timeout)

    async def submit(
        self,
        agent_name: str,
        prompt: str,
        *,
        session_id: str | None = None,
        key: str | None = None,
        principal: Principal | None = None,
    ) -> str:
        """Queue a turn and return its session's id. It does not wait for a worker.

        Submitting the same `key` again in a session does not run the turn again. With no `session_id`, the
        session is derived from the key, the agent and the `principal`'s tenant. The turn fails if the session
        is another tenant's. Raises `SessionBusyError` if another submitted turn is running or waiting there.
        """
        if not isinstance(prompt, str):
            raise UserError(f"A submitted prompt is text, not {type(prompt).__name__}.")
        if key is not None and not (isinstance(key, str) and key):
            raise UserError(f"A key is text that is not empty, not {key!r:.80}.")
        if not isinstance(principal, Principal | None):
            raise UserError(f"principal= takes a Principal, such as Principal('ann'), not {principal!r:.80}.")
        tenant = [principal.tenant] if principal and principal.tenant else []  # two may choose the same key
        if session_id is None:
            session_id = f"session_{_digest(agent_name, key, *tenant)}" if key else new_id("session")
        stem = f"turn_{_digest(session_id, key, *tenant)}" if key else None
        await self._submit(agent_name, prompt, session_id, new_id(stem or "turn"), stem, principal)
        return session_id

    async def _submit(
        self,
        agent_name: str,
        prompt: str | Sequence[UserContent],
        session_id: str,
        turn_id: str,
        stem: str | None,
        principal: Principal | None,
    ) -> None:
        """Submit a turn. `stem` is the prefix of `turn_id`, and submissions that share it run only once."""
        prompt_message(prompt, None)
        text, content = (prompt, None) if isinstance(prompt, str) else ("", to_plain(prompt))
        _check_size("prompt", content or text)
        turn = TurnInput(
            agent_name, session_id, self._heartbeat_timeout, turn_id, stem, text, to_plain(principal), content
        )
        with calling_temporal():
            if other := await self._start(turn):
                its_key = await (await other.describe()).memo_value(KEY_MEMO, None)
                if stem is None or its_key != stem:
                    raise SessionBusyError(session_id)

    async def resume(self, agent_name: str, session_id: str) -> None:
        """Continue the session's latest turn, even if it failed, was cancelled or began outside Temporal.

        A turn that is waiting on Temporal at once picks up any answer that was written directly to the store.
        """
        await self._resume(agent_name, session_id, lambda: None)

    async def _resume(self, agent_name: str, session_id: str, on_record: Callable[[], None]) -> None:
        """Resume the turn.

        `on_record` is called once Temporal has the request, which happens without a worker.
        """
        with calling_temporal():
            while other := await self._start(TurnInput(agent_name, session_id, self._heartbeat_timeout)):
                with suppress(_NoTurn, WorkflowUpdateFailedError), _open_turn(session_id):  # it just ended
                    await other.signal(TurnWorkflow.wake)
                    on_record()
                    await other.execute_update(TurnWorkflow.catch_up)
                    return
        on_record()

    async def wait(self, session_id: str) -> TurnOutcome:
        """Return once the latest submitted turn has ended or has to wait.

        Cancelling this does not stop the turn.
        """
        with calling_temporal(), _open_turn(session_id):
            while True:
                run = await self._handle(session_id).describe()
                handle = self._handle(session_id, run.run_id)
                if run.status != WorkflowExecutionStatus.RUNNING:
                    return await _result(handle)
                if report := await run.memo_value(SUSPENDED_MEMO, None):
                    return _outcome(Report(**report))
                async for event in handle.fetch_history_events(wait_new_event=True):
                    changed = event.HasField("workflow_properties_modified_event_attributes")
                    if changed and event.event_id > run.history_length:
                        break
                else:
                    if not event.HasField("workflow_execution_continued_as_new_event_attributes"):
                        return await _result(handle)

    async def answer(self, session_id: str, answers: Answers) -> None:
        """Record answers and wake the turn.

        If any answer is invalid, this raises `UserError` and records none.
        """
        plain = to_plain(dict(answer_pairs(answers)))
        _check_size("answer", plain)
        try:
            with calling_temporal(), _open_turn(session_id):
                await self._handle(session_id).execute_update(TurnWorkflow.answer, plain)
        except WorkflowUpdateFailedError as failure:
            raise _refusal(session_id, _cause(failure)) from None

    async def cancel(self, session_id: str) -> bool:
        """Stop the submitted turn, wait until its journal is closed, and say whether one was open."""
        with calling_temporal(), suppress(_NoTurn), _open_turn(session_id):
            handle = self._handle(session_id)
            if (await handle.describe()).status == WorkflowExecutionStatus.RUNNING:
                await handle.cancel()
                await _result(handle)
                return True
        return False

    async def _start(self, turn: TurnInput) -> WorkflowHandle[Any, Report] | None:
        """Start the session's workflow, or else return the one that is in the way."""
        try:
            await self.temporal.start_workflow(
                TurnWorkflow.run,
                args=[turn, None],
                id=self._handle(turn.session_id).id,
                task_queue=self.task_queue,
                memo={KEY_MEMO: turn.key},
            )
        except WorkflowAlreadyStartedError as error:
            return self._handle(turn.session_id, error.run_id)
        return None

    def _handle(self, session_id: str, run_id: str | None = None) -> WorkflowHandle[Any, Report]:
        check_session_id(session_id)
        name = f"{self.task_queue}/{session_id}"
        if len(name.encode()) > _MAX_WORKFLOW_ID_BYTES:
            name = _digest(name)
        return self.temporal.get_workflow_handle(name, run_id=run_id, result_type=Report)


class _NoTurn(UserError):
    pass


@contextmanager
def _open_turn(session_id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND or error.message.lower().startswith("namespace"):
            raise
        raise _NoTurn(f"Session {session_id!r} has no open turn on this task queue.") from None


async def _result(handle: WorkflowHandle[Any, Report]) -> TurnOutcome:
    try:
        return _outcome(await handle.result())
    except WorkflowFailureError as failure:
        cause = _cause(failure)
    if isinstance(cause, CancelledError):
        return TurnOutcome("cancelled")
    return TurnOutcome("failed", error=cause.message)


def _outcome(report: Report) -> TurnOutcome:
    pending = DeferredToolRequests(msgspec.convert(report.pending, list[PendingCall]))
    return TurnOutcome(report.status, report.output, report.error, pending, report.truncated)


def _cause(failure: Any) -> FailureError:
    return _cause(failure.cause) if isinstance(failure.cause, FailureError) else failure


def _refusal(session_id: str, cause: FailureError) -> Exception:
    match cause.type if isinstance(cause, ApplicationError) else None:
        case "UserError":
            return UserError(cause.message)
        case "SessionBusyError":
            return SessionBusyError(session_id)
        case "StoreError":
            return StoreError(cause.message)
    return TemporalError(f"The answer was not confirmed, and may be sent again: {cause.message}")


def _check_size(what: str, value: Any) -> None:
    if len(json.dumps(value)) > MAX_PAYLOAD_BYTES:
        raise UserError(
            f"The {what} is over the limit of {MAX_PAYLOAD_BYTES >> 20} MB of JSON. "
            "Send a reference that a tool can fetch."
        )


def _digest(*parts: str) -> str:
    return sha256(json.dumps(parts).encode()).hexdigest()[:32]
