"""What a card says, the ways to answer it, and what it says afterwards."""

from dataclasses import replace

import pytest
from playwright.async_api import expect

from tests.console.browser import PHONE, button, card_for, fits, go, outcome, press, sign_in, tab_to
from tests.console.desk import ANN, BO, CY, POLICY, ROOT, Desk, refund_of
from tests.server.test_audit import PlainStore
from turnbuckle.gate import CallWaiting, Gate
from turnbuckle.policy import Policy

pytestmark = pytest.mark.slow


async def test_a_card_has_the_grounds_for_an_answer_and_two_people_complete_a_review(desk, visit):
    await desk.fill()
    bo, cy = await visit(BO, device=PHONE), await visit(CY)
    await expect(bo.get_by_role("article").first).to_contain_text(
        "Nobody knows whether this call took effect"
    )
    card = card_for(bo, "A-17")
    await expect(card.locator(".facts").last.locator("dd")).to_contain_text(
        ["ann of acme", "2 people with the role lead or finance", "cy", "4,808 of 5,000 left today"]
    )
    await expect(card.locator(".said .prose")).to_contain_text(["espresso", "Shall I?", "yes please"])
    await expect(card.locator(".warning")).to_contain_text("From read_email.")
    await expect(card.locator(".why")).to_contain_text("700 is over the 25")
    await expect(button(card, "Always allow…")).to_have_count(0)
    await expect(card_for(bo, "terms.md").locator("del").first).to_contain_text("within 14 days")
    await expect(card_for(bo, "terms.md").locator("ins").first).to_contain_text("within 30 days")
    await expect(card_for(bo, "D-40").locator(".arguments")).to_contain_text("केतली टूटी हुई है")
    assert await fits(bo)

    await expect(outcome(card_for(cy, "A-17"))).to_have_text(
        "Your vote is recorded. The call waits for more."
    )
    await button(card, "Approve").tap()
    for page in (bo, cy):
        await expect(outcome(card_for(page, "A-17"))).to_have_text(
            "Approved by cy and bo. It ran and succeeded."
        )
    assert desk.paid.count(("A-17", 700)) == 1

    await desk.ask("F-1", 900)
    root = await visit(ROOT)
    await expect(outcome(card_for(root, "F-1"))).to_contain_text("'root' has no such role")
    await expect(card_for(root, "F-1").get_by_role("button")).to_have_count(0)


async def test_no_stray_press_answers_a_call(desk, site, visit):
    await desk.ask("A-1")
    page = await visit(BO)
    card = card_for(page, "A-1")
    await press(page, button(card, "Deny…"))
    await page.keyboard.type("Too")
    await page.keyboard.press("Escape")
    await expect(button(card, "Deny…")).to_be_focused()
    await page.keyboard.type(" late")
    await expect(page.get_by_label("Reason, for the model")).to_have_value("Toolate")
    await page.keyboard.press("Escape")

    await page.clock.install()
    await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 5"))  # However slow the machine is.
    await press(page, button(card, "Always allow…"))
    await page.get_by_label("Where").evaluate("select => select.form.requestSubmit()")
    await page.keyboard.press("Escape")
    await tab_to(page, button(card, "Deny…"))
    await page.keyboard.down("Enter")
    await page.clock.run_for(1000)
    await page.keyboard.down("Enter")  # The key is held, and repeats in the form.
    await page.keyboard.up("Enter")

    await button(card, "Back").click()
    approve = await button(card, "Approve").bounding_box()
    await page.mouse.click(approve["x"] + 5, approve["y"] + 5)  # It has only just come back.
    await page.clock.run_for(1000)
    await page.mouse.move(approve["x"] + 5, approve["y"] + 5)
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await page.clock.resume()

    await button(card, "Deny…").click()
    await button(card, "Deny").click()
    await expect(outcome(card)).to_contain_text("Denied by bo. It did not run.")
    assert (site.posts.count("/v1/answers"), desk.paid) == (1, [])


@pytest.mark.parametrize("second", ["Deny", "Approve"])
async def test_whoever_comes_second_is_told_who_was_first_and_what_happened(desk, site, visit, second):
    waiting = await desk.ask("A-1")
    page = await visit(CY)
    site.hung.add("/v1/calls")  # So that the card cannot learn of the first answer by itself.
    await page.wait_for_event("request", lambda request: "limit=20" in request.url)
    await desk.approve(waiting, BO)
    if second == "Deny":
        await button(page, "Deny…").click()
    await button(page, second).click()
    await expect(outcome(page.get_by_role("article"))).to_have_text(
        "Someone else answered first, so your answer was not recorded. Approved by bo. It ran and succeeded."
    )
    assert desk.paid == [("A-1", 40)]


