"""One launch of a CLI. An adapter subclasses `Conversation` to turn its protocol into these few events."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import msgspec

from turnbuckle._record import Record
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.messages import (
    BinaryContent,
    FinishReason,
    MessageList,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.runtime.clis._process import Broken, Json, Process
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.protocols import BuiltinTool
from turnbuckle.usage import RequestUsage

_END_OF_RESPONSE_WAIT = 5.0


class Said(Record, frozen=True):
    """A piece of the model's text or thinking."""

    text: str
    thinking: bool = False


class Retried(Record, frozen=True):
    """The response under way failed, and the CLI is asking for it again."""


class Responded(Record, frozen=True):
    """A model response is complete. `calls` are its calls of the host's tools, if the CLI reports them."""

    usage: RequestUsage = RequestUsage()
    calls: Sequence[ToolCallPart] = ()
    finish_reason: FinishReason | None = None


class Called(Record, frozen=True):
    """The CLI waits for the result of one of the host's tools."""

    call: ToolCallPart
    answer: Callable[[ToolResultPart], None]


class PermissionAsked(Record, frozen=True):
    """The CLI waits for permission to run one of its own tools."""

    call: ToolCallPart
    tool: BuiltinTool
    allow: Callable[[Json], None]
    deny: Callable[[str], None]


class BuiltinEnded(Record, frozen=True):
    """A built-in tool has finished.

    If `release` is set, the CLI's model gets no result until it is called.
    """

    call_id: str
    text: str
    failed: bool
    release: Callable[[], None] | None = None
    cut_short: bool = False
    """True if the CLI says that a failed command did not end by itself."""


class Finished(Record, frozen=True):
    """The CLI has nothing more to do. `total` is its whole usage, which its responses may not add up to."""

    total: RequestUsage | None = None
    finish_reason: FinishReason | None = None


Event: TypeAlias = Said | Retried | Responded | Called | PermissionAsked | BuiltinEnded | Finished


class Refused(Exception):
    """The CLI's model API failed, with this HTTP status if there was one."""

    def __init__(self, status: object, detail: object) -> None:
        self.status, self.detail = status if isinstance(status, int) else None, str(detail)


class Silent(Exception):
    """The CLI said nothing for the whole of the timeout."""


class Launch(Record, frozen=True, kw_only=True):
    """What a CLI is started with."""

    runtime: str
    model: str | None
    instructions: str
    tools: Mapping[str, ToolDefinition]
    messages: MessageList
    settings: Mapping[str, Any]
    builtin_tools: bool
    builtin_prompt: bool = False
    """Whether the instructions are added to the CLI's own system prompt, and do not replace it."""
    workspace: str
    scratch: Path
    """A private folder that is removed afterwards."""
    env: Mapping[str, str]

    @property
    def max_retries(self) -> int:
        return int(self.settings.get("max_retries", 2))

    @property
    def home(self) -> Path:
        return Path(self.env.get("HOME") or Path.home())

    def absolute(self, path: str) -> str:
        return str(self.workspace / Path(path).expanduser())

    def __repr__(self) -> str:  # the environment holds keys
        return f"Launch({self.runtime!r})"


class Invocation(Record, frozen=True):
    args: Sequence[str] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None


