"""Whether a target is within a grant's patterns: as plain text, as a command or as a path.

Ambiguity never allows more. A target that a tool could read in two ways must be admitted in both, and is
excluded if either is. One that cannot be read at all is never admitted.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from turnbuckle.exceptions import UserError
from turnbuckle.policy._glob import Glob, escape, has_wildcard
from turnbuckle.policy._shell import SYNTAX, Command
from turnbuckle.policy._spelling import climbs, fold, loosely

MAX_PATH = 4096


class TextScope:
    """Targets that are names or ids."""

    _stops = ""

    def __init__(self, targets: Sequence[str] | None, exclude: Sequence[str]) -> None:
        self._exact = {pattern for pattern in targets or () if not has_wildcard(pattern)}
        patterns = ("*",) if targets is None else targets
        self._globs = [Glob(pattern, stops=self._stops) for pattern in patterns if has_wildcard(pattern)]
        self._exclude = [Glob(p) for p in {*exclude, *map(self._loosely, exclude)}]

    @staticmethod
    def _loosely(text: str) -> str:
        """What a forgiving tool might take the text for."""
        return loosely(text)

    def excludes(self, target: str) -> bool:
        if not self._exclude:
            return False
        loose = self._loosely(target)
        return any(glob.matches(target) or glob.matches(loose) for glob in self._exclude)

    def admits(self, target: str) -> bool:
        return (target in self._exact or self._matches(target)) and not self.excludes(target)

    def _matches(self, target: str) -> bool:
        for glob in self._globs:
            if glob.matches(target):
                return target.isprintable() and not climbs(self._loosely(target))
        return False


class CommandScope(TextScope):
    """Targets that are shell commands. A wildcard stands for words, never for the shell's own syntax."""

    _stops = SYNTAX

    @staticmethod
    def _loosely(text: str) -> str:
        return TextScope._loosely(text.replace('"', "").replace("'", ""))

    def covers(self, command: Command, *, alone: bool) -> bool:
        """Whether one simple command of a parsed target is within the patterns."""
        text = command.text
        if command.runs_input or (command.changes_shell and not alone and text not in self._exact):
            return False
        if self.admits(text):
            return True
        if command.masked is None or not self._matches(command.masked):
            return False
        return not (climbs(self._loosely(text)) or self.excludes(text))


class PathScope:
    """Targets that are paths. The patterns have been through `anchor`."""

    def __init__(self, targets: Sequence[str] | None, exclude: Sequence[str]) -> None:
        self._globs = [Glob(pattern, stops="/", deep=True) for pattern in targets or ("**",)]
        # Excluding a folder excludes all that is in it, and some file systems ignore case.
        trees = {f"{pattern.removesuffix('/**').rstrip('/')}/**" for pattern in exclude}
        # "[id]" may well be a folder's real name, so it is also taken as written.
        trees |= {re.sub(r"(\[[*?\[]\])|\[", lambda found: found[1] or "[[]", tree) for tree in trees}
        self._exclude = [Glob(p, stops="/", deep=True) for p in {*trees, *map(fold, trees)}]

    def admits(self, target: str) -> bool:
        # Some tools expand "~" or take a URL, and some do not.
        if not 0 < len(target) <= MAX_PATH or not target.isprintable() or target[0] == "~" or "://" in target:
            return False
        written = os.path.abspath(target)  # noqa: PTH100 - links must stay unresolved here
        try:
            # "link/.." leads to one place for the operating system, and to another for a tool that normalises
            # the path first.
            places = {_resolve(written), _resolve(target)} if ".." in target else {_resolve(written)}
        except (OSError, RecursionError):
            return False
        names = {f"{path.replace(os.sep, '/')}/" for path in (written, *places)}
        if any(glob.matches(name) or glob.matches(fold(name)) for glob in self._exclude for name in names):
            return False
        return all(any(glob.matches(p.replace(os.sep, "/")) for glob in self._globs) for p in places)


def _resolve(path: str) -> str:
    """The path without links. It need not exist, but a link that cannot be followed raises `OSError`."""
    try:
        return os.path.realpath(path, strict=True)
    except FileNotFoundError:
        place = os.path.realpath(path)
    # The lenient form gives up silently at a loop of links, and may leave others unresolved after it.
    if os.path.realpath(place) != place:
        raise OSError(f"{path!r} cannot be resolved.")
    return place


def anchor(pattern: str, *, excluding: bool = False, start: Path = Path()) -> str:
    """A path pattern made absolute, with the links before its first wildcard resolved.

    An exclude that starts with `*` applies in every folder, so that `*.pem` misses none.
    """
    if re.search(r"\{[^{}]*,[^{}]*\}", pattern) or not pattern.isprintable():
        raise UserError(f"The path pattern {pattern!r} has braces or control characters. List each path.")
    parts = pattern.replace(os.sep, "/").split("/")
    fixed = next((index for index, part in enumerate(parts) if has_wildcard(part)), len(parts))
    rest = [part for part in parts[fixed:] if part not in ("", ".")]
    if ".." in rest:
        raise UserError(f"The path pattern {pattern!r} has '..' after a wildcard. Name the folder itself.")
    if excluding and pattern[0] == "*":
        return "/".join(["**", *rest[rest[0] == "**" :]])
    folder = start / Path("/".join(parts[:fixed]) + "/" if fixed else ".").expanduser()
    root = escape(os.path.realpath(folder).replace(os.sep, "/"))
    return "/".join([root.rstrip("/"), *rest]) or "/"
