"""Ending a process with everything that it started.

The host calls this, and a watcher runs it as a script if the host dies, so it imports nothing of ours.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

GRACE = 0.01
"""Seconds between TERM and KILL. Nothing of a CLI's is kept, so the turn does not wait for it to tidy up."""


def groups_under(pid: int) -> set[int]:
    """The process groups of `pid` and its descendants. CLIs give each shell command a group of its own."""
    groups, generation = {pid}, [pid]
    while generation := _children(generation):
        for child in generation:
            with suppress(OSError):
                groups.add(os.getpgid(child))
    return groups


def _children(parents: list[int]) -> list[int]:
    found: list[str] = []
    if Path("/proc/thread-self/children").exists():
        for parent in parents:
            with suppress(OSError):
                for thread in Path(f"/proc/{parent}/task").iterdir():
                    with suppress(OSError):
                        found += (thread / "children").read_text().split()
    elif pgrep := shutil.which("pgrep"):
        command = [pgrep, "-P", ",".join(map(str, parents))]
        found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return [int(child) for child in found]


def signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)


def _reap(pid: int, scratch: str) -> None:
    groups = groups_under(pid)
    signal_groups(groups, signal.SIGTERM)
    time.sleep(GRACE)
    signal_groups(groups | groups_under(pid), signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(int(sys.argv[1]), sys.argv[2])
