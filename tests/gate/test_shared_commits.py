"""A step's entries share commits. Another reader of the store must still find them in time."""

import asyncio

import pytest

from tests.gate.shop import Crash, Shop, refund, statuses
from turnbuckle import Grant, Policy, sessions
from turnbuckle.capabilities import Hooks
from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.gate._ledger import Ledger
from turnbuckle.turn.journal import ValueSet

GRANTED = Policy(grants=[Grant("payments.refund")])


async def kinds(store):
    return [type(entry).__name__ for entry in await store.entries("s")]


async def test_a_step_is_two_commits_and_no_other_transaction(tmp_path, connect, statements, monkeypatch):
    monkeypatch.setattr("turnbuckle.gate._ledger.MAX_HOLD", 60)
    agent = Shop().agent(policy=GRANTED, store=connect(tmp_path / "agent.db"))
    await agent.run("go")
    statements.clear()
    await agent.run("go")
    # The others start the turn and end it.
    assert statements.count("COMMIT") == 2 + 2
    assert sum(statement.startswith("SELECT data FROM queue") for statement in statements) == 1


async def test_a_run_that_names_no_session_holds_its_own_from_the_start_to_the_end(address, connect):
    other = connect(address)

    async def try_to_take_it(ctx, request_context):
        with pytest.raises(SessionBusyError):
            await other.open(ctx.session_id)
        return request_context

    hooks = Hooks(before_model_request=try_to_take_it)
    agent = Shop().agent(policy=GRANTED, store=connect(address), capabilities=[hooks])
    first = await agent.run("go")
    assert await other.in_use([first.session_id]) == set()
    second = await agent.run("again", session_id=first.session_id)
    assert second.all_messages()[:4] == first.all_messages()


async def test_a_run_stops_if_its_new_session_was_taken_before_it_began(address, connect):
    shop, other, taken = Shop(), connect(address), []

    async def give_it_away(ctx):
        taken.append(await other.open(ctx.session_id))

    agent = shop.agent(policy=GRANTED, store=connect(address), capabilities=[Hooks(before_run=give_it_away)])
    with pytest.raises(SessionBusyError):
        await agent.run("go")
    await taken[0].close()
    assert await other.sessions() == []


async def test_a_tool_runs_only_once_its_response_and_intent_are_stored(address, connect):
    shop, seen = Shop(), []

    async def look():
        seen.extend(await kinds(connect(address)))

    shop.after_refund = look
    await shop.agent(policy=GRANTED, store=connect(address)).run("go", session_id="s")
    assert seen == ["TurnStarted", "MessageAdded", "MessageAdded", "Intent"]


async def test_an_outcome_is_stored_before_the_model_hears_of_it(address, connect):
    seen = []

    async def look(ctx, request_context):
        seen.append(await kinds(connect(address)))
        return request_context

    agent = Shop().agent(
        policy=GRANTED, store=connect(address), capabilities=[Hooks(before_model_request=look)]
    )
    await agent.run("go", session_id="s")
    assert seen[1][-4:] == ["Outcome", "Receipted", "CallFinished", "MessageAdded"]


async def test_a_response_is_stored_while_a_slow_hook_keeps_its_call_back(address, connect):
    reader = connect(address)

    async def wait_for_the_response(ctx, *, args, **_):
        while (await kinds(reader)).count("MessageAdded") < 2:
            await asyncio.sleep(0.005)
        return args

    hooks = Hooks(before_tool_execute=wait_for_the_response)
    agent = Shop().agent(policy=GRANTED, store=connect(address), capabilities=[hooks])
    assert statuses(await agent.run("go", session_id="s")) == ["passed"]


async def test_an_outcome_is_stored_while_another_call_of_its_step_still_runs(address, connect):
    shop, reader = Shop(), connect(address)

    async def wait_for_the_other():
        while "Receipted" not in await kinds(reader):
            await asyncio.sleep(0.005)

    async def first_is_slow():
        shop.after_refund = None
        await wait_for_the_other()

    shop.after_refund = first_is_slow
    agent = shop.agent(refund("A-1"), refund("B-2"), policy=GRANTED, store=connect(address))
    assert statuses(await agent.run("go", session_id="s")) == ["passed", "passed"]


async def test_a_response_outlives_the_refusal_of_the_commit_that_it_shared(address, connect):
    policy = Policy(grants=[Grant("payments.refund", max_uses=1)])
    agent = Shop().agent(policy=policy, store=connect(address))
    await agent.run("go", session_id="first")
    assert (await agent.run("go", session_id="s")).status == "suspended"
    assert await kinds(connect(address)) == ["TurnStarted", "MessageAdded", "MessageAdded", "Asked"]


async def test_a_turn_that_ends_abruptly_keeps_its_response(address, connect):
    async def crash(ctx, **_):
        raise Crash

    hooks = Hooks(before_tool_execute=crash)
    with pytest.raises(Crash):
        await (
            Shop()
            .agent(policy=GRANTED, store=connect(address), capabilities=[hooks])
            .run("go", session_id="s")
        )
    assert len((await sessions.read(connect(address), "s")).messages) == 2


async def test_an_outcome_that_was_never_written_is_not_remembered(tmp_path, connect, monkeypatch):
    shop, store = Shop(), connect(tmp_path / "agent.db")

    def refuse(*_):
        raise OSError(28, "No space left on device")

    async def fill_the_disk():
        monkeypatch.setattr("turnbuckle.store._rows.add", refuse)

    shop.after_refund = fill_the_disk
    agent = shop.agent(policy=GRANTED, store=store)
    with pytest.raises(StoreError):
        await agent.run("go", session_id="s")
    monkeypatch.undo()
    assert [call.kind for call in (await agent.resume("s")).pending] == ["outcome_unknown"]


async def test_a_stream_of_later_entries_does_not_keep_the_first_one_waiting(tmp_path, connect, monkeypatch):
    """Parallel calls that finish one soon after another make such a stream."""
    monkeypatch.setattr("turnbuckle.gate._ledger.MAX_HOLD", 0.1)
    reader, ledger = connect(tmp_path / "agent.db"), await Ledger.open(connect(tmp_path / "agent.db"), "s")
    try:
        async with asyncio.timeout(5):
            while not await kinds(reader):
                await ledger.commit(ValueSet("key", 1, "user"), with_next=True)
    finally:
        await ledger.close()
