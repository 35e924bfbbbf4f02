"""Signing in to the console, and being signed out."""

import base64
import hashlib

import pytest
from playwright.async_api import expect
from yarl import URL

from tests.console.browser import button, card_for, go, outcome, sign_in
from tests.console.desk import BO, CY, TOKENS
from turnbuckle.policy import Principal
from turnbuckle.server import Caller

pytestmark = pytest.mark.slow


async def go_to_provider(page, url):
    await page.goto(url)
    await button(page, "Sign in with single sign-on").click()
    await page.wait_for_url("**/oauth2/authorize*")
    return URL(page.url).query


async def test_staff_and_an_end_user_sign_in_at_a_provider_with_pkce(desk, serve, new_page, provider):
    await desk.ask("A-1")
    await desk.say("other", "Hello from al.", principal=Principal("al", tenant="acme"))
    site = await serve(desk.agent, tokens=(), oidc=provider.settings())

    bo = await new_page()
    asked = await go_to_provider(bo, f"{site.url}/#sessions/A-1")
    async with bo.expect_request(
        lambda request: request.method == "POST" and "/sign-in" in request.url
    ) as sent:
        await button(bo, "bo").click()
    digest = hashlib.sha256((await sent.value).post_data_json["code_verifier"].encode()).digest()
    assert asked["code_challenge"] == base64.urlsafe_b64encode(digest).decode().rstrip("=")
    assert (asked["code_challenge_method"], asked["redirect_uri"]) == ("S256", f"{site.url}/")
    await button(bo, "Approve").click()
    await expect(outcome(bo.get_by_role("article"))).to_have_text("Approved by bo. It ran and succeeded.")
    assert bo.url == f"{site.url}/#sessions/A-1"

    ann = await new_page()
    await go_to_provider(ann, f"{site.url}/#sessions")
    await button(ann, "ann").click()
    await expect(ann.locator("tbody").get_by_role("link")).to_have_text(["Please refund A-1."])
    await expect(ann.get_by_role("link", name="Policy")).to_be_hidden()
    await ann.goto(f"{site.url}/#sessions/other")
    await expect(ann.get_by_role("alert")).to_have_text("There is no session 'other'.")


async def test_a_sign_in_that_is_refused_or_began_elsewhere_says_so(desk, serve, new_page, provider):
    site, page = await serve(desk.agent, oidc=provider.settings()), await new_page()
    await go_to_provider(page, f"{site.url}/")
    code = (await provider.code_for("bo"))["code"]
    await page.goto(f"{site.url}/?code={code}&state=another")
    await expect(page.get_by_role("alert")).to_contain_text("did not begin in this tab")
    assert site.posts == []

    await go_to_provider(page, f"{site.url}/")
    await button(page, "Deny").click()
    await expect(page.get_by_role("alert")).to_contain_text("The provider refused the sign-in")
    await go_to_provider(page, f"{site.url}/")
    await button(page, "drifter").click()
    await expect(page.get_by_role("alert")).to_contain_text("lacks the claim 'tenant'")


async def test_a_revoked_token_is_explained_and_its_draft_waits_for_its_owner(desk, site, serve, visit):
    await desk.ask("A-1")
    page = await visit(BO)
    await button(page, "Deny…").click()
    await page.keyboard.type("Already paid")
    site.upstream = (await serve(desk.agent, tokens=TOKENS[1:])).upstream
    await expect(page.get_by_role("alert")).to_contain_text("The server no longer accepts your sign-in.")
    await expect(card_for(page, "A-1")).to_have_count(0)

    await sign_in(page, site.url, CY)
    await button(page, "Deny…").click()
    await expect(page.get_by_label("Reason, for the model")).to_be_empty()
    site.upstream = (await serve(desk.agent, tokens=[BO])).upstream
    await expect(page.get_by_label("Token")).to_be_visible()
    await sign_in(page, site.url, BO)
    await expect(page.get_by_label("Reason, for the model")).to_have_value("Already paid")
    await button(page, "Sign out").click()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_the_applications_cookie_needs_no_sign_in(desk, serve, new_page):
    def authenticate(request):
        return Caller(Principal(name)) if (name := request.cookies.get("user")) else None

    site, page = await serve(desk.agent, tokens=(), authenticate=authenticate), await new_page()
    await page.goto(f"{site.url}/")
    await expect(page.get_by_text("sign in there and reload")).to_be_visible()
    await page.context.add_cookies([{"name": "user", "value": "dee", "url": site.url}])
    await page.reload()
    await go(page, "Sessions")
    await expect(page.get_by_role("banner")).to_contain_text("dee")
