"""Formats the calls that a turn waits on, and the commands that answer them."""

from __future__ import annotations

from collections.abc import Iterable

from turnbuckle.cli._options import Where
from turnbuckle.cli._terminal import exact, literal, moment
from turnbuckle.gate._answers import STORED_GRANT_LIFETIME
from turnbuckle.gate._ledger import now
from turnbuckle.gate._reviews import describe_all, standing
from turnbuckle.turn.pending import AlwaysAllow, PendingCall
from turnbuckle.turn.people import Principal

LONG = 400
_HEADINGS = {
    "approval": "{} needs approval",
    "outcome_unknown": "{} was cut off, and may or may not have had its effect",
    "external": "{} waits for a result from outside",
    "handoff": "The prompt waits for a reply",
}
_GATE_GOES_ON = "Its program acts on the answer when it makes the call again."


def describe(call: PendingCall) -> str:
    """Describe a call with all its arguments. Long ones come first, so short ones stay on screen."""
    return "\n".join([heading(call), *argument_lines(call), *fact_lines(call)])


def heading(call: PendingCall) -> str:
    repeat = ", and would REPEAT an earlier attempt" if call.repeats and call.kind == "approval" else ""
    return f"{_HEADINGS[call.kind].format(exact(call.tool_name))}{repeat} ({call.id})"


def argument_lines(call: PendingCall, without: Iterable[str] = ()) -> list[str]:
    names = [] if call.kind == "handoff" else [name for name in call.args if name not in without]
    shown = [f"    {_key(name)} = {literal(call.args[name])}" for name in names]
    return sorted(shown, key=lambda line: len(line) <= LONG)


def fact_lines(call: PendingCall) -> list[str]:
    review = describe_all(call.reviews)
    facts = {
        "via": " > ".join(call.path),
        "asker": _person(call.requester) if call.requester else "",
        "effects": ", ".join(call.effects),
        "targets": targets(call),
        "why": call.reason.removesuffix(review).rstrip(),
        "read": f"untrusted text from {', '.join(map(_cut, call.labels))}" if call.labels else "",
        "budget": f"approving goes past {', '.join(call.over_budget)}" if call.over_budget else "",
        "review": review,
        "votes": (", ".join(v.by or "unnamed" for v in standing(call.votes, now())) or "none yet")
        if call.reviews
        else "",
        "repeats": repeated(call),
        "expires": moment(call.expires_at) if call.expires_at else "",
    }
    return [f"  {name + ':':<9}{exact(text)}" for name, text in facts.items() if text]


def targets(call: PendingCall) -> str:
    return ", ".join(literal(target[:LONG]) + "..." * (len(target) > LONG) for target in call.targets)


def repeated(call: PendingCall) -> str:
    """Describe the earlier attempt that approving would repeat, and what became of it."""
    if not (earlier := call.repeats):
        return ""
    same = call.kind == "outcome_unknown" or earlier.digest == call.digest
    # The holder of a `once` target is shown to other sessions, so it comes without its arguments.
    other = "on the same target" if earlier.kind == "once" else f"with {_cut(literal(earlier.args))}"
    what = "this very call" if same else f"a call {other}"
    where = f" in session {earlier.session_id}" if earlier.session_id else ""
    others = f" There are {len(call.also_repeats) + 1} such attempts." if call.also_repeats else ""
    return f"{what}{where}. {earlier.reason}{others}"


def why_not_always(call: PendingCall) -> str | None:
    """Return why a stored grant would not let this call run, or None if it would."""
    obstacles = {
        "repeats an earlier attempt": call.repeats or call.kind != "approval",
        "is under review": call.reviews,
        "goes past a budget": call.over_budget,
        "follows untrusted text": call.labels,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def what_always_allows(call: PendingCall, terms: AlwaysAllow, days: float | None = None) -> str:
    """Describe the grant that `terms` would store."""
    covers = "with these same arguments"
    if call.targets:
        only_target = len(call.args) == 1
        covers = f"on {targets(call)}" + ("" if only_target else ", whatever its other arguments")
    scope = "this session" if terms.scope == "session" else "every session of this tenant"
    return f"{exact(call.tool_name)} {covers}, in {scope}, for {days or STORED_GRANT_LIFETIME.days:g} days"


def _person(who: Principal) -> str:
    return who.id + (f" of {who.tenant}" if who.tenant else "")


def _cut(text: str) -> str:
    return text[:LONG] + "..." * (len(text) > LONG)


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else literal(name)


def answer_commands(where: Where, session: str, call: PendingCall) -> list[str]:
    who = _reviewer_flags(call)

    def command(verb: str, *more: str) -> str:
        return where.command(verb, session, call.id, *more, *who)

    match call.kind:
        case "approval":
            return [command("approve") + "  # to do it a second time" * bool(call.repeats), command("deny")]
        case "outcome_unknown":
            return [
                command("report", "RESULT") + "  # if it happened",
                command("approve") + "  # to run it again",
                command("deny") + "  # to give up",
            ]
        case "external":
            return [command("report", "RESULT"), command("deny")]
        case "handoff":
            return [where.command("resume", session, "--reply", "FILE")]


def _reviewer_flags(call: PendingCall) -> list[str]:
    """Return the flags that a review needs. The role is a placeholder, so pasting does not claim one."""
    if not call.reviews:
        return []
    tenant = ["--tenant", call.requester.tenant] if call.requester and call.requester.tenant else []
    role = ["--role", "ROLE"] if any(review.roles for review in call.reviews) else []
    return ["--principal", "NAME", *tenant, *role]


def way_on(where: Where, session: str, calls: Iterable[PendingCall], *, standalone: bool = False) -> str:
    """Describe each call with the commands that answer it, and then how to continue the session."""
    calls = list(calls)
    blocks = [
        f"{describe(call)}\nAnswer with:\n  " + "\n  ".join(answer_commands(where, session, call))
        for call in calls
    ]
    if standalone:
        blocks.append(_GATE_GOES_ON)
    elif not calls or any(call.kind != "handoff" for call in calls):
        blocks.append(f"{'Then carry' if calls else 'Carry'} on with:\n  {where.command('resume', session)}")
    return "\n\n".join(blocks)
