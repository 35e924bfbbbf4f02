"""Chains of receipts: sealing, verifying, and the JSON Lines form.

A hash covers a receipt's compact UTF-8 JSON, keys sorted, without `hash` and without fields that are at
their defaults. So `Receipt` can gain a field and old chains still verify.
"""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from turnbuckle._decoding import unix_lines
from turnbuckle._record import Record
from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._redact import MAX_ITEMS, MAX_TEXT, redact, redact_text
from turnbuckle.turn.receipt import Receipt, with_unknown_fields

Problem: TypeAlias = Literal["altered", "removed", "reordered", "unkeyed", "needs-key"]
_Fault: TypeAlias = tuple[Problem, int, str]

MAX_DEPTH = 100

_canonical = msgspec.json.Encoder(order="sorted").encode


class Verification(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What `verify` found. It is true if the chains hold; otherwise it names the first entry that fails."""

    ok: bool
    count: int
    """How many receipts held, up to the first that did not."""
    message: str
    problem: Problem | None = None
    session_id: str | None = None
    sequence: int | None = None
    heads: dict[str, str] = {}
    """If `ok`, each session's last hash. Keep them elsewhere and pass them to a later `verify`."""

    def __bool__(self) -> bool:
        return self.ok


def _digest(unhashed: Receipt, key: bytes | None) -> str:
    try:
        data = _canonical(unhashed)
    except UnicodeEncodeError:  # a lone surrogate in a name or id: hash what a store would keep of it
        data = _canonical(to_plain(unhashed))
    return hmac.digest(key, data, "sha256").hex() if key else hashlib.sha256(data).hexdigest()


def seal(receipt: Receipt, previous: Receipt | None, key: bytes | None) -> Receipt:
    """`receipt`, redacted and chained to the session's `previous` one. With a key, the hash is an HMAC."""
    targets = [redact_text(target, limit=MAX_TEXT) for target in receipt.targets[:MAX_ITEMS]]
    if len(receipt.targets) > MAX_ITEMS:
        targets.append(f"[cut: {len(receipt.targets) - MAX_ITEMS} more items]")
    unhashed = replace(
        receipt,
        created_at=receipt.created_at.astimezone(UTC),
        effects=tuple(receipt.effects),
        targets=tuple(targets),
        args=redact(receipt.args),
        reason=receipt.reason and redact_text(receipt.reason, limit=MAX_TEXT),
        sequence=previous.sequence + 1 if previous else 1,
        keyed=bool(key),
        previous_hash=previous.hash if previous else "",
        hash="",
    )
    return replace(unhashed, hash=_digest(unhashed, key))


def verify(
    receipts: Iterable[Receipt], key: str | bytes | None = None, *, heads: Mapping[str, str] | None = None
) -> Verification:
    """Check whole chains, each in its own order. Several sessions may be interleaved.

    With a key, every receipt must have been sealed with it. A chain that has lost its end is still a
    chain: to notice that, pass `heads`, a hash for each session that its chain must still contain.
    """
    key = _check.receipt_key(key)
    receipts = list(receipts)
    unseen = dict(heads or {})
    last: dict[str, Receipt] = {}
    for count, receipt in enumerate(receipts):
        session = receipt.session_id
        if fault := _seal_fault(receipt, key) or _link_fault(receipt, last.get(session), receipts):
            return _failure(count, session, *fault)
        last[session] = receipt
        if unseen.get(session) == receipt.hash:
            del unseen[session]
    for session in unseen:
        sequence = last[session].sequence + 1 if session in last else 1
        why = "is missing, or the chain was rewritten: it never reaches the expected head"
        return _failure(len(receipts), session, "removed", sequence, why)
    return Verification(
        ok=True,
        count=len(receipts),
        message=f"Verified {_count(len(receipts), 'receipt')} in {_count(len(last), 'session')}.",
        heads={session: receipt.hash for session, receipt in last.items()},
    )


def _seal_fault(receipt: Receipt, key: bytes | None) -> _Fault | None:
    if receipt.keyed and not key:
        return "needs-key", receipt.sequence, "was sealed with a key, and cannot be checked without it"
    if key and not receipt.keyed:
        return "unkeyed", receipt.sequence, "was not sealed with a key, so anyone could have written it"
    if receipt.hash.isascii() and hmac.compare_digest(receipt.hash, _digest(replace(receipt, hash=""), key)):
        return None
    return "altered", receipt.sequence, "was altered, or sealed with another key" if key else "was altered"


def _link_fault(receipt: Receipt, previous: Receipt | None, everything: Sequence[Receipt]) -> _Fault | None:
    due = previous.sequence + 1 if previous else 1
    if receipt.sequence < due:
        return "reordered", receipt.sequence, f"appears again where receipt {due} is due"
    if receipt.sequence > due:
        if any(other.session_id == receipt.session_id and other.sequence == due for other in everything):
            return "reordered", due, f"is out of order: it comes after receipt {receipt.sequence}"
        return "removed", due, f"was removed: receipt {receipt.sequence} stands in its place"
    if receipt.previous_hash != (previous.hash if previous else ""):
        return "altered", max(due - 1, 1), f"is not what receipt {due} was chained to: one was replaced"
    return None


def _failure(count: int, session_id: str, problem: Problem, sequence: int, why: str) -> Verification:
    message = f"Receipt {sequence} of session {session_id!r} {why}."
    return Verification(
        ok=False, count=count, message=message, problem=problem, session_id=session_id, sequence=sequence
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def to_json_lines(receipts: Iterable[Receipt]) -> str:
    """One receipt on each line, in ASCII, so that no terminal or editor acts on what a model wrote."""
    import json

    return "".join(json.dumps(to_plain(receipt), separators=(",", ":")) + "\n" for receipt in receipts)


def from_json_lines(text: str | bytes) -> list[Receipt]:
    """Read an export. Raises `UserError`, naming the line, for one that is not a receipt.

    A receipt with an unknown field is returned, and `verify` reports it as altered.
    """
    import json

    if isinstance(text, bytes):
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError as error:
            raise UserError(f"The receipts are not UTF-8 or UTF-16 text: {error}") from None
    receipts = []
    for number, line in enumerate(unix_lines(text).split("\n"), 1):
        if line := line.removeprefix("\ufeff").strip():
            try:
                receipts.append(_read(json.loads(line, object_pairs_hook=_without_repeats)))
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                raise UserError(f"Line {number} is not a receipt: {error}") from None
    return receipts


def _read(data: Any) -> Receipt:
    if _is_deeper(data, MAX_DEPTH):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return with_unknown_fields(msgspec.convert(data, Receipt), data)


def _is_deeper(data: Any, levels: int) -> bool:
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in items)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):  # a person would read the first value, and the hash would cover the last
        raise ValueError("it has a key twice")
    return data
