"""Chains of receipts: sealing, verifying, erasing, and the JSON Lines form.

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

_UNVOUCHED: _Fault = ("altered", 1, "is marked as erased, but the receipt of its erasure is missing")

_canonical = msgspec.json.Encoder(order="sorted").encode


class Verification(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What `verify` found.

    It is truthy if every chain is intact. Otherwise it names the first receipt that fails.
    """

    ok: bool
    count: int
    """How many receipts verified before the first failure."""
    message: str
    problem: Problem | None = None
    session_id: str | None = None
    sequence: int | None = None
    heads: dict[str, str] = {}
    """If `ok`, each session's last hash. Keep them elsewhere and pass them to a later `verify`."""
    erased: tuple[str, ...] = ()
    """If `ok`, the sessions that were erased. Their receipts are checked against the erasure's receipt."""

    def __bool__(self) -> bool:
        return self.ok


def _bytes(receipt: Receipt) -> bytes:
    try:
        return _canonical(receipt)
    except UnicodeEncodeError:  # a lone surrogate in a name or id: hash what a store would keep of it
        return _canonical(to_plain(receipt))


def _digest(unhashed: Receipt, key: bytes | None) -> str:
    data = _bytes(unhashed)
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


def erase(receipts: Sequence[Receipt], closing: Receipt, key: bytes | None) -> list[Receipt]:
    """A whole chain without its arguments, targets, reasons and labels, and then `closing`.

    The old hashes stay, so saved heads are still found, but they can no longer be recomputed. `closing` holds
    a digest of what is left instead. So verify the chain first, or this would hide an alteration.
    """
    left = [replace(receipt, args={}, targets=(), reason="", labels=(), erased=True) for receipt in receipts]
    digest = hashlib.sha256(b"".join(map(_bytes, left))).hexdigest()
    return [*left, seal(replace(closing, erases=digest), left[-1] if left else None, key)]


class Chain:
    """Checks one session's receipts as they come, and keeps only the last.

    The whole chain must be sealed with the same one of `keys`, in which None stands for no key.
    """

    def __init__(self, session_id: str, keys: Sequence[bytes | None], head: str | None = None) -> None:
        self.session_id = session_id
        self.keys = keys
        """The keys that fit the receipts so far."""
        self.count = 0
        self.fault: _Fault | None = None
        self.last: Receipt | None = None
        self._unseen_head = head
        self._erased, self._remains = 0, hashlib.sha256()

    def add(self, receipt: Receipt) -> None:
        if self.fault:
            problem, due, _ = self.fault
            if problem == "removed" and receipt.sequence == due and self.last:
                self.fault = "reordered", due, f"is out of order: it comes after receipt {self.last.sequence}"
            return
        self.fault = self._seal_fault(receipt) or self._link_fault(receipt) or self._erasure_fault(receipt)
        self.last = receipt
        self.count += not self.fault
        if receipt.hash == self._unseen_head:
            self._unseen_head = None

    def add_damaged(self) -> None:
        self.fault = self.fault or ("altered", self.count + 1, "is damaged, and cannot be read")

    def end(self) -> Verification:
        """Return the verdict on the chain, once all its receipts have been added."""
        if not self.fault and self._erased and not self.is_erased:
            self.fault = _UNVOUCHED
        if not self.fault and self._unseen_head is not None:
            why = "is missing, or the chain was rewritten: it never reaches the expected head"
            self.fault = "removed", self.count + 1, why
        if self.fault:
            problem, sequence, why = self.fault
            return Verification(
                ok=False,
                count=self.count,
                message=f"Receipt {sequence} of session {self.session_id!r} {why}.",
                problem=problem,
                session_id=self.session_id,
                sequence=sequence,
            )
        return Verification(
            ok=True,
            count=self.count,
            message=verified(self.count, 1, self.is_erased),
            heads={self.session_id: self.last.hash} if self.last else {},
            erased=(self.session_id,) * self.is_erased,
        )

    @property
    def is_erased(self) -> bool:
        return bool(self.last and self.last.erases)

    def _seal_fault(self, receipt: Receipt) -> _Fault | None:
        keys = [key for key in self.keys if bool(key) == receipt.keyed]
        if receipt.keyed and not keys:
            return "needs-key", receipt.sequence, "was sealed with a key, and cannot be checked without it"
        if not keys:
            return "unkeyed", receipt.sequence, "was not sealed with a key, so anyone could have written it"
        self.keys = keys if receipt.erased else [key for key in keys if _is_sealed(receipt, key)]
        if self.keys and receipt.session_id == self.session_id:
            return None
        return "altered", receipt.sequence, "was altered" + ", or sealed with another key" * receipt.keyed

    def _link_fault(self, receipt: Receipt) -> _Fault | None:
        due = self.count + 1
        if receipt.sequence < due:
            return "reordered", receipt.sequence, f"appears again where receipt {due} is due"
        if receipt.sequence > due:
            return "removed", due, f"was removed: receipt {receipt.sequence} stands in its place"
        if receipt.previous_hash != (self.last.hash if self.last else ""):
            return "altered", max(due - 1, 1), f"is not what receipt {due} was chained to: one was replaced"
        return None

    def _erasure_fault(self, receipt: Receipt) -> _Fault | None:
        """An erasure covers every receipt of a chain, and its own receipt is the last."""
        if not (receipt.erased or receipt.erases or self._erased or self.is_erased):
            return None
        if self._erased != self.count or receipt.erased == bool(receipt.erases):
            return (
                "altered",
                receipt.sequence,
                "does not fit an erasure, which covers a whole chain and ends it",
            )
        if receipt.erased:
            self._erased += 1
            self._remains.update(_bytes(receipt))
        elif receipt.erases != self._remains.hexdigest():
            return (
                "altered",
                receipt.sequence,
                "records an erasure, and what that left has been altered since",
            )
        return None


def _is_sealed(receipt: Receipt, key: bytes | None) -> bool:
    return receipt.hash.isascii() and hmac.compare_digest(
        receipt.hash, _digest(replace(receipt, hash=""), key)
    )


def verify(
    receipts: Iterable[Receipt], key: str | bytes | None = None, *, heads: Mapping[str, str] | None = None
) -> Verification:
    """Check whole chains, each in its own order. Several sessions may be interleaved.

    With a key, every receipt must have been sealed with it. A chain whose last receipts were deleted still
    verifies. To detect that, pass `heads`, which maps each session to a hash that its chain must contain.
    """
    keys, expected = [_check.receipt_key(key)], heads or {}
    chains: dict[str, Chain] = {}
    count, broken = 0, None
    for receipt in receipts:
        if (session := receipt.session_id) not in chains:
            chains[session] = Chain(session, keys, expected.get(session))
        chains[session].add(receipt)
        broken = broken or (chains[session] if chains[session].fault else None)
        count += not broken
    absent = [Chain(session, keys, head) for session, head in expected.items() if session not in chains]
    found = [chain.end() for chain in ([broken] if broken else [*chains.values(), *absent])]
    for failure in (each for each in found if not each):
        return replace(failure, count=count)
    erased = tuple(session for each in found for session in each.erased)
    return Verification(
        ok=True,
        count=count,
        message=verified(count, len(chains), len(erased)),
        heads={session: head for each in found for session, head in each.heads.items()},
        erased=erased,
    )


def verified(receipts: int, sessions: int, erased: int) -> str:
    ending = f", of which {erased} {'was' if erased == 1 else 'were'} erased" if erased else ""
    return f"Verified {_count(receipts, 'receipt')} in {_count(sessions, 'session')}{ending}."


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
