"""The `receipts` command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from turnbuckle import policy, sessions
from turnbuckle.cli._dispatch import FAILED
from turnbuckle.cli._options import JsonOption, StoreOfOption, StoreOption, Where, read_text
from turnbuckle.cli._sessions import read
from turnbuckle.cli._terminal import STDIN, exact, moment, say, write, write_json, write_table
from turnbuckle.exceptions import UserError
from turnbuckle.policy._policy import KEY_VARIABLE

MAX_EXPORT_BYTES = 1024 * 2**20

Session = Annotated[str | None, Parameter(help="Only this session's, and those of its handoffs.")]

app = App(help="List, export or verify receipts. By itself it lists them.")


@app.default
@app.command(name="list")
async def list_receipts(
    session: Session = None,
    /,
    *,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """List receipts: what was tried, what allowed it and how it ended."""
    receipts = await _stored(Where.existing(store, agent), session)
    if json:
        write_json(receipts)
    elif receipts:
        headings = ["Session", "#", "Time", "Tool", "Target", "Status", "Allowed by"]
        write_table(headings, map(_row, receipts))
    else:
        say("There are no receipts.")


def _row(receipt: policy.Receipt) -> list[str]:
    return [
        receipt.session_id,
        str(receipt.sequence),
        moment(receipt.created_at),
        receipt.tool_name,
        ", ".join(receipt.targets),
        receipt.status + " (reported)" * receipt.reported,
        receipt.allowed_by or "",
    ]


@app.command
async def export(
    session: Session = None, /, *, store: StoreOption = None, agent: StoreOfOption = None
) -> None:
    """Print receipts as JSON Lines, which `verify` can check without the store."""
    write(policy.to_json_lines(await _stored(Where.existing(store, agent), session)))


@app.command
async def verify(
    what: str | None = None,
    /,
    *,
    head: list[str] | None = None,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> int:
    """Check the hash chains, and name the first receipt that was altered, removed or reordered.

    Keyed receipts need their key in `TURNBUCKLE_RECEIPT_KEY`.

    Args:
        what: An exported file, `-` for standard input, or a session's id. By default the whole store.
        head: `SESSION=HASH`, kept from an earlier check. Only this shows that a chain has lost its end.
    """
    pairs = [text.rpartition("=") for text in head or ()]
    if not all(session and hash for session, _, hash in pairs):
        raise UserError("--head takes SESSION=HASH, as an earlier check printed it.")
    if what and not (store or agent) and (what == STDIN or what.endswith(".jsonl") or Path(what).is_file()):
        receipts = policy.from_json_lines(read_text(what, MAX_EXPORT_BYTES))
    else:
        receipts = await _stored(Where.existing(store, agent), what)
    heads = {session: hash for session, _, hash in pairs}
    found = policy.verify(receipts, os.environ.get(KEY_VARIABLE) or None, heads=heads)
    if json:
        write_json(found)
    else:
        write(
            f"{found.message}\n" + "".join(f"head {exact(id)}={hash}\n" for id, hash in found.heads.items())
        )
    return 0 if found else FAILED


async def _stored(where: Where, session: str | None) -> list[policy.Receipt]:
    if session is None:
        ids = [info.id for info in reversed(await where.store.sessions())]
    else:
        await read(where, session)
        ids = [session]
        for id in ids:  # it grows as children are found
            ids += (info.id for info in reversed(await where.store.sessions(parent_id=id)))
    return [receipt for id in ids for receipt in await sessions.receipts(where.store, id)]
