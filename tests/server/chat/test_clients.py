"""Whole conversations, held by `@ag-ui/client` and by versions 6 and 7 of `ai`."""

import asyncio
import base64
from types import SimpleNamespace
from typing import Annotated

import pytest
from fastapi import FastAPI, Header, Request

from tests.server.chat.desk import BY_A_LEAD, REFUND, REFUND_SHOWN
from tests.server.support import APPROVE, listening
from turnbuckle import RunContext, ToolApproved, sessions, tool
from turnbuckle.capabilities import Guardrails, SubAgents
from turnbuckle.policy import Grant, Policy, Principal
from turnbuckle.server import chat_response
from turnbuckle.testing import Call, Drop, Error, Reply

pytestmark = pytest.mark.slow

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(32)).decode()


async def approve_as_lead(server):
    [waiting] = (await server.get("pending", by="bo"))["sessions"]
    await server.answer(waiting["calls"][0], APPROVE, waiting["session_id"], by="bo", wait=False)


async def test_a_streamed_conversation_with_an_approval_and_a_reconnect(
    api, desk, serve_people, browse, tmp_path
):
    first = Reply("One moment.", reasoning="It is damaged.", calls=[REFUND])
    api.add(first, Reply(desk.halting("It is ", "refunded.")), "You are welcome.")
    server = await serve_people(desk.agent(store=tmp_path / "desk.db"))
    page = await browse(server, "al")

    asked = ["user: Refund A-17", "reasoning: It is damaged.", "assistant: One moment.", REFUND_SHOWN]
    assert await page.finish("send", "Refund A-17") == [*asked, "offer"]
    assert desk.paid == []

    await page.do("answer", True)
    halfway = [*asked, "result: refunded", "assistant: It is "]
    assert (await page.do("until", "assistant: It is "))[: len(halfway)] == halfway
    await page.do("cut")
    if page.client == "ag-ui":  # Its client insists on the answer again, until a run has finished.
        await page.do("answer", True)
    else:
        await page.do("reconnect")
    await server_streams(server, 1)
    desk.go_on.set()
    whole = [*asked, "result: refunded", "assistant: It is refunded."]
    assert await page.settled() == whole
    assert await page.finish("reconnect") == whole

    whole += ["user: Thanks", "assistant: You are welcome."]
    assert await page.finish("send", "Thanks") == whole
    assert (await browse(server, "al", reload=True)).opened == whole
    assert (desk.paid, len(api.requests)) == (["A-17"], 3)


async def server_streams(server, count):
    """Lets the streams that were cut go, and waits until this many new ones are being followed."""
    channels = server.app._service.channels._used
    await asyncio.sleep(0)
    while sum(len(channel.listeners) for channel in channels.values()) < count:
        await asyncio.sleep(0.005)


async def test_a_customer_asks_for_news_while_a_lead_decides(api, desk, serve_people, browse, tmp_path):
    api.add(REFUND, "A lead is looking at it.", "It is refunded.")
    server = await serve_people(desk.agent(policy=BY_A_LEAD, store=tmp_path / "desk.db"))
    page = await browse(server, "al")  # He may approve calls, but not this one.

    waiting = ["user: Refund A-17", REFUND_SHOWN, "waiting for staff"]
    assert await page.finish("send", "Refund A-17") == waiting
    await page.do("reconnect")
    await server_streams(server, 1)
    await page.do("stop")
    news = ["user: Any news?", "assistant: A lead is looking at it."]
    assert await page.finish("send", "Any news?") == waiting + news
    assert (desk.paid, api.requests[1].tool_names) == ([], [])
    reloaded = await browse(server, "al", reload=True)
    assert sorted(reloaded.opened) == sorted(waiting + news)
    await reloaded.do("stop")

    await page.do("reconnect")
    await server_streams(server, 1)
    await approve_as_lead(server)
    whole = ["user: Refund A-17", REFUND_SHOWN, "result: refunded", *news, "assistant: It is refunded."]
    assert await page.settled() == whole
    assert await reloaded.finish("reconnect") == whole
    assert (await browse(server, "al", reload=True)).opened == whole
    assert desk.paid == ["A-17"]
    assert "Any news?" in api.requests[2].user_texts


async def test_a_denial_reaches_the_model_with_its_reason(api, desk, serve_people, browse):
    api.add(REFUND, "I will not.")
    page = await browse(await serve_people(desk.agent()), "al")
    await page.finish("send", "Refund A-17")
    assert (await page.finish("answer", False, "Wrong order"))[-2:] == ["no result", "assistant: I will not."]
    assert (desk.paid, api.requests[1].tool_results) == ([], ["Wrong order"])


