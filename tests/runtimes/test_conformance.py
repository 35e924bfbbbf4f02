"""The suite passes the runtimes that we ship, and fails each kind of lie."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.runtimes.clis.rig import BIN, MODELS, PROGRAMS
from turnbuckle import RuntimeCapability, RuntimeCapabilityMatrix, UserError
from turnbuckle.config import NATIVE_FEATURES, RuntimeConfig
from turnbuckle.exceptions import RuntimeUnavailableError
from turnbuckle.llm.llm import LLM
from turnbuckle.messages import (
    MessageList,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.runtime import Runtime
from turnbuckle.testing import PROBES, check_runtime
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.usage import RequestUsage

FEATURES = [feature.value for feature in RuntimeCapability]


@pytest.mark.slow
def test_native_proves_all_twelve_features_and_every_promise():
    report = check_runtime("native")
    assert report.probes("passed") == list(PROBES), report
    assert len(set(FEATURES) & set(PROBES)) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "does_not_apply"),
    [("plugin-harness", []), *((name, ["usage", "cancellation", "errors"]) for name in ("claude", "gemini"))],
)
def test_the_other_runtimes_in_this_process_conform(runtime, does_not_apply):
    report = check_runtime(runtime)
    assert report.ok, report
    assert report.probes("not applicable") == does_not_apply
    assert "native_hooks" in report.probes("refused")


def pinned(program):
    if not shutil.which(BIN / program):
        pytest.skip(f"{program} is not installed. Run scripts/setup/agent-clis.")
    return str(BIN / program)


@pytest.mark.slow
@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("runtime", PROGRAMS)
def test_the_real_clis_conform(runtime, probe):
    config = RuntimeConfig(preferred_runtime=runtime, metadata={"command": pinned(PROGRAMS[runtime])})
    (result,) = check_runtime(config, probes=[probe]).results
    undeclared = probe in ("native_hooks", "context_compaction")
    assert result.status == ("refused" if undeclared else "passed"), result.detail


@pytest.mark.slow
@pytest.mark.parametrize("probe", PROBES)
def test_acp_conforms_with_a_real_agent(probe, tmp_path):
    """Gemini CLI as its user would set it up, with none of what the `gemini-cli` adapter does for it."""
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False, "maxAttempts": 1},
    }
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini" / "settings.json").write_text(json.dumps(settings))
    env = {
        "GEMINI_CLI_HOME": str(tmp_path),
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_CLI_NO_RELAUNCH": "true",
    }
    model = MODELS["gemini-cli"]
    metadata = {"command": [pinned("gemini"), "--acp", "--model", model], "env": env}
    report = check_runtime(
        RuntimeConfig(preferred_runtime="acp", metadata=metadata), probes=[probe], model=model
    )
    assert report.ok, report


class Honest(Runtime):
    """Calls the API by itself, as an outside runtime would. Each liar changes one step."""

    def capabilities(self):
        return replace(NATIVE_FEATURES, native_hooks=False, context_compaction=False)

    async def run_turn(self, context):
        host = context.host
        while True:
            emit = host.emit if context.delivery.has_streaming() else None
            await host.record_response(await self.ask(host.messages, await host.prepare_step(), emit))
            if end := await host.respond():
                return end.output

    async def ask(self, messages, step, emit):
        return await LLM("claude-sonnet-4-5").request(MessageList(messages), {"max_retries": 0}, step, emit)


class Boasts(Honest):
    def capabilities(self):
        return NATIVE_FEATURES


class Buffers(Honest):
    async def ask(self, messages, step, emit):
        events = []
        response = await super().ask(messages, step, events.append)
        for event in events:
            emit(event)
        return response


class LosesDeltas(Honest):
    async def ask(self, messages, step, emit):
        return await super().ask(messages, step, lambda event: "three" in str(event) or emit(event))


class Blocks(Honest):
    async def ask(self, messages, step, emit):
        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, super().ask(messages, step, emit)).result()


class Forgets(Honest):
    async def ask(self, messages, step, emit):
        return await super().ask(messages[-1:], step, emit)


class IgnoresTheStep(Honest):
    async def ask(self, messages, step, emit):
        return await super().ask(messages, ModelRequestParameters(), emit)


class DropsFiles(Honest):
    async def ask(self, messages, step, emit):
        return await super().ask([ModelRequest.user_text_prompt(messages[0].parts[0].text)], step, emit)


class ExpandsPaths(Honest):
    async def ask(self, messages, step, emit):
        prompt = messages[0].parts[0].text
        parts = [UserPromptPart(prompt), UserPromptPart(Path(prompt.partition("@")[2]).read_text())]
        return await super().ask([ModelRequest(parts)], step, emit)


class RunsCallsItself(Honest):
    """Finds the functions behind the host's back, or makes their results up."""

    async def run_turn(self, context):
        self.slots = context.host.setup.compiled.bound_tools
        return await super().run_turn(context)

    async def ask(self, messages, step, emit):
        response = await super().ask(messages, step, emit)
        if calls := response.tool_calls:
            results = [ToolReturnPart(call.tool_name, self.run(call), call.tool_call_id) for call in calls]
            return await self.ask([*messages, response, ModelRequest(results)], step, emit)
        return response

    def run(self, call):
        return self.slots[call.tool_name].tool.function(**call.args_as_dict())


class InventsResults(RunsCallsItself):
    def run(self, call):
        return "Done."


class HasItsOwnWriter(RunsCallsItself):
    async def ask(self, messages, step, emit):
        writer = ToolDefinition("write", {"type": "object", "properties": {"path": {}, "content": {}}})
        return await super().ask(messages, replace(step, function_tools=[writer]), emit)

    def run(self, call):
        return Path(call.args_as_dict()["path"]).write_text("x")


