import copy
import dataclasses
import json
import pickle
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

from turnbuckle.exceptions import UserError
from turnbuckle.policy import Action, Grant, Policy, RunnerCapability, matrix_for
from turnbuckle.turn.journal import GrantUse

NATIVE = matrix_for("native")
PAST, FUTURE = datetime(2001, 1, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)


def call(*effects, **fields):
    return Action(tool_name="tool", effects=effects, **fields)


EFFECTS = ["pay.refund", "pay.charge", "pay.out"]
NAMES = {"pay.*": EFFECTS, "pay.*e*": EFFECTS[:2], **{effect: [effect] for effect in EFFECTS}}
TARGETS = {"A-*": {"A-1", "A-2"}, "*-1": {"A-1", "B-1"}, "B-1": {"B-1"}}


def fits(grant, effect, action, spent):
    def named(patterns, target):
        return any(target in TARGETS[pattern] for pattern in patterns)

    return (
        effect in NAMES[grant.effect]
        and grant.id not in spent
        and grant.expires_at != PAST
        and grant.session_id in (None, *action.session_ids)
        and bool(action.targets or not (grant.targets or grant.exclude))
        and all(not grant.targets or named(grant.targets, target) for target in action.targets)
        and not any(named(grant.exclude, target) for target in action.targets)
    )


def reference(policy, action, matrix, spent):
    """The five lines as documented. Gives the verdict before `requires_approval`, and what costs a use."""
    verdicts, costly = ["ask" if policy.strict and not action.effects else "allow"], set()
    for effect in action.effects:
        entry = next((entry for entry in matrix.capabilities if entry.name == effect), None)
        grants = [grant for grant in policy.grants if fits(grant, effect, action, spent)]
        if any(effect in NAMES[name] for name in policy.deny) or (entry and entry.support == "unsupported"):
            verdicts.append("deny")
        elif (entry and not entry.grant_required) or (action.brings_grant and not policy.strict):
            pass
        elif grants:
            if all(grant.max_uses for grant in grants):
                costly.add(effect)
        elif entry and entry.support == "prompt-handoff":
            verdicts.append("ask")
        else:
            verdicts.append("ask" if matrix.trust.default_grant_posture == "prompt-for-approval" else "deny")
    return max(verdicts, key=["allow", "ask", "deny"].index), costly


@pytest.mark.parametrize("seed", range(4))
def test_decide_agrees_with_the_reference_model(seed):
    rng = random.Random(seed)

    def some(choices, *sizes):
        return tuple(rng.sample(list(choices), rng.choice(sizes)))

    seen = Counter()
    for _ in range(150):
        grants = [
            Grant(
                rng.choice(list(NAMES)),
                targets=some(TARGETS, 0, 0, 1, 2) or None,
                exclude=some(TARGETS, 0, 0, 0, 1),
                expires_at=rng.choice([None, None, FUTURE, PAST]),
                max_uses=rng.choice([None, 1, 3]),
                session_id=rng.choice([None, None, "parent", "other"]),
                id=f"g{index}",
            )
            for index in range(rng.randrange(6))
        ]
        policy = Policy(grants, some(NAMES, 0, 0, 0, 0, 1), strict=rng.random() < 0.3)
        supports = ["supported", "supported", "prompt-handoff", "prompt-handoff", "unsupported"]
        matrix = dataclasses.replace(
            matrix_for(rng.choice(["native", "claude", "fixture"])),
            capabilities=[
                RunnerCapability(name, rng.choice(supports), rng.random() < 0.8)
                for name in some(EFFECTS, 0, 1, 2, 3)
            ],
        )
        for _ in range(8):
            action = call(
                *some(EFFECTS, 0, 1, 1, 2, 3),
                targets=some(["A-1", "A-2", "B-1", "C-3"], 0, 1, 1, 2),
                requires_approval=rng.random() < 0.2,
                brings_grant=rng.random() < 0.15,
                session_ids=rng.choice([(), ("child",), ("child", "parent")]),
            )
            spent = {grant.id for grant in grants if grant.max_uses and rng.random() < 0.2}
            decision = policy.decide(action, matrix, spent)
            verdict, costly = reference(policy, action, matrix, spent)

            assert decision.verdict == ("ask" if verdict == "allow" and action.requires_approval else verdict)
            assert bool(decision.allowed_by) == (decision.verdict == "allow")
            charged = [grant for grant in grants if GrantUse(grant.id, grant.max_uses) in decision.spend]
            assert len(charged) == len(decision.spend) <= (len(costly) if verdict == "allow" else 0)
            if verdict == "allow":
                assert all(any(fits(grant, effect, action, spent) for grant in charged) for effect in costly)
            seen[decision.verdict, bool(charged)] += 1
    assert len(seen) == 5


def test_who_allowed_it():
    policy = Policy([Grant("file.write", id="w")])
    assert policy.decide(call(), NATIVE).allowed_by == "no-effects"
    assert policy.decide(call("file.read"), NATIVE).allowed_by == "matrix:native"
    assert policy.decide(call("file.write"), NATIVE).allowed_by == "grant:w"
    assert policy.decide(call("mcp.call", brings_grant=True), NATIVE).allowed_by == "capability"
    assert policy.decide(call("file.read", "file.write"), NATIVE).allowed_by == "matrix:native, grant:w"


