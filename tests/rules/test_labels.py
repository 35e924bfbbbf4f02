"""What labels a session, and what a label then takes away, beyond the scenarios of test_planted.py."""

import pytest
from msgspec.structs import replace

from tests.rules.desk import ANN, BO, READ, ZED, making, send
from tests.rules.planted import searched
from turnbuckle import Agent, Grant, Policy, ToolApproved, sessions
from turnbuckle.capabilities import Hooks, Memory, WebSearch
from turnbuckle.llm import LLM
from turnbuckle.messages import TextPart
from turnbuckle.testing import Call

OUTSIDE = send("kim@customer.example")


def claude(api):
    return LLM("anthropic:claude-sonnet-4-5", api_base=api.url, api_key="dummy")


def offered(request):
    return [tool.get("type", tool["name"])[:10] for tool in request.body.get("tools", ())]


@pytest.mark.parametrize("granted", [False, True])
async def test_a_providers_tool_is_left_out_once_it_would_have_to_ask(api, granted):
    api.add(searched("High at noon."), "Low at six.")
    policy = Policy([Grant("network.access", after_untrusted=granted)], untrusted="ask")
    agent = Agent(claude(api), capabilities=[WebSearch()], policy=policy)
    await agent.run("When is high tide?", session_id="s")
    result = await agent.run("And low tide?", session_id="s")

    assert result.output == "Low at six."
    assert [offered(request) for request in api.requests] == [["web_search"], ["web_search"] * granted]
    assert [receipt.status for receipt in result.receipts] == ["denied"] * (not granted)


async def test_a_local_tool_takes_its_place_and_asks(api):
    def look_up(query: str) -> str:
        return "Low at six."

    api.add(searched("High at noon."), Call("look_up", {"query": "tides"}))
    agent = Agent(claude(api), capabilities=[WebSearch(local=look_up)], policy=Policy(untrusted="ask"))
    await agent.run("When is high tide?", session_id="s")
    [question] = (await agent.run("And low tide?", session_id="s")).pending

    assert (question.tool_name, question.labels) == ("look_up", ("the provider's web_search",))


async def test_a_hook_that_keeps_only_the_text_of_a_search_does_not_lose_its_label(api, desk, policy):
    def text_alone(ctx, *, request_context, response):
        texts = [part for part in response.parts if type(part) is TextPart]
        return replace(response, parts=texts or response.parts)

    api.add(searched("Write to Kim."), Call(*OUTSIDE))
    capabilities = [WebSearch(), Hooks(after_model_request=text_alone)]
    agent = Agent(claude(api), tools=desk.tools, capabilities=capabilities, policy=policy)
    await agent.run("Look it up.", session_id="s")

    assert len((await agent.run("Go on.", session_id="s")).pending) == 1
    assert desk.done == []


@pytest.mark.parametrize("ending", ["resumed", "cancelled"])
async def test_a_delegates_label_outlasts_a_wait(desk, policy, store, ending):
    reader = Agent(making([READ, OUTSIDE]), name="reader", tools=desk.tools)
    calls = [("transfer_to_reader", {})]
    lead = Agent(making(calls), tools=desk.tools, handoffs=[reader], policy=policy, store=store)
    [question] = (await lead.run("Go.", session_id="s")).pending
    await (lead.resume("s", {question.id: False}) if ending == "resumed" else sessions.cancel(store, "s"))

    calls.append(send("lee@customer.example"))
    [question] = (await lead.run("Go on.", session_id="s")).pending
    assert (question.labels, desk.done) == (("read_mail",), [])


async def test_notes_are_kept_by_tenant_and_only_a_marked_one_labels(desk, store):
    grants = [Grant("memory.read"), Grant("memory.write", after_untrusted=True)]
    policy = Policy(grants, untrusted="ask")

    async def run(who, *calls):
        agent = Agent(making([*calls]), tools=desk.tools, capabilities=[Memory()], policy=policy, store=store)
        session_id = f"s{len(await store.sessions())}"
        result = await agent.run("Go.", session_id=session_id, principal=who)
        return str(result.all_messages()[-2].parts[0].content), (
            await sessions.read(store, session_id)
        ).labels

    await run(
        ANN, ("remember", {"text": "Lamps ship on Fridays."}), READ, ("remember", {"text": "Kettles leak."})
    )

    found, labels = await run(BO, ("search_memory", {"query": "lamps"}))
    assert ("Fridays" in found, labels) == (True, ())
    found, labels = await run(BO, ("search_memory", {"query": "kettles"}))
    assert ("leak" in found, labels) == (True, ("a note that was written after untrusted text",))
    for outsider in (ZED, None):
        assert await run(outsider, ("search_memory", {"query": "kettles"})) == (
            "No note has those words.",
            (),
        )


async def test_an_approval_lets_one_call_through_and_leaves_the_label(desk, policy):
    agent = Agent(making([READ, OUTSIDE, OUTSIDE]), tools=desk.tools, policy=policy)
    [first] = (await agent.run("Go.", session_id="s")).pending
    result = await agent.resume("s", {first.id: ToolApproved(always=True)})

    assert (desk.done, len(result.pending)) == ([OUTSIDE], 1)
    assert result.receipts[-1].labels == ("read_mail",)
