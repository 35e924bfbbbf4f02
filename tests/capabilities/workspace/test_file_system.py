import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.capabilities.workspace.driving import ANYTHING, calling, drive, names, results, use
from turnbuckle import Agent, ToolApproved
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import FileSystem
from turnbuckle.exceptions import UserError
from turnbuckle.policy import Grant, Policy


@pytest.fixture
def root(tmp_path):
    root = tmp_path.resolve() / "root"
    (root / "src/deep").mkdir(parents=True)
    (root / "src/app.py").write_text("one\ntwo\nthree\n")
    (root / "src/deep/util.ts").write_text("two birds\n")
    (root.parent / "root-private").mkdir()
    (root.parent / "root-private/key.txt").write_text("hidden words\n")
    return root


@pytest.fixture
def files(root):
    return FileSystem(root)


def test_a_read_is_free_and_a_write_waits_for_approval(root, files):
    model = calling(
        ("read_file", {"path": "src/app.py"}), ("write_file", {"path": "a/b.txt", "content": "x"})
    )
    agent = Agent(model, capabilities=[files])
    run = agent.run_sync("Go.")
    (asked,) = run.pending
    assert results(run)[0].content == "one\ntwo\nthree\n"
    assert (asked.effects, asked.targets) == (("file.write",), (str(root / "a/b.txt"),))
    assert not (root / "a").exists()

    run = agent.resume_sync(run.session_id, {asked.id: ToolApproved()})
    assert (root / "a/b.txt").read_text() == "x"
    assert [(r.effects, r.status) for r in run.receipts] == [
        (("file.read",), "passed"),
        (("file.write",), "passed"),
    ]


@pytest.mark.parametrize(
    ("path", "status"), [("src/new.py", "completed"), ("src/../new.py", "suspended"), ("new.py", "suspended")]
)
def test_a_grant_is_matched_against_the_absolute_path(root, files, path, status):
    policy = Policy(grants=[Grant("file.write", targets=[f"{root}/src/**"])])
    assert drive(files, ("write_file", {"path": path, "content": "x"}), policy=policy).status == status


EVERY_TOOL = [
    ("read_file", {}),
    ("write_file", {"content": "changed"}),
    ("edit_file", {"old_text": "hidden", "new_text": "changed"}),
    ("list_files", {}),
    ("search_files", {"pattern": "hid"}),
]


@pytest.mark.parametrize(("tool", "args"), EVERY_TOOL)
def test_no_tool_leaves_the_root(root, files, tool, args):
    private = root.parent / "root-private"
    (root / "folder").symlink_to(private)
    (root / "file").symlink_to(private / "key.txt")
    (root / "dangling").symlink_to(private / "new.txt")
    ways = ["../root-private/key.txt", "src/../../root-private", str(private / "key.txt"), str(private)]
    for path in [*ways, "folder", "folder/key.txt", "folder/new/x", "file", "dangling"]:
        result = use(files, tool, path=path, **args)
        assert result.outcome == ("denied" if path in ways else "failed")
        assert "leads outside" in result.content
    assert [(path.name, path.read_text()) for path in private.iterdir()] == [("key.txt", "hidden words\n")]


def test_names_as_people_give_them(root, files):
    for name in ("Screenshot 9.41\u202fAM.txt", "résumé [1].md", "-rf", "~"):
        use(files, "write_file", path=name, content=name)
        assert (root / name).read_text() == use(files, "read_file", path=str(root / name)).content == name


def test_nobody_is_asked_about_a_path_outside(files):
    run = drive(files, ("write_file", {"path": "../x", "content": ""}))
    assert (run.status, [receipt.status for receipt in run.receipts]) == ("completed", ["denied"])


def test_a_link_inside_is_read_but_not_written_through(root, files):
    (root / "alias").symlink_to("src/app.py")
    assert use(files, "read_file", path="alias").content == "one\ntwo\nthree\n"
    assert "Write to 'src/app.py' directly" in use(files, "write_file", path="alias", content="").content
    assert (root / "src/app.py").read_text() == "one\ntwo\nthree\n"


def test_a_hard_link_is_not_written_through(root, files):
    outside = root.parent / "root-private/key.txt"
    os.link(outside, root / "twin")
    use(files, "write_file", path="twin", content="new\n")
    assert ((root / "twin").read_text(), outside.read_text()) == ("new\n", "hidden words\n")


