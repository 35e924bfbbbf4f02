"""The run methods of `Agent`. Each takes a snapshot of the agent, and starts or resumes one turn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Generic, Unpack, overload

from msgspec.structs import replace
from typing_extensions import TypeIs

from turnbuckle._sync import run_sync
from turnbuckle._text import new_id
from turnbuckle.agent._handoff_turn import handed_off
from turnbuckle.agent._talk import send
from turnbuckle.agent._turn import resume_turn
from turnbuckle.exceptions import TurnSuspended
from turnbuckle.host._output import Output
from turnbuckle.messages import Emit, MessageList
from turnbuckle.result import AgentEventStream, Start, StreamedRunResult, StreamedRunResultSync
from turnbuckle.run import AgentRun, Iter
from turnbuckle.runtime._builder import Prompt, Snapshot
from turnbuckle.runtime._options import RunKeywords, RunOptions, TurnKeywords, TurnOptions, check_options
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.nodes import CallToolsNode, End, ModelRequestNode, UserPromptNode
from turnbuckle.turn.pending import Answers
from turnbuckle.turn.result import AgentRunResult, OutputT
from turnbuckle.turn.run_context import DepsT
from turnbuckle.usage import RunUsage


class Runnable(ABC, Generic[DepsT, OutputT]):
    """The base class that gives `Agent` its run methods.

    Each method has two overloads, so that type checkers require `deps` unless it may be None.
    """

    _history: MessageList
    """The agent's own conversation, as of its latest turn."""

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    @overload
    async def run(
        self, user_prompt: Prompt | None = None, *, deps: DepsT, **options: Unpack[RunKeywords]
    ) -> AgentRunResult[OutputT]: ...
    @overload
    async def run(
        self: Runnable[None, OutputT], user_prompt: Prompt | None = None, **options: Unpack[RunKeywords]
    ) -> AgentRunResult[OutputT]: ...
    async def run(
        self, user_prompt: Prompt | None = None, **options: Unpack[RunOptions]
    ) -> AgentRunResult[OutputT]:
        """Run one turn, continuing `message_history` or the stored session `session_id` if given."""
        check_options(options, RunOptions)
        return await send(self._snapshot(), user_prompt, options)

    @overload
    def run_sync(
        self, user_prompt: Prompt | None = None, *, deps: DepsT, **options: Unpack[RunKeywords]
    ) -> AgentRunResult[OutputT]: ...
    @overload
    def run_sync(
        self: Runnable[None, OutputT], user_prompt: Prompt | None = None, **options: Unpack[RunKeywords]
    ) -> AgentRunResult[OutputT]: ...
    def run_sync(
        self, user_prompt: Prompt | None = None, **options: Unpack[RunOptions]
    ) -> AgentRunResult[OutputT]:
        check_options(options, RunOptions)
        return run_sync(send(self._snapshot(), user_prompt, options, is_async=False))

    @overload
    def run_stream(
        self, user_prompt: Prompt | None = None, *, deps: DepsT, **options: Unpack[RunKeywords]
    ) -> StreamedRunResult[OutputT]: ...
    @overload
    def run_stream(
        self: Runnable[None, OutputT], user_prompt: Prompt | None = None, **options: Unpack[RunKeywords]
    ) -> StreamedRunResult[OutputT]: ...
    def run_stream(
        self, user_prompt: Prompt | None = None, **options: Unpack[RunOptions]
    ) -> StreamedRunResult[OutputT]:
        """Run one turn and stream it. Use it in `async with`; leaving the block early cancels the turn."""
        check_options(options, RunOptions)
        agent = replace(self._snapshot(), needs_deltas=True)
        return _streamed(partial(send, agent, user_prompt), options, agent)

    @overload
    def run_stream_events(
        self, user_prompt: Prompt | None = None, *, deps: DepsT, **options: Unpack[RunKeywords]
    ) -> AgentEventStream[OutputT]: ...
    @overload
    def run_stream_events(
        self: Runnable[None, OutputT], user_prompt: Prompt | None = None, **options: Unpack[RunKeywords]
    ) -> AgentEventStream[OutputT]: ...
    def run_stream_events(
        self, user_prompt: Prompt | None = None, **options: Unpack[RunOptions]
    ) -> AgentEventStream[OutputT]:
        check_options(options, RunOptions)
        return AgentEventStream(_heard(partial(send, self._snapshot(), user_prompt), options))

    @overload
    def run_stream_sync(
        self, user_prompt: Prompt | None = None, *, deps: DepsT, **options: Unpack[RunKeywords]
    ) -> StreamedRunResultSync[OutputT]: ...
    @overload
    def run_stream_sync(
        self: Runnable[None, OutputT], user_prompt: Prompt | None = None, **options: Unpack[RunKeywords]
    ) -> StreamedRunResultSync[OutputT]: ...
    def run_stream_sync(
        self, user_prompt: Prompt | None = None, **options: Unpack[RunOptions]
    ) -> StreamedRunResultSync[OutputT]:
        """`run_stream` for sync code. Use it in a `with` block."""
        return StreamedRunResultSync(self.run_stream(user_prompt, **options))

    @overload
    def iter(
        self, user_prompt: Prompt | None = None, *, deps: DepsT, **options: Unpack[RunKeywords]
    ) -> AgentRun[OutputT]: ...
    @overload
    def iter(
        self: Runnable[None, OutputT], user_prompt: Prompt | None = None, **options: Unpack[RunKeywords]
    ) -> AgentRun[OutputT]: ...
    def iter(self, user_prompt: Prompt | None = None, **options: Unpack[RunOptions]) -> AgentRun[OutputT]:
        """Run one turn a node at a time. Use it in `async with`."""
        check_options(options, RunOptions)
        agent = self._snapshot()
        usage = options["usage"] = options.get("usage") or RunUsage()

        def start(hook: Iter, listener: Emit) -> Any:
            hooked: RunOptions = {**options, "capabilities": [*(options.get("capabilities") or ()), hook]}
            return _heard(partial(send, agent, user_prompt), hooked)(listener)

        return AgentRun(start, partial(_output_type, options, agent), usage)

    @staticmethod
    def is_user_prompt_node(node: object) -> TypeIs[UserPromptNode]:
        return isinstance(node, UserPromptNode)

    @staticmethod
    def is_model_request_node(node: object) -> TypeIs[ModelRequestNode]:
        return isinstance(node, ModelRequestNode)

    @staticmethod
    def is_call_tools_node(node: object) -> TypeIs[CallToolsNode]:
        return isinstance(node, CallToolsNode)

    @staticmethod
    def is_end_node(node: object) -> TypeIs[End]:
        return isinstance(node, End)

    @overload
    async def resume(
        self, session_id: str, answers: Answers | None = None, *, deps: DepsT, **options: Unpack[TurnKeywords]
    ) -> AgentRunResult[OutputT]: ...
    @overload
    async def resume(
        self: Runnable[None, OutputT],
        session_id: str,
        answers: Answers | None = None,
        **options: Unpack[TurnKeywords],
    ) -> AgentRunResult[OutputT]: ...
    async def resume(
        self, session_id: str, answers: Answers | None = None, **options: Unpack[TurnOptions]
    ) -> AgentRunResult[OutputT]:
        """Continue a turn that was suspended, crashed or failed. If it has completed, return its result."""
        check_options(options, TurnOptions)
        return await self._resume(self._snapshot(), session_id, answers, options)

    @overload
    def resume_sync(
        self, session_id: str, answers: Answers | None = None, *, deps: DepsT, **options: Unpack[TurnKeywords]
    ) -> AgentRunResult[OutputT]: ...
    @overload
    def resume_sync(
        self: Runnable[None, OutputT],
        session_id: str,
        answers: Answers | None = None,
        **options: Unpack[TurnKeywords],
    ) -> AgentRunResult[OutputT]: ...
    def resume_sync(
        self, session_id: str, answers: Answers | None = None, **options: Unpack[TurnOptions]
    ) -> AgentRunResult[OutputT]:
        check_options(options, TurnOptions)
        return self._noted(
            run_sync(resume_turn(self._snapshot(), session_id, answers, options, is_async=False))
        )

    @overload
    def resume_stream(
        self, session_id: str, answers: Answers | None = None, *, deps: DepsT, **options: Unpack[TurnKeywords]
    ) -> StreamedRunResult[OutputT]: ...
    @overload
    def resume_stream(
        self: Runnable[None, OutputT],
        session_id: str,
        answers: Answers | None = None,
        **options: Unpack[TurnKeywords],
    ) -> StreamedRunResult[OutputT]: ...
    def resume_stream(
        self, session_id: str, answers: Answers | None = None, **options: Unpack[TurnOptions]
    ) -> StreamedRunResult[OutputT]:
        """Resume a turn and stream it, as `run_stream` does. Earlier events are not sent again."""
        check_options(options, TurnOptions)
        agent = replace(self._snapshot(), needs_deltas=True)
        return _streamed(partial(self._resume, agent, session_id, answers), options, agent)

    @overload
    def resume_stream_events(
        self, session_id: str, answers: Answers | None = None, *, deps: DepsT, **options: Unpack[TurnKeywords]
    ) -> AgentEventStream[OutputT]: ...
    @overload
    def resume_stream_events(
        self: Runnable[None, OutputT],
        session_id: str,
        answers: Answers | None = None,
        **options: Unpack[TurnKeywords],
    ) -> AgentEventStream[OutputT]: ...
    def resume_stream_events(
        self, session_id: str, answers: Answers | None = None, **options: Unpack[TurnOptions]
    ) -> AgentEventStream[OutputT]:
        check_options(options, TurnOptions)
        return AgentEventStream(_heard(partial(self._resume, self._snapshot(), session_id, answers), options))

    @overload
    async def achat(self, prompt: Prompt, *, deps: DepsT, **options: Unpack[TurnKeywords]) -> OutputT: ...
    @overload
    async def achat(
        self: Runnable[None, OutputT], prompt: Prompt, **options: Unpack[TurnKeywords]
    ) -> OutputT: ...
    async def achat(self, prompt: Prompt, **options: Unpack[TurnOptions]) -> OutputT:
        """Add a turn to the agent's own conversation and return its output, or raise `TurnSuspended`.

        Handoffs call this too. Their turn runs in a child session, and not in the agent's own conversation.
        """
        check_options(options, TurnOptions)
        if (child := handed_off.get()) and child.agent is self:
            return await child.achat(prompt, options)  # type: ignore[no-any-return]
        return self._output_of(await self.run(prompt, session_id=self.session_id, **options))

    @overload
    def chat(self, prompt: Prompt, *, deps: DepsT, **options: Unpack[TurnKeywords]) -> OutputT: ...
    @overload
    def chat(self: Runnable[None, OutputT], prompt: Prompt, **options: Unpack[TurnKeywords]) -> OutputT: ...
    def chat(self, prompt: Prompt, **options: Unpack[TurnOptions]) -> OutputT:
        check_options(options, TurnOptions)
        return self._output_of(self.run_sync(prompt, session_id=self.session_id, **options))

    start = chat

    @cached_property
    def session_id(self) -> str:
        """The session that holds the agent's own conversation. Assign another to switch or start afresh."""
        return new_id("chat")

    async def _resume(
        self, agent: Snapshot, session_id: str, answers: Answers | None, options: TurnOptions
    ) -> AgentRunResult[OutputT]:
        return self._noted(await resume_turn(agent, session_id, answers, options))

    def _noted(self, result: AgentRunResult[OutputT]) -> AgentRunResult[OutputT]:
        if result.session_id == self.session_id:
            self._history = result.messages
        return result

    def _output_of(self, result: AgentRunResult[OutputT]) -> OutputT:
        if self._noted(result).status == "suspended":
            raise TurnSuspended(self.session_id, result.pending)
        return result.output


def _heard(run: Callable[[Any], Any], options: TurnOptions) -> Start:
    """Return a function that takes a listener, and starts `run(options)` streaming to it."""

    def start(listener: Emit) -> Any:
        given = options.get("delivery") or DeliveryChannels()
        delivery = replace(given, callbacks=(*given.callbacks, listener), enable_streaming=True)
        return run({**options, "delivery": delivery})

    return start


def _streamed(run: Callable[[Any], Any], options: TurnOptions, agent: Snapshot) -> StreamedRunResult[Any]:
    usage = options["usage"] = options.get("usage") or RunUsage()
    return StreamedRunResult(_heard(run, options), partial(_output_type, options, agent), usage)


def _output_type(options: TurnOptions, agent: Snapshot) -> Output:
    return Output(options["output_type"]) if options.get("output_type") else agent.compiled.output
