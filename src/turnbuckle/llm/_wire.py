"""What every format's writer shares.

A message is encoded once per wire and a set of tools once, so a body is mostly a join of cached bytes.
A writer takes each setting that it sends out of `settings`, and what is left is reported.
"""

from __future__ import annotations

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import Struct

from turnbuckle._text import did_you_mean, to_json
from turnbuckle.exceptions import TurnbuckleWarning, UnsupportedSettingWarning, UserError
from turnbuckle.llm._encoding import EFFORTS, Entries, Json, file_note, kind_of, options, readable
from turnbuckle.llm._history import History
from turnbuckle.llm._profiles import Overrides, profile_for
from turnbuckle.llm._providers import Format
from turnbuckle.llm._schema import WireTools, wire_tools, with_wire_names
from turnbuckle.messages import (
    BinaryContent,
    Emit,
    MessageList,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    RetryPromptPart,
    SystemPromptPart,
    ToolResultPart,
    UserContent,
    UserPromptPart,
)
from turnbuckle.messages._media import with_true_type
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import AbstractNativeTool, MCPServerTool
from turnbuckle.settings import ModelSettings

if TYPE_CHECKING:
    from turnbuckle.llm._reader import Reader

NativeOptions: TypeAlias = Mapping[type[AbstractNativeTool], tuple[str, ...]]
"""The native tools on offer, with the options that each honours."""

PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "logit_bias")
_NEVER_SENT = frozenset({"timeout", "max_retries", "extra_headers", "extra_body", "cache"})
# A native tool that cannot honour one of these is not offered at all. Other options only warn.
_RESTRICTIONS = frozenset({"allowed_domains", "blocked_domains", "allowed_tools", "headers"})


class WireTurn(Struct, frozen=True, gc=False):
    """One encoded message from either side.

    `calls` are the ids of its calls, or those that its `results` answer.
    """

    from_model: bool
    calls: tuple[str, ...]
    results: tuple[bytes, ...]
    blocks: tuple[bytes, ...]
    json: bytes


class Transcript(Struct, frozen=True):
    """Turns that alternate, none empty, with results in the order of their calls."""

    entries: list[bytes]
    """The JSON of each turn."""
    latest: list[WireTurn]
    """The last three turns. A new message or a cache breakpoint never changes an earlier one."""


_NO_TRANSCRIPT = Transcript([], [])