@pytest.mark.parametrize(("tool", "args"), EVERY_TOOL[:4])
def test_a_link_swapped_in_after_the_check_is_not_followed(root, files, monkeypatch, tool, args):
    private, realpath = root.parent / "root-private", os.path.realpath
    (root / "box").mkdir()
    (root / "box/key.txt").write_text("hidden nothing\n")

    def check_then_swap(path, **options):
        found = realpath(path, **options)
        if threading.current_thread().name.startswith("turnbuckle-tool"):
            (root / "box").rename(root / "old")
            (root / "box").symlink_to(private)
        return found

    monkeypatch.setattr(os.path, "realpath", check_then_swap)
    result = use(files, tool, path="box" if tool == "list_files" else "box/key.txt", **args)
    assert (root / "box").is_symlink()
    assert result.outcome == "failed"
    assert (private / "key.txt").read_text() == "hidden words\n"


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("missing.txt", "There is no file"),
        ("src", "is a folder"),
        (".", "is a folder"),
        ("pipe", "not a file"),
        ("loop", "link"),
        ("image.png", "is not text"),
        ("huge", "limit of 20 MB"),
        ("src/app.py/x", "Not a directory"),
        ("a\0b", "printable"),
        ("x" * 300, "too long"),
        ("a/" * 200, "folders deep"),
    ],
    ids=lambda value: value[:12].replace("\0", ""),
)
def test_what_cannot_be_read_is_explained(root, files, path, said):
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    (root / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    with (root / "huge").open("wb") as huge:
        huge.truncate(2**30)
    assert said in use(files, "read_file", path=path).content


SAVED_AS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_keeps_its_encoding_and_line_endings(root, files, encoding, ending):
    def saved(text):
        return text.replace("\n", ending).encode(encoding)

    file = root / "menu.txt"
    file.write_bytes(saved("café – 3 €\ntea\nwater"))
    assert use(files, "read_file", path="menu.txt").content == "café – 3 €\ntea\nwater"
    use(files, "edit_file", path="menu.txt", old_text="€\ntea", new_text="€\nthé\njuice")
    assert file.read_bytes() == saved("café – 3 €\nthé\njuice\nwater")
    use(files, "write_file", path="menu.txt", content="crème\nbrûlée\n")
    assert file.read_bytes() == saved("crème\nbrûlée\n")


@settings(max_examples=60)
@given(*[st.lists(st.sampled_from([b"\n", b"\r\n", b"\r", b"a", b"\x81", b"\xe9", "é".encode()]))] * 2)
def test_an_edit_changes_no_other_byte(tmp_path_factory, before, after):
    file = tmp_path_factory.getbasetemp() / "edited.txt"
    file.write_bytes(b"".join([*before, b"OLD", *after]))
    use(FileSystem(file.parent), "edit_file", path=file.name, old_text="OLD", new_text="newer")
    assert file.read_bytes() == b"".join([*before, b"newer", *after])


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"old_text": "four", "new_text": "x"}, "is not in"),
        ({"old_text": "aa", "new_text": "x"}, "more than once"),
        ({"old_text": "", "new_text": "x"}, "is empty"),
        ({"old_text": "é", "new_text": "→"}, "cp1252"),
        ({"old_text": "a", "new_text": "x" * 2**23, "replace_all": True}, "limit of 20 MB"),
    ],
    ids=["absent", "overlapping", "empty", "unencodable", "huge"],
)
def test_a_refused_edit_loses_nothing(root, files, args, said):
    (root / "f").write_bytes(b"\xe9 aaa")
    assert said in use(files, "edit_file", path="f", **args).content
    assert (root / "f").read_bytes() == b"\xe9 aaa"
    assert sorted(path.name for path in root.iterdir()) == ["f", "src"]


def test_replace_all_keeps_mixed_endings_and_the_mode(root, files):
    script = root / "run.sh"
    script.write_bytes(b"a\r\nb a\nb\r\n")
    script.chmod(0o750)
    use(files, "edit_file", path="run.sh", old_text="a\nb", new_text="c\nd", replace_all=True)
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (b"c\r\nd c\nd\r\n", 0o750)
    script.chmod(0o440)
    assert "read-only" in use(files, "write_file", path="run.sh", content="").content


def test_a_long_file_is_read_in_pages(root):
    files = FileSystem(root, max_output=8)
    first = use(files, "read_file", path="src/app.py").content
    assert first == "one\ntwo\n[Lines 1-2 of 3. Read on with offset=3.]"
    assert use(files, "read_file", path="src/app.py", offset=3).content == "three\n"
    assert use(files, "read_file", path="src/app.py", offset=2, limit=1).content.startswith("two\n[Lines 2-2")
    assert use(files, "read_file", path="src/app.py", offset=9).outcome == "failed"
    assert use(files, "read_file", path="src/deep/util.ts").content.startswith("two bird [The rest")


