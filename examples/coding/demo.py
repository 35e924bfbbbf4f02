"""Fixes the failing test in a scratch copy of project/, under a scripted model. It needs no key."""

import shutil
import tempfile
from pathlib import Path

from agent import coding_agent

from turnbuckle import ToolApproved, ToolDenied
from turnbuckle.llm.llm import LLM
from turnbuckle.testing import Call, ScriptedAPI

PROJECT = Path(__file__).with_name("project")
PROMPT = "A test fails. Fix it."
FIX = "return (ordered[middle] + ordered[~middle]) / 2"


def script(prefix=""):
    """What the model does. An agent CLI puts a prefix before the names of our tools."""
    run_tests = Call(f"{prefix}run_command", {"command": "python3 -m unittest"})
    edit = {"path": "stats.py", "old_text": "return ordered[middle]", "new_text": FIX}

    def report(request):
        # A CLI that is restarted after an approval is given the earlier results as quoted text.
        passing = "[exit code 0]" in "".join([*request.user_texts, *request.tool_results])
        return "Fixed: an even count now takes the mean of the middle two." if passing else "It still fails."

    return [
        run_tests,
        Call(f"{prefix}search_files", {"pattern": "def median"}),
        Call(f"{prefix}read_file", {"path": "stats.py"}),
        Call(f"{prefix}edit_file", edit),
        run_tests,
        report,
    ]


def fix(agent, allows):
    """Run the turn to its end, putting each question to `allows`."""
    result = agent.run_sync(PROMPT)
    while result.pending:
        answers = {c.id: ToolApproved(by="you") if allows(c) else ToolDenied() for c in result.pending}
        result = agent.resume_sync(result.session_id, answers)
    return result


def ask(call):
    return input(f"Allow {call.tool_name} {call.args}? [y/N] ").strip().lower() in ("y", "yes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ScriptedAPI(script()) as api:
        repository = shutil.copytree(PROJECT, Path(scratch, "project"))
        model = LLM("anthropic:claude-sonnet-4-6", api_base=api.url, api_key="dummy")
        result = fix(coding_agent(repository, model), ask)
    print(result.output)
    for receipt in result.receipts:
        print(f"{receipt.status:8}{receipt.tool_name:14}{receipt.allowed_by or ''}")
