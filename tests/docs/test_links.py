"""Every link to the manual leads somewhere, and the README leads to every page."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, text


def anchors(page):
    prose = re.sub(r"```.*?```", "", text(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(target, anchor):
    return not target.exists() or (bool(anchor) and anchor not in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("examples/*/*.md")], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text(page), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if is_broken(page.parent / link[0] if link[0] else page, link[1])] == []


def test_the_pages_that_code_and_messages_name_exist():
    folders = ("src", "examples", "scripts", "benchmarks")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    named = {
        link
        for file in files
        if file.suffix != ".pyc"
        for link in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", file.read_text("utf-8", "replace"))
    }
    assert named
    assert [link for link in named if is_broken(ROOT / link[0], link[1])] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text(PAGES[0])] == []
