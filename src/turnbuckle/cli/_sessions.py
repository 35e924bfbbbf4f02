"""The `sessions` command."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from textwrap import indent
from typing import Literal

from cyclopts import App

from turnbuckle import audit, messages
from turnbuckle._text import did_you_mean
from turnbuckle.cli._dispatch import FAILED
from turnbuckle.cli._display import call_line, result_line
from turnbuckle.cli._options import JsonOption, SessionArgument, StoreOfOption, StoreOption, Where
from turnbuckle.cli._people import user
from turnbuckle.cli._questions import way_on
from turnbuckle.cli._session_list import write_sessions
from turnbuckle.cli._terminal import exact, say, write, write_json
from turnbuckle.exceptions import UserError
from turnbuckle.sessions import SessionState
from turnbuckle.store import Filter, ListStore, copy_store
from turnbuckle.turn.people import Principal

app = App(help="List, show, export, erase, delete or copy sessions. By itself it lists them.")


async def read(where: Where, session: str) -> SessionState:
    """Return the session's state, or raise an error that suggests where else it may be."""
    if (state := SessionState(await where.store.entries(session))).turn:
        return state
    nearest = did_you_mean(session, [info.id for info in await where.store.sessions(limit=200)])
    hint = nearest if nearest.endswith("?") else "If it is in another, name that with --store or --agent."
    raise UserError(f"There is no session {session!r} in {where.store!r}. {hint}")


def is_standalone(state: SessionState) -> bool:
    """Whether a `Gate` made the session, with no agent."""
    return state.turn is not None and state.turn.standalone


@app.default
@app.command(name="list")
async def list_sessions(
    *,
    status: Literal["open", "suspended", "completed", "failed", "cancelled"] | None = None,
    limit: int = 50,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """List sessions, the latest first.

    Args:
        status: Only these. An open one is running, has crashed, or has its answers and waits for `resume`.
        limit: At most this many: 50 by default, and 0 for all.
    """
    if limit < 0:
        raise UserError("--limit is a number of sessions, or 0 for all.")
    where = Where.existing(store, agent)
    found = await where.store.sessions(status=status, limit=limit + 1 if limit else None)
    shown = [info for info in found[: limit or None] if info.status != "empty"]
    if json or shown:
        await write_sessions(where.store, shown, json=json)
    else:
        say(f"There are no {status + ' ' if status else ''}sessions.")
    if 0 < limit < len(found):
        say(f"These are the latest {limit}. For all, add --limit 0.")


@app.command
async def show(
    session: SessionArgument,
    /,
    *,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """Show a session's conversation, and what it waits on."""
    where = Where.existing(store, agent)
    state = await read(where, session)
    source = state.turn.source if state.turn else None
    facts = {"session_id": session, "status": state.status, "runtime": state.runtime, "source": source}
    facts |= {"reason": (state.ended and state.ended.reason) or None, "tenant": state.tenant}
    facts["owner"] = state.owner.id if state.owner else None
    if json:
        write_json({**facts, "messages": list(state.messages), "pending": list(state.pending)})
        return
    write("".join(f"{name}: {exact(value)}\n" for name, value in facts.items() if value))
    for message in state.messages:
        for speaker, text in _said(message):  # indent, so that no text can imitate another speaker
            write(f"\n{speaker}:\n{indent(text, '  ')}\n")
    if standalone := is_standalone(state):
        write(f"\nIt belongs to a Gate, and has no conversation. See: {where.command('receipts', session)}\n")
    if state.pending:
        write(f"\n{way_on(where, session, state.pending, standalone=standalone)}\n")


def _said(message: messages.ModelMessage) -> Iterator[tuple[str, str]]:
    for part in message.parts:
        match part:
            case messages.UserPromptPart():
                yield "user", "\n".join(item if isinstance(item, str) else _file(item) for item in part.items)
            case messages.TextPart():
                yield "assistant", part.content
            case messages.ToolCallPart() | messages.NativeToolCallPart():
                yield "call", call_line(part)
            case messages.RetryPromptPart(tool_name=None) | messages.SystemPromptPart():
                yield "system", part.content
            case messages.ToolReturnPart() | messages.RetryPromptPart():
                yield "result", result_line(part)
            case messages.FilePart():
                yield "assistant", _file(part.content)


def _file(item: messages.Media) -> str:
    if isinstance(item, messages.BinaryContent):
        return f"[{item.identifier or 'file'}: {len(item.data):,} bytes of {item.media_type}]"
    return f"[{item.url}]"


@app.command
async def export(
    session: SessionArgument, /, *, store: StoreOption = None, agent: StoreOfOption = None
) -> None:
    """Print a session's whole journal as JSON Lines. Unlike receipts, it is not redacted."""
    where = Where.existing(store, agent)
    await read(where, session)
    for entry in await where.store.entries(session):
        write_json(entry, indent=None)


@app.command
async def erase(
    session: str | None = None,
    /,
    *,
    owner: str | None = None,
    older_than: int | None = None,
    tenant: str | None = None,
    by: str | None = None,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> int:
    """Erase messages, arguments, targets and notes for good, and keep who approved which effect and when.

    Keyed receipts need their key in `TURNBUCKLE_RECEIPT_KEY`.

    Args:
        session: This session, with its delegations.
        owner: Every session of this principal. If it has a tenant, give `--tenant` too.
        older_than: Every session that has not changed for this many days.
        tenant: Only this tenant's sessions.
        by: Who erases, for the receipt. By default your user name.
    """
    if older_than is not None and not 0 <= older_than <= 36500:
        raise UserError("--older-than is a number of days, from 0 to 36500.")
    if session is None and owner is None and older_than is None:
        raise UserError("Say what to erase: a session's id, --owner or --older-than.")
    opened = Where.existing(store, agent).store
    done = await audit.erase(
        opened,
        session,
        owner=None if owner is None else Principal(owner, tenant=tenant),
        before=None if older_than is None else datetime.now(UTC) - timedelta(days=older_than),
        tenant=tenant,
        by=by or user(),
    )
    write(f"Erased {done.count} session{'' if done.count == 1 else 's'}.\n")
    for reason in done.skipped.values():
        say(reason)
    if owner is not None and tenant is None and not done.count and isinstance(opened, ListStore):
        rows = (await opened.list_sessions(Filter(owner=owner, erased=False))).items
        if tenants := sorted({row.tenant for row in rows if row.tenant}):
            raise UserError(
                f"{owner!r} has sessions in {', '.join(map(repr, tenants))}. Name one with --tenant."
            )
    return FAILED if done.skipped else 0


@app.command
async def delete(
    session: SessionArgument,
    /,
    *more: SessionArgument,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> None:
    """Delete sessions for good, with their handoffs and receipts. Uses of grants stay counted."""
    where = Where.existing(store, agent)
    for id in (session, *more):
        await read(where, id)
    for id in (session, *more):
        await where.store.delete(id)
        write(f"Deleted {exact(id)}\n")


@app.command
async def copy(target: str, /, *, store: StoreOption = None, agent: StoreOfOption = None) -> None:
    """Copy every session, grant use and note to another store. Repeating it copies only what is new.

    Args:
        target: A SQLite file or a `postgresql://` URL.
    """
    changed = await copy_store(Where.existing(store, agent).store, target)
    write(f"Copied {changed} session{'' if changed == 1 else 's'}.\n")
