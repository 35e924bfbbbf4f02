"""The task list: its rules, and that it belongs to one session."""

import asyncio

import pytest

from turnbuckle import Agent, Policy, sessions
from turnbuckle.capabilities import Todo, TodoItem
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.store import open_store


def write(*tasks):
    return ToolCallPart("write_todos", {"tasks": list(tasks)})


def task(id, **fields):
    return {"id": id, "title": f"Do {id}", **fields}


READ = ToolCallPart("read_todos")


async def results(agent, *calls, session_id="s"):
    """Have the model make these calls in one response."""

    async def answer(messages, info):
        return ModelResponse(calls) if messages[-1].parts[0].part_kind == "user-prompt" else "done"

    result = await agent.run("Go", session_id=session_id, model=FunctionModel(answer))
    return [part.content for part in result.all_messages()[-2].parts]


@pytest.fixture
def agent():
    return Agent("test", capabilities=[Todo()], policy=Policy(strict=True))


async def test_subtasks_and_dependencies_are_shown_and_enforced(agent):
    (shown,) = await results(
        agent, write(task("ship", depends_on=["pack"]), task("pack"), task("label", parent="ship"))
    )
    assert shown.splitlines() == [
        "[pending] ship: Do ship (waits for pack)",
        "  [pending] label: Do label",
        "[pending] pack: Do pack",
    ]
    for id, status, says in [
        ("ship", "in_progress", "has to wait for pack"),
        ("label", "completed", "has to wait for pack"),
        ("pack", "completed", "[completed] pack: Do pack"),
        ("ship", "completed", "open subtasks: label"),
        ("label", "cancelled", "[cancelled] label"),
        ("ship", "completed", "[completed] ship"),
    ]:
        assert says in (await results(agent, write({"id": id, "status": status})))[0]


@pytest.mark.parametrize(
    ("tasks", "says"),
    [
        ([task("a", depends_on=["a"])], "cycle: a waits for a"),
        (
            [task("a", depends_on=["b"]), task("b", depends_on=["c"]), task("c", depends_on=["a"])],
            "a waits for b waits for c",
        ),
        ([task("a", parent="b"), task("b", parent="a")], "cycle"),
        ([task("a"), task("b", parent="a", depends_on=["a"])], "cycle"),
        ([task("a", depends_on=["c"]), task("b", parent="a"), task("c", depends_on=["b"])], "cycle"),
        ([task("pack"), task("b", depends_on=["pakc"])], "Did you mean 'pack'"),
        ([task("a", parent="gone")], "no task 'gone'"),
        ([{"id": "a"}], "needs a title"),
        ([task("a", title="t" * 201)], "needs a title"),
        ([task("")], "An id is"),
        ([task(str(number)) for number in range(101)], "100 tasks at most"),
    ],
)
async def test_a_bad_change_is_refused_whole(agent, tasks, says):
    assert says in (await results(agent, write(task("fine"), *tasks)))[0]
    assert await results(agent, READ) == ["The list is empty."]


async def test_removing_takes_subtasks_and_dependencies_with_it(agent):
    await results(agent, write(task("a"), task("b", parent="a"), task("c", depends_on=["b"])))
    assert await results(agent, ToolCallPart("remove_todos", {"ids": ["a"]})) == ["[pending] c: Do c"]
    assert "no task 'a'" in (await results(agent, ToolCallPart("remove_todos", {"ids": ["a"]})))[0]


async def test_parallel_calls_lose_nothing_and_the_list_is_stored(tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/agent.db")
    await results(Agent(capabilities=[Todo()], store=store), *(write(task(str(n))) for n in range(12)))
    items = Todo.items(await sessions.read(store, "s"))
    assert set(items) == {TodoItem(str(n), f"Do {n}") for n in range(12)}
    (shown,) = await results(Agent(capabilities=[Todo()], store=store), READ)
    assert len(shown.splitlines()) == 12


async def test_concurrent_sessions_have_their_own_lists(agent):
    shown = await asyncio.gather(*(results(agent, write(task(id)), session_id=id) for id in "abc"))
    assert shown == [[f"[pending] {id}: Do {id}"] for id in "abc"]


async def test_it_loads_from_a_spec_deferred_and_needs_no_native_feature():
    todo = {"Todo": {"id": "plan", "defer_loading": True}}
    agent = Agent.from_spec({"model": "test", "runtime": "plugin-harness", "capabilities": [todo]})
    assert "There is no tool" in (await results(agent, READ))[0]
    await results(agent, ToolCallPart("load_capability", {"id": "plan"}))
    assert await results(agent, READ) == ["The list is empty."]
