"""`web_fetch` against servers that the tests start on loopback."""

import asyncio
import gzip

import pytest
from aiohttp import web

from tests.handoffs.support import call, results, scripted
from turnbuckle import Agent
from turnbuckle.capabilities import PrefixTools, WebFetch
from turnbuckle.exceptions import UserError
from turnbuckle.llm.llm import LLM
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing import ScriptedAPI

PLAIN = {"text": "hello"}


def to(location):
    return {"status": 302, "headers": {"Location": location}}


async def fetch(url, policy=None, **options):
    capability = WebFetch(native=False, local=True, **{"allow_private": True, **options})
    return await Agent(scripted(call("web_fetch", url=url)), capabilities=[capability], policy=policy).run(
        "hi"
    )


@pytest.mark.slow
async def test_a_page_becomes_markdown_without_its_furniture(serve):
    prose = "The moon pulls the sea, and the sea follows it around the earth twice in every day. " * 4
    page = f"""<?xml version="1.0" encoding="utf-8"?><html><head><title>Tides</title><script>track()</script>
        </head><body><nav><a href="/">Home menu</a></nav><article><h2>Why they rise</h2><p>{prose}</p>
        <p>See <a href="moon.html">the moon</a> for more. {prose}</p></article></body></html>"""
    site = await serve({"/sea/tides": {"text": page, "content_type": "text/html"}})
    result = await fetch(f"{site.url}/sea/tides#top")
    assert result.output.startswith("# Tides\n\n## Why they rise")
    assert f"[the moon]({site.url}/sea/moon.html)" in result.output
    assert "track()" not in result.output
    assert "Home menu" not in result.output
    (receipt,) = result.receipts
    assert (receipt.effects, receipt.targets) == (("network.access",), (f"{site.url}/sea/tides",))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        ("café €5".encode("cp1252"), "text/plain; charset=ISO-8859-1", "café €5"),
        ("café €5 each".encode("cp1252"), "text/plain", "café €5 each"),
        ("café".encode(), "text/plain; charset=nonsense", "café"),
        (b"caf\\xe9", "text/plain; charset=unicode_escape", "caf\\xe9"),
        ("café".encode("utf-16"), "text/plain; charset=latin-1", "café"),
        ('<meta charset="shift_jis"><p>潮の満ち引き</p>'.encode("cp932"), "text/html", "潮の満ち引き"),
        ('<meta charset="utf-8"><p>Привет</p>'.encode("koi8-r"), "text/html; charset=koi8-r", "Привет"),
        (b'{"a": "<b>"}', "application/ld+json", '{"a": "<b>"}'),
        (b'<base href="http://["><p>odd <a href="//[">links</a></p>', "text/html", "odd links"),
        (b"", "text/html", "The page has no text."),
        (b"%PDF-1.7", "application/pdf", "This is application/pdf, not text."),
    ],
)
async def test_charsets_and_types(serve, body, content_type, expected):
    site = await serve({"/": {"body": body, "headers": {"Content-Type": content_type}}})
    assert (await fetch(site.url)).output == expected


@pytest.mark.slow
async def test_a_page_of_very_many_elements_is_read_only_so_far(serve):
    site = await serve(
        {"/": {"text": "<p>first</p>" + "<br>" * 30_000 + "<p>last</p>", "content_type": "text/html"}}
    )
    assert (await fetch(site.url)).output == "first\n\n[Cut off after 20000 elements.]"


async def test_a_renamed_tool_still_follows_redirects(serve):
    last = await serve({"/": PLAIN})
    first = await serve({"/": to(last.url)})
    renamed = PrefixTools(WebFetch(native=False, local=True, allow_private=True), prefix="my")
    agent = Agent(scripted(call("my_web_fetch", url=first.url)), capabilities=[renamed])
    assert (await agent.run("hi")).output == "hello"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_is_refused_unless_allowed(serve, host):
    site = await serve({"/": PLAIN})
    url = f"http://{host}:{site.port}/"
    assert "private or local address" in (await fetch(url, allow_private=False)).output
    assert site.seen == []
    assert (await fetch(url, allow_private=["127.0.0.1"])).output == "hello"


async def test_the_address_is_checked_again_after_a_redirect(serve):
    inner = await serve({"/": PLAIN}, host="127.0.0.2")
    outer = await serve({"/": to(inner.url)})
    assert "private or local address" in (await fetch(outer.url, allow_private=["127.0.0.1"])).output
    assert (len(outer.seen), inner.seen) == (1, [])


async def test_each_origin_of_a_redirect_has_its_own_receipt(serve):
    last = await serve({"/": PLAIN})
    first = await serve({"/": to("/next"), "/next": to(last.url)})
    result = await fetch(first.url)
    assert result.output == "hello"
    assert [receipt.targets for receipt in result.receipts] == [(last.url,), (first.url,)]


