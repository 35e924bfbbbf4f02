import asyncio
import os
import select
import shlex
import socket
import sys
from contextlib import suppress

import pytest

from tests.capabilities.workspace.driving import (
    ANYTHING,
    Lifeline,
    calling,
    drive,
    names,
    python_process,
    results,
    use,
)
from turnbuckle import Agent, ToolApproved
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import Shell
from turnbuckle.exceptions import UserError
from turnbuckle.policy import Grant, Policy

pytestmark = pytest.mark.slow

SANDBOXES = ["bubblewrap", "landlock"]
confined = pytest.mark.parametrize("sandbox", SANDBOXES)
every_way = pytest.mark.parametrize("sandbox", [*SANDBOXES, "none"])
PYTHON = os.path.realpath(sys.executable)
STUBBORN = "exec 3>line; (trap '' TERM; echo up >&3; exec sleep 300) & "


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def shell(root, sandbox="auto", read_paths=(), **options):
    try:
        return Shell(root, sandbox=sandbox, read_paths=[sys.base_prefix, *read_paths], **options)
    except UserError as error:
        if "no sandbox here" in str(error):
            pytest.skip(str(error))
        raise


def run(capability, command, tool="run_command"):
    return use(capability, tool, command=command).content


def python(source):
    return shlex.join([PYTHON, "-I", "-S", "-c", source])


@every_way
def test_a_command_runs_in_the_root(root, sandbox):
    capability = shell(root, sandbox)
    command = "echo made >file; pwd; cat; echo é >&2; printf '\\377\\n'; touch ~/x $TMPDIR/y && exit 3"
    assert run(capability, command) == f"{root}\né\n\ufffd\n[exit code 3]"
    assert (root / "file").read_text() == "made\n"
    assert run(capability, "yes | head -n 1") == "y\n[exit code 0]"
    assert capability.sandbox == sandbox


def test_it_asks_unless_a_grant_fits_the_command(root):
    policy = Policy(grants=[Grant("shell.execute", targets=["echo *"])])
    model = calling(("run_command", {"command": "echo hi"}), ("run_command", {"command": "echo hi; touch x"}))
    agent = Agent(model, capabilities=[shell(root)], policy=policy)
    first = agent.run_sync("Go.")
    (asked,) = first.pending
    assert (asked.effects, asked.targets) == (("shell.execute",), ("echo hi; touch x",))
    assert not (root / "x").exists()
    agent.resume_sync(first.session_id, {asked.id: ToolApproved()})
    assert (root / "x").exists()


@every_way
def test_files_outside_the_root_are_out_of_reach(root, sandbox):
    for name in ("private", "readable", "writable"):
        (root.parent / name).mkdir()
        (root.parent / name / "file").write_text(f"{name}\n")
    (root / "link").symlink_to(root.parent / "private")
    capability = shell(root, sandbox, [root.parent / "readable"], write_paths=[root.parent / "writable"])
    read = run(capability, "cat ../readable/file ../writable/file link/file 2>/dev/null").split("\n")[:-1]
    run(capability, "for each in ../private link ../readable ../writable; do echo new >$each/file; done")
    changed = {path.parent.name for path in root.parent.glob("*/file") if path.read_text() == "new\n"}
    if sandbox == "none":
        assert (read, changed) == (["readable", "writable", "private"], {"private", "readable", "writable"})
    else:
        assert (read, changed) == (["readable", "writable"], {"writable"})


@confined
def test_a_path_that_was_given_as_a_link_goes_by_that_name_too(root, sandbox):
    (root.parent / "python-3.11.7").mkdir()
    (root.parent / "python-3.11.7/file").write_text("found\n")
    (root.parent / "python-3.11").symlink_to("python-3.11.7")
    (root / "near").symlink_to(root.parent / "python-3.11")
    capability = shell(root, sandbox, [root.parent / "python-3.11", root / "near"])
    assert run(capability, "cat ../python-3.11/file near/file") == "found\nfound\n[exit code 0]"