class Conversation(ABC):
    """Speaks one CLI's protocol for one launch. It reports events, and leaves every decision to the host."""

    tested_version: ClassVar[str | None] = None
    patience: ClassVar[float] = 280.0
    """Seconds that the CLI is sure to wait for a tool. After a longer call it is started again."""
    stalls_on_questions: ClassVar[bool] = False
    """Whether the CLI delays reporting a built-in tool's end while another waits for permission."""

    process: Process

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.model = launch.model
        self.version: str | None = None
        self.responding = False
        """Whether a `Responded` is on its way. Calls wait for it, so that they are recorded with it."""
        self.calls: list[ToolCallPart] = []

    @abstractmethod
    async def prepare(self) -> Invocation:
        """Write the CLI's configuration, and say how to start it."""

    @abstractmethod
    def begin(self) -> None:
        """Send the first messages."""

    @abstractmethod
    def read(self, message: Json) -> Iterable[Event]:
        """Reply to a message that needs no decision, and return the rest as events.

        Raises `Broken` or `Refused`.
        """

    def can_carry(self, result: ToolResultPart) -> bool:
        """Whether the CLI would pass this result to its model whole.

        If not, the result is sent as history.
        """
        return True

    def close(self) -> None:
        """Release what `prepare` opened."""
        return

    async def events(self, timeout: float) -> AsyncGenerator[Event, None]:
        held: list[Event] = []
        while True:
            message = await self.process.receive(_END_OF_RESPONSE_WAIT if held else timeout)
            if message is None and not held:
                raise Silent
            # A CLI whose stream broke may want its calls answered before it says so.
            for event in [self.end_response()] if message is None else self._read_strictly(message):
                if isinstance(event, Retried):
                    self.responding, self.calls, held = False, [], []
                if self.responding and isinstance(event, Called | PermissionAsked):
                    held.append(event)
                else:
                    yield event
            while held and not self.responding:
                yield held.pop(0)

    def _read_strictly(self, message: Json) -> list[Event]:
        try:
            events = list(self.read(message))
            _check_types(self.model, self.version, *events)
            return events
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise Broken(f"sent a message that its protocol does not allow ({error!r}).") from error

    def end_response(
        self, usage: RequestUsage | None = None, finish_reason: FinishReason | None = None
    ) -> Responded:
        calls, self.calls, self.responding = self.calls, [], False
        return Responded(usage or RequestUsage(), calls, finish_reason)

    def note_version(self, version: str | None) -> None:
        self.version = version
        if self.tested_version not in (None, version):
            self.warn(
                f"is version {version or 'unknown'}, and Turnbuckle is tested on {self.tested_version}. "
                "Install that version, or check this one with `turnbuckle doctor --probe`."
            )

    def note_refusal(self, request: object) -> None:
        self.warn(f"made a request that Turnbuckle does not know, {request!r:.80}. It was denied.")

    def warn(self, problem: str) -> None:
        warnings.warn(f"The runtime {self.launch.runtime!r} {problem}", TurnbuckleWarning, stacklevel=2)


def _check_types(*values: object) -> None:
    """Adapters pass a CLI's values on as they are. One of the wrong type would damage the journal."""
    for value in values:
        match value:
            case Said() | BuiltinEnded():
                msgspec.convert(value.text, str)
            case Responded():
                _check_types(value.usage, *value.calls)
            case Called() | PermissionAsked():
                _check_types(value.call)
            case Finished():
                _check_types(value.total)
            case Record():
                msgspec.convert(msgspec.structs.asdict(value), type(value))
            case _ if value is not None:
                msgspec.convert(value, str)


def unallowed(names: Iterable[str]) -> Broken:
    return Broken(
        f"has tools that Turnbuckle did not allow and cannot gate: {', '.join(sorted(names))}. "
        "Use the tested version, and remove whatever adds them from its command or managed settings."
    )


def unbridged(names: Iterable[str]) -> Broken:
    return Broken(
        f"started without the agent's tools: {', '.join(sorted(names))}. "
        "Use the tested version, and check that its managed settings allow MCP servers."
    )


def is_failure(result: ToolResultPart) -> bool:
    return not (isinstance(result, ToolReturnPart) and result.outcome == "success")


def images_in(part: object) -> Iterator[BinaryContent]:
    """The files of a prompt or a result. A CLI takes only images, and only by value."""
    items = part.items if isinstance(part, UserPromptPart) else getattr(part, "files", ())
    for item in items:
        if isinstance(item, BinaryContent) and item.is_image:
            yield item
        elif not isinstance(item, str):
            raise UserError(
                f"An agent CLI takes images as BinaryContent and no other files, so not {item!r:.80}. "
                "Use the native runtime for it."
            )


def share_login(source: Path, target: Path, *names: str) -> None:
    """Link a CLI's login files into its private folder. They are not read here, and refreshes reach them."""
    for name in names:
        if (source / name).is_file():
            (target / name).symlink_to((source / name).absolute())
