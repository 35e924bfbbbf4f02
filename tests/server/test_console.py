"""The console, in Chromium."""

import asyncio
import json
import shutil

import pytest
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.server.support import TOKENS, listening
from turnbuckle import Agent
from turnbuckle.models.function import FunctionModel
from turnbuckle.server import AgentServer
from turnbuckle.turn.journal import Intent

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script><a href="javascript:3">x</a>'

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. Run scripts/setup/chromium.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page, faults = await browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert faults == []


async def sign_in(page, client, name="ops", at=""):
    await page.goto(f"{client.url}/{at}")
    await page.get_by_label("Token").fill(f" {TOKENS[name].secret}\u200b")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_refund_is_asked_for_approved_by_keyboard_and_receipted_under_a_prefix(page, shop):
    host = Starlette(routes=[Mount("/ops/agents", AgentServer([shop.agent], tokens=TOKENS.values()))])
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    async with listening(host) as client:
        client.url += "/ops/agents"
        await sign_in(page, client, "app", "#sessions")
        await page.get_by_label("Prompt").fill("refund A-17")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("This token may not answer calls.")).to_be_visible()
        await expect(page.get_by_label("Prompt")).to_be_hidden()
        await button(page, "Sign out").click()

        await page.get_by_label("Token").fill("not a token")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_have_text("The server does not know that token.")
        await sign_in(page, client, "lead", "#inbox")
        card = page.get_by_role("article", name="Call to refund")
        for shown in ('"A-17"', "payments.refund", "No grant"):
            await expect(card).to_contain_text(shown, ignore_case=True)
        assert shop.done == []
        for key in ("Tab", "Tab", "Enter"):
            await page.keyboard.press(key)
        await expect(card.get_by_role("status")).to_have_text("Approved by lead. It ran and succeeded.")

        await card.get_by_role("link").click()
        await expect(page.locator(".said.model")).to_contain_text("Refunded A-17.")
        await expect(page.locator(".summary")).to_contain_text("$0.0070")
        await page.locator(".summary").get_by_role("link", name="Receipts").click()
        await expect(page.locator(".chain")).to_contain_text("approval:lead")
        await expect(page.locator(".chain .heading")).to_contain_text("intact")
        await page.get_by_role("link", name="Runtimes").click()
        await expect(page.get_by_role("cell", name="native_hooks")).to_be_visible()
        await page.goto("about:blank")

    assert shop.done == ["A-17"]
    assert all(url.startswith(client.url) and "secret" not in url for url in requested)


async def test_denying_with_a_reason_and_reporting_an_outcome(page, client, shop):
    await client.turn("refund A", "denied/../one")
    await client.turn("refund B", "source")
    *begun, asked = await shop.agent.store.entries("source")
    await client.post("cancel", session_id="source")
    [call] = asked.questions
    crashed = await shop.agent.store.open("crashed")
    await crashed.append(
        [*begun, Intent(call.tool_call_id, 1, "refund", call.args, call.digest, "grant:g", "native")]
    )
    await crashed.close()

    await sign_in(page, client)
    second, first = page.get_by_role("article").nth(0), page.get_by_role("article").nth(1)  # doubt is on top
    await button(first, "Deny…").click()
    await page.keyboard.type("Already refunded.")
    await client.turn("refund C", "later")
    await expect(page.get_by_role("article")).to_have_count(3)  # which must not disturb the typing
    await page.keyboard.press("Enter")
    await expect(first.get_by_role("status")).to_contain_text("Denied by ops. It did not run.")

    await button(second, "Report outcome…").click()
    await page.keyboard.insert_text("The bank has it.\nRef 7")
    await button(second, "It succeeded").click()
    await expect(second.get_by_role("status")).to_have_text("Reported as succeeded by ops.")
    assert (await client.events("crashed"))[-1].data["output"] == "The bank has it.\nRef 7"

    await first.get_by_role("link").click()
    await expect(page.locator(".said.model")).to_contain_text("Already refunded.")
    assert shop.done == []


async def test_a_prompt_is_copied_as_it_is_and_its_reply_pasted(page, serve):
    client = await serve(Agent(name="reviewer", runtime="claude"))
    [call] = (await client.turn("Review the patch."))["pending"]
    await sign_in(page, client)
    await expect(page.get_by_label("Prompt to copy")).to_have_value(call["args"]["prompt"])
    await button(page, "Paste the reply…").click()
    await page.keyboard.insert_text('```json\n{"answer": "Fine."}\n```')
    await button(page, "Send").click()
    await expect(page.get_by_role("article").get_by_role("status")).to_have_text("Reply sent by ops.")
    assert (await client.events())[-1].data["output"] == "Fine."


async def test_hostile_text_stays_text_and_fits_a_phone(page, client):
    await page.set_viewport_size({"width": 360, "height": 700})
    text = f"{MARKUP} invoice\u202efdp.exe\u200b\U000e0041 {'w' * 300}"
    prompt = "note " + json.dumps({"text": text, "number": 12345678901234567891}, ensure_ascii=False)
    await client.turn(prompt, MARKUP)

    async def check():
        main = page.get_by_role("main")
        await expect(main).to_contain_text("<script>document.title=2</script>")
        assert await main.locator("img, script, a[href^=javascript]").count() == 0
        assert "\u202e" not in await main.text_content()
        assert await page.evaluate("document.documentElement.scrollWidth") == 360

    await sign_in(page, client)
    await expect(page.locator(".arguments")).to_contain_text(r"invoice\u202efdp.exe\u200b\udb40\udc41")
    await expect(page.locator(".arguments")).to_contain_text("12345678901234567891")
    await check()
    await button(page, "Approve").click()
    await page.get_by_role("article").get_by_role("link").click()
    await expect(page.locator(".said.model")).to_be_visible()
    await check()
    for name in ("Sessions", "Receipts"):
        await page.get_by_role("navigation").get_by_role("link", name=name).click()
        await expect(page.get_by_role("heading", name=name)).to_be_visible()
        await check()


async def test_the_timeline_is_live_and_survives_a_broken_stream(page):
    words, broken = asyncio.Queue(), asyncio.Event()

    async def talk(messages, info):
        while word := await words.get():
            yield word

    app = AgentServer([Agent(FunctionModel(stream_function=talk), name="talker")], tokens=TOKENS.values())

    async def breaking(scope, receive, send):
        async def disconnect():
            await broken.wait()
            return {"type": "http.disconnect"}

        await app(
            scope, disconnect if scope["path"] == "/v1/events" and not broken.is_set() else receive, send
        )

    async with listening(breaking) as client:
        await client.turn("hi", wait=False)
        await sign_in(page, client, at="#sessions/s")
        words.put_nowait("One,")
        await expect(page.locator(".draft .prose")).to_have_text("One,")
        broken.set()
        await expect(page.get_by_role("alert")).to_contain_text("Reconnecting")
        words.put_nowait(" two.")
        await expect(page.locator(".draft .prose")).to_have_text("One, two.")
        words.put_nowait(None)
        await expect(page.locator(".said:visible .prose")).to_have_text(["hi", "One, two."])
        await expect(page.locator(".heading .badge")).to_have_text("completed")

        await page.get_by_label("Prompt").fill("again")
        await page.keyboard.press("Enter")
        await button(page, "Cancel turn").click()
        await expect(page.locator(".heading .badge")).to_have_text("cancelled")
        await page.goto("about:blank")
