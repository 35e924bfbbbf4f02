import pytest

from tests.capabilities.workspace.driving import ANYTHING, calling, drive
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import FileSystem, ProjectInstructions
from turnbuckle.exceptions import TurnbuckleWarning, UserError

TEXT = "# Café\n\nRun the tests – all of them."


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "shop/api/orders").mkdir(parents=True)
    (tmp_path / "shop/.git").write_text("gitdir: elsewhere")
    (tmp_path / "AGENTS.md").write_text("Someone else's.")
    return tmp_path / "shop"


def told(capability):
    seen = []
    drive(capability, seen=seen)
    return seen[0].instructions


def test_one_file_of_each_folder_is_read_from_the_root_down(repository):
    files = {
        "AGENTS.md": "Use tabs.",
        "CLAUDE.md": "@AGENTS.md",
        "api/AGENTS.md": " \n",
        "api/CLAUDE.md": "Use spaces.",
        "api/orders/AGENTS.md": "Below the folder.",
    }
    for name, text in files.items():
        (repository / name).write_text(text)
    capability = ProjectInstructions(repository / "api")
    assert capability.files == (repository / "AGENTS.md", repository / "api/CLAUDE.md")
    assert told(capability).split("\n\n") == [
        f"Project instructions from {repository}/AGENTS.md:",
        "Use tabs.",
        f"Project instructions from {repository}/api/CLAUDE.md:",
        "Use spaces.",
        "Where these project instructions disagree, follow the later file.",
    ]
    assert ProjectInstructions(repository, names=["CLAUDE.md"]).files == (repository / "CLAUDE.md",)


def test_nothing_above_the_repository_or_a_plain_folder_is_read(repository):
    assert told(ProjectInstructions(repository / "api")) is None
    (repository / ".git").unlink()
    (repository / "AGENTS.md").write_text("Use tabs.")
    assert told(ProjectInstructions(repository / "api")) is None
    assert told(ProjectInstructions(repository)).endswith("Use tabs.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(repository, encoding):
    (repository / "AGENTS.md").write_text(f"\n{TEXT}\n", encoding=encoding, newline="\r\n")
    assert told(ProjectInstructions(repository)).endswith(f"AGENTS.md:\n\n{TEXT}")


@pytest.mark.parametrize("target", ["../AGENTS.md", ".env"])
def test_a_link_is_followed_only_to_markdown_in_the_repository(repository, target):
    (repository / ".env").write_text("KEY=1")
    (repository / "api/rules.md").write_text("Use tabs.")
    (repository / "AGENTS.md").symlink_to(target)
    (repository / "CLAUDE.md").symlink_to("api/rules.md")
    with pytest.warns(TurnbuckleWarning, match="AGENTS.md is left out"):
        capability = ProjectInstructions(repository)
    assert told(capability) == f"Project instructions from {repository}/CLAUDE.md:\n\nUse tabs."


def test_a_long_file_is_cut_and_a_huge_one_is_refused(repository):
    (repository / "AGENTS.md").write_text(TEXT)
    with pytest.warns(TurnbuckleWarning, match="cut to 6 characters"):
        assert "# Café\n[Cut short." in told(ProjectInstructions(repository, max_output=6))
    (repository / "AGENTS.md").write_text("x" * (2**20 + 1))
    with pytest.raises(UserError, match="AGENTS.md must be text of at most 1 MB"):
        ProjectInstructions(repository)


def test_an_agent_that_edits_the_file_keeps_its_instructions(repository):
    (repository / "AGENTS.md").write_text("Use tabs.")
    seen, calls = (
        [],
        [("read_file", {"path": "AGENTS.md"}), ("write_file", {"path": "AGENTS.md", "content": "No."})],
    )
    drive([ProjectInstructions(repository), FileSystem(repository)], *calls, seen=seen, policy=ANYTHING)
    assert ((repository / "AGENTS.md").read_text(), "Use tabs." in seen[-1].instructions) == ("No.", True)


@pytest.mark.parametrize(
    ("entry", "name"), [("ProjectInstructions", "orders"), ("ProjectInstructions: .", "api")]
)
def test_in_a_spec_it_starts_where_the_command_runs_or_at_the_given_folder(
    repository, monkeypatch, entry, name
):
    for folder in (repository / "api", repository / "api/orders"):
        (folder / "AGENTS.md").write_text(f"Rules of {folder.name}.")
    (repository / "api/agent.yaml").write_text(f"model: test\ncapabilities:\n- {entry}")
    monkeypatch.chdir(repository / "api/orders")
    agent, seen = load_agent("../agent.yaml"), []
    agent.model = calling(seen=seen)
    agent.run_sync("Go.")
    assert seen[0].instructions.rpartition("Rules of ")[2].startswith(name)
