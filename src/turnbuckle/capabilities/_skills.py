"""`Skills`: folders in the Agent Skills format, each offered as a deferred capability."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean, to_json
from turnbuckle.capabilities._bounded import MAX_OUTPUT, check_limits
from turnbuckle.capabilities._capability import Capability
from turnbuckle.capabilities._text_file import read_text
from turnbuckle.capabilities._workspace.root import Root, existing_folder, page, shown
from turnbuckle.capabilities.combined import CombinedCapability
from turnbuckle.exceptions import ToolFailed, TurnbuckleWarning, UserError
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
from turnbuckle.turn.run_context import AgentDepsT

MAX_SKILL_BYTES = 2**20
MAX_FRONT_MATTER = 20_000
MAX_NAME = 64
MAX_DESCRIPTION = 1024
_MAX_DEPTH = 4
_MAX_LISTED = 200
_SKIPPED = ("node_modules", "__pycache__", "__MACOSX")
_NEVER_SEARCHED = (*_SKIPPED, ".git", "site-packages")
_MAX_SEARCHED = 10_000
"""The most folders to scan in one path when looking for missed skills to warn about."""


class Skill(Record, frozen=True):
    name: str
    description: str
    body: str
    file: Path


class Skills(CombinedCapability[AgentDepsT]):
    """Offers the skills in `paths`. Each path is a skill's folder, or a folder of such folders.

    The constructor reads the skills once. The model sees each name and description, and gets a skill's
    instructions when it loads that skill. If two skills have the same name, the first is used.
    """

    def __init__(
        self,
        paths: Path | str | Sequence[Path | str],
        *,
        max_output: int = MAX_OUTPUT,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool = False,
    ) -> None:
        check_limits("Skills", max_output=max_output)
        self._max_output = max_output
        self._skills = _read_skills([paths] if isinstance(paths, Path | str) else paths)
        members: list[Capability[AgentDepsT]] = [
            Capability(
                id=name, description=skill.description, instructions=self._on_load(skill), defer_loading=True
            )
            for name, skill in self._skills.items()
        ]
        description = description or "Instructions for particular kinds of task."
        super().__init__(members, id=id, description=description, defer_loading=defer_loading)
        reader = Tool(
            self._read,
            name="read_skill_file",
            effects="file.read",
            target=lambda args: self._root(args["skill"]).absolute(args["path"]),
            idempotent=True,
        )
        self._tools: FunctionToolset[AgentDepsT] = FunctionToolset([reader])

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return cls.__name__

    def get_toolset(self) -> AbstractToolset[AgentDepsT]:
        return self._tools

    def __repr__(self) -> str:
        return f"Skills({', '.join(self._skills)})"

    def _on_load(self, skill: Skill) -> str:
        folder, text = skill.file.parent, skill.body
        if len(text) > self._max_output:
            text = f"{text[: self._max_output]}\n[Cut short. Read the rest in {skill.file.name}.]"
        files = (file.relative_to(folder) for file in _files(folder, _MAX_DEPTH) if file != skill.file)
        names = [f"- {shown(file.parts)}" for file in islice(files, _MAX_LISTED + 1)]
        if len(names) > _MAX_LISTED:
            names[-1] = "- and more"
        about = f"This skill's folder is {folder}. Read its files with `read_skill_file`:"
        return "\n".join([text, "", about, *names]) if names else text

    def _root(self, skill: str) -> Root:
        if skill not in self._skills:
            raise ToolFailed(f"There is no skill {skill!r:.80}. {did_you_mean(skill, self._skills)}")
        return Root(self._skills[skill].file.parent, exclude=[".*"])

    def _read(self, skill: str, path: str, offset: int = 1) -> str:
        """Read a text file that comes with a skill.

        Args:
            skill: The skill's id.
            path: Relative to the skill's folder.
            offset: The first line to read, counted from 1.
        """
        root = self._root(skill)
        return page(root.read_text(root.followed(path)).text, offset, None, self._max_output)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name not in _SKIPPED)
    except OSError as error:
        raise UserError(f"Cannot look for skills in {folder}: {error.strerror}.") from None


def _files(folder: Path, depth: int) -> Iterator[Path]:
    for path in _entries(folder):
        if path.is_file():
            yield path
        elif depth and path.is_dir() and not path.is_symlink():
            yield from _files(path, depth - 1)


def _read_skills(paths: Sequence[Path | str]) -> dict[str, Skill]:
    named = (Path(path).parent if _is_skill_file(Path(path).name) else path for path in paths)
    folders = [existing_folder(path, "Each path of Skills") for path in named]
    found = {folder: _skill_files(folder, _MAX_DEPTH) for folder in folders}
    known = {file.parent.name for files in found.values() for file in files}
    skills: dict[str, Skill] = {}
    for folder, files in found.items():
        passed_over = _passed_over(folder, known)
        if not files:
            raise UserError(passed_over or f"There is no SKILL.md in {folder} or the folders in it.")
        if passed_over:
            _warn(passed_over)
        for skill in _read_collection(files):
            if (first := skills.setdefault(skill.name, skill)).file != skill.file:
                _warn(f"{skill.file} is left out, since {first.file} is also named {skill.name!r}.")
    return skills


def _is_skill_file(name: str) -> bool:
    return name.lower() == "skill.md"


def _skill_files(folder: Path, depth: int) -> list[Path]:
    entries = _entries(folder)
    if own := [path for path in entries if _is_skill_file(path.name)]:
        return own[:1]
    inner = (Path(os.path.realpath(path)) for path in entries if depth and path.is_dir())
    return list(dict.fromkeys(file for path in inner for file in _skill_files(path, depth - 1)))


def _passed_over(folder: Path, known: set[str]) -> str | None:
    """Return a warning about skills that the search missed. Folders with a `known` name are copies."""
    missed = []
    for place, inner, files in islice(os.walk(folder), _MAX_SEARCHED):
        inner[:] = sorted(name for name in inner if name not in _NEVER_SEARCHED)
        if Path(place).name not in known and any(map(_is_skill_file, files)):
            missed.append(Path(place))
    if not missed:
        return None
    # The search stops at a skill's folder, so a skill directly inside another has to be named itself.
    holders = [each if _holds_a_skill_file(each.parent) else each.parent for each in missed]
    shown_holders = list(map(str, dict.fromkeys(holders)))
    more = f" and {len(shown_holders) - 5} more" if len(shown_holders) > 5 else ""
    return (
        f"Skills passes over {len(missed)} skill{'s' * (len(missed) > 1)} in {folder}. It does not look in "
        f"hidden folders, inside a skill, or more than {_MAX_DEPTH} folders down. "
        f"To use them, add to paths: {', '.join(shown_holders[:5])}{more}"
    )


def _holds_a_skill_file(folder: Path) -> bool:
    return any(_is_skill_file(path.name) for path in _entries(folder))


def _read_collection(files: Sequence[Path]) -> list[Skill]:
    """Read a folder's skills. One that cannot be read is left out, unless that would leave none."""
    skills, problems = [], []
    for file in files:
        if not (file.is_file() and file.resolve().is_relative_to(file.parent)):
            raise UserError(
                f"{file} must be a file in the skill's own folder. Link the whole folder instead."
            )
        try:
            skills.append(_read_skill(file))
        except UserError as problem:
            problems.append(problem)
    if not skills:
        raise problems[0]
    for each in problems:
        _warn(f"{each} That skill is left out.")
    return skills


