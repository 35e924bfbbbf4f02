"""Session leases for SQLite: each is a lock on one byte of a file beside the database.

The system drops a process's locks when it dies and gives none to its children. POSIX locks belong to
the process, and closing any descriptor of the file drops them all, so the process opens each lock
file once and keeps its own table of who holds what.
"""

from __future__ import annotations

import errno
import os
import sys
import threading
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from turnbuckle.store._durable import Lease


class _LockFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.status = os.fstat(self.descriptor)
        self.sessions: set[str] = set()

    def set(self, session_id: str, *, locked: bool) -> None:
        digest = blake2b(session_id.encode("utf-8", "surrogatepass"), digest_size=8).digest()
        offset = int.from_bytes(digest) >> 2
        if sys.platform == "win32":
            import msvcrt

            os.lseek(self.descriptor, offset >> 20, os.SEEK_SET)  # a seek may not pass the largest file size
            msvcrt.locking(self.descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.lockf(
                self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, offset
            )


_guard = threading.Lock()
_files: list[_LockFile] = []
_held: dict[Lease, _LockFile] = {}


def acquire(path: Path, lease: Lease) -> bool:
    """Whether the lease was won, or was already held."""
    with _guard:
        if lease in _held:
            return True
        file = _open(path)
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


def release(lease: Lease) -> None:
    with _guard:
        if file := _held.pop(lease, None):
            file.sessions.remove(lease.session_id)
            file.set(lease.session_id, locked=False)
            _close_if_unused(file)


def _open(path: Path) -> _LockFile:
    with suppress(FileNotFoundError):
        status = path.stat()
        for file in _files:
            if os.path.samestat(status, file.status):
                return file
    _files.append(_LockFile(path))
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
