"""A store that a user wrote to the first release's protocol keeps working, and is told what it cannot do."""

from datetime import UTC, datetime

import msgspec
import pytest

from tests.rules.desk import ANN, BO, CY, READ, ZED, Desk, making, refund, send
from turnbuckle import Agent, ToolApproved, sessions
from turnbuckle.audit import erase, verify_store
from turnbuckle.capabilities import Memory
from turnbuckle.cli._answers import _all_waiting
from turnbuckle.exceptions import SessionBusyError, UserError
from turnbuckle.gate import Gate
from turnbuckle.policy import Budget, Grant, Policy, Review
from turnbuckle.sessions import SessionState
from turnbuckle.store import Entry, GrantSpent, Note, SessionInfo

BEGAN = datetime(2030, 1, 1, tzinfo=UTC)


class OwnStore:
    """Keeps entries as JSON. It has the released protocol's methods and arguments, and no others."""

    durable = True

    def __init__(self):
        self.rows, self.held, self.uses, self.notes = {}, set(), [], {}

    async def open(self, session_id, *, parent_id=None):
        if session_id in self.held:
            raise SessionBusyError(session_id)
        self.held.add(session_id)
        return OwnJournal(self, session_id, SessionState(await self.entries(session_id)))

    async def record_late(self, session_id, outcome):
        self.rows.get(session_id, []).append(msgspec.json.encode(outcome))

    async def entries(self, session_id, *, start=0):
        return [msgspec.json.decode(row, type=Entry) for row in self.rows.get(session_id, [])[start:]]

    async def sessions(self, *, status=None, parent_id=None, limit=None):
        statuses = {id: SessionState(await self.entries(id)).status for id in self.rows}
        return [
            SessionInfo(id=id, status=found, created_at=BEGAN, updated_at=BEGAN)
            for id, found in statuses.items()
            if status in (None, found)
        ][:limit]

    async def delete(self, session_id):
        return self.rows.pop(session_id, None) is not None

    async def remember(self, namespace, text):
        notes = self.notes.setdefault(namespace, {})
        return notes.setdefault(text, Note(text, text, BEGAN))

    async def search(self, namespace, query, *, limit=10):
        notes = self.notes.get(namespace, {}).values()
        return [note for note in notes if set(note.text.split()) & set(query.split())][:limit]

    async def forget(self, namespace, note_id):
        return self.notes.get(namespace, {}).pop(note_id, None) is not None

    async def close(self):
        pass


class OwnJournal:
    def __init__(self, store, id, state):
        self._store, self._id, self.state = store, id, state

    async def append(self, entries, spend=()):
        for use in spend:
            if self._store.uses.count(use.grant_id) >= use.max_uses:
                raise GrantSpent(use.grant_id)
        self._store.uses += [use.grant_id for use in spend]
        self._store.rows.setdefault(self._id, []).extend(map(msgspec.json.encode, entries))
        for entry in entries:
            self.state.apply(entry)

    async def close(self, *, discard=False):
        self._store.held.remove(self._id)


@pytest.fixture
def desk():
    desk = Desk()
    desk.tools[0] = desk.tools[0].replace(once=False)
    return desk


async def test_grants_questions_and_receipts_work_as_they_did(desk):
    store, policy = OwnStore(), Policy([Grant("payments.refund", max_uses=1)])
    calls = [refund("A-1", 5), refund("A-2", 5)]
    agent = Agent(making([*calls]), tools=desk.tools, policy=policy, store=store)
    [call] = (await agent.run("Go.", session_id="s")).pending
    assert (await _all_waiting(store))[0] == {"s": [call]}
    await sessions.answer(store, "s", {call.id: True})
    await agent.resume("s")

    assert desk.done == calls
    assert (await verify_store(store)).message == "Verified 2 receipts in 1 session."


async def test_principals_reviews_and_labels_need_nothing_more(desk):
    grants = [Grant("mail.send"), Grant("memory.read"), Grant("memory.write", after_untrusted=True)]
    policy = Policy(grants, reviews=[Review("mail.send", approvers=2)], untrusted="ask")
    calls = [READ, ("remember", {"text": "kettles leak"})]
    agent = Agent(making(calls), tools=desk.tools, capabilities=[Memory()], policy=policy, store=OwnStore())
    await agent.run("Go.", session_id="earlier", principal=ANN)
    calls += [("search_memory", {"query": "kettles"}), send("kim@customer.example")]
    [call] = (await agent.run("Go.", session_id="s", principal=ANN)).pending

    with pytest.raises(UserError, match="another tenant"):
        await agent.resume("s", {call.id: ToolApproved(principal=ZED)})
    await agent.resume("s", {call.id: ToolApproved(principal=BO)})
    assert desk.done == []
    await agent.resume("s", {call.id: ToolApproved(principal=CY)})
    assert desk.done == [send("kim@customer.example")]


def test_budgets_and_once_are_refused_when_the_agent_or_gate_is_made():
    budgeted = Policy(budgets=[Budget("pay", limit=1)])
    for make in (
        lambda: Agent("test", policy=budgeted, store=OwnStore()),
        lambda: Agent("test", tools=Desk().tools, store=OwnStore()),
        lambda: Gate(budgeted, store=OwnStore()),
        lambda: Gate(store=OwnStore()).guard(lambda: None, name="pay", effects=["pay"], once=True),
    ):
        with pytest.raises(UserError, match=r"OwnStore does not.*RuleStore"):
            make()


async def test_a_delegates_budget_is_refused_before_it_runs_anything(desk):
    policy = Policy([Grant("payments.refund")], budgets=[Budget("payments.refund", limit=1)])
    clerk = Agent(making([refund("A-1", 5)]), name="clerk", tools=desk.tools, policy=policy)
    lead = Agent(making([("transfer_to_clerk", {})]), handoffs=[clerk], store=OwnStore())
    with pytest.raises(UserError, match="OwnStore does not"):
        await lead.run("Go.")
    assert desk.done == []


async def test_always_allow_and_erasure_are_refused_and_lose_nothing(desk):
    agent = Agent(making([refund("A-1", 5)]), tools=desk.tools, store=OwnStore())
    [call] = (await agent.run("Go.", session_id="s")).pending
    with pytest.raises(UserError, match="Approve without always"):
        await agent.resume("s", {call.id: ToolApproved(always=True)})
    with pytest.raises(UserError, match="OwnStore cannot erase"):
        await erase(agent.store, "s")

    await agent.resume("s", {call.id: True})
    assert desk.done == [refund("A-1", 5)]
