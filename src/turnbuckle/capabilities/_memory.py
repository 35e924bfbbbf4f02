"""`Memory`: notes that outlive a session, in the agent's store."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable
from typing import Any

from turnbuckle.capabilities._calling import value_of
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import ModelRetry, ToolFailed, UserError
from turnbuckle.tools import Tool
from turnbuckle.toolsets import FunctionToolset
from turnbuckle.turn.notes import mark, marks_namespace, tenant_namespace
from turnbuckle.turn.run_context import RunContext

MAX_NOTE = 2000
MAX_NAMESPACE = 200

_UNTRUSTED_NOTE = "a note that was written after untrusted text"


class Memory(AbstractCapability[Any]):
    """Adds the tools `search_memory` (effect `memory.read`), `remember` and `forget` (`memory.write`).

    The tools' target is the namespace, which the model can neither see nor choose. If the namespace is a
    function, it is called once for each run. Each tenant has its own notes within a namespace. This
    capability adds no grant.

    If a session had read untrusted text when it wrote a note, each session that finds the note is labelled as
    having read untrusted text too.
    """

    description = "Search, add to and correct notes that are kept between conversations."

    def __init__(
        self,
        namespace: str | Callable[[RunContext[Any]], str | Awaitable[str]] = "default",
        *,
        read_only: bool = False,
        max_results: int = 10,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        if type(max_results) is not int or not 1 <= max_results <= 100:
            raise UserError(f"max_results is a whole number from 1 to 100, not {max_results!r}.")
        self._source = namespace
        self._namespace = "" if callable(namespace) else _checked(namespace)
        self._read_only = read_only
        self._max_results = max_results

    @staticmethod
    def stored_namespace(namespace: str, tenant: str | None) -> str:
        """Return the namespace that a store's `remember`, `search` and `forget` use for a tenant's notes."""
        return tenant_namespace(namespace, tenant)

    def _stored_for(self, ctx: RunContext[Any]) -> str:
        return tenant_namespace(self._namespace, ctx.principal.tenant if ctx.principal else None)

    def _varies_by_run(self) -> bool:
        return callable(self._source) or type(self).for_run is not Memory.for_run

    async def for_run(self, ctx: RunContext[Any]) -> Memory:
        fresh = copy.copy(self)
        fresh._namespace = _checked(await value_of(self._source, ctx))
        return fresh

    def get_required_features(self) -> list[RuntimeCapability]:
        return [RuntimeCapability.MEMORY_MANAGEMENT]

    def get_instructions(self) -> str:
        reading = "You have notes from earlier conversations. Search them when they could bear on the task."
        return reading if self._read_only else f"{reading} Remember what will matter again, but no secrets."

    def get_toolset(self) -> FunctionToolset[Any]:
        def target(_: object) -> str:
            return self._namespace

        tools: list[Tool] = [
            Tool(self._search, name="search_memory", effects="memory.read", target=target, idempotent=True),
            Tool(self._remember, name="remember", effects="memory.write", target=target),
            Tool(self._forget, name="forget", effects="memory.write", target=target, idempotent=True),
        ]
        return FunctionToolset(tools[:1] if self._read_only else tools)

    async def _search(self, ctx: RunContext[Any], query: str) -> list[dict[str, str]] | str:
        """Find notes that share words with the query, best first.

        Args:
            query: Words that the note would contain.
        """
        store, namespace = ctx.turn.store, self._stored_for(ctx)
        notes = await store.search(namespace, query[:MAX_NOTE], limit=self._max_results)
        marks = " ".join(mark(note.text) for note in notes)
        if marks and await store.search(marks_namespace(namespace), marks, limit=1):
            await ctx.turn.label(_UNTRUSTED_NOTE)
        found = [{"id": n.id, "date": f"{n.created_at:%Y-%m-%d}", "text": n.text[:MAX_NOTE]} for n in notes]
        return found or "No note has those words."

    async def _remember(self, ctx: RunContext[Any], text: str) -> str:
        """Keep a note for later conversations.

        Args:
            text: One fact, in words that make sense without this conversation.
        """
        store, namespace, text = ctx.turn.store, self._stored_for(ctx), text.strip()
        if not 0 < len(text) <= MAX_NOTE:
            raise ModelRetry(f"A note is 1 to {MAX_NOTE} characters, and this has {len(text)}.")
        note = next((note for note in await store.search(namespace, text) if note.text == text), None)
        if note is None:
            # Store the untrusted mark first, so that a crash cannot leave the note unmarked.
            if ctx.turn.labels:
                await store.remember(marks_namespace(namespace), mark(text))
            note = await store.remember(namespace, text)
        return f"Remembered as {note.id}."

    async def _forget(self, ctx: RunContext[Any], id: str) -> str:
        """Delete a note that is wrong or no longer wanted.

        Args:
            id: The note's id, as a search gives it.
        """
        if not await ctx.turn.store.forget(self._stored_for(ctx), id):
            raise ToolFailed(f"There is no note {id!r:.80}. Search to find its id.")
        return "Forgotten."


def _checked(namespace: object) -> str:
    if not (isinstance(namespace, str) and 0 < len(namespace) <= MAX_NAMESPACE and namespace.isprintable()):
        raise UserError(
            f"A memory namespace is 1 to {MAX_NAMESPACE} printable characters, not {namespace!r:.80}."
        )
    return namespace
