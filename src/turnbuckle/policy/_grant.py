"""A grant: standing permission for an effect, within limits."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Any

from turnbuckle._text import canonical_json, to_json
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._glob import has_wildcard
from turnbuckle.policy._rule import Rule, names_effect
from turnbuckle.policy._spelling import MAX_TARGET
from turnbuckle.policy._when import When, read_when

if TYPE_CHECKING:
    from turnbuckle.policy._hosts import HostScope
    from turnbuckle.policy._targets import PathScope, TextScope


@dataclass(frozen=True, init=False)
class Grant(Rule):
    """Allows `effect`, a name or a glob such as "payments.*", without asking.

    With `targets` or `exclude`, a call must have targets, and each must match a pattern in `targets` and none
    in `exclude`. Targets are paths for `file.*` effects, hosts for `network.*`, commands for `shell.*`, and
    otherwise mail addresses or plain text. Relative paths start from the current working directory.

    `when` holds tests that the arguments must pass. Under `Policy(untrusted="ask")`, only a grant with
    `after_untrusted=True` covers a call once the session has read untrusted text.

    `session_id` limits the grant to that session and its delegations. The store counts `max_uses` under `id`.
    By default `id` is derived from every field but `reason`, so changing a field starts a new count.
    """

    targets: tuple[str, ...] | None
    exclude: tuple[str, ...]
    expires_at: datetime | None
    max_uses: int | None
    session_id: str | None
    reason: str | None
    id: str
    when: When | None
    after_untrusted: bool

    _noun = "A grant"

    def __init__(
        self,
        effect: str,
        *,
        targets: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        expires_at: datetime | date | str | None = None,
        max_uses: int | None = None,
        session_id: str | None = None,
        reason: str | None = None,
        id: str | None = None,
        when: Mapping[str, Mapping[str, Any]] | None = None,
        after_untrusted: bool = False,
    ) -> None:
        with _check.inside("effect"):
            _check.effect("A grant's effect", effect, warns_of_dot=True)
        with _check.inside("targets"):
            if targets is not None and not (targets := _check.texts("a grant's targets", targets)):
                raise UserError(
                    f"The grant for {effect!r} has no targets. To allow any, leave `targets` out."
                )
        with _check.inside("exclude"):
            exclude = _check.texts("a grant's excludes", exclude)
        if max_uses is not None and (type(max_uses) is not int or not 0 < max_uses < 2**31):
            with _check.inside("max_uses"):
                raise UserError(
                    f"max_uses must be a whole number from 1 to {2**31 - 1}, not {max_uses!r:.80}."
                )
        _check.optional_text("A grant", "session_id", session_id)
        _check.optional_text("A grant", "reason", reason)
        _check.rule_id("A grant", id)
        with _check.inside("after_untrusted"):
            _check.instance("after_untrusted", after_untrusted, bool)
        with _check.inside("expires_at"):
            expires_at = None if expires_at is None else _moment(expires_at)
        targets, exclude, scope = _scope(effect, targets, exclude)
        when = read_when(when)
        terms = [effect, sorted({*(targets or ())}), sorted({*exclude}), expires_at, max_uses, session_id]
        # Added only when set, so that the ids of other grants, and their stored counts, do not change.
        if when or after_untrusted:
            terms.append(canonical_json([dict(when or {}), after_untrusted]).decode())
        self._scope: TextScope | PathScope | HostScope | None
        vars(self).update(
            effect=effect,
            targets=targets,
            exclude=exclude,
            expires_at=expires_at,
            max_uses=max_uses,
            session_id=session_id,
            reason=reason,
            id=id or f"g_{hashlib.sha256(to_json(terms)).hexdigest()[:16]}",
            when=when,
            after_untrusted=after_untrusted,
            _scope=scope,
        )

    def is_for(self, effect: str) -> bool:
        return names_effect(self.effect, effect)

    def obstacle(
        self, targets: Sequence[str], session_ids: Sequence[str] = (), *, now: datetime | None = None
    ) -> str | None:
        """Return why this grant does not cover these targets in this session, or None.

        `when` is checked separately.
        """
        if lapse := self._lapse(session_ids, now):
            return lapse
        if self._scope is None:
            return None
        if not targets:
            return "is for certain targets and this call names none"
        if all(len(target) <= MAX_TARGET and self._scope.admits(target) for target in targets):
            return None
        return "does not cover this target" if len(targets) == 1 else "does not cover all of these targets"

    def _lapse(self, session_ids: Sequence[str], now: datetime | None) -> str | None:
        if self.session_id is not None and self.session_id not in session_ids:
            return "is for another session"
        if self.expires_at is not None and (now or datetime.now(UTC)) >= self.expires_at:
            return f"expired at {self.expires_at:%Y-%m-%d %H:%M:%S} UTC"
        return None


def _scope(
    effect: str, targets: tuple[str, ...] | None, exclude: tuple[str, ...]
) -> tuple[tuple[str, ...] | None, tuple[str, ...], TextScope | PathScope | HostScope | None]:
    """The patterns as they will be matched, and what matches them."""
    if targets is None and not exclude:
        return None, (), None
    from turnbuckle.policy import _mail
    from turnbuckle.policy._hosts import HostScope
    from turnbuckle.policy._targets import CommandScope, PathScope, TextScope, anchor

    family = effect.partition(".")[0].lower()
    if has_wildcard(family):
        raise UserError(
            f"A grant for {effect!r} cannot have targets or excludes, since paths, hosts and commands are "
            "matched differently. Make one grant for each family, such as 'file.*'."
        )
    if family == "file":
        targets = targets and tuple(map(anchor, targets))
        exclude = tuple(anchor(pattern, excluding=True) for pattern in exclude)
        return targets, exclude, PathScope(targets, exclude)
    if family == "network":
        return targets, exclude, HostScope(targets, exclude)
    if family == "shell":
        return targets, exclude, CommandScope(targets, exclude)
    for_mail = family in _mail.FAMILIES
    if any(_mail.is_pattern(pattern, for_mail=for_mail) for pattern in (*(targets or ()), *exclude)):
        return targets, exclude, _mail.AddressScope(targets, exclude, for_mail=for_mail)
    return targets, exclude, TextScope(targets, exclude)


def _moment(value: object) -> datetime:
    """Return an expiry in UTC. A date with no time means the start of that day in UTC."""
    if isinstance(value, str):
        try:
            value = (datetime if len(value) > len("2030-01-31") else date).fromisoformat(value)
        except ValueError:
            raise UserError(f"expires_at must look like 2030-01-31T09:00:00Z, not {value!r:.80}.") from None
    if not isinstance(value, date):
        raise UserError(f"expires_at must be a moment, such as datetime.now(UTC) + delay, not {value!r:.80}.")
    if not isinstance(value, datetime):
        return datetime(value.year, value.month, value.day, tzinfo=UTC)
    if value.utcoffset() is None:
        raise UserError(f"expires_at ({value}) has no time zone. Add tzinfo=UTC, or a 'Z' in a spec.")
    return datetime.combine((utc := value.astimezone(UTC)).date(), utc.timetz())  # never a YAML subclass
