"""Turns a list of hooks into chains.

For hooks A then B a stage runs: wrap A, wrap B, before A, before B, the step, error B, error A (on
failure), after B, after A. A point or stage with no hooks compiles to None, and its caller makes
the bare call.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from turnbuckle.exceptions import Signal, UserError
from turnbuckle.hooks._hook import Fire, Hook, Values
from turnbuckle.hooks._table import POINTS, STAGES, Point, Stage
from turnbuckle.turn.pending import DeferredToolRequests, DeferredToolResults, ToolApproved
from turnbuckle.turn.run_context import RunContext

Context = RunContext[Any]


def combine(point: Point, hooks: Iterable[Hook]) -> Fire | None:
    """Return one function that fires the hooks registered for `point` in order, or None if there are none."""
    mine = [hook for hook in hooks if hook.point is point]
    if not mine:
        return None
    return _PHASES[point.phase](point, mine[::-1] if point.phase in ("after", "error") else mine)


def _applies(hook: Hook, ctx: Context, values: Values) -> bool:
    if hook.waits_for and not ctx.loaded_capability_ids.issuperset(hook.waits_for):
        return False
    return hook.tools is None or values["call"].tool_name in hook.tools


def _checked(hook: Hook, result: Any) -> Any:
    wanted = hook.point.returns
    if wanted is None or isinstance(result, wanted):
        return result
    name = getattr(wanted, "__name__", None) or " or ".join(kind.__name__ for kind in wanted.__args__)
    raise UserError(f"The {hook.point.name} hook {hook.name!r} returned {type(result).__name__}, not {name}.")


def _in_turn(point: Point, hooks: Sequence[Hook]) -> Fire:
    key, may_be_none = point.passes_on, point.returns is None

    async def fire(ctx: Context, values: Values) -> Any:
        for hook in hooks:
            if _applies(hook, ctx, values):
                result = hook.call(ctx, values)
                if isawaitable(result):
                    result = await result
                if key and result is not values[key] and (may_be_none or result is not None):
                    values[key] = _checked(hook, result)
        return values[key] if key else None

    return fire


def _until_recovered(point: Point, hooks: Sequence[Hook]) -> Fire:
    async def fire(ctx: Context, values: Values) -> Any:
        for hook in hooks:
            if _applies(hook, ctx, values):
                try:
                    result = hook.call(ctx, values)
                    return _checked(hook, await result if isawaitable(result) else result)
                except Exception as error:
                    if point.stage and not _is_failure(point.stage, error):
                        raise
                    values["error"] = error
        raise values["error"]

    return fire


def _is_failure(stage: Stage, error: Exception) -> bool:
    return not isinstance(error, Signal) or type(error) is stage.failure


def _nested(point: Point, hooks: Sequence[Hook]) -> Fire:
    key = point.stage.value if point.stage else None

    async def fire(ctx: Context, values: Values, depth: int = 0) -> Any:
        while depth < len(hooks) and not _applies(hooks[depth], ctx, values):
            depth += 1
        if depth == len(hooks):
            return await (values["handler"](values[key]) if key else values["handler"]())

        def handler(*given: Any, **named: Any) -> Awaitable[Any]:
            changed = {key: given[0]} if key and given else named
            return fire(ctx, {**values, **changed}, depth + 1)

        result = hooks[depth].call(ctx, {**values, "handler": handler})
        while hasattr(result, "__await__"):  # a plain function returns the handler's coroutine
            result = await result
        return _checked(hooks[depth], result)

    return fire


def _until_answered(point: Point, hooks: Sequence[Hook]) -> Fire:
    async def fire(ctx: Context, values: Values) -> DeferredToolResults:
        merged, waiting = DeferredToolResults(), values["requests"]
        for hook in hooks:
            given = hook.call(ctx, {"requests": waiting}) if waiting else None
            given = await given if isawaitable(given) else given
            if given is None:
                continue
            if not isinstance(given, DeferredToolResults):
                given = DeferredToolResults(dict(given))
            given = _without_idle_approvals(given, waiting)
            merged = DeferredToolResults(given.approvals | merged.approvals, given.calls | merged.calls)
            answered = merged.approvals.keys() | merged.calls.keys()
            waiting = DeferredToolRequests(c for c in waiting if not {c.id, c.tool_call_id} & answered)
        return merged

    return fire


def _without_idle_approvals(given: DeferredToolResults, calls: DeferredToolRequests) -> DeferredToolResults:
    """Drop a handler's approvals that cannot count, so those calls go to the next handler or to a person."""
    by_key = {key: call for call in calls for key in (call.tool_call_id, call.id)}

    def counts(key: str, answer: object) -> bool:
        approval = ToolApproved() if answer is True else answer
        if key not in by_key or not isinstance(approval, ToolApproved):
            return True
        call = by_key[key]
        return (approval.repeat or not call.repeats) and bool(approval.principal or not call.reviews)

    return DeferredToolResults(
        {key: answer for key, answer in given.approvals.items() if counts(key, answer)},
        {key: r for key, r in given.calls.items() if not isinstance(r, ToolApproved) or counts(key, r)},
    )


