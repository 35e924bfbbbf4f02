"""The manual's pages, and the kinds of example in them.

A fence with `title="name"` is a file for the reader to save. An `sh` fence has a command on each line. A
`console` fence has commands after `$ `, each followed by what it prints, in which `...` stands for any text.
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    language: str
    file: str
    code: str

    def commands(self):
        """Each command with what it should print, which is None if the page does not say."""
        if self.language == "sh":
            return [(re.sub(r"  +#.*", "", line), None) for line in self.code.splitlines()]
        if self.language == "console":
            return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", self.code, re.MULTILINE)
        return []


def text(page):
    return page.read_text(encoding="utf-8")


def examples(markdown):
    return [Example(*fence) for fence in FENCE.findall(markdown)]


def fits(expected, printed):
    parts = (re.escape(" ".join(part.split())) for part in expected.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None
