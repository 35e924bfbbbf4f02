"""Manages one connection to a server, from opening to closing.

The SDK's client must be closed by the task that opened it. So a dedicated task holds it open, and any other
task may use it or ask for it to be closed.
"""

from __future__ import annotations

import asyncio
import copy
import time
from math import inf
from typing import Any, NamedTuple

from mcp import Client, MCPError, types
from mcp.client import MCPMessage, SendNext
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from turnbuckle._version import __version__
from turnbuckle.capabilities._mcp.link import CallFailed, CallNotDelivered, CallRefused, Elicit
from turnbuckle.capabilities._mcp.transports import Transport
from turnbuckle.exceptions import MCPConnectionError, MCPLoginRequiredError, OutcomeUnknown, ToolFailed

MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_CLOSING_TIMEOUT = 10

# These codes do not prove that the server refused a call. The SDK also uses them for a dropped stream, an
# unreadable reply and a gateway's failure.
_INCONCLUSIVE = frozenset(
    {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT}
    | {types.PARSE_ERROR, types.INVALID_REQUEST, types.INTERNAL_ERROR}
)
_PROTOCOL_CODES = range(-32768, -31999)
"""The error codes that JSON-RPC reserves."""
_UNUSED_FIELDS = ("outputSchema", "icons")
"""We never read these fields, so they are dropped in case a mistake in one invalidates its tool."""


class Listing(NamedTuple):
    tools: list[types.Tool]
    invalid: dict[str, str]
    """What is wrong with each tool that breaks the protocol, by its name."""


