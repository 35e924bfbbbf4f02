"""Notes that outlive a session, and the gate around them."""

import asyncio
import json

import pytest

from turnbuckle import Agent, CapabilityValidationError, Grant, Policy, ToolApproved, UserError
from turnbuckle.capabilities import Memory
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.store import open_store

WRITES = Policy(grants=[Grant("memory.write")])


async def obey(messages, info):
    """Makes the call that the prompt spells out, and answers with its result."""
    part = messages[-1].parts[0]
    if part.part_kind != "user-prompt":
        return part.model_response_str()
    name, _, value = part.content.partition(" ")
    key = {"remember": "text", "search_memory": "query"}.get(name, "id")
    await asyncio.sleep(0)
    return ModelResponse([ToolCallPart(name, {key: value})])


def agent_with(memory, **options):
    return Agent(FunctionModel(obey), capabilities=[memory], **{"policy": WRITES, **options})


async def test_a_note_is_found_by_another_agent_and_can_be_forgotten(tmp_path):
    store = f"sqlite:///{tmp_path}/agent.db"
    for _ in range(2):
        await agent_with(Memory("ops"), store=store).run("remember The crane is serviced on Tuesdays")
    later = agent_with(Memory("ops"), store=store)
    (note,) = json.loads((await later.run("search_memory when is the crane due?")).output)
    assert note["text"] == "The crane is serviced on Tuesdays"
    assert (await later.run(f"forget {note['id']}")).output == "Forgotten."
    assert (await later.run("search_memory crane")).output == "No note has those words."


async def test_a_write_asks_and_a_read_does_not():
    agent = agent_with(Memory("ops"), policy=None)
    asked = await agent.run("remember Gate code changes monthly")
    (call,) = asked.pending
    assert (call.effects, call.targets) == (("memory.write",), ("ops",))
    read = await agent.run("search_memory gate")
    assert read.output == "No note has those words."
    assert [(r.effects, r.targets, r.status) for r in read.receipts] == [
        (("memory.read",), ("ops",), "passed")
    ]
    await agent.resume(asked.session_id, {call.id: ToolApproved()})
    assert "monthly" in (await agent.run("search_memory gate")).output


async def test_concurrent_runs_keep_to_their_own_namespaces():
    agent = agent_with(Memory(lambda ctx: f"user/{ctx.deps}"))
    await asyncio.gather(*(agent.run(f"remember locker {n}", deps=n) for n in range(10)))
    results = await asyncio.gather(*(agent.run("search_memory locker", deps=n) for n in range(10)))
    found = [json.loads(result.output) for result in results]
    assert [[note["text"] for note in notes] for notes in found] == [[f"locker {n}"] for n in range(10)]
    assert "There is no note" in (await agent.run(f"forget {found[0][0]['id']}", deps=1)).output


async def test_a_grant_can_name_a_namespace():
    policy = Policy(grants=[Grant("memory.write", targets=["user/1"])])
    agent = agent_with(Memory(lambda ctx: f"user/{ctx.deps}"), policy=policy)
    assert [(await agent.run("remember this", deps=n)).status for n in (1, 2)] == ["completed", "suspended"]


async def test_an_approval_for_one_namespace_does_not_write_to_another():
    agent = agent_with(Memory(lambda ctx: ctx.deps), policy=None)
    asked = await agent.run("remember this", deps="mine")
    again = await agent.resume(asked.session_id, {asked.pending[0].id: ToolApproved()}, deps="theirs")
    assert [call.targets for call in again.pending] == [("theirs",)]


async def test_notes_and_results_are_bounded():
    store = open_store("memory")
    for number in range(5):
        await store.remember("default", f"crate {number} " + "x" * 9000)
    agent = agent_with(Memory(max_results=3), store=store)
    notes = json.loads((await agent.run("search_memory crate")).output)
    assert [len(note["text"]) for note in notes] == [2000] * 3
    assert "1 to 2000 characters" in (await agent.run("remember " + "y" * 2001)).output


@pytest.mark.parametrize("namespace", ["", None, 7, "a\nb", "x" * 201])
async def test_a_bad_namespace_is_refused(namespace):
    with pytest.raises(UserError, match="memory namespace"):
        Memory(namespace)
    with pytest.raises(UserError, match="memory namespace"):
        await agent_with(Memory(lambda ctx: namespace)).run("remember this")


async def test_it_loads_from_a_spec_deferred_and_read_only():
    memory = {"namespace": "ops", "read_only": True, "id": "notes", "defer_loading": True}
    agent = Agent.from_spec({"model": "test", "capabilities": [{"Memory": memory}]})
    agent.model = FunctionModel(obey)
    assert "There is no tool" in await agent.achat("search_memory crane")
    assert "earlier conversations" in await agent.achat("load_capability notes")
    assert await agent.achat("search_memory crane") == "No note has those words."
    assert "There is no tool" in await agent.achat("remember this")


def test_it_needs_the_feature():
    with pytest.raises(CapabilityValidationError, match="memory_management"):
        agent_with(Memory(), runtime="plugin-harness")
