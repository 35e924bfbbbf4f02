"""The journal: the entries that a session is made of, and the protocol of a store that keeps them.

Entries are stored as JSON. A field may be added, with a default; any other change needs a new store
format version and a migration.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from turnbuckle._record import Record
from turnbuckle.messages import ModelMessage, ToolResultPart
from turnbuckle.turn.pending import Answer, PendingCall
from turnbuckle.turn.receipt import Receipt

if TYPE_CHECKING:
    from turnbuckle.turn.session import SessionState

TurnStatus: TypeAlias = Literal["completed", "failed", "cancelled"]


class _Entry(Record, frozen=True, tag_field="entry"):
    pass


class TurnStarted(_Entry, frozen=True, tag="turn_started"):
    turn_id: str
    started_at: datetime
    runtime: str
    agent: str | None = None
    capabilities: tuple[str, ...] = ()
    """Resuming is refused if one of these is missing."""
    source: str | None = None
    """Where the agent was loaded from, so that a command can load it again."""
    caller: str | None = None
    """For a handoff, the session at the top of it. Only resuming that one carries this turn on."""
    folder: str | None = None
    """With `source`, the working directory, since an agent that is loaded again may take paths from it."""


class TurnResumed(_Entry, frozen=True, tag="turn_resumed"):
    runtime: str


class TurnEnded(_Entry, frozen=True, tag="turn_ended"):
    status: TurnStatus
    output: Any = None
    in_doubt: tuple[str, ...] = ()
    """Digests of calls that a crashed turn made but never reported on. An identical call asks."""


class MessageAdded(_Entry, frozen=True, tag="message"):
    message: ModelMessage


class Intent(_Entry, frozen=True, tag="intent"):
    """An attempt is about to run. Without a later `Outcome`, nobody knows whether it did."""

    tool_call_id: str
    attempt: int
    tool_name: str
    args: dict[str, Any]
    digest: str
    allowed_by: str
    runtime: str
    effects: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    idempotent: bool = False
    approval: str | None = None
    """The id of the question whose approval this attempt uses up."""


class Outcome(_Entry, frozen=True, tag="outcome"):
    """How an attempt ended. It holds no result, since hooks may still change that."""

    tool_call_id: str
    attempt: int
    status: Literal["passed", "failed", "unknown", "deferred"]


class LateOutcome(_Entry, frozen=True, tag="late_outcome"):
    """An attempt ended after its turn had stopped waiting for it, or had lost the session."""

    tool_call_id: str
    attempt: int
    tool_name: str
    status: Literal["passed", "failed"]
    ended_at: datetime


class CallFinished(_Entry, frozen=True, tag="call_finished"):
    """A call's result as the hooks left it."""

    result: ToolResultPart
    in_doubt: tuple[str, ...] = ()
    """Digests of calls that its handoff made but never reported on. An identical call asks."""


class Asked(_Entry, frozen=True, tag="asked"):
    """These are now the open questions of a call. A handoff may have several."""

    tool_call_id: str
    questions: tuple[PendingCall, ...]


class Answered(_Entry, frozen=True, tag="answered"):
    question_id: str
    answer: Answer
    answered_at: datetime


class Receipted(_Entry, frozen=True, tag="receipt"):
    receipt: Receipt


class ValueSet(_Entry, frozen=True, tag="value"):
    """JSON that a capability keeps with the session."""

    key: str
    value: Any


Entry: TypeAlias = (
    TurnStarted
    | TurnResumed
    | TurnEnded
    | MessageAdded
    | Intent
    | Outcome
    | LateOutcome
    | CallFinished
    | Asked
    | Answered
    | Receipted
    | ValueSet
)


class GrantUse(Record, frozen=True):
    grant_id: str
    max_uses: int


class GrantSpent(Exception):
    """A grant has no use left. Nothing was written and no other grant was charged."""

    def __init__(self, grant_id: str) -> None:
        super().__init__(grant_id)
        self.grant_id = grant_id


class SessionInfo(Record, frozen=True, kw_only=True):
    id: str
    status: Literal["empty", "open", "suspended", "completed", "failed", "cancelled"]
    """"open" is a turn that is running, has crashed, or has its answers and waits to be resumed."""
    created_at: datetime
    updated_at: datetime
    agent: str | None = None
    parent_id: str | None = None
    message_count: int = 0


class Note(Record, frozen=True):
    """Something remembered across sessions."""

    id: str
    text: str
    created_at: datetime


class Journal(Protocol):
    """The one writer of a session. The host never overlaps two appends."""

    @property
    def state(self) -> SessionState:
        """Every committed entry, folded."""

    async def append(self, entries: Sequence[Entry], spend: Sequence[GrantUse] = ()) -> None:
        """Commit the entries and one use of each grant, all or nothing, then fold them into `state`.

        A passing fault is retried without ever writing twice. If the caller is cancelled, the write
        still finishes and `state` shows it before the cancellation is raised.

        Raises `GrantSpent`, `SessionBusyError` if the session was taken over, or `StoreError`.
        """

    async def close(self, *, discard: bool = False) -> None:
        """Give the session up. An empty one is not kept, nor is a discarded one or its children."""


class Store(Protocol):
    """Keeps sessions. Usable from any thread and event loop, and never blocks one."""

    @property
    def durable(self) -> bool:
        """Whether sessions outlive the process."""

    async def open(self, session_id: str, *, parent_id: str | None = None) -> Journal:
        """Become the session's writer, or raise `SessionBusyError` while a live one holds it."""

    async def record_late(self, session_id: str, outcome: LateOutcome) -> None:
        """Append without being the writer. Does nothing if the session is gone."""

    async def entries(self, session_id: str, *, start: int = 0) -> list[Entry]:
        """The session's entries from index `start`; none for an unknown session."""

    async def sessions(
        self, *, status: str | None = None, parent_id: str | None = None, limit: int | None = None
    ) -> list[SessionInfo]:
        """Most recently updated first."""

    async def delete(self, session_id: str) -> bool:
        """Remove a session and its children, and say whether it was there. Grant uses stay counted."""

    async def remember(self, namespace: str, text: str) -> Note: ...

    async def search(self, namespace: str, query: str, *, limit: int = 10) -> list[Note]:
        """Notes that share words with `query`, best first. The query is text, never search syntax."""

    async def forget(self, namespace: str, note_id: str) -> bool: ...

    async def close(self) -> None: ...
