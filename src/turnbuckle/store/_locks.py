"""Session leases for SQLite: each is a lock on one byte of a file beside the database.

The system drops a process's locks when it dies and gives none to its children. POSIX locks belong to
the process, and closing any descriptor of the file drops them all, so the process opens each lock
file once and keeps its own table of who holds what.
"""

from __future__ import annotations

import errno
import os
import struct
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from turnbuckle.store._journal import Lease

# C's `struct flock`. `os.lockf` could test a lock without it, but only at offsets within the largest file
# size.
_FLOCK = (
    (struct.Struct("hhqqi4x"), ("type", "whence", "start", "len", "pid"))
    if sys.platform == "linux"
    else (struct.Struct("qqihh8x"), ("start", "len", "pid", "type", "whence"))
)


class _LockFile:
    """An open lock file, and the sessions that this process has locked in it. Use it under `_guard`."""

    def __init__(self, path: Path, flags: int) -> None:
        self.descriptor = os.open(path, flags, 0o600)
        self.status = os.fstat(self.descriptor)
        self.sessions: set[str] = set()

    def set(self, session_id: str, *, locked: bool) -> None:
        offset = _offset(session_id)
        if sys.platform == "win32":
            import msvcrt

            os.lseek(self.descriptor, offset >> 20, os.SEEK_SET)  # a seek may not pass the largest file size
            msvcrt.locking(self.descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.lockf(
                self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, offset
            )

    def is_locked(self, session_id: str) -> bool:
        """Whether any process holds the session. Asking takes no lock, except on Windows."""
        if session_id in self.sessions:
            return True
        if sys.platform == "win32":
            try:
                self.set(session_id, locked=True)
            except PermissionError:
                return True
            self.set(session_id, locked=False)
            return False
        import fcntl

        fields = {
            "type": fcntl.F_WRLCK,
            "whence": os.SEEK_SET,
            "start": _offset(session_id),
            "len": 1,
            "pid": 0,
        }
        layout, names = _FLOCK
        answer = fcntl.fcntl(self.descriptor, fcntl.F_GETLK, layout.pack(*map(fields.get, names)))
        return bool(layout.unpack(answer)[names.index("type")] != fcntl.F_UNLCK)


def _offset(session_id: str) -> int:
    digest = blake2b(session_id.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


_guard = threading.Lock()
_files: list[_LockFile] = []
_held: dict[Lease, _LockFile] = {}


def acquire(path: Path, lease: Lease) -> bool:
    """Take the lease. Return True if it was taken, or was already held."""
    with _guard:
        if lease in _held:
            return True
        file = _open(path, os.O_RDWR | os.O_CREAT)
        if lease.session_id in file.sessions:
            return False
        try:
            file.set(lease.session_id, locked=True)
        except OSError as error:
            _close_if_unused(file)
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        file.sessions.add(lease.session_id)
        _held[lease] = file
        return True


def holds(lease: Lease) -> bool:
    return lease in _held


def held(path: Path, session_ids: Iterable[str]) -> set[str]:
    """Return those of the sessions that some process holds."""
    with _guard:
        try:
            file = _open(path, os.O_RDONLY)
        except FileNotFoundError:
            return set()
        try:
            return set(filter(file.is_locked, session_ids))
        finally:
            _close_if_unused(file)


def release(lease: Lease) -> None:
    with _guard:
        if file := _held.pop(lease, None):
            file.sessions.remove(lease.session_id)
            file.set(lease.session_id, locked=False)
            _close_if_unused(file)


def _open(path: Path, flags: int) -> _LockFile:
    with suppress(FileNotFoundError):
        status = path.stat()
        for file in _files:
            if os.path.samestat(status, file.status):
                return file
    _files.append(_LockFile(path, flags))
    return _files[-1]


def _close_if_unused(file: _LockFile) -> None:
    if not file.sessions:
        _files.remove(file)
        os.close(file.descriptor)


def _forget_the_parents_locks() -> None:
    global _guard
    _guard = threading.Lock()
    _held.clear()
    while _files:
        os.close(_files.pop().descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_locks)
