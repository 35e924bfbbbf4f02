"""The search services. Each takes a `Query` and returns a list of `Hit`s."""

from __future__ import annotations

import asyncio
import os
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from turnbuckle.exceptions import ToolFailed, UserError

_MAX_ANSWER_BYTES = 5 * 2**20
MAX_SNIPPET = 1000


class Query(NamedTuple):
    text: str
    max_results: int
    allowed_domains: Sequence[str]
    blocked_domains: Sequence[str]
    address: str
    key: str | None
    timeout: float


class Hit(msgspec.Struct):
    url: str
    title: str | None = None
    content: str | None = None
    highlights: list[str] | None = None


class _Answer(msgspec.Struct):
    results: list[Hit]


async def _duckduckgo(query: Query) -> list[Hit]:
    def search() -> list[Hit]:
        from ddgs import DDGS
        from ddgs.exceptions import DDGSException

        sites = " OR ".join(f"site:{domain}" for domain in query.allowed_domains)
        client = DDGS(timeout=max(1, round(query.timeout)))
        try:  # without `backend`, ddgs sends the query to other engines too
            found = client.text(f"{query.text} {sites}".strip(), backend="duckduckgo", max_results=None)
        except DDGSException as error:
            if str(error) != "No results found.":
                raise ToolFailed("DuckDuckGo could not be reached.") from None
            raise ToolFailed("DuckDuckGo gave no results. It may be limiting the rate of searches.") from None
        return [Hit(hit["href"], hit.get("title"), hit.get("body")) for hit in found]

    return await asyncio.to_thread(search)


async def _tavily(query: Query) -> list[Hit]:
    body = {
        "query": query.text,
        "max_results": query.max_results,
        "include_domains": query.allowed_domains,
        "exclude_domains": query.blocked_domains,
    }
    return await _post("Tavily", query, {"Authorization": f"Bearer {_key('TAVILY_API_KEY', query)}"}, body)


async def _exa(query: Query) -> list[Hit]:
    body = {
        "query": query.text,
        "numResults": query.max_results,
        "includeDomains": query.allowed_domains,
        "excludeDomains": query.blocked_domains,
        "contents": {"highlights": {"maxCharacters": MAX_SNIPPET}},
    }
    return await _post("Exa", query, {"x-api-key": _key("EXA_API_KEY", query)}, body)


def _key(variable: str, query: Query) -> str:
    key = (query.key or os.environ.get(variable, "")).strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(f"This web search needs a key. Set {variable}, or pass api_key=.")
    return key


async def _post(name: str, query: Query, login: Mapping[str, str], body: Mapping[str, Any]) -> list[Hit]:
    """Post a search. An error leaves out the service's own message, since that may quote the key."""
    import aiohttp
    from yarl import URL

    from turnbuckle.capabilities._web._download import read_body
    from turnbuckle.llm._addresses import proxy_for

    url = URL(query.address) / "search"
    try:
        async with (
            aiohttp.ClientSession(auto_decompress=False, proxy=proxy_for(url)) as session,
            session.post(
                url,
                json={field: value for field, value in body.items() if value},
                headers={**login, "Accept-Encoding": "gzip"},
                allow_redirects=False,
            ) as response,
        ):
            if response.status == 401:
                raise UserError(f"{name} refused the key. Check {name.upper()}_API_KEY or api_key=.")
            if response.status >= 300:
                raise ToolFailed(f"{name} answered HTTP {response.status}.")
            return msgspec.json.decode(await read_body(response, _MAX_ANSWER_BYTES), type=_Answer).results
    except (aiohttp.ClientError, OSError):
        raise ToolFailed(f"{name} could not be reached.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, zlib.error):
        raise ToolFailed(f"{name}'s answer could not be read.") from None


class Service(NamedTuple):
    address: str
    search: Callable[[Query], Awaitable[list[Hit]]]


SERVICES = {
    "duckduckgo": Service("https://html.duckduckgo.com", _duckduckgo),
    "tavily": Service("https://api.tavily.com", _tavily),
    "exa": Service("https://api.exa.ai", _exa),
}
