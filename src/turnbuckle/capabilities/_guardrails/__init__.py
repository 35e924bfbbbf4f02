"""`Guardrails`: checks, masks and budgets. Only the hooks that its options need are registered."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from msgspec.structs import replace

from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.capabilities._calling import given_context
from turnbuckle.capabilities._guardrails.budget import CostLimits
from turnbuckle.capabilities._guardrails.masks import Kind, Mask, compile_patterns
from turnbuckle.capabilities._guardrails.stream import EventMasker
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution
from turnbuckle.exceptions import GuardrailBlocked, ModelRetry, OutcomeUnknown, ToolFailed, UserError
from turnbuckle.hooks._hook import Hook, register
from turnbuckle.hooks._methods import HookMethods, WrapToolExecuteHandler
from turnbuckle.hooks._table import POINTS
from turnbuckle.llm._encoding import readable
from turnbuckle.messages import AgentStreamEvent, ToolCallPart, UserPromptPart
from turnbuckle.output import OutputContext
from turnbuckle.turn.masking import reason_masks
from turnbuckle.turn.nodes import AgentNode, UserPromptNode
from turnbuckle.turn.run_context import RunContext

Check: TypeAlias = Callable[..., Any]
"""A function of `(value)` or `(ctx, value)`. None or True passes; False, or a reason, blocks."""
Place: TypeAlias = Literal["prompts", "tool_results", "output"]


class _Checks:
    """The blocked patterns and check functions of one stage: input, output or tool arguments."""

    def __init__(self, stage: str, patterns: str | Sequence[str], functions: Check | Sequence[Check]) -> None:
        self.patterns = compile_patterns(f"block_{stage}", patterns)
        functions = [functions] if callable(functions) else functions
        self._functions = [(function, given_context(function, "value")) for function in functions]

    def __bool__(self) -> bool:
        return bool(self.patterns or self._functions)

    async def objection(self, ctx: RunContext[Any], value: Any, searched: Any) -> str | None:
        """Return why `value` is blocked, or None. Patterns are matched against each text in `searched`."""
        for text in _texts(to_plain(searched)) if self.patterns else ():
            for number, pattern in enumerate(self.patterns, 1):
                if pattern.search(text):  # quote neither the pattern nor the text, since either may be secret
                    return f"It matches blocked pattern number {number}."
        for function, call in self._functions:
            verdict, name = await call(ctx, value), getattr(function, "__name__", repr(function))
            if verdict is False or isinstance(verdict, str):
                return verdict[:1000] if verdict else f"It failed the check {name}."
            if verdict is not None and verdict is not True:
                raise UserError(
                    f"The check {name} returned {type(verdict).__name__}. "
                    "Return None or True to pass, and False or a reason to block."
                )
        return None


class Guardrails(AbstractCapability[Any]):
    """Checks prompts, tool calls and output; masks personal data and secrets; limits cost. On any runtime.

    A blocked prompt or output raises `GuardrailBlocked`, and a blocked call tells the model why. Masking
    comes before checking. A spent budget raises `UsageLimitExceeded` before the next request or tool.
    """

    description = "Rules on what may be said and done."

    def __init__(
        self,
        *,
        block_input: str | Sequence[str] = (),
        block_output: str | Sequence[str] = (),
        block_tool_args: str | Sequence[str] = (),
        block_tools: str | Sequence[str] = (),
        check_input: Check | Sequence[Check] = (),
        check_output: Check | Sequence[Check] = (),
        check_tool: Check | Sequence[Check] = (),
        mask: Kind | Sequence[Kind] = (),
        mask_patterns: str | Sequence[str] = (),
        mask_in: Place | Sequence[Place] = ("prompts", "tool_results", "output"),
        max_turn_cost: float | None = None,
        max_session_cost: float | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        self._input = _Checks("input", block_input, check_input)
        self._output = _Checks("output", block_output, check_output)
        self._tool = _Checks("tool_args", block_tool_args, check_tool)
        self._blocked_tools = frozenset(_listed(block_tools))
        kinds, patterns = _listed(mask), compile_patterns("mask_patterns", mask_patterns)
        self._mask = Mask(kinds, patterns)
        for place in _listed(mask_in):
            if place not in get_args(Place):
                raise UserError(f"mask_in has {place!r}. {did_you_mean(place, get_args(Place))}")
        self._masked = frozenset(_listed(mask_in) if self._mask else ())
        # Text that comes before a tool call is not output, so no check sees it. It is streamed to listeners,
        # though, so mask the blocked patterns there.
        hidden = self._output.patterns
        self._stream_mask = Mask(kinds, patterns + hidden) if "output" in self._masked else Mask((), hidden)
        limited = max_turn_cost is not None or max_session_cost is not None
        self._budget = CostLimits(max_turn_cost, max_session_cost, prices or {}) if limited else None

    def _hooks(self, base: type = HookMethods) -> list[Hook]:
        hooks = super()._hooks(base)

        def add(point: str, function: Callable[..., Any], *, goes_first: bool = False) -> None:
            """Register a hook. With `goes_first`, listeners and the model must wait until it has run."""
            hook = register(POINTS[point], function, observes_only=not goes_first)
            hooks.append(replace(hook, prompt_only=point == "before_node_run"))

        if self._input or "prompts" in self._masked:
            add("before_node_run", self._guard_prompt)
        if self._budget:
            add("run", self._budget.around_run)
            # The only hook that runs before each request on every runtime.
            add("prepare_tools", self._check_budget)
        if self._blocked_tools:
            hooks.append(register(POINTS["before_tool_execute"], _block_tools, tools=self._blocked_tools))
        if self._budget or self._tool:
            add("before_tool_execute", self._guard_call)
        if "tool_results" in self._masked:
            add("after_tool_execute", self._mask_result, goes_first=True)
            add("tool_execute", self._mask_the_rest)
        if "output" in self._masked:
            add("before_output_validate", self._mask_structured)
            add("before_output_process", self._mask_text)
        if self._output:
            add("after_output_process", self._check_output, goes_first=True)
        if self._stream_mask:
            add("run_event_stream", self._mask_events)
        return hooks

    async def _guard_prompt(self, ctx: RunContext[Any], *, node: AgentNode) -> AgentNode:
        if not isinstance(node, UserPromptNode):
            return node
        given = node.user_prompt or ctx.prompt  # with no new prompt, use the one that ends the history
        prompt = self._mask.content(given) if "prompts" in self._masked else given
        if prompt is not given and node.user_prompt is None:
            raise GuardrailBlocked(
                "input", "It needs masking. Pass it as the prompt, not in message_history."
            )
        text = "\n".join(
            item for item in readable(UserPromptPart(prompt or "").items) if isinstance(item, str)
        )
        if reason := await self._input.objection(ctx, text, text):
            raise GuardrailBlocked("input", reason)
        return node if prompt is given else UserPromptNode(prompt)

    async def _check_budget(self, ctx: RunContext[Any], tool_defs: Any) -> None:
        assert self._budget
        await self._budget.check(ctx)

    async def _guard_call(self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, **_: Any) -> None:
        if self._budget:
            await self._budget.check(ctx)
        if self._tool and (
            reason := await self._tool.objection(ctx, replace(call, args=to_plain(args)), args)
        ):
            raise ToolFailed(f"The call was blocked. {reason}")

    def _contributions(self) -> list[Contribution]:
        mask = self._mask.text if self._masked else None
        return [replace(part, mask=mask) for part in super()._contributions()]

    def _mask_result(self, ctx: RunContext[Any], *, result: Any, **_: Any) -> Any:
        return self._mask.content(result)

    async def _mask_the_rest(
        self, ctx: RunContext[Any], *, args: Any, handler: WrapToolExecuteHandler, **_: Any
    ) -> Any:
        """Mask failures, and results that an inner wrap hook made up. No after hook runs on those."""
        outer = reason_masks.set((*reason_masks.get(), self._mask.text))
        try:
            return self._mask.content(await handler(args))
        except (ModelRetry, ToolFailed) as failure:
            raise type(failure)(self._mask.text(failure.message)) from None
        except OutcomeUnknown as unknown:
            raise OutcomeUnknown(self._mask.text(unknown.reason), self._mask.text(unknown.detail)) from None
        finally:
            reason_masks.reset(outer)

    def _mask_structured(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        return self._mask.content(output)

    def _mask_text(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        return self._mask.text(output) if output_context.mode == "text" else output

    async def _check_output(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        if reason := await self._output.objection(ctx, output, output):
            raise GuardrailBlocked("output", reason)
        return output

    async def _mask_events(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterator[AgentStreamEvent]:
        masker = EventMasker(self._stream_mask)
        async for event in stream:
            for masked in masker.feed(event):
                yield masked
        for masked in masker.flush():
            yield masked


def _block_tools(ctx: RunContext[Any], **_: Any) -> None:
    raise ToolFailed("The call was blocked. This tool may not be used.")


def _listed(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
