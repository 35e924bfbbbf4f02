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
from turnbuckle.turn.pending import Answer, EarlierAttempt, PendingCall, ToolApproved
from turnbuckle.turn.people import Principal, Reviewers
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.shared import Charge, Claim
from turnbuckle.turn.shared import GrantSpent as GrantSpent
from turnbuckle.turn.shared import GrantUse as GrantUse

if TYPE_CHECKING:
    from turnbuckle.turn.session import SessionState

TurnStatus: TypeAlias = Literal["completed", "failed", "cancelled"]

SIDE_REQUEST = "side_request:"
"""The key prefix of a `ValueSet` with the usage, provider and model of a request outside the transcript."""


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
    """For a delegation, the id of the top-level session.

    This turn continues only when that session is resumed.
    """
    folder: str | None = None
    """The working directory when `source` was loaded. Reloading the agent may resolve paths against it."""
    principal: Principal | None = None
    """Who asked for the turn. The first turn's principal owns the session."""
    standalone: bool = False
    """True when a `Gate` made the turn, with no agent. Such a turn lasts while any of its calls is open."""
    keyed: bool = False
    """Whether the turn's receipts are sealed with a key.

    A writer without the policy has no other way to know.
    """


class TurnResumed(_Entry, frozen=True, tag="turn_resumed"):
    runtime: str
    agent: str | None = None
    """The agent's name, if a different agent ran the turn before. It is empty for an unnamed agent."""


class TurnEnded(_Entry, frozen=True, tag="turn_ended"):
    status: TurnStatus
    output: Any = None
    in_doubt: tuple[str, ...] = ()
    """Format 1 kept doubts here, as digests. They are still read, and `Doubted` is written."""
    reason: str = ""
    """Why the turn failed, with secrets masked, or that a shutdown cancelled it."""
    prompt_refused: bool = False
    """True if the prompt has an attachment that this model could not be sent. Another model may accept it."""


class PromptWithdrawn(_Entry, frozen=True, tag="prompt_withdrawn"):
    """Removes the last message, a refused prompt, from the transcript so that a new prompt can replace it."""


class MessageAdded(_Entry, frozen=True, tag="message"):
    message: ModelMessage


class Intent(_Entry, frozen=True, tag="intent"):
    """An attempt is about to run. If no `Outcome` follows, nobody knows whether it ran."""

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
    sent: dict[str, str] | None = None
    """A digest of each argument as its caller sent it, if defaults or hooks made `args` differ."""
    repeats: EarlierAttempt | None = None
    """The earlier attempt that this attempt repeats, and whose idempotency key it reuses."""
    settles: tuple[str, ...] = ()
    """The ids of the doubts that end if this attempt succeeds."""
    grants: tuple[str, ...] = ()
    answered_by: tuple[str, ...] = ()
    observed: Literal["allow", "ask", "deny"] | None = None
    observed_reason: str = ""
    charges: tuple[Charge, ...] = ()
    """What the attempt charged to budgets.

    The charges are refunded if the tool says that nothing happened.
    """
    restores: tuple[Claim, ...] = ()
    """The changes that release the attempt's `once` targets if the tool says that nothing happened."""
    labels: tuple[str, ...] = ()
    """The sources of untrusted text that the attempt's result brings into the session."""
    witness: str | None = None
    """For a stand-alone call, the id of an empty session that stays locked while the call runs.

    If that lock is free and there is no outcome, the process has crashed.
    """
    after_untrusted: tuple[str, ...] = ()
    """The sources of untrusted text that the session had read, if the policy tracks them."""
    requester: Principal | None = None
    reviews: tuple[Reviewers, ...] = ()
    """Who must approve a repeat.

    It is stored because the writer who asks after a crash may not have the policy.
    """
    report_by: datetime | None = None
    """For a tool that runs elsewhere: with no outcome by this time, the attempt is in doubt."""
    call_key: str | None = None
    """For a stand-alone call that its caller gave an id, the request key under which the result is kept."""


class Outcome(_Entry, frozen=True, tag="outcome"):
    """How an attempt ended. It holds no result, since hooks may still change that."""

    tool_call_id: str
    attempt: int
    status: Literal["passed", "failed", "unknown", "deferred"]
    in_doubt: bool = False
    """True for a failure that may have taken effect. An unknown outcome is always in doubt."""
    error_result: bool = False
    """True if an MCP server answered with an error. The doubt is then about the arguments, not the target."""


class LateOutcome(_Entry, frozen=True, tag="late_outcome"):
    """An attempt ended after its turn had stopped waiting for it, or after the turn had lost the session."""

    tool_call_id: str
    attempt: int
    tool_name: str
    status: Literal["passed", "failed"]
    ended_at: datetime


class CallFinished(_Entry, frozen=True, tag="call_finished"):
    """A call's result as the hooks left it."""

    result: ToolResultPart
    in_doubt: tuple[str, ...] = ()
    """Format 1 kept doubts here, as digests. They are still read, and `Doubted` is written."""


class CallClosed(_Entry, frozen=True, tag="call_closed"):
    """A stand-alone call is over.

    In an agent's turn, the message with the call's result records this instead.
    """

    tool_call_id: str


