"""Implements deferred loading: the catalogue, its loader tool, and finding past loads in the history.

A load changes nothing that was already sent, so the prompt cache stays valid. The catalogue stays as it is,
the instructions arrive as the tool's result, and the new tools go at the end of the list.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._calling import given_context, value_of
from turnbuckle.capabilities.abstract import Contribution, Instruction
from turnbuckle.exceptions import ModelRetry
from turnbuckle.hooks._compiler import in_capability
from turnbuckle.messages import MessageList, ModelMessage, ModelResponse, ToolReturnPart
from turnbuckle.tools import Tool
from turnbuckle.turn.run_context import RunContext

LOADER = "load_capability"
_LOADED = re.compile(r"Loaded (.+?)\. Its tools are now available\.")
SEARCHER = "search_tools"
_FOUND = re.compile(r"^- ([\w-]+)", re.MULTILINE)
"""A tool's name in a result of `search_tools`."""

Load: TypeAlias = tuple[str, str]
"""`LOADER` and a capability's id, or `SEARCHER` and the name of a tool that it found."""


def catalogue(deferred: Sequence[Contribution]) -> Instruction:
    """Return the catalogue as text, or as a function of the step if any description is a function."""
    descriptions = [part.description or "" for part in deferred]
    if not any(map(callable, descriptions)):
        return _listed(deferred, descriptions)
    sources = renderable(descriptions)

    async def at_this_step(ctx: RunContext[Any]) -> str:
        return _listed(deferred, [await value_of(source, ctx) for source in sources])

    return at_this_step


def _listed(deferred: Iterable[Contribution], descriptions: Iterable[object]) -> str:
    lines = [f"The following capabilities are deferred and can be loaded using the `{LOADER}` tool:"]
    for part, given in zip(deferred, descriptions, strict=True):
        description = " ".join(str(given or "").split())
        lines.append(f"- {part.id}: {description}" if description else f"- {part.id}")
    return "\n".join(lines)


def renderable(instructions: Iterable[Instruction]) -> list[Instruction]:
    return [given_context(each) if callable(each) else each for each in instructions]


async def render(instructions: Iterable[Instruction], ctx: RunContext[Any]) -> list[str]:
    """Return the texts of instructions that have been through `renderable`."""
    return [str(text) for each in instructions if (text := await value_of(each, ctx))]


def loader(parts: Sequence[Contribution]) -> Tool:
    deferred = {part.id: part for part in parts if part.deferred and part.id}
    instructions = {
        id: renderable(text for part in parts if part.waits_for[-1:] == (id,) for text in part.instructions)
        for id in deferred
    }

    async def load_capability(ctx: RunContext[Any], id: str) -> str:
        """Load a deferred capability, to get its instructions and tools.

        Args:
            id: The capability's id in the catalogue.
        """
        if id not in deferred:
            raise ModelRetry(f"There is no deferred capability {id!r:.80}. {did_you_mean(id, deferred)}")
        if outer := [other for other in deferred[id].within if other not in ctx.loaded_capability_ids]:
            raise ModelRetry(f"{id!r} is part of {outer[0]!r}. Load that first.")
        texts = await render(instructions[id], in_capability(ctx))
        return "\n\n".join([f"Loaded {id}. Its tools are now available.", *texts])

    return Tool(load_capability, takes_ctx=True, idempotent=True).replace(brings_grant=True)


def loads_in(messages: MessageList) -> tuple[Load, ...]:
    """Return what was loaded or found, in order. The scan is cached, so only new messages are read."""
    return messages.fold(_add_loads, _Scan()).loads


class _Scan(NamedTuple):
    loads: tuple[Load, ...] = ()
    last: ModelMessage | None = None


def _add_loads(scan: _Scan, messages: list[ModelMessage]) -> _Scan:
    loads = list(scan.loads)
    for asking, message in zip([scan.last, *messages], messages, strict=False):
        for result in message.parts:
            if type(result) is not ToolReturnPart or result.outcome != "success":
                continue
            if result.tool_name == SEARCHER:
                loads += ((SEARCHER, name) for name in _FOUND.findall(result.model_response_str()))
            elif result.tool_name == LOADER and (id := _loaded_by(result, message, asking)):
                loads.append((LOADER, id))
    return _Scan(tuple(dict.fromkeys(loads)), messages[-1])


def _loaded_by(result: ToolReturnPart, message: ModelMessage, asking: ModelMessage | None) -> str | None:
    # Read the result and not the call, since a hook may have skipped or changed the call.
    if said := _LOADED.search(result.model_response_str()):
        return said[1]
    if message.run_id is None and type(asking) is ModelResponse:  # a history written by hand
        calls = (call for call in asking.tool_calls if call.tool_call_id == result.tool_call_id)
        return next((str(call.args_as_dict().get("id")) for call in calls), None)
    return None
