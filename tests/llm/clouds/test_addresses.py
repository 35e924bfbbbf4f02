"""Where a cloud's or a vendor's model is asked, and what each needs in a request."""

import json
import re

import pytest

from tests.llm.clouds.fake_cloud import chunk, frame
from tests.llm.support import STOCK, ask, results, said, stream
from turnbuckle import exceptions as errors
from turnbuckle.llm import LLM
from turnbuckle.llm._providers import is_azure
from turnbuckle.messages import ToolCallPart
from turnbuckle.native_tools import CodeExecutionTool, WebSearchTool
from turnbuckle.testing import Call, Reply
from turnbuckle.usage import request_cost

CLAUDE = "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0"


@pytest.mark.parametrize(
    ("ref", "address"),
    [
        ("groq:llama-3.3-70b-versatile", "https://api.groq.com/openai/v1"),
        ("mistral:mistral-small-latest", "https://api.mistral.ai/v1"),
        ("deepseek:deepseek-chat", "https://api.deepseek.com"),
        ("together:meta-llama/Llama-3.3-70B-Instruct-Turbo", "https://api.together.xyz/v1"),
        ("fireworks:accounts/fireworks/models/gpt-oss-120b", "https://api.fireworks.ai/inference/v1"),
        ("cerebras:gpt-oss-120b", "https://api.cerebras.ai/v1"),
        ("moonshot:kimi-k2.5", "https://api.moonshot.ai/v1"),
    ],
)
async def test_each_vendors_address_key_and_price(api, monkeypatch, ref, address):
    vendor, _, name = ref.partition(":")
    monkeypatch.delenv(f"{vendor.upper()}_BASE_URL")
    assert LLM(ref).api_base == address
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", api.url)
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", "canary-key")
    response = await ask(ref)
    (request,) = api.requests
    assert request.path == re.sub("https://[^/]+", "", address) + "/chat/completions"
    assert (request.model, request.headers["authorization"]) == (name, "Bearer canary-key")
    assert request_cost(response.provider_name, response.model_name, response.usage) > 0


async def test_what_mistral_and_deepseek_need(api):
    call = said(ToolCallPart("stock", {"sku": "a"}, "call_from_elsewhere"))
    history = ("Hi", call, results(call))
    with pytest.warns(errors.UnsupportedSettingWarning, match="top_k"):
        await stream(
            "mistral:zai-glm-5-2", *history, function_tools=(STOCK,), settings={"seed": 1, "top_k": 2}
        )
    await ask("deepseek:deepseek-reasoner", *history, function_tools=(STOCK,))
    await ask(LLM("deepseek:a", dialect={"echo_reasoning": "never"}), *history, function_tools=(STOCK,))
    mistral, deepseek, overridden = api.requests
    assert set(mistral.body) == {"model", "messages", "tools", "stream", "random_seed"}
    assert re.fullmatch("[A-Za-z0-9]{9}", mistral.tool_result_ids[0])
    assert deepseek.body["messages"][1]["reasoning_content"] == ""
    assert "reasoning_content" not in overridden.body["messages"][1]


@pytest.mark.parametrize(
    "name", ["mistral:7b", "deepseek/deepseek-chat", "bedrock/claude", "vertex:gemini-2.5-pro"]
)
async def test_another_server_is_sent_the_whole_name_and_no_key(api, name):
    await ask(LLM(name, api_base=f"{api.url}/v1"))
    assert (api.requests[0].model, api.requests[0].path) == (name, "/v1/chat/completions")
    assert "authorization" not in api.requests[0].headers


@pytest.mark.parametrize(
    ("ref", "address", "provider"),
    [
        ("moonshot:kimi-k2.5", "https://api.moonshot.cn/v1", "moonshot"),
        ("groq/compound", "https://api.groq.com/openai/v1", "unknown"),
        ("groq:a", "https://api.groq.com.gateway.invalid/v1", "unknown"),
        (CLAUDE, "https://vpce-1.bedrock-runtime.eu-west-1.vpce.amazonaws.com", "bedrock"),
        ("vertex:gemini-2.5-pro", "https://us-east5-aiplatform.googleapis.com", "vertex"),
    ],
)
def test_a_prefix_holds_at_its_providers_own_hosts(ref, address, provider):
    assert LLM(ref, api_base=address).provider == provider


def test_which_hosts_are_azures():
    own = [
        "shop.openai.azure.com",
        "shop.services.ai.azure.com/anthropic",
        "Shop.cognitiveservices.azure.us:443/",
    ]
    others = [
        "shop.eastus.cloudapp.azure.com",
        "shop.azure-api.net",
        "shop.openai.azure.com.gateway.invalid",
        "shop.openai.azure.com@gateway.invalid",
        "gateway.invalid/shop.openai.azure.com",
    ]
    assert [host for host in own + others if is_azure(f"https://{host}")] == own
    assert not is_azure("http://shop.openai.azure.com")


