"""`Gate`: the same rules, inbox and receipts for calls that no Turnbuckle agent makes."""

from __future__ import annotations

import asyncio
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from turnbuckle._cancellation import finish
from turnbuckle._text import new_id, to_plain
from turnbuckle.exceptions import ModelRetry, TurnbuckleWarning, UserError
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._call import WAIT_SIGNALS, GatedCall
from turnbuckle.gate._failures import did_nothing
from turnbuckle.gate._foreign import ForeignTool
from turnbuckle.gate._guard import GuardedSession, Guards, refuse_agent_checks
from turnbuckle.gate._ledger import check_session_id, late_outcome, now
from turnbuckle.gate._repeats import Repeats, remember
from turnbuckle.gate._request import (
    NOT_RUN_AGAIN,
    Admission,
    Admitted,
    CallRequest,
    Denied,
    Reported,
    Unknown,
    Waiting,
    digest_of,
)
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.gate._session_gate import SessionGate, check_store
from turnbuckle.gate._standalone import StandaloneLedger, call_prefix
from turnbuckle.gate._state import LedgerState
from turnbuckle.policy import Policy
from turnbuckle.store import open_store
from turnbuckle.tools import Tool
from turnbuckle.turn.journal import Doubted, Intent, Journal, Labelled, Store, TurnStarted
from turnbuckle.turn.people import Principal

if TYPE_CHECKING:
    from turnbuckle.gate._remote import RemoteGate

POLL_SECONDS = 0.1
"""How often `wait` reads the session. Any process may answer, so only the store can tell."""


class _Running(NamedTuple):
    """An attempt that this process was admitted to run, and has not reported."""

    intent: Intent
    request: CallRequest
    lease: Journal


