"""The tools of the upstream servers, behind the gate."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from mcp import MCPError, types
from mcp.shared.dispatcher import ProgressFnT

from turnbuckle._text import to_json
from turnbuckle.adapters._calls import admit_when_answered
from turnbuckle.adapters._words import in_words
from turnbuckle.capabilities._mcp.endpoint import Server
from turnbuckle.capabilities._mcp.link import CallRefused, Connector, Link
from turnbuckle.capabilities._mcp.translate import prefixes, tool_name
from turnbuckle.exceptions import OutcomeUnknown, ToolFailed, TurnbuckleError
from turnbuckle.gate import Admitted, ForeignTool, Reported
from turnbuckle.gate._guard import GuardedSession
from turnbuckle.gate._wire import ToolError

STARTUP_SECONDS = 60

log = logging.getLogger("turnbuckle.gateway")


class _Offered(NamedTuple):
    link: Link
    tool: types.Tool


class GatedTools:
    """Lists the upstream servers' tools, and passes each call through the gate.

    The connections stay open while this is entered. Only `call` sends a call upstream.
    """

    def __init__(self, servers: Sequence[Server], session: GuardedSession, wait: float) -> None:
        options: dict[str, Any] = {"startup_timeout": STARTUP_SECONDS, "elicit": None, "login_store": None}
        self._links = [Link(Connector(server=each, whole_tools=True, **options), None) for each in servers]
        self._session = session
        self._wait = wait
        self._offered: dict[str, _Offered] = {}

    async def __aenter__(self) -> Self:
        for link in self._links:
            link.hold()
        try:
            await self.list()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(link.release() for link in self._links))

    async def instructions(self) -> str | None:
        return "\n\n".join(filter(None, [await link.instructions() for link in self._links])) or None

    async def list(self) -> Sequence[types.Tool]:
        """List the tools. With several servers, each tool's name is prefixed with its server's."""
        listings = await asyncio.gather(*(link.tools() for link in self._links))
        starts = prefixes([link.server.name for link in self._links])
        self._offered = {
            tool_name(start, tool.name, starts) if len(starts) > 1 else tool.name: _Offered(link, tool)
            for link, start, listing in zip(self._links, starts, listings, strict=True)
            for tool in (listing.tools if listing else ())
            if link.server.offers(tool.name)
        }
        return [each.tool.model_copy(update={"name": name}) for name, each in self._offered.items()]

    async def call(self, name: str, args: dict[str, Any], on_progress: ProgressFnT) -> types.CallToolResult:
        """Make a call. If cancelled, a waiting call does not run, and a running one is left in doubt."""
        if name not in self._offered:
            await self.list()
        if name not in self._offered:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool named {name!r:.200}.")
        link, tool = self._offered[name]
        foreign = ForeignTool.of_mcp(link.server.name, tool.name)
        try:
            admission = await admit_when_answered(self._session, foreign, args, wait=self._wait)
        except TurnbuckleError as error:
            return _text(f"This call did not run. {error}")
        if not isinstance(admission, Admitted):
            succeeded = isinstance(admission, Reported) and not admission.failed
            return _text(in_words(self._session.id, admission), is_error=not succeeded)
        try:
            result = await link.call(tool.name, admission.args, on_progress)
        except BaseException as error:
            await self._report(admission, error)
            if isinstance(error, CallRefused):
                data = _if_not_secret(error.error.data, link.server.resolved())
                raise MCPError(error.error.code, error.error.message, data) from None
            if isinstance(error, ToolFailed):
                return _text(error.message)
            if isinstance(error, OutcomeUnknown):
                return _text(f"{error.reason} The call may have taken effect, so repeating it will ask.")
            raise
        if not result.is_error:
            await self._report(admission, None)
            return result
        # The MCP SDKs turn any exception into such a result, so it does not say that nothing happened.
        await self._report(admission, ToolError("Its server said that it failed."))
        return _without_secrets(result, link.server.resolved())

    async def _report(self, admitted: Admitted, error: BaseException | None) -> None:
        """Report the outcome. If that fails, the attempt ends in doubt, but the client gets its result."""
        try:
            await self._session.report(admitted.id, error)
        except TurnbuckleError as problem:
            log.warning("The outcome of %s was not recorded. %s", admitted.intent.tool_name, problem)


def _text(text: str, *, is_error: bool = True) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


def _without_secrets(result: types.CallToolResult, server: Server) -> types.CallToolResult:
    """Remove credentials from an error result, which may quote the request that failed."""
    for block in result.content:
        if isinstance(block, types.TextContent):
            block.text = server.scrubbed(block.text)
    result.structured_content = _if_not_secret(result.structured_content, server)
    return result


def _if_not_secret(value: Any, server: Server) -> Any:
    text = to_json(value).decode()
    return value if server.scrubbed(text) == text else None
