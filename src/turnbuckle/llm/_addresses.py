"""Addresses as people write them, and the proxy that the environment names for each."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from turnbuckle.exceptions import UserError
from turnbuckle.llm._providers import Provider

if TYPE_CHECKING:
    from yarl import URL


class Endpoint(NamedTuple):
    url: URL
    origin: str
    """The scheme, host and port only, which are safe to show."""


@lru_cache(maxsize=256)
def endpoint_at(address: str, provider: Provider, path: str) -> Endpoint:
    """Join `path`, which may have a query, to an address as a person would write it."""
    from yarl import URL

    try:
        base = URL(address if "://" in address else f"http://{address}")
        if "://" not in address and not base.explicit_port and provider.address.startswith("http:"):
            base = base.with_port(URL(provider.address).port)
        valid = base.scheme in ("http", "https") and base.host and base.port
    except ValueError:
        valid = False
    if not valid or base.user or base.password:
        source = " or ".join(["api_base", *provider.address_variables])
        raise UserError(f"{source} must be like 'https://host/v1', with no user name or password in it.")
    tail = URL(path)
    stem = base.raw_path.rstrip("/") or provider.default_path
    # Accept an address that already has the API's version on it, or the whole path.
    stem = stem.removesuffix(tail.raw_path).removesuffix(f"/{tail.parts[1]}")
    url = base.with_path(stem + tail.raw_path, encoded=True).with_query({**base.query, **tail.query})
    return Endpoint(url, str(base.origin()))


def proxy_for(url: URL) -> str | None:
    """Return the proxy for `url`, if any.

    aiohttp's `trust_env` would use a thread for this on every request.
    """
    import ipaddress
    import urllib.request

    host = url.host or ""
    with suppress(ValueError):
        if host == "localhost" or (ip := ipaddress.ip_address(host)).is_loopback or ip.is_unspecified:
            return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    if "://" in proxy and not proxy.startswith(("http://", "https://")):
        raise UserError(
            f"Only HTTP proxies are supported. Set HTTPS_PROXY to one, or add {host} to NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"
