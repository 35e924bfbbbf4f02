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
"""A `ValueSet` whose key begins so holds the usage, provider and model of a request with no message."""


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
    """For a delegation, the session at the top of it. Only resuming that one carries this turn on."""
    folder: str | None = None
    """With `source`, the working directory, since an agent that is loaded again may take paths from it."""
    principal: Principal | None = None
    """Who asked for the turn. The first turn's principal owns the session."""
    standalone: bool = False
    """True when a `Gate` made the turn, with no agent. It lasts for as long as one of its calls is open."""
    keyed: bool = False
    """Whether its receipts are sealed with a key, which a writer without the policy cannot otherwise tell."""


class TurnResumed(_Entry, frozen=True, tag="turn_resumed"):
    runtime: str
    agent: str | None = None
    """Set when the turn goes on under another agent than the one that ran it last. Empty if unnamed."""


class TurnEnded(_Entry, frozen=True, tag="turn_ended"):
    status: TurnStatus
    output: Any = None
    in_doubt: tuple[str, ...] = ()
    """Format 1 kept doubts here, as digests. They are still read, and `Doubted` is written."""
    reason: str = ""
    """Why it failed, with secrets masked."""
    prompt_refused: bool = False
    """The model could not be sent the turn's prompt, which has an attachment. Another model may take it."""


class PromptWithdrawn(_Entry, frozen=True, tag="prompt_withdrawn"):
    """The last message is a refused prompt. It leaves the transcript, since a new prompt takes its place."""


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
    sent: dict[str, str] | None = None
    """A digest of each argument as its caller sent it, if defaults or hooks made `args` differ."""
    repeats: EarlierAttempt | None = None
    """The attempt that this one repeats. It takes that one's idempotency key."""
    settles: tuple[str, ...] = ()
    """The ids of the doubts that end if this attempt succeeds."""
    grants: tuple[str, ...] = ()
    answered_by: tuple[str, ...] = ()
    observed: Literal["allow", "ask", "deny"] | None = None
    observed_reason: str = ""
    charges: tuple[Charge, ...] = ()
    """What it took from budgets. This is given back if the tool says that nothing happened."""
    restores: tuple[Claim, ...] = ()
    """What would free the targets that it claimed for a `once` tool, in that same case."""
    labels: tuple[str, ...] = ()
    """Sources of untrusted text that its result brings into the session."""
    witness: str | None = None
    """With no agent: the empty session that is held open while this runs. Lists read a crash from it."""
    after_untrusted: tuple[str, ...] = ()
    """Sources of untrusted text that the session had read, if the policy heeds them."""
    requester: Principal | None = None
    reviews: tuple[Reviewers, ...] = ()
    """Who must approve repeating it. After a crash that is asked by a writer who may not have the policy."""
    report_by: datetime | None = None
    """For a tool that runs elsewhere: with no outcome by this time, the attempt is in doubt."""
    call_key: str | None = None
    """With no agent: the request key under which its result is kept, if its caller gave the call an id."""


class Outcome(_Entry, frozen=True, tag="outcome"):
    """How an attempt ended. It holds no result, since hooks may still change that."""

    tool_call_id: str
    attempt: int
    status: Literal["passed", "failed", "unknown", "deferred"]
    in_doubt: bool = False
    """True for a failure that may have taken effect. An unknown outcome is always in doubt."""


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
    """Format 1 kept doubts here, as digests. They are still read, and `Doubted` is written."""


class CallClosed(_Entry, frozen=True, tag="call_closed"):
    """A call with no agent is over. In an agent's turn, the message with its result says that."""

    tool_call_id: str


class Doubted(_Entry, frozen=True, tag="doubted"):
    """A call that repeats one of `attempts` now asks, and the doubts in `settled` have ended."""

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
    """An approval that is not yet enough, since the call's review needs more people."""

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
    """Whose key it is, so that a user's cannot clash with a built-in one. Format 1 did not say."""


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
        """Every committed entry, folded."""

    async def append(self, entries: Sequence[Entry], spend: Sequence[Any] = ()) -> None:
        """Commit the entries and the changes in `spend`, all or nothing, then fold them into `state`.

        Every store takes a `GrantUse`, which is one use of that grant. A store is given other changes
        only if it has the protocol that they belong to, such as `RuleStore`.

        A passing fault is retried without ever writing twice. If the caller is cancelled, the write
        still finishes and `state` shows it before the cancellation is raised.

        Raises a `Conflict` such as `GrantSpent`, `SessionBusyError` if the session was taken over, or
        `StoreError`.
        """

    async def close(self, *, discard: bool = False) -> None:
        """Give the session up. An empty one is not kept, nor is a discarded one or its children."""


class BatchingJournal(Journal, Protocol):
    """A journal that can make a step cost fewer transactions. A store need not offer one."""

    queue_was_empty: bool
    """True if the latest append ended a step and found no message queued for the session."""

    def hold(self, entries: Sequence[Entry]) -> None:
        """Fold the entries into `state` now, and write them at the front of the next append that commits.

        They are lost if the journal is closed first, as they would be at a crash.
        """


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
