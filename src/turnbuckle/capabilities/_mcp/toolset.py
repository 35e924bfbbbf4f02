"""Offers the tools of one or more MCP servers as a toolset.

Each tenant has its own connections, so that no two share a login or a server's session. A turn keeps its
tenant's connections open. While the toolset is entered, it also keeps open those of the most recent tenants.
"""

from __future__ import annotations

import asyncio
import operator
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._bounded import clip
from turnbuckle.capabilities._mcp.endpoint import Server
from turnbuckle.capabilities._mcp.link import Connector, Link
from turnbuckle.capabilities._mcp.translate import tool_name, tool_result
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.gate._failures import ErrorResult, FailedInDoubt
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.run_context import RunContext

if TYPE_CHECKING:
    from mcp import types

    from turnbuckle.capabilities._mcp.connection import Listing

MAX_DESCRIPTION = 10_000
KEPT_TENANTS = 32


class TenantLinks:
    """One tenant's links to the servers, each with its tools' prefix. Entering this holds them."""

    def __init__(self, connectors: dict[Connector, str | None], tenant: str | None) -> None:
        self.prefixes = {Link(connector, tenant): prefix for connector, prefix in connectors.items()}
        self.made: tuple[Sequence[Listing | None], Sequence[Tool]] = (), ()
        """The listings, and the tools that were made from them."""

    def hold(self) -> None:
        for link in self.prefixes:
            link.hold()

    async def __aenter__(self) -> None:
        self.hold()

    async def __aexit__(self, *exc_info: object) -> None:
        await _release([self])


