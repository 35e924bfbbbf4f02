"""Removes from a request's history what the provider refuses. The stored history never changes.

If a request succeeded only after an item was left out, its response lists that item's key in
`provider_details`. Every later request then leaves the item out too, in any process, without being refused
first.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from turnbuckle._text import canonical_json
from turnbuckle.llm._encoding import as_text, file_note
from turnbuckle.messages import (
    FilePart,
    Media,
    MessageList,
    ModelMessage,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    RetryPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

LEFT_OUT = "left_out"
"""The entry of a response's `provider_details` that lists the keys."""

_NOTE = "[The provider refused this {}, of {:,} characters, so it is left out.]"
_NATIVE_PARTS = frozenset({NativeToolCallPart, NativeToolReturnPart})

Removable: TypeAlias = Media | ModelRequestPart | ModelResponsePart
_Calls: TypeAlias = tuple[NativeToolCallPart, ...]


class _Sendable(Struct, frozen=True):
    messages: MessageList
    unanswered: _Calls = ()
    """Calls of Anthropic's server-side tools that it has not run yet."""


_NOTHING = _Sendable(MessageList())


class History:
    """Edits histories for one model. Each message is looked at once, unless something new is left out."""

    def __init__(self, model: str) -> None:
        self._model = model

    def sendable(self, messages: MessageList) -> MessageList:
        """The history to send, which is `messages` itself unless something may have to be left out."""
        if not messages.fold(_may_need_edits, False):
            return messages
        return messages.fold(self._extended, _NOTHING).messages

    def key(self, item: Removable) -> str:
        """Return a key for the content of `item`.

        The key is per model, since another model may accept the item.
        """
        # A provider's state does not count, so that the key is the same once that has been left out.
        identity: object = item
        if isinstance(item, ToolReturnPart | ToolCallPart):
            identity = item.tool_call_id
        elif isinstance(item, UserPromptPart | TextPart):
            identity = item.text if isinstance(item, UserPromptPart) else item.content
        return _digest([self._model, type(item).__name__, identity])

    def without(self, messages: MessageList, keys_at: Mapping[int, Collection[str]]) -> MessageList:
        """Leave items out of `messages`.

        Keys apply only before their position, so a file can be sent again later.
        """
        edited = list(messages)
        keys: set[str] = set()
        for position in reversed(range(max(keys_at))):
            keys.update(keys_at.get(position + 1, ()))
            message = edited[position]
            parts: tuple[ModelRequestPart | ModelResponsePart, ...]
            if isinstance(message, ModelResponse):
                parts = tuple(kept for part in message.parts if (kept := self._response_part(keys, part)))
            else:
                parts = tuple(self._request_part(keys, part) for part in message.parts)
            if parts != message.parts:  # the others stay the same objects, and so are not encoded again
                edited[position] = replace(message, parts=parts)
        return MessageList(edited)

    def _extended(self, before: _Sendable, new: list[ModelMessage]) -> _Sendable:
        messages, unanswered = before.messages, before.unanswered
        keys_at: dict[int, list[str]] = {}
        for message in new:
            keys: list[str] = []
            if unanswered and (abandoned := _abandoned(unanswered, message)):
                keys += map(state_key, abandoned)
                unanswered = tuple(call for call in unanswered if call not in abandoned)
            if isinstance(message, ModelResponse):
                keys += (message.provider_details or {}).get(LEFT_OUT, ())
                if orphans := _orphans(unanswered, message):
                    keys_at[len(messages) + 1] = list(map(state_key, orphans))
                unanswered = _unanswered(unanswered, message)
            if keys:
                keys_at.setdefault(len(messages), []).extend(keys)
            messages = messages.appended(message)
        return _Sendable(self.without(messages, keys_at) if keys_at else messages, unanswered)

    def _response_part(self, keys: Collection[str], part: ModelResponsePart) -> ModelResponsePart | None:
        if self.key(part) in keys:
            if isinstance(part, ToolCallPart):  # keep the call, so that the model does not make it again
                part = replace(part, args=None)
            elif isinstance(part, FilePart):
                return TextPart(as_text(part))
            elif isinstance(part, TextPart):
                return replace(part, content=_NOTE.format("answer", len(part.content)), provider_details=None)
        if part.provider_name is None or state_key(part) not in keys:
            return part
        if isinstance(part, ThinkingPart | NativeToolCallPart):
            return None
        # The part is then sent as if it came from another provider: its text, without provider state.
        return replace(part, provider_name=None, provider_details=None)

    def _request_part(self, keys: Collection[str], part: ModelRequestPart) -> ModelRequestPart:
        if isinstance(part, RetryPromptPart) and self.key(part) in keys:
            return replace(part, content=_NOTE.format("error message", len(part.content)))
        if isinstance(part, UserPromptPart):
            if self.key(part) in keys:
                return UserPromptPart(_NOTE.format("prompt", len(part.text)))
            items = [
                file_note(i) if not isinstance(i, str) and self.key(i) in keys else i for i in part.items
            ]
            if tuple(items) == part.items:
                return part
            return self._request_part(keys, UserPromptPart(items))  # its key has changed with its text
        if not isinstance(part, ToolReturnPart):
            return part
        if self.key(part) in keys:
            note = f"Outcome: {part.outcome}. {_NOTE.format('result', len(part.model_response_str()))}"
            return replace(part, content=note, files=())
        if refused := [file for file in part.files if self.key(file) in keys]:
            content = "\n".join([part.model_response_str(), *map(file_note, refused)])
            return replace(part, content=content, files=tuple(f for f in part.files if f not in refused))
        return part