async def test_an_approver_says_something_before_answering(api, desk, serve_people, browse):
    api.add(REFUND, "It is for 5.", "Done.")
    page = await browse(await serve_people(desk.agent()), "al")
    await page.finish("send", "Refund A-17")
    talked = (await page.finish("send", "How much?"))[2:]
    if page.client == "ag-ui":  # Its client has to cancel the interrupt to send a message.
        assert talked == ["no result", "user: How much?", "assistant: It is for 5."]
        assert (desk.paid, len(api.requests)) == ([], 2)
    else:
        assert talked == ["offer", "user: How much?", "assistant: It is for 5."]
        assert (await page.finish("answerOne", True))[2:4] == ["result: refunded", "assistant: Done."]
        assert desk.paid == ["A-17"]


@pytest.mark.parametrize("lead_is_first", [True, False])
async def test_one_call_is_the_customers_to_approve_and_one_a_leads(
    api, desk, serve_people, browse, lead_is_first
):
    @tool(effects="mail.send")
    def mail() -> str:
        return "sent"

    api.add(Reply(calls=[REFUND, Call("mail")]), "Done.")
    (agent := desk.agent(policy=BY_A_LEAD)).tools.append(mail)
    page = await browse(server := await serve_people(agent), "al")
    assert {"offer", "waiting for staff"} < set(await page.finish("send", "Refund and mail"))
    if lead_is_first:
        await approve_as_lead(server)
    view = await page.finish("answerOne", True)
    if not lead_is_first:
        assert view[-1] == "waiting for staff"
        await approve_as_lead(server)
        view = await page.finish("reconnect")
    assert view[2:] == ["result: refunded", "call: mail {}", "result: sent", "assistant: Done."]


async def test_an_answer_that_lost_to_a_leads_does_not_hold_up_the_thread(api, desk, serve_people, browse):
    api.add(REFUND, "Done.", Call("refund", {"order_id": "B-2"}), "That too.")
    page = await browse(server := await serve_people(desk.agent()), "al")
    await page.finish("send", "Refund A-17")
    [waiting] = (await server.get("pending", by="bo"))["sessions"]
    await server.answer(waiting["calls"][0], APPROVE, waiting["session_id"], by="bo")
    await page.finish("answer", False, error="bo approved refund first")
    assert (await page.finish("send", "And B-2"))[-1] == "offer"
    assert (await page.finish("answer", True))[-1] == "assistant: That too."
    assert (await page.finish("regenerate"))[-1] == "assistant: That too."
    assert desk.paid == ["A-17", "B-2"]


async def test_an_answer_after_the_turn_was_cancelled_shows_that(api, desk, serve_people, browse):
    api.add(REFUND, "Hello.")
    page = await browse(server := await serve_people(desk.agent()), "al")
    await page.finish("send", "Refund A-17")
    async with server.request("DELETE", "/v1/chat/ag-ui/desk/t/stream", "al") as response:
        assert response.status == 204
    assert await page.finish("answer", True) == ["user: Refund A-17", REFUND_SHOWN, "no result"]
    assert ((await page.finish("send", "Hi"))[-1], desk.paid) == ("assistant: Hello.", [])


async def test_a_delegates_call_is_offered_with_its_own_arguments(api, desk, serve_people, browse):
    def model(request):
        if "refund" in request.tool_names:
            return "Refunded." if request.tool_results else REFUND
        return (
            "Done."
            if request.tool_results
            else Call(request.tool_names[0], {"agent": "payer", "task": "Pay"})
        )

    api.add(*[model] * 4)
    agent = desk.agent(capabilities=[SubAgents([desk.agent(name="payer")])])
    agent.tools = []
    page = await browse(await serve_people(agent), "al")
    assert (await page.finish("send", "Refund A-17"))[-2:] == [REFUND_SHOWN, "offer"]
    assert (await page.finish("answer", True))[-2:] == ["result: Approved.", "assistant: Done."]
    assert desk.paid == ["A-17"]


async def test_a_message_sent_during_a_turn_gets_the_rest_of_it(api, desk, serve_people, browse):
    api.add(Call("look_up"), "Both are in Leeds.")
    agent = desk.agent()
    server = await serve_people(agent)
    page = await browse(server, "ann")
    await page.do("send", "Where is A-17?")
    await page.do("until", "call: look_up")
    await page.do("stop")
    await page.do("send", "And B-2?")
    [session] = await agent.store.sessions()
    while not await agent.store.queued(session.id):
        await asyncio.sleep(0.005)
    desk.found.set()
    assert (await page.settled())[-2:] == ["user: And B-2?", "assistant: Both are in Leeds."]
    assert await page.finish("reconnect") == [
        *("user: Where is A-17?", "call: look_up {}", "result: in Leeds"),
        *("user: And B-2?", "assistant: Both are in Leeds."),
    ]


