"""One connection to a server, from its start to its end.

The SDK's client must be closed by the task that opened it. So a task of its own holds it open, and any
other may use it or ask for it to be closed.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from turnbuckle._version import __version__
from turnbuckle.capabilities._mcp.servers import Server
from turnbuckle.capabilities._mcp.transports import Transport
from turnbuckle.exceptions import MCPConnectionError, OutcomeUnknown, ToolFailed

MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_CLOSING_TIMEOUT = 10

# The SDK also reports a dropped stream, an unreadable reply and a gateway's failure with these.
_INCONCLUSIVE = frozenset(
    {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT}
    | {types.PARSE_ERROR, types.INVALID_REQUEST, types.INTERNAL_ERROR}
)

Elicit = Callable[[str, dict[str, Any]], Mapping[str, Any] | None]


class Connection:
    _client: Client

    def __init__(self, server: Server, startup_timeout: float, elicit: Elicit | None) -> None:
        self.instructions: str | None = None
        self._server = server.resolved()
        self._timeout = startup_timeout
        self._elicit = elicit
        self._transport = Transport(self._server)
        self._tools: list[types.Tool] = []
        self._fresh_until = -inf
        self._listing = asyncio.Lock()
        self._settled = asyncio.Event()
        self._failure: str | None = None
        self._owner = asyncio.create_task(self._own())

    @property
    def is_over(self) -> bool:
        return self._transport.closed.is_set()

    async def _own(self) -> None:
        try:
            async with asyncio.timeout(self._timeout) as starting:
                client = Client(
                    self._transport.open(),
                    client_info=types.Implementation(name="turnbuckle", version=__version__),
                    message_handler=self._on_message,
                    elicitation_callback=self._on_elicitation if self._elicit else None,
                    validate_tool_results=False,  # by then the tool has run, and its result is all there is
                    cache=None,
                )
                async with client as self._client:
                    starting.reschedule(None)
                    self.instructions = client.instructions
                    self._settled.set()
                    await self._transport.closed.wait()
        except Exception as error:
            self._failure = self._explain(error)
        finally:
            self._transport.closed.set()
            self._settled.set()

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            error = TimeoutError(f"It gave no answer within {self._timeout:g} s. Raise startup_timeout=")
        return self._transport.explain(error)

    async def ready(self) -> None:
        await self._settled.wait()
        if self._failure:
            raise MCPConnectionError(
                f"Cannot connect to the MCP server {self._server.name!r}. {self._failure}"
            )

    async def close(self) -> None:
        self._transport.closed.set()
        if self._settled.is_set():
            await asyncio.wait([self._owner], timeout=_CLOSING_TIMEOUT)
        self._owner.cancel()
        await asyncio.wait([self._owner])

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._fresh_until = -inf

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

    async def tools(self) -> list[types.Tool]:
        """The same list for as long as the server's is unchanged."""
        async with self._listing:
            if time.monotonic() >= self._fresh_until and self._client.server_capabilities.tools:
                try:
                    async with asyncio.timeout(self._timeout):
                        tools = await self._list()
                except Exception as error:
                    self._transport.closed.set()
                    raise MCPConnectionError(
                        f"The MCP server {self._server.name!r} did not list its tools. {self._explain(error)}"
                    ) from None
                self._tools = self._tools if tools == self._tools else tools
            return self._tools

    async def _list(self) -> list[types.Tool]:
        self._fresh_until = inf  # first, so that a notice of change during the listing is not lost
        tools: list[types.Tool] = []
        cursor = None
        try:
            for _ in range(_MAX_PAGES):
                page = await self._client.list_tools(cursor=cursor)
                tools += page.tools
                if (
                    "ttl_ms" in page.model_fields_set
                ):  # newer servers say how long, and send no notice unasked
                    self._fresh_until = min(self._fresh_until, time.monotonic() + (page.ttl_ms or 0) / 1000)
                if len(tools) > MAX_TOOLS:
                    break
                if not (cursor := page.next_cursor):
                    return tools
            raise ValueError(f"It has more than {MAX_TOOLS:,} tools or {_MAX_PAGES:,} pages of them")
        except BaseException:
            self._fresh_until = -inf
            raise

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Send the call, once. Raises `ToolFailed` only if the server itself refused it."""
        try:
            return await self._client.call_tool(name, arguments)
        except SessionNotFoundError:
            self._transport.closed.set()
            raise ToolFailed("The server had ended our session, and did not run the call.") from None
        except Exception as error:
            if isinstance(error, MCPError) and error.code not in _INCONCLUSIVE:
                raise ToolFailed(
                    self._server.scrubbed(f"The server refused the call: {error!s:.2000}")
                ) from None
            if isinstance(error, ConnectionClosedError):
                self._transport.closed.set()
            reason = f"The MCP server {self._server.name!r} gave no result. {self._explain(error)}"
            raise OutcomeUnknown(reason) from None
        finally:
            if not self.is_over and (tools := self._client.server_capabilities.tools) and tools.list_changed:
                self._fresh_until = -inf  # the notice of a change that this call made may still be on its way
