"""Builds the command lines that sandbox a command, and finds which sandbox works on this machine."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from turnbuckle._record import Record
from turnbuckle._text import to_json
from turnbuckle.exceptions import UserError

SandboxName = Literal["auto", "bubblewrap", "landlock", "none"]

_PROGRAMS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store")
_SETTINGS = (
    *("alternatives", "ld.so.*", "localtime", "passwd", "group", "os-release", "mime.types", "python*"),
    *("java*", "hosts", "resolv.conf", "nsswitch.conf", "protocols", "services", "ca-certificates"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "crypto-policies"),
)
"""The files that programs need from /etc. The rest is hidden, since root could read its secrets."""
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


class Access(Record, frozen=True):
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    network: bool = False
    links: tuple[tuple[Path, Path], ...] = ()
    """Paths that were given through links, each with the real path that it led to."""


@cache
def system_paths() -> tuple[Path, ...]:
    settings = (path for pattern in _SETTINGS for path in Path("/etc").glob(pattern))
    return tuple(path for path in (*(Path("/", name) for name in _PROGRAMS), *settings) if path.exists())


def is_under(path: Path | str, folders: Iterable[Path]) -> bool:
    return any(map(Path(os.path.realpath(path)).is_relative_to, folders))


class Bubblewrap(Record, frozen=True):
    program: str

    def argv(self, access: Access, command: Sequence[str]) -> list[str]:
        argv = [self.program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
        argv += ["--share-net"] * access.network
        argv += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        mounts = dict.fromkeys((*system_paths(), *access.read), "--ro-bind")
        mounts |= dict.fromkeys(access.write, "--bind")
        for path in sorted(mounts):  # a folder comes before what is inside it
            argv += [mounts[path], str(path), str(path)]
        links = dict(access.links)
        for name, path in links.items():
            if not any(name.is_relative_to(other) for other in {*mounts, *links} - {name}):
                argv += ["--symlink", str(path), str(name)]
        return [*argv, "--remount-ro", "/", "--", *command]


class Landlock(Record, frozen=True):
    def argv(self, access: Access, command: Sequence[str]) -> list[str]:
        terms = {
            "read": ["/proc", *system_paths(), *access.read],
            "write": [*filter(os.path.exists, _DEVICES), *access.write],
            "network": access.network,
        }
        return [*_launcher(), to_json(terms).decode(), *command]


@cache
def _launcher() -> tuple[str, ...]:
    """Return the command that runs `landlock.py`, with its source inline.

    The source is read before any command runs, since commands can often write the virtual environment.
    """
    source = Path(__file__).with_name("landlock.py").read_text(encoding="utf-8")
    return os.path.realpath(sys.executable), "-I", "-S", "-c", source


Sandbox = Bubblewrap | Landlock


def find_sandbox(name: SandboxName, writable: Sequence[Path]) -> Sandbox:
    """Return the first sandbox that works here. If none does, raise `UserError` with each one's reason."""
    faults = []
    if sys.platform != "linux":
        faults.append("Both sandboxes need Linux.")
    else:
        candidates: list[Sandbox] = []
        if name in ("auto", "bubblewrap"):
            # Skip writable folders, where a command could have planted its own `bwrap`.
            folders = (folder for folder in os.get_exec_path() if not is_under(folder, writable))
            if program := shutil.which("bwrap", path=os.pathsep.join(folders)):
                candidates.append(Bubblewrap(os.path.realpath(program)))
            else:
                faults.append("bwrap is not on PATH.")
        if name in ("auto", "landlock"):
            candidates.append(Landlock())
        for sandbox in candidates:
            if (fault := _fault(sandbox)) is None:
                return sandbox
            faults.append(fault)
    raise UserError(
        f"Shell has no sandbox here. {' '.join(faults)} Install bubblewrap, "
        "or pass sandbox='none' to run commands unconfined."
    )


@cache
def _fault(sandbox: Sandbox) -> str | None:
    argv = sandbox.argv(Access(), ["/bin/sh", "-c", ":"])
    try:
        tried = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{type(sandbox).__name__} did not start ({type(error).__name__})."
    said = tried.stderr.decode("utf-8", "replace").strip()[-300:]
    return f"{type(sandbox).__name__} failed: {said}" if tried.returncode else None
