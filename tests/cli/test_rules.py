"""Repeats, reviews, principals, stored grants and new versions of an agent, from the command line."""

import json
from pathlib import Path

import pytest

from tests.cli.conftest import SPEC, TOOLS
from turnbuckle.gate import CallDenied, CallWaiting, Gate
from turnbuckle.testing import Call, Reply

RUN = ("run", "agent.yaml", "Refund it", "--session", "s1")
REFUND = Call("refund", {"order_id": "A-17"})
LOST = Call("refund", {"order_id": "lost"})
ANN = ("--principal", "ann", "--tenant", "acme")
REVIEWED = "policy: {reviews: [{effect: payments.refund, roles: [lead], approvers: 2}]}"


def lead(name):
    return "--principal", name, "--tenant", "acme", "--role", "lead"


@pytest.fixture
def in_doubt(cli, api, add_to_spec):
    """A granted refund of the order "lost" has paid and then raised."""
    add_to_spec("policy: {grants: [{effect: payments.refund, targets: [lost]}]}")
    api.add(LOST)
    assert cli(*RUN).status == 1


def test_a_failed_turn_s_reason_is_shown_later(cli, in_doubt):
    reason = "TimeoutError: The bank's reply was lost."
    assert f"reason: {reason}" in cli("sessions", "show", "s1").out
    assert f"a call is in doubt; {reason}" in cli("sessions").out
    assert cli("sessions", "--json").json[0]["reason"] == reason
    assert cli("sessions", "show", "s1", "--json").json["reason"] == reason


def test_every_screen_shows_a_repeat_and_only_its_id_approves_it(cli, api, in_doubt, ledger):
    api.add(Reply(calls=[Call("refund", {"order_id": "lost", "note": "again"}), REFUND]), "Done.")
    asked = cli("resume", "s1")
    for screen in (asked.err, cli("pending").out, cli("sessions", "show", "s1").out):
        assert "would REPEAT an earlier attempt" in screen
        assert 'repeats: a call with {"order_id": "lost"' in screen
        assert "It failed, but may have taken effect first." in screen

    assert "A-17" in cli("approve", "s1", "--all").out
    for unnamed in (["--all"], []):
        assert "name the call by its id" in cli("approve", "s1", *unnamed).err
    assert "repeats an earlier attempt" in cli(*asked.command("approve"), "--always").err
    assert (cli("resume", "s1").status, len(ledger())) == (3, 2)

    assert "That repeats a call with" in cli(*asked.command("approve")).out
    assert (cli("resume", "s1").out, len(ledger())) == ("Done.\n", 3)
    assert all(status in cli("receipts").out for status in ("failed (in doubt)", "passed (repeat)"))


def test_a_repeat_of_a_once_target_is_called_that_in_its_question_and_in_a_replay(
    cli, api, add_to_spec, shop
):
    (shop / "tools.py").write_text(TOOLS.replace("@tool(effects=", "@tool(once=True, effects="))
    add_to_spec("policy: {grants: [{effect: payments.refund}]}")
    api.add(REFUND, Call("refund", {"order_id": "A-17", "amount": 6}))
    assert "repeats: a call on the same target in session s1." in cli(*RUN).err
    assert "It repeated an earlier attempt." in cli("policy", "replay", "agent.yaml", "--all").out


def test_a_review_takes_the_right_people_and_shows_their_votes(cli, api, add_to_spec, ledger):
    add_to_spec(REVIEWED)
    api.add(REFUND, "Done.")
    asked = cli(*RUN, *ANN)
    assert "asker:   ann of acme" in asked.err
    assert "review:  Two people with the role lead must approve.\n  votes:   none yet" in asked.err
    for who, refusal in [
        ((), "names no principal"),
        (asked.command("approve")[3:], "no such role"),
        (lead("ann"), "asked for this call"),
        (("--principal", "bo", "--role", "lead"), "another tenant"),
        ((*lead("bo"), "--by", "cy"), "leave --by out"),
        ((*lead("bo"), "--always"), "under review"),
    ]:
        refused = cli("approve", "s1", *who)
        assert (refused.status, refusal in refused.err) == (2, True), refused.err

    assert cli("approve", "s1", *lead("bo")).out.startswith("Voted for refund")
    assert cli("approve", "s1", *lead("bo")).out == "It already had that answer.\n"
    assert "votes:   bo" in cli("pending").out
    assert cli("approve", "s1", *lead("cy")).out.startswith("Approved refund")
    assert (cli("resume", "s1").out, ledger()) == ("Done.\n", ["5"])
    [receipt] = cli("receipts", "--json").json
    assert (receipt["requested_by"], receipt["answered_by"]) == ("ann", ["bo", "cy"])


