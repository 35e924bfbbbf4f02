"""The AG-UI protocol, version 1."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from turnbuckle._text import to_json
from turnbuckle.exceptions import UserError
from turnbuckle.messages import BinaryContent, UserContent
from turnbuckle.server._attachments import ONLY_INLINE, from_base64
from turnbuckle.server._chat import items
from turnbuckle.server._chat.items import Item, Json, Posted
from turnbuckle.turn.pending import Answer, ToolApproved, ToolDenied

WAITING = "turnbuckle.waiting"
"""The activity type that tells the user that staff are reviewing a call."""

_RESPONSE_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source | None = None

    def content(self) -> UserContent:
        if self.type == "text":
            return self.text
        if self.source is None or self.source.type != "data":
            raise UserError(ONLY_INLINE)
        return from_base64(self.source.value, self.source.mime_type)


class _UserMessage(msgspec.Struct):
    id: str
    content: str | list[_Part]


class _Decision(msgspec.Struct, rename="camel"):
    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def answer(self) -> Answer:
        decision = msgspec.convert(self.payload, _Decision)
        if decision.approved:
            return ToolApproved(override_args=decision.edited_args)
        return ToolDenied(decision.reason) if decision.reason else ToolDenied()


class AgUiRequest(msgspec.Struct, rename="camel"):
    """A `RunAgentInput`. Its `tools`, `context` and `state` are the browser's word, and are not read."""

    thread_id: str
    run_id: str
    messages: list[dict[str, Any]] = []
    resume: list[_Resume] | None = None

    def posted(self) -> Posted:
        resume = self.resume or ()
        posted = Posted(
            thread_id=self.thread_id,
            answers={each.interrupt_id: each.answer() for each in resume if each.status == "resolved"},
            dismissed=[each.interrupt_id for each in resume if each.status == "cancelled"],
        )
        last: Json = next((each for each in reversed(self.messages) if each.get("role") != "activity"), {})
        if last.get("role") != "user":
            return posted
        message = msgspec.convert(last, _UserMessage)
        given = message.content
        content = [given] if isinstance(given, str) else [part.content() for part in given]
        return msgspec.structs.replace(posted, message_id=message.id, content=content)


