"""Draws the manual's pictures of the console: `scripts/isolated python -m tests.console.screenshots`."""

import asyncio
import base64
import tempfile
from pathlib import Path

from playwright.async_api import expect

from tests.console.browser import PHONE, button, card_for, chromium, go, outcome, sign_in
from tests.console.desk import BO, TOKENS, Desk
from tests.server.support import listening
from turnbuckle.server import AgentServer

IMAGES = Path(__file__).parents[2] / "docs/images"


async def on_a_desktop(page):
    await page.screenshot(path=IMAGES / "console.png")
    await go(page, "Policy")
    await page.set_viewport_size({"width": 1100, "height": 600})
    await page.screenshot(path=IMAGES / "console-policy.png", full_page=True)


async def on_a_phone(page, url):
    await card_for(page, "terms.md").evaluate("card => scrollTo(0, card.offsetTop - 12)")
    pictures = [await page.screenshot()]
    card = card_for(page, "A-17")
    await button(card, "Approve").tap()
    await expect(outcome(card)).to_contain_text("succeeded")
    await card.evaluate("card => scrollTo(0, card.offsetTop + card.offsetHeight + 12 - innerHeight)")
    pictures.append(await page.screenshot())
    await page.goto(f"{url}/#sessions/report")
    await page.locator(".timeline .said.user").evaluate("said => scrollTo(0, said.offsetTop - 70)")
    return [*pictures, await page.screenshot()]


async def side_by_side(page, pictures):
    sources = (f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in pictures)
    row = "".join(f'<img src="{source}" style="border: 1px solid #bbb">' for source in sources)
    await page.set_content(f'<main style="display: inline-flex; gap: 16px">{row}</main>')
    await page.locator("main").screenshot(path=IMAGES / "console-phone.png")


async def main(folder):
    desk = Desk(Path(folder) / "desk.db")
    await desk.fill()
    async with listening(AgentServer([desk.agent], tokens=TOKENS)) as server, chromium() as new_page:
        desktop = await new_page({"viewport": {"width": 1200, "height": 1384}})
        phone = await new_page(PHONE)
        for page in (desktop, phone):
            await sign_in(page, server.url, BO)
        await on_a_desktop(desktop)
        await side_by_side(await new_page(), await on_a_phone(phone, server.url))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
