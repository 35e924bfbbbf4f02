"""Decides a shell command that no grant covers whole, part by part.

Every simple command needs a grant, and each file that it redirects to is a `file.write`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from turnbuckle.policy._action import Action, Decision
from turnbuckle.policy._arguments import show
from turnbuckle.policy._decide import Deliberation, strictest
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._policy import WRITE
from turnbuckle.policy._shell import Command, Script, Unparsed, has_syntax, parse
from turnbuckle.policy._targets import CommandScope


def decide_commands(whole: Deliberation, effect: str, grants: Sequence[Grant]) -> Decision | None:
    """Decide a command by its parts. Return None if they add nothing to the decision on the whole command."""
    action = whole.action
    if not any(map(has_syntax, action.targets)):
        return None
    scopes = _usable(whole, grants)
    try:
        scripts = list(map(parse, action.targets))
    except Unparsed as error:
        lack = f"No grant allows {effect} for a command with {error}"
        return whole.fall_back(effect, lack) if scopes else None
    writes = [
        _decide_write(whole, file, path)
        for script in scripts
        for file, path in script.places(action.folder).items()
    ]
    if not scopes:
        return next((decision for decision in writes if decision.verdict == "deny"), None)
    return strictest([*_decide_each(whole, effect, scripts, scopes), *writes])


def _usable(whole: Deliberation, grants: Sequence[Grant]) -> list[tuple[Grant, CommandScope]]:
    """The grants that may cover a part, unlimited ones first. An exclude may be for the whole command."""
    action = whole.action
    usable = [
        (grant, grant._scope)
        for grant in grants
        if isinstance(grant._scope, CommandScope)
        and (grant.when is None or grant.when.holds(whole.arguments))
        and (grant.after_untrusted or not whole.distrustful)
        and not (grant.id in whole.spent or grant._lapse(action.session_ids, action.now))
        and not any(map(grant._scope.excludes, action.targets))
    ]
    return sorted(usable, key=lambda pair: pair[0].max_uses is not None)


def _decide_each(
    whole: Deliberation, effect: str, scripts: list[Script], scopes: list[tuple[Grant, CommandScope]]
) -> list[Decision]:
    decisions = []
    taken: set[str] = set()  # one use of a limited grant pays for one command
    for script in scripts:
        alone = len(script.commands) == 1
        for command in script.commands:
            fitting = [grant for grant, scope in scopes if scope.covers(command, alone=alone)]
            grant = next((grant for grant in fitting if grant.id not in taken), None)
            if grant is None:
                why = " (a grant with max_uses covers one command of a call)" if fitting else _note(command)
                return [whole.fall_back(effect, f"No grant allows {effect} for {show(command.text)}{why}")]
            if grant.max_uses:
                taken.add(grant.id)
            decisions.append(whole.allow(effect, grant))
    return decisions


def _note(command: Command) -> str:
    if command.runs_input:
        return " (it may run what is piped into it)"
    if command.changes_shell:
        return " (it may change what other commands do)"
    if command.masked is None and has_syntax(command.text):
        return " (its quoted text may be run as code)"
    return ""


def _decide_write(whole: Deliberation, file: str, path: str | None) -> Decision:
    part = Deliberation(
        whole.policy, writing(whole.action, [path] if path else []), whole.matrix, whole.spent
    )
    part.charged = whole.charged
    decision = part.decide()
    where = "" if path else ", in a folder that is not known"
    return replace(decision, reason=f"The command writes to {show(file)}{where}. {decision.reason}")


def writing(action: Action, files: Iterable[str]) -> Action:
    return replace(
        action, effects=(WRITE,), targets=tuple(files), requires_approval=False, brings_grant=False
    )


def files_written(action: Action) -> list[str]:
    """Return the files that a command redirects to, as absolute paths where known.

    An unparsed command gives none.
    """
    files: list[str] = []
    for target in action.targets:
        if ">" in target:
            with suppress(Unparsed):
                files += (path or file for file, path in parse(target).places(action.folder).items())
    return files
