"""Makes one GET to a URL that a model chose. It follows no redirect, and sends no cookie or login."""

from __future__ import annotations

import socket
import zlib
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from turnbuckle.capabilities._web._addresses import Networks, may_connect
from turnbuckle.exceptions import ToolFailed

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": "turnbuckle",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.5",
    "Accept-Encoding": "gzip",
}


class Page(NamedTuple):
    body: bytes
    media_type: str
    charset: str | None
    whole: bool


async def download(url: URL, allowed: Networks, max_bytes: int) -> Page | URL:
    """Return the page, or the URL that it redirects to. Raises `ToolFailed` with a message for the model."""
    refused = False

    def checked_socket(info: Any) -> socket.socket:
        # Check the address that is actually connected to, so that a second DNS lookup cannot change it.
        nonlocal refused
        family, kind, protocol, _, address = info
        if not may_connect(address[0], allowed):
            refused = True
            raise PermissionError
        return socket.socket(family, kind, protocol)

    try:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=checked_socket),
                auto_decompress=False,
                timeout=aiohttp.ClientTimeout(),
            ) as session,
            session.get(url, headers=_HEADERS, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and (location := response.headers.get("Location")):
                return url.join(URL(location))
            if response.status >= 300:
                raise ToolFailed(f"The server answered HTTP {response.status}.")
            body = await read_body(response, max_bytes + 1)
            return Page(body[:max_bytes], response.content_type, response.charset, len(body) <= max_bytes)
    except aiohttp.ClientSSLError:
        raise ToolFailed("The server's TLS certificate or handshake is not valid.") from None
    except aiohttp.ClientConnectorError:
        why = "is a private or local address, which is not allowed" if refused else "cannot be reached"
        raise ToolFailed(f"{url.host} {why}.") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError, zlib.error) as error:
        raise ToolFailed(f"The server's answer could not be read ({type(error).__name__}).") from None


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Up to `limit` bytes, counted after decompression, of a response that aiohttp left compressed."""
    encoding = response.headers.get("Content-Encoding", "").strip().lower() or "identity"
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise ToolFailed("The server compressed its answer in a way that was not asked for.")
    inflater = None if encoding == "identity" else zlib.decompressobj(32 + zlib.MAX_WBITS)
    body = bytearray()
    async for chunk in response.content.iter_any():
        room = limit - len(body)
        body += inflater.decompress(chunk, room) if inflater else chunk[:room]
        if len(body) >= limit or (inflater and inflater.eof):
            break
    return bytes(body)
