"""How to reach an MCP server, and reading that from an `mcpServers` file."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import canonical_json, did_you_mean
from turnbuckle.capabilities._text_file import TextFile
from turnbuckle.exceptions import UserError
from turnbuckle.policy._redact import REDACTED, redact_text

MAX_CONFIG_BYTES = 10 * 2**20
_SHORTEST_SECRET = 6

_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}:]+(?::[^-{}][^{}]*)?)(?::-([^{}]*))?\}")
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_TRANSPORTS = {"stdio": None, "http": "http", "streamablehttp": "http", "sse": "sse"}


class Server(Record, frozen=True, kw_only=True):
    name: str
    url: str | None = None
    transport: Literal["http", "sse"] | None = None
    headers: Mapping[str, str] = {}
    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    allowed: tuple[str, ...] | None = None
    blocked: tuple[str, ...] = ()
    from_file: bool = False
    """In a file, every value may hold a `${VARIABLE}`. Elsewhere only those of `headers` and `env` do."""
    secrets: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Server({self.name!r})"

    def resolved(self) -> Server:
        """With its variables filled in as they are now, and checked."""
        secrets: list[str] = []

        def value_of(variable: re.Match[str]) -> str:
            name, default = variable.groups()
            value = os.environ.get(name) if default is None else os.environ.get(name) or default
            if value is None:
                raise UserError(f"The MCP server {self.name!r} needs the variable {name} to be set.")
            secrets.append(value)
            return value

        def filled(text: str) -> str:
            return _VARIABLE.sub(value_of, text)

        server = replace(
            self,
            headers={name: filled(value).strip() for name, value in self.headers.items()},
            env={name: filled(value) for name, value in self.env.items()},
        )
        if self.from_file:
            server = replace(
                server,
                url=self.url and filled(self.url),
                command=self.command and _from_home(filled(self.command)),
                args=tuple(_from_home(filled(arg)) for arg in self.args),
                cwd=self.cwd and filled(self.cwd),
            )
        for name, value in server.headers.items():
            if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch("[ -~]*", value)):
                raise UserError(
                    f"The header {name!r} of the MCP server {self.name!r} must be one line of ASCII."
                )
            secrets += [value, value.rpartition(" ")[2]]
        if server.url is not None:
            address = urlsplit(check_url(server.url, f"The MCP server {self.name!r}"))
            secrets += [
                address.password or "",
                address.path,
                *(value for _, value in parse_qsl(address.query)),
            ]
        return replace(server, secrets=(*secrets, *server.env.values()))

    def scrubbed(self, text: str) -> str:
        """`text` without the values that this server was given, or anything else that looks secret."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, REDACTED)
        return redact_text(text)


def _from_home(text: str) -> str:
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
    """Stable, and different for different servers, without showing a key that their address may hold."""
    if url:
        address = urlsplit(url)
        return f"{address.hostname}-{digest(address.port, address.path)}"
    return f"{Path(command or '').name}-{digest(command, args)}"


def read_servers(path: Path) -> list[Server]:
    document = _read_json(path)
    if isinstance(document, dict) and isinstance(document.get("mcp"), dict) and "servers" in document["mcp"]:
        document = document["mcp"]
    entries = (
        document.get("mcpServers", document.get("servers", document)) if isinstance(document, dict) else 0
    )
    if not (isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise UserError(f'{path} must look like {{"mcpServers": {{"name": {{"command": "..."}}}}}}.')
    servers = [
        _server(name, entry, path)
        for name, entry in entries.items()
        if not (_is(entry.get("disabled"), "true") or _is(entry.get("enabled"), "false"))
    ]
    if not entries:
        raise UserError(f"{path} names no MCP server.")
    return servers


def _is(value: object, word: str) -> bool:
    return str(value).strip().lower() == word


def _read_json(path: Path) -> Any:
    """JSON as editors save their settings: with comments and trailing commas. Numbers stay as spelled."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the MCP configuration {path}: {error.strerror}.") from None
    if len(data) > MAX_CONFIG_BYTES or (file := TextFile.decode(data)) is None:
        raise UserError(f"{path} must be JSON of at most {MAX_CONFIG_BYTES >> 20} MB.")

    def blanked(found: re.Match[str]) -> str:  # so that an error's line and column stay true
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) != value:
                raise UserError(f"{path} gives {key!r:.80} twice. Keep one.")
        return fields

    text = re.sub(rf"({_STRING})|//.*|/\*(?s:.*?)(?:\*/|\Z)|[\u00a0\ufeff\x1a]", blanked, file.text)
    text = re.sub(rf"({_STRING})|,(?=\s*+[\]}}])", blanked, text)
    try:
        return json.loads(text, object_pairs_hook=unique, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}:{error.colno}: this is not valid JSON: {error.msg}."
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None


def _server(name: str, entry: dict[str, Any], path: Path) -> Server:
    where, folder = f"The server {name!r:.80} in {path}", path.absolute().parent
    workspace = folder.parent if folder.name in (".vscode", ".cursor", ".gemini") else folder

    def text(key: str, value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if not isinstance(value, str) or "\0" in value:
            raise UserError(f"{where} needs text in {key!r}.")
        return value.replace("${workspaceFolder}", str(workspace)).replace("${userHome}", str(Path.home()))

    def first(*keys: str) -> str | None:
        return next((text(key, entry[key]).strip() for key in keys if entry.get(key)), None)

    def mapping(key: str) -> dict[str, str]:
        if not isinstance(values := entry.get(key) or {}, dict):
            raise UserError(f'{where} needs {key!r} like {{"NAME": "value"}}.')
        return {name: text(key, value) for name, value in values.items() if value is not None}

    def texts(key: str) -> tuple[str, ...]:
        if not isinstance(values := entry.get(key) or [], list):
            raise UserError(f'{where} needs "{key}" as a list, with each item in its own quotes.')
        return tuple(text(key, value) for value in values)

    url, command = first("url", "serverUrl", "httpUrl"), first("command")
    if bool(url) == bool(command):
        raise UserError(f'{where} needs either "command" or "url".')
    args = list(texts("args"))
    if command and not args and re.match(r"[\w.-]+ ", command):  # some editors take a whole command line
        with suppress(ValueError):
            command, *args = shlex.split(command)
    kind = re.sub("[-_]", "", (first("type", "transport") or "stdio").lower())
    if kind not in _TRANSPORTS:
        raise UserError(f"{where} has the unknown type {kind!r:.80}. {did_you_mean(kind, _TRANSPORTS)}")
    cwd = _from_home(first("cwd") or ".")
    transport: Any = _TRANSPORTS[kind]
    return Server(
        name=name,
        url=url,
        transport=transport,
        headers=mapping("headers"),
        command=command,
        args=tuple(args),
        env=mapping("env"),
        cwd=cwd if cwd.startswith("${") else str(workspace / cwd),
        allowed=None if entry.get("includeTools") is None else texts("includeTools"),
        blocked=texts("excludeTools") + texts("disabledTools"),
        from_file=True,
    )
