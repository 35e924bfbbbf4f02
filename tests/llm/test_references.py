"""From a model's name to its provider, format, address and key."""

import pytest

from tests.llm.support import ask
from turnbuckle import Agent
from turnbuckle.exceptions import ModelAuthenticationError, UserError
from turnbuckle.llm import LLM
from turnbuckle.runtime import default_context_builder
from turnbuckle.testing import Error
from turnbuckle.usage import RunUsage

CHAT = "/v1/chat/completions"


def planned(ref=None):
    return default_context_builder.build_context(Agent(ref), "Hello.").model_ref


@pytest.mark.parametrize(
    ("ref", "provider", "name", "path", "priced"),
    [
        ("gpt-4o-mini", "openai", "gpt-4o-mini", CHAT, True),
        ("openai/o3", "openai", "o3", CHAT, True),
        ("openai-chat:gpt-4o", "openai", "gpt-4o", CHAT, True),
        ("openai-responses:gpt-4o", "openai", "gpt-4o", "/v1/responses", True),
        ("azure:gpt-4o", "azure", "gpt-4o", f"/openai{CHAT}", True),
        ("azure-responses:gpt-4o", "azure", "gpt-4o", "/openai/v1/responses", True),
        ("claude-haiku-4-5", "anthropic", "claude-haiku-4-5", "/v1/messages", True),
        ("gemini-2.5-pro", "google", "gemini-2.5-pro", "/v1beta/models/gemini-2.5-pro:generateContent", True),
        ("xai:grok-4.3", "xai", "grok-4.3", "/v1/responses", True),
        ("openrouter:anthropic/claude-haiku-4.5", "openrouter", "anthropic/claude-haiku-4.5", CHAT, True),
        ("ollama/qwen3:8b", "ollama", "qwen3:8b", CHAT, False),
        ("lmstudio:qwen/qwen3", "lmstudio", "qwen/qwen3", CHAT, False),
        ("vllm:openai/gpt-oss-20b", "vllm", "openai/gpt-oss-20b", CHAT, False),
    ],
)
async def test_every_prefix(api, ref, provider, name, path, priced):
    response = await ask(ref)
    usage = RunUsage()
    usage.add(response.usage, response.provider_name, response.model_name)
    assert planned(ref).provider == response.provider_name == provider
    assert api.requests[0].model == name
    assert api.requests[0].path == path
    assert bool(usage.cost) is priced


def test_references_that_are_not_an_api():
    providers = {"test": "test", "local": "local", "local:a/b": "local", "llama3": "unknown"}
    assert {ref: planned(ref).provider for ref in providers} == providers


@pytest.mark.parametrize(
    ("address", "runner"),
    [
        (None, "provider_openai_responses"),
        ("https://eu.api.openai.com/v1/", "provider_openai_responses"),
        ("https://api.openai.com.gateway.invalid/v1", "provider_openai_chat"),
    ],
)
def test_openai_means_responses_only_at_its_own_address(address, runner):
    assert LLM("gpt-4o", api_base=address).runner_id == LLM("openai:o3", api_base=address).runner_id == runner


@pytest.mark.parametrize(
    ("ref", "options", "message"),
    [
        ("antropic:claude", {}, "Did you mean 'anthropic'"),
        ("llama3", {}, "api_base="),
        ("openai:", {}, "names no model"),
        (None, {}, "named by a string"),
        ("vllm:a", {"dialect": {"think_tag": "off"}}, "Did you mean 'think_tags'"),
        ("vllm:a", {"dialect": {"think_tags": True}}, "is one of"),
        ("vllm:a", {"settings": {"max_token": 5}}, "Did you mean 'max_tokens'"),
        ("claude-x", {"dialect": {"think_tags": "off"}}, "Chat Completions only"),
    ],
)
def test_mistakes_are_named(ref, options, message):
    with pytest.raises(UserError, match=message):
        LLM(ref, **options)


@pytest.mark.parametrize(
    ("ref", "suffix", "path"),
    [
        ("ollama:a", "", CHAT),
        ("vllm:a", "/v1/", CHAT),
        ("a", CHAT, CHAT),
        ("anthropic:a", "/gateway/v1", "/gateway/v1/messages"),
        ("google:models/a", "/v1beta", "/v1beta/models/a:generateContent"),
        (
            "azure:a",
            "/openai/deployments/a?api-version=1",
            "/openai/deployments/a/chat/completions?api-version=1",
        ),
    ],
)
async def test_addresses_as_people_write_them(api, ref, suffix, path):
    await ask(LLM(ref, api_base=api.url + suffix))
    assert api.requests[0].path == path


@pytest.mark.parametrize(
    "address", ["ftp://127.0.0.1", "http://", "http://me:secret@127.0.0.1", "http://[::1"]
)
async def test_a_bad_address_is_refused_without_being_shown(address):
    with pytest.raises(UserError, match="api_base must be like") as caught:
        await ask(LLM("a", api_base=address))
    assert "secret" not in str(caught.value)


async def test_a_missing_key_is_reported_at_the_request(api, monkeypatch):
    hosted = LLM("claude-haiku-4-5", api_key="")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    api.add(Error(401))
    with pytest.raises(ModelAuthenticationError, match="No key was sent: set ANTHROPIC_API_KEY"):
        await ask(hosted)
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    monkeypatch.setattr("turnbuckle.llm._service.post", None)
    with pytest.raises(UserError, match="needs a key: set ANTHROPIC_API_KEY"):
        await ask("claude-haiku-4-5")


async def test_each_llm_keeps_the_key_that_it_was_made_with(api, monkeypatch):
    before = LLM("azure:a")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", " rotated\n")
    for llm in (before, LLM("azure:a")):
        await ask(llm)
    assert [request.headers["api-key"] for request in api.requests] == ["scripted-dummy-key", "rotated"]


async def test_an_unknown_server_gets_no_key_from_the_environment(api):
    await ask(LLM("llama3", api_base=api.url))
    assert "authorization" not in api.requests[0].headers


def test_the_default_model(monkeypatch):
    assert planned().model_id == "local"
    monkeypatch.setattr("turnbuckle.llm._refs.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"(?s)TURNBUCKLE_MODEL.*OPENAI_API_KEY.*turnbuckle\[local\]"):
        Agent().run_sync("Hello.")
    for variable, provider in [("GEMINI_API_KEY", "google"), ("OPENAI_API_KEY", "openai")]:
        monkeypatch.setenv(variable, "dummy")
        assert planned().provider == provider
    monkeypatch.setenv("TURNBUCKLE_MODEL", "ollama:a")
    assert planned().model_id == "ollama:a"


def test_the_context_window_is_declared_listed_or_unknown():
    assert LLM("claude-haiku-4-5", context_window=9).context_window == 9
    assert LLM("claude-haiku-4-5").context_window == 200_000
    assert LLM("vllm:a").context_window is None