class Writer:
    """Writes items as AG-UI events, and keeps a copy of the client's list of messages.

    AG-UI can retract text only by sending a snapshot of that whole list. The list starts as the one that was
    posted or, on a reconnection, as the stored thread.
    """

    headers = ()
    trailer = b""
    rewinds = True

    def __init__(self, body: AgUiRequest) -> None:
        self._run = {"threadId": body.thread_id, "runId": body.run_id}
        self._messages = list(body.messages)
        self._is_rewinding = False
        self._words: items.Words | None = None
        self._pieces = _Pieces()
        self._step_texts: list[str] = []
        """The ids of the step's text messages."""
        self._interrupts: list[Json] = []
        self._result: Json = {}

    def opening(self) -> Iterator[Json]:
        yield {"type": "RUN_STARTED", **self._run}

    def write(self, item: Item) -> Iterator[Json]:
        match item:
            case items.Rewind():
                self._messages, self._is_rewinding = [], True
            case items.CaughtUp() if self._is_rewinding:
                self._is_rewinding = False
                yield self._snapshot()
                yield from _start(self._words) if self._words else ()
            case items.User() | items.Aside() | items.CaughtUp():
                self._messages += _said(item) if self._is_rewinding else ()
            # The stream failed before the whole thread was ready to send.
            case items.End() if self._is_rewinding:
                yield self._end(item)
            case _:
                events = [*self._end_words(item), *self._events(item)]
                yield from () if self._is_rewinding else events

    def _events(self, item: Item) -> Iterator[Json]:
        match item:
            case items.Begin():
                self._result = {}
            case items.Step():
                self._step_texts = []
            case items.Words(id, kind, text):
                if self._words is None:
                    self._words, self._pieces = item, _Pieces()
                    role = "assistant" if kind == "text" else "reasoning"
                    self._messages.append({"id": id, "role": role, "content": self._pieces})
                    self._step_texts += [id] if kind == "text" else []
                    yield from _start(item)
                self._pieces.append(text)
                yield {"type": f"{kind.upper()}_MESSAGE_CONTENT", "messageId": id, "delta": text}
            case items.Retry():
                self._messages = [each for each in self._messages if each.get("id") not in self._step_texts]
                yield self._snapshot()
            case items.Call(id, name, args):
                text = to_json(args).decode()
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": text}}
                self._messages.append({"id": id, "role": "assistant", "toolCalls": [call]})
                yield {"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": name}
                yield {"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": text}
                yield {"type": "TOOL_CALL_END", "toolCallId": id}
            case items.Result(call_id, value, outcome):
                text = value if isinstance(value, str) else to_json(value).decode()
                result = {"toolCallId": call_id, "content": text, "metadata": {"outcome": outcome}}
                self._messages.append({"id": f"{call_id}-result", "role": "tool", **result})
                yield {"type": "TOOL_CALL_RESULT", "messageId": f"{call_id}-result", **result}
            case items.File(content):
                yield {"type": "CUSTOM", "name": "turnbuckle.file", "value": _part(content)}
            case items.Output(value):
                self._result = {"result": value}
            case items.Waiting(id):
                yield {
                    "type": "ACTIVITY_SNAPSHOT",
                    "messageId": id,
                    "activityType": WAITING,
                    "content": item.data,
                }
            case items.Offer():
                self._interrupts.append(_interrupt(item))
            case items.End():
                yield self._end(item)

    def _end_words(self, following: Item) -> Iterator[Json]:
        if (words := self._words) and not (isinstance(following, items.Words) and following.id == words.id):
            self._words = None
            yield {"type": f"{words.kind.upper()}_MESSAGE_END", "messageId": words.id}
            if words.kind == "reasoning":
                yield {"type": "REASONING_END", "messageId": words.id}

    def _snapshot(self) -> Json:
        messages = [
            {**each, "content": "".join(each["content"])} if type(each.get("content")) is _Pieces else each
            for each in self._messages
        ]
        # Without this, a client would keep a waiting notice that the snapshot no longer has.
        owned = {"@ag-ui/client": {"authoritativeActivityTypes": [WAITING]}}
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages, "metadata": owned}

    def _end(self, end: items.End) -> Json:
        if end.status == "failed":
            return {"type": "RUN_ERROR", "message": end.error, "code": end.code}
        if self._interrupts:
            outcome: Json = {"type": "interrupt", "interrupts": self._interrupts}
            return {"type": "RUN_FINISHED", **self._run, "outcome": outcome}
        outcome = {"type": "cancelled" if end.status == "cancelled" else "success"}
        return {"type": "RUN_FINISHED", **self._run, "outcome": outcome, **self._result}


class _Pieces(list[str]):
    """The content of a message that is being streamed. It is joined only for a snapshot."""


def _start(words: items.Words) -> Iterator[Json]:
    if words.kind == "text":
        yield {"type": "TEXT_MESSAGE_START", "messageId": words.id, "role": "assistant"}
    else:
        yield {"type": "REASONING_START", "messageId": words.id}
        yield {"type": "REASONING_MESSAGE_START", "messageId": words.id, "role": "reasoning"}


def _said(item: items.User | items.Aside | items.CaughtUp) -> Sequence[Json]:
    match item:
        case items.Aside(user, reply):
            return [
                *_said(user),
                {"id": items.first_words_id(user.id), "role": "assistant", "content": reply},
            ]
        case items.User(id, [str(text)]):
            return [{"id": id, "role": "user", "content": text}]
        case items.User(id, content):
            return [{"id": id, "role": "user", "content": [_part(each) for each in content]}]
    return []


def _part(content: UserContent) -> Json:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    kind = (content.media_type or "").partition("/")[0]
    source = {"mimeType": content.media_type} if content.media_type else {}
    if isinstance(content, BinaryContent):
        source |= {"type": "data", "value": content.base64}
    else:
        source |= {"type": "url", "value": content.url}
    return {"type": kind if kind in ("image", "audio", "video") else "document", "source": source}


def _interrupt(offer: items.Offer) -> Json:
    question = offer.question
    interrupt = {
        "id": question.id,
        "reason": "tool_call",
        "toolCallId": offer.call.id,
        "message": question.reason,
        "responseSchema": _RESPONSE_SCHEMA,
        "metadata": {"toolName": offer.call.name, "args": offer.call.args},
    }
    return {**interrupt, "expiresAt": question.expires_at.isoformat()} if question.expires_at else interrupt
