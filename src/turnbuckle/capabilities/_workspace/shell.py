"""`Shell`: runs the model's commands in a sandbox."""

from __future__ import annotations

import codecs
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any, get_args

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._bounded import MAX_OUTPUT, Excerpt, check_limits, check_lists
from turnbuckle.capabilities._child import child_process
from turnbuckle.capabilities._workspace.root import existing_folder
from turnbuckle.capabilities._workspace.sandbox import (
    Access,
    SandboxName,
    find_sandbox,
    is_under,
    system_paths,
)
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import OutcomeUnknown, ToolFailed, UserError
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
from turnbuckle.turn.run_context import AgentDepsT

MAX_COMMAND = 100_000
"""The longest command, in bytes. Linux limits one argument to 128 KB."""

_ONLINE = ("shell.execute", "network.access")

# The shell waits for a line, which it is sent once the watchdog knows of it. If our process were killed
# before then, nothing would end the command.
_ON_CUE = 'read -r _ && exec "$0" -c -- "$1" </dev/null'


class Shell(AbstractCapability[AgentDepsT]):
    """Runs commands in `root`. It adds no grant, so by default each command needs approval.

    A command can write `root` and `write_paths`, and read those, `read_paths` and the system's programs. It
    inherits no variable but `PATH`. Raises `UserError` if no sandbox works, unless `sandbox="none"`.
    """

    description = "Run shell commands."

    def __init__(
        self,
        root: Path | str = ".",
        *,
        sandbox: SandboxName = "auto",
        read_paths: Sequence[Path | str] = (),
        write_paths: Sequence[Path | str] = (),
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
        max_output: int = MAX_OUTPUT,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        check_limits("Shell", timeout=timeout, max_output=max_output)
        check_lists("Shell", read_paths=read_paths, write_paths=write_paths)
        if sandbox not in get_args(SandboxName):
            raise UserError(
                f"There is no sandbox {sandbox!r}. {did_you_mean(sandbox, get_args(SandboxName))}"
            )
        if os.name != "posix":
            raise UserError("Shell needs a POSIX system. On Windows, use WSL.")
        self.root = existing_folder(root, "The root of a Shell")
        self._write = (self.root, *map(_existing, write_paths))
        self._read = tuple(path for path in map(_existing, read_paths) if not is_under(path, self._write))
        if nested := [path for path in self._write if is_under(path, set(self._write) - {path})]:
            # A command could replace the inner folder with a link, and the next command could write its
            # target.
            raise UserError(f"{nested[0]} is inside another folder that commands may write. Leave one out.")
        given = (Path(path).expanduser().absolute() for path in (root, *read_paths, *write_paths))
        self._links = tuple((n, _existing(n)) for n in given if ".." not in n.parts and n != _existing(n))
        self._sandbox = None if sandbox == "none" else find_sandbox(sandbox, self._write)
        self.sandbox = type(self._sandbox).__name__.lower() if self._sandbox else "none"
        """The sandbox in use: "bubblewrap", "landlock" or "none"."""
        self._env = {"PATH": self._search_path(), "LANG": "C.UTF-8", "TERM": "dumb"}
        self._env |= {name: str(value) for name, value in (env or {}).items()}
        self._timeout = timeout
        self._max_output = max_output
        self._tools: FunctionToolset[AgentDepsT] = FunctionToolset(self._make_tools())

    def get_toolset(self) -> AbstractToolset[AgentDepsT]:
        return self._tools

    def _search_path(self) -> str:
        visible = (*system_paths(), *self._read, *self._write)
        folders = [f for f in os.get_exec_path() if f and (self._sandbox is None or is_under(f, visible))]
        return os.pathsep.join(dict.fromkeys([*folders, "/usr/local/bin", "/usr/bin", "/bin"]))

    def _make_tools(self) -> list[Tool]:
        async def offline(command: str) -> str:
            return await self._run(command, network=False)

        async def online(command: str) -> str:
            return await self._run(command, network=True)

        about = (
            "Run a shell command in the root folder, and get its output and exit code. Each starts afresh, "
            f"has no input, and is stopped after {self._timeout:g} s. Nothing keeps running after it."
        )
        folder = str(self.root)
        with_network = Tool(
            online, description=about, effects=_ONLINE, target=_never_a_host, folder=folder, sequential=True
        )
        # With no sandbox every command can reach the network, so its tool must declare that effect.
        if self._sandbox is None:
            return [with_network.replace(name="run_command")]
        return [
            Tool(
                offline,
                name="run_command",
                description=f"{about} It has no network.",
                effects="shell.execute",
                target=_command,
                folder=folder,
                sequential=True,
            ),
            with_network.replace(
                name="run_command_with_network",
                description=f"{about} Use this one only for a command that needs the network.",
            ),
        ]

    async def _run(self, command: str, *, network: bool) -> str:
        output, decoder = Excerpt(self._max_output), codecs.getincrementaldecoder("utf-8")("replace")

        def collect(_: int, data: bytes) -> None:
            output.add(decoder.decode(data))

        with _scratch_folder() as home:
            shell = "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"
            argv = [shell, "-c", _ON_CUE, shell, command]
            if self._sandbox:
                access = Access(self._read, (*self._write, Path(home)), network, self._links)
                argv = self._sandbox.argv(access, argv)
            env = {"HOME": home, "TMPDIR": home, **self._env}
            try:
                async with child_process(argv, collect, env=env, cwd=self.root, stdin=PIPE) as child:
                    child.stdin.write(b"\n")
                    finished = await child.ends_within(self._timeout)
            except OSError as error:
                raise ToolFailed(f"The command could not be started: {error.strerror}.") from None
        output.add(decoder.decode(b"", final=True))
        text = str(output).removesuffix("\n")
        if not finished:
            raise OutcomeUnknown(f"It timed out after {self._timeout:g} s and was stopped.", text)
        return f"{text}\n[{child.ending}]" if text else f"[{child.ending}]"


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """Yield a temporary folder. Before Python 3.11.8, `TemporaryDirectory`'s cleanup follows links."""
    folder = tempfile.mkdtemp(prefix="turnbuckle-")
    try:
        yield folder
    finally:
        with suppress(RecursionError):
            shutil.rmtree(folder, ignore_errors=True)


def _existing(path: Path | str) -> Path:
    place = Path(os.path.realpath(Path(path).expanduser()))
    if not (str(path) and place.exists()):
        raise UserError(f"Shell cannot give commands {str(path)!r}, which does not exist.")
    return place


def _command(args: dict[str, Any]) -> str:
    command: str = args["command"]
    if not 0 < len(command.encode("utf-8", "replace")) <= MAX_COMMAND or re.search(
        "[\0\ud800-\udfff]", command
    ):
        raise ToolFailed(f"A command is 1 to {MAX_COMMAND:,} bytes of text, with no null character.")
    return command


def _never_a_host(args: dict[str, Any]) -> str:
    """Return the command as a target that no grant for hosts can match.

    A sandbox cannot keep a command to certain hosts. `example.com/;curl elsewhere` reads as both a command
    and a URL, so it gets a leading space, which makes it only a command.
    """
    command = _command(args)
    return f" {command}" if re.match(r"[^\s./][^\s/?#]*+(?:[/?#]|\Z)", command) else command
