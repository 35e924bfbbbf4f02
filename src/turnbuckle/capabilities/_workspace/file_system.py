"""`FileSystem`: tools that read, write, edit, list and search the files under one folder."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from turnbuckle._decoding import unix_lines
from turnbuckle.capabilities._bounded import MAX_OUTPUT, check_limits, check_lists
from turnbuckle.capabilities._text_file import TextFile
from turnbuckle.capabilities._workspace.root import (
    MAX_FILE_BYTES,
    Place,
    Root,
    existing_folder,
    page,
    path_pattern,
    shown,
)
from turnbuckle.capabilities._workspace.search import matching_lines
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import ToolFailed, UserError
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
from turnbuckle.turn.run_context import AgentDepsT

MAX_PATTERN = 2000
_MAX_ALTERNATIVES = 64
_NOT_ENTERED = frozenset({".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"})

_writing = threading.Lock()
"""Serialises edits. An edit reads and then writes, so overlapping turns could undo each other's."""


class FileSystem(AbstractCapability[AgentDepsT]):
    """Lets the model use the files under `root`, and no others. Writes need a grant or an approval.

    `exclude` hides what its globs match from every tool. `timeout` bounds a listing or a search.
    """

    description = "Work with the files in a folder."

    def __init__(
        self,
        root: Path | str = ".",
        *,
        read_only: bool = False,
        exclude: Sequence[str] = (),
        timeout: float = 10,
        max_output: int = MAX_OUTPUT,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        check_limits("FileSystem", timeout=timeout, max_output=max_output)
        check_lists("FileSystem", exclude=exclude)
        self.root = existing_folder(root, "The root of a FileSystem")
        self._root = Root(self.root, [glob for pattern in exclude for glob in _alternatives(pattern)])
        self._timeout = timeout
        self._max_output = max_output

        def target(args: dict[str, Any]) -> str:
            return self._root.absolute(args["path"])

        readers: dict[str, Callable[..., str]] = {
            "read_file": self._read,
            "list_files": self._list,
            "search_files": self._search,
        }
        writers: dict[str, Callable[..., str]] = {"write_file": self._write, "edit_file": self._edit}
        self._tools: FunctionToolset[AgentDepsT] = FunctionToolset()
        for name, function in readers.items():
            self._tools.add_tool(
                Tool(function, name=name, effects="file.read", target=target, idempotent=True)
            )
        for name, function in ({} if read_only else writers).items():
            self._tools.add_tool(
                Tool(function, name=name, effects="file.write", target=target, sequential=True)
            )

    def get_toolset(self) -> AbstractToolset[AgentDepsT]:
        return self._tools

    def _read(self, path: str, offset: int = 1, limit: int | None = None) -> str:
        """Read a text file.

        Args:
            path: Relative to the root folder.
            offset: The first line to read, counted from 1.
            limit: How many lines to read.
        """
        text = self._root.read_text(self._root.followed(path)).text
        return page(text, offset, limit, self._max_output) if text else "[The file is empty.]"

    def _write(self, path: str, content: str) -> str:
        """Create a text file, with any folders that it needs, or replace one whole.

        Args:
            path: Relative to the root folder.
            content: The whole text of the file.
        """
        with _writing:
            place = self._unlinked(path)
            before = self._root.read(place)
            self._save(place, (TextFile.decode(before or b"") or TextFile()).rewritten(content))
        return f"{'Created' if before is None else 'Replaced'} {shown(place)}."

    def _edit(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace exact text in a file.

        Args:
            path: Relative to the root folder.
            old_text: The text to replace, with enough around it that it occurs only once.
            new_text: What to put in its place.
            replace_all: Replace every occurrence.
        """
        old, new = unix_lines(old_text), unix_lines(new_text)
        if not old:
            raise ToolFailed("old_text is empty. To write a whole file, use the tool for that.")
        with _writing:
            place = self._unlinked(path)
            file = self._root.read_text(place)
            count = (text := file.text).count(old)
            if not count:
                raise ToolFailed(f"old_text is not in {shown(place)}. Read the file, and copy it exactly.")
            if not replace_all and text.find(old, text.find(old) + 1) >= 0:
                raise ToolFailed(
                    f"old_text is in {shown(place)} more than once. Give more of it, or set replace_all."
                )
            if count * (len(new) - len(old)) > MAX_FILE_BYTES:
                raise ToolFailed(f"The file would be larger than the limit of {MAX_FILE_BYTES >> 20} MB.")
            self._save(place, file.substituted(old, new))
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {shown(place)}."

    def _unlinked(self, path: str) -> Place:
        """Refuse a path that goes through a link, which could have changed since the write was approved."""
        place, followed = self._root.place(path), self._root.followed(path)
        if followed != place:
            raise ToolFailed(f"{path!r} goes through a link. Write to {shown(followed)!r} directly.")
        return place

    def _save(self, place: Place, file: TextFile) -> None:
        try:
            data = file.encode()
        except UnicodeEncodeError as error:
            raise ToolFailed(
                f"{shown(place)} is unchanged: its encoding {file.encoding} lacks {file.raw[error.start]!a}."
            ) from None
        self._root.write(place, data)

    def _list(self, path: str = ".", glob: str | None = None) -> str:
        """List a folder, or find files by name.

        Args:
            path: The folder, relative to the root folder.
            glob: List what matches this at any depth, such as `*.py` or `src/**/*.{js,ts}`.
        """
        deadline = time.monotonic() + self._timeout
        found = self._find(self._root.followed(path), glob, deadline, deep=bool(glob))
        names = (shown(place) + "/" * is_folder for place, is_folder in found)
        return self._report(names, lambda: time.monotonic() > deadline)

    def _search(self, pattern: str, path: str = ".", glob: str | None = None) -> str:
        """Find the lines of text files that match, as `path:number:line`.

        Args:
            pattern: A Python regular expression. Start it with `(?i)` to ignore case.
            path: The folder or file, relative to the root folder.
            glob: Search only the files that match this, such as `*.py`.
        """
        if len(pattern) > MAX_PATTERN:
            raise ToolFailed(f"A pattern is at most {MAX_PATTERN} characters.")
        deadline, top = time.monotonic() + self._timeout, self._root.followed(path)
        files: Iterable[tuple[str, str]]
        if self.root.joinpath(*top).is_dir():
            files = self._texts(self._find(top, glob, deadline, deep=True))
        else:
            files = [(shown(top), self._root.read_text(top).text)]
        lines, stopped = matching_lines(pattern, files, self._timeout, self._max_output)
        return self._report(lines, lambda: stopped or time.monotonic() > deadline)

    def _texts(self, found: Iterable[tuple[Place, bool]]) -> Iterator[tuple[str, str]]:
        for place, is_folder in found:
            if not is_folder:
                with suppress(ToolFailed):  # it is a link, too large or not text
                    yield shown(place), self._root.read_text(place).text

    def _find(
        self, top: Place, glob: str | None, deadline: float, *, deep: bool
    ) -> Iterator[tuple[Place, bool]]:
        try:
            globs = [path_pattern(pattern) for pattern in _alternatives(glob or "*")]
        except UserError as error:
            raise ToolFailed(str(error)) from None
        for place, is_folder in self._root.walk(top, lambda place: deep and place[-1] not in _NOT_ENTERED):
            if time.monotonic() > deadline:
                return
            if any(glob.matches(f"/{shown(place[len(top) :])}") for glob in globs):
                yield place, is_folder

    def _report(self, lines: Iterable[str], out_of_time: Callable[[], bool]) -> str:
        kept: list[str] = []
        room = self._max_output
        for line in lines:
            if (room := room - len(line) - 1) < 0:
                return "\n".join([*kept, "[There is more. Narrow it down.]"])
            kept.append(line)
        if out_of_time():
            kept.append(f"[Stopped after {self._timeout:g} s. Try a simpler pattern or a smaller folder.]")
        return "\n".join(kept) or "[Nothing was found.]"


def _alternatives(glob: str) -> list[str]:
    """Expand braces, so that `*.{js,ts}` gives `*.js` and `*.ts`."""
    if len(glob) > MAX_PATTERN:
        raise UserError(f"A glob is at most {MAX_PATTERN} characters.")
    pieces = re.split(r"\{([^{}]*)\}", glob)
    choices = [piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces)]
    globs = []
    for chosen in product(*choices):
        globs.append("".join(chosen))
        if len(globs) > _MAX_ALTERNATIVES:
            raise UserError(f"The braces of a glob may give at most {_MAX_ALTERNATIVES} alternatives.")
    return globs
