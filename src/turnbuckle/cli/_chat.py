"""The `chat` command."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from turnbuckle import messages, sessions
from turnbuckle._folders import data_folder
from turnbuckle._sync import run_sync
from turnbuckle._text import did_you_mean, new_id
from turnbuckle.agent import Agent
from turnbuckle.agent._connections import keep_connected
from turnbuckle.agent.spec._build import switch
from turnbuckle.cli._dispatch import explain
from turnbuckle.cli._display import Display
from turnbuckle.cli._driver import Driver, footer
from turnbuckle.cli._flags import NO_FLAGS, TurnFlags
from turnbuckle.cli._options import AgentArgument, Where, load, read_text
from turnbuckle.cli._session_list import cost_of, session_usage, write_sessions
from turnbuckle.cli._sessions import read
from turnbuckle.cli._terminal import STDIN, OutputClosed, brief, exact, say, write_table
from turnbuckle.exceptions import UsageLimitExceeded, UserError
from turnbuckle.runtime import default_context_builder
from turnbuckle.store._lists import SessionUsage
from turnbuckle.turn.journal import SessionInfo

_EXITS = ("/exit", "/quit")
_COMMAND = re.compile(r"/[a-z]+(\s|\Z)")
"""A path such as /etc/hosts does not match, and so can start a prompt."""
_LISTED = 10
_KEYS = """
Enter sends, and Alt-Enter starts a new line. Up and Ctrl-R find earlier prompts.
Ctrl-C stops a turn or clears the line. Tab completes a command.
To send text that looks like a command, start it with a space."""


def chat(
    agent: AgentArgument,
    /,
    *,
    session: str | None = None,
    continue_: Annotated[bool, Parameter(name=["--continue", "-c"])] = False,
    flags: TurnFlags = NO_FLAGS,
) -> int:
    """Talk with an agent. Ctrl-C stops a turn, `/help` lists the commands, and Ctrl-D leaves.

    In a pipe, each line is a turn.

    Args:
        session: Carry on this conversation, or start one with this id.
        continue_: Carry on this agent's latest conversation in this folder, on its model and runtime.
    """
    if continue_ and session is not None:
        raise UserError("Give --continue or --session, not both.")
    loaded = load(agent, **flags.overrides)
    where = Where.choose(flags.store, loaded)
    if continue_:
        state, session = run_sync(_latest(where, loaded, flags))
        flags = flags.after(state)
        switch(loaded, flags.model or loaded.model, flags.runtime)
    session = new_id("chat") if session is None else session
    with _connected(loaded):
        if sys.stdin.isatty():
            return Chat(loaded, where, session, flags).run()
        driver = Driver(loaded, where, session, flags)
        for line in read_text(STDIN).split("\n"):
            if line.strip() in _EXITS:
                break
            if line.strip() and (status := driver.start(line)):
                return status
        return 0


@contextmanager
def _connected(agent: Agent[Any, Any]) -> Iterator[None]:
    stack = AsyncExitStack()
    run_sync(stack.enter_async_context(keep_connected([agent])))
    try:
        yield
    finally:
        run_sync(stack.aclose())


async def _conversations(where: Where, agent: Agent[Any, Any], flags: TurnFlags) -> list[SessionInfo]:
    """Return this person's sessions with agents of this name, latest first."""
    principal = flags.who.as_principal()
    mine = (agent.name, *((principal.id, principal.tenant) if principal else (None, None)))
    return [
        info
        for info in await where.store.sessions(limit=1000)
        if (info.agent, info.owner, info.tenant) == mine and info.message_count and not info.parent_id
    ]


async def _latest(
    where: Where, agent: Agent[Any, Any], flags: TurnFlags
) -> tuple[sessions.SessionState, str]:
    for info in await _conversations(where, agent, flags):
        state = await sessions.read(where.store, info.id)
        if state.turn and (state.turn.source, state.turn.folder) == (agent.source, str(Path.cwd())):
            return state, info.id
    raise UserError(
        "This agent has no recent conversation in this folder. Leave --continue out, or name one with "
        f"--session. See: {where.command('sessions')}"
    )


