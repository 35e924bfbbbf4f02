"""Follows docs/tutorial.md as a reader does: saves its files, types its commands and clicks its buttons."""

import asyncio
import re
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from tests.console.browser import button, chromium, sign_in
from tests.docs.pages import FENCE, ROOT, Example, fits, text
from tests.docs.terminal import Terminal

NUMBERED_STEPS = re.compile(r"(?:^\d\. .*\n)+", re.MULTILINE)
BROWSER_ACTION = re.compile(r'(sign in with|type) `(.+?)`|(Click) \*\*(.+?)\*\*|(says) "(.+?)"')


async def in_the_browser(page, url, steps):
    for action in BROWSER_ACTION.findall(steps):
        match [part for part in action if part]:
            case ["sign in with", secret]:
                await sign_in(page, url, SimpleNamespace(secret=secret))
            case ["type", words]:
                await page.keyboard.type(words)
            case ["Click", name]:
                await button(page, name).click()
            case ["says", words]:
                await expect(page.get_by_role("article").filter(has_text=words)).to_be_visible()


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_tutorial_does_what_it_says(tmp_path):
    tutorial, terminal = text(ROOT / "docs" / "tutorial.md"), Terminal(tmp_path)
    steps = sorted([*FENCE.finditer(tutorial), *NUMBERED_STEPS.finditer(tutorial)], key=re.Match.start)
    async with AsyncExitStack() as servers, chromium() as new_page:
        page, url = await new_page(), None
        for step in steps:
            if step.re is NUMBERED_STEPS:
                await in_the_browser(page, url, step[0])
            elif (example := Example(*step.groups())).file:
                terminal.save(example)
            elif example.language == "console":
                for command, expected in example.commands():
                    if command.startswith("turnbuckle serve"):
                        printed = servers.enter_context(terminal.serving(f"{command} --port 0"))
                        assert fits(expected, printed), printed
                        url = printed.split()[-1].rstrip("/")
                    else:
                        await asyncio.to_thread(terminal.check, command, expected)
    assert (tmp_path / "bank.txt").read_text().splitlines() == ["A-17 30", "A-18 700", "A-19 20"]
    assert (tmp_path / "forged.jsonl").exists()
