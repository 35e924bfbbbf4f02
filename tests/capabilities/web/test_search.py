"""`WebSearch` against loopback stand-ins for its services."""

import json
import sys
from urllib.parse import parse_qs

import pytest

from tests.handoffs.support import call, results, scripted
from turnbuckle import Agent, tool
from turnbuckle.capabilities import WebSearch
from turnbuckle.exceptions import MissingExtraError, UserError
from turnbuckle.llm.llm import LLM
from turnbuckle.policy import Policy
from turnbuckle.testing import ScriptedAPI

KEY = "s3cret-search-key"


def answering(*hits):
    return {"/search": {"text": json.dumps({"results": hits, "other": 1})}}


async def search(service, policy=None, **options):
    capability = WebSearch(native=False, local=service, **options)
    model = scripted(call(f"{service}_search", query="tides"))
    return await Agent(model, capabilities=[capability], policy=policy).run("hi")


async def test_tavily(serve, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", f"{KEY}\n")
    site = await serve(
        answering({"title": "T", "url": "https://a.example/", "content": "x" * 5000, "score": 1})
    )
    result = await search("tavily", api_base=site.url, blocked_domains=["b.example"])
    ((request, body),) = site.seen
    assert (request.method, request.headers["Authorization"]) == ("POST", f"Bearer {KEY}")
    assert json.loads(body) == {"query": "tides", "max_results": 5, "exclude_domains": ["b.example"]}
    assert results(result)[0].content == [{"title": "T", "url": "https://a.example/", "snippet": "x" * 1000}]
    assert (result.receipts[0].effects, result.receipts[0].targets) == (("network.access",), (site.url,))


async def test_exa(serve):
    site = await serve(
        answering({"id": "1", "title": None, "url": "https://a.example/", "highlights": ["a", "b"]})
    )
    result = await search("exa", api_base=site.url, api_key=KEY, allowed_domains=["a.example"], max_results=2)
    ((request, body),) = site.seen
    assert request.headers["x-api-key"] == KEY
    assert json.loads(body) == {
        "query": "tides",
        "numResults": 2,
        "includeDomains": ["a.example"],
        "contents": {"highlights": {"maxCharacters": 1000}},
    }
    assert results(result)[0].content == [{"title": "", "url": "https://a.example/", "snippet": "a b"}]


@pytest.mark.slow
async def test_duckduckgo_through_ddgs(serve, monkeypatch):
    from ddgs.engines import ENGINES

    hit = '<div class="result__body"><h2>Tides</h2><a href="https://a.example/">The moon pulls.</a></div>'
    routes = {"/html/": {"text": f"<html><body>{hit}</body></html>", "content_type": "text/html"}}
    site, engine = await serve(routes), ENGINES["text"]["duckduckgo"]
    monkeypatch.setitem(ENGINES, "text", {"duckduckgo": engine})
    monkeypatch.setattr(engine, "search_url", f"{site.url}/html/")
    (part,) = results(await search("duckduckgo", allowed_domains=["a.example"]))
    assert part.content == [{"title": "Tides", "url": "https://a.example/", "snippet": "The moon pulls."}]
    assert parse_qs(site.seen[0][1].decode())["q"] == ["tides site:a.example"]
    routes["/html/"] = {"status": 202}
    assert "limiting the rate" in (await search("duckduckgo")).output


async def test_lists_and_the_count_hold_whatever_the_service_returns(serve):
    hosts = ["a.example.org", "nota.example", "ads.a.example", "www.a.example", "a.example", "x.a.example"]
    site = await serve(answering(*({"url": f"https://{host}/"} for host in hosts)))
    lists = {"allowed_domains": ["a.example"], "blocked_domains": ["ads.a.example"]}
    result = await search("tavily", api_base=site.url, api_key=KEY, max_results=2, **lists)
    assert [hit["url"] for hit in results(result)[0].content] == [
        "https://www.a.example/",
        "https://a.example/",
    ]


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ({"status": 429, "text": KEY}, "Tavily answered HTTP 429."),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "Tavily answered HTTP 307."),
        ({"text": "<html>"}, "Tavily's answer could not be read."),
        ({"text": '{"results": []}'}, "There are no results."),
    ],
)
async def test_failures_go_to_the_model(serve, route, message):
    site = await serve({"/search": route})
    assert (await search("tavily", api_base=site.url, api_key=KEY)).output == message
    assert len(site.seen) == 1


async def test_a_missing_or_refused_key_is_the_callers_to_fix(serve):
    site = await serve({"/search": {"status": 401, "text": KEY}})
    for key in (None, KEY):
        with pytest.raises(UserError, match="EXA_API_KEY") as raised:
            await search("exa", api_base=site.url, api_key=key)
        assert KEY not in str(raised.value)


async def test_a_denial_beats_the_grant_that_it_brings(serve):
    site = await serve(answering())
    result = await search("exa", Policy(deny=["network.access"]), api_base=site.url, api_key=KEY)
    assert (result.receipts[0].status, site.seen) == ("denied", [])


async def test_your_own_function_is_granted_the_network_and_nothing_more():
    def find() -> str:
        return "found"

    async def run(local):
        return await Agent(scripted(call("find")), capabilities=[WebSearch(native=False, local=local)]).run(
            "hi"
        )

    (receipt,) = (await run(find)).receipts
    assert (receipt.effects, receipt.allowed_by) == (("network.access",), "capability")
    assert (await run(tool(find, effects=["shell.execute"]))).status == "suspended"


async def test_one_spec_is_native_or_local_by_the_model():
    spec = {"capabilities": [{"WebSearch": {"local": "duckduckgo", "search_context_size": "low"}}]}
    with ScriptedAPI(["ok", "ok"]) as api:
        for name in ("openai-responses:gpt-5", "ollama:llama3"):
            await Agent.from_spec(spec, model=LLM(name, api_base=api.url, api_key="dummy")).run("hi")
    assert api.requests[0].body["tools"] == [{"type": "web_search", "search_context_size": "low"}]
    assert api.requests[1].tool_names == ["duckduckgo_search"]


def test_bad_arguments(monkeypatch):
    with pytest.raises(UserError, match="Did you mean 'tavily'"):
        WebSearch(local="tavilly")
    with pytest.raises(UserError, match="search_context_size"):
        WebSearch(search_context_size="huge")
    monkeypatch.setitem(sys.modules, "ddgs", None)
    with pytest.raises(MissingExtraError, match=r"turnbuckle\[web\]"):
        WebSearch(local=True)
