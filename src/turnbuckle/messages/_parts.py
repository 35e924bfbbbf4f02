"""Messages and their parts. These are stored, so a field may be added but never renamed or removed."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec.structs import force_setattr

from turnbuckle._record import Record
from turnbuckle._text import new_id, to_json
from turnbuckle.messages._media import BinaryContent, Media, UserContent
from turnbuckle.usage import RequestUsage

if TYPE_CHECKING:
    from collections.abc import Sequence as Items
else:

    class Items:
        """Any sequence on the way in, and a tuple once stored or decoded."""

        def __class_getitem__(cls, item: Any) -> Any:
            return tuple[item, ...]


T = TypeVar("T")

_now = partial(datetime.now, UTC)


class _Part(Record, frozen=True, tag_field="part_kind"):
    @property
    def part_kind(self) -> str:
        return str(self.__struct_config__.tag)


class _RequestPart(_Part, frozen=True, dict=True):
    @property
    def timestamp(self) -> datetime:
        """The timestamp of the first request that held this part.

        It is not a field, so equality ignores it.
        """
        stamp: datetime = self.__dict__.setdefault("timestamp", _now())
        return stamp


class SystemPromptPart(_RequestPart, frozen=True, tag="system-prompt"):
    """A system message inside the history. An agent's `instructions` are sent apart from it."""

    content: str


class UserPromptPart(_RequestPart, frozen=True, tag="user-prompt"):
    content: str | Items[UserContent]

    def __post_init__(self) -> None:
        if not isinstance(self.content, (str, tuple)):
            force_setattr(self, "content", tuple(self.content))

    @property
    def items(self) -> tuple[UserContent, ...]:
        return (self.content,) if isinstance(self.content, str) else tuple(self.content)

    @property
    def text(self) -> str:
        return "\n".join(item for item in self.items if isinstance(item, str))


def has_files(prompt: UserPromptPart) -> bool:
    return not (isinstance(prompt.content, str) or all(isinstance(item, str) for item in prompt.content))


class ToolReturnPart(_RequestPart, frozen=True, tag="tool-return"):
    """A call's result. `content` is made of JSON types; `metadata` is never sent to the model."""

    tool_name: str
    content: Any
    tool_call_id: str = ""
    outcome: Literal["success", "failed", "denied", "interrupted"] = "success"
    files: Items[Media] = ()
    metadata: Any = None

    def model_response_str(self) -> str:
        return self.content if isinstance(self.content, str) else to_json(self.content).decode()


class RetryPromptPart(_RequestPart, frozen=True, tag="retry-prompt"):
    """Tells the model what it got wrong. If `tool_name` is set, this part is the result of that tool call."""

    content: str
    tool_name: str | None = None
    tool_call_id: str = ""

    def model_response_str(self) -> str:
        return f"{self.content}\n\nCorrect this and try again."

    model_response = model_response_str  # PydanticAI's name for it on this part alone


class _ResponsePart(_Part, frozen=True, kw_only=True):
    id: str | None = None
    provider_name: str | None = None
    provider_details: dict[str, Any] | None = None
    """Opaque state from `provider_name`. It is sent back only to that provider."""


class TextPart(_ResponsePart, frozen=True, tag="text"):
    content: str


class ThinkingPart(_ResponsePart, frozen=True, tag="thinking"):
    content: str
    signature: str | None = None


class FilePart(_ResponsePart, frozen=True, tag="file"):
    """A file that the model made."""

    content: BinaryContent


_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class _CallPart(_ResponsePart, frozen=True):
    tool_name: str
    args: str | dict[str, Any] | None = None
    """The arguments as the model wrote them, which may not be valid JSON."""
    tool_call_id: str = msgspec.field(default_factory=partial(new_id, "call"))

    def args_as_dict(self) -> dict[str, Any]:
        """A copy of the arguments, or `{}` where they are not a JSON object."""
        try:
            text = self.args if isinstance(self.args, str) else to_json(self.args)
            return _decode_object(text)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return {}

    def args_as_json_str(self) -> str:
        """Return the arguments as a valid JSON object. Servers refuse a history with anything else."""
        return to_json(self.args_as_dict()).decode()


