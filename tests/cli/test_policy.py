"""`policy check`, `test` and `replay`, and the commands for stored grants and budgets."""

import asyncio
import re
import shlex
import shutil
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from textwrap import indent

import pytest

from turnbuckle import Agent, Grant, Policy, ToolApproved, ToolDenied, ToolFailed, tool
from turnbuckle.gate import Gate
from turnbuckle.policy import Principal
from turnbuckle.store import Account, Charge, StoredGrant, open_store
from turnbuckle.testing import Call
from turnbuckle.turn.journal import ValueSet

RULES = """\
grants:
  - {effect: payments.refund, when: {amount: {min: 0, max: 50}}, id: small}
  - {effect: shell.execute, targets: [pytest*]}
  - {effect: mail.send, when: {to: {from_user: true}}, after_untrusted: true}
reviews:
  - {effect: payments.refund, when: {amount: {max: 1000}}, roles: [lead]}
  - {effect: payments.refund, roles: [lead, finance], approvers: 2}
budgets:
  - {effect: payments.refund, sum: amount, limit: 5000, per: tenant, period: day, id: daily}
untrusted: ask
"""
TOOLS = """\
tools:
  "*refund": {effects: [payments.refund], target: order_id}
  Bash: {effects: [shell.execute], target: command}
"""


@pytest.fixture(autouse=True)
def _policy(shop):
    Path("policy.yaml").write_text(RULES + TOOLS)


def test_check_explains_a_call(cli):
    call = ("shop_refund", '{"order_id": "A-17", "amount": 700}')
    assert cli("policy", "check", "policy.yaml", *call, "--tenant", "acme", "--spent", 1800).out == (
        "ask: No grant allows payments.refund (grant small: amount 700 is over the 50 that runs alone), "
        "so it needs approval. 3,200 of today's 5,000 is left. One person with the role lead must approve.\n"
        '  effects: payments.refund\n  targets: "A-17"\n'
    )
    denied = cli("policy", "check", "policy.yaml", *call, "--tenant", "acme", "--spent", 4500, "--json").json
    assert denied["verdict"] == "deny"
    assert denied["reason"] == "700 is over the 500 that is left of today's 5,000."
    assert "has no tenant" in cli("policy", "check", "policy.yaml", *call).out
    assert "grants: 3, deny: 0" in cli("policy", "check", "policy.yaml").out


def test_check_takes_an_agent_and_validates_the_arguments(cli, add_to_spec, ledger):
    add_to_spec(f"policy:\n  mode: observe\n{indent(RULES, '  ')}")
    check = ("policy", "check", "agent.yaml", "refund")
    by_default = cli(*check, '{"order_id": "A-17"}', "--tenant", "acme")
    assert by_default.out.startswith("allow: Grant small allows")
    assert "only observes" in by_default.err
    assert cli(*check, '{"order_id": "A", "amount": 51}', "--tenant", "acme").out.startswith("ask: ")
    assert "does not take these arguments" in cli(*check, "{}").err
    assert ledger() == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["policy.yaml", "bash"], "Did you mean 'Bash'?"),
        (["policy.yaml", "Bash", "{command: ls}"], "a JSON object"),
        (["policy.yaml", "Bash", "--spent", "1,000"], "must be a number"),
        (["policy.yaml", "--target", "x"], "Name the call's tool"),
        (["policy.yml"], "Did you mean 'policy.yaml'?"),
    ],
)
def test_check_refuses_what_it_cannot_decide(cli, arguments, words):
    ran = cli("policy", "check", *arguments)
    assert (ran.status, words in ran.err) == (2, True), ran.err


