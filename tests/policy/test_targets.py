import fnmatch
import glob
import random
import re

import pytest
from yarl import URL

from turnbuckle.exceptions import UserError
from turnbuckle.policy import Action, Grant, Policy, matrix_for


def allows(grant, *targets):
    action = Action(tool_name="tool", effects=(grant.effect,), targets=targets)
    verdict = Policy([grant]).decide(action, matrix_for("native")).verdict
    assert verdict != "deny", "matching must not raise"
    return verdict == "allow"


def admitted(grant, targets):
    return [target for target in targets if allows(grant, target)]


def test_text_globs_agree_with_fnmatch():
    rng = random.Random(1)
    tokens = ["a", "b", "/", "*", "*", "?", "[ab]", "[!a]", "[a-c]", "[]]", "[*]"]
    for _ in range(300):
        pattern = "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        texts = ["".join(rng.choices("aabbc/]*", k=rng.randrange(6))) for _ in range(12)]
        assert admitted(Grant("pay", targets=pattern), texts) == fnmatch.filter(texts, pattern), pattern


def test_path_globs_agree_with_a_regular_expression(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(2)
    parts = {"a": "/a", "b": "/b", "*": "/[^/]*", "a*": "/a[^/]*", "?b": "/[^/]b", "**": "(/.*)?"}
    for _ in range(100):
        chosen = rng.choices(list(parts), k=rng.randint(1, 4))
        regex = "".join(parts[part] for part in chosen[:-1]) + parts[chosen[-1]].replace("(/.*)?", "/.*")
        paths = ["/".join(rng.choices(["a", "b", "ab"], k=rng.randint(1, 4))) for _ in range(10)]
        expected = [path for path in paths if re.fullmatch(regex, f"/{path}")]
        assert admitted(Grant("file.write", targets="/".join(chosen)), paths) == expected, chosen


def test_a_target_that_would_stall_a_backtracking_matcher():
    grant = Grant("pay", targets="*a" * 20 + "*b")
    assert not allows(grant, "a" * 60_000)
    assert allows(grant, "a" * 60_000 + "b")
    assert not allows(grant, "a" * 70_000 + "b")


def test_text_targets():
    grant = Grant("pay", targets=["TEST-*", "odd/../one"], exclude="TEST-vip*")
    good = ["TEST-1", "TEST-a/b", "TEST-1..2", "odd/../one"]
    bad = ["test-1", "xTEST-1", "TEST-/../A", "TEST-\\..\\A", "TEST-/%2e%2e/A", "TEST-1\nA", "TEST-\u202e1"]
    assert admitted(grant, [*good, *bad, "TEST-vip", "TEST-VIP2", "TEST-%76ip"]) == good
    assert not allows(grant)
    assert not allows(grant, "TEST-1", "A-17")
    assert not allows(Grant("pay", exclude="A-*"))


def test_commands():
    grant = Grant("shell.execute", targets=["git *", "cat src/*", "ls | wc -l"], exclude="git push*")
    good = ["git status", 'git commit -m "a b"', "git diff a..b", "cat src/a.py", "ls | wc -l"]
    tails = [
        "; x",
        " && x",
        " & x",
        " | x",
        "\nx",
        "\rx",
        " $(x)",
        " `x`",
        " > x",
        " <(x)",
        " $X",
        " #",
        " \\",
    ]
    bad = ["cat src/../x", "cat src/.''./x", "cat src/{.,.}./x", "git push", "git  push", "git 'push'"]
    assert admitted(grant, good + bad + [f"git status{tail}" for tail in tails]) == good
    assert admitted(Grant("shell.execute", exclude="rm *"), ["ls", "ls; rm x"]) == ["ls"]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    root = tmp_path / "we[i]rd*"
    for folder in ("out/a/b", "out/private", "elsewhere"):
        (root / folder).mkdir(parents=True)
    links = {"out/exit": "elsewhere", "out/deep": "out/a/b", "out/alias": "out/private", "door": "out"}
    for link, place in {**links, "out/loop": "out/loop", "out/dangling": "nowhere"}.items():
        (root / link).symlink_to(root / place)
    monkeypatch.chdir(root)
    return root


def test_paths(tree):
    grant = Grant("file.write", targets="out/**", exclude=["out/private", "*.pem", "out/[id]"])
    good = [
        "out/x",
        "./out//a/x",
        "out/a/../x",
        str(tree / "out/.x"),
        "door/x",
        "out/deep/x",
        "out/privateer",
    ]
    outside = ["x", "out", "outer/x", "out/../x", "out/exit/x", "out/exit/../x", "out/dangling"]
    ambiguous = [
        "out/deep/../../x",
        "out/loop",
        "out/no/../loop/../exit/x",
        "out/x\0",
        "",
        "out/" + "x" * 5000,
    ]
    excluded = ["out/private", "out/private/x", "out/PRIVATE/x", "out/alias/x", "out/a/k.pem", "out/[id]/x"]
    assert admitted(grant, good + outside + ambiguous + excluded) == good


def test_what_a_tool_might_expand_is_not_a_relative_path(tree):
    assert admitted(Grant("file.write", targets="**"), ["x", "~/x", "file:///etc/x"]) == ["x"]


def test_patterns_are_anchored_when_the_grant_is_made(tree, monkeypatch):
    grant = Grant("file.write", targets="door/*")
    assert grant.targets == (f"{glob.escape(str(tree))}/out/*",)
    monkeypatch.chdir(tree / "elsewhere")
    for same in (grant, Grant.from_dict(grant.to_dict())):
        assert admitted(same, ["door/x", "out/x", "../out/x", "../out/a/x"]) == ["../out/x"]


def test_a_link_made_later_does_not_move_a_grant(tree):
    grant = Grant("file.write", targets="new/**")
    (tree / "new").symlink_to(tree / "elsewhere")
    assert not allows(grant, "new/x")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (
            "Example.com",
            "example.com EXAMPLE.com. https://example.com:8443/a?b#c https://u:p@example.com example.com/a "
            "ｅxample。com",
            "example.com.evil.test evilexample.com a.example.com https://example.com@evil.test "
            "https://evil.test\\@example.com https://example.com\\.evil.test https://evil.test#@example.com "
            "https://evil.test/example.com https://a@b@example.com https://example.com%2eevil.test "
            "еxample.com example.com.. file://example.com/etc mailto:a@example.com example.com:99999",
        ),
        ("*.example.com", "a.example.com a.b.example.com", "example.com aexample.com *.example.com"),
        ("api-*.example.com", "api-1.example.com", "api-1.b.example.com"),
        ("https://a.test", "https://a.test HTTPS://a.test:443/", "http://a.test https://a.test:8443 a.test"),
        ("a.test:80", "http://a.test a.test:080", "https://a.test a.test"),
        ("bücher.test", "xn--bcher-kva.test BÜCHER.test", "bucher.test"),
        ("fass.test", "fass.test", "faß.test faẞ.test"),
        ("xn--kz9a.test", "xn--kz9a.test", "\u13a0.test"),
        (
            "127.0.0.1",
            "127.1 2130706433 0x7f.0.0.1 http://[::ffff:127.0.0.1]/ 127.0.0.1.",
            "0127.0.0.1 0177.0.0.1 127.0.0.1.evil.test 6425673729 localhost",
        ),
        ("10.0.*.*", "10.0.3.4 10.0.772", "10.0.evil.test 10.1.0.0 10.0.0.256"),
        ("::1", "[::1] http://[0:0:0:0:0:0:0:1]:80", "[::2] [::1%25lo]"),
    ],
)
def test_hosts(pattern, good, bad):
    assert admitted(Grant("network.access", targets=pattern), f"{good} {bad}".split()) == good.split()


