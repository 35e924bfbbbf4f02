"""A reader's first request must not go to a model that has been retired."""

import re
from pathlib import Path
from typing import get_args

import pytest

ROOT = Path(__file__).parents[2]
RETIRED = r"\b(gpt-4o|gpt-5|gemini-2\.\d)(?![\w.*])"


@pytest.mark.slow
def test_the_manual_and_the_examples_name_only_current_models():
    from anthropic.types import Model

    current = get_args(get_args(Model)[0])
    examples = [file for kind in ("md", "py", "yaml") for file in (ROOT / "examples").rglob(f"*.{kind}")]
    stale = []
    for file in [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *examples]:
        text = file.read_text(encoding="utf-8")
        claudes = re.findall(r"\bclaude-[a-z]+-\d+(?:-\d\d?\b)?", text)
        names = [*re.findall(RETIRED, text), *(name for name in claudes if name not in current)]
        stale += [f"{file.relative_to(ROOT)}: {name}" for name in names]
    assert stale == []