class Wire(ABC):
    """Writes requests in one wire format, for one model of one provider."""

    format: Format
    native_options: NativeOptions = {}
    id_pattern = PORTABLE_ID
    results_stand_alone = False
    """Whether what follows a turn's results has to be a message of its own."""
    history_field = "messages"
    """The one field that `fields` gives as `Entries`."""

    def __init__(self, provider: str, model: str, overrides: Mapping[str, Any]) -> None:
        self.provider, self.model = provider, model
        self.profile = profile_for(self.format, provider, model, overrides)
        self.history = History(model)
        self._ascii_names = provider == "anthropic" or "claude" in model.lower()
        """Whether arguments may be named only with ASCII letters, digits and `_.-`."""

    @abstractmethod
    def path(self, stream: bool) -> str: ...

    @abstractmethod
    def reader(self, emit: Emit | None) -> Reader: ...

    @abstractmethod
    def fields(
        self, messages: MessageList, settings: Json, parameters: ModelRequestParameters, stream: bool
    ) -> Json:
        """The request's top-level fields, in a new dictionary."""

    @abstractmethod
    def encode_content(self, item: UserContent) -> Json | None:
        """Encode a text or a file. Return None for a file that the format does not support."""

    @abstractmethod
    def encode_result(self, part: ToolResultPart) -> tuple[Json, Sequence[UserContent]]:
        """A call's result, and those of its files that have to follow as a prompt."""

    @abstractmethod
    def encode_response(self, response: ModelResponse) -> list[Json]: ...

    def encode_system(self, text: str) -> list[Json]:
        """Encode a system message.

        A format that has none returns nothing, and sends `system_prompts` instead.
        """
        return []

    def encode_prompt(self, items: Sequence[UserContent]) -> list[Json]:
        return [self.content(item) for item in items]

    def wrap(self, from_model: bool, blocks: bytes) -> bytes:
        """A turn's entries in the request's list of messages."""
        return blocks

    def headers(self, key: str, parameters: ModelRequestParameters) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if key and self.provider == "azure":
            headers["api-key"] = key
        elif key:
            headers["authorization"] = f"Bearer {key}"
        return headers

    def supports(self, tool: AbstractNativeTool) -> bool:
        return type(tool) in self.native_options and _RESTRICTIONS.isdisjoint(self._unhonoured(tool))

    def thinks(self, settings: Mapping[str, Any]) -> bool:
        """Whether the model will think in answer to a request with these settings."""
        profile, asked = self.profile, settings.get("thinking")
        if profile["thinking"] == "none" or (asked is False and profile["thinking_off"]):
            return False
        return bool(asked and profile["efforts"]) or profile["thinks_by_default"]

    def allows(self, when: str, settings: Mapping[str, Any]) -> bool:
        """Whether a condition from the profile holds for a request with these settings."""
        if when in ("always", "never"):
            return when == "always"
        return self.thinks(settings) == (when == "with_thinking")

    def default_tool_choice(self, settings: Json, parameters: ModelRequestParameters) -> str:
        """Choose `tool_choice`.

        If the output tool cannot be forced, the host retries a model that answers in text.
        """
        forced = not parameters.allow_text_output and self.allows(self.profile["forced_tools"], settings)
        return "required" if forced else "auto"

    def unsupported(self, settings: Json) -> list[str]:
        """The settings that the profile rules out for this request."""
        profile = self.profile
        names = list(profile["unsupported_settings"])
        if not self.allows(profile["sampling"], settings):
            names += _SAMPLING
        if "temperature" in settings and not profile["temperature_with_top_p"]:
            names.append("top_p")
        if settings.get("tool_choice") == "required" and not self.allows(profile["forced_tools"], settings):
            names.append("tool_choice")
        return [name for name in settings if name in names]

    def body(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        stream: bool,
        *,
        warn: bool = True,
    ) -> bytes:
        left: Json = {name: value for name, value in settings.items() if value is not None}
        if not isinstance(effort := left.get("thinking", True), bool) and effort not in EFFORTS:
            raise UserError(f"Unknown thinking effort {effort!r}. {did_you_mean(effort, EFFORTS)}")
        if not parameters.tools:  # these settings mean nothing without tools, and providers refuse them
            left.pop("parallel_tool_calls", None)
            left.pop("tool_choice", None)
        for tool in parameters.native_tools:
            if not self.supports(tool):
                options = f" with {', '.join(self._unhonoured(tool))}" * (type(tool) in self.native_options)
                raise UserError(f"{self.model} cannot run {type(tool).__name__}{options} on its own side.")
            left.update(dict.fromkeys(f"{type(tool).__name__}.{name}" for name in self._unhonoured(tool)))
        if refused := messages.fold(self._refused, ""):
            raise UserError(
                f"{self.model} cannot be sent {refused} through this API. "
                "Send it as BinaryContent of a type and size that the API takes, or choose another model."
            )
        withheld = {name: left.pop(name) for name in self.unsupported(left)} if left else {}
        fields = self.fields(messages, left, self.fitted(parameters), stream)
        for name in (*withheld, *left) if warn else ():
            if name not in _NEVER_SENT:
                message = f"{self.model} cannot take {name!r} in this request, so it was left out."
                warnings.warn(message, UnsupportedSettingWarning, stacklevel=2)
        return _joined(
            _merged(fields, left["extra_body"]) if "extra_body" in left else fields, self.history_field
        )

    def fitted(self, parameters: ModelRequestParameters) -> ModelRequestParameters:
        """`parameters` with each tool's schema in a form that the provider takes."""
        return parameters.derive(self._wire_tools).parameters

    def restore_defaults(self, response: ModelResponse, parameters: ModelRequestParameters) -> ModelResponse:
        """Undo in the response's arguments what was changed in the schemas to suit the provider."""
        return parameters.derive(self._wire_tools).restore(response)

    def _wire_tools(self, parameters: ModelRequestParameters) -> WireTools:
        return wire_tools(parameters, self.model, ascii_names=self._ascii_names)

    def wire_id(self, call_id: str) -> str:
        """Return the call id if the provider allows it, and otherwise a stable substitute."""
        if self.id_pattern.fullmatch(call_id):
            return call_id
        import base64
        import hashlib

        return base64.b32encode(hashlib.sha256(to_json(call_id)).digest())[:9].decode()

    def wire_name(self, tool_name: str) -> str:
        """Return a name that is safe to send back. A model may invent one that providers refuse."""
        if _TOOL_NAME.fullmatch(tool_name):
            return tool_name
        return re.sub(r"[^A-Za-z0-9_-]", "_", tool_name[:64]) or "_"

    def own(self, part: ModelResponsePart) -> Json:
        """Return the state that this provider stored on a part. It is never sent to another provider."""
        return part.provider_details or {} if part.provider_name == self.provider else {}

    def content(self, item: UserContent) -> Json:
        """Encode an item.

        An unsupported file becomes a note, or it would fail every later request of its session.
        """
        if encoded := self._content_if_taken(item):
            return encoded
        message = f"{self.model} cannot be sent {self._described(item)}, so it was left out."
        warnings.warn(message, TurnbuckleWarning, stacklevel=2)
        return self.content(file_note(item))

    def _content_if_taken(self, item: UserContent) -> Json | None:
        if isinstance(item, BinaryContent):
            item = with_true_type(item)
            is_read = any(fnmatchcase(item.media_type, pattern) for pattern in self.profile["media_types"])
            if not is_read or not item.data or self._is_too_large(item):
                return None
        return self.encode_content(item)

    def _is_too_large(self, file: BinaryContent) -> bool:
        limit = self.profile["max_image_bytes"]
        return file.is_image and limit is not None and len(file.data) > limit

    def _described(self, item: UserContent) -> str:
        if not isinstance(item, BinaryContent):
            return kind_of(item)
        file = with_true_type(item)
        if self._is_too_large(file):
            return f"{file.media_type} of more than {self.profile['max_image_bytes']:,} bytes"
        return file.media_type if file.data else f"an empty file of {file.media_type}"

    def _refused(self, refused: str, messages: list[ModelMessage]) -> str:
        """What in the latest prompt cannot be sent, if anything."""
        for message in reversed(messages):
            if prompts := [part.content for part in message.parts if type(part) is UserPromptPart]:
                items = [item for prompt in prompts if type(prompt) is not str for item in readable(prompt)]
                return ", ".join([self._described(i) for i in items if not self._content_if_taken(i)])
        return refused

    def _turn(
        self, from_model: bool, calls: tuple[str, ...], results: tuple[bytes, ...], blocks: tuple[bytes, ...]
    ) -> WireTurn:
        # Every format requires tool results to come first.
        groups = (results, blocks) if self.results_stand_alone else (results + blocks,)
        json = b",".join([self.wrap(from_model, b",".join(group)) for group in groups if group])
        return WireTurn(from_model, calls, results, blocks, json)

    def _encode(self, message: ModelMessage) -> WireTurn:
        if isinstance(message, ModelResponse):
            asked = tuple([part.tool_call_id for part in message.tool_calls])
            message = with_wire_names(message) if self._ascii_names else message
            return self._turn(True, asked, (), tuple(map(to_json, self.encode_response(message))))
        calls, results, blocks = [], [], []
        for part in message.parts:
            items: Sequence[UserContent] = ()
            if isinstance(part, SystemPromptPart):
                blocks += self.encode_system(part.content) if part.content.strip() else []
            elif isinstance(part, UserPromptPart):
                items = part.items
            elif isinstance(part, RetryPromptPart) and part.tool_name is None:
                items = (part.model_response_str(),)
            else:
                result, files = self.encode_result(part)
                calls.append(part.tool_call_id)
                results.append(to_json(result))
                items = (f"Files returned by {part.tool_name}:", *files) if files else ()
            if items and (items := readable(items)):
                blocks += self.encode_prompt(items)
        return self._turn(False, tuple(calls), tuple(results), tuple(map(to_json, blocks)))

    def transcript(self, messages: MessageList) -> Transcript:
        return messages.fold(self._extended, _NO_TRANSCRIPT)

    def _extended(self, before: Transcript, messages: list[ModelMessage]) -> Transcript:
        turns, entries = before.latest.copy(), before.entries.copy()
        for message in messages:
            turn = message.derive(self._encode)
            if not turn.json:
                continue
            if turns and turns[-1].from_model is turn.from_model:
                last, _ = turns.pop(), entries.pop()
                joined = (last.calls + turn.calls, last.results + turn.results, last.blocks + turn.blocks)
                turn = self._turn(turn.from_model, *joined)
            if len(turn.results) > 1 and turns and turn.calls != turns[-1].calls:
                place = {call: index for index, call in enumerate(turns[-1].calls)}
                pairs = sorted(zip(turn.calls, turn.results, strict=True), key=lambda p: place.get(p[0], 0))
                calls, results = zip(*pairs, strict=True)
                turn = self._turn(False, calls, results, turn.blocks)
            turns.append(turn)
            entries.append(turn.json)
        return Transcript(entries, turns[-3:])

    def _unhonoured(self, tool: AbstractNativeTool) -> list[str]:
        honoured = self.native_options.get(type(tool), ())
        return [name for name in options(tool, tool.__struct_fields__) if name not in honoured]


