"""How to reach an MCP server, and which of those details are secret."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qsl, urlsplit

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import canonical_json
from turnbuckle.capabilities._mcp.oauth import MCPOAuth
from turnbuckle.exceptions import UserError
from turnbuckle.policy._redact import REDACTED, redact_text

SHORTEST_SECRET = 6

_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}:]+(?::[^-{}][^{}]*)?)(?::-([^{}]*))?\}")


class Server(Record, frozen=True, kw_only=True):
    name: str
    url: str | None = None
    transport: Literal["http", "sse"] | None = None
    headers: Mapping[str, str] = {}
    oauth: MCPOAuth | None = None
    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    allowed: tuple[str, ...] | None = None
    blocked: tuple[str, ...] = ()
    required: bool = True
    file: str | None = None
    """The file that defined the server. In a file, any value may hold a `${VARIABLE}`.

    Without a file, only `headers`, `env` and `oauth` may.
    """
    inputs: Mapping[str, str] = {}
    """The default of each `${input:id}` in its file."""
    secrets: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Server({self.name!r})"

    def offers(self, tool: str) -> bool:
        """Whether its entry's filters let this tool through."""
        return tool not in self.blocked and (self.allowed is None or tool in self.allowed)

    def resolved(self) -> Server:
        """Return the server with its variables expanded to their current values, and validated."""
        secrets: list[str] = []

        def value_of(variable: re.Match[str]) -> str:
            secrets.append(self._variable(*variable.groups()))
            return secrets[-1]

        def filled(text: str) -> str:
            return _VARIABLE.sub(value_of, text)

        server = replace(
            self,
            headers={name: filled(value).strip() for name, value in self.headers.items()},
            env={name: filled(value) for name, value in self.env.items()},
        )
        if self.file:
            server = replace(
                server,
                url=self.url and filled(self.url),
                command=self.command and from_home(filled(self.command)),
                args=tuple(from_home(filled(arg)) for arg in self.args),
                cwd=self.cwd and filled(self.cwd),
            )
        for name, value in server.headers.items():
            if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch("[ -~]*", value)):
                raise UserError(
                    f"The header {name!r} of the MCP server {self.name!r} must be one line of ASCII."
                )
            secrets += [value, value.rpartition(" ")[2]]
        oauth = None
        if server.url is not None:
            address = urlsplit(check_url(server.url, f"The MCP server {self.name!r}"))
            secrets += [
                address.password or "",
                address.path,
                *(value for _, value in parse_qsl(address.query)),
            ]
            has_own_key = "@" in address.netloc or "authorization" in map(str.lower, server.headers)
            if self.oauth and not has_own_key:
                oauth = self.oauth._filled(filled)
                secrets += [oauth.client_secret or "", oauth.private_key or ""]
        return replace(server, oauth=oauth, secrets=(*secrets, *server.env.values()))

    def _variable(self, name: str, default: str | None) -> str:
        value = os.environ.get(name) if default is None else os.environ.get(name) or default
        if value is not None:
            return value
        kind, colon, id = name.partition(":")
        if kind == "input" and colon:  # An editor would ask its user. A shell cannot set a name with a colon.
            return self._variable_for_input(id)
        if colon:
            raise UserError(
                f"The MCP server {self.name!r} uses ${{{name}}}, which only an editor can fill in. "
                "Write the value there, or ${NAME} for a variable of the environment."
            )
        raise UserError(f"The MCP server {self.name!r} needs the variable {name} to be set.")

    def _variable_for_input(self, id: str) -> str:
        name = "MCP_INPUT_" + re.sub("[^A-Z0-9]", "_", id.upper())
        if (value := os.environ.get(name, self.inputs.get(id))) is None:
            raise UserError(
                f"The MCP server {self.name!r} needs the variable {name} to be set, for its ${{input:{id}}}."
            )
        return value

    def scrubbed(self, text: str, *more_secrets: str) -> str:
        """`text` without the values that this server was given, or anything else that looks secret."""
        for secret in sorted((*self.secrets, *more_secrets), key=len, reverse=True):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, REDACTED)
        return redact_text(text)


def from_home(text: str) -> str:
    return str(Path.home() / text[2:]) if text.startswith("~/") else text


def check_url(url: str, owner: str) -> str:
    try:
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return url
    except ValueError:
        pass
    raise UserError(f"{owner} needs a url like https://example.com/mcp. For a program, give a command.")


def digest(*parts: object) -> str:
    return sha256(canonical_json(parts)).hexdigest()[:8]


def default_name(url: str | None, command: str | None, args: tuple[str, ...]) -> str:
    """Return a stable name for a server. It uses a digest, since the address may contain a key."""
    if url:
        address = urlsplit(url)
        return f"{address.hostname}-{digest(address.port, address.path)}"
    return f"{Path(command or '').name}-{digest(command, args)}"
