"""Checks whether a response with no tool calls is a usable answer, and extracts its JSON."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import msgspec

from turnbuckle.messages import ModelResponse
from turnbuckle.turn.definitions import ModelRequestParameters

MISTAKE = "mistake"
"""The entry of a response's `provider_details` that says why the provider found the response invalid."""

_OPENING_FENCE = r"```(?:json[c5]?|javascript|js)?[ \t]*(?:\r?\n|(?=[{\[]))"
# What chat templates put before a call. It shows in the text when the server has no parser for the template.
_CALL_MARKER = r"<tool_call>|<function_call>|<\|tool_call\|>|<\|python_tag\|>|\[TOOL_CALLS\]|(?=<function=)"
_NAME_AFTER_MARKER = r"\s*(?:<function=|\[?\s*\{\s*\"name\"\s*:\s*\")?([\w-]+)"
_ARGUMENT_KEYS = frozenset({"arguments", "parameters", "args", "input"})
_CALL_KEYS = _ARGUMENT_KEYS | {"name", "type", "id"}


def json_in(text: str) -> str:
    """`text` without a code fence, which may never be closed, and without the prose outside that fence."""
    text = text.strip()
    if not text.startswith("{") and (opening := re.search(_OPENING_FENCE, text, re.IGNORECASE)):
        text = text[opening.end() :]
    if "`" not in text or _parsed(text) is not msgspec.UNSET:  # a string in the value may hold a fence
        return text
    for inside in (text.rstrip("`"), text.rpartition("```")[0]):
        if _parsed(inside) is not msgspec.UNSET:
            return inside.rstrip()
    return text.rpartition("```")[0] or text


def mistake_in(response: ModelResponse, parameters: ModelRequestParameters) -> str | None:
    """Return the retry message for a response that is not a usable answer, or None if it is one."""
    if mistake := (response.provider_details or {}).get(MISTAKE):
        return str(mistake)
    text = response.text or ""
    if not (parameters.tools or parameters.output_object) or not ("{" in text or "<" in text):
        return None
    name = _call_written_as_text(text, parameters)
    if name is None:
        return None
    if parameters.output_object and all(tool.name != name for tool in parameters.tools):
        return f"There is no tool {name!r:.80}. Answer with the JSON object itself, and not with a call."
    return f"You wrote a call of {name!r:.80} as text, so nothing ran. Make a real tool call."


def _call_written_as_text(text: str, parameters: ModelRequestParameters) -> str | None:
    offered = {tool.name for tool in parameters.tools}
    schemas = [tool.parameters_json_schema for tool in parameters.output_tools]
    schemas += [parameters.output_object.json_schema] if parameters.output_object else []
    is_prose = parameters.allow_text_output and not parameters.output_object
    # Prose may quote a call in order to explain it, so there the call has to be the whole text.
    if not is_prose or text.lstrip().startswith(("{", "[", "```")):
        value = _parsed(json_in(text))
        if value is not msgspec.UNSET:
            fields = {name for schema in schemas for name in schema.get("properties", ())}
            name = _name_called(value, fields)
            # A typed output would ignore the unknown keys, and be made of its defaults.
            return name if name in offered or not is_prose else None
    for marker in re.finditer(_CALL_MARKER, text.partition("`")[0]):
        if (named := re.compile(_NAME_AFTER_MARKER).match(text, marker.end())) and named[1] in offered:
            return named[1]
    return None


def _name_called(value: Any, output_fields: Collection[str]) -> str | None:
    """The tool that `value` calls, unless the agent's output is meant to have that very shape."""
    for wrapper in ("tool_calls", None, "tool_call", "function"):
        if wrapper is None:
            value = value[0] if isinstance(value, list) and value else value
        elif isinstance(value, dict) and wrapper in value and wrapper not in output_fields:
            value = value[wrapper]
    if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
        return None
    arguments = value.keys() & _ARGUMENT_KEYS
    is_call = arguments and value.keys() <= _CALL_KEYS and arguments.isdisjoint(output_fields)
    return name if is_call else None


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return msgspec.UNSET
