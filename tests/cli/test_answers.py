"""Waiting, answering and resuming from the command line, and the records that are left."""

import json
from pathlib import Path

import pytest

from turnbuckle import Agent
from turnbuckle.store import SQLiteStore
from turnbuckle.testing import Call, Reply

RUN = ("run", "agent.yaml", "Refund it", "--session", "s1")
REFUND = Call("refund", {"order_id": "A-17"})


@pytest.mark.parametrize("store", ["default", "option", "spec", "variable"])
def test_the_printed_commands_work_from_any_folder(cli, api, ledger, shop, add_to_spec, monkeypatch, store):
    api.add(REFUND, "Done.")
    if store in ("spec", "variable"):
        monkeypatch.setenv("TURNBUCKLE_STORE", str(shop / "variable.db"))
        add_to_spec("store: spec.db" if store == "spec" else "")
    ran = cli(*RUN, *(["--store", "an option.db"] if store == "option" else []))
    assert (ran.status, ran.out, ledger()) == (3, "", [])
    names = {"default": "sessions.db", "option": "an option.db"}
    assert [path.name for path in shop.rglob("*.db")] == [names.get(store, f"{store}.db")]

    monkeypatch.chdir("/")
    assert cli(*ran.command("approve")).status == 0
    assert cli(*ran.command("approve")).out == "It already had that answer.\n"
    assert ledger() == []
    assert [cli(*ran.command("resume")).out for _ in range(2)] == ["Done.\n"] * 2
    assert ledger() == ["5"]


def test_an_agent_leads_to_its_store(cli, api, add_to_spec):
    api.add(REFUND, "Done.")
    add_to_spec("store: own.db")
    cli(*RUN)
    assert "--store or --agent" in cli("approve", "s1").err
    assert cli("approve", "s1", "--agent", "agent.yaml").status == 0
    assert cli("resume", "s1", "agent.yaml").out == "Done.\n"


def test_resume_keeps_the_model_and_runtime_that_the_turn_began_with(cli, api):
    api.add(REFUND, "Done.")
    cli(*RUN, "--model", "openai-chat:large", "--runtime", "reduced")
    refused = cli(*RUN, "--model", "test")
    assert refused.status == 3
    cli(*refused.command("approve"))
    assert cli("resume", "s1", "--json").json["runtime"] == "plugin-harness"
    assert api.requests[1].model == "large"


def test_cancel_frees_a_session_and_runs_nothing(cli, api, ledger):
    api.add(REFUND, "Hello.")
    cli(*RUN)
    (call,) = cli("pending", "--json").json
    assert cli("cancel", "s1").out == "Cancelled.\n"
    assert "already ended" in cli("cancel", "s1").out
    assert "No call" in cli("approve", call["id"]).err
    assert (cli(*RUN).out, ledger()) == ("Hello.\n", [])


def test_answers_may_be_partial_and_a_denial_reaches_the_model(cli, api, ledger):
    api.add(Reply(calls=[REFUND, Call("refund", {"order_id": "B-2", "amount": 900})]), "One of two.")
    cli(*RUN)
    first, second = (call["id"] for call in cli("pending", "--json").json)
    assert cli("approve", "s1").status == 2
    assert cli("approve", first, "--by", "ops").status == 0
    assert cli("resume", "s1").status == 3
    assert first not in cli("pending").out
    assert cli("deny", "s1", second, "--reason", "Too much.").status == 0
    assert "which stands" in cli("approve", "s1", second).err
    assert cli("resume", "s1").out == "One of two.\n"
    assert ledger() == ["5"]
    assert "Too much." in api.requests[1].tool_results[1]
    receipts = cli("receipts", "--json").json
    assert [(r["status"], r.get("allowed_by")) for r in receipts] == [
        ("passed", "approval:ops"),
        ("denied", None),
    ]
    assert cli("pending").err == "Nothing is waiting for an answer.\n"


@pytest.mark.parametrize(
    ("result", "stdin", "sent"),
    [(["5 stars"], b"", "5 stars"), (['{"a": 5}', "--json"], b"", '{"a":5}'), (["--file", "-"], b"ok", "ok")],
)
def test_an_outside_result_is_reported(cli, api, result, stdin, sent):
    api.add(Call("survey"), "Thanks.")
    report = cli(*RUN).command("report")[:-1]
    assert cli(*report).status == cli(*report, "{", "--json").status == cli("approve", "s1").status == 2
    assert cli(*report, *result, stdin=stdin).status == 0
    assert cli("resume", "s1").out == "Thanks.\n"
    assert api.requests[1].tool_results == [sent]


def test_a_prompt_is_handed_off_on_stdout_and_answered_with_a_reply(cli):
    Path("plain.yaml").write_text("runtime: claude\ninstructions: Be brief.")
    ran = cli("run", "plain.yaml", "What is a turnbuckle?", "--session", "s1")
    assert ran.status == 3
    assert ran.out == cli("pending", "--json").json[0]["args"]["prompt"] + "\n"
    assert ran.command("resume") == ["resume", "s1", "--reply", "FILE"]
    assert "reply is empty" in cli("resume", "s1", "--reply", "-").err
    assert cli("resume", "s1", "--reply", "-", stdin=b"\xef\xbb\xbfA screw.\r\n").out == "A screw.\n"
    assert "Leave --reply out" in cli("resume", "s1", "--reply", "-", stdin=b"Again").err


