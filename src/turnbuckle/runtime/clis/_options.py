"""What `RuntimeConfig.metadata` may say to an agent CLI."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from turnbuckle._record import Record
from turnbuckle.exceptions import UserError

_KINDS: dict[str, tuple[Any, str]] = {
    "command": (str | os.PathLike | list | tuple, "a program, or a list of a program and its arguments"),
    "cwd": (str | os.PathLike, "a folder's path"),
    "env": (Mapping, "a mapping of names to text"),
    "builtin_tools": (bool, "true or false"),
    "builtin_prompt": (bool, "true or false"),
    "max_line_bytes": (int, "a number of bytes"),
}


class Options(Record, frozen=True):
    command: tuple[str, ...]
    cwd: str | None
    env: Mapping[str, str]
    builtin_tools: bool
    builtin_prompt: bool
    max_line_bytes: int

    @classmethod
    def read(cls, metadata: Mapping[str, Any], program: str) -> Options:
        """Other keys are the application's own, unless they look like a misspelling of one of these."""
        given = {key: value for key, value in metadata.items() if value is not None}
        for key, value in given.items():
            if key not in _KINDS:
                _refuse_misspelling(key)
            elif not isinstance(value, _KINDS[key][0]):
                raise UserError(
                    f"runtime.metadata.{key} must be {_KINDS[key][1]}, not {type(value).__name__}."
                )
        env = given.get("env", {})
        for name, value in env.items():
            if not (isinstance(name, str) and isinstance(value, str)) or "=" in name or "\0" in name + value:
                raise UserError(
                    f"runtime.metadata.env must map names to text, and {name!r} does not. Quote it."
                )
        cwd = str(Path(given["cwd"]).expanduser().resolve()) if "cwd" in given else None
        if cwd and not Path(cwd).is_dir():
            raise UserError(f"runtime.metadata.cwd is {cwd!r}, which is not a folder.")
        command = _words(given.get("command", program))
        tools, prompt = given.get("builtin_tools", False), given.get("builtin_prompt", False)
        return cls(command, cwd, env, tools, prompt, given.get("max_line_bytes", 128 << 20))

    def executable(self) -> str | None:
        """The program's absolute path, since the CLI may start in another folder."""
        program = self.command[0]
        found = shutil.which(
            Path(program).expanduser() if program[:1] == "~" else program, path=self.env.get("PATH")
        )
        return str(Path(found).absolute()) if found else None

    def __repr__(self) -> str:  # the environment may hold keys
        return "Options(...)"


def _words(command: Any) -> tuple[str, ...]:
    if isinstance(command, os.PathLike) or (isinstance(command, str) and shutil.which(command)):
        command = [command]
    try:
        return tuple(map(os.fsdecode, shlex.split(command) if isinstance(command, str) else command))
    except (TypeError, ValueError) as error:
        raise UserError(f"runtime.metadata.command must be {_KINDS['command'][1]}: {error}.") from None


def _refuse_misspelling(key: object) -> None:
    import difflib

    if near := difflib.get_close_matches(str(key).lower(), _KINDS, n=1, cutoff=0.75):
        raise UserError(f"Unknown key {key!r} in runtime.metadata. Did you mean {near[0]!r}?")
