"""Folders of skills as they are published: with copies, drafts and templates among them."""

import pytest

from tests.capabilities.skills.test_skills import SKILL, as_the_model_sees, save
from turnbuckle.capabilities import Skills
from turnbuckle.exceptions import TurnbuckleWarning, UserError

pytestmark = pytest.mark.filterwarnings("error::turnbuckle.exceptions.TurnbuckleWarning")

UNNAMED = "---\ndescription: Fill forms.\n---\n"


def test_the_first_skill_of_a_name_wins(tmp_path):
    mine, theirs = save(tmp_path / "z/refunds", SKILL.replace("Ask", "Pay")), save(tmp_path / "a/refunds")
    for paths, (used, left_out), said in [
        ([mine, theirs], "za", "Pay first."),
        (tmp_path, "az", "Ask first."),
    ]:
        with pytest.warns(
            TurnbuckleWarning, match=f"/{left_out}/refunds/SKILL.md is left out.*/{used}/refunds"
        ):
            assert as_the_model_sees(paths)[1].endswith(said)


@pytest.mark.parametrize("place", [".curated/pdf", "a/b/c/d/pdf", "refunds/more/pdf"])
def test_a_skill_that_the_search_passes_over_is_named_with_the_fix(tmp_path, place):
    save(tmp_path / "refunds")
    passed = save(tmp_path / place, UNNAMED)
    with pytest.warns(TurnbuckleWarning, match=f"add to paths: {passed.parent}$"):
        assert repr(Skills(tmp_path)) == "Skills(refunds)"
    assert repr(Skills([tmp_path, passed.parent])) == "Skills(refunds, pdf)"


def test_a_collection_that_is_all_hidden_says_which_folders_to_give(tmp_path):
    for place in (".curated/pdf", ".curated/docx", ".system/lint"):
        save(tmp_path / place, UNNAMED)
    with pytest.raises(UserError, match=f"3 skills.*add to paths: {tmp_path}/.curated, {tmp_path}/.system$"):
        Skills(tmp_path)


def test_copies_for_other_agents_and_installed_packages_get_no_warning(tmp_path):
    for place in (
        "skills/refunds",
        ".claude/skills/refunds",
        "node_modules/x/pdf",
        ".venv/lib/site-packages/pdf",
    ):
        save(tmp_path / place)
    assert repr(Skills(tmp_path)) == "Skills(refunds)"


def test_a_broken_skill_in_a_collection_is_left_out_alone(tmp_path):
    good, draft = save(tmp_path / "refunds"), save(tmp_path / "draft", "# To do")
    with pytest.warns(TurnbuckleWarning, match="draft/SKILL.md must open with.*left out"):
        assert repr(Skills(tmp_path)) == "Skills(refunds)"
    with pytest.raises(UserError, match="draft/SKILL.md must open with"):
        Skills([good, draft])
