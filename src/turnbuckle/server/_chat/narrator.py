"""Converts a journal's entries and a turn's live events into the items of a chat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from turnbuckle import messages as m
from turnbuckle.agent import Agent
from turnbuckle.host._queue import Letter
from turnbuckle.server._chat import items
from turnbuckle.server._chat.ids import shown_id
from turnbuckle.server._chat.items import Item
from turnbuckle.server._screening import screens_output
from turnbuckle.turn import journal
from turnbuckle.turn.envelope import envelope_of
from turnbuckle.turn.pending import Answer, PendingCall, ToolApproved


class Narrator:
    """Emits each call, result and message once, whether it comes from an entry, an event or both.

    The journal holds what the model said before any hook masked or blocked it. So for an agent with such
    hooks, the model's text and arguments come only from live events, and the journal gives the turn's output.
    """

    def __init__(self, agent: Agent[Any, Any]) -> None:
        self._is_screened = screens_output(agent)
        self.ended: journal.TurnEnded | None = None
        self._prompt_id: str | None = None
        """The turn's id, from its start until its prompt has been emitted."""
        self._told: set[str] = set()
        self._begun: set[str] = set()
        self._asked_in_passing: items.User | None = None
        self._calls: dict[str, m.ToolCallPart] = {}
        self._open: set[str] = set()
        self._called: set[str] = set()
        self._anchor, self._blocks = "", Counter[str]()
        self._block: tuple[str, Literal["text", "reasoning"]] | None = None
        self._step_is_told = self._has_spoken = False

    def entry(self, entry: journal.Entry, *, heard: bool = False) -> Iterator[Item]:
        """Yield an entry's items. With `heard`, skip the model's text, which live events already gave."""
        match entry:
            case journal.TurnStarted():
                self._prompt_id, self.ended = entry.turn_id, None
            case journal.TurnResumed():
                self.ended = None
            case journal.TurnEnded():
                self.ended = entry
                yield from self.conclude(entry.output)
            case journal.MessageAdded(m.ModelRequest() as request):
                for part in request.parts:
                    if isinstance(part, m.ToolResultPart):
                        yield from self._result(part)
                yield from self._request(request)
            case journal.MessageAdded(m.ModelResponse() as response):
                yield from self._response(response, heard=heard)
            case journal.Intent(call_id):
                yield from self._stored_call(call_id)
            case journal.Asked(call_id):
                yield from self._stored_call(call_id)
            case journal.CallFinished(result):
                yield from self._stored_call(result.tool_call_id)
                yield from self._result(result)

    def event(self, event: m.AgentStreamEvent) -> Iterator[Item]:
        match event:
            case m.PartDeltaEvent(_, m.TextPartDelta(text)):
                yield from self._words("text", text)
            case m.PartDeltaEvent(_, m.ThinkingPartDelta(text)):
                yield from self._words("reasoning", text)
            case m.PartStartEvent(index, part):
                if index == 0:
                    self._next_step()
                yield from self._spoken(part)
            case m.PartEndEvent(_, part):
                yield from self._whole(part)
            case m.StreamResetEvent() if self._step_is_told:
                self._next_step()
                yield items.Retry()
            case m.FunctionToolCallEvent(part) if part.tool_call_id.rpartition("/")[0] not in self._called:
                yield from self._call(part.tool_call_id, part.tool_name, part.args_as_dict())
            case m.FunctionToolResultEvent(part):
                yield from self._result(part)
            case m.QueuedMessageEvent(_, m.ModelRequest(run_id=str()) as request, _, reply):
                yield from self._request(request)
                if reply:
                    yield from self._response(reply)

    def lose_track(self) -> Iterator[Item]:
        """Retract the text in progress, because events were lost. The output will be sent whole."""
        if self._block:
            yield items.Retry()
        self._next_step()

    def letters(self, letters: Iterable[Letter]) -> Iterator[Item]:
        """Yield the user's messages that are still in the queue."""
        for letter in letters:
            envelope = letter.envelope
            if envelope.sender == "user" and envelope.id not in self._told:
                self._told.add(envelope.id)
                user = _user(envelope.id, letter.message)
                yield items.Aside(user, envelope.reply.text or "") if envelope.reply else user

    def begin(self, message_id: str, *, answers_user: bool = True) -> items.Begin:
        self._begun.add(message_id)
        self._anchor = items.answer_id(shown_id(message_id))
        self._blocks.clear()
        self._next_step()
        return items.Begin(self._anchor, answers_user)

    def offers(self, questions: Sequence[PendingCall]) -> Iterator[Item]:
        """Yield an offer for each question. Delegates' calls get a step of their own.

        The AI SDK posts answers only once no call of the last step is open, and a delegation stays open.
        """
        yield from (items.Offer(question) for question in questions if not question.path)
        if delegated := [items.Offer(question) for question in questions if question.path]:
            self._next_step()
            for offer in delegated:
                yield from self._call(offer.call.id, offer.call.name, offer.call.args)
                yield offer

    def answered(self, question: PendingCall, answer: Answer) -> Iterator[Item]:
        """Show the answer as a delegate's call's result, since the real one is in another session."""
        if question.path:
            is_approved = isinstance(answer, ToolApproved)
            yield items.Result(
                question.id, *(("Approved.", "success") if is_approved else ("Denied.", "denied"))
            )

    def _request(self, request: m.ModelRequest) -> Iterator[Item]:
        envelope, message_id = envelope_of(request), self._prompt_id
        self._prompt_id = None
        if envelope and envelope.id in self._begun:
            return
        # The turn continues below the messages that were exchanged while it waited.
        if envelope and envelope.sender == "host":
            yield self.begin(envelope.id, answers_user=False)
        elif envelope and envelope.is_aside:
            self._asked_in_passing = None if envelope.id in self._told else _user(envelope.id, request)
            self._told.add(envelope.id)
        elif message_id := (envelope.id if envelope and envelope.sender == "user" else message_id):
            if message_id not in self._told:
                self._told.add(message_id)
                yield _user(message_id, request)
            yield self.begin(message_id)

    def _response(self, response: m.ModelResponse, *, heard: bool = False) -> Iterator[Item]:
        if envelope_of(response):
            if self._asked_in_passing:
                yield items.Aside(self._asked_in_passing, response.text or "")
            return
        self._calls = {call.tool_call_id: call for call in response.tool_calls}
        if heard:
            return
        self._next_step()
        for part in () if self._is_screened else response.parts:
            yield from self._spoken(part)
            yield from self._whole(part)

    def _spoken(self, part: m.ModelResponsePart) -> Iterator[Item]:
        if isinstance(part, m.TextPart | m.ThinkingPart):
            yield from self._words("text" if isinstance(part, m.TextPart) else "reasoning", part.content)

    def _whole(self, part: m.ModelResponsePart) -> Iterator[Item]:
        match part:
            case m.FilePart(content):
                yield from self._step()
                yield items.File(content)
            case m.NativeToolCallPart():
                yield from self._call(part.tool_call_id, part.tool_name, part.args_as_dict())
            case m.NativeToolReturnPart() if part.tool_call_id in self._open:
                self._open.remove(part.tool_call_id)
                yield items.Result(part.tool_call_id, part.content, part.outcome)

    def _next_step(self) -> None:
        self._block, self._step_is_told, self._has_spoken = None, False, False

    def _step(self) -> Iterator[Item]:
        if not self._step_is_told:
            self._step_is_told = True
            yield items.Step()

    def _words(self, kind: Literal["text", "reasoning"], text: str) -> Iterator[Item]:
        if not text:
            return
        yield from self._step()
        if self._block is None or self._block[1] != kind:
            self._block = items.words_id(self._anchor, kind, self._blocks[kind]), kind
            self._blocks[kind] += 1
        self._has_spoken |= kind == "text"
        yield items.Words(self._block[0], kind, text)

    def _stored_call(self, call_id: str) -> Iterator[Item]:
        """Yield a call that has begun. Output tools, and calls queued behind a waiting one, never do."""
        if part := self._calls.get(call_id):
            yield from self._call(call_id, part.tool_name, {} if self._is_screened else part.args_as_dict())

    def _call(self, call_id: str, name: str, args: dict[str, Any]) -> Iterator[Item]:
        if call_id not in self._called:
            self._called.add(call_id)
            self._open.add(call_id)
            yield from self._step()
            self._anchor, self._block, self._has_spoken = call_id, None, False
            self._blocks.clear()
            yield items.Call(call_id, name, args)

    def _result(self, part: m.ToolResultPart) -> Iterator[Item]:
        if part.tool_call_id in self._open:
            self._open.remove(part.tool_call_id)
            outcome = part.outcome if isinstance(part, m.ToolReturnPart) else "failed"
            yield items.Result(
                part.tool_call_id, part.content, "failed" if outcome == "interrupted" else outcome
            )

    def conclude(self, output: Any) -> Iterator[Item]:
        """Yield the output, unless it is text that has just been sent."""
        if isinstance(output, str):
            yield from () if self._has_spoken else self._words("text", output)
        elif output is not None:
            yield items.Output(output)


def _user(message_id: str, request: m.ModelRequest) -> items.User:
    content = [item for part in request.parts if type(part) is m.UserPromptPart for item in part.items]
    return items.User(shown_id(message_id), content)
