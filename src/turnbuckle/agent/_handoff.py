"""Defines handoffs, which offer another agent (the target) to the calling agent as a tool."""

from __future__ import annotations

import asyncio
import inspect
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from hashlib import sha256
from typing import Any, TypeAlias, get_args

from turnbuckle._callables import signature_of
from turnbuckle._text import did_you_mean, to_json
from turnbuckle.agent._agent import Agent
from turnbuckle.agent._handoff_context import ContextPolicy, HandoffInputData, paired, shared, split_prompt
from turnbuckle.agent._handoff_turn import ChildTurn
from turnbuckle.capabilities.abstract import AbstractCapability, is_fixed
from turnbuckle.exceptions import (
    HandoffCycleError,
    HandoffDepthError,
    HandoffTimeoutError,
    ModelRetry,
    OutcomeUnknown,
    Signal,
    SkipToolExecution,
    ToolFailed,
    UserError,
)
from turnbuckle.host._session import open_calls
from turnbuckle.host._turn import Turn
from turnbuckle.messages import ModelMessage, ToolCallPart
from turnbuckle.runtime._builder import Prompt
from turnbuckle.runtime._options import TurnOptions
from turnbuckle.tools import Tool
from turnbuckle.toolsets import FunctionToolset
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import RunContext

_MAX_SLUG = 64 - len("transfer_to_")
_CUT_OFF = "[This answer is incomplete: it was cut off at the agent's output limit.]"
_ONE_AT_A_TIME = "Not started, because handoffs run one at a time. You can make this one next."