CASES = """\
- {tool: refund, args: {amount: 50}, tenant: acme, expect: allow}
- {tool: refund, args: {amount: 50}, tenant: acme, after_untrusted: true, expect: ask}
- {tool: refund, args: {amount: 1001}, tenant: acme, expect: ask, roles: [finance, lead], approvers: 2}
- {tool: refund, args: {amount: 1}, tenant: acme, spent: 4999.5, expect: deny}
- {tool: Bash, args: {command: "pytest 2>&1"}, expect: allow}
- {tool: Bash, args: {command: "pytest ${LANG}"}, expect: ask}
- {effects: mail.send, args: {to: a@b.example}, prompt: Mail a@b.example., expect: allow}
- {effects: shell.execute, targets: pytest, runtime: claude, expect: deny}
"""


def test_test_names_each_case_that_differs(cli):
    Path("cases.yaml").write_text(CASES)
    ran = cli("policy", "test", "policy.yaml", "cases.yaml")
    assert (ran.status, ran.out) == (0, "8 passed, 0 failed.\n")
    Path("cases.yaml").write_text(
        "- {name: a big one, tool: refund, args: {amount: 51}, tenant: acme, expect: allow}\n"
        "- {tool: refund, args: {amount: 51}, tenant: acme, expect: ask, roles: finance}\n"
        f"- {{tool: refund, args: {{amount: 51}}, tenant: acme, expect: ask, approvers: 2}}\n{CASES}"
    )
    ran = cli("policy", "test", "policy.yaml", "cases.yaml")
    assert ran.status == 1
    assert [line.partition(". ")[0] for line in ran.out.splitlines()] == [
        "cases.yaml:1: a big one: expected allow, got ask",
        "cases.yaml:2: refund: expected the roles [finance], got [lead]",
        "cases.yaml:3: refund: expected approvers: 2, got 1",
        "8 passed, 3 failed.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "List the cases"),
        (f"{CASES}- tool: refund", "cases.yaml:9: [8]: The key 'expect' is missing"),
        (f"{CASES}- {{tool: refund, expect: alow}}", "Did you mean 'allow'?"),
        (f"{CASES}- {{tool: other, expect: ask}}", "cases.yaml:9: [8]: The effects of the tool 'other'"),
        ("- {tool: refund, expect: allow, roles: lead}", "Only a call that asks"),
    ],
)
def test_a_mistake_in_the_cases_is_no_failed_case(cli, text, words):
    Path("cases.yaml").write_text(text)
    ran = cli("policy", "test", "policy.yaml", "cases.yaml")
    assert (ran.status, ran.out, words in ran.err) == (2, "", True), ran.err


@tool(effects=["pay"], target="order")
def pay(order: str, amount: int = 10, token: str = "") -> str:
    if order == "closed":
        raise ToolFailed("The order is closed.")
    return "paid"


@tool(effects=["network.access"])
def fetch() -> str:
    return "a page"


@tool(effects=["pay"], requires_approval=True)
def close_account(amount: int = 0) -> str:
    return "closed"


@pytest.fixture
def history(api):
    """Runs a session that makes these calls one by one, and gives every question one answer."""

    def history(session, policy, *calls, answer=None, prompt="Go"):
        api.add(*calls, "Done.")
        agent = Agent(
            "openai-chat:small", tools=[pay, fetch, close_account], policy=policy, store="sqlite:///h.db"
        )
        result = agent.run_sync(prompt, session_id=session)
        while answer and result.pending:
            result = agent.resume_sync(session, {result.pending[0].id: answer})

    return history


def replayed(cli, policy):
    Path("new.yaml").write_text(policy)
    calls = cli("policy", "replay", "new.yaml", "--store", "h.db", "--all", "--json").json
    return [(call["was"], call["would_be"]) for call in calls]


def paying(order, amount):
    return Call("pay", {"order": order, "amount": amount})