class ToolCallPart(_CallPart, frozen=True, tag="tool-call"):
    """The model asks for one of the agent's tools."""


class NativeToolCallPart(_CallPart, frozen=True, tag="native-tool-call"):
    """The provider reports that it ran one of its own tools."""


class NativeToolReturnPart(_ResponsePart, frozen=True, tag="native-tool-return"):
    tool_name: str
    content: Any
    tool_call_id: str = ""
    outcome: Literal["success", "failed"] = "success"


ToolResultPart: TypeAlias = ToolReturnPart | RetryPromptPart
ModelRequestPart: TypeAlias = SystemPromptPart | UserPromptPart | ToolReturnPart | RetryPromptPart
ModelResponsePart: TypeAlias = (
    TextPart | ThinkingPart | FilePart | ToolCallPart | NativeToolCallPart | NativeToolReturnPart
)
FinishReason: TypeAlias = Literal["stop", "length", "content_filter", "tool_call", "paused", "error"]


class _Message(Record, frozen=True, kw_only=True, dict=True, tag_field="kind"):
    timestamp: datetime = msgspec.field(default_factory=_now)
    run_id: str | None = None
    metadata: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def derive(self, function: Callable[[Any], T]) -> T:
        """Return `function(self)`, cached. The function must be pure, long-lived and hashable."""
        memo: dict[Any, T] = self.__dict__
        if function not in memo:
            memo[function] = function(self)
        return memo[function]


class ModelRequest(_Message, frozen=True, tag="request"):
    """What goes to the model: a prompt, or the results of its calls."""

    parts: Items[ModelRequestPart]

    def __post_init__(self) -> None:
        if type(self.parts) is not tuple:
            force_setattr(self, "parts", tuple(self.parts))
        for part in self.parts:
            getattr(part, "__dict__", {}).setdefault("timestamp", self.timestamp)

    @property
    def instructions(self) -> str | None:
        """The instructions that this request was sent with.

        They are not stored, so a loaded request has None.
        """
        return self.__dict__.get("instructions")

    def note_instructions(self, instructions: str | None) -> None:
        if instructions or self.instructions:
            self.__dict__["instructions"] = instructions

    @classmethod
    def user_text_prompt(cls, user_prompt: str) -> ModelRequest:
        return cls((UserPromptPart(user_prompt),))


class ModelResponse(_Message, frozen=True, tag="response"):
    """What the model said.

    If `finish_reason` is "paused", send the response back for the model to continue.
    """

    parts: Items[ModelResponsePart]
    usage: RequestUsage = RequestUsage()
    model_name: str | None = None
    provider_name: str | None = None
    provider_response_id: str | None = None
    provider_details: dict[str, Any] | None = None
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        if type(self.parts) is not tuple:
            force_setattr(self, "parts", tuple(self.parts))

    @property
    def text(self) -> str | None:
        texts = [part.content for part in self.parts if type(part) is TextPart]
        return "".join(texts) if texts else None

    @property
    def thinking(self) -> str | None:
        texts = [part.content for part in self.parts if type(part) is ThinkingPart]
        return "\n\n".join(texts) if texts else None

    @property
    def files(self) -> list[BinaryContent]:
        return [part.content for part in self.parts if type(part) is FilePart]

    @property
    def images(self) -> list[BinaryContent]:
        return [file for file in self.files if file.is_image]

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if type(part) is ToolCallPart]


ModelMessage: TypeAlias = ModelRequest | ModelResponse


class ToolReturn(Record, frozen=True):
    """Return this from a tool to add files or text for the model, or metadata for the application."""

    return_value: Any
    content: str | Items[UserContent] | None = None
    metadata: Any = None
