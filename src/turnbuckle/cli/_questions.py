"""Showing the calls that a turn waits on, and asking about them at a terminal."""

from __future__ import annotations

import getpass
from collections.abc import Iterable

from turnbuckle.cli._options import Where
from turnbuckle.cli._terminal import ask, exact, literal, moment, say
from turnbuckle.turn.pending import Answer, PendingCall, ToolApproved, ToolDenied, ToolOutcome

_LONG = 400
_HEADINGS = {
    "approval": "{} needs approval",
    "outcome_unknown": "{} was cut off, and may or may not have had its effect",
    "external": "{} waits for a result from outside",
    "handoff": "The prompt waits for a reply",
}
_CHOICES = {
    "approval": "Run {}? [y]es, [n]o and why, [l]ater:",
    "outcome_unknown": "What about {}? It [h]appened and the result, run it [a]gain, [n]o, [l]ater:",
}


def user() -> str:
    """Who answers, for the receipt."""
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return "terminal"


def describe(call: PendingCall) -> str:
    """With every argument in full. Long ones come first, so that none pushes a short one out of sight."""
    shown = [f"{_key(name)} = {literal(value)}" for name, value in call.args.items()]
    arguments = [] if call.kind == "handoff" else sorted(shown, key=lambda line: len(line) <= _LONG)
    facts = {
        "via": " > ".join(call.path),
        "effects": ", ".join(call.effects),
        "targets": ", ".join(
            literal(target[:_LONG]) + "..." * (len(target) > _LONG) for target in call.targets
        ),
        "why": call.reason,
        "expires": moment(call.expires_at) if call.expires_at else "",
    }
    return "\n".join(
        [
            f"{_HEADINGS[call.kind].format(exact(call.tool_name))} ({call.id})",
            *(f"    {line}" for line in arguments),
            *(f"  {name + ':':<9}{exact(text)}" for name, text in facts.items() if text),
        ]
    )


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else literal(name)


def answer_commands(where: Where, session: str, call: PendingCall) -> list[str]:
    approve, deny = (where.command(verb, session, call.id) for verb in ("approve", "deny"))
    report = where.command("report", session, call.id, "RESULT")
    match call.kind:
        case "approval":
            return [approve, deny]
        case "outcome_unknown":
            return [f"{report}  # if it happened", f"{approve}  # to run it again", f"{deny}  # to give up"]
        case "external":
            return [report, deny]
        case "handoff":
            return [where.command("resume", session, "--reply", "FILE")]


def way_on(where: Where, session: str, calls: Iterable[PendingCall]) -> str:
    """Each call with the commands that answer it, then the one that carries on."""
    calls = list(calls)
    blocks = [
        "\n".join(
            [describe(call), "Answer with:", *(f"  {c}" for c in answer_commands(where, session, call))]
        )
        for call in calls
    ]
    if not calls or any(call.kind != "handoff" for call in calls):
        blocks.append(f"{'Then carry' if calls else 'Carry'} on with:\n  {where.command('resume', session)}")
    return "\n\n".join(blocks)


def interview(call: PendingCall) -> Answer | None:
    """The user's answer, or None to leave the call waiting. There is no default: Enter asks again."""
    if call.kind not in _CHOICES:
        return None
    say(f"\n{(description := describe(call))}")
    if len(description) > 3 * _LONG:
        say(f"That is {len(description):,} characters. Scroll up to read them all.", "yellow")
    while (line := ask(_CHOICES[call.kind].format(exact(call.tool_name)))) is not None:
        word, _, rest = line.partition(" ")
        match call.kind, word.lower().rstrip(","), rest.strip():
            case ("approval", "y" | "yes", "") | ("outcome_unknown", "a" | "again", ""):
                return ToolApproved(by=user())
            case "outcome_unknown", "h" | "happened", result:
                return ToolOutcome(result or "It happened.", by=user())
            case _, "n" | "no", why:
                return ToolDenied(why, by=user()) if why else ToolDenied(by=user())
            case _, "l" | "later", _:
                break
    return None
