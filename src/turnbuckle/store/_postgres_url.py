"""Parses a PostgreSQL URL. No error here quotes any of it, since any part may be a mistyped password."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from turnbuckle.exceptions import UserError

_URL = re.compile(r"postgres(?:ql)?://(?:[^@/?]*@)?[^@\0]*")
_FORM = (
    "A PostgreSQL store's URL looks like postgresql://user:password@host:5432/database?lease=30, with "
    "libpq's options or lease, retry and pool. In a value, write @ as %40, / as %2F, ? as %3F and % as %25."
)
_OPTIONS = {"lease": (30, 0.5, 3600), "retry": (30, 0, 3600), "pool": (8, 1, 256)}
# Without these, a server that vanishes from the network is waited on for many minutes.
_NETWORK = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30000}


@dataclass(frozen=True)
class Address:
    name: str
    """A name for the database that is safe to show in errors."""
    lease: float
    retry: float
    pool: int
    parameters: dict[str, Any] = field(repr=False)


def parse(url: str) -> Address:
    base, _, query = url.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    theirs = "&".join("".join(pair) for pair in pairs if pair[0] not in _OPTIONS)
    given: dict[str, Any] | None = None
    if _URL.fullmatch(url):
        with suppress(psycopg.Error, UnicodeError):
            given = conninfo_to_dict(f"{base}?{theirs}" if theirs else base)
    if given is None or not re.fullmatch(r"[\d,]*", given.get("port", "")):
        raise UserError(f"This URL cannot be read. {_FORM}")
    ours = {name: value for name, _, value in pairs}
    lease, retry, pool = (_number(name, ours.get(name)) for name in _OPTIONS)
    user = f"{given['user']}@" if "user" in given else ""
    port = f":{given['port']}" if "port" in given else ""
    name = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
    fixed = {"application_name": "turnbuckle", "client_encoding": "utf8"}
    return Address(name, lease, retry, int(pool), _NETWORK | given | fixed)


def _number(name: str, text: str | None) -> float:
    default, least, most = _OPTIONS[name]
    with suppress(ValueError):
        if least <= (value := default if text is None else float(text)) <= most:
            return value
    raise UserError(f"In a PostgreSQL store's URL, {name} must be a number from {least} to {most}.")
