"""The core path in an interpreter that lacks what Windows lacks. It is no substitute for running there."""

import subprocess
import sys

import pytest

from turnbuckle.testing import Call

pytestmark = pytest.mark.slow

WITHOUT_POSIX = """
import asyncio, os, select, signal, socket, sys, types  # these pick their platform's parts as they load

for name in "fcntl termios tty pty resource pwd grp readline syslog".split():
    sys.modules[name] = None
for module, names in {
    os: "fork forkpty register_at_fork killpg setsid setpgid getpgid getuid geteuid getgid chown fchown "
    "fchmod fdatasync mkfifo pread pwrite lockf sched_getaffinity waitid "
    "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_PATH WNOHANG",
    signal: "SIGKILL SIGSTOP SIGHUP SIGQUIT SIGPIPE SIGALRM SIGCHLD SIGUSR1 SIGWINCH alarm setitimer "
    "pthread_kill pthread_sigmask",
    select: "poll epoll kqueue",
    asyncio.SelectorEventLoop: "add_signal_handler remove_signal_handler create_unix_connection",
}.items():
    for name in set(names.split()) & set(vars(module)):
        delattr(module, name)
asyncio.selector_events.selectors.DefaultSelector = asyncio.selector_events.selectors.SelectSelector

import turnbuckle.store._locks

locks = []
turnbuckle.store._locks.sys = types.SimpleNamespace(platform="win32")
sys.modules["msvcrt"] = types.SimpleNamespace(LK_UNLCK=0, LK_NBLCK=2)
sys.modules["msvcrt"].locking = lambda descriptor, how, size: locks.append(how)
"""

SHOP = """
from turnbuckle import Agent, tool

@tool(effects=["payments.refund"])
def refund(order_id: str) -> str:
    return "refunded"

agent = Agent("openai-chat:m", tools=[refund])
"""


def run(program, folder):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_POSIX + program], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def shop(api, tmp_path):
    api.add(Call("refund", {"order_id": "A-17"}), lambda request: f"It is {request.tool_results[0]}.")
    (tmp_path / "shop.py").write_text(SHOP)
    return tmp_path


def test_a_turn_waits_in_sqlite_and_resumes(shop):
    program = """
from shop import refund
from turnbuckle import Agent, ToolApproved

agent = Agent("anthropic:m", tools=[refund], store="sqlite:///agent.db")
(call,) = agent.run_sync("Refund it.", session_id="s").pending
print(agent.resume_sync("s", {call.id: ToolApproved()}).output, locks)
"""
    assert run(program, shop) == "It is refunded. [2, 0, 2, 0]\n"


def test_the_command_runs_approves_and_verifies(shop):
    program = """
from turnbuckle.cli import main

os.environ["USERNAME"] = "ops"
commands = "run shop.py Hi --session s", "pending", "approve s", "resume s", "receipts verify", "plan shop.py"
print([main(command.split()) for command in commands])
"""
    said = run(program, shop)
    assert said.endswith("[3, 0, 0, 0, 0, 0]\n")
    assert "It is refunded." in said


def test_every_public_name_loads(tmp_path):
    program = """
import turnbuckle.capabilities, turnbuckle.runtime

for package in turnbuckle, turnbuckle.capabilities, turnbuckle.runtime:
    print(all(hasattr(package, name) for name in package.__all__))
"""
    assert run(program, tmp_path).split() == ["True"] * 3
