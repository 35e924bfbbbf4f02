"""What the terminal shows: Markdown, diffs, delegates' progress, cost and limits."""

import io
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from rich.console import Console

from tests.cli.test_answers import HOSTILE
from turnbuckle.cli._diff import MAX_COMPARED, diff_of
from turnbuckle.cli._markdown import SafeMarkdown, split_finished
from turnbuckle.cli._terminal import write_table
from turnbuckle.testing import Call

LOOK = Call("look_up", {"order_id": "A-17"})


def rendered(text):
    console = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=200)
    console.print(SafeMarkdown(text))
    return console.file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        HOSTILE,
        f"```py\n{HOSTILE}\n```",
        "&#x202e;&#13;&#27;",
        "<http://a.example/%1B%E2%80%AE>",
        "[a](&#13;)",
    ],
)
def test_markdown_cannot_act_on_the_terminal(text):
    assert rendered(text).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "text",
    ["<!-- secret -->", "List<secret>", "[a](http://secret)", "![a](http://secret)", "[a]: http://secret"],
)
def test_markdown_hides_nothing(text):
    assert "secret" in rendered(text)


def test_a_stream_is_split_only_between_blocks():
    blocks = ["# Title", "1. one\n\n2. two", "```\na\n\nb\n```", "| a |\n|---|\n| 1 |", "The end.\n"]
    printed, rest = [], ""
    for character in "\n\n".join(blocks):
        finished, rest = split_finished(rest + character)
        printed += [finished.strip()] * bool(finished.strip())
    assert [*printed, rest] == blocks


@pytest.mark.parametrize(
    ("tool", "args", "changes"),
    [
        ("edit_file", {"old_text": "two", "new_text": "2"}, ["-two", "+2"]),
        (
            "Edit",
            {"old_string": "o", "new_string": "0", "replace_all": True},
            ["-one", "-two", "+0ne", "+tw0"],
        ),
        ("edit_file", {"old_text": "absent", "new_text": "\tx\r\u202e"}, ["-absent", "+→   x\\r\\u202e"]),
        ("write_file", {"content": "one\n"}, ["-two"]),
        ("Write", {"content": "one\ntwo"}, ["-two", "+two", "\\ No newline at end of file"]),
        ("replace", {"new_text": ["one\n2\n"]}, ["-two", "+2"]),
        ("apply_patch", {"changes": [{"path": "a", "kind": {"type": "add"}, "diff": "-1\n"}]}, ["+-1"]),
    ],
)
def test_an_edit_is_compared_with_its_file(shop, tool, args, changes):
    (shop / "file").write_bytes(b"one\r\ntwo\r\n")
    assert [
        line for line in diff_of(tool, args, [str(shop / "file")]).lines if line[0] not in " @"
    ] == changes


def test_what_cannot_be_compared_is_shown_whole(shop):
    assert diff_of("append_file", {"content": "a"}) is diff_of("apply_patch", {"changes": [1]}) is None
    assert diff_of("write_file", {"content": "a\n"}, [str(shop)]).lines[1:] == ["+a"]
    assert (
        diff_of("write_file", {"content": "a\n" * MAX_COMPARED}, [str(shop / "new")]).lines.count("+a")
        == MAX_COMPARED
    )


def test_a_narrow_table_keeps_its_ids_whole_and_cuts_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write_table(list("ABCDEF"), [["chat_8ce13b9e93bc0854", *["z" * 20] * 5]])
    shown = capsys.readouterr().out
    assert ("chat_8ce13b9e93bc0854" in shown, shown.count("z")) == (True, 100)


def test_a_delegate_s_calls_are_shown_and_its_cost_is_counted(cli, api):
    Path("desk.yaml").write_text("model: openai-chat:gpt-5.4\nhandoffs: [middle.yaml]")
    Path("middle.yaml").write_text("model: openai-chat:gpt-5.4\nhandoffs: [agent.yaml]")
    api.add(Call("transfer_to_middle"), Call("transfer_to_shop"), LOOK, "Shipped.", "Yes.", "It has.")
    ran = cli("run", "desk.yaml", "Where?", "--live", "--json", "--session", "s1")
    assert '  middle > shop > look_up(order_id="A-17")\n' in ran.err

    usage, listed = ran.json["usage"], {row["id"]: row for row in cli("sessions", "--json").json}["s1"]
    assert Decimal(usage["cost"]) == Decimal(listed["cost"]) > 0
    assert usage["unpriced_requests"] == listed["unpriced_requests"] == 2
    assert f"${Decimal(usage['cost']):.4f}+" in cli("sessions").out


def test_a_spec_s_limit_holds_and_the_printed_command_goes_past_it(cli, api, add_to_spec):
    add_to_spec("usage_limits: {request_limit: 2, tool_calls_limit: null}")
    api.add(LOOK, LOOK, "Done.")
    stopped = cli("run", "agent.yaml", "Look")
    resume = stopped.err.partition("To carry on from here: turnbuckle")[2].split()
    assert (stopped.status, resume[2:]) == (1, ["--request-limit", "4"])
    assert cli(*resume).out == "Done.\n"
    add_to_spec("usage_limits: {request_limit: -1}")
    assert "agent.yaml:5" in cli("plan", "agent.yaml").err


def test_a_limit_from_a_flag_still_holds_after_a_wait(cli, api):
    api.add(Call("refund", {"order_id": "A-17"}), LOOK)
    asked = cli("run", "agent.yaml", "Refund it", "--tool-calls-limit", "1")
    cli(*asked.command("approve"))
    assert "tool_calls_limit of 1" in cli(*asked.command("resume")).err
    assert cli("run", "agent.yaml", "hi", "--request-limit=-1").status == 2


def test_continue_keeps_to_this_folder_and_person(cli, api, shop, monkeypatch):
    api.add("One.", "Two.", "Three.")
    cli("chat", "agent.yaml", stdin=b"first")
    cli("chat", "agent.yaml", "--principal", "ann", stdin=b"hers")
    cli("chat", "agent.yaml", "--continue", stdin=b"/help")
    assert api.requests[2].user_texts == ["first", "/help"]
    monkeypatch.chdir("/")
    assert "no recent conversation" in cli("chat", shop / "agent.yaml", "--continue").err
