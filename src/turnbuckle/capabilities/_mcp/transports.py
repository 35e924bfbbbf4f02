"""Wraps the SDK's transports to record why one failed, since the SDK says only "Connection closed".

On POSIX the stdio transport is our own. The SDK's hides the exit code, and leaves a wrapper script's children
running if the wrapper itself exits.
"""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from turnbuckle.capabilities._child import Child, child_process
from turnbuckle.capabilities._mcp.endpoint import SHORTEST_SECRET, Server
from turnbuckle.capabilities._mcp.logins import Logins, describe
from turnbuckle.policy._redact import REDACTED

MAX_MESSAGE_BYTES = 64 * 2**20
_KEPT_STDERR = 20_000
_SHOWN_STDERR = 2000
_EXIT_GRACE = 1.0
_KEPT_TOKENS = 20
_UNKNOWN_ID = "unknown"
_UNREADABLE = "Its reply breaks the protocol, or is nested too deeply"


class Transport:
    """The transport of one connection. The server's variables must already be resolved."""

    def __init__(self, server: Server, logins: Logins, tenant: str | None) -> None:
        self.server = server
        self.challenge: Challenge | None = None
        """The server's latest OAuth challenge."""
        self.closed = asyncio.Event()
        """Set when the connection is over, by either side."""
        self._auth = logins.auth(server, tenant)
        self._login_command = partial(logins.command, server, tenant)
        self._tokens: deque[str] = deque(maxlen=_KEPT_TOKENS)
        """The latest OAuth tokens that were sent, which are removed from whatever the server sends back."""
        self.calls_written: int | None = None
        """How many tool calls a program's pipe has accepted. None on any other transport."""
        self._stderr = b""
        self._trouble = ""

    def scrubbed(self, text: str) -> str:
        return self.server.scrubbed(text, *self._tokens)

    def without_tokens(self, result: dict[str, Any]) -> dict[str, Any]:
        if not self._tokens:
            return result
        text = masked = json.dumps(result)
        for token in self._tokens:
            masked = masked.replace(json.dumps(token)[1:-1], REDACTED)
        return result if masked == text else json.loads(masked)

    def never_sent(self, error: BaseException, written_before: int | None) -> bool:
        """Whether a failed call was certainly not sent. `written_before` is `calls_written` at its start."""
        if written_before is not None:
            return self.closed.is_set() and self.calls_written == written_before
        cause = error.__cause__
        if not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return False
        return cause.request.method == "POST"  # A GET resumes the reply to a call that was sent.

    def needs_login(self, error: BaseException) -> bool:
        """Whether the error calls for an OAuth login. A bare 401 does not, since it may mean an API key."""
        error = _first(error)
        if not isinstance(error, AuthorizationRequiredError):
            return False
        return bool(self._tokens or error.challenge is None or error.challenge.resource_metadata_url)

    def explain(self, error: BaseException) -> str:
        """Why the connection or a request failed, without secrets."""
        error = _first(error)
        if isinstance(error, AuthorizationRequiredError):
            return self._login_advice(error)
        if isinstance(error, OAuthError):
            return self.scrubbed(describe(error))[:_SHOWN_STDERR]
        if isinstance(error.__cause__, httpx2.RequestError):  # It says more, such as what TLS refused.
            error = error.__cause__
        cause = self._trouble or f"{str(error).rstrip('.') or type(error).__name__}."
        said = self.scrubbed(self._stderr.decode("utf-8", "replace")).strip()[-_SHOWN_STDERR:]
        return self.scrubbed(cause)[:_SHOWN_STDERR] + (f" Its last output:\n{said}" if said else "")

    def _login_advice(self, error: AuthorizationRequiredError) -> str:
        if error.challenge and error.challenge.insufficient_scope:
            scopes = self.without_tokens({"scopes": error.challenge.scopes})["scopes"]
            return f"It needs a login with more scopes. Run: {self._login_command(scopes):.{_SHOWN_STDERR}}"
        if self.needs_login(error):
            return f"It needs a login. Run: {self._login_command(())}"
        return (
            f"It answered HTTP 401. Check authorization_token or headers, or run: {self._login_command(())}"
        )

    def on_unreadable_event(self, error: ValidationError) -> None:
        """Close the connection on an unreadable reply. The SDK's SSE transport drops it, and would hang."""
        for detail in error.errors():
            event = detail["input"]
            if _failure_for(event if isinstance(event, str) else json.dumps(event)):
                self._trouble = f"{_UNREADABLE}."
                self.closed.set()

    def open(self) -> AbstractAsyncContextManager[Any]:
        server = self.server
        if server.url:
            by_address = "sse" if urlsplit(server.url).path.rstrip("/").endswith("/sse") else "http"
            if (server.transport or by_address) == "http":
                return self._http(server.url)
            return sse_client(
                server.url, httpx_client_factory=self._client, max_sse_event_size=MAX_MESSAGE_BYTES
            )
        if os.name == "posix":
            return self._stdio([server.command or "", *server.args])
        return stdio_client(
            StdioServerParameters(
                command=server.command or "", args=[*server.args], env={**server.env}, cwd=server.cwd
            )
        )

    def _client(
        self, headers: object = None, timeout: object = None, auth: object = None
    ) -> httpx2.AsyncClient:
        async def note_request(request: httpx2.Request) -> None:
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if self._auth and len(token) >= SHORTEST_SECRET and token not in self._tokens:
                self._tokens.append(token)

        async def note_response(response: httpx2.Response) -> None:
            self.challenge = Challenge.from_response(response, self.server.url or "") or self.challenge
            if response.request.method == "POST":
                status = response.status_code
                advice = " Check authorization_token or headers." if status in (401, 403) else ""
                advice = "" if self._tokens else advice
                self._trouble = f"It answered HTTP {status}.{advice}" if status >= 400 else ""

        return httpx2.AsyncClient(
            auth=self._auth,
            headers=dict(self.server.headers),
            timeout=httpx2.Timeout(30, read=None),  # each call has a timeout of its own
            event_hooks={"request": [note_request], "response": [note_response]},
        )

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        async with (
            self._client() as client,
            streamable_http_client(
                url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,  # so that each request learns why it failed
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _stdio(self, argv: list[str]) -> AsyncIterator[Any]:
        received, incoming = anyio.create_memory_object_stream[SessionMessage](inf)
        outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](inf)
        unfinished = bytearray()
        self.calls_written = 0

        def hang_up(trouble: str) -> None:
            self._trouble = self._trouble or trouble
            self.closed.set()
            received.close()

        def on_line(line: bytes) -> None:
            message: types.JSONRPCMessage | None
            try:
                message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
            except ValueError:
                message = _failure_for(line.decode("utf-8", "replace"))
            if message is None:  # some servers log to stdout
                on_output(2, line + b"\n")
            elif isinstance(message, types.JSONRPCError) and message.id == _UNKNOWN_ID:
                hang_up(f"{_UNREADABLE}.")
            else:
                with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    received.send_nowait(SessionMessage(message))

        def on_output(fd: int, data: bytes) -> None:
            if fd == 2:
                self._stderr = (self._stderr + data)[-_KEPT_STDERR:]
                return
            *ends, rest = data.split(b"\n")
            for end in ends:
                line = bytes(unfinished + end)
                unfinished.clear()
                on_line(line)
            unfinished.extend(rest)
            if len(unfinished) > MAX_MESSAGE_BYTES:
                unfinished.clear()
                hang_up(f"It sent a message of more than {MAX_MESSAGE_BYTES >> 20} MB.")

        async def send(child: Child) -> None:
            async for each in to_send:
                is_call = getattr(each.message, "method", None) == "tools/call"
                if is_call and self.closed.is_set():
                    continue
                if not child.stdin.is_closing():
                    text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                    child.stdin.write(f"{text}\n".encode())
                if child.stdin.is_closing():  # Writing to a pipe with no reader closes it.
                    if not await child.ends_within(_EXIT_GRACE):  # If it does end, `watch` says how.
                        hang_up("It stopped reading its input.")
                elif is_call:
                    self.calls_written = (self.calls_written or 0) + 1

        async def watch(child: Child) -> None:
            await child.exited.wait()
            with anyio.move_on_after(_EXIT_GRACE):
                await child.drained.wait()
            hang_up(f"It ended with {child.ending}.")

        env, pipe = {**get_default_environment(), **self.server.env}, subprocess.PIPE
        with received, incoming, outgoing, to_send:
            async with child_process(
                argv, on_output, env=env, cwd=self.server.cwd, stdin=pipe, stderr=pipe
            ) as child:
                tasks = [asyncio.create_task(send(child)), asyncio.create_task(watch(child))]
                try:
                    yield incoming, outgoing
                finally:
                    for task in tasks:
                        task.cancel()
                    child.stdin.close()
                    await child.ends_within(_EXIT_GRACE)


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _failure_for(text: str) -> types.JSONRPCError | None:
    """Return an error in place of a reply that the SDK cannot parse, or None if `text` is not a reply."""
    try:
        reply = json.loads(text)
    except RecursionError:
        reply = {"id": _UNKNOWN_ID, "jsonrpc": "2.0"}
    except ValueError:
        return None
    if not isinstance(reply, dict) or "method" in reply or not reply.keys() & {"jsonrpc", "result"}:
        return None
    if type(reply.get("id")) not in (int, str):
        return None
    error = types.ErrorData(code=types.PARSE_ERROR, message=_UNREADABLE)
    return types.JSONRPCError(jsonrpc="2.0", id=reply["id"], error=error)