async def test_a_redirect_cannot_leave_a_grants_hosts(serve):
    other = await serve({"/": PLAIN})
    granted = await serve({"/": to(other.url)})
    result = await fetch(
        granted.url, Policy(strict=True, grants=[Grant("network.access", targets=[granted.url])])
    )
    assert f"It redirects to {other.url}. The call was denied" in result.output
    assert ([receipt.status for receipt in result.receipts], other.seen) == (["denied", "failed"], [])


async def test_redirects_end_within_an_origin_and_across_two(serve):
    routes = {"/self": to("/self")}
    one = await serve(routes)
    two = await serve({"/": to(one.url)})
    routes["/"] = to(two.url)
    for url in (f"{one.url}/self", one.url):
        assert "more than 10 times" in (await fetch(url)).output
    assert len(one.seen) + len(two.seen) == 22


async def test_domain_lists_hold_for_the_url_and_its_redirects(serve):
    routes = {"/end": PLAIN}
    site = await serve(routes)
    by_name = f"http://LOCALHOST:{site.port}/end"
    routes["/"] = to(by_name)
    for url in (by_name, site.url):
        for lists in ({"blocked_domains": ["localhost"]}, {"allowed_domains": ["127.0.0.1"]}):
            assert "localhost is not a domain that may be fetched" in (await fetch(url, **lists)).output
    assert {request.path for request, _ in site.seen} == {"/"}


async def test_only_plain_web_urls_are_fetched(serve, tmp_path):
    site = await serve({"/": to(tmp_path.as_uri())})
    for url in (tmp_path.as_uri(), f"http://me:pw@127.0.0.1:{site.port}/", "http://[bad", "", site.url):
        assert "Give an http or https URL" in (await fetch(url)).output
    assert len(site.seen) == 1


async def test_size_is_capped_after_decompression_and_for_a_body_without_end(serve):
    async def endless(request):
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        await response.prepare(request)
        while True:
            await response.write(b"a" * 4096)
            await asyncio.sleep(0)

    packed = {"body": gzip.compress(b"a" * 2**23), "content_type": "text/plain"}
    site = await serve({"/endless": endless, "/packed": {**packed, "headers": {"Content-Encoding": "gzip"}}})
    for path in ("/endless", "/packed"):
        output = (await fetch(site.url + path, max_bytes=100)).output
        assert output == "a" * 100 + "\n\n[Cut off after 100 bytes.]"
    output = (await fetch(f"{site.url}/packed", max_content_tokens=5)).output
    assert output == "a" * 20 + "\n\n[Cut off after 20 characters.]"


async def test_failures_go_to_the_model(serve):
    async def silent(request):
        await asyncio.Event().wait()

    site = await serve({"/slow": silent, "/bad": {"text": "no", "headers": {"Content-Encoding": "gzip"}}})
    for path, options, message in (
        ("/slow", {"timeout": 0.05}, "did not come within 0.05 s"),
        ("/gone", {}, "HTTP 404"),
        ("/bad", {}, "could not be read"),
    ):
        (part,) = results(await fetch(site.url + path, **options))
        assert (part.outcome, message in part.content) == ("failed", True)


async def test_max_uses_holds_for_calls_made_at_once(serve):
    site = await serve({"/": PLAIN})
    capability = WebFetch(native=False, local=True, allow_private=True, max_uses=2)
    agent = Agent(scripted([call("web_fetch", url=site.url)] * 3), capabilities=[capability])
    for _ in range(2):
        assert await agent.achat("hi") == "hello | hello | This tool has had its 2 uses for this turn."


async def test_strict_asks_first(serve):
    site = await serve({"/": PLAIN})
    assert ((await fetch(site.url, Policy(strict=True))).status, site.seen) == ("suspended", [])


async def test_from_a_spec_deferred(serve):
    site = await serve({"/": PLAIN})
    options = {"native": False, "local": True, "allow_private": ["127.0.0.0/8"], "id": "web"}
    model = scripted(
        call("web_fetch", url=site.url), call("load_capability", id="web"), call("web_fetch", url=site.url)
    )
    agent = Agent.from_spec({"capabilities": [{"WebFetch": {**options, "defer_loading": True}}]}, model=model)
    assert ((await agent.run("hi")).output, len(site.seen)) == ("hello", 1)


async def test_a_provider_that_can_fetch_does():
    with ScriptedAPI(["ok"]) as api:
        model = LLM("anthropic:claude-sonnet-4-5", api_base=api.url, api_key="dummy")
        await Agent(model, capabilities=[WebFetch(local=True, blocked_domains=["example.com"])]).run("hi")
    (tool,) = api.requests[0].body["tools"]
    assert (tool["type"].startswith("web_fetch_"), tool["blocked_domains"]) == (True, ["example.com"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"native": False}, "needs local="),
        ({"allowed_domains": "example.com"}, "allowed_domains"),
        ({"allowed_domains": []}, "would allow nothing"),
        ({"local": True, "blocked_domains": ["example.com/ads"]}, "plain domains"),
        ({"local": len, "blocked_domains": ["example.com"]}, "cannot be enforced"),
        ({"max_uses": 0}, "above zero"),
        ({"timeout": -1}, "above zero"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UserError, match=message):
        WebFetch(**options)
