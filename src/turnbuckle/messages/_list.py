"""The transcript: an immutable view of a shared, append-only log.

Appending to the longest view of a log extends the log in place, so a step never copies history.
Appending to any other view forks it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import msgspec
from msgspec.structs import replace

from turnbuckle._text import canonical_json, to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.messages._parts import ModelMessage, ModelRequest, ModelResponse, ToolCallPart

T = TypeVar("T")


class _Log(msgspec.Struct, eq=False):
    """The messages that several `MessageList`s share, and the values cached from them.

    Messages are only ever appended, so every list and every cached value stays valid for its prefix.
    """

    messages: list[ModelMessage]
    derived: dict[object, list[Any]] = {}
    folded: dict[object, tuple[int, Any]] = {}
    call_ids: dict[str, None] = {}
    indexed: int = 0
    """How many of the messages have their calls in `call_ids`."""


class MessageList(Sequence[ModelMessage]):
    """An immutable list of messages that compares by content, ignoring timestamps and run ids."""

    __slots__ = ("_length", "_log")

    def __init__(self, messages: Iterable[ModelMessage] = ()) -> None:
        if isinstance(messages, MessageList):
            self._log: _Log = messages._log
            self._length: int = messages._length
            return
        items = list(messages)
        for item in items:
            if not isinstance(item, ModelRequest | ModelResponse):
                raise UserError(
                    f"A message history holds ModelRequest and ModelResponse, not {type(item).__name__}. "
                    "Load saved messages with ModelMessagesTypeAdapter.validate_json()."
                )
        self._log, self._length = _Log(items), len(items)

    def appended(self, message: ModelMessage) -> MessageList:
        log, length = self._log, self._length
        if length and len(log.messages) == length:
            log.messages.append(message)
        # Checked after the append, since another thread may have got in first.
        if not length or log.messages[length] is not message:
            log = _Log([*log.messages[:length], message])
        longer = object.__new__(MessageList)
        longer._log, longer._length = log, length + 1
        return longer

    def derive(self, function: Callable[[ModelMessage], T]) -> list[T]:
        """Return `function(message)` for each message. It is computed once per message, across all lists.

        The function is the cache key, so it must be pure, long-lived and hashable.
        """
        log, length = self._log, self._length
        values = log.derived.setdefault(function, [])
        for index in range(len(values), length):
            values[index : index + 1] = (log.messages[index].derive(function),)
        return values[:length]

    def fold(self, function: Callable[[T, list[ModelMessage]], T], start: T) -> T:
        """Return `function(start, messages)`, continuing from the cached value with only the new messages.

        The function is the cache key, and must not change the value that it is given.
        """
        log, length = self._log, self._length
        done, value = log.folded.get(function, (0, start))
        if done > length:
            done, value = 0, start
        if done < length:
            value = function(value, log.messages[done:length])
            log.folded[function] = length, value
        return value  # type: ignore[no-any-return]

    def has_call_id(self, tool_call_id: str) -> bool:
        """Whether the shared log has a call with this id. The log may hold more messages than this list."""
        log = self._log
        for message in log.messages[log.indexed :]:
            for part in message.parts:
                if type(part) is ToolCallPart:
                    log.call_ids[part.tool_call_id] = None
        log.indexed = max(log.indexed, self._length)
        return tool_call_id in log.call_ids

    if not TYPE_CHECKING:  # so that a type checker still says that there are no such methods

        def append(self, *_: object) -> None:
            raise TypeError("Messages cannot be changed in place. Make a new list: [*messages, message].")

        extend = insert = pop = remove = clear = __setitem__ = __delitem__ = append

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[ModelMessage]:
        return islice(self._log.messages, self._length)

    @overload
    def __getitem__(self, index: int) -> ModelMessage: ...
    @overload
    def __getitem__(self, index: slice) -> MessageList: ...
    def __getitem__(self, index: int | slice) -> ModelMessage | MessageList:
        messages = self._log.messages
        if index == -1 and self._length:  # what nearly every step asks for
            return messages[self._length - 1]
        if isinstance(index, slice):
            return MessageList(messages[position] for position in range(self._length)[index])
        return messages[range(self._length)[index]]

    def __add__(self, other: Iterable[ModelMessage]) -> MessageList:
        result = self
        for message in MessageList(other):
            result = result.appended(message)
        return result

    def __radd__(self, other: Iterable[ModelMessage]) -> MessageList:
        return MessageList([*other, *self])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MessageList | list | tuple):
            return NotImplemented
        if len(other) != self._length or not all(isinstance(m, ModelRequest | ModelResponse) for m in other):
            return False
        return self.derive(_content) == MessageList(other).derive(_content)

    def __hash__(self) -> int:
        return hash(tuple(self.derive(_content)))

    def __reduce__(self) -> tuple[type[Self], tuple[list[ModelMessage]]]:
        return type(self), (list(self),)

    def __repr__(self) -> str:
        return repr(list(self))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """Lets a pydantic model, and so FastAPI, hold messages in the form that they are saved in."""
        from pydantic_core import core_schema as schemas

        def load(value: Any) -> MessageList:
            try:
                return value if isinstance(value, cls) else ModelMessagesTypeAdapter.validate_python(value)
            except UserError as error:
                raise ValueError(str(error)) from None

        saved = schemas.list_schema(schemas.dict_schema())
        dump = schemas.plain_serializer_function_ser_schema(to_plain, return_schema=saved)
        return schemas.no_info_plain_validator_function(
            load, json_schema_input_schema=saved, serialization=dump
        )


def _content(message: ModelMessage) -> bytes:
    parts = [
        replace(part, args=part.args_as_dict() or part.args or None) if type(part) is ToolCallPart else part
        for part in message.parts
    ]
    return canonical_json([message.kind, parts])


class ModelMessagesTypeAdapter:
    """Saves and loads messages as JSON."""

    @staticmethod
    def dump_json(messages: Iterable[ModelMessage], *, indent: int | None = None) -> bytes:
        data = to_json(list(messages))
        return msgspec.json.format(data, indent=indent) if indent else data

    @staticmethod
    def dump_python(messages: Iterable[ModelMessage], *, mode: str = "json") -> list[dict[str, Any]]:
        plain: list[dict[str, Any]] = to_plain(list(messages))
        return plain

    @staticmethod
    def validate_json(data: str | bytes) -> MessageList:
        try:
            return MessageList(msgspec.json.decode(data, type=list[ModelMessage]))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise UserError(f"This is not a saved message history: {error}") from None

    @classmethod
    def validate_python(cls, data: Any) -> MessageList:
        return cls.validate_json(to_json(data))
