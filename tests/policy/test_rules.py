"""`when`, `Deny`, `Review`, `Budget` and untrusted text, as the policy alone decides them."""

import copy
import dataclasses
import enum
import json
import pickle
import random
from datetime import UTC, date, datetime
from decimal import Decimal, localcontext
from typing import Literal

import msgspec
import pydantic
import pytest

from turnbuckle import Tool
from turnbuckle.exceptions import UserError
from turnbuckle.policy import Action, Budget, Deny, Grant, Policy, Principal, Review, matrix_for
from turnbuckle.policy._review import describe
from turnbuckle.turn.people import Reviewers
from turnbuckle.turn.shared import Account, Charge, GrantUse

NATIVE = matrix_for("native")
ANN = Principal("ann", tenant="acme")
NIGHT = datetime(2030, 1, 31, 23, 30, tzinfo=UTC)
REFUNDS = Policy(
    grants=[Grant("pay", when={"amount": {"min": 0, "max": 50}}, id="small")],
    reviews=[
        Review("pay", when={"amount": {"max": 1000}}, roles=["lead"]),
        Review("pay", roles=["lead", "finance"], approvers=2),
    ],
    budgets=[Budget("pay", sum="amount", limit=5000, per="tenant", period="day", id="daily")],
    deny=["shell.*", Deny("pay", when={"currency": {"not_in": ["EUR", "USD"]}}, reason="Ask finance.")],
    untrusted="ask",
)


def call(args=None, effects=("pay",), **fields):
    return Action(tool_name="tool", effects=effects, args=args, **fields)


def judged(when, args, **fields):
    """Whether a grant with these tests covers the call, and whether a denial with them hits it."""
    action = call(args, **fields)
    granted = Policy([Grant("pay", when=when)]).decide(action, NATIVE)
    denied = Policy([Grant("pay")], [Deny("pay", when=when)]).decide(action, NATIVE)
    assert "could not be applied" not in granted.reason + denied.reason
    return granted.verdict == "allow", denied.verdict == "deny"


PASSES, FAILS, UNCLEAR = (True, True), (False, False), (False, True)


class Currency(enum.Enum):
    EUR = "EUR"