def state_key(part: ModelResponsePart) -> str:
    """Return a key for the provider's state on `part`.

    It is not per model, since stale state is stale for all.
    """
    return _digest(part.tool_call_id if type(part) is ToolCallPart else part)


def _digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(canonical_json(value)).hexdigest()[:16]


def _may_need_edits(found: bool, new: list[ModelMessage]) -> bool:
    """Whether a response lists items to leave out, or used a server-side tool."""
    for message in new:
        if isinstance(message, ModelResponse):
            if LEFT_OUT in (message.provider_details or ()):
                return True
            if not _NATIVE_PARTS.isdisjoint(map(type, message.parts)):
                return True
    return found


def _unanswered(earlier: _Calls, response: ModelResponse) -> _Calls:
    calls = earlier
    for part in response.parts:
        if type(part) is NativeToolCallPart and "block" in (part.provider_details or ()):
            calls += (part,)
        elif type(part) is NativeToolReturnPart:
            calls = tuple(call for call in calls if call.tool_call_id != part.tool_call_id)
    return calls


def _orphans(earlier: _Calls, response: ModelResponse) -> list[NativeToolReturnPart]:
    """Find results of Anthropic's server-side tools whose calls are gone, as after compaction.

    It refuses them.
    """
    open_calls, orphans = {call.tool_call_id for call in earlier}, []
    for part in response.parts:
        if type(part) is NativeToolCallPart:
            open_calls.add(part.tool_call_id)
        elif type(part) is NativeToolReturnPart and "block" in (part.provider_details or ()):
            if part.tool_call_id not in open_calls:
                orphans.append(part)
            open_calls.discard(part.tool_call_id)
    return orphans


def _abandoned(calls: _Calls, message: ModelMessage) -> _Calls:
    """Find the calls that `message` leaves unanswered.

    Anthropic refuses every later request that holds one.
    """
    if isinstance(message, ModelResponse):
        left = _unanswered(calls, message)
        return () if message.finish_reason == "paused" else tuple(call for call in calls if call in left)
    only_results = all(
        isinstance(part, ToolReturnPart | RetryPromptPart) and part.tool_name for part in message.parts
    )
    return () if only_results else calls
