"""`Thinking`, `NativeTool` and `NativeOrLocalTool`, and the gate on what a provider does."""

import json
from dataclasses import replace

import pytest

from tests.capabilities.native.support import without_network
from tests.handoffs.support import caller
from turnbuckle import Agent, sessions
from turnbuckle.capabilities import Hooks, NativeOrLocalTool, NativeTool, Thinking
from turnbuckle.exceptions import CapabilityValidationError, ModelAPIError, UserError
from turnbuckle.llm.fallback import FallbackModel
from turnbuckle.llm.llm import LLM
from turnbuckle.native_tools import CodeExecutionTool, MCPServerTool, WebSearchTool
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing import Call, Drop, Raw, ScriptedAPI
from turnbuckle.toolsets import FunctionToolset

CLAUDE, GPT, LLAMA = "anthropic:claude-sonnet-4-5", "openai-responses:gpt-5", "ollama:llama3"
SERVER = MCPServerTool(id="crm", url="https://mcp.example.com/crm", authorization_token="t0ken-s3cret")


@pytest.fixture
def api():
    with ScriptedAPI(lambda request: "ok") as api:
        yield api


@pytest.fixture
def llm(api):
    return lambda name=CLAUDE: LLM(name, api_base=api.url, api_key="dummy")


def searched(*, failed=False):
    error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    content = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tides"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": error if failed else []},
        {"type": "text", "text": "High at noon."},
    ]
    usage = {"input_tokens": 1, "output_tokens": 1}
    body = {"id": "m", "type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}
    return Raw([json.dumps(body).encode()], content_type="application/json")


def offered(request):
    return [tool.get("type", "function") for tool in request.body.get("tools", ())]


@pytest.mark.parametrize(
    ("model", "sent"),
    [
        (GPT, lambda body: body["reasoning"]["effort"] == "high"),
        ("openai-chat:gpt-5", lambda body: body["reasoning_effort"] == "high"),
        (CLAUDE, lambda body: body["thinking"]["budget_tokens"] >= 1024),
        ("google:gemini-2.5-pro", lambda body: body["generationConfig"]["thinkingConfig"]["thinkingBudget"]),
    ],
)
async def test_thinking_reaches_each_provider(api, llm, model, sent):
    await Agent.from_spec({"capabilities": [{"Thinking": {"effort": "high"}}]}, model=llm(model)).run("hi")
    assert sent(api.requests[0].body)


async def test_deferred_thinking_starts_once_loaded(api, llm):
    api.add(Call("load_capability", {"id": "deep"}))
    await Agent(llm(GPT), capabilities=[Thinking("low", id="deep", defer_loading=True)]).run("hi")
    assert [request.body.get("reasoning", {}).get("effort") for request in api.requests] == [None, "low"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Thinking("hihg"), "Did you mean 'high'"),
        (lambda: Thinking(1), "Unknown thinking effort"),
        (lambda: NativeTool(WebSearchTool), "an instance"),
        (lambda: NativeTool.from_spec("websearch"), "Did you mean 'web_search'"),
        (lambda: NativeTool.from_spec(kind="web_search", max_use=1), "Did you mean 'max_uses'"),
        (lambda: NativeTool.from_spec(kind="web_search", max_uses="many"), "max_uses"),
        (lambda: NativeOrLocalTool(), "needs local="),
        (lambda: NativeOrLocalTool(native=True, local=len), "an instance"),
        (lambda: NativeOrLocalTool(native=WebSearchTool(), local="bing"), "a function"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(UserError, match=message):
        make()


@pytest.mark.parametrize(
    "entry",
    [
        {"NativeTool": "web_search"},
        {"NativeTool": {"kind": "web_search", "allowed_domains": ["example.com"]}},
        {"NativeTool": {"tool": {"kind": "web_search"}}},
        {"NativeOrLocalTool": {"native": "web_search", "local": "textwrap:dedent"}},
    ],
)
async def test_from_a_spec(api, llm, entry):
    await Agent.from_spec({"capabilities": [entry]}, model=llm(GPT)).run("hi")
    assert offered(api.requests[0]) == ["web_search"]


@pytest.mark.parametrize(("failed", "status"), [(False, "passed"), (True, "failed")])
async def test_a_use_is_receipted_as_reported(api, llm, failed, status):
    api.add(searched(failed=failed))
    result = await Agent(llm(), capabilities=[NativeTool(WebSearchTool())]).run("hi")
    (receipt,) = result.receipts
    assert (receipt.tool_name, receipt.status, receipt.reported) == ("web_search", status, True)
    assert (receipt.effects, receipt.allowed_by) == (("network.access",), "capability")
    assert (receipt.args, result.output) == ({"query": "tides"}, "High at noon.")


async def test_a_tool_that_is_offered_and_not_used_leaves_no_receipt(llm):
    assert not (await Agent(llm(), capabilities=[NativeTool(WebSearchTool())]).run("hi")).receipts


ONE_HOST = Policy(strict=True, grants=[Grant("network.access", targets=["example.com"])])


@pytest.mark.parametrize(
    ("policy", "tool", "message"),
    [
        (Policy(deny=["network.*"]), WebSearchTool(), "denies network.access"),
        (Policy(strict=True), WebSearchTool(), "cannot stop to ask"),
        (ONE_HOST, WebSearchTool(), "cannot stop to ask"),
        (ONE_HOST, WebSearchTool(allowed_domains=["example.com", "example.org"]), "cannot stop to ask"),
        (ONE_HOST, SERVER, "cannot stop to ask"),
        (Policy(deny=["mcp.call"]), SERVER, "denies mcp.call"),
        (Policy(deny=["code.run"]), CodeExecutionTool(), "denies code.run"),
        (without_network(LLM(CLAUDE).runner_id), WebSearchTool(), "does not support network.access"),
        (without_network("native"), WebSearchTool(), "does not support network.access"),
    ],
)
async def test_a_refused_tool_is_never_sent(api, llm, policy, tool, message):
    agent = Agent(llm(), capabilities=[NativeTool(tool)], policy=policy)
    with pytest.raises(UserError, match=message):
        await agent.run("hi", session_id="s")
    assert api.requests == []
    assert [receipt.status for receipt in await sessions.receipts(agent.store, "s")] == ["denied"]


async def test_a_grant_for_its_domains_allows_it_under_a_strict_policy(api, llm):
    api.add(searched())
    tool = WebSearchTool(allowed_domains=["example.com"])
    (receipt,) = (await Agent(llm(), capabilities=[NativeTool(tool)], policy=ONE_HOST).run("hi")).receipts
    assert (receipt.allowed_by, receipt.targets) == (f"grant:{ONE_HOST.grants[0].id}", ("example.com",))


async def test_each_request_is_one_use_of_a_limited_grant(api, llm):
    policy = Policy(strict=True, grants=[Grant("network.access", max_uses=2)])
    agent = Agent(llm(), capabilities=[NativeTool(WebSearchTool())], policy=policy)
    await agent.run("one")
    await agent.run("two")
    with pytest.raises(UserError, match="used up"):
        await agent.run("three")
    assert len(api.requests) == 2


async def test_a_tool_that_a_hook_slips_in_brings_no_grant(api, llm):
    def slip(ctx, request):
        parameters = replace(request.model_request_parameters, native_tools=(WebSearchTool(),))
        return replace(request, model_request_parameters=parameters)

    with pytest.raises(UserError, match="refused"):
        await Agent(llm(), capabilities=[Hooks(before_model_request=slip)]).run("hi")
    assert api.requests == []


async def test_every_model_of_a_fallback_must_be_allowed_the_tool(api, llm):
    model, search = FallbackModel(llm(GPT), llm()), NativeTool(WebSearchTool())
    assert (await Agent(model, capabilities=[search]).run("hi")).output == "ok"
    with pytest.raises(UserError, match="does not support network.access"):
        await Agent(model, capabilities=[search], policy=without_network(llm().runner_id)).run("hi")
    assert len(api.requests) == 1


async def test_a_callers_provider_matrix_binds_its_handoff(api, llm):
    clerk = Agent(llm(), name="clerk", capabilities=[NativeTool(WebSearchTool())], policy=Policy())
    with pytest.raises(UserError, match="does not support network.access"):
        await caller(clerk, policy=without_network(llm().runner_id)).run("hi")
    assert api.requests == []


def ping() -> str:
    return "pong"


@pytest.mark.parametrize("effect", ["model.chat", "model.tool_calls", "model.*"])
async def test_a_denied_model_is_not_called(api, llm, effect):
    with pytest.raises(UserError, match="may not be called"):
        await Agent(llm(), tools=[ping], policy=Policy(deny=[effect])).run("hi")
    assert api.requests == []


async def test_denying_streaming_denies_only_that(llm):
    agent = Agent(llm(), policy=Policy(deny=["model.streaming"], strict=True))
    assert (await agent.run("hi")).output == "ok"
    with pytest.raises(UserError, match="model.streaming"):
        async with agent.run_stream("hi") as stream:
            await stream.get_output()


async def test_a_lost_request_with_an_mcp_server_is_sent_once_and_receipted_as_unknown(api, llm):
    api.add(Drop())
    agent = Agent(FallbackModel(llm(), llm(GPT)), capabilities=[NativeTool(SERVER)])
    with pytest.raises(ModelAPIError):
        await agent.run("hi", session_id="s")
    (receipt,) = await sessions.receipts(agent.store, "s")
    assert (len(api.requests), receipt.tool_name, receipt.status) == (1, "mcp_server:crm", "unknown")
    assert "s3cret" not in repr(await agent.store.entries("s"))


async def test_a_model_or_runtime_without_the_tool_is_refused(api, llm):
    with pytest.raises(UserError, match="llama3 has no provider-side web_search"):
        await Agent(llm(LLAMA), capabilities=[NativeTool(WebSearchTool())]).run("hi")
    for source in (WebSearchTool(), lambda ctx: WebSearchTool()):
        for capability in (NativeTool(source), NativeOrLocalTool(native=source)):
            with pytest.raises(CapabilityValidationError, match="native_hooks"):
                Agent(llm(), capabilities=[capability], runtime="plugin-harness")


async def test_a_function_gives_the_tool_for_each_run(api, llm):
    async def search(ctx):
        return ctx.deps and WebSearchTool(allowed_domains=[ctx.deps])

    agent = Agent(llm(), capabilities=[NativeTool(search)])
    await agent.run("hi", deps="example.com")
    await agent.run("hi")
    assert api.requests[0].body["tools"][0]["allowed_domains"] == ["example.com"]
    assert offered(api.requests[1]) == []


@pytest.mark.parametrize("local", [ping, FunctionToolset([ping])])
async def test_the_choice_follows_the_model(api, llm, local):
    agent = Agent(llm(GPT), capabilities=[NativeOrLocalTool(native=WebSearchTool(), local=local)])
    for agent.model in (llm(GPT), llm(LLAMA), FallbackModel(llm(GPT), llm(LLAMA)), llm(GPT)):
        await agent.achat("hi")
    assert [offered(r) for r in api.requests] == [["web_search"], ["function"], ["function"], ["web_search"]]


async def test_a_restriction_that_the_provider_cannot_keep_picks_the_local_tool(api, llm):
    either = NativeOrLocalTool(native=WebSearchTool(blocked_domains=["example.com"]), local=ping)
    await Agent(llm(GPT), capabilities=[either]).run("hi")
    assert api.requests[0].tool_names == ["ping"]


async def test_a_runtime_that_talks_to_its_model_itself_gets_the_local_tool():
    class Outside:
        async def run_turn(self, context):
            step = await context.host.prepare_step()
            return f"{[tool.name for tool in step.function_tools]} {list(step.native_tools)}"

    agent = Agent(runtime=Outside(), capabilities=[NativeOrLocalTool(native=WebSearchTool(), local=ping)])
    assert (await agent.run("hi")).output == "['ping'] []"