@pytest.mark.slow
def test_replay_keeps_its_own_books_across_sessions(cli, history):
    free = Policy([Grant("pay")])
    history("b", free, paying("A", 40), paying("closed", 40), paying("B", 55))
    history("a", Policy(), paying("C", 60), answer=ToolDenied())
    history("c", free, paying("D", 10), Call("pay", {"order": "E", "amount": 5}))
    rules = """
        grants: [{effect: pay, when: {amount: {max: 50}}}]
        budgets: [{effect: pay, sum: amount, limit: 100}]
    """
    assert replayed(cli, rules) == [
        ("allow", "allow"),
        ("allow", "allow"),  # it failed, so its 40 are given back
        ("allow", "ask"),
        ("ask", "deny"),
        ("allow", "deny"),
        ("allow", "allow"),  # the denied ones cost nothing
    ]
    *rows, summary = cli("policy", "replay", "new.yaml", "--store", "h.db").out.splitlines()
    assert summary == "3 of 6 stored calls would change (allow to ask: 1, ask to deny: 1, allow to deny: 1)."
    assert rows[-1].endswith("10 is over the 5 that is left of the budget's 100.")
    limited = replayed(cli, "grants: [{effect: pay, max_uses: 4}]")
    assert [verdict for _, verdict in limited] == ["allow"] * 4 + ["ask"] * 2


@pytest.mark.slow
def test_replay_of_the_same_policy_changes_nothing(cli, history):
    Path("same.yaml").write_text("grants: [{effect: pay, targets: [A]}]\ndeny: [network.*]")
    same = Policy.from_file("same.yaml")
    calls = [paying("A", 1), paying("B", 1), Call("fetch", {}), Call("close_account", {})]
    history("s", same, *calls, answer=ToolApproved())
    history("t", Policy([Grant("pay")]), Call("close_account", {}))
    ran = cli("policy", "replay", "same.yaml", "--store", "h.db")
    assert ran.out == "0 of 5 stored calls would change.\n"
    assert replayed(cli, "grants: [{effect: pay}]")[-1] == ("ask", "ask")
    Path("same.yaml").write_text(Path("same.yaml").read_text() + "\nreviews: [{effect: pay, roles: lead}]")
    assert "(ask other people: 3)" in cli("policy", "replay", "same.yaml", "--store", "h.db").out


@pytest.mark.slow
def test_replay_reads_prompts_untrusted_text_and_the_arguments_of_denied_calls(cli, history):
    free = Policy([Grant("*")])
    history("s", free, paying("X", 1), Call("fetch", {}), paying("A-1", 1), paying("X", 2), prompt="Pay A-1.")
    history("t", Policy(deny="pay"), Call("pay", {"order": "Y", "token": "t1"}))
    rules = """
        untrusted: ask
        grants:
          - {effect: network.access}
          - {effect: pay, targets: X}
          - {effect: pay, when: {order: {from_user: true}}, after_untrusted: true}
          - {effect: pay, when: {amount: {min: 10}, token: {in: [t1]}}}
    """
    assert replayed(cli, rules) == [*[("allow", "allow")] * 3, ("allow", "ask"), ("deny", "allow")]


def test_replay_reads_a_store_of_the_first_format(cli):
    shutil.copy(Path(__file__).parents[1] / "store" / "format-1.db", "h.db")
    verdicts = replayed(cli, "deny: ['*']\nstrict: true")
    assert verdicts
    assert "allow" not in {would_be for _, would_be in verdicts}


@pytest.mark.slow
def test_check_and_replay_agree_with_a_real_turn(cli, api, add_to_spec, capsys):
    add_to_spec(f"store: h.db\npolicy:\n{indent(RULES, '  ')}")
    api.add(*(Call("refund", {"order_id": "A", "amount": amount}) for amount in (50, 700)))
    (asked,) = Agent.from_file("agent.yaml").run_sync("Go", principal=Principal("ann", tenant="acme")).pending
    call = ("refund", '{"order_id": "A", "amount": 700}', "--tenant", "acme", "--spent", 50)
    assert capsys.readouterr().out == "noise on import\n"
    checked = cli("policy", "check", "agent.yaml", *call, "--json")
    assert checked.status == 0, checked.err
    assert checked.json["reason"] == asked.reason
    assert cli("policy", "replay", "agent.yaml").out == "0 of 2 stored calls would change.\n"
    assert [line["left"] for line in cli("budgets", "agent.yaml", "--json").json] == [4950]


