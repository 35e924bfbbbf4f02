"""Following one launch of a CLI: its events become the transcript, and its calls go to the host.

The transcript is the true conversation. Whenever the CLI's own copy stops matching it, the driver
returns, and the CLI is started again on the transcript.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.structs import replace

from turnbuckle.exceptions import OutcomeUnknown, ToolFailed
from turnbuckle.gate._failures import CommandFailed, FailedInDoubt
from turnbuckle.messages import (
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    StreamResetEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
)
from turnbuckle.runtime.clis._conversation import (
    BuiltinEnded,
    Called,
    Conversation,
    Event,
    Finished,
    PermissionAsked,
    Responded,
    Retried,
    Said,
)
from turnbuckle.runtime.clis._process import Json
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.nodes import End
from turnbuckle.turn.protocols import BuiltinTool, Host
from turnbuckle.usage import RequestUsage, RunUsage

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_reasoning_tokens",
)


class _Draft:
    """The text of the response in progress, which is streamed to listeners as it arrives."""

    def __init__(self, host: Host) -> None:
        self._emit = host.emit
        self._parts: list[TextPart | ThinkingPart] = []
        self._pieces: list[str] = []
        self._thinking = False

    def add(self, said: Said) -> None:
        if said.thinking != self._thinking:
            self._end_part()
        self._thinking, index = said.thinking, len(self._parts)
        if self._pieces:
            self._emit(
                PartDeltaEvent(index, (ThinkingPartDelta if said.thinking else TextPartDelta)(said.text))
            )
        else:
            self._emit(PartStartEvent(index, self._part(said.text)))
        self._pieces.append(said.text)

    def discard(self) -> None:
        if self._parts or self._pieces:
            self._emit(StreamResetEvent("The CLI is asking its model again."))
        self._parts, self._pieces = [], []

    def take(self, calls: Sequence[ToolCallPart]) -> list[TextPart | ThinkingPart | ToolCallPart]:
        self._end_part()
        parts, self._parts = self._parts, []
        for index, call in enumerate(calls, len(parts)):
            self._emit(PartStartEvent(index, call))
            self._emit(PartEndEvent(index, call))
        return [*parts, *calls]

    def _part(self, text: str) -> TextPart | ThinkingPart:
        return ThinkingPart(text) if self._thinking else TextPart(text)

    def _end_part(self) -> None:
        if self._pieces:
            self._parts.append(self._part("".join(self._pieces)))
            self._emit(PartEndEvent(len(self._parts) - 1, self._parts[-1]))
            self._pieces = []


class _Stale(Exception):
    """The CLI's copy of the conversation is no longer the transcript."""


