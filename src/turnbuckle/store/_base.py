"""What the built-in stores have in common: limits on names, timestamps, and support for copying."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from typing import Any, NamedTuple

from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store._rules import Shares
from turnbuckle.turn.journal import Entry, Journal, Note, SessionInfo
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, StoredGrant

MAX_NAME = 400
"""The longest name, in characters. Once escaped, it still fits in a PostgreSQL index."""

STATUSES = ("empty", "open", "suspended", "completed", "failed", "cancelled")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Access(IntEnum):
    READ = 0
    LEASE = 1
    """Taking or releasing a lease. That is safe to repeat, so it needs no transaction."""
    EDIT = 2
    """A write that changes only existing data, so it does not create a missing file."""
    WRITE_UNSYNCED = 3
    WRITE = 4


class KeptGrant(NamedTuple):
    grant: StoredGrant
    made_in: str
    """The session in which the grant was approved."""
    ends_at: int
    """Zero once the grant is revoked. The grant is kept even then, so that a later copy cannot restore it."""


class Rules(NamedTuple):
    uses: dict[tuple[str, str], int]
    """Uses by grant id and by the id of the store that counted them, so a second copy adds nothing."""
    accounts: dict[Account, Shares]
    holders: dict[str, EarlierAttempt]
    grants: list[KeptGrant]


class Shared(NamedTuple):
    """Everything that a store holds outside its sessions."""

    rules: Rules
    notes: list[tuple[str, Note]]
    """Each note with its namespace."""


class BuiltinStore(ABC):
    def __deepcopy__(self, memo: dict[int, Any]) -> BuiltinStore:
        """Return this store, since a process has only one store for each file or URL."""
        return self

    @abstractmethod
    async def _export(self) -> Shared: ...

    @abstractmethod
    async def _merge(self, shared: Shared) -> None:
        """Add whatever this store does not have yet."""

    @abstractmethod
    async def _append_copied(self, journal: Journal, entries: Sequence[Entry]) -> None:
        """Append entries without publishing events, since the source store has already published them."""

    @abstractmethod
    async def _backdate(self, info: SessionInfo, entries: Sequence[Entry]) -> None:
        """Give the session with this id and these entries the times in `info`."""


def check_name(what: str, name: str) -> None:
    if not isinstance(name, str):
        raise UserError(f"A {what} is a string, not {type(name).__name__}.")
    if len(name) > MAX_NAME:
        raise UserError(f"A {what} has at most {MAX_NAME} characters, and this one has {len(name)}.")


def check_listing(limit: int | None, status: str | None = None) -> None:
    if limit is not None and limit < 0:
        raise UserError(f"limit must be 0 or more, not {limit}.")
    if status is not None and status not in STATUSES:
        raise UserError(f"{status!r} is not a session's status. {did_you_mean(status, STATUSES)}")


def closed(session_id: str) -> StoreError:
    return StoreError(
        f"Session {session_id!r} was closed, deleted or replaced. Open it again to write to it."
    )


def erased(session_id: str) -> UserError:
    return UserError(f"Session {session_id!r} was erased, and cannot go on. Start one with another id.")


def now() -> int:
    """Return the time as stores keep it, in microseconds since 1970."""
    return time.time_ns() // 1000


def to_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def to_microseconds(moment: datetime) -> int:
    return ((moment if moment.tzinfo else moment.astimezone()) - _EPOCH) // _MICROSECOND


def microseconds(duration: timedelta) -> int:
    if not (isinstance(duration, timedelta) and duration >= timedelta()):
        raise UserError(f"A duration is a timedelta of zero or more, not {duration!r:.80}.")
    return min(duration // _MICROSECOND, 2**62)