def test_replay_gives_observed_calls_with_no_agent_their_new_terms(cli):
    gate = Gate(Policy(mode="observe"), store="sqlite:///h.db")

    @gate.guard(effects=["mcp.call"])
    def shop_refund(order_id: str) -> None: ...

    with gate.session("s"):
        shop_refund("TEST-1")
        shop_refund("A-17")
    rules = f"{TOOLS}grants: [{{effect: payments.refund, targets: TEST-*}}]"
    assert replayed(cli, rules) == [("allow", "allow"), ("allow", "ask")]


def test_a_replay_that_finds_no_calls_names_its_store(cli, monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_STORE", "elsewhere.db")
    Path("p.yaml").write_text("mode: observe")
    ran = cli("policy", "replay", "p.yaml")
    assert ran.status == 0
    assert "elsewhere.db. To read another store, pass --store." in ran.err


def commit(*changes):
    async def write():
        store = open_store("kept.db")
        journal = await store.open("s")
        await journal.append([ValueSet("key", 1)], changes)
        await journal.close()
        await store.close()

    asyncio.run(write())


def test_stored_grants_are_listed_and_revoked(cli):
    now = datetime.now(UTC)
    terms = {"tool_name": "refund", "effects": ("pay",), "created_at": now, "expires_at": now + timedelta(1)}
    commit(
        StoredGrant(id="always_1", tenant="acme", by="bo", targets=("A-17\x1b[2J",), **terms),
        StoredGrant(id="always_2", tenant="other", session_id="s", digest="d", **terms),
    )
    store = ("--store", "kept.db")
    _, row = cli("grants", "--tenant", "acme", *store).out.splitlines()
    assert row.split()[:6] == ["always_1", "refund", "A-17\\u001b[2J", "acme", "any", "bo"]
    for wrong in (["always_1", "always_3"], ["always_1", "--tenant", "other"]):
        assert "nothing was revoked" in cli("grants", "revoke", *wrong, *store).err
    assert cli("grants", "revoke", "always_1", *store).out == "Revoked always_1\n"
    assert [grant["id"] for grant in cli("grants", "--json", *store).json] == ["always_2"]


def test_budgets_show_what_is_left(cli):
    today = f"{datetime.now(UTC):%Y-%m-%d}"
    amounts = {("acme", today): "1800.5", ("acme", "2020-01-01"): "7", ("big", today): "6000"}
    commit(*(Charge(Account("daily", tenant, "", day), Decimal(n)) for (tenant, day), n in amounts.items()))
    budgets = ("budgets", "policy.yaml", "--store", "kept.db")
    assert [row.split()[3:] for row in cli(*budgets).out.splitlines()[1:]] == [
        ["acme", today, "1,800.5", "5,000", "3,199.5"],
        ["big", today, "6,000", "5,000", "0"],
    ]
    assert [line["spent"] for line in cli(*budgets, "--tenant", "acme", "--all", "--json").json] == [
        7,
        1800.5,
    ]
    assert [line["left"] for line in cli(*budgets, "--tenant", "new", "--json").json] == [5000]


def test_the_guide_s_policy_does_what_it_says(cli):
    page = (Path(__file__).parents[2] / "docs" / "rules.md").read_text(encoding="utf-8")
    policy, *_, cases = re.findall(r"```yaml[^\n]*\n(.*?)```", page, re.DOTALL)
    command, printed = re.search(r"```console\n\$ turnbuckle (.*?)\n(.*?)```", page, re.DOTALL).groups()
    Path("policy.yaml").write_text(policy + TOOLS)
    Path("cases.yaml").write_text(cases)
    assert cli(*shlex.split(command)).out == printed
    assert cli("policy", "test", "policy.yaml", "cases.yaml").out == "3 passed, 0 failed.\n"