def test_a_question_from_a_handoff_is_listed_once(cli, api, ledger):
    Path("desk.yaml").write_text("model: openai-chat:small\nhandoffs: [agent.yaml]")
    api.add(Call("transfer_to_shop"), REFUND, "Refunded.", "Done.")
    cli("run", "desk.yaml", "Refund it", "--session", "s1")
    assert cli("pending").out.count("refund needs approval") == 1
    assert "via:     shop" in cli("pending", "s1").out
    cli("approve", "s1")
    assert (cli("resume", "s1").out, ledger()) == ("Done.\n", ["5"])
    assert "refund" in [receipt["tool_name"] for receipt in cli("receipts", "s1", "--json").json]


def test_a_session_from_a_program_needs_its_agent_named(cli):
    Agent("test", store="app.db").run_sync("hi", session_id="s1")
    assert "file.py:name" in cli("resume", "s1", "--store", "app.db").err


def test_a_memory_store_promises_no_resume(cli, api):
    api.add(REFUND)
    ran = cli(*RUN, "--store", "memory")
    assert ran.status == 3
    assert "turnbuckle resume" not in ran.err


HOSTILE = "\x1b[2J\x1b]52;c;eA==\x07\x9b1A\r\x08\u202e\u2066\u2028[red]x[/red] :smile:"


def test_no_command_passes_on_what_could_act_on_a_terminal(cli, api):
    api.add(
        Reply(HOSTILE, calls=[Call("look_up", {"order_id": HOSTILE}), Call("refund", {"order_id": HOSTILE})])
    )
    api.add(HOSTILE)
    steps = [(*RUN, "--live"), ("pending",), ("approve", "s1"), ("resume", "s1"), ("sessions", "show", "s1")]
    for arguments in [*steps, ("receipts",), ("receipts", "export"), ("sessions", "export", "s1")]:
        ran = cli(*arguments)
        assert (ran.out + ran.err).replace("\n", "").isprintable()
        assert "[red]x[/red] :smile:" in ran.out + ran.err


def test_a_question_hides_nothing(cli, api):
    note = "x" * 5000 + "\n    amount = 1\u200b\u3164\ufe01\U000e0041\x7f end"
    api.add(Call("refund", {"order_id": "A-17", "amount": 900, "note": note}))
    lines = cli(*RUN).err.splitlines()
    arguments = [line.strip().split(" = ", 1) for line in lines if line.startswith("    ")]
    assert [(name, json.loads(value)) for name, value in arguments] == [
        ("note", note),
        ("order_id", "A-17"),
        ("amount", 900),
    ]
    assert all(line.isascii() and line.isprintable() for line in lines)


def test_sessions_are_listed_exported_copied_and_deleted(cli, api):
    api.add("Hello.", REFUND, "Done.")
    cli("run", "agent.yaml", "hi", "--session", "first")
    cli(*RUN)
    rows = [line.split()[:3] for line in cli("sessions").out.splitlines()[1:]]
    assert rows == [["s1", "suspended", "shop"], ["first", "completed", "shop"]]
    assert [s["id"] for s in cli("sessions", "list", "--status", "completed", "--json").json] == ["first"]
    assert "the latest 1" in cli("sessions", "--limit", "1").err
    assert "user:\n  hi\n\nassistant:\n  Hello.\n" in cli("sessions", "show", "first").out
    assert len(cli("sessions", "show", "first", "--json").json["messages"]) == 2
    entries = [json.loads(line)["entry"] for line in cli("sessions", "export", "first").out.splitlines()]
    assert entries == ["turn_started", "message", "message", "turn_ended"]

    assert cli("sessions", "copy", "other.db").out == "Copied 2 sessions.\n"
    assert "Did you mean 'first'?" in cli("sessions", "delete", "s1", "frist").err
    assert len(cli("sessions", "--json").json) == 2
    assert cli("sessions", "delete", "s1", "first").status == 0
    assert cli("sessions", "--json").json == []
    cli("approve", "s1", "--store", "other.db")
    assert cli("resume", "s1", "--store", "other.db").out == "Done.\n"


@pytest.mark.slow
def test_a_waiting_turn_moves_to_postgres_and_no_password_is_printed(cli, api, ledger, postgres_url):
    url = f"{postgres_url}{'&' if '?' in postgres_url else '?'}sslpassword=hunter2"
    api.add(REFUND, "Done.")
    cli(*RUN)
    assert [cli("sessions", "copy", url).out for _ in range(2)] == [
        "Copied 1 session.\n",
        "Copied 0 sessions.\n",
    ]
    approved, unknown = (cli("approve", session, "--store", url) for session in ("s1", "s2"))
    assert approved.command("resume") == ["resume", "s1", "--store", "URL"]
    assert unknown.status == 2
    assert "hunter2" not in unknown.err
    assert (cli("resume", "s1", "--store", url).out, ledger()) == ("Done.\n", ["5"])


