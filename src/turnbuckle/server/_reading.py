"""From journals to what the API shows of them: a session, the inbox, receipts and the runtime table."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from turnbuckle import sessions
from turnbuckle.agent import Agent
from turnbuckle.exceptions import RuntimeUnavailableError, UserError
from turnbuckle.host._usage import SIDE_REQUEST, read_side_request, request_of
from turnbuckle.messages import ModelResponse, UserPromptPart
from turnbuckle.policy import verify
from turnbuckle.runtime._declarations import declarations
from turnbuckle.runtime._registry import runtime_names
from turnbuckle.runtime._selection import Selected
from turnbuckle.server import _replies as replies
from turnbuckle.server._turns import receipt_key
from turnbuckle.turn.journal import Entry, MessageAdded, Receipted, SessionInfo, Store, ValueSet
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RequestUsage, request_cost

_PROMPT_SHOWN = 500


class Reader:
    """One session, read a little further at each call."""

    def __init__(self, store: Store, session_id: str) -> None:
        self.session_id = session_id
        self.state = SessionState()
        self.position = 0
        self._store = store
        self._usage = replies.Usage()

    async def read(self) -> list[Entry]:
        entries = await self._store.entries(self.session_id, start=self.position)
        self.position += len(entries)
        for entry in entries:
            self.state.apply(entry)
            if isinstance(entry, MessageAdded) and isinstance(entry.message, ModelResponse):
                self._count(*request_of(entry.message))
            elif isinstance(entry, ValueSet) and entry.key.startswith(SIDE_REQUEST):
                self._count(*read_side_request(entry.value))
        return entries

    def _count(self, used: RequestUsage, provider: str | None, model: str | None) -> None:
        usage = self._usage
        usage.requests += 1
        usage.input_tokens += used.input_tokens
        usage.output_tokens += used.output_tokens
        if (cost := request_cost(provider, model, used)) is not None:
            usage.cost = cost + (usage.cost or 0)

    def view(self, *, running: bool, error: str | None) -> replies.Session:
        state, turn = self.state, self.state.turn
        return replies.Session(
            session_id=self.session_id,
            status="running" if running else state.status,
            agent=turn.agent if turn else None,
            runtime=state.runtime or None,
            caller=turn.caller if turn else None,
            output=state.ended.output if state.ended and not running else None,
            error=error if not running and state.status in ("failed", "open", "empty") else None,
            pending=[] if running else list(state.pending),
            usage=copy(self._usage),
        )


async def recent(
    store: Store, status: str | None, parent_id: str | None, limit: int
) -> tuple[list[SessionInfo], bool]:
    """The sessions under `parent_id`, or under none, and whether there are more."""
    asked = limit + 1
    while True:
        found = await store.sessions(status=status, parent_id=parent_id, limit=asked)
        wanted = [info for info in found if info.parent_id == parent_id]
        if len(wanted) > limit or len(found) < asked:
            return wanted[:limit], len(wanted) > limit
        asked *= 4


async def inbox(store: Store, agents: Container[str], running: Container[str], limit: int) -> replies.Inbox:
    """A handoff's questions are also its caller's, so only sessions at the top are listed."""
    candidates = {
        info.id: info
        for status in ("open", "suspended")  # an open one may have crashed while a call ran
        for info in await store.sessions(status=status)
        if info.parent_id is None and (info.agent or "") in agents and info.id not in running
    }
    waiting: list[replies.Waiting] = []
    for info in sorted(candidates.values(), key=lambda info: info.updated_at):
        with suppress(UserError):  # deleted since it was listed
            if calls := await sessions.pending(store, info.id):
                if len(waiting) == limit:
                    return replies.Inbox(waiting, more=True)
                prompt = _prompt(await sessions.read(store, info.id))
                waiting.append(replies.Waiting(info.id, info.agent, prompt, list(calls)))
    return replies.Inbox(waiting, more=False)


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
