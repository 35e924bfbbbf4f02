import pytest

from tests.capabilities.workspace.driving import calling, drive, results, use
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import FileSystem, Skills
from turnbuckle.exceptions import TurnbuckleWarning, UserError

SKILL = (
    "---\nname: refunds\ndescription: Use for refunds – café orders too.\n---\n# Refunds\n\n---\nAsk first.\n"
)
LOAD = ("load_capability", {"id": "refunds"})


def save(folder, content=SKILL, name="SKILL.md"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def as_the_model_sees(folder):
    seen = []
    run = drive(Skills(folder), LOAD, seen=seen)
    return seen[0].instructions.split("\n")[1:], results(run)[0].content


def test_a_skill_is_disclosed_in_three_steps(tmp_path):
    folder = save(tmp_path / "skills/shop/refunds")
    save(folder / "references", "Thirty days.\r\n".encode("utf-16"), "policy.md")
    save(tmp_path / "skills/pdf", "---\nname: pdf\ndescription: Fill forms.\n---\nUse a pen.")
    seen, read = [], ("read_skill_file", {"skill": "refunds", "path": "references/policy.md"})
    run = drive(Skills(tmp_path / "skills"), LOAD, read, seen=seen)
    loaded, policy = (result.content for result in results(run))

    assert seen[0].instructions.endswith("- pdf: Fill forms.\n- refunds: Use for refunds – café orders too.")
    assert "Ask first." not in seen[0].instructions
    assert "Ask first." in loaded
    assert loaded.endswith("`read_skill_file`:\n- references/policy.md")
    assert "Use a pen." not in loaded
    assert policy == "Thirty days.\n"
    receipt = run.receipts[-1]
    assert (receipt.effects, receipt.targets) == (("file.read",), (str(folder / "references/policy.md"),))
    assert (seen[0].instructions, seen[0].function_tools) == (seen[2].instructions, seen[2].function_tools)


@pytest.mark.parametrize(
    "content",
    [
        SKILL.replace("\n", "\r\n").encode("utf-8-sig"),
        SKILL.replace("\n", "\r"),
        SKILL.encode("utf-16"),
        SKILL.encode("cp1252"),
        "\n\n" + SKILL.replace("---\n", "--- \n", 2),
        SKILL.replace("name: refunds\n", ""),
        SKILL.replace("name: refunds", 'Name: "refunds"  # the id'),
        SKILL.replace("description: Use for", "description: >\n  Use for\n "),
        SKILL.replace(
            "name:", "license: MIT\nmetadata:\n  version: 1.0\nallowed-tools: Bash(git:*) Read\nname:"
        ),
        SKILL.replace("name:", "argument-hint: [order] [amount]\nname:"),
        SKILL.replace(": ", ":\u00a0"),
    ],
    ids=[
        "bom",
        "cr",
        "utf16",
        "ansi",
        "spaces",
        "unnamed",
        "quoted",
        "folded",
        "optional",
        "brackets",
        "pasted",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert as_the_model_sees(save(tmp_path / "refunds", content)) == (
        ["- refunds: Use for refunds – café orders too."],
        "Loaded refunds. Its tools are now available.\n\n# Refunds\n\n---\nAsk first.",
    )


def test_an_unquoted_colon_is_part_of_the_description(tmp_path):
    folder = save(tmp_path / "refunds", '---\ndescription: Use when: asked\n  for "money"\n---\n', "skill.md")
    assert as_the_model_sees(folder)[0] == ['- refunds: Use when: asked for "money"']


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("# Refunds", "between two lines of `---`"),
        ("---\nname: refunds\n", "between two lines of `---`"),
        ("---\nname: refunds\n---\n", "needs a `description:`"),
        ("---\n- a\n---\n", "needs a `description:`"),
        ('---\nname: a\ndescription: "open\n---\n', r"SKILL.md:\d: the front matter is not valid YAML"),
        (f"---\nname: {'a' * 65}\ndescription: x\n---\n", "at most 64"),
        (b"\0\1\2\3", "must be text"),
        (SKILL + "x" * 2**20, "at most 1 MB"),
    ],
    ids=range(8),
)
def test_a_broken_skill_is_named(tmp_path, content, said):
    with pytest.raises(UserError, match=said) as raised:
        Skills(save(tmp_path / "refunds", content))
    assert "refunds/SKILL.md" in str(raised.value)


def test_a_skill_that_bends_the_format_loads_with_a_warning(tmp_path):
    folder = save(tmp_path / "refunds-main", SKILL.replace("too.", "o" * 2000))
    with pytest.warns(TurnbuckleWarning) as warned:
        (line,), loaded = as_the_model_sees(folder)
    assert ["should be its folder's" in str(warned[0].message), "is cut" in str(warned[1].message)] == [
        True
    ] * 2
    assert (len(line), "Ask first." in loaded) == (len("- refunds: ") + 1024, True)


def test_files_are_confined_to_their_own_skill(tmp_path):
    folder = save(tmp_path / "refunds")
    save(tmp_path / "pdf", "---\nname: pdf\ndescription: x\n---\n")
    save(folder, "KEY=1", ".env")
    (folder / "link.md").symlink_to(tmp_path / "pdf/SKILL.md")
    skills = Skills(tmp_path)
    for path in ("../pdf/SKILL.md", str(tmp_path / "pdf/SKILL.md"), "link.md"):
        assert "leads outside" in use(skills, "read_skill_file", skill="refunds", path=path).content
    assert "excluded" in use(skills, "read_skill_file", skill="refunds", path=".env").content
    assert "Did you mean 'refunds'" in use(skills, "read_skill_file", skill="refund", path="x").content


def test_a_folder_may_be_a_link_but_its_skill_file_may_not_lead_out(tmp_path):
    real = save(tmp_path / "store/refunds")
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/refunds").symlink_to(real)
    assert repr(Skills([tmp_path / "skills", real / "SKILL.md"])) == "Skills(refunds)"
    (tmp_path / "skills/other").mkdir()
    (tmp_path / "skills/other/SKILL.md").symlink_to(real / "SKILL.md")
    with pytest.raises(UserError, match="own folder"):
        Skills(tmp_path / "skills")


def test_allowed_tools_grants_nothing(tmp_path):
    folder = save(tmp_path / "refunds", SKILL.replace("name:", "allowed-tools: write_file\nname:"))
    run = drive([Skills(folder), FileSystem(tmp_path)], LOAD, ("write_file", {"path": "x", "content": ""}))
    assert run.status == "suspended"


def test_a_long_body_is_cut(tmp_path):
    (loaded,) = results(drive(Skills(save(tmp_path / "refunds"), max_output=9), LOAD))
    assert loaded.content.endswith("# Refunds\n[Cut short. Read the rest in SKILL.md.]")


def test_missing_and_repeated_skills(tmp_path):
    with pytest.raises(UserError, match="There is no SKILL.md"):
        Skills(tmp_path)
    with pytest.warns(TurnbuckleWarning, match="is also named 'refunds'"):
        Skills([save(tmp_path / "a/refunds"), save(tmp_path / "b/refunds")])


@pytest.mark.parametrize("paths", ["skills", "[skills]"])
def test_it_loads_from_a_spec_and_can_be_deferred_as_a_whole(tmp_path, paths):
    save(tmp_path / "skills/refunds")
    spec = tmp_path / "agent.yaml"
    spec.write_text(f"model: test\ncapabilities:\n- Skills: {{paths: {paths}, id: all, defer_loading: true}}")
    agent = load_agent(spec)
    agent.model = calling(("load_capability", {"id": "all"}), LOAD)
    assert "Ask first." in results(agent.run_sync("Go."))[1].content