class Chat:
    """A conversation with a person at a terminal. It survives errors, but ends if a call is left waiting."""

    def __init__(self, agent: Agent[Any, Any], where: Where, session: str, flags: TurnFlags) -> None:
        self._agent, self._where, self._session, self._flags = agent, where, session, flags
        self._display = Display()
        if sys.stdout.isatty() and sys.stderr.isatty() and not flags.json:
            from turnbuckle.cli._screen import Screen

            self._display = Screen()
        self._commands: dict[str, tuple[str, Callable[..., int | None]]] = {
            "/help": ("", self._help),
            "/cost": ("", self._cost),
            "/model": ("[NAME]", self._model),
            "/runtime": ("[NAME [MODEL]]", self._runtime),
            "/sessions": ("[ID]", self._sessions),
            "/new": ("", self._new),
            "/resume": ("", self._resume),
        }

    def run(self) -> int:
        from turnbuckle.cli._keyboard import Prompter

        history = data_folder() / "chat-history" if self._where.store.durable else None
        prompter = Prompter(history, [*self._commands, "/exit"])
        if status := self._surviving(self._enter):
            return status
        for line in prompter.lines():
            if line.strip() in _EXITS:
                break
            if line.strip() and (status := self._surviving(self._take, line)):
                return status
        return 0

    def _surviving(self, step: Callable[..., int | None], *arguments: str) -> int | None:
        try:
            return step(*arguments)
        except KeyboardInterrupt:
            say("\nStopped.", "yellow")
        except OutputClosed:
            raise
        except Exception as error:
            explain(error)
        return None

    def _take(self, line: str) -> int | None:
        if not _COMMAND.match(line):
            return self._turn(lambda driver: driver.start(line))
        name, *arguments = line.split()
        if name not in self._commands:
            raise UserError(f"There is no command {name}. {did_you_mean(name, [*self._commands, '/exit'])}")
        usage, command = self._commands[name]
        if len(arguments) > len(usage.split()):
            raise UserError(f"Write it as: {name} {usage}")
        return command(*arguments)

    def _turn(self, step: Callable[[Driver], int], flags: TurnFlags | None = None) -> int:
        driver = Driver(self._agent, self._where, self._session, flags or self._flags, self._display)
        try:
            status = step(driver)
        except UsageLimitExceeded as error:
            if not (driver.asks and (raised := self._offer_more(error.limit_name, driver))):
                raise
            return self._turn(lambda driver: driver.resume({}), raised)
        if driver.result and status == 0:
            usage = run_sync(session_usage(self._where.store, self._session))
            whole = cost_of(usage) if usage.requests > driver.result.usage.requests else ""
            say(footer(driver.result) + f" · session {whole}" * bool(whole) + "\n", "dim")
        return status

    def _offer_more(self, name: str | None, driver: Driver) -> TurnFlags | None:
        """Offer to double the limit that the turn hit. Return the new flags if the person agrees."""
        from turnbuckle.cli._keyboard import Interrupted, ask

        if not (name and (limit := getattr(driver.limits, name))):
            return None
        try:
            reply = run_sync(
                ask(f"This turn has reached its {name} of {limit:,}. Allow it {2 * limit:,}? [y/N]")
            )
        except Interrupted:
            return None
        return driver.flags.changed({name: 2 * limit}) if reply and reply.lower() in ("y", "yes") else None

    def _enter(self) -> int | None:
        """Show the session's latest turn, and resume that turn if it waits or crashed."""
        say(f"Session {exact(self._session)}. /help lists the commands, and Ctrl-D leaves.", "dim")
        if not run_sync(self._where.store.entries(self._session)):
            return None
        state = run_sync(
            sessions.read(self._where.store, self._session, principal=self._flags.who.as_principal())
        )
        latest = state.messages[state.turn_start :]
        for part in latest[0].parts if latest else ():
            if isinstance(part, messages.UserPromptPart):
                say(f"You last asked: {brief(part.text, 300)}", "dim")
        if state.ended and state.ended.status == "completed":
            self._display.answer(state.ended.output)
        elif state.ended:
            say(
                f"That turn ended as {state.status}. /resume carries it on. {exact(state.ended.reason)}",
                "dim",
            )
        elif state.turn:
            return self._resume()
        return None

    def _help(self) -> None:
        """Show this."""
        for name, (usage, command) in self._commands.items():
            say(f"{f'{name} {usage}':<25}{command.__doc__}")
        say(f"{'/exit':<25}Leave.\n{_KEYS}")

    def _cost(self) -> None:
        """Show what this session and its delegations have used."""
        by_model: dict[str, list[Any]] = {}
        for group in run_sync(session_usage(self._where.store, self._session)).by_model:
            by_model.setdefault(group.model or "(cut short)", []).append(group)
        if not by_model:
            say("This session has made no request yet.")
            return
        totals = {model: SessionUsage(tuple(groups)) for model, groups in by_model.items()}
        rows = (
            [model, f"{u.requests:,}", f"{u.input_tokens:,}", f"{u.output_tokens:,}", cost_of(u) or "unknown"]
            for model, u in totals.items()
        )
        write_table(["Model", "Requests", "Tokens in", "Tokens out", "Cost"], rows)

    def _model(self, model: str | None = None) -> None:
        """Show the model, or use another from the next turn."""
        self._runtime(None, model)

    def _runtime(self, runtime: str | None = None, model: str | None = None) -> None:
        """Show the runtime, or move the conversation to another."""
        agent = self._agent
        before = agent.model, agent.runtime
        try:
            switch(agent, model or agent.model, runtime)
            context = default_context_builder.build_context(agent, "...")
        except Exception as error:
            agent._reconfigure(*before)
            error.add_note("Nothing has changed. /runtime NAME MODEL changes both at once.")
            raise
        self._flags = replace(
            self._flags, model=model or self._flags.model, runtime=runtime or self._flags.runtime
        )
        say(f"{exact(context.model_ref.model_id or 'The default model')} on {exact(context.agent_runtime)}")

    def _sessions(self, session: str | None = None) -> int | None:
        """List this agent's latest sessions, or go to one."""
        if session is not None:
            run_sync(read(self._where, session))
            self._session = session
            return self._enter()
        if found := run_sync(_conversations(self._where, self._agent, self._flags))[:_LISTED]:
            run_sync(write_sessions(self._where.store, found, columns=("Session", "Updated", "Cost", "Note")))
        else:
            say("This agent has no sessions yet.")
        return None

    def _new(self) -> int | None:
        """Start a new session."""
        self._session = new_id("chat")
        return self._enter()

    def _resume(self) -> int:
        """Carry on a turn that failed or was stopped."""
        return self._turn(lambda driver: driver.resume({}))
