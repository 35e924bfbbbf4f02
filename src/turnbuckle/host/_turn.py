"""One turn: its state, and what the `Host` protocol lets a runtime ask of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeAlias, cast

from msgspec.structs import replace

from turnbuckle.capabilities._deferred import Load, loads_in
from turnbuckle.exceptions import UserError
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._session_gate import SessionGate
from turnbuckle.host import _nodes, _queue, _responses
from turnbuckle.host._cli_tools import StandIn, carry_approval, marked
from turnbuckle.host._compiled import CompiledAgent
from turnbuckle.host._events import Events
from turnbuckle.host._history import with_own_ids
from turnbuckle.host._model_choice import ModelChooser
from turnbuckle.host._model_step import ModelStep, Rejected
from turnbuckle.host._replies import replied, standing_answer
from turnbuckle.host._services import Services
from turnbuckle.host._session import Session
from turnbuckle.host._setup import Runner, TurnSetup
from turnbuckle.host._step_plan import StepPlan, StepPlanner
from turnbuckle.host._tool_step import ToolStep
from turnbuckle.messages import (
    AgentStreamEvent,
    Emit,
    MessageList,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolResultPart,
    ToolsChangedEvent,
)
from turnbuckle.turn.context import PreparedTurnContext
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.journal import MessageAdded
from turnbuckle.turn.nodes import AgentNode, End, NodeResult
from turnbuckle.turn.protocols import BuiltinTool, Suspension
from turnbuckle.turn.run_context import RunContext

TurnPhase: TypeAlias = Literal["prepared", "opening", "prompting", "running", "suspended", "closed"]
"""A turn goes through these in order, and may skip some.

