"""`WebFetch`: reading a page, by the provider or from this process."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from turnbuckle.capabilities._web._addresses import allowed_networks
from turnbuckle.capabilities._web._base import (
    Domains,
    WebCapability,
    check_extra,
    check_positive,
    check_unlimited,
    check_uses,
    clipped,
    domain_scope,
    native_tool,
)
from turnbuckle.capabilities._web._readable import readable
from turnbuckle.exceptions import ToolFailed
from turnbuckle.messages import ToolReturnPart
from turnbuckle.native_tools import WebFetchTool
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.run_context import RunContext

if TYPE_CHECKING:
    from yarl import URL

_MAX_REDIRECTS = 10
_MAX_URL = 8192
_DEFAULT_TOKENS = 12_500
_CHARACTERS_PER_TOKEN = 4

_redirects: ContextVar[int] = ContextVar("redirects", default=0)
"""How many redirects were followed on the way to this call."""


class WebFetch(WebCapability):
    """Lets the model read web pages. `local=True` adds the tool `web_fetch` for models that cannot.

    That tool connects only to public addresses, and to those in `allow_private`: True, or a list of
    networks. A redirect to another origin is a call of its own, so the policy decides on it too.
    """

    description = "Read a web page."

    def __init__(
        self,
        *,
        native: bool | WebFetchTool | Callable[..., Any] = True,
        local: bool | Callable[..., Any] | AbstractToolset[Any] | None = None,
        allowed_domains: Domains = None,
        blocked_domains: Domains = None,
        max_uses: int | None = None,
        enable_citations: bool = False,
        max_content_tokens: int | None = None,
        allow_private: bool | Sequence[str] = False,
        max_bytes: int = 5 * 2**20,
        timeout: float = 30,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        limits = {
            "allowed_domains": allowed_domains,
            "blocked_domains": blocked_domains,
            "max_uses": max_uses,
            "max_content_tokens": max_content_tokens,
        }
        source = native_tool(native, WebFetchTool, enable_citations=enable_citations, **limits)
        check_positive("max_bytes", max_bytes)
        check_positive("timeout", timeout)
        self._networks = allowed_networks(allow_private)
        self._max_bytes, self._timeout, self._max_uses = int(max_bytes), timeout, max_uses
        self._max_characters = (max_content_tokens or _DEFAULT_TOKENS) * _CHARACTERS_PER_TOKEN
        if local is True:
            check_extra("WebFetch(local=True)", "trafilatura")
            self._domains = domain_scope(allowed_domains, blocked_domains)
            local = Tool(self._fetch, name="web_fetch", target=self._target, idempotent=True)
        else:
            check_unlimited(local, **limits)
        super().__init__(
            native=source, local=local, id=id, description=description, defer_loading=defer_loading
        )

    def _target(self, args: dict[str, Any]) -> str:
        return str(self._checked(args["url"]))

    def _checked(self, address: str) -> URL:
        """Validate and normalise the URL, so that the policy decides on exactly what will be sent."""
        from yarl import URL

        address = address.strip()
        try:
            url = URL(address if re.match(r"[\w+.-]+://", address) else f"https://{address}").with_fragment(
                None
            )
            valid = url.scheme in ("http", "https") and url.host and url.port and len(address) <= _MAX_URL
        except ValueError:
            valid = False
        if not valid or url.user or url.password:
            raise ToolFailed("Give an http or https URL, with no user name or password in it.")
        if not self._domains.admits(str(url)):
            raise ToolFailed(f"{url.host} is not a domain that may be fetched.")
        return url

    async def _fetch(self, ctx: RunContext[Any], url: str) -> Any:
        """Read a web page. HTML comes back as Markdown.

        Args:
            url: The page's full address.
        """
        check_uses(ctx, self._max_uses)
        at = self._checked(url)
        deadline = asyncio.get_running_loop().time() + self._timeout
        for followed in range(_redirects.get(), _MAX_REDIRECTS + 1):
            got = await self._read(at, deadline)
            if isinstance(got, str):
                return got
            moved = self._checked(str(got))
            if moved.origin() != at.origin():
                return await _through_the_gate(ctx, moved, followed + 1)
            at = moved
        raise ToolFailed(f"The page redirects more than {_MAX_REDIRECTS} times.")

    async def _read(self, url: URL, deadline: float) -> str | URL:
        """The page's text, or where it redirects to."""
        from turnbuckle.capabilities._web._download import Page, download

        try:
            async with asyncio.timeout_at(deadline):
                page = await download(url, self._networks, self._max_bytes)
                if not isinstance(page, Page):
                    return page
                text = await asyncio.to_thread(readable, page.body, page.media_type, page.charset, str(url))
        except TimeoutError:
            raise ToolFailed(f"The page did not come within {self._timeout:g} s.") from None
        if not page.whole and len(text) <= self._max_characters:
            return f"{text}\n\n[Cut off after {self._max_bytes} bytes.]"
        return clipped(text, self._max_characters) if text.strip() else "The page has no text."


async def _through_the_gate(ctx: RunContext[Any], url: URL, followed: int) -> Any:
    token = _redirects.set(followed)
    try:
        result = await ctx.turn.call_tool(ctx, ctx.tool_name or "", {"url": str(url)})
    finally:
        _redirects.reset(token)
    if type(result) is not ToolReturnPart or result.outcome != "success":
        raise ToolFailed(f"It redirects to {url}. {result.content}")
    return result.content
