"""People at the console, each with a browser of their own."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}

expect.set_options(timeout=30_000)


@asynccontextmanager
async def chromium():
    """Gives `new_page(device)`. A script error or a breach of the content security policy fails the test."""
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. Run scripts/setup/chromium.")
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])

        async def new_page(device=DESKTOP, **options):
            page = await browser.new_page(**device, **options)
            page.on("pageerror", lambda error: faults.append(error))
            page.on(
                "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
            )
            return page

        yield new_page
        await browser.close()
    assert faults == []


async def sign_in(page, url, token, at=""):
    await page.goto(f"{url}/{at}")
    await page.get_by_label("Token").fill(token.secret)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("navigation")).to_be_visible()
    await loaded(page)


async def loaded(page):
    await expect(page.locator("main:not([inert])")).to_be_visible()


async def go(page, name):
    await page.get_by_role("navigation").get_by_role("link", name=name).click()
    await expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card_for(page, text):
    return page.get_by_role("article").filter(has_text=text)


def outcome(card):
    return card.get_by_role("status")


async def tab_to(page, control):
    """Reach a control as someone with no pointer does."""
    await expect(control).to_be_visible()
    for _ in range(200):
        if await control.evaluate("control => control === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {control}.")


async def press(page, control):
    await tab_to(page, control)
    await page.keyboard.press("Enter")


async def fits(page):
    """Whether the page needs no scrolling sideways."""
    return await page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
