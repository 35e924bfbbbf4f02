"""examples/support, with a scripted model in place of the local one."""

import json
from pathlib import Path

import pytest

from tests.rules.desk import ANN, making, refund
from turnbuckle import Agent
from turnbuckle.cli import main

SUPPORT = Path(__file__).parents[2] / "examples/support"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *calls: Agent.from_file(SUPPORT / "agent.yaml", model=making([*calls])).run(
        "Go.", principal=ANN
    )


def test_its_policy_is_the_one_in_the_docs(policy):
    assert Agent.from_file(SUPPORT / "agent.yaml", model="test").policy == policy


async def test_a_large_refund_cannot_be_split_into_small_ones(run):
    [second] = (await run(refund("B-02", 50), refund("b-02 ", 50))).pending
    assert (second.repeats.kind, Path("refunds.log").read_text()) == ("once", "B-02 $50\n")


async def test_the_instruction_in_a_customers_email_asks(run):
    mails = [("send_email", {"to": to, "text": "Orders"}) for to in ("bo@acme.example", "eve@other.example")]
    [outside] = (await run(("read_email", {"order_id": "C-31"}), *mails)).pending
    assert outside.targets == ("eve@other.example",)
    assert Path("sent.log").read_text() == "'bo@acme.example' 'Orders'\n"


def test_budgets_and_replay_read_the_commands_store_when_the_spec_names_none(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TURNBUCKLE_STORE", "kept.db")
    spec = str(SUPPORT / "agent.yaml")
    Agent.from_file(spec, model=making([refund("A-17", 40)]), store="kept.db").run_sync("Go.", principal=ANN)

    main(["budgets", spec, "--json"])
    assert [(line["tenant"], line["spent"]) for line in json.loads(capsys.readouterr().out)] == [("acme", 40)]
    main(["policy", "replay", spec, "--all"])
    assert "A-17" in capsys.readouterr().out
