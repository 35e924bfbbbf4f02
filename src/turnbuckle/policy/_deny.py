"""A denial that depends on a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnbuckle.policy import _check
from turnbuckle.policy._arguments import Arguments
from turnbuckle.policy._rule import Rule
from turnbuckle.policy._when import NO, When, read_when


@dataclass(frozen=True, init=False)
class Deny(Rule):
    """Denies `effect`, a name or a glob, when the arguments pass the tests in `when`. It beats every grant.

    The rule applies if any one item of a list passes the tests. It also applies if a value is missing, of
    another type or not finite. `reason` is added to what the model is told.
    """

    when: When | None
    reason: str | None

    _noun = "A denial"

    def __init__(
        self, effect: str, *, when: Mapping[str, Mapping[str, Any]] | None = None, reason: str | None = None
    ) -> None:
        vars(self).update(
            effect=_check.effect("A denial's effect", effect),
            when=read_when(when),
            reason=_check.optional_text("A denial", "reason", reason),
        )

    def _objection(self, effect: str, arguments: Arguments) -> str | None:
        """Why this denies the call, or None if it does not."""
        if self.when is not None and self.when.fit(arguments, empty_list=NO) is NO:
            return None
        because = "" if self.when is None else f" because {self.when.why(arguments)}"
        return f"The policy denies {effect}{because}. {self.reason or ''}".rstrip()
