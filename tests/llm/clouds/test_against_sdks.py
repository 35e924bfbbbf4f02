"""The same conversation, sent by Turnbuckle and by each vendor's SDK, must arrive the same.

Requests go to loopback. The default addresses are compared without sending anything.
"""

import pytest

from tests.llm.support import STOCK, ask, results, said
from turnbuckle.llm import LLM
from turnbuckle.messages import ToolCallPart

pytestmark = pytest.mark.slow  # the SDKs take seconds to import

RUNTIME_CLAUDE = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
PROFILE_ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2"
SCHEMA = STOCK.parameters_json_schema
MEANINGFUL = ("anthropic-", "x-amz-security", "x-goog-user", "x-goog-api-key", "content-type")
both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


async def send_ours(model, streams, **options):
    call = said(ToolCallPart("stock", '{"sku":"é"}', "call_1"))
    response = await ask(
        LLM(model, **options),
        "Hi",
        call,
        results(call),
        settings={"max_tokens": 99, "cache": False},
        emit=(lambda event: None) if streams else None,
        instructions="Be brief.",
        function_tools=(STOCK,),
    )
    assert response.text == "This is a scripted answer."


def send_messages(client, model, streams, **options):
    use = {"type": "tool_use", "id": "call_1", "name": "stock", "input": {"sku": "é"}}
    reply = client.messages.create(
        model=model,
        max_tokens=99,
        system=[{"type": "text", "text": "Be brief."}],
        tools=[{"name": "stock", "description": "Count.", "input_schema": SCHEMA}],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "7"}]},
        ],
        **options,
        **({"stream": True} if streams else {}),
    )
    assert list(reply)[-1].type == "message_stop" if streams else reply.content  # it reads the fake's frames


def send_chat(client, model, streams, limit):
    call = {"id": "call_1", "type": "function", "function": {"name": "stock", "arguments": '{"sku":"é"}'}}
    function = {"name": "stock", "description": "Count.", "parameters": SCHEMA}
    reply = client.chat.completions.create(
        model=model,
        tools=[{"type": "function", "function": function}],
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "7"},
        ],
        **{limit: 99},
        **({"stream": True, "stream_options": {"include_usage": True}} if streams else {}),
    )
    assert list(reply)


def send_responses(client, model, streams):
    tool = {"type": "function", "strict": False, "name": "stock", "description": "Count."}
    reply = client.responses.create(
        model=model,
        store=False,
        include=["reasoning.encrypted_content"],
        instructions="Be brief.",
        max_output_tokens=99,
        tools=[tool | {"parameters": SCHEMA}],
        input=[
            {"role": "user", "content": "Hi"},
            {"type": "function_call", "call_id": "call_1", "name": "stock", "arguments": '{"sku":"é"}'},
            {"type": "function_call_output", "call_id": "call_1", "output": "7"},
        ],
        **({"stream": True} if streams else {}),
    )
    assert list(reply)


def assert_same(cloud, caller):
    ours, theirs = cloud.received
    # Google's JSON takes either spelling of a field, and its SDK passes this one on as it was given.
    theirs = theirs._replace(data=theirs.data.replace(b"parameters_json_schema", b"parametersJsonSchema"))
    # The version must be where the SDK puts it, but it names the older format that we write.
    body, headers = theirs.body, theirs.headers
    if "anthropic_version" in body:
        body["anthropic_version"] = "bedrock-2023-05-31" if "/invoke" in theirs.path else "vertex-2023-10-16"
    if "anthropic-version" in headers:
        headers["anthropic-version"] = "2023-06-01"
    assert ours.path == theirs.path
    assert ours.caller == theirs.caller == caller
    assert ours.body == body
    assert meaningful(ours.headers) == meaningful(headers)


def meaningful(headers):
    return {name: value for name, value in headers.items() if name.startswith(MEANINGFUL)}


