"""Receipts as the lines of a file: JSON Lines, which is exact, or CSV, which is safe in a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence

from turnbuckle._text import to_plain
from turnbuckle.policy import to_json_lines
from turnbuckle.store import ListedReceipt

COLUMNS = (
    *("created_at", "session_id", "sequence", "tenant", "agent", "tool_name", "effects", "targets", "args"),
    *("status", "in_doubt", "reported", "requested_by", "allowed_by", "answered_by", "reason", "labels"),
    *("erased", "hash", "damage"),
)

# Where the list separator is ";", a spreadsheet ignores our quotes and starts a cell after each of these.
_BEFORE_A_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[ "\x00\xa0\u3000]*[-=+@\uff1d\uff0b\uff0d\uff20])""")


def json_lines(rows: Iterable[ListedReceipt]) -> bytes:
    """Encode receipts. A damaged entry gets an invalid line, so that verifying the file reports it."""
    lines = (
        to_json_lines([row.receipt]) if row.receipt else f"{json.dumps(to_plain(row))}\n" for row in rows
    )
    return "".join(lines).encode()


def csv_heading() -> bytes:
    """Return the heading row, with the byte order mark that Excel needs to read UTF-8."""
    return "\ufeff".encode() + _csv([COLUMNS])


def csv_lines(rows: Iterable[ListedReceipt]) -> bytes:
    fields = (to_plain(row.receipt or row) for row in rows)
    return _csv([[_cell(each.get(column)) for column in COLUMNS] for each in fields])


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ", ".join(value)
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _BEFORE_A_FORMULA.sub(r"\1'", text)


def _csv(rows: Sequence[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")