@pytest.fixture
def exported(cli, api, monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_RECEIPT_KEY", "a key")
    api.add(*(Call("look_up", {"order_id": f"A-{n}"}) for n in range(3)), "Done.")
    cli(*RUN)
    return cli("receipts", "export").out.splitlines(keepends=True)


def test_verify_names_the_first_bad_receipt(cli, exported):
    one, two, three = exported
    for lines, status, words in [
        ([one, two, three], 0, "Verified 3 receipts"),
        ([one, two.replace("A-1", "A-9"), three], 1, "Receipt 2 of session 's1' was altered"),
        ([one, three], 1, "Receipt 2 of session 's1' was removed"),
        ([one, three, two], 1, "Receipt 2 of session 's1' is out of order"),
    ]:
        Path("audit").write_text("".join(lines), "utf-16")
        ran = cli("receipts", "verify", "audit")
        assert (ran.status, ran.out[: len(words)]) == (status, words)


def test_a_kept_head_shows_a_lost_end_and_a_key_is_needed(cli, exported, monkeypatch):
    head = cli("receipts", "verify").out.split()[-1]
    assert cli("receipts", "verify", "s1", "--head", head).status == 0
    assert cli("receipts", "verify", "-", "--head", head, stdin="".join(exported[:2]).encode()).status == 1
    monkeypatch.delenv("TURNBUCKLE_RECEIPT_KEY")
    assert cli("receipts", "verify", "--json").json["problem"] == "needs-key"


@pytest.mark.slow
def test_an_approved_command_runs_in_the_folder_where_it_was_asked_for(
    cli, api, shop, add_to_spec, monkeypatch
):
    api.add(Call("run_command", {"command": "touch made"}), "Done.")
    add_to_spec("capabilities: [Shell: {sandbox: none}]")
    ran = cli(*RUN)
    (elsewhere := shop / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    cli(*ran.command("approve"))
    assert cli(*ran.command("resume")).out == "Done.\n"
    assert list(shop.rglob("made")) == [shop / "made"]


def test_a_turn_whose_folder_has_gone_resumes_only_with_its_agent_named(cli, api, shop, monkeypatch):
    api.add(REFUND, "Done.")
    (gone := shop / "gone").mkdir()
    monkeypatch.chdir(gone)
    ran = cli("run", "../agent.yaml", "Refund it", "--session", "s1")
    monkeypatch.chdir(shop)
    gone.rmdir()
    cli(*ran.command("approve"))
    refused = cli("resume", "s1")
    assert (refused.status, str(gone) in refused.err) == (2, True)
    assert cli(*refused.command("resume")).out == "Done.\n"


def test_listing_what_waits_reads_no_journal(cli, api, monkeypatch):
    for number in range(3):
        api.add(REFUND)
        cli(*RUN[:-1], f"s{number}")
    read, entries = [], SQLiteStore.entries
    monkeypatch.setattr(
        SQLiteStore, "entries", lambda *given, **more: read.append(given) or entries(*given, **more)
    )
    assert (cli("pending").out.count("refund needs approval"), read) == (3, [])
    assert "refund needs approval" in cli("pending", "s1").out
    assert read


def test_an_erased_session_still_verifies_and_says_so(cli, exported):
    head = cli("receipts", "verify").out.split()[-1]
    assert "--owner or --older-than" in cli("sessions", "erase").err
    assert cli("sessions", "erase", "--older-than", "1").out == "Erased 0 sessions.\n"
    assert cli("sessions", "erase", "s1").out == "Erased 1 session.\n"
    ran = cli("receipts", "verify", "--head", head)
    assert ran.out.startswith("Verified 4 receipts in 1 session, of which 1 was erased.\nerased s1\nhead s1=")
    assert cli("receipts", "verify", "--json").json["erased"] == ["s1"]
    assert "A-1" not in cli("sessions", "export", "s1").out + cli("receipts").out


def test_erasing_an_owner_without_their_tenant_does_not_pass_for_done(cli, api):
    api.add("Done.")
    cli(*RUN, "--principal", "customer-1", "--tenant", "acme")
    ran = cli("sessions", "erase", "--owner", "customer-1")
    assert (ran.status, "'acme'. Name one with --tenant" in ran.err) == (2, True)
    assert cli("sessions", "erase", "--owner", "customer-1", "--tenant", "acme").out == "Erased 1 session.\n"


def test_a_waiting_session_is_not_erased(cli, api):
    api.add(REFUND)
    cli(*RUN)
    ran = cli("sessions", "erase", "s1")
    assert (ran.status, "cancel it first" in ran.err) == (1, True)


def test_verifying_nothing_warns(cli):
    Path("empty.jsonl").touch()
    ran = cli("receipts", "verify", "empty.jsonl")
    assert (ran.status, "nothing was checked" in ran.err) == (0, True)
