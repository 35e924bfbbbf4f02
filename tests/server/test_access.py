"""Tokens, hosts, origins and bodies."""

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.server.support import TOKENS, listening
from turnbuckle import Agent, UserError
from turnbuckle.server import AgentServer, Limits, Token

SECRET = TOKENS["ops"].secret


@pytest.mark.slow
async def test_every_route_of_the_api_needs_a_token_with_its_scope(client):
    document = await client.send("GET", "/openapi.json", by=None)
    needs = {}
    operations = [(path, *each) for path, methods in document["paths"].items() for each in methods.items()]
    for path, method, operation in operations:
        [needs[path]] = operation["security"][0]["HTTPBearer"] if "security" in operation else [None]
        assert (needs[path] is not None) == path.startswith("/v1/")
        for name in (None, *TOKENS):
            async with client.request(method, path, by=name, json={} if method == "post" else None) as reply:
                if needs[path] is None or (name and needs[path] in TOKENS[name].scopes):
                    assert reply.status in (200, 404, 422) if "{" in path else reply.status in (200, 422)
                else:
                    assert reply.status == (403 if name else 401)
    reads = ("me", "sessions", "session", "events", "pending", "receipts", "runtimes")
    released = {
        "/health": None,
        **{f"/v1/{name}": "read" for name in reads},
        **{f"/v1/{name}": "run" for name in ("turns", "resume", "cancel")},
        "/v1/answers": "approve",
    }
    assert {path: needs[path] for path in released} == released


@pytest.mark.slow
async def test_only_the_whole_secret_in_a_bearer_header_counts(client):
    for value in (
        SECRET,
        f"Basic {SECRET}",
        f"Bearer {SECRET[:-1]}",
        f"Bearer {SECRET}x",
        "Bearer é",
        "Bearer",
    ):
        await client.send("GET", "/v1/me", 401, by=None, headers={"Authorization": value})
    await client.get("me", by=None, expect=401, access_token=SECRET, token=SECRET)
    me = await client.send("GET", "/v1/me", by=None, headers={"Authorization": f"bearer {SECRET}"})
    assert me == {"name": "ops", "scopes": ["read", "run", "approve"], "agents": ["shop"]}


@pytest.mark.slow
async def test_other_hosts_and_origins_are_refused(serve, shop):
    client = await serve(shop.agent, hosts=["Agents.example"])
    for host in ("localhost:1", "[::1]:80", "agents.example", "AGENTS.example:443"):
        await client.send("GET", "/v1/me", headers={"Host": host, "Origin": f"https://{host}"})
    for host in ("other.example", "localhost.other.example", "localhost@other.example", "localhost:x"):
        refusal = await client.send("GET", "/", 403, headers={"Host": host})
        assert refusal["error"] == "wrong_host"
        assert repr(host) in refusal["message"]
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", f"{client.url}.other.example"):
        assert (await client.send("GET", "/v1/me", 403, headers={"Origin": origin}))[
            "error"
        ] == "wrong_origin"
    await client.send("GET", "/health", by=None, headers={"Host": "probe.example"})


@pytest.mark.slow
async def test_bad_bodies_are_refused_and_start_nothing(serve, shop):
    client = await serve(shop.agent, limits=Limits(body_bytes=50_000))

    async def chunks():
        for _ in range(6):
            yield b" " * 10_000

    def post(data, status, path="turns", **more):
        headers = {"Content-Type": "application/json"}
        return client.send("POST", f"/v1/{path}", status, data=data, headers=headers, **more)

    await post(b" " * 50_001, 413)
    await post(chunks(), 413)
    await post(b"{", 401, by=None)
    await post(b"[" * 40_000, 400)
    await post(b"\xff", 400)
    assert "Content-Type" in (await client.send("POST", "/v1/turns", 422, data='{"prompt": "a"}'))["message"]
    for body in (
        b"",
        b"{",
        b"[]",
        b'{"prompt": ""}',
        rb'{"prompt": "\ud800"}',
        rb'{"prompt": "a", "\ud800": 1}',
    ):
        await post(body, 422)
    assert "session_id" in (await client.turn("say hi", "a\nb", expect=422))["message"]
    deep = b'{"session_id": "s", "answers": {"a": {"kind": "outcome", "value": %b}}}' % (
        b"[" * 400 + b"]" * 400
    )
    await post(deep, 422, "answers")
    assert (await client.get("sessions"))["sessions"] == []


@pytest.mark.slow
async def test_it_works_under_a_prefix(shop):
    host = Starlette(routes=[Mount("/ops/agents", AgentServer([shop.agent], tokens=TOKENS.values()))])
    async with listening(host) as client:
        client.url += "/ops/agents"
        await client.answer((await client.turn("refund A"))["pending"][0])
        assert (await client.events())[-1].data["output"] == "Refunded A."
        await client.send("GET", "/health", by=None, headers={"Host": "probe.example"})
        assert (await client.send("GET", "/openapi.json"))["servers"] == [{"url": "/ops/agents"}]
        async with client.request("GET", "", by=None) as page:
            assert "default-src 'none'" in page.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "fields", [("a", "short"), ("", SECRET), ("a\n", SECRET), ("a", SECRET, ["admin"]), ("a", f"{SECRET} é")]
)
def test_a_bad_token_is_refused_without_being_repeated(fields):
    with pytest.raises(UserError, match="A token's") as refusal:
        Token(*fields)
    assert SECRET not in f"{refusal.value} {TOKENS}"


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a"], {"tokens": []}, "needs a token"),
        (["a"], {"tokens": [Token("a", SECRET), Token("b", SECRET)]}, "one secret"),
        (["a"], {"hosts": ["https://a.example"]}, "not a host"),
        (["a"], {"temporal": "localhost:7233"}, "workers' store"),
        (["a"], {"temporal": "localhost:7233", "deps": dict}, "give deps to those"),
        ([], {}, "at least one"),
        ([None], {}, "needs a name"),
        (["a", "a"], {}, "Two agents"),
        (["a", "b"], {}, "share one store"),
    ],
)
def test_a_server_that_could_not_work_is_refused(names, options, message):
    with pytest.raises(UserError, match=message):
        AgentServer([Agent("test", name=name) for name in names], **{"tokens": TOKENS.values(), **options})


@pytest.mark.slow
async def test_odd_answers_to_a_real_call_are_taken_or_refused_and_leave_it_readable(client):
    """A fuzzer cannot guess a pending call's id, so it never gets this far."""
    values = ("NaN", "1e999", "9" * 400, r'"\u0000"', r'"\ud800"', r'{"\ud800": 1}', "[" * 200 + "]" * 200)
    answers = [f'{{"kind": "outcome", "value": {value}}}' for value in values]
    answers += [f'{{"kind": "denied", "message": {text}}}' for text in (r'"\u0000"', r'"\ud800"')]
    for number, answer in enumerate(answers):
        [call] = (await client.turn("refund A", str(number)))["pending"]
        body = f'{{"session_id": "{number}", "wait": true, "answers": {{"{call["id"]}": {answer}}}}}'
        headers = {"Content-Type": "application/json"}
        async with client.request("POST", "/v1/answers", data=body, headers=headers) as response:
            status = (await client.events(str(number)))[-1].data["status"]
            assert (response.status, status) in ((200, "completed"), (422, "suspended")), answer


@pytest.mark.parametrize("thread_id", ["why%3F", "ticket%231"])
async def test_a_question_mark_or_a_hash_in_a_path_does_not_change_the_route(client, thread_id):
    async with client.request("GET", f"/v1/chat/ai-sdk/shop/{thread_id}/stream") as response:
        assert response.status == 204