class Doubted(_Entry, frozen=True, tag="doubted"):
    """Puts `attempts` in doubt, so that repeating them needs approval, and ends the doubts in `settled`."""

    attempts: tuple[EarlierAttempt, ...] = ()
    settled: tuple[str, ...] = ()


class Labelled(_Entry, frozen=True, tag="labelled"):
    """The session has been given untrusted text from these sources."""

    sources: tuple[str, ...]


class Asked(_Entry, frozen=True, tag="asked"):
    """These are now the open questions of a call. A delegation may have several."""

    tool_call_id: str
    questions: tuple[PendingCall, ...]


class Answered(_Entry, frozen=True, tag="answered"):
    question_id: str
    answer: Answer
    answered_at: datetime


class Voted(_Entry, frozen=True, tag="voted"):
    """Records one approval of a call whose review needs more approvers."""

    question_id: str
    approval: ToolApproved
    voted_at: datetime


class Receipted(_Entry, frozen=True, tag="receipt"):
    receipt: Receipt


class ValueSet(_Entry, frozen=True, tag="value"):
    """JSON that a capability keeps with the session."""

    key: str
    value: Any
    owner: Literal["user", "turnbuckle"] | None = None
    """Who set the key, so that a user's keys cannot clash with built-in ones. It is None in format 1."""


Entry: TypeAlias = (
    TurnStarted
    | TurnResumed
    | TurnEnded
    | MessageAdded
    | PromptWithdrawn
    | Intent
    | Outcome
    | LateOutcome
    | CallFinished
    | CallClosed
    | Doubted
    | Labelled
    | Asked
    | Answered
    | Voted
    | Receipted
    | ValueSet
)


class SessionInfo(Record, frozen=True, kw_only=True):
    id: str
    status: Literal["empty", "open", "suspended", "completed", "failed", "cancelled"]
    """"open" is a turn that is running, has crashed, or has its answers and waits to be resumed."""
    created_at: datetime
    updated_at: datetime
    agent: str | None = None
    parent_id: str | None = None
    message_count: int = 0
    owner: str | None = None
    """The id of the first turn's principal."""
    tenant: str | None = None
    """The owner's tenant."""
    standalone: bool = False
    """True when a `Gate` made the session, with no agent."""


class Note(Record, frozen=True):
    """Something remembered across sessions."""

    id: str
    text: str
    created_at: datetime


class Journal(Protocol):
    """The one writer of a session. The host never overlaps two appends."""

    @property
    def state(self) -> SessionState:
        """The session's state after applying every committed entry."""

    async def append(self, entries: Sequence[Entry], spend: Sequence[Any] = ()) -> None:
        """Commit the entries and the changes in `spend` atomically, then apply the entries to `state`.

        Every store accepts a `GrantUse`, which is one use of a grant. A store is given other changes only if
        it implements their protocol, such as `RuleStore`.

        A transient error is retried without ever writing twice. If the caller is cancelled, the write still
        finishes and `state` shows it before the cancellation is raised.

        Raises a `Conflict` such as `GrantSpent`, `SessionBusyError` if the session was taken over, or
        `StoreError`.
        """

    async def close(self, *, discard: bool = False) -> None:
        """Release the session.

        An empty session is deleted, and `discard` deletes a session and its children.
        """


class BatchingJournal(Journal, Protocol):
    """A journal that can combine a step's writes into fewer transactions. This is optional for a store."""

    queue_was_empty: bool
    """True if the latest append ended a step and found no message queued for the session."""

    def hold(self, entries: Sequence[Entry]) -> None:
        """Apply the entries to `state` now, and write them at the start of the next append that commits.

        They are lost if the journal is closed first, as they would be at a crash.
        """


class Store(Protocol):
    """Keeps sessions. Usable from any thread and event loop, and never blocks one."""

    @property
    def durable(self) -> bool:
        """Whether sessions outlive the process."""

    async def open(self, session_id: str, *, parent_id: str | None = None) -> Journal:
        """Become the session's writer.

        Raises `SessionBusyError` while another live writer holds the session.
        """

    async def record_late(self, session_id: str, outcome: LateOutcome) -> None:
        """Append a late outcome without holding the session. Does nothing if the session is gone."""

    async def entries(self, session_id: str, *, start: int = 0) -> list[Entry]:
        """The session's entries from index `start`; none for an unknown session."""

    async def sessions(
        self, *, status: str | None = None, parent_id: str | None = None, limit: int | None = None
    ) -> list[SessionInfo]:
        """List sessions, most recently updated first."""

    async def delete(self, session_id: str) -> bool:
        """Remove a session and its children, and say whether it was there. Grant uses stay counted."""

    async def remember(self, namespace: str, text: str) -> Note: ...

    async def search(self, namespace: str, query: str, *, limit: int = 10) -> list[Note]:
        """Notes that share words with `query`, best first. The query is text, never search syntax."""

    async def forget(self, namespace: str, note_id: str) -> bool: ...

    async def close(self) -> None: ...