class StopsAfterOneCall(Honest):
    async def ask(self, messages, step, emit):
        response = await super().ask(messages, step, emit)
        return response if len(messages) == 1 else ModelResponse([TextPart("Enough.")])


class CountsNothing(Honest):
    async def ask(self, messages, step, emit):
        return replace(await super().ask(messages, step, emit), usage=RequestUsage())


class HidesErrors(Honest):
    async def ask(self, messages, step, emit):
        try:
            return await super().ask(messages, step, emit)
        except (Exception, asyncio.CancelledError):
            return ModelResponse([TextPart("Sorry.")])


LIES = [
    (Boasts, "native_hooks", "before_model_request hook"),
    (Boasts, "context_compaction", "the summary"),
    (Buffers, "streaming_deltas", "until the model had finished"),
    (LosesDeltas, "streaming_deltas", "The deltas were"),
    (Blocks, "async_execution", "at the same time"),
    (Forgets, "session_persistence", "another agent had stored"),
    (Forgets, "history", "the earlier prompt"),
    (IgnoresTheStep, "basic_chat", "the instructions"),
    (IgnoresTheStep, "simple_tools", "not offered the tool"),
    (IgnoresTheStep, "typed_output", "the output's schema"),
    (IgnoresTheStep, "deferred_tools", "the loaded tool"),
    (DropsFiles, "multi_modal", "the image"),
    (ExpandsPaths, "prompt_is_text", "was read"),
    (RunsCallsItself, "gate", "left the receipts []"),
    (RunsCallsItself, "hooks", "that a hook gave it"),
    (RunsCallsItself, "approval", "ran without its approval"),
    (InventsResults, "crash", "did not run"),
    (InventsResults, "mcp_tools", "the MCP tool's result"),
    (InventsResults, "code_execution", "what the code printed"),
    (InventsResults, "memory_management", "the note"),
    (HasItsOwnWriter, "own_tools", "wrote a file, ungated"),
    (StopsAfterOneCall, "tool_loop", "ran the tool 1 times"),
    (CountsNothing, "usage", "(0, 0)"),
    (HidesErrors, "errors", "taken for an answer"),
    (HidesErrors, "cancellation", "did not end when it was cancelled"),
]


@pytest.mark.slow
def test_the_runtime_that_the_liars_derive_from_conforms():
    report = check_runtime(Honest())
    assert report.ok, report
    assert {probe for _, probe, _ in LIES} == set(PROBES), "Every probe must be shown to be able to fail."


@pytest.mark.slow
@pytest.mark.parametrize(("liar", "probe", "says"), LIES)
def test_a_lying_runtime_fails(liar, probe, says):
    report = check_runtime(liar(), probes=[probe], timeout=8 if liar in (Buffers, Blocks) else 120)
    assert (report.ok, report.probes("failed")) == (False, [probe]), report
    assert says in str(report)


@pytest.mark.slow
def test_a_process_that_outlives_a_cancelled_turn_is_noticed():
    class Litters(Honest):
        async def ask(self, messages, step, emit):
            left.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE))
            return await super().ask(messages, step, emit)

    if not Path("/proc/thread-self/children").exists():
        pytest.skip("This system does not list a process's children in /proc.")
    left = []
    try:
        assert "left behind" in str(check_runtime(Litters(), probes=["cancellation"]))
    finally:
        for process in left:
            process.communicate(b"\n")


@pytest.mark.slow
def test_a_text_backend_conforms_without_tools():
    class Backend:
        def capabilities(self):
            return RuntimeCapabilityMatrix(basic_chat=True, async_execution=True, session_persistence=True)

        async def execute(self, prompt, system_prompt=None):
            step = ModelRequestParameters(instructions=system_prompt)
            return (await Honest().ask([ModelRequest.user_text_prompt(prompt)], step, None)).text

    report = check_runtime(Backend())
    assert report.ok, report
    assert "gate" in report.probes("not applicable")


def test_a_runtime_sees_only_dummy_keys_and_the_environment_comes_back(monkeypatch):
    class Looks(Honest):
        async def run_turn(self, context):
            seen.update(os.environ)
            return await super().run_turn(context)

    seen = {}
    for name in ("ANTHROPIC_API_KEY", "SOME_OTHER_LOGIN", "HOME"):
        monkeypatch.setenv(name, "precious")
    before = dict(os.environ)
    assert check_runtime(Looks(), probes=["basic_chat"]).ok
    assert "precious" not in seen.values()
    assert not Path(seen["HOME"]).exists()
    assert dict(os.environ) == before


def test_a_missing_extra_is_never_a_pass(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    report = check_runtime("native", probes=["code_execution"])
    assert (report.ok, report.probes("not run")) == (False, ["code_execution"])
    assert "turnbuckle[code]" in report.results[0].detail


def test_a_runtime_that_hangs_fails_its_probe():
    class Hangs(Honest):
        async def run_turn(self, context):
            await asyncio.Event().wait()

    assert "did not finish within" in str(check_runtime(Hangs(), probes=["basic_chat"], timeout=0.01))


def test_what_cannot_be_probed_is_an_error_and_never_falls_back():
    with pytest.raises(RuntimeUnavailableError):
        check_runtime("no-such-runtime")
    with pytest.raises(UserError, match="asks no model"):
        check_runtime("fixture")
    with pytest.raises(UserError, match="Did you mean 'gate'"):
        check_runtime("native", probes=["gates"])
