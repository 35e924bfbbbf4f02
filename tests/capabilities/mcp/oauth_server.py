"""An MCP server on the SDK, in a thread, behind a small authorization server that a test can steer."""

import base64
import json
import secrets
import socket
import threading
from contextlib import contextmanager
from hashlib import sha256
from urllib.parse import parse_qsl, urlencode

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

SERVICE_SECRET = "the-service-s3cret"


class Crm:
    def __init__(self, origin):
        self.origin, self.url = origin, f"{origin}/mcp"
        self.reset()
        server = MCPServer("crm", log_level="CRITICAL")

        def token_of(ctx):
            return ctx.request_context.request.headers["authorization"].removeprefix("Bearer ")

        @server.tool()
        def whoami(ctx: Context) -> str:
            self.ran.append("whoami")
            return self.access[token_of(ctx)]["user"]

        @server.tool()
        def erase() -> str:
            self.ran.append("erase")
            return "Erased."

        @server.tool()
        def quote(fail: bool, ctx: Context) -> str:
            if fail:
                raise ToolError(f"Cannot use {token_of(ctx)} here.")
            return f"You sent {token_of(ctx)}."

        self._http, self._sse = server.streamable_http_app(), server.sse_app()

    def reset(self):
        self.user = "ann"
        """Who is at the browser. None declines."""
        self.registers = True
        self.codes, self.access, self.refresh = {}, {}, {}
        self.issued, self.grants, self.ran, self.authorizations = [], [], [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._http(scope, receive, send)
        request = Request(scope, receive)
        body = await request.body()
        replayed = [{"type": "http.request", "body": body}]

        async def replay():
            return replayed.pop() if replayed else await receive()

        app = self._answer(request, body) or (self._http if scope["path"] == "/mcp" else self._sse)
        return await app(scope, replay, send)

    def _answer(self, request, body):
        path = request.url.path
        if resource := path.partition("/.well-known/oauth-protected-resource")[2]:
            return JSONResponse({"resource": self.origin + resource, "authorization_servers": [self.origin]})
        match path:
            case "/.well-known/oauth-authorization-server":
                names = ["token", "revocation", "authorization", *["registration"] * self.registers]
                endpoints = {f"{name}_endpoint": f"{self.origin}/{name}" for name in names}
                methods = {
                    "code_challenge_methods_supported": ["S256"],
                    "token_endpoint_auth_methods_supported": ["none", "client_secret_post"],
                }
                return JSONResponse({"issuer": self.origin, **endpoints, **methods})
            case "/registration":
                return JSONResponse({**json.loads(body), "client_id": "registered"}, 201)
            case "/authorization":
                return self._authorize(dict(request.query_params))
            case "/token":
                return self._token(dict(parse_qsl(body.decode())))
            case "/revocation":
                self.refresh.pop(dict(parse_qsl(body.decode()))["token"], None)
                return Response()
        return self._refusal(request, body)

    def _authorize(self, asked):
        self.authorizations.append(asked)
        self.codes[code := secrets.token_hex()] = {**asked, "user": self.user}
        answer = {"code": code} if self.user else {"error": "access_denied"}
        return RedirectResponse(f"{asked['redirect_uri']}?{urlencode({**answer, 'state': asked['state']})}")

    def _token(self, form):
        self.grants.append(kind := form["grant_type"])
        if kind == "client_credentials":
            if form.get("client_secret") != SERVICE_SECRET:
                return JSONResponse({"error": "invalid_client", "error_description": str(form)}, 401)
            grant = {"user": form["client_id"], "scope": form.get("scope", "")}
        elif kind == "refresh_token":
            grant = self.refresh.pop(form["refresh_token"], None)
        else:
            grant = self.codes.pop(form["code"])
            proof = base64.urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest())
            assert proof.decode().rstrip("=") == grant["code_challenge"]
        if grant is None:
            return JSONResponse({"error": "invalid_grant"}, 400)
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.issued += access, refresh
        self.access[access] = self.refresh[refresh] = grant
        tokens = {"access_token": access, "refresh_token": refresh}
        return JSONResponse({**tokens, "token_type": "Bearer", "expires_in": 3600})

    def _refusal(self, request, body):
        grant = self.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        resource = "mcp" if request.url.path == "/mcp" else "sse"
        challenge = (
            f'Bearer resource_metadata="{self.origin}/.well-known/oauth-protected-resource/{resource}"'
        )
        if grant is None:
            return Response(None, 401, {"WWW-Authenticate": f'{challenge}, scope="read"'})
        if b'"name":"erase"' in body and "write" not in grant["scope"]:
            more = 'error="insufficient_scope", scope="write"'
            return Response(None, 403, {"WWW-Authenticate": f"{challenge}, {more}"})
        return None


@contextmanager
def serving_crm():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        crm = Crm(f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(uvicorn.Config(crm, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield crm
        finally:
            server.should_exit = True
            thread.join()
