"""Attempts that may have taken effect unnoticed, and the later calls that would repeat them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Literal

from msgspec.structs import replace

from turnbuckle._text import canonical_json
from turnbuckle.gate._request import CallRequest
from turnbuckle.policy._spelling import loosely
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import EarlierAttempt

_READS = frozenset(("file.read", "memory.read"))

INTERRUPTED = "was interrupted, and may already have taken effect"
FAILED = "failed, but may have taken effect first"
NOT_DELIVERED = "may have taken effect, but its result never reached its caller"
UNREPORTED = "has not reported its outcome yet, and may have taken effect"
FINISHED = "finished in a turn that then failed or was cancelled"
ACTED = "has already done so, or may have"
ALREADY_RAN = "already ran"


def can_be_in_doubt(effects: Iterable[str]) -> bool:
    """Whether repeating a call with these effects could do harm. Reads and calls with no effects cannot."""
    return not _READS.issuperset(effects)


def attempt_id(turn_id: str, intent: Intent) -> str:
    name = f"{turn_id}:{intent.tool_call_id}:{intent.attempt}"
    return sha256(name.encode()).hexdigest()[:16]


def idempotency_key(turn_id: str, intent: Intent) -> str:
    """Return the attempt's key.

    A repeat reuses the earlier attempt's key, so that the remote service can recognise it.
    """
    if intent.repeats and intent.repeats.idempotency_key:
        return intent.repeats.idempotency_key
    return sha256(f"{turn_id}:{intent.tool_call_id}:{intent.digest}".encode()).hexdigest()[:32]


def earlier_attempt(
    turn_id: str, intent: Intent, fate: str, kind: Literal["in_doubt", "finished", "once"] = "in_doubt"
) -> EarlierAttempt:
    """The attempt as a later question shows it. `fate` is one of the phrases above."""
    return EarlierAttempt(
        id=attempt_id(turn_id, intent),
        tool_call_id=intent.tool_call_id,
        tool_name=intent.tool_name,
        args=intent.args,
        targets=intent.targets,
        digest=intent.digest,
        sent=intent.sent,
        idempotency_key=idempotency_key(turn_id, intent),
        kind=kind,
        reason=f"It {fate}.",
    )


def doubted_again(attempt: EarlierAttempt) -> EarlierAttempt:
    """A doubt about one attempt may have been settled, and a new cause for doubt must not count as that."""
    return replace(attempt, id=f"{attempt.id}-{attempt.kind}")


def repeated_by(request: CallRequest, attempts: Iterable[EarlierAttempt]) -> list[EarlierAttempt]:
    """Return the attempts that this request would repeat: similar, then identical, each oldest first."""
    if request.safe_to_repeat or not can_be_in_doubt(request.effects):
        return []
    # Format 1 kept a doubt as a digest alone, with no tool's name.
    candidates = [each for each in attempts if each.tool_name in (request.tool_name, "")]
    if not candidates:
        return []
    sent, targets = value_digests(request.args if request.sent is None else request.sent), _names(request)
    if request.targets_name_the_tool:
        targets = set()
    identical, similar = [], []
    for attempt in candidates:
        if attempt.digest == request.digest:
            identical.append(attempt)
        elif attempt.tool_name:
            theirs = value_digests(attempt.args) if attempt.sent is None else attempt.sent
            ours_and_theirs = bool(targets and attempt.targets)
            if ours_and_theirs and targets.isdisjoint(_names(attempt)):
                continue
            if theirs == sent:
                identical.append(attempt)
            elif attempt.kind != "finished" and (ours_and_theirs or _one_extends_the_other(sent, theirs)):
                similar.append(attempt)
    return similar + identical


def settled_by(request: CallRequest, repeated: Sequence[EarlierAttempt]) -> tuple[str, ...]:
    """Return the ids of the doubts that end if this repeat succeeds, because it does all that they did."""
    keys, targets = ("", repeated[-1].idempotency_key), _names(request)
    return tuple(
        attempt.id
        for attempt in repeated
        if attempt.kind != "once" and attempt.idempotency_key in keys and _names(attempt) <= targets
    )


def repeat_warning(request: CallRequest, attempt: EarlierAttempt) -> str:
    """Why a call that repeats `attempt` asks, for its approver."""
    fate = attempt.reason.removeprefix("It ")
    if attempt.kind == "once":
        return f"This tool acts once on each target, and an earlier call {fate}"
    if attempt.digest == request.digest:
        return f"An identical call in this session {fate}"
    if attempt.targets and request.targets:
        return f"An earlier call on the same target {fate}"
    return f"An earlier call with these arguments {fate}"


def once_keys(request: CallRequest, tenant: str | None) -> list[str]:
    """Return the keys that a `once` call claims: one per target or, with none, one for its arguments."""
    sent = request.args if request.sent is None else request.sent
    subjects: Sequence[object] = sorted(_names(request)) or [value_digests(sent)]
    return [sha256(canonical_json([tenant, request.tool_name, each])).hexdigest() for each in subjects]


def seen_by(request: CallRequest, holder: EarlierAttempt) -> EarlierAttempt:
    """The holder with only the targets that this request names too.

    It is copied into the request's session, which erasing the holder's session does not reach.
    """
    names = _names(request)
    return replace(holder, targets=tuple(target for target in holder.targets if loosely(target) in names))


def value_digests(args: Mapping[str, Any]) -> dict[str, str]:
    """Return a short digest of each argument. Numbers compare by value, so 50 and 50.0 are the same."""
    return {name: sha256(canonical_json(_by_value(value))).hexdigest()[:16] for name, value in args.items()}


def _by_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _by_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_by_value(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _one_extends_the_other(ours: Mapping[str, str], theirs: Mapping[str, str]) -> bool:
    """Whether one set of arguments contains the other.

    A model that retries often adds or drops an optional one.
    """
    return ours.items() <= theirs.items() or theirs.items() <= ours.items()


def _names(call: CallRequest | EarlierAttempt) -> set[str]:
    return set(map(loosely, call.targets))
