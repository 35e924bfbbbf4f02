"""`SubAgents`, in Python and in a spec."""

import asyncio

import pytest

from tests.handoffs.support import call, scripted
from turnbuckle import Agent, Handoff, tool
from turnbuckle.capabilities import SubAgents
from turnbuckle.exceptions import UserError
from turnbuckle.messages import ModelResponse, TextPart
from turnbuckle.models.function import FunctionModel


def delegate(agent, task):
    return call("delegate_task", agent=agent, task=task)


async def test_tasks_run_at_once_up_to_the_limit_and_see_only_their_task():
    pair, running, peak = asyncio.Barrier(2), set(), []

    async def work(messages, info):
        (task,) = (part.content for message in messages for part in message.parts)
        running.add(task)
        await pair.wait()
        peak.append(len(running))
        running.remove(task)
        return task.upper()

    team = SubAgents([Agent(FunctionModel(work), name="worker")], max_concurrent=2)
    result = await Agent(scripted([delegate("worker", task) for task in "abcd"]), capabilities=[team]).run(
        "hi"
    )
    assert (result.output, max(peak), result.usage.requests) == ("A | B | C | D", 2, 6)


async def test_the_questions_of_several_tasks_wait_together():
    @tool(effects=["mail.send"])
    def send() -> str:
        return "sent"

    team = SubAgents([Agent(scripted(call("send")), name="mailer", tools=[send])])
    boss = Agent(scripted([delegate("mailer", "a"), delegate("mailer", "b")]), capabilities=[team])
    one, two = (await boss.run("hi", session_id="s")).pending
    assert one.path == two.path == ("mailer",)
    done = await boss.resume("s", {one.id: False, two.id: True})
    assert done.output == "The tool call was denied. | sent"


async def test_an_unknown_name_goes_back_to_the_model():
    team = SubAgents([Agent("test", name="worker")])
    assert "worker" in (await Agent(scripted(delegate("nobody", "a")), capabilities=[team]).run("hi")).output


async def test_it_can_be_deferred_and_takes_handoff_options():
    done = []
    member = Handoff(Agent(scripted("ok"), name="worker"), on_complete=lambda _, output: done.append(output))
    team = SubAgents([member], id="team", defer_loading=True)
    model = scripted(delegate("worker", "a"), call("load_capability", id="team"), delegate("worker", "a"))
    await Agent(model, capabilities=[team]).run("hi")
    assert done == ["ok"]


@pytest.mark.parametrize("names", [[], [None], ["a", "a"]])
def test_members_need_their_own_names(names):
    with pytest.raises(UserError):
        SubAgents([Agent("test", name=name) for name in names])


async def test_from_a_spec_a_member_without_a_model_uses_its_callers(tmp_path):
    (tmp_path / "tools.py").write_text("def count() -> int:\n    return 7\n")
    (tmp_path / "critic.yaml").write_text("instructions: Find faults.\n")
    (tmp_path / "lead.yaml").write_text(
        "model: test\n"
        "capabilities:\n"
        "  - SubAgents:\n"
        "      agents:\n"
        "        - {name: counter, tools: ['tools.py:count']}\n"
        "        - critic.yaml\n"
    )
    lead = Agent.from_file(tmp_path / "lead.yaml")
    result = await lead.run("hi")
    assert [(r.agent, r.tool_name) for r in result.receipts] == [
        ("counter", "count"),
        (None, "delegate_task"),
    ]
    assert "- critic: Find faults." in lead._compiled().schemas[0].description


@pytest.mark.filterwarnings("ignore:.*cut off")
@pytest.mark.parametrize("asking", [delegate("writer", "go"), call("transfer_to_writer", task="go")])
async def test_the_caller_is_told_that_a_delegates_answer_was_cut_off(asking):
    half = ModelResponse([TextPart("The first ha")], finish_reason="length")
    writer = Agent(FunctionModel(lambda messages, info: half), name="writer")
    result = await Agent(scripted(asking), handoffs=[writer], capabilities=[SubAgents([writer])]).run("hi")
    assert result.output.startswith("The first ha\n")
    assert "cut off" in result.output
    assert not result.truncated
