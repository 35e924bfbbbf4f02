"""Whether a URL or host is within a grant's patterns.

Each host is normalised. An address on which HTTP clients disagree is never admitted, since the tool's client
might go somewhere other than the host that was checked. Nothing is looked up in DNS.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from turnbuckle.exceptions import UserError
from turnbuckle.policy._glob import Glob

_WEB_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_URL = (
    r"(?s)(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*+)://(?:[A-Za-z0-9._~%!$&'()*+,;=:-]*+@)?)?"
    r"(?P<host>\[[0-9A-Fa-f:.]++\]|[^\s/?#:@\\\[\]]++)(?::(?P<port>[0-9]{1,5}|\*))?(?P<rest>[/?#].*)?"
)
_DISPUTED = (
    r"[\u00df\u03c2\u04c0\u10a0-\u10c5\u115f\u1160\u13a0-\u13f4\u17b4\u17b5\u1806\u3164\uffa0"
    r"\U0002f800-\U0002fa1f]"
)
"""Characters, such as the German sharp s, that the two IDNA standards map to different hosts."""


class _Address(NamedTuple):
    scheme: str | None
    host: str
    port: int | None


def _split(text: str) -> tuple[str | None, str, str | None, str]:
    if text.count(":") > 1 and re.fullmatch(r"[0-9A-Fa-f:.]+", text):
        text = f"[{text}]"
    if not text.isprintable() or not (url := re.fullmatch(_URL, text)):
        raise ValueError("it is not a host or a URL")
    return url["scheme"] and url["scheme"].lower(), url["host"], url["port"], url["rest"] or ""


def _host(host: str) -> str:
    """Normalise a host name or an IP address, keeping wildcards. Raises `ValueError` if it is ambiguous."""
    if len(host) > 254:
        raise ValueError("the host is too long")
    if host[0] == "[":
        import ipaddress

        address = ipaddress.IPv6Address(host[1:-1])
        return str(address.ipv4_mapped or address)
    if not host.isascii():
        too_new = any(unicodedata.ucd_3_2_0.category(char) == "Cn" for char in host)  # for Python's IDNA
        if too_new or re.search(_DISPUTED, host) or "*" in host.lstrip("*"):
            raise ValueError("it must be written in its xn-- form")
        host = host.encode("idna").decode()
    host = host.lower().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9_*-]++(\.[a-z0-9_*-]++)*+", host):
        raise ValueError("it is not a host name")
    labels = host.split(".")
    return _ipv4(labels) if "*" not in host and re.fullmatch(r"\d+|0x[0-9a-f]*", labels[-1]) else host


def _ipv4(labels: list[str]) -> str:
    # A leading zero is octal to some clients and decimal to others.
    if len(labels) > 4 or not all(re.fullmatch(r"0|[1-9]\d*|0x[0-9a-f]+", label) for label in labels):
        raise ValueError("it is not a plain IP address")
    *first, last = (int(label, 0) for label in labels)
    if last >= 256 ** (4 - len(first)):
        raise ValueError("it is not a plain IP address")
    return ".".join(map(str, bytes(first) + last.to_bytes(4 - len(first))))


class _Pattern:
    """One parsed host pattern of a grant."""

    def __init__(self, pattern: str) -> None:
        try:
            self._scheme, host, port, rest = _split(pattern)
            if rest not in ("", "/", "/*", "/**") or "@" in pattern:
                raise ValueError("a grant covers a whole host, not a path or a user")
            host = _host(host)
            self._numeric = bool(re.fullmatch(r"(?:0|[1-9]\d*)(?:\.(?:0|[1-9]\d*|\*)){3}", host))
            host = re.sub(r"^\*+(?=\.|$)", "**", host)
            if not self._numeric and "*" in "".join(host.removeprefix("**").split(".")[-2:]):
                raise ValueError("that star would also match other people's domains")
        except ValueError as error:
            raise UserError(
                f"{pattern!r} cannot be a host pattern: {error}. Patterns look like 'example.com', "
                "'*.example.com', 'https://example.com:8443' or '10.0.*.*'."
            ) from None
        self._host = Glob(host, stops=".", deep=True)
        self._port = int(port) if port and port != "*" else None
        self._admitted_port = self._port if port else _WEB_PORTS.get(self._scheme or "")

    def admits(self, address: _Address) -> bool:
        return (
            address.scheme in ((self._scheme,) if self._scheme else (None, *_WEB_PORTS))
            and self._admitted_port in (None, address.port)
            and (not self._numeric or address.host.replace(".", "").isdigit())
            and self._host.matches(address.host)
        )

    def excludes(self, address: _Address) -> bool:
        same_port = self._port is None or address.port in (None, self._port)
        return same_port and self._host.matches(address.host)


class HostScope:
    """Targets that are URLs or hosts."""

    def __init__(self, targets: Sequence[str] | None, exclude: Sequence[str]) -> None:
        self._targets = [_Pattern(pattern) for pattern in targets or ("*",)]
        self._exclude = [_Pattern(pattern) for pattern in exclude]

    def admits(self, target: str) -> bool:
        try:
            scheme, host, port, _ = _split(target)
            address = _Address(scheme, _host(host), int(port) if port else _WEB_PORTS.get(scheme or ""))
        except ValueError:
            return False
        return (
            "*" not in address.host
            and (address.port is None or 0 < address.port < 65536)
            and any(pattern.admits(address) for pattern in self._targets)
            and not any(pattern.excludes(address) for pattern in self._exclude)
        )
