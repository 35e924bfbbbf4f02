"""`ProjectInstructions`: a repository's `AGENTS.md` or `CLAUDE.md`, added to the agent's instructions."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from turnbuckle.capabilities._bounded import MAX_OUTPUT, check_limits, check_lists
from turnbuckle.capabilities._text_file import read_text
from turnbuckle.capabilities._workspace.root import existing_folder
from turnbuckle.capabilities.abstract import AbstractCapability, Instructions
from turnbuckle.exceptions import TurnbuckleWarning
from turnbuckle.turn.run_context import AgentDepsT

MAX_FILE_BYTES = 2**20


class ProjectInstructions(AbstractCapability[AgentDepsT]):
    """Adds the instruction files of `folder`, and of each folder above it in its Git repository.

    In each folder, the first of `names` that has any text is used. Files are read once, by the constructor,
    so an agent that edits one does not change its own instructions.
    """

    description = "This project's own conventions and instructions."

    def __init__(
        self,
        folder: Path | str = ".",
        *,
        names: Sequence[str] = ("AGENTS.md", "CLAUDE.md"),
        max_output: int = MAX_OUTPUT,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        check_limits("ProjectInstructions", max_output=max_output)
        check_lists("ProjectInstructions", names=names)
        folders = _from_the_root_to(existing_folder(folder, "The folder of ProjectInstructions"))
        self._texts: dict[Path, str] = {}
        for each in folders:
            for file in (each / name for name in names):
                if text := _read(file, folders[0], max_output):
                    self._texts[file] = text
                    break

    def __repr__(self) -> str:
        return f"ProjectInstructions({', '.join(map(str, self._texts))})"

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that were read, from the repository's root down."""
        return tuple(self._texts)

    def get_instructions(self) -> Instructions:
        sections = [f"Project instructions from {file}:\n\n{text}" for file, text in self._texts.items()]
        if len(sections) > 1:
            sections.append("Where these project instructions disagree, follow the later file.")
        return "\n\n".join(sections)


def _from_the_root_to(folder: Path) -> list[Path]:
    """Return the folders from the repository's root down to `folder`, or just `folder` outside one.

    Outside a repository, the folders above may belong to anyone.
    """
    above = [folder, *folder.parents]
    root = next((at for at, each in enumerate(above) if os.path.lexists(each / ".git")), 0)
    return above[root::-1]


def _read(file: Path, root: Path, max_output: int) -> str:
    if not file.is_file():
        return ""
    # A link in a cloned repository must not send one of the user's own files to a model.
    real = file.resolve()
    if not (real.is_relative_to(root) and (real.name == file.name or real.suffix.lower() == ".md")):
        _warn(f"{file} is left out, since it does not lead to a Markdown file in {root}.")
        return ""
    text = read_text(file, MAX_FILE_BYTES).strip("\ufeff\x1a \t\n")
    if len(text) > max_output:
        _warn(f"{file} is cut to {max_output:,} characters. Shorten it, or raise max_output.")
        return f"{text[:max_output]}\n[Cut short. The rest is in the file.]"
    return text


def _warn(message: str) -> None:
    warnings.warn(message, TurnbuckleWarning, stacklevel=4)
