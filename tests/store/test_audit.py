"""Verifying a whole store, and erasing."""

import json
import sqlite3
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.rules.desk import making
from tests.store.postgres import query
from tests.store.samples import AT, ENDED, LATE, STARTED, asked, intent, receipted, said, started_by, write
from tests.store.test_durable import tamper
from turnbuckle import Agent, sessions, tool
from turnbuckle.audit import Erasure, erase, verify_store
from turnbuckle.capabilities import Memory
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.gate import Gate
from turnbuckle.policy import Budget, Grant, Policy, Principal, from_json_lines, seal, to_json_lines, verify
from turnbuckle.store import Claim, Filter, MemoryStore, RequestKey, StoredGrant, copy_store
from turnbuckle.testing import Call
from turnbuckle.turn.journal import Receipted
from turnbuckle.turn.pending import AlwaysAllow, EarlierAttempt, ToolApproved

KEY = b"a-long-random-key"
SECRET = "kettlesmith"


def chain(session_id, length=3, key=KEY):
    receipts = []
    for _ in range(length):
        made = receipted(
            session_id, args={"name": SECRET}, targets=(SECRET,), allowed_by="approval:bo"
        ).receipt
        receipts.append(seal(made, receipts[-1] if receipts else None, key))
    return list(map(Receipted, receipts))


async def finished(store, session_id, started=STARTED, key=KEY, **options):
    await write(store, session_id, started, said(SECRET), *chain(session_id, key=key), ENDED, **options)


async def erased(store):
    return sorted(session.id for session in (await store.list_sessions(Filter(erased=True))).items)


def everything_in(address):
    if not address.startswith("postgres"):
        with closing(sqlite3.connect(address, isolation_level=None)) as connection:
            connection.execute("VACUUM")
            return connection.serialize()
    tables = query(address, "SELECT tablename FROM pg_tables WHERE schemaname = 'turnbuckle'")
    return repr([query(address, f"SELECT * FROM turnbuckle.{name}") for (name,) in tables]).encode()


async def test_a_store_is_verified_chain_by_chain(store):
    await finished(store, "a", started_by("ann", "acme"))
    await finished(store, "b", key=b"another")
    await finished(store, "c", key=None)
    seen = []
    found = await verify_store(store, [KEY, "another", None], on_chain=seen.append)
    assert (found.ok, found.message) == (True, "Verified 9 receipts in 3 sessions.")
    heads = {session_id: head for each in seen for session_id, head in each.heads.items()}
    assert heads == {name: (await sessions.receipts(store, name))[-1].hash for name in "abc"}
    seen.clear()
    found = await verify_store(store, KEY, on_chain=seen.append)
    assert (found.session_id, found.count, [each.problem for each in seen]) == (
        "b",
        3,
        [None, "altered", "unkeyed"],
    )
    assert (await verify_store(store, KEY, tenant="acme")).count == 3
    await store.delete("b")
    found = await verify_store(store, [KEY, None], heads=heads)
    assert (found.problem, found.session_id) == ("removed", "b")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: data.replace("passed", "denied"), "altered"),
        (lambda data: data.replace('"status"', '"refunded_to":"eve","status"'), "altered"),
        (lambda data: data.replace('"status"', '"erased":true,"status"'), "altered"),
        (lambda data: data[:-9], "altered"),
        (lambda data: json.dumps(json.loads(data), indent=1), None),
    ],
    ids=["edited", "padded", "passed off as erased", "cut", "laid out afresh"],
)
async def test_a_stored_receipt_that_was_changed_is_found(address, connect, change, problem):
    await finished(connect(address), "s")
    data = change(f'{{"entry":"receipt","receipt":{to_json_lines([chain("s")[1].receipt]).strip()}}}')
    value = f"CAST('{data}' AS {'bytea' if address.startswith('postgres') else 'BLOB'})"
    tamper(address, f"UPDATE entries SET data = {value} WHERE position = 3")
    store = connect(address)
    found = await verify_store(store, KEY)
    assert (found.problem, found.sequence) == (problem, problem and 2)
    assert bool((await erase(store, "s", receipt_key=KEY)).skipped) == bool(problem)


async def test_a_receipt_with_an_added_field_stays_altered_in_an_export_and_a_copy(tmp_path, connect):
    address = str(tmp_path / "agent.db")
    await finished(connect(address), "s")
    padded = """CAST(replace(CAST(data AS TEXT), '"status"', '"x":1,"status"') AS BLOB)"""
    tamper(address, f"UPDATE entries SET data = {padded} WHERE position = 3")
    await copy_store(connect(address), copy := connect(tmp_path / "copy.db"))
    receipts = await sessions.receipts(copy, "s")
    assert (
        verify(receipts, KEY).sequence == verify(from_json_lines(to_json_lines(receipts)), KEY).sequence == 2
    )