@every_way
def test_no_variable_is_inherited(root, sandbox, monkeypatch):
    monkeypatch.setenv("DEPLOY_PASSWORD", "hunter2")
    shown = run(shell(root, sandbox, env={"GIVEN": "yes"}), "env")
    assert "GIVEN=yes" in shown
    assert "hunter2" not in shown
    assert f"HOME={os.environ['HOME']}" not in shown


@every_way
def test_another_process_cannot_be_read(root, sandbox):
    with python_process("import signal; print(flush=True); signal.pause()") as other:
        other.stdout.readline()
        shown = run(shell(root, sandbox), f"grep -c PATH= /proc/{other.pid}/environ")
    assert shown.endswith("[exit code 0]") == (sandbox == "none")


@confined
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_only_the_network_tool_reaches_a_listener(root, sandbox, kind):
    with socket.socket(type=getattr(socket, kind)) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        address = listener.getsockname()
        if kind == "SOCK_STREAM":
            listener.listen()
        receive = (
            (lambda: listener.accept()[0].close()) if kind == "SOCK_STREAM" else lambda: listener.recv(1)
        )
        reach = python(f"from socket import *; s = socket(type={kind}); s.connect({address}); s.send(b'x')")
        run(shell(root, sandbox), reach)
        with pytest.raises(BlockingIOError):
            receive()
        assert run(shell(root, sandbox), reach, "run_command_with_network") == "[exit code 0]"
        receive()


@every_way
def test_a_unix_socket_outside_is_out_of_reach(root, sandbox, monkeypatch):
    monkeypatch.chdir(root.parent)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("own.sock")
        for made in ("socket(AF_UNIX, SOCK_DGRAM)", "socketpair(AF_UNIX, SOCK_DGRAM)[0]"):
            shown = run(
                shell(root, sandbox), python(f"from socket import *; {made}.sendto(b'x', '../own.sock')")
            )
            assert (shown == "[exit code 0]") == (sandbox == "none")
    assert (
        run(shell(root, sandbox), python("import asyncio; asyncio.run(asyncio.sleep(0))")) == "[exit code 0]"
    )


@pytest.mark.parametrize(
    ("network", "command", "status"),
    [
        ([], "true", "suspended"),
        ([Grant("network.access")], "true", "completed"),
        ([Grant("network.access", targets=["localhost"])], "localhost/;true", "suspended"),
        ([Grant("network.access", targets=["localhost"])], "http://localhost/;true", "suspended"),
    ],
)
def test_the_network_needs_a_grant_for_every_host(root, network, command, status):
    policy = Policy(grants=[Grant("shell.execute"), *network])
    assert (
        drive(shell(root), ("run_command_with_network", {"command": command}), policy=policy).status == status
    )


def test_an_unconfined_command_declares_the_network(root):
    seen = []
    (asked,) = drive(shell(root, "none"), ("run_command", {"command": "true"}), seen=seen).pending
    assert (names(seen[0]), asked.effects) == (["run_command"], ("shell.execute", "network.access"))


@every_way
def test_a_timeout_ends_the_group_and_leaves_the_outcome_unknown(root, sandbox):
    line, call = Lifeline(root / "line"), ("run_command", {"command": STUBBORN + "echo so far; wait"})
    outcome = drive(shell(root, sandbox, timeout=1.5), call, call, policy=ANYTHING)
    line.wait_for_end()
    (result,) = results(outcome)
    assert (result.outcome, outcome.receipts[0].status) == ("interrupted", "unknown")
    assert "timed out after 1.5 s" in result.content
    assert result.content.endswith("so far")
    assert "may already have taken effect" in outcome.pending[0].reason


@every_way
def test_nothing_outlives_a_command_that_ends(root, sandbox):
    line = Lifeline(root / "line")
    assert run(shell(root, sandbox), STUBBORN + "echo done") == "done\n[exit code 0]"
    line.wait_for_end()


@confined
def test_a_new_session_is_no_way_to_stay(root, sandbox):
    line = Lifeline(root / "line")
    leave = "import os, time\ntry: os.setsid()\nfinally: print(flush=True); time.sleep(300)"
    run(shell(root, sandbox), f"exec 3>line; read -r < <({python(leave)})")
    line.wait_for_end()


