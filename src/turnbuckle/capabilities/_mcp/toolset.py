"""The tools of one or more MCP servers, as a toolset."""

from __future__ import annotations

import asyncio
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._bounded import clip
from turnbuckle.capabilities._mcp.link import Link
from turnbuckle.capabilities._mcp.servers import Server
from turnbuckle.capabilities._mcp.translate import tool_name, tool_result
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.run_context import RunContext

if TYPE_CHECKING:
    from mcp import types

MAX_DESCRIPTION = 10_000


@dataclass(eq=False, kw_only=True)
class ServerTools(AbstractToolset[Any]):
    prefixes: dict[Link, str | None]
    allowed: Sequence[str] | None
    blocked: Sequence[str]
    timeout: float
    max_output: int
    is_local: Callable[[RunContext[Any]], bool]
    _made: tuple[Sequence[list[types.Tool]], Sequence[Tool]] = field(default=((), ()), init=False)
    """The listings, and the tools that were made from them."""
    _granted_effects = ("mcp.call",)

    async def __aenter__(self) -> Self:
        for link in self.prefixes:
            link.hold()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.shield(asyncio.gather(*(link.release() for link in self.prefixes)))

    async def get_tools(self, ctx: RunContext[Any]) -> Sequence[Tool]:
        return await self.list_tools() if self.is_local(ctx) else ()

    async def list_tools(self) -> Sequence[Tool]:
        asking = [asyncio.ensure_future(link.tools()) for link in self.prefixes]
        try:
            listings = await asyncio.gather(*asking)
        finally:
            for task in asking:
                task.cancel()
        before, tools = self._made
        if not (before and all(map(operator.is_, before, listings))):
            tools = tools if before == listings else tuple(self._convert(listings))
            self._made = listings, tools
        return tools

    def _convert(self, listings: Sequence[list[types.Tool]]) -> Iterator[Tool]:
        offered = {tool.name for listing in listings for tool in listing}
        for name in sorted({*(self.allowed or ()), *self.blocked} - offered):
            _warn(f"MCP filters on the tool {name!r}, which is not on offer. {did_you_mean(name, offered)}")
        all_prefixes = [prefix for prefix in self.prefixes.values() if prefix]
        names = set()
        for (link, prefix), listing in zip(self.prefixes.items(), listings, strict=True):
            for tool in listing:
                if not (_passes(tool.name, self) and _passes(tool.name, link.server)):
                    continue
                try:
                    if (name := tool_name(prefix, tool.name, all_prefixes)) in names:
                        raise UserError("Another tool has its name.")
                    names.add(name)
                    yield self._tool(link, tool, name)
                except UserError as error:  # one bad tool must not cost the others
                    _warn(f"The MCP tool {tool.name!r:.80} of {link.server.name!r} is left out. {error}")

    def _tool(self, link: Link, listed: types.Tool, name: str) -> Tool:
        async def call(**arguments: Any) -> Any:
            return tool_result(await link.call(listed.name, arguments), self.max_output, link.server)

        server = link.server.name
        target = f"{server.replace('%', '%25').replace('/', '%2F')}/{listed.name}"
        tool = Tool.from_schema(
            call,
            name,
            clip(listed.description or listed.title or listed.name, MAX_DESCRIPTION),
            listed.input_schema,
            effects="mcp.call",
            target=lambda _: target,
            timeout=self.timeout,
            metadata={"mcp_server": server, "mcp_tool": listed.name},
        )
        # A hint is the server's own word, so the only one that counts is the one against itself.
        return tool.replace(brings_grant=not (listed.annotations and listed.annotations.destructive_hint))


def _passes(name: str, filters: ServerTools | Server) -> bool:
    return name not in filters.blocked and (filters.allowed is None or name in filters.allowed)


def _warn(message: str) -> None:
    warnings.warn(message, TurnbuckleWarning, stacklevel=2)
