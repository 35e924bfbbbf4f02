"""Rules that keep a transcript valid for every provider."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from turnbuckle._text import new_id
from turnbuckle.exceptions import UserError
from turnbuckle.gate._authority import Authority
from turnbuckle.host._compiled import CompiledAgent
from turnbuckle.host._results import closing_result
from turnbuckle.llm._encoding import readable
from turnbuckle.messages import (
    Media,
    MessageList,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from turnbuckle.messages._parts import has_files
from turnbuckle.tools import Tool
from turnbuckle.turn.run_context import RunContext

_NOT_SHOWN = "[The tool returned a file of type {}, but this runtime cannot show you files.]"


def prompt_message(prompt: str | Sequence[UserContent], run_id: str | None) -> ModelRequest:
    if not isinstance(prompt, str):
        prompt = [prompt] if isinstance(prompt, Media) else prompt
        if not isinstance(prompt, list | tuple) or not all(isinstance(item, UserContent) for item in prompt):
            raise UserError(f"A prompt is text, or a list of text and files, not {prompt!r:.80}.")
    part = UserPromptPart(prompt)
    text = prompt if isinstance(prompt, str) else part.text
    if not (text.strip() or has_files(part)):
        raise UserError("The prompt is empty. Say what the agent should do.")
    return ModelRequest((part,), run_id=run_id)


def prompt_in(message: ModelMessage) -> str | Sequence[UserContent] | None:
    for part in message.parts:
        if type(part) is UserPromptPart:
            return part.content
    return None


def has_media(message: ModelMessage) -> bool:
    for part in message.parts:
        if type(part) is UserPromptPart and has_files(part):
            return True
        if type(part) is ToolReturnPart and part.files:
            return True
    return False


def without_files(result: ToolResultPart) -> ToolResultPart:
    """Return a result for a runtime that takes no files. Text files become text, and others notes."""
    if type(result) is not ToolReturnPart or not result.files:
        return result
    texts = [
        item if isinstance(item, str) else _NOT_SHOWN.format(item.media_type or "unknown")
        for item in readable(result.files)
    ]
    return replace(result, content="\n".join([result.model_response_str(), *texts]), files=())


def closed(history: MessageList) -> MessageList:
    """Return a caller's history with a result for each unanswered call at its end, so those never run."""
    last = history[-1] if history else None
    if isinstance(last, ModelResponse) and (calls := last.tool_calls):
        return history.appended(ModelRequest([closing_result(call, None) for call in calls]))
    return history


def with_own_ids(response: ModelResponse, ctx: RunContext[Any]) -> ModelResponse:
    """The response with the turn's id, and a new id for each call whose own is empty or already used."""
    parts, history, seen = response.parts, ctx.messages, set()
    for index, part in enumerate(response.parts):
        if type(part) is ToolCallPart:
            if not part.tool_call_id or part.tool_call_id in seen or history.has_call_id(part.tool_call_id):
                parts = (*parts[:index], replace(part, tool_call_id=new_id("call")), *parts[index + 1 :])
            seen.add(part.tool_call_id)
    return replace(response, parts=parts, run_id=ctx.run_id)


def untrusted_in(
    history: Iterable[ModelMessage], compiled: CompiledAgent, authority: Authority
) -> tuple[str, ...]:
    """Return the untrusted sources in a passed-in history.

    It has no labels, so only the agent's trusted tools are trusted.
    """
    if not authority.heeds_labels:
        return ()
    parts = (part for message in history for part in message.parts)
    names = (part.tool_name for part in parts if isinstance(part, ToolResultPart) and part.tool_name)
    outputs = {tool.name for tool in compiled.output.tools}
    return tuple(
        name
        for name in dict.fromkeys(names)
        if name not in outputs
        and ((bound := compiled.bound_tools.get(name)) is None or _may_relay(bound.tool, authority))
    )


def _may_relay(tool: Tool, authority: Authority) -> bool:
    """Whether the tool may pass on what other tools read, as a delegation, script or note search does."""
    passes_on = tool.brings_grant or "memory.read" in tool.effects
    return passes_on or tool.untrusted or authority.distrusts(tool.effects)