@pytest.mark.slow
async def test_verifying_takes_no_more_memory_for_a_larger_store(tmp_path, connect):
    store, peaks = connect(tmp_path / "agent.db"), []
    for name, length in [("a", 3000), ("b", 9000)]:
        await write(store, name, STARTED, *chain(name, length))
        tracemalloc.start()
        found = await verify_store(store, KEY)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (found.ok, found.count) == (True, 12000)
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("key", [KEY, None])
async def test_erasing_keeps_who_approved_what_and_the_saved_heads(store, key):
    await finished(store, "s", started_by("ann", "acme"), key)
    await finished(store, "child", key=key, parent_id="s")
    await finished(store, "other", key=key)
    await store.record_late("s", LATE)
    before = await sessions.receipts(store, "s")
    heads = {"s": before[-1].hash, "child": (await sessions.receipts(store, "child"))[0].hash}
    assert (await erase(store, "s", by="dpo", receipt_key=key)).count == 1
    found = await verify_store(store, key, heads=heads)
    assert found.message == "Verified 11 receipts in 3 sessions, of which 2 were erased."
    *left, last = await sessions.receipts(store, "s")
    assert left == [replace(receipt, args={}, targets=(), erased=True) for receipt in before]
    assert (last.effects, last.requested_by) == (("session.erase",), "dpo")
    assert verify(from_json_lines(to_json_lines([*left, last])), key).erased == ("s",)
    assert SECRET not in repr([await store.entries("s"), await store.entries("child")])
    assert LATE in await store.entries("s")
    assert [session.id for session in (await store.list_sessions(Filter(text=SECRET))).items] == ["other"]
    assert await store.count_receipts(Filter(person="bo", tenant="acme")) == 3
    assert await store.count_receipts(Filter(target=SECRET)) == 3
    [session] = (await store.list_sessions(Filter(owner="ann"))).items
    assert (session.title, session.erased_at, session.message_count) == (None, last.created_at, 0)
    assert (await erase(store, "s", receipt_key=key)).count == 0
    for call in (store.open("s"), store.enqueue("s", said("hi").message)):
        with pytest.raises(UserError, match="was erased"):
            await call
    assert await store.delete("s")


async def test_what_an_erasure_left_cannot_be_changed_unseen():
    store = MemoryStore()
    await finished(store, "s")
    whole = await sessions.receipts(store, "s")
    await erase(store, "s", receipt_key=KEY)
    one, two, three, last = await sessions.receipts(store, "s")
    later = seal(whole[0], last, KEY)
    for receipts in [
        [one, replace(two, allowed_by="approval:eve"), three, last],
        [one, replace(two, args={"to": "eve"}), three, last],
        [one, two, three],
        [whole[0], two, three, last],
        [one, two, three, replace(last, erased=True)],
        [one, two, three, seal(last, three, b"another")],
        [one, two, three, last, later],
    ]:
        assert verify(receipts, KEY).problem == "altered"
    assert verify([one, three, last], KEY).problem == "removed"
    assert verify([one, two, three, seal(last, three, None)], KEY).problem == "unkeyed"


async def test_erasing_by_owner_or_age_takes_only_those(store):
    for name, tenant in [("acme", "acme"), ("zeta", "zeta"), ("none", None)]:
        await finished(store, name, started_by("ann", tenant))
    await finished(store, "bo", started_by("bo", "acme"))
    await finished(store, "recent")
    cutoff = datetime.now(UTC)
    await write(store, "recent", said("again"))
    await erase(store, owner=Principal("ann"), receipt_key=KEY)
    assert await erased(store) == ["none"]
    await erase(store, owner=Principal("ann", tenant="acme"), receipt_key=KEY)
    await erase(store, before=cutoff, tenant="zeta", receipt_key=KEY)
    assert await erased(store) == ["acme", "none", "zeta"]
    assert (await erase(store, before=cutoff, receipt_key=KEY)).count == 1
    assert await erased(store) == ["acme", "bo", "none", "zeta"]
    with pytest.raises(UserError, match="no session 'recent'"):
        await erase(store, "recent", tenant="acme")
    with pytest.raises(UserError, match="Say what to erase"):
        await erase(store, tenant="acme")


async def test_every_page_of_old_sessions_is_erased():
    store = MemoryStore()
    for number in range(101):
        await write(store, str(number), STARTED, ENDED)
    assert (await erase(store, before=datetime.now(UTC))).count == 101