class Gate(Guards):
    """Guards plain functions with a policy.

    Constructing a gate does no I/O, and one gate serves many threads and tasks. `name` appears in the inbox
    and on receipts in place of an agent's name, and `runtime` appears there as what ran the tool.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        store: Store | str | os.PathLike[str] | None = None,
        name: str | None = None,
        runtime: str = "gate",
    ) -> None:
        if policy is not None and not isinstance(policy, Policy):
            raise UserError(f"A Gate takes a Policy, not {type(policy).__name__}. See Policy.from_file.")
        self.policy = policy or Policy()
        self.store = open_store("memory" if store is None else store)
        self.name = name
        self.runtime = runtime
        self._running: dict[str, _Running] = {}
        self._schemas: dict[str, tuple[str, tuple[str, ...], Mapping[str, Any]]] = {}
        self._rules_checked = True
        self._foreign_checked: set[str] = set()
        check_store(self.store, self.policy, ())

    @staticmethod
    def connect(url: str, *, token: str, name: str | None = None, runtime: str = "gate") -> RemoteGate:
        """Return a client for the `turnbuckle serve` at `url`, which holds the policy and the store."""
        from turnbuckle.gate._remote import RemoteGate

        return RemoteGate(url, token=token, name=name, runtime=runtime)

    def _register(self, tool: Tool) -> None:
        check_store(self.store, self.policy, [tool.name] if tool.once else [])
        self._schemas[tool.name] = tool.name, tool.effects, tool.definition.parameters_json_schema
        self._rules_checked = False

    def _check_arguments(self, tool_name: str, arguments: Callable[[], Iterable[str]]) -> None:
        if tool_name not in self._foreign_checked:
            from turnbuckle.policy._schemas import unknown_arguments

            for message in unknown_arguments(self.policy, tool_name, set(arguments())):
                warnings.warn(message, TurnbuckleWarning, stacklevel=2)
            self._foreign_checked.add(tool_name)

    def session(
        self, id: str, *, principal: Principal | None = None, prompts: Iterable[str] = ()
    ) -> GateSession:
        """Return a session for guarded calls. Use it in `with` or `async with`.

        `prompts` is what the session's user has written, for rules that test `from_user`.
        """
        check_session_id(id)
        if not self._rules_checked:  # a rule may name any guarded function, so check once all are defined
            self.policy.check_tools(list(self._schemas.values()))
            self._rules_checked = True
        if not isinstance(principal, Principal | None):
            raise UserError(f"principal= takes a Principal, such as Principal('ann'), not {principal!r:.80}.")
        return GateSession(self, id, principal, (prompts,) if isinstance(prompts, str) else tuple(prompts))


class GateSession(GuardedSession):
    """One principal's handle on a session.

    It holds no lock between calls, so other processes can share the session.
    """

    def __init__(self, gate: Gate, id: str, principal: Principal | None, prompts: tuple[str, ...]) -> None:
        super().__init__(gate, id, principal)
        self._gate = gate
        self._prompts = prompts

    async def admit(
        self,
        tool: Tool | ForeignTool,
        args: Mapping[str, Any],
        *,
        report_within: float | None = None,
        call_id: str | None = None,
        request_id: str | None = None,
    ) -> Admission:
        """Ask whether a call may run. After `Admitted`, run it with its `args` and then `report`.

        The attempt is in doubt if this process ends first. If another process is to report, pass
        `report_within`, in seconds, and the attempt is in doubt once that time has passed.
        Raises `UserError` for arguments that the tool does not take.

        Once a call with a `call_id` has a result or was denied, making it again returns that same result or
        denial. A request with the `request_id` of an earlier one is a retry, and gets the same reply.
        """
        refuse_agent_checks(tool)
        sent = to_plain(args)
        tool = tool.under(self._gate.policy) if isinstance(tool, ForeignTool) else tool
        async with self._held() as ledger:
            gate = self._gate_for(ledger)
            prefix = call_prefix(tool.name, sent, gate.principal)
            repeats = Repeats(ledger, prefix, call_id, request_id)
            if earlier := await repeats.recall_request():
                return earlier
            call = await self._open_call(gate, ledger, prefix)
            if earlier := await repeats.recall_call():
                return earlier
            ending = call.take_up(idempotent=tool.idempotent)
            if isinstance(ending, Unknown) and ending.refusal is None:  # its tool is no longer idempotent
                await self._close(call, ledger, delivered=False)
                self._begin_turn(ledger, gate)
                call, ending = GatedCall(gate, new_id(prefix)), None
            if call.history.phase == "waiting":
                return Waiting(call.history.questions)
            admission: Admission
            if isinstance(ending, Unknown):
                admission = Denied(f"{NOT_RUN_AGAIN} {ending.refusal}")
            else:
                admission = (
                    ending
                    or call.reported
                    or await self._attempt(call, ledger, tool, args, sent, report_within, repeats.call_key)
                )
            await repeats.remember(admission)
            if not isinstance(admission, Admitted | Waiting):
                untrusted = call.reported and (tool.untrusted or self._gate.policy.distrusts(tool.effects))
                delivered = bool(call.reported and not call.reported.failed)
                await self._close(call, ledger, delivered=delivered, source=tool.name if untrusted else None)
            return admission

    async def ask(
        self, tool: ForeignTool, args: Mapping[str, Any], *, call_id: str | None = None
    ) -> Waiting | None:
        """Put the call in the inbox if it needs an answer. This is for a caller that cannot pause later."""
        tool, sent = tool.under(self._gate.policy), to_plain(args)
        async with self._held() as ledger:
            gate = self._gate_for(ledger)
            prefix = call_prefix(tool.name, sent, gate.principal)
            call = await self._open_call(gate, ledger, prefix)
            if await Repeats(ledger, prefix, call_id, None).recall_call():
                return None
            if call.history.phase == "new":
                return await call.ask(CallRequest.of(tool, sent))
            return Waiting(call.history.questions) if call.history.phase == "waiting" else None

    async def wait(self, question_id: str, seconds: float) -> bool:
        """Wait until a question is answered or expires, and say whether that happened within `seconds`."""
        deadline, state, read = time.monotonic() + seconds, LedgerState(), 0
        while True:
            for entry in await self._gate.store.entries(self.id, start=read):
                state.apply(entry)
                read += 1
            check_tenant(state, self.principal)
            if not state.waits_on(question_id):
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            await asyncio.sleep(min(left, POLL_SECONDS))

    async def _open_call(self, gate: SessionGate, ledger: StandaloneLedger, prefix: str) -> GatedCall:
        await ledger.recover(with_receipts=True, made_again=prefix)
        await self._close_expired(gate, ledger)
        self._begin_turn(ledger, gate)
        call = GatedCall(gate, ledger.open_call(prefix))
        unreported = call.history.phase == "waiting" and any(each.report_by for each in call.history.intents)
        # A policy that only observes stops no call. The question about the silent attempt stays open.
        return GatedCall(gate, new_id(prefix)) if unreported and gate.authority.observes else call

    async def _attempt(
        self,
        call: GatedCall,
        ledger: StandaloneLedger,
        tool: Tool | ForeignTool,
        args: Mapping[str, Any],
        sent: Mapping[str, Any],
        report_within: float | None,
        call_key: str | None,
    ) -> Admission:
        if call.override and isinstance(tool, ForeignTool) and not tool.takes_changed_args:
            call.refuse(reason := "Its approver changed the arguments, which this tool does not allow.")
            return Denied(reason)
        try:
            valid = tool.validate(call.override[1] if call.override else args, call.history.latest_args)
        except ModelRetry as invalid:
            if call.override is None:
                raise UserError(f"{tool.name} cannot take these arguments. {invalid.message}") from None
            # Answers are given without the tool at hand, so this is the first chance to check them.
            call.refuse(reason := f"The arguments that its approver gave are not valid. {invalid.message}")
            return Denied(reason)
        if call.override:
            call.override_digest = digest_of(tool.name, valid)
        request = call.describe(tool, valid, sent)
        if isinstance(request, Denied):
            return request
        if report_within is not None:
            report_by = now() + timedelta(seconds=report_within)
            admission = await call.admit(request, report_by=report_by, call_key=call_key)
        else:
            async with AsyncExitStack() as unless_admitted:
                lease = await ledger.store.open(witness := new_id("running"))
                unless_admitted.push_async_callback(lease.close)
                admission = await call.admit(request, witness=witness, call_key=call_key)
                if isinstance(admission, Admitted):
                    self._gate._running[admission.id] = _Running(admission.intent, request, lease)
                    unless_admitted.pop_all()
        return replace(admission, values=valid) if isinstance(admission, Admitted) else admission

    async def report(
        self, attempt_id: str, error: BaseException | None = None, *, result: Any = None
    ) -> Waiting | None:
        """Record that the attempt with this `Admitted.id` succeeded, or raised `error`.

        Pass `ToolFailed` to say that nothing happened. Any other error leaves the attempt in doubt, except
        `ApprovalRequired` and `CallDeferred`, which make the call wait. A second report changes nothing.
        `result` is kept only for a call that has a `call_id`.
        """
        running = self._gate._running.pop(attempt_id, None)
        return await finish(asyncio.create_task(self._report(attempt_id, error, result, running)))

    async def report_call(
        self, tool_name: str, args: Mapping[str, Any], error: BaseException | None = None
    ) -> bool:
        """`report` for a caller that has not kept the attempt's id. Says whether such an attempt was open.

        A call that ran with other arguments than were admitted matches none, so it stays in doubt.
        """
        ran = tool_name, doubt.value_digests(to_plain(args))
        async with self._held() as ledger:
            self._gate_for(ledger)
            open_attempts = [
                (call.phase != "running", Admitted.id_of(intent))
                for call in ledger.state.calls.values()
                for intent in call.intents[-1:]
                if intent.report_by and (intent.tool_name, doubt.value_digests(intent.args)) == ran
                if self._is_own(intent)
            ]
            if open_attempts:
                _, attempt_id = min(open_attempts, key=lambda each: each[0])
                await self._record(ledger, attempt_id, error, None, None)
        return bool(open_attempts)

    def _is_own(self, intent: Intent) -> bool:
        """Whether this principal made the attempt.

        Reporting another's would settle a doubt without an answer.
        """
        return self.principal is None or self.principal.is_same_person(intent.requester)

    async def _report(
        self, attempt_id: str, error: BaseException | None, result: Any, running: _Running | None
    ) -> Waiting | None:
        async with AsyncExitStack() as stack:
            # Release the lease only after the outcome is stored, or the attempt would look crashed.
            if running:
                stack.push_async_callback(running.lease.close)
            ledger = await stack.enter_async_context(self._held())
            return await self._record(ledger, attempt_id, error, result, running)

    async def _record(
        self,
        ledger: StandaloneLedger,
        attempt_id: str,
        error: BaseException | None,
        result: Any,
        running: _Running | None,
    ) -> Waiting | None:
        call = GatedCall(self._gate_for(ledger), attempt_id.rpartition(".")[0])
        intent = next((each for each in call.history.intents if Admitted.id_of(each) == attempt_id), None)
        if intent is None:
            if running:  # its turn was cancelled meanwhile
                await self.report_late(running.intent, passed=error is None)
            return None
        if not self._is_own(intent):
            raise UserError(f"Someone else was admitted to run {attempt_id!r}, and only they may report it.")
        # Store the result before the outcome, so that a crash between the two cannot cause a repeat.
        if error is None:
            await remember(ledger, intent.call_key, Reported(result))
        if call.history.status_of(intent) == "unknown":
            await self._settle_late(call, ledger, intent, error)
        elif call.history.status_of(intent) is None:
            if running and isinstance(error, WAIT_SIGNALS):
                return await call.defer(running.request, error, intent)
            await call.report(intent, error, elsewhere=running is None, hold=True)
            await self._close(call, ledger, delivered=error is None)
        return None

    async def _settle_late(
        self, call: GatedCall, ledger: StandaloneLedger, intent: Intent, error: BaseException | None
    ) -> None:
        """Record a report that missed its deadline, as the answer to its `outcome_unknown` question."""
        if error is not None and not did_nothing(error):
            return
        if intent is call.history.intents[-1]:
            settled = (doubt.attempt_id(ledger.turn.turn_id, intent), *(() if error else intent.settles))
            entries = late_outcome(intent, error is None), Doubted((), settled), *ledger.closing(call.id)
            await call.commit(*entries, returning=intent if error else None)
        else:
            await self.report_late(intent, passed=error is None)

    async def report_late(self, intent: Intent, *, passed: bool) -> None:
        await self._gate.store.record_late(self.id, late_outcome(intent, passed))

    async def abandon(self, attempt_id: str) -> None:
        if running := self._gate._running.pop(attempt_id, None):
            await running.lease.close()

    async def label(self, source: str) -> None:
        """Record that the session has read untrusted text from outside any guarded call, such as a ticket."""
        async with self._held() as ledger:
            gate = self._gate_for(ledger)
            if source not in ledger.state.labels:
                self._begin_turn(ledger, gate)
                await ledger.commit(Labelled((source,)), *ledger.closing())

    def _held(self) -> AbstractAsyncContextManager[StandaloneLedger]:
        return StandaloneLedger.held(self._gate.store, self.id, self._gate.policy.receipt_key)

    def _gate_for(self, ledger: StandaloneLedger) -> SessionGate:
        state, policy = ledger.state, self._gate.policy
        check_tenant(state, self.principal)
        if state.turn and not state.turn.standalone:
            raise UserError(f"Session {self.id!r} belongs to an agent. Give the Gate a session of its own.")
        if ledger.lacks_key:
            raise UserError(
                f"The receipts of session {self.id!r} are keyed, and one without the key would break their "
                "chain. Set TURNBUCKLE_RECEIPT_KEY, or pass receipt_key= to the Policy."
            )
        authority = Authority(policy, (policy.matrix("native"),), (self.id,))
        prompts: Callable[[], Iterable[str]] = self._prompts.__iter__
        return SessionGate(ledger, authority, self._gate.runtime, self.principal or state.owner, prompts)

    def _begin_turn(self, ledger: StandaloneLedger, gate: SessionGate) -> None:
        if ledger.state.turn is None or ledger.state.ended:
            terms: dict[str, Any] = {"principal": gate.principal, "standalone": True, "keyed": ledger.has_key}
            ledger.begin(TurnStarted(new_id("turn"), now(), gate.runtime, self._gate.name, **terms))

    async def _close_expired(self, gate: SessionGate, ledger: StandaloneLedger) -> None:
        """Close the calls whose questions expired, since their callers may never return.

        One that returns asks anew.
        """
        for id, state in list(ledger.state.calls.items()):
            if any(question.expired for question in state.live_questions):
                call = GatedCall(gate, id)
                if call.take_up(idempotent=False):
                    await self._close(call, ledger, delivered=False)

    async def _close(
        self, call: GatedCall, ledger: StandaloneLedger, *, delivered: bool, source: str | None = None
    ) -> None:
        doubts = call.in_doubt(delivered=delivered)
        await call.close(*ledger.closing(call.id), delivered=delivered, doubts=doubts, source=source)
