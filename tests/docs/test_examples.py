"""Follows each page's examples as a reader does, against the scripted API.

A page starts in a folder that has the tutorial's files, and those in `scenery/<page>/`, which stand for files
that the page says the reader has. Its own files are saved, its Python is run as one script, its YAML is
loaded, and its commands are typed in order.
"""

import json
import re
import shutil
import socket
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, Example, examples, fits, text
from tests.docs.terminal import Terminal
from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from turnbuckle.testing import Call, ScriptedAPI

TUTORIAL, REFERENCE = ROOT / "docs" / "tutorial.md", ROOT / "docs" / "api.md"
CLIENTS = ROOT / ".tools" / "chat-clients"
SERVER = re.compile(r"^turnbuckle serve | &$")
NOT_TYPED = {
    r"pip install ": "tests/packaging installs the package",
    r"scripts/|bash \.ci/run": "these run the tests, the demo and the benchmarks",
    r"aws sso login|.*--model bedrock:": "these need a cloud account",
    r"turnbuckle doctor --model": "this needs a real model, and tests/llm runs it on the local one",
    r"turnbuckle mcp login": "this needs a person at a browser",
    r"turnbuckle doctor codex --probe": "tests/runtimes runs the same probes, which take minutes",
}
SECRETS = {"CRM_TOKEN": "dummy", "CRM_SECRET": "dummy"}
LOAD_YAML = """
import sys
from turnbuckle import Agent, Policy

for file in sys.argv[1:]:
    keys = {line.partition(":")[0] for line in open(file)}
    is_policy = keys & {"grants", "mode", "tools"} and "model" not in keys
    (Policy if is_policy else Agent).from_file(file)
"""


def free_ports(count):
    with ExitStack() as sockets:
        return [
            sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def set_scene(page, api, folder):
    terminal = Terminal(
        folder, {**api.env, **SECRETS, "HOME": str(folder), "XDG_DATA_HOME": str(folder / "data")}
    )
    for example in examples(text(TUTORIAL)):
        if example.file:
            terminal.save(example)
    if (scenery := Path(__file__).with_name("scenery") / page.stem).exists():
        shutil.copytree(scenery, folder, dirs_exist_ok=True)
    return terminal


def run_python(terminal, found):
    script = "\n\n".join(each.code for each in found if each.language == "python" and not each.file)
    terminal.save(Example("python", "page.py", script))
    done = terminal.run("python page.py")
    assert done.returncode == 0, done.stdout
    return done.stdout


def load_yaml(terminal, found):
    names = []
    for number, example in enumerate(found):
        if example.language == "yaml" and not example.code.startswith(("-", "#")):
            names.append(example.file or f"example-{number}.yaml")
            terminal.save(example._replace(file=names[-1]))
    if names:
        terminal.save(Example("python", "load.py", LOAD_YAML))
        terminal.check(f"python load.py {' '.join(names)}")


def run_in_node(terminal, example):
    """Ask for a refund through the chat client that the example makes."""
    if not (CLIENTS / "installed").exists():
        pytest.skip("The chat clients are not installed. Run scripts/setup/chat-clients.")
    terminal.save(example._replace(file="example.js"))
    return terminal.run(f"{CLIENTS}/node/bin/node {Path(__file__).with_name('chat.mjs')} {CLIENTS}").stdout


def check_options(terminal, command):
    """A command that cannot be typed here must at least use options that exist."""
    if words := re.search(r"turnbuckle( [a-z]+(?: login)?)(.*)", command):
        usage = terminal.run(f"turnbuckle {words[1]} --help").stdout
        assert [option for option in re.findall(r"--[\w-]+", words[2]) if f"{option} " not in usage] == []


def has_examples(page):
    return any(each.language in ("python", "yaml") or each.commands() for each in examples(text(page)))


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and has_examples(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, request):
    ports = dict(zip(["8750", "8760", "7233"], map(str, free_ports(3)), strict=True))
    found = examples(re.sub("|".join(ports), lambda port: ports[port[0]], text(page)))
    with ScriptedAPI() as api, ExitStack() as servers:
        terminal = set_scene(page, api, tmp_path)
        for example in found:
            if example.file:
                terminal.save(example)
        run_python(terminal, found)
        load_yaml(terminal, found)
        for command, expected in (command for example in found for command in example.commands()):
            command = re.sub(r"postgresql://\S+", lambda _: request.getfixturevalue("postgres_url"), command)
            if any(re.match(pattern, command) for pattern in NOT_TYPED):
                check_options(terminal, command)
            elif SERVER.search(command):
                port = f" --port {ports['8750']}" if command.startswith("turnbuckle serve") else ""
                printed = servers.enter_context(terminal.serving(command.removesuffix("&") + port))
                assert not expected or fits(expected, printed), printed
            else:
                terminal.check(command, expected)
        for example in found:
            if example.language == "js":
                assert "Refunded 30 on A-17." in run_in_node(terminal, example)


def refunding(amount):
    def model(request):
        if f"Refunded {amount}" in str(request.body):
            return "Done."
        return Call(request.tool_names[0], {"order_id": "A-17", "amount": amount})

    return model


@pytest.mark.slow
@pytest.mark.parametrize(("amount", "allowed_by"), [(50, "grant:"), (700, "approval:lead")])
def test_the_readme_asks_only_about_a_large_refund(amount, allowed_by, tmp_path):
    with ScriptedAPI(refunding(amount)) as api:
        printed = run_python(Terminal(tmp_path, api.env), examples(text(PAGES[0])))
    assert printed.startswith(f"Done. ['{allowed_by}")


@pytest.mark.slow
def test_one_agent_has_a_refund_approved_on_both_runtimes(tmp_path):
    if not (ROOT / ".tools" / "bin" / "claude").exists():
        pytest.skip("Claude Code is not installed. Run scripts/setup/agent-clis.")
    with ScriptedAPI(refunding(50)) as api:
        printed = run_python(Terminal(tmp_path, api.env), examples(text(ROOT / "docs" / "agent-clis.md")))
    assert printed.splitlines() == [
        f"Done. [('{name}', 'approval:ops', 'passed')]" for name in ("native", "claude-code")
    ]


def test_the_refund_desk_takes_under_twenty_lines_of_glue():
    [app] = [each for each in examples(text(ROOT / "docs" / "refund-desk.md")) if each.file == "app.py"]
    assert len(app.code.splitlines()) < 20


def all_examples(language):
    return [each for page in PAGES for each in examples(text(page)) if each.language == language]


def test_the_entry_points_are_in_groups_that_turnbuckle_reads():
    source = "".join(text(file) for file in (ROOT / "src").rglob("*.py"))
    groups = [
        group
        for each in all_examples("toml")
        for group in tomllib.loads(each.code)["project"]["entry-points"]
    ]
    assert groups
    assert [group for group in groups if f'"{group}"' not in source] == []


def test_the_json_examples_are_lists_of_mcp_servers():
    assert all(json.loads(each.code)["mcpServers"] for each in all_examples("json"))


def test_no_example_is_in_a_language_that_nothing_checks():
    checked = {"python", "yaml", "sh", "console", "js", "json", "toml", "text", "mermaid"}
    pages = [page for page in PAGES if page != REFERENCE]
    assert [
        (page.name, each.language)
        for page in pages
        for each in examples(text(page))
        if each.language not in checked
    ] == []
