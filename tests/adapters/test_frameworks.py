"""The adapters, in the real LangChain, LangGraph, PydanticAI and OpenAI Agents SDK."""

import asyncio
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters import frameworks
from tests.adapters.frameworks import PAUSED, AsyncLangChain, LangChain, OpenAIAgents, PydanticAI, Shop
from turnbuckle import sessions
from turnbuckle.exceptions import TurnbuckleWarning, UserError

pytestmark = pytest.mark.slow

each_framework = pytest.mark.parametrize("framework", [LangChain, AsyncLangChain, PydanticAI, OpenAIAgents])


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@each_framework
def test_a_granted_call_runs_each_time_and_a_denied_one_does_not(framework, office, shop):
    agent = framework(office.gate(), shop)
    assert agent.run(order_id="A-17", amount=50) == "refunded 50"
    assert agent.run(order_id="A-17", amount=50) == "refunded 50"
    assert "was denied, and did not run" in agent.run(order_id="A-17", amount=9000)
    assert shop.refunds == ["A-17 50"] * 2
    assert office.statuses() == ["passed", "passed", "denied"]


@each_framework
@pytest.mark.parametrize("where", ["gate", "local_gate"])
def test_a_call_pauses_and_runs_once_when_it_is_approved_through_the_server(framework, where, office, shop):
    agent = framework(getattr(office, where)(), shop)
    assert agent.run(order_id="A-17", amount=700) == PAUSED
    assert shop.refunds == []
    assert office.answer()["targets"] == ["A-17"]
    assert agent.resume() == "refunded 700"
    assert agent.resume() == "refunded 700"  # as when a worker is given the same job twice
    assert shop.refunds == ["A-17 700"]
    assert [receipt.allowed_by for receipt in office.receipts()] == ["approval:lead"]


@each_framework
def test_a_second_resume_during_the_call_is_told_that_it_is_running(framework, office, shop):
    agent = framework(office.local_gate(), shop)
    agent.run(order_id="A-17", amount=700)
    office.answer()
    told = []
    with ThreadPoolExecutor() as other_worker:
        shop.after_refund = lambda: told.append(other_worker.submit(agent.resume).result())
        assert agent.resume() == "refunded 700"
    assert told[0].startswith("This call was already started by another run, and is still running")
    assert shop.refunds == ["A-17 700"]
    assert office.statuses() == ["passed"]


@each_framework
def test_a_second_resume_at_a_remote_gate_waits_for_the_result(framework, office, shop):
    agent = framework(office.gate(), shop)
    agent.run(order_id="A-17", amount=700)
    office.answer()
    told = []
    with ThreadPoolExecutor() as other_worker:
        shop.after_refund = lambda: told.append(other_worker.submit(agent.resume).result())
        assert agent.resume() == "refunded 700"
    assert told[0].startswith("This call was started before" if framework is OpenAIAgents else PAUSED)
    assert shop.refunds == ["A-17 700"]
    assert office.inbox() == []


@each_framework
def test_cancelling_withdraws_an_approval_that_was_never_used(framework, office, shop):
    agent = framework(office.local_gate(), shop)
    agent.run(order_id="A-17", amount=700)
    office.answer()
    assert asyncio.run(sessions.cancel(office.store, "ticket"))
    assert agent.run(order_id="A-17", amount=700) == PAUSED
    assert shop.refunds == []


@each_framework
def test_an_argument_that_the_tool_lacks_gets_one_warning(framework, office, shop):
    office.policy_file.write_text("""
        tools: {refund: {effects: [pay], target: order}}
        grants: [{effect: pay}, {effect: pay, when: {amout: {max: 5}, note: {in: [a]}}}]
        budgets: [{effect: pay, sum: amount, limit: 500}, {effect: mail.send, sum: pages, limit: 5}]
    """)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agent = framework(office.local_gate(), shop)
        assert [agent.run(order_id="A-17", amount=n) for n in (1, 2)] == ["refunded 1", "refunded 2"]
    target, grant = (str(each.message) for each in caught if each.category is TurnbuckleWarning)
    assert "no argument 'order'. Its `target` names it" in target
    assert "no argument 'amout'. A grant for 'pay' names it" in grant
    assert grant.endswith("arguments are: amount, note, order_id.")


@each_framework
def test_the_callers_own_approval_counts_for_nothing(framework, office, shop):
    agent = framework(office.gate(), shop)
    agent.run(order_id="A-17", amount=700)
    for _ in range(2):
        assert agent.resume() == PAUSED or framework is OpenAIAgents
    office.answer("denied", message="Too much.")
    assert "Too much." in agent.resume()
    assert shop.refunds == []


@each_framework
def test_an_approver_can_change_the_arguments(framework, office, shop):
    agent = framework(office.gate(), shop)
    agent.run(order_id="A-17", amount=700)
    office.change(order_id="A-17", amount=70)
    assert agent.resume() == "refunded 70"


