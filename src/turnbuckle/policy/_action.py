"""What a policy is asked about, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal

from turnbuckle._record import Record
from turnbuckle.turn.people import Principal
from turnbuckle.turn.shared import GrantUse


class Action(Record, frozen=True, kw_only=True):
    """A call, with its final arguments, as the policy sees it."""

    tool_name: str
    effects: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    requires_approval: bool = False
    brings_grant: bool = False
    """True if the capability that owns the tool grants its effects. A strict policy ignores this."""
    session_ids: tuple[str, ...] = ()
    """The session and its ancestors."""
    args: Any = None
    """The validated arguments: a mapping by name, or the one object whose fields stand in for them."""
    principal: Principal | None = None
    """Who asked for the turn."""
    labels: tuple[str, ...] = ()
    """The sources of untrusted text that the session has read."""
    prompts: Callable[[], Iterable[str]] | None = None
    """Returns the prompts of the session's user. It is called only for a `from_user` test."""
    now: datetime | None = None
    """The time to decide at. None reads the clock."""
    folder: str | None = None
    """The absolute path in which a shell command starts. Without it, no path pattern covers `> out.txt`."""


class Decision(Record, frozen=True):
    verdict: Literal["allow", "ask", "deny"]
    reason: str
    """Why, for the approver or for the model that is denied. It quotes only values that a rule tests."""
    allowed_by: str | None = None
    """What allowed the call, if the verdict is "allow". Several sources are joined by ", "."""
    spend: tuple[GrantUse, ...] = ()
    """The uses to charge if the call runs."""
    grants: tuple[str, ...] = ()
    """The ids of the grants that cover the call, even if its tool always requires approval."""


def denial_for(error: Exception) -> Decision:
    """Return the denial for an error while deciding.

    The error's text may hold arguments, so it is left out.
    """
    return Decision("deny", f"The policy could not be applied ({type(error).__name__}).")
