"""The manual's pages, and the kinds of example in them.

A fence with `title="name"` is a file for the reader to save. A `console` fence has commands after `$ `, each
followed by what it prints, in which `...` stands for any text.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    language: str
    file: str
    code: str


def text(page):
    return page.read_text(encoding="utf-8")


def examples(page, language=None):
    found = [Example(*fence) for fence in FENCE.findall(text(page))]
    return [example for example in found if language in (None, example.language)]


def commands(listing):
    """Each command of a `console` fence, with what it should print."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", listing, re.MULTILINE)


def fits(expected, printed):
    parts = (re.escape(" ".join(part.split())) for part in expected.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None


class Terminal:
    """A reader's shell in a folder. It remembers what was exported."""

    def __init__(self, folder, variables=()):
        programs = [str(ROOT / ".tools" / "bin"), str(Path(sys.executable).parent), os.defpath]
        self.folder = folder
        self.environment = {**os.environ, **dict(variables), "PATH": os.pathsep.join(programs)}

    def save(self, example):
        file = self.folder / example.file
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(example.code, encoding="utf-8")

    def run(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
        return subprocess.run(command, cwd=self.folder, env=self.environment, text=True, **options)

    def check(self, command, expected):
        if exported := re.fullmatch(r"export (\w+)=(\S+)", command):
            self.environment[exported[1]] = exported[2]
            return
        printed = self.run("bash", "-c", command, stderr=subprocess.STDOUT).stdout
        assert fits(expected, printed), f"$ {command}\n{printed}"