@pytest.fixture(params=["signed", "bearer"])
def aws_caller(request, cloud, monkeypatch):
    """Puts a credential where both clients look, and gives the caller that Bedrock must see."""
    if request.param == "bearer":
        monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "canary-key")
        return lambda service: "Bearer canary-key"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAFAKE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "canary-secret-of-AKIAFAKE")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "canary/session+token=")
    return lambda service: f"AKIAFAKE eu-west-1/{service}/aws4_request"


@both_ways
@pytest.mark.parametrize(
    ("prefix", "model"), [("bedrock", RUNTIME_CLAUDE), ("bedrock-anthropic", PROFILE_ARN)]
)
async def test_claude_on_bedrocks_runtime(cloud, aws_caller, prefix, model, streams):
    from anthropic import AnthropicBedrock

    betas = {"anthropic-beta": "one,two"}
    await send_ours(f"{prefix}:{model}", streams, headers=betas)
    send_messages(AnthropicBedrock(base_url=cloud.url), model, streams, extra_headers=betas)
    assert_same(cloud, aws_caller("bedrock"))


@both_ways
async def test_claude_on_bedrocks_mantle(cloud, aws_caller, streams):
    from anthropic import AnthropicBedrockMantle

    await send_ours("bedrock:anthropic.claude-haiku-4-5", streams)
    client = AnthropicBedrockMantle(base_url=f"{cloud.url}/anthropic")
    send_messages(client, "anthropic.claude-haiku-4-5", streams)
    assert_same(cloud, aws_caller("bedrock-mantle"))


@both_ways
@pytest.mark.parametrize(
    ("model", "endpoint", "path"),
    [
        ("openai.gpt-5.5", "mantle", "/openai/v1"),
        ("openai.gpt-oss-120b", "mantle", "/v1"),
        ("openai.gpt-oss-120b-1:0", "runtime", "/openai/v1"),
    ],
)
async def test_other_models_on_bedrock(cloud, aws_caller, model, endpoint, path, streams):
    from openai import OpenAI
    from openai.providers import bedrock

    await send_ours(f"bedrock:{model}", streams)
    client = OpenAI(provider=bedrock(endpoint=endpoint, base_url=cloud.url + path))
    if "oss" in model:
        send_chat(client, model, streams, "max_tokens")
    else:
        send_responses(client, model, streams)
    assert_same(cloud, aws_caller("bedrock" if endpoint == "runtime" else "bedrock-mantle"))


@both_ways
async def test_claude_on_vertex(cloud, monkeypatch, streams):
    from anthropic import AnthropicVertex

    monkeypatch.setenv("CLOUD_ML_REGION", "us-east5")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "claude-shop")
    await send_ours("vertex:claude-haiku-4-5@20251001", streams)
    client = AnthropicVertex(base_url=f"{cloud.url}/v1", access_token="canary-token-1")
    send_messages(client, "claude-haiku-4-5@20251001", streams)
    assert_same(cloud, "Bearer canary-token-1")


def gemini_client(location, **options):
    from google import genai
    from google.oauth2.credentials import Credentials

    credentials = Credentials("canary-token-1", quota_project_id="billing")
    return genai.Client(vertexai=True, project="shop", location=location, credentials=credentials, **options)


@both_ways
@pytest.mark.parametrize("model", ["gemini-2.5-pro", "endpoints/123"])
async def test_gemini_on_vertex(cloud, monkeypatch, model, streams):
    import base64

    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "europe-west4")
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "billing")
    await send_ours(f"vertex:{model}", streams)
    client = gemini_client("europe-west4", http_options={"base_url": cloud.url})
    unsigned = base64.urlsafe_b64decode("skip_thought_signature_validator")
    call = {"function_call": {"name": "stock", "args": {"sku": "é"}}, "thought_signature": unsigned}
    function = {"name": "stock", "description": "Count.", "parameters_json_schema": SCHEMA}
    send = client.models.generate_content_stream if streams else client.models.generate_content
    reply = send(
        model=f"projects/shop/locations/europe-west4/{model}" if "/" in model else model,
        contents=[
            {"role": "user", "parts": [{"text": "Hi"}]},
            {"role": "model", "parts": [call]},
            {
                "role": "user",
                "parts": [{"function_response": {"name": "stock", "response": {"output": "7"}}}],
            },
        ],
        config={
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "max_output_tokens": 99,
            "tools": [{"function_declarations": [function]}],
        },
    )
    assert list(reply)
    assert_same(cloud, "Bearer canary-token-1")


