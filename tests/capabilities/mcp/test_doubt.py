"""A server's tool that acts and then fails is never repeated unasked."""

import sys
from pathlib import Path

import pytest

from tests.capabilities.workspace.driving import calling, drive, results
from turnbuckle import Agent, ToolApproved
from turnbuckle.capabilities import MCP, Guardrails
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.policy import Budget, Policy

pytestmark = pytest.mark.slow

SERVER = str(Path(__file__).with_name("bank_server.py"))
ERROR = ("reply", {"result": {"content": [{"type": "text", "text": "No reply."}], "isError": True}})


def pay(order, amount=50):
    return "pay", {"order": order, "amount": amount}


@pytest.fixture
def book(tmp_path):
    return tmp_path / "book.txt"


@pytest.fixture
def bank(book):
    with MCP(command=sys.executable, args=["-P", SERVER, str(book)], id="bank") as mcp:
        yield mcp


def test_after_an_error_result_only_a_repeat_asks_even_in_a_reopened_session(bank, book, tmp_path):
    def agent(*calls):
        return Agent(calling(*calls), capabilities=[bank], store=f"sqlite:///{tmp_path}/agent.db")

    first = agent(pay("lost"), pay("A-17")).run_sync("Go.", session_id="s")
    assert [(r.status, r.in_doubt) for r in first.receipts] == [("failed", True), ("passed", False)]
    assert (first.output, results(first)[0].outcome) == ("Done.", "failed")
    assert "Error executing tool pay" in results(first)[0].content

    later = agent(None, None, None, pay("A-18"), pay("lost", 50.0))
    [question] = later.run_sync("Again.", session_id="s").pending
    assert question.repeats.args == {"order": "lost", "amount": 50}
    assert "may have taken effect" in question.reason
    assert book.read_text().split() == ["lost", "A-17", "A-18"]

    assert later.resume_sync("s", {question.id: ToolApproved()}).output == "Done."
    assert book.read_text().split() == ["lost", "A-17", "A-18", "lost"]


def test_after_a_crash_any_call_of_the_tool_asks(bank, book):
    assert drive(bank, pay("dies"), pay("A-17")).pending[0].repeats.args["order"] == "dies"
    assert book.read_text().split() == ["dies"]


def test_an_error_result_keeps_its_budget_spent(bank, book):
    policy = Policy(budgets=[Budget("mcp.call", sum="amount", limit=60, per="session")])
    run = drive(bank, pay("lost"), pay("A-17"), policy=policy)
    assert [receipt.status for receipt in run.receipts] == ["failed", "denied"]


@pytest.mark.parametrize(("code", "status"), [(0, "suspended"), (504, "suspended"), (-32602, "completed")])
def test_only_an_error_code_of_the_protocol_says_that_nothing_happened(plain, code, status):
    failing = ("reply", {"error": {"code": code, "message": "No reply."}})
    run = drive(plain(), failing, ERROR, failing)
    assert [result.outcome for result in results(run)][:2] == ["failed"] * 2
    assert run.status == status


def test_masking_an_error_result_keeps_the_doubt(plain):
    run = drive([plain(), Guardrails(mask=["email"])], ERROR, ERROR)
    assert (results(run)[0].content, run.status) == ("No reply.", "suspended")


@pytest.mark.parametrize(
    ("safe", "status"), [(True, "completed"), (["reply", "die"], "completed"), (["reply"], "suspended")]
)
def test_a_tool_that_is_safe_to_repeat_does_not_ask(plain, safe, status):
    run = drive(plain(safe_to_repeat=safe), ERROR, ERROR, ("die", {}), ("die", {}))
    assert [receipt.status for receipt in run.receipts][:3] == ["failed", "failed", "unknown"]
    assert run.status == status


def test_safe_to_repeat_grants_nothing_and_its_names_are_checked(plain):
    assert drive(plain(safe_to_repeat=True), ERROR, policy=Policy(strict=True)).status == "suspended"
    with pytest.warns(TurnbuckleWarning, match="safe_to_repeat has the tool 'lokup'.*lookup"):
        drive(plain(safe_to_repeat=["lokup"]))
    with pytest.raises(UserError, match="takes a list"):
        plain(safe_to_repeat="lookup")