@every_way
async def test_cancelling_ends_the_group(root, sandbox):
    line, model = Lifeline(root / "line"), calling(("run_command", {"command": STUBBORN + "wait"}))
    turn = asyncio.create_task(Agent(model, capabilities=[shell(root, sandbox)], policy=ANYTHING).run("Go."))
    assert await asyncio.to_thread(line.read) == b"up\n"
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    line.wait_for_end()


@every_way
def test_killing_the_agent_ends_the_group(root, sandbox):
    shell(root, sandbox)
    line = Lifeline(root / "line")
    source = (
        "import sys; from tests.capabilities.workspace.driving import use;"
        "from turnbuckle.capabilities import Shell;"
        "use(Shell(sys.argv[1], sandbox=sys.argv[2]), 'run_command', command=sys.argv[3])"
    )
    with python_process(source, root, sandbox, STUBBORN + "wait"):
        assert line.read() == b"up\n"
    line.wait_for_end()


@every_way
def test_a_command_does_not_start_if_the_agent_dies_before_its_watchdog_knows_of_it(root, sandbox):
    shell(root, sandbox)
    source = (
        "import os, sys; from tests.capabilities.workspace.driving import use;"
        "from turnbuckle.capabilities import Shell, _child;"
        "_child.Child.connection_made = lambda _, made: (print(made.get_pid(), flush=True), os._exit(1));"
        "use(Shell(sys.argv[1], sandbox=sys.argv[2]), 'run_command', command='touch ran')"
    )
    with python_process(source, root, sandbox) as agent, suppress(ProcessLookupError):
        ended = os.pidfd_open(int(agent.stdout.readline()))
        assert select.select([ended], [], [], 30)[0]
        os.close(ended)
    assert not (root / "ran").exists()


def test_long_output_keeps_its_start_and_end(root):
    shown = run(shell(root, max_output=12), "seq 1000000")
    assert shown == "1\n2\n3\n\n[6,888,884 characters left out]\n00000\n[exit code 0]"


@pytest.mark.parametrize("command", ["", "a\0b", "x" * 200_000], ids=["empty", "null", "long"])
def test_a_command_that_cannot_run_is_refused_unasked(root, command):
    (result,) = results(drive(shell(root), ("run_command", {"command": command})))
    assert (result.outcome, "1 to 100,000 bytes" in result.content) == ("denied", True)


def test_without_a_working_sandbox_it_refuses(root, monkeypatch):
    broken = root.parent / "bwrap"
    broken.write_text("#!/bin/sh\necho 'No permission to make a namespace.' >&2; exit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", str(root.parent))
    with pytest.raises(UserError, match="No permission to make a namespace.*sandbox='none'"):
        Shell(root, sandbox="bubblewrap")
    assert shell(root).sandbox == "landlock"


def test_a_bwrap_that_a_command_could_have_written_is_not_used(root, monkeypatch):
    (root / "bwrap").write_text("#!/bin/sh\n")
    (root / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(root))
    with pytest.raises(UserError, match="bwrap is not on PATH"):
        Shell(root, sandbox="bubblewrap")


def test_it_loads_from_a_spec(root):
    shell(root)
    (root.parent / "notes").write_text("beside the spec\n")
    spec = root.parent / "agent.yaml"
    spec.write_text(
        "model: test\npolicy: {grants: [{effect: shell.execute}]}\n"
        "capabilities:\n- Shell: {root: root, read_paths: [notes], timeout: 30, id: sh, defer_loading: true}"
    )
    agent = load_agent(spec)
    agent.model = calling(("load_capability", {"id": "sh"}), ("run_command", {"command": "cat ../notes"}))
    assert results(agent.run_sync("Go."))[1].content == "beside the spec\n[exit code 0]"


def test_bad_options(root):
    (root / "inner").mkdir()
    for options, said in [
        ({"sandbox": "bublewrap"}, "Did you mean 'bubblewrap'"),
        ({"read_paths": ["no/such"]}, "does not exist"),
        ({"write_paths": [root / "inner"]}, "inside another folder"),
    ]:
        with pytest.raises(UserError, match=said):
            Shell(root, **options)