def _read_skill(file: Path) -> Skill:
    text = read_text(file, MAX_SKILL_BYTES).lstrip("\ufeff \t\n")
    fenced = re.match(r"(?ms)---[^\S\n]*\n(.*?)^---[^\S\n]*$", text[:MAX_FRONT_MATTER])
    if not fenced:
        raise UserError(
            f"{file} must open with `name:` and `description:` between two lines of `---`, "
            f"in at most {MAX_FRONT_MATTER:,} characters."
        )
    fields = _front_matter(fenced[1].replace("\u00a0", " "), file)
    name, description = fields.get("name") or file.parent.name, fields.get("description")
    if not (isinstance(description, str) and description.strip()):
        raise UserError(f"{file} needs a `description:` of plain text, by which the model chooses it.")
    if not (isinstance(name, str) and name.isprintable() and len(name) <= MAX_NAME):
        raise UserError(f"{file} needs a `name:` of at most {MAX_NAME} characters on one line.")
    # Only warn, since other agents load skills that break these rules and such skills are common.
    if name != file.parent.name or name != name.lower() or not all(map(str.isalnum, name.split("-"))):
        _warn(f"{file}: the name {name!r} should be its folder's, in lower-case letters, digits and hyphens.")
    if len(description) > MAX_DESCRIPTION:
        _warn(f"{file}: the description is cut to {MAX_DESCRIPTION} characters.")
    return Skill(name, description[:MAX_DESCRIPTION].strip(), text[fenced.end() :].strip(), file)


def _front_matter(source: str, file: Path) -> dict[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    def quoted(line: re.Match[str]) -> str:
        return f"{line[1]}: {to_json(' '.join(line[2].split())).decode()}"

    # "description: Use when: ..." is not YAML, but it is common and can mean only one thing.
    repaired = re.sub(r"(?m)^([\w-]+):[ \t]++(?![|>\"'])(.+(?:\n[ \t]+\S.*)*)", quoted, source)
    errors = []
    for text in (source, repaired):
        try:
            fields = YAML(typ="base", pure=True).load(text)  # scalars stay text, so `name: 2048` is a name
        except (YAMLError, RecursionError) as error:
            errors.append(error)
        else:
            return {str(key).lower(): fields[key] for key in fields} if isinstance(fields, dict) else {}
    mark, problem = getattr(errors[0], "problem_mark", None), getattr(errors[0], "problem", None)
    where = f"{file}:{mark.line + 2}" if mark else file
    raise UserError(f"{where}: the front matter is not valid YAML: {problem or 'it cannot be read'}.")


def _warn(message: str) -> None:
    warnings.warn(message, TurnbuckleWarning, stacklevel=4)
