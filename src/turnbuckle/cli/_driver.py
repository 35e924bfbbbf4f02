"""Runs one session's turns until they end, or reach a question that nobody here can answer."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine, Mapping
from contextlib import redirect_stdout, suppress
from typing import Any, TypeAlias

from turnbuckle import sessions
from turnbuckle._sync import run_sync
from turnbuckle.agent import Agent, AgentRunResult
from turnbuckle.cli._dispatch import SUSPENDED
from turnbuckle.cli._display import Display
from turnbuckle.cli._flags import OVERRIDES, TurnFlags
from turnbuckle.cli._interview import Interview, Unattended
from turnbuckle.cli._options import Where
from turnbuckle.cli._questions import way_on
from turnbuckle.cli._session_list import dollars
from turnbuckle.cli._terminal import exact, say, write, write_json
from turnbuckle.exceptions import (
    GuardrailBlocked,
    SessionBusyError,
    StoreError,
    TurnSuspended,
    UsageLimitExceeded,
    UserError,
)
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.messages import ModelRequest, ModelResponse, TextPart
from turnbuckle.runtime._builder import Prompt
from turnbuckle.runtime._options import TurnOptions
from turnbuckle.store import RuleStore
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.journal import Entry, MessageAdded, ValueSet
from turnbuckle.turn.pending import Answer
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RunUsage, request_cost

CUT_SHORT = "command.cut_short"
"""The session value that holds the model's partial text at Ctrl-C, and the transcript's length then.

