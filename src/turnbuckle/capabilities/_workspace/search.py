"""Searches files with a regular expression that a model wrote.

Such a pattern can backtrack for ever, and `re` cannot be interrupted from another thread. So it runs in a
child process, which is sent the texts, opens no file, and sets an alarm that kills it.
"""

from __future__ import annotations

import marshal
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from turnbuckle.exceptions import ToolFailed

_MATCHER = r"""
import marshal, re, signal, sys
read = lambda: marshal.load(sys.stdin.buffer)
pattern, seconds, room = read()
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_REAL, seconds)
try:
    search = re.compile(pattern).search
except (re.error, OverflowError, RecursionError) as error:
    print(error)
    sys.exit(2)
while room >= 0 and (file := read()):
    name, text = file
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        if room >= 0 and (match := search(line)):
            start = max(match.start() - 100, 0) if len(line) > 400 else 0
            found = f"{name}:{number}:{line[start : start + 400]}"
            print(found, flush=True)
            room -= len(found) + 1
"""


def matching_lines(
    pattern: str, files: Iterable[tuple[str, str]], seconds: float, max_output: int
) -> tuple[list[str], bool]:
    """Return matches as `name:number:line`, up to `max_output`, and whether the time ran out."""
    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-W", "ignore", "-c", _MATCHER]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=output, stderr=subprocess.DEVNULL) as child,
    ):
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin as pipe:  # the child exits once it has enough matches
            marshal.dump((pattern, seconds, max_output), pipe)
            for file in files:
                marshal.dump(file, pipe)
            marshal.dump(None, pipe)
        code = child.wait()
        output.seek(0)
        lines = output.read().decode("utf-8", "replace").split("\n")[:-1]
    if code == 2:
        raise ToolFailed(f"The pattern is not a valid regular expression: {' '.join(lines):.300}.")
    if code not in (0, -signal.SIGALRM):
        raise ToolFailed("The search failed. Try a simpler pattern.")
    return lines, code != 0
