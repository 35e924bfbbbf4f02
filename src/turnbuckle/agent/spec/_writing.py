"""Writes a spec to a file."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from turnbuckle.exceptions import UserError

FilePath = str | os.PathLike[str]


def write_spec(
    spec: dict[str, Any], path: FilePath, fmt: str | None, schema: tuple[FilePath, Any] | None
) -> None:
    """Write the spec and its schema. Nothing is written unless all of `spec` is plain data."""
    path = Path(path)
    fmt = fmt or ("json" if path.suffix.lower() == ".json" else "yaml")
    if fmt not in ("yaml", "json"):
        raise UserError(f"fmt is 'yaml' or 'json', not {fmt!r}.")
    data = _plain(spec)
    reference = None
    if schema:
        reference = Path(os.fspath(schema[0]).replace("{stem}", path.stem)).as_posix()
        (path.parent / reference).write_text(_as_json(schema[1], None), encoding="utf-8")
    path.write_text((_as_json if fmt == "json" else _as_yaml)(data, reference), encoding="utf-8")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike | date | Decimal):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    raise UserError(f"The spec holds a {type(value).__name__}, which no file can. Name it as 'file.py:name'.")


def _as_json(data: dict[str, Any], schema: str | None) -> str:
    return json.dumps({"$schema": schema, **data} if schema else data, indent=2, ensure_ascii=False) + "\n"


def _as_yaml(data: dict[str, Any], schema: str | None) -> str:
    text = io.StringIO()
    YAML().dump(data, text)
    return (f"# yaml-language-server: $schema={schema}\n" if schema else "") + text.getvalue()
