"""`ImageGeneration` and `XSearch`, on the agent's own model and on a fallback."""

import base64
import json
from datetime import date

import pytest

from tests.capabilities.native.support import without_network
from tests.handoffs.support import results
from turnbuckle import Agent
from turnbuckle.capabilities import ImageGeneration, XSearch
from turnbuckle.exceptions import UserError
from turnbuckle.llm.llm import LLM
from turnbuckle.policy import Policy
from turnbuckle.testing import Call, Raw, Reply, ScriptedAPI

PNG = b"\x89PNG\r\n\x1a\n"
GPT, GROK, CLAUDE = "openai-responses:gpt-5", "xai:grok-4", "anthropic:claude-sonnet-4-5"


@pytest.fixture
def api():
    with ScriptedAPI([]) as api:
        yield api


@pytest.fixture
def llm(api):
    return lambda name: LLM(name, api_base=api.url, api_key="dummy")


def drawn():
    item = {"type": "image_generation_call", "id": "ig_1", "status": "completed"}
    body = {"id": "r", "status": "completed", "output": [{**item, "result": base64.b64encode(PNG).decode()}]}
    return Raw([json.dumps(body).encode()], content_type="application/json")


async def test_an_image_alone_is_an_answer(api, llm):
    api.add(drawn())
    spec = {"capabilities": [{"ImageGeneration": {"quality": "low", "image_model": "gpt-image-1"}}]}
    result = await Agent.from_spec(spec, model=llm(GPT)).run("a cat")
    assert api.requests[0].body["tools"] == [
        {"type": "image_generation", "model": "gpt-image-1", "quality": "low"}
    ]
    assert (result.output, [image.data for image in result.response.images]) == ("", [PNG])
    assert [(r.tool_name, r.status) for r in result.receipts] == [("image_generation", "passed")]


async def test_a_model_that_cannot_draw_borrows_one_that_can(api, llm):
    api.add(Call("generate_image", {"prompt": "a cat"}), drawn(), "Here it is.")
    result = await Agent(llm(CLAUDE), capabilities=[ImageGeneration(fallback_model=llm(GPT))]).run("private")
    assert (api.requests[1].model, api.requests[1].user_texts) == ("gpt-5", ["a cat"])
    assert [file.data for file in results(result)[0].files] == [PNG]
    assert (result.usage.requests, result.receipts[0].effects) == (3, ("network.access",))


async def test_a_borrowed_model_is_bound_by_its_providers_matrix(api, llm):
    api.add(Call("generate_image", {"prompt": "a cat"}))
    drawing, policy = ImageGeneration(fallback_model=llm(GPT)), without_network(llm(GPT).runner_id)
    with pytest.raises(UserError, match="does not support network.access"):
        await Agent(llm(CLAUDE), capabilities=[drawing], policy=policy).run("hi")
    assert len(api.requests) == 1


async def test_no_image_is_a_failed_call(api, llm):
    api.add(Call("generate_image", {"prompt": "a cat"}), "I would rather not.", "Sorry.")
    result = await Agent(llm(CLAUDE), capabilities=[ImageGeneration(fallback_model=llm(GPT))]).run("hi")
    assert results(result)[0].content == "No image was made. I would rather not."


async def test_x_search_on_xai(api, llm):
    api.add("ok")
    spec = {"capabilities": [{"XSearch": {"allowed_x_handles": ["tides"], "from_date": date(2030, 1, 31)}}]}
    await Agent.from_spec(spec, model=llm(GROK)).run("hi")
    assert api.requests[0].body["tools"] == [
        {"type": "x_search", "allowed_x_handles": ["tides"], "from_date": "2030-01-31"}
    ]


async def test_x_search_through_a_named_fallback_keeps_its_limits(api, llm, monkeypatch):
    monkeypatch.setenv("XAI_BASE_URL", api.url)
    monkeypatch.setenv("XAI_API_KEY", "dummy")
    api.add(Call("x_search", {"query": "tides"}), "x" * 30_000, "ok")
    search = XSearch(fallback_model=GROK, excluded_x_handles=["spam"])
    agent = Agent(llm(CLAUDE), capabilities=[search], policy=Policy(strict=True))
    (question,) = (await agent.run("hi", session_id="s")).pending
    result = await agent.resume("s", {question.id: True})
    assert api.requests[1].body["tools"] == [{"type": "x_search", "excluded_x_handles": ["spam"]}]
    assert results(result)[0].content.endswith("[Cut off after 20000 characters.]")


async def test_a_search_that_is_withheld_does_not_pass_for_one_with_no_results(api, llm):
    api.add(Call("x_search", {"query": "tides"}), Reply(finish="content_filter"), "ok")
    result = await Agent(llm(CLAUDE), capabilities=[XSearch(fallback_model=llm(GROK))]).run("hi")
    assert (results(result)[0].outcome, results(result)[0].content) == (
        "failed",
        "The provider withheld the results.",
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: XSearch(fallback_model=CLAUDE), "no provider-side x_search"),
        (lambda: XSearch(allowed_x_handles=["a"], excluded_x_handles=["b"]), "not both"),
        (lambda: XSearch(from_date="yesterday"), "a date such as"),
        (lambda: XSearch(local=len, allowed_x_handles=["a"]), "cannot be enforced"),
        (lambda: ImageGeneration(quality="best"), "quality"),
        (lambda: ImageGeneration(local=len, fallback_model=GPT), "not both"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(UserError, match=message):
        make()
