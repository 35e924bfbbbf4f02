"""Lists, and searching, verifying, exporting and erasing receipts."""

import csv
import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.server.shop import Shop
from turnbuckle.messages import ModelResponse, TextPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Grant, Policy, from_json_lines, verify
from turnbuckle.store import MemoryStore, Store

pytestmark = pytest.mark.slow


@pytest.fixture
def shop(tmp_path):
    return Shop(
        store=tmp_path / "shop.db", policy=Policy(grants=[Grant("payments.refund"), Grant("notes.*")])
    )


def tamper(folder, statement):
    with closing(sqlite3.connect(folder / "shop.db")) as database, database:
        assert database.execute(statement).rowcount


async def verification(client, by="auditor", **body):
    async with client.request("POST", "/v1/receipts/verify", by, json=body) as reply:
        return [json.loads(line) async for line in reply.content]


async def exported(client, by="auditor", **query):
    async with client.request("GET", "/v1/receipts/export", by, params=query) as reply:
        assert reply.status == 200
        return await reply.read()


async def test_every_list_reaches_its_last_row_and_filters(serve_people, tmp_path):
    client = await serve_people(Shop(store=tmp_path / "shop.db").agent)
    ids = [f"s{number}" for number in range(5)]
    for id in ids:
        [call] = (await client.turn(f"refund paid-{id}", id, by="ann"))["pending"]
        await client.answer(call, session_id=id, by="cy" if id == "s1" else "bo")
        await client.turn(f"refund waits-{id}", id, by="ann")
    lists = {"sessions": "sessions", "attention": "sessions", "pending": "sessions", "calls": "calls"}
    for path, key in (lists | {"receipts": "chains", "receipts/search": "receipts"}).items():

        async def found(path=path, key=key, **query):
            return sorted(row["session_id"] for row in await client.all_of(path, key, limit=2, **query))

        assert await found(agent="shop", tool="refund", owner="ann", tenant="acme") == ids, path
        assert await found(target=["waits-s3", "paid-s3"]) == await found(text="s3") == ["s3"], path
        assert await found(person="cy") == (["s1"] if path != "calls" else []), path
        assert await found(since=datetime.now(UTC).isoformat()) == [], path
        assert "not a cursor" in (await client.get(path, cursor="x", expect=422))["message"]


async def test_verifying_finds_an_old_edit_and_a_damaged_row_spoils_only_itself(people, tmp_path):
    for id in ("edited", "padded", "damaged", "sound"):
        await people.turn(f"refund {id}", id, by="ann")
    await people.turn("refund Z", "theirs", by="zed")
    first, *_, last = await verification(people)
    assert (first["checked"], first["total"], last["checked"], last["result"]["ok"]) == (0, 5, 5, True)
    heads = (await verification(people, with_heads=True))[-1]["heads"]
    rows = (await people.get("receipts/search"))["receipts"]
    assert (heads, last["heads"]) == ({row["session_id"]: row["receipt"]["hash"] for row in rows}, {})

    change = "UPDATE entries SET data = CAST({} AS BLOB) WHERE kind = 'receipt' AND session_id = '{}'"
    tamper(tmp_path, change.format("replace(CAST(data AS TEXT), ':40', ':4')", "edited"))
    tamper(tmp_path, change.format("""replace(CAST(data AS TEXT), '"hash"', '"ok":1,"hash"')""", "padded"))
    tamper(tmp_path, change.format("'{'", "damaged"))
    last = (await verification(people))[-1]
    assert {each["session_id"] for each in last["failures"]} == {"edited", "padded", "damaged"}
    assert (last["result"]["ok"], (await verification(people, "zed"))[-1]["result"]["ok"]) == (False, True)
    rows = (await people.get("receipts/search"))["receipts"]
    assert (len(rows), [row["session_id"] for row in rows if row["damage"]]) == (5, ["damaged"])
    chains = (await people.get("receipts"))["chains"]
    assert {each["session_id"] for each in chains if each["verification"]["ok"]} == {"sound", "theirs"}
    assert b"cannot be read" in await exported(people)


