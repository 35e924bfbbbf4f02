"""Random grants, hooks, answers and faults: a tool runs only when a rule allowed that very execution.

An effect whose success the model never heard of is repeated only by an approver who was warned of it.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.gate.shop import Crash
from turnbuckle import (
    Agent,
    Grant,
    ModelResponse,
    ModelRetry,
    Policy,
    RunContext,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
    ToolOutcome,
    TurnSuspended,
    UserError,
    sessions,
    tool,
)
from turnbuckle.capabilities import Hooks
from turnbuckle.models.function import FunctionModel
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
faults = st.sampled_from([None, None, "crash", "cancel", "raise", "timeout", "crash_in_hook", "rejected"])
IN_TOOL = {"crash": Crash, "cancel": asyncio.CancelledError, "raise": ConnectionError}
IN_HOOK = {"crash_in_hook": Crash, "rejected": ModelRetry("That result is not good enough.")}
SMALL_CHANGES = [{"amount": 50}, {"amount": 50, "memo": "second try"}, {"amount": 50.0}]


class Gate(RuleBasedStateMachine):
    """Keeps its own books on what is allowed, and checks each execution against them as it happens."""

    @initialize(
        grants=st.lists(grants, max_size=3, unique_by=lambda g: g.id),
        generous=st.booleans(),
        deny=st.sampled_from([[], [], ["ship"]]),
    )
    def set_up(self, grants, generous, deny):
        grants = [*grants, *[Grant("pay", id="all")] * generous]
        self.loop = asyncio.new_event_loop()
        self.store, self.policy = MemoryStore(), Policy(grants=grants, deny=deny)
        self.grants, self.deny = grants, deny
        self.uses, self.approvals = Counter(), Counter()
        self.in_doubt, self.questions, self.answered = set(), [], set()
        self.warned = set()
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
            if (ctx.tool_call_id, *what) in self.warned:
                self.in_doubt.discard(what)
            allowed &= what not in self.in_doubt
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
        self.acted.setdefault(ctx.tool_call_id, set()).add(what)
        if self.fault in (*IN_TOOL, "timeout"):
            self.doubted.add(what)
            fault, self.fault = self.fault, None
            await asyncio.sleep(60 * (fault == "timeout"))
            raise IN_TOOL[fault]

    def model(self, calls):
        """Makes the calls, and asks again with a small change for each that brought no success."""

        async def reply(messages, info):
            self.in_doubt |= self.doubted
            self.doubted = set()
            again = calls
            if messages[-1].parts[0].part_kind != "user-prompt":
                results = zip(messages[-2].tool_calls, messages[-1].parts, strict=True)
                failed = (call for call, result in results if getattr(result, "outcome", None) != "success")
                again = [(call.tool_name, {"order": call.args["order"]}) for call in failed]
            change = next(changes, None)
            if not (again and change):
                return "done"
            return ModelResponse([ToolCallPart(name, args | change) for name, args in again])

        changes = iter(SMALL_CHANGES)
        return FunctionModel(reply)

    def agent(self, hook, fault, model_calls=()):
        self.fault, self.doubted, self.acted = fault, set(), {}

        def make(name):
            async def run(ctx: RunContext, order: str, amount: float = 0, memo: str = "") -> None:
                await self.executed(ctx, name, order)

            timeout = 0.002 if fault == "timeout" else None
            return tool(name=name, effects=name, target="order", timeout=timeout, max_retries=9)(run)

        async def around(ctx, *, args, handler, **_):
            if hook == "swallow":
                with suppress(Exception):
                    await handler(args)
                return "fine"
            if hook in ("twice", "both_orders"):
                await handler(args)
            result = await handler({"order": "B-1"} if hook in ("redirect", "both_orders") else args)
            if self.fault in IN_HOOK:
                self.doubted |= self.acted.get(ctx.tool_call_id, set())
                fault, self.fault = self.fault, None
                raise IN_HOOK[fault]
            return result

        tools, capabilities = [make("pay"), make("ship")], [Hooks(tool_execute=around)]
        model = self.model(model_calls or [("pay", {"order": "A-1"})])
        return Agent(model, tools=tools, capabilities=capabilities, policy=self.policy, store=self.store)

    def drive(self, session, turn):
        with suppress(Crash, ConnectionError, TurnSuspended, UserError, asyncio.CancelledError):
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
        self.drive(session, self.agent(hook, fault, made).run("go", session_id=session))

    @rule(session=st.sampled_from(SESSIONS), hook=hooks, fault=faults)
    def resume(self, session, hook, fault):
        self.drive(session, self.agent(hook, fault).resume(session))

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
        what = (session, call.tool_name, call.args["order"])
        if call.id not in self.answered and isinstance(answer, ToolApproved):
            self.approvals[call.tool_call_id, *what] += 1
            if call.repeats or call.kind == "outcome_unknown":
                self.warned.add((call.tool_call_id, *what))
        elif call.id not in self.answered and isinstance(answer, ToolOutcome):
            self.in_doubt.discard(what)
        self.answered.add(call.id)
        self.drive(session, self.agent(hook, fault).resume(session, {call.id: answer}))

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
TestGate.settings = settings(max_examples=50, stateful_step_count=20)
