import random
from email import message_from_string
from email.policy import default
from email.utils import getaddresses

import pytest

from turnbuckle.exceptions import TurnbuckleWarning
from turnbuckle.policy import Action, Deny, Grant, Policy, matrix_for

INSIDE = [
    "ann@acme.example",
    "ann.o'lee+x@ACME.example",
    "ann@acme.example,bo@acme.example",
    'Ann Lee <ann@acme.example>; "Li, Bo" <bo@acme.example>, ',
]
OUTSIDE = [
    "x@other.example,ann@acme.example",
    "ann@acme.example;x@other.example",
    "x@other.example ann@acme.example",
    "root,ann@acme.example",
    "x@other.example\nCc: ann@acme.example",
    "ann@acme.example <x@other.example>",
    "<x@other.example>ann@acme.example",
    "x@other.example(ann@acme.example",
    '"x@other.example"@acme.example',
    "x%other.example@acme.example",
    "other.example!x@acme.example",
    "=?utf-8?q?x=40other.example=2C?=@acme.example",
    "x\uff20other.example\uff0cann@acme.example",
    "-oQx@acme.example",
    "ann@acme.example.other.example",
    "ann@notacme.example",
    "",
]


def verdict(policy, to, effect="mail.send"):
    action = Action(tool_name="send", effects=(effect,), targets=(to,), args={"to": to})
    return policy.decide(action, matrix_for("native")).verdict


def admitted(grant, targets):
    return [to for to in targets if verdict(Policy([grant]), to, grant.effect) == "allow"]


@pytest.mark.parametrize("effect", ["mail.send", "calendar.invite"])
@pytest.mark.parametrize(
    "terms", [{"targets": "*@acme.example"}, {"when": {"to": {"matches": "*@acme.example"}}}]
)
def test_every_recipient_must_match(effect, terms):
    assert admitted(Grant(effect, **terms), INSIDE + OUTSIDE) == INSIDE


def test_each_recipient_may_match_another_pattern():
    grant = Grant("mail.send", targets=["bo@other.example", "*@*.acme.example", "*@bücher.example", "ops@*"])
    good = ["bo@other.example, a@eu.acme.example", "a@xn--bcher-kva.example", "a@BÜCHER.example", "ops@x"]
    assert admitted(grant, [*good, "a@acme.example", "Bo@other.example", "ops@x,y@z"]) == good


HIDDEN = [
    "CEO@acme.example",
    "ceo+x@acme.example",
    "ceo@acme.example.",
    "ceo@acme.example, ann@acme.example",
    "Boss <ceo@acme.example>",
    "to:ceo@acme.example",
    '"ceo"@acme.example',
]


@pytest.mark.parametrize("targets", [None, "*@acme.example"])
def test_an_excluded_recipient_cannot_hide(targets):
    grant = Grant("mail.send", targets=targets, exclude="ceo@acme.example")
    assert admitted(grant, [*HIDDEN, "ann@acme.example"]) == ["ann@acme.example"]


@pytest.mark.parametrize("test", [{"in": ["ceo@acme.example"]}, {"matches": "ceo@*.example"}])
def test_a_denied_recipient_cannot_hide(test):
    policy = Policy([Grant("mail.send")], deny=[Deny("mail.send", when={"to": test})])
    assert {verdict(policy, to) for to in HIDDEN} == {"deny"}
    assert verdict(policy, "ann@acme.example, bo@acme.example") == "allow"


def test_other_text_with_an_at_sign_is_still_text():
    grant = Grant("deploy", targets=["left-pad@*", "git@host.example:acme/*", "#*", "*@acme.example"])
    good = ["left-pad@^1.2 || 2", "git@host.example:acme/a", "#general", "user:ann@acme.example"]
    assert admitted(grant, good) == good


def test_python_s_mail_parsers_find_no_other_recipient():
    rng, grant = random.Random(1), Grant("mail.send", targets="*@acme.example")
    pieces = [*["ann@acme.example", "<bo@acme.example>", ", "] * 4, "x@other.example", "x", *' ,;:<>"()@.\\']
    texts = {"".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(8000)}
    allowed = admitted(grant, sorted(texts))
    assert len(allowed) > 50
    for text in allowed:
        header = message_from_string(f"To: {text}\n\n", policy=default)["To"]
        found = [each.addr_spec for each in header.addresses] + [to for _, to in getaddresses([text]) if to]
        assert all(to.endswith("@acme.example") for to in found), text


def test_mail_to_any_other_domain_can_be_denied():
    outside = Deny("mail.send", when={"to": {"not_matches": "*@acme.example"}})
    policy = Policy([Grant("mail.send")], deny=[outside])
    assert {verdict(policy, to) for to in INSIDE} == {"allow"}
    assert {verdict(policy, to) for to in OUTSIDE} == {"deny"}


@pytest.mark.parametrize(
    ("to", "reason"),
    [
        (["ann@acme.example", "x@other.example"], "'x@other.example' does not match '*@acme.example'"),
        (None, "is missing"),
    ],
)
def test_a_denial_of_other_domains_says_why(to, reason):
    policy = Policy.from_dict({"deny": [{"effect": "m", "when": {"to": {"not_matches": "*@acme.example"}}}]})
    decision = policy.decide(Action(tool_name="send", effects=("m",), args={"to": to}), matrix_for("native"))
    assert decision.verdict == "deny"
    assert reason in decision.reason


def test_a_recipient_cannot_hide_from_a_grant_for_everyone_else():
    grant = Grant("mail.send", when={"to": {"not_matches": "ceo@acme.example"}})
    assert admitted(grant, [*HIDDEN, "ann@acme.example"]) == ["ann@acme.example"]


@pytest.mark.parametrize(("test", "right"), [("in", "`matches`"), ("not_in", "`not_matches`")])
def test_a_pattern_among_literal_values_gets_a_warning(test, right):
    with pytest.warns(TurnbuckleWarning, match=rf"'\*@acme.example' literally.*{right}"):
        Deny("mail.send", when={"to": {test: ["bo@other.example", "*@acme.example"]}})