async def test_an_export_verifies_and_no_cell_is_a_formula(people, shop):
    await people.turn("refund before", by="zed")
    since = datetime.now(UTC).isoformat()
    targets = ["=1+1", "+1", "-1", "@SUM(A1)", "x;=1+1", "\uff1d1", "Größe"]
    await people.turn(f"refund {' '.join(targets)}", " =cmd", by="ann")

    receipts = from_json_lines(await exported(people, tenant="acme"))
    assert (verify(receipts).count, sorted(each.targets[0] for each in receipts)) == (7, sorted(targets))
    text = (await exported(people, format="csv", since=since)).decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {row["targets"] for row in rows} == {
        "'=1+1",
        "'+1",
        "'-1",
        "'@SUM(A1)",
        "x;'=1+1",
        "'\uff1d1",
        "Größe",
    }
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]


async def test_erasing_leaves_no_text_and_saved_heads_still_verify(people, tmp_path):
    for name in ("ann", "al", "zenith's ann"):
        await people.turn(f"refund SECRET-{name[0]}{name[1]}", name, by=name)
    heads = (await people.get("receipts", session_id="ann"))["chains"][0]["verification"]["heads"]
    await people.post("erase", by="ops", owner="ann", expect=403)
    assert (await people.post("erase", by="al", owner="ann"))["count"] == 0
    assert await people.post("erase", by="bo", owner="ann") == {"count": 1, "skipped": {}}

    session = await people.get("session", session_id="ann")
    assert session["erased"]
    assert "SECRET-an" not in str([session, await people.events("ann"), await exported(people)])
    assert "SECRET-ze" in str(await people.events("zenith's ann"))
    last = (await verification(people, heads=heads))[-1]
    assert (last["result"]["ok"], last["erased"]) == (True, 1)
    assert (await people.turn("say hi", "ann", by="ann", expect=409))["error"] == "erased"
    assert (await people.post("erase", by="bo", before=datetime.now(UTC).isoformat()))["count"] == 1


async def test_usage_takes_in_delegations_and_says_what_has_no_price(people, shop):
    await people.turn("hand A")
    unpriced = FunctionModel(lambda messages, info: ModelResponse([TextPart("hi")]))
    await shop.agent.run("hello", session_id="s", model=unpriced)
    total, own = await people.get("usage", session_id="s"), await people.get("session", session_id="s")
    [child] = total["delegations"]
    assert (own["usage"]["requests"], child["usage"]["requests"], total["usage"]["requests"]) == (3, 2, 5)
    assert (total["usage"]["cost"], total["unpriced_requests"]) == ("0.0140", 1)
    assert child["tool_call_id"] in str(await people.events())


class PlainStore:
    """Has only what the `Store` protocol asks for."""

    def __init__(self):
        inner = MemoryStore()
        for name in (name for name in vars(Store) if not name.startswith("_")):
            setattr(self, name, getattr(inner, name))


async def test_a_store_with_no_lists_still_serves_the_inbox_and_shows_a_tenant_nothing(serve_people):
    client = await serve_people(Shop(store=PlainStore()).agent)
    calls = [(await client.turn(f"refund {id}", id))["pending"][0] for id in "abc"]
    assert (await client.answer(calls[0], session_id="a"))["output"] == "Refunded a."
    assert [row["session_id"] for row in (await client.get("pending"))["sessions"]] == ["b", "c"]
    assert [row["session_id"] for row in await client.all_of("sessions", "sessions", limit=2)] == [*"acb"]
    assert len((await client.get("sessions", status="suspended"))["sessions"]) == 2
    assert [each["verification"]["ok"] for each in (await client.get("receipts"))["chains"]] == [True]
    for path in ("sessions", "pending", "receipts", "calls"):
        assert "ListStore" in (await client.get(path, by="zed", expect=422))["message"]
