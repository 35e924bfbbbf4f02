"""Budgets, `once` targets, stored grants and owners, on every store."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from msgspec.structs import replace

from tests.store.postgres import query
from tests.store.relay import relayed
from tests.store.samples import AT, ENDED, STARTED, answered, asked, intent, started_by, write
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store import (
    Account,
    Charge,
    Claim,
    Conflict,
    GrantUse,
    MemoryStore,
    RuleStore,
    StoredGrant,
    copy_store,
)
from turnbuckle.turn.pending import EarlierAttempt

REFUNDS = Account("refunds", "acme", period="2030-01-31")
FIRST, SECOND = (
    EarlierAttempt(id=name, session_id="s", tool_name="pay", args={"to": "\udc80"}) for name in "12"
)


def charge(amount, limit=None, account=REFUNDS):
    return Charge(account, Decimal(amount), None if limit is None else Decimal(limit))


def grant(name, **fields):
    usual = {"tool_name": "refund", "created_at": AT, "expires_at": datetime.now(UTC) + timedelta(days=1)}
    return StoredGrant(id=name, effects=("pay",), **usual | fields)


async def total(store, account=REFUNDS):
    return (await store.totals([account]))[account]


async def test_totals_are_exact_and_never_negative(store):
    assert isinstance(store, RuleStore)
    assert await total(store) == 0
    await write(store, "s", spend=[charge("0.1", "0.3")] * 3)
    with pytest.raises(Conflict):
        await write(store, "s", spend=[charge("1e-40", "0.3")])
    await write(store, "s", spend=[charge("1e40")])
    assert await total(store) == Decimal(f"1{'0' * 40}.3")
    await write(store, "s", spend=[charge(-1, limit=5)])
    await write(store, "s", spend=[charge("-1e50"), charge(2)])
    for amount in ("NaN", "Infinity", "1e-999999", "1e999999"):
        with pytest.raises(StoreError, match="finite number"):
            await write(store, "s", STARTED, spend=[charge(amount)])
    assert (await total(store), await store.entries("s")) == (2, [])


async def test_accounts_are_kept_apart_and_listed(store):
    awkward = Account("mail", "", random.Random(1).randbytes(4000).hex() + "\0\udc80")
    tomorrow = replace(REFUNDS, period="2030-02-01")
    await write(store, "s", spend=[charge(1), charge(2, account=awkward), charge(3, account=tomorrow)])
    assert await store.accounts() == {REFUNDS: 1, awkward: 2, tomorrow: 3}
    assert await store.accounts(tenant="") == await store.accounts(budget_id="mail") == {awkward: 2}
    assert await store.accounts(tenant="acme", period="2030-02-01") == {tomorrow: 3}


@pytest.mark.parametrize("loser", [charge(6, 10), Claim("taken", SECOND), GrantUse("none", 0)])
async def test_a_conflict_writes_nothing(store, loser):
    journal = await store.open("s")
    await journal.append([STARTED, asked()], [Claim("taken", FIRST)])
    changes = [GrantUse("g", 1), charge(5, 10), Claim("free", FIRST), grant("always")]
    with pytest.raises(Conflict):
        await journal.append([answered(), intent(), ENDED], [*changes, loser])
    assert (await store.accounts(), await store.stored_grants()) == ({}, [])
    assert await store.holders(["taken", "free"]) == {"taken": FIRST}
    await journal.append([asked("c2", "q2"), answered("q2")], changes)
    await journal.close()
    assert len(await store.entries("s")) == 4
    assert (await store.sessions())[0].status == "suspended"


async def test_a_claim_must_name_the_holder_that_it_replaces(store):
    for claim in (Claim("k", None), Claim("k", FIRST), Claim("k", SECOND, "1")):
        await write(store, "s", spend=[claim])
    for claim in (Claim("k", None), Claim("k", FIRST), Claim("k", None, "1"), Claim("other", FIRST, "2")):
        with pytest.raises(Conflict):
            await write(store, "s", spend=[claim])
    assert await store.holders(["k", "other"]) == {"k": SECOND}
    await write(store, "s", spend=[Claim("k", None, "2")])
    assert await store.holders(["k"]) == await store.holders([]) == {}


async def test_racing_writers_share_budgets_and_targets_exactly(store):
    async def race(number):
        changes = [charge(1, 7, Account(name)) for name in "abcd"] + [GrantUse("g", 99)]
        random.Random(number).shuffle(changes)
        await write(store, str(number), intent(), spend=changes)

    results = await asyncio.gather(*map(race, range(20)), return_exceptions=True)
    assert [type(result) for result in results if result] == [Conflict] * 13
    assert await store.accounts() == {Account(name): 7 for name in "abcd"}
    claims = (write(store, f"c{number}", spend=[Claim("k", FIRST)]) for number in range(10))
    assert sum(isinstance(r, Conflict) for r in await asyncio.gather(*claims, return_exceptions=True)) == 9


async def test_stored_grants(store):
    wide, ours = grant("wide"), grant("ours", tenant="acme", created_at=AT + timedelta(1))
    narrow = grant("narrow", tenant="acme", session_id="s", created_at=AT + timedelta(2))
    await write(store, "s", STARTED, spend=[wide, ours, narrow, grant("old", expires_at=AT)])
    assert await store.stored_grants() == [narrow, ours, wide]
    assert await store.stored_grants(tenant="acme") == [narrow, ours]
    assert await store.grants_for("refund", "acme", ["child", "s"]) == [narrow, ours]
    assert await store.grants_for("refund", "acme", []) == [ours]
    assert await store.grants_for("refund", None, ["s"]) == [wide]
    assert await store.grants_for("mail", "acme", ["s"]) == await store.grants_for("refund", "x", ["s"]) == []
    assert [await store.revoke_grant("ours", tenant=name) for name in ("x", "acme", None)] == [
        False,
        True,
        False,
    ]
    await store.delete("s")
    assert await store.stored_grants() == [wide], "a new session with the same id inherits nothing"


async def test_a_copy_counts_nothing_twice_and_revives_no_revoked_grant(store):
    source, kept = MemoryStore(), grant("kept")
    await write(source, "s", STARTED, spend=[charge(10), Claim("k", FIRST), kept, grant("revoked")])
    await write(store, "own", STARTED, spend=[charge(1)])
    await copy_store(source, store)
    await store.revoke_grant("revoked")
    await write(source, "s", spend=[charge(-4)])
    for pair in [(source, store), (store, source), (source, store)]:
        await copy_store(*pair)
    for each in (source, store):
        assert (await total(each), await each.stored_grants()) == (7, [kept])
        assert await each.holders(["k"]) == {"k": FIRST}


async def test_the_first_turns_principal_owns_the_session(store):
    await write(store, "a", started_by("ann", "acme"), ENDED)
    await write(store, "a", started_by("bo", "other"))
    await write(store, "b", replace(started_by("bo", "acme"), standalone=True))
    await write(store, "c", STARTED, ENDED, started_by("ann"))
    listed = [(i.id, i.owner, i.tenant, i.standalone) for i in await store.sessions()]
    assert listed == [("c", None, None, False), ("b", "bo", "acme", True), ("a", "ann", "acme", False)]
    assert [info.id for info in await store.sessions(tenant="acme")] == ["b", "a"]
    assert [info.id for info in await store.sessions(owner="ann", limit=1)] == ["a"]
    assert await store.sessions(owner="bo", tenant="other") == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lose request", "lose reply"])
async def test_a_retried_commit_charges_once(postgres_server, postgres_url, connect, fault):
    async with relayed(postgres_server, postgres_url) as (relay, through):
        store = connect(through)
        journal = await store.open("s")
        relay.at(b"COMMIT", fault)
        await journal.append([intent()], [charge(5, 5), Claim("k", FIRST)])
        assert relay.tripped.is_set()
        assert await total(store) == 5
        await journal.close()
        await store.close()
    assert query(postgres_url, "SELECT count(*) FROM turnbuckle.entries") == [(1,)]


async def every_page(read, *arguments, **filters):
    rows, cursor = [], None
    while True:
        page = await read(*arguments, **filters, cursor=cursor, limit=2)
        rows += page.items
        if (cursor := page.cursor) is None:
            return rows


async def test_accounts_are_paged_and_searched(store):
    orders = [Account("refunds", tenant, f"order {n}") for n, tenant in enumerate(["acme", "", "acme"] * 2)]
    awkward = Account("refunds", "acme", "\0\udc80")
    for account in (*orders, awkward, REFUNDS, replace(orders[0], budget_id="mail"), orders[0]):
        await write(store, "s", spend=[charge(1, account=account)])
        await store.list_accounts("refunds", "")
    with pytest.raises(Conflict):
        await write(store, "s", spend=[charge(1, account=Account("refunds", scope="new")), charge(9, 1)])

    assert await every_page(store.list_accounts, "refunds", "") == [awkward, *reversed(orders)]
    assert await every_page(store.list_accounts, "refunds", "", tenant="") == [orders[4], orders[1]]
    assert await every_page(store.list_accounts, "refunds", "", text="ACME orders 3") == [orders[3]]
    assert await every_page(store.list_accounts, "refunds", REFUNDS.period) == [REFUNDS]
    with pytest.raises(UserError, match="not a cursor"):
        await store.list_accounts("refunds", "", cursor="next")


async def test_only_the_grants_in_force_are_paged_and_searched(store):
    async def ids(source=store, **filters):
        return [each.id for each in await every_page(source.list_grants, **filters)]

    same_day = datetime.now(UTC) + timedelta(days=2)
    await write(store, "s", STARTED, spend=[grant("expired", expires_at=AT - timedelta(days=3650))])
    await write(store, "s", spend=[grant("soon", session_id="s"), grant("revoked")])
    for name in "abc":
        made = grant(name, tenant="acme", by="lead", targets=(f"order {name}",), expires_at=same_day)
        await write(store, "s", spend=[made])
    assert await ids() == ["c", "b", "a", "revoked", "soon"]
    await copy_store(store, copy := MemoryStore())
    await store.revoke_grant("revoked")
    assert await ids(tenant="") == ["soon"]
    assert await ids(text="refund lead order b") == await ids(grant_id="b", tenant="acme") == ["b"]
    assert await ids(grant_id="b", tenant="zenith") == []

    await copy_store(copy, store)
    await copy_store(store, copy)
    assert await ids(tenant="") == await ids(copy, tenant="") == ["soon"]
    await store.delete("s")
    assert await ids() == ["c", "b", "a"]