prepared: only its context exists, and no session is held.
opening: its capabilities are being made ready for this run.
prompting: its hooks run, but nothing is stored yet, so a refused prompt leaves no trace.
running: its start is committed. A resumed turn begins here.
suspended: a call waits. Each further step raises `Suspension`, even if a hook caught the first.
closed: this run is over. Resuming makes another `Turn`.
"""
_GOING = ("running", "prompting")
_OPEN = (*_GOING, "suspended")


class Turn:
    """The `Host` of one prepared turn. It runs once, and has only its `setup` until `open` is called.

    From its start, `ctx.messages` is the session's committed transcript and `latest` is its last message.
    """

    def __init__(self, setup: TurnSetup) -> None:
        self.setup = setup
        self.phase: TurnPhase = "prepared"

    @classmethod
    def of(cls, context: PreparedTurnContext) -> Turn:
        if not isinstance(context.host, cls):
            raise UserError("This context has no turn. Make one with default_context_builder.build_context.")
        return context.host

    @staticmethod
    def running(ctx: RunContext[Any]) -> Turn:
        """The turn that a tool or hook is running in."""
        assert isinstance(ctx.turn, Services)
        return ctx.turn._turn

    def open(
        self,
        context: PreparedTurnContext,
        session: Session,
        runner: Runner,
        compiled: CompiledAgent,
        gate: SessionGate,
        ctx: RunContext[Any],
    ) -> None:
        self.context = context
        self.session = session
        self.runner = runner
        self.compiled = compiled
        self.gate = gate
        self.events = events = Events(context.delivery)
        self.active = compiled.active_after(())
        self.ctx = replace(ctx, turn=Services(self), available_capability_ids=self.active.available)
        self.latest = ctx.messages[-1]
        self.end: End | None = None
        """The output, once one is accepted. A further model request clears it."""
        self.output_retries = 0
        self.tool_step = ToolStep(session, gate, events, compiled.config.tool_retries)
        self.model_step = ModelStep(gate, events, self.setup.limits)
        self.planner = StepPlanner(compiled, self.setup.compiled, context)
        self._chooser = ModelChooser(ctx.model)
        self.plan: StepPlan | None = None
        """The plan of the latest step."""
        self.queue_read_at = 0
        """The length of the transcript when the session's queue was last read."""
        self._plan_is_current = False
        self._loaded: tuple[Load, ...] = ()
        self._pieces: Emit | None = None
        if compiled.reads_loads:
            self._read_loads()

    async def close(self) -> None:
        self.phase = "closed"
        if self.events.listening:
            await self.events.close(abort=True)
        if self.planner.toolsets:
            await self.planner.toolsets.aclose()
        # Both refer back to the turn. Deleting them frees the turn and its deps without the garbage
        # collector.
        del self.context
        self.ctx = replace(self.ctx, turn=None)

    @property
    def is_open(self) -> bool:
        return self.phase in _OPEN

    def _refusal(self) -> BaseException:
        """What to raise when a runtime asks for something that this phase does not allow."""
        if self.phase == "suspended":
            return Suspension()
        return UserError(
            "This turn is not running. Give the runtime to Agent(runtime=...), "
            "or decorate its run_turn with turnbuckle.runtime.hosted."
        )

    def suspend(self) -> Suspension:
        """Stop taking steps. The caller raises what this returns."""
        self.phase = "suspended"
        return Suspension()

    async def add(self, *messages: ModelMessage) -> None:
        await self.session.commit(*map(MessageAdded, messages))
        await self.catch_up()

    async def catch_up(self) -> None:
        """Take in the messages that have been committed, and whatever capabilities they load."""
        messages = self.session.state.messages
        self.ctx, self.latest = replace(self.ctx, messages=messages), messages[-1]
        if type(self.latest) is ModelRequest:
            self._plan_is_current = False
            if self.compiled.reads_loads and self._read_loads():
                await self.use_event_hooks()

    async def use_event_hooks(self) -> None:
        await self.events.use(self.active.chains, self.current_ctx)

    def current_ctx(self) -> RunContext[Any]:
        return self.ctx

    def _read_loads(self) -> bool:
        """Catch up with the loads in the transcript, and say whether there were new ones."""
        loaded = loads_in(self.ctx.messages)
        if loaded == self._loaded:
            return False
        self._loaded, self.active = loaded, self.compiled.active_after(loaded)
        self.ctx = replace(
            self.ctx, loaded_capability_ids=self.active.loaded, available_capability_ids=self.active.available
        )
        return True

    async def plan_step(self) -> StepPlan:
        """The instructions and tools for the next response. They are worked out once for each step."""
        if self.phase not in _GOING:
            raise self._refusal()
        if self.plan is None or not self._plan_is_current:
            self.ctx = replace(self.ctx, run_step=self.ctx.run_step + 1)
            if self.active.models and not self.setup.model_is_given:
                self.ctx = replace(self.ctx, model=await self._chooser.choose(self))
            before, self.plan = self.plan, await self.planner.plan(self.active, self.ctx)
            self._plan_is_current = True
            if type(self.latest) is ModelRequest:
                self.latest.note_instructions(self.plan.parameters.instructions)
            if self.events.listening and before and before.bound_tools.keys() != self.plan.bound_tools.keys():
                old, new = before.bound_tools, self.plan.bound_tools
                added = tuple(name for name in new if name not in old)
                self.events.emit(ToolsChangedEvent(added, tuple(name for name in old if name not in new)))
        return self.plan

    @property
    def messages(self) -> MessageList:
        if self.phase not in _OPEN:
            raise self._refusal()
        return self.ctx.messages

    @property
    def last_request(self) -> ModelRequest:
        if self.phase not in _OPEN:
            raise self._refusal()
        if type(self.latest) is ModelRequest:
            return self.latest
        return next(message for message in reversed(self.messages) if type(message) is ModelRequest)

    def permissions(self) -> dict[str, Any]:
        if self.is_open:
            return self.gate.authority.to_dict()
        policy = self.setup.policy
        return Authority(policy, self.setup.runner.matrices(policy), ()).to_dict()

    async def prepare_step(self) -> ModelRequestParameters:
        return (await self.plan_step()).parameters

    async def request_model(self) -> ModelResponse:
        while True:
            self._expect_response()
            if self.ctx.model is None:
                self.ctx = replace(self.ctx, model=self.setup.resolve_model(self.context, self.session.named))
            await _queue.deliver(self)
            plan = await self.plan_step()
            self.setup.limits.check_before_request(self.ctx.usage, self.ctx.run_step - 1)
            try:
                response, self.plan = await self.model_step.request(plan, self.active, self.ctx)
            except Rejected as rejected:
                unsent = rejected.response and with_own_ids(rejected.response, self.ctx)
                await _responses.send_back(self, rejected.retry, unsent)
            else:
                return await self._record(response)

    async def deliver_queued(self) -> bool:
        if self.phase not in _GOING:
            raise self._refusal()
        return await _queue.deliver(self)

    def emit(self, event: AgentStreamEvent) -> None:
        if self.phase not in _OPEN:
            raise self._refusal()
        if self.events.listening:
            self._pieces = self._pieces or self.events.begin_response(hold=self.active.holds_stream)
            self._pieces(event)

    async def record_response(self, response: ModelResponse) -> ModelResponse:
        self._expect_response()
        await self.plan_step()
        self.setup.limits.check_before_request(self.ctx.usage)
        self.ctx.usage.add(response.usage, response.provider_name, response.model_name)
        for observer in self.events.observers:
            observer.recorded(self.ctx, response)
        if self._pieces:
            self.events.streamed(response)
        elif self.events.listening:
            self.events.begin_response(hold=self.active.holds_stream)
        self._pieces = None
        return await self._record(response)

    async def request_reply(self, prompt: str) -> ModelResponse:
        has_tools = bool((await self.plan_step()).bound_tools)
        response = standing_answer(self.messages) or await replied(
            self.session, self.runner.id, prompt, has_tools=has_tools
        )
        if response is None:
            raise self.suspend()
        return await self.record_response(response)

    def _expect_response(self) -> None:
        if self.phase not in _GOING:
            raise self._refusal()
        if type(self.latest) is ModelResponse and self.latest.tool_calls:
            raise UserError("The last response's tool calls have no results yet. Call host.respond() first.")
        self.end = None

    async def _record(self, response: ModelResponse) -> ModelResponse:
        response = with_own_ids(response, self.ctx)
        # The response is committed with its calls' intents, or with the turn's end.
        await self.session.commit(MessageAdded(response), with_next=True)
        await self.catch_up()
        if self.events.listening:
            self.events.recorded(response)
            await self.events.settle()
        self.setup.limits.check_tokens(self.ctx.usage)
        return response

    async def respond(self) -> End | None:
        if self.phase not in _OPEN:
            raise self._refusal()
        return await _responses.respond(self)

    async def authorize(
        self, response: ModelResponse, tool: BuiltinTool, run: Callable[[dict[str, Any]], Awaitable[Any]]
    ) -> ToolResultPart:
        [call] = (await self.record_response(marked(response))).tool_calls
        await carry_approval(self.session, call)
        stand_in = StandIn(tool, call, run, self.active)
        await _responses.respond(self, stand_in.bound)
        if stand_in.failure:
            raise stand_in.failure
        return cast("ToolResultPart", self.last_request.parts[0])

    async def advance(self, node: AgentNode) -> NodeResult:
        """Take one node's step through the node hooks, and return the node that follows it."""
        if self.phase not in _OPEN:
            raise self._refusal()
        try:
            if chain := self.active.chains.node_run:
                following: NodeResult = await chain.run(
                    partial(_nodes.step, self), self.ctx, node, self.current_ctx
                )
            else:
                following = await _nodes.step(self, node)
        except Exception:
            if self.phase != "suspended":
                raise
        if self.phase == "suspended":
            raise Suspension
        if isinstance(following, End):
            self.end = following
        elif self.phase == "prompting":
            # The turn's start must be stored, so run this node even if a wrap hook skipped it.
            await _nodes.step(self, node)
        return following
