"""Whose sessions a caller sees."""

import re

import pytest

from tests.server.people import CALLERS
from tests.server.shop import Shop
from tests.server.support import APPROVE, status_is, until
from turnbuckle.policy import Budget, Policy
from turnbuckle.server import Token
from turnbuckle.server._callers import read_tokens

pytestmark = pytest.mark.slow

PRIVATE = "PRIVATE"
OUTSIDERS = ("zed", "zenith's ann", "al", "staff of no tenant")


def samples(session_id, question_id, grant_id):
    """A value for each name that a route takes. A new route with a new required name needs one here."""
    return {
        "session_id": session_id,
        "parent_id": session_id,
        "question_id": question_id,
        "id": grant_id,
        "prompt": "say hello",
        "texts": ["hello"],
        "agent": "shop",
        "tenant": "acme",
        "protocol": "ai-sdk",
        **dict.fromkeys(("thread_id", "threadId", "runId"), "thread"),
        "messages": [],
        "tool": "refund",
        "outcome": "passed",
        "source": "a ticket",
        "answers": {question_id: APPROVE},
    }


def requests_for(document, values):
    """For each route of the API: a request with what it requires, and one more for each optional sample."""
    for path, methods in document["paths"].items():
        for method, operation in methods.items() if path.startswith("/v1/") else ():
            fields = {each["name"]: each for each in operation.get("parameters", ()) if each["in"] == "query"}
            required = [name for name, each in fields.items() if each["required"]]
            if body := operation.get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                schema = document["components"]["schemas"][name]
                fields, required = schema["properties"], schema.get("required", [])
            url = re.sub(r"{(\w+)}", lambda match: values[match[1]], path)
            for more in ([], *([name] for name in fields if name in values and name not in required)):
                given = {name: values[name] for name in (*required, *more)}
                yield method, url, {"json" if body else "params": given}


async def test_no_route_shows_or_changes_anything_for_an_outsider(serve_people, tmp_path):
    policy = Policy(budgets=[Budget("payments.refund", limit=9, per="target")])
    shop = Shop(store=tmp_path / "shop.db", policy=policy)
    client, store = await serve_people(shop.agent, policy=policy), shop.agent.store
    [call] = (await client.turn(f"hand {PRIVATE}-1", by="ann"))["pending"]
    await client.answer(call, APPROVE | {"always": {"scope": "tenant"}}, by="bo")
    [call] = (await client.turn(f"refund {PRIVATE}-2", by="ann"))["pending"]
    [child], [grant] = await store.sessions(parent_id="s"), await store.stored_grants()
    refund = {"tool": "refund", "args": {"id": PRIVATE}, "terms": {"effects": ["mail.send"]}}
    await client.post("gate/admit", by="ann", session_id="gated", **refund)
    said = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": f"say {PRIVATE}"}]}
    chat = {"id": "thread", "messages": [said]}
    async with client.request("POST", "/v1/chat/ai-sdk/shop", "ann", json=chat) as reply:
        assert PRIVATE in await reply.text()
    ids = [info.id for info in await store.sessions()]

    async def stored():
        return [await store.entries(id) for id in ids], await store.stored_grants()

    before = await stored()
    document = await client.send("GET", "/openapi.json")

    shown_to_staff = set()
    for session_id in ("s", child.id, "gated"):
        for method, path, options in requests_for(document, samples(session_id, call["id"], grant.id)):
            [given] = options.values()
            for name in OUTSIDERS:
                async with client.request(method, path, name, **options) as reply:
                    text, tried = await reply.text(), (name, method, path, given)
                assert PRIVATE.lower() not in text.lower(), tried
                assert reply.status in (200, 204, 403, 404, 422), tried
                if session_id in given.values() and "parent_id" not in given and reply.status != 403:
                    assert (reply.status, "no_session" in text) == (404, True), tried
            if method == "get":
                async with client.request(method, path, "bo", **options) as reply:
                    shown_to_staff |= {path} if PRIVATE.lower() in (await reply.text()).lower() else set()

    assert await stored() == before
    assert shop.done == [f"{PRIVATE}-1"]
    telling = "session sessions attention pending calls call events receipts receipts/search receipts/export"
    assert shown_to_staff >= {f"/v1/{name}" for name in (*telling.split(), "grants", "budgets")}


async def test_end_users_see_their_own_and_staff_their_tenants(people):
    for name in ("ann", "al", "zenith's ann", "ops"):
        await people.turn("say hello", f"of {name}", by=name)

    async def seen_by(name):
        return {row["session_id"][3:] for row in (await people.get("sessions", by=name))["sessions"]}

    assert await seen_by("ann") == {"ann"}
    assert await seen_by("bo") == {"ann", "al"}
    assert await seen_by("zed") == {"zenith's ann"}
    assert await seen_by("staff of no tenant") == {"ops"}
    assert await seen_by("auditor") == {"ann", "al", "zenith's ann", "ops"}
    assert await people.get("session", by="al", session_id="of ann", expect=404) == {
        "error": "no_session",
        "message": "There is no session 'of ann'.",
    }
    for path in ("policy", "budgets", "grants"):
        assert (await people.get(path, by="ann", expect=403))["error"] == "staff_only"


async def test_a_token_with_no_tenant_answers_in_any_tenant(people, shop):
    [call] = (await people.turn("refund A", by="ann"))["pending"]
    assert call["requester"] == {"id": "ann", "tenant": "acme"}
    assert (await people.answer(call, by="lead"))["output"] == "Refunded A."
    [chain] = (await people.get("receipts", by="ann"))["chains"]
    assert [(each["requested_by"], each["allowed_by"]) for each in chain["receipts"]] == [
        ("ann", "approval:lead")
    ]


async def test_deps_know_the_owner_when_an_approver_carries_the_turn_on(serve_people, shop):
    seen = []
    client = await serve_people(shop.agent, deps=lambda asked: seen.append((asked.caller, asked.owner)))
    await client.answer((await client.turn("refund A", by="ann"))["pending"][0], by="bo")
    assert seen == [("ann", CALLERS["ann"].principal), ("bo", CALLERS["ann"].principal)]


async def test_an_id_that_is_used_again_tells_nothing_of_the_other_session(people, shop):
    await people.turn(f"say {PRIVATE}", by="ann")
    await shop.agent.store.delete("s")
    await shop.agent.run("say hello", session_id="s", principal=CALLERS["zed"].principal)
    assert PRIVATE not in str(await people.events())
    await people.get("session", by="ann", session_id="s", expect=404)

    async with people.stream(by="zed", follow="true") as events:
        await until(events, status_is("completed"))
        await shop.agent.store.delete("s")
        await people.turn(f"say {PRIVATE}", by="ann")
        assert PRIVATE not in str([event async for event in events])


async def test_an_exception_is_quoted_to_staff_alone(serve_people, shop):
    with pytest.raises(RuntimeError):
        await shop.agent.run("crash", session_id="s", principal=CALLERS["ann"].principal)
    client = await serve_people(shop.agent)
    for name in ("ann", "bo"):
        async with client.stream(by=name) as events:
            shown = [[event async for event in events], await client.get("attention", by=name)]
        shown.append(await client.get("session", by=name, session_id="s"))
        assert ["RuntimeError: password" in str(each) for each in shown] == [name == "bo"] * 3


def test_a_token_file_gives_roles_and_a_tenant():
    secret = "0123456789abcdef"
    assert read_tokens(f"bo:approve,role=lead,role=night%20shift,tenant=Acme:{secret}") == [
        Token("bo", secret, ["approve"], roles=["lead", "night shift"], tenant="Acme")
    ]
