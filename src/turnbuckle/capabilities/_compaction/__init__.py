"""`Compaction`: keeping a long session inside the model's context window."""

from __future__ import annotations

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from turnbuckle.capabilities._compaction.plan import Plan, Window
from turnbuckle.capabilities._compaction.sizes import BYTES_PER_TOKEN, fixed_tokens, tokens
from turnbuckle.capabilities._compaction.summary import summarise
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import ModelContextWindowExceededError, UserError
from turnbuckle.hooks._methods import WrapModelRequestHandler
from turnbuckle.llm import LLM
from turnbuckle.llm._wire import has_remote_effects
from turnbuckle.messages import MessageList, ModelResponse
from turnbuckle.models import Model, ModelRequestContext
from turnbuckle.turn.run_context import RunContext, TurnServices

_KEY = "compaction"
_MAX_SCALE = 2.5
_SHORTEST_CLIP = 200


class Compaction(AbstractCapability[Any]):
    """Shortens the history that is sent once it fills `threshold` of the room in the context window.

    The stored transcript never changes. Old tool results are cleared first. If that frees too little, `model`
    (by default the agent's) summarises all but the latest messages, which fill `keep` of the room. A
    provider's context overflow error also triggers compaction, and the request is then retried.
    """

    description = "Shorten the conversation when it grows too long."
    observes_only = True

    def __init__(
        self,
        context_window: int | None = None,
        *,
        threshold: float = 0.8,
        keep: float = 0.25,
        model: str | Model | None = None,
        summary_instructions: str | None = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        if context_window is not None and (type(context_window) is not int or context_window < 1):
            raise UserError(f"context_window is a whole number of tokens, not {context_window!r}.")
        if not 0 <= keep < threshold <= 1:
            raise UserError(
                "keep and threshold are shares of the window, with 0 <= keep < threshold <= 1, "
                f"not keep={keep!r} and threshold={threshold!r}."
            )
        self._context_window = context_window
        self._threshold = threshold
        self._keep = keep
        self._model = LLM(model) if isinstance(model, str) else model
        self._instructions = summary_instructions
        self._looked_up: tuple[Model | None, int | None] = None, None
        self._windows: WeakKeyDictionary[TurnServices, Window] = WeakKeyDictionary()

    def get_required_features(self) -> list[RuntimeCapability]:
        return [RuntimeCapability.CONTEXT_COMPACTION]

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        request, history = request_context, MessageList(request_context.messages)
        window = self._windows.get(ctx.turn)
        if window is None or not window.extend(history):
            window = self._windows[ctx.turn] = Window(
                history, Plan.restore(ctx.turn.get_value(_KEY, builtin=True), history)
            )
        room = await self._room(request, window)
        if room and window.tokens > self._threshold * room:
            window = await self._compact(ctx, request, window, room)
        while True:
            try:
                return await handler(replace(request, messages=window.messages))
            except ModelContextWindowExceededError:
                if has_remote_effects(request.model_request_parameters):
                    raise
                refused = window.tokens
                window = await self._compact(ctx, request, window, int(refused * 0.8))
                if window.tokens >= refused:
                    raise

    async def _room(self, request: ModelRequestContext, window: Window) -> int | None:
        """Return how many tokens the messages may take, as `Window.tokens` counts them."""
        model, size = request.model, self._context_window
        if size is None:
            known, size = self._looked_up
            if known is not model:
                size = await asyncio.to_thread(lambda: model.context_window)
                self._looked_up = model, size
        if size is None:
            return None
        answer = min(request.model_settings.get("max_tokens") or 0, size // 2)
        fixed, (estimated, counted) = request.model_request_parameters.derive(fixed_tokens), window.measured
        # Cap the correction, since the provider's count may include what it added, such as search results.
        scale = min(max(counted / (estimated + fixed), 1), _MAX_SCALE)
        return max(int((size - answer) / scale) - fixed, size // 10)

    async def _compact(
        self, ctx: RunContext[Any], request: ModelRequestContext, window: Window, room: int
    ) -> Window:
        """Compact to well below the threshold, so that the cached prefix stays valid for many steps."""
        history, before = window.history, window.plan
        recent = window.recent_start(self._keep * room)
        plan = replace(before, cleared=max(recent, before.cleared), made_at=len(history))
        shorter = Window(history, plan)
        older = shorter.messages[: len(shorter.messages) - (len(history) - recent)]
        # Summarise only if that saves more than the summary takes.
        worthwhile = recent > plan.cut and sum(older.derive(tokens)) > room / 5
        if worthwhile and shorter.tokens > (self._keep + self._threshold) / 2 * room:
            model = self._model or request.model
            old = history[plan.cut : recent]
            summary = await summarise(ctx, model, self._instructions, plan.summary, old, room)
            plan = plan.summarised(history, recent, summary, room)
            shorter = Window(history, plan)
        clip = room * BYTES_PER_TOKEN
        while shorter.tokens > self._threshold * room and (clip := clip // 2) >= _SHORTEST_CLIP:
            plan = replace(plan, clip=clip, clipped=len(history))
            shorter = Window(history, plan)
        if shorter.tokens >= window.tokens and plan.cut == before.cut:
            return window
        await ctx.turn.set_value(_KEY, plan, builtin=True)
        self._windows[ctx.turn] = shorter
        return shorter