@both_ways
@pytest.mark.parametrize("prefix", ["azure", "azure-responses"])
async def test_openai_on_azure_with_entra_id(cloud, prefix, streams):
    from openai import OpenAI

    await send_ours(f"{prefix}:gpt-5-mini", streams)
    client = OpenAI(base_url=f"{cloud.url}/openai/v1", api_key=lambda: "canary-token-1")
    if prefix == "azure":
        send_chat(client, "gpt-5-mini", streams, "max_completion_tokens")
    else:
        send_responses(client, "gpt-5-mini", streams)
    assert_same(cloud, "Bearer canary-token-1")
    assert cloud.logins[0]["scope"] == "https://ai.azure.com/.default"


@pytest.mark.parametrize("key", [None, "canary-key"])
async def test_a_deployments_own_path_on_azure(cloud, key):
    from openai import AzureOpenAI

    address = f"{cloud.url}/openai/deployments/shop?api-version=2024-10-21"
    await send_ours("azure:shop", False, api_base=address, api_key=key)
    credential = {"api_key": key} if key else {"azure_ad_token_provider": lambda: "canary-token-1"}
    client = AzureOpenAI(azure_endpoint=cloud.url, api_version="2024-10-21", **credential)
    send_chat(client, "shop", False, "max_completion_tokens")
    assert_same(cloud, key or "Bearer canary-token-1")
    scopes = [login["scope"] for login in cloud.logins]
    assert scopes == ([] if key else ["https://cognitiveservices.azure.com/.default"])


@both_ways
@pytest.mark.parametrize("key", [None, "canary-key"])
async def test_claude_on_azure(cloud, monkeypatch, key, streams):
    from anthropic import AnthropicFoundry

    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{cloud.url}/openai/v1/")
    await send_ours("azure:claude-haiku-4-5", streams, api_key=key)
    credential = {"api_key": key} if key else {"azure_ad_token_provider": lambda: "canary-token-1"}
    send_messages(
        AnthropicFoundry(base_url=f"{cloud.url}/anthropic/", **credential), "claude-haiku-4-5", streams
    )
    assert_same(cloud, key or "Bearer canary-token-1")


@pytest.mark.parametrize("region", ["us-east-1", "us-gov-west-1", "eusc-de-east-1"])
def test_bedrocks_default_addresses(monkeypatch, region):
    from anthropic import AnthropicBedrockMantle
    from openai import OpenAI
    from openai.providers import bedrock

    monkeypatch.setenv("AWS_REGION", region)
    mantle = AnthropicBedrockMantle(api_key="unused").base_url
    assert f"{LLM('bedrock:anthropic.claude-haiku-4-5').api_base}/anthropic/" == mantle
    for endpoint, model in [("mantle", "openai.gpt-5.5"), ("runtime", RUNTIME_CLAUDE)]:
        theirs = OpenAI(provider=bedrock(endpoint=endpoint, api_key="unused")).base_url
        assert f"{LLM(f'bedrock:{model}').api_base}/openai/v1/" == theirs


@pytest.mark.parametrize("location", ["global", "us", "eu", "asia-southeast1"])
def test_vertexs_default_addresses(monkeypatch, location):
    from anthropic import AnthropicVertex

    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
    theirs = AnthropicVertex(region=location, access_token="unused").base_url
    assert f"{LLM('vertex:claude-haiku-4-5').api_base}/v1/" == theirs
    theirs = gemini_client(location)._api_client.get_read_only_http_options()["base_url"]
    assert f"{LLM('vertex:gemini-2.5-pro').api_base}/" == theirs