def test_a_grant_that_the_call_already_pays_for_is_used_again():
    policy = Policy([Grant("pay.charge", max_uses=1), Grant("pay.*", max_uses=2, id="both")])
    assert policy.decide(call("pay.refund", "pay.charge"), NATIVE).spend == (GrantUse("both", 2),)


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"expires_at": PAST}, "expired at 2001-01-01 00:00:00 UTC"),
        ({"session_id": "other"}, "is for another session"),
        ({"targets": ["TEST-*"]}, "does not cover this target"),
        ({"max_uses": 1}, "is used up"),
    ],
)
def test_the_reason_says_why_a_grant_did_not_fit(terms, why):
    decision = Policy([Grant("pay", id="g", **terms)]).decide(call("pay", targets=("A-1",)), NATIVE, {"g"})
    assert decision.reason == f"No grant allows pay (grant g {why}), so it needs approval."


def test_a_fault_denies():
    decision = Policy([Grant("pay", targets="*")]).decide(call("pay", targets=(17,)), NATIVE)
    assert (decision.verdict, decision.reason) == ("deny", "The policy could not be applied (TypeError).")


def test_deny_ignores_case_and_takes_a_lone_name():
    assert Policy([Grant("*")], deny="Pay.*").decide(call("pay.Refund"), NATIVE).verdict == "deny"


def test_a_derived_id_follows_the_terms_alone():
    base = {"targets": ["a", "b"], "expires_at": FUTURE, "max_uses": 2}
    grant = Grant("pay", **base)
    assert grant.id == "g_97583df87ab5a92f"  # stores count uses under it, so it must never change
    elsewhere = FUTURE.astimezone(timezone(timedelta(hours=2)))
    for same in ({"targets": ["b", "a"]}, {"reason": "why"}, {"expires_at": elsewhere}):
        assert Grant("pay", **base | same).id == grant.id
    others = [{"targets": "a"}, {"exclude": "a"}, {"expires_at": PAST}, {"max_uses": 3}, {"session_id": "s"}]
    assert len({grant.id, *(Grant("pay", **base | other).id for other in others)}) == 6


@pytest.mark.parametrize(
    "value", ["2999-01-01", "2999-01-01T00:00:00Z", "2999-01-01 02:00:00+02:00", date(2999, 1, 1)]
)
def test_expiry_spellings(value):
    assert Policy.from_dict({"grants": [{"effect": "a", "expires_at": value}]}).grants[0].expires_at == FUTURE


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grant("a", expires_at=datetime(2999, 1, 1)), "no time zone"),
        (lambda: Grant("a", expires_at="2999-01-01T00:00"), "no time zone"),
        (lambda: Grant("a", expires_at="soon"), "must look like"),
        (lambda: Grant("a", expires_at=timedelta(hours=1)), "must be a moment"),
        (lambda: Grant("a", targets=[]), "has no targets"),
        (lambda: Grant("a", targets=[17]), "must be a string"),
        (lambda: Grant("a", max_uses=0), "whole number"),
        (lambda: Grant("a", max_uses=True), "whole number"),
        (lambda: Grant("a", session_id=""), "not empty"),
        (lambda: Grant("a", id="x" * 401), "at most 400 characters"),
        (lambda: Grant(["a", "b"]), "must be a string"),
        (lambda: Grant("*", targets=["x"]), "one grant for each family"),
        (lambda: Grant("a", exclude=["[^a]"]), r"write '\[!"),
        (lambda: Policy(grants=["a"]), "must be a Grant"),
        (lambda: Policy([Grant("a", id="x"), Grant("b", id="x")]), "Two grants"),
        (lambda: Policy(deny="a.b, c.d"), "one effect name"),
        (lambda: Policy(strict="false"), "true or false"),
        (lambda: Policy(approval_ttl=0), "more than zero"),
        (lambda: Policy(approval_ttl=float("nan")), "more than zero"),
        (lambda: Policy(receipt_key=""), "not empty"),
        (lambda: Policy(matrices=[NATIVE, dataclasses.replace(NATIVE, capabilities=[])]), "Two matrices"),
        (lambda: Policy.from_dict({"denny": []}), "Did you mean 'deny'"),
        (lambda: Policy.from_dict({"receipt_key": "k"}), "TURNBUCKLE_RECEIPT_KEY"),
        (lambda: Policy.from_dict({"grants": {"effect": "a"}}), "must be a list"),
        (lambda: Policy.from_dict({"grants": [{"effect": "a", "target": "x"}]}), r"grants\[0\].*'targets'"),
        (lambda: Policy.from_dict({"grants": [{"effect": "a", "targets": None}]}), "is blank"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()


def test_a_policy_is_frozen_and_survives_copying():
    grants = [Grant("file.*", targets="out/**", exclude="*.pe[m]", expires_at=FUTURE, max_uses=2, reason="r")]
    policy = Policy(grants, ["shell.*"], True, timedelta(minutes=2), [NATIVE])
    grants.append(Grant("*"))
    assert (len(policy.grants), policy.approval_ttl) == (1, 120.0)
    assert Policy.from_dict(json.loads(json.dumps(policy.to_dict()))) == policy
    assert pickle.loads(pickle.dumps(policy)) == copy.deepcopy(policy) == policy
    assert hash(policy) == hash(copy.deepcopy(policy))
    for frozen, name in ((policy, "strict"), (policy.grants[0], "max_uses")):
        with pytest.raises(AttributeError):
            setattr(frozen, name, None)


def test_the_key_is_read_once_and_never_shown(monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_RECEIPT_KEY", "hunter2")
    policy = Policy()
    monkeypatch.setenv("TURNBUCKLE_RECEIPT_KEY", "")
    assert (policy.receipt_key, Policy().receipt_key) == (b"hunter2", None)
    assert "hunter2" not in repr(policy) + json.dumps(policy.to_dict())