@pytest.mark.parametrize("framework", [LangChain, PydanticAI, OpenAIAgents])
def test_a_kill_inside_the_tool_leaves_a_doubt(framework, office, shop, tmp_path):
    killed = subprocess.run([sys.executable, "-P", frameworks.__file__, framework.__name__, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    agent = framework(office.local_gate(), shop)
    assert agent.run(order_id="A-17", amount=50) == PAUSED
    assert office.answer("outcome", value="It went through.")["kind"] == "outcome_unknown"
    assert [agent.resume(), agent.resume()] == ["It went through."] * 2
    assert shop.refunds == ["A-17 50"]


def test_a_model_is_not_told_that_a_killed_call_did_not_run(office, shop, tmp_path):
    subprocess.run([sys.executable, "-P", frameworks.__file__, "LangChain", tmp_path])
    agent = LangChain(office.local_gate(), shop)
    assert agent.run(order_id="A-17", amount=50) == PAUSED
    office.answer("denied")
    assert agent.resume().startswith("This call was cut off. It may have taken effect")


@each_framework
def test_an_exception_leaves_a_doubt_even_if_the_framework_hides_it(framework, office, shop):
    shop.after_refund = lambda: 1 / 0
    try:
        said = framework(office.gate(), shop).run(order_id="A-17", amount=50)
    except ZeroDivisionError:
        assert framework is not OpenAIAgents
    else:
        assert said == "An error occurred while running the tool."
    assert framework(office.gate(), shop).run(order_id="A-17", amount=49) == PAUSED
    assert office.inbox()[0]["repeats"]["args"]["amount"] == 50


def misread_the_reply():
    from pydantic import TypeAdapter

    TypeAdapter(int).validate_python("<html>")


def fail_in_another_agent():
    from agents import ModelBehaviorError

    raise ModelBehaviorError("Invalid JSON input for tool refund_notice")


@pytest.mark.parametrize(
    ("framework", "failure"),
    [
        (LangChain, misread_the_reply),
        (AsyncLangChain, misread_the_reply),
        (OpenAIAgents, fail_in_another_agent),
    ],
)
def test_an_error_that_only_looks_like_bad_arguments_leaves_a_doubt(framework, failure, office, shop):
    shop.after_refund = failure
    agent = framework(office.gate(), shop)
    assert agent.run(order_id="A-17", amount=50) != PAUSED
    assert agent.run(order_id="A-17", amount=50) == PAUSED
    assert shop.refunds == ["A-17 50"]


def test_pydantic_ais_timeout_leaves_a_doubt_but_a_tools_own_retry_does_not(office, shop):
    from pydantic_ai import ModelRetry

    async def refund(order_id: str, amount: int) -> str:
        if amount == 1:
            raise ModelRetry("Too little.")
        await asyncio.Event().wait()

    shop.refund = refund
    agent = PydanticAI(office.gate(), shop, tool_timeout=0.01)
    assert agent.run(order_id="A-17", amount=1) == "Too little."
    assert "Timed out" in agent.run(order_id="A-17", amount=50)
    assert agent.run(order_id="A-17", amount=50) == PAUSED


@each_framework
def test_arguments_that_the_tool_refuses_leave_no_doubt(framework, office, shop):
    agent = framework(office.gate(), shop)
    assert agent.run(order_id="A-17", amount=1.5) != PAUSED
    assert agent.run(order_id="A-17", amount=2) == "refunded 2"


@each_framework
def test_a_dead_gate_refuses(framework, office, shop):
    office.stop()
    with pytest.raises(Exception, match="is not available"):
        framework(office.gate(), shop).run(order_id="A-17", amount=50)
    assert shop.refunds == []


def test_a_node_that_langgraph_runs_again_does_not_repeat_its_effect(office, shop):
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    from turnbuckle.adapters.langchain import GateMiddleware

    node = ToolNode([shop.refund], wrap_tool_call=GateMiddleware(office.gate()).wrap_tool_call)
    graph = (
        StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile(InMemorySaver())
    )
    calls = [{"name": "refund", "args": {"order_id": f"A-{n}", "amount": n}, "id": str(n)} for n in (50, 700)]
    config = {"configurable": {"thread_id": "ticket"}}

    [paused] = graph.invoke({"messages": [AIMessage("", tool_calls=calls)]}, config)["__interrupt__"]
    assert shop.refunds == ["A-50 50"]
    assert paused.value["question"]["id"] == office.answer()["id"]
    messages = graph.invoke(Command(resume=True), config)["messages"]

    assert [each.text for each in messages[1:]] == ["refunded 50", "refunded 700"]
    assert shop.refunds == ["A-50 50", "A-700 700"]


def test_parallel_calls_each_need_their_own_approval(office, shop):
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    from turnbuckle.adapters.langchain import GateMiddleware

    node = ToolNode([shop.refund], wrap_tool_call=GateMiddleware(office.local_gate()).wrap_tool_call)
    graph = (
        StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile(InMemorySaver())
    )
    twins = [{"name": "refund", "args": {"order_id": "A-17", "amount": 700}, "id": id} for id in "12"]
    config = {"configurable": {"thread_id": "ticket"}}

    state = graph.invoke({"messages": [AIMessage("", tool_calls=twins)]}, config)
    for approved in (1, 2):
        office.answer()
        state = graph.invoke(Command(resume={each.id: True for each in state["__interrupt__"]}), config)
        assert shop.refunds == ["A-17 700"] * approved
    assert "__interrupt__" not in state


def test_rules_see_the_fields_of_a_lone_model_parameter(office, shop):
    from pydantic import BaseModel

    class Refund(BaseModel):
        order_id: str
        amount: int

    def refund(request: Refund) -> str:
        return f"refunded {request.amount}"

    shop.refund = refund
    assert PydanticAI(office.gate(), shop).run(order_id="A-17", amount=50) == "refunded 50"
    assert office.receipts()[0].targets == ("A-17",)


def test_a_tool_that_runs_at_openai_is_refused(office):
    from agents import WebSearchTool

    from turnbuckle.adapters.openai_agents import gate_tools

    with pytest.raises(UserError, match="only function tools"):
        gate_tools(office.gate(), [WebSearchTool()], session="ticket")