@lru_cache(maxsize=256)
def wire_for(format: Format, provider: str, model: str, overrides: Overrides) -> Wire:
    """Equal `LLM`s share a wire, and with it whatever has been encoded for it."""
    kind: type[Wire] = getattr(import_module(f"turnbuckle.llm._{format}"), f"{format.title()}Wire")
    return kind(provider, model, dict(overrides))


def has_remote_effects(parameters: ModelRequestParameters) -> bool:
    """Whether the provider may act on the world while it answers, so that asking twice is unsafe."""
    return any(isinstance(tool, MCPServerTool) for tool in parameters.native_tools)


def _joined(fields: Json, name: str) -> bytes:
    """The body, with the history copied only once: it is nearly all of a long request."""
    if type(fields[name]) is not Entries:  # `extra_body` has replaced it
        return to_json(fields)
    entries = fields.pop(name)
    pieces: list[Any] = [*entries.leading, *entries.encoded] or [b""]
    pieces[0] = b'"%b":[%b' % (name.encode(), pieces[0])
    pieces[-1] += b"]}"
    if fields:
        pieces.insert(0, memoryview(to_json(fields))[:-1])
    else:
        pieces[0] = b"{" + pieces[0]
    return b",".join(pieces)


def _merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> Json:
    merged = dict(base)
    for name, value in extra.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        merged[name] = _merged(base[name], value) if nested else value
    return merged
