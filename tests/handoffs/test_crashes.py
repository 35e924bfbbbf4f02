"""A real process is killed inside a tool of a handoff's handoff."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.handoffs import yard
from turnbuckle import sessions
from turnbuckle.exceptions import TurnSuspended
from turnbuckle.turn.pending import ToolApproved, ToolOutcome

pytestmark = pytest.mark.slow


@pytest.fixture
async def boss(request, tmp_path):
    flags = getattr(request, "param", ())
    command = [sys.executable, "-m", yard.__name__, str(tmp_path), *flags]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL
    agent = yard.build(tmp_path, idempotent=bool(flags))
    yield agent
    await agent.store.close()


@pytest.fixture
def log(tmp_path):
    return lambda: (tmp_path / "log").read_text().split()


async def test_the_unknown_outcome_is_asked_at_the_top(boss, log):
    (question,) = (await boss.resume("s")).pending
    assert (question.kind, question.tool_name, question.path) == (
        "outcome_unknown",
        "scrap",
        ("middle", "yard"),
    )
    done = await boss.resume("s", {question.id: ToolOutcome("it was scrapped")})
    assert (done.output, done.usage.requests) == ("it was scrapped", 7)
    assert log() == ["reserve", "scrap"]
    assert [(r.tool_name, r.status) for r in done.receipts if r.agent == "yard"] == [
        ("reserve", "passed"),
        ("scrap", "unknown"),
    ]


async def test_an_operator_sees_it_without_the_agent_and_may_have_it_run_again(boss, log):
    (question,) = await sessions.pending(boss.store, "s")
    await sessions.answer(boss.store, "s", {question.id: ToolApproved()})
    assert (await boss.resume("s")).output == "scrapped"
    assert log() == ["reserve", "scrap", "scrap"]


async def test_a_new_prompt_waits_for_it(boss, log):
    with pytest.raises(TurnSuspended, match="scrap .outcome_unknown"):
        await boss.run("try again", session_id="s")
    assert log() == ["reserve", "scrap"]


@pytest.mark.parametrize("boss", [["idempotent"]], indirect=True)
async def test_an_idempotent_tool_alone_runs_again(boss, log):
    assert (await boss.resume("s")).output == "scrapped"
    assert log() == ["reserve", "scrap", "scrap"]


@pytest.mark.parametrize("boss", [["idempotent"]], indirect=True)
async def test_a_new_prompt_does_not_silently_repeat_what_the_child_had_finished(boss, log):
    (question,) = (await boss.run("try again", session_id="s")).pending
    assert question.tool_name == "reserve"
    assert log() == ["reserve", "scrap"]