def test_bedrocks_region_and_endpoint(monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    arn = "bedrock-anthropic:arn:aws:bedrock:ap-south-1:123456789012:application-inference-profile/a"
    assert LLM(arn).api_base == "https://bedrock-runtime.ap-south-1.amazonaws.com"
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "https://private.invalid/")
    assert LLM(CLAUDE).api_base == "https://private.invalid"
    assert LLM("bedrock:qwen.qwen3-32b").api_base == "https://bedrock-mantle.eu-west-1.api.aws"


@pytest.mark.slow
async def test_bedrocks_region_comes_last_from_the_profile(cloud, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(errors.UserError, match="needs a region: set AWS_REGION"):
        await ask(CLAUDE)
    (tmp_path / "config").write_text("[default]\nregion = ca-central-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    await ask(CLAUDE)
    assert cloud.received[0].caller == "ASIAFAKE ca-central-1/bedrock/aws4_request"


@pytest.mark.slow
async def test_vertexs_project_and_location(cloud, monkeypatch):
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    with pytest.raises(errors.UserError, match="needs a project: set GOOGLE_CLOUD_PROJECT"):
        await ask(LLM("vertex:gemini-2.5-pro", api_key="mine"))
    await ask("vertex:gemini-2.5-pro")
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", f"{cloud.url}/v1/projects/other/locations/eu")
    await ask("vertex:claude-haiku-4-5")
    assert [request.path for request in cloud.received] == [
        "/v1beta1/projects/shop/locations/global/publishers/google/models/gemini-2.5-pro:generateContent",
        "/v1/projects/other/locations/eu/publishers/anthropic/models/claude-haiku-4-5:rawPredict",
    ]


def test_mistakes_on_vertex_are_named(monkeypatch):
    with pytest.raises(errors.UserError, match="Name Gemini or Claude"):
        LLM("vertex:meta/llama-4")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "US East")
    with pytest.raises(errors.UserError, match="'US East' is not a location"):
        LLM("vertex:gemini-2.5-pro")


def test_a_cloud_offers_only_the_provider_side_tools_that_it_has():
    models = [CLAUDE, "vertex:claude-haiku-4-5", "vertex:gemini-2.5-pro"]
    tools = [WebSearchTool(), CodeExecutionTool()]
    offered = [[LLM(model).supports_native_tool(tool) for tool in tools] for model in models]
    assert offered == [[False, False], [True, False], [True, True]]


def exception(kind, message):
    return frame(
        {":message-type": "exception", ":exception-type": kind}, json.dumps({"message": message}).encode()
    )


START = chunk(b'{"type": "message_start", "message": {"id": "a", "usage": {"input_tokens": 1}}}')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "error", "message"),
    [
        (START + exception("throttlingException", "Slow down"), errors.ModelRateLimitError, "Slow down"),
        (
            exception("validationException", "Input is too long"),
            errors.ModelContextWindowExceededError,
            "long",
        ),
        (START + START[:-9], errors.ModelConnectionError, None),
        (START[:-1] + b"?", errors.ModelInvalidResponseError, "not in Bedrock's format"),
        (
            b"<html>Sign in to this network.</html>",
            errors.ModelInvalidResponseError,
            "not in Bedrock's format",
        ),
    ],
    ids=["throttled", "too long", "cut short", "corrupt", "a web page"],
)
async def test_faults_in_bedrocks_stream(cloud, sent, error, message):
    cloud.stream = sent
    with pytest.raises(error, match=message):
        await stream(LLM(CLAUDE, api_key="mine"), settings={"max_retries": 0})


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "models",
    [
        (CLAUDE, "bedrock:openai.gpt-5.5"),
        (CLAUDE, "bedrock:openai.gpt-oss-120b"),
        ("vertex:claude-haiku-4-5", "vertex:gemini-3-flash-preview"),
        ("azure:claude-haiku-4-5", "azure-responses:gpt-5.5"),
    ],
)
async def test_signed_reasoning_is_not_sent_to_another_makers_model_on_the_same_cloud(
    api, cloud, models, order
):
    first, second = (LLM(model, api_key="mine") for model in models[::order])
    api.add(Reply(reasoning="Hm.", signature="c2lnbmVk", calls=[Call("stock", {"sku": "a"})]), "ok")
    response = await ask(first, function_tools=(STOCK,))
    await ask(second, "Hi", response, results(response), function_tools=(STOCK,))
    assert b"c2lnbmVk" not in cloud.received[1].data