def _piped(point: Point, hooks: Sequence[Hook]) -> Fire:
    async def through(hook: Hook, ctx: Context, stream: AsyncIterable[Any]) -> AsyncIterator[Any]:
        result = hook.call(ctx, {"stream": stream})
        result = await result if isawaitable(result) else result
        if not isinstance(result, AsyncIterable):
            raise UserError(
                f"The {point.name} hook {hook.name!r} must yield the events. "
                "To only watch them, use ProcessEventStream or the event hook."
            )
        async for event in result:
            yield event

    async def fire(ctx: Context, values: Values) -> AsyncIterable[Any]:
        stream: AsyncIterable[Any] = values["stream"]
        for hook in reversed(hooks):
            stream = through(hook, ctx, stream)
        return stream

    return fire


_PHASES: dict[str, Callable[[Point, Sequence[Hook]], Fire]] = {
    "before": _in_turn,
    "after": _in_turn,
    "error": _until_recovered,
    "wrap": _nested,
    "answer": _until_answered,
    "stream": _piped,
}


def in_capability(ctx: Context) -> Context:
    return replace(ctx, capability_loaded=True)


class Chain:
    """The hooks around one stage."""

    __slots__ = ("_after", "_before", "_error", "_hooks", "_skip", "_stage", "_wrap", "sees_result")

    def __init__(self, stage: Stage, hooks: Sequence[Hook]) -> None:
        names = (f"before_{stage.name}", f"after_{stage.name}", stage.name, f"{stage.name}_error")
        self._before, self._after, self._wrap, self._error = (combine(POINTS[n], hooks) for n in names)
        self._stage, self._hooks = stage, hooks
        self._skip: Any = stage.skip[0] if stage.skip else ()
        self.sees_result = bool(self._after or self._wrap or self._error)

    async def run(
        self,
        step: Callable[[Any], Awaitable[Any]],
        ctx: Context,
        value: Any = None,
        latest: Callable[[], Context] | None = None,
        **given: Any,
    ) -> Any:
        """Run `await step(value)` with the hooks around it.

        A step that changes the turn's state passes `latest`, which gives later hooks an up-to-date context.
        """
        stage, ctx = self._stage, in_capability(ctx)

        def afterwards() -> Context:
            return in_capability(latest()) if latest else ctx

        def inputs(value: Any) -> Values:
            return {**given, stage.value: value} if stage.value else {}

        async def inside(value: Any = None) -> Any:
            try:
                if self._before:
                    value = await self._before(ctx, inputs(value))
                try:
                    result = await step(value)
                except Exception as error:
                    if not self._error or not _is_failure(stage, error):
                        raise
                    result = await self._error(afterwards(), {**inputs(value), "error": error})
                if self._after:
                    result = await self._after(afterwards(), {**inputs(value), stage.result: result})
            except self._skip as signal:
                return self._stand_in(signal)
            return result

        if not self._wrap:
            return await inside(value)
        try:
            return await self._wrap(ctx, {**inputs(value), "handler": inside})
        except self._skip as signal:
            return self._stand_in(signal)

    def ignoring(self, *signals: type[Signal]) -> Chain:
        """Return a copy of this chain that skips any hook that raises one of `signals`, and runs the rest."""
        return Chain(self._stage, [_passed_over(hook, self._stage, signals) for hook in self._hooks])

    def _stand_in(self, signal: Signal) -> Any:
        assert self._stage.skip
        return getattr(signal, self._stage.skip[1])


def _passed_over(hook: Hook, stage: Stage, signals: tuple[type[Signal], ...]) -> Hook:
    async def call(ctx: Context, values: Values) -> Any:
        try:
            result = hook.call(ctx, values)
            while isawaitable(result):
                result = await result
        except signals:
            if hook.point.phase == "error":
                raise values["error"] from None
            if hook.point.phase == "wrap":
                return await values["handler"](*([values[stage.value]] if stage.value else []))
            return values.get(hook.point.passes_on or "")
        return result

    return replace(hook, call=call)


class Chains:
    """Every stage and point, compiled for one list of hooks."""

    run: Chain | None = None
    node_run: Chain | None = None
    model_request: Chain | None = None
    tool_validate: Chain | None = None
    tool_execute: Chain | None = None
    output_validate: Chain | None = None
    output_process: Chain | None = None
    prepare_tools: Fire | None = None
    prepare_output_tools: Fire | None = None
    deferred_tool_calls: Fire | None = None
    run_event_stream: Fire | None = None
    event: Fire | None = None

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.stream_hooks = [hook for hook in hooks if hook.point.phase == "stream"]
        for stage in STAGES if hooks else ():
            if any(hook.point.stage is stage for hook in hooks):
                setattr(self, stage.name, Chain(stage, hooks))
        for point in {hook.point.name: hook.point for hook in hooks if not hook.point.stage}.values():
            setattr(self, point.name, combine(point, hooks))
