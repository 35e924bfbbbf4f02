"""Converts a server's tool names and results to ours."""

from __future__ import annotations

import base64
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from turnbuckle._text import to_json
from turnbuckle.capabilities._bounded import clip
from turnbuckle.capabilities._mcp.endpoint import Server, digest
from turnbuckle.gate._failures import FailedInDoubt
from turnbuckle.messages import BinaryContent, ToolReturn

if TYPE_CHECKING:
    from mcp import types

MAX_NAME = 64
MAX_IMAGE_BYTES = 20 * 2**20
"""The limit for all the images of one result together."""

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""The image types that every provider with image input accepts."""


def legal(name: str) -> str:
    """Return `name` in characters that every provider allows. Gemini refuses a leading digit."""
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])|^$", "_", name)


def prefixes(servers: Sequence[str]) -> list[str]:
    """Return a distinct tool prefix for each server."""
    plain = [legal(name)[: MAX_NAME // 2] for name in servers]
    return [
        prefix if prefix == name or plain.count(prefix) == 1 else f"{prefix}_{digest(name)}"
        for name, prefix in zip(servers, plain, strict=True)
    ]


def tool_name(prefix: str | None, name: str, all_prefixes: Collection[str]) -> str:
    """Return a tool's name. It does not depend on other tools, so it is stable as servers change."""
    wanted = f"{prefix}_{name}" if prefix else name
    # The server "a" with the tool "b_c" must not take the name of the server "a_b" with the tool "c".
    taken = any(len(other) > len(prefix or "") and wanted.startswith(f"{other}_") for other in all_prefixes)
    if wanted == legal(wanted) and len(wanted) <= MAX_NAME and not taken:
        return wanted
    suffix = digest(prefix, name)
    return f"{legal(wanted)[: MAX_NAME - len(suffix) - 1]}_{suffix}"


def tool_result(result: types.CallToolResult, max_output: int, server: Server) -> Any:
    texts: list[str] = []
    images: list[BinaryContent] = []
    for block in result.content:
        item = _read_block(block, MAX_IMAGE_BYTES - sum(len(image.data) for image in images))
        if isinstance(item, str):
            texts.append(item)
        else:
            images.append(item)
    value: Any = "\n".join(texts)
    structured = result.structured_content
    if result.is_error:
        said = value or (structured and to_json(structured).decode())
        said = said and server.resolved().scrubbed(said)  # it may quote the request, with its credentials
        raise FailedInDoubt(clip(said or "The tool failed, and its server did not say why.", max_output))
    # If there are non-text blocks, the structured form repeats their bytes in base64, so leave it out.
    if structured is not None and all(block.type == "text" for block in result.content):
        value = _with_structure(structured, texts)
    text = value if isinstance(value, str) else to_json(value).decode()
    if len(text) > max_output:
        value = clip(text, max_output)
    return ToolReturn(value or "The result is attached.", images) if images else value


def _with_structure(structured: Any, texts: list[str]) -> Any:
    """Return the structured value, along with any text that does not just repeat it."""
    # Servers must send an object, so they wrap any other value.
    wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    value = structured["result"] if wrapped else structured
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    known = {msgspec.json.encode(each, order="sorted") for each in (structured, value, *parts)}

    def repeats(text: str) -> bool:
        with suppress(msgspec.DecodeError, RecursionError):
            if msgspec.json.encode(msgspec.json.decode(text), order="sorted") in known:
                return True
        return msgspec.json.encode(text) in known

    more = [text for text in texts if not repeats(text)]
    return [value, *more] if more else value


def _read_block(block: types.ContentBlock, room: int) -> str | BinaryContent:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[A link to {block.name}: {block.uri}]"
    holder: Any = block.resource if block.type == "resource" else block
    if isinstance(text := getattr(holder, "text", None), str):
        return text
    kind = (holder.mime_type or "unknown type").lower()
    try:
        data = base64.b64decode(holder.blob if block.type == "resource" else holder.data)
    except ValueError:
        return f"[Damaged data of {kind} is left out.]"
    if kind in _IMAGES and 0 < len(data) <= room:
        return BinaryContent(data, kind)
    if kind.startswith("text/") or kind == "application/json":
        return data.decode("utf-8", "replace")
    return f"[{len(data):,} bytes of {kind} are left out.]"
