"""Parses a Google, NumPy or Sphinx docstring into descriptions of the function and of each parameter."""

from __future__ import annotations

import inspect
import re

_PARAMETERS = {"args", "arguments", "parameters", "params"}
_PARAMETERS |= {"keyword args", "keyword arguments", "other parameters"}
_NOT_FOR_THE_MODEL = {"raises", "warns", "see also"}

_NAME = r"\\?\*{0,2}\w+"
_GOOGLE_ENTRY = re.compile(rf"(?:[-*] +)?`?({_NAME})`?\s*(?:\(.*?\))?\s*:(.*)")
_NUMPY_ENTRY = re.compile(rf"({_NAME}(?:, *{_NAME})*)\s*(?::.*)?()$")
_SPHINX_PARAMETER = re.compile(rf":(?:param|parameter|arg|argument|key|keyword) +(?:[^:]* )?({_NAME}):(.*)")
_SPHINX_NOISE = re.compile(r":(?:type|rtype|raises?|meta)\b[^:]*:")


def parse_docstring(doc: str | None) -> tuple[str | None, dict[str, str]]:
    """Return the text without its sections on parameters and exceptions, and each parameter's description."""
    lines = inspect.cleandoc(doc or "").splitlines()
    kept: list[str] = []
    parameters: dict[str, str] = {}
    at = 0
    while at < len(lines):
        line = lines[at].strip()
        title = line.removesuffix(":").lower()
        end = at + 1
        if title in _PARAMETERS or title in _NOT_FOR_THE_MODEL:
            if _is_underlined(lines, at):
                end = next((i for i in range(at + 2, len(lines)) if _is_underlined(lines, i)), len(lines))
                body, entry = lines[at + 2 : end], _NUMPY_ENTRY
            else:
                end = _block_end(lines, at)
                body, entry = lines[at + 1 : end], _GOOGLE_ENTRY
            if not body:
                kept.append(lines[at])
            elif title in _PARAMETERS:
                parameters |= _entries(body, entry)
        elif _SPHINX_PARAMETER.match(line) or _SPHINX_NOISE.match(line):
            end = _block_end(lines, at, flush=False)
            parameters |= _entries(lines[at:end], _SPHINX_PARAMETER)
        else:
            kept.append(lines[at])
        at = end
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip() or None, parameters


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and lines[at + 1].strip().startswith("---")


def _block_end(lines: list[str], at: int, *, flush: bool = True) -> int:
    """Return the index where the block under `lines[at]` ends. With `flush`, the block may be unindented."""
    rest = [(i, line) for i, line in enumerate(lines[at + 1 :], at + 1) if line.strip()]
    if flush and rest and _indent(rest[0][1]) <= _indent(lines[at]):
        return next((i for i in range(at + 1, len(lines)) if not lines[i].strip()), len(lines))
    end = at + 1
    for i, line in rest:
        if _indent(line) <= _indent(lines[at]):
            break
        end = i + 1
    return end


def _entries(lines: list[str], entry: re.Pattern[str]) -> dict[str, str]:
    lines = [line for line in lines if line.strip()]
    found: list[tuple[str, list[str]]] = []
    for line in lines:
        if _indent(line) <= _indent(lines[0]) and (match := entry.match(line.strip())):
            found.append((match[1], [match[2].strip()]))
        elif found:
            found[-1][1].append(line.strip())
    return {name.strip(" \\*"): " ".join(text).strip() for names, text in found for name in names.split(",")}