@pytest.mark.parametrize(
    ("tests", "value", "expected"),
    [
        ({"max": 50}, 50, PASSES),
        ({"max": 50}, Decimal("50.000000000000000000000000000001"), FAILS),
        ({"max": 0.3}, Decimal("0.3"), PASSES),
        ({"max": "0.1"}, 0.1, PASSES),
        ({"max": 0.3}, 0.1 + 0.2, FAILS),
        ({"min": 0, "max": 50}, -1, FAILS),
        ({"max": 50}, "49.90", PASSES),
        ({"max": 50}, Decimal("1e999999"), FAILS),
        *[({"max": 50}, odd, UNCLEAR) for odd in (None, True, "ten", "1,000", "010", " 5", {"a": 1})],
        *[({"max": 50}, odd, UNCLEAR) for odd in (float("nan"), float("-inf"), Decimal("sNaN"))],
        ({"max": 50}, [1, (2, {3})], PASSES),
        ({"max": 50}, [60, 70], FAILS),
        ({"max": 50}, [1, 60], UNCLEAR),
        ({"max": 50}, [], (True, False)),
        ({"in": ["EUR"]}, Currency.EUR, PASSES),
        ({"in": [Currency.EUR]}, "USD", FAILS),
        ({"in": ["EUR"]}, " eur", UNCLEAR),
        ({"not_in": ["EUR"]}, "eur", UNCLEAR),
        ({"not_in": ["EUR"]}, "USD", PASSES),
        ({"not_in": ["EUR"]}, 5, UNCLEAR),
        ({"in": [1]}, 1.0, PASSES),
        ({"in": [1]}, True, UNCLEAR),
        ({"in": [True]}, 1, UNCLEAR),
        ({"in": [True]}, False, FAILS),
        ({"matches": "2030-*"}, date(2030, 1, 1), PASSES),
        ({"matches": ["A-*", "B-*"]}, "B-1", PASSES),
        ({"matches": "A-*"}, "B-1", FAILS),
        ({"matches": "A-*"}, "a-1", UNCLEAR),
        ({"matches": "out/*"}, "out/../secret", UNCLEAR),
        ({"matches": "*"}, 5, UNCLEAR),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_unclear_misses_a_grant_and_hits_a_denial(tests, value, expected):
    assert judged({"x": tests}, {"x": value}) == expected


@pytest.mark.parametrize(
    ("value", "prompt", "expected"),
    [
        ("ann@acme.example", "Write to <ann@acme.example>.", PASSES),
        ("ann@acme.example", "Write to joann@acme.example", FAILS),
        ("ann@acme.example", "Write to jo.ann@acme.example", FAILS),
        ("ann@acme.example", "Write to ann@acme.example.org", FAILS),
        ("A-1", "Refund A-17, then A-1!", PASSES),
        (1200, "Refund $1,200.00.", PASSES),
        (200, "Refund 1,200 on A-200, or 200.5", FAILS),
        ("", "Anything", UNCLEAR),
    ],
)
def test_from_user_needs_the_whole_value(value, prompt, expected):
    assert judged({"x": {"from_user": True}}, {"x": value}, prompts=lambda: ["Hello", prompt]) == expected


def test_prompts_are_read_only_for_a_rule_that_needs_them():
    assert judged({"x": {"max": 1}}, {"x": 1}, prompts=lambda: 1 / 0) == PASSES
    assert judged({"x": {"from_user": False}}, {"x": "a"}, prompts=lambda: ["b"]) == PASSES
    assert judged({"x": {"from_user": True}}, {"x": "a"}) == UNCLEAR


class Line(pydantic.BaseModel):
    unit_price: Decimal = pydantic.Field(alias="unitPrice")


class StructLine(msgspec.Struct, rename="camel"):
    unit_price: Decimal


@dataclasses.dataclass
class Order:
    lines: list[Line]


@pytest.mark.parametrize(
    "make",
    [lambda n: Line(unitPrice=n), StructLine, lambda n: {"unitPrice": str(n)}],
    ids=["model", "struct", "json"],
)
def test_a_path_passes_through_objects_and_lists(make):
    when = {"lines.unitPrice": {"max": 5}}
    assert judged(when, Order([make(Decimal(1)), make(Decimal(5))])) == PASSES
    assert judged(when, Order([make(Decimal(6))])) == FAILS
    assert judged({"lines.__class__.__name__": {"matches": "*"}}, Order([make(Decimal(1))])) == UNCLEAR


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (
            {"amount": 700, "currency": "EUR", "note": "private"},
            "No grant allows pay (grant small: amount 700 is over the 50 that runs alone), "
            "so it needs approval.",
        ),
        ({"currency": "EUR"}, "No grant allows pay (grant small: amount is missing), so it needs approval."),
        (
            {"amount": 5, "currency": ["EUR", "GBP"]},
            "The policy denies pay because currency 'GBP' is not one of 'EUR', 'USD'. Ask finance.",
        ),
        ({"amount": 5}, "The policy denies pay because currency is missing. Ask finance."),
    ],
)
def test_reasons(args, reason):
    assert REFUNDS.decide(call(args), NATIVE).reason == reason


def test_a_reason_is_short_and_has_no_secret_or_control_character():
    policy = Policy([Grant("pay", when={name: {"in": ["a"]}}) for name in ("password", "note", "key")])
    args = {"password": "hunter2", "note": "\x1b[2J\n" + "x" * 9000, "key": "sk-" + "a1" * 20}
    reason = policy.decide(call(args), NATIVE).reason
    assert (reason.count("[redacted]"), reason.isprintable(), len(reason) < 400) == (2, True, True)


