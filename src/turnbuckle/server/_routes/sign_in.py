"""The routes by which the console signs in. They are open to anyone.

The page makes the PKCE verifier and the `state`, goes to `authorization_endpoint`, and brings the code here.
"""

from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from turnbuckle.server import _replies as replies
from turnbuckle.server._authentication import Authenticator
from turnbuckle.server._depends import Body, Name, gives, new_router
from turnbuckle.server._replies import Refused, reply

router = new_router()


class AuthorizationCode(Body):
    code: Annotated[str, Field(pattern=r"^[ -~]+$", max_length=4096)]
    code_verifier: Annotated[str, Field(pattern=r"^[A-Za-z0-9._~-]{43,128}$")]
    redirect_uri: Name


@router.get("/sign-in", responses=gives(replies.SignInMethods))
async def list_sign_in_methods(request: Request) -> Response:
    """The ways to sign in."""
    known: Authenticator = request.app.state.authenticator
    methods = replies.SignInMethods(token=bool(known.tokens), application=known.function is not None)
    if (provider := known.provider) and provider.settings.client_id:
        methods.client_id, methods.scope = provider.settings.client_id, provider.settings.sign_in_scope
        try:
            methods.authorization_endpoint = (await provider.metadata()).authorization_endpoint
        except Refused as refusal:  # A token must still get an operator in while the provider is down.
            methods.problem = refusal.problem.message
    return reply(methods)


@router.post("/sign-in", responses=gives(replies.SignedIn))
async def sign_in(body: AuthorizationCode, request: Request) -> Response:
    """Exchange the provider's authorization code for a bearer token."""
    known: Authenticator = request.app.state.authenticator
    if not (known.provider and known.provider.settings.client_id):
        raise Refused(404, "no_provider", "This server has no OIDC client_id to sign in with.")
    token = await known.provider.exchange(body.code, body.code_verifier, body.redirect_uri)
    return reply(replies.SignedIn(token))
