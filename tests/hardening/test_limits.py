"""The figures in docs/limits.md are those in the code."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"

ROWS = """
gate._ledger MAX_SESSION_ID
store._queue MAX_QUEUED
messages._media MAX_FILE_BYTES
tools._reading MAX_DEPTH
_threads MAX_THREADS
host._tool_step MAX_INLINE_ROUNDS
llm._reader MAX_EVENT_BYTES
llm._reader MAX_RESPONSE_BYTES
llm _transport._MAX_ERROR_BYTES _failures._LONGEST_DETAIL
llm.llm _LONGEST_RETRY_AFTER
llm._negotiation MAX_REPAIRS
llm.llm _MAX_CONTINUATIONS
host._pasted MAX_CHARACTERS MAX_ACTIONS MAX_DEPTH
runtime.clis._mcp _LONGEST_LINE
_documents.file MAX_BYTES
_documents.file MAX_DEPTH MAX_VALUES
capabilities._mcp.servers MAX_CONFIG_BYTES
capabilities._skills MAX_SKILL_BYTES MAX_FRONT_MATTER
capabilities._skills _MAX_LISTED _MAX_DEPTH
capabilities._project_instructions MAX_FILE_BYTES
cli._options MAX_TEXT_BYTES
cli._receipts MAX_EXPORT_BYTES policy._chain.MAX_DEPTH
policy _spelling.MAX_TARGET _targets.MAX_PATH
policy._check MAX_ID
store._codec MAX_ENTRY_BYTES
store._sqlite_file BUSY_SECONDS
store._words MAX_NOTE_WORDS MAX_QUERY_WORDS
store._folded MAX_SESSIONS MAX_BYTES
capabilities._mcp.transports MAX_MESSAGE_BYTES
capabilities._mcp.connection MAX_TOOLS _MAX_PAGES
capabilities._mcp.toolset MAX_DESCRIPTION
capabilities._mcp.translate MAX_IMAGE_BYTES
capabilities._code_execution MAX_CODE
capabilities._workspace.root MAX_FILE_BYTES MAX_DEPTH
capabilities._workspace.file_system MAX_PATTERN _MAX_ALTERNATIVES
capabilities._workspace.shell MAX_COMMAND
capabilities._web._fetch _MAX_URL _MAX_REDIRECTS
capabilities._web._search _MAX_QUERY
capabilities._web._services _MAX_ANSWER_BYTES
capabilities._memory MAX_NOTE
capabilities._memory MAX_NAMESPACE
capabilities._todo MAX_TASKS MAX_ID MAX_TITLE MAX_DEPENDENCIES
"""
"""For each row of the fixed limits, in order: a module, and the constants that the row states."""


def figures(text):
    found = re.findall(r"(\d[\d,]*)( MB)?", text)
    return [int(number.replace(",", "")) * (2**20 if megabytes else 1) for number, megabytes in found]


@pytest.mark.slow
def test_each_fixed_limit_is_stated_as_it_is():
    fixed = PAGE.read_text(encoding="utf-8").partition("## Those that are fixed")[2]
    stated = re.findall(r"^\| ([^|]+) \| (\d[^|]*) \|", fixed, re.MULTILINE)
    for (what, limit), (module, *names) in zip(
        stated, map(str.split, ROWS.strip().splitlines()), strict=True
    ):
        assert figures(limit) == [resolve_name(f"turnbuckle.{module}.{name}") for name in names], what