def test_untrusted_text_ends_every_grant_but_those_made_for_it():
    grants = [Grant("pay"), Grant("pay", targets="SAFE", after_untrusted=True, id="safe")]
    policy, labels = Policy(grants, untrusted="ask"), ("read_mail",)
    asked = policy.decide(call(labels=labels, brings_grant=True), NATIVE)
    assert asked.verdict == "ask"
    assert "untrusted text from read_mail" in asked.reason
    assert policy.decide(call(labels=labels, targets=("SAFE",)), NATIVE).grants == ("safe",)
    assert policy.decide(call(effects=("file.read",), labels=labels), NATIVE).verdict == "allow"
    assert policy.decide(call(), NATIVE).verdict == "allow"
    assert Policy(grants).decide(call(labels=labels), NATIVE).verdict == "allow"


def test_which_results_are_untrusted():
    effects = ["network.access", "mcp.call", "file.read", "shell.execute", "pay"]
    wary = Policy(untrusted="ask", distrust=["file.read", "shell.*"])
    assert [effect for effect in effects if REFUNDS.distrusts((effect,))] == effects[:2]
    assert [effect for effect in effects if wary.distrusts(("pay", effect))] == effects[:4]


def test_a_decision_names_its_grants_and_uses_the_given_clock():
    policy = Policy([Grant("a", id="a", expires_at=NIGHT), Grant("b", id="b", max_uses=2)])
    early = NIGHT.replace(hour=1)
    asked = policy.decide(call(effects=("a", "b"), requires_approval=True, now=early), NATIVE)
    assert (asked.verdict, asked.grants, asked.spend) == ("ask", ("a", "b"), (GrantUse("b", 2),))
    assert policy.decide(call(effects=("a", "b"), now=NIGHT), NATIVE).grants == ()


def test_the_first_review_that_fits_applies_and_doubt_takes_the_strictest():
    lead, two = Reviewers(("lead",)), Reviewers(("lead", "finance"), 2)
    for amount, expected in [
        (1000, lead),
        (1000.01, two),
        (None, two),
        (float("nan"), two),
        ([5, 2000], two),
    ]:
        assert REFUNDS.reviews_for(call({"amount": amount})) == (expected,)
    falling = Policy(
        reviews=[Review("PAY", when={"amount": {"min": 1000}}, approvers=2), Review("*", roles="lead")]
    )
    assert falling.reviews_for(call({"amount": [5, 2000]})) == (Reviewers((), 2),)
    assert falling.reviews_for(call({"amount": 2000}, ("pay", "a", "b"))) == (Reviewers((), 2), lead)
    assert REFUNDS.reviews_for(call(effects=("other",))) == ()
    assert describe(two) == "Two people with the role lead or finance must approve."
    assert describe(Reviewers()) == "One person other than the requester must approve."


@pytest.mark.parametrize(
    ("terms", "accounts"),
    [
        ({}, [("", "", "")]),
        ({"per": "tenant", "period": "day"}, [("acme", "", "2030-01-31")]),
        ({"per": "principal", "period": "hour"}, [("acme", "ann", "2030-01-31T23")]),
        ({"per": "session", "period": "month", "timezone": "Europe/Paris"}, [("acme", "root", "2030-02")]),
        ({"per": "target"}, [("acme", "a-1", ""), ("acme", "b-2", "")]),
    ],
)
def test_accounts(terms, accounts):
    policy = Policy(budgets=[Budget("pay*", sum="lines.price", limit=9, id="b", **terms)])
    fields = {"principal": ANN, "session_ids": ("child", "root"), "targets": ("A-1", "a-1 ", "B-2")}
    action = call({"lines": [{"price": 0.1}, {"price": 1000.2}]}, ("pay", "pay.out"), now=NIGHT, **fields)
    with localcontext(prec=2):
        charges = [each.charge for each in policy.charges(action)]
    assert charges == [
        Charge(Account("b", *account), Decimal("1000.3"), Decimal(9), terms.get("per") == "target")
        for account in accounts
    ]


