"""Turnbuckle is not on a package index, so advice to install it by name would fetch someone else's code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INSTALLER = r"(?:install|uvx|pipx run|(?:uv|poetry|pdm) add)(?: +-\S+)* +\\?['\"]?"
BY_NAME = re.compile(rf"{INSTALLER}turnbuckle(?![\w/-])|(?<![\w/])turnbuckle\[")


@pytest.mark.parametrize(
    ("hint", "by_name"),
    [
        ("pip install turnbuckle", True),
        ("pip install --upgrade turnbuckle", True),
        ("uv add 'turnbuckle'", True),
        ("uvx turnbuckle serve", True),
        ("Install `turnbuckle[mcp]`.", True),
        ("pip install '/path/to/turnbuckle[mcp]'", False),
        ("pip install turnbuckle-0.1.0-py3-none-any.whl", False),
    ],
)
def test_the_pattern_tells_a_name_from_a_path(hint, by_name):
    assert bool(BY_NAME.search(hint)) == by_name


def test_nothing_tells_a_user_to_install_it_by_name():
    files = [file for folder in ("src", "docs", "examples") for file in (ROOT / folder).rglob("*.*")]
    found = [
        f"{file.relative_to(ROOT)}: {hint}"
        for file in [*ROOT.glob("*.md"), *files]
        if file.suffix in {".py", ".md", ".yaml", ".js", ".html"}
        for hint in BY_NAME.findall(file.read_text(encoding="utf-8"))
    ]
    assert found == []