def test_another_tenant_can_neither_continue_nor_deny(cli, api):
    api.add(REFUND)
    cli(*RUN, *ANN)
    journal = cli("sessions", "export", "s1").out
    for command in [(*RUN, "--model", "test"), ("resume", "s1", "--model", "test"), ("deny", "s1")]:
        assert "another tenant" in cli(*command, "--tenant", "other").err
    assert cli("sessions", "export", "s1").out == journal
    assert cli("deny", "s1", *lead("bo")).out.startswith("Denied")


def test_a_question_names_untrusted_sources_and_budgets(cli, api, add_to_spec, shop):
    (shop / "tools.py").write_text(TOOLS.replace("def look_up", "@tool(untrusted=True)\ndef look_up"))
    budget = "{effect: payments.refund, sum: amount, limit: 1, over: ask, id: petty}"
    add_to_spec(f"policy: {{untrusted: ask, budgets: [{budget}]}}")
    api.add(Call("look_up", {"order_id": "A-17"}), REFUND)
    shown = cli(*RUN).err
    assert "read:    untrusted text from look_up" in shown
    assert "budget:  approving goes past petty" in shown


@pytest.mark.parametrize(("terms", "elsewhere"), [([], 3), (["--scope", "tenant", "--days", "2"], 0)])
def test_always_stores_the_grant_that_it_names(cli, api, ledger, terms, elsewhere):
    api.add(REFUND, REFUND, "Done.", REFUND, "Done.")
    cli(*RUN)
    assert "Add --always" in cli("approve", "s1", "--days", "2").err
    said = cli("approve", "s1", "--always", *terms).out
    assert 'Stored a grant for refund on "A-17", whatever its other arguments' in said
    assert ("for 2 days" if terms else "in this session, for 30 days") in said
    assert (cli("resume", "s1").out, ledger()) == ("Done.\n", ["5", "5"])
    assert cli("run", "agent.yaml", "Again").status == elsewhere


def test_an_unattended_run_denies_what_would_ask_and_carries_on(cli, api, ledger):
    Path("desk.yaml").write_text("model: openai-chat:small\nhandoffs: [agent.yaml]")
    api.add(Call("transfer_to_shop"), REFUND, "I could not.", "Left for a person.")
    ran = cli("run", "desk.yaml", "Refund it", "--unattended", "--json")
    assert (ran.status, ran.json["output"], ledger()) == (0, "Left for a person.", [])
    assert "unattended" in api.requests[2].tool_results[0]
    assert ("refund", "denied") in [(r["tool_name"], r["status"]) for r in ran.json["receipts"]]


@pytest.mark.slow
@pytest.mark.parametrize("delegated", [False, True])
def test_an_unattended_run_gets_through_any_number_of_sequential_calls(cli, api, shop, ledger, delegated):
    (shop / "tools.py").write_text(TOOLS.replace("@tool(effects=", "@tool(sequential=True, effects="))
    Path("desk.yaml").write_text("model: openai-chat:small\nhandoffs: [agent.yaml]")
    many = Reply(calls=[Call("refund", {"order_id": f"A-{number}"}) for number in range(101)])
    api.add(*([Call("transfer_to_shop"), many, "I could not."] if delegated else [many]), "Left undone.")
    ran = cli("run", "desk.yaml" if delegated else "agent.yaml", "Refund them", "--unattended", "--json")
    assert (ran.status, ran.json["output"], ledger()) == (0, "Left undone.", [])
    assert [each["status"] for each in ran.json["receipts"]].count("denied") == 101


def test_an_unattended_run_repeats_nothing_and_needs_no_flag_to_be_resumed(cli, api, in_doubt, ledger):
    api.add(LOST, "Gave up.", Call("survey"), "Thanks.")
    assert (cli("resume", "s1", "--unattended").out, len(ledger())) == ("Gave up.\n", 1)
    waiting = cli(*RUN, "--unattended")
    cli(*waiting.command("report"))
    assert (waiting.status, cli("resume", "s1").out) == (3, "Thanks.\n")


def test_a_gate_s_session_is_listed_and_answered_without_an_agent(cli):
    gate, store, paid = Gate(store="gate.db"), ("--store", "gate.db"), []

    @gate.guard(effects=["payments.refund"], target="order")
    def refund(order: str) -> None:
        paid.append(order)

    with gate.session("t1"):
        for order in ("A", "B"):
            with pytest.raises(CallWaiting):
                refund(order)
        first, second = (call["id"] for call in cli("pending", "--json", *store).json)
        screens = [("pending",), ("pending", "t1"), ("sessions", "show", "t1")]
        for arguments in [*screens, ("approve", first), ("deny", second), ("resume", "t1")]:
            ran = cli(*arguments, *store)
            assert "when it makes th" in ran.out + ran.err
            assert "turnbuckle resume" not in ran.out + ran.err
        assert "(gate)" in cli("sessions", *store).out
        refund("A")
        with pytest.raises(CallDenied):
            refund("B")
    assert paid == ["A"]


