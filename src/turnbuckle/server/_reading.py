"""From journals to what the API shows of them: a session, the inbox, receipts and the runtime table."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from turnbuckle.agent import Agent
from turnbuckle.exceptions import RuntimeUnavailableError, StoreError
from turnbuckle.messages import UserPromptPart
from turnbuckle.policy import verify
from turnbuckle.runtime._declarations import declarations
from turnbuckle.runtime._registry import runtime_names
from turnbuckle.runtime._selection import Selected
from turnbuckle.server import _replies as replies
from turnbuckle.server._callers import Caller
from turnbuckle.server._replies import Refused
from turnbuckle.server._service import Service
from turnbuckle.server._turns import receipt_key
from turnbuckle.store import ListedSession
from turnbuckle.turn.journal import Receipted, Store
from turnbuckle.turn.session import SessionState

_PROMPT_SHOWN = 500


async def waiting_in(service: Service, caller: Caller, row: ListedSession) -> replies.Waiting | None:
    """A delegation's questions are also its caller's, so this is for sessions at the top."""
    if row.id in service.running:
        return None
    try:
        reader = await service.read(caller, row.id)
    except Refused:  # deleted since it was listed
        return None
    except StoreError as error:  # One damaged journal must not hide the others.
        replies.log.warning("Session %r is left out of the inbox: %s", row.id, error)
        return None
    await service.notice_crash(reader)
    calls = list(reader.state.pending)
    return replies.Waiting(row.id, row.agent, _prompt(reader.state), calls) if calls else None


def _prompt(state: SessionState) -> str | None:
    for message in state.messages[state.turn_start :]:
        for part in message.parts:
            if isinstance(part, UserPromptPart):
                return part.text[:_PROMPT_SHOWN] + "\u2026" * (len(part.text) > _PROMPT_SHOWN)
    return None


async def chains(store: Store, session_id: str, agents: Mapping[str, Agent[Any, Any]]) -> list[replies.Chain]:
    """The chains of a session and its handoffs, each checked with its agent's key."""
    found, family = [], [session_id]
    for member in family:
        entries = await store.entries(member)
        if receipts := [entry.receipt for entry in entries if isinstance(entry, Receipted)]:
            turn = SessionState(entries).turn
            if turn and turn.caller:  # a handoff signs with its caller's key
                turn = SessionState(await store.entries(turn.caller)).turn
            verification = verify(receipts, receipt_key(agents.get(turn.agent or "") if turn else None))
            found.append(replies.Chain(member, verification, receipts))
        family += (child.id for child in await store.sessions(parent_id=member))
    return found


def runtimes() -> replies.Runtimes:
    """With each runtime's own matrix, which an agent's policy may replace."""
    rows = []
    for name in runtime_names():
        with suppress(RuntimeUnavailableError):  # one broken plugin must not hide the rest
            runtime = Selected.named(name)
            rows.append(replies.Runtime(problem=runtime.problem({}) or None, **declarations(runtime)))
    return replies.Runtimes(rows)
