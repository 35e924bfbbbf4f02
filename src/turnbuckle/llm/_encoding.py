"""Helpers that the writers of all four wire formats share."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import Raw, Struct

from turnbuckle._text import to_json
from turnbuckle.messages import (
    BinaryContent,
    FilePart,
    MessageList,
    ModelMessage,
    ModelResponsePart,
    NativeToolReturnPart,
    RetryPromptPart,
    SystemPromptPart,
    TextPart,
    ToolResultPart,
    ToolReturnPart,
    UserContent,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import AbstractNativeTool

Json: TypeAlias = dict[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh")


def system_prompts(messages: MessageList, parameters: ModelRequestParameters) -> list[str]:
    return list(filter(None, [parameters.instructions, *messages.derive(_system_text)]))


def _system_text(message: ModelMessage) -> str:
    return "\n\n".join([part.content for part in message.parts if type(part) is SystemPromptPart]).strip()


class Entries(Struct, frozen=True):
    """A JSON array whose entries are already encoded."""

    encoded: Sequence[bytes]
    leading: Sequence[bytes] = ()
    """Entries that go before the others."""


def json_array(entries: Sequence[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(entries))


def take(settings: Json, names: Mapping[str, str]) -> Json:
    """Remove these settings, and return them under the names that the wire gives them."""
    return {names[name]: settings.pop(name) for name in list(settings) if name in names}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def options(tool: AbstractNativeTool, names: Sequence[str]) -> Json:
    """Return those of the tool's options in `names` that are set."""
    return {
        name: value for name in names if (value := getattr(tool, name)) is not None and value is not False
    }


def nearest(effort: str, offered: Sequence[str]) -> str:
    """The lowest effort on offer that is at least `effort`, or else the highest."""
    higher = (*EFFORTS[EFFORTS.index(effort) :], "max")
    return next((level for level in higher if level in offered), offered[-1])


def kind_of(file: UserContent) -> str:
    return file.media_type if isinstance(file, BinaryContent) else type(file).__name__


def file_note(file: UserContent) -> str:
    """What a model is told in place of a file."""
    return f"[A file that you cannot read was left out here: {kind_of(file)}]"


def files_of(part: ToolResultPart) -> Sequence[UserContent]:
    return part.files if isinstance(part, ToolReturnPart) else ()


def is_failure(part: ToolResultPart) -> bool:
    return isinstance(part, RetryPromptPart) or part.outcome != "success"


def readable(items: Sequence[UserContent]) -> list[UserContent]:
    """`items` without blank text, and with text files as text, which every format takes."""
    kept: list[UserContent] = []
    for item in items:
        if isinstance(item, BinaryContent) and re.match(r"text/|.*[/+-](json|xml|yaml)\b", item.media_type):
            encoding = "utf-16" if item.data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            item = f"File {item.identifier or item.media_type}:\n{item.data.decode(encoding, 'replace')}"
        if not isinstance(item, str) or item.strip():
            kept.append(item)
    return kept


def as_text(part: ModelResponsePart) -> str:
    """Return a plain-text stand-in for a part that cannot be sent back in its original form.

    Searches are left out, since the answer holds what they found. Calls that had effects are kept, so that
    the model does not repeat them.
    """
    if isinstance(part, TextPart):
        return part.content
    if isinstance(part, FilePart):
        return f"[I made a file of type {part.content.media_type}.]\n"
    if isinstance(part, NativeToolReturnPart) and part.tool_name.startswith(("mcp_server", "code_execution")):
        return f"[I ran {part.tool_name}, which returned: {to_json(part.content).decode()}]\n"
    return ""
