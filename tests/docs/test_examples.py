"""Runs the Python examples of each page, in order, in an empty folder and against the scripted API."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from turnbuckle.testing import Call, ScriptedAPI

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text(page):
    return page.read_text(encoding="utf-8")


def run(page, api, folder):
    (folder / "page.py").write_text("\n\n".join(EXAMPLE.findall(text(page))), encoding="utf-8")
    programs = os.pathsep.join([str(ROOT / ".tools" / "bin"), str(Path(sys.executable).parent), os.defpath])
    environment = {**os.environ, **api.env, "PATH": programs}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if EXAMPLE.search(text(page))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    with ScriptedAPI() as api:
        run(page, api, tmp_path)


@pytest.mark.slow
def test_the_readme_approves_a_refund_on_both_runtimes(tmp_path):
    if not (ROOT / ".tools" / "bin" / "claude").exists():
        pytest.skip("Claude Code is not installed. Run scripts/setup/agent-clis.")

    def model(request):
        if "Refunded 50" in str(request.body):
            return "Done."
        return Call(request.tool_names[0], {"order_id": "A-17", "amount": 50})

    with ScriptedAPI(model) as api:
        printed = run(PAGES[0], api, tmp_path).splitlines()
    assert printed == [f"Done. [('{name}', 'approval:ops', 'passed')]" for name in ("native", "claude-code")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", text(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text(PAGES[0])] == []
