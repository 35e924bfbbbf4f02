"""The AI SDK's UI message stream, versions 6 and 7. They differ only in that 7 can retract a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from turnbuckle._text import to_json
from turnbuckle.messages import BinaryContent, UserContent
from turnbuckle.server._attachments import from_data_url
from turnbuckle.server._chat import items
from turnbuckle.server._chat.items import Item, Json, Posted
from turnbuckle.turn.pending import Answer, ToolApproved, ToolDenied


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    state: str | None = None
    approval: _Approval | None = None


class _Message(msgspec.Struct):
    id: str
    role: str
    parts: list[_Part] = []


class AiSdkRequest(msgspec.Struct, rename="camel"):
    """What `DefaultChatTransport` posts."""

    id: str
    messages: list[_Message]
    trigger: str = "submit-message"
    message_id: str | None = None

    def posted(self) -> Posted:
        answers = {
            part.approval.id: _answer(part.approval)
            for message in self.messages
            for part in message.parts
            if part.state == "approval-responded" and part.approval
        }
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != "user":
            return Posted(thread_id=self.id, answers=answers)
        content: list[UserContent] = [
            part.text if part.type == "text" else from_data_url(part.url, part.filename)
            for part in last.parts
            if part.type in ("text", "file")
        ]
        is_edit = self.trigger == "submit-message" and self.message_id == last.id
        return Posted(
            thread_id=self.id, message_id=last.id, content=content, is_edit=is_edit, answers=answers
        )


def _answer(approval: _Approval) -> Answer:
    if approval.approved:
        return ToolApproved()
    return ToolDenied(approval.reason) if approval.reason else ToolDenied()


class Writer:
    """Writes items as the AI SDK's chunks.

    A client starts a new message for a new id only on a reconnection. Otherwise each response is one message.
    """

    headers = (("x-vercel-ai-ui-message-stream", "v1"),)
    trailer = b"data: [DONE]\n\n"
    rewinds = False

    def __init__(self, version: int, *, is_reconnection: bool) -> None:
        self._version, self._is_reconnection = version, is_reconnection
        self._has_started = self._in_step = False
        self._has_own_message = False
        """False while the response adds to a message that the client already has."""
        self._words: items.Words | None = None
        self._calls: set[str] = set()

    def opening(self) -> Iterable[Json]:
        return ()

    def write(self, item: Item) -> Iterator[Json]:
        if isinstance(item, items.User | items.Aside | items.Rewind | items.CaughtUp):
            return
        if self._words and not (isinstance(item, items.Words) and item.id == self._words.id):
            yield {"type": f"{self._words.kind}-end", "id": self._words.id}
            self._words = None
        if isinstance(item, items.Begin):
            if self._is_reconnection or not self._has_started:
                yield from self._finish_step()
                self._has_started, self._has_own_message, self._calls = True, True, set()
                yield {"type": "start", "messageId": item.id}
            return
        if not self._has_started:
            self._has_started = True
            yield {"type": "start"}
        yield from self._chunks(item)

    def _chunks(self, item: Item) -> Iterator[Json]:
        match item:
            case items.Step():
                yield from self._finish_step()
                self._in_step = True
                yield {"type": "start-step"}
            case items.Words(id, kind, text):
                if self._words is None:
                    self._words = item
                    yield {"type": f"{kind}-start", "id": id}
                yield {"type": f"{kind}-delta", "id": id, "delta": text}
            case items.Retry():
                yield {"type": "reset-step"} if self._version >= 7 else {"type": "data-retry", "data": {}}
            case items.Call():
                self._calls.add(item.id)
                yield _input(item)
            case items.Result(call_id, value, outcome) if self._has(call_id):
                state = {"success": "available", "failed": "error", "denied": "denied"}[outcome]
                yield {"type": f"tool-output-{state}", "toolCallId": call_id, **_result(value, outcome)}
            case items.Offer(question) if self._has((call := item.call).id):
                yield _input(call)
                request = {"approvalId": question.id, "toolCallId": call.id, "reason": question.reason}
                yield {"type": "tool-approval-request", **request}
            case items.File() | items.Output() | items.Waiting():
                yield _plain_part(item)
            case items.End("failed", error):
                yield {"type": "error", "errorText": error}
            case items.End(status):
                yield from self._finish_step()
                if status == "cancelled":
                    yield {"type": "abort"}
                reason = {"completed": "stop", "waiting": "tool-calls", "cancelled": "other"}[status]
                yield {"type": "finish", "finishReason": reason}

    def _has(self, call_id: str) -> bool:
        """Whether the client's current message has this call. It throws on a chunk about any other."""
        return call_id in self._calls or not self._has_own_message

    def _finish_step(self) -> Iterator[Json]:
        if self._in_step:
            self._in_step = False
            yield {"type": "finish-step"}


