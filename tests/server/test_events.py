"""The event stream: nothing twice, and nothing missing without a word."""

import asyncio

import pytest

from tests.server.support import status_is, until
from turnbuckle import Agent
from turnbuckle._text import to_plain
from turnbuckle.models.function import FunctionModel
from turnbuckle.server import Limits

pytestmark = pytest.mark.slow


@pytest.fixture
def words():
    return asyncio.Queue()


@pytest.fixture
def talker(words):
    async def talk(messages, info):
        while word := await words.get():
            yield word

    return Agent(FunctionModel(stream_function=talk), name="talker")


def say(words, *these):
    for word in these:
        words.put_nowait(word)


def text(events):
    live = [event.data for event in events if event.kind == "live"]
    starts = [each["part"]["content"] for each in live if each["event_kind"] == "part_start"]
    return "".join(starts + [each["delta"]["content_delta"] for each in live if "delta" in each])


def entries(events):
    return [event.data for event in events if event.kind == "entry"]


async def test_a_stream_has_the_journal_the_deltas_and_the_result(serve, talker, words):
    client = await serve(talker)
    await client.turn("hi", wait=False)
    async with client.stream() as stream:
        say(words, "one\n\n")
        events = await until(stream, lambda event: event.kind == "live")  # before the model has finished
        say(words, "two\u2028", "three\x85\r", None)
        events += [event async for event in stream]

    assert text(events) == events[-1].data["output"] == "one\n\ntwo\u2028three\x85\r"
    assert entries(events) == to_plain(await talker.store.entries("s"))


async def test_reconnecting_after_any_event_gives_exactly_the_rest(client):
    await client.answer((await client.turn("refund A"))["pending"][0])
    whole = await client.events()
    assert {event.kind for event in whole} == {"entry", "live", "session"}
    for count, event in enumerate(whole[:-1], 1):
        assert await client.events(last_id=event.id) == whole[count:]


async def test_deltas_made_while_a_client_is_away_reach_it(serve, talker, words):
    client = await serve(talker)
    await client.turn("hi", wait=False)
    say(words, "a")
    async with client.stream() as stream:
        before = await until(stream, lambda event: event.kind == "live")
    say(words, "b", "c", None)
    await client.events()
    assert text(before + await client.events(last_id=before[-1].id)) == "abc"


async def test_a_client_that_is_behind_the_buffer_is_told_and_loses_no_entry(serve, talker, words):
    client = await serve(talker, limits=Limits(buffer_bytes=1000))
    say(words, *["word "] * 100, None)
    await client.turn("hi")
    events = await client.events()
    assert [event.kind for event in events].count("gap") == 1
    assert len(text(events)) < 500
    assert entries(events) == to_plain(await talker.store.entries("s"))


async def test_another_server_takes_over_a_stream(serve, client, shop):
    await client.turn("say one")
    before = await client.events()
    await client.turn("say two")
    after = await (await serve(shop.agent)).events(last_id=before[-1].id)
    assert "gap" in [event.kind for event in after]
    assert entries(before + after) == to_plain(await shop.agent.store.entries("s"))


async def test_an_id_past_the_end_starts_over(client):
    await client.turn("say hi")
    events = await client.events(last_id="99.00000000.0")
    assert events[0].kind == "reset"
    assert entries(events) == entries(await client.events())


async def test_a_stream_follows_what_another_writer_does(client, shop):
    [call] = (await client.turn("refund A"))["pending"]
    async with client.stream(follow="true") as stream:
        await until(stream, status_is("suspended"))
        await shop.agent.resume("s", {call["id"]: True})
        async with asyncio.timeout(10):  # sooner than the heartbeat, which would also find it
            assert (await until(stream, status_is("completed")))[-1].data["output"] == "Refunded A."


async def test_streams_are_limited_and_one_that_leaves_frees_its_place(serve, shop):
    client = await serve(shop.agent, limits=Limits(streams=1))
    await client.turn("say hi")
    async with client.stream(follow="true"):
        assert (await client.get("events", session_id="s", expect=429))["error"] == "too_many_streams"
    async with asyncio.timeout(10):
        status = 429
        while status == 429:
            async with client.request("GET", "/v1/events?session_id=s") as response:
                status = response.status
    assert status == 200
    await client.get("events", session_id="unknown", expect=404)
