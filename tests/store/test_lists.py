"""The lists of sessions, waiting calls and receipts."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.store.samples import (
    AT,
    ENDED,
    LATE,
    STARTED,
    answered,
    asked,
    finished,
    intent,
    question,
    receipted,
    said,
    started_by,
    write,
)
from tests.store.test_contract import AWKWARD
from tests.store.test_durable import tamper
from turnbuckle import sessions as stored
from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.gate import CallWaiting, Gate
from turnbuckle.messages import ModelResponse, TextPart, ToolCallPart
from turnbuckle.policy import Grant, Policy
from turnbuckle.store import ATTENTION, Filter, GrantSpent, GrantUse, MemoryStore, _search, copy_store
from turnbuckle.store._outline import PRICE_STEPS
from turnbuckle.turn import journal as j
from turnbuckle.turn.pending import EarlierAttempt, ToolApproved
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RequestUsage, request_cost

DAY = timedelta(days=1)


async def sessions(store, **where):
    return [session.id for session in (await store.list_sessions(Filter(**where))).items]


async def waiting(store, **where):
    return [row.question_id for row in (await store.list_waiting(Filter(**where))).items]


async def receipts(store, **where):
    return [row.receipt.tool_call_id for row in (await store.list_receipts(Filter(**where))).items]


async def only(store, session_id="s"):
    [session] = (await store.list_sessions(Filter(session_id=session_id))).items
    return session


async def every_page(read, where=None, **options):
    found, cursor = [], None
    while True:
        page = await read(where, cursor=cursor, **options)
        found += page.items
        if (cursor := page.cursor) is None:
            return found
        assert len(page.items) == options["limit"]


async def test_sessions_are_found_by_every_filter(store):
    paid = receipted("a", targets=("A-17",), allowed_by="approval:bo")
    await write(store, "a", started_by("ann", "acme"), said("Refund  my\nkettles"), paid, ENDED)
    between = datetime.now(UTC)
    await write(
        store,
        "b",
        started_by("ann", "zeta", "mailer"),
        said("Mail the café"),
        question("q", tool_name="send"),
    )
    await write(store, "b/child", STARTED, said("Mail it"), ENDED, parent_id="b")
    await write(store, "c", STARTED, said("x" * 999), j.TurnEnded("failed", reason="The model is down."))
    assert await sessions(store) == await sessions(store, text=" ") == ["c", "b", "a"]
    for where, expected in [
        ({"agent": "mailer"}, ["b"]),
        ({"agent": ["mailer", "clerk"], "owner": "ann"}, ["b", "a"]),
        ({"agent": []}, []),
        ({"owner": "ann", "tenant": "acme"}, ["a"]),
        ({"tenant": ""}, ["c"]),
        ({"tool": "refund"}, ["a"]),
        ({"tool": "send"}, ["b"]),
        ({"target": "A-17"}, ["a"]),
        ({"target": "A-1"}, []),
        ({"person": "bo"}, ["a"]),
        ({"status": ["suspended", "failed"]}, ["c", "b"]),
        ({"text": "KETTLE refund"}, ["a"]),
        ({"text": "a-17"}, ["a"]),
        ({"text": "cafe"}, ["b"]),
        ({"text": "kettle cafe"}, []),
        ({"text": "?!"}, []),
        ({"since": between}, ["c", "b"]),
        ({"until": between}, ["a"]),
        (
            {"since": datetime.min.replace(tzinfo=UTC), "until": datetime.max.replace(tzinfo=UTC)},
            ["c", "b", "a"],
        ),
        ({"parent_id": "b"}, ["b/child"]),
        ({"attention": ATTENTION}, ["c", "b"]),
    ]:
        assert await sessions(store, **where) == expected, where
    c, b, a = (await store.list_sessions()).items
    assert (a.title, a.owner, a.tenant, a.message_count) == ("Refund my kettles", "ann", "acme", 1)
    assert (b.waiting, c.reason, c.title) == (1, "The model is down.", "x" * 199 + "…")


async def test_waiting_calls_are_found_by_every_filter_until_they_are_answered(store):
    doubt = EarlierAttempt(id="e", tool_name="refund")
    first = question("q1", args={"order": {"notes": ["blue kettle"]}, "amount": 700}, targets=("A-17",))
    await write(store, "a", started_by("ann", "acme"), said("Please"), first)
    await write(store, "a", question("q2", "c2", tool_name="send", asked_at=AT + DAY, repeats=doubt))
    await write(store, "b", STARTED, question("q3", kind="outcome_unknown", asked_at=AT + 2 * DAY))
    await write(store, "b/child", STARTED, question("q3"), parent_id="b")
    await write(store, "b/child", question("q4", "c4"))
    await write(store, "a", j.Voted("q1", ToolApproved(by="bo"), AT))
    for where, expected in [
        ({}, ["q3", "q2", "q1"]),
        ({"tenant": "acme", "owner": "ann", "agent": "clerk"}, ["q2", "q1"]),
        ({"tool": "send"}, ["q2"]),
        ({"target": "A-17"}, ["q1"]),
        ({"person": "ann"}, ["q2", "q1"]),
        ({"person": "bo"}, ["q1"]),
        ({"status": "approval"}, ["q2", "q1"]),
        ({"status": "in_doubt"}, ["q3", "q2"]),
        ({"text": "kettle 700 please"}, ["q1"]),
        ({"since": AT + DAY, "until": AT + 2 * DAY}, ["q2"]),
        ({"question_id": "q3"}, ["q3"]),
        ({"session_id": "b"}, ["q3"]),
    ]:
        assert await waiting(store, **where) == expected, where
        assert await store.count_waiting(Filter(**where)) == len(expected)
    [row] = (await store.list_waiting(oldest_first=True, limit=1)).items
    assert row.call == replace(first.questions[0], votes=(ToolApproved(by="bo"),))
    assert (row.session.id, row.session.title, row.session.waiting) == ("a", "Please", 2)
    await write(store, "a", answered("q1"))
    await write(store, "b", j.TurnEnded("cancelled"))
    assert await waiting(store) == ["q2"]
    await store.delete("a")
    assert await waiting(store) == []


async def test_receipts_are_found_by_every_filter(store):
    one = receipted(
        "a", tool_call_id="r1", targets=("A-17",), args={"memo": "kettle"}, allowed_by="approval:bo"
    )
    two = receipted(
        "a", tool_call_id="r2", status="failed", in_doubt=True, created_at=AT + DAY, agent="clerk"
    )
    three = receipted("b", tool_call_id="r3", tool_name="send", answered_by=("cy",), created_at=AT + 2 * DAY)
    journal = await store.open("a")
    await journal.append([started_by("ann", "acme"), one])
    await store.record_late("a", LATE)
    await journal.append([said("x"), two])
    await journal.close()
    await write(store, "b", STARTED, three, parent_id="a")
    for where, expected in [
        ({}, ["r3", "r2", "r1"]),
        ({"tenant": "acme", "owner": "ann"}, ["r2", "r1"]),
        ({"agent": "clerk"}, ["r2"]),
        ({"tool": "send"}, ["r3"]),
        ({"target": "A-17"}, ["r1"]),
        ({"person": ["bo", "cy"]}, ["r3", "r1"]),
        ({"status": "passed"}, ["r3", "r1"]),
        ({"status": "in_doubt"}, ["r2"]),
        ({"text": "kettles"}, ["r1"]),
        ({"since": AT + DAY, "until": AT + 2 * DAY}, ["r2"]),
    ]:
        assert await receipts(store, **where) == expected, where
        assert await store.count_receipts(Filter(**where)) == len(expected)
    for row in (await store.list_receipts()).items:
        assert (await store.entries(row.session_id))[row.position].receipt == row.receipt
    await store.delete("a")
    assert await receipts(store) == await sessions(store) == []


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_pages_show_each_row_once_even_if_all_have_the_same_time(store, oldest_first, monkeypatch):
    monkeypatch.setattr(_search, "_WINDOW", 10)

    async def add(name):
        rows = (receipted(name, tool_call_id=f"{name}{n}", targets=(str(n % 9),)) for n in range(30))
        await write(store, name, STARTED, *rows)

    await asyncio.gather(*map(add, "abcd"))
    for where, numbers in [(None, range(30)), (Filter(target="0"), range(0, 30, 9))]:
        rows = await every_page(store.list_receipts, where, limit=7, oldest_first=oldest_first)
        found = [row.receipt.tool_call_id for row in rows]
        assert sorted(found) == sorted(f"{name}{n}" for name in "abcd" for n in numbers)
        in_order = [f"a{n}" for n in numbers][:: 1 if oldest_first else -1]
        assert [name for name in found if name[0] == "a"] == in_order


async def test_a_search_finds_the_same_rows_before_and_after_they_are_indexed(store):
    """SQLite indexes rows in batches. Some of these come too late for theirs, and some are deleted."""
    chance, kept = random.Random(5), {}
    for number in range(50):
        name = f"s{number}"
        times = [AT + timedelta(seconds=10 * number + n - chance.choice([0, 0, 305])) for n in range(4)]
        kept[name] = [(f"{name}.{n}", chance.choice("xyz"), at) for n, at in enumerate(times)]
        rows = (receipted(name, tool_call_id=id, targets=(to,), created_at=at) for id, to, at in kept[name])
        await write(store, name, STARTED, *rows)
        if number % 7 == 6:
            await store.delete(gone := chance.choice(sorted(kept)))
            del kept[gone]
            where, oldest_first = Filter(target=["x", "y"], tool="refund"), number % 2 == 0
            wanted = {id: at for rows in kept.values() for id, to, at in rows if to != "z"}
            listed = await every_page(store.list_receipts, where, limit=30, oldest_first=oldest_first)
            found = [row.receipt.tool_call_id for row in listed]
            assert (sorted(found), await store.count_receipts(where)) == (sorted(wanted), len(wanted))
            assert [wanted[id] for id in found] == sorted(wanted.values(), reverse=not oldest_first)


async def test_a_session_that_changes_during_a_search_is_listed_once(tmp_path, connect, monkeypatch):
    store, names = connect(tmp_path / "agent.db"), [f"s{number}" for number in range(64)]
    await asyncio.gather(*(write(store, name, STARTED) for name in names))  # These fill the index's batch.
    loop, search, moving = asyncio.get_running_loop(), store._search.rows, iter(names)

    def read_then_commit(sql, *statement):
        found = sql(*statement).fetchall()
        asyncio.run_coroutine_threadsafe(write(store, next(moving), ENDED), loop).result()
        return SimpleNamespace(fetchall=lambda: found)

    monkeypatch.setattr(
        store._search, "rows", lambda sql, *rest: search(partial(read_then_commit, sql), *rest)
    )
    page = await store.list_sessions(limit=100)
    assert sorted(session.id for session in page.items) == sorted(names)


async def test_receipts_stay_in_order_when_only_the_first_has_another_sessions_time(store):
    await write(store, "a", STARTED, receipted("a", tool_call_id="a0"))
    await write(store, "b", STARTED, *(receipted("b", tool_call_id=f"b{n}") for n in range(3)))
    rows = await every_page(store.list_receipts, None, limit=7, oldest_first=True)
    assert [row.receipt.tool_call_id for row in rows] == ["a0", "b0", "b1", "b2"]


async def test_a_session_says_why_it_needs_attention(store):
    async def after(*entries):
        await write(store, "s", *entries)
        reasons = (await only(store)).attention
        for reason in ATTENTION:
            assert await sessions(store, attention=reason) == ["s"] * (reason in reasons)
        return reasons

    doubt = EarlierAttempt(id="e", tool_name="refund")
    assert await after(STARTED) == ("crashed",)
    assert await after(asked("c1", "q1")) == ("waiting",)
    assert await after(intent("c2"), intent("c2/inner")) == ("crashed", "waiting")
    assert await after(question("q2", "c2", kind="outcome_unknown")) == ("in_doubt", "waiting")
    assert await after(answered("q1"), answered("q2")) == ("answered",)
    assert await after(intent("c1")) == ("crashed",)
    assert await after(j.Doubted((doubt,)), j.TurnEnded("failed")) == ("in_doubt", "failed")
    assert await after(STARTED, ENDED) == ("in_doubt",)
    assert await after(j.Doubted((replace(doubt, id="f", kind="finished"),), settled=("e",))) == ()


async def test_running_sessions_are_not_crashed_however_many_come_first(store):
    await write(store, "crashed", STARTED, intent())
    journals = [await store.open(str(number)) for number in range(5)]
    for journal in journals:
        await journal.append([STARTED, intent()])
    page = await store.list_sessions(Filter(attention=ATTENTION), limit=1)
    assert ([(s.id, s.running) for s in page.items], page.cursor) == ([("crashed", False)], None)
    assert ((await only(store, "0")).attention, (await only(store, "0")).running) == ((), True)
    assert await store.in_use(["0", "crashed", "unknown"]) == {"0"}
    for journal in journals:
        await journal.close()


async def test_with_no_agent_a_session_has_crashed_when_an_attempt_loses_its_witness(store):
    await write(store, "s", replace(STARTED, standalone=True), asked(), answered())
    assert (await only(store)).attention == ()
    witness = await store.open("witness")
    await write(store, "s", replace(intent(), witness="witness"))
    assert ((await only(store)).attention, (await only(store)).running) == ((), True)
    await witness.close()
    assert await sessions(store, attention="crashed") == await sessions(store) == ["s"]
    await write(store, "s", j.CallClosed("c1"), ENDED)
    assert (await only(store)).attention == ()


async def test_a_report_that_is_overdue_shows_as_a_crash(store):
    for name, due in [("in time", DAY), ("overdue", -DAY)]:
        admitted = replace(intent(), report_by=datetime.now(UTC) + due)
        await write(store, name, replace(STARTED, standalone=True), admitted)
    assert await sessions(store, attention=ATTENTION) == ["overdue"]


async def test_a_doubt_needs_attention_from_the_timeout_until_a_repeat_succeeds(store):
    gate, faults = Gate(Policy(grants=[Grant("payments.refund")]), store=store), [TimeoutError()]

    @gate.guard(effects=["payments.refund"], target="order")
    async def refund(order: str) -> None:
        assert await stored.pending(store, "s") == []
        assert (await only(store)).running
        if faults:
            raise faults.pop()

    await store.subscribe("hook", ["in_doubt"])
    async with gate.session("s"):
        with pytest.raises(TimeoutError):
            await refund("A-17")
        assert await sessions(store, attention="in_doubt", target="A-17") == ["s"]
        with pytest.raises(CallWaiting) as raised:
            await refund("A-17")
        assert await waiting(store, status="in_doubt") == [raised.value.question.id]
        await stored.answer(store, "s", {raised.value.question.id: True})
        assert (await only(store)).attention == ("in_doubt",)
        await refund("A-17")
    assert (await sessions(store, attention=ATTENTION), (await only(store)).attention) == ([], ())
    assert len(await store.deliveries("hook")) == 1


async def test_asking_what_a_running_session_waits_on_never_opens_it(store, monkeypatch):
    journal = await store.open("s")
    call = ToolCallPart("refund", {}, "c1")
    await journal.append([STARTED, j.MessageAdded(ModelResponse([call])), intent()])
    with monkeypatch.context() as patch:
        patch.setattr(store, "open", None)
        assert await stored.pending(store, "s") == []
    await journal.close()
    assert [call.kind for call in await stored.pending(store, "s")] == ["outcome_unknown"]
    assert (await only(store)).attention == ("in_doubt", "waiting")


@pytest.mark.slow
async def test_a_killed_worker_shows_as_a_crash(address, connect, spawn):
    store, worker = connect(address), spawn(address)
    await write(store, "s", STARTED, intent())
    assert worker("open", "s") == "ok"
    assert (await sessions(store, attention="crashed"), await store.in_use(["s", "t"])) == ([], {"s"})
    worker.kill()
    async with asyncio.timeout(20):
        while not await sessions(store, attention="crashed"):
            await asyncio.sleep(0.01)


async def test_reading_never_makes_a_session_busy(address, connect):
    writer, reader = connect(address), connect(address)
    await write(writer, "s", STARTED, intent())

    async def poll():
        while not writes.done():
            await reader.list_sessions(Filter(attention=ATTENTION))

    async def keep_writing():
        for _ in range(30):
            await write(writer, "s", said("x"))

    writes = asyncio.create_task(keep_writing())
    await asyncio.gather(writes, poll())
    assert (await only(reader)).message_count == 30


@pytest.mark.parametrize("seed", [1, 2])
async def test_the_list_of_waiting_calls_is_always_that_of_the_folded_entries(store, seed):
    rng, state, counts = random.Random(seed), SessionState([STARTED]), set()
    await store.list_waiting()
    await write(store, "s", STARTED)
    for step in range(60):
        names = [f"q{step // 6}-{n}" for n in range(3)]
        choices = [asked("c1", names[0]), asked("c2", *names[1:])] * 3 + [*map(answered, names)]
        choices += [intent("c1"), finished("c2"), said("x"), j.TurnEnded("failed"), j.TurnResumed("native")]
        batch = rng.choices(choices, k=rng.randint(1, 3))
        if step % 4:
            await write(store, "s", *batch)
            for entry in batch:
                state.apply(entry)
        else:
            with pytest.raises(GrantSpent):
                await write(store, "s", *batch, spend=[GrantUse("g", 0)])
        assert sorted(await waiting(store)) == sorted(call.id for call in state.pending)
        assert await sessions(store, status=state.status) == ["s"]
        counts.add(len(state.pending))
    assert len(counts) > 2


@pytest.mark.slow
async def test_usage_counts_the_sessions_own_requests_at_their_own_prices(store):
    def response(model, **used):
        message = ModelResponse([TextPart("x")], RequestUsage(**used), model, "google")
        return j.MessageAdded(message)

    sizes, model = (150_000, 170_000, 250_000), "gemini-2.5-pro"
    side = j.ValueSet(f"{j.SIDE_REQUEST}t1:1", to_plain((RequestUsage(reported_cost=Decimal(2)), None, None)))
    priced = [response(model, input_tokens=size, output_tokens=10) for size in sizes]
    await write(
        store, "s", response(model, input_tokens=5), STARTED, *priced, side, response("no-such-model")
    )
    usage = (await only(store)).usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (5, sum(sizes), 30)
    assert usage.cost == 2 + sum(request_cost("google", model, entry.message.usage) for entry in priced)
    assert usage.unpriced_requests == 1


@pytest.mark.slow
def test_every_step_in_the_price_list_is_known():
    from genai_prices.data import providers

    models = (model for provider in providers for model in provider.models)
    lists = ([c.prices for c in m.prices] if isinstance(m.prices, list) else [m.prices] for m in models)
    prices = (price for each in lists for one in each for price in vars(one).values())
    assert {tier.start for price in prices for tier in getattr(price, "tiers", ())} == set(PRICE_STEPS)


async def test_awkward_text_is_data_in_every_filter(store):
    for text in AWKWARD[1:]:
        call = question(text, tool_name=text, targets=(text,), args={text: text})
        await write(store, text, replace(STARTED, agent=text), said(f"tea {text}"), call)
    for text in AWKWARD[1:]:
        assert await sessions(store, agent=text, session_id=text, text=f"tea {text}") == [text]
        assert await waiting(store, tool=text, target=text, question_id=text) == [text]
    for text in ['"tea', "-tea", "terms:tea", "NEAR(tea", "tea'", "tea\\", "!tea &"]:
        assert bool(await sessions(store, text=text)) == (text not in ("terms:tea", "NEAR(tea")), text


async def test_a_mistake_in_a_query_is_named():
    store = MemoryStore()
    for call, message in [
        (store.list_sessions(Filter(status="suspend")), "Did you mean 'suspended'"),
        (store.list_receipts(Filter(attention="failed")), "cannot be filtered by attention"),
        (store.list_waiting(Filter(tenant=7)), "tenant is a string"),
        (store.list_waiting(Filter(since=datetime(2030, 1, 1))), "with a time zone"),
        (store.list_sessions(limit=1001), "from 1 to 1000"),
        *(
            (store.list_sessions(cursor=text), "not a cursor")
            for text in ("", "-1", "x", "9" * 19, "9" * 5000)
        ),
        *((store.read_chains(cursor=text), "not a cursor") for text in ("", "x", "00")),
    ]:
        with pytest.raises(UserError, match=message):
            await call


async def test_a_damaged_row_is_marked_alone(address, connect):
    store = connect(address)
    for name in "ab":
        await write(store, name, STARTED, receipted(name), question(f"q{name}"))
    tamper(address, "UPDATE sessions SET details = '{]' WHERE id = 'a'")
    tamper(address, "UPDATE waiting_list SET data = '{]' WHERE session_id = 'a'")
    tamper(address, "UPDATE entries SET data = '{]' WHERE session_id = 'a' AND position = 1")
    for read in (store.list_sessions, store.list_waiting, store.list_receipts):
        sound, damaged = (await read()).items
        assert sound.damage is None
        assert "cannot be read" in damaged.damage
    assert await sessions(store, attention="waiting") == ["b", "a"]


async def test_a_copy_is_listed_as_the_original_is(store):
    source = MemoryStore()
    await write(source, "a", STARTED, said("one"), receipted("a"), ENDED)
    await write(source, "b", STARTED, asked())
    between = datetime.now(UTC)
    await store.subscribe("hook")
    await copy_store(source, store)
    for name in ("list_sessions", "list_waiting", "list_receipts"):
        assert await getattr(store, name)(Filter(until=between)) == await getattr(source, name)()
    assert await store.deliveries("hook") == []
