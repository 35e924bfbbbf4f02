"""What every store promises."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import get_args

import pytest

from tests.store.samples import (
    ADDED_IN_FORMAT_2,
    ENDED,
    EVERY_KIND,
    LATE,
    STARTED,
    answered,
    asked,
    finished,
    intent,
    said,
    texts,
    write,
)
from turnbuckle.exceptions import SessionBusyError, StoreError, UserError
from turnbuckle.store import MemoryStore
from turnbuckle.turn.journal import (
    Entry,
    GrantSpent,
    GrantUse,
    Outcome,
    TurnEnded,
    TurnResumed,
    TurnStarted,
    ValueSet,
)
from turnbuckle.turn.session import SessionState

AWKWARD = [
    "",
    "a\0b",
    "\udc80",
    "\ud83d\ude00",
    "😀",
    "\\u0000",
    "\\",
    "'; DROP TABLE entries; --",
    "%s ? %",
    " a",
]


async def ids(store, **filters):
    return [info.id for info in await store.sessions(**filters)]


async def test_every_kind_of_entry_comes_back(store):
    assert {type(entry) for entry in EVERY_KIND + ADDED_IN_FORMAT_2} == set(get_args(Entry))
    await write(store, "new", STARTED, asked(), *ADDED_IN_FORMAT_2)
    assert await store.entries("new", start=2) == ADDED_IN_FORMAT_2
    state = await write(store, "s", *EVERY_KIND)
    assert (state.status, len(state.messages)) == ("completed", 3)
    assert await store.entries("s") == EVERY_KIND
    assert await store.entries("s", start=14) == EVERY_KIND[14:]
    assert await store.entries("s", start=99) == await store.entries("unknown") == []
    assert store.durable is not isinstance(store, MemoryStore)


async def test_a_session_goes_on_where_it_stopped(store):
    await write(store, "s", STARTED, said("one"))
    assert texts(await write(store, "s", *[said("more")] * 400)) == ["one", *["more"] * 400]
    assert len(await store.entries("s")) == 402


async def test_awkward_text_survives_everywhere(store):
    for text in AWKWARD:
        entries = [
            TurnStarted("t", STARTED.started_at, "native", text),
            said(text),
            ValueSet(text, {text: text}),
        ]
        await write(store, text, *entries, parent_id=f"p{text}", spend=[GrantUse(text, 1)])
        assert await store.entries(text) == entries
        [info] = await store.sessions(parent_id=f"p{text}")
        assert (info.id, info.agent, info.parent_id) == (text, text, f"p{text}")
        note = await store.remember(text, f"tea {text}")
        assert await store.search(text, f"{text} tea") == [note]
        assert await store.forget(text, note.id)
    assert all([await store.delete(text) for text in AWKWARD])


@pytest.mark.slow
async def test_ten_megabytes_survive(store):
    text = random.Random(1).randbytes(5_000_000).hex()
    await write(store, "s", said(text), said(text + "\udc80"))
    assert await store.entries("s") == [said(text), said(text + "\udc80")]
    note = await store.remember("n", "tea " + " ".join(text[i : i + 99] for i in range(0, len(text), 99)))
    assert await store.search("n", note.text) == [note]


async def test_names_have_a_limit(store):
    longest = "".join(chr(random.Random(i).randrange(0xDC00, 0xDFFF)) for i in range(400))
    await write(store, longest, STARTED, parent_id=longest[1:])
    assert await ids(store) == [longest]
    with pytest.raises(UserError, match="at most 400 characters"):
        await store.open("x" * 401)
    with pytest.raises(UserError, match="is a string, not int"):
        await store.open(7)
    with pytest.raises(UserError, match="at most 400 characters"):
        await store.remember("x" * 401, "tea")


async def test_one_writer_at_a_time(store):
    results = await asyncio.gather(*(store.open("s") for _ in range(12)), return_exceptions=True)
    [journal] = [result for result in results if not isinstance(result, SessionBusyError)]
    await write(store, "other", STARTED)
    await journal.append([STARTED])
    await journal.close()
    second = await store.open("s")
    await journal.close(discard=True)
    with pytest.raises(StoreError, match="was closed"):
        await journal.append([ENDED])
    with pytest.raises(SessionBusyError):
        await store.open("s")
    await second.close()
    assert await store.entries("s") == [STARTED]


async def test_empty_and_discarded_sessions_are_not_kept(store):
    empty = await store.open("empty")
    await empty.append([])
    await store.record_late("empty", LATE)
    assert await ids(store) == []
    await empty.close()
    journal = await store.open("s")
    await journal.append([STARTED], [GrantUse("g", 1)])
    await write(store, "child", STARTED, parent_id="s")
    await journal.close(discard=True)
    assert await ids(store) == await store.entries("s") == await store.entries("child") == []
    assert (await write(store, "s")).status == "empty"
    with pytest.raises(GrantSpent):
        await write(store, "s", STARTED, spend=[GrantUse("g", 1)])


async def test_grants_are_charged_with_the_entries_or_not_at_all(store):
    once, twice = GrantUse("z", 1), GrantUse("a", 2)
    journal = await store.open("s")
    await journal.append([STARTED, asked()], [twice, once, once])
    with pytest.raises(GrantSpent) as spent:
        await journal.append([answered(), intent()], [twice, once])
    assert spent.value.grant_id == "z"
    assert await store.entries("s") == [STARTED, asked()]
    assert journal.state.status == (await store.sessions())[0].status == "suspended"
    await journal.append([], [twice])
    for use in (twice, GrantUse("never", 0)):
        with pytest.raises(GrantSpent):
            await journal.append([intent()], [use])
    await journal.close()


async def test_racing_sessions_get_exactly_the_uses_there_are(store):
    runs = [write(store, f"s{n}", intent(), spend=[GrantUse("g", 5)]) for n in range(20)]
    results = await asyncio.gather(*runs, return_exceptions=True)
    assert sum(isinstance(result, GrantSpent) for result in results) == 15
    assert set(await ids(store)) == {f"s{n}" for n in range(20) if not isinstance(results[n], GrantSpent)}


async def test_a_late_outcome_needs_no_lease_and_does_not_upset_the_writer(store):
    journal = await store.open("s")
    await journal.append([STARTED])
    await store.record_late("s", LATE)
    for number in range(10):
        await asyncio.gather(store.record_late("s", LATE), journal.append([said(str(number))]))
    await journal.close()
    await store.record_late("s", LATE)
    await store.record_late("gone", LATE)
    assert (await store.entries("s")).count(LATE) == 12
    assert texts(await write(store, "s", ENDED)) == list("0123456789")
    assert await ids(store) == ["s"]


async def test_listing(store):
    before = datetime.now(UTC)
    await write(store, "a", STARTED, said("hi"))
    await write(store, "b", STARTED, asked())
    await write(store, "c", STARTED, asked(), parent_id="b")
    await write(store, "a", said("bye"), ENDED)
    [a, c, b] = await store.sessions()
    assert (a.id, a.status, a.agent, a.parent_id, a.message_count) == ("a", "completed", "clerk", None, 2)
    assert before <= a.created_at < b.created_at < c.updated_at < a.updated_at <= datetime.now(UTC)
    assert await ids(store, status="suspended") == ["c", "b"]
    assert await ids(store, status="suspended", limit=1) == await ids(store, parent_id="b") == ["c"]
    assert await ids(store, status="open", parent_id="b") == await ids(store, limit=0) == []
    with pytest.raises(UserError, match="Did you mean 'suspended'"):
        await store.sessions(status="suspend")
    with pytest.raises(UserError, match="0 or more"):
        await store.sessions(limit=-1)


async def test_the_listed_status_is_always_that_of_the_folded_entries(store):
    choices = [STARTED, TurnResumed("native"), TurnEnded("failed"), said("x"), Outcome("c1", 1, "unknown")]
    choices += [intent("c1"), intent("c2"), finished("c1"), finished("c2")]
    rng, seen = random.Random(4), set()
    journal, state = await store.open("s"), SessionState()
    for step in range(150):
        names = [f"q{step // 10}-{n}" for n in range(3)]
        fresh = [asked("c1", names[0]), asked("c2", *names[1:]), *map(answered, names)]
        batch = rng.choices(choices + fresh * 2, k=rng.randint(1, 3))
        await journal.append(batch)
        for entry in batch:
            state.apply(entry)
        [info] = await store.sessions()
        assert (info.status, info.message_count) == (state.status, len(state.messages))
        assert journal.state.calls == state.calls
        seen.add(info.status)
    await journal.close()
    assert seen >= {"open", "suspended", "failed"}


async def test_delete_takes_the_descendants_unless_one_is_in_use(store):
    for name, parent in [("a", None), ("b", "a"), ("c", "b"), ("other", None), ("own", "own")]:
        await write(store, name, STARTED, said(name), parent_id=parent)
    journal = await store.open("c")
    with pytest.raises(SessionBusyError, match="'c'"):
        await store.delete("a")
    await journal.close()
    assert len(await ids(store)) == 5
    assert [await store.delete(name) for name in ("a", "a", "own")] == [True, False, True]
    assert await ids(store) == ["other"]
    assert await store.entries("c") == []
    assert texts(await write(store, "a", said("new"))) == ["new"]


@pytest.mark.parametrize("ticks", [0, 1, 2, 5, 40])
async def test_cancellation_leaks_no_lease_and_leaves_the_state_current(store, ticks):
    async def cancel(coroutine):
        task = asyncio.create_task(coroutine)
        for _ in range(ticks):
            await asyncio.sleep(0)
        while task.cancel():
            await asyncio.wait([task], timeout=0.001)
        return None if task.cancelled() else task.result()

    if opened := await cancel(store.open("s")):
        await opened.close()
    journal = await store.open("s")
    await cancel(journal.append([said("one")]))
    assert len(journal.state.messages) == len(await store.entries("s")) == min(ticks, 1)
    await journal.append([said("two")])
    await cancel(journal.close())
    if not ticks:
        await journal.close()
    assert texts(await write(store, "s"))[-1] == "two"


async def test_many_threads_and_loops_lose_no_turn(store):
    async def add(name):
        while True:
            try:
                return await write(store, "s", said(name))
            except SessionBusyError:
                await asyncio.sleep(0)

    names = [str(number) for number in range(40)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: asyncio.run(add(name)), names))
    assert sorted(texts(await write(store, "s"))) == sorted(names)


async def test_closing_a_store_does_not_end_anothers_turn(store):
    journal = await store.open("s")
    await store.close()
    with pytest.raises(SessionBusyError):
        await store.open("s")
    await journal.append([STARTED])
    await journal.close()
    assert await store.entries("s") == [STARTED]


async def test_notes(store):
    tea = await store.remember("ann", "Prefers green tea in the Café")
    green = await store.remember("ann", "The door is green")
    tokyo = await store.remember("ann", "東京に住んでいます")
    await store.remember("ann", "?!")
    await store.remember("bob", "green tea")
    assert await store.search("ann", "GREEN teas") == [tea, green]
    assert await store.search("ann", "green tea", limit=1) == [tea]
    assert await store.search("ann", "what is the cafe?") == await store.search("ann", "prefer") == [tea]
    assert await store.search("ann", "東京") == [tokyo]
    assert await store.search("ann", "coffee") == await store.search("nobody", "tea") == []
    assert [await store.forget(name, tea.id) for name in ("bob", "ann", "ann")] == [False, True, False]
    assert await store.search("ann", "green tea") == [green]


async def test_a_query_is_never_syntax(store):
    note = await store.remember("n", "green tea")
    for query in [
        '"tea',
        "tea NOT green",
        "-tea",
        "words:tea",
        "NEAR(tea",
        "!tea & x",
        "tea'",
        "tea\\",
        "^tea\0",
    ]:
        assert await store.search("n", query) == [note], query
    for query in ["", "*", "te*", "te:*", '""', "%", "_", "OR", "'"]:
        assert await store.search("n", query) == [], query
