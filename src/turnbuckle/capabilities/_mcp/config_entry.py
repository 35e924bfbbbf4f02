"""Reads one server's entry in a file of MCP settings.

Editors spell the same setting in several ways, so keys are compared without case, hyphens or underscores. An
unknown key gets a warning, since it may have been meant to restrict the server.
"""

from __future__ import annotations

import io
import os
import re
import shlex
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._mcp.endpoint import Server, from_home
from turnbuckle.capabilities._mcp.oauth import MCPOAuth
from turnbuckle.exceptions import TurnbuckleWarning, UserError

_TRANSPORTS: dict[str, Literal["http", "sse"] | None] = {
    "stdio": None,
    "local": None,
    "remote": None,
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
}
_EDITOR_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo", ".zed", ".codex")
_FOR_THE_EDITOR = (
    *("name", "description", "comment", "$comment", "//", "icon", "version", "gallery", "source"),
    *("autoApprove", "alwaysAllow", "trust", "dev", "watchPaths"),
    *("timeout", "startup_timeout_sec", "startup_timeout_ms", "tool_timeout_sec"),
)
"""Keys that are ignored without a warning. Our policy approves calls, and `MCP` sets the timeouts."""


class NoAddress(UserError):
    """The entry is a comment, an unfilled template, or a server that only its editor can start."""


@dataclass(frozen=True, kw_only=True)
class ConfigFile:
    path: Path
    inputs: Mapping[str, str]
    is_opencode: bool
    required: bool
    read_text: Callable[[Path], str]

    @property
    def workspace(self) -> Path:
        folder = self.path.parent
        return folder.parent if folder.name in _EDITOR_FOLDERS else folder

    def with_our_variables(self, text: str) -> str:
        """Fill in the editors' own variables, and rewrite those of the environment as `${NAME}`."""
        if self.is_opencode:
            text = re.sub(r"(?<!\$)\{env:(\w+)\}", r"${\1}", text)
        if self.path.parent.name == ".gemini":
            text = re.sub(r"\$([A-Z_][A-Z0-9_]*)\b", r"${\1}", text)
        known: dict[str, Callable[[], object]] = {
            "workspaceFolder": lambda: self.workspace,
            "workspaceRoot": lambda: self.workspace,
            "workspaceFolderBasename": lambda: self.workspace.name,
            "userHome": Path.home,
            "pathSeparator": lambda: os.sep,
            "/": lambda: os.sep,
        }
        return re.sub(rf"\$\{{({'|'.join(known)})\}}", lambda found: str(known[found[1]]()), text)


class _Fields:
    """The keys of an entry, or of an object in it. It remembers which of them were read."""

    def __init__(self, values: Mapping[str, Any], where: str, file: ConfigFile) -> None:
        self.where, self._file = where, file
        self._values = values
        self._asked = ["disabled", "enabled"]  # `is_off` reads these

    def get(self, key: str) -> Any:
        self._asked.append(key)
        spellings = (value for name, value in self._values.items() if _folded(name) == _folded(key))
        return self._values.get(key, next(spellings, None))

    def text(self, *keys: str) -> str | None:
        """The value of the first of `keys` that has one."""
        given = [self._as_text(key, value).strip() for key in keys if (value := self.get(key))]
        return next(filter(None, given), None)

    def texts(self, key: str) -> list[str]:
        if not isinstance(values := self.get(key) or [], list):
            raise UserError(f'{self.where} needs "{key}" as a list, with each item in its own quotes.')
        return [self._as_text(key, value) for value in values]

    def mapping(self, key: str) -> dict[str, str]:
        if not isinstance(values := self.get(key) or {}, dict):
            raise UserError(f'{self.where} needs {key!r} like {{"NAME": "value"}}.')
        return {name: self._as_text(key, value) for name, value in values.items() if value is not None}

    def _as_text(self, key: str, value: object) -> str:
        if isinstance(value, int | float):
            return str(value).lower()
        if not isinstance(value, str) or "\0" in value:
            raise UserError(f"{self.where} needs text in {key!r}.")
        return self._file.with_our_variables(value)

    def warn_of_the_rest(self) -> None:
        read = set(map(_folded, (*self._asked, *_FOR_THE_EDITOR)))
        for key, value in self._values.items():
            if _folded(key) not in read and value not in (None, "", {}):
                hint = did_you_mean(key, dict.fromkeys(self._asked))
                warn(f"{self.where} has the key {key!r:.80}, which is ignored. {hint * hint.endswith('?')}")


def is_off(entry: object) -> bool:
    words = {_folded(k): str(v).strip().lower() for k, v in entry.items()} if isinstance(entry, dict) else {}
    return words.get("disabled") == "true" or words.get("enabled") == "false"


