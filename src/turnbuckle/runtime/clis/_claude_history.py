"""A transcript in the forms that Claude Code takes: a session file, and messages on its input."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from uuid import uuid4

from turnbuckle._text import new_id, to_json
from turnbuckle.messages import (
    MessageList,
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.runtime.clis._conversation import images_in, is_failure
from turnbuckle.runtime.clis._process import Json


def split_history(messages: MessageList, tool_name: Callable[[str], str]) -> tuple[list[Json], list[Json]]:
    """The finished exchanges, and the rest, which starts and ends with the user.

    A session file loads at once, but Claude Code adds words of its own to one that ends mid-exchange.
    """
    turns: list[Json] = []
    turn: Json
    for message in messages:
        if not (blocks := list(_blocks(message, tool_name))):
            continue
        if not isinstance(message, ModelResponse):
            turn = {"role": "user", "content": blocks}
        else:
            model = message.model_name or "unknown"
            turn = {"role": "assistant", "content": blocks, "id": new_id("msg"), "model": model}
        if turns and turns[-1]["role"] == turn["role"]:
            turns[-1]["content"] += blocks
        else:
            turns.append(turn)
    if turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": list(_text("Begin."))})
    if turns[-1]["role"] == "assistant":
        turns.append({"role": "user", "content": list(_text("Carry on."))})
    finished = 0
    for count, turn in enumerate(turns, 1):
        if turn["role"] == "assistant" and all(block["type"] == "text" for block in turn["content"]):
            finished = count
    return turns[:finished], turns[finished:]


def session_file(turns: list[Json]) -> bytes:
    shared = {"sessionId": str(uuid4()), "timestamp": "2000-01-01T00:00:00Z"}
    ids = [None, *(str(uuid4()) for _ in turns)]
    return b"".join(
        to_json({**shared, "type": turn["role"], "message": turn, "parentUuid": parent, "uuid": id}) + b"\n"
        for turn, parent, id in zip(turns, ids, ids[1:], strict=False)
    )


def files_seen(messages: Iterable[ModelMessage]) -> dict[str, int]:
    """Return the files that Claude Code's tools read or wrote, with the last access in epoch milliseconds.

    Claude Code compares that with each file's time, so one that has changed since must be read again.
    """
    paths: dict[str, str] = {}
    seen = {}
    for message in messages:
        for part in message.parts:
            if isinstance(part, ToolCallPart) and part.tool_name in ("Read", "Write", "Edit"):
                paths[part.tool_call_id] = str(part.args_as_dict().get("file_path"))
            elif isinstance(part, ToolReturnPart) and part.tool_call_id in paths and not is_failure(part):
                seen[paths[part.tool_call_id]] = int(message.timestamp.timestamp() * 1000)
    return seen


def _blocks(message: ModelMessage, tool_name: Callable[[str], str]) -> Iterator[Json]:
    for part in message.parts:
        images = [
            {"type": "image", "source": {"type": "base64", "media_type": i.media_type, "data": i.base64}}
            for i in images_in(part)
        ]
        match part:
            case UserPromptPart():
                yield from (*images, *_text(part.text))
            case RetryPromptPart(tool_name=None):
                yield from _text(part.model_response_str())
            case TextPart():
                yield from _text(part.content)
            case ToolCallPart():
                call = {"name": tool_name(part.tool_name), "input": part.args_as_dict()}
                yield {"type": "tool_use", "id": _id(part.tool_call_id), **call}
            case ToolReturnPart() | RetryPromptPart():
                result = {
                    "content": [*_text(part.model_response_str()), *images],
                    "is_error": is_failure(part),
                }
                yield {"type": "tool_result", "tool_use_id": _id(part.tool_call_id), **result}


def _text(text: str) -> Iterator[Json]:
    if text.strip():  # the API refuses a blank block
        yield {"type": "text", "text": text}


def _id(call_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", lambda other: f"-{ord(other[0]):x}-", call_id)