@pytest.mark.parametrize(
    ("per", "amount", "why"),
    [
        ("store", -1, "amount -1 is negative"),
        ("store", [5, -1], "is negative"),
        ("store", None, "amount is missing"),
        ("store", float("inf"), "not a finite number"),
        ("store", Decimal("1e-999999"), "too many digits"),
        *[(per, 1, f"has no {per}") for per in ("tenant", "principal", "session", "target")],
    ],
)
def test_a_call_that_cannot_be_charged_is_denied(per, amount, why):
    denial = Policy(budgets=[Budget("pay", sum="amount", limit=9, per=per)]).charges(call({"amount": amount}))
    assert denial.verdict == "deny"
    assert why in denial.reason


def test_a_charge_explains_itself():
    (charge,) = REFUNDS.charges(call({"amount": 700}, principal=ANN))
    assert charge.explain(Decimal(1800)) == "3,200 of today's 5,000 is left."
    assert charge.explain(Decimal(4300)) == "700 of today's 5,000 is left."
    assert charge.explain(Decimal(4800)) == "700 is over the 200 that is left of today's 5,000."
    (count,) = Policy(budgets=[Budget("pay", limit=5, period="hour")]).charges(call())
    assert count.explain(Decimal(2)) == "3 of this hour's 5 calls are left."
    assert count.explain(Decimal(6)) == "None of this hour's 5 calls is left."
    assert (REFUNDS.uses_store, Policy().uses_store, REFUNDS.charges(call(effects=("a",)))) == (
        True,
        False,
        (),
    )


def test_ids_follow_the_terms_that_matter():
    assert Budget("pay", limit=1).id == Budget("pay", limit=2, over="ask").id == "b_934eb104fa1db74f"
    others = [{}, {"sum": "a"}, {"per": "tenant"}, {"period": "day"}]
    assert len({Budget("pay", limit=1, **terms).id for terms in others}) == 4
    grant = Grant("pay", when={"a": {"min": 0, "max": 50}, "b": {"in": ["x", "y"]}})
    assert grant == Grant("pay", when={"b": {"in": ["y", "x"]}, "a": {"max": "50.0", "min": 0.0}})
    assert grant.id == "g_eef780584beda0ac"
    assert len({grant.id, Grant("pay").id, Grant("pay", after_untrusted=True).id}) == 3


