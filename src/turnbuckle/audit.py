"""Verifies all the receipts of a store, and erases sessions so that their receipts still verify."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeAlias

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.policy import Policy, _chain, _check
from turnbuckle.policy._chain import Chain, Verification
from turnbuckle.store._audit import AuditStore, Remains
from turnbuckle.store._lists import Filter, ListedSession, every_row
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Entry, Receipted, Store
from turnbuckle.turn.notes import mark, marks_namespace, tenant_namespace
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.session import SessionState

__all__ = ["Erasure", "erase", "verify_store"]

Keys: TypeAlias = str | bytes | Sequence[str | bytes | None] | None

_AT_ONCE = 32


class Erasure(Record, frozen=True, omit_defaults=False):
    """What `erase` did."""

    count: int
    """How many sessions were erased, not counting their delegations."""
    skipped: dict[str, str]
    """The sessions that could not be erased, each with a sentence that says why."""


async def verify_store(
    store: Store,
    key: Keys = None,
    *,
    heads: Mapping[str, str] | None = None,
    tenant: str | None = None,
    on_chain: Callable[[Verification], object] | None = None,
) -> Verification:
    """Check every chain of a store, or of one tenant, in memory that does not grow with the store.

    The result names the first failure, and its `heads` and `erased` are empty. To collect those, pass
    `on_chain`, which is called with each session's own result. If agents have different keys, pass a list,
    with None for no key.
    """
    chains = erased = count = 0
    failure = None
    async for chain in _chains(store, _keys(key), dict(heads or {}), tenant):
        found = chain.end()
        if on_chain:
            on_chain(found)
        if failure is None:
            chains, erased, count = chains + 1, erased + len(found.erased), count + found.count
            failure = None if found else replace(found, count=count)
    if failure is not None:
        return failure
    return Verification(ok=True, count=count, message=_chain.verified(count, chains, erased))


def _keys(key: Keys) -> list[bytes | None]:
    return [_check.receipt_key(each) for each in (key if isinstance(key, list | tuple) else [key])]


async def _chains(
    store: Store, keys: list[bytes | None], heads: dict[str, str], tenant: str | None
) -> AsyncIterator[Chain]:
    chain = None
    async for session_id, receipt in _receipts(store, tenant):
        if chain is None or chain.session_id != session_id:
            if chain:
                yield chain
            chain = Chain(session_id, keys, heads.pop(session_id, None))
        if receipt is None:
            chain.add_damaged()
        else:
            chain.add(receipt)
    if chain:
        yield chain
    for session_id, head in heads.items():
        yield Chain(session_id, keys, head)


async def _receipts(store: Store, tenant: str | None) -> AsyncIterator[tuple[str, Receipt | None]]:
    if not isinstance(store, AuditStore):
        for info in reversed(await store.sessions()):
            for entry in await store.entries(info.id) if tenant in (None, info.tenant or "") else ():
                if isinstance(entry, Receipted):
                    yield info.id, entry.receipt
        return
    cursor = None
    while True:
        page = await store.read_chains(tenant=tenant, cursor=cursor)
        for row in page.items:
            yield row.session_id, row.receipt
        if (cursor := page.cursor) is None:
            return


async def erase(
    store: Store,
    session_id: str | None = None,
    *,
    owner: Principal | None = None,
    before: datetime | None = None,
    tenant: str | None = None,
    by: str | None = None,
    receipt_key: Keys = None,
) -> Erasure:
    """Erase the messages, arguments, targets and notes of the sessions that match every given filter.

    The receipts still say who approved which effect and when, and saved chain heads still verify. An erased
    session cannot be continued. `before` selects sessions that have not changed since then. A session is
    skipped if it is in use, if its turn has not ended, or if its chain does not verify with `receipt_key` or
    `TURNBUCKLE_RECEIPT_KEY`.
    """
    if not isinstance(store, AuditStore):
        raise UserError(f"A {type(store).__name__} cannot erase sessions, since it is not an AuditStore.")
    if session_id is None and owner is None and before is None:
        raise UserError("Say what to erase: a session_id, an owner, or a time in before=.")
    if owner is not None:
        if not isinstance(owner, Principal) or tenant not in (None, owner.tenant or ""):
            raise UserError(
                "owner is a Principal with its own tenant, such as Principal('ann', tenant='acme')."
            )
        tenant = owner.tenant or ""
    where = Filter(session_id=session_id, owner=owner.id if owner else None, tenant=tenant)
    if session_id is not None and not (await store.list_sessions(where)).items:
        raise UserError(f"There is no session {session_id!r} in this store.")
    eraser = _Eraser(store, _keys(receipt_key or Policy().receipt_key), by, before)
    batch: list[ListedSession] = []
    async for session in every_row(store.list_sessions, replace(where, until=before, erased=False)):
        if before is None or session.updated_at < before:
            batch.append(session)
        if len(batch) == _AT_ONCE:  # They share a commit on SQLite.
            await asyncio.gather(*map(eraser.erase, batch))
            batch.clear()
    await asyncio.gather(*map(eraser.erase, batch))
    # This runs even if nothing was erased. An earlier run may have stopped before its purge, or a long read
    # may have kept it from emptying SQLite's log, and the store records neither.
    await store.purge_indexes()
    return Erasure(eraser.count, eraser.skipped)


class _Eraser:
    """Erases sessions for one call of `erase`, and counts those that it erased or skipped."""

    def __init__(
        self, store: AuditStore, keys: list[bytes | None], by: str | None, before: datetime | None
    ) -> None:
        self._store, self._keys, self._by, self._before = store, keys, by, before
        self.count = 0
        self.skipped: dict[str, str] = {}

    async def erase(self, session: ListedSession) -> None:
        try:
            if session.parent_id is not None:
                raise UserError(
                    f"It is a delegation. Erase session {session.parent_id!r}, which repeats its text."
                )
            erased = await self._store.erase_family(session.id, self._remains)
            self.count += session.id in erased
        except (UserError, StoreError) as error:
            self.skipped[session.id] = f"Session {session.id!r} was not erased. {error}"

    def _remains(self, session_id: str, entries: list[Entry]) -> Remains:
        state = SessionState(entries)
        if state.last_receipt and state.last_receipt.erases:
            return Remains(entries)
        if state.turn is None or state.ended is None:
            # Its open calls have no receipts yet, so erasing it now would leave no trace of them.
            raise UserError(f"The turn of {session_id!r} has not ended. Finish it or cancel it first.")
        if self._before and state.turn.started_at >= self._before:
            raise UserError("It has just been used again.")
        receipts = [entry.receipt for entry in entries if isinstance(entry, Receipted)]
        first = next(entry for entry in entries if isinstance(entry, journal.TurnStarted))
        closing = Receipt(
            session_id=session_id,
            turn_id=state.turn.turn_id,
            tool_call_id="erase",
            tool_name="erase",
            status="passed",
            runtime="store",
            created_at=datetime.now(UTC),
            agent=state.turn.agent,
            effects=("session.erase",),
            requested_by=self._by,
            tenant=first.principal.tenant if first.principal else None,
        )
        left: list[Entry] = [
            replace(first, agent=state.turn.agent, source=None, folder=None),
            *map(
                Receipted, _chain.erase(receipts, closing, self._key(session_id, receipts, state.turn.keyed))
            ),
            *(entry for entry in entries if isinstance(entry, journal.LateOutcome)),
            journal.TurnEnded(state.ended.status),
        ]
        charges = (
            charge for entry in entries if isinstance(entry, journal.Intent) for charge in entry.charges
        )
        return Remains(left, list(_notes(entries)), [each.account for each in charges if each.for_target])

    def _key(self, session_id: str, receipts: list[Receipt], is_keyed: bool) -> bytes | None:
        """The key that the chain verifies with. An erasure must not vouch for a chain that was altered."""
        has_no_key = bool(receipts) and not receipts[0].keyed
        chain = Chain(session_id, [None] if has_no_key else self._keys)
        for receipt in receipts:
            chain.add(receipt)
        found, key = chain.end(), next(filter(None, chain.keys), None)
        if found.problem == "needs-key" or (is_keyed and not receipts and key is None):
            raise UserError("Its receipts are keyed. Set TURNBUCKLE_RECEIPT_KEY, or pass receipt_key=.")
        if not found:
            raise UserError(f"{found.message} If the key is right, the session can only be deleted.")
        return key


def _notes(entries: list[Entry]) -> Iterator[tuple[str, str]]:
    """Yield the namespace and text of each note that the session tried to save, and of each note's mark."""
    for entry in entries:
        if isinstance(entry, journal.Intent) and "memory.write" in entry.effects:
            text = entry.args.get("text")
            if isinstance(text, str):
                for target in entry.targets:
                    namespace = tenant_namespace(target, entry.requester.tenant if entry.requester else None)
                    yield namespace, text.strip()
                    yield marks_namespace(namespace), mark(text.strip())