async def test_regenerating_after_an_error_or_an_answer_repeats_no_effect(api, desk, serve_people, browse):
    api.add(REFUND, Error(403, "out of credit"), "It is refunded.")
    page = await browse(await serve_people(desk.agent(policy=Policy([Grant("payments.refund")]))), "ann")
    await page.finish("send", "Refund A-17", error="out of credit")
    whole = ["user: Refund A-17", REFUND_SHOWN, "result: refunded", "assistant: It is refunded."]
    assert [await page.finish("regenerate") for _ in range(2)] == [whole, whole]
    assert (desk.paid, len(api.requests)) == (["A-17"], 3)


async def test_a_response_that_broke_off_is_taken_back(api, desk, serve_people, browse):
    api.add(Reply(desk.halting("It is ", "in Yo"), then=Drop()), "In Leeds.")
    page = await browse(await serve_people(desk.agent()), "ann")
    await page.do("send", "Where?")
    await page.do("until", "It is ")
    desk.go_on.set()
    kept = ["assistant: It is in Yo"] if page.client == "ai6" else []  # It has no way to drop a part.
    assert await page.settled() == ["user: Where?", *kept, "assistant: In Leeds."]
    assert await page.finish("reconnect") == ["user: Where?", "assistant: In Leeds."]


async def test_an_attachment_goes_in_and_a_typed_output_comes_out(api, desk, serve_people, browse):
    api.add(Call("final_result", {"response": 3}))
    server = await serve_people(desk.agent(output_type=int))
    page = await browse(server, "ann")
    whole = ["file: image/png", "user: How many dents?", "output: 3"]
    assert await page.finish("send", "How many dents?", [{"data": PNG, "type": "image/png"}]) == whole
    assert PNG in str(api.requests[0].body)
    assert (await browse(server, "ann", reload=True)).opened == whole


async def test_what_guardrails_hide_stays_hidden_after_a_reconnect(api, desk, serve_people, browse):
    desk.found.set()
    api.add(
        Reply("Ask lead@shop.example.", calls=[Call("look_up")]), "Or boss@shop.example.", "The margin is 40."
    )
    rules = Guardrails(mask="email", block_input="secret", block_output="margin")
    server = await serve_people(desk.agent(capabilities=[rules]))
    page = await browse(server, "ann")
    views = [await page.finish("send", "Who?"), await page.finish("reconnect")]
    assert views[1][-1].startswith("assistant: Or ")
    views.append(await page.finish("send", "Profit?", error="The output was blocked"))
    views.append((await browse(server, "ann", reload=True)).opened)
    views.append(await page.finish("send", "A secret", error="The input was blocked"))
    assert not any(word in str(views) for word in ("shop.example", "is 40"))


async def test_an_applications_own_route_with_an_approval_from_another_process(api, desk, browse, tmp_path):
    agent, app = desk.agent(policy=BY_A_LEAD, store=tmp_path / "desk.db"), FastAPI()

    @agent.instructions
    def greeting(ctx: RunContext) -> str:
        return f"The customer is {ctx.deps}."

    @app.post("/{protocol}")
    @app.get("/{protocol}/{thread_id}/stream")
    async def chat(request: Request, protocol: str, x_user: Annotated[str, Header()]):
        return await chat_response(
            request, agent, protocol=protocol, principal=Principal(x_user), deps=x_user
        )

    api.add(REFUND, "Not yet.", "It is refunded.")
    async with listening(app) as server:
        page = await browse(SimpleNamespace(url=server.url), "ann", path="/{}")
        assert (await page.finish("send", "Refund A-17"))[-1] == "waiting for staff"
        assert (await page.finish("send", "Any news?"))[-1] == "assistant: Not yet."
        [session] = await agent.store.sessions()
        [call] = await sessions.pending(agent.store, session.id)
        await page.do("reconnect")
        await sessions.answer(
            agent.store, session.id, {call.id: ToolApproved(principal=Principal("bo", roles=["lead"]))}
        )
        assert (await page.settled())[-1] == "assistant: It is refunded."
    assert ["The customer is ann." in request.instructions for request in api.requests] == [True] * 3
    assert desk.paid == ["A-17"]
