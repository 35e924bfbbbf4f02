"""The command as a real process: at a terminal, interrupted, cut off and killed."""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.llm.local.real_model import model_env
from turnbuckle.testing import Call, Hold, Reply

COMMAND = [sys.executable, "-m", "turnbuckle"]
RUN = ["run", "agent.yaml", "Refund it", "--session", "s1"]

pytestmark = pytest.mark.slow


class Terminal:
    def __init__(self, arguments):
        self._ours, theirs = os.openpty()
        self.process = subprocess.Popen([*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._unread = b""

    def until(self, text):
        """All that was shown since the last call, up to and with `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._ours], [], [], 60)[0], self._unread
            data = b""
            with suppress(OSError):
                data = os.read(self._ours, 65536)
            assert data, f"It ended without showing {text!r}: {self._unread}"
            self._unread += data
        before, found, self._unread = self._unread.partition(text.encode())
        return (before + found).decode()

    def type(self, text):
        os.write(self._ours, text.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
def terminal(api, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with ExitStack() as stack:

        def start(*arguments):
            stack.callback((opened := Terminal(arguments)).close)
            return opened

        yield start


def test_the_prompt_shows_what_and_why_and_takes_each_answer(terminal, api, cli, ledger):
    calls = [Call("refund", {"order_id": "A-17\x1b[2K[b]", "amount": amount}) for amount in (1, 2, 3)]
    api.add(Reply(calls=calls), "Done.")
    screen = terminal(*RUN)
    screen.type("y\n")  # typed before there was a question, so it answers none
    shown = screen.until("[l]ater:")
    assert '    order_id = "A-17\\u001b[2K[b]"\r\n' in shown
    assert "    amount = 1\r\n" in shown
    assert "No grant allows payments.refund" in shown
    assert "\x1b[2K" not in shown
    screen.type("\n")
    assert "amount" not in screen.until("[l]ater:")
    for typed in ("n too much\n", "Y\n"):
        screen.type(typed)
        screen.until("[l]ater:")
    screen.type("l\n")
    screen.until("turnbuckle resume s1")
    assert (screen.process.wait(), ledger()) == (3, ["2"])

    cli("approve", "s1")
    assert cli("resume", "s1").out == "Done.\n"
    assert "too much" in api.requests[1].tool_results[0]


def test_chat_streams_and_survives_ctrl_c(terminal, api):
    api.add(Reply("Once upon", then=Hold()), "Hello again.")
    screen = terminal("chat", "agent.yaml")
    screen.until("you> ")
    screen.type("A story\n")
    screen.until("Once upon")
    screen.process.send_signal(signal.SIGINT)
    screen.until("you> ")
    screen.type("Hello\n")
    screen.until("Hello again.")
    screen.until("you> ")
    screen.type("\x04")
    assert screen.process.wait() == 0


def test_an_interrupted_run_can_be_resumed(terminal, api, cli):
    api.add(Reply("Once upon", then=Hold()), "The end.")
    screen = terminal(*RUN)
    screen.until("Once upon")
    screen.process.send_signal(signal.SIGINT)
    screen.until("turnbuckle resume s1")
    assert screen.process.wait() == 130
    assert cli("resume", "s1").out == "The end.\n"


def test_ctrl_c_at_the_prompt_leaves_the_call_waiting(terminal, api, cli):
    api.add(Call("refund", {"order_id": "A-17"}))
    screen = terminal(*RUN)
    screen.until("[l]ater:")
    screen.process.send_signal(signal.SIGINT)
    assert "Traceback" not in screen.until("turnbuckle pending s1")
    assert screen.process.wait() == 130
    assert len(cli("pending", "--json").json) == 1


def test_a_second_ctrl_c_ends_a_run_whose_tool_never_returns(terminal, cli):
    Path("stuck.py").write_text("import threading\ndef wait():\n print('stuck')\n threading.Event().wait()")
    Path("stuck.yaml").write_text("model: test\ntools: [stuck.py:wait]")
    screen = terminal("run", "stuck.yaml", "hi")
    screen.until("stuck")
    screen.process.send_signal(signal.SIGINT)
    screen.until("Interrupted.")
    screen.until("Ctrl-C leaves without it.")
    screen.process.send_signal(signal.SIGINT)
    assert screen.process.wait() == -signal.SIGINT
    assert [receipt["status"] for receipt in cli("receipts", "--json").json] == ["unknown"]


def test_after_a_crash_it_asks_and_never_repeats(terminal, api, cli, ledger, add_to_spec):
    add_to_spec("policy: {grants: [{effect: payments.refund}]}")
    api.add(Call("refund", {"order_id": "crash"}), "Done.")
    assert subprocess.run([*COMMAND, *RUN], stdin=subprocess.DEVNULL).returncode == 9
    assert "may or may not have had its effect" in cli("pending").out
    assert (cli("approve", "s1").status, cli("resume", "s1").status) == (2, 3)

    screen = terminal("resume", "s1")
    screen.until("[l]ater:")
    screen.type("y\n")  # a habitual yes must not repeat it
    screen.until("[l]ater:")
    screen.type("h It was paid.\n")
    screen.until("Done.")
    assert (screen.process.wait(), ledger()) == (0, ["5"])
    assert api.requests[1].tool_results == ["It was paid."]


def test_a_repeat_takes_a_key_of_its_own_and_always_stores_a_grant(terminal, api, cli, ledger):
    api.add(Call("refund", {"order_id": "lost"}), Call("refund", {"order_id": "lost", "note": "2"}), "Done.")
    screen = terminal(*RUN)
    assert 'always:  refund on "lost"' in screen.until("[l]ater:")
    screen.type("a\n")
    screen.until("turnbuckle resume s1")
    assert (screen.process.wait(), len(cli("grants", "--json").json)) == (1, 1)

    screen = terminal("resume", "s1")
    assert "would REPEAT" in screen.until("[l]ater:")
    for habit in ("y\n", "a\n"):
        screen.type(habit)
        screen.until("[l]ater:")
    assert ledger() == ["5"]
    screen.type("r\n")
    screen.until("Done.")
    assert (screen.process.wait(), ledger()) == (0, ["5", "5"])


def test_a_requester_is_not_asked_to_review_their_own_call_and_a_lead_is(terminal, api, add_to_spec, ledger):
    add_to_spec("policy: {reviews: [{effect: payments.refund, roles: [lead]}]}")
    api.add(Call("refund", {"order_id": "A-17"}), "Done.")
    screen = terminal(*RUN, "--principal", "ann", "--role", "lead")
    assert "[l]ater" not in screen.until("turnbuckle resume s1")
    assert screen.process.wait() == 3

    screen = terminal("resume", "s1", "--principal", "bo", "--role", "lead")
    assert "[a]lways" not in screen.until("[l]ater:")
    screen.type("y\n")
    screen.until("Done.")
    assert (screen.process.wait(), ledger()) == (0, ["5"])


def test_a_reader_that_leaves_does_not_cut_the_turn_off(api, cli):
    left = threading.Event()
    api.add(
        lambda request: left.wait(60) and Reply("Looking.", calls=[Call("look_up", {"order_id": "A-17"})]),
        "Done.",
    )
    with subprocess.Popen(
        [*COMMAND, *RUN, "--live"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        left.set()
        errors = process.stderr.read().decode()
    assert process.returncode == 141
    assert "Error" not in errors
    assert cli("sessions", "--json").json[0]["status"] == "completed"


def test_help_loads_no_library():
    code = "import sys; from turnbuckle.cli import main; main(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert not {"cyclopts", "rich", "msgspec", "asyncio"} & set(loaded)


def test_pending_loads_nothing_that_only_a_turn_needs():
    command = "main(['pending', '--store', 'memory'])"
    code = f"import sys; from turnbuckle.cli import main; assert {command} == 0; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"turnbuckle.llm", "turnbuckle.capabilities", "turnbuckle.tools"} & set(loaded)


@pytest.mark.model
@pytest.mark.timeout(900)
def test_the_demo_answers_from_the_orders_and_refunds_once():
    demo = Path(__file__).parents[2] / "examples/support/demo"
    environment = os.environ | model_env()
    done = subprocess.run([demo], env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, question, small, large, *_, receipt = done.stdout.split("\n== ")
    assert '> look_up_order(order_id="A-23")' in done.stderr
    assert "Friday" in question
    assert "paid so far: 1" in small
    assert "paid so far: 1" in large
    assert "One person with the role lead must approve" in done.stdout + done.stderr
    assert "'ann' asked for this call" in done.stderr
    assert done.stdout.count("paid so far: 2") == 2
    assert "220    5,000  4,780" in receipt
    assert "passed  approval:bo" in receipt
    assert "Verified 1 receipt" in receipt