class Driver:
    """Passes one launch's responses and calls to the host, and the host's results back to the CLI.

    The driver runs no call and decides nothing itself. It stops as soon as the CLI's copy of the conversation
    differs from the transcript.
    """

    def __init__(
        self,
        host: Host,
        cli: Conversation,
        events: AsyncIterator[Event],
        offer: ModelRequestParameters,
        provider: str | None,
    ) -> None:
        self._host = host
        self._cli = cli
        self._events = events
        self._offer = offer
        self._provider = provider
        self._backlog: deque[Event] = deque()
        self._draft = _Draft(host)
        self._unrecorded: Responded | None = None
        self._announced: dict[str, ToolCallPart] = {}
        """The calls of the latest response that have not run."""
        self._results: dict[str, ToolResultPart] = {}
        """Results that the CLI has not asked for yet."""
        self._used = RunUsage()
        self._misled = False
        """Whether a call was refused only to let another finish. After a restart the model makes it again."""

    async def run(self) -> End | None:
        """The turn's end, or None if the CLI must be started again."""
        try:
            while True:
                event = self._backlog.popleft() if self._backlog else await anext(self._events)
                match event:
                    case Said() if event.text:
                        await self._next_response()
                        self._draft.add(event)
                    case Retried() if not self._unrecorded:
                        self._draft.discard()
                    case Responded():
                        await self._next_response()
                        self._unrecorded = event
                        self._announced = {call.tool_call_id: call for call in event.calls}
                        # A CLI would hide that an answer was withheld or cut off.
                        if event.finish_reason == "content_filter" or (
                            event.finish_reason and not event.calls
                        ):
                            return await self._finish(Finished())
                    case Called():
                        if end := await self._call(event):
                            return end
                    case PermissionAsked():
                        await self._authorize(event)
                    case BuiltinEnded(release=release) if release:
                        release()
                    case Finished():
                        return await self._finish(event)
        except _Stale:
            return None

    def _response(self, calls: Sequence[ToolCallPart] = ()) -> ModelResponse:
        ended, self._unrecorded = self._unrecorded or Responded(), None
        self._used.add(ended.usage)
        version = self._cli.version
        return ModelResponse(
            self._draft.take(calls),
            ended.usage,
            self._cli.model,
            self._provider,
            finish_reason=ended.finish_reason or ("tool_call" if calls else "stop"),
            metadata={"runtime_version": version} if version else None,
        )

    async def _next_response(self) -> None:
        """A response that never reached the host, such as a call that the CLI refused, still counts."""
        if self._results:
            raise _Stale
        if self._unrecorded:
            await self._host.record_response(replace(self._response(), finish_reason="paused"))
            await self._host.respond()

    async def _finish(self, finished: Finished) -> End | None:
        if self._results:
            raise _Stale
        response = self._response()
        if total := finished.total:
            rest = {n: max(getattr(total, n) - getattr(self._used, n), 0) for n in _COUNTS}
            counts: dict[str, Any] = {n: getattr(response.usage, n) + rest[n] for n in _COUNTS}
            response = replace(response, usage=RequestUsage(**counts))
        await self._host.record_response(
            replace(response, finish_reason=finished.finish_reason or response.finish_reason)
        )
        return await self._host.respond()

    async def _call(self, called: Called) -> End | None:
        """Run the call, and with it the others of its response, as the native loop would."""
        call_id, began = called.call.tool_call_id, time.monotonic()
        if call_id not in self._results:
            calls = [called.call]
            if call_id in self._announced:
                calls, self._announced = list(self._announced.values()), {}
            await self._host.record_response(self._response(calls))
            if end := await self._host.respond():
                return end
            results: Any = self._host.last_request.parts
            self._results |= zip((call.tool_call_id for call in calls), results, strict=True)
            await self._check_current(time.monotonic() - began)
            if not all(map(self._cli.can_carry, results)):
                raise _Stale
        called.answer(self._results.pop(call_id))
        return None

    async def _authorize(self, asked: PermissionAsked) -> None:
        report: BuiltinEnded | None = None
        allowed = False

        async def run(args: Json) -> str:
            nonlocal report, allowed
            allowed = True
            asked.allow(args)
            report = await self._report_of(asked.call.tool_call_id)
            if report.failed:
                raise _failure(asked.tool, report)
            return report.text

        result = await self._host.authorize(self._response([asked.call]), asked.tool, run)
        await self._check_current()
        text = result.model_response_str()
        if report:
            if text != report.text:
                raise _Stale
            if report.release:
                report.release()
        elif not allowed:
            if not (isinstance(result, ToolReturnPart) and result.outcome == "denied"):
                raise _Stale  # a hook or a person gave a result, which a refusal cannot carry
            asked.deny(text)

    async def _report_of(self, call_id: str) -> BuiltinEnded:
        """Wait for a built-in tool to finish.

        Other events are queued meanwhile, unless the model has moved on.
        """
        moved_on = False
        unread, self._backlog = self._backlog, deque()
        while True:
            event = unread.popleft() if unread else await anext(self._events)
            if isinstance(event, BuiltinEnded) and event.call_id == call_id:
                self._backlog += unread
                return event
            self._backlog.append(event)
            moved_on = moved_on or isinstance(event, Responded)
            if isinstance(event, Finished) or (moved_on and isinstance(event, Called | PermissionAsked)):
                self._backlog += unread
                raise OutcomeUnknown("The CLI went on without saying how the call ended.")
            if isinstance(event, PermissionAsked) and self._cli.stalls_on_questions:
                event.deny("Not yet.")
                self._misled = True

    async def _check_current(self, waited: float = 0) -> None:
        if await self._host.deliver_queued():
            raise _Stale
        if self._misled or waited > self._cli.patience or await self._host.prepare_step() != self._offer:
            raise _Stale


def _failure(tool: BuiltinTool, report: BuiltinEnded) -> ToolFailed:
    """A CLI's file and web tools do nothing when they fail, but a command has run up to its error."""
    if "shell.execute" not in tool.effects:
        return ToolFailed(report.text)
    return (FailedInDoubt if report.cut_short else CommandFailed)(report.text)
