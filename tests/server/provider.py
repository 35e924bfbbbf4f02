"""A real OpenID Connect provider on loopback, from the package `oidc-provider-mock`."""

import base64
import hashlib
import secrets

import aiohttp
import pytest
from oidc_provider_mock import User, run_server_in_thread
from yarl import URL

from turnbuckle.server import OIDC

CLIENT_ID = "console"
PEOPLE = {
    "ann": {"tenant": "acme"},
    "al": {"tenant": "acme"},
    "bo": {"tenant": "acme", "roles": ["lead"]},
    "cy": {"tenant": "acme", "roles": ["finance"]},
    "zed": {"tenant": "zenith", "roles": ["lead"]},
    "drifter": {},
}


class Provider:
    """Its page has a button for each of `PEOPLE`."""

    def __init__(self, server):
        self.issuer = f"http://localhost:{server.server_port}"

    def settings(self, **changes):
        staff = {"lead": ["run", "approve"], "finance": ["approve"]}
        terms = {"client_id": CLIENT_ID, "client_secret": "dummy", "tenant_claim": "tenant", "staff": staff}
        return OIDC(self.issuer, **terms | changes)

    async def code_for(self, name, client_id=CLIENT_ID):
        """What a browser brings back from the provider's page, as the body of `POST /sign-in`."""
        verifier, redirect_uri = secrets.token_urlsafe(48), "http://127.0.0.1/"
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=")
        query = {"client_id": client_id, "redirect_uri": redirect_uri, "response_type": "code"}
        query |= {"scope": "openid", "code_challenge": challenge.decode(), "code_challenge_method": "S256"}
        page = f"{self.issuer}/oauth2/authorize"
        async with (
            aiohttp.ClientSession() as http,
            http.post(page, params=query, data={"sub": name}, allow_redirects=False) as reply,
        ):
            assert reply.status == 302, await reply.text()
            code = URL(reply.headers["location"]).query["code"]
        return {"code": code, "code_verifier": verifier, "redirect_uri": redirect_uri}

    async def token_for(self, name, client_id=CLIENT_ID):
        """An ID token, fetched without our server's help."""
        form = await self.code_for(name, client_id)
        form |= {"grant_type": "authorization_code", "client_id": client_id, "client_secret": "dummy"}
        async with (
            aiohttp.ClientSession() as http,
            http.post(f"{self.issuer}/oauth2/token", data=form) as reply,
        ):
            return (await reply.json())["id_token"]


def run_provider(**options):
    people = [User(sub=name, claims=claims) for name, claims in PEOPLE.items()]
    return run_server_in_thread(user_claims=people, **options)


@pytest.fixture(scope="session")
def provider():
    with run_provider() as server:
        yield Provider(server)