def test_rules_survive_copying_and_a_plain_policy_has_no_new_key():
    exact = Budget("pay", sum="a", limit=Decimal("0.12345678901234567890123"), timezone="Asia/Tokyo")
    policy = dataclasses.replace(
        REFUNDS, budgets=[exact, Budget("a", limit=0)], mode="observe", distrust="file.read"
    )
    policy.decide(call(), NATIVE)
    assert Policy.from_dict(json.loads(json.dumps(policy.to_dict()))) == policy
    assert pickle.loads(pickle.dumps(policy)) == copy.deepcopy(policy) == policy
    assert hash(policy) == hash(copy.deepcopy(policy))
    assert list(Policy().to_dict()) == ["grants", "deny", "strict", "approval_ttl", "matrices"]
    assert list(Grant("a").to_dict()) == ["effect", "id"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grant("a", when={}), "maps arguments to tests"),
        (lambda: Grant("a", when={"x": 5}), "needs tests"),
        (lambda: Grant("a", when={"x": {"maxx": 5}}), "Did you mean 'max'"),
        (lambda: Grant("a", when={"x": {"max": None}}), "must be a number"),
        (lambda: Grant("a", when={"x": {"max": float("inf")}}), "must be a number"),
        (lambda: Grant("a", when={"x": {"min": 2, "max": 1}}), "no value can pass"),
        (lambda: Grant("a", when={"x": {"not_in": []}}), "empty list"),
        (lambda: Grant("a", when={"x[0]": {"max": 1}}), "dotted path"),
        (lambda: Grant("a", after_untrusted="no"), "true or false"),
        (lambda: Review("a", approvers=0), "how many people"),
        (lambda: Review("a", roles="lead, finance"), "comma"),
        (lambda: Budget("a", limit=-1), "negative"),
        (lambda: Budget("a", limit=1.5), "counts calls"),
        (lambda: Budget("a", limit=1, period="daily"), "period cannot be 'daily'"),
        (lambda: Budget("a", limit=1, timezone="Europe/Pariss"), "Did you mean 'Europe/Paris'"),
        (lambda: Policy(budgets=[Budget("a", limit=1), Budget("a", limit=2)]), "Two budgets"),
        (lambda: Policy(untrusted=True), "untrusted cannot be"),
        (lambda: Policy(distrust="file.read"), "Set untrusted to 'ask'"),
        (lambda: Policy.from_dict({"reviews": [{"effect": "a", "roles": None}]}), r"reviews\[0\].*is blank"),
        (lambda: Policy.from_dict({"budgets": [{"effect": "a"}]}), "needs the key 'limit'"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()


def refund(
    amount: Decimal,
    note: str | None,
    order: Order,
    currency: Literal["EUR", "USD"],
    extra: dict,
    counts: list[int],
): ...


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Grant("pay", when={"amount": {"max": 1}, "order.lines.unitPrice": {"min": 0}}), None),
        (
            Grant("pay", when={"note": {"matches": "a*"}, "extra.a.b": {"max": 1}, "counts": {"in": [1]}}),
            None,
        ),
        (Grant("other", when={"nothing": {"max": 1}}), None),
        (Budget("p*", sum="amount", limit=1), None),
        (
            Grant("pay", when={"amout": {"max": 1}}),
            "no tool with that effect has .refund.. Did you mean 'amount'",
        ),
        (Deny("pay", when={"order.lines.unit_price": {"max": 1}}), "Did you mean 'order.lines.unitPrice'"),
        (Review("pay", when={"note": {"max": 1}}), "needs a number, but the argument is text"),
        (Grant("pay", when={"counts": {"matches": "1*"}}), "needs text, but the argument is a number"),
        (Grant("pay", when={"order": {"in": ["a"]}}), "Name one of its fields"),
        (Deny("pay", when={"currency": {"in": ["EURO"]}}), "none of its choices can pass"),
        (Budget("pay", sum="note", limit=1), "adds up 'note'"),
        (Budget("pay", sum="total", limit=1), "names the argument 'total'"),
    ],
)
def test_rules_are_checked_against_the_tools(rule, message):
    key = {Grant: "grants", Deny: "deny", Review: "reviews", Budget: "budgets"}[type(rule)]
    tools = [("refund", ("pay",), Tool(refund).definition.parameters_json_schema)]
    if message is None:
        assert Policy(**{key: [rule]}).check_tools(tools) is None
    else:
        with pytest.raises(UserError, match=message):
            Policy(**{key: [rule]}).check_tools(tools)


def test_among_many_grants_the_first_that_fits_alone_is_used():
    rng = random.Random(3)
    tests = [
        {"max": 0.1},
        {"min": 2},
        {"min": 1, "max": 3},
        {"in": ["a", "2"]},
        {"in": [2]},
        {"not_in": ["a"]},
    ]
    values = [0.1, 1, 2, 5, "2", "a", "A", None, [], [1, 2], ["a"], True, float("nan")]

    def grant():
        when = {path: rng.choice(tests) for path in rng.sample("xy", rng.randint(1, 2))}
        return Grant("pay", targets=rng.choice([None, None, "A-1", ["A*", "B-?"], "*2", "[AB]-1"]), when=when)

    def used(grants, action):
        return Policy(grants).decide(action, matrix_for("native")).grants

    allowed = 0
    for _ in range(40):
        grants = [grant() for _ in range(8)]
        for _ in range(8):
            targets = tuple(rng.sample(["A-1", "B-1", "C-2"], rng.randrange(3)))
            args = {"x": rng.choice(values), "y": rng.choice(values)}
            action = Action(tool_name="pay", effects=("pay",), targets=targets, args=args)
            expected = next(filter(None, (used([each], action) for each in grants)), ())
            assert used(grants, action) == expected
            allowed += bool(expected)
    assert 50 < allowed < 270