@dataclass(eq=False, kw_only=True)
class ServerTools(AbstractToolset[Any]):
    connectors: dict[Connector, str | None]
    """Each server's connector, with the prefix for its tools."""
    allowed: Sequence[str] | None
    blocked: Sequence[str]
    safe_to_repeat: Sequence[str] | bool
    timeout: float
    max_output: int
    is_local: Callable[[RunContext[Any]], bool]
    _granted_effects = ("mcp.call",)

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._entered = 0
        self._no_tenant = TenantLinks(self.connectors, None)
        self._in_use: WeakValueDictionary[str, TenantLinks] = WeakValueDictionary()
        self._kept: dict[str, TenantLinks] = {}
        """Recent tenants' links, least recently used first. They are held until the toolset's last exit."""

    async def __aenter__(self) -> Self:
        with self._lock:
            self._entered += 1
        self._no_tenant.hold()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with self._lock:
            self._entered -= 1
            dropped = self._keep_at_most(KEPT_TENANTS if self._entered else 0)
        await _release([self._no_tenant, *dropped])

    async def links_for(self, ctx: RunContext[Any]) -> TenantLinks:
        """The links of the turn's tenant, held for the rest of its run."""
        if ctx.principal is None or (tenant := ctx.principal.tenant) is None:
            return self._no_tenant
        with self._lock:
            if (links := self._in_use.get(tenant)) is None:
                links = self._in_use[tenant] = TenantLinks(self.connectors, tenant)
            if not self._kept.pop(tenant, None):
                links.hold()
            self._kept[tenant] = links
            dropped = self._keep_at_most(KEPT_TENANTS)
        await ctx.turn.enter(links)
        await _release(dropped)
        return links

    def _keep_at_most(self, count: int) -> list[TenantLinks]:
        """Evict the oldest tenants beyond `count`, and return their links for the caller to release."""
        return [self._kept.pop(tenant) for tenant in list(self._kept)[: max(0, len(self._kept) - count)]]

    async def get_tools(self, ctx: RunContext[Any]) -> Sequence[Tool]:
        return await self.list_tools(await self.links_for(ctx)) if self.is_local(ctx) else ()

    async def list_tools(self, links: TenantLinks | None = None) -> Sequence[Tool]:
        links = links or self._no_tenant
        asking = [asyncio.ensure_future(link.tools()) for link in links.prefixes]
        try:
            listings = await asyncio.gather(*asking)
        finally:
            for task in asking:
                task.cancel()
        before, tools = links.made
        if not (before and all(map(operator.is_, before, listings))):
            tools = tools if before == listings else tuple(self._convert(links, listings))
            links.made = listings, tools
        return tools

    def _convert(self, links: TenantLinks, listings: Sequence[Listing | None]) -> Iterator[Tool]:
        # Check only if all servers answered, since a filter may name a missing server's tool.
        if all(listings):
            offered = {tool.name for each in listings if each for tool in each.tools}
            _check_filters("MCP", self, offered)
            if not isinstance(self.safe_to_repeat, bool):
                _check_names("MCP's safe_to_repeat has", self.safe_to_repeat, offered)
        all_prefixes = [prefix for prefix in links.prefixes.values() if prefix]
        names = set()
        for (link, prefix), listing in zip(links.prefixes.items(), listings, strict=True):
            if listing is None:
                continue
            problems = dict(listing.invalid)
            offered = {*problems, *(tool.name for tool in listing.tools)}
            _check_filters(f"The entry {link.server.name!r} in {link.server.file}", link.server, offered)
            for tool in listing.tools:
                if not self._is_wanted(link, tool.name):
                    continue
                try:
                    if (name := tool_name(prefix, tool.name, all_prefixes)) in names:
                        raise UserError("Another tool has its name.")
                    names.add(name)
                    yield self._tool(link, tool, name)
                except UserError as error:  # skip an invalid tool, and keep the others
                    problems[tool.name] = str(error)
            for name, problem in problems.items():
                if self._is_wanted(link, name):
                    _warn(f"The MCP tool {name!r:.80} of {link.server.name!r} is left out. {problem}")

    def _is_wanted(self, link: Link, name: str) -> bool:
        return _passes(name, self) and link.server.offers(name)

    def _tool(self, link: Link, listed: types.Tool, name: str) -> Tool:
        async def call(**arguments: Any) -> Any:
            try:
                return tool_result(await link.call(listed.name, arguments), self.max_output, link.server)
            except FailedInDoubt as failure:
                raise ErrorResult(failure.message, target) from None

        server = link.server.name
        target = f"{server.replace('%', '%25').replace('/', '%2F')}/{listed.name}"
        safe = self.safe_to_repeat
        is_safe = safe if isinstance(safe, bool) else listed.name in safe
        tool = Tool.from_schema(
            call,
            name,
            clip(listed.description or listed.title or listed.name, MAX_DESCRIPTION),
            listed.input_schema,
            effects="mcp.call",
            target=lambda _: target,
            untrusted=True,
            idempotent=is_safe,
            timeout=self.timeout,
            metadata={"mcp_server": server, "mcp_tool": listed.name},
        )
        # A server's hints are unverified, so only `destructiveHint`, which removes the grant, is believed.
        is_destructive = listed.annotations and listed.annotations.destructive_hint
        return tool.replace(brings_grant=not is_destructive, safe_to_repeat=is_safe)


async def _release(tenants: Sequence[TenantLinks]) -> None:
    await asyncio.shield(asyncio.gather(*(link.release() for each in tenants for link in each.prefixes)))


def _check_filters(owner: str, filters: ServerTools | Server, offered: set[str]) -> None:
    _check_names(f"{owner} filters on", [*(filters.allowed or ()), *filters.blocked], offered)


def _check_names(subject: str, names: Sequence[str], offered: set[str]) -> None:
    for name in sorted(set(names) - offered):
        _warn(f"{subject} the tool {name!r}, which is not on offer. {did_you_mean(name, offered)}")


def _passes(name: str, filters: ServerTools) -> bool:
    return name not in filters.blocked and (filters.allowed is None or name in filters.allowed)


def _warn(message: str) -> None:
    warnings.warn(message, TurnbuckleWarning, stacklevel=2)
