"""Reads and writes files under one folder, and never outside it.

Checking a path and then opening it leaves time to swap a link in. So a path is opened one name at a time,
each relative to the folder before it and none through a link. Every failure is a `ToolFailed`.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from turnbuckle._text import new_id
from turnbuckle.capabilities._text_file import TextFile
from turnbuckle.exceptions import ToolFailed, UserError
from turnbuckle.policy._glob import Glob
from turnbuckle.policy._targets import MAX_PATH

MAX_FILE_BYTES = 20 * 2**20
MAX_DEPTH = 100

Place = tuple[str, ...]
"""The names that lead from the root to a file or folder."""


def existing_folder(path: Path | str, role: str) -> Path:
    folder = Path(os.path.realpath(Path(path).expanduser()))
    if not (str(path) and folder.is_dir()):
        raise UserError(f"{role} must be a folder that exists, and {str(path)!r} ({folder}) is not.")
    return folder


def path_pattern(pattern: str) -> Glob:
    """Compile a glob to match `"/" + shown(place)`. A pattern without a slash matches at any depth."""
    pattern = pattern.rstrip("/")
    anchored = f"/{pattern.removeprefix('./').lstrip('/')}" if "/" in pattern else f"/**/{pattern}"
    return Glob(anchored, stops="/", deep=True)


def shown(place: Place) -> str:
    return "/".join(place).encode("utf-8", "replace").decode() or "."


class Root:
    """A folder, without the paths that match `exclude`. It keeps no file open between calls."""

    def __init__(self, path: Path, exclude: Sequence[str] = ()) -> None:
        self.path = path
        # Some file systems ignore case.
        self._exclude = [path_pattern(pattern.lower().removesuffix("/**")) for pattern in exclude]

    def place(self, path: str) -> Place:
        """Return the place that `path` names, without following links."""
        if len(path) > MAX_PATH or re.search("[\0-\x1f\ud800-\udfff]", path):
            raise ToolFailed(f"A path is at most {MAX_PATH} printable characters.")
        return self._inside(os.path.normpath(self.path / path), path)

    def absolute(self, path: str) -> str:
        return str(self.path.joinpath(*self.place(path)))

    def followed(self, path: str) -> Place:
        """Return the place that `path` names, after following links."""
        return self._inside(os.path.realpath(self.absolute(path)), path)

    def _inside(self, absolute: str, path: str) -> Place:
        if not Path(absolute).is_relative_to(self.path):
            raise ToolFailed(f"{path!r} leads outside {self.path}, which is as far as these tools reach.")
        place = Path(absolute).relative_to(self.path).parts
        if len(place) > MAX_DEPTH:
            raise ToolFailed(f"A path is at most {MAX_DEPTH} folders deep.")
        if any(self._is_excluded(place[:end]) for end in range(1, len(place) + 1)):
            raise ToolFailed(f"{path!r} is excluded from these tools.")
        return place

    def _is_excluded(self, place: Place) -> bool:
        return any(glob.matches(f"/{shown(place).lower()}") for glob in self._exclude)

    def read(self, place: Place) -> bytes | None:
        """Return the file's bytes, or None if there is no such file."""
        with _reported(place), suppress(FileNotFoundError), self._folder(place[:-1]) as folder:
            # Opening a named pipe would otherwise wait for a writer.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            with _closing(os.open(place[-1] if place else ".", flags, dir_fd=folder)) as descriptor:
                _expect_file(status := os.fstat(descriptor), place)
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    return file.read(status.st_size)
        return None

    def read_text(self, place: Place) -> TextFile:
        if (data := self.read(place)) is None:
            raise ToolFailed(f"There is no file {shown(place)!r}.")
        if (file := TextFile.decode(data)) is None:
            raise ToolFailed(f"{shown(place)!r} is not text. It holds {len(data):,} bytes.")
        return file

    def write(self, place: Place, data: bytes) -> None:
        """Replace the file atomically, so that a failure loses nothing and other hard links are unchanged."""
        if len(data) > MAX_FILE_BYTES:
            raise ToolFailed(f"The file would be larger than the limit of {MAX_FILE_BYTES >> 20} MB.")
        name, draft = place[-1] if place else ".", new_id(".draft")
        with _reported(place), self._folder(place[:-1], create=True) as folder:
            before = None
            with suppress(FileNotFoundError):
                before = os.stat(name, dir_fd=folder, follow_symlinks=False)
                _expect_file(before, place)
                if not (before.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
                    raise ToolFailed(f"{shown(place)!r} is read-only.")
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with os.fdopen(
                    os.open(draft, flags, 0o600 if before else 0o666, dir_fd=folder), "wb"
                ) as file:
                    if before:
                        with suppress(OSError):  # only the superuser can give a file away
                            os.fchown(file.fileno(), before.st_uid, before.st_gid)
                        os.fchmod(file.fileno(), before.st_mode & 0o777)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def walk(self, top: Place, enter: Callable[[Place], bool]) -> Iterator[tuple[Place, bool]]:
        """Each place under `top` in order of name, and whether it is a folder. Links are not entered."""
        with _reported(top), self._folder(top) as folder, os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
        for name, is_folder in found:
            if not self._is_excluded(place := (*top, name)):
                yield place, is_folder
                if is_folder and len(place) < MAX_DEPTH and enter(place):
                    with suppress(ToolFailed):  # it cannot be read, or has gone
                        yield from self.walk(place, enter)

    @contextmanager
    def _folder(self, place: Place, *, create: bool = False) -> Iterator[int]:
        if os.open not in os.supports_dir_fd:
            raise UserError("Files can be confined to a folder only on POSIX systems. On Windows, use WSL.")
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        folder = os.open(self.path, flags)
        try:
            for name in place:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, flags, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _expect_file(status: os.stat_result, place: Place) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a link, a pipe or a device"
        raise ToolFailed(f"{shown(place)!r} is {kind}, not a file.")
    if status.st_size > MAX_FILE_BYTES:
        raise ToolFailed(f"{shown(place)!r} is larger than the limit of {MAX_FILE_BYTES >> 20} MB.")


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _reported(place: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "It is a link that cannot be followed" if error.errno == errno.ELOOP else error.strerror
        raise ToolFailed(f"{shown(place)!r}: {cause}.") from None


def page(text: str, offset: int, limit: int | None, max_output: int) -> str:
    """Return whole lines from line `offset`. If more remain, a last line says how to continue."""
    lines = text.removesuffix("\n").split("\n")
    if not 1 <= offset <= len(lines) or (limit is not None and limit < 1):
        raise ToolFailed(f"offset must be from 1 to {len(lines)}, and limit at least 1.")
    wanted = "\n".join(lines[offset - 1 :][:limit])
    if len(wanted) > max_output:
        whole, found, _ = wanted[: max_output + 1].rpartition("\n")
        wanted = whole if found else f"{wanted[:max_output]} [The rest of this line is left out.]"
    last = offset + wanted.count("\n")
    if last < len(lines):
        return f"{wanted}\n[Lines {offset}-{last} of {len(lines)}. Read on with offset={last + 1}.]"
    return f"{wanted}\n" if text.endswith("\n") else wanted