async def test_a_session_that_cannot_be_erased_is_left_whole_and_named(store):
    for name in ("busy", "parent", "fine"):
        await finished(store, name, key=None)
    await finished(store, "keyed")
    await write(store, "waits", STARTED, asked())
    await write(store, "child", STARTED, intent(), parent_id="parent")
    journal = await store.open("busy")
    done = await erase(store, before=datetime.now(UTC))
    await journal.close()
    reasons = {
        "busy": "in use",
        "keyed": "are keyed",
        "waits": "cancel it",
        "parent": "'child' has not ended",
    }
    assert done.skipped.keys() == reasons.keys()
    assert all(words in done.skipped[name] for name, words in reasons.items())
    assert await erased(store) == ["fine"]
    assert said(SECRET) in await store.entries("parent")
    assert "another key" in (await erase(store, "keyed", receipt_key="wrong")).skipped["keyed"]
    assert "Erase session 'parent'" in (await erase(store, "child")).skipped["child"]


async def test_a_copy_keeps_an_erasure_and_never_undoes_one(store):
    source = MemoryStore()
    for name in "ab":
        await finished(source, name)
    await erase(source, "a", receipt_key=KEY)
    await copy_store(source, store)
    await erase(store, "b", receipt_key=KEY)
    assert await copy_store(source, store) == 0
    assert await erased(store) == ["a", "b"]
    assert await verify_store(store, KEY)


@tool(effects=["mail.send"], target="to")
def send(to: str) -> str:
    """Send a greeting."""
    return f"Sent to {to}."


async def test_no_file_of_an_open_sqlite_store_keeps_an_erased_word(tmp_path, connect):
    def files():
        return b"".join(path.read_bytes() for path in tmp_path.glob("erased.db*") if "-shm" not in path.name)

    store = connect(tmp_path / "erased.db")
    await write(store, "s", STARTED, said(f"{SECRET} " * 5000), ENDED)
    assert SECRET.encode() in files()
    assert (await erase(store, "s")).count == 1
    assert SECRET.encode() not in files()


async def test_erasing_again_finishes_an_erasure_that_was_cut_short(tmp_path, connect, monkeypatch):
    def files():
        return b"".join(path.read_bytes() for path in tmp_path.glob("erased.db*") if "-shm" not in path.name)

    async def fail():
        raise StoreError("The disk is full.")

    store = connect(tmp_path / "erased.db")
    await write(store, "s", STARTED, said(SECRET), ENDED)
    with monkeypatch.context() as patch:
        patch.setattr(store, "purge_indexes", fail)
        with pytest.raises(StoreError):
            await erase(store, "s")
    assert SECRET.encode() in files()
    assert (await erase(store, "s")).count == 0
    assert SECRET.encode() not in files()


async def test_sessions_that_are_erased_together_are_all_counted(store):
    for number in range(40):
        await write(store, f"s{number}", replace(STARTED, principal=Principal("customer-1")), ENDED)
    assert (await erase(store, owner=Principal("customer-1"))).count == 40


async def test_old_copies_of_rows_in_sqlites_unused_space_are_erased(tmp_path, connect):
    store = connect(path := tmp_path / "erased.db")
    await write(store, "s", STARTED, said(f"{SECRET} " * 50_000), ENDED)
    with closing(sqlite3.connect(path)) as other:  # SQLite leaves smaller copies when it rebalances pages.
        other.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE old AS SELECT * FROM entries; DROP TABLE old"
        )
    await erase(store, "s")
    assert SECRET.encode() not in path.read_bytes()


async def test_no_table_or_index_keeps_an_erased_word(address, connect, api):
    store = connect(address)
    await store.subscribe("hook")
    kept = await store.remember("default", "Likes tea")
    api.add(
        Call("remember", {"text": f" Is called {SECRET} "}), Call("send", {"to": SECRET}), f"Bye, {SECRET}"
    )
    policy = Policy(grants=[Grant("memory.*")])
    agent = Agent("openai:gpt-4o-mini", tools=[send], capabilities=[Memory()], policy=policy, store=store)
    [call] = (await agent.run(f"I am {SECRET}", session_id="s")).pending
    await agent.resume("s", {call.id: ToolApproved(by="bo")})
    holder = EarlierAttempt(id="e", session_id="s", tool_name="send", args={"to": SECRET}, targets=(SECRET,))
    forever = AT + timedelta(days=36500)
    grant = StoredGrant(
        id="g", tool_name="send", effects=(), created_at=AT, expires_at=forever, targets=(SECRET,)
    )
    await write(store, "s", spend=[Claim("c", holder), grant, RequestKey(key="k", value=SECRET)])
    await store.enqueue("s", said(SECRET).message)
    assert await store.search("default", SECRET)
    assert SECRET.encode() in everything_in(address)
    assert (await erase(store, "s")).count == 1
    assert SECRET[2:].encode() not in everything_in(address)
    assert await store.search("default", "tea") == [kept]
    assert (list(await store.holders(["c"])), await store.stored_grants()) == (["c"], [])
    assert [r.allowed_by for r in await sessions.receipts(store, "s") if r.tool_name == "send"] == [
        "approval:bo"
    ]
    with pytest.raises(UserError, match="was erased"):
        await agent.run("Hello again", session_id="s")


