"""Answers and recovery from a real kill, through the console: on PostgreSQL, and on Temporal's workers."""

import asyncio
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.console import doomed
from tests.console.browser import button, card_for, go, outcome, sign_in
from tests.console.proxy import proxy_to
from tests.server.shop import Shop
from tests.server.support import TOKENS, command
from tests.temporal.processes import Workers
from turnbuckle.temporal import TemporalClient

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

AGENT = f"{doomed.__file__}:agent"


@pytest.fixture(autouse=True)
def _tests_are_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


async def ask_for_a_refund_and_approve_it(page, url):
    await sign_in(page, url, TOKENS["ops"], "#sessions")
    await page.get_by_label("Prompt").fill("refund A-1")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("article")).to_be_visible()
    await go(page, "Inbox")
    await button(page, "Approve").click()


async def the_card_of_the_doubt(page):
    await expect(outcome(page.get_by_role("article").first)).to_contain_text(
        "Approved by ops. It may or may not have taken effect."
    )
    return card_for(page, "Nobody knows whether this call took effect")


async def test_after_the_server_is_killed_the_outcome_is_reported(tmp_path, postgres_url, new_page):
    options, page = (AGENT, "--store", f"{postgres_url}?lease=2"), await new_page()
    async with command(tmp_path, *options) as first, proxy_to(first.url) as site:
        await ask_for_a_refund_and_approve_it(page, site.url)
        await first.process.wait()
        await expect(page.locator("#offline")).to_contain_text("may be out of date")
        async with command(tmp_path, *options) as second:
            site.upstream = second.url
            card = await the_card_of_the_doubt(page)
            await button(card, "Report outcome…").click()
            await page.keyboard.type("The bank has it.")
            await button(card, "It succeeded").click()
            await expect(outcome(card)).to_have_text("Reported as succeeded by ops.")
            await card.get_by_role("link").click()
            await expect(page.locator(".said.model")).to_contain_text("The bank has it.")
            await go(page, "Receipts")
            await expect(page.get_by_role("row").nth(1)).to_contain_text("Reported as passed by ops")
            await page.close()
    assert (tmp_path / "paid").read_text() == "A-1\n"


async def test_after_a_worker_is_killed_the_call_runs_again_only_when_asked(
    tmp_path, postgres_url, temporal, temporal_server, serve, new_page
):
    store = f"{postgres_url}?lease=2"
    client = TemporalClient(temporal.temporal, task_queue=temporal.task_queue, heartbeat_timeout=4)
    shop = Shop(store=store, tools=[])  # So only a worker can have paid.
    site, page = await serve(shop.agent, tokens=TOKENS.values(), temporal=client), await new_page()
    options = [
        f"--store={store}",
        f"--temporal={temporal_server.address}",
        f"--task-queue={client.task_queue}",
    ]
    with Workers(tmp_path, AGENT, *options) as workers:
        first = await workers.start()
        await ask_for_a_refund_and_approve_it(page, site.url)
        await asyncio.to_thread(first.wait)
        await workers.start()
        card = await the_card_of_the_doubt(page)
        await expect(card).to_be_visible()
        assert (tmp_path / "paid").read_text() == "A-1\n"
        await button(card, "Run it again").click()
        await expect(outcome(card)).to_have_text("Approved by ops. It ran and succeeded.")
    assert (tmp_path / "paid").read_text() == "A-1\nA-1\n"
    await page.close()
    await shop.agent.store.close()
