"""The gate of one session: it gathers what a decision needs, decides, and commits what follows from it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec.structs import replace

from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._decide import Circumstances, Ruling, action_for, decide
from turnbuckle.gate._ledger import Ledger, now
from turnbuckle.gate._receipts import grants_not_named
from turnbuckle.gate._request import CallRequest
from turnbuckle.policy import Policy
from turnbuckle.turn.journal import Store, ValueSet
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt, ReceiptStatus
from turnbuckle.turn.shared import Change, Conflict, GrantSpent, RuleStore

MAX_CONFLICTS = 100
"""Each conflict means that another writer made progress, so only a faulty store gives this many."""


class SessionGate:
    """Decides the calls that one principal makes in one session, under one authority."""

    def __init__(
        self,
        ledger: Ledger,
        authority: Authority,
        runtime: str,
        principal: Principal | None = None,
        prompts: Callable[[], Iterable[str]] | None = None,
    ) -> None:
        self.ledger = ledger
        self.authority = authority
        self.runtime = runtime
        self.principal = principal
        self._prompts = prompts

    def circumstances(self, **of_the_call: Any) -> Circumstances:
        ledger = self.ledger
        return Circumstances(
            now=now(),
            principal=self.principal,
            labels=ledger.labels,
            prompts=self._prompts,
            doubts=ledger.doubts,
            turn_id=ledger.state.turn.turn_id if ledger.state.turn else "",
            answers=ledger.state.answers,
            **of_the_call,
        )

    @property
    def heeded_labels(self) -> tuple[str, ...]:
        """The sources of untrusted text to name in questions and receipts, if the policy tracks them."""
        return self.ledger.labels if self.authority.heeds_labels else ()

    async def rule(
        self,
        request: CallRequest,
        circumstances: Callable[[], Circumstances],
        commit: Callable[[Ruling, Circumstances], Awaitable[None]],
        authority: Authority | None = None,
    ) -> Ruling:
        """Decide the request and, if it is allowed, await `commit`.

        The store enforces the limits that sessions share. If it reports that another writer took the last of
        a grant, a budget or a `once` target, the request is decided again.
        """
        authority = authority or self.authority
        spent: set[str] = set()
        for _ in range(MAX_CONFLICTS):
            shared = await self._read_shared(request, authority)
            if spent:
                shared["spent"] = spent
            given = replace(circumstances(), **shared) if shared else circumstances()
            ruling = decide(request, authority, given)
            if ruling.grantable and isinstance(store := self.ledger.store, RuleStore):
                tenant = self.principal.tenant if self.principal else None
                if grants := await store.grants_for(request.tool_name, tenant, authority.session_ids):
                    given = replace(circumstances(), **shared, stored_grants=grants)
                    ruling = decide(request, authority, given)
            if ruling.verdict != "allow":
                return ruling
            try:
                await commit(ruling, given)
            except GrantSpent as used_up:
                spent.add(used_up.grant_id)
            except Conflict:
                pass
            else:
                return ruling
        raise StoreError(f"The store refused a call of {request.tool_name} {MAX_CONFLICTS} times in a row.")

    async def _read_shared(self, request: CallRequest, authority: Authority) -> dict[str, Any]:
        """The totals of the call's budgets, and who holds its `once` targets."""
        if not (request.once or authority.policy.budgets or authority.parent):
            return {}
        costs = authority.charges(action_for(request, authority, self.circumstances()))
        accounts = [cost.charge.account for cost in costs] if isinstance(costs, tuple) else []
        shared: dict[str, Any] = {}
        if accounts:
            shared["totals"] = await rule_store(self.ledger.store, "A budget").totals(accounts)
        if request.once:
            store = rule_store(self.ledger.store, f"The once tool {request.tool_name!r}")
            holders = await store.holders(self.once_keys(request))
            shared["holders"] = {key: doubt.seen_by(request, holder) for key, holder in holders.items()}
        return shared

    def once_keys(self, request: CallRequest) -> list[str]:
        return doubt.once_keys(request, self.principal.tenant if self.principal else None)

    async def permit(self, request: CallRequest, authority: Authority) -> Ruling:
        """Decide on a tool that another party may use without asking again, as a model's provider does.

        Each permit is one use of a limited grant or a budget. There is no time to ask anyone, so any verdict
        but "allow" is recorded as a denial.
        """

        async def commit(ruling: Ruling, _: Circumstances) -> None:
            changes: list[Change] = [*ruling.spend, *ruling.charges]
            if changes:
                marker = ValueSet("native_tool", request.tool_name, "turnbuckle")
                await self.ledger.commit(marker, spend=changes)

        ruling = await self.rule(request, self.circumstances, commit, authority)
        if ruling.verdict != "allow":
            await self.ledger.commit(self.receipt(request, "", "denied", reason=ruling.reason))
        return ruling

    def receipt(
        self,
        request: CallRequest,
        call_id: str,
        status: ReceiptStatus,
        permit: Ruling | None = None,
        **facts: Any,
    ) -> Receipt:
        """The receipt of a call that has no intent: it was denied, or another party ran it under `permit`."""
        if permit:
            facts |= {
                "allowed_by": permit.allowed_by,
                "grants": grants_not_named(permit.allowed_by, permit.grants),
            }
            if permit.observed:
                reason = f"{permit.observed.reason} {facts['reason']}"
                facts |= {"observed": permit.observed.verdict, "reason": reason}
        facts |= {"runtime": self.runtime, "labels": self.heeded_labels}
        return self.ledger.receipts.about(request, call_id, status, self.principal, **facts)

    def leaves_to_handlers(self, question: PendingCall) -> bool:
        """Whether a delegate's handlers may answer the question.

        They may not if its caller's policy would ask too.
        """
        caller = self.authority.parent
        if caller is None or question.kind == "external":
            return True
        if question.kind == "outcome_unknown" or question.repeats or question.over_budget:
            return False
        request = CallRequest(
            tool_name=question.tool_name,
            effects=question.effects,
            targets=question.targets,
            args=question.args,
        )
        decision = caller.decide(action_for(request, self.authority, self.circumstances()))
        return decision.verdict == "allow" and not decision.spend


def rule_store(store: Store, user: str) -> RuleStore:
    if not isinstance(store, RuleStore):
        raise UserError(
            f"{user} needs a store that keeps totals and claims, and {type(store).__name__} does not. "
            "Use a built-in store, or give yours the methods of turnbuckle.store.RuleStore."
        )
    return store


def check_store(store: Store, policy: Policy, once_tools: Iterable[str]) -> None:
    """Refuse at once a policy or tool that needs features that a user's own store lacks."""
    if policy.uses_store:
        rule_store(store, "A budget")
    for name in once_tools:
        rule_store(store, f"The once tool {name!r}")
