import fnmatch
import random
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from turnbuckle import Agent
from turnbuckle.policy import Action, Budget, Deny, Grant, Policy, Review, matrix_for

SHELL = "shell.execute"


def action(command, **terms):
    return Action(tool_name="sh", effects=(SHELL,), targets=(command,), args={"command": command}, **terms)


def decide(policy, command, spent=frozenset(), **terms):
    return policy.decide(action(command, **terms), matrix_for("native"), spent)


def granting(*patterns, **terms):
    return Policy([Grant(SHELL, targets=[pattern]) for pattern in patterns], **terms)


EVERYDAY = granting("pytest*", "git commit -m *", "git status", "tail *", "grep *", "cd *", "source env/on")


@pytest.mark.parametrize(
    "command",
    [
        "pytest 2>&1",
        'git commit -m "fix(x): y"',
        "git commit -m 'Costs $5; see #12\n\nA <b> & \"c\"'",
        'git commit -m "say \\"hi\\""',
        "pytest -q 2>&1 | tail -20",
        "cd src && pytest -k 'a or (b)' || git status",
        "git status\npytest;\n",
        "pytest >/dev/null 2>&1 </dev/null",
        "pytest |& grep -E 'FAIL|ERROR$' >&2",
        "source env/on && pytest tests/*.py",
        'git commit -m "café (été)" && git status',
    ],
)
def test_everyday_commands_run(command):
    assert decide(EVERYDAY, command).verdict == "allow"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("pytest && rm -rf x", "for 'rm -rf x'"),
        ("pytest | sh", "run what is piped into it"),
        ('git commit -m "$(id)"', "a substitution"),
        ("git commit -m `id`", "a substitution"),
        ("pytest <(id)", "a substitution"),
        ('pytest "$HOME"', "an expansion"),
        ("pytest {1..3}", "an expansion"),
        ("pytest {a,b}", "a special character"),
        ("pytest $'a'", "other than a list"),
        ("pytest &", "a background job"),
        ("(pytest)", "a subshell"),
        ("pytest # x", "a comment"),
        ("pytest <<A\nx\nA", "a here-document"),
        ("pytest 'a; b", "could not be read"),
        ("pytest \\\n -q", "a backslash"),
        ("pytest;\rid", "control characters"),
        ("PATH=.; pytest", "names no program"),
        ("PATH=. pytest 2>&1", "for 'PATH=. pytest'"),
        ("git status >/dev/null --short", "an unclear redirection"),
        ("pytest >&out", "an unclear redirection"),
        ("grep x < .env", "input from a file"),
        ("pytest > ~/x", "other than a plain path"),
        ("pytest > /dev/tcp/127.0.0.1/1", "other than a plain path"),
        ("pytest > out.txt", "writes to 'out.txt'"),
        ("tail ../x | grep y", "for 'tail ../x'"),
        ("tail 'a;/../x'", "No grant"),
        ("pytest;" * 2000, "over 10,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_command_that_may_do_more_asks_and_says_why(command, words):
    decision = decide(EVERYDAY, command)
    assert (decision.verdict, words in decision.reason) == ("ask", True), decision.reason


@pytest.mark.parametrize(
    ("patterns", "command"),
    [
        (['bash -c "ls *"'], 'bash -c "ls ; id"'),
        (['tool --run "ls *"'], 'tool --run "ls ; id"'),
        (["tool --run ls*"], "tool --run ls';id'"),
        (["ssh box ls *"], "ssh box ls '; id'"),
        (["uv run *"], "uv run python3.12 -c 'print(1)'"),
        (["find . *"], "find . -exec id ';'"),
        (["awk *"], "awk 'BEGIN{system(\"id\")}'"),
        (["test *"], "test -v 'a[$''(id)]'"),
        (["echo *", "bash"], "echo id | bash"),
        (["echo *", "xargs rm"], "echo x | xargs rm"),
        (["printf *", "ls"], "printf -v PATH .; ls"),
        (["printf *", "ls"], "printf %n PATH; ls"),
        (["hash *", "ls"], "hash -p ./x ls; ls"),
        (["export *", "ls"], "export PATH=.; ls"),
        (["command *", "ls"], "command export PATH=.; ls"),
    ],
)
def test_a_pattern_does_not_admit_text_that_comes_alive_later(patterns, command):
    assert decide(granting(*patterns), command).verdict == "ask"


def test_a_pattern_that_spells_the_syntax_still_admits_it():
    policy = granting("pytest * > log.txt", "cat x | python3 -m json.tool", "echo $HOME", deny="file.write")
    for command in ("pytest -q > log.txt", "cat x | python3 -m json.tool", "echo $HOME"):
        assert decide(policy, command).verdict == "allow"
    assert decide(Policy([Grant(SHELL)]), "echo $(id) > x").verdict == "allow"


def test_an_exclude_holds_for_each_part_and_for_the_whole():
    policy = Policy([Grant(SHELL, targets=["git *", "wc*"], exclude=["git push*", "*|*"])])
    commands = ["git log; wc x", "git log; git 'push'", "git push 'a;b'", "git log | wc"]
    assert [decide(policy, command).verdict for command in commands] == ["allow", "ask", "ask", "ask"]


def test_one_use_of_a_grant_pays_for_one_command():
    limited = Grant(SHELL, targets="deploy *", max_uses=3, id="deploy")
    policy = Policy([limited, Grant(SHELL, targets="tail *", id="tail")])
    decision = decide(policy, "deploy a | tail -1; tail x")
    assert ([use.grant_id for use in decision.spend], decision.grants) == (["deploy"], ("deploy", "tail"))
    assert decide(policy, "deploy a; deploy b").verdict == "ask"
    assert decide(policy, "deploy a | tail -1", {"deploy"}).verdict == "ask"


@pytest.mark.parametrize(
    "terms",
    [
        {"expires_at": datetime(2020, 1, 1, tzinfo=UTC)},
        {"session_id": "other"},
        {"when": {"command": {"matches": "a*"}}},
        {"after_untrusted": False},
    ],
)
def test_a_part_needs_a_grant_that_is_in_force(terms):
    def verdict(**terms):
        grants = [Grant(SHELL, targets="b", after_untrusted=True), Grant(SHELL, targets="c", **terms)]
        return decide(Policy(grants, untrusted="ask"), "b; c", labels=("web",)).verdict

    assert verdict(after_untrusted=True) == "allow"
    assert verdict(**{"after_untrusted": True, **terms}) == "ask"


def test_a_wildcard_in_a_grants_when_admits_no_further_command():
    policy = Policy([Grant(SHELL, when={"command": {"matches": ["pytest*", "make | tail"]}})])
    assert decide(policy, "pytest -q").verdict == decide(policy, "make | tail").verdict == "allow"
    for command in ("pytest; rm x", "pytest\nrm x", "pytest $(rm x)", "pytest > x"):
        assert decide(policy, command).verdict == "ask", command
    mail = Action(tool_name="mail", effects=("mail.send",), args={"subject": "Re: tea; cake"})
    others = Policy([Grant("mail.send", when={"subject": {"matches": "Re: *"}})])
    assert others.decide(mail, matrix_for("native")).verdict == "allow"


@pytest.mark.parametrize("others", [0, 30])
@pytest.mark.parametrize("test", [{"matches": "git push*"}, {"in": ["git push"]}])
def test_a_denial_or_review_finds_its_command_among_others(test, others):
    when = {"command": test}
    unrelated = [Deny(SHELL, when={"command": {"matches": f"tool{n} *"}}) for n in range(others)]
    denying = Policy([Grant(SHELL)], deny=[*unrelated, Deny(SHELL, when=when)])
    reviewing = Policy(reviews=[Review(SHELL, when=when, roles="lead")])
    for command in ("make && git push", "make\ngit\tpush", "(cd $DIR; git push)", "git push | tail"):
        assert decide(denying, command).verdict == "deny", command
        assert [each.roles for each in reviewing.reviews_for(action(command))] == [("lead",)], command
    for command in ("make && git status", "echo $HOME", "grep 'git push' notes | tail"):
        assert (decide(denying, command).verdict, reviewing.reviews_for(action(command))) == ("allow", ())


def test_a_redirection_is_a_file_write(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/exit").symlink_to(tmp_path)
    grants = [Grant(SHELL, targets=["make", "cd *"]), Grant("file.write", targets=f"{tmp_path}/out/**")]

    def verdict(command, folder=str(tmp_path), **terms):
        return decide(Policy(grants, **terms), command, folder=folder).verdict

    assert verdict("make > out/a 2>> 'out/b c'") == verdict(f"cd x && make &> {tmp_path}/out/a") == "allow"
    for command in ("make > a", "make > out/a 2> b", "make > out/exit/a", "cd x && make > out/a"):
        assert verdict(command) == "ask", command
    assert verdict("make > out/a", folder=None) == "ask"
    assert verdict("make > out/a", deny="file.*") == "deny"
    assert decide(Policy(deny="file.write"), "ls > a").verdict == "deny"
    assert decide(Policy([grants[0], Grant("file.write")]), "make > a").verdict == "allow"


def test_a_redirection_comes_under_the_reviews_and_budgets_for_writes():
    policy = Policy(
        reviews=[Review("file.write", roles="lead")], budgets=[Budget("file.write", limit=1, per="target")]
    )
    writes, reads = action("a > x; b >> y", folder="/w"), action("a 2>&1")
    assert [each.charge.account.scope for each in policy.charges(writes)] == ["/w/x", "/w/y"]
    assert [each.roles for each in policy.reviews_for(writes)] == [("lead",)]
    assert policy.charges(reads) == policy.reviews_for(reads) == ()


def test_through_an_agent():
    def status(command):
        agent = Agent("test", policy=EVERYDAY)
        agent.tool_plain(effects=[SHELL], target=lambda args: command, name="run")(lambda: "ran")
        return agent.run_sync("Go").status

    assert (status("pytest 2>&1 | tail -3"), status("pytest; id")) == ("completed", "suspended")


WORDS = ["a", "-n", "1", "2", "0", "12", "x=1", "'p q'", '"r(s)"', "'t;no'", '"u\nno"', "'|'", "é", "=", "!"]
JOINTS = [" ; ", ";", " && ", "||", " | ", "|&", "\n", "\n\n", " &&\n"]
REDIRECTIONS = [" 2>&1", ">&2", " >/dev/null", " > out/f", ">>out/g", " 2>'out/h i'", " &>out/f", " >|out/f"]
NOISE = [
    *"\\'\"$`#&;|<>(){}[]!= \t\n012",
    "no",
    " no ",
    "$(no)",
    "\\\n",
    ">bad",
    "<<",
    "out/",
    "''",
    "$'",
    "ok",
]
STAND_IN = """#!/bin/sh
IFS=' '
printf '%s\\0' "${0##*/} $*" >> "$LOG"
"""


def generated(rng):
    """A list of granted commands, in which a few characters are then added, dropped or replaced."""
    text = ""
    for index in range(rng.randint(1, 3)):
        words = rng.choice([["ok", *rng.choices(WORDS, k=rng.randrange(4))], ["fixed", "1"]])
        text += rng.choice(JOINTS) * bool(index) + " ".join(words)
        text += "".join(rng.choices(REDIRECTIONS, k=rng.choice([0, 0, 1, 2])))
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice([*NOISE, ""]) + text[at + rng.choice([0, 0, 1]) :]
    return text


def compare_with_bash(folder: Path, seed, count):
    """Run what the policy allows, among stand-in programs that only log. Returns how many ran."""
    programs, work, log = folder / "bin", folder / "work", folder / "log"
    programs.mkdir()
    (work / "out").mkdir(parents=True)
    for name in ("ok", "fixed", "no"):
        (programs / name).write_text(STAND_IN)
        (programs / name).chmod(0o755)
    shell = Grant(SHELL, targets=["ok", "ok *", "fixed 1"])
    policy = Policy([shell, Grant("file.write", targets=f"{work}/out/**")])
    rng, ran = random.Random(seed), 0
    for command in (generated(rng) for _ in range(count)):
        verdict = decide(policy, command, folder=str(work)).verdict
        assert verdict != "deny", f"{command!r} made the parser raise"
        if verdict == "ask":
            continue
        log.write_text("")
        done = subprocess.run(
            [shutil.which("bash"), "--norc", "-c", "--", command],
            cwd=work,
            env={"PATH": str(programs), "LOG": str(log), "HOME": str(work)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            timeout=30,
        )
        calls = log.read_text().split("\0")[:-1]
        assert all(call == "fixed 1" or fnmatch.fnmatchcase(call, "ok *") for call in calls), command
        assert b"not found" not in done.stderr, command
        assert [path.name for path in work.iterdir()] == ["out"], command
        ran += bool(calls)
    return ran


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_bash_does_only_what_was_granted(tmp_path):
    assert compare_with_bash(tmp_path, seed=1, count=2000) > 400
