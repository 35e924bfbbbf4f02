"""The pages of budget accounts and stored grants, and lists from a store that cannot page them itself."""

import pytest

from tests.server.shop import Shop
from tests.store.samples import write
from tests.store.test_rules import charge, grant
from turnbuckle.policy import Budget, Policy
from turnbuckle.store import Account, MemoryStore


class OwnStore(MemoryStore):
    """It is neither a `RuleListStore` nor a `BatchStore`."""

    list_accounts = list_grants = read_journals = descendants = None


@pytest.fixture(params=[MemoryStore, OwnStore])
def store(request):
    return request.param()


async def test_every_account_of_every_budget_comes_once(serve_people, store):
    unused = [Budget("mail.send", limit=1, id=f"unused{number}") for number in range(15)]
    policy = Policy(budgets=[*unused, Budget("payments.refund", limit=9, per="target", id="orders")])
    accounts = [Account("orders", "acme" if n else "zenith", f"a-{n}") for n in range(5)]
    await write(store, "s", spend=[charge(n + 1, account=each) for n, each in enumerate(accounts)])
    people = await serve_people(Shop(store=store, policy=policy).agent)

    async def shown(**query):
        rows = await people.all_of("budgets", "budgets", limit=2, **query)
        return sorted((row["scope"] or row["id"], int(row["spent"])) for row in rows)

    orders = [(f"a-{n}", n + 1) for n in range(5)]
    assert await shown() == sorted([*orders, *((budget.id, 0) for budget in unused)])
    assert await shown(text="payments.refund", by="bo") == orders[1:]
    assert await shown(text="refunds A-3") == [orders[3]]
    assert await shown(text="?") == []
    assert len((await people.get("budgets", text="zenith"))["budgets"]) == 1
    for cursor in ("next", "16.", "15.next"):
        await people.get("budgets", cursor=cursor, expect=422)


async def test_every_grant_comes_once_until_it_is_revoked(serve_people, store):
    made = [grant(f"g{n}", tenant="acme" if n else "zenith", targets=(f"A-{n}",)) for n in range(5)]
    await write(store, "s", spend=made)
    people = await serve_people(Shop(store=store).agent)

    async def shown(**query):
        return [row["id"] for row in await people.all_of("grants", "grants", limit=2, **query)]

    assert await shown(by="bo") == ["g4", "g3", "g2", "g1"]
    assert await shown(text="a-3") == ["g3"]
    await people.post("grants/revoke", id="g0", by="bo", expect=404)
    assert (await people.post("grants/revoke", id="g3", by="bo"))["grant"]["targets"] == ["A-3"]
    assert await shown() == ["g4", "g2", "g1", "g0"]
    assert (await people.get("budgets"))["budgets"] == []


async def test_the_inbox_and_the_chains_follow_a_delegation(serve, store):
    client = await serve(Shop(store=store).agent)
    [call] = (await client.turn("hand A"))["pending"]
    assert [each["calls"] for each in (await client.get("pending"))["sessions"]] == [[call]]
    await client.answer(call)
    assert (await client.get("pending"))["sessions"] == []
    [child] = await store.sessions(parent_id="s")
    for query in ({}, {"session_id": child.id}):
        last = (await client.get("receipts", **query))["chains"][-1]
        assert (last["session_id"], last["verification"]["ok"]) == (child.id, True)
