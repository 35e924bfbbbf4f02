"""Request keys, and the queue of messages."""

import asyncio
from datetime import timedelta

import pytest

from tests.store.samples import ENDED, STARTED, said, texts, write
from tests.store.test_outbox import count
from turnbuckle.exceptions import UserError
from turnbuckle.policy import Principal
from turnbuckle.store import (
    Conflict,
    Dequeue,
    GrantSpent,
    GrantUse,
    RequestKey,
    RequestRepeated,
    _request_rows,
)
from turnbuckle.turn.journal import MessageAdded


async def test_a_request_is_begun_once_and_keeps_its_reply(store):
    requests = [RequestKey(key="k", scope="ann", fingerprint=str(number)) for number in range(8)]
    results = await asyncio.gather(*map(store.begin_request, requests))
    first = requests[results.index(None)]
    assert results.count(first) == 7
    assert await store.begin_request(RequestKey(key="k", scope="bo")) is None
    assert await store.finish_request("k", {"status": 200}, scope="ann")
    assert (await store.find_request("k", scope="ann")).value == {"status": 200}
    assert [await store.find_request("k"), await store.finish_request("k", 1)] == [None, False]
    assert [await store.drop_request("k", scope="ann") for _ in range(2)] == [True, False]
    assert await store.begin_request(first) is None


async def test_a_key_is_committed_with_its_entries_or_not_at_all(store):
    key = RequestKey(key="k" * 10_000, value="turn 1")
    with pytest.raises(GrantSpent):
        await write(store, "s", STARTED, spend=[key, GrantUse("g", 0)])
    runs = (write(store, name, STARTED, spend=[GrantUse("g", 2), key]) for name in "abcd")
    repeats = [r for r in await asyncio.gather(*runs, return_exceptions=True) if type(r) is RequestRepeated]
    [session] = await store.sessions()
    assert [(r.first.session_id, r.first.value) for r in repeats] == [(session.id, "turn 1")] * 3
    await write(store, "other", spend=[GrantUse("g", 2)])
    await store.delete(session.id)
    assert not await store.finish_request(key.key, "late")
    assert (await store.begin_request(key)).value is None


async def test_old_keys_are_free_again_and_go_by_themselves(address, connect):
    store = connect(address)
    for number in [*range(30), 29]:
        assert await store.begin_request(RequestKey(key=str(number), keep=timedelta())) is None
    assert count(address, "requests") <= 1


async def test_a_message_is_queued_without_the_lease_and_leaves_with_an_append(store):
    journal = await store.open("s")
    await journal.append([STARTED], [Dequeue(last=True)])
    assert await store.queued("s") == []
    one = await store.enqueue("s", said("one").message, principal=Principal("ann"))
    two = await store.enqueue("s", said("two").message)
    assert await store.queued("s") == [one, two]
    with pytest.raises(GrantSpent):
        await journal.append([said("one")], [Dequeue((one.id,)), GrantUse("g", 0)])
    with pytest.raises(Conflict, match="Another message"):
        await journal.append([said("one"), ENDED], [Dequeue((one.id,), last=True)])
    await journal.append([said("one")], [Dequeue((one.id,))])
    with pytest.raises(Conflict, match="no longer queued"):
        await journal.append([said("two"), said("one")], [Dequeue((two.id, one.id))])
    await journal.close()
    assert (texts(journal.state), await store.queued("s")) == (["one"], [two])
    await store.delete("s")
    assert await store.queued("s") == []


async def test_a_sender_whose_message_missed_the_turn_sees_that_it_has_ended(store):
    async def send(text):
        queued = await store.enqueue("s", said(text).message)
        return queued, (await store.entries("s"))[-1] == ENDED

    async def run_turn():
        while True:
            taken = await store.queued("s")
            entries = [MessageAdded(queued.message) for queued in taken]
            try:
                return await journal.append(
                    [*entries, ENDED], [Dequeue(tuple(q.id for q in taken), last=True)]
                )
            except Conflict:
                pass

    journal = await store.open("s")
    await journal.append([STARTED])
    *sent, _ = await asyncio.gather(*map(send, "abcdefgh"), run_turn())
    await journal.close()
    left = await store.queued("s")
    assert sorted(texts(journal.state) + [q.message.parts[0].content for q in left]) == list("abcdefgh")
    assert all(saw_the_end for queued, saw_the_end in sent if queued in left)


async def test_what_cannot_be_queued_is_refused(store, monkeypatch):
    monkeypatch.setattr(_request_rows, "MAX_QUEUED", 2)
    message, key = said("hi").message, RequestKey(key="k")
    with pytest.raises(UserError, match="no session 's'"):
        await store.enqueue("s", message)
    await write(store, "s", STARTED)
    with pytest.raises(UserError, match="is a ModelRequest, not a str"):
        await store.enqueue("s", "hi")
    await store.enqueue("s", message, request=key)
    with pytest.raises(RequestRepeated):
        await store.enqueue("s", message, request=key)
    await store.enqueue("s", message)
    with pytest.raises(UserError, match="2 messages queued"):
        await store.enqueue("s", message, request=RequestKey(key="other"))
    assert (len(await store.queued("s")), await store.find_request("other")) == (2, None)
