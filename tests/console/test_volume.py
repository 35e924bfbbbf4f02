"""Every page over a store of 10,000 sessions, for two people at once: one by keyboard, one on a phone."""

import asyncio
import csv
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.console.browser import PHONE, button, card_for, fits, go, loaded, outcome, press
from tests.console.desk import BO, ROOT
from turnbuckle.messages import ModelRequest
from turnbuckle.policy import Principal, Receipt, from_json_lines, seal
from turnbuckle.turn import journal
from turnbuckle.turn.pending import PendingCall

pytestmark = pytest.mark.slow

SESSIONS = 10_000
FIRST_DAY = datetime(2025, 1, 1, 12, tzinfo=UTC)


def entries_of(number):
    """A hundred sessions a day, of two tenants. One in ten waits, and the others have a receipt."""
    moment, order_id = FIRST_DAY + timedelta(days=number // 100, seconds=number % 100), f"N{number}"
    owner = Principal(f"user{number % 500}", tenant="zenith" if number % 2 else "acme")
    call = {
        "tool_name": "refund",
        "tool_call_id": "c",
        "args": {"order_id": order_id},
        "targets": (order_id,),
    }
    begun = [
        journal.TurnStarted("t", moment, "native", "support", principal=owner),
        journal.MessageAdded(ModelRequest.user_text_prompt(f"Please refund {order_id}")),
    ]
    if number % 10 == 0:
        question = PendingCall(
            id=f"ask{number}", kind="approval", reason="No grant.", asked_at=moment, **call
        )
        return [*begun, journal.Asked("c", (question,))]
    facts = {"session_id": f"s{number}", "turn_id": "t", "runtime": "native", "tenant": owner.tenant}
    receipt = Receipt(status="passed", created_at=moment, allowed_by="approval:cy", **facts, **call)
    return [*begun, journal.Receipted(seal(receipt, None, None)), journal.TurnEnded("completed")]


async def fill(store):
    async def write(number):
        writer = await store.open(f"s{number}")
        await writer.append(entries_of(number))
        await writer.close()

    for start in range(0, SESSIONS, 200):
        await asyncio.gather(*map(write, range(start, start + 200)))


def alter_receipt(path, session_id, data):
    with closing(sqlite3.connect(path)) as database, database:
        change = f"UPDATE entries SET data = CAST({data} AS BLOB) WHERE kind = 'receipt' AND session_id = ?"
        assert database.execute(change, [session_id]).rowcount == 1


async def search(page, words):
    await loaded(page)
    await page.keyboard.press("/")
    await page.keyboard.type(words)
    await page.keyboard.press("Enter")


async def approver_on_a_phone(page):
    cards = page.get_by_role("article")
    await expect(page.get_by_text("1,005 calls waiting")).to_be_visible()
    await expect(cards.first).to_contain_text("C-31")
    await page.get_by_role("link", name="Next page").tap()
    await expect(cards.first.get_by_role("link")).to_have_text("Please refund N190")
    await page.get_by_role("searchbox").fill("LAST")
    await button(page, "Search").tap()
    await expect(cards).to_have_count(1)
    await button(page, "Approve").tap()
    await expect(outcome(cards)).to_have_text("Approved by bo. It ran and succeeded.")
    await page.locator(".stopped summary").tap()
    assert await fits(page)
    for name in ("Sessions", "Receipts", "Policy", "Runtimes"):
        await go(page, name)
        await expect(page.get_by_role("main")).not_to_contain_text("zenith")
        assert await fits(page), name


async def auditor_at_a_keyboard(page):
    async def open_page(name):
        await press(page, page.get_by_role("navigation").get_by_role("link", name=name))
        await expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()

    await search(page, "N9990")
    await expect(page.get_by_role("article")).to_have_count(1)
    await expect(card_for(page, "N9990")).to_contain_text("user490 of acme")
    await open_page("Sessions")
    await search(page, "N7")
    await press(page, page.get_by_role("link", name="Please refund N7", exact=True))
    await press(page, page.locator(".summary").get_by_role("link", name="Receipts"))
    await expect(page.locator(".chain .heading")).to_contain_text("altered")

    await open_page("Receipts")
    await press(page, button(page, "Verify all"))
    await expect(page.get_by_role("progressbar")).to_be_visible()
    await expect(page.get_by_role("status")).to_contain_text("chains failed the check", timeout=120_000)
    assert set(await page.locator(".verification a").all_text_contents()) == {"s7", "s9999"}
    await expect(page.get_by_role("row").filter(has_text="damaged")).to_contain_text("s9999")
    await expect(page.get_by_role("row").filter(has_text="s9998")).to_contain_text("passed")

    await press(page, button(page, "Filters"))
    await page.get_by_label("Tenant").fill("zenith")
    for label in ("From", "To"):
        await page.get_by_label(label, exact=True).fill(date(2025, 1, 3).isoformat())
    await press(page, button(page, "Search"))
    await expect(page.get_by_role("row").nth(1)).to_contain_text("s299")
    saved = {}
    for name in ("CSV", "JSON Lines"):
        async with page.expect_download() as download:
            await press(page, button(page, f"Export {name}"))
        saved[name] = (await (await download.value).path()).read_text("utf-8-sig")
    wanted = [f"s{number}" for number in range(201, 300, 2)]
    assert [row["session_id"] for row in csv.DictReader(saved["CSV"].splitlines())] == wanted
    assert [receipt.session_id for receipt in from_json_lines(saved["JSON Lines"])] == wanted
    for name in ("Policy", "Runtimes"):
        await open_page(name)


@pytest.mark.timeout(600)
async def test_two_people_work_through_ten_thousand_sessions(desk, visit, tmp_path):
    await fill(desk.store)
    await desk.fill()
    await desk.ask("LAST")
    alter_receipt(tmp_path / "desk.db", "s7", "replace(CAST(data AS TEXT), 'approval:cy', 'approval:bo')")
    alter_receipt(tmp_path / "desk.db", "s9999", "'{'")
    phone, desktop = await visit(BO, device=PHONE), await visit(ROOT)
    await asyncio.gather(approver_on_a_phone(phone), auditor_at_a_keyboard(desktop))
    assert desk.paid[-1] == ("LAST", 40)