CHANGES = {
    "none": (TOOLS, None, 0),
    "a new optional parameter": (TOOLS.replace("amount: int = 5", "amount: int = 5, why: str = ''"), None, 3),
    "a new required parameter": (TOOLS.replace('note: str = ""', "note: str"), "note", 2),
    "a renamed tool": (TOOLS.replace("@tool(", "@tool(name='pay_back', "), "no tool named 'refund'", 2),
}
"""The new tools, what the check says, and the status of `resume`. At 3 the call is kept, and asks again."""


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("delegated", [False, True])
def test_a_new_version_is_checked_as_resume_would_check_it(cli, api, shop, ledger, change, delegated):
    tools, problem, status = CHANGES[change]
    (new := shop / "new").mkdir()
    (new / "v2.py").write_text(tools.replace("Path(__file__).with_name", "Path"))
    (new / "agent.yaml").write_text(SPEC.replace("tools.py", "v2.py"))
    for folder in (shop, new):
        (folder / "desk.yaml").write_text("name: desk\nmodel: openai-chat:small\nhandoffs: [agent.yaml]")
    spec = "desk.yaml" if delegated else "agent.yaml"
    api.add(*[Call("transfer_to_shop")] * delegated, REFUND, "Done.", "Done.")
    cli("run", spec, "Refund it", "--session", "s1")

    for _ in ("while it waits", "once it is approved"):
        checked = cli("pending", "--check", new / spec)
        assert (checked.status, problem is None or problem in checked.out) == (int(bool(problem)), True)
        assert checked.out.endswith(f"{int(bool(problem))} of 1 waiting calls cannot run on this version.\n")
        cli("approve", "s1")
    assert (cli("resume", "s1", new / spec).status, ledger()) == (status, [] if status else ["5"])


def test_the_check_says_what_it_could_not_check_and_skips_what_will_not_run(cli, api, add_to_spec):
    add_to_spec("capabilities: [Todo]")
    api.add(REFUND)
    cli(*RUN)
    add_to_spec("")
    assert "began with Todo" in cli("pending", "--check", "agent.yaml").out
    Path("other.yaml").write_text("name: other\ncapabilities: [Todo, MCP: {command: no-such-program}]")
    assert "other agents are not checked: shop" in cli("pending", "--check", "other.yaml").err
    named = cli("pending", "s1", "--check", "other.yaml", "--json")
    assert (named.status, named.json[0]["verdict"]) == (0, "unchecked")
    cli("deny", "s1")
    assert cli("pending", "--check", "agent.yaml").status == 0


def test_plan_says_which_rules_decide_and_why(cli, add_to_spec):
    policy = {
        "grants": [{"effect": "payments.refund", "when": {"amount": {"max": 50}}, "id": "small"}],
        "deny": ["shell.*", {"effect": "payments.*", "when": {"amount": {"min": 9000}}}],
        "reviews": [{"effect": "payments.refund", "roles": ["lead"]}],
    }
    add_to_spec(f"policy: {json.dumps(policy)}")
    lines = [line.strip() for line in cli("plan", "agent.yaml").out.splitlines()]
    at = next(index for index, line in enumerate(lines) if line.startswith("refund "))
    assert lines[at : at + 5] == [
        "refund (payments.refund): runs where a grant covers it, else asks, "
        "unless a denial or a budget stops it",
        'deny payments.*, when {"amount": {"min": 9000}}',
        'grant small: payments.refund, when {"amount": {"max": 50}}',
        'review payments.refund, roles ["lead"], approvers 1',
        "Otherwise: No grant allows payments.refund, so it needs approval.",
    ]


@pytest.mark.parametrize(
    ("call", "fate"), [(Call("transfer_to_helper"), "runs"), (Call("look_up", {"order_id": "A"}), "asks")]
)
def test_plan_agrees_with_the_gate_under_a_strict_policy(cli, api, add_to_spec, call, fate):
    Path("helper.yaml").write_text("name: helper\nmodel: test")
    add_to_spec("handoffs: [helper.yaml]\npolicy: {strict: true}")
    planned = {tool["name"]: tool for tool in cli("plan", "agent.yaml", "--json").json["tools"]}[call.name]
    api.add(call, "Done.")
    ran = cli(*RUN, "--json").json
    assert (planned["a_call"], ran["status"]) == (fate, "completed" if fate == "runs" else "suspended")
    assert [question["reason"] for question in ran["pending"]] == [planned["why"]] * (fate == "asks")
