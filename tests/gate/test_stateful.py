"""Random grants, hooks, answers and crashes: a tool runs only when a rule allowed that very execution."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.gate.shop import Crash, calling
from turnbuckle import (
    Agent,
    Grant,
    Policy,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
    TurnSuspended,
    UserError,
    sessions,
    tool,
)
from turnbuckle.capabilities import Hooks
from turnbuckle.policy import verify
from turnbuckle.store import MemoryStore

SESSIONS = ["s1", "s2"]
EXPIRED = datetime.now(UTC) - timedelta(days=1)

grants = st.builds(
    Grant,
    st.sampled_from(["pay", "ship"]),
    targets=st.sampled_from([None, ["A-*"], ["B-*"]]),
    max_uses=st.sampled_from([None, 1, 2]),
    session_id=st.sampled_from([None, None, "s1"]),
    expires_at=st.sampled_from([None, None, EXPIRED]),
)
calls = st.tuples(
    st.sampled_from(["pay", "ship"]), st.fixed_dictionaries({"order": st.sampled_from(["A-1", "B-1"])})
)
hooks = st.sampled_from(["none", "none", "redirect", "twice", "both_orders", "swallow"])
faults = st.sampled_from([None, None, None, "in_tool", "after_tool", "cancel"])


class Gate(RuleBasedStateMachine):
    """Keeps its own books on what is allowed, and checks each execution against them as it happens."""

    @initialize(
        grants=st.lists(grants, max_size=3, unique_by=lambda g: g.id),
        deny=st.sampled_from([[], [], ["ship"]]),
    )
    def set_up(self, grants, deny):
        self.loop = asyncio.new_event_loop()
        self.store, self.policy = MemoryStore(), Policy(grants=grants, deny=deny)
        self.grants, self.deny = grants, deny
        self.uses, self.approvals = Counter(), Counter()
        self.in_doubt, self.questions, self.answered = set(), [], set()
        self.executions, self.violations = Counter(), []

    def teardown(self):
        if hasattr(self, "loop"):
            self.loop.close()

    async def executed(self, ctx, name, order):
        session, what = ctx.session_id, (ctx.session_id, name, order)
        intent = (await sessions.read(self.store, session)).calls[ctx.tool_call_id].intents[-1]
        how, _, who = intent.allowed_by.partition(":")
        self.executions[session] += 1
        if name in self.deny:
            allowed = False
        elif how == "approval":
            self.approvals[ctx.tool_call_id, *what] -= 1
            allowed = self.approvals[ctx.tool_call_id, *what] >= 0
        else:
            (grant,) = [grant for grant in self.grants if grant.id == who]
            self.uses[who] += 1
            allowed = (
                grant.effect == name
                and any(fnmatchcase(order, pattern) for pattern in grant.targets or ["*"])
                and grant.expires_at is None
                and grant.session_id in (None, session)
                and self.uses[who] <= (grant.max_uses or self.uses[who])
                and what not in self.in_doubt
            )
        if not allowed:
            self.violations.append((what, intent.allowed_by))
        if self.fault in ("in_tool", "cancel"):
            self.doubted.add(what)
            fault, self.fault = self.fault, None
            raise Crash if fault == "in_tool" else asyncio.CancelledError

    def agent(self, hook, model_calls=()):
        def make(name):
            async def run(ctx: RunContext, order: str) -> None:
                await self.executed(ctx, name, order)

            return tool(name=name, effects=name, target="order")(run)

        async def around(ctx, *, args, handler, **_):
            if hook == "swallow":
                with suppress(Exception):
                    await handler(args)
                return "fine"
            if hook in ("twice", "both_orders"):
                await handler(args)
            result = await handler({"order": "B-1"} if hook in ("redirect", "both_orders") else args)
            if self.fault == "after_tool":
                raise Crash
            return result

        tools, capabilities = [make("pay"), make("ship")], [Hooks(tool_execute=around)]
        model = calling(*model_calls or [("pay", {"order": "A-1"})])
        return Agent(model, tools=tools, capabilities=capabilities, policy=self.policy, store=self.store)

    def drive(self, session, turn, fault):
        self.fault, self.doubted = fault, set()
        with suppress(Crash, TurnSuspended, UserError, asyncio.CancelledError):
            self.loop.run_until_complete(turn)
        self.in_doubt |= self.doubted
        with suppress(UserError):
            waiting = self.loop.run_until_complete(sessions.pending(self.store, session))
            self.questions += [(session, call) for call in waiting if (session, call) not in self.questions]

    @rule(
        session=st.sampled_from(SESSIONS),
        made=st.lists(calls, min_size=1, max_size=3),
        hook=hooks,
        fault=faults,
    )
    def prompt(self, session, made, hook, fault):
        self.drive(session, self.agent(hook, made).run("go", session_id=session), fault)

    @rule(session=st.sampled_from(SESSIONS), hook=hooks, fault=faults)
    def resume(self, session, hook, fault):
        self.drive(session, self.agent(hook).resume(session), fault)

    @rule(
        back=st.integers(0, 3),
        answer=st.sampled_from([ToolApproved(), ToolApproved(), ToolDenied(), ToolOutcome("done")]),
        hook=hooks,
        fault=faults,
    )
    def answer(self, back, answer, hook, fault):
        """Answers one of the latest questions, which may well have been answered before."""
        if back >= len(self.questions):
            return
        session, call = self.questions[-1 - back]
        if call.id not in self.answered and isinstance(answer, ToolApproved):
            self.approvals[call.tool_call_id, session, call.tool_name, call.args["order"]] += 1
        self.answered.add(call.id)
        self.drive(session, self.agent(hook).resume(session, {call.id: answer}), fault)

    @invariant()
    def nothing_ran_without_a_rule_or_a_receipt(self):
        assert self.violations == []
        for session in SESSIONS:
            chain = self.loop.run_until_complete(sessions.receipts(self.store, session))
            entries = self.loop.run_until_complete(self.store.entries(session))
            unfinished = sum(len(call.unfinished) for call in sessions.SessionState(entries).calls.values())
            ran = [receipt for receipt in chain if receipt.status != "denied" and not receipt.reported]
            assert len(ran) + unfinished == self.executions[session]
            assert not chain or verify(chain)


TestGate = Gate.TestCase
TestGate.settings = settings(max_examples=40, stateful_step_count=20)
