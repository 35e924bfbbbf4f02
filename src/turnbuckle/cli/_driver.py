"""Taking one session's turns to their end, or to a question that nobody here can answer."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

from turnbuckle._sync import run_sync
from turnbuckle.agent import Agent, AgentRunResult
from turnbuckle.cli._dispatch import SUSPENDED
from turnbuckle.cli._display import Display
from turnbuckle.cli._interview import Interview, Unattended
from turnbuckle.cli._options import ModelOption, RuntimeOption, StoreOption, Where
from turnbuckle.cli._people import NOBODY, Who
from turnbuckle.cli._questions import way_on
from turnbuckle.cli._terminal import say, write, write_json
from turnbuckle.exceptions import StoreError, TurnSuspended, UserError
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.runtime._builder import Prompt
from turnbuckle.runtime._options import TurnOptions
from turnbuckle.store import RuleStore
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.journal import ValueSet
from turnbuckle.turn.pending import Answer

OVERRIDES = "command.overrides"
"""The session's value that keeps `--model` and `--runtime`, so that `resume` carries on with the same."""

Result: TypeAlias = AgentRunResult[Any]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TurnFlags:
    model: ModelOption = None
    runtime: RuntimeOption = None
    store: StoreOption = None
    json: Annotated[bool, Parameter(help="Print the result as JSON, and ask nothing.")] = False
    live: Annotated[bool, Parameter(help="Stream text and show tool calls, also in a pipe.")] = False
    no_input: Annotated[bool, Parameter(help="Never ask at the terminal: exit with 3 instead.")] = False
    unattended: Annotated[bool, Parameter(help="Deny each call that would ask, and carry on.")] = False
    who: Who = NOBODY

    @property
    def overrides(self) -> dict[str, str]:
        return {name: value for name, value in (("model", self.model), ("runtime", self.runtime)) if value}


class Driver:
    def __init__(self, agent: Agent[Any, Any], where: Where, session: str, flags: TurnFlags) -> None:
        agent.store = where.store
        self._agent, self._where, self._session, self._flags = agent, where, session, flags
        self._display = Display()
        self._interview: Interview | None = None
        if sys.stdin.isatty() and sys.stderr.isatty() and not (flags.no_input or flags.json):
            keeps_grants = isinstance(where.store, RuleStore)
            self._interview = Interview(flags.who, self._display.end_line, keeps_grants=keeps_grants)
        answerer = Unattended() if flags.unattended else self._interview
        streams = (flags.live or sys.stdout.isatty()) and not flags.json
        listeners = [self._display.text] if streams else []
        if streams or flags.live or sys.stderr.isatty():
            listeners.append(self._display.activity)
        self._options: TurnOptions = {
            "delivery": DeliveryChannels(callbacks=listeners, enable_streaming=streams),
            "principal": flags.who.as_principal(),
            "capabilities": [answerer] if answerer else None,
        }

    def start(self, prompt: Prompt) -> int:
        """Run a new turn, print how it came out, and return the exit status."""
        try:
            return self._finish(self._advance(self._start(prompt)))
        except TurnSuspended as waiting:
            say(f"error: Session {self._session!r} takes no new prompt while its last turn waits.\n", "red")
            say(way_on(self._where, self._session, waiting.pending))
            return SUSPENDED

    def resume(self, answers: Mapping[str, Answer]) -> int:
        return self._finish(self._advance(self._resume(answers)))

    async def _start(self, prompt: Prompt) -> Result:
        await self._keep_overrides(new_turn=True)
        return await self._agent.run(prompt, session_id=self._session, **self._options)

    async def _resume(self, answers: Mapping[str, Answer]) -> Result:
        await self._keep_overrides(new_turn=False)
        return await self._agent.resume(self._session, answers, **self._options)

    async def _keep_overrides(self, *, new_turn: bool) -> None:
        journal = await self._where.store.open(self._session)
        try:
            state, overrides = journal.state, self._flags.overrides
            check_tenant(state, self._options["principal"])
            will_be_refused = new_turn and state.waiting
            if state.builtin_values.get(OVERRIDES, {}) != overrides and not will_be_refused:
                await journal.append([ValueSet(OVERRIDES, overrides, "turnbuckle")])
        finally:
            await journal.close()

    def _advance(self, turn: Coroutine[Any, Any, Result]) -> Result:
        interview = self._interview
        try:
            with redirect_stdout(sys.stderr):  # what a tool prints is not the answer
                result = run_sync(_sparing_questions(turn, interview) if interview else turn)
            if interview and interview.interrupted:
                raise KeyboardInterrupt
        except BaseException as error:
            self._display.end_line()
            if interview and interview.interrupted:
                interview.interrupted = False
                error.add_note(f"It still waits. See: {self._where.command('pending', self._session)}")
            elif self._where.store.durable and not isinstance(error, UserError | StoreError):
                error.add_note(f"To carry on from here: {self._where.command('resume', self._session)}")
            raise
        return result

    def _finish(self, result: Result) -> int:
        if self._flags.json:
            write_json(_summary(result))
        elif result.status == "completed":
            self._display.answer(result.output)
        if result.status == "completed":
            return 0
        self._display.end_line()
        for call in result.pending:
            if call.kind == "handoff" and not self._flags.json:
                write(f"{call.args['prompt']}\n")
        say(f"\nSession {self._session} is waiting.\n", "yellow")
        if self._where.store.durable:
            say(way_on(self._where, self._session, result.pending))
        else:
            say("Its store is in memory, so it ends here. Run it with --store FILE to answer later.")
        return SUSPENDED


async def _sparing_questions(turn: Coroutine[Any, Any, Result], interview: Interview) -> Result:
    """Ctrl-C cancels the turn, unless a question is on the screen: then the turn is left waiting on it."""
    running = asyncio.create_task(turn)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if not interview.interrupt():
            running.cancel()
        return await running


def _summary(result: Result) -> dict[str, Any]:
    counts = ("requests", "tool_calls", "input_tokens", "output_tokens")
    return {
        "status": result.status,
        "output": result.output,
        "session_id": result.session_id,
        "runtime": result.runtime,
        "pending": list(result.pending),
        "receipts": result.receipts,
        "usage": {name: getattr(result.usage, name) for name in counts},
    }
