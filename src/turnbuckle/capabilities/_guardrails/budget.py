"""Tracks what a turn and its session have cost. The totals are stored, so they survive a resume."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any
from weakref import WeakKeyDictionary

from turnbuckle.exceptions import UsageLimitExceeded, UserError
from turnbuckle.hooks._methods import WrapRunHandler
from turnbuckle.messages import ModelMessage, ModelResponse
from turnbuckle.turn.envelope import envelope_of
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.run_context import RunContext, TurnServices
from turnbuckle.usage import RequestUsage, request_cost

_KEY = "cost"


class _Meter:
    """The cost so far of one turn and of its session, in dollars."""

    def __init__(self, ctx: RunContext[Any], counted: int) -> None:
        saved = ctx.turn.get_value(_KEY, {}, builtin=True)
        self.session = Decimal(saved.get("session", 0))
        self.turn = Decimal(saved["turn"] if saved.get("run_id") == ctx.run_id else 0)
        self.counted = counted
        """How many of the usage's requests are already in these sums, or came before this run."""
        self.unpriced: str | None = None


class CostLimits:
    """Enforces the cost limits. It keeps one `_Meter` for each running turn, so turns may overlap."""

    def __init__(
        self, turn: float | None, session: float | None, prices: Mapping[str, Sequence[float]]
    ) -> None:
        self._turn = None if turn is None else _dollars("max_turn_cost", turn)
        self._session = None if session is None else _dollars("max_session_cost", session)
        self._prices: dict[str, list[Decimal]] = {}
        for model in sorted(prices, key=len, reverse=True):
            if not isinstance(pair := prices[model], list | tuple) or len(pair) != 2:
                raise UserError(
                    f"The price of {model!r} is [input, output] for a million tokens, not {pair!r}."
                )
            self._prices[model] = [_dollars(f"The price of {model!r}", price) for price in pair]
        self._meters: WeakKeyDictionary[TurnServices, _Meter] = WeakKeyDictionary()

    async def around_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        self._meters[ctx.turn] = _Meter(ctx, len(ctx.usage.by_request))
        await self.check(ctx)
        try:
            result = await handler()
        finally:
            meter = await self._count(ctx)
        _check_priced(meter)
        return result

    async def check(self, ctx: RunContext[Any]) -> None:
        """Raise unless there is money left for another request."""
        meter = await self._count(ctx)
        _check_priced(meter)
        for scope, spent, limit in (
            ("turn", meter.turn, self._turn),
            ("session", meter.session + self._replies(ctx), self._session),
        ):
            if limit is not None and spent >= limit:
                raise UsageLimitExceeded(
                    f"This {scope} has cost ${spent:.4f}, which uses up its max_{scope}_cost of ${limit}. "
                    "Raise that to go on."
                )

    def _replies(self, ctx: RunContext[Any]) -> Decimal:
        """Return the cost of replies given while a call waited. Those runs store only their messages."""
        return ctx.messages.fold(self._add_replies, Decimal(0))

    def _add_replies(self, total: Decimal, messages: list[ModelMessage]) -> Decimal:
        for each in messages:
            if isinstance(each, ModelResponse) and envelope_of(each):
                total += self._cost(each.provider_name, each.model_name, each.usage) or 0
        return total

    async def _count(self, ctx: RunContext[Any]) -> _Meter:
        meter = self._meters.get(ctx.turn) or self._meters.setdefault(ctx.turn, _Meter(ctx, 0))
        new = ctx.usage.by_request[meter.counted :]
        meter.counted += len(new)
        for provider, model, usage in new:
            if (cost := self._cost(provider, model, usage)) is None:
                meter.unpriced = model or ctx.runtime
            else:
                meter.turn += cost
                meter.session += cost
        if new:
            await ctx.turn.set_value(
                _KEY, {"run_id": ctx.run_id, "turn": meter.turn, "session": meter.session}, builtin=True
            )
        return meter

    def _cost(self, provider: str | None, model: str | None, usage: RequestUsage) -> Decimal | None:
        given = next((pair for name, pair in self._prices.items() if (model or "").startswith(name)), None)
        if not usage.total_tokens and (given is None or any(given)):
            return usage.reported_cost  # no tokens means that they were not reported
        if given is None:
            return request_cost(provider, model, usage)
        return (given[0] * usage.input_tokens + given[1] * usage.output_tokens) / 1_000_000


def _check_priced(meter: _Meter) -> None:
    if meter.unpriced:
        raise UserError(
            f"The budget cannot be kept, because {meter.unpriced!r} has no known price or reports no usage. "
            f"Give prices={{{meter.unpriced!r}: [input, output]}} in dollars a million tokens, or [0, 0]."
        )


def _dollars(name: str, value: object) -> Decimal:
    try:
        if (amount := Decimal(str(value))).is_finite() and amount >= 0:
            return amount
    except InvalidOperation:
        pass
    raise UserError(f"{name} is a number of dollars from 0 up, not {value!r}.")
