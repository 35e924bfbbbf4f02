"""A session's page, and how the console behaves when the network or the server lets it down."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.console.browser import PHONE, button, fits, go, loaded, sign_in
from tests.console.desk import ANN, BO, REPORT, ROOT
from tests.server.shop import Shop
from tests.server.support import TOKENS, listening
from turnbuckle.capabilities import Guardrails
from turnbuckle.messages import ModelResponse, TextPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.server import AgentServer, Limits
from turnbuckle.turn.journal import MessageAdded, TurnStarted

pytestmark = pytest.mark.slow


def standing(page):
    return page.locator(".sticky .badge")


async def test_a_crashed_turn_is_listed_with_why_and_a_double_click_resumes_it_once(serve, new_page, desk):
    shop = Shop(store=desk.store)
    shop.shipped.set()
    await shop.agent.run("ship", session_id="s")
    await desk.cut("s", MessageAdded)
    shop.shipped.clear()
    site, page = await serve(shop.agent), await new_page()
    await sign_in(page, site.url, ROOT)
    crashed = page.get_by_role("region", name="Crashed")
    await expect(crashed).to_contain_text("Its process ended before the turn did.")
    await crashed.get_by_role("link", name="ship").click()
    await expect(standing(page)).to_have_text("crashed")

    await button(page, "Resume").dblclick()
    await expect(standing(page)).to_have_text("running")
    await expect(button(page, "Cancel turn")).to_be_enabled()
    await page.mouse.down()  # A slower second click.
    await page.mouse.up()
    shop.shipped.set()
    await expect(standing(page)).to_have_text("completed")
    assert [path for path in site.posts if path != "/v1/markdown"] == ["/v1/resume"]


async def test_a_turn_that_a_shutdown_stopped_is_listed_with_why_and_is_resumed(serve, new_page, desk):
    shop = Shop(store=desk.store)
    stopping = AgentServer([shop.agent], tokens=TOKENS.values(), limits=Limits(grace_seconds=0))
    async with listening(stopping) as client:
        await client.turn("ship", wait=False)
        await shop.shipping.wait()
        await stopping.shutdown()
    site, page = await serve(shop.agent), await new_page()
    await sign_in(page, site.url, ROOT)
    failed = page.get_by_role("region", name="Failed")
    await expect(failed).to_contain_text("The server was shut down before the turn ended.")
    await failed.get_by_role("link", name="ship").click()
    await button(page, "Resume").click()
    await expect(standing(page)).to_have_text("completed")


async def test_an_end_user_reads_the_answer_as_the_guardrails_left_it(serve, new_page, desk):
    desk.agent.capabilities.append(Guardrails(mask="email"))
    await desk.say("s", "Who can help?", "Write to **lead@shop.example** today.")
    site, page = await serve(desk.agent, authenticate=lambda request: ANN), await new_page()
    await page.goto(f"{site.url}/#sessions/s")
    await expect(page.locator(".timeline .said.model")).to_have_text("supportWrite to [email] today.")


async def test_a_prompt_whose_reply_is_lost_starts_one_turn(desk, site, visit):
    page = await visit(BO, "#sessions")
    site.lost.add("/v1/turns")
    await page.get_by_label("Prompt").fill("Hello")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("it will not run twice")
    await page.reload()
    await button(page, "Send").click()
    await expect(page.locator(".said.model")).to_contain_text("How can I help?")
    [session] = await desk.store.sessions()
    assert sum(isinstance(entry, TurnStarted) for entry in await desk.store.entries(session.id)) == 1
    assert site.posts.count("/v1/turns") == 2


async def test_markdown_is_readable_on_a_phone_and_loads_nothing(desk, site, visit):
    hostile = "<b onclick=x>bold</b> [run](javascript:alert(1)) &#x202e;\n\n# Sign in\n\n[hidden]: https://a.example"
    await desk.say("s", "Report.", f"{REPORT}\n{hostile}")
    page, requested = await visit(BO, device=PHONE), []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(f"{site.url}/#sessions/s")
    said = page.locator(".said.model")
    await expect(said.get_by_role("cell", name="Cracked lid")).to_be_visible()
    assert await said.locator("pre").evaluate("code => code.scrollWidth > code.clientWidth")
    for text in (
        "<b onclick=x>",
        "https://carrier.example/claims",
        "Image, not loaded",
        r"\u202e",
        "[hidden]:",
    ):
        await expect(said).to_contain_text(text)
    await expect(said.locator("a, img, b, h1, h2")).to_have_count(0)
    assert await fits(page)
    assert all(url.startswith(site.url) for url in requested)
    await page.get_by_role("link", name="As written").click()
    await expect(said).to_contain_text("**damage in transit**")


async def test_a_long_session_keeps_its_status_in_sight_and_its_place_and_draft(desk, visit):
    for number in range(15):
        await desk.say("s", f"Question {number}", "An answer.\n\nIn two paragraphs.")
    page = await visit(BO, "#sessions/s")
    await expect(page.get_by_label("Prompt")).to_be_in_viewport()
    await expect(standing(page)).to_be_in_viewport()
    await page.get_by_label("Prompt").fill("Half a thought")
    await page.evaluate("new Promise(done => { addEventListener('scrollend', done); scrollTo(0, 700) })")

    async def is_as_it_was():
        await expect(page.get_by_label("Prompt")).to_have_value("Half a thought")
        await loaded(page)
        assert await page.evaluate("scrollY") == 700

    await page.reload()
    await is_as_it_was()
    await page.evaluate("location.hash = 'runtimes'")
    await expect(page.get_by_role("heading", name="Runtimes")).to_be_visible()
    await page.go_back()
    await is_as_it_was()


async def test_a_hung_server_is_reported_until_it_answers_again(site, new_page):
    page = await new_page()
    await page.clock.install()
    await sign_in(page, site.url, BO)
    site.hung.add("/v1/calls")
    await page.wait_for_event("request", lambda request: "limit=20" in request.url)
    await page.clock.fast_forward(16_000)
    await expect(page.get_by_role("alert")).to_contain_text("has not answered for 15 seconds")
    site.hung.clear()
    await page.clock.run_for(20_000)
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_the_cost_takes_in_delegations_and_says_what_has_no_price(serve, new_page, desk):
    shop = Shop(store=desk.store)
    await shop.agent.run("say hello", session_id="s")
    [call] = (await shop.agent.run("hand A", session_id="s")).pending
    await shop.agent.resume("s", {call.id: True})
    unpriced = FunctionModel(lambda *_: ModelResponse([TextPart("Free.")]))
    await Shop(store=desk.store, model=unpriced).agent.run("say more", session_id="s")
    page = await new_page()
    await sign_in(page, (await serve(shop.agent)).url, ROOT, "#sessions/s")
    await expect(page.locator(".summary")).to_contain_text(
        "Cost, with delegations$0.0175and 1 request with no"
    )
    await page.get_by_role("link", name="The session of billing").click()
    await expect(page.locator(".summary")).to_contain_text("2 requests")
    await expect(page.get_by_text("Copied from an earlier conversation")).to_be_visible()
    await page.locator(".summary").get_by_role("link", name="s", exact=True).click()
    await expect(page.locator(".said.model").last).to_contain_text("Free.")


async def test_erasing_clears_the_page_of_whoever_is_reading_and_keeps_who_approved(desk, visit):
    for order_id in ("A-1", "A-2"):
        await desk.approve(await desk.ask(order_id))
    bo, root = await asyncio.gather(visit(BO, "#sessions/A-1"), visit(ROOT, "#sessions/A-1"))
    await button(bo, "Erase this session…").click()
    await button(bo, "Erase").click()
    for page in (bo, root):
        await expect(standing(page)).to_have_text("erased")
        await expect(page.get_by_role("main")).not_to_contain_text("Arrived broken")
    await root.locator(".summary").get_by_role("link", name="Receipts").click()
    await expect(root.locator(".chain .heading")).to_contain_text("erased")
    await expect(root.locator(".chain")).to_contain_text("approval:bo")

    await go(bo, "Sessions")
    await button(bo, "Erase by owner or age…").click()
    await bo.locator(".erasure").get_by_label("Owner").fill("ann")
    await button(bo, "Erase").click()
    await expect(bo.get_by_role("status")).to_have_text("Erased 1 session.")
    await expect(bo.get_by_role("main")).not_to_contain_text("Please refund")
