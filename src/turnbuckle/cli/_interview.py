"""Answers a turn's questions while it runs, so that no agent CLI or MCP server has to restart.

Each question is stored before it is asked here, and resuming needs none of these capabilities. So any other
process can finish a turn that began at a terminal.
"""

from __future__ import annotations

import asyncio
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from turnbuckle.capabilities.abstract import AbstractCapability, Contribution
from turnbuckle.cli._diff import diff_of, style_of
from turnbuckle.cli._display import Display
from turnbuckle.cli._people import Who
from turnbuckle.cli._questions import (
    LONG,
    argument_lines,
    fact_lines,
    heading,
    what_always_allows,
    why_not_always,
)
from turnbuckle.cli._terminal import exact, say
from turnbuckle.exceptions import UserError
from turnbuckle.gate._reviews import check_answerer
from turnbuckle.turn.pending import (
    AlwaysAllow,
    Answer,
    DeferredToolRequests,
    PendingCall,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
)
from turnbuckle.turn.run_context import RunContext

_SCREENFUL = 30
_ASKED_HERE = ("approval", "outcome_unknown")
_CHOICES = {
    "grantable": "Run {}? [y]es, [a]lways, [n]o and why, [l]ater:",
    "plain": "Run {}? [y]es, [n]o and why, [l]ater:",
    "repeat": "Run {} a second time? [r]epeat it, [n]o and why, [l]ater:",
    "unknown": "What about {}? It [h]appened and the result, [r]epeat it, [n]o, [l]ater:",
}
"""A repeat is approved with a different key from an ordinary call, so nobody approves one by habit."""


class _Answerer(AbstractCapability[Any]):
    def _contributions(self) -> list[Contribution]:
        return [replace(part, needed_to_resume=False) for part in super()._contributions()]


class Unattended(_Answerer):
    """Denies each call that would wait for a yes or no."""

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> dict[str, Answer]:
        refusal = "This run is unattended, so nobody can approve the call. Carry on without it."
        return {
            call.id: ToolDenied(f"{refusal} {call.reason}", "unattended")
            for call in requests
            if call.kind in _ASKED_HERE
        }


class Interview(_Answerer):
    """Asks the person at the terminal each question. There is no default answer: Enter asks again."""

    def __init__(self, who: Who, display: Display, *, keeps_grants: bool) -> None:
        self._signature = who.signature()
        self._display = display
        self._keeps_grants = keeps_grants
        self._asking: asyncio.Task[dict[str, Answer]] | None = None
        self.interrupted = False
        """Whether Ctrl-C dismissed a question. That question still waits."""

    def interrupt(self) -> bool:
        """Dismiss the question on the screen without an answer. Return whether there was one."""
        if self._asking is None or not self._asking.cancel():
            return False
        self.interrupted = True
        return True

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> dict[str, Answer] | None:
        from turnbuckle.cli._keyboard import Interrupted

        # Do not ask about a script's call, since its time limit would run out while a person reads.
        if ctx.tool_call_id:
            return None
        self._asking = asyncio.create_task(self._ask_each(requests))
        try:
            return await self._asking
        except Interrupted:
            self.interrupted = True
        except asyncio.CancelledError:
            if not self.interrupted:
                raise
        return None

    async def _ask_each(self, calls: DeferredToolRequests) -> dict[str, Answer]:
        answers = {call.id: await self._ask(call) for call in calls if self._may_answer(call)}
        self._display.begin()
        # Drop answers to expired questions. They would be refused, and the gate denies those calls anyway.
        return {call.id: answer for call in calls if (answer := answers.get(call.id)) and not call.expired}

    def _may_answer(self, call: PendingCall) -> bool:
        approval = ToolApproved(**self._signature)
        try:
            check_answerer(call, approval)
        except UserError:
            return False
        return call.kind in _ASKED_HERE and all(vote.by != approval.by for vote in call.votes)

    async def _ask(self, call: PendingCall) -> Answer | None:
        from turnbuckle.cli._keyboard import ask

        form, signature = self._form(call), self._signature
        self._display.end_line()
        _show(call, offers_always=form == "grantable")
        while (line := await ask(_CHOICES[form].format(exact(call.tool_name)))) is not None:
            word, _, rest = line.partition(" ")
            match form, word.lower().rstrip(","), rest.strip():
                case "plain" | "grantable", "y" | "yes", "":
                    return ToolApproved(**signature)
                case "grantable", "a" | "always", "":
                    return ToolApproved(always=True, **signature)
                case "repeat" | "unknown", "r" | "repeat" | "again", "":
                    return ToolApproved(repeat=True, **signature)
                case "unknown", "h" | "happened", result:
                    return ToolOutcome(result or "It happened.", **signature)
                case _, "n" | "no", why:
                    return ToolDenied(why or ToolDenied().message, **signature)
                case _, "l" | "later", _:
                    break
        return None

    def _form(self, call: PendingCall) -> str:
        if call.kind == "outcome_unknown":
            return "unknown"
        if call.repeats:
            return "repeat"
        return "grantable" if self._keeps_grants and not why_not_always(call) else "plain"


def _show(call: PendingCall, *, offers_always: bool) -> None:
    """Print the question. An edit is shown as a diff, in place of the arguments that describe it."""
    diff = diff_of(call.tool_name, call.args, call.targets) if "file.write" in call.effects else None
    changes, shown = diff or ([], ())
    lines = [*argument_lines(call, without=shown), *fact_lines(call)]
    if offers_always:
        lines.append(f"  always:  {what_always_allows(call, AlwaysAllow())}")
    say(f"\n{heading(call)}", "bold red" if call.repeats else "bold yellow")
    for style, run in groupby(changes, style_of):
        say("\n".join(f"    {line}" for line in run), style)
    say("\n".join(lines))
    if (length := sum(map(len, (*changes, *lines)))) > 3 * LONG or len(changes) > _SCREENFUL:
        say(f"That is {length:,} characters. Scroll up to read them all.", "yellow")
