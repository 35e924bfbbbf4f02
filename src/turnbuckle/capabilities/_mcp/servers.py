"""Finds the servers in a file of MCP settings, as any of the common editors and agent CLIs writes it."""

from __future__ import annotations

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from turnbuckle.capabilities._mcp.config_entry import ConfigFile, NoAddress, is_off, read_server, warn
from turnbuckle.capabilities._mcp.endpoint import Server
from turnbuckle.capabilities._text_file import read_text
from turnbuckle.exceptions import UserError

MAX_CONFIG_BYTES = 10 * 2**20

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_SERVER_KEYS = ("mcpServers", "servers", "mcp_servers", "context_servers", "mcp.servers", "amp.mcpServers")


def read_servers(path: Path, *, required: bool = True) -> list[Server]:
    """Read a file's servers. Skip one with no address, or an invalid one that is optional, and warn."""
    document = _parse(path)
    entries = _entries(document, path)
    settings = document["mcp"] if isinstance(document.get("mcp"), dict) else {}
    file = ConfigFile(
        path=path.absolute(),
        inputs=_input_defaults(settings.get("inputs") or document.get("inputs")),
        is_opencode=entries is settings,
        required=required,
        read_text=_read_text,
    )
    servers, problems = [], []
    for name, entry in entries.items():
        if not is_off(entry) and _is_allowed(name, settings):
            try:
                servers.append(read_server(name, entry, file))
            except UserError as problem:
                if required and not isinstance(problem, NoAddress):
                    raise
                problems.append(problem)
    if problems and required and not servers:
        raise UserError(str(problems[0]))
    for each in problems:
        warn(f"{each} It is left out.")
    return servers


def _entries(document: Any, path: Path) -> dict[str, Any]:
    wrong_shape = UserError(f'{path} must look like {{"mcpServers": {{"name": {{"command": "..."}}}}}}.')
    if not isinstance(document, dict):
        raise wrong_shape
    settings = document.get("mcp")
    found = [document[key] for key in _SERVER_KEYS if key in document]
    if isinstance(settings, dict) and "servers" in settings:
        found.insert(0, settings["servers"])
    elif (
        isinstance(settings, dict)
        and not found
        and not settings.keys() & {"command", "url", "serverUrl", "httpUrl"}
    ):
        found.append(settings)
    if not found and not all(isinstance(entry, dict) for entry in document.values()):
        raise wrong_shape
    if not (entries := next(filter(None, found or [document]), None)):
        raise UserError(f"{path} names no MCP server.")
    if not isinstance(entries, dict):
        raise wrong_shape
    return entries


def _is_allowed(name: str, settings: dict[str, Any]) -> bool:
    """Apply Gemini CLI's `allowed` and `excluded` lists, which are separate from the servers' entries."""
    allowed, excluded = settings.get("allowed"), settings.get("excluded")
    is_excluded = isinstance(excluded, list) and name in excluded
    return not is_excluded and not (allowed and isinstance(allowed, list) and name not in allowed)


def _input_defaults(inputs: object) -> dict[str, str]:
    """Return the default of each `${input:id}`, which VS Code would suggest when it asks its user."""
    described = (each for each in (inputs if isinstance(inputs, list) else ()) if isinstance(each, dict))
    return {
        str(each.get("id")): each["default"] for each in described if isinstance(each.get("default"), str)
    }


def _read_text(path: Path, kind: str = "text") -> str:
    return read_text(path, MAX_CONFIG_BYTES, label="the MCP configuration ", kind=kind)


def _parse(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".toml":
            return tomllib.loads(_read_text(path, "TOML").strip("\ufeff\x1a"))
        return _parse_json(_read_text(path, "JSON"), path)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except json.JSONDecodeError as error:
        where = f"{path}:{error.lineno}:{error.colno}"
        raise UserError(f"{where}: this is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None


def _parse_json(text: str, path: Path) -> Any:
    """Parse JSON that may have comments and trailing commas, as editors write. Numbers stay as text."""

    # Replace with spaces, so that an error's line and column stay correct.
    def blanked(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) != value:
                raise UserError(f"{path} gives {key!r:.80} twice. Keep one.")
        return fields

    text = re.sub(rf"({_STRING})|//.*|/\*(?s:.*?)(?:\*/|\Z)|[\u00a0\ufeff\x1a]", blanked, text)
    text = re.sub(rf"({_STRING})|,(?=\s*+[\]}}])", blanked, text)
    return json.loads(text, object_pairs_hook=unique, parse_int=str, parse_float=str, parse_constant=str)
