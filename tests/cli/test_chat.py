"""The chat as a real process, in a pseudo-terminal."""

import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.cli.test_processes import terminal  # noqa: F401
from tests.runtimes.clis.rig import BIN, PREFIXES
from turnbuckle.testing import Call, Hold, Reply

EXAMPLE = Path(__file__).parents[2] / "examples/coding"
LOOK = Call("look_up", {"order_id": "A-17"})
READY = ("\x1b[?2004h", "\x1b[?7l")
"""A turn and a prompt each begin by turning on bracketed paste. Only a prompt then turns off wrapping."""

pytestmark = pytest.mark.slow


@pytest.fixture
def chat(terminal, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # Nothing here says where the cursor is.

    def start(*arguments):
        screen = terminal("chat", *arguments)

        def send(text=None):
            """Type a line, and return what is shown until the chat reads again, without its styles."""
            if text is not None:
                screen.type(f"{text}\r")
            return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", "".join(map(screen.until, READY)))

        screen.send, screen.opening = send, send()
        return screen

    return start


def leave(screen):
    screen.type("\x04")
    assert screen.process.wait() == 0


@pytest.mark.parametrize("runtime", ["native", "claude-code"])
def test_a_failing_test_is_fixed_with_a_diff_and_an_always(chat, api, cli, shop, monkeypatch, runtime):
    if runtime != "native" and not shutil.which(BIN / "claude"):
        pytest.skip("claude is not installed. Run scripts/setup/agent-clis.")
    monkeypatch.setenv("PATH", f"{BIN}:/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(shop))
    monkeypatch.chdir(project := shutil.copytree(EXAMPLE / "project", shop / "project"))
    (project / "AGENTS.md").write_text("Test with unittest.")
    prefix, fix = PREFIXES.get(runtime, ""), "return (ordered[middle] + ordered[~middle]) / 2"
    run_tests = Call(f"{prefix}run_command", {"command": "python3 -m unittest"})
    edit = {"path": "stats.py", "old_text": "return ordered[middle]", "new_text": fix}
    api.add(run_tests, Call(f"{prefix}edit_file", edit), run_tests, "It is **fixed**.")

    screen = chat(str(EXAMPLE / "agent.py"), "--model", "anthropic:claude-sonnet-4-6", "--runtime", runtime)
    assert 'always:  run_command on "python3 -m unittest"' in screen.send("A test fails. Fix it.")
    question = screen.send("a")
    assert "FAILED (failures=1)" in question
    assert f"len(ordered) // 2\n    -    return ordered[middle]\n    +    {fix}\n" in question
    assert fix not in (project / "stats.py").read_text()
    ending = screen.send("y")
    assert "needs approval" not in ending
    assert re.search(rf"(?s)exit code 0.*It is fixed\..*on {runtime} · 4 requests · .* · \$0\.0", ending)
    leave(screen)

    assert subprocess.run([sys.executable, "-B", "-m", "unittest"], capture_output=True).returncode == 0
    assert "Test with unittest." in api.requests[0].instructions
    [grant] = cli("grants", "--json").json
    assert cli("receipts", "--json").json[-1]["allowed_by"] == f"grant:{grant['id']}"


def test_a_paste_is_one_turn_and_the_conversation_and_history_go_on_later(chat, api, shop):
    api.add("I see.", "Again.", "Afresh.")
    traceback = 'Traceback:\n  File "a.py"\nKeyError'
    screen = chat("agent.yaml")
    screen.send("/model openai-chat:large")
    screen.send(f"\x1b[200~{traceback}\x1b[201~")
    leave(screen)
    assert (shop / "data/turnbuckle/chat-history").stat().st_mode & 0o777 == 0o600

    screen = chat("agent.yaml", "--continue")
    assert "I see." in screen.opening
    screen.until("you> ")
    screen.type("\x1b[A")
    screen.until("KeyError")
    screen.send("")
    assert (api.requests[1].model, api.requests[1].user_texts) == ("large", [traceback] * 2)

    assert re.search(r"large +2 +20 +10 +unknown", screen.send("/cost"))
    assert "Did you mean '/model'?" in screen.send("/modle")
    assert "Nothing has changed" in screen.send("/runtime no-such")
    assert "openai-chat:large on native" in screen.send("/runtime")
    assert "/sessions [ID]" in screen.send("/help")
    screen.send("/new")
    screen.send("/etc/hosts is wrong")
    assert api.requests[2].user_texts == ["/etc/hosts is wrong"]
    _, earlier = re.findall(r"(?m)^chat_\w+", screen.send("/sessions"))
    assert "Again." in screen.send(f"/sessions {earlier}")
    leave(screen)


def test_the_chat_outlasts_ctrl_c_an_error_and_a_limit(chat, api, ledger):
    screen = chat("agent.yaml", "--request-limit", "2")
    api.add(Reply("Once upon a time", then=Hold()), Call("refund", {"order_id": "A-17"}))
    screen.type("A story\r")
    screen.until("Once upon a time")
    screen.process.send_signal(signal.SIGINT)
    assert "Stopped." in screen.send()

    assert "refund needs approval" in screen.send("No, refund it")
    assert api.requests[1].assistant_texts[0].startswith("Once upon a time\n\n[The user stopped")
    screen.type("\x03")
    assert "Stopped." in screen.send()

    api.add(Call("look_up", {"order_id": "broken"}), "It is lost.")
    assert "/resume carries on" in screen.send("Find it")
    assert "It is lost." in screen.send("/resume")

    api.add(LOOK, LOOK, "Found.")
    assert "request_limit of 2. Allow it 4?" in screen.send("Look twice")
    assert "Found." in screen.send("y")
    leave(screen)
    assert ledger() == []


def test_what_is_pasted_during_a_turn_is_not_echoed_and_stays_one_prompt(chat, api):
    pasted = threading.Event()

    def pieces():
        yield "Let me "
        assert pasted.wait(60)
        yield "think."

    api.add(Reply(pieces()), "I see.")
    screen = chat("agent.yaml")
    screen.type("Why?\r")
    # A terminal marks a paste only while bracketed paste is on.
    assert re.findall(r"\?2004(.)", screen.until("Let me"))[-1] == "h"
    screen.type("\x1b[200~Traceback:\rKeyError\x1b[201~")
    pasted.set()
    assert "Traceback" not in screen.send()
    screen.until("KeyError")
    screen.send("")
    assert api.requests[1].user_texts == ["Why?", "Traceback:\nKeyError"]
    leave(screen)


def test_a_call_that_was_left_for_later_is_asked_again(chat, api, ledger):
    api.add(Call("refund", {"order_id": "A-17"}), "Done.")
    screen = chat("agent.yaml")
    screen.send("Refund it")
    screen.type("l\r")
    assert screen.process.wait() == 3
    screen = chat("agent.yaml", "-c")
    assert "refund needs approval" in screen.opening
    assert ("Done." in screen.send("y"), ledger()) == (True, ["5"])
    leave(screen)