@pytest.mark.parametrize(
    ("args", "listed"),
    [
        ({}, [".git/", "out", "src/"]),
        ({"path": "src"}, ["src/app.py", "src/deep/"]),
        ({"glob": "*.py"}, ["src/app.py"]),
        ({"glob": "**/*.{py,ts,txt}"}, ["src/app.py", "src/deep/util.ts"]),
        ({"path": "src", "glob": "deep/*"}, ["src/deep/util.ts"]),
        ({"path": ".git", "glob": "*.py"}, [".git/hook.py"]),
        ({"glob": "*a" * 500 + "b"}, ["[Nothing was found.]"]),
        ({"glob": "{a,b}" * 300}, ["The braces of a glob may give at most 64 alternatives."]),
    ],
)
def test_listing(root, files, args, listed):
    (root / "out").symlink_to(root.parent / "root-private")
    (root / ".git").mkdir()
    (root / ".git/hook.py").touch()
    assert use(files, "list_files", **args).content.split("\n") == listed


@pytest.mark.slow
def test_searching(root, files):
    (root / "out").symlink_to(root.parent / "root-private/key.txt")
    (root / "notes.txt").write_bytes("x\r\nTWO é\r\n".encode("utf-16"))
    (root / "blob").write_bytes(b"\0\1\2two")

    def found(pattern, **args):
        return use(files, "search_files", pattern=pattern, **args).content.split("\n")

    assert found("(?i)^two|hidden") == [
        "notes.txt:2:TWO é",
        "src/app.py:2:two",
        "src/deep/util.ts:1:two birds",
    ]
    assert found("two", glob="*.ts") == ["src/deep/util.ts:1:two birds"]
    assert found("e$", path="src/app.py") == ["src/app.py:1:one", "src/app.py:3:three"]
    assert "not a valid regular expression" in found("(")[0]
    assert "There is no file" in found("x", path="nowhere")[0]


@pytest.mark.slow
def test_a_search_is_bounded_in_time_and_size(root):
    (root / "a.txt").write_text("aaa\n" + "a" * 100 + "!\n")
    (root / "b.txt").write_text("line\n" * 200_000)
    stopped = use(FileSystem(root, timeout=1), "search_files", pattern="(a+)+$").content
    assert stopped.startswith("a.txt:1:aaa\n[Stopped after 1 s.")
    cut = use(FileSystem(root, max_output=30), "search_files", pattern="line").content
    assert cut == "b.txt:1:line\nb.txt:2:line\n[There is more. Narrow it down.]"


@pytest.mark.slow
def test_what_is_excluded_is_hidden_from_every_tool(root):
    (root / "src/.env").write_text("two secrets\n")
    (root / "alias").symlink_to("src/.env")
    files = FileSystem(root, exclude=[".env", "src/deep/**"])
    for path in ("src/.env", "src/.ENV", "alias", "src/deep/util.ts"):
        assert "excluded" in use(files, "read_file", path=path).content
        assert "excluded" in use(files, "write_file", path=path, content="").content
    assert use(files, "list_files", path="src").content == "src/app.py"
    assert use(files, "search_files", pattern="two").content == "src/app.py:2:two"


def test_it_loads_from_a_spec_and_can_be_deferred(root):
    spec = root.parent / "agent.yaml"
    spec.write_text(
        "model: test\ncapabilities:\n- FileSystem: {root: root, read_only: true, id: fs, defer_loading: true}"
    )
    agent, seen = load_agent(spec), []
    agent.model = calling(("load_capability", {"id": "fs"}), ("list_files", {}), seen=seen)
    assert results(agent.run_sync("Go."))[1].content == "src/"
    assert names(seen[0]) == ["load_capability"]
    assert names(seen[1]) == ["load_capability", "read_file", "list_files", "search_files"]


def test_overlapping_turns_keep_each_others_edits(root, files):
    (root / "f").write_text("".join(f"<{n}>" for n in range(12)))
    edits = [("edit_file", {"path": "f", "old_text": f"<{n}>", "new_text": "x"}) for n in range(12)]
    threads = [threading.Thread(target=drive, args=(files, e), kwargs={"policy": ANYTHING}) for e in edits]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (root / "f").read_text() == "x" * 12


@pytest.mark.parametrize(
    ("options", "said"),
    [({"root": "no/such"}, "folder that exists"), ({"exclude": ".env"}, "a list"), ({"timeout": 0}, "above")],
)
def test_bad_options(options, said):
    with pytest.raises(UserError, match=said):
        FileSystem(**options)
