"""Deferred loading: the catalogue, the tool that loads from it, and reading loads back from history.

A load changes nothing that was already sent. The catalogue stays as it is, the instructions arrive
as the tool's result, and the new tools go at the end of the list.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from inspect import isawaitable, signature
from typing import Any

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities.abstract import Contribution, Instruction
from turnbuckle.exceptions import ModelRetry
from turnbuckle.messages import MessageList, ModelResponse, ToolReturnPart
from turnbuckle.tools import Tool
from turnbuckle.turn.run_context import RunContext

LOADER = "load_capability"


def catalogue(deferred: Iterable[Contribution]) -> str:
    lines = [f"The following capabilities are deferred and can be loaded using the `{LOADER}` tool:"]
    for part in deferred:
        description = " ".join((part.description or "").split())
        lines.append(f"- {part.id}: {description}" if description else f"- {part.id}")
    return "\n".join(lines)


async def render(instructions: Iterable[Instruction], ctx: RunContext[Any]) -> list[str]:
    texts = []
    for instruction in instructions:
        text: Any = instruction
        if callable(instruction):
            text = instruction(ctx) if signature(instruction).parameters else instruction()
            text = await text if isawaitable(text) else text
        if text:
            texts.append(str(text))
    return texts


def loader(parts: Sequence[Contribution]) -> Tool:
    deferred = {part.id: part for part in parts if part.deferred and part.id}

    async def load_capability(ctx: RunContext[Any], id: str) -> str:
        """Load a deferred capability, to get its instructions and tools.

        Args:
            id: The capability's id in the catalogue.
        """
        if id not in deferred:
            raise ModelRetry(f"There is no deferred capability {id!r}. {did_you_mean(id, deferred)}")
        if outer := [other for other in deferred[id].within if other not in ctx.loaded_capability_ids]:
            raise ModelRetry(f"{id!r} is part of {outer[0]!r}. Load that first.")
        mine = (part for part in parts if part.waits_for[-1:] == (id,))
        texts = await render((text for part in mine for text in part.instructions), ctx)
        return "\n\n".join([f"Loaded {id}. Its tools are now available.", *texts])

    return Tool(load_capability, takes_ctx=True, idempotent=True).replace(brings_grant=True)


def loads_in(messages: MessageList, start: int) -> Iterable[str]:
    """The ids whose loads succeeded in `messages[start:]`, in order."""
    for index in range(max(start, 1), len(messages)):
        for result in messages[index].parts:
            if type(result) is ToolReturnPart and result.tool_name == LOADER and result.outcome == "success":
                asking = next((m for m in _back_from(messages, index) if type(m) is ModelResponse), None)
                for call in asking.tool_calls if asking else ():
                    if call.tool_call_id == result.tool_call_id:
                        yield str(call.args_as_dict().get("id"))


def _back_from(messages: MessageList, index: int) -> Iterable[Any]:
    return (messages[position] for position in range(index - 1, -1, -1))
