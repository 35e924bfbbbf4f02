"""The architecture page describes the code as it is."""

import re
from pathlib import Path

import turnbuckle
from turnbuckle.gate._state import TRANSITIONS

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_the_diagram_draws_every_transition_of_a_call():
    arrows = re.findall(r"(\w+) --> (\w+): (\w+)", PAGE)
    assert {(before, event): after for before, after, event in arrows} == TRANSITIONS


def test_the_files_and_folders_that_it_names_exist():
    source = Path(turnbuckle.__file__).parent
    names = set(re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)) - {"src/turnbuckle/", "tests/cost/"}
    assert [name for name in names if not any(source.rglob(name.rstrip("/")))] == []