async def test_a_card_follows_a_failure_and_a_doubt_and_warns_of_the_repeat(desk, visit):
    await desk.ask("BAD-1")
    await desk.say("lost", "Refund it.", refund_of("LOST-1"))
    await desk.ask("A-2")
    page = await visit(BO)
    await button(card_for(page, "BAD-1"), "Approve").click()
    await expect(outcome(card_for(page, "BAD-1"))).to_contain_text("Approved by bo. It ran and failed.")
    await expect(outcome(card_for(page, "BAD-1"))).to_contain_text("The card has expired.")

    first, repeat = card_for(page, "LOST-1").first, card_for(page, "This repeats a call that is in doubt")
    await button(first, "Approve").click()
    await expect(outcome(first)).to_contain_text("It may or may not have taken effect.")
    await expect(page.get_by_role("region", name="Failed")).to_contain_text("The bank hung up.")
    await desk.say("lost", "Try again.", refund_of("LOST-1", 41))
    await expect(repeat.get_by_role("button")).to_have_text(["Run it again", "Deny…", "Edit…"])
    await expect(page.get_by_role("region", name="In doubt")).to_contain_text("Refund it.")
    assert desk.paid == [("LOST-1", 40)]

    await desk.store.delete("A-2")
    await expect(card_for(page, "Its session has been erased or deleted.")).to_be_visible()
    await expect(card_for(page, "A-2")).to_have_count(0)
    await button(page, "Clear answered").click()
    await expect(page.get_by_role("article")).to_have_count(1)


async def test_a_call_that_expires_can_only_be_denied(serve, new_page, tmp_path):
    desk = Desk(tmp_path / "brief.db", replace(POLICY, approval_ttl=0.01))
    await desk.ask("A-1")
    page = await new_page()
    await sign_in(page, (await serve(desk.agent)).url, BO)
    card = page.get_by_role("article")
    await expect(outcome(card)).to_contain_text("too late to approve")
    await expect(card.get_by_role("button")).to_have_text(["Deny…"])


async def test_editing_and_always_allowing_by_keyboard(desk, visit):
    await desk.say("edit", "Refund it.", refund_of("A-1", 90, "One\r\nTwo"))
    await desk.ask("A-2")
    page = await visit(BO)
    card = card_for(page, "A-1")
    await press(page, button(card, "Edit…"))
    await tab_to(page, card.get_by_label("amount"))
    for typed, refusal in (("forty", "amount must be JSON"), ("4.5", "not valid")):
        await card.get_by_label("amount").fill(typed)
        await page.keyboard.press("Enter")
        await expect(card.get_by_role("alert")).to_contain_text(refusal)
    await card.get_by_label("amount").fill("30")
    await page.reload()
    await expect(card.get_by_label("amount")).to_have_value("30")
    await button(card, "Approve with changes").click()
    await expect(outcome(card)).to_contain_text("Edited and approved by bo. It ran and succeeded.")
    await expect(outcome(card)).to_contain_text(r"One\r\n")

    card = card_for(page, "A-2")
    await press(page, button(card, "Always allow…"))
    await card.get_by_label("Where").select_option("tenant")
    await press(page, button(card, "Approve and allow"))
    await expect(outcome(card)).to_contain_text("It ran and succeeded.")
    assert not (await desk.say("again", "Once more.", refund_of("A-2"))).pending
    assert desk.paid == [("A-1", 30), ("A-2", 40), ("A-2", 40)]

    await go(page, "Policy")
    await expect(page.get_by_role("row", name="Review")).to_contain_text("amount is at least 500")
    await expect(page.locator(".budgets")).to_contain_text("110 of 5,000")
    await expect(page.locator(".grants")).to_contain_text("Every session of acme")
    await press(page, button(page, "Revoke…"))
    await button(page, "Revoke").click()
    await expect(page.get_by_role("status")).to_have_text("Revoked.")
    assert await desk.store.stored_grants() == []


async def test_a_gates_call_is_followed_until_its_program_runs_it(desk, visit):
    gate = Gate(Policy(), store=desk.store, name="billing")

    @gate.guard(effects=["payments.refund"], target="order_id")
    async def pay(order_id: str) -> str:
        return "paid"

    async with gate.session("s", principal=ANN):
        with pytest.raises(CallWaiting):
            await pay("A-1")
        page = await visit(BO, "#sessions/s")
        await button(page, "Approve").click()
        card = page.get_by_role("article")
        await expect(outcome(card)).to_contain_text("It runs when its program makes the call again.")
        await pay("A-1")
    await expect(outcome(card)).to_have_text("Approved by bo. It ran and succeeded.")


async def test_the_inbox_works_on_a_store_that_has_no_lists(serve, new_page):
    desk = Desk(PlainStore(), Policy())
    await desk.ask("A-1")
    page = await new_page()
    await sign_in(page, (await serve(desk.agent)).url, ROOT)
    await button(page, "Approve").click()
    await expect(outcome(page.get_by_role("article"))).to_contain_text("It ran and succeeded.")
    await go(page, "Sessions")
    await page.get_by_role("link", name="A-1").click()
    await page.locator(".summary").get_by_role("link", name="Receipts").click()
    await expect(page.locator(".chain")).to_contain_text("approval:root")