@tool(effects=["payments.pay"], target="to")
def pay(to: str, amount: int) -> str:
    return f"Paid {to}."


PER_TARGET = Budget("payments.pay", sum="amount", limit=100, per="target", id="each")


async def paid(store, session_id, to, amount):
    """The status of the call's receipt."""
    budgets = [PER_TARGET, Budget("payments.pay", limit=9, per="principal", id="person")]
    policy = Policy([Grant("payments.pay")], budgets=budgets)
    agent = Agent(making([("pay", {"to": to, "amount": amount})]), tools=[pay], policy=policy, store=store)
    return (await agent.run("Pay.", session_id=session_id, principal=Principal("ann"))).receipts[-1].status


async def scopes(store, budget_id="each"):
    totals = await store.accounts(budget_id=budget_id)
    assert set((await store.list_accounts(budget_id, "")).items) == totals.keys()
    return {account.scope: total for account, total in totals.items()}


DIGEST = f"sha256:{sha256(SECRET.encode()).hexdigest()}"


async def test_an_erased_target_loses_its_name_and_keeps_its_total(store):
    await paid(store, "s", SECRET.upper(), 60)
    await paid(store, "other", "baker", 10)
    assert await scopes(store) == {SECRET: 60, "baker": 10}
    await erase(store, "s")
    assert await scopes(store) == {DIGEST: 60, "baker": 10}
    assert await scopes(store, "person") == {"ann": 2}
    assert (await store.list_accounts("each", "", text=SECRET)).items == []

    assert await paid(store, "too much", SECRET, 41) == "denied"
    assert await scopes(store) == {DIGEST: 60, "baker": 10}
    assert await paid(store, "the rest", SECRET, 40) == "passed"
    assert await scopes(store) == {SECRET: 100, "baker": 10}
    await erase(store, "the rest")
    assert await scopes(store) == {DIGEST: 100, "baker": 10}


async def test_a_copy_keeps_an_erased_targets_total_and_never_brings_back_its_name(store):
    source, onward = MemoryStore(), MemoryStore()
    await paid(source, "s", SECRET, 60)
    await copy_store(source, store)
    await erase(store, "s")
    await copy_store(source, store)
    await copy_store(store, onward)
    for each in (store, onward):
        assert await scopes(each) == {DIGEST: 60}
        assert await paid(each, "later", SECRET, 41) == "denied"


async def test_nothing_of_an_erased_customers_calls_is_left_in_the_store(address, connect):
    def stored():
        if address.startswith("postgres"):
            return everything_in(address).lower()
        files = Path(address).parent.glob("agent.db*")
        return b"".join(path.read_bytes() for path in files if "-shm" not in path.name).lower()

    @tool(effects=["payments.pay"], target=lambda args: args["to"], once=True)
    def pay_all(to: list[str], amount: int, memo: str) -> str:
        return f"Paid {to} for {memo}."

    def paying(*to, memo="rent"):
        return "pay_all", {"to": list(to), "amount": 1, "memo": memo}

    store, calls, customer = connect(address), [], Principal("customer-1")
    policy = Policy([Grant("mail.send")], budgets=[PER_TARGET])
    agent = Agent(making(calls), tools=[pay_all], policy=policy, store=store)
    always = ToolApproved(by="lead", always=AlwaysAllow("tenant"))

    async def converse(session_id, call, principal=None):
        calls.append(call)
        [question] = (await agent.run("Pay.", session_id=session_id, principal=principal)).pending
        await agent.resume(session_id, {question.id: always})
        return question

    await store.subscribe("hook")
    await converse("s", paying(f"{SECRET}target", "shared", memo=f"{SECRET}memo"), customer)
    # This call is shown the claim of the one above, and its session is not erased.
    assert (await converse("other", paying("shared"))).repeats.targets == ("shared",)
    alone = Gate(policy, store=store).session("alone", principal=customer)
    admitted = await alone.admit(send, {"to": f"{SECRET}address"}, call_id="c1", request_id="r1")
    await alone.report(admitted.id, result=f"{SECRET}result")
    await store.begin_request(RequestKey(key=f"{SECRET}key", session_id="s", value=f"{SECRET}reply"))
    kinds = ("target", "memo", "address", "result", "reply")
    assert [kind for kind in kinds if f"{SECRET}{kind}".encode() not in stored()] == []

    assert await erase(store, owner=customer) == Erasure(2, {})
    assert SECRET[2:].encode() not in stored()
    assert (await store.find_request(f"{SECRET}key")).key == f"{SECRET}key"
    assert (await converse("again", paying(f"{SECRET}target"))).repeats.kind == "once"