@dataclass(frozen=True, eq=False)
class Handoff:
    """An entry of `Agent(handoffs=...)` with options. The target's output is the call's result.

    Callbacks may be async, and may leave out their last parameters. A callback is not called again when a
    handoff resumes after a wait or a crash.
    """

    agent: Agent[Any, Any]
    _: KW_ONLY
    tool_name_override: str | None = None
    tool_description_override: str | None = None
    context_policy: ContextPolicy = "summary"
    max_context_messages: int = 10
    input_type: Any = None
    """The type of the tool's arguments, in place of `task`. The target gets them as JSON in its prompt."""
    input_filter: Callable[[HandoffInputData], Any] | None = None
    on_handoff: Callable[..., Any] | None = None
    """Called with `ctx` and the task, before the target starts."""
    on_complete: Callable[..., Any] | None = None
    """Called with `ctx` and the target's output."""
    on_error: Callable[..., Any] | None = None
    """Called with `ctx` and the error, if the handoff fails."""
    blocked_tools: Sequence[str] = ()
    timeout_seconds: float | None = 300
    """The time limit, which starts again at each resume. Waiting for an answer does not count."""
    max_depth: int = 10
    detect_cycles: bool = True
    allow_parallel: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent):
            raise UserError(f"A handoff's target is an Agent, not {self.agent!r:.80}.")
        if self.context_policy not in (policies := get_args(ContextPolicy)):
            hint = did_you_mean(self.context_policy, policies)
            raise UserError(f"Unknown context_policy {self.context_policy!r}. {hint}")
        for name in ("max_context_messages", "max_depth"):
            if type(count := getattr(self, name)) is not int or count < 1:
                raise UserError(f"{name} is a whole number from 1 up, not {count!r}.")
        for name in ("input_filter", "on_handoff", "on_complete", "on_error"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise UserError(f"{name} is a function, not {function!r:.80}.")
        seconds = self.timeout_seconds
        if seconds is not None and not (type(seconds) in (int, float) and 0 < seconds < math.inf):
            raise UserError(f"timeout_seconds is a number above zero, or None, not {seconds!r}.")
        if isinstance(self.blocked_tools, str):
            raise UserError(f"blocked_tools is a list of names, such as [{self.blocked_tools!r}].")

    @property
    def tool_name(self) -> str:
        return self.tool_name_override or f"transfer_to_{_slug(self.agent.name or 'agent')}"

    @property
    def _purpose(self) -> str:
        """Return the description of the target that the caller's model is shown."""
        stated = self.tool_description_override or self.agent.description
        return stated or self.agent.instructions.strip().partition("\n")[0][:200]

    def _tool(self) -> Tool:
        async def transfer(ctx: RunContext[Any], task: str = "") -> Any:
            """Hand a task to another agent.

            Args:
                task: What it should do, with all it needs to know. Leave out to pass on the user's request.
            """
            return await self._run(ctx, task)

        async def transfer_typed(ctx: RunContext[Any], task: Any) -> Any:
            return await self._run(ctx, task)

        transfer_typed.__annotations__["task"] = self.input_type
        summary = f"Hand a task to {self.agent.name or 'another agent'} and get its answer. {self._purpose}"
        return Tool(
            transfer if self.input_type is None else transfer_typed,
            name=self.tool_name,
            description=self.tool_description_override or summary.strip(),
            idempotent=True,
        ).replace(brings_grant=True)

    async def _run(self, ctx: RunContext[Any], task: Any, inherited: TurnOptions | None = None) -> Any:
        """Return the target's output. A handoff limit is reported to the model; other errors end the turn."""
        caller = Turn.running(ctx)
        chain = tuple(turn.agent for each in reversed(caller.session.lineage) if (turn := each.state.turn))
        if refusal := self._refusal(chain):
            await _call(self.on_error, ctx, refusal)
            raise ToolFailed(f"{refusal} Answer with what you have.")
        deadline = asyncio.timeout(self.timeout_seconds)
        try:
            async with deadline:
                return await self._in_child(ctx, task, chain, {**(inherited or {})})
        except Signal:
            raise
        except Exception as error:
            if not deadline.expired():
                await _call(self.on_error, ctx, error)
                raise
        late = HandoffTimeoutError(f"{self.agent.name or 'It'} gave no answer in {self.timeout_seconds:g} s.")
        await _call(self.on_error, ctx, late)
        raise OutcomeUnknown(str(late))

    def _refusal(self, chain: tuple[str | None, ...]) -> Exception | None:
        route = " -> ".join(name or "agent" for name in (*chain, self.agent.name))
        if self.detect_cycles and self.agent.name and self.agent.name in chain:
            return HandoffCycleError(f"The handoff {route} would go in a circle.")
        if len(chain) > self.max_depth:
            return HandoffDepthError(f"The handoff {route} is past the max_depth of {self.max_depth}.")
        return None

    async def _in_child(
        self, ctx: RunContext[Any], task: Any, chain: tuple[str | None, ...], options: TurnOptions
    ) -> Any:
        if self.blocked_tools:
            self._check_blocked()
            options["capabilities"] = [BlockedTools(self.blocked_tools)]
        caller = Turn.running(ctx)
        async with ChildTurn.open(self.agent, caller, ctx.tool_call_id or "", options) as child:
            state, was_done = child.state, child.state.status == "completed"
            if state.turn is None:
                if any(
                    question.path for question in caller.session.state.calls[ctx.tool_call_id or ""].asked
                ):
                    raise OutcomeUnknown("The other agent's session was deleted while it waited.")
                history, prompt = await self._opening(ctx, task, chain)
                await _call(self.on_handoff, ctx, task)
            else:
                history, first = split_prompt([state.messages[state.turn_start]])
                prompt = first.content if first else ""
            output = await child.run(prompt, history)
        if not was_done:
            await _call(self.on_complete, ctx, output)
        return f"{output}\n\n{_CUT_OFF}" if isinstance(output, str) and state.truncated else output

    async def _opening(
        self, ctx: RunContext[Any], task: Any, chain: tuple[str | None, ...]
    ) -> tuple[list[ModelMessage], Prompt]:
        """Return the history and the prompt that the target starts from."""
        text = task.strip() if isinstance(task, str) else to_json(task).decode()
        history = shared(ctx.messages[:-1], self.context_policy, self.max_context_messages)
        if text and self.context_policy == "none":
            history = []
        if self.input_filter:
            kept = await _call(self.input_filter, HandoffInputData(history, chain))
            if not isinstance(kept, HandoffInputData | Sequence):
                raise UserError(f"input_filter returned {kept!r:.80}. Return its argument, or the messages.")
            history = paired(kept.messages if isinstance(kept, HandoffInputData) else kept)
        if text:
            return history, text
        history, prompt = split_prompt(history)
        if prompt is None:
            raise ModelRetry("Say in `task` what the agent should do.")
        return history, prompt.content

    def _check_blocked(self) -> None:
        """Check that the target has each of `blocked_tools`, since a misspelt name would block nothing."""
        compiled = self.agent._compiled()
        if not compiled.varies_by_run and all(
            is_fixed(each) for part in compiled.parts for each in part.toolsets
        ):
            for name in self.blocked_tools:
                if name not in compiled.bound_tools:
                    hint = did_you_mean(name, compiled.bound_tools)
                    raise UserError(f"{self.tool_name} blocks {name!r}, which its target lacks. {hint}")


handoff = Handoff
HandoffEntry: TypeAlias = Agent[Any, Any] | Handoff


def as_handoff(entry: HandoffEntry) -> Handoff:
    return entry if isinstance(entry, Handoff) else Handoff(entry)


@dataclass
class Handoffs(AbstractCapability[Any]):
    """An agent's `handoffs` as a capability. It compares by its members, so the agent is compiled once."""

    members: tuple[HandoffEntry, ...]

    def get_toolset(self) -> FunctionToolset[Any]:
        handoffs = [as_handoff(member) for member in self.members]
        names = [each.tool_name for each in handoffs]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(
                f"Two handoffs would both be the tool {twice!r}. "
                "Give each agent its own name=, or use Handoff(agent, tool_name_override=...)."
            )
        self._exclusive = {each.tool_name for each in handoffs if not each.allow_parallel}
        return FunctionToolset(each._tool() for each in handoffs)

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        if call.tool_name in self._exclusive:
            calls = open_calls(Turn.running(ctx).session.state)
            rivals = [other.tool_call_id for other in calls if other.tool_name in self._exclusive]
            if call.tool_call_id in rivals[1:]:
                raise SkipToolExecution(_ONE_AT_A_TIME)
        return args


@dataclass(eq=False)
class BlockedTools(AbstractCapability[Any]):
    names: Sequence[str]

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        return [definition for definition in tool_defs if definition.name not in self.names]


async def _call(function: Callable[..., Any] | None, *args: Any) -> Any:
    """Call a callback with as many of `args` as it takes."""
    if function is None:
        return None
    with suppress(ValueError):  # some built-in functions have no signature
        kinds = [parameter.kind for parameter in signature_of(function).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            args = args[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def _slug(name: str) -> str:
    """Return `name` in characters that every provider allows. If that loses any, add a digest of the name."""
    plain = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    slug = re.sub(r"[^a-z0-9]+", "_", plain.lower()).strip("_")
    if slug and len(slug) <= _MAX_SLUG and all(char.isascii() or not char.isalnum() for char in plain):
        return slug
    return f"{slug[: _MAX_SLUG - 7] or 'agent'}_{sha256(name.encode(errors='replace')).hexdigest()[:6]}"
