"""Protocol-neutral types for what a chat client sends (`Posted`) and is shown (`Item`)."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from turnbuckle._record import Record
from turnbuckle.messages import BinaryContent, UserContent
from turnbuckle.turn.pending import Answer, PendingCall

WAITING_MESSAGE = "A member of staff is looking at this. The result will appear here."


class Posted(Record, frozen=True, kw_only=True):
    """Everything that is taken from a request. The rest of the posted history is never read."""

    thread_id: str
    message_id: str | None = None
    """The client's id for its last message, if that is the user's."""
    content: Sequence[UserContent] = ()
    is_edit: bool = False
    answers: Mapping[str, Answer] = {}
    dismissed: Sequence[str] = ()
    """Questions that the user closed. Each that still waits is denied, and the others are ignored."""


class User(Record, frozen=True):
    id: str
    content: Sequence[UserContent]


class Aside(Record, frozen=True):
    """A message and the reply that it got while a call waited. It does not end the answer in progress."""

    message: User
    reply: str


class Begin(Record, frozen=True):
    """One of the assistant's messages begins."""

    id: str
    answers_user: bool = True
    """False if a turn continues below the messages that were answered while it waited."""


class Step(Record, frozen=True):
    """One of the model's responses begins."""


class Words(Record, frozen=True):
    """More text for the block `id`. A block keeps its id whenever it is shown again."""

    id: str
    kind: Literal["text", "reasoning"]
    text: str


class Retry(Record, frozen=True):
    """The step's text so far is retracted, because the model is being asked again."""


class Call(Record, frozen=True):
    id: str
    name: str
    args: dict[str, Any]


class Result(Record, frozen=True):
    call_id: str
    value: Any
    outcome: Literal["success", "failed", "denied"]


class File(Record, frozen=True):
    content: BinaryContent


class Output(Record, frozen=True):
    """An output that is not text."""

    value: Any


class Offer(Record, frozen=True):
    """A question that this caller may answer."""

    question: PendingCall

    @property
    def call(self) -> Call:
        """The call to show. A delegate's is not in this conversation, so it uses its question's id."""
        question = self.question
        return Call(
            question.id if question.path else question.tool_call_id, question.tool_name, question.args
        )


class Waiting(Record, frozen=True):
    """The calls that wait for someone else. With none, the wait is over."""

    id: str
    calls: Sequence[PendingCall]

    @property
    def data(self) -> dict[str, Any]:
        """The notice's content. It leaves out the rule and the votes, which a customer must not see."""
        calls = [{"toolCallId": call.tool_call_id, "toolName": call.tool_name} for call in self.calls]
        return {"waiting": bool(calls), "calls": calls, "message": WAITING_MESSAGE if calls else ""}


class Rewind(Record, frozen=True):
    """The whole thread follows, and replaces what the client has."""


class CaughtUp(Record, frozen=True):
    """What came before this had already happened when the stream began."""


class End(Record, frozen=True):
    status: Literal["completed", "waiting", "cancelled", "failed"]
    error: str = ""
    code: str = "turn_failed"


Item: TypeAlias = (
    User
    | Aside
    | Begin
    | Step
    | Words
    | Retry
    | Call
    | Result
    | File
    | Output
    | Offer
    | Waiting
    | Rewind
    | CaughtUp
    | End
)
Batches: TypeAlias = AsyncGenerator[list[Item]]
Json: TypeAlias = dict[str, Any]


class Writer(Protocol):
    """Writes one response in one protocol."""

    trailer: bytes
    rewinds: bool
    """Whether a reconnection is sent the whole thread, and not just its latest turn."""

    @property
    def headers(self) -> Sequence[tuple[str, str]]: ...

    def opening(self) -> Iterable[Json]: ...

    def write(self, item: Item) -> Iterable[Json]: ...


def answer_id(message_id: str) -> str:
    return f"{message_id}-answer"


def first_words_id(message_id: str) -> str:
    return words_id(answer_id(message_id), "text", 0)


def words_id(after: str, kind: str, number: int) -> str:
    return f"{after}-{kind}-{number}"
