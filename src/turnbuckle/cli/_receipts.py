"""The `receipts` command."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Annotated

from cyclopts import App, Parameter
from msgspec.structs import replace

from turnbuckle import audit, policy, sessions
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
    marks = {
        "in doubt": receipt.in_doubt,
        "repeat": receipt.repeats,
        "reported": receipt.reported,
        "erased": receipt.erased,
    }
    return [
        receipt.session_id,
        str(receipt.sequence),
        moment(receipt.created_at),
        receipt.tool_name,
        ", ".join(receipt.targets),
        receipt.status + "".join(f" ({mark})" for mark, applies in marks.items() if applies),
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
    heads, key = {session: hash for session, _, hash in pairs}, os.environ.get(KEY_VARIABLE) or None
    if what is None:
        return await _verify_store(Where.existing(store, agent), key, heads, json)
    if not (store or agent) and (what == STDIN or what.endswith(".jsonl") or Path(what).is_file()):
        receipts = policy.from_json_lines(read_text(what, MAX_EXPORT_BYTES))
    else:
        receipts = await _stored(Where.existing(store, agent), what)
    found = policy.verify(receipts, key, heads=heads)
    return _report(found, [_head_lines(found)], json)


async def _verify_store(where: Where, key: str | None, heads: dict[str, str], json: bool) -> int:
    if json:
        chains: list[policy.Verification] = []
        found = await audit.verify_store(where.store, key, heads=heads, on_chain=chains.append)
        if found:
            latest = {id: hash for chain in chains for id, hash in chain.heads.items()}
            found = replace(found, heads=latest, erased=tuple(id for chain in chains for id in chain.erased))
        return _report(found, [], json)
    # The heads follow the verdict, and a large store has too many to hold in memory until then.
    with SpooledTemporaryFile(2**20, "w+", encoding="utf-8") as lines:
        found = await audit.verify_store(
            where.store, key, heads=heads, on_chain=lambda chain: lines.write(_head_lines(chain))
        )
        lines.seek(0)
        return _report(found, iter(lambda: "".join(lines.readlines(2**16)), "") if found else [], json)


def _head_lines(found: policy.Verification) -> str:
    erased = [f"erased {exact(id)}\n" for id in found.erased]
    return "".join([*erased, *(f"head {exact(id)}={hash}\n" for id, hash in found.heads.items())])


def _report(found: policy.Verification, head_lines: Iterable[str], json: bool) -> int:
    if found and not found.count:
        say("Warning: there are no receipts here, so nothing was checked.")
    if json:
        write_json(found)
    else:
        for text in itertools.chain([f"{found.message}\n"], head_lines):
            write(text)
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