def read_server(name: str, entry: object, file: ConfigFile) -> Server:
    where = f"The server {name!r:.80} in {file.path}"
    fields = _Fields(_flattened(entry) if isinstance(entry, dict) else {}, where, file)
    url, (command, *args) = fields.text("url", "serverUrl", "httpUrl"), _command_line(fields)
    if not (url or command):
        raise NoAddress(f'{where} needs either "command" or "url".')
    if url and command:
        raise UserError(f'{where} needs either "command" or "url", not both.')
    kind = _folded(fields.text("type", "transport", "transportType") or "stdio")
    if kind not in _TRANSPORTS:
        raise UserError(f"{where} has the unknown type {kind!r:.80}. {did_you_mean(kind, _TRANSPORTS)}")
    cwd = from_home(fields.text("cwd") or ".")
    server = Server(
        name=name,
        url=url,
        transport=_TRANSPORTS[kind],
        headers=_headers(fields),
        oauth=_oauth(fields, file),
        command=command or None,
        args=tuple(args),
        env=_environment(fields, file),
        cwd=cwd if cwd.startswith("${") else str(file.workspace / cwd),
        allowed=_allowed_tools(fields),
        blocked=(*fields.texts("excludeTools"), *fields.texts("disabledTools")),
        required=file.required,
        file=str(file.path),
        inputs={id: file.with_our_variables(default) for id, default in file.inputs.items()},
    )
    fields.warn_of_the_rest()
    return server


def _flattened(entry: dict[str, Any]) -> dict[str, Any]:
    """Flatten an entry. Zed nests a program's details under `command`, and others under `transport`."""
    flat = dict(entry)
    for key in ("command", "transport"):
        if isinstance(flat.get(key), dict):
            inner = flat.pop(key)
            flat |= {"command" if name == "path" else name: value for name, value in inner.items()}
    return flat


def _command_line(fields: _Fields) -> list[str]:
    """The program and its arguments. The program is empty if the entry has none."""
    args = fields.texts("args")
    if isinstance(fields.get("command"), list):
        return [*(fields.texts("command") or [""]), *args]
    command = fields.text("command") or ""
    if not args and re.match(r"[\w.-]+ ", command):  # some editors take a whole command line
        with suppress(ValueError):
            return shlex.split(command)
    return [command, *args]


def _headers(fields: _Fields) -> dict[str, str]:
    headers = fields.mapping("headers") | fields.mapping("http_headers")
    headers |= {name: f"${{{variable}}}" for name, variable in fields.mapping("env_http_headers").items()}
    if variable := fields.text("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    return headers


def _environment(fields: _Fields, file: ConfigFile) -> dict[str, str]:
    env = {name: f"${{{name}:-}}" for name in fields.texts("env_vars")}
    if env_file := fields.text("envFile"):
        from dotenv import dotenv_values

        try:
            values = dotenv_values(stream=io.StringIO(file.read_text(file.workspace / from_home(env_file))))
        except UserError as error:  # Such a file is seldom checked in, and the server may do without it.
            warn(f"{fields.where} starts without its envFile. {error}")
        else:
            env |= {name: value for name, value in values.items() if value is not None}
    return env | fields.mapping("environment") | fields.mapping("env")


def _allowed_tools(fields: _Fields) -> tuple[str, ...] | None:
    """The tools that every list allows. None if no list limits them."""
    keys = ("includeTools", "enabledTools", "allowedTools")
    lists = [fields.texts(key) for key in keys if fields.get(key) is not None]
    tools = fields.get("tools")
    if isinstance(tools, str):
        lists.append(tools.replace(",", " ").split())
    elif isinstance(tools, list) and all(isinstance(tool, str) for tool in tools):
        lists.append(tools)
    elif tools:
        warn(f'{fields.where} has "tools" that are not a list of names, so they limit nothing.')
    limits = [set(names) for names in lists if "*" not in names]
    return tuple(sorted(set.intersection(*limits))) if limits else None


def _oauth(entry: _Fields, file: ConfigFile) -> MCPOAuth | None:
    given, cursors = entry.get("oauth"), entry.get("auth")
    if given is False or is_off(given):
        return None
    values = next((each for each in (given, cursors) if isinstance(each, dict)), {})
    fields = _Fields(values, f"{entry.where}, in its OAuth settings,", file)
    has_list = isinstance(fields.get("scopes"), list)
    scopes = fields.texts("scopes") if has_list else (fields.text("scopes", "scope") or "").split()
    if (port := fields.text("callbackPort")) and not re.fullmatch("[0-9]{1,5}", port):
        raise UserError(f'{fields.where} needs "callbackPort" as a whole number, not {port!r:.80}.')
    settings: dict[str, Any] = {
        "grant": fields.text("grant", "grantType"),
        "issuer": fields.text("issuer"),
        "client_id": fields.text("clientId"),
        "client_secret": fields.text("clientSecret"),
        "private_key": fields.text("privateKey"),
        "signing_algorithm": fields.text("signingAlgorithm"),
        "client_metadata_url": fields.text("clientMetadataUrl"),
        "scopes": scopes or entry.texts("scopes"),
        "redirect_uri": fields.text("redirectUri") or (port and f"http://localhost:{port}/callback"),
        "resource": fields.text("resource") or entry.text("oauth_resource"),
        "allow_insecure_http": fields.text("allowInsecureHttp") == "true",
    }
    fields.warn_of_the_rest()
    try:
        return MCPOAuth(**{name: value for name, value in settings.items() if value})
    except UserError as error:
        raise UserError(f"{entry.where} cannot be used. {error}") from None


def _folded(key: str) -> str:
    return re.sub("[-_]", "", key.strip().lower())


def warn(message: str) -> None:
    warnings.warn(message.strip(), TurnbuckleWarning, stacklevel=2)
