"""`WebSearch`: searching the web, by the provider or through a search service."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Literal

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._web._base import (
    Domains,
    WebCapability,
    check_extra,
    check_positive,
    check_unlimited,
    check_uses,
    domain_scope,
    native_tool,
)
from turnbuckle.capabilities._web._services import MAX_SNIPPET, SERVICES, Hit, Query
from turnbuckle.exceptions import ModelRetry, ToolFailed, UserError
from turnbuckle.native_tools import WebSearchTool
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.run_context import RunContext

_MAX_RESULTS = 20
_MAX_QUERY = 2000
_MAX_TITLE = 200
_MAX_URL = 2048


class WebSearch(WebCapability):
    """Lets the model search the web. For models that cannot, `local` names a service or your own tool.

    A service adds the tool `duckduckgo_search`, `tavily_search` or `exa_search`. True means DuckDuckGo.
    """

    description = "Search the web."

    def __init__(
        self,
        *,
        native: bool | WebSearchTool | Callable[..., Any] = True,
        local: Literal["duckduckgo", "tavily", "exa"]
        | bool
        | Callable[..., Any]
        | AbstractToolset[Any]
        | None = None,
        search_context_size: Literal["low", "medium", "high"] | None = None,
        user_location: Mapping[str, str] | None = None,
        allowed_domains: Domains = None,
        blocked_domains: Domains = None,
        max_uses: int | None = None,
        max_results: int = 5,
        api_key: str | None = None,
        api_base: str | None = None,
        timeout: float = 30,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        limits = {
            "allowed_domains": allowed_domains,
            "blocked_domains": blocked_domains,
            "max_uses": max_uses,
        }
        source = native_tool(
            native,
            WebSearchTool,
            search_context_size=search_context_size,
            user_location=user_location,
            **limits,
        )
        check_positive("timeout", timeout)
        if type(max_results) is not int or not 0 < max_results <= _MAX_RESULTS:
            raise UserError(f"max_results is a whole number from 1 to {_MAX_RESULTS}, not {max_results!r}.")
        if (api_key or api_base) and local not in ("tavily", "exa"):
            raise UserError("api_key and api_base are for local='tavily' and local='exa'.")
        local = "duckduckgo" if local is True else local
        if isinstance(local, str):
            if local not in SERVICES:
                raise UserError(f"Unknown search service {local!r}. {did_you_mean(local, SERVICES)}")
            if local == "duckduckgo":
                check_extra("WebSearch(local='duckduckgo')", "ddgs")
            address, self._service = SERVICES[local]
            address = api_base or address
            lists = tuple(allowed_domains or ()), tuple(blocked_domains or ())
            self._terms = Query("", max_results, *lists, address, api_key, timeout)
            self._domains, self._max_uses = domain_scope(*lists), max_uses
            local = Tool(self._search, name=f"{local}_search", target=lambda _: address, idempotent=True)
        else:
            check_unlimited(local, **limits)
        super().__init__(
            native=source, local=local, id=id, description=description, defer_loading=defer_loading
        )

    async def _search(self, ctx: RunContext[Any], query: str) -> list[dict[str, str]] | str:
        """Search the web. Gives each result's title, address and a snippet.

        Args:
            query: What to search for.
        """
        if not 0 < len(query.strip()) <= _MAX_QUERY:
            raise ModelRetry(f"Give a query of 1 to {_MAX_QUERY} characters.")
        check_uses(ctx, self._max_uses)
        try:
            async with asyncio.timeout(self._terms.timeout):
                hits = await self._service(self._terms._replace(text=query.strip()))
        except TimeoutError:
            raise ToolFailed(f"The search took longer than {self._terms.timeout:g} s.") from None
        kept = [hit for hit in hits if len(hit.url) <= _MAX_URL and self._domains.admits(hit.url)]
        return [_shown(hit) for hit in kept[: self._terms.max_results]] or "There are no results."


def _shown(hit: Hit) -> dict[str, str]:
    snippet = hit.content or " ".join(hit.highlights or ())
    return {"title": (hit.title or "")[:_MAX_TITLE], "url": hit.url, "snippet": snippet[:MAX_SNIPPET]}
