"""Callers who are known by a provider's JWT, or by the application's own function."""

import asyncio
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.server.provider import Provider, run_provider
from tests.server.support import status_is, until
from turnbuckle import UserError
from turnbuckle.policy import Principal
from turnbuckle.server import OIDC, Caller

pytestmark = pytest.mark.slow


async def me(client, token, expect=200):
    return await client.send("GET", "/v1/me", expect, by=None, headers={"Authorization": f"Bearer {token}"})


async def test_the_code_flow_signs_in_staff_and_end_users(serve, shop, provider):
    client = await serve(shop.agent, oidc=provider.settings())
    methods = await client.send("GET", "/sign-in", by=None)
    assert methods["authorization_endpoint"] == f"{provider.issuer}/oauth2/authorize"
    assert (methods["client_id"], methods["token"]) == ("console", True)

    code = await provider.code_for("bo")
    token = (await client.send("POST", "/sign-in", by=None, json=code))["token"]
    staff = {"name": "bo", "tenant": "acme", "roles": ["lead"], "sees": "tenant", "agents": ["shop"]}
    assert await me(client, token) == staff | {"scopes": ["read", "run", "approve"]}
    assert "provider refused" in (await client.send("POST", "/sign-in", 401, by=None, json=code))["message"]

    ann = await me(client, await provider.token_for("ann"))
    assert (ann["sees"], ann["scopes"]) == ("own", ["read", "run"])


async def test_foreign_and_unsigned_tokens_are_refused(serve, shop, provider):
    client = await serve(shop.agent, oidc=provider.settings())
    good = await provider.token_for("bo")
    claims, header = jwt.decode(good, options={"verify_signature": False}), jwt.get_unverified_header(good)
    with run_provider() as other:
        of_another_provider = await Provider(other).token_for("bo")
    refused = {
        "keys signed it": of_another_provider,
        "Audience": await provider.token_for("bo", client_id="another-service"),
        "lacks the claim 'tenant'": await provider.token_for("drifter"),
        "None of the provider's": jwt.encode(claims, rsa.generate_private_key(65537, 2048), "RS256", header),
        "must be signed": jwt.encode(claims, None, "none"),
        "public-key algorithm": jwt.encode(claims, "a secret that anyone could choose", "HS256"),
        "refused": "not.a.jwt",
    }
    for why, token in refused.items():
        assert why in (await me(client, token, 401))["message"]
    await me(client, good)


async def test_an_expired_token_is_refused(serve, shop):
    with run_provider(access_token_max_age=timedelta(minutes=-1)) as server:
        provider = Provider(server)
        client = await serve(shop.agent, oidc=provider.settings())
        assert "expired" in (await me(client, await provider.token_for("bo"), 401))["message"]


async def test_tokens_still_work_while_the_provider_is_down(serve, shop):
    with run_provider() as server:
        provider = Provider(server)
        token = await provider.token_for("bo")
    server.server_close()
    client = await serve(shop.agent, oidc=provider.settings())
    await me(client, token, 503)
    methods = await client.send("GET", "/sign-in", by=None)
    assert (methods["authorization_endpoint"], methods["token"]) == (None, True)
    assert "cannot be reached" in methods["problem"]
    await client.get("me")


async def test_the_application_says_who_calls(serve, shop):
    def authenticate(request):
        name = request.cookies.get("user")
        if name == "broken":
            raise RuntimeError("The database's password is hunter2.")
        return Principal(name, tenant="acme") if name else None

    client = await serve(shop.agent, authenticate=authenticate, deps=lambda asked: asked.owner.id)
    body = {"prompt": "whoami", "wait": True}
    session = await client.send("POST", "/v1/turns", by=None, headers={"Cookie": "user=ann"}, json=body)
    assert (session["output"], session["owner"]) == ("ann", {"id": "ann", "tenant": "acme"})
    await client.send("GET", "/v1/me", 401, by=None)
    failure = await client.send("GET", "/v1/me", 503, by=None, headers={"Cookie": "user=broken"})
    assert "hunter2" not in failure["message"]


async def test_a_stream_ends_when_its_caller_expires(serve, shop):
    ends = datetime.now(UTC) + timedelta(days=1)
    callers = []

    async def authenticate(request):
        callers.append(Caller(Principal("ann"), sees="all", expires_at=ends))
        return callers[-1]

    client = await serve(shop.agent, authenticate=authenticate)
    await client.turn("say hello")
    async with client.stream(by=None, follow="true") as events:
        await until(events, status_is("completed"))
        object.__setattr__(callers[-1], "expires_at", datetime.now(UTC))  # A day passes.
        await client.turn("say this is not for you")
        async with asyncio.timeout(30):
            assert [event async for event in events] == []


@pytest.mark.parametrize(
    ("issuer", "terms", "problem"),
    [
        ("http://login.example", {"audience": "api"}, "https://"),
        ("https://login.example", {}, "audience= or client_id="),
        ("https://login.example", {"audience": "api", "staff": {"lead": ["aprove"]}}, "scopes are among"),
    ],
)
def test_unsafe_settings_are_refused(issuer, terms, problem):
    with pytest.raises(UserError, match=problem):
        OIDC(issuer, **terms)