def test_no_spelling_slips_past_an_excluded_host():
    grant = Grant("network.access", exclude=["127.*.*.*", "https://bad.test", "a.test:22"])
    good = ["ok.test", "a.test:80", "[::2]"]
    bad = ["0x7f000001", "0177.0.0.1", "[::ffff:7f00:1]", "①②⑦.0.0.1", "http://BAD.test.:81", "b\tad.test"]
    assert admitted(grant, [*good, *bad, "%62ad.test", "b\u00adad.test", "a.test:022", "a.test"]) == good


def test_an_admitted_url_is_one_that_our_http_client_sends_to_that_host():
    rng = random.Random(3)
    grant = Grant("network.access", targets="good.test")
    pieces = ["good.test"] * 6 + ["evil.test", "evil.test", "80", "%2f", "／", "＠", *"@@::/\\?#.;[] \t"]
    urls = admitted(
        grant, ["http://" + "".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(3000)]
    )
    assert len(set(urls)) > 50
    assert {URL(url).host.rstrip(".") for url in urls} == {"good.test"}


@pytest.mark.parametrize(
    ("effect", "pattern"),
    [
        *(
            ("network.access", p)
            for p in ["*example.com", "example.*", "a.test/x/*", "10.0.0.0/8", "u@a.test"]
        ),
        *(("file.write", p) for p in ["*/../x", "*.{pem,key}"]),
    ],
)
def test_a_pattern_that_would_not_mean_what_it_seems_to_is_refused(effect, pattern):
    with pytest.raises(UserError, match=re.escape(pattern)):
        Grant(effect, exclude=pattern)