That text joins the transcript only before a new prompt, since `resume` would treat it as a finished answer.
"""

Result: TypeAlias = AgentRunResult[Any]


class Driver:
    """Runs turns in one session and prints them.

    `chat` is the display of an interactive chat. With one, Ctrl-C always ends the turn, so that the person
    can send the next prompt.
    """

    def __init__(
        self,
        agent: Agent[Any, Any],
        where: Where,
        session: str,
        flags: TurnFlags,
        chat: Display | None = None,
    ) -> None:
        agent.store = where.store
        self._agent, self._where, self._session, self.flags = agent, where, session, flags
        self._display, self._in_chat = chat or Display(), chat is not None
        self.limits = flags.limits_over(agent.usage_limits)
        self.result: Result | None = None
        self.asks = sys.stdin.isatty() and sys.stderr.isatty()
        self.asks &= not (flags.no_input or flags.json or flags.unattended)
        keeps_grants = isinstance(where.store, RuleStore)
        self._interview = (
            Interview(flags.who, self._display, keeps_grants=keeps_grants) if self.asks else None
        )
        answerer = Unattended() if flags.unattended else self._interview
        self._options: TurnOptions = {
            "delivery": self._delivery(),
            "principal": flags.who.as_principal(),
            "capabilities": [answerer] if answerer else None,
            "usage_limits": self.limits,
        }

    def _delivery(self) -> DeliveryChannels:
        flags, display = self.flags, self._display
        streams = (flags.live or sys.stdout.isatty()) and not flags.json
        if not (streams or flags.live or sys.stderr.isatty()):
            return DeliveryChannels()
        listeners = [display.text, display.activity] if streams else [display.activity]
        return DeliveryChannels(
            callbacks=listeners, enable_streaming=streams, delegate_callback=display.delegate
        )

    def start(self, prompt: Prompt) -> int:
        """Run a new turn, print its outcome, and return the exit status."""
        try:
            return self._finish(self._advance(self._start(prompt)))
        except TurnSuspended as waiting:
            say(f"error: Session {self._session!r} takes no new prompt while its last turn waits.\n", "red")
            say(way_on(self._where, self._session, waiting.pending))
            return SUSPENDED

    def resume(self, answers: Mapping[str, Answer]) -> int:
        return self._finish(self._advance(self._resume(answers)))

    async def _start(self, prompt: Prompt) -> Result:
        await self._prepare(new_turn=True)
        return await self._agent.run(prompt, session_id=self._session, **self._options)

    async def _resume(self, answers: Mapping[str, Answer]) -> Result:
        await self._prepare(new_turn=False)
        return await self._agent.resume(self._session, answers, **self._options)

    async def _prepare(self, *, new_turn: bool) -> None:
        journal = await self._where.store.open(self._session)
        try:
            state, kept = journal.state, self.flags.kept
            check_tenant(state, self._options["principal"])
            entries = _words_cut_short(state) if new_turn else []
            if state.builtin_values.get(OVERRIDES, {}) != kept:
                entries.append(ValueSet(OVERRIDES, kept, "turnbuckle"))
            # A waiting session refuses a new prompt, so store nothing for one.
            if entries and not (new_turn and state.waiting):
                await journal.append(entries)
        finally:
            await journal.close()

    async def _keep_words(self, said: str) -> None:
        journal = await self._where.store.open(self._session)
        try:
            await journal.append([ValueSet(CUT_SHORT, [len(journal.state.messages), said], "turnbuckle")])
        finally:
            await journal.close()

    def _advance(self, turn: Coroutine[Any, Any, Result]) -> Result:
        interview, display = self._interview, self._display
        with redirect_stdout(sys.stderr):  # keep what tools print out of the answer on stdout
            try:
                display.begin()
                result = run_sync(_sparing_questions(turn, interview) if interview else turn)
                if interview and interview.interrupted:
                    raise KeyboardInterrupt
            except BaseException as error:
                said = display.said
                display.end_line()
                self._after_stopping(error, said)
                raise
            finally:
                display.pause()
        self.result = result
        return result

    def _after_stopping(self, error: BaseException, said: str) -> None:
        """Tidy the session after an error or Ctrl-C, and add a note to `error` on how to continue."""
        where, session, policy = self._where, self._session, self._agent.policy
        if self._interview and self._interview.interrupted:
            if self._in_chat:
                run_sync(
                    sessions.cancel(where.store, session, receipt_key=policy.receipt_key if policy else None)
                )
            error.add_note(f"It still waits. See: {where.command('pending', session)}")
            return
        if isinstance(error, KeyboardInterrupt) and said.strip():
            with suppress(SessionBusyError):  # A second Ctrl-C left the turn before it had ended.
                run_sync(self._keep_words(said))
        if isinstance(error, UserError | StoreError | GuardrailBlocked):  # Resuming gets past none of these.
            return
        more = []
        if isinstance(error, UsageLimitExceeded) and (name := error.limit_name):
            more = [f"--{name.replace('_', '-')}", str(2 * (getattr(self.limits, name) or 0) or 1)]
        if self._in_chat:
            error.add_note("/resume carries on from here.")
        elif where.store.durable:
            error.add_note(f"To carry on from here: {where.command('resume', session, *more)}")

    def _finish(self, result: Result) -> int:
        if self.flags.json:
            write_json(_summary(result))
        elif result.status == "completed":
            self._display.answer(result.output)
        if result.status == "completed":
            return 0
        self._display.end_line()
        for call in result.pending:
            if call.kind == "handoff" and not self.flags.json:
                write(f"{call.args['prompt']}\n")
        say(f"\nSession {self._session} is waiting.\n", "yellow")
        if self._where.store.durable:
            say(way_on(self._where, self._session, result.pending))
        else:
            say("Its store is in memory, so it ends here. Run it with --store FILE to answer later.")
        return SUSPENDED


async def _sparing_questions(turn: Coroutine[Any, Any, Result], interview: Interview) -> Result:
    """Run a turn so that Ctrl-C cancels it, unless a question is on screen. Then it is left waiting."""
    running = asyncio.create_task(turn)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if not interview.interrupt():
            running.cancel()
        return await running


def _words_cut_short(state: SessionState) -> list[Entry]:
    length, said = state.builtin_values.get(CUT_SHORT, (None, ""))
    if length != len(state.messages) or not isinstance(state.messages[-1], ModelRequest):
        return []
    text = f"{said.rstrip()}\n\n[The user stopped this response here.]"
    return [MessageAdded(ModelResponse([TextPart(text)], run_id=state.messages[-1].run_id))]


def footer(result: Result) -> str:
    """Return a line with the turn's model and runtime, and its usage including delegations."""
    usage, model = result.usage, result.response and result.response.model_name
    facts = [
        exact(f"{model} on {result.runtime}" if model else result.runtime),
        f"{usage.requests:,} request{'s' * (usage.requests != 1)}",
        f"{usage.input_tokens:,} in, {usage.output_tokens:,} out",
        "price unknown" if usage.cost is None else dollars(usage.cost) + "+" * bool(_unpriced(usage)),
    ]
    return " · ".join(facts)


def _unpriced(usage: RunUsage) -> int:
    return sum(request_cost(*request) is None for request in usage.by_request)


def _summary(result: Result) -> dict[str, Any]:
    counts = ("requests", "tool_calls", "input_tokens", "output_tokens", "cost")
    return {
        "status": result.status,
        "output": result.output,
        "truncated": result.truncated,
        "session_id": result.session_id,
        "runtime": result.runtime,
        "pending": list(result.pending),
        "receipts": result.receipts,
        "usage": {name: getattr(result.usage, name) for name in counts}
        | {"unpriced_requests": _unpriced(result.usage)},
    }
