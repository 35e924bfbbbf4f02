"""A reader's shell, in which the manual's commands are typed."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.docs.pages import ROOT, fits

READY = re.compile(r"^Serving |^Running .* on the task queue|Uvicorn running|Server: ")
WAITING = 3


class Terminal:
    """A shell in a folder. It remembers exported variables and functions."""

    def __init__(self, folder, variables=()):
        programs = [str(ROOT / ".tools" / "bin"), str(Path(sys.executable).parent), os.defpath]
        self.folder = folder
        self.environment = {**os.environ, **dict(variables), "PATH": os.pathsep.join(programs)}
        self._functions = []

    def save(self, example):
        file = self.folder / example.file
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(example.code, encoding="utf-8")

    def run(self, command):
        return subprocess.run(**self._options(command))

    def check(self, command, expected=None):
        """Run a command. It must print `expected` or, if that is None, succeed or leave its turn waiting."""
        if re.match(r"\w+\(\) \{", command):
            self._functions.append(command)
        elif exported := re.match(r"export (\w+)=", command):
            done = self.run(f"{command} && printenv {exported[1]}")
            assert done.returncode == 0, f"$ {command}\n{done.stdout}"
            self.environment[exported[1]] = done.stdout.strip()
        elif expected is None:
            done = self.run(command)
            assert done.returncode in (0, WAITING), f"$ {command}\n{done.stdout}"
        else:
            # A server may still be writing the file that `cat` shows.
            deadline = time.monotonic() + (30 if command.startswith("cat ") else 0)
            while not fits(expected, printed := self.run(command).stdout):
                assert time.monotonic() < deadline, f"$ {command}\n{printed}"

    @contextmanager
    def serving(self, command):
        """Start a server, and give what it had printed by the time that it was ready."""
        with subprocess.Popen(**self._options(command), start_new_session=True) as server:
            try:
                printed = ""
                while not READY.search(line := server.stdout.readline()):
                    assert line, f"$ {command}\n{printed}"
                    printed += line
                yield printed + line
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)

    def _options(self, command):
        return {
            "args": ["bash", "-c", "\n".join([*self._functions, command])],
            "cwd": self.folder,
            "env": self.environment,
            "text": True,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