class Connection:
    """One connection, used on one event loop. It never reconnects: `Link` replaces it when it ends.

    The tool list is cached until the server reports a change or the list's time to live passes.
    """

    _client: Client

    def __init__(
        self,
        transport: Transport,
        startup_timeout: float,
        elicit: Elicit | None,
        *,
        whole_tools: bool = False,
    ) -> None:
        self.instructions: str | None = None
        self.transport = transport
        self._server = transport.server
        self._timeout = startup_timeout
        self._elicit = elicit
        self._dropped_fields = () if whole_tools else _UNUSED_FIELDS
        self._listed = Listing([], {})
        self._invalid: dict[str, str] = {}
        self._fresh_until = -inf
        self._listing = asyncio.Lock()
        self._settled = asyncio.Event()
        self._failure: MCPConnectionError | None = None
        self._owner = asyncio.create_task(self._own())

    @property
    def is_over(self) -> bool:
        return self.transport.closed.is_set()

    async def _own(self) -> None:
        try:
            async with asyncio.timeout(self._timeout) as starting:
                client = Client(
                    self.transport.open(),
                    client_info=types.Implementation(name="turnbuckle", version=__version__),
                    message_handler=self._on_message,
                    elicitation_callback=self._on_elicitation if self._elicit else None,
                    # The tool has already run by then, so an invalid result is better than none.
                    validate_tool_results=False,
                    cache=None,
                    middleware=[self._on_request],
                )
                async with client as self._client:
                    starting.reschedule(None)
                    self.instructions = client.instructions
                    self._settled.set()
                    await self.transport.closed.wait()
        except Exception as error:
            self._failure = self._error(f"Cannot connect to the MCP server {self._server.name!r}.", error)
        finally:
            self.transport.closed.set()
            self._settled.set()

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            error = TimeoutError(f"It gave no answer within {self._timeout:g} s. Raise startup_timeout=")
        return self.transport.explain(error)

    def _error(self, summary: str, cause: Exception) -> MCPConnectionError:
        kind = MCPLoginRequiredError if self.transport.needs_login(cause) else MCPConnectionError
        return kind(f"{summary} {self._explain(cause)}")

    async def ready(self) -> None:
        await self._settled.wait()
        if self._failure:
            # Copy it, since each waiting turn adds its own traceback and notes.
            raise copy.copy(self._failure)

    async def aclose(self) -> None:
        self.transport.closed.set()
        if self._settled.is_set():
            await asyncio.wait([self._owner], timeout=_CLOSING_TIMEOUT)
        self._owner.cancel()
        await asyncio.wait([self._owner])

    async def _on_request(self, request: MCPMessage, send: SendNext) -> dict[str, Any]:
        """Clean each result before the SDK reads it."""
        result = self.transport.without_tokens(await send(request))
        if request.method == "tools/list" and isinstance(result.get("tools"), list):
            return self._without_invalid_tools(result)
        return result

    def _without_invalid_tools(self, page: dict[str, Any]) -> dict[str, Any]:
        """Drop the invalid tools from a page, since the SDK would refuse the whole page because of one."""
        valid, version = [], self._client.protocol_version
        validate_server_result("tools/list", version, {**page, "tools": []})
        for given in page["tools"]:
            fields = given.items() if isinstance(given, dict) else ()
            tool = {key: value for key, value in fields if key not in self._dropped_fields}
            try:
                validate_server_result("tools/list", version, {**page, "tools": [tool]})
                types.Tool.model_validate(tool)
            except ValidationError as error:
                first = error.errors()[0]
                where = ".".join(map(str, first["loc"])).rpartition("tools.0.")[2]
                self._invalid[str(tool.get("name"))] = f"Its {where:.80} is not valid: {first['msg']}."
            else:
                valid.append(tool)
        return {**page, "tools": valid}

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._fresh_until = -inf
        elif isinstance(message, ValidationError):
            self.transport.on_unreadable_event(message)

    async def _on_elicitation(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        if self._elicit is None or not isinstance(params, types.ElicitRequestFormParams):
            return types.ElicitResult(action="decline")
        schema = params.requested_schema
        answer = await asyncio.to_thread(self._elicit, params.message, schema)
        if answer is None:
            return types.ElicitResult(action="decline")
        fields = schema.get("properties", {}).items()
        defaults = {name: field["default"] for name, field in fields if "default" in field}
        return types.ElicitResult(action="accept", content={**defaults, **answer})

    async def tools(self) -> Listing:
        """Return the server's tools. The same object is returned for as long as they are unchanged."""
        async with self._listing:
            if time.monotonic() >= self._fresh_until and self._client.server_capabilities.tools:
                try:
                    async with asyncio.timeout(self._timeout):
                        listed = await self._list()
                except Exception as error:
                    self.transport.closed.set()
                    summary = f"The MCP server {self._server.name!r} did not list its tools."
                    raise self._error(summary, error) from None
                self._listed = self._listed if listed == self._listed else listed
            return self._listed

    async def _list(self) -> Listing:
        # Set this first, so that a change notification during the listing is not lost.
        self._fresh_until = inf
        tools: list[types.Tool] = []
        cursor, self._invalid = None, {}
        try:
            for _ in range(_MAX_PAGES):
                page = await self._client.list_tools(cursor=cursor)
                tools += page.tools
                # Newer servers give a list a time to live, and send change notifications only on request.
                if "ttl_ms" in page.model_fields_set:
                    self._fresh_until = min(self._fresh_until, time.monotonic() + (page.ttl_ms or 0) / 1000)
                if len(tools) + len(self._invalid) > MAX_TOOLS:
                    break
                if not (cursor := page.next_cursor):
                    return Listing(tools, self._invalid)
            raise ValueError(f"It has more than {MAX_TOOLS:,} tools or {_MAX_PAGES:,} pages of them")
        except BaseException:
            self._fresh_until = -inf
            raise

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT | None = None
    ) -> types.CallToolResult:
        """Send the call. Raises `ToolFailed` only if it was not sent, or the server answered with an error.

        The SDK sends it a second time only with a new token, after the server has refused the old one.
        """
        written = self.transport.calls_written
        try:
            return await self._client.call_tool(name, arguments, progress_callback=on_progress)
        except OAuthError as error:
            raise ToolFailed(f"The server did not run the call. {self._explain(error)}") from None
        except SessionNotFoundError:
            self.transport.closed.set()
            raise CallNotDelivered("The server had ended our session, and did not run the call.") from None
        except Exception as error:
            if self.transport.never_sent(error, written):
                self.transport.closed.set()
                raise CallNotDelivered(f"The call was not sent. {self._explain(error)}") from None
            if isinstance(error, MCPError) and error.code not in _INCONCLUSIVE:
                said = self.transport.scrubbed(str(error))
                kind = CallRefused if error.code in _PROTOCOL_CODES else CallFailed
                raise kind(error.error.model_copy(update={"message": said})) from None
            if isinstance(error, ConnectionClosedError):
                self.transport.closed.set()
            reason = f"The MCP server {self._server.name!r} gave no result. {self._explain(error)}"
            raise OutcomeUnknown(reason) from None
        finally:
            if not self.is_over and (tools := self._client.server_capabilities.tools) and tools.list_changed:
                # The call may have changed the tools, and that notification may not have arrived yet.
                self._fresh_until = -inf