def ui_messages(told: Iterable[Item]) -> list[Json]:
    """Convert a thread to the initial `messages` of `useChat`."""
    messages: list[Json] = []
    parts: list[Json] = []
    calls: dict[str, Json] = {}
    for item in told:
        match item:
            case items.User():
                messages.append(_user(item))
            case items.Aside(user, reply):
                said = [{"type": "step-start"}, {"type": "text", "text": reply, "state": "done"}]
                messages += [
                    _user(user),
                    {"id": items.answer_id(user.id), "role": "assistant", "parts": said},
                ]
            case items.Begin(id):
                messages.append({"id": id, "role": "assistant", "parts": (parts := [])})
            case items.Step():
                parts.append({"type": "step-start"})
            case items.Words(_, kind, text):
                parts.append({"type": kind, "text": text, "state": "done"})
            case items.Call(id, name, args):
                call = {"toolCallId": id, "state": "input-available", "input": args, "providerExecuted": True}
                parts.append(calls.setdefault(id, {"type": f"tool-{name}", **call}))
            case items.Result(call_id, value, outcome):
                # The state "output-denied" needs the approval, and a rule denies a call without one.
                state, outcome = ("available", outcome) if outcome == "success" else ("error", "failed")
                calls[call_id] |= {"state": f"output-{state}", **_result(value, outcome)}
            case items.Offer(question):
                call_id, args = item.call.id, item.call.args
                asked = {"state": "approval-requested", "input": args, "approval": {"id": question.id}}
                calls[call_id] |= asked
            case items.File() | items.Output() | items.Waiting():
                parts.append(_plain_part(item))
    return [message for message in messages if message["parts"]]


def _user(user: items.User) -> Json:
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else _file(each) for each in user.content
    ]
    return {"id": user.id, "role": "user", "parts": parts}


def _file(file: Any) -> Json:
    is_inline = isinstance(file, BinaryContent)
    part = {
        "type": "file",
        "url": file.data_uri if is_inline else file.url,
        "mediaType": file.media_type or "",
    }
    return {**part, "filename": file.identifier} if is_inline and file.identifier else part


def _plain_part(item: items.File | items.Output | items.Waiting) -> Json:
    """Encode an item whose stream chunk and message part have the same form."""
    match item:
        case items.File(content):
            return {"type": "file", "url": content.data_uri, "mediaType": content.media_type}
        case items.Output(value):
            return {"type": "data-output", "data": value}
    return {"type": "data-waiting", "id": item.id, "data": item.data}


def _input(call: items.Call) -> Json:
    """Encode a call. `providerExecuted` stops the browser's `onToolCall` from running it too."""
    named = {"toolCallId": call.id, "toolName": call.name, "input": call.args}
    return {"type": "tool-input-available", **named, "providerExecuted": True}


def _result(value: Any, outcome: str) -> Json:
    if outcome == "failed":
        return {"errorText": value if isinstance(value, str) else to_json(value).decode()}
    return {"output": value} if outcome == "success" else {}
